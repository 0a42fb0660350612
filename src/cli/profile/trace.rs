//! One call as a timeline, in the Trace Event format that Perfetto and Chrome open.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::Result;
use serde::Serialize;
use tensorkiln_driver::Staging;
use tensorkiln_ir::Error;

use super::Row;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Trace<'a> {
    trace_events: Vec<Event<'a>>,
}

/// A complete event, whose phase is `X`. Times are microseconds.
#[derive(Serialize)]
struct Event<'a> {
    name: String,
    cat: &'a str,
    ph: &'static str,
    ts: f64,
    dur: f64,
    pid: u32,
    tid: u32,
    args: &'a Row,
}

/// Writes the rows' runs to `path`, which must not be one of `sources`.
pub fn write_trace(rows: &[Row], path: &Path, sources: &[PathBuf]) -> Result<()> {
    let mut runs =
        Vec::from_iter(rows.iter().flat_map(|row| row.runs.iter().map(move |&run| (run, row))));
    runs.sort_by_key(|&((start, _), _)| start);
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let events = runs.iter().map(|&((start, time), row)| Event {
        name: format!("{} {}", row.operator, row.function),
        cat: &row.operator,
        ph: "X",
        ts: micros(start - runs[0].0.0),
        dur: micros(time),
        pid: 1,
        tid: 1,
        args: row,
    });
    let (trace, mut staging) =
        (Trace { trace_events: events.collect() }, Staging::protecting(sources));
    staging.add(path, |out| serde_json::to_writer(out, &trace).map_err(Error::new))?;
    Ok(staging.commit()?)
}
