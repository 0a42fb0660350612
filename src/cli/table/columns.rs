//! Which columns of a table feed which input.

use std::collections::HashMap;

use crate::{Error, Port, Result, Tensor, internal};
use tensorkiln_ir::{Array, DType, Scalar, Vocabulary, bail, ensure};

use super::cells::Numbers;
use super::reader::Row;
use super::writer::column_names;
use crate::cli::terminal::tell;

struct Feed {
    port: Port,
    dtype: DType,
    /// For each column of the input, the table's. A map need not have every key.
    columns: Vec<Option<usize>>,
}

pub struct Columns {
    feeds: Vec<Feed>,
    header: Vec<String>,
    /// How many cells held text that the model does not know, and where the first was.
    unknown: (usize, String),
}

/// `name` as scikit-learn's exporter calls the input for it.
fn identifier(name: &str) -> String {
    let plain = name.replace(|letter: char| !letter.is_alphanumeric(), "_");
    if plain.starts_with(|first: char| first.is_ascii_digit()) {
        format!("_{plain}")
    } else {
        plain
    }
}

/// The header's columns for each spelling: their own, and as an identifier in lower case.
struct Index<'a>(&'a [String], [HashMap<String, Vec<usize>>; 2]);

impl<'a> Index<'a> {
    fn of(header: &'a [String]) -> Self {
        let mut maps = [HashMap::<_, Vec<_>>::new(), HashMap::new()];
        for (column, name) in header.iter().enumerate() {
            maps[0].entry(name.clone()).or_default().push(column);
            maps[1].entry(identifier(name).to_lowercase()).or_default().push(column);
        }
        Self(header, maps)
    }

    fn find(&self, name: &str) -> Result<Option<usize>> {
        match self.1[0].get(name).or_else(|| self.1[1].get(&name.to_lowercase())).map(Vec::as_slice)
        {
            Some(&[a, b, ..]) => {
                bail!("both {:?} and {:?} could be the column {name:?}", self.0[a], self.0[b])
            }
            found => Ok(found.map(|columns| columns[0])),
        }
    }
}

fn width(port: &Port) -> Option<usize> {
    port.shape().get(1).map_or(Some(1), crate::Dim::fixed)
}

/// The columns of the model's only input, which are all of the table's but an unnamed index.
fn in_order(header: &[String], port: &Port) -> Result<Vec<Option<usize>>> {
    let count = width(port).unwrap_or(header.len() - usize::from(header[0].is_empty()));
    let has_index = header.len() == count + 1 && ["", "Unnamed: 0"].contains(&&*header[0]);
    let names = &header[usize::from(has_index)..];
    ensure!(
        names.len() == count,
        "the model takes {count} columns, in order, but the header has {}: {}",
        header.len(),
        listed(header)
    );
    let counts_from =
        |first: usize| names.iter().zip(first..).all(|(name, number)| *name == number.to_string());
    let is_data =
        names.iter().all(|name| name.is_empty() || name.replace(',', ".").parse::<f64>().is_ok());
    ensure!(
        !is_data || counts_from(0) || counts_from(1),
        "the first line holds numbers, but must be a header that names the columns"
    );
    Ok((usize::from(has_index)..header.len()).map(Some).collect())
}

/// The first few of `names`.
fn listed(names: &[String]) -> String {
    let shown = names.iter().take(12).map(|name| format!("{name:?}"));
    Vec::from_iter(shown.chain((names.len() > 12).then(|| "...".to_owned()))).join(", ")
}

