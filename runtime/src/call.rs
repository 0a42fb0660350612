//! One call of an [`Executable`]: checking the inputs, binding the sizes, and running.
//!
//! Whole models may take less than 100 ns, so a repeated call compares shapes, stores pointers and
//! does nothing else. All that builds a message is kept out of line.

use std::sync::atomic::AtomicI32;
use std::time::{Duration, Instant};

use tensorkiln_ir::{Array, Bytes, DType, Error, ErrorKind, Result, ensure};

use crate::denormals::DenormalMode;
use crate::executable::Axis;
use crate::host::Context;
use crate::lease::Lease;
use crate::{Buffer, Executable, HostFunction, Workspace};

/// A borrowed tensor.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: &'a [usize],
    /// Row-major elements, of any alignment. `None` for a state that is updated in place: its
    /// value is in the buffer that the caller gives for the state's output.
    pub bytes: Option<&'a [u8]>,
}

impl<'a> Input<'a> {
    /// A tensor whose elements are `bytes`.
    #[inline]
    pub fn new(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Self {
        Self { dtype, shape, bytes: Some(bytes) }
    }

    /// A state whose value is in the buffer of its output.
    #[inline]
    pub fn in_place(dtype: DType, shape: &'a [usize]) -> Self {
        Self { dtype, shape, bytes: None }
    }
}

impl<'a> From<&'a Array> for Input<'a> {
    #[inline]
    fn from(array: &'a Array) -> Self {
        Self::new(array.dtype(), array.shape(), array.bytes())
    }
}

/// What may differ from one call to the next.
#[derive(Default)]
pub struct CallOptions<'a> {
    /// Runs the program's `EnvFunc`s, on the calling thread.
    pub host: Option<&'a HostFunction<'a>>,
    /// The call fails soon after this becomes other than 0.
    pub cancel: Option<&'a AtomicI32>,
    /// For a program compiled for profiling: one for each of
    /// [`Program::calls`](tensorkiln_ir::Program::calls).
    pub times: Option<&'a mut [Timing]>,
}

/// What is measured of one kernel call, which a loop may make many times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timing {
    /// Each time adds to it.
    pub time: Duration,
    /// The most pieces that threads were given to share, and 1 if it ran alone.
    pub tasks: u64,
    /// How many times it ran.
    pub count: u64,
    /// When each run started and how long it took, for the first [`Timing::KEPT_RUNS`].
    pub runs: Vec<(Instant, Duration)>,
    /// The values of the call's sizes in its last run.
    pub sizes: Vec<i64>,
}

impl Timing {
    /// A loop may make any number of runs.
    pub const KEPT_RUNS: usize = 1000;

    pub(crate) fn add_run(&mut self, start: Instant, time: Duration) {
        (self.time, self.count) = (self.time.saturating_add(time), self.count + 1);
        if self.runs.len() < Self::KEPT_RUNS {
            self.runs.push((start, time));
        }
    }
}

impl Default for Timing {
    fn default() -> Self {
        Self { time: Duration::ZERO, tasks: 1, count: 0, runs: Vec::new(), sizes: Vec::new() }
    }
}

/// A call whose inputs fit, and whose sizes are known.
pub struct Prepared<'a>(Lease<'a>);

