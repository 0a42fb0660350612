//! Tests of the back ends, the runtime and the driver.

#![allow(unsafe_code)]

mod blocks;
mod cache;
mod calls;
mod graphs;
mod instructions;
mod kernel_files;
mod kernel_text;
mod lifetimes;
mod models;
mod objects;
mod portable;
mod systems;

use tensorkiln_compiler as compiler;
use tensorkiln_driver::Backend;
use tensorkiln_ir::{Graph, Program, Result, Target};

/// The back ends of this build.
fn backends() -> Vec<Backend> {
    let all = [Backend::Cranelift, Backend::Cranelift128, Backend::Llvm];
    all.into_iter().filter(|backend| backend.check_available().is_ok()).collect()
}

/// Whether to run what needs `aarch64-linux-gnu-gcc` and qemu, as `scripts/test.sh` asks.
fn cross_tools() -> bool {
    std::env::var_os("TENSORKILN_TEST_CROSS").is_some()
}

/// Whether buffers may end at an unreadable page. qemu 7.2 faults on the masked-off lanes of an
/// AVX2 load, as no processor does, so `scripts/emulated-tests.sh` turns that off for Haswell.
fn fences() -> bool {
    std::env::var_os("TENSORKILN_TEST_UNFENCED").is_none()
}

/// The program of `graph` for any target, in the layout that suits it.
fn compile_for(graph: &Graph, target: &Target, options: &compiler::Options) -> Result<Program> {
    let layout = compiler::Layout::for_isa(target.cpu.isa);
    Ok(compiler::compile(graph, &layout, &[*target], options, Default::default())?.remove(0))
}
