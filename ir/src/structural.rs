//! Equality and hashing of trait objects, by their concrete types' own.

use std::any::Any;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};

/// Plain data behind a trait object. Every type that derives `Debug`, `Eq` and `Hash` has it.
pub trait Structural: Any + Debug + Send + Sync {
    /// Whether `other` has the same type and value.
    fn equals(&self, other: &dyn Any) -> bool;
    /// [`Hash::hash`].
    fn hash_into(&self, state: &mut dyn Hasher);
}

impl<T: Any + Debug + Eq + Hash + Send + Sync> Structural for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }

    fn hash_into(&self, mut state: &mut dyn Hasher) {
        self.hash(&mut state);
    }
}

/// Gives `Eq`, `Hash` and `downcast` to the objects of a trait that extends [`Structural`].
#[macro_export]
macro_rules! structural_object {
    ($name:ident) => {
        impl PartialEq for dyn $name {
            fn eq(&self, other: &Self) -> bool {
                $crate::Structural::equals(self, other)
            }
        }

        impl Eq for dyn $name {}

        impl std::hash::Hash for dyn $name {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                $crate::Structural::hash_into(self, state);
            }
        }

        impl dyn $name {
            /// The object as a `T`, if it is one.
            pub fn downcast<T: $name>(&self) -> Option<&T> {
                (self as &dyn std::any::Any).downcast_ref()
            }
        }
    };
}
