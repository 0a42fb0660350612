//! Walks the nodes of graphs and of the model's own functions, and keeps track of their names.

use rustc_hash::FxHashMap;
use tensorkiln_ir::limits::{MAX_NESTING, MAX_NODES};
use tensorkiln_ir::{Dim, Error, Result, bail, ensure};
use tensorkiln_ops::{Builder, Scope, known};

use super::carry::Lessons;
use super::foreign;
use super::fork::Outputs;
use super::node::{Item, Node, items};
use super::operator::{Convert, NEWEST_ML_OPSET, NEWEST_OPSET, Operator, Table};
use super::question::Forks;
use super::stored::stored_tensor;
use super::text;
use crate::onnx::file::names::{domain, operator_name, origin};
use crate::onnx::file::order::{Plan, plan};
use crate::onnx::file::{Model, Options, Resolver, proto};

/// In an origin, what follows the node that calls a function, before a node of that function.
const CALL_SEPARATOR: &str = " > ";

/// Whether `origin` is a node of a function that the node at `caller` calls.
fn is_inside(origin: &str, caller: &str) -> bool {
    origin.strip_prefix(caller).is_some_and(|rest| rest.starts_with(CALL_SEPARATOR))
}

/// What gives a node its meaning.
pub enum Definition<'m> {
    Function(&'m proto::Function),
    Operator(&'static Operator),
    Foreign(&'m dyn Resolver),
}

/// What the nodes of the model, or of one call of a function, can see.
#[derive(Default)]
struct Frame<'m> {
    /// The values of each open graph, outermost first.
    scopes: Vec<FxHashMap<&'m str, Item>>,
    opsets: &'m [proto::Opset],
    attributes: Vec<(&'m str, &'m proto::Attribute)>,
    /// The origin of the call, which goes before that of each node in it.
    caller: String,
}

pub struct Converter<'m> {
    model: &'m Model,
    options: &'m Options,
    operators: Table,
    functions: FxHashMap<(&'m str, &'m str, &'m str), &'m proto::Function>,
    /// The types that graphs declare, which are hints for a resolver and nothing more.
    pub declared: FxHashMap<&'m str, &'m proto::Type>,
    /// The number of the current pass of each open loop.
    pub passes: Vec<Dim>,
    pub lessons: Lessons,
    pub forks: Forks,
    /// Whether the last error was that sizes or types do not fit, and not that something is missing.
    pub misfit: bool,
    frame: Frame<'m>,
    /// Where the node began that holds the next graph to be converted.
    holder: Option<Scope>,
    depth: usize,
    converted: usize,
}

impl<'m> Converter<'m> {
    pub fn new(model: &'m Model, options: &'m Options, operators: Table) -> Self {
        let key = |f: &'m proto::Function| ((domain(&f.domain), &*f.name, &*f.overload), f);
        Self {
            model,
            options,
            operators,
            functions: model.functions.iter().map(key).collect(),
            declared: FxHashMap::default(),
            passes: Vec::new(),
            lessons: Lessons::default(),
            forks: Forks::default(),
            misfit: false,
            holder: None,
            frame: Frame { opsets: &model.opsets, ..Frame::default() },
            depth: 0,
            converted: 0,
        }
    }

    pub fn definition(&self, node: &proto::Node) -> Option<Definition<'m>> {
        let domain = domain(&node.domain);
        let function = self.functions.get(&(domain, &*node.op_type, &*node.overload)).copied();
        let resolver =
            || self.options.resolver.as_deref().filter(|r| r.knows(&operator_name(node)));
        function
            .map(Definition::Function)
            .or_else(|| (self.operators)(domain, &node.op_type).map(Definition::Operator))
            .or_else(|| resolver().map(Definition::Foreign))
    }

    /// Converts a nested graph with these inputs, and gives its outputs.
    pub fn graph(
        &mut self,
        b: &mut Builder,
        graph: &'m proto::Graph,
        inputs: Vec<Item>,
    ) -> Result<Vec<Item>> {
        let (given, taken) = (inputs.len(), graph.inputs.len());
        // Old files list a body's initializers after its inputs.
        let fits = (given..=given + graph.initializers.len()).contains(&taken);
        ensure!(fits, "a body takes {taken} inputs, but is given {given}");
        let wanted: Vec<&str> = graph.outputs.iter().map(|output| &*output.name).collect();
        let given = graph.inputs.iter().map(|input| &*input.name).zip(inputs).collect();
        self.planned(b, graph, &plan(&graph.nodes, &wanted)?, given, &wanted)
    }

    /// As [`Converter::graph`], for pass `at` of a loop.
    pub fn pass(
        &mut self,
        b: &mut Builder,
        body: &'m proto::Graph,
        at: &Dim,
        inputs: Vec<Item>,
    ) -> Result<Vec<Item>> {
        self.passes.push(at.clone());
        let outer = std::mem::replace(&mut self.forks.pass, self.converted);
        let outputs = self.graph(b, body, inputs);
        self.forks.pass = outer;
        self.passes.pop();
        outputs
    }

    /// Converts the planned part of a graph, and gives the values called `wanted`.
    pub fn planned(
        &mut self,
        b: &mut Builder,
        graph: &'m proto::Graph,
        plan: &Plan<'m>,
        given: Vec<(&'m str, Item)>,
        wanted: &[&str],
    ) -> Result<Vec<Item>> {
        if self.options.resolver.is_some() {
            let infos = graph.value_info.iter().chain(&graph.outputs);
            self.declared.extend(infos.filter_map(|info| Some((&*info.name, info.ty.as_ref()?))));
        }
        let (mut scope, outer) = (FxHashMap::from_iter(given), b.origin().clone());
        let dense = graph.initializers.iter().map(|tensor| (tensor, None));
        let sparse = graph.sparse_initializers.iter();
        for (tensor, sparse) in
            dense.chain(sparse.filter_map(|s| Some((s.values.as_ref()?, Some(s)))))
        {
            if plan.read.contains(&*tensor.name) && !scope.contains_key(&*tensor.name) {
                b.set_origin(format!("tensor {:?}", tensor.name));
                let item = match sparse {
                    Some(sparse) => Item::Tensor(b.constant(self.model.sparse_array(sparse)?)?),
                    None => stored_tensor(b, self.model, tensor)?,
                };
                scope.insert(&tensor.name, item);
            }
        }
        b.set_origin(outer);
        let outputs = Outputs { names: wanted, declared: &graph.outputs, holder: self.holder };
        self.nodes(b, plan, scope, &outputs)
    }

    fn nodes(
        &mut self,
        b: &mut Builder,
        plan: &Plan<'m>,
        scope: FxHashMap<&'m str, Item>,
        outputs: &Outputs,
    ) -> Result<Vec<Item>> {
        let wanted = outputs.names;
        let nesting = "graphs and functions are nested more deeply than the limit of";
        ensure!(self.depth <= MAX_NESTING, "{nesting} {MAX_NESTING}, or a function calls itself");
        self.count(b, 1 + scope.len() + wanted.len())?;
        let outer = b.origin().clone();
        self.frame.scopes.push(scope);
        self.depth += 1;
        let converted = self.all(b, plan, outputs);
        let results = converted.and_then(|()| wanted.iter().map(|name| self.item(name)).collect());
        self.depth -= 1;
        self.frame.scopes.pop();
        b.set_origin(outer);
        results
    }

    /// Whether the open graph is that of a node or a function, and not the model's.
    pub fn is_nested(&self) -> bool {
        self.depth > 1
    }

    /// Whether `error` ends the conversion of all graphs around it, and cannot become a fault.
    pub fn is_final(&self, error: &Error) -> bool {
        error.needed_input().is_some() || self.forks.asked.is_some() || self.converted > MAX_NODES
    }

    /// Runs `convert` with some names standing for other values.
    pub fn with_names<T>(
        &mut self,
        names: FxHashMap<&'m str, Item>,
        convert: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.frame.scopes.push(names);
        let result = convert(self);
        self.frame.scopes.pop();
        result
    }

    pub fn define(&mut self, name: &'m str, item: Item) {
        if let Some(scope) = self.frame.scopes.last_mut().filter(|_| !name.is_empty()) {
            scope.insert(name, item);
        }
    }

    /// Converts one node, and names it in any error.
    pub fn placed(
        &mut self,
        b: &mut Builder,
        node: &'m proto::Node,
        plan: &Plan<'m>,
    ) -> Result<()> {
        let here = format!("{}{}", self.frame.caller, origin(node));
        b.set_origin(&*here);
        self.misfit = false;
        let outer = self.holder.replace(b.begin_body());
        self.forks.path.push(node);
        let converted = self.node(b, node, plan);
        self.forks.path.pop();
        self.holder = outer;
        // The builder's own errors, and those of a function's nodes, already name their node.
        converted.map_err(|error| match error.place() {
            Some(place) if place == here => {
                self.misfit = true;
                error
            }
            Some(place) if is_inside(place, &here) => error,
            _ => error.at(here),
        })
    }

    fn count(&mut self, b: &Builder, work: usize) -> Result<()> {
        self.converted += work;
        let within = self.converted.max(b.graph().nodes().len()) <= MAX_NODES;
        self.converted = if within { self.converted } else { MAX_NODES + 1 };
        ensure!(within, "the model comes to more than the limit of {MAX_NODES} nodes");
        Ok(())
    }

    pub fn item(&self, name: &str) -> Result<Item> {
        match self.frame.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            Some(item) => Ok(item.clone()),
            None if name.is_empty() => Ok(Item::Absent),
            None => bail!("no input, weight or node defines the tensor {name:?}"),
        }
    }

    /// The version of the default domain, for a node of `own`. No other domain's operators need one.
    fn opset(&self, own: &str) -> Result<i64> {
        // Of two entries for one domain the last counts, as in ONNX Runtime.
        let mut opsets = self.model.opsets.iter().chain(self.frame.opsets);
        let version = opsets.rfind(|set| domain(&set.domain) == own).map(|set| set.version);
        if !own.is_empty() {
            let is_known = own != "ai.onnx.ml" || version <= Some(NEWEST_ML_OPSET);
            ensure!(is_known, "this opset of {own} is past the newest known, {NEWEST_ML_OPSET}");
            return Ok(NEWEST_OPSET);
        }
        let Some(version) = version else {
            bail!("the model names no opset: the file may be truncated");
        };
        ensure!(
            version <= NEWEST_OPSET,
            "opset {version} is past the newest known, {NEWEST_OPSET}"
        );
        Ok(version)
    }

    fn node(&mut self, b: &mut Builder, stored: &'m proto::Node, plan: &Plan<'m>) -> Result<()> {
        self.count(b, 1)?;
        let resolved = |attribute: &'m proto::Attribute| match &*attribute.reference {
            "" => Some((&*attribute.name, attribute)),
            outer => {
                let found = self.frame.attributes.iter().find(|(name, _)| *name == outer);
                found.map(|&(_, value)| (&*attribute.name, value))
            }
        };
        let mut node = Node {
            stored,
            opset: self.opset(domain(&stored.domain))?,
            items: stored.inputs.iter().map(|name| self.item(name)).collect::<Result<_>>()?,
            attributes: stored.attributes.iter().filter_map(resolved).collect(),
            wanted: stored.outputs.iter().map(|name| plan.read.contains(&**name)).collect(),
            model: self.model,
            options: self.options,
            serial: self.converted as u64,
            passes: self.passes.clone(),
        };
        let mut results = match self.definition(stored) {
            Some(Definition::Operator(operator)) => {
                let results = text::with_codes(&mut node, |node| match operator.convert {
                    Convert::One(convert) => Ok(items([convert(b, node)?])),
                    Convert::Many(convert) => Ok(items(convert(b, node)?)),
                    Convert::Item(convert) => Ok(vec![convert(b, node)?]),
                    Convert::Nested(convert) => convert(self, b, node),
                })?;
                node.ignore(operator.ignored);
                node.require_all_read()?;
                results
            }
            Some(Definition::Function(function)) => self.call(b, function, &node)?,
            Some(Definition::Foreign(resolver)) => items(foreign::call(self, b, resolver, &node)?),
            None => bail!(Unsupported, "the operator is not supported"),
        };
        if let Some(missing) = (results.len()..stored.outputs.len()).find(|&at| node.wants(at)) {
            bail!(Unsupported, "output {missing}, {:?}, is not supported", stored.outputs[missing]);
        }
        for result in &mut results {
            if let Item::Tensor(x) = result {
                *x = known::with_small_sizes(b, *x)?;
            }
        }
        stored.outputs.iter().zip(results).for_each(|(name, item)| self.define(name, item));
        Ok(())
    }

    fn call(
        &mut self,
        b: &mut Builder,
        function: &'m proto::Function,
        node: &Node<'m>,
    ) -> Result<Vec<Item>> {
        let (given, taken) = (node.items.len(), function.inputs.len());
        ensure!(given <= taken, "the function takes {taken} inputs, but is given {given}");
        self.count(b, function.nodes.len())?;
        let inputs = function.inputs.iter().enumerate();
        let scope = inputs.map(|(at, name)| (&**name, node.item(at).clone())).collect();
        let outputs = function.outputs.iter().enumerate();
        let wanted: Vec<&str> =
            outputs.map(|(at, name)| if node.wants(at) { &**name } else { "" }).collect();
        let plan = plan(&function.nodes, &wanted)?;
        let defaults = function.defaults.iter().map(|attribute| (&*attribute.name, attribute));
        let frame = Frame {
            scopes: Vec::new(),
            opsets: &function.opsets,
            attributes: node.attributes.read_all().iter().copied().chain(defaults).collect(),
            caller: format!("{}{CALL_SEPARATOR}", b.origin()),
        };
        let outer = std::mem::replace(&mut self.frame, frame);
        let outputs = Outputs { names: &wanted, declared: &[], holder: None };
        let results = self.nodes(b, &plan, scope, &outputs);
        self.frame = outer;
        results
    }
}
