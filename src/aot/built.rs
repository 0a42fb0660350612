//! A model that was built ahead of time, loaded into this process.

use std::fmt;
use std::path::Path;

use tensorkiln_ir::{self as ir, FileAccess, ensure};
use tensorkiln_runtime::{CallOptions, Executable, HostOutput, Input};

use crate::tensor::Binding;
use crate::{CancelToken, EnvFunc, Options, OutputBuffer, Port, Result, Tensor, TensorView};

/// The files of a [`Build`](crate::Build), ready to be called without compiling anything.
///
/// As in C, state is further inputs and outputs, after the model's own.
///
/// ```
/// use tensorkiln::{Build, BuiltModel, Options, Tensor, TensorView, jit};
/// let f = jit(|x: &Tensor| (x * 2.0).relu());
/// f.call(&Tensor::from([0.0f32, 0.0]))?;
/// let folder = tempfile::tempdir()?;
/// let system = if cfg!(windows) { "pc-windows-msvc" } else { "unknown-linux-gnu" };
/// let target = format!("{}-{system}", std::env::consts::ARCH);
/// Build::new("net").target(&target).write(&f.take_graph()?, folder.path())?;
///
/// // SAFETY: the files are our own.
/// let model = unsafe { BuiltModel::load(folder.path().join("net.o"), Options::new()) }?;
/// let outputs = model.call(&[TensorView::new(&[3.0f32, -1.0], &[2])])?;
/// assert_eq!(outputs[0].to_vec::<f32>()?, [6.0, 0.0]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub struct BuiltModel {
    executable: Executable,
    functions: Vec<Binding>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl BuiltModel {
    /// Loads an object, with its embedded params or else the `.params` file next to it. The files
    /// may change afterwards. It must be built for Windows on Windows, and as ELF everywhere else.
    ///
    /// Of the options, those on threads, denormals and arenas apply. Each `EnvFunc` that the model
    /// calls must be registered.
    ///
    /// # Safety
    /// The files hold machine code that calls will run, so they must be what a build wrote.
    /// Damage to params is caught; forgery is not.
    #[allow(unsafe_code)]
    pub unsafe fn load(object: impl AsRef<Path>, options: Options) -> Result<Self> {
        // SAFETY: the caller says so.
        unsafe { Self::open(object.as_ref(), FileAccess::Read, &options) }
    }

    /// As [`BuiltModel::load`], but the params file is mapped, so processes share its memory.
    ///
    /// # Safety
    /// As for `load`. Also, the params file must not be written or cut while the model lives.
    #[allow(unsafe_code)]
    pub unsafe fn mmap(object: impl AsRef<Path>, options: Options) -> Result<Self> {
        // SAFETY: the caller says so.
        unsafe { Self::open(object.as_ref(), FileAccess::Map, &options) }
    }

    /// # Safety
    /// As for [`BuiltModel::load`], or for [`BuiltModel::mmap`] if `access` maps.
    #[allow(unsafe_code)]
    unsafe fn open(object: &Path, access: FileAccess, options: &Options) -> Result<Self> {
        ensure!(
            options.dims.is_empty(),
            "a built model's sizes can be bound only when it is built"
        );
        let settings = options.for_driver()?.settings;
        // SAFETY: the caller says so.
        let executable = unsafe { tensorkiln_driver::aot::load(object, access, settings) }?;
        let functions = executable
            .metadata()
            .host_calls
            .iter()
            .map(|call| Ok(EnvFunc::get(&call.name)?.binding()));
        let ports = |ports: &[(String, ir::TensorType)]| {
            Vec::from_iter(ports.iter().map(|(name, ty)| Port::new(name, ty)))
        };
        let signature = executable.signature();
        let (mut inputs, mut outputs) = (ports(&signature.inputs), ports(&signature.outputs));
        Port::explain(signature.legend.as_ref(), &mut inputs, &mut outputs);
        Ok(Self { functions: functions.collect::<Result<_>>()?, inputs, outputs, executable })
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Runs the model into new tensors.
    pub fn call(&self, inputs: &[TensorView<'_>]) -> Result<Vec<Tensor>> {
        self.run(inputs, self.outputs.iter().map(|_| None))?
            .iter()
            .map(Tensor::from_array)
            .collect()
    }

    /// Runs the model into the caller's buffers, each of exactly its output's type and length.
    pub fn call_into(
        &self,
        inputs: &[TensorView<'_>],
        outputs: &mut [OutputBuffer<'_>],
    ) -> Result<()> {
        for (port, buffer) in self.outputs.iter().zip(&*outputs) {
            ensure!(
                port.dtype() == buffer.dtype,
                ArgumentMismatch,
                "the output {port} has a buffer of {}",
                buffer.dtype
            );
        }
        self.run(inputs, outputs.iter_mut().map(|buffer| Some(&mut *buffer.bytes))).map(drop)
    }

    fn run<'a>(
        &self,
        inputs: &[TensorView<'_>],
        outputs: impl Iterator<Item = Option<&'a mut [u8]>>,
    ) -> Result<Vec<ir::Array>> {
        let host = |index: usize, inputs: &[Input], outputs: &mut [HostOutput]| {
            let call = &self.executable.metadata().host_calls[index];
            Ok(Binding::dispatch(&self.functions, call, inputs, outputs)?)
        };
        let token = CancelToken::current();
        let options = CallOptions {
            host: Some(&host),
            cancel: token.as_ref().map(CancelToken::flag),
            times: None,
        };
        Ok(self
            .executable
            .prepare(inputs.iter().map(TensorView::input))?
            .run_with(outputs, options)?)
    }
}

impl fmt::Debug for BuiltModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = f.debug_struct("BuiltModel");
        text.field("inputs", &self.inputs).field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
