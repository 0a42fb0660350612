//! Decoder language models: checkpoints, the node list that describes one, and its graphs.
//!
//! A [`Checkpoint`] gives hyperparameters and mapped weights. A [`NodeList`] is built from those
//! or read from JSON. [`inference_graph`] and [`training_graph`] follow its nodes and bindings,
//! and from there a decoder is a graph like any other.

mod attention;
mod backward;
mod checkpoint;
mod condition;
mod config;
mod config_json;
mod forward;
pub mod gguf;
mod gguf_keys;
mod graphs;
mod list;
mod lower;
mod names;
mod rope;
mod standard;
mod weights;

pub use checkpoint::{Checkpoint, Storage, Stored, read_json, read_text, shard_names};
pub use condition::Mode;
pub use config::{Additions, Hyperparameters, LocalRope, RopeScaling};
pub use graphs::{Inference, inference_graph, training_graph};
pub use list::{Binding, Buffer, Node, NodeList, WeightType};
