//! Arguments and results as trees of tensors.

mod files;
mod flatten;
mod impls;
mod parser;

pub use files::{load_tree, save_tree};
pub(crate) use flatten::{Description, Key};
pub use flatten::{Flattener, flatten};
pub use parser::Parser;

use crate::{Error, Result, Tensor};

/// What a tree that is no argument or result is called in its paths.
const ROOT: &str = "tree";

/// A value that holds tensors: a [`Tensor`], or a tuple, an array, a `Vec`, an
/// `Option`, a `Box` or a map of trees, or a struct or an enum with `#[derive(Tree)]`.
///
/// Numbers, bools and strings are trees with no tensor. They take no slot when a tree is
/// flattened, and they are part of a function's signature.
///
/// ```
/// use tensorkiln::{Flattener, Parser, Result, Tensor, Tree, flatten};
///
/// struct Scaled { values: Tensor, scale: u32 }
///
/// // What `#[derive(Tree)]` writes.
/// impl Tree for Scaled {
///     fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
///         flattener.field("values", &self.values);
///         flattener.field("scale", &self.scale);
///     }
///
///     fn unflatten(&self, parser: &mut Parser) -> Result<Self> {
///         let values = parser.field("values", &self.values)?;
///         Ok(Self { values, scale: parser.field("scale", &self.scale)? })
///     }
/// }
///
/// assert_eq!(flatten(&Scaled { values: Tensor::scalar(1u8), scale: 2 }).len(), 1);
/// ```
pub trait Tree: Sized {
    /// Shows `flattener` each part, depth first.
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>);

    /// A value like this one, with the parser's next tensors in the place of its own.
    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self>;
}

/// What a [`CompiledFunction`](crate::CompiledFunction) takes: any [`Tree`], or a slice of them.
///
/// ```
/// use tensorkiln::{Tensor, jit};
/// let join = jit(|parts: &[Tensor]| Tensor::concat(parts, 0));
/// assert_eq!(join.call(&[Tensor::from([1u8]), Tensor::from([2u8])])?.to_vec::<u8>()?, [1, 2]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub trait Arguments: sealed::Arguments {}

impl<T: sealed::Arguments + ?Sized> Arguments for T {}

pub(crate) mod sealed {
    use super::{Flattener, Parser, Result, Tree};

    pub trait Arguments {
        fn flatten_arguments<'a>(&'a self, flattener: &mut Flattener<'a>);
        fn unflatten_arguments(&self, parser: &mut Parser<'_>) -> Result<Box<Self>>;
    }

    impl<T: Tree> Arguments for T {
        #[inline]
        fn flatten_arguments<'a>(&'a self, flattener: &mut Flattener<'a>) {
            self.flatten(flattener);
        }

        fn unflatten_arguments(&self, parser: &mut Parser<'_>) -> Result<Box<Self>> {
            self.unflatten(parser).map(Box::new)
        }
    }

    impl<T: Tree> Arguments for [T] {
        #[inline]
        fn flatten_arguments<'a>(&'a self, flattener: &mut Flattener<'a>) {
            flattener.elements(self);
        }

        fn unflatten_arguments(&self, parser: &mut Parser<'_>) -> Result<Box<Self>> {
            parser.parse_composite(self).map(Vec::into_boxed_slice)
        }
    }
}

/// `tree`, with `change` of each tensor in its place.
///
/// ```
/// use tensorkiln::{Tensor, map_tensors};
/// let (x, name) = map_tensors(&(Tensor::scalar(2i32), "kept"), |x| x * 10)?;
/// assert_eq!((x.item::<i32>()?, name), (20, "kept"));
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub fn map_tensors<T: Tree>(tree: &T, change: impl FnMut(&Tensor) -> Tensor) -> Result<T> {
    Parser::new(flatten(tree).into_iter().map(change), &[]).finish_with(tree)
}

/// `first`, with `combine` of each of its tensors and the one at the same path of `second`. It is an
/// error if their tensors have different paths.
///
/// ```
/// use tensorkiln::{Tensor, zip_tensors};
/// let (weights, slopes) = (vec![Tensor::scalar(1.0f32)], vec![Tensor::scalar(4.0f32)]);
/// assert_eq!(zip_tensors(&weights, &slopes, |w, g| w - g * 0.5)?[0].item::<f32>()?, -1.0);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub fn zip_tensors<T: Tree>(
    first: &T,
    second: &T,
    mut combine: impl FnMut(&Tensor, &Tensor) -> Tensor,
) -> Result<T> {
    let [own, other] = [first, second].map(|tree| Description::of(tree, ROOT).tensors);
    if own != other {
        let at = own.iter().zip(&other).take_while(|(a, b)| a == b).count();
        let [a, b] =
            [&own, &other].map(|paths| paths.get(at).map_or("no more tensors", String::as_str));
        return Err(Error::new(format!(
            "the trees differ: where the first has {a}, the second has {b}"
        )));
    }
    let pairs = flatten(first).into_iter().zip(flatten(second));
    Parser::new(pairs.map(|(a, b)| combine(a, b)), &[]).finish_with(first)
}
