//! Listing a tree's tensors, and writing down the rest of it.
//!
//! Every call flattens its arguments, so paths and texts are made only when asked for.

use std::fmt::{Debug, Write};
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use super::{Arguments, Tree};
use crate::Tensor;

/// All of a tree but its tensors, written out in full, so that equal keys mean equal structure.
pub(crate) type Key = SmallVec<[u64; 16]>;

/// The tensors of a tree, depth first.
///
/// ```
/// use tensorkiln::{Tensor, flatten};
/// let x = Tensor::scalar(1.0f32);
/// assert_eq!(flatten(&(x.clone(), 7, vec![Some(x), None])).len(), 2);
/// ```
pub fn flatten<T: Arguments + ?Sized>(tree: &T) -> Vec<&Tensor> {
    let mut flattener = Flattener::new();
    tree.flatten_arguments(&mut flattener);
    flattener.tensors.into_vec()
}

/// What [`Tree::flatten`] shows a tree's parts to.
#[derive(Debug)]
pub struct Flattener<'a> {
    pub(crate) tensors: SmallVec<[&'a Tensor; 8]>,
    pub(crate) key: Key,
    description: Option<Box<Description>>,
}

/// A tree in words.
#[derive(Clone, Debug, Default)]
pub(crate) struct Description {
    path: String,
    /// The path of each tensor.
    pub(crate) tensors: Vec<String>,
    /// The path and the text of each other leaf.
    pub(crate) leaves: Vec<(String, String)>,
}

impl Description {
    /// Describes `tree`, which is itself called `root`. Its fields go by their own names.
    pub(crate) fn of<T: Arguments + ?Sized>(tree: &T, root: &str) -> Self {
        let mut flattener = Flattener { description: Some(Box::default()), ..Flattener::new() };
        tree.flatten_arguments(&mut flattener);
        let mut description = *flattener.description.unwrap_or_default();
        let leaves = description.leaves.iter_mut().map(|(path, _)| path);
        for path in description.tensors.iter_mut().chain(leaves) {
            *path = path.strip_prefix('.').map_or_else(|| format!("{root}{path}"), str::to_owned);
        }
        description
    }

    /// The path of a float that differs from `earlier`.
    pub(crate) fn changed_float(&self, earlier: &Self) -> Option<&str> {
        let is_float = |text: &str| text.parse::<f64>().is_ok() && text.parse::<i128>().is_err();
        let mut changed = earlier.leaves.iter().zip(&self.leaves).filter(|(old, new)| old != new);
        changed.find(|(_, new)| is_float(&new.1)).map(|(_, new)| new.0.as_str())
    }

    /// The first leaf that differs from `earlier`, in words.
    pub(crate) fn change_since(&self, earlier: &Self) -> Option<String> {
        let (old, new) = earlier.leaves.iter().zip(&self.leaves).find(|(old, new)| old != new)?;
        Some(format!("{} changed from {} to {}", new.0, old.1, new.1))
    }
}

impl<'a> Flattener<'a> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { tensors: SmallVec::new(), key: Key::new(), description: None }
    }

    #[inline]
    pub(super) fn tensor(&mut self, tensor: &'a Tensor) {
        self.tensors.push(tensor);
        if let Some(description) = &mut self.description {
            description.tensors.push(description.path.clone());
        }
    }

    /// A part that is no tensor, or whatever else decides the structure, such as a variant's name.
    /// Two leaves count as the same if they feed the same bytes to a hasher.
    #[inline]
    pub fn leaf<T: Hash + Debug + ?Sized>(&mut self, leaf: &T) {
        self.leaf_as(leaf, &leaf);
    }

    #[inline]
    pub(super) fn leaf_as<T: Hash + ?Sized>(&mut self, identity: &T, text: &dyn Debug) {
        identity.hash(&mut Recorder(&mut self.key));
        if let Some(description) = &mut self.description {
            description.leaves.push((description.path.clone(), format!("{text:?}")));
        }
    }

    /// A part whose path ends in `.name`.
    #[inline]
    pub fn field<T: Tree>(&mut self, name: &str, part: &'a T) {
        self.part(part, |path| path.extend([".", name]));
    }

    /// A part whose path ends in `[key]`. The key is not noted as a leaf.
    #[inline]
    pub fn entry<T: Tree>(&mut self, key: &dyn Debug, part: &'a T) {
        self.part(part, |path| _ = write!(path, "[{key:?}]"));
    }

    /// A number of parts, whose paths end in `[0]`, `[1]` and so on.
    #[inline]
    pub fn elements<T: Tree>(&mut self, parts: &'a [T]) {
        self.leaf_as(&parts.len(), &format_args!("length {}", parts.len()));
        parts.iter().enumerate().for_each(|(position, part)| self.entry(&position, part));
    }

    #[inline]
    fn part<T: Tree>(&mut self, part: &'a T, step: impl FnOnce(&mut String)) {
        let Some(description) = &mut self.description else { return part.flatten(self) };
        let length = description.path.len();
        step(&mut description.path);
        part.flatten(self);
        self.description.iter_mut().for_each(|description| description.path.truncate(length));
    }
}

/// A hasher that keeps all that it is fed.
struct Recorder<'a>(&'a mut Key);

impl Hasher for Recorder<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.push(bytes.len() as u64);
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.0.push(u64::from_ne_bytes(word));
        }
    }

    fn finish(&self) -> u64 {
        self.0.iter().fold(0, |hash, word| hash.rotate_left(5) ^ word)
    }
}
