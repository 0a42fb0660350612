//! Several registers as one vector, so that their instructions interleave.

use tensorkiln_ir::kernel::Dot;

use crate::Lanes;

/// `N` vectors of `L` side by side. While one waits on a step of a polynomial, the others take theirs.
pub struct Several<'a, L, const N: usize>(pub &'a L);

/// Defines methods that apply `L`'s own to each register. A closure here might not be inlined.
macro_rules! each {
    ($($name:ident($($before:ident: $plain:ty)?; $($vector:ident: $ty:ident),*; $($after:ident: $count:ty)?) -> $result:ident;)*) => {$(
        #[inline(always)]
        fn $name(&self, $($before: $plain,)? $($vector: Self::$ty,)* $($after: $count)?) -> Self::$result {
            let mut results = [self.0.$name($($before,)? $($vector[0],)* $($after)?); N];
            for register in 1..N {
                results[register] = self.0.$name($($before,)? $($vector[register],)* $($after)?);
            }
            results
        }
    )*};
}

impl<L: Lanes, const N: usize> Lanes for Several<'_, L, N> {
    type Vector = [L::Vector; N];
    type Mask = [L::Mask; N];

    #[inline(always)]
    fn float(&self, value: f32) -> Self::Vector {
        [self.0.float(value); N]
    }

    #[inline(always)]
    fn bits(&self, bits: u32) -> Self::Vector {
        [self.0.bits(bits); N]
    }

    each! {
        add(; a: Vector, b: Vector;) -> Vector;
        sub(; a: Vector, b: Vector;) -> Vector;
        mul(; a: Vector, b: Vector;) -> Vector;
        div(; a: Vector, b: Vector;) -> Vector;
        mul_add(; a: Vector, b: Vector, c: Vector;) -> Vector;
        min(; a: Vector, b: Vector;) -> Vector;
        max(; a: Vector, b: Vector;) -> Vector;
        less(; a: Vector, b: Vector;) -> Mask;
        equal(; a: Vector, b: Vector;) -> Mask;
        select(; mask: Mask, yes: Vector, no: Vector;) -> Vector;
        and(; a: Vector, b: Vector;) -> Vector;
        or(; a: Vector, b: Vector;) -> Vector;
        add_integers(; a: Vector, b: Vector;) -> Vector;
        sub_integers(; a: Vector, b: Vector;) -> Vector;
        shift_left(; a: Vector; count: u32) -> Vector;
        shift_right(; a: Vector; count: u32) -> Vector;
        to_float(; a: Vector;) -> Vector;
        dot(dot: Dot; sum: Vector, a: Vector, b: Vector;) -> Vector;
    }
}
