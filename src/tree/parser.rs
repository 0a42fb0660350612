//! Rebuilding a tree from a template of it and a list of tensors.

use std::fmt::Debug;

use smallvec::SmallVec;
use tensorkiln_ir::ensure;

use super::Tree;
use crate::{Error, Result, Tensor, TensorType};

/// A cursor over the tensors that a call returned, which rebuilds its result from a template.
///
/// ```
/// use tensorkiln::{Parser, Tensor};
/// let template = (Tensor::scalar(0u8), vec![Tensor::scalar(0u8); 2]);
/// let handles = [1u8, 2, 3].map(Tensor::scalar);
///
/// let (first, rest) = Parser::new(handles.clone(), &[]).finish_with(&template)?;
/// assert_eq!((first.item::<u8>()?, rest[1].item::<u8>()?), (1, 3));
///
/// let error = Parser::new(handles[..2].to_vec(), &[]).finish_with(&template).unwrap_err();
/// assert_eq!(error.to_string(), "1[1]: no tensor is left, of the 2 given");
/// # Ok::<(), tensorkiln::Error>(())
/// ```
#[derive(Debug)]
pub struct Parser<'a> {
    handles: smallvec::IntoIter<[Tensor; 4]>,
    given: usize,
    inputs: &'a [&'a Tensor],
}

impl<'a> Parser<'a> {
    /// A cursor at the first of `handles`, which a call on `inputs` returned.
    pub fn new(handles: impl IntoIterator<Item = Tensor>, inputs: &'a [&'a Tensor]) -> Self {
        Self::over(handles.into_iter().collect(), inputs)
    }

    #[inline]
    pub(crate) fn over(handles: SmallVec<[Tensor; 4]>, inputs: &'a [&'a Tensor]) -> Self {
        Self { given: handles.len(), handles: handles.into_iter(), inputs }
    }

    /// The flattened inputs of the call.
    pub fn call_inputs(&self) -> &'a [&'a Tensor] {
        self.inputs
    }

    /// The next tensor.
    #[inline]
    #[allow(clippy::should_implement_trait, reason = "running out is an error here")]
    pub fn next(&mut self) -> Result<Tensor> {
        let exhausted = || Error::new(format!("no tensor is left, of the {} given", self.given));
        self.handles.next().ok_or_else(exhausted)
    }

    /// The next tensor, which must have the element type, the rank and the fixed sizes of `ty`.
    pub fn parse_array(&mut self, ty: &TensorType) -> Result<Tensor> {
        let tensor = self.next()?;
        let own = tensor.ty()?;
        let mut sizes = ty.shape().iter().zip(own.shape());
        let fits = (own.dtype(), own.shape().len()) == (ty.dtype(), ty.shape().len())
            && sizes.all(|(size, own)| size.fixed().is_none() || size == own);
        ensure!(fits, "the tensor is {own}, where {ty} is expected");
        Ok(tensor)
    }

    /// One tree for each of `templates`. Their paths end in `[0]`, `[1]` and so on.
    pub fn parse_composite<T: Tree>(&mut self, templates: &[T]) -> Result<Vec<T>> {
        templates.iter().enumerate().map(|(position, part)| self.entry(&position, part)).collect()
    }

    /// The next tree like `template`.
    #[inline]
    pub fn unflatten<T: Tree>(&mut self, template: &T) -> Result<T> {
        template.unflatten(self)
    }

    /// As [`Parser::unflatten`], for a part whose path ends in `.name`.
    #[inline]
    pub fn field<T: Tree>(&mut self, name: &str, template: &T) -> Result<T> {
        template.unflatten(self).map_err(|error| error.inside(format_args!(".{name}")))
    }

    /// As [`Parser::unflatten`], for a part whose path ends in `[key]`.
    #[inline]
    pub fn entry<T: Tree>(&mut self, key: &dyn Debug, template: &T) -> Result<T> {
        template.unflatten(self).map_err(|error| error.inside(format_args!("[{key:?}]")))
    }

    /// Checks that no tensor is left over.
    #[inline]
    pub fn finish(self) -> Result<()> {
        let (left, given) = (self.handles.len(), self.given);
        ensure!(left == 0, "tensors are left over: {left} of the {given} given");
        Ok(())
    }

    /// The tree like `template` that takes all the remaining tensors.
    #[inline]
    pub fn finish_with<T: Tree>(mut self, template: &T) -> Result<T> {
        let tree = self.unflatten(template)?;
        self.finish().map(|()| tree)
    }
}
