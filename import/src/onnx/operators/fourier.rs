//! The discrete Fourier transform of a last axis, of any length, in about `n log n` steps.
//!
//! A short transform is a matrix product, which runs at the processor's peak. A long one is split
//! by its factors into short ones, as Cooley and Tukey did. One whose factors are large or unknown
//! becomes a convolution, by Bluestein's method, and that is done at a length with small factors.

use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::{DType, Dim, Result, Value, bail};
use tensorkiln_ops::iterate::Pass;
use tensorkiln_ops::{Builder, Formula, iterate, known, of};

/// The longest transform that is one product: its two matrices then still fit a second-level cache.
const DIRECT_LENGTH: i64 = 512;

/// Each pass of the loop over stages makes its transforms this many bits longer.
const RADIX_BITS: i64 = 4;
const RADIX: i64 = 1 << RADIX_BITS;

/// The longest first stage. It has any length, so that padding adds at most half again.
const FIRST_LENGTH: i64 = 2 * RADIX;

/// Enough stages for any axis.
const MAX_STAGES: i64 = 12;

/// The cosine and sine of `steps` parts in `period` of the angle `turn`, taken in `f64`.
fn roots(
    b: &mut Builder,
    steps: Formula,
    period: &Dim,
    turn: f64,
    dtype: DType,
) -> Result<[Value; 2]> {
    let angles = (steps % period).cast(DType::F64) * turn / period;
    Ok([angles.cos().cast(dtype).build(b)?, angles.sin().cast(dtype).build(b)?])
}

/// The [`roots`] of the product of each row's and each column's number.
fn root_grid(
    b: &mut Builder,
    grid: [&Dim; 2],
    period: &Dim,
    turn: f64,
    dtype: DType,
) -> Result<[Value; 2]> {
    let grid = grid.map(Dim::from);
    let steps = of(b.iota_along(&grid, 0)?) * b.iota_along(&grid, 1)?;
    roots(b, steps, period, turn, dtype)
}

fn multiply(b: &mut Builder, x: Value, y: Value) -> Result<Value> {
    b.mul(x, y)
}

/// A length with small factors that is at least as long as a convolution needs.
enum Padded {
    Fixed(i64),
    /// `first` times [`RADIX`] to the power `stages`, which is `rest`.
    Staged {
        first: Dim,
        stages: Dim,
        rest: Dim,
        length: Dim,
    },
}

impl Padded {
    fn new(b: &mut Builder, needed: &Dim) -> Result<Self> {
        if let Some(needed) = needed.as_const() {
            let rest = (0..MAX_STAGES).map(|stages| 1 << (stages * RADIX_BITS));
            let rest = rest.rev().find(|rest| rest * 2 < needed).unwrap_or(1);
            return Ok(Self::Fixed((needed + rest - 1) / rest * rest));
        }
        let reaches = of(FIRST_LENGTH) << (of(b.iota(&MAX_STAGES.into())?) * RADIX_BITS);
        let falls_short = reaches.lt(needed).cast(DType::I64).build(b)?;
        let stages = b.sum(falls_short, &[0], false)?;
        let rest = of(1) << (of(stages) * RADIX_BITS);
        let first = (&rest + needed - 1) / &rest;
        let mut size = |x: Formula, most| x.build(b).and_then(|x| b.define_size(x, most));
        Ok(Self::Staged {
            length: size(&first * &rest, Some(needed * 2))?,
            first: size(first, Some(FIRST_LENGTH.into()))?,
            stages: size(of(stages), None)?,
            // With a bound, the arena would be planned for it and `first` both at their greatest.
            rest: size(rest, None)?,
        })
    }

    fn length(&self) -> Dim {
        match self {
            Self::Fixed(length) => (*length).into(),
            Self::Staged { length, .. } => length.clone(),
        }
    }

