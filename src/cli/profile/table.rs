//! A profile as tables, slowest first.

use std::collections::BTreeMap;

use crate::Result;
use serde::Serialize;

use super::Row;
use crate::cli::terminal::print_line;

/// A table has at most this many rows, and then one for the rest.
const SHOWN_ROWS: usize = 20;
/// How many of a kernel's source nodes a row names.
const SHOWN_ORIGINS: usize = 4;

/// The kernel calls that have something in common.
#[derive(Serialize)]
pub struct Total<'a> {
    name: &'a str,
    #[serde(rename = "us")]
    micros: f64,
    calls: usize,
}

/// The rows, added up by `name`.
pub fn totals<'a>(rows: &'a [Row], name: impl Fn(&'a Row) -> &'a str) -> Vec<Total<'a>> {
    let mut totals = BTreeMap::new();
    for (row, name) in rows.iter().map(|row| (row, name(row))) {
        let total = totals.entry(name).or_insert(Total { name, micros: 0.0, calls: 0 });
        (total.micros, total.calls) = (total.micros + row.micros, total.calls + 1);
    }
    let mut totals = Vec::from_iter(totals.into_values());
    totals.sort_by(|a, b| b.micros.total_cmp(&a.micros));
    totals
}

/// Prints `heading` and then `lines`, each after its time and its share.
fn print_table(heading: String, mut lines: Vec<(f64, String)>) -> Result<()> {
    lines.sort_by(|a, b| b.0.total_cmp(&a.0));
    let total = lines.iter().map(|line| line.0).sum::<f64>().max(f64::MIN_POSITIVE);
    if lines.len() > SHOWN_ROWS + 1 {
        let rest = lines.split_off(SHOWN_ROWS);
        lines.push((rest.iter().map(|line| line.0).sum(), format!("in {} more", rest.len())));
    }
    print_line(format_args!("{:>11} {:>5}  {heading}", "us", "%"))?;
    for (micros, text) in lines {
        print_line(format_args!(
            "{micros:11.2} {:5.1}  {}",
            100.0 * micros / total,
            text.trim_end()
        ))?;
    }
    print_line("")
}

pub fn print_totals(kind: &str, totals: &[Total]) -> Result<()> {
    let lines = totals.iter().map(|it| (it.micros, format!("{:5}  {}", it.calls, it.name)));
    print_table(format!("calls  {kind}"), lines.collect())
}

pub fn print_rows(rows: &[Row]) -> Result<()> {
    let width = rows.iter().map(|row| row.function.len()).fold("kernel".len(), usize::max);
    let lines = rows.iter().map(|row| {
        let [gflops, gbps] = [row.gflops, row.gbps]
            .map(|rate| rate.map_or("-".to_owned(), |rate| format!("{rate:.1}")));
        let text = format!(
            "{gflops:>7} {gbps:>6}  {:width$}  {}{}",
            row.function,
            row.shapes(),
            row.nodes()
        );
        (row.micros, text)
    });
    print_table(format!("GFLOP/s   GB/s  {:width$}  shapes and nodes", "kernel"), lines.collect())
}

impl Row {
    fn shapes(&self) -> String {
        match self.outputs.is_empty() {
            true => String::new(),
            false => format!("{} -> {}  ", self.inputs.join(" "), self.outputs.join(" ")),
        }
    }

    /// Its first source nodes.
    pub fn nodes(&self) -> String {
        let (shown, rest) = self.origins.split_at(self.origins.len().min(SHOWN_ORIGINS));
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        shown.join(", ") + &more
    }
}
