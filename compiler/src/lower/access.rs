//! Loads, stores and index arithmetic across the lanes of a vector.

use tensorkiln_ir::kernel::{Access, Var};
use tensorkiln_ir::{Atom, Dim, Index};

use super::convert::{decode, encode, stored};
use super::emitter::Emitter;
use crate::fuse::expr::Element;

/// The widest stride that is loaded whole and shuffled, as for interleaved channels.
pub const MAX_SHUFFLED_STRIDE: i64 = 4;

/// How `offset` changes from lane to lane, if evenly, in a vector of `width` values of `index`.
pub fn lane_stride(offset: &Dim, index: &Index, width: usize, aligned: bool) -> Option<Dim> {
    if let Some((_, stride)) = offset.linear_in(index) {
        return Some(stride);
    }
    // A division by a multiple of the width is the same in all lanes of an aligned vector.
    let vector = Index { id: u32::MAX, extent: index.extent.ceil_div(width) };
    let lane = Index { id: u32::MAX - 1, extent: width.into() };
    let split = aligned.then(|| offset.with(index, &(Dim::from(&vector) * width + &lane)))?;
    split.linear_in(&lane).map(|(_, stride)| stride).filter(|stride| !stride.mentions(&vector))
}

/// The factors of `stride` that are 0 where an operand is broadcast at run time, and otherwise 1.
pub fn broadcast_factors(stride: &Dim) -> Vec<Atom> {
    let factors = stride.terms().iter().flat_map(|term| &term.factors);
    let is_factor = |atom: &&Atom| match atom {
        Atom::Min(one, other) => *one == 1 && other.indices().is_empty(),
        _ => false,
    };
    factors.filter(is_factor).cloned().collect()
}

/// `dim` where each of `ones` is 1.
pub fn assuming(dim: &Dim, ones: &[Atom]) -> Dim {
    if ones.is_empty() {
        dim.clone()
    } else {
        dim.substitute(&mut |atom| ones.contains(atom).then_some(Dim::ONE))
    }
}

impl Emitter<'_> {
    /// `dim` in this version of the loop, and its stride across the lanes, 0 outside any vector.
    fn across_lanes(&self, dim: &Dim) -> (Dim, Option<Dim>) {
        let dim = assuming(dim, &self.context.ones);
        let stride = match &self.context.vector {
            Some(vector) => lane_stride(&dim, &vector.index, vector.width, vector.aligned),
            None => Some(Dim::ZERO),
        };
        (dim, stride)
    }

    /// What `scalar` gives with the variable at each lane's value. Unused lanes repeat the last.
    fn lane_by_lane(&mut self, mut scalar: impl FnMut(&mut Self) -> Var) -> Vec<Var> {
        let Some(vector) = self.context.vector.clone() else { return vec![scalar(self)] };
        let first = self.dim(&vector.index);
        let last = vector.count.map(|count| self.b.plus(count, -1));
        let lanes = (0..vector.width as i64).map(|lane| {
            let lane = self.b.int(lane);
            let lane = last.map_or(lane, |last| self.b.min(last, lane));
            let value = self.b.add(first, lane);
            self.sizes.bind(&vector.index, value);
            scalar(self)
        });
        let lanes = lanes.collect();
        self.sizes.bind(&vector.index, first);
        lanes
    }

    pub fn index_value(&mut self, dim: &Dim) -> Var {
        match (self.across_lanes(dim), self.context.vector.as_ref().map(|vector| vector.width)) {
            ((dim, Some(stride)), Some(width)) if stride != 0 => {
                let (first, stride, numbers) =
                    (self.dim(dim), self.dim(stride), self.lane_numbers(width));
                let [first, stride, numbers] = self.widen([first, stride, numbers]);
                let distances = self.b.mul(numbers, stride);
                self.b.add(first, distances)
            }
            ((dim, Some(_)), _) => self.dim(dim),
            ((dim, None), _) => {
                let lanes = self.lane_by_lane(|e| e.dim(&dim));
                self.b.assemble(&lanes)
            }
        }
    }

    /// `settled` says that the stage does not write this memory.
    pub fn load(&mut self, element: &Element, settled: bool) -> Var {
        let dtype = self.memories[&element.memory].1;
        let ((memory, lane), (offset, stride)) =
            (stored(dtype), self.across_lanes(&element.offset));
        let element = Element { offset, ..*element };
        let read = |e: &mut Self, lanes: usize, stride: u8, count: Option<Var>| {
            let access = Access { memory, stride, count, ..Access::at(e.address(&element), 0) };
            if settled {
                e.b.load_settled(lane.by(lanes), access)
            } else {
                e.b.load(lane.by(lanes), access)
            }
        };
        let bits = match (stride.and_then(|stride| stride.as_const()), self.context.vector.clone())
        {
            (Some(0), _) | (_, None) => read(self, 1, 1, None),
            (Some(1), Some(vector)) => read(self, vector.width, 1, vector.count),
            (Some(stride @ 2..=MAX_SHUFFLED_STRIDE), Some(vector)) if vector.count.is_none() => {
                read(self, vector.width, stride as u8, None)
            }
            _ => {
                let lanes = self.lane_by_lane(|e| read(e, 1, 1, None));
                self.b.assemble(&lanes)
            }
        };
        decode(&mut self.b, bits, dtype)
    }

    pub fn store(&mut self, element: &Element, value: Var) {
        let dtype = self.memories[&element.memory].1;
        let (offset, stride) = self.across_lanes(&element.offset);
        let (element, memory) = (Element { offset, ..*element }, stored(dtype).0);
        let bits = encode(&mut self.b, value, dtype);
        match self.context.vector.clone() {
            Some(vector) if stride == Some(Dim::ONE) => {
                let (address, bits) = (self.address(&element), self.b.splat(bits, vector.width));
                self.b
                    .store(Access { memory, count: vector.count, ..Access::at(address, 0) }, bits);
            }
            _ => {
                let mut addresses = self.lane_by_lane(|e| e.address(&element));
                addresses.dedup();
                // Backwards, so that the last lane in use overwrites what the unused ones put there.
                for (lane, &address) in addresses.iter().enumerate().rev() {
                    let bits = self.b.extract(bits, lane);
                    self.b.store(Access { memory, ..Access::at(address, 0) }, bits);
                }
            }
        }
    }
}
