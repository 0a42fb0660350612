//! Loading a model as the flags and the inputs say.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::internal::{self, ModelFile};
use crate::{CompiledFunction, Error, Graph, LoadOptions, Options, Result, Tensor};
use tensorkiln_import::onnx::Input;
use tensorkiln_ir::{self as ir, bail, ensure};

use crate::cli::flags::{Flags, NamedFile};
use crate::cli::hub::{hub_name, locate};
use crate::cli::input_files::read_one;
use crate::cli::inputs::Named;
use crate::cli::terminal::{tell, with_progress};
use crate::cli::text::TextPorts;

pub struct Model {
    file: ModelFile,
    /// The inputs as the file declares them, those that become constants included.
    pub declared: Vec<Input>,
    /// The inputs that have a default.
    pub defaults: Vec<Input>,
    pub text: TextPorts,
    /// What `--const` gives.
    pub constants: Named,
    /// The model's own file, and those of `constants`.
    paths: Vec<PathBuf>,
}

/// A graph, and the inputs whose data had to be constants of it.
pub struct Loaded {
    pub graph: Graph,
    pub bound: Vec<String>,
}

/// How a set of inputs needs the model to be read.
#[derive(PartialEq)]
pub struct Reading {
    /// The defaults that are overridden.
    overridable: Vec<String>,
    /// The names that stand for sizes which differ.
    split_dims: Vec<String>,
}

impl Model {
    pub fn open(path: &Path, flags: &Flags) -> Result<Self> {
        if let Some(name) = hub_name(path).filter(|name| !name.ends_with(".onnx")) {
            bail!("cannot read {name}, and a hub name must here end in the path of an ONNX file");
        }
        let path = &locate(path)?;
        let file = with_progress("loading", || ModelFile::open(path, flags.access()))?;
        let (declared, mut constants, mut paths) =
            (file.inputs()?, Named::new(), vec![path.to_owned()]);
        let defaults = file.defaults();
        let texts = declared.iter().filter(|input| input.meaning.is_text);
        let names = Vec::from_iter(texts.map(|input| input.name.clone()));
        let vocabulary =
            file.vocabulary().filter(|_| !names.is_empty()).cloned().unwrap_or_default();
        let text = TextPorts { names, vocabulary };
        let names = Vec::from_iter(declared.iter().chain(&defaults).map(|input| &*input.name));
        for (name, path) in NamedFile::resolve(&flags.constants, "--const", &names)? {
            constants.push((name.clone(), read_one(&path, &name, &text)?));
            paths.push(path);
        }
        Ok(Self { file, declared, defaults, text, constants, paths })
    }

    /// The files that the model and its constants were read from.
    pub fn files(&self) -> Vec<PathBuf> {
        [self.paths.clone(), self.file.external_paths()].concat()
    }

    /// How many nodes of each operator an ONNX file has.
    pub fn operator_counts(&self) -> Option<BTreeMap<String, usize>> {
        if let ModelFile::Onnx(model) = &self.file { Some(model.operator_counts()) } else { None }
    }

    /// What `given` and the flags ask for.
    pub fn reading(&self, flags: &Flags, given: &Named) -> Reading {
        let names = self.defaults.iter().map(|input| input.name.clone());
        let overridden = names.filter(|name| find(given, name).is_some());
        let overridable = flags.overridable.iter().cloned().chain(overridden).collect();
        let (mut split_dims, mut seen) = (flags.split_dims.clone(), HashMap::new());
        let inputs = self.declared.iter().chain(&self.defaults);
        for input in inputs.filter(|_| matches!(self.file, ModelFile::Onnx(_))) {
            let Some(Ok(shape)) = find(given, &input.name).map(Tensor::shape) else { continue };
            let declared = input.shape.iter().filter(|declared| declared.len() == shape.len());
            for (size, &value) in declared.flatten().zip(shape) {
                let Some(name) = size.as_symbol().map(|symbol| symbol.name().to_owned()) else {
                    continue;
                };
                let is_fixed = flags.dims.iter().any(|(own, _)| *own == name);
                if *seen.entry(name.clone()).or_insert(value) != value
                    && !is_fixed
                    && !split_dims.contains(&name)
                {
                    split_dims.push(name);
                }
            }
        }
        Reading { overridable, split_dims }
    }

    /// The graph, with what `--dim` and `--const` fix. With `specialize`, the sizes of `given` are
    /// fixed too. An input whose value decides a rank or an axis is taken from `given`.
    pub fn load(&mut self, flags: &Flags, given: &Named, specialize: bool) -> Result<Loaded> {
        let mut options = LoadOptions::new().strict(flags.strict);
        let Reading { overridable, split_dims } = self.reading(flags, given);
        for name in &split_dims[flags.split_dims.len()..] {
            tell(format_args!(
                "note: the inputs give {name} different values, so its axes are not taken to be equal"
            ));
        }
        options = overridable.iter().fold(options, |options, name| options.overridable(name));
        options = split_dims.iter().fold(options, |options, name| options.split_dim(name));
        options = flags.seed.into_iter().fold(options, LoadOptions::seed);
        for (name, tensor) in &self.constants {
            options = options.constant(name, tensor.clone());
        }
        let mut sizes: Vec<_> = flags
            .dims
            .iter()
            .map(|(name, size)| (name.clone(), *size, "--dim".to_owned()))
            .collect();
        let fixed = sizes.len();
        let inputs = self.declared.iter().chain(&self.defaults);
        for input in inputs.filter(|input| find(&self.constants, &input.name).is_none()) {
            let (Some(tensor), mut input) = (find(given, &input.name), input.clone()) else {
                continue;
            };
            input.split_dims(&split_dims);
            match &input.shape {
                Some(shape) => bind_sizes(&input, shape, tensor, &mut sizes)?,
                None if specialize => options = options.shape(&input.name, tensor.shape()?),
                None => {
                    let names = (0..tensor.rank()?)
                        .map(|axis| crate::Dim::named(&format!("{}.{axis}", input.name)));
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
                return Err(without_help(error, "register an EnvFunc"));
            };
            let help = || Error::new(format!("{error}\n  help: give it with --const {name}=FILE"));
            options = options.constant(&name, find(given, &name).ok_or_else(help)?.clone());
            bound.push(name);
        }
    }
}

/// The error, less its last line if that is help that starts with `offer`, which is out of reach.
pub fn without_help(error: Error, offer: &str) -> Error {
    match error.to_string().rsplit_once("\n  help: ") {
        Some((cause, help)) if help.starts_with(offer) => Error::of(error.kind(), cause),
        _ => error,
    }
}

/// Whether `path` is a file whose first bytes are `magic`.
pub fn starts_with(path: &Path, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == magic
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
pub fn arguments(inputs: &[crate::Port], given: &Named) -> Result<Vec<Tensor>> {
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