impl Executable {
    /// Checks `inputs`, which are in the signature's order, and binds the sizes.
    #[inline(always)]
    pub fn prepare<'a>(
        &'a self,
        inputs: impl IntoIterator<Item = Input<'a>>,
    ) -> Result<Prepared<'a>> {
        Prepared::new(Lease::from_pool(self), inputs)
    }

    /// As [`Executable::prepare`], in a workspace of the caller's.
    #[inline(always)]
    pub fn prepare_in<'a>(
        &'a self,
        workspace: &'a mut Workspace,
        inputs: impl IntoIterator<Item = Input<'a>>,
    ) -> Result<Prepared<'a>> {
        Prepared::new(Lease::from_caller(self, workspace), inputs)
    }

    /// Runs the program on `inputs`, and gives its outputs.
    pub fn call(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        self.prepare(inputs.iter().map(Input::from))?.run(CallOptions::default())
    }

    /// Runs the entry function.
    ///
    /// # Safety
    /// `workspace` must be planned for this executable, with the address of a whole buffer for
    /// each input and output.
    #[inline(always)]
    pub(crate) unsafe fn enter(
        &self,
        workspace: &mut Workspace,
        context: &mut Context,
    ) -> Result<()> {
        let mut host = context.table();
        let _mode = DenormalMode::set(self.settings.flush_denormals);
        // SAFETY: the caller says so, and a planned arena is as long as the program asked for.
        let status = unsafe {
            (self.entry)(
                workspace.input_addresses.as_ptr().cast(),
                workspace.output_addresses.as_ptr().cast(),
                workspace.sizes.as_ptr(),
                self.params.address().cast(),
                self.blob_table.as_ptr().cast(),
                workspace.arena.address().cast(),
                &mut host,
            )
        };
        match status {
            0 => Ok(()),
            _ => {
                let fault = self.explain(status, host.evidence, &workspace.sizes);
                Err(context.failure(fault, host.evidence.finding))
            }
        }
    }

    #[cold]
    fn wrong_count(&self, outputs: bool, given: usize) -> Error {
        let signature = self.signature();
        let (kind, ports) =
            if outputs { ("outputs", &signature.outputs) } else { ("inputs", &signature.inputs) };
        let names: Vec<_> = ports.iter().map(|(name, _)| name).collect();
        mismatch(format!("the function has {} {kind}, {names:?}, but got {given}", names.len()))
    }

    /// Says why `input` does not fit its position.
    #[cold]
    fn wrong_tensor(&self, position: usize, input: Input, sizes: &[i64]) -> Error {
        let (signature, shape) = (self.signature(), input.shape);
        let (name, ty) = &signature.inputs[position];
        let describe = |problem: String| mismatch(format!("input {name:?} {problem}"));
        if input.dtype != ty.dtype {
            return describe(format!("holds {}, but must hold {}", input.dtype, ty.dtype));
        }
        let axes = || self.axes[position].iter().zip(shape);
        let differs =
            axes().any(|axis| matches!(axis, (Axis::Fixed(fixed), size) if fixed != size));
        if shape.len() != ty.rank() || differs {
            return describe(format!("has shape {shape:?}, but must have shape {:?}", ty.shape));
        }
        for (axis, &size) in axes() {
            if let Axis::Repeats(at) = *axis
                && sizes[at] != size as i64
            {
                let binds =
                    |axes: &Vec<_>| axes.iter().any(|a| matches!(*a, Axis::Binds(b) if b == at));
                let first = &signature.inputs[self.axes.iter().position(binds).unwrap_or(0)].0;
                let (size, value) = (signature.sizes[at].name(), sizes[at]);
                let message =
                    describe(format!("has shape {shape:?}, but {first:?} set {size} to {value}"));
                return Error::conflicting_sizes(size, message);
            }
        }
        describe(match input.bytes {
            _ if shape.iter().any(|&size| size > i64::MAX as usize) => {
                format!("has shape {shape:?}, which is too large")
            }
            Some(bytes) => {
                format!("has {} bytes, which do not make {}{shape:?}", bytes.len(), ty.dtype)
            }
            None => "is not a state, so it cannot be updated in place".to_owned(),
        })
    }
}

impl<'a> Prepared<'a> {
    #[inline(always)]
    fn new(mut lease: Lease<'a>, inputs: impl IntoIterator<Item = Input<'a>>) -> Result<Self> {
        let (executable, workspace) = (lease.executable, &mut *lease);
        workspace.in_place = false;
        if executable.settings.fenced {
            workspace.fenced_inputs.clear();
        }
        if workspace.owner != executable.id {
            workspace.adopt(executable);
        }
        let (signature, mut inputs) = (executable.signature(), inputs.into_iter());
        for (position, (axes, (_, ty))) in executable.axes.iter().zip(&signature.inputs).enumerate()
        {
            let input = inputs.next().ok_or_else(|| executable.wrong_count(false, position))?;
            let mut fits = input.dtype == ty.dtype && input.shape.len() == axes.len();
            let mut bytes = ty.dtype.size();
            for (&axis, &size) in axes.iter().zip(input.shape) {
                bytes = bytes.saturating_mul(size);
                match axis {
                    Axis::Fixed(fixed) => fits &= size == fixed,
                    Axis::Repeats(at) => fits &= workspace.sizes[at] == size as i64,
                    Axis::Binds(at) => {
                        fits &= size as i64 >= 0;
                        workspace.planned &= workspace.sizes[at] == size as i64;
                        workspace.sizes[at] = size as i64;
                    }
                }
            }
            fits &= match input.bytes {
                Some(given) => given.len() == bytes,
                None => signature.states.iter().any(|state| state.input == position),
            };
            if !fits {
                return Err(executable.wrong_tensor(position, input, &workspace.sizes));
            }
            workspace.in_place |= input.bytes.is_none();
            workspace.input_addresses[position] = match input.bytes {
                Some(given) if executable.settings.fenced => {
                    fence(given, &mut workspace.fenced_inputs)?
                }
                Some(given) => given.as_ptr() as usize,
                None => 0,
            };
        }
        if inputs.next().is_some() {
            return Err(executable.wrong_count(false, signature.inputs.len() + 1 + inputs.count()));
        }
        if !workspace.planned {
            workspace.plan(executable)?;
        }
        Ok(Self(lease))
    }

    /// The value of each of the signature's sizes.
    #[inline]
    pub fn sizes(&self) -> &[i64] {
        &self.0.sizes
    }

    /// The shape of an output, unless it depends on data.
    #[inline]
    pub fn output_shape(&self, output: usize) -> Option<&[usize]> {
        self.0.output_shape(output)
    }

