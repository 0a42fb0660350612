//! Lowering: each blueprint to one function of kernel IR, vectorized for the target.

use std::sync::OnceLock;

use cranelift_entity::{EntityRef, PrimaryMap};
use tensorkiln_ir::kernel::{Access, Builder, Function, Module, Type};
use tensorkiln_ir::{DType, Dim, Result, Symbol, Target, ensure};

use crate::bind::{Binding, Blueprint, BlueprintId, Bound};
use crate::emit::{Emitter, KernelFrame, RoutineUse};
use crate::fused::{Lowering, Prologue};
use crate::stage::Storage;
use crate::{Options, Share};

/// What a call must know of a kernel's function.
pub struct KernelInfo {
    pub name: String,
    pub sizes: Vec<Symbol>,
    pub tasks: Dim,
    pub scratch_bytes: Dim,
    pub operations: Dim,
    pub cycles: Dim,
    /// The function that runs first, and the bytes that it leaves in one more argument.
    pub prologue: Option<(Box<KernelInfo>, Dim)>,
}

pub struct Lowered {
    /// The kernels, and then the routines that they call.
    pub module: Module,
    pub kernels: PrimaryMap<BlueprintId, KernelInfo>,
}

impl std::fmt::Display for Lowered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.module.fmt(f)
    }
}

/// A kernel's function or its prologue's, with what a call must know and the routines that it calls.
struct LoweredFunction {
    function: Function,
    info: KernelInfo,
    routines: Vec<RoutineUse>,
}

/// The functions of `bound`, which are lowered through `share`.
pub fn lower(bound: &Bound, target: &Target, options: &Options, share: Share) -> Result<Lowered> {
    let results: Vec<_> = bound.blueprints.keys().map(|_| OnceLock::new()).collect();
    share(results.len(), &|number| {
        results[number].get_or_init(|| {
            kernel(&bound.blueprints[BlueprintId::new(number)], number, target, options)
        });
    });
    let (mut module, mut kernels) = (Module::default(), PrimaryMap::new());
    let mut routines: Vec<RoutineUse> = Vec::new();
    let mut add = |lowered: LoweredFunction| {
        module.functions.push(lowered.function);
        for new in lowered.routines {
            match routines.iter_mut().find(|known| known.name == new.name) {
                Some(known) => known.variants |= new.variants,
                None => routines.push(new),
            }
        }
        lowered.info
    };
    for result in results.into_iter().filter_map(OnceLock::into_inner) {
        let (own, prologue) = result?;
        let mut info = add(own);
        if let Some((prologue, bytes)) = prologue {
            let mut first = add(prologue);
            info.scratch_bytes = info.scratch_bytes.maximum(&first.scratch_bytes);
            first.scratch_bytes = info.scratch_bytes.clone();
            info.prologue = Some((Box::new(first), bytes));
        }
        kernels.push(info);
    }
    module.functions.extend(routines.iter().map(|it| (it.generate)(*target, it.variants)));
    Ok(Lowered { module, kernels })
}

/// The kernel's own function, and any prologue with the bytes that it fills.
fn kernel(
    blueprint: &Blueprint,
    number: usize,
    target: &Target,
    options: &Options,
) -> Result<(LoweredFunction, Option<(LoweredFunction, Dim)>)> {
    let (kind, name) = (&blueprint.kind, format!("{}_{number}", blueprint.kind.name()));
    let prologue = kind.prologue(target);
    let shares = prologue.is_some();
    let emit = |name: &str, lower| function(blueprint, name, target, options, shares, lower);
    let own = emit(&name, Box::new(|e: &mut _| kind.lower(e)))?;
    let Some(Prologue { bytes, lower }) = prologue else { return Ok((own, None)) };
    Ok((own, Some((emit(&format!("{name}_prologue"), lower)?, bytes))))
}

/// If it `shares`, [`Storage::Shared`] is the last of its buffers.
fn function(
    blueprint: &Blueprint,
    name: &str,
    target: &Target,
    options: &Options,
    shares: bool,
    lower: Lowering,
) -> Result<LoweredFunction> {
    let (Blueprint { kind, tensors }, sizes) = (blueprint, blueprint.kind.parts().symbols());
    let (b, [args, record, scratch, begin, end]) = Builder::new(name, [Type::I64; 5]);
    let buffers = tensors.values().filter(|it| matches!(it.0, Binding::Argument(_))).count()
        + usize::from(shares);
    let host = Access::at(args, 8 * (buffers + sizes.len() + 1) as i32);
    let (storage, scratch_bytes) = Default::default();
    let mut e = Emitter::new(
        b,
        *target,
        KernelFrame { storage, host, scratch, scratch_bytes, share: begin..end },
    );
    e.batch_invariant = options.batch_invariant;
    let word = |b: &mut Builder, address, offset: usize| {
        let address = b.plus(address, offset as i64);
        b.load_invariant(Type::I64, Access::at(address, 0))
    };
    for (position, symbol) in sizes.iter().enumerate() {
        let value = word(&mut e.b, args, 8 * (buffers + position));
        e.sizes.define(symbol.clone(), value);
    }
    for (tensor, &(binding, dtype)) in tensors {
        let start = match binding {
            Binding::Argument(position) => word(&mut e.b, args, 8 * position),
            Binding::Record(offset) => e.b.plus(record, offset as i64),
            Binding::Blob(offset) => {
                let table = word(&mut e.b, args, 8 * (buffers + sizes.len()));
                let index = word(&mut e.b, record, offset);
                let entry = e.b.step(table, index, 8);
                word(&mut e.b, entry, 0)
            }
            Binding::Scratch => scratch,
        };
        e.place(Storage::Tensor(tensor), start, dtype);
    }
    if shares {
        let start = word(&mut e.b, args, 8 * (buffers - 1));
        e.place(Storage::Shared, start, DType::U8);
    }
    let (tasks, work) = (lower(&mut e), kind.cost());
    ensure!(!e.sizes.has_overflowed, "an address is too large to compute");
    let (cycles, operations, scratch_bytes) =
        (work.cycles(target), work.operations, e.frame.scratch_bytes);
    let success = e.b.constant(Type::I32, 0);
    let info = KernelInfo {
        name: name.to_owned(),
        sizes,
        tasks,
        scratch_bytes,
        operations,
        cycles,
        prologue: None,
    };
    Ok(LoweredFunction { function: e.b.finish(Some(success)), info, routines: e.routines })
}