impl Columns {
    pub fn matching(header: &[String], inputs: &[Port]) -> Result<Self> {
        let (header, mut feeds) = (header.to_vec(), Vec::new());
        let index = Index::of(&header);
        for port in inputs {
            let names = match port.labels() {
                Some(labels) => labels.iter().map(ToString::to_string).collect(),
                None => width(port).map_or_else(Vec::new, |width| column_names(port, width)),
            };
            let mut columns =
                names.iter().map(|name| index.find(name)).collect::<Result<Vec<_>>>()?;
            let missing = match port.labels() {
                Some(_) => names.first().filter(|_| columns.iter().all(Option::is_none)),
                None => {
                    names.iter().zip(&columns).find_map(|(name, at)| at.is_none().then_some(name))
                }
            };
            if inputs.len() == 1
                && port.labels().is_none()
                && (missing.is_some() || names.is_empty())
            {
                columns = in_order(&header, port)?;
            } else if let Some(name) = missing {
                bail!("there is no column {name:?}; the header has {}", listed(&header));
            }
            ensure!(
                !columns.is_empty(),
                "a table cannot give the input {port}: fix its width with --dim"
            );
            feeds.push(Feed {
                port: port.clone(),
                dtype: internal::ir_dtype(port.dtype()),
                columns,
            });
        }
        let mut is_used = vec![false; header.len()];
        feeds
            .iter()
            .flat_map(|feed| feed.columns.iter().flatten())
            .for_each(|&at| is_used[at] = true);
        let unused =
            Vec::from_iter(header.iter().zip(is_used).filter(|it| !it.1).map(|it| it.0.clone()));
        if !unused.is_empty() {
            tell(format_args!("note: the model does not use these columns: {}", listed(&unused)));
        }
        Ok(Self { feeds, header, unknown: (0, String::new()) })
    }

    pub fn numeric_cells<'a>(&self, rows: &'a [Row]) -> impl Iterator<Item = &'a str> {
        let feeds = self.feeds.iter().filter(|feed| feed.port.texts().is_none());
        let columns = feeds.flat_map(|feed| feed.columns.iter().flatten());
        columns.flat_map(move |&column| rows.iter().map(move |row| &row.cells[column]))
    }

    pub fn tensors(&self, rows: &[&Row], numbers: &Numbers) -> Result<Vec<Tensor>> {
        let tensor = |Feed { port, dtype, columns }: &Feed| {
            let mut values = Vec::with_capacity(rows.len() * columns.len());
            for (row, column) in
                rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)))
            {
                let cell = column.map_or("", |column| &row.cells[column]);
                values.push(match code(port, cell) {
                    Some(code) => Scalar::from_i64(DType::I64, code),
                    // A key that a map lacks counts as 0.
                    None if port.labels().is_some() && cell.trim().is_empty() => {
                        Scalar::from_i64(*dtype, 0)
                    }
                    None => numbers.read(cell, *dtype).map_err(|problem| {
                        Error::new(format!(
                            "{}: {cell:?} {problem}",
                            self.place(row, column.unwrap_or(0))
                        ))
                    })?,
                });
            }
            let shape = [rows.len(), columns.len()][..port.shape().len()].to_vec();
            internal::tensor(&Array::from_fn(*dtype, shape, |at| values[at]))
        };
        self.feeds.iter().map(tensor).collect()
    }

    fn place(&self, row: &Row, column: usize) -> String {
        format!("line {}, column {:?}", row.line, self.header[column])
    }

    pub fn count_unknown_texts(&mut self, rows: &[Row]) {
        for feed in self.feeds.iter().filter(|feed| feed.port.texts().is_some()) {
            for (row, &column) in
                rows.iter().flat_map(|row| feed.columns.iter().flatten().map(move |it| (row, it)))
            {
                let cell = &row.cells[column];
                if !cell.trim().is_empty() && code(&feed.port, cell) == Some(Vocabulary::UNKNOWN) {
                    if self.unknown.0 == 0 {
                        self.unknown.1 = format!("{cell:?} in {}", self.place(row, column));
                    }
                    self.unknown.0 += 1;
                }
            }
        }
    }

    pub fn tell_notes(&self) {
        if let (count @ 1.., first) = &self.unknown {
            tell(format_args!(
                "note: cells with text that the model does not know: {count}, such as {first}"
            ));
        }
    }
}

/// The code of `cell`, if `port` is text. Spaces around it count only if the model knows it with them.
fn code(port: &Port, cell: &str) -> Option<i64> {
    port.code(cell).filter(|&code| code != Vocabulary::UNKNOWN).or_else(|| port.code(cell.trim()))
}
