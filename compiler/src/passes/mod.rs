//! The passes that rewrite a graph into another graph, one a file.

mod algebra;
mod blocks;
mod convolution;
mod halves;
mod isolate;
mod narrow;
mod pack;
mod rewriter;
mod simplify;
mod sink;
mod split;
mod winograd;

pub use blocks::expand_blocks;
pub use convolution::choose_layouts;
pub use halves::widen_halves;
pub use isolate::isolate;
pub use pack::{pack_weights, panel_width};
pub use simplify::simplify;
pub use split::split_long_nodes;
pub use winograd::Transforms;
