//! Hub names, which stand for a model wherever a path does.

use std::path::{Path, PathBuf};

use crate::language::Hub;
use crate::{Error, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// The hub name that `model` is, unless it is a path or starts with a folder that is here.
pub fn hub_name(model: &Path) -> Option<&str> {
    let is_local = model.components().next().is_some_and(|first| Path::new(&first).exists());
    model.to_str().filter(|name| !is_local && Hub::is_name(name))
}

/// Where the model is, after downloading it if need be.
pub fn locate(model: &Path) -> Result<PathBuf> {
    let Some(name) = hub_name(model) else { return Ok(model.to_owned()) };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    let bar = ProgressBar::no_length().with_style(style.map_err(Error::new)?);
    let path = Hub::from_env().download(name, |file, done, length| {
        if done < bar.position() || bar.message() != file {
            bar.reset();
            bar.set_message(file.to_owned());
        }
        bar.set_length(length.unwrap_or(done));
        bar.set_position(done);
    });
    bar.finish_and_clear();
    path
}
