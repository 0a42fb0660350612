//! The questions that decide ranks, the answers that are assumed, and what was learned of them.
//!
//! [`fork`](super::fork) converts nodes several times. What it finds out is kept by [`Context`], so
//! that the work does not multiply where those nodes hold further forks.

use rustc_hash::FxHashMap;
use tensorkiln_ir::{Dim, Error, Result};

use super::fork::Solution;
use crate::onnx::file::proto;

/// A node, after the nodes whose graphs or functions hold it.
type Path = Vec<*const proto::Node>;

/// The open node, and each answer that is assumed, with the node that asked.
pub type Place = (Path, Vec<(Path, bool)>);

/// A place, and which conversion of the loop's body around it. The nodes see the same types each
/// time that they are converted in one context.
pub type Context = (Place, usize);

#[derive(Clone)]
pub struct Question {
    /// 1 or 0.
    pub holds: Dim,
    /// What a user is told where an answer cannot be followed.
    pub why: Error,
    pub asker: Path,
}

#[derive(Default)]
pub struct Forks {
    pub assumed: Vec<(Question, bool)>,
    /// Set while an error that stands for it is on its way up.
    pub asked: Option<Question>,
    pub path: Path,
    /// Tells the conversions of loops' bodies apart.
    pub pass: usize,
    /// What each node asked. A late size has another name each time, so one about that is not kept.
    pub questions: FxHashMap<Context, Question>,
    pub solutions: FxHashMap<Context, Solution>,
    /// Each `If` whose arms were found not to join, with its [`Question::why`].
    pub unlike_arms: FxHashMap<Context, Error>,
}

impl Forks {
    /// Whether the size `holds` is 1, if that is known or assumed.
    pub fn answer(&self, holds: &Dim) -> Option<bool> {
        let assumed = |(Question { holds: own, .. }, answer): &(Question, bool)| {
            (own == holds).then_some(*answer).or((own + holds == 1).then_some(!answer))
        };
        holds.as_const().map(|holds| holds != 0).or_else(|| self.assumed.iter().find_map(assumed))
    }

    /// As [`Forks::answer`]. If there is none, the caller must pass the error on, and its node is
    /// then converted again with each.
    pub fn decide(&mut self, holds: &Dim, why: impl FnOnce() -> Error) -> Result<bool> {
        self.answer(holds).ok_or_else(|| {
            self.ask(Question { holds: holds.clone(), why: why(), asker: self.path.clone() })
        })
    }

    /// The error that stands for `question`.
    pub fn ask(&mut self, question: Question) -> Error {
        self.asked.insert(question).why.clone()
    }

    pub fn place(&self) -> Place {
        let answers = self.assumed.iter().map(|(own, answer)| (own.asker.clone(), *answer));
        (self.path.clone(), answers.collect())
    }

    pub fn context(&self) -> Context {
        (self.place(), self.pass)
    }

    /// The context that a node of the open graph has once it is open.
    pub fn context_of(&self, node: &proto::Node) -> Context {
        let mut context = self.context();
        context.0.0.push(node);
        context
    }
}
