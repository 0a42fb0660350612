//! The passes over machine IR, between selection and allocation.

mod constants;
mod dead;
mod fold;
mod invariants;
mod lifetimes;
mod schedule;
mod tied;

pub use constants::place_constants;
pub use dead::drop_dead;
pub use fold::fold_loads;
pub use invariants::copy_invariants;
pub use schedule::schedule;
pub use tied::choose_tied;
