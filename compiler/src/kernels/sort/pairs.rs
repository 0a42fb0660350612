//! A stable sort of keys with their positions, in which no branch depends on a comparison.

use tensorkiln_ir::DType;
use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, Callee, CompareOp, Conversion, Count, Inst, Lane, Type, Var,
};

use super::element;
use crate::emit::{Accumulator, ControlFlow, Emitter, Routine, arguments};

/// Up to this many registers of keys, comparing each with all is quicker than a radix sort.
const MOST_RANKED: usize = 32;
/// The most bits of a digit. The lines that its buckets are filling then stay in level 1 cache.
const DIGIT_BITS: i64 = 8;

/// For keys of this type.
pub struct SortPairs(pub Lane);

arguments! {
    /// Each array has room for a vector past its end. The first two are overwritten.
    Pairs {
        keys,
        positions,
        sorted_keys,
        sorted_positions,
        /// At least 1.
        count,
    }
}

impl Routine for SortPairs {
    type Arguments = Pairs;

    fn name(&self) -> String {
        format!("sort_{}", self.0)
    }

    fn emit(&self, e: &mut Emitter, pairs: Pairs, _: u32) {
        let ty = self.0.by(8 * e.target.lanes / self.bytes());
        // Copies of a key fill the last vector.
        let first = e.b.load(self.0.by(1), Access::at(pairs.keys, 0));
        let (past, copies) =
            (element(&mut e.b, pairs.keys, pairs.count, self.bytes()), e.b.splat(first, ty.lanes));
        e.b.store(past, copies);
        let is_few =
            e.b.compare_to(CompareOp::Le, pairs.count, (MOST_RANKED * ty.lanes / 2) as i64);
        e.branch(is_few, |e, is_few| match is_few {
            true => self.by_ranks(&mut e.b, pairs, ty),
            false => self.by_digits(e, pairs, ty),
        });
    }
}

impl SortPairs {
    fn bytes(&self) -> usize {
        self.0.bits() as usize / 8
    }

    fn key(&self, b: &mut Builder, keys: Var, at: Var, lanes: usize) -> Var {
        let from = element(b, keys, at, self.bytes());
        b.load(self.0.by(lanes), from)
    }

    /// Puts pair `from`, whose key is `key`, in place `to` of the sorted ones.
    fn put(&self, b: &mut Builder, pairs: Pairs, key: Var, [from, to]: [Var; 2]) {
        let (source, place) =
            (element(b, pairs.positions, from, 8), element(b, pairs.sorted_positions, to, 8));
        let position = b.load(Type::I64, source);
        b.store(place, position);
        let place = element(b, pairs.sorted_keys, to, self.bytes());
        b.store(place, key);
    }

    /// ```text
    /// for vector in keys:
    ///     ranks = the earlier keys that are no greater, and the later ones that are less
    ///     for lane in vector: sorted[ranks[lane]] = its pair
    /// ```
    fn by_ranks(&self, b: &mut Builder, pairs: Pairs, ty: Type) {
        let (zero, spilled) = (b.int(0), b.slot(self.bytes() * ty.lanes));
        let repeated = |b: &mut Builder, number| {
            let number = b.convert(Conversion::Signed, number, ty.lane);
            b.splat(number, ty.lanes)
        };
        b.for_loop(zero..pairs.count, ty.lanes, (), |b, start, ()| {
            let (own, past) =
                (self.key(b, pairs.keys, start, ty.lanes), b.plus(start, ty.lanes as i64));
            let (end, ranks) = (b.min(past, pairs.count), repeated(b, start));
            let numbers = b.pure(Inst::LaneNumbers, Lane::I32.by(ty.lanes));
            let numbers = b.convert(Conversion::Signed, numbers, ty.lane);
            let places = b.add(ranks, numbers);
            // Applies `op` to the ranks and -1, for each other key of `range` in the lanes that pass `test`.
            type Test<'a> = &'a dyn Fn(&mut Builder, Var, Var) -> Var;
            let tally = |b: &mut Builder, range, ranks, op, test: Test| {
                b.for_loop(range, 1, ranks, |b, at, ranks| {
                    let other = self.key(b, pairs.keys, at, 1);
                    let other = b.splat(other, ty.lanes);
                    let (passes, [all, none]) =
                        (test(b, other, at), [!0, 0].map(|bits| b.constant(ty, bits)));
                    let step = b.select(passes, all, none);
                    b.binary(op, ranks, step)
                })
            };
            let ranks = tally(b, zero..start, ranks, BinaryOp::Add, &|b, other, _| {
                b.compare(CompareOp::Lt, own, other)
            });
            let ranks = tally(b, start..pairs.count, ranks, BinaryOp::Sub, &|b, other, _| {
                b.compare(CompareOp::Lt, other, own)
            });
            let ranks = tally(b, start..end, ranks, BinaryOp::Sub, &|b, other, at| {
                let (ties, at) = (b.compare(CompareOp::Eq, other, own), repeated(b, at));
                let is_earlier = b.compare(CompareOp::Lt, at, places);
                b.and(ties, is_earlier)
            });
            b.store(Access::at(spilled, 0), ranks);
            b.for_loop(start..end, 1, (), |b, at, ()| {
                let lane = b.sub(at, start);
                let (rank, key) = (self.key(b, spilled, lane, 1), self.key(b, pairs.keys, at, 1));
                let rank = b.convert(Conversion::Unsigned, rank, Lane::I64);
                self.put(b, pairs, key, [at, rank]);
            });
        });
    }

