//! The host table of a call in process: threads, memory, `EnvFunc`s and timing.
//!
//! Generated code cannot be unwound through, so nothing here lets a panic out. A callback that
//! fails leaves its error in the [`Context`], and the call reports that with its status.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering;
use std::time::Instant;
use std::{ptr, slice};

use tensorkiln_ir::abi::{self, Finding, Host, Task, View};
use tensorkiln_ir::{DType, Error, ErrorKind, Result, ensure};

use crate::denormals::DenormalMode;
use crate::recycler::Recycler;
use crate::{Buffer, CallOptions, Executable, Input, Timing, Workspace, pool};

/// Runs the `EnvFunc` at a position in [`Program::host_calls`](tensorkiln_ir::Program::host_calls).
pub type HostFunction<'a> = dyn Fn(usize, &[Input], &mut [HostOutput]) -> Result<()> + 'a;

/// A result that an `EnvFunc` fills. It starts as zeros.
#[derive(Debug)]
pub struct HostOutput<'a> {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// Row-major elements.
    pub bytes: &'a mut [u8],
}

/// What the callbacks of one call share. Only the calling thread uses it.
pub(crate) struct Context<'a, 'b> {
    executable: &'a Executable,
    options: &'a mut CallOptions<'b>,
    threads: usize,
    arena_bytes: usize,
    key: [u64; 2],
    /// Made by the first callback that needs it, so that a plain call has nothing to drop.
    callback_state: Option<Box<CallbackState>>,
}

/// What callbacks leave behind. Its workspace keeps it for the next call, for the recycler's sake.
#[derive(Default)]
pub(crate) struct CallbackState {
    pub(crate) temporaries: Recycler,
    outputs: Vec<(usize, Vec<usize>, Buffer)>,
    running: Option<(usize, Instant)>,
    error: Option<Error>,
}

impl<'a, 'b> Context<'a, 'b> {
    #[inline]
    pub(crate) fn new(
        executable: &'a Executable,
        workspace: &mut Workspace,
        options: &'a mut CallOptions<'b>,
        key: [u64; 2],
    ) -> Self {
        let (threads, arena_bytes) = (workspace.threads(executable), workspace.arena_needed);
        Self {
            executable,
            options,
            threads,
            arena_bytes,
            key,
            callback_state: workspace.callback_state.take(),
        }
    }

    #[inline]
    pub(crate) fn finish(self, workspace: &mut Workspace) {
        if let Some(mut callback_state) = self.callback_state {
            callback_state.temporaries.end_call();
            callback_state.outputs.clear();
            workspace.callback_state = Some(callback_state);
        }
    }

    /// The table, which is valid while `self` is neither moved nor used.
    #[inline]
    pub(crate) fn table(&mut self) -> Host {
        Host {
            size: size_of::<Host>(),
            workers: self.threads as i64,
            parallel_for: (self.threads > 1).then_some(parallel_for),
            call: Some(call),
            cancel: self.options.cancel.map_or(ptr::null(), |flag| flag.as_ptr()),
            allocate: Some(allocate),
            release: Some(release),
            key: self.key,
            mark: Some(mark),
            evidence: abi::Evidence::default(),
            context: ptr::from_mut(self).cast(),
        }
    }

    /// The error of a call that ended with `fault`, for which a check left `finding`.
    #[cold]
    pub(crate) fn failure(&mut self, fault: Error, finding: Finding) -> Error {
        let is_cancelled =
            self.options.cancel.is_some_and(|flag| flag.load(Ordering::Relaxed) != 0);
        match self.callback_state().error.take() {
            Some(cause) => cause.at(fault),
            None if is_cancelled && finding == Finding::Nothing => {
                fault.with_kind(ErrorKind::Cancelled)
            }
            None => fault,
        }
    }

    pub(crate) fn take_output(&mut self, position: usize) -> Option<(Vec<usize>, Buffer)> {
        let outputs = &mut self.callback_state().outputs;
        let (_, shape, buffer) = outputs.remove(outputs.iter().rposition(|o| o.0 == position)?);
        Some((shape, buffer))
    }

    fn callback_state(&mut self) -> &mut CallbackState {
        self.callback_state.get_or_insert_default()
    }

    fn timing(&mut self, call: usize) -> Option<&mut Timing> {
        self.options.times.as_mut()?.get_mut(call)
    }

    fn allocate(&mut self, bytes: usize, output: Option<(usize, Vec<usize>)>) -> Result<*mut u8> {
        let settings = self.executable.settings;
        if output.is_none() && settings.max_arena_bytes != usize::MAX {
            let held = self.callback_state().temporaries.asked_bytes();
            let needed = (self.arena_bytes + held).saturating_add(bytes);
            let limit = settings.max_arena_bytes;
            ensure!(
                needed <= limit,
                OutOfMemory,
                "this call needs {needed} bytes, but the limit is {limit}"
            );
        }
        let callback_state = self.callback_state();
        let Some((position, shape)) = output else {
            return match settings.fenced {
                true => Ok(callback_state.temporaries.hold(Buffer::fenced(bytes)?, bytes)),
                false => callback_state.temporaries.allocate(bytes),
            };
        };
        let buffer = match settings.fenced {
            true => Buffer::fenced(bytes)?,
            // SAFETY: a program fills each of its outputs, and those of a call that fails are dropped.
            false => unsafe { Buffer::unwritten(bytes)? },
        };
        let address = buffer.address();
        callback_state.outputs.push((position, shape, buffer));
        Ok(address)
    }
}

