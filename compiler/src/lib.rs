//! Internal to tensorkiln, with no stable interface: the passes from a graph to a program.

mod entry;
mod evidence;
mod fuse;
mod lower;
mod microkernel;
mod passes;
mod schedule;
mod sizes;
mod weights;

pub use microkernel::blocks::PANELS as BLOCK_PANELS;
use tensorkiln_ir::{Cpu, Graph, Program, Result, Target};

/// Choices that change the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// Round 16-bit floats after each node, and do not use Winograd's method.
    pub strict: bool,
    /// Tell the host's `mark` when each call starts and ends.
    pub profile: bool,
    /// Ask the host for each temporary, so that a test can fence it.
    pub fenced: bool,
    /// Add the functions that give the outputs' shapes and bytes, as an object file needs.
    pub output_queries: bool,
}

/// Calls its second argument once with each number below its first, on any threads.
pub type Share<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync));

fn in_turn(count: usize, work: &(dyn Fn(usize) + Sync)) {
    (0..count).for_each(work);
}

/// Compiles `graph` for `target`, on the calling thread.
pub fn compile(graph: &Graph, target: &Target, options: &Options) -> Result<Program> {
    compile_on(graph, target, options, &in_turn)
}

/// Compiles `graph` for `target`. Its kernels are lowered through `share`.
pub fn compile_on(
    graph: &Graph,
    target: &Target,
    options: &Options,
    share: Share<'_>,
) -> Result<Program> {
    let graph = optimize(graph, &target.cpu, options.strict)?;
    // Fuses each body as it comes to it, and then lowers the kernels.
    let program = schedule::schedule(&graph, target, options, true, share)?;
    Ok(entry::add_entry(schedule::plan_arena(program), target.cpu, options))
}

/// Compiles the recipe of a blob. Its products are not packed, so it needs no recipe in turn.
pub fn compile_recipe(graph: &Graph, target: &Target) -> Result<Program> {
    let options = Options::default();
    let graph = passes::isolate(&*passes::split_long_nodes(graph)?)?;
    let program = schedule::schedule(&graph, target, &options, false, &in_turn)?;
    Ok(entry::add_entry(schedule::plan_arena(program), target.cpu, &options))
}

/// The passes from graph to graph. They see only the processor, so that every back end gets the
/// same weights.
fn optimize(graph: &Graph, cpu: &Cpu, strict: bool) -> Result<Graph> {
    let mut graph = {
        let expanded = passes::expand_blocks(graph, cpu)?;
        // Early, while each rounding of the graph's own is still a node of its own.
        let widened = passes::widen_halves(&expanded, strict)?;
        passes::simplify(&widened)?
    };
    // Before fusion, so that the permutations it inserts are absorbed.
    graph = passes::choose_layouts(&graph, cpu, strict)?;
    graph = passes::pack_weights(&graph, cpu)?;
    passes::isolate(&*passes::split_long_nodes(&graph)?)
}

/// The graph after the passes that rewrite it, and the text of the kernels that it is fused into.
pub fn explain(graph: &Graph, target: &Target, options: &Options) -> Result<(Graph, String)> {
    let graph = optimize(graph, &target.cpu, options.strict)?;
    let (mut text, mut pending) = (String::new(), vec![&graph]);
    while let Some(body) = pending.pop() {
        let kernels = fuse::fuse(body, &target.cpu, &weights::precomputed(body, true));
        text.extend(kernels.iter().map(|kernel| format!("{kernel}\n")));
        pending.extend(
            body.nodes().iter().flat_map(|node| node.op.bodies()).map(|body| &**body).rev(),
        );
    }
    Ok((graph, text))
}
