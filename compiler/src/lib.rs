//! Internal to tensorkiln, with no stable interface: the passes from a graph to a program.

mod bind;
mod emit;
mod entry;
mod fuse;
mod fused;
mod kernels;
mod layout;
mod lower;
pub mod optimize;
mod options;
mod rewrite;
mod schedule;
mod stage;
#[cfg(test)]
mod tests;
mod vectorize;

pub use kernels::blocks::PANELS as BLOCK_PANELS;
pub use layout::Layout;
pub use options::{Hooks, Options, Share};
use tensorkiln_ir::{Graph, Program, Result, Target};

/// Runs one pass in a `tracing` span of its name, and shows its result, or a part of that, to the hooks.
macro_rules! pass {
    ($hooks:expr, $name:literal, $pass:expr $(, .$part:ident)?) => {{
        let result = {
            let _span = tracing::info_span!($name).entered();
            $pass
        };
        ($hooks.observe)($name, &result$(.$part)?);
        result
    }};
}

/// Compiles `graph` to a program for each of `targets`, with weights in `layout`. The programs
/// differ only in their code and its scratch, so they can share one copy of params and weights.
pub fn compile(
    graph: &Graph,
    layout: &Layout,
    targets: &[Target],
    options: &Options,
    hooks: Hooks,
) -> Result<Vec<Program>> {
    let graph = pass!(hooks, "optimize", optimize(graph, layout, options.strict, hooks)?);
    let fused = pass!(hooks, "fuse", fuse::fuse(&graph, layout, true)?);
    // Before lowering, since equal kernels are found by their records.
    let bound = pass!(hooks, "bind", bind::bind(fused)?);
    let program = |target: &Target| {
        let lowered = pass!(hooks, "lower", lower::lower(&bound, target, options, hooks.share)?);
        let program = pass!(hooks, "schedule", schedule::schedule(&bound, lowered, options));
        Ok(pass!(hooks, "entry", entry::add_entry(program, *target, options), .module))
    };
    targets.iter().map(program).collect()
}

/// The passes from graph to graph.
pub fn optimize(graph: &Graph, layout: &Layout, strict: bool, hooks: Hooks) -> Result<Graph> {
    use optimize::*;
    let graph = {
        let graph = pass!(hooks, "expand_blocks", expand_blocks(graph, layout)?);
        // Before constants are folded, which would hide that weights are 8 bits wide.
        let graph = pass!(hooks, "multiply_in_integers", multiply_in_integers(&graph, strict)?);
        // Early, while each rounding of the graph's own is still a node of its own.
        let graph = pass!(hooks, "widen_halves", widen_halves(&graph, strict)?);
        pass!(hooks, "simplify", simplify(&graph)?)
    };
    // Before products are packed, since small ones are unrolled.
    let graph = pass!(hooks, "lower_recurrences", lower_recurrences(&graph, strict)?);
    let graph = pass!(hooks, "choose_layouts", choose_layouts(&graph, layout, strict)?);
    let graph = pass!(hooks, "pack_weights", pack_weights(&graph, layout)?);
    let graph = pass!(hooks, "prepare_ordered", prepare_ordered(&graph)?);
    let graph = pass!(hooks, "split_long_nodes", split_long_nodes(&graph)?);
    Ok(pass!(hooks, "isolate", isolate(&graph)?))
}

/// Compiles the recipe of a blob. Its products are not packed, so it needs no recipe in turn.
pub fn compile_recipe(graph: &Graph, target: &Target) -> Result<Program> {
    let (graph, options) =
        (optimize::isolate(&*optimize::split_long_nodes(graph)?)?, Options::default());
    let bound = bind::bind(fuse::fuse(&graph, &Layout::for_isa(target.cpu.isa), false)?)?;
    let lowered = lower::lower(&bound, target, &options, Hooks::default().share)?;
    Ok(entry::add_entry(schedule::schedule(&bound, lowered, &options), *target, &options))
}
