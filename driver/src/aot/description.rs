//! The description that ends a params file, as `docs/params-format.md` lists it.
//!
//! The object's code never reads it. It serves `inspect`, and loading in Rust.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorkiln_ir::graph::{HostCall, State};
use tensorkiln_ir::program::Signature;
use tensorkiln_ir::{DType, Dim, Error, Legend, Program, Result, Symbol, TensorType};
use tensorkiln_runtime::Metadata;

use super::request::Request;
use super::variants::Variant;

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub(super) name: String,
    pub(super) target: String,
    /// The least that the object needs.
    pub(super) isa: String,
    /// Best first. Empty for an object with one instruction set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) variants: Vec<VariantEntry>,
    pub(super) inputs: Vec<PortEntry>,
    pub(super) outputs: Vec<PortEntry>,
    sizes: Vec<String>,
    states: Vec<StateEntry>,
    pub(super) calls: Vec<CallEntry>,
    pub(super) records_end: usize,
    pub(super) blobs: Vec<BlobEntry>,
    env_funcs: Vec<EnvFuncEntry>,
    faults: Vec<String>,
    #[serde(default)]
    random: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    legend: Option<Arc<Legend>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct VariantEntry {
    pub(super) isa: String,
    pub(super) prefix: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PortEntry {
    pub(super) name: String,
    pub(super) dtype: String,
    pub(super) shape: Vec<Size>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Size {
    Fixed(usize),
    /// A name or an expression.
    Symbolic(String),
    /// It depends on data.
    Late,
}

#[derive(Serialize, Deserialize)]
struct StateEntry {
    input: usize,
    output: usize,
    append_only: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct CallEntry {
    pub(super) function: String,
    pub(super) param_start_offset: usize,
}

#[derive(Clone, Copy, Hash, Serialize, Deserialize)]
pub(super) struct BlobEntry {
    pub(super) offset: usize,
    pub(super) bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct EnvFuncEntry {
    name: String,
    attributes: Vec<u8>,
}

impl PortEntry {
    fn new((name, ty): &(String, TensorType)) -> Self {
        let size = |dim: &Dim| match (dim.as_usize(), dim.as_symbol()) {
            _ if dim.is_late() => Size::Late,
            (Some(size), _) => Size::Fixed(size),
            (_, Some(symbol)) => Size::Symbolic(symbol.name().to_owned()),
            _ => Size::Symbolic(dim.to_string()),
        };
        let (dtype, shape) = (ty.dtype.name().to_owned(), ty.shape.iter().map(size).collect());
        Self { name: name.clone(), dtype, shape }
    }

    /// An output's size is computed by the object, so here an expression is only a name to show.
    fn to_port(&self) -> Result<(String, TensorType)> {
        let dtype = DType::ALL.into_iter().find(|dtype| dtype.name() == self.dtype);
        let dtype = dtype.ok_or_else(|| Error::new(format!("{:?} is not a type", self.dtype)))?;
        let shape = self.shape.iter().map(|size| match size {
            Size::Fixed(size) => Dim::from(*size),
            Size::Symbolic(name) => Dim::named(name),
            Size::Late => Symbol::late("?", None).into(),
        });
        Ok((self.name.clone(), TensorType { dtype, shape: shape.collect() }))
    }
}

impl Description {
    pub(super) fn new(
        request: &Request,
        program: &Program,
        variants: &[Variant],
        blobs: Vec<BlobEntry>,
    ) -> Self {
        let Signature { inputs, outputs, sizes, states, legend } = &program.signature;
        let least = variants[variants.len() - 1].isa;
        let variants = variants.iter().filter(|variant| !variant.prefix.is_empty());
        let variants =
            variants.map(|it| VariantEntry { isa: it.isa.to_string(), prefix: it.prefix.clone() });
        let states = states.iter().map(|&State { input, output, append_only }| StateEntry {
            input,
            output,
            append_only,
        });
        let calls = program.calls().into_iter().map(|call| CallEntry {
            function: call.func_name.clone(),
            param_start_offset: call.param_start_offset,
        });
        let env_funcs = program.host_calls.iter();
        let env_funcs = env_funcs.map(|call| EnvFuncEntry {
            name: call.name.clone(),
            attributes: call.attributes.clone(),
        });
        Self {
            name: request.name.to_owned(),
            target: request.machine.triple.to_string(),
            isa: least.to_string(),
            variants: variants.collect(),
            inputs: inputs.iter().map(PortEntry::new).collect(),
            outputs: outputs.iter().map(PortEntry::new).collect(),
            sizes: sizes.iter().map(|size| size.name().to_owned()).collect(),
            states: states.collect(),
            calls: calls.collect(),
            records_end: program.params.len(),
            blobs,
            env_funcs: env_funcs.collect(),
            faults: program.faults.clone(),
            random: program.is_random,
            legend: legend.clone(),
        }
    }

    pub(super) fn metadata(&self) -> Result<Metadata> {
        let ports =
            |ports: &[PortEntry]| ports.iter().map(PortEntry::to_port).collect::<Result<_>>();
        let states = self.states.iter().map(|&StateEntry { input, output, append_only }| State {
            input,
            output,
            append_only,
        });
        let host_calls = self.env_funcs.iter().map(|EnvFuncEntry { name, attributes }| {
            let (name, attributes) = (name.clone(), attributes.clone());
            Arc::new(HostCall { name, attributes, results: Vec::new(), pure: false })
        });
        Ok(Metadata {
            signature: Signature {
                inputs: ports(&self.inputs)?,
                outputs: ports(&self.outputs)?,
                sizes: self.sizes.iter().map(|name| Symbol::new(name)).collect(),
                states: states.collect(),
                legend: self.legend.clone(),
            },
            faults: self.faults.clone(),
            host_calls: host_calls.collect(),
            is_random: self.random,
            schedule: None,
        })
    }
}
