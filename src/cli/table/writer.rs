//! A model's results as rows of CSV.

use std::borrow::Cow;
use std::fmt::Write as _;
use std::io::{self, Write};

use crate::{Port, Result, Tensor, internal};
use tensorkiln_ir::{Array, DType, ensure};

pub struct Writer<'a> {
    out: csv::Writer<&'a mut dyn Write>,
    /// The columns of each output, once the header has been written.
    widths: Option<Vec<usize>>,
}

/// What the columns of a port are called: its name, and if it has several, a label or a number.
pub fn column_names(port: &Port, width: usize) -> Vec<String> {
    match port.labels() {
        Some(labels) => labels.iter().map(|label| format!("{}_{label}", port.name())).collect(),
        None if width == 1 => vec![port.name().to_owned()],
        None => (0..width).map(|column| format!("{}_{column}", port.name())).collect(),
    }
}

/// `text` such that a spreadsheet does not run it.
fn inert(text: &str) -> Cow<'_, str> {
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    let starts_formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']);
    if starts_formula && !is_number { format!("'{text}").into() } else { text.into() }
}

/// The error of the file itself, whose kind says whether its reader has left.
fn cause(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(cause) => cause,
        other => io::Error::other(format!("{other:?}")),
    }
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out: csv::Writer::from_writer(out), widths: None }
    }

    /// Writes the first `rows` of the `called` rows of `results`. The inner error is one of writing.
    pub fn write(
        &mut self,
        ports: &[Port],
        results: &[Tensor],
        (rows, called): (usize, usize),
    ) -> Result<io::Result<()>> {
        let (mut outputs, mut widths) = (Vec::new(), Vec::new());
        for (port, result) in ports.iter().zip(results) {
            let array = internal::array(result)?;
            let has_rows =
                array.shape().iter().find(|&&size| size != 1 || called == 1) == Some(&called);
            ensure!(
                has_rows || called == 1,
                "the output {port} has no row for each of the table's"
            );
            widths.push(array.len() / called);
            outputs.push((array, port.texts().map(|_| port.decode(result)).transpose()?));
        }
        let is_first = self.widths.is_none();
        ensure!(
            *self.widths.get_or_insert_with(|| widths.clone()) == widths,
            "the outputs' widths change from row to row"
        );
        let names = ports
            .iter()
            .zip(&widths)
            .filter(|_| is_first)
            .flat_map(|(port, &width)| column_names(port, width));
        Ok(self.write_rows(&Vec::from_iter(names), &outputs, &widths, rows).map_err(cause))
    }

    fn write_rows(
        &mut self,
        header: &[String],
        outputs: &[(Array, Option<Vec<&str>>)],
        widths: &[usize],
        rows: usize,
    ) -> csv::Result<()> {
        if !header.is_empty() {
            self.out.write_record(header.iter().map(|name| inert(name).into_owned()))?;
        }
        let mut cell = String::new();
        for row in 0..rows {
            for ((array, texts), width) in outputs.iter().zip(widths) {
                for at in row * width..(row + 1) * width {
                    cell.clear();
                    let _ = match (texts, array.get(at)) {
                        (Some(texts), _) => write!(cell, "{}", inert(texts[at])),
                        (_, number) if number.to_f64().is_nan() => Ok(()),
                        (_, number) if number.dtype() == DType::F32 => {
                            write!(cell, "{:?}", number.to_f64() as f32)
                        }
                        (_, number) => write!(cell, "{number}"),
                    };
                    self.out.write_field(&cell)?;
                }
            }
            self.out.write_record(None::<&[u8]>)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.out.flush()
    }
}
