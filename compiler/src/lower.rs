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
    for result in results.into_iter().filter_map(OnceLock::into_inner) {
        let (functions, info, uses) = result?;
        module.functions.extend(functions);
        kernels.push(info);
        for new in uses {
            match routines.iter_mut().find(|known| known.name == new.name) {
                Some(known) => known.variants |= new.variants,
                None => routines.push(new),
            }
        }
    }
    module.functions.extend(routines.iter().map(|it| (it.generate)(*target, it.variants)));
    Ok(Lowered { module, kernels })
}

fn kernel(
    blueprint: &Blueprint,
    number: usize,
    target: &Target,
    options: &Options,
) -> Result<Functions> {
    let (kind, name) = (&blueprint.kind, format!("{}_{number}", blueprint.kind.name()));
    let (prologue, own) = (kind.prologue(target), Box::new(|e: &mut _| kind.lower(e)));
    let (mut functions, mut info, mut routines) =
        function(blueprint, &name, (target, options), prologue.is_some(), own)?;
    if let Some(Prologue { bytes, lower }) = prologue {
        let (first, mut its, more) =
            function(blueprint, &format!("{name}_prologue"), (target, options), true, lower)?;
        info.scratch_bytes = info.scratch_bytes.maximum(&its.scratch_bytes);
        its.scratch_bytes = info.scratch_bytes.clone();
        info.prologue = Some((Box::new(its), bytes));
        functions.extend(first);
        routines.extend(more);
    }
    Ok((functions, info, routines))
}

type Functions = (Vec<Function>, KernelInfo, Vec<RoutineUse>);

/// If it `shares`, [`Storage::Shared`] is the last of its buffers.
fn function(
    blueprint: &Blueprint,
    name: &str,
    (target, options): (&Target, &Options),
    shares: bool,
    lower: Lowering,
) -> Result<Functions> {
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
    Ok((vec![e.b.finish(Some(success))], info, e.routines))
}
