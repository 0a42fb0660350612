//! A compiled function's sequence of actions, for a program that wants to see or drive its kernels.

use std::ffi::c_void;

use tensorkiln_ir::program::{self, Place};
use tensorkiln_ir::{self as ir, bail};
use tensorkiln_runtime::Executable;

use super::CompiledFunction;
use crate::tensor::native::inputs_of;
use crate::{Error, Result, Tensor};

/// A kernel. It runs `begin..end` of its parallel range, and returns 0 unless it meets a fault.
///
/// `args` holds the addresses of its outputs and then of its inputs, its sizes as integers, the
/// blob table, and a `tk_host` table. `record` is `params + param_start_offset`.
pub type KernelFn = unsafe extern "C" fn(
    args: *const *mut c_void,
    record: *const c_void,
    scratch: *mut c_void,
    begin: i64,
    end: i64,
) -> i32;

/// What one call of a function does, step by step. Buffers are known by number.
///
/// ```
/// use tensorkiln::{Action, CompiledFunction, Tensor, jit};
/// let (f, x) = (jit(|x: &Tensor| x.softmax(-1)), Tensor::from([1.0f32, 2.0]));
/// f.call(&x)?;
/// let f = CompiledFunction::from_graph(f.take_graph()?)?;
/// let sequence = f.sequence(&[x])?;
/// assert!(matches!(sequence.actions[..], [Action::CallFunction(_)]));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Sequence<'a> {
    /// The steps, in order.
    pub actions: Vec<Action<'a>>,
    /// For each input, the buffers that are it.
    pub inputs: Vec<Vec<usize>>,
    /// For each output, the buffers that are it. The state follows, as it does among the inputs.
    pub outputs: Vec<Vec<usize>>,
    /// Each call's record. It is aligned to 64 bytes.
    pub params: &'a [u8],
    /// The table through which kernels find large weights.
    pub blob_table: *const *const c_void,
}

/// One step of a [`Sequence`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Action<'a> {
    /// A temporary's life starts.
    CreateTmp {
        /// Its number.
        buffer: usize,
        /// Its length.
        bytes: usize,
        /// Where it lies in the arena. An output that takes an operand's place has its offset.
        offset: usize,
    },
    /// The life of the temporary with this number ends.
    DestroyTmp(usize),
    /// A change of layout that no other kernel absorbed.
    TransposeTensor(KernelCall<'a>),
    /// A kernel.
    CallFunction(KernelCall<'a>),
    /// Copies bytes from one buffer to another.
    Copy {
        /// The buffer that is read.
        from: usize,
        /// The buffer that is written.
        to: usize,
        /// How many.
        bytes: usize,
    },
}

/// One call of a kernel.
#[derive(Debug)]
#[non_exhaustive]
pub struct KernelCall<'a> {
    /// The ONNX nodes or the source lines that were fused into it.
    pub origins: Vec<&'a str>,
    /// The kernel's name. Equal layers share one.
    pub func_name: &'a str,
    /// The address of its code, a [`KernelFn`], valid while the function lives.
    pub function: *const c_void,
    /// The buffers that it reads.
    pub inputs: Vec<usize>,
    /// The buffers that it writes.
    pub outputs: Vec<usize>,
    /// The sizes among its arguments.
    pub sizes: Vec<usize>,
    /// Where its record starts in params.
    pub param_start_offset: usize,
    /// The end of its parallel range, which starts at 0.
    pub tasks: usize,
    /// The scratch memory that it needs, aligned to 64 bytes.
    pub scratch_bytes: usize,
}

impl CompiledFunction {
    /// The actions of a call on tensors shaped like `inputs`.
    ///
    /// It fails where they depend on data: for a branch, a loop, a late size or an `EnvFunc`.
    /// `tensorkiln inspect --emit sequence` prints those too.
    pub fn sequence<'a>(&'a self, inputs: &[Tensor]) -> Result<Sequence<'a>> {
        let native = self.loaded()?.native()?;
        let executable: &Executable = &native.compiled;
        let (signature, values) =
            (executable.signature(), native.sizes(&inputs_of(&Vec::from_iter(inputs))?)?);
        let schedule = executable.metadata().schedule.as_ref();
        let schedule =
            schedule.ok_or_else(|| Error::new("the function's actions are not known"))?;
        let value = |symbol: &ir::Symbol| {
            Some(values[signature.sizes.iter().position(|own| own == symbol)?])
        };
        let number = |size: &ir::Dim| {
            let number = size.eval(&value).and_then(|number| usize::try_from(number).ok());
            number
                .ok_or_else(|| Error::new(format!("the size {size} is not known before the call")))
        };
        let id = |buffer: &program::Buffer| buffer.as_u32() as usize;
        let kernel_call = |call: &'a program::Call| -> Result<KernelCall<'a>> {
            let program::Call { origins, func_name, inputs, outputs, sizes, .. } = call;
            Ok(KernelCall {
                origins: origins.iter().map(|origin| &**origin).collect(),
                func_name,
                function: executable
                    .address(func_name)
                    .ok_or_else(|| Error::new(format!("{func_name} has no code")))?
                    .cast(),
                inputs: inputs.iter().map(id).collect(),
                outputs: outputs.iter().map(id).collect(),
                sizes: sizes
                    .iter()
                    .map(|size| number(&size.clone().into()))
                    .collect::<Result<_>>()?,
                param_start_offset: call.param_start_offset,
                tasks: number(&call.tasks)?,
                scratch_bytes: number(&call.scratch_bytes)?,
            })
        };
        let mut actions = Vec::new();
        for action in &schedule.sequence {
            let offset = |buffer: &program::Buffer| match &schedule.buffers[*buffer].place {
                Place::Arena(offset) => Some(offset),
                _ => None,
            };
            actions.extend(match action {
                program::Action::CreateTmp(buffer) => {
                    let bytes = number(&schedule.buffers[*buffer].ty.bytes())?;
                    let offset = offset(buffer).map(number).transpose()?;
                    offset.map(|offset| Action::CreateTmp { buffer: id(buffer), bytes, offset })
                }
                program::Action::DestroyTmp(buffer) => {
                    offset(buffer).map(|_| Action::DestroyTmp(id(buffer)))
                }
                program::Action::TransposeTensor(call) => {
                    Some(Action::TransposeTensor(kernel_call(call)?))
                }
                program::Action::CallFunction(call) => {
                    Some(Action::CallFunction(kernel_call(call)?))
                }
                program::Action::Copy { from, to, bytes } => {
                    Some(Action::Copy { from: id(from), to: id(to), bytes: number(bytes)? })
                }
                program::Action::Check { guard, status } => {
                    let known = guard
                        .condition
                        .map(|size| size.eval(&value).map_or(size.clone(), Into::into));
                    known
                        .decide()
                        .filter(|&holds| holds)
                        .ok_or_else(|| executable.fault(*status))?;
                    None
                }
                _ => bail!("the function's actions depend on data"),
            });
        }
        let buffers_at = |place: Place| {
            schedule
                .buffers
                .iter()
                .filter(|(_, data)| data.place == place)
                .map(|(buffer, _)| id(&buffer))
                .collect()
        };
        Ok(Sequence {
            actions,
            inputs: (0..signature.inputs.len()).map(Place::Input).map(buffers_at).collect(),
            outputs: (0..signature.outputs.len()).map(Place::Output).map(buffers_at).collect(),
            params: executable.params(),
            blob_table: executable.blob_table(),
        })
    }
}
