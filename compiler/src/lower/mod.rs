//! Lowering: one fused kernel to one function of kernel IR, vectorized for the target.

mod access;
mod arithmetic;
mod blocks;
mod convert;
mod cost;
mod depthwise;
mod emitter;
mod evaluate;
mod loops;
mod prefetch;
mod product;
mod row_block;
mod sort;
mod sweep;
mod tile;
mod transpose;
mod winograd;
mod winograd_outliers;

use tensorkiln_ir::kernel::{Access, Builder, Function, Type};
use tensorkiln_ir::{DType, Dim, Result, Symbol, Target, ensure};

pub use self::cost::totals;
use self::emitter::Emitter;
pub use self::emitter::Routine;
use crate::fuse::expr::Memory;
use crate::fuse::kernel::Body;

/// How a kernel finds the memory of one of its slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// At this position among its arguments.
    Argument(usize),
    /// At this offset in its record.
    Record(usize),
    /// In the blob whose index is at this offset in its record.
    Blob(usize),
    /// In scratch, where a row block puts it.
    Scratch,
}

/// All that decides a kernel's code. Kernels with equal ones share a function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Blueprint {
    pub body: Body,
    pub slots: Vec<(Source, DType)>,
}

/// A kernel's function, and what a call of it must know.
pub struct Lowered {
    pub function: Function,
    /// The micro-kernels that it calls.
    pub routines: Vec<Routine>,
    pub sizes: Vec<Symbol>,
    pub tasks: Dim,
    pub scratch_bytes: Dim,
    pub operations: Dim,
    pub cycles: Dim,
}

pub fn lower(
    Blueprint { body, slots }: &Blueprint,
    name: &str,
    target: &Target,
) -> Result<Lowered> {
    let (b, [args, record, scratch, begin, end]) = Builder::new(name, [Type::I64; 5]);
    let buffers = slots.iter().filter(|slot| matches!(slot.0, Source::Argument(_))).count();
    let sizes = body.symbols();
    let host = Access::at(args, 8 * (buffers + sizes.len() + 1) as i32);
    let mut e = Emitter::new(b, target, host, scratch, (begin, end));
    let word = |b: &mut Builder, address, offset: usize| {
        let address = b.plus(address, offset as i64);
        b.load_settled(Type::I64, Access::at(address, 0))
    };
    for (position, symbol) in sizes.iter().enumerate() {
        let value = word(&mut e.b, args, 8 * (buffers + position));
        e.sizes.define(symbol.clone(), value);
    }
    for (slot, &(source, dtype)) in slots.iter().enumerate() {
        let address = match source {
            Source::Argument(position) => word(&mut e.b, args, 8 * position),
            Source::Record(offset) => e.b.plus(record, offset as i64),
            Source::Blob(offset) => {
                let table = word(&mut e.b, args, 8 * (buffers + sizes.len()));
                let index = word(&mut e.b, record, offset);
                let entry = e.b.step(table, index, 8);
                word(&mut e.b, entry, 0)
            }
            Source::Scratch => scratch,
        };
        e.memories.insert(Memory::Slot(slot), (address, dtype));
    }
    let tasks = match body {
        Body::Loops(loops) => e.loops(loops),
        Body::Product(product) => e.product(product),
        Body::RowBlock(parts) => {
            let passed =
                |memory| matches!(memory, Memory::Slot(slot) if slots[slot].0 == Source::Scratch);
            e.row_block(parts, &passed)
        }
        Body::Stencil(stencil) => match stencil.winograd {
            Some((tile, width)) => e.winograd(stencil, tile, width),
            None => e.depthwise(stencil),
        },
        Body::Records { rows, blocks } => e.records(rows, blocks),
        Body::Sort { rows, length } => e.sort(rows, length),
    };
    ensure!(!e.sizes.has_overflowed, "an address is too large to compute");
    let (operations, cycles) = cost::totals(body, target);
    let success = e.b.constant(Type::I32, 0);
    let function = e.b.finish(Some(success));
    Ok(Lowered {
        function,
        routines: e.routines,
        sizes,
        tasks,
        scratch_bytes: e.scratch_bytes,
        operations,
        cycles,
    })
}