    /// The transform of each row of a matrix. In stages, it is Stockham's:
    ///
    /// rows[span, apart] = the transform of every `apart`-th element, for a `span` of `first`
    /// for stage in stages:
    ///     rows[RADIX, span, apart / RADIX] = the transform of RADIX of those, each with its twiddle
    fn transform(&self, b: &mut Builder, x: Complex, turn: f64) -> Result<Complex> {
        let Self::Staged { first, stages, rest, length } = self else {
            return x.transform(b, &self.length(), turn);
        };
        let (dtype, count, radix) = (b.dtype(x.real), b.size(x.real, 0)?, Dim::from(RADIX));
        let flat = [count.clone(), length.clone()];
        let parts = [count.clone(), first.clone(), rest.clone()];
        let columns = x.map(b, |b, x| b.reshape(x, &parts).and_then(|x| b.transpose(x, 1, 2)))?;
        let rows = columns.transform(b, first, turn)?;
        let rows = rows.map(b, |b, x| b.transpose(x, 1, 2).and_then(|x| b.reshape(x, &flat)))?;
        let matrices = root_grid(b, [&radix, &radix], &radix, turn, dtype)?;
        let last = iterate::counted(b, stages, &rows.parts(), &mut |b, at, carried| {
            let span = of(first) << (of(at) * RADIX_BITS);
            let apart = of(rest) >> (of(at + 1) * RADIX_BITS);
            let mut size = |x: Formula| x.build(b).and_then(|x| b.define_size(x, None));
            let (span, apart) = (size(span)?, size(apart)?);
            let parts = [count.clone(), span.clone(), radix.clone(), apart];
            let groups = Complex::new([carried[0], carried[1]])
                .map(b, |b, x| b.reshape(x, &parts).and_then(|x| b.permute(x, &[0, 3, 1, 2])))?;
            let twiddles = root_grid(b, [&span, &radix], &(&span * RADIX), turn, dtype)?;
            let longer =
                groups.times(b, twiddles, multiply)?.times(b, matrices, Builder::matmul)?;
            let rows = longer
                .map(b, |b, x| b.permute(x, &[0, 3, 2, 1]).and_then(|x| b.reshape(x, &flat)))?;
            Ok(Pass::carrying(rows.parts()))
        })?;
        Ok(Complex::new([last[0], last[1]]))
    }
}

#[derive(Clone, Copy)]
pub struct Complex {
    pub real: Value,
    /// `None` if it is 0.
    pub imaginary: Option<Value>,
}

impl Complex {
    fn new([real, imaginary]: [Value; 2]) -> Self {
        Self { real, imaginary: Some(imaginary) }
    }

    fn parts(self) -> Vec<Value> {
        [self.real].into_iter().chain(self.imaginary).collect()
    }

    /// From a last axis of one or two parts.
    pub fn unpack(b: &mut Builder, x: Value) -> Result<Self> {
        let last = b.axis(x, -1)?;
        let imaginary = match known::fixed(b, "whether a signal is complex", &b.size(x, last)?)? {
            1 => None,
            2 => Some(b.index_axis(x, last, 1)?),
            _ => bail!("the last axis of {} must have 1 or 2 parts", b.ty(x)),
        };
        Ok(Self { real: b.index_axis(x, last, 0)?, imaginary })
    }

    pub fn pack(self, b: &mut Builder) -> Result<Value> {
        b.stack(&self.parts(), b.rank(self.real))
    }

