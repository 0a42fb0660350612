//! Runs a recipe: through Cranelift, or in the interpreter if that ends before compiling would.

use std::sync::OnceLock;

use tensorkiln_ir::graph::{Binary, Unary, interpret};
use tensorkiln_ir::program::Blob;
use tensorkiln_ir::{Array, Error, ErrorKind, Graph, Isa, Node, Op, Result, Target};
use tensorkiln_runtime::{CallOptions, Executable, Input, Settings, host_cpu};

use crate::backend::Backend;
use crate::lower::verified;

/// Compiling a recipe takes as long as the interpreter takes to move this many elements.
const COMPILING_COST: usize = 300_000;
/// The interpreter's arithmetic on one element, in the same unit.
const ARITHMETIC_COST: usize = 16;
/// A recipe keeps an arena up to this size for the next weight of its shape.
const KEPT_ARENA_BYTES: usize = 2 << 20;

/// A recipe, and its code once a blob has needed that.
pub(crate) struct Recipe<'a> {
    graph: &'a Graph,
    /// The number of blobs that it is to make.
    pub uses: usize,
    compiled: OnceLock<Result<Executable>>,
}

/// What the interpreter spends on `node`, if it gives the same bits as compiled code.
fn interpreted_cost(node: &Node) -> Option<usize> {
    let each = match &node.op {
        Op::Input(..) | Op::Constant(_) | Op::Reshape(_) | Op::Bitcast(_) => 0,
        Op::Pad { .. } => 1,
        op if op.is_view() => 1,
        Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)
        | Op::Unary(Unary::Sqrt)
        | Op::Cast(_) => ARITHMETIC_COST,
        _ => return None,
    };
    node.ty.count().as_usize()?.checked_mul(each)
}

impl<'a> Recipe<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, uses: 0, compiled: OnceLock::new() }
    }

    /// Fills `output` from `sources`.
    pub fn run(
        &self,
        sources: &[Array],
        output: &mut [u8],
        max_isa: Option<Isa>,
        threads: usize,
    ) -> Result<()> {
        let mut costs = self.graph.nodes().iter().map(interpreted_cost);
        let cost = costs.try_fold(0, |sum: usize, cost| sum.checked_add(cost?));
        if cost.is_some_and(|cost| cost.saturating_mul(self.uses) <= COMPILING_COST) {
            output.copy_from_slice(interpret(self.graph, sources)?[0].bytes());
            return Ok(());
        }
        let compiled = self.compiled.get_or_init(|| compile(self.graph, max_isa, threads));
        let call =
            compiled.as_ref().map_err(Error::clone)?.prepare(sources.iter().map(Input::from));
        call?.run_into([output], CallOptions::default())?;
        Ok(())
    }
}

#[allow(unsafe_code)]
fn compile(graph: &Graph, max_isa: Option<Isa>, threads: usize) -> Result<Executable> {
    let target = Target::full(host_cpu(max_isa)?);
    let mut program = verified(tensorkiln_compiler::compile_recipe(graph, &target)?)?;
    let code = Backend::default().load(&program.module, target.cpu.isa)?;
    let blobs = program.blobs.iter().map(|blob| match blob {
        Blob::Original(bytes) => Ok(bytes.clone()),
        Blob::Recipe { .. } => Err(Error::of(ErrorKind::Internal, "a recipe needs a recipe")),
    });
    let (blobs, params) = (blobs.collect::<Result<_>>()?, std::mem::take(&mut program.params));
    let settings = Settings { threads, keep_arena_bytes: KEPT_ARENA_BYTES, ..Settings::default() };
    // SAFETY: the compiler has just made the program, and all the rest is made from it.
    unsafe { Executable::new(program.into(), (code, ""), &params, blobs, settings) }
}
