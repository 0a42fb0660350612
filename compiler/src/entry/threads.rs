//! The two functions through which a kernel's tasks reach the host's threads.

use std::mem::offset_of;

use tensorkiln_ir::abi::Host;
use tensorkiln_ir::kernel::{Access, Builder, Callee, CompareOp, Function, Inst, Type};

use super::host::field;

/// `int32_t (host or null, kernel, args, record, scratch, scratch bytes of a worker, tasks)`.
pub const SPREAD: &str = "spread";
const TASK: &str = "spread_task";

/// A job is five words (kernel, args, record, scratch, scratch bytes of a worker), then its status.
const STATUS: i32 = 40;

pub fn spread() -> Function {
    let (mut b, [host, kernel, arguments, record, scratch, stride, tasks]) =
        Builder::new(SPREAD, [Type::I64; 7]);
    let (given, zero) = (b.compare_to(CompareOp::Ne, host, 0), b.int(0));
    b.when(given, |b| {
        let [parallel_for, workers, context] =
            [offset_of!(Host, parallel_for), offset_of!(Host, workers), offset_of!(Host, context)]
                .map(|at| field(b, host, at));
        let (fewest, one) = (b.min(workers, tasks), b.int(1));
        let (lent, several) =
            (b.compare_to(CompareOp::Ne, parallel_for, 0), b.compare(CompareOp::Lt, one, fewest));
        let shared = b.and(lent, several);
        b.when(shared, |b| {
            let (job, task) =
                (b.slot(48), b.pure(Inst::FunctionAddress(TASK.to_owned()), Type::I64));
            for (position, word) in
                [kernel, arguments, record, scratch, stride, zero].into_iter().enumerate()
            {
                b.store(Access::at(job, 8 * position as i32), word);
            }
            b.call_void(Callee::Indirect(parallel_for), &[context, task, job, tasks]);
            let status = b.load(Type::I32, Access::at(job, STATUS));
            b.fail_if(shared, status);
        });
    });
    let status =
        b.call(Callee::Indirect(kernel), &[arguments, record, scratch, zero, tasks], Type::I32);
    b.finish(Some(status))
}

pub fn task() -> Function {
    let (mut b, [job, worker, begin, end]) = Builder::new(TASK, [Type::I64; 4]);
    let [kernel, arguments, record, scratch, stride] =
        [0, 8, 16, 24, 32].map(|offset| field(&mut b, job, offset));
    let distance = b.mul(worker, stride);
    let scratch = b.add(scratch, distance);
    let status =
        b.call(Callee::Indirect(kernel), &[arguments, record, scratch, begin, end], Type::I32);
    let failed = b.compare_to(CompareOp::Ne, status, 0);
    b.when(failed, |b| b.store(Access::at(job, STATUS), status));
    b.finish(None)
}