    pub fn map(
        self,
        b: &mut Builder,
        mut change: impl FnMut(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Self> {
        Ok(Self {
            real: change(b, self.real)?,
            imaginary: self.imaginary.map(|x| change(b, x)).transpose()?,
        })
    }

    /// This times `cos + i sin`, by `product`.
    fn times(
        self,
        b: &mut Builder,
        [cos, sin]: [Value; 2],
        product: fn(&mut Builder, Value, Value) -> Result<Value>,
    ) -> Result<Self> {
        let (mut real, mut imaginary) = (product(b, self.real, cos)?, product(b, self.real, sin)?);
        if let Some(own) = self.imaginary {
            real = (of(real) - product(b, own, sin)?).build(b)?;
            imaginary = (of(imaginary) + product(b, own, cos)?).build(b)?;
        }
        Ok(Self::new([real, imaginary]))
    }

    /// The first `bins` of the transform of the last axis. `turn` is the angle of a whole period.
    pub fn transform(self, b: &mut Builder, bins: &Dim, turn: f64) -> Result<Self> {
        let (mut shape, dtype) = (b.shape(self.real), b.dtype(self.real));
        let (length, last) = (shape.pop().unwrap_or_default(), shape.len());
        if length.is_at_most(DIRECT_LENGTH) {
            let matrices = root_grid(b, [&length, bins], &length, turn, dtype)?;
            return self.times(b, matrices, Builder::matmul);
        }
        let factor = |n: i64| (2..=n.isqrt().min(DIRECT_LENGTH)).rfind(|factor| n % factor == 0);
        let Some(factor) = length.as_const().and_then(factor).map(Dim::from) else {
            let rows = self.map(b, |b, x| b.reshape(x, &[Dim::product(&shape), length.clone()]))?;
            shape.push(bins.clone());
            return rows.by_convolution(b, bins, turn)?.map(b, |b, x| b.reshape(x, &shape));
        };
        let rest = length.floor_div(&factor);
        let swap = |b: &mut Builder, x| b.transpose(x, last, last + 1);
        let split = [&shape[..], &[factor.clone(), rest.clone()]].concat();
        let columns = self.map(b, |b, x| b.reshape(x, &split).and_then(|x| swap(b, x)))?;
        let twiddles = root_grid(b, [&rest, &factor], &length, turn, dtype)?;
        let rows = columns.transform(b, &factor, turn)?.times(b, twiddles, multiply)?;
        rows.map(b, swap)?.transform(b, &rest, turn)?.map(b, |b, x| {
            let x = swap(b, x).and_then(|x| {
                b.reshape(x, &[&shape[..], std::slice::from_ref(&length)].concat())
            })?;
            b.narrow(x, last, 0, bins)
        })
    }

    /// As [`Complex::transform`], for the rows of a matrix. Since `2jk = j² + k² - (k - j)²`, a
    /// transform is a convolution with a chirp, between two products with its conjugate.
    fn by_convolution(self, b: &mut Builder, bins: &Dim, turn: f64) -> Result<Self> {
        let (dtype, length) = (b.dtype(self.real), b.size(self.real, 1)?);
        let fits = Condition::AtMost(length.clone(), i32::MAX.into());
        b.require(fits, format_args!("a transform is limited to {} points", i32::MAX))?;
        let padded = Padded::new(b, &(&length + bins).maximum(1))?;
        let whole = padded.length();
        let chirp =
            |b: &mut Builder, at: Formula, turn| roots(b, at.square(), &(&length * 2), turn, dtype);
        // The distances `k - j` that are negative wrap round to the end.
        let at = of(b.iota_along(&[Dim::ONE, whole.clone()], 1)?);
        let filter = chirp(b, at.lt(bins).select(&at, of(&whole) - &at), -turn)?;
        let filter = padded.transform(b, Self::new(filter), turn)?.parts();
        let before = b.iota(&length).and_then(|at| chirp(b, of(at), turn))?;
        let signal = self.times(b, before, multiply)?.resized(b, &whole)?;
        let product =
            padded.transform(b, signal, turn)?.times(b, [filter[0], filter[1]], multiply)?;
        let sums = padded.transform(b, product, -turn)?.map(b, |b, x| {
            let first = b.narrow(x, 1, 0, bins)?;
            (of(first) / &whole).build(b)
        })?;
        let after = b.iota(bins).and_then(|at| chirp(b, of(at), turn))?;
        sums.times(b, after, multiply)
    }

    /// With the last axis cut, or padded with zeros, to `length`.
    pub fn resized(self, b: &mut Builder, length: &Dim) -> Result<Self> {
        let last = b.axis(self.real, -1)?;
        let added = (length - b.size(self.real, last)?).maximum(0);
        self.map(b, |b, x| {
            b.pad(x, last, &Dim::ZERO, &added, 0.0).and_then(|x| b.narrow(x, last, 0, length))
        })
    }
}
