//! [`Tree`] for tensors, for plain leaves and for the standard containers.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;

use half::{bf16, f16};

use super::{Flattener, Parser, Tree};
use crate::{DType, Error, Result, Tensor};

impl Tree for Tensor {
    #[inline]
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
        flattener.tensor(self);
    }

    #[inline]
    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
        parser.next()
    }
}

macro_rules! leaves {
    ($identity:ident: $($leaf:ty),*) => {$(
        impl Tree for $leaf {
            #[inline]
            fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
                flattener.leaf_as(&self.$identity(), self);
            }

            #[inline]
            fn unflatten(&self, _: &mut Parser<'_>) -> Result<Self> {
                Ok(Clone::clone(self))
            }
        }
    )*};
}

leaves!(to_owned: (), bool, char, DType, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
leaves!(to_bits: f16, bf16, f32, f64);
leaves!(as_bytes: String, &'static str);

impl<T: ?Sized> Tree for PhantomData<T> {
    fn flatten<'a>(&'a self, _: &mut Flattener<'a>) {}

    fn unflatten(&self, _: &mut Parser<'_>) -> Result<Self> {
        Ok(Self)
    }
}

macro_rules! tuples {
    ($(($($part:ident $at:tt),*))*) => {$(
        impl<$($part: Tree),*> Tree for ($($part,)*) {
            #[inline]
            fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
                $(flattener.field(stringify!($at), &self.$at);)*
            }

            #[inline]
            fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
                Ok(($(parser.field(stringify!($at), &self.$at)?,)*))
            }
        }
    )*};
}

tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5) (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

impl<T: Tree> Tree for Vec<T> {
    #[inline]
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
        flattener.elements(self);
    }

    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
        parser.parse_composite(self)
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    #[inline]
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
        flattener.elements(self);
    }

    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
        parser.parse_composite(self)?.try_into().map_err(|_| Error::new("an array changed length"))
    }
}

impl<T: Tree> Tree for Option<T> {
    #[inline]
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
        let variant = if self.is_some() { "Some" } else { "None" };
        flattener.leaf_as(&self.is_some(), &format_args!("{variant}"));
        self.iter().for_each(|part| part.flatten(flattener));
    }

    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
        self.as_ref().map(|part| part.unflatten(parser)).transpose()
    }
}

impl<T: Tree> Tree for Box<T> {
    #[inline]
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
        T::flatten(self, flattener);
    }

    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
        T::unflatten(self, parser).map(Box::new)
    }
}

fn flatten_entries<'a, K: Hash + Debug + 'a, V: Tree + 'a>(
    entries: impl ExactSizeIterator<Item = (&'a K, &'a V)>,
    flattener: &mut Flattener<'a>,
) {
    flattener.leaf_as(&entries.len(), &format_args!("length {}", entries.len()));
    for (key, part) in entries {
        flattener.leaf_as(key, &format_args!("key {key:?}"));
        flattener.entry(key, part);
    }
}

impl<K: Ord + Hash + Debug + Clone, V: Tree> Tree for BTreeMap<K, V> {
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
        flatten_entries(self.iter(), flattener);
    }

    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
        self.iter().map(|(key, part)| Ok((key.clone(), parser.entry(key, part)?))).collect()
    }
}

/// In the order of the keys, so that equal maps flatten alike.
impl<K: Ord + Hash + Debug + Clone, V: Tree, S: BuildHasher + Default> Tree for HashMap<K, V, S> {
    fn flatten<'a>(&'a self, flattener: &mut Flattener<'a>) {
        flatten_entries(BTreeMap::from_iter(self).into_iter(), flattener);
    }

    fn unflatten(&self, parser: &mut Parser<'_>) -> Result<Self> {
        let entries = BTreeMap::from_iter(self).into_iter();
        entries.map(|(key, part)| Ok((key.clone(), parser.entry(key, part)?))).collect()
    }
}
