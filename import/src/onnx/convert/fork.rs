//! Ranks that are known only while the model runs, as after a `Squeeze` of a size that may be 1.
//!
//! Every value of the graph has one rank. So an operator that needs to know asks a question, and
//! the nodes that depend on it are converted once for each answer, as the arms of a branch. The
//! arms end as soon as all that is read later has one rank again. An answer under which a node
//! fails gets no arm, but a guard.

use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Error, Result, bail, ensure};
use tensorkiln_ops::{Builder, Scope};

use super::arm::{Arm, Outline};
use super::node::Item;
use super::question::Question;
use super::{Converter, arm};
use crate::onnx::file::names::origin;
use crate::onnx::file::order::Plan;
use crate::onnx::file::proto;

/// The most sets of answers that are followed at once.
const MAX_CASES: usize = 64;

/// How many nodes are tried at first. That doubles until the cases join.
const FIRST_HORIZON: usize = 4;

/// What a graph or a function yields.
pub struct Outputs<'a> {
    pub names: &'a [&'a str],
    pub declared: &'a [proto::ValueInfo],
    /// Where the node began that holds the graph. The sizes named since then end with the graph.
    pub holder: Option<Scope>,
}

impl<'m> Converter<'m> {
    /// Converts all nodes of a plan.
    pub fn all(&mut self, b: &mut Builder, plan: &Plan<'m>, outputs: &Outputs) -> Result<()> {
        let assumed = self.forks.assumed.len();
        let converted = self.all_assuming(b, plan, outputs);
        self.forks.assumed.truncate(assumed);
        converted
    }

    fn all_assuming(&mut self, b: &mut Builder, plan: &Plan<'m>, outputs: &Outputs) -> Result<()> {
        let mut pending: Vec<usize> = (0..plan.nodes.len()).collect();
        loop {
            // What waits for no answer goes first, and so stays out of the arms.
            let (mut later, mut waiting, mut first) = (Vec::new(), FxHashSet::default(), None);
            for at in pending {
                if later.is_empty() || !plan.reads[at].iter().any(|name| waiting.contains(name)) {
                    let Some(question) = self.or_question(b, plan, at)? else { continue };
                    first.get_or_insert(question);
                }
                waiting.extend(plan.nodes[at].outputs.iter().map(String::as_str));
                later.push(at);
            }
            let Some(first) = first else { return Ok(()) };
            let end = Fork::new(plan, &later, outputs).convert(self, b, first)?;
            pending = later.split_off(end);
        }
    }

    /// Converts a node, unless it has a question.
    fn or_question(
        &mut self,
        b: &mut Builder,
        plan: &Plan<'m>,
        at: usize,
    ) -> Result<Option<Question>> {
        let node = plan.nodes[at];
        if !self.forks.questions.is_empty()
            && let Some(question) = self.forks.questions.get(&self.forks.context_of(node))
        {
            return Ok(Some(question.clone()));
        }
        let Err(error) = self.placed(b, node, plan) else { return Ok(None) };
        let Some(question) = self.forks.asked.take() else { return Err(error) };
        let question = Question { why: error, ..question };
        if !question.holds.is_late() {
            self.forks.questions.insert(self.forks.context_of(node), question.clone());
        }
        Ok(Some(question))
    }
}

/// How far the nodes got with one answer to each question, in the order of the asking.
struct Case {
    answers: Vec<bool>,
    /// For each node that was converted, its outputs.
    outlines: Vec<Vec<Outline>>,
    /// The last question's [`Question::why`].
    why: Error,
    end: End,
}

enum End {
    Horizon,
    Asks,
    Fails(Error),
}

/// The cases of a fork, and after how many nodes they join.
pub struct Solution {
    cases: Vec<Case>,
    end: usize,
}

/// An output, as (node, position).
type Output = (usize, usize);

/// A node that has a question, and the nodes that wait for it or for others.
struct Fork<'a, 'm> {
    plan: &'a Plan<'m>,
    nodes: &'a [usize],
    outputs: &'a Outputs<'a>,
    /// For each name, the last of `nodes` to read it.
    last_reads: FxHashMap<&'a str, usize>,
    cases: Vec<Case>,
}

impl<'a, 'm> Fork<'a, 'm> {
    fn new(plan: &'a Plan<'m>, nodes: &'a [usize], outputs: &'a Outputs<'a>) -> Self {
        let reads = nodes.iter().enumerate();
        let reads =
            reads.flat_map(|(at, &node)| plan.reads[node].iter().map(move |&name| (name, at)));
        let yielded = outputs.names.iter().filter(|name| !name.is_empty());
        let last_reads = reads.chain(yielded.map(|&name| (name, usize::MAX))).collect();
        Self { plan, nodes, outputs, last_reads, cases: Vec::new() }
    }

