//! Modes, and the conditions that switch a node or a buffer off in some of them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tensorkiln_ir::{Error, Result, bail};

use super::list::{Buffer, INFERENCE_ONLY, Node, NodeList, Role};

/// What a list is lowered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Many tokens at once.
    Prefill,
    /// One token.
    Decode,
    /// The gradient of the next-token loss.
    Backward,
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "prefill" => Self::Prefill,
            "decode" => Self::Decode,
            "backward" => Self::Backward,
            _ => bail!("{name:?} is no mode: the modes are prefill, decode and backward"),
        })
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["prefill", "decode", "backward"][*self as usize])
    }
}

#[derive(Clone, Copy)]
pub(super) enum Condition {
    Always,
    Only(Mode),
    Inference,
    Rope,
    PositionTable,
}

impl Condition {
    pub(super) fn of_node(node: &Node) -> Result<Self> {
        let Some(text) = &node.condition else { return Ok(Self::Always) };
        let compact: String = text.split_whitespace().collect();
        Ok(match &*compact {
            "" => Self::Always,
            "rope_theta>0" => Self::Rope,
            other => Self::on_mode(other)?,
        })
    }

    pub(super) fn of_buffer(buffer: &Buffer) -> Result<Self> {
        let Some(text) = &buffer.condition else { return Ok(Self::Always) };
        let compact: String = text.split_whitespace().collect();
        Ok(match &*compact {
            "" => Self::Always,
            "rope_theta>0" | "rope_theta" => Self::Rope,
            "has_pos_emb" => Self::PositionTable,
            other => Self::on_mode(other)?,
        })
    }

    fn on_mode(text: &str) -> Result<Self> {
        Ok(match (text, text.strip_prefix("mode==")) {
            (_, Some(mode)) => Self::Only(mode.parse()?),
            ("prefill_only", _) => Self::Only(Mode::Prefill),
            ("decode_only", _) => Self::Only(Mode::Decode),
            ("backward_only" | "training_enabled", _) => Self::Only(Mode::Backward),
            ("inference_only", _) => Self::Inference,
            _ => bail!(
                "{text:?} is no condition: the conditions are mode == MODE, prefill_only, \
                 decode_only, inference_only, backward_only, training_enabled and rope_theta>0, \
                 and on buffers also rope_theta and has_pos_emb"
            ),
        })
    }

    fn holds(self, list: &NodeList, mode: Mode) -> bool {
        match self {
            Self::Always => true,
            Self::Only(only) => mode == only,
            Self::Inference => mode != Mode::Backward,
            Self::Rope => list.config.rope_theta.as_f64().is_some_and(|theta| theta > 0.0),
            Self::PositionTable => list.meta.has_pos_emb != Some(false),
        }
    }
}

impl NodeList {
    /// The nodes that take part in `mode`, with their positions.
    pub(super) fn enabled_nodes(&self, mode: Mode) -> Result<Vec<(usize, &Node)>> {
        let mut enabled = Vec::new();
        for (position, node) in self.nodes.iter().enumerate() {
            let left_out = mode == Mode::Backward && node.flags & INFERENCE_ONLY != 0;
            if Condition::of_node(node)?.holds(self, mode) && !left_out {
                enabled.push((position, node));
            }
        }
        Ok(enabled)
    }

    pub(super) fn is_enabled(&self, buffer: &Buffer, mode: Mode) -> Result<bool> {
        let unneeded = buffer.role == Role::Grad && mode != Mode::Backward;
        Ok(Condition::of_buffer(buffer)?.holds(self, mode) && !unneeded)
    }
}
