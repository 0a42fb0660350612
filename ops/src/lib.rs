//! Internal to tensorkiln, with no stable interface: the graph builder, and the compositions and
//! gradients that every front end shares.
//!
//! Each file adds methods to [`Builder`]. Axes are counted from 0: see [`Builder::axis`].

mod activation;
mod builder;
mod compact;
mod control;
mod conv_transpose;
mod dependence;
mod einsum;
mod elementwise;
mod float_sizes;
mod fold;
mod forest;
mod formula;
mod gradient;
mod guards;
mod indexing;
mod inline;
pub mod iterate;
pub mod known;
mod linalg;
mod normalize;
mod product;
mod random;
mod recur;
mod reduce;
mod search;
mod view;
mod vmap;

pub use builder::Builder;
pub use control::{Body, Closure, Scope, Yield};
pub use elementwise::Operand;
pub use forest::{ForestBuilder, Question};
pub use formula::{Formula, of};
pub use guards::add_missing_guards;
pub use inline::Sizes;
pub use product::Sliding;
pub use recur::Steps;
