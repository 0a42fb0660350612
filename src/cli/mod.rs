//! The `tensorkiln` program, as a function that the Python package runs too. Each command has a
//! file of its own.

mod bench;
mod build;
mod chat;
mod check;
mod decoder;
mod dot;
mod flags;
mod generate;
mod hub;
mod input_files;
mod inputs;
mod inspect;
mod log;
mod model;
mod profile;
mod run;
mod sampling;
mod table;
mod terminal;
mod text;
mod throughput;
mod tolerance;

use std::ffi::OsString;

use crate::{Backend, Result};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// Compiles tensor graphs to native code, and runs them.
#[derive(Parser)]
#[command(name = "tensorkiln")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: flags::Flags,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Check(check::Check),
    Bench(bench::Bench),
    Inspect(inspect::Inspect),
    Build(build::Build),
    Generate(Box<generate::Generate>),
    /// Print a script that completes this program's arguments in a shell
    Completions {
        shell: clap_complete::Shell,
    },
}

fn version() -> String {
    let backends = if Backend::Llvm.is_available() { "cranelift, llvm" } else { "cranelift" };
    let isa =
        tensorkiln_runtime::host_cpu(None).map_or("none that is supported", |cpu| cpu.isa.name());
    format!("{}\nback ends: {backends}\ninstruction set: {isa}", env!("CARGO_PKG_VERSION"))
}

fn execute(Cli { command, flags }: Cli) -> Result<()> {
    log::start()?;
    flags.check()?;
    match command {
        Command::Run(run) => run.execute(&flags),
        Command::Check(check) => check.execute(&flags),
        Command::Bench(bench) => bench.execute(&flags),
        Command::Inspect(inspect) => inspect.execute(&flags),
        Command::Build(build) => build.execute(&flags),
        Command::Generate(generate) => generate.execute(&flags),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tensorkiln", &mut script);
            terminal::print(String::from_utf8_lossy(&script))
        }
    }
}

/// Runs the program on `arguments`, of which the first is its name, and gives its exit status.
///
/// It acts as a whole process does: it prints, starts logging, and may exit.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let matches = Cli::command().version(&*version().leak()).get_matches_from(arguments);
    match execute(Cli::from_arg_matches(&matches).unwrap_or_else(|usage| usage.exit())) {
        Ok(()) => 0,
        Err(error) => {
            terminal::tell(format_args!("error: {error}"));
            1
        }
    }
}
