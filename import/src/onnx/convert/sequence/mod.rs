//! A sequence in each of its forms, of which the plainest that will do is used.

mod split;
mod store;

use std::rc::Rc;

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::limits::MAX_SEQUENCE;
use tensorkiln_ir::{DType, Dim, Result, Value};
use tensorkiln_ops::iterate::{Pass, write};
use tensorkiln_ops::{Builder, iterate, of};

pub use self::split::Split;
pub use self::store::{Element, Store};
use crate::onnx::convert::node::distinct_axes;

/// Up to this many pieces of a tensor are written out as a list. A loop goes through more.
pub const LISTED_PIECES: usize = 64;

#[derive(Clone)]
pub enum Sequence {
    /// It exists only at import, and each tensor keeps its own type.
    List(Rc<[Value]>),
    Split(Rc<Split>),
    Stored(Rc<Store>),
}

impl From<Store> for Sequence {
    fn from(store: Store) -> Self {
        Self::Stored(store.into())
    }
}

impl From<Vec<Value>> for Sequence {
    fn from(list: Vec<Value>) -> Self {
        Self::List(list.into())
    }
}

impl Sequence {
    pub fn length(&self) -> Dim {
        match self {
            Self::List(list) => list.len().into(),
            Self::Split(split) => split.length.clone(),
            Self::Stored(store) => store.length.clone(),
        }
    }

    /// Puts a plainer size, which is known to be equal, in the place of a store's length.
    pub fn set_length(&mut self, length: Dim) {
        if let Self::Stored(store) = self {
            Rc::make_mut(store).length = length;
        }
    }

    /// `None` for an empty list, and an error for one that mixes types or ranks.
    pub fn element(&self, b: &Builder) -> Result<Option<Element>> {
        match self {
            Self::List(list) => list.iter().try_fold(None, |all: Option<Element>, &x| {
                Element::join_any(all.as_ref(), Some(&Element::of(b.ty(x))))
            }),
            Self::Split(split) => Ok(Some(split.element(b))),
            Self::Stored(store) => Ok(Some(store.element.clone())),
        }
    }

    /// Its tensors, if it is a list or is short enough to become one.
    pub fn list(&self, b: &mut Builder) -> Result<Option<Vec<Value>>> {
        match (self, self.length().as_usize()) {
            (Self::List(list), _) => Ok(Some(list.to_vec())),
            (Self::Split(split), Some(length @ ..=LISTED_PIECES)) => {
                (0..length).map(|at| split.at(b, &at.into()).map(Some)).collect()
            }
            _ => Ok(None),
        }
    }

    /// The sequence as a store. `element` must fit all of its tensors.
    pub fn store(&self, b: &mut Builder, element: &Element) -> Result<Store> {
        if let Self::Stored(store) = self {
            let mut store = Store::clone(store);
            store.element = element.clone();
            return Ok(store);
        }
        if let Some(list) = self.list(b)? {
            return Store::new(b, element.clone(), &list);
        }
        let empty = Store::new(b, element.clone(), &[])?.parts(b)?;
        let parts = iterate::counted(b, &self.length(), &empty, &mut |b, at, parts| {
            let (store, x) = (Store::from_parts(b, element.clone(), parts)?, self.at(b, at)?);
            let end = store.length.clone();
            Ok(Pass::carrying(store.insert(b, &end, x)?.parts(b)?.into()))
        })?;
        let mut store = Store::from_parts(b, element.clone(), &parts)?;
        store.length = self.length();
        Ok(store)
    }

    fn own_element(&self, b: &Builder) -> Result<Element> {
        self.element(b)?.ok_or_else(|| b.error("the sequence is empty"))
    }

    /// The tensor at a position that lies inside the sequence.
    pub fn at(&self, b: &mut Builder, position: &Dim) -> Result<Value> {
        match (self, position.as_usize()) {
            (Self::List(list), Some(at)) if at < list.len() => Ok(list[at]),
            (Self::Split(split), _) => split.at(b, position),
            _ => self.store(b, &self.own_element(b)?)?.at(b, position),
        }
    }

    pub fn insert(&self, b: &mut Builder, position: &Dim, x: Value) -> Result<Self> {
        if let Some(at) = position.as_usize()
            && let Some(mut list) = self.list(b)?.filter(|list| list.len() < MAX_SEQUENCE)
        {
            list.insert(at, x);
            return Ok(list.into());
        }
        let element = self.element(b)?.unwrap_or_else(|| Element::of(b.ty(x)));
        Ok(self.store(b, &element)?.insert(b, position, x)?.into())
    }

    pub fn erase(&self, b: &mut Builder, position: &Dim) -> Result<Self> {
        if let Some(at) = position.as_usize()
            && let Some(mut list) = self.list(b)?
        {
            list.remove(at);
            return Ok(list.into());
        }
        Ok(self.store(b, &self.own_element(b)?)?.erase(b, position)?.into())
    }

    /// Joins the tensors along an axis of theirs, or along a new one.
    pub fn concat(&self, b: &mut Builder, axis: i64, is_new: bool) -> Result<Value> {
        let (length, element) = (self.length(), self.own_element(b)?);
        b.require(Condition::AtMost(Dim::ONE, length.clone()), "the sequence is empty")?;
        let axis = distinct_axes(&[axis], element.sizes.len() + usize::from(is_new))?[0];
        if let Self::Split(split) = self {
            match (split.keeps_axis(), is_new) {
                (false, true) => return b.move_axis(split.whole, split.axis, axis),
                (true, false) if axis == split.axis => return Ok(split.whole),
                _ => {}
            }
        }
        if let Some(list) = self.list(b)? {
            return if is_new { b.stack(&list, axis) } else { b.concat(&list, axis) };
        }
        let part = |b: &mut Builder, at: &Dim| {
            self.at(b, at).and_then(|x| if is_new { b.unsqueeze(x, axis) } else { Ok(x) })
        };
        let mut shape = part(b, &Dim::ZERO).map(|first| b.shape(first))?;
        shape[axis] = match self {
            Self::Stored(store) if !is_new && element.sizes[axis].is_none() => {
                store.total(b, axis)?
            }
            _ => &shape[axis] * &length,
        };
        let initial = [b.zeros(element.dtype, &shape)?, b.scalar(DType::I64, 0.0)?];
        let results = iterate::counted(b, &length, &initial, &mut |b, at, carried| {
            let (x, start, mut shape) =
                (part(b, at)?, b.define_size(carried[1], None)?, shape.clone());
            shape[axis] = b.size(x, axis)?;
            let x = b.coerce(x, &shape)?;
            let end = of(&start + &shape[axis]).build(b)?;
            Ok(Pass::carrying(vec![write(b, carried[0], x, axis, &start)?, end]))
        })?;
        Ok(results[0])
    }
}
