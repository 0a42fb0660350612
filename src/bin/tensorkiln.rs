//! The `tensorkiln` program.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: tensorkiln_runtime::ExitOnExhaustion = tensorkiln_runtime::ExitOnExhaustion;

fn main() -> ExitCode {
    tensorkiln::cli::main(std::env::args_os()).into()
}