/// # Safety
/// `start` must point at `count` values, unless that is 0.
unsafe fn values<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller says so.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

unsafe extern "C" fn parallel_for(context: *mut c_void, task: Task, job: *mut c_void, count: i64) {
    // SAFETY: the table's context is a `Context`, which only this thread uses.
    let context = unsafe { &mut *context.cast::<Context>() };
    if let Some((call, _)) = context.callback_state.as_ref().and_then(|state| state.running)
        && let Some(timing) = context.timing(call)
    {
        // The kernel's own come after those of its prologue.
        timing.tasks = count as u64;
    }
    // SAFETY: the program made the task for this job.
    unsafe { pool::parallel_for(context.threads, task, job, count) }
}

unsafe extern "C" fn allocate(
    context: *mut c_void,
    bytes: usize,
    output: i64,
    shape: *const i64,
    rank: usize,
) -> *mut c_void {
    // SAFETY: the table's context is a `Context`, which only this thread uses.
    let context = unsafe { &mut *context.cast::<Context>() };
    // SAFETY: an output comes with `rank` sizes, none of them negative.
    let shape = || unsafe { values(shape.cast::<usize>(), rank) }.to_vec();
    match context.allocate(bytes, usize::try_from(output).ok().map(|output| (output, shape()))) {
        Ok(address) => address.cast(),
        Err(error) => {
            context.callback_state().error = Some(error);
            ptr::null_mut()
        }
    }
}

unsafe extern "C" fn release(context: *mut c_void, memory: *mut c_void) {
    // SAFETY: the table's context is a `Context`, which only this thread uses.
    let context = unsafe { &mut *context.cast::<Context>() };
    let settings = context.executable.settings;
    // A call with a limit keeps nothing beyond what it counts.
    let keeps = !settings.fenced && settings.max_arena_bytes == usize::MAX;
    context.callback_state().temporaries.release(memory.cast(), keeps);
}

unsafe extern "C" fn mark(context: *mut c_void, call: i64, sizes: *const i64, count: usize) {
    let now = Instant::now();
    // SAFETY: the table's context is a `Context`, which only this thread uses.
    let context = unsafe { &mut *context.cast::<Context>() };
    if let Some((ended, start)) = context.callback_state().running.take()
        && let Some(timing) = context.timing(ended)
    {
        timing.add_run(start, now - start);
        timing.sizes.clear();
        // SAFETY: the program passes the call's own sizes.
        timing.sizes.extend(unsafe { values(sizes, count) });
    }
    context.callback_state().running =
        usize::try_from(call).ok().map(|call| (call, Instant::now()));
}

unsafe extern "C" fn call(context: *mut c_void, call: *const abi::EnvFuncCall) -> i32 {
    // SAFETY: the table's context is a `Context`, and the program passes a whole `EnvFuncCall`.
    let (context, call) = unsafe { (&mut *context.cast::<Context>(), &*call) };
    let _mode = DenormalMode::set(false);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let host = context.options.host.ok_or_else(|| Error::new("the call has no EnvFuncs"))?;
        let parts = |view: &View| {
            // SAFETY: a view has `rank` sizes, none of them negative.
            let shape = unsafe { values(view.shape.cast::<usize>(), view.rank) };
            let dtype = DType::ALL[view.dtype as usize];
            let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
            let data = if bytes == 0 { Buffer::default().address() } else { view.data.cast() };
            (dtype, shape, ptr::slice_from_raw_parts_mut(data, bytes))
        };
        // SAFETY: each view is memory of its shape, and no output overlaps another view.
        let (inputs, mut outputs): (Vec<_>, Vec<_>) = unsafe {
            let inputs = values(call.inputs, call.input_count).iter().map(parts);
            let outputs = values(call.outputs, call.output_count).iter().map(parts);
            let cleared = outputs.map(|(dtype, shape, bytes)| {
                bytes.cast::<u8>().write_bytes(0, bytes.len());
                HostOutput { dtype, shape, bytes: &mut *bytes }
            });
            let inputs = inputs.map(|(dtype, shape, bytes)| Input::new(dtype, shape, &*bytes));
            (inputs.collect(), cleared.collect())
        };
        host(call.index, &inputs, &mut outputs)
    }));
    let outcome = outcome.unwrap_or_else(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| cause.downcast_ref::<&str>().copied());
        Err(Error::new(format!("it panicked: {}", text.unwrap_or("no message"))))
    });
    outcome.map_or_else(
        |error| {
            context.callback_state().error = Some(error.with_kind(ErrorKind::EnvFunc));
            1
        },
        |()| 0,
    )
}
