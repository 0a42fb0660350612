//! The passes that rewrite a graph into another graph, one a file.

mod halves;
mod isolate;
mod layouts;
mod ordered;
mod quantized;
mod recurrences;
mod simplify;
mod split;

pub use halves::widen_halves;
pub use isolate::isolate;
pub use layouts::{choose_layouts, pack_weights};
pub use ordered::prepare_ordered;
pub use quantized::multiply_in_integers;
pub use recurrences::lower_recurrences;
pub use simplify::simplify;
pub use split::split_long_nodes;

pub use crate::kernels::blocks::expand_blocks;
