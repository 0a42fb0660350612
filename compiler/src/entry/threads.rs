//! The two functions through which a long kernel runs: on the host's threads, and in slices between
//! which it can be cancelled.

use std::mem::offset_of;

use tensorkiln_ir::abi::Host;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, Callee, CompareOp, ControlFlow, Function, Inst, Type,
};

use super::checks::stops_kernels;
use super::host::field;

/// `int32_t (host or null, kernel, args, record, scratch, scratch bytes of a worker, tasks, cycles)`.
/// With 0 for the cycles, it cannot be cancelled.
pub const SPREAD: &str = "spread";
const TASK: &str = "spread_task";

/// The status of a kernel that was cancelled.
pub const STOPPED: i64 = -1;

/// A slice is about 2 to this power of cycles: a few milliseconds, and far more than starting costs.
const SLICE_BITS: i64 = 24;

/// A job is seven words (kernel, args, record, scratch, scratch bytes of a worker, cancel flag or
/// null, tasks of a slice), then its status.
const STATUS: i32 = 56;

pub fn spread() -> Function {
    let (mut b, [host, kernel, arguments, record, scratch, stride, tasks, cycles]) =
        Builder::new(SPREAD, [Type::I64; 8]);
    let (given, zero, one) = (b.compare_to(CompareOp::Ne, host, 0), b.int(0), b.int(1));
    b.when(given, |b| {
        let [parallel_for, workers, context, flag] = [
            offset_of!(Host, parallel_for),
            offset_of!(Host, workers),
            offset_of!(Host, context),
            offset_of!(Host, cancel),
        ]
        .map(|at| field(b, host, at));
        let cancellable = b.compare_to(CompareOp::Ne, cycles, 0);
        let flag = b.select(cancellable, flag, zero);
        let (watched, slices) = (
            b.compare_to(CompareOp::Ne, flag, 0),
            b.immediate(BinaryOp::ShrUnsigned, cycles, SLICE_BITS),
        );
        let slices = b.select(watched, slices, one);
        let slice = b.div(tasks, slices);
        let (job, slice) = (b.slot(STATUS as usize + 8), b.max(slice, one));
        let words = [kernel, arguments, record, scratch, stride, flag, slice, zero];
        for (position, word) in words.into_iter().enumerate() {
            b.store(Access::at(job, 8 * position as i32), word);
        }
        let fewest = b.min(workers, tasks);
        let (lent, several) =
            (b.compare_to(CompareOp::Ne, parallel_for, 0), b.compare(CompareOp::Lt, one, fewest));
        let shared = b.and(lent, several);
        b.when(shared, |b| {
            let task = b.pure(Inst::FunctionAddress(TASK.to_owned()), Type::I64);
            b.call_void(Callee::Indirect(parallel_for), &[context, task, job, tasks]);
            // After a fault the kernel runs again on this thread, so that the first is reported.
            let status = b.load(Type::I32, Access::at(job, STATUS));
            let is_final = b.compare_to(CompareOp::Le, status, 0);
            b.fail_if(is_final, status);
        });
        b.call_void(Callee::Local(TASK.to_owned()), &[job, zero, zero, tasks]);
        let status = b.load(Type::I32, Access::at(job, STATUS));
        b.fail_if(given, status);
    });
    let status =
        b.call(Callee::Indirect(kernel), &[arguments, record, scratch, zero, tasks], Type::I32);
    b.finish(Some(status))
}

pub fn task() -> Function {
    let (mut b, [job, worker, begin, end]) = Builder::new(TASK, [Type::I64; 4]);
    let [kernel, arguments, record, scratch, stride, flag, slice] =
        [0, 8, 16, 24, 32, 40, 48].map(|offset| field(&mut b, job, offset));
    let distance = b.mul(worker, stride);
    let scratch = b.add(scratch, distance);
    let (watched, any) =
        (b.compare_to(CompareOp::Ne, flag, 0), b.compare(CompareOp::Lt, begin, end));
    b.while_loop(any, begin, |b, from| {
        let past = b.add(from, slice);
        let (to, never) = (b.min(past, end), b.constant(b.ty(any), 0));
        let stops =
            b.branch(watched, |b, watched| if watched { stops_kernels(b, flag) } else { never });
        let status = b.branch(stops, |b, stops| match stops {
            true => b.constant(Type::I32, STOPPED as u64),
            false => {
                b.call(Callee::Indirect(kernel), &[arguments, record, scratch, from, to], Type::I32)
            }
        });
        let failed = b.compare_to(CompareOp::Ne, status, 0);
        b.when(failed, |b| b.store(Access::at(job, STATUS), status));
        let (succeeded, more) = (b.not(failed), b.compare(CompareOp::Lt, to, end));
        (b.and(succeeded, more), to)
    });
    b.finish(None)
}
