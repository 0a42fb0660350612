//! A tree's tensors as a safetensors file, each named by its path.

use std::path::Path;

use rustc_hash::FxHashMap;
use tensorkiln_driver::Staging;
use tensorkiln_import::tensors::safetensors;
use tensorkiln_ir::{self as ir, bail, ensure};

use super::{Description, Parser, ROOT, Tree, flatten};
use crate::{Result, Tensor};

/// Saves the tensors of `tree` as safetensors, named by paths such as `layers[2].bias`. A tree that
/// is itself a tensor or a list is called `tree`. Its other leaves are not saved.
///
/// The file is replaced at once and whole, or not at all.
///
/// ```
/// use tensorkiln::{Tensor, load_tree, save_tree};
/// let (folder, weights) = (tempfile::tempdir()?, vec![Tensor::from([1.0f32, 2.0])]);
/// let path = folder.path().join("weights.safetensors");
/// save_tree(&weights, &path)?;
/// assert_eq!(load_tree(&weights, &path)?[0].to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), tensorkiln::Error>(())
/// ```
pub fn save_tree<T: Tree>(tree: &T, path: impl AsRef<Path>) -> Result<()> {
    let mut entries = Vec::new();
    for (name, tensor) in Description::of(tree, ROOT).tensors.into_iter().zip(flatten(tree)) {
        let array = tensor.to_array().map_err(|error| error.at(&name))?;
        entries.push((name, array));
    }
    // The widest elements first, so that a reader who maps the file finds each tensor aligned.
    entries.sort_by_key(|(_, array)| std::cmp::Reverse(array.dtype().size()));
    let mut staging = Staging::default();
    staging.add(path.as_ref(), |out| safetensors::write(&entries, out))?;
    Ok(staging.commit()?)
}

/// A tree like `template`, with the tensors that a safetensors file has under its paths: see
/// [`save_tree`]. Each must have the type and shape of the template's. Others in the file are ignored.
pub fn load_tree<T: Tree>(template: &T, path: impl AsRef<Path>) -> Result<T> {
    let path = path.as_ref();
    let bytes = ir::Bytes::load(path, ir::FileAccess::Snapshot)?;
    let read = || -> Result<Vec<Tensor>> {
        let stored: FxHashMap<_, _> = safetensors::read(&bytes)?.into_iter().collect();
        let each = |(name, like): (&String, &Tensor)| {
            let Some(array) = stored.get(name) else { bail!("it has no tensor {name:?}") };
            let (array, wanted) = (array.clone()?, like.ir_type()?);
            ensure!(
                array.ty() == wanted,
                "tensor {name:?} is {}, but must be {wanted}",
                array.ty()
            );
            Tensor::from_array(&array)
        };
        Description::of(template, ROOT).tensors.iter().zip(flatten(template)).map(each).collect()
    };
    Parser::new(read().map_err(|error| error.at(path.display()))?, &[]).finish_with(template)
}
