//! The rows of a CSV file, with their line numbers.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use crate::{Error, Result};
use csv::StringRecord;
use encoding_rs_io::DecodeReaderBytes;
use tensorkiln_ir::{bail, ensure};

use crate::cli::terminal::tell;

const DELIMITERS: [u8; 4] = *b"|\t;,";

/// How much of a file is read to find its delimiter.
const HEADER_BYTES: u64 = 1 << 20;

#[derive(Clone, Default)]
pub struct Row {
    pub cells: StringRecord,
    pub line: u64,
}

pub struct Reader {
    records: csv::Reader<Box<dyn Read>>,
    pub header: Vec<String>,
    /// The lines before those that `records` counts.
    skipped_lines: u64,
    next_line: u64,
    /// The lines of empty rows, which count only if another row follows; and that row.
    held: (VecDeque<std::ops::Range<u64>>, Option<Row>),
    /// How many empty rows were scored, and the line of the first.
    empty_rows: (u64, u64),
}

fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

/// The most frequent delimiter outside the quotes of `line`.
fn delimiter(line: &[u8]) -> u8 {
    let unquoted = line.split(|&byte| byte == b'"').step_by(2).flatten();
    let count = |delimiter: &u8| unquoted.clone().filter(|&byte| byte == delimiter).count();
    DELIMITERS.into_iter().max_by_key(count).unwrap_or(b',')
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let (mut text, mut first, mut skipped_lines) =
            (BufReader::new(DecodeReaderBytes::new(file)), Vec::new(), 0);
        // Excel may name the delimiter on a line of its own.
        let mut stated = None;
        while (&mut text).take(HEADER_BYTES).read_until(b'\n', &mut first)? > 0 {
            match first.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&first) {
                [b's', b'e', b'p', b'=', own, b'\r' | b'\n', rest @ ..] if rest.len() <= 1 => {
                    stated = Some(*own)
                }
                line if line.trim_ascii().is_empty() => {}
                _ => break,
            }
            first.clear();
            skipped_lines += 1;
        }
        let line = first.split(|&byte| byte == b'\r').next().unwrap_or_default();
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(stated.unwrap_or(delimiter(line))).has_headers(false).flexible(true);
        // With one line end after every row, empty lines can be counted. A carriage return before it
        // is then a space at the end of a cell.
        let end = if first.trim_ascii_end().contains(&b'\r') && !first.ends_with(b"\r\n") {
            b"\r"
        } else {
            b"\n"
        };
        builder.terminator(csv::Terminator::Any(end[0]));
        let records = builder
            .from_reader(Box::new(Cursor::new(first).chain(text).chain(&end[..])) as Box<dyn Read>);
        let mut reader = Self {
            records,
            header: Vec::new(),
            skipped_lines,
            next_line: 1,
            held: Default::default(),
            empty_rows: (0, 0),
        };
        let mut row = Row::default();
        while row.cells.iter().all(is_blank) {
            ensure!(reader.read(&mut row)?.is_some(), "the file is empty");
        }
        ensure!(
            !row.cells.as_slice().contains('\0'),
            "this is not a CSV file: it holds zero bytes"
        );
        reader.header = row.cells.iter().map(|name| name.trim().to_owned()).collect();
        let named = reader.header.iter().rposition(|name| !name.is_empty());
        reader.header.truncate(named.map_or(0, |last| last + 1));
        let has_countable_lines = end == b"\n" || reader.header.len() > 1;
        ensure!(has_countable_lines, "the lines of a table of one column must end in LF or CRLF");
        Ok(reader)
    }

    /// Reads a row, and gives the number of empty lines before it, or `None` at the end.
    fn read(&mut self, row: &mut Row) -> Result<Option<u64>> {
        let before = self.records.position().line();
        let found =
            self.records.read_record(&mut row.cells).map_err(|cause| match cause.kind() {
                csv::ErrorKind::Utf8 { pos, .. } => {
                    let line =
                        pos.as_ref().map_or(before, csv::Position::line) + self.skipped_lines;
                    Error::new(format!(
                        "the text near line {line} is not UTF-8: save the file as CSV UTF-8"
                    ))
                }
                _ => Error::new(cause),
            })?;
        let (after, inner) =
            (self.records.position().line(), row.cells.as_slice().matches('\n').count() as u64);
        let is_first = row.cells.position().is_none_or(|at| at.record() == 0);
        let passed = (after - before).saturating_sub(inner);
        let empty_lines = if is_first { 0 } else { passed.saturating_sub(1) };
        row.line = if is_first { self.skipped_lines + 1 } else { self.next_line + empty_lines };
        self.next_line = row.line + inner + 1;
        Ok(found.then_some(empty_lines))
    }

    /// Makes `batch` the next rows, up to `most`.
    pub fn fill(&mut self, batch: &mut Vec<Row>, most: usize) -> Result<()> {
        let mut count = 0;
        while count < most {
            if count == batch.len() {
                batch.push(Row::default());
            }
            if !self.next(&mut batch[count])? {
                break;
            }
            count += 1;
        }
        batch.truncate(count);
        Ok(())
    }

    fn next(&mut self, row: &mut Row) -> Result<bool> {
        let width = self.header.len();
        while self.held.1.is_none() {
            let Some(empty_lines) = self.read(row)? else { return Ok(false) };
            if width > 1 && row.cells.len() == 1 && is_blank(&row.cells[0]) {
                continue;
            }
            // In a table of one column, an empty line is an empty cell.
            let start = if width == 1 { row.line - empty_lines } else { row.line };
            let is_empty = row.cells.iter().all(is_blank);
            match (self.held.0.back_mut(), start..row.line + u64::from(is_empty)) {
                (_, lines) if lines.is_empty() => {}
                (Some(earlier), lines) if earlier.end == lines.start => earlier.end = lines.end,
                (_, lines) => self.held.0.push_back(lines),
            }
            if is_empty {
                continue;
            }
            if row.cells.len() < width || !row.cells.iter().skip(width).all(is_blank) {
                bail!(
                    "line {} has {} cells, but the header has {width}",
                    row.line,
                    row.cells.len()
                );
            }
            if self.held.0.is_empty() {
                return Ok(true);
            }
            self.held.1 = Some(row.clone());
        }
        match self.held.0.front_mut().and_then(Iterator::next) {
            Some(line) => {
                self.held.0.pop_front_if(|lines| lines.is_empty());
                self.empty_rows = (
                    self.empty_rows.0 + 1,
                    if self.empty_rows.0 == 0 { line } else { self.empty_rows.1 },
                );
                *row = Row { cells: vec![""; width].into(), line };
            }
            None => *row = self.held.1.take().unwrap_or_default(),
        }
        Ok(true)
    }

    pub fn tell_notes(&self) {
        if let (count @ 1.., line) = self.empty_rows {
            tell(format_args!(
                "note: empty rows were scored as missing values: {count}, from line {line} on"
            ));
        }
        if let Some(lines) = self.held.0.front() {
            tell(format_args!(
                "note: the empty rows from line {} to the end were left out",
                lines.start
            ));
        }
    }
}
