//! The outermost graph: its inputs as the options shape them, its outputs, and the check that
//! every operator is known before any is converted.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::{Array, Dim, Error, Graph, Legend, Meaning, Result, TensorType, bail, ensure};
use tensorkiln_ops::Builder;

use super::convert::{Converter, Definition, text};
use super::file::names::{label, operator_name};
use super::file::order::{plan, subgraphs};
use super::file::{Input, Model, Options, proto};
use super::operators;

impl Model {
    /// The model as a graph. Its inputs are [`Model::inputs`] and the overridable ones, less those
    /// that `options` give a value or make needless.
    pub fn import(&self, options: &Options) -> Result<Graph> {
        let wanted: Vec<&str> = match &options.outputs {
            Some(names) => names.iter().map(String::as_str).collect(),
            None => self.outputs().collect(),
        };
        ensure!(!wanted.is_empty(), "the model has no outputs");
        let plan = plan(&self.graph.nodes, &wanted)?;
        let mut converter = Converter::new(self, options, operators::find);
        refuse_unknown(&converter, &plan.nodes)?;
        let (mut b, mut given) = (Builder::new(), Vec::new());
        let inputs = self.open_inputs(options)?;
        self.check_names(&inputs, options)?;
        let constants: FxHashMap<&str, &Array> =
            options.constants.iter().map(|(name, array)| (&**name, array)).collect();
        let (mut names, mut legend) = (FxHashSet::default(), Legend::default());
        let mut meanings = FxHashMap::default();
        for input in &inputs {
            let name = &*input.name;
            ensure!(names.insert(name), "two inputs are named {name:?}");
            if let Some(array) = constants.get(name) {
                check_constant(input, array, options)?;
                meanings.insert(name, input.meaning.clone());
            } else if options.outputs.is_none() || plan.read.contains(name) {
                let value = b.input(name, input_type(input, options)?)?;
                given.push((name, text::from_edge(value, &input.meaning)));
                if input.meaning != Meaning::default() {
                    legend.inputs.insert(name.to_owned(), input.meaning.clone());
                }
            }
        }
        for (name, array) in &options.constants {
            b.set_origin(format!("input {name:?}"));
            let meaning = meanings.get(&**name).cloned().unwrap_or_default();
            given.push((name, text::from_edge(b.constant(array.clone())?, &meaning)));
        }
        let results = converter.planned(&mut b, &self.graph, &plan, given, &wanted)?;
        for (name, item) in wanted.iter().zip(results) {
            let (value, meaning) =
                text::to_edge(&item).map_err(|error| error.at(format!("output {name:?}")))?;
            b.output(name, value);
            if meaning != Meaning::default() {
                legend.outputs.insert((*name).to_owned(), meaning);
            }
        }
        let mut graph = b.finish();
        graph.metadata = self.metadata.clone();
        if legend != Legend::default() {
            graph.legend = Some(Legend { vocabulary: self.vocabulary().clone(), ..legend }.into());
        }
        Ok(graph)
    }

    /// The inputs that have no default or may override it, with their sizes named as `options` ask.
    fn open_inputs(&self, options: &Options) -> Result<Vec<Input>> {
        let (mut inputs, defaults) = (self.inputs()?, self.defaults());
        let names: Vec<&String> = defaults.iter().map(|input| &input.name).collect();
        for name in &options.overridable {
            ensure!(
                names.contains(&name),
                "no input {name:?} has a default; those that do are {names:?}"
            );
        }
        let is_given = |input: &&Input| {
            options.overridable.contains(&input.name)
                || lookup(&options.constants, &input.name).is_some()
        };
        inputs.extend(defaults.iter().filter(is_given).cloned());
        for name in &options.split_dims {
            let mut sizes =
                inputs.iter().chain(&defaults).flat_map(|input| input.shape.iter().flatten());
            ensure!(
                sizes.any(|size| *size == Dim::named(name)),
                "there is no size {name:?} to split"
            );
        }
        inputs.iter_mut().for_each(|input| input.split_dims(&options.split_dims));
        Ok(inputs)
    }

