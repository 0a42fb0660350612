//! Calls to `EnvFunc`s from inside a graph.
//!
//! A call's tensors are the node's operands. Its other arguments are the node's attributes: a JSON
//! list with `{"operand": k}` where a tensor goes. That text is part of saved graphs, and is what
//! the host of an object file gets.

use serde_json::{Value as Json, json};
use tensorkiln_import::onnx::{Attribute, ForeignNode, Resolver};
use tensorkiln_ir::graph::HostCall;
use tensorkiln_ir::{self as ir, bail, ensure};
use tensorkiln_runtime::{HostOutput, Input};

use super::{Any, EnvFunc, EnvFuncBuilder, contain};
use crate::tensor::trace;
use crate::tensor::{Callback, Data, origin};
use crate::{DType, Error, Result, Tensor, TensorType, TensorView};

/// Lists and maps may nest this deep in an argument.
const MAX_DEPTH: usize = 32;

/// `place` says what stands for a tensor.
fn encode(any: &Any, depth: usize, place: &mut dyn FnMut(&Tensor) -> Result<Json>) -> Result<Json> {
    ensure!(depth <= MAX_DEPTH, "an argument is nested more than {MAX_DEPTH} deep");
    Ok(match any {
        Any::None => Json::Null,
        Any::Bool(value) => json!(value),
        Any::Int(value) => json!(value),
        // As text, since JSON has no NaN or infinity, and readers of it differ in rounding.
        Any::Float(value) => json!({ "float": format!("{value:?}") }),
        Any::Text(text) => json!(text),
        Any::Tensor(tensor) => place(tensor)?,
        Any::Type(_) => bail!("a type cannot be an argument of a call in a graph"),
        Any::List(values) => {
            values.iter().map(|value| encode(value, depth + 1, place)).collect::<Result<_>>()?
        }
        Any::Map(values) => {
            let entries = values
                .iter()
                .map(|(name, value)| Ok((name.clone(), encode(value, depth + 1, place)?)));
            json!({ "map": Json::Object(entries.collect::<Result<_>>()?) })
        }
    })
}

fn decode(json: &Json, operands: &[Any]) -> Option<Any> {
    Some(match json {
        Json::Null => Any::None,
        Json::Bool(value) => Any::Bool(*value),
        Json::Number(value) => Any::Int(value.as_i64()?),
        Json::String(text) => Any::Text(text.clone()),
        Json::Array(values) => {
            Any::List(values.iter().map(|value| decode(value, operands)).collect::<Option<_>>()?)
        }
        Json::Object(object) => {
            match object.iter().next().map(|(kind, value)| (kind.as_str(), value))? {
                ("float", value) => Any::Float(value.as_str()?.parse().ok()?),
                ("operand", position) => operands.get(position.as_u64()? as usize)?.clone(),
                ("map", Json::Object(values)) => {
                    let entries = values
                        .iter()
                        .map(|(name, value)| Some((name.clone(), decode(value, operands)?)));
                    Any::Map(entries.collect::<Option<_>>()?)
                }
                ("tensor", parts) => {
                    let (dtype, shape, bytes): (String, Vec<usize>, Vec<u8>) =
                        serde_json::from_value(parts.clone()).ok()?;
                    let dtype =
                        DType::from_ir(ir::DType::ALL.into_iter().find(|own| own.name() == dtype)?);
                    Tensor::from_view(TensorView::from_bytes(dtype, &bytes, &shape)).ok()?.into()
                }
                _ => return None,
            }
        }
    })
}

/// The arguments that `attributes` describe, with `operands` in the places of tensors.
fn arguments(attributes: &[u8], operands: &[Any]) -> Result<Vec<Any>> {
    match serde_json::from_slice(attributes).ok().and_then(|json| decode(&json, operands)) {
        Some(Any::List(arguments)) => Ok(arguments),
        _ => bail!("the call's arguments are damaged"),
    }
}

fn results_of(result: &Any) -> Result<Vec<Tensor>> {
    match result {
        Any::None => Ok(Vec::new()),
        Any::Tensor(tensor) => Ok(vec![tensor.clone()]),
        Any::List(values) => values.iter().map(Tensor::try_from).collect(),
        other => Err(other.unexpected("tensors as its result")),
    }
}

impl EnvFunc {
    /// As [`EnvFunc::apply_many`], for a function that gives one tensor.
    #[track_caller]
    pub fn apply(&self, args: &[Any]) -> Tensor {
        let result = self.apply_many(args).and_then(|mut results| {
            ensure!(
                results.len() == 1,
                "EnvFunc {:?} gives {} tensors, not 1",
                self.name(),
                results.len()
            );
            Ok(results.remove(0))
        });
        // The call may be there for its effect, with nothing to carry an error to the caller.
        result.inspect_err(|error| trace::fail(error.clone())).into()
    }

