//! Calls at sizes that never change, for real time.
//!
//! Everything that follows from the sizes is worked out once, so a call compares each buffer with
//! what it must be, stores its address, and enters the program.

use std::hint::black_box;
use std::sync::atomic::AtomicI32;

use tensorkiln_ir::{DType, Error, Result, Symbol, TensorType, abi, ensure};

use crate::call::mismatch;
use crate::host::Context;
use crate::series::fresh_seed;
use crate::{Buffer, CallOptions, Executable, Input, Workspace};

/// The smallest page of any system.
const PAGE_BYTES: usize = 4096;

/// An input or an output that the caller brings.
struct Port {
    /// In the signature.
    position: usize,
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

/// The arena and the state for calls of one executable at fixed sizes, on the calling thread.
///
/// A call that succeeds makes no allocation, takes no lock and makes no system call, unless the
/// program has a buffer at [`Place::Allocated`](tensorkiln_ir::program::Place).
pub struct FixedCall {
    workspace: Workspace,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    state: Vec<Buffer>,
    /// The next call's. The seed is drawn once, since that may be a system call.
    key: [u64; 2],
}

impl FixedCall {
    /// For these values of the signature's sizes. The state starts as zeros.
    pub fn new(executable: &Executable, sizes: &[i64]) -> Result<Self> {
        let signature = executable.signature();
        let mut workspace = Workspace { is_single_threaded: true, ..Workspace::default() };
        workspace.adopt(executable);
        workspace.sizes = sizes.to_vec();
        workspace.plan(executable)?;
        let value = |symbol: &Symbol| {
            signature.sizes.iter().position(|size| size == symbol).map(|at| sizes[at])
        };
        let port = |(position, (name, ty)): (usize, &(String, TensorType))| {
            let shape = ty.shape.iter().map(|dim| usize::try_from(dim.eval(&value)?).ok());
            let shape: Option<Vec<usize>> = shape.collect();
            let shape = shape.ok_or_else(|| Error::new(format!("{name:?} has no fixed size")))?;
            let bytes = shape.iter().fold(ty.dtype.size(), |all, &size| all.saturating_mul(size));
            Ok(Port { position, dtype: ty.dtype, shape, bytes })
        };
        let ports = |all: &[(String, TensorType)]| -> Result<Vec<Port>> {
            all.iter().enumerate().map(port).collect()
        };
        let (mut inputs, mut outputs) = (ports(&signature.inputs)?, ports(&signature.outputs)?);
        let mut state = Vec::new();
        for pair in &signature.states {
            let buffer = Buffer::zeroed(inputs[pair.input].bytes)?;
            workspace.input_addresses[pair.input] = buffer.address() as usize;
            workspace.output_addresses[pair.output] = buffer.address() as usize;
            state.push(buffer);
        }
        inputs.retain(|port| signature.states.iter().all(|state| state.input != port.position));
        outputs.retain(|port| signature.states.iter().all(|state| state.output != port.position));
        let mut call = Self { workspace, inputs, outputs, state, key: [0, fresh_seed()] };
        call.touch_pages(executable)?;
        call.restart_series();
        Ok(call)
    }

    fn touch_pages(&mut self, executable: &Executable) -> Result<()> {
        // A call on zeros brings in the stack, and the library code that kernels call. Its
        // loops are cancelled from the start, so that none can be endless. Its outcome does not matter.
        let zeros = |ports: &[Port]| -> Result<Vec<(DType, Vec<usize>, Buffer)>> {
            let ports = ports.iter();
            ports
                .map(|port| Ok((port.dtype, port.shape.clone(), Buffer::zeroed(port.bytes)?)))
                .collect()
        };
        let (inputs, mut outputs) = (zeros(&self.inputs)?, zeros(&self.outputs)?);
        let _ = self.run(
            executable,
            inputs.iter().map(|(dtype, shape, bytes)| Input::new(*dtype, shape, bytes)),
            outputs.iter_mut().map(|(dtype, _, bytes)| (*dtype, &mut **bytes)),
            Some(&AtomicI32::new(abi::CANCEL_LOOPS)),
        );
        for buffer in self.state.iter_mut().chain([&mut self.workspace.arena]) {
            black_box(&mut **buffer).fill(0);
        }
        for bytes in executable.blobs().iter().map(|blob| &**blob).chain([executable.params()]) {
            let touched = bytes.iter().step_by(PAGE_BYTES).chain(bytes.last());
            black_box(touched.fold(0, |all, byte| all | byte));
        }
        Ok(())
    }

