//! Loads, stores and index arithmetic across the lanes of a vector.

use tensorkiln_ir::kernel::{Access, Conversion, Inst, Lane, Var};
use tensorkiln_ir::{Atom, Dim, Index};

use super::strides::{MAX_SHUFFLED_STRIDE, assuming, lane_stride};
use crate::emit::convert::{decode, encode, stored};
use crate::emit::{KernelEmitter, Vector};
use crate::stage::Subscript;

/// What one version of the innermost loop knows.
#[derive(Clone, Default)]
pub struct LoopVersion {
    pub vector: Option<Vector>,
    /// Tests whose outcome is the same throughout it.
    pub decided: Vec<(Dim, bool)>,
    /// Broadcast factors that are 1.
    pub ones: Vec<Atom>,
    /// The variables that gathers have set to a position for each lane, with those positions.
    pub gathered: Vec<(Index, Var)>,
}

impl LoopVersion {
    pub fn lanes(&self) -> usize {
        self.vector.as_ref().map_or(1, |vector| vector.width)
    }

    /// `dim` in this version, and its stride across the lanes, which is 0 outside any vector.
    fn across_lanes(&self, dim: &Dim) -> (Dim, Option<Dim>) {
        let dim = assuming(dim, &self.ones);
        let stride = match &self.vector {
            _ if self.gathered.iter().any(|(index, _)| dim.mentions(index)) => None,
            Some(vector) => lane_stride(&dim, &vector.index, vector.width, vector.aligned),
            None => Some(Dim::ZERO),
        };
        (dim, stride)
    }

    /// What `scalar` gives with the variable at each lane's value. Unused lanes repeat the last.
    fn lane_by_lane(
        &self,
        e: &mut KernelEmitter,
        scalar: impl Fn(&mut KernelEmitter) -> Var,
    ) -> Vec<Var> {
        let Some(vector) = &self.vector else { return vec![scalar(e)] };
        let first = e.dim(&vector.index);
        let last = vector.count.map(|count| e.b.plus(count, -1));
        let lanes = (0..vector.width as i64).map(|lane| {
            for (index, positions) in &self.gathered {
                let position = e.b.extract(*positions, lane as usize);
                e.sizes.bind(index, position);
            }
            let lane = e.b.int(lane);
            let lane = last.map_or(lane, |last| e.b.min(last, lane));
            let value = e.b.add(first, lane);
            e.sizes.bind(&vector.index, value);
            scalar(e)
        });
        let lanes = lanes.collect();
        e.sizes.bind(&vector.index, first);
        lanes
    }

    pub fn index_value(&self, e: &mut KernelEmitter, dim: &Dim) -> Var {
        match self.across_lanes(dim) {
            (dim, Some(stride)) if stride != 0 => {
                let operands = [e.dim(dim), e.dim(stride), e.lane_numbers(self.lanes())];
                let [first, stride, numbers] = e.widen(operands);
                let distances = e.b.mul(numbers, stride);
                e.b.add(first, distances)
            }
            (dim, Some(_)) => e.dim(dim),
            (dim, None) => {
                let lanes = self.lane_by_lane(e, |e| e.dim(&dim));
                e.b.assemble(&lanes)
            }
        }
    }

    /// An `offset` that is linear in some gathered positions, as a part that all lanes share and
    /// each lane's distance from that.
    fn gathered_offsets(&self, e: &mut KernelEmitter, offset: &Dim) -> Option<(Dim, Var)> {
        let (vector, mut base, mut terms) = (self.vector.as_ref()?, offset.clone(), Vec::new());
        for (index, positions) in self.gathered.iter().filter(|it| offset.mentions(&it.0)) {
            let stride;
            (base, stride) = base.linear_in(index).filter(|it| it.1.indices().is_empty())?;
            terms.push((Some(*positions), stride, index.extent.clone()));
        }
        let own = lane_stride(&base, &vector.index, vector.width, vector.aligned);
        let own = own.filter(|_| !terms.is_empty())?;
        terms.extend((own != 0).then(|| (None, own, vector.width.into())));
        // Multiplying is much quicker in 32 bits.
        let reach = terms
            .iter()
            .fold(Dim::ZERO, |sum, (_, stride, extent)| sum + stride.maximum(-stride) * extent);
        let is_plain = matches!(&terms[..], [(_, stride, _)] if *stride == 1);
        let lane =
            if reach.is_at_most(i64::from(i32::MAX)) && !is_plain { Lane::I32 } else { Lane::I64 };
        let mut sum = e.b.constant(lane.by(vector.width), 0);
        for (positions, stride, _) in terms {
            let positions = positions.unwrap_or_else(|| {
                let numbers = e.b.pure(Inst::LaneNumbers, Lane::I32.by(vector.width));
                vector.without_unused(e, numbers)
            });
            let factors =
                [positions, e.dim(stride)].map(|it| e.b.convert(Conversion::Signed, it, lane));
            let [positions, stride] = e.widen(factors);
            let distances = e.b.mul(positions, stride);
            sum = e.b.add(sum, distances);
        }
        Some((base, sum))
    }

    /// `invariant` says that the stage does not write this storage.
    pub fn load(&self, e: &mut KernelEmitter, from: &Subscript, invariant: bool) -> Var {
        let (dtype, (offset, stride)) = (e.dtype(from.storage), self.across_lanes(&from.offset));
        let ((memory, lane), from) = (stored(dtype), from.storage.at(offset));
        let read = |e: &mut KernelEmitter, lanes: usize, stride: u8, count: Option<Var>| {
            let access = Access { memory, stride, count, ..Access::at(e.address(&from), 0) };
            match invariant {
                true => e.b.load_invariant(lane.by(lanes), access),
                false => e.b.load(lane.by(lanes), access),
            }
        };
        let bits = match (stride.and_then(|stride| stride.as_const()), &self.vector) {
            (Some(0), _) | (_, None) => read(e, 1, 1, None),
            (Some(1), Some(vector)) => read(e, vector.width, 1, vector.count),
            (Some(stride @ 2..=MAX_SHUFFLED_STRIDE), Some(vector)) if vector.count.is_none() => {
                read(e, vector.width, stride as u8, None)
            }
            _ if let Some((base, distances)) = self.gathered_offsets(e, &from.offset) => {
                let address = e.address(&from.storage.at(base));
                e.b.gather(lane, memory, address, distances)
            }
            _ => {
                let lanes = self.lane_by_lane(e, |e| read(e, 1, 1, None));
                e.b.assemble(&lanes)
            }
        };
        decode(&mut e.b, bits, dtype)
    }

    pub fn store(&self, e: &mut KernelEmitter, to: &Subscript, value: Var) {
        let (dtype, (offset, stride)) = (e.dtype(to.storage), self.across_lanes(&to.offset));
        let (to, memory) = (to.storage.at(offset), stored(dtype).0);
        let bits = encode(&mut e.b, value, dtype);
        match &self.vector {
            Some(vector) if stride == Some(Dim::ONE) => {
                let (address, bits) = (e.address(&to), e.b.splat(bits, vector.width));
                e.b.store(Access { memory, count: vector.count, ..Access::at(address, 0) }, bits);
            }
            _ => {
                let mut addresses = self.lane_by_lane(e, |e| e.address(&to));
                addresses.dedup();
                // Backwards, so that the last lane in use overwrites what the unused ones put there.
                for (lane, &address) in addresses.iter().enumerate().rev() {
                    let bits = e.b.extract(bits, lane);
                    e.b.store(Access { memory, ..Access::at(address, 0) }, bits);
                }
            }
        }
    }
}