    /// Makes a call to the function part of the graph that [`jit`](crate::jit) is capturing. It
    /// then runs at each call of that, on the calling thread. Outside `jit`, it runs now.
    ///
    /// The function must give nothing, a tensor or a list of them, as its
    /// [rule](crate::EnvFuncBuilder::results) says. An error or a panic in it is the call's error.
    #[track_caller]
    pub fn apply_many(&self, args: &[Any]) -> Result<Vec<Tensor>> {
        let origin = origin(&format!("EnvFunc {:?}", self.name()));
        if !trace::is_active() {
            return results_of(&self.call(args)?).map_err(|error| error.at(origin));
        }
        let mut operands = Vec::new();
        let attributes = encode(&Any::List(args.to_vec()), 0, &mut |tensor| {
            operands.push(tensor.clone());
            Ok(json!({ "operand": operands.len() - 1 }))
        });
        let types = operands.iter().map(Tensor::ir_type).collect::<Result<Vec<_>>>()?;
        let call = attributes.and_then(|attributes| self.host_call(&attributes, &types, None));
        let call = call.map_err(|error| error.at(&origin))?;
        trace::with(|trace| {
            trace.bind(&self.binding())?;
            trace.apply(origin, &Vec::from_iter(&operands), |b, values| b.call(call, values))
        })
    }

    fn host_call(
        &self,
        attributes: &Json,
        operands: &[ir::TensorType],
        declared: Option<Vec<ir::TensorType>>,
    ) -> Result<HostCall> {
        let attributes = attributes.to_string().into_bytes();
        let results = match &self.0.rule {
            Some(rule) => {
                let types: Vec<Any> =
                    operands.iter().map(|ty| TensorType::from_ir(ty).into()).collect();
                let results = contain(|| rule(&arguments(&attributes, &types)?))?;
                results.iter().map(TensorType::to_ir).collect::<Result<_>>()?
            }
            None => declared.ok_or_else(|| {
                Error::new("a graph can call it only if it has a rule for its results")
            })?,
        };
        Ok(HostCall { name: self.name().to_owned(), attributes, results, pure: self.0.is_pure })
    }
}

impl Callback for EnvFuncBuilder {
    fn name(&self) -> &str {
        &self.name
    }

    fn run(&self, call: &HostCall, inputs: &[Input], outputs: &mut [HostOutput]) -> Result<()> {
        let copy = |input: &Input| {
            Data::copy_of(input.dtype, input.shape, input.bytes.unwrap_or_default())
        };
        let operands = inputs.iter().map(|input| Ok(Tensor::from_data(copy(input)?).into()));
        let args = arguments(&call.attributes, &operands.collect::<Result<Vec<_>>>()?)?;
        let results = results_of(&contain(|| (self.function)(&args))?)?;
        ensure!(
            results.len() == outputs.len(),
            "it gave {} tensors, where {} are declared",
            results.len(),
            outputs.len()
        );
        for (result, HostOutput { dtype, shape, bytes }) in results.iter().zip(outputs) {
            let data = result.data()?;
            ensure!(
                data.dtype == *dtype && data.shape[..] == **shape,
                "it gave {}, where {dtype}{shape:?} is declared",
                data.ty()
            );
            bytes.copy_from_slice(data.bytes());
        }
        Ok(())
    }
}

/// Resolves unknown ONNX operators to the registry's functions.
pub(crate) struct Registered;

impl Resolver for Registered {
    fn knows(&self, name: &str) -> bool {
        crate::exclusive::lock(&super::REGISTRY).contains_key(name)
    }

    fn resolve(&self, node: &ForeignNode) -> ir::Result<HostCall> {
        let attributes = node.attributes.iter().map(|(name, value)| {
            let any =
                attribute(value).map_err(|error| error.at(format_args!("attribute {name:?}")));
            Ok((name.clone(), any?))
        });
        let attributes = encode(&Any::Map(attributes.collect::<Result<_>>()?), 0, &mut |tensor| {
            let data = tensor.data()?;
            Ok(json!({ "tensor": [data.dtype.name(), data.shape[..], data.bytes()] }))
        })?;
        let operands = (0..node.inputs.len()).map(|position| json!({ "operand": position }));
        let (args, declared) =
            (operands.chain([attributes]).collect(), node.outputs.iter().cloned().collect());
        Ok(EnvFunc::get(&node.operator)?.host_call(&args, &node.inputs, declared)?)
    }
}

fn attribute(value: &Attribute) -> Result<Any> {
    let text = |bytes: &Vec<u8>| String::from_utf8(bytes.clone()).map_err(Error::new);
    Ok(match value {
        Attribute::Float(value) => (*value).into(),
        Attribute::Int(value) => (*value).into(),
        Attribute::Text(bytes) => text(bytes)?.into(),
        Attribute::Tensor(array) => Tensor::from_array(array)?.into(),
        Attribute::Floats(values) => values.clone().into(),
        Attribute::Ints(values) => values.clone().into(),
        Attribute::Texts(values) => values.iter().map(text).collect::<Result<Vec<_>>>()?.into(),
    })
}
