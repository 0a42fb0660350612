//! Values as signed integers whose rising order is the order asked for.

use tensorkiln_ir::DType;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, CompareOp, Conversion, Lane, LoopState, Var,
};

use super::element;
use crate::emit::convert::{decode, stored};
use crate::emit::{ControlFlow, KernelEmitter};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Keys {
    pub dtype: DType,
    pub descending: bool,
}

impl Keys {
    pub fn lane(self) -> Lane {
        if self.dtype.size() == 8 { Lane::I64 } else { Lane::I32 }
    }

    pub fn bytes(self) -> usize {
        self.lane().bits() as usize / 8
    }

    pub fn greatest(self) -> u64 {
        u64::MAX >> (65 - self.lane().bits())
    }

    /// The bits of `lanes` values from `first` on, or of only the first `count` of them.
    pub fn bits(
        self,
        b: &mut Builder,
        values: Var,
        first: Var,
        lanes: usize,
        count: Option<Var>,
    ) -> Var {
        let (memory, lane) = stored(self.dtype);
        let access = Access { memory, count, ..element(b, values, first, self.dtype.size()) };
        b.load(lane.by(lanes), access)
    }

    /// The keys of values that were loaded as `bits`.
    pub fn of(self, b: &mut Builder, bits: Var) -> Var {
        let rising = match self.dtype {
            DType::U32 | DType::U64 => b.immediate(BinaryOp::Xor, bits, !self.greatest() as i64),
            dtype if dtype.is_float() => {
                let value = decode(b, bits, dtype);
                // Adding 0 makes the two zeros one key.
                let zero = b.number(b.ty(value), 0.0);
                let value = b.add(value, zero);
                let bits = b.convert(Conversion::Bits, value, self.lane());
                let sign = b.immediate(BinaryOp::Shr, bits, i64::from(self.lane().bits()) - 1);
                let flips = b.immediate(BinaryOp::ShrUnsigned, sign, 1);
                let (ordered, last) = (b.xor(bits, flips), b.constant(b.ty(bits), self.greatest()));
                let is_number = b.compare(CompareOp::Eq, value, value);
                b.select(is_number, ordered, last)
            }
            _ => bits,
        };
        if self.descending { b.not(rising) } else { rising }
    }
}

/// Runs `body` on the vectors of `lanes`, a power of two, that cover `0..length`. It gets the first
/// position, the count of the last vector, and a bit for each lane in use.
pub fn each_vector<S: LoopState>(
    e: &mut KernelEmitter,
    (length, lanes): (Var, usize),
    state: S,
    body: impl Fn(&mut KernelEmitter, Var, (Option<Var>, Var), S) -> S,
) -> S {
    let [zero, one, all] = [0, 1, (u64::MAX >> (64 - lanes)) as i64].map(|value| e.b.int(value));
    let whole = e.b.immediate(BinaryOp::And, length, -(lanes as i64));
    let state =
        e.for_loop(zero..whole, lanes, state, |e, first, state| body(e, first, (None, all), state));
    e.for_loop(whole..length, lanes, state, |e, first, state| {
        let count = e.b.sub(length, whole);
        let past = e.b.binary(BinaryOp::Shl, one, count);
        let used = e.b.plus(past, -1);
        body(e, first, (Some(count), used), state)
    })
}
