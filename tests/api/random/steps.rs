//! Growing a graph one random step at a time, with branches and loops.

use tensorkiln_ir::{DType, Dim, Result, Symbol, TensorType};
use tensorkiln_ops::Steps;

use super::values::{Class, Dice, Known, MAX_ELEMENTS, Maker, skip};

type Step = fn(&mut Maker, &mut Dice, Known) -> Result<Known>;

/// Each kind of step, and how often it is chosen.
const STEPS: [(Step, usize); 41] = [
    (Maker::unary, 3),
    (Maker::smooth, 2),
    (Maker::math, 1),
    (Maker::binary, 12),
    (Maker::compare, 2),
    (Maker::against_itself, 2),
    (Maker::select, 3),
    (Maker::cast, 4),
    (Maker::bitcast, 1),
    (Maker::reduce, 6),
    (Maker::widened, 3),
    (Maker::scan, 1),
    (Maker::order, 2),
    (Maker::suppress, 1),
    (Maker::forest, 1),
    (Maker::softmax, 1),
    (Maker::norm, 1),
    (Maker::matmul, 5),
    (Maker::quantized_product, 1),
    (Maker::siblings, 1),
    (Maker::attention, 1),
    (Maker::conv, 3),
    (Maker::layer, 2),
    (Maker::pool, 1),
    (Maker::reshape, 4),
    (Maker::permute, 4),
    (Maker::chain_of_views, 2),
    (Maker::broadcast, 2),
    (Maker::slice, 3),
    (Maker::pad, 2),
    (Maker::windows, 1),
    (Maker::concat, 2),
    (Maker::update_slice, 2),
    (Maker::gather, 2),
    (Maker::scatter, 2),
    (Maker::positions, 1),
    (Maker::compress, 1),
    (Maker::control, 5),
    (Maker::dequantize, 1),
    (Maker::block_product, 1),
    (Maker::host_call, 1),
];
/// A step that does not suit the values at hand is drawn again, up to this often.
const TRIES: usize = 6;
const MAX_RANK: usize = 6;
/// The elements of a value over all passes of the scans around it. The interpreter is slow.
const MAX_REPEATED_ELEMENTS: usize = 8 * MAX_ELEMENTS;

impl Maker {
    /// Adds one step, and gives its result. A result that can be used further joins the pool.
    pub fn step(&mut self, dice: &mut Dice) -> Option<Known> {
        (0..TRIES).find_map(|_| {
            let mut trial = self.clone();
            let result = trial.try_step(dice).ok()?;
            *self = trial;
            self.pool.extend((!matches!(result.class, Class::Rounded(_))).then_some(result));
            Some(result)
        })
    }

    fn try_step(&mut self, dice: &mut Dice) -> Result<Known> {
        let weighted: Vec<Step> =
            STEPS.iter().flat_map(|&(step, weight)| vec![step; weight]).collect();
        let (step, x) = (dice.pick(&weighted), self.any(dice)?);
        let result = step(self, dice, x)?;
        self.check(result).map(|()| result)
    }

    /// Gives up a result that is too large, or a graph whose guards fail.
    fn check(&self, result: Known) -> Result<()> {
        let value =
            |symbol: &Symbol| Some(self.sizes.iter().find(|(own, _)| own == symbol)?.1 as i64);
        // A body that nothing reads is dropped with its guards, where the interpreter runs it. So
        // only outside any body may a guard be left to the call.
        let fails = self.b.graph().guards.iter().any(|guard| {
            let known =
                guard.condition.map(|size| size.eval(&value).map_or(size.clone(), Dim::from));
            known.decide().map_or(self.depth > 0, |holds| !holds)
        });
        // An unbounded size is no larger than the axis that it came from, and counts as a small one.
        let sizes = self
            .b
            .shape(result.value)
            .into_iter()
            .map(|size| self.most(&size).unwrap_or(8).max(1) as f64);
        let most = MAX_ELEMENTS.min(MAX_REPEATED_ELEMENTS / self.passes);
        let is_large = sizes.product::<f64>() > most as f64 || self.b.rank(result.value) > MAX_RANK;
        if fails || is_large { skip() } else { Ok(()) }
    }

    /// A convolution and what follows one in a network, through which its layout must be carried.
    fn layer(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let followers: [Step; 9] = [
            Self::reshape,
            Self::reshape,
            Self::gather,
            Self::norm,
            Self::reduce,
            Self::binary,
            Self::smooth,
            Self::concat,
            Self::conv,
        ];
        let mut last = self.conv(dice, x)?;
        for _ in 0..1 + dice.below(4) {
            self.check(last)?;
            if matches!(last.class, Class::Rounded(_)) {
                break;
            }
            self.pool.push(last);
            last = dice.pick(&followers)(self, dice, last)?;
        }
        Ok(last)
    }

