//! Loading a model as the flags and the inputs say.

use std::path::Path;

use tensorkiln::internal::{self, ModelFile};
use tensorkiln::{CompiledFunction, Error, Graph, LoadOptions, Options, Result, Tensor};
use tensorkiln_import::onnx::Input;
use tensorkiln_ir::{self as ir, ensure};

use crate::flags::Flags;
use crate::inputs::{Named, read_one};
use crate::terminal::with_progress;

pub struct Model {
    file: ModelFile,
    /// The inputs as the file declares them, those that become constants included.
    pub declared: Vec<Input>,
}

/// A graph, and the inputs whose data had to be constants of it.
pub struct Loaded {
    pub graph: Graph,
    pub bound: Vec<String>,
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        let file = ModelFile::open(path)?;
        Ok(Self { declared: file.inputs()?, file })
    }

    /// The graph, with what `--dim` and `--const` fix. With `specialize`, the sizes of `given` are
    /// fixed too. An input whose value decides a rank or an axis is taken from `given`.
    pub fn load(&mut self, flags: &Flags, given: &Named, specialize: bool) -> Result<Loaded> {
        let mut options = LoadOptions::new().strict(flags.strict);
        for (name, path) in &flags.constants {
            options = options.constant(name, read_one(path, name)?);
        }
        let mut sizes: Vec<_> = flags
            .dims
            .iter()
            .map(|(name, size)| (name.clone(), *size, "--dim".to_owned()))
            .collect();
        let fixed = sizes.len();
        for input in self
            .declared
            .iter()
            .filter(|input| flags.constants.iter().all(|(name, _)| *name != input.name))
        {
            let Some(tensor) = find(given, &input.name) else { continue };
            match &input.shape {
                Some(shape) => bind_sizes(input, shape, tensor, &mut sizes)?,
                None if specialize => options = options.shape(&input.name, tensor.shape()?),
                None => {
                    let names = (0..tensor.rank()?)
                        .map(|axis| tensorkiln::Dim::named(&format!("{}.{axis}", input.name)));
                    options = options.shape(&input.name, Vec::from_iter(names));
                }
            }
        }
        sizes.truncate(if specialize { sizes.len() } else { fixed });
        options = sizes.iter().fold(options, |options, (name, size, _)| options.dim(name, *size));
        let mut bound = Vec::new();
        loop {
            let error = match with_progress("loading", || self.file.graph(&options)) {
                Ok(graph) => return Ok(Loaded { graph, bound }),
                Err(error) => error,
            };
            let Some(name) =
                error.needed_input().map(str::to_owned).filter(|name| !bound.contains(name))
            else {
                return Err(error);
            };
            let help = || Error::new(format!("{error}\n  help: give it with --const {name}=FILE"));
            options = options.constant(&name, find(given, &name).ok_or_else(help)?.clone());
            bound.push(name);
        }
    }
}

pub fn find<'a>(given: &'a Named, name: &str) -> Option<&'a Tensor> {
    given.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor)
}

/// Checks a tensor against its input, and notes each named size with its value and who gave it.
fn bind_sizes(
    input: &Input,
    declared: &[ir::Dim],
    tensor: &Tensor,
    sizes: &mut Vec<(String, usize, String)>,
) -> Result<()> {
    let (name, shape, dtype) = (&input.name, tensor.shape()?, tensor.dtype()?);
    ensure!(
        dtype == internal::dtype(input.dtype),
        "input {name:?} holds {dtype}, but must hold {}",
        input.dtype
    );
    let clash = declared
        .iter()
        .zip(shape)
        .any(|(size, &given)| size.as_usize().is_some_and(|size| size != given));
    ensure!(
        declared.len() == shape.len() && !clash,
        "input {name:?} has shape {shape:?}, but must have shape {declared:?}"
    );
    for (symbol, &given) in
        declared.iter().zip(shape).filter_map(|(size, given)| Some((size.as_symbol()?, given)))
    {
        match sizes.iter().rfind(|(own, ..)| own == symbol.name()) {
            Some((_, size, giver)) => {
                ensure!(
                    *size == given,
                    "input {name:?} has shape {shape:?}, but {giver} set {symbol} to {size}"
                );
            }
            None => sizes.push((symbol.name().to_owned(), given, format!("{name:?}"))),
        }
    }
    Ok(())
}

/// The tensors of `given`, in the order of `inputs`.
pub fn arguments(inputs: &[tensorkiln::Port], given: &Named) -> Result<Vec<Tensor>> {
    let missing = |port| {
        Error::new(format!("an input is missing: {port}\n  help: give it with --input NAME=FILE"))
    };
    inputs
        .iter()
        .map(|port| find(given, port.name()).cloned().ok_or_else(|| missing(port)))
        .collect()
}

pub fn compile(graph: Graph, options: Options) -> Result<CompiledFunction> {
    with_progress("compiling", || CompiledFunction::from_graph_with(graph, options))
}