    fn node(&self, at: usize) -> &'m proto::Node {
        self.plan.nodes[self.nodes[at]]
    }

    fn name(&self, (at, position): Output) -> &'m str {
        &self.node(at).outputs[position]
    }

    fn is_read_from(&self, output: Output, from: usize) -> bool {
        self.last_reads.get(self.name(output)).is_some_and(|&last| last >= from)
    }

    /// The outputs of the nodes before `end` that are read from there on.
    fn live(&self, end: usize) -> Vec<Output> {
        let all = (0..end).flat_map(|at| (0..self.node(at).outputs.len()).map(move |k| (at, k)));
        all.filter(|&output| self.is_read_from(output, end)).collect()
    }

    fn alive(&self) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(|case| !matches!(case.end, End::Fails(_)))
    }

    fn all_agree(&self, (at, position): Output, test: fn(&Outline, &Outline) -> bool) -> bool {
        let outlines = || self.alive().map(|case| &case.outlines[at][position]);
        outlines().enumerate().all(|(count, a)| outlines().take(count).all(|b| test(a, b)))
    }

    /// Converts the nodes until their cases join, and says how many those are.
    fn convert(
        mut self,
        converter: &mut Converter<'m>,
        b: &mut Builder,
        first: Question,
    ) -> Result<usize> {
        let context = converter.forks.context_of(self.node(0));
        let end;
        (end, self.cases) = match converter.forks.solutions.remove(&context) {
            Some(Solution { cases, end }) => (end, cases),
            None => (self.solve(converter, b, &first)?, std::mem::take(&mut self.cases)),
        };
        let live = self.live(end);
        let results = self.build(converter, b, 0..end, (Vec::new(), Some(first)), &live)?;
        for (output, item) in live.into_iter().zip(results) {
            converter.define(self.name(output), item);
        }
        converter.forks.solutions.insert(context, Solution { cases: self.cases, end });
        Ok(end)
    }

    /// Finds the cases, and after how many nodes they join.
    fn solve(
        &mut self,
        converter: &mut Converter<'m>,
        b: &mut Builder,
        first: &Question,
    ) -> Result<usize> {
        let (mut horizon, mut untried) = (FIRST_HORIZON, vec![vec![true], vec![false]]);
        loop {
            for answers in std::mem::take(&mut untried) {
                let case = self.try_case(converter, b, answers, horizon, first)?;
                self.cases.push(case);
            }
            let alive =
                self.cases.iter().enumerate().filter(|(_, c)| !matches!(c.end, End::Fails(_)));
            let Some((hindmost, case)) = alive.min_by_key(|(_, case)| case.outlines.len()) else {
                return Err(self.failure(&[]));
            };
            let reached = case.outlines.len();
            if let Some(end) = self.first_join(reached) {
                return Ok(end);
            } else if reached == self.nodes.len() {
                self.settle_outputs(converter, first.clone())?;
                return Ok(reached);
            } else if let End::Asks = case.end {
                let (node, count) = (origin(self.node(reached)), self.alive().count());
                ensure!(
                    count < MAX_CASES,
                    "{node}: ranks depend on sizes in more than {MAX_CASES} ways at once: bind some sizes to numbers"
                );
                let answers = self.cases.remove(hindmost).answers;
                untried = [true, false].map(|answer| [&answers[..], &[answer]].concat()).into();
            } else {
                horizon *= 2;
                let short = self.cases.extract_if(.., |case| matches!(case.end, End::Horizon));
                untried = short.map(|case| case.answers).collect();
            }
        }
    }

    /// Converts up to `horizon` nodes, and throws them away.
    fn try_case(
        &self,
        converter: &mut Converter<'m>,
        b: &mut Builder,
        answers: Vec<bool>,
        horizon: usize,
        first: &Question,
    ) -> Result<Case> {
        let (scope, assumed) = (b.begin_body(), converter.forks.assumed.len());
        converter.forks.assumed.push((first.clone(), answers[0]));
        let mut case =
            Case { answers, outlines: Vec::new(), why: first.why.clone(), end: End::Horizon };
        while let Some(&at) =
            self.nodes.get(case.outlines.len()).filter(|_| case.outlines.len() < horizon)
        {
            match converter.or_question(b, self.plan, at) {
                Ok(None) => {
                    let items = self.plan.nodes[at].outputs.iter().map(|name| converter.item(name));
                    let outlines =
                        items.map(|item| Outline::of(b, scope, &item.unwrap_or(Item::Absent)));
                    case.outlines.push(outlines.collect());
                }
                Ok(Some(question)) => {
                    let Some(&answer) = case.answers.get(converter.forks.assumed.len() - assumed)
                    else {
                        case.end = End::Asks;
                        break;
                    };
                    case.why = question.why.clone();
                    converter.forks.assumed.push((question, answer));
                }
                Err(error) => {
                    case.end = End::Fails(error);
                    break;
                }
            }
        }
        converter.forks.assumed.truncate(assumed);
        b.end_body(scope, Ok(Vec::new()))?;
        match &case.end {
            End::Fails(error) if converter.is_final(error) => Err(error.clone()),
            _ => Ok(case),
        }
    }

    /// The least number of nodes, up to `reached`, after which the cases can go on as one.
    fn first_join(&self, reached: usize) -> Option<usize> {
        let mut apart: Vec<Output> = Vec::new();
        (1..=reached).find(|&end| {
            let own = (0..self.node(end - 1).outputs.len()).map(|position| (end - 1, position));
            apart
                .extend(own.filter(|&output| !self.all_agree(output, Outline::joins_without_loss)));
            apart.retain(|&output| self.is_read_from(output, end));
            apart.is_empty()
        })
    }

    /// Where the outputs themselves differ in rank, passes the question on to the graph around.
    /// Failing that, keeps the cases that give the declared ranks, or else the highest.
    fn settle_outputs(&mut self, converter: &mut Converter<'m>, first: Question) -> Result<()> {
        let live = self.live(self.nodes.len());
        if live.iter().all(|&output| self.all_agree(output, Outline::joins)) {
            return Ok(());
        }
        if converter.is_nested() && !self.outputs.holder.is_some_and(|node| node.owns(&first.holds))
        {
            return Err(converter.forks.ask(first));
        }
        if first.why.needed_input().is_some() {
            return Err(first.why);
        }
        let declared: FxHashMap<&str, usize> = (self.outputs.declared.iter())
            .filter_map(|output| Some((&*output.name, output.axes()?.len())))
            .collect();
        let merit = |case: &&Case| {
            let ranks = live.iter().map(|&(at, k)| ((at, k), case.outlines[at][k].rank()));
            let as_declared = |(output, rank): &(Output, Option<usize>)| {
                rank.is_some_and(|rank| declared.get(self.name(*output)) == Some(&rank))
            };
            (
                ranks.clone().filter(as_declared).count(),
                ranks.filter_map(|own| own.1).sum::<usize>(),
            )
        };
        let Some(best) = self.alive().max_by_key(merit) else { return Ok(()) };
        let is_lost = |case: &Case| {
            !matches!(case.end, End::Fails(_))
                && !live.iter().all(|&(at, k)| case.outlines[at][k].joins(&best.outlines[at][k]))
        };
        let lost: Vec<bool> = self.cases.iter().map(is_lost).collect();
        for (case, _) in self.cases.iter_mut().zip(lost).filter(|(_, lost)| *lost) {
            case.end = End::Fails(case.why.clone());
        }
        Ok(())
    }

    /// Why the cases fail that begin with `answers`.
    fn failure(&self, answers: &[bool]) -> Error {
        let cases = self.cases.iter().filter(|case| case.answers.starts_with(answers));
        match cases.max_by_key(|case| case.outlines.len()).map(|case| &case.end) {
            Some(End::Fails(error)) => error.clone(),
            _ => Error::new("a rank cannot be decided at load"),
        }
    }

    /// Converts `nodes` for the cases that begin with `answers`, and gives the `live` outputs.
    /// The first node's question may be known already.
    fn build(
        &self,
        converter: &mut Converter<'m>,
        b: &mut Builder,
        nodes: std::ops::Range<usize>,
        (mut answers, mut asked): (Vec<bool>, Option<Question>),
        live: &[Output],
    ) -> Result<Vec<Item>> {
        for at in nodes.clone() {
            loop {
                if asked.is_none() {
                    asked = converter.or_question(b, self.plan, self.nodes[at])?;
                }
                let Some(question) = asked.take() else { break };
                let Question { holds, why, .. } = &question;
                let sides = [true, false].map(|answer| [&answers[..], &[answer]].concat());
                match sides
                    .each_ref()
                    .map(|side| self.alive().any(|case| case.answers.starts_with(side)))
                {
                    [true, true] => {
                        let assumed = converter.forks.assumed.len();
                        let [first, second] = sides.map(|side| {
                            converter.forks.assumed.push((question.clone(), side[side.len() - 1]));
                            let arm = Arm::new(b, |b| {
                                self.build(converter, b, at..nodes.end, (side, None), live)
                            });
                            converter.forks.assumed.truncate(assumed);
                            arm
                        });
                        b.set_origin(origin(self.node(at)));
                        let condition = b.size_value(holds, DType::Bool)?;
                        return arm::join(b, condition, [Ok(first?), Ok(second?)]);
                    }
                    [false, false] => bail!("{why}"),
                    [answer, _] => {
                        let failure = self.failure(&sides[usize::from(answer)]);
                        let taken = Condition::Equal(holds.clone(), i64::from(answer).into());
                        b.guard(taken, || failure.to_string())?;
                        converter.forks.assumed.push((question, answer));
                        answers.push(answer);
                    }
                }
            }
        }
        live.iter().map(|&output| converter.item(self.name(output))).collect()
    }
}
