//! The layouts and signatures that generated code shares with the code that calls it.

use std::ffi::{c_char, c_void};

/// The alignment of params, records, blobs, the arena and each temporary.
pub const ALIGNMENT: usize = 64;

/// The bytes that params keep for their header, before the first record.
pub const PARAMS_HEADER_BYTES: usize = 64;

/// The name of a program's [`EntryFn`].
pub const ENTRY: &str = "entry";
/// The name of the [`BytesFn`] that gives the arena of a call on one thread, or -1 if the sizes
/// are too large. A call whose sizes fail a guard touches no arena.
pub const ARENA_BYTES: &str = "arena_bytes";
/// The name of the [`BytesFn`] that gives what each further worker adds to the arena.
pub const WORKER_BYTES: &str = "worker_bytes";
/// The name of `int64_t (int64_t output, const int64_t *dims)`. It gives 0 for an output that
/// is not there, or whose size depends on data, and -1 if the sizes are too large.
pub const OUTPUT_BYTES: &str = "output_bytes";
/// The name of `int64_t (int64_t output, const int64_t *dims, int64_t *shape)`. It returns the
/// rank, and writes -1 for a size that depends on data.
pub const OUTPUT_SHAPE: &str = "output_shape";

/// Runs a program, and returns 0 or a status: see [`Program::faults`](crate::Program::faults).
///
/// `host` is never null, and its evidence must be writable. The pointer for an output whose size depends on data is not read.
pub type EntryFn = unsafe extern "C" fn(
    inputs: *const *const c_void,
    outputs: *const *mut c_void,
    dims: *const i64,
    params: *const c_void,
    blobs: *const *const c_void,
    arena: *mut c_void,
    host: *mut Host,
) -> i32;

/// A number of bytes, from the sizes of a call.
pub type BytesFn = unsafe extern "C" fn(dims: *const i64) -> i64;

/// Runs `begin..end` of a kernel's parallel range, and returns 0 or the number of its fault.
///
/// `args` holds the outputs, the inputs, the sizes (as integers), the blob table and the host.
pub type KernelFn = unsafe extern "C" fn(
    args: *const *mut c_void,
    record: *const c_void,
    scratch: *mut c_void,
    begin: i64,
    end: i64,
) -> i32;

/// Runs `begin..end` of a job. No two tasks that run at once may have the same `worker`.
pub type Task = unsafe extern "C" fn(job: *mut c_void, worker: i64, begin: i64, end: i64);

/// Runs `task` over ranges that cover `0..count`, and returns when all are done.
pub type ParallelFor =
    unsafe extern "C" fn(context: *mut c_void, task: Task, job: *mut c_void, count: i64);

/// Gives aligned memory, or null. For a temporary `output` is -1 and there is no shape; any
/// other memory is the output at that position, and belongs to the host from then on.
pub type Allocate = unsafe extern "C" fn(
    context: *mut c_void,
    bytes: usize,
    output: i64,
    shape: *const i64,
    rank: usize,
) -> *mut c_void;

/// Is told the position in [`Program::calls`](crate::Program::calls) of the call that starts, or -1
/// when it ends, and the values of that call's `count` sizes.
pub type Mark =
    unsafe extern "C" fn(context: *mut c_void, call: i64, sizes: *const i64, count: usize);

/// What the caller provides to a running program: C's `tk_host`. Any pointer may be null.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// The size of this struct, so that it can grow.
    pub size: usize,
    /// Passed to each callback.
    pub context: *mut c_void,
    /// The workers that `parallel_for` may name, the calling thread included.
    pub workers: i64,
    /// Spreads a kernel over threads.
    pub parallel_for: Option<ParallelFor>,
    /// Runs an `EnvFunc`, and returns 0 on success.
    pub call: Option<unsafe extern "C" fn(context: *mut c_void, call: *const EnvFuncCall) -> i32>,
    /// The program stops soon after this becomes other than 0. See also [`CANCEL_LOOPS`].
    pub cancel: *const i32,
    /// For sizes that depend on data.
    pub allocate: Option<Allocate>,
    /// Takes back a temporary. Each is released, whether the call succeeds or fails.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void, memory: *mut c_void)>,
    /// What random operators make their numbers from: the number of this call in its series, and
    /// then the seed of those that have none of their own.
    pub key: [u64; 2],
    /// Only for programs compiled for profiling, and no part of `tk_host`.
    pub mark: Option<Mark>,
    /// No part of `tk_host` either. A check that fails writes here what it found.
    pub evidence: Evidence,
}

/// A value of [`Host::cancel`] that stops only loops, for a call that is made to warm memory up.
pub const CANCEL_LOOPS: i32 = i32::MIN;

/// The numbers behind a fault, which its fixed message cannot hold.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Evidence {
    /// What the numbers are.
    pub finding: Finding,
    /// As the finding says.
    pub numbers: [i64; 2],
}

/// What a check found of two numbers.
#[repr(i64)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Finding {
    /// No check has failed.
    #[default]
    Nothing,
    /// They differ.
    Unequal,
    /// The first is the greater.
    Greater,
    /// The first is neither 1 nor the second.
    NoBroadcast,
    /// The first is not between 0 and the second.
    Outside,
    /// The first is an index, out of range for an axis whose size is the second.
    Index,
    /// They are too large to compute.
    TooLarge,
}

/// A tensor that a program passes to an `EnvFunc`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// Row-major elements.
    pub data: *mut c_void,
    /// The element type's position in [`DType::ALL`](crate::DType::ALL).
    pub dtype: i64,
    /// The number of axes.
    pub rank: usize,
    /// The size of each.
    pub shape: *const i64,
}

/// One call of an `EnvFunc`, which reads the inputs and fills the outputs.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct EnvFuncCall {
    /// The function's name, ended by a zero byte.
    pub name: *const c_char,
    /// The position in [`Program::host_calls`](crate::Program::host_calls).
    pub index: usize,
    pub attributes: *const u8,
    pub attribute_bytes: usize,
    pub inputs: *const View,
    pub input_count: usize,
    pub outputs: *const View,
    pub output_count: usize,
}