    /// Runs `executable`, which this was made for, on all inputs and outputs but the state's.
    #[inline]
    pub fn run<'a, 'b>(
        &mut self,
        executable: &Executable,
        inputs: impl ExactSizeIterator<Item = Input<'a>>,
        outputs: impl ExactSizeIterator<Item = (DType, &'b mut [u8])>,
        cancel: Option<&AtomicI32>,
    ) -> Result<()> {
        let (workspace, signature) = (&mut self.workspace, executable.signature());
        ensure!(workspace.owner == executable.id, "the call was made for another program");
        let given = (inputs.len(), outputs.len());
        let mut bound = (0, 0);
        for (port, input) in self.inputs.iter().zip(inputs) {
            let bytes = input.bytes.unwrap_or_default();
            // Not `==`, which would call `memcmp` for a word or two.
            let fits = input.dtype == port.dtype
                && bytes.len() == port.bytes
                && input.shape.iter().eq(&port.shape);
            if !fits {
                return Err(wrong_tensor("input", &signature.inputs, port, input));
            }
            workspace.input_addresses[port.position] = bytes.as_ptr() as usize;
            bound.0 += 1;
        }
        for (port, (dtype, bytes)) in self.outputs.iter().zip(outputs) {
            if dtype != port.dtype || bytes.len() != port.bytes {
                let shape = [bytes.len() / dtype.size()];
                let given = Input::new(dtype, &shape, bytes);
                return Err(wrong_tensor("output", &signature.outputs, port, given));
            }
            workspace.output_addresses[port.position] = bytes.as_mut_ptr() as usize;
            bound.1 += 1;
        }
        if given != bound || bound != (self.inputs.len(), self.outputs.len()) {
            return Err(self.wrong_count(executable, given));
        }
        let mut options = CallOptions { cancel, ..CallOptions::default() };
        let mut context = Context::new(executable, workspace, &mut options, self.key);
        self.key[0] += 1;
        // SAFETY: each address is of the state, or was just set to a borrowed buffer of its size.
        unsafe { executable.enter(workspace, &mut context) }
    }

    /// Makes seeded random operators start their series again. The others go on to new numbers.
    pub fn restart_series(&mut self) {
        self.key = [0, self.key[1].wrapping_add(self.key[0])];
    }

    /// The state, in the signature's order.
    pub fn state(&self) -> &[Buffer] {
        &self.state
    }

    /// As [`FixedCall::state`], to be changed.
    pub fn state_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.state.iter_mut().map(|buffer| &mut **buffer)
    }

    /// The shape of an output that is no state.
    pub fn output_shape(&self, output: usize) -> Option<&[usize]> {
        self.outputs.get(output).map(|port| &*port.shape)
    }

    #[cold]
    fn wrong_count(&self, executable: &Executable, given: (usize, usize)) -> Error {
        let signature = executable.signature();
        let (kind, all, ports, given) = match given.0 == self.inputs.len() {
            true => ("outputs", &signature.outputs, &self.outputs, given.1),
            false => ("inputs", &signature.inputs, &self.inputs, given.0),
        };
        let names: Vec<_> = ports.iter().map(|port| &all[port.position].0).collect();
        mismatch(format!("the function has {} {kind}, {names:?}, but got {given}", names.len()))
    }
}

#[cold]
fn wrong_tensor(kind: &str, all: &[(String, TensorType)], port: &Port, given: Input) -> Error {
    mismatch(format!(
        "{kind} {:?} is {}{:?} in {} bytes, but the runner is made for {}{:?}",
        all[port.position].0,
        given.dtype,
        given.shape,
        given.bytes.unwrap_or_default().len(),
        port.dtype,
        port.shape
    ))
}
