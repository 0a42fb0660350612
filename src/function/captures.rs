//! The captures of one callable, and finding the one for a call.
//!
//! A call first compares its exact signature with the last call's, then with others that were
//! seen lately. Only after that are paths spelled out to see which axes are symbolic.

use std::io::Write;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use tensorkiln_ir::{self as ir, Symbol};
use tensorkiln_runtime::Workspace;

use super::State;
use crate::recent::Recent;
use crate::tensor::native::Native;
use crate::tree::{Description, Key};

/// Exact signatures are forgotten all at once when there are this many.
const MAX_SHORTCUTS: usize = 1024;

/// After a plain float has caused this many captures, it is taken for a value and not a setting.
const FLOAT_CAPTURES: usize = 4;

/// What a capture serves.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    pub(super) structure: Key,
    /// With a name for each symbolic axis that the callable has not read.
    pub(super) types: Vec<ir::TensorType>,
}

impl Signature {
    /// The signature with the sizes in `pinned` as `given` has them.
    pub(super) fn pinning(&self, pinned: &[Symbol], given: &[ir::TensorType]) -> Self {
        let mut signature = self.clone();
        let sizes = signature.types.iter_mut().flat_map(|ty| &mut ty.shape);
        for (size, given) in sizes.zip(given.iter().flat_map(|ty| &ty.shape)) {
            if size.as_symbol().is_some_and(|symbol| pinned.contains(symbol)) {
                *size = given.clone();
            }
        }
        signature
    }
}

pub(super) struct Capture<O> {
    pub(super) native: Native,
    pub(super) graph: ir::Graph,
    pub(super) template: O,
    pub(super) signature: Arc<Signature>,
    pub(super) description: Description,
}

pub(super) struct Captures<O> {
    pub(super) state: State,
    pub(super) count: usize,
    /// How many captures were made because a plain float changed.
    float_captures: usize,
    pub(super) recapture_reason: Option<String>,
    pub(super) eager_reason: Option<String>,
    pub(super) newest: Option<Arc<Capture<O>>>,
    last_used: Option<(Key, Arc<Capture<O>>)>,
    shortcuts: FxHashMap<Key, Weak<Capture<O>>>,
    kept: Recent<Arc<Signature>, Arc<Capture<O>>>,
    /// Each set of symbolic sizes that the callable has been seen to read.
    pinned_sets: Vec<Vec<Symbol>>,
    /// Shared by all captures, so that many shapes do not keep as many arenas.
    #[allow(clippy::vec_box, reason = "each call moves one out and back")]
    pub(super) workspaces: Vec<Box<Workspace>>,
}

impl<O> Captures<O> {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            state: State::Pending,
            count: 0,
            float_captures: 0,
            recapture_reason: None,
            eager_reason: None,
            newest: None,
            last_used: None,
            shortcuts: FxHashMap::default(),
            kept: Recent::new(limit),
            pinned_sets: Vec::new(),
            workspaces: Vec::new(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.kept.bytes()
    }

    /// Frees every capture, for a state in which none is used.
    pub(super) fn retire(&mut self, state: State) {
        let (count, recapture_reason) = (self.count, self.recapture_reason.take());
        *self = Self { state, count, recapture_reason, ..Self::new(0) };
    }

    #[inline]
    pub(super) fn find_exact(&mut self, exact: &Key) -> Option<Arc<Capture<O>>> {
        match &self.last_used {
            Some((key, capture)) if key == exact => Some(capture.clone()),
            _ => self.find_shortcut(exact),
        }
    }

    fn find_shortcut(&mut self, exact: &Key) -> Option<Arc<Capture<O>>> {
        let capture = self.shortcuts.get(exact)?.upgrade()?;
        self.kept.get(&capture.signature);
        self.last_used = Some((exact.clone(), capture.clone()));
        Some(capture)
    }

    pub(super) fn find(
        &mut self,
        exact: &Key,
        signature: &Signature,
        given: &[ir::TensorType],
    ) -> Option<Arc<Capture<O>>> {
        let mut candidates =
            self.pinned_sets.iter().map(|pinned| Arc::new(signature.pinning(pinned, given)));
        let capture = candidates.find_map(|candidate| self.kept.get(&candidate).cloned())?;
        self.remember(exact, &capture);
        Some(capture)
    }

    fn remember(&mut self, exact: &Key, capture: &Arc<Capture<O>>) {
        if self.shortcuts.len() >= MAX_SHORTCUTS {
            self.shortcuts.clear();
        }
        self.shortcuts.insert(exact.clone(), Arc::downgrade(capture));
        self.last_used = Some((exact.clone(), capture.clone()));
    }

    pub(super) fn add(
        &mut self,
        exact: &Key,
        capture: Arc<Capture<O>>,
        mut pinned: Vec<Symbol>,
        bytes: usize,
    ) {
        // Another thread may have taken the graph, or found the function Eager, meanwhile.
        if !matches!(self.state, State::Pending | State::Compiled) {
            return;
        }
        let earlier = self.last_used.as_ref().map(|(_, earlier)| earlier);
        self.recapture_reason = earlier.map(|earlier| capture.change_since(earlier));
        if let Some(path) =
            earlier.and_then(|it| capture.description.changed_float(&it.description))
        {
            self.float_captures += 1;
            if self.float_captures == FLOAT_CAPTURES {
                _ = writeln!(
                    std::io::stderr(),
                    "warning: a `jit` function is compiled again for each new value of its argument `{path}`\n  \
                     help: pass it as a tensor, with `Tensor::scalar`, to compile once"
                );
            }
        }
        (self.state, self.count) = (State::Compiled, self.count + 1);
        pinned.sort_unstable();
        pinned.dedup();
        if !self.pinned_sets.contains(&pinned) {
            self.pinned_sets.push(pinned);
        }
        self.remember(exact, &capture);
        self.kept.insert(capture.signature.clone(), capture.clone(), bytes);
        self.newest = Some(capture);
    }
}

impl<O> Capture<O> {
    fn change_since(&self, earlier: &Self) -> String {
        let types = earlier.signature.types.iter().zip(&self.signature.types);
        let mut changed =
            self.description.tensors.iter().zip(types).filter(|(_, (old, new))| old != new);
        (self.description.change_since(&earlier.description))
            .or_else(|| {
                changed
                    .next()
                    .map(|(path, (old, new))| format!("{path} changed from {old} to {new}"))
            })
            .unwrap_or_else(|| "the structure of the arguments changed".to_owned())
    }
}