    /// Refuses options that name something which the model does not have.
    fn check_names(&self, inputs: &[Input], options: &Options) -> Result<()> {
        let names: Vec<&str> = inputs.iter().map(|input| &*input.name).collect();
        for (name, _) in &options.shapes {
            ensure!(names.contains(&&**name), "there is no input {name:?}; there are {names:?}");
        }
        // An input that has an initializer is a weight, unless it is given another value here.
        for (name, _) in &options.constants {
            let declared = self.graph.inputs.iter().any(|input| input.name == *name);
            ensure!(declared, "there is no input {name:?}; there are {names:?}");
        }
        let declared = inputs.iter().flat_map(|input| input.shape.iter().flatten());
        let axes = declared.chain(options.shapes.iter().flat_map(|(_, shape)| shape));
        let mut sizes: Vec<&str> = axes.filter_map(|size| Some(size.as_symbol()?.name())).collect();
        sizes.sort_unstable();
        sizes.dedup();
        for (name, _) in &options.dims {
            ensure!(sizes.contains(&&**name), "there is no size {name:?}; there are {sizes:?}");
        }
        Ok(())
    }
}

fn lookup<'a, T>(pairs: &'a [(String, T)], name: &str) -> Option<&'a T> {
    pairs.iter().rfind(|(own, _)| own == name).map(|(_, value)| value)
}

fn input_type(input: &Input, options: &Options) -> Result<TensorType> {
    let name = &input.name;
    let Some(shape) = lookup(&options.shapes, name).or(input.shape.as_ref()) else {
        bail!("input {name:?} has no declared rank, so its shape must be given when loading");
    };
    let bound = |size: &Dim| {
        let number = size.as_symbol().and_then(|symbol| lookup(&options.dims, symbol.name()));
        number.map_or_else(|| size.clone(), |&number| number.into())
    };
    Ok(TensorType::new(input.dtype, shape.iter().map(bound)))
}

fn check_constant(input: &Input, array: &Array, options: &Options) -> Result<()> {
    let given = array.ty();
    let declared = input_type(input, options).unwrap_or(TensorType::new(input.dtype, &given.shape));
    let clash = given.shape.iter().zip(&declared.shape).any(|(a, b)| a.differs_from(b));
    let fits = (given.dtype, given.rank()) == (declared.dtype, declared.rank()) && !clash;
    ensure!(fits, "input {:?} is {given}, but must be {declared}", input.name);
    Ok(())
}

/// Lists in one error every operator that `nodes` need and nothing answers for.
fn refuse_unknown<'m>(converter: &Converter<'m>, nodes: &[&'m proto::Node]) -> Result<()> {
    let mut unknown: BTreeMap<(&str, &str), (&proto::Node, usize)> = BTreeMap::new();
    let (mut pending, mut entered) = (vec![nodes.to_vec()], FxHashSet::default());
    while let Some(nodes) = pending.pop() {
        for node in nodes {
            for graph in subgraphs(node) {
                let outputs: Vec<&str> = graph.outputs.iter().map(|output| &*output.name).collect();
                pending.push(plan(&graph.nodes, &outputs)?.nodes);
            }
            match converter.definition(node) {
                None => unknown.entry((&node.domain, &node.op_type)).or_insert((node, 0)).1 += 1,
                Some(Definition::Function(function))
                    if entered.insert(std::ptr::from_ref(function)) =>
                {
                    let outputs: Vec<&str> = function.outputs.iter().map(String::as_str).collect();
                    pending.push(plan(&function.nodes, &outputs)?.nodes);
                }
                Some(_) => {}
            }
        }
    }
    let Some((first, _)) = unknown.values().next() else { return Ok(()) };
    let entries = unknown.iter().map(|((domain, op_type), (node, count))| {
        let name =
            if domain.is_empty() { (*op_type).into() } else { format!("{domain}:{op_type}") };
        let others = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{} (node {:?}{others})", name.escape_debug(), label(node))
    });
    Err(Error::of(
        tensorkiln_ir::ErrorKind::Unsupported,
        format!(
            "{} not supported: {}\n  help: register an EnvFunc named {:?}",
            if unknown.len() > 1 {
                format!("{} operators are", unknown.len())
            } else {
                "1 operator is".into()
            },
            entries.collect::<Vec<_>>().join(", "),
            operator_name(first),
        ),
    ))
}
