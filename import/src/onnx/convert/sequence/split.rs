//! A sequence that is the pieces of one tensor, each of them a view.

use tensorkiln_ir::graph::{Condition, Reduction};
use tensorkiln_ir::{Dim, Result, Value};
use tensorkiln_ops::{Builder, iterate, of};

use super::Element;

#[derive(Clone)]
pub struct Split {
    pub whole: Value,
    pub axis: usize,
    pub length: Dim,
    cuts: Cuts,
}

#[derive(Clone)]
enum Cuts {
    /// One position each, without the axis.
    Rows,
    /// Each has this size, but the last may have less.
    Even(Dim),
    Listed {
        starts: Value,
        sizes: Value,
    },
}

impl Split {
    pub fn rows(b: &Builder, whole: Value, axis: usize) -> Result<Self> {
        Ok(Self { whole, axis, length: b.size(whole, axis)?, cuts: Cuts::Rows })
    }

    pub fn even(b: &mut Builder, whole: Value, axis: usize, each: Dim) -> Result<Self> {
        b.require(Condition::AtMost(Dim::ONE, each.clone()), "a piece cannot have the size 0")?;
        let length = b.size(whole, axis)?.ceil_div(&each);
        Ok(Self { whole, axis, length, cuts: Cuts::Even(each) })
    }

    pub fn listed(b: &mut Builder, whole: Value, axis: usize, sizes: Value) -> Result<Self> {
        let (sizes, length) = (b.as_indices(sizes)?, b.size(sizes, 0)?);
        let sizes = b.coerce(sizes, std::slice::from_ref(&length))?;
        // A size out of range counts as too large, so that the sum shows it.
        let extent = b.size(whole, axis)?;
        let counted =
            (of(sizes).lt(0) | of(sizes).gt(&extent)).select(&extent + 1, sizes).build(b)?;
        let total = b.sum(counted, &[0], false).and_then(|total| b.define_size(total, None))?;
        b.require(Condition::Equal(total, extent), "the pieces do not make up the axis")?;
        let starts = b.scan(Reduction::Sum, sizes, 0, true, false)?;
        Ok(Self { whole, axis, length, cuts: Cuts::Listed { starts, sizes } })
    }

    pub fn keeps_axis(&self) -> bool {
        !matches!(self.cuts, Cuts::Rows)
    }

    /// The size along the axis, if all pieces are known to have the same.
    fn common_size(&self, b: &Builder) -> Option<Dim> {
        let Cuts::Even(each) = &self.cuts else { return None };
        b.ty(self.whole).shape[self.axis].exact_div(each).map(|_| each.clone())
    }

    pub fn element(&self, b: &Builder) -> Element {
        let mut element = Element::of(b.ty(self.whole));
        element.sizes.splice(self.axis..=self.axis, self.keeps_axis().then(|| self.common_size(b)));
        element
    }

    pub fn at(&self, b: &mut Builder, position: &Dim) -> Result<Value> {
        let (start, size) = match &self.cuts {
            Cuts::Rows => return iterate::element(b, self.whole, self.axis, position),
            Cuts::Even(each) => {
                let rest = b.size(self.whole, self.axis)? - position * each;
                (position * each, self.common_size(b).unwrap_or_else(|| each.minimum(rest)))
            }
            &Cuts::Listed { starts, sizes } => {
                let extent = b.size(self.whole, self.axis)?;
                let mut entry = |all| {
                    let own = iterate::element(b, all, 0, position)?;
                    b.define_size(own, Some(extent.clone()))
                };
                (entry(starts)?, entry(sizes)?)
            }
        };
        b.narrow(self.whole, self.axis, start, size)
    }
}
