//! The functions that tell a caller, from the sizes of a call, how much memory it takes.

use tensorkiln_ir::kernel::{
    Access, Builder, CompareOp, ControlFlow, Function, Lane, Module, Type, Var,
};
use tensorkiln_ir::limits::MAX_TENSOR_BYTES;
use tensorkiln_ir::{Dim, Program, TensorType, abi};

use crate::emit::SizeVars;
use crate::options::Options;

/// The sizes of the inputs, read from `dims`.
pub fn input_sizes(b: &mut Builder, program: &Program, dims: Var) -> SizeVars {
    let mut sizes = SizeVars::default();
    for (position, size) in program.signature.sizes.iter().enumerate() {
        sizes.define(size.clone(), b.load(Type::I64, Access::at(dims, 8 * position as i32)));
    }
    sizes
}

pub fn is_too_large(b: &mut Builder, sizes: &mut SizeVars, bytes: &Dim) -> Var {
    let (about, limit) =
        (sizes.approximate(b, bytes), b.number(Lane::F64.by(1), MAX_TENSOR_BYTES as f64));
    b.compare(CompareOp::Lt, limit, about)
}

/// The value of `bytes`, or -1 if it is too large. Sizes that fail a guard may make it 0.
fn checked(b: &mut Builder, sizes: &mut SizeVars, bytes: &Dim) -> Var {
    if let Some(bytes) = bytes.as_const() {
        return b.int(if bytes > MAX_TENSOR_BYTES { -1 } else { bytes });
    }
    let (too_large, exact, zero) = (is_too_large(b, sizes, bytes), sizes.emit(b, bytes), b.int(0));
    let (refusal, exact) = (b.int(-1), b.max(exact, zero));
    b.select(too_large, refusal, exact)
}

fn bytes_function(name: &str, program: &Program, bytes: &Dim) -> Function {
    let (mut b, [dims]) = Builder::new(name, [Type::I64]);
    let mut sizes = input_sizes(&mut b, program, dims);
    let bytes = checked(&mut b, &mut sizes, bytes);
    b.finish(Some(bytes))
}

/// A function of (output, dims, ..) that returns what `answer` gives for that output, or else 0.
fn output_function<const N: usize>(
    name: &str,
    program: &Program,
    answer: impl Fn(&mut Builder, &mut SizeVars, &TensorType, [Var; N]) -> Var,
) -> Function {
    let (mut b, parameters) = Builder::new(name, [Type::I64; N]);
    let mut sizes = input_sizes(&mut b, program, parameters[1]);
    for (position, (_, ty)) in program.signature.outputs.iter().enumerate() {
        let asked = b.compare_to(CompareOp::Eq, parameters[0], position as i64);
        b.when(asked, |b| {
            let result = answer(b, &mut sizes, ty, parameters);
            b.fail_if(asked, result);
        });
    }
    let none = b.int(0);
    b.finish(Some(none))
}

pub fn add(program: &Program, options: &Options, module: &mut Module) {
    let arena = &program.temporary_bytes + &program.worker_bytes;
    module.functions.push(bytes_function(abi::ARENA_BYTES, program, &arena));
    module.functions.push(bytes_function(abi::WORKER_BYTES, program, &program.worker_bytes));
    if !options.output_queries {
        return;
    }
    module.functions.push(output_function(abi::OUTPUT_BYTES, program, |b, sizes, ty, [_, _]| {
        if ty.shape.iter().any(Dim::is_late) { b.int(0) } else { checked(b, sizes, &ty.bytes()) }
    }));
    module.functions.push(output_function(
        abi::OUTPUT_SHAPE,
        program,
        |b, sizes, ty, [_, _, shape]| {
            for (axis, size) in ty.shape.iter().enumerate() {
                let size = if size.is_late() { b.int(-1) } else { sizes.emit(b, size) };
                b.store(Access::at(shape, 8 * axis as i32), size);
            }
            b.int(ty.rank() as i64)
        },
    ));
}