    /// The least key, and the number of bits in the distance from there to the greatest.
    fn span(&self, e: &mut Emitter, pairs: Pairs, ty: Type) -> (Var, Var) {
        let zero = e.b.int(0);
        let first = self.key(&mut e.b, pairs.keys, zero, ty.lanes);
        let [low, high] =
            e.b.for_loop(zero..pairs.count, ty.lanes, [first; 2], |b, at, [low, high]| {
                let keys = self.key(b, pairs.keys, at, ty.lanes);
                [b.min(low, keys), b.max(high, keys)]
            });
        let dtype = if self.0 == Lane::I64 { DType::I64 } else { DType::I32 };
        let [least, greatest] = [(Reduction::Min, low), (Reduction::Max, high)]
            .map(|(reduction, value)| e.reduce_lanes(Accumulator { reduction, dtype, value }, 1));
        let distance = e.b.sub(greatest, least);
        let distance = e.b.convert(Conversion::Unsigned, distance, Lane::I64);
        let (all, unused) = (e.b.int(64), e.b.count(Count::LeadingZeros, distance));
        (least, e.b.sub(all, unused))
    }

    /// ```text
    /// for digit in key - least key, from the lowest:
    ///     count the keys in each bucket, and add those up to where each bucket starts
    ///     for pair in pairs: append it to its bucket in the other arrays
    /// ```
    fn by_digits(&self, e: &mut Emitter, pairs: Pairs, ty: Type) {
        let (least, bits) = self.span(e, pairs, ty);
        let b = &mut e.b;
        let ([zero, one, widest], counts) =
            ([0, 1, DIGIT_BITS].map(|it| b.int(it)), b.slot(8 << DIGIT_BITS));
        let ceil_div = |b: &mut Builder, by| {
            let sum = b.add(bits, by);
            let almost = b.plus(sum, -1);
            b.div(almost, by)
        };
        let passes = ceil_div(b, widest);
        let width = ceil_div(b, passes);
        let width = b.min(width, widest);
        let buckets = b.binary(BinaryOp::Shl, one, width);
        let start = [pairs.keys, pairs.positions, pairs.sorted_keys, pairs.sorted_positions];
        let last = b.for_loop(
            zero..passes,
            1,
            start,
            |b, pass, [keys, positions, sorted_keys, sorted_positions]| {
                let (shift, mask) = (b.mul(pass, width), b.plus(buckets, -1));
                // Adds 1 to the count of the bucket of pair `at`, and gives its key and the count before.
                let raise = |b: &mut Builder, at| {
                    let key = self.key(b, keys, at, 1);
                    let distance = b.sub(key, least);
                    let distance = b.convert(Conversion::Unsigned, distance, Lane::I64);
                    let upper = b.binary(BinaryOp::ShrUnsigned, distance, shift);
                    let digit = b.and(upper, mask);
                    let bucket = element(b, counts, digit, 8);
                    let before = b.load(Type::I64, bucket);
                    let after = b.plus(before, 1);
                    b.store(bucket, after);
                    (key, before)
                };
                b.for_loop(zero..buckets, 4, (), |b, digit, ()| {
                    let (bucket, zeros) =
                        (element(b, counts, digit, 8), b.constant(Lane::I64.by(4), 0));
                    b.store(bucket, zeros);
                });
                b.for_loop(zero..pairs.count, 1, (), |b, at, ()| _ = raise(b, at));
                b.for_loop(zero..buckets, 1, zero, |b, digit, total| {
                    let bucket = element(b, counts, digit, 8);
                    let own = b.load(Type::I64, bucket);
                    b.store(bucket, total);
                    b.add(total, own)
                });
                b.for_loop(zero..pairs.count, 1, (), |b, at, ()| {
                    let (key, place) = raise(b, at);
                    self.put(
                        b,
                        Pairs { keys, positions, sorted_keys, sorted_positions, ..pairs },
                        key,
                        [at, place],
                    );
                });
                [sorted_keys, sorted_positions, keys, positions]
            },
        );
        let is_elsewhere = b.compare(CompareOp::Ne, last[0], pairs.sorted_keys);
        b.when(is_elsewhere, |b| {
            for (array, size) in [self.bytes(), 8].into_iter().enumerate() {
                let arguments = [start[2 + array], start[array], b.times(pairs.count, size as i64)];
                b.call(Callee::External("memcpy".to_owned()), &arguments, Type::I64);
            }
        });
    }
}
