//! Text for the user: results on stdout; notes and progress on stderr.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::{Error, Result};
use indicatif::ProgressBar;

/// Work that ends sooner than this shows no progress.
const PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

/// Writes to stdout. A reader that has left, as `head` does, is no error: the work goes on.
pub fn print(text: impl Display) -> Result<()> {
    print_while_read(text).map(drop)
}

/// As [`print`], and says whether there still is a reader. The text may be empty.
pub fn print_while_read(text: impl Display) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.to_string().as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(!is_closed()),
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(Error::new(format!("cannot write to stdout: {cause}"))),
    }
}

/// Whether stdout is known to have no reader, without a write.
#[cfg(unix)]
fn is_closed() -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let out = io::stdout();
    let mut watched = [PollFd::new(&out, PollFlags::OUT)];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

#[cfg(not(unix))]
fn is_closed() -> bool {
    false
}

/// As [`print`], with a line end.
pub fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

/// Writes a line to stderr. If that fails, there is nowhere left to say so.
pub fn tell(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Runs `work`. If it takes long and stderr is a terminal, a spinner says what it is.
pub fn with_progress<T>(what: &str, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    std::thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            let is_running = |wait| done.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
            if is_running(PATIENCE) {
                let spinner = ProgressBar::new_spinner().with_message(what.to_owned());
                while is_running(TICK) {
                    spinner.tick();
                }
                spinner.finish_and_clear();
            }
        });
        work()
    })
}
