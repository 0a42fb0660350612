//! Tensor files for ports that may be text, which the model takes and gives as codes.

use std::path::Path;

use crate::{Port, Result, Tensor, internal};
use tensorkiln_import::tensors::{Contents, Entry, read_contents};
use tensorkiln_ir::{Array, FileAccess, Vocabulary, bail, ensure};

/// The inputs, or the outputs, that are text.
#[derive(Default)]
pub struct TextPorts {
    pub names: Vec<String>,
    pub vocabulary: Vocabulary,
}

impl TextPorts {
    pub fn among(ports: &[Port]) -> Self {
        let names =
            ports.iter().filter(|port| port.texts().is_some()).map(|port| port.name().to_owned());
        let texts = ports.iter().find_map(Port::texts).unwrap_or_default();
        Self { names: names.collect(), vocabulary: texts.to_vec().into() }
    }

    /// What a file holds for the port `name`, as the model takes it.
    pub fn tensor(&self, name: &str, contents: Contents) -> Result<Tensor> {
        let is_text = self.names.iter().any(|own| own == name);
        internal::tensor(&match contents {
            Contents::Numbers(array) if is_text => {
                bail!("{name:?} is text, but its file holds {}", array.dtype())
            }
            Contents::Numbers(array) => array,
            Contents::Texts { shape, texts } => {
                ensure!(is_text, "the file for {name:?} holds strings, where numbers are needed");
                Array::from_vec(
                    texts.iter().map(|text| self.vocabulary.code(text)).collect(),
                    &shape,
                )?
            }
        })
    }
}

pub fn read_file(path: &Path) -> Result<Vec<Entry<Contents>>> {
    Ok(read_contents(path, FileAccess::Snapshot)?)
}
