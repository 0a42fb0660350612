//! `TENSORKILN_LOG`: the compiler's steps on stderr, each with its time.

use crate::{Error, Result};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::fmt::time::uptime;
use tracing_subscriber::prelude::*;

const VARIABLE: &str = "TENSORKILN_LOG";

/// Starts logging, if the variable asks for it.
pub fn start() -> Result<()> {
    let Some(filter) = std::env::var_os(VARIABLE).filter(|filter| !filter.is_empty()) else {
        return Ok(());
    };
    let unfit = || {
        Error::new(format!(
            "{VARIABLE} is {filter:?}\n  help: use a level, such as info or debug, or a list such as \
             info,tensorkiln_compiler=debug"
        ))
    };
    let targets: Targets = filter.to_string_lossy().parse().map_err(|_| unfit())?;
    // A word that is no level is read as a module, and would then show nothing.
    if targets.iter().any(|(module, _)| !module.starts_with("tensorkiln")) {
        return Err(unfit());
    }
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = lines.with_timer(uptime()).with_span_events(FmtSpan::CLOSE);
    tracing_subscriber::registry().with(lines).with(targets).try_init().map_err(Error::new)
}
