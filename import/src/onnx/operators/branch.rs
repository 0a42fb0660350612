//! `If`.

use tensorkiln_ir::Result;
use tensorkiln_ops::{Builder, known};

use crate::onnx::convert::arm::Arm;
use crate::onnx::convert::node::{Item, Node};
use crate::onnx::convert::operator::{Operator, nested};
use crate::onnx::convert::{Converter, arm};
use crate::onnx::file::proto;

pub(super) const OPERATORS: &[Operator] = &[nested("If", branch)];

fn branch<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    node: &Node<'m>,
) -> Result<Vec<Item>> {
    let (condition, graphs) =
        (node.input(0)?, [node.graph("then_branch")?, node.graph("else_branch")?]);
    let size = known::as_size(b, condition);
    let holds = match &size {
        None if !converter.forks.assumed.is_empty() => Some(known::truth(b, condition)?),
        size => size.clone(),
    };
    if let Some(holds) = holds.and_then(|holds| converter.forks.answer(&holds)) {
        return taken(converter, b, graphs[usize::from(!holds)]);
    }
    let context = converter.forks.context();
    let why = match converter.forks.unlike_arms.get(&context) {
        Some(why) => why.clone(),
        None => {
            let mut convert = |graph| match Arm::new(b, |b| converter.graph(b, graph, Vec::new())) {
                Err(error) if converter.is_final(&error) => Err(error),
                arm => Ok(arm),
            };
            let arms = [convert(graphs[0])?, convert(graphs[1])?];
            let Some(what) = difference(&arms) else { return arm::join(b, condition, arms) };
            match (&size, known::constant(b, condition)) {
                (Some(size), _) => known::needs_size(b, &what, size),
                (None, Err(error)) => error,
                (None, Ok(value)) => {
                    let is_false = value.iter().all(|x| x.bits() == 0);
                    return converter.graph(b, graphs[usize::from(is_false)], Vec::new());
                }
            }
        }
    };
    converter.forks.unlike_arms.insert(context, why.clone());
    let holds = size.map_or_else(|| known::truth(b, condition), Ok)?;
    let holds = converter.forks.decide(&holds, || why)?;
    converter.graph(b, graphs[usize::from(!holds)], Vec::new())
}

/// What keeps the arms from being one native branch, if anything does.
fn difference(arms: &[Result<Arm>; 2]) -> Option<String> {
    let [Ok(first), Ok(second)] = arms else { return None };
    let (x, y) = first.outlines().zip(second.outlines()).find(|(x, y)| x.is_unlike(y))?;
    Some(format!("whether the result is {x} or {y}"))
}

/// Converts the branch that is taken. If the node itself has just asked which, the branch was
/// converted before without the answer, and doing so again reuses the solutions of its forks.
fn taken<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    graph: &'m proto::Graph,
) -> Result<Vec<Item>> {
    let forks = &mut converter.forks;
    let mut own = forks.assumed.pop_if(|(question, _)| question.asker == forks.path);
    if !forks.unlike_arms.contains_key(&forks.context()) {
        forks.assumed.extend(own.take());
    }
    let results = converter.graph(b, graph, Vec::new());
    converter.forks.assumed.extend(own);
    results
}
