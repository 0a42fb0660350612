//! `If`.

use tensorkiln_ir::{Error, Result};
use tensorkiln_ops::Builder;

use super::{Operator, nested};
use crate::onnx::arm::{self, Arm};
use crate::onnx::convert::Converter;
use crate::onnx::known;
use crate::onnx::node::{Item, Node};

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
        None if converter.forks.is_assuming() => Some(known::truth(b, condition)?),
        size => size.clone(),
    };
    if let Some(holds) = holds.and_then(|holds| converter.forks.answer(&holds)) {
        return converter.graph(b, graphs[usize::from(!holds)], Vec::new());
    }
    let mut convert = |graph| match Arm::new(b, |b| converter.graph(b, graph, Vec::new())) {
        Err(error) if converter.is_final(&error) => Err(error),
        arm => Ok(arm),
    };
    let arms = [convert(graphs[0])?, convert(graphs[1])?];
    if let [Ok(first), Ok(second)] = &arms
        && let Some((x, y)) = first.outlines().zip(second.outlines()).find(|(x, y)| x.is_unlike(y))
    {
        let what = format!("whether the result is {x} or {y}");
        let why = match (&size, known::constant(b, condition)) {
            (Some(size), _) => known::needs_size(b, &what, size),
            (None, Err(error)) => error,
            (None, Ok(value)) => {
                return converter.graph(
                    b,
                    graphs[usize::from(value.iter().all(|x| x.bits() == 0))],
                    Vec::new(),
                );
            }
        };
        let holds = size.map_or_else(|| known::truth(b, condition), Ok::<_, Error>)?;
        let holds = converter.forks.decide(&holds, || why)?;
        return converter.graph(b, graphs[usize::from(!holds)], Vec::new());
    }
    arm::join(b, condition, arms)
}