    /// The arena that this call uses.
    pub fn arena_bytes(&self) -> usize {
        self.0.arena_needed
    }

    /// Runs into new arrays.
    pub fn run(self, options: CallOptions) -> Result<Vec<Array>> {
        let count = self.0.executable.signature().outputs.len();
        self.run_with((0..count).map(|_| None), options)
    }

    /// Runs into the caller's buffers, each exactly as long as its output.
    #[inline(always)]
    pub fn run_into<'b>(
        self,
        outputs: impl IntoIterator<Item = &'b mut [u8]>,
        options: CallOptions,
    ) -> Result<()> {
        self.run_with(outputs.into_iter().map(Some), options).map(drop)
    }

    /// Runs into the caller's buffer where an output has one, and returns the other outputs in order.
    #[inline(always)]
    pub fn run_with<'b>(
        mut self,
        outputs: impl IntoIterator<Item = Option<&'b mut [u8]>>,
        mut options: CallOptions,
    ) -> Result<Vec<Array>> {
        let (executable, workspace) = (self.0.executable, &mut *self.0);
        let (mut outputs, mut new) = (outputs.into_iter(), Vec::new());
        for (position, planned) in workspace.outputs.iter().enumerate() {
            let given = outputs.next().ok_or_else(|| executable.wrong_count(true, position))?;
            workspace.output_addresses[position] = match (given, planned) {
                (Some(given), Some((_, bytes))) if given.len() == *bytes => given.as_mut_ptr(),
                (Some(given), _) => return Err(bad_buffer(executable, workspace, position, given)),
                (None, planned) => {
                    let bytes = planned.as_ref().map_or(0, |(_, bytes)| *bytes);
                    let buffer = match executable.settings.fenced {
                        true => Buffer::fenced(bytes)?,
                        // SAFETY: it is read only if the program succeeds, and so has filled it.
                        false => unsafe { Buffer::unwritten(bytes)? },
                    };
                    let address = buffer.address();
                    new.push((position, buffer));
                    address
                }
            } as usize;
        }
        if outputs.next().is_some() {
            return Err(executable.wrong_count(true, workspace.outputs.len() + 1 + outputs.count()));
        }
        if workspace.in_place {
            tie_states(executable, workspace, &new)?;
        }
        let key = if executable.metadata.is_random { executable.series.next() } else { [0; 2] };
        let mut context = Context::new(executable, workspace, &mut options, key);
        // SAFETY: each input and output is borrowed for this call, and as long as the sizes make it.
        let outputs = match unsafe { executable.enter(workspace, &mut context) } {
            Ok(()) if new.is_empty() => Ok(Vec::new()),
            Ok(()) => collect_outputs(executable, workspace, new, &mut context),
            Err(error) => Err(error),
        };
        context.finish(workspace);
        outputs
    }
}

pub(crate) fn mismatch(message: String) -> Error {
    Error::of(ErrorKind::ArgumentMismatch, message)
}

#[cold]
fn fence(bytes: &[u8], copies: &mut Vec<Buffer>) -> Result<usize> {
    let mut copy = Buffer::fenced(bytes.len())?;
    copy.copy_from_slice(bytes);
    let address = copy.address() as usize;
    copies.push(copy);
    Ok(address)
}

#[cold]
fn bad_buffer(
    executable: &Executable,
    workspace: &Workspace,
    output: usize,
    given: &[u8],
) -> Error {
    let (name, ty) = &executable.signature().outputs[output];
    mismatch(match &workspace.outputs[output] {
        Some((shape, bytes)) => format!(
            "output {name:?} is {}{shape:?}, of {bytes} bytes, but its buffer has {}",
            ty.dtype,
            given.len()
        ),
        None => format!(
            "the size of output {name:?} depends on data, so it cannot go in a given buffer"
        ),
    })
}

fn tie_states(
    executable: &Executable,
    workspace: &mut Workspace,
    new: &[(usize, Buffer)],
) -> Result<()> {
    let signature = executable.signature();
    for state in &signature.states {
        if workspace.input_addresses[state.input] == 0 {
            ensure!(
                new.iter().all(|&(position, _)| position != state.output),
                "state {:?} is updated in place, so its output needs a buffer",
                signature.inputs[state.input].0
            );
            workspace.input_addresses[state.input] = workspace.output_addresses[state.output];
        }
    }
    Ok(())
}

fn collect_outputs(
    executable: &Executable,
    workspace: &Workspace,
    new: Vec<(usize, Buffer)>,
    context: &mut Context,
) -> Result<Vec<Array>> {
    let arrays = new.into_iter().map(|(position, buffer)| {
        let (name, ty) = &executable.signature().outputs[position];
        let (shape, buffer) = match &workspace.outputs[position] {
            Some((shape, _)) => (shape.clone(), buffer),
            None => (context.take_output(position))
                .ok_or_else(|| Error::new(format!("the program did not make output {name:?}")))?,
        };
        Array::new(ty.dtype, shape, Bytes::from_owner(buffer))
    });
    arrays.collect()
}