    /// Some steps from `start`, and the last exact value that they make of `dtype` and `rank`.
    fn body_steps(
        &mut self,
        dice: &mut Dice,
        start: &[Known],
        like: &TensorType,
        same_shape: bool,
    ) -> Known {
        let outer = self.pool.len();
        self.depth += 1;
        self.pool.extend(start);
        (0..dice.below(5)).for_each(|_| _ = self.step(dice));
        self.depth -= 1;
        let fits = |known: &Known| {
            let own = self.b.ty(known.value);
            known.class.is_exact()
                && (own.dtype, own.rank()) == (like.dtype, like.rank())
                && (!same_shape || own == like)
        };
        let own = self.pool.split_off(outer);
        own.into_iter().rfind(fits).unwrap_or(start[0])
    }

    fn control(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        if self.depth > 1 || !x.class.is_exact() {
            return skip();
        }
        dice.pick(&[Self::branch, Self::repeat, Self::recur, Self::recur])(self, dice, x)
    }

    fn branch(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let condition = self.of_type(dice, &TensorType::new::<Dim>(DType::Bool, []), false)?.value;
        let (ty, same_shape) = (self.b.ty(x.value).clone(), dice.one_in(2));
        let bodies = [(); 2].map(|()| {
            let scope = self.b.begin_body();
            let results = [(); 2].map(|()| self.body_steps(dice, &[x], &ty, same_shape).value);
            self.b.end_body(scope, Ok(results.into()))
        });
        let results = self.b.branch(condition, bodies)?;
        self.pool.push(Known::exact(results[0]));
        Ok(Known::exact(results[1]))
    }

    /// A scan over `x` or over nothing, with a state like its elements or like `x` itself.
    fn recur(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let scanned =
            Vec::from_iter((self.b.rank(x.value) > 0 && !dice.one_in(3)).then_some(x.value));
        let (count, ty) = match scanned[..] {
            [x] => (self.b.size(x, 0)?, self.b.element_type(x)?),
            _ => (dice.below(4).into(), self.b.ty(x.value).clone()),
        };
        let initial = [self.of_type(dice, &ty, false)?, self.of_type(dice, &ty, false)?];
        let passes = self.passes * self.most(&count).unwrap_or(8).max(1);
        if passes > MAX_REPEATED_ELEMENTS || !initial.iter().all(|known| known.class.is_exact()) {
            return skip();
        }
        let (scope, outer_passes) =
            (self.b.begin_body(), std::mem::replace(&mut self.passes, passes));
        let taken = self.b.carried(&vec![ty.clone(); 2 + scanned.len()])?;
        let mut taken: Vec<Known> = taken.into_iter().map(Known::exact).collect();
        let yielded = [(); 3].map(|()| {
            let first = dice.below(taken.len());
            taken.rotate_left(first);
            self.body_steps(dice, &taken, &ty, true).value
        });
        self.passes = outer_passes;
        let step =
            self.b.end_body(scope, Ok(yielded.into())).and_then(|body| self.b.closure(&body))?;
        let (steps, initial) =
            (Steps { count, reverse: dice.one_in(2) }, initial.map(|it| it.value));
        let results = self.b.recur_with(&steps, &initial, &scanned, step)?;
        let other = Known::exact(dice.pick(&results));
        self.check(other).map(|()| self.pool.push(other))?;
        Ok(Known::exact(dice.pick(&results)))
    }

    /// A counted loop that carries two tensors, which may swap, grow or stay.
    fn repeat(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let other = self.like(dice, x)?;
        let passes = self.of_type(dice, &TensorType::new::<Dim>(DType::U8, []), false)?.value;
        let (passes, zero) = (self.b.rem(passes, 4)?, self.b.scalar(DType::U8, 0.0)?);
        let initial = [zero, x.value, if other.class.is_exact() { other.value } else { x.value }];
        let (first, seed) = (self.b.lt(zero, passes)?, dice.bits());
        let mut types: Vec<TensorType> =
            initial.iter().map(|&value| self.b.ty(value).clone()).collect();
        loop {
            let (dice, scope) = (&mut Dice(seed), self.b.begin_body());
            let current = self.b.carried(&types)?;
            let (count, carried) =
                (self.b.add(current[0], 1)?, [current[2], current[1]].map(Known::exact));
            let again = self.b.lt(count, passes)?;
            let swaps = dice.one_in(3);
            let mut next = [1, 2].map(|at| {
                let start = if swaps { &carried[at - 1..at] } else { &carried[2 - at..3 - at] };
                self.body_steps(dice, start, &types[at], true).value
            });
            if dice.one_in(4) && types[1].rank() > 0 {
                let row = self.b.slice_range(next[0], 0, None, Some(&Dim::ONE), 1)?;
                next[0] = self.b.concat(&[next[0], row], 0)?;
            }
            let body = self.b.end_body(scope, Ok(vec![again, count, next[0], next[1]]))?;
            if let Some(results) = self.b.repeat(first, &initial, &mut types, body)? {
                self.pool.push(Known::exact(results[2]));
                return Ok(Known::exact(results[1]));
            }
        }
    }
}
