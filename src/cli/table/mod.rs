//! Scoring a table: CSV in and CSV out, a batch of rows at a time.

mod cells;
mod columns;
mod independence;
mod reader;
mod writer;

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::{CompiledFunction, Error, Result, Tensor, internal};
use tensorkiln_driver::Staging;
use tensorkiln_import::tensors::extension;
use tensorkiln_ir::{bail, ensure};

use self::cells::Numbers;
use self::columns::Columns;
use self::reader::{Reader, Row};
use self::writer::Writer;
use crate::cli::flags::Flags;
use crate::cli::model::{self, Model};

/// A batch has about this many cells, counting those of the results.
const BATCH_CELLS: usize = 1 << 17;

pub struct Request<'a> {
    /// `-` is stdin.
    pub input: &'a Path,
    /// A CSV file, a folder, or else stdout.
    pub output: Option<&'a Path>,
    pub decimal_comma: bool,
}

struct Scorer {
    function: CompiledFunction,
    columns: Columns,
    numbers: Numbers,
    /// The rows that a call must have, if the model fixes them.
    fixed_rows: Option<usize>,
    batch_rows: usize,
}

pub fn score(model: &mut Model, flags: &Flags, request: &Request) -> Result<()> {
    let graph = model.load(flags, &Vec::new(), false)?.graph;
    let Some(rows) = graph.inputs().first().and_then(|port| port.shape().first()).cloned() else {
        bail!("a table needs a model whose inputs have rows");
    };
    if let Some(port) = graph.inputs().iter().find(|port| !(1..=2).contains(&port.shape().len())) {
        bail!("a table cannot give the input {port}, which is no column and no matrix");
    }
    let fixed_rows = rows.fixed().filter(|&rows| rows > 0);
    let can_stream = independence::rows_are_independent(internal::ir_graph(&graph));
    let in_table =
        |error: Error| Error::of(error.kind(), format!("{}: {error}", request.input.display()));
    let mut reader = Reader::open(request.input).map_err(in_table)?;
    let columns = Columns::matching(&reader.header, graph.inputs()).map_err(in_table)?;
    let widths = graph.outputs().iter().filter_map(|port| port.shape().get(1)?.fixed());
    let row_cells = reader.header.len() + widths.sum::<usize>();
    let batch_rows =
        fixed_rows.unwrap_or(if can_stream { BATCH_CELLS.div_ceil(row_cells) } else { usize::MAX });
    let (function, numbers) =
        (model::compile(graph, flags.options())?, Numbers::new(request.decimal_comma));
    let mut scorer = Scorer { function, columns, numbers, fixed_rows, batch_rows };

    let Some(output) = request.output else {
        let outcome = scorer.run(&mut reader, &mut io::stdout().lock());
        return match outcome.map_err(in_table)? {
            Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
                bail!("cannot write to stdout: {cause}")
            }
            _ => Ok(()),
        };
    };
    let mut path = output.to_owned();
    if extension(output) != "csv" || output.is_dir() {
        let made = std::fs::create_dir_all(output);
        made.map_err(|cause| Error::new(format!("cannot make {}: {cause}", output.display())))?;
        path.push("outputs.csv");
    }
    let mut staging =
        Staging::protecting(&[model.files(), vec![request.input.to_owned()]].concat());
    let mut scored = Ok(());
    staging.add(&path, |out| match scorer.run(&mut reader, out) {
        Ok(written) => Ok(written?),
        Err(error) => {
            scored = Err(in_table(error));
            Ok(())
        }
    })?;
    scored?;
    Ok(staging.commit()?)
}

impl Scorer {
    /// Scores all rows. The inner error is one of writing.
    fn run(&mut self, reader: &mut Reader, out: &mut dyn Write) -> Result<io::Result<()>> {
        let (mut writer, mut batch) = (Writer::new(out), Vec::new());
        for number in 0.. {
            reader.fill(&mut batch, self.batch_rows)?;
            if batch.is_empty() {
                ensure!(number > 0, "the table has a header, but no rows");
                break;
            }
            self.columns.numeric_cells(&batch).for_each(|cell| self.numbers.observe(cell));
            let inputs = self.inputs(&batch)?;
            let results =
                self.function.call(&inputs).map_err(|error| self.located(&batch, error))?;
            self.columns.count_unknown_texts(&batch);
            let rows = (batch.len(), self.fixed_rows.unwrap_or(batch.len()));
            if let Err(cause) = writer.write(self.function.outputs(), &results, rows)? {
                return Ok(Err(cause));
            }
        }
        reader.tell_notes();
        self.columns.tell_notes();
        Ok(writer.finish())
    }

    /// A model with a fixed number of rows gets the last one again.
    fn inputs(&self, batch: &[Row]) -> Result<Vec<Tensor>> {
        let rows = batch.iter().chain(batch.last().into_iter().cycle());
        let rows = Vec::from_iter(rows.take(self.fixed_rows.unwrap_or(batch.len())));
        self.columns.tensors(&rows, &self.numbers)
    }

    /// The `error` of a batch, with the line of the first row that fails alone.
    fn located(&self, mut batch: &[Row], error: Error) -> Error {
        let fails = |rows: &[Row]| {
            self.inputs(rows).and_then(|inputs| self.function.call(&inputs)).is_err()
        };
        while batch.len() > 1 {
            let (first, second) = batch.split_at(batch.len() / 2);
            batch = if fails(first) { first } else { second };
        }
        if fails(batch) {
            Error::of(error.kind(), format!("line {}: {error}", batch[0].line))
        } else {
            error
        }
    }
}
