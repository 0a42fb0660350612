//! Random steps that move elements: views, joins, gathers and scatters.

use tensorkiln_ir::graph::{Reduction, Window};
use tensorkiln_ir::{DType, Dim, Op, Result, TensorType};

use super::arithmetic::reduction;
use super::values::{Class, Dice, Known, Maker, skip};

impl Maker {
    pub fn reshape(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let mut shape = self.b.shape(x.value);
        for _ in 0..1 + dice.below(3) {
            let at = dice.below(shape.len() + 1);
            let divisor = Dim::from(dice.pick(&[2, 2, 3, 4, 8]));
            match shape.get(at).and_then(|size| size.exact_div(&divisor)) {
                Some(rest) if dice.one_in(2) => {
                    _ = shape.splice(
                        at..=at,
                        dice.pick(&[[rest.clone(), divisor.clone()], [divisor, rest]]),
                    )
                }
                _ if at + 1 < shape.len() => shape[at] = shape.remove(at + 1) * &shape[at],
                _ if dice.one_in(3) => shape.reverse(),
                _ => shape.insert(dice.below(at + 1), Dim::ONE),
            }
        }
        Ok(x.with(self.b.reshape(x.value, &shape)?))
    }

    pub fn permute(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let mut order: Vec<usize> = (0..self.b.rank(x.value)).collect();
        (1..order.len()).for_each(|at| order.swap(at, dice.below(at + 1)));
        Ok(x.with(self.b.permute(x.value, &order)?))
    }

    /// Reshapes that cut across each other's axes, between which an index only grows.
    pub fn chain_of_views(&mut self, dice: &mut Dice, mut x: Known) -> Result<Known> {
        if dice.one_in(2) {
            let mut shape: Vec<Dim> =
                (0..4).map(|_| dice.pick(&[2, 3, 4, 5, 6, 7]).into()).collect();
            shape.push(self.dim(dice));
            x = self.fresh(dice, &TensorType::new(self.b.dtype(x.value), shape), false)?;
        }
        // Each fixed size as its small factors.
        let mut factors = Vec::new();
        for mut size in self.b.shape(x.value) {
            for prime in [2, 2, 2, 3, 3, 5, 7] {
                if let Some(rest) = size.exact_div(&prime.into()) {
                    size = rest;
                    factors.push(Dim::from(prime));
                }
            }
            factors.push(size);
        }
        for _ in 0..2 + dice.below(24) {
            let mut shape = vec![Dim::ONE; 2 + dice.below(3)];
            for factor in &factors {
                let axis = dice.below(shape.len());
                shape[axis] = &shape[axis] * factor;
            }
            let reshaped = x.with(self.b.reshape(x.value, &shape)?);
            x = self.permute(dice, reshaped)?;
            if dice.one_in(6) {
                x = x.with(self.b.flip(x.value, 0)?);
            }
        }
        Ok(x)
    }

    pub fn broadcast(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let value = self.b.unsqueeze(x.value, dice.below(self.b.rank(x.value) + 1))?;
        let mut shape = self.b.shape(value);
        for size in &mut shape {
            // A named size that happens to be 1 broadcasts when the program runs.
            if self.known(size).is_ok_and(|size| size == 1) && !dice.one_in(4) {
                *size = self.dim(dice);
            }
        }
        Ok(x.with(self.b.broadcast_to(value, &shape)?))
    }

    pub fn slice(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (axis, step) = (self.axis(dice, x.value)?, dice.pick(&[1, 1, 1, 2, 3, -1, -1, -2]));
        let half = self.b.size(x.value, axis)?.floor_div(2);
        let places = [
            None,
            None,
            None,
            Some(1.into()),
            Some(3.into()),
            Some((-1).into()),
            Some((-9).into()),
            Some(half),
        ];
        let (start, end) = (dice.pick(&places), dice.pick(&places));
        Ok(x.with(self.b.slice_range(x.value, axis, start.as_ref(), end.as_ref(), step)?))
    }

    pub fn pad(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (axis, ty) =
            (self.axis(dice, x.value)?, TensorType::new::<Dim>(self.b.dtype(x.value), []));
        let fill = self.of_type(dice, &ty, x.class != Class::Exact)?;
        let mut count = || if dice.one_in(5) { self.dim(dice) } else { dice.below(3).into() };
        let pad =
            Op::Pad { axis, before: count(), after: count(), between: dice.pick(&[0, 0, 0, 1, 2]) };
        Ok(Known {
            value: self.b.push(pad, &[x.value, fill.value])?,
            class: x.class.either(fill.class)?,
        })
    }

    pub fn windows(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let taps = if dice.one_in(5) { self.dim(dice) } else { (1 + dice.below(4)).into() };
        let window = Window { taps, stride: 1 + dice.below(3), dilation: 1 + dice.below(2) };
        Ok(x.with(self.b.windows(x.value, self.axis(dice, x.value)?, window)?))
    }

    pub fn concat(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (axis, mut ty) = (self.axis(dice, x.value)?, self.b.ty(x.value).clone());
        let (mut parts, mut class) = (vec![x.value], x.class);
        for _ in 0..dice.pick(&[1, 1, 2, 5]) {
            if dice.one_in(2) {
                ty.shape[axis] = self.dim(dice);
            }
            let part = self.of_type(dice, &ty, x.class != Class::Exact)?;
            class = class.either(part.class)?;
            parts.insert(dice.below(parts.len() + 1), part.value);
        }
        Ok(Known { value: self.b.concat(&parts, axis)?, class })
    }

    pub fn update_slice(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (mut ty, mut starts) = (self.b.ty(x.value).clone(), Vec::new());
        for size in &mut ty.shape {
            let part =
                dice.pick(&[size.clone(), size.floor_div(2), size.minimum(1), size.minimum(3)]);
            starts.push((&*size - &part).floor_div(dice.pick(&[1, 2, 1000])));
            *size = part;
        }
        let update = match dice.one_in(3) {
            // From the target itself, which an update in place must not overwrite too early.
            true => x.with(
                (ty.shape.iter().enumerate())
                    .try_fold(x.value, |x, (axis, size)| self.b.narrow(x, axis, 0, size))?,
            ),
            false => self.of_type(dice, &ty, x.class != Class::Exact)?,
        };
        Ok(Known {
            value: self.b.update_slice(x.value, update.value, &starts)?,
            class: x.class.either(update.class)?,
        })
    }

    /// Indices into one or two leading axes of `x`.
    fn leading_indices(&mut self, dice: &mut Dice, x: Known) -> Result<Vec<tensorkiln_ir::Value>> {
        let shape: Vec<Dim> = (0..dice.pick(&[0, 1, 1, 2])).map(|_| self.dim(dice)).collect();
        let axes = self.b.shape(x.value).into_iter().take(dice.pick(&[1, 1, 2]));
        axes.map(|size| self.indices(dice, &shape, &size)).collect()
    }

    pub fn gather(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let axis = self.axis(dice, x.value)?;
        let mut shape = self.b.shape(x.value);
        let size = std::mem::replace(&mut shape[axis], self.dim(dice));
        Ok(x.with(match dice.below(3) {
            0 => self
                .indices(dice, &shape[axis..=axis], &size)
                .and_then(|at| self.b.take(x.value, at, axis))?,
            1 => self
                .indices(dice, &shape, &size)
                .and_then(|at| self.b.gather_along(x.value, at, axis))?,
            _ => self.leading_indices(dice, x).and_then(|at| self.b.gather(x.value, &at))?,
        }))
    }

    pub fn scatter(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let indices = self.leading_indices(dice, x)?;
        let read = self.b.gather(x.value, &indices)?;
        let updates = if dice.one_in(4) { x.with(read) } else { self.like(dice, x.with(read))? };
        let reduction = (!dice.one_in(3)).then(|| reduction(dice));
        let is_arithmetic = matches!(reduction, Some(Reduction::Sum | Reduction::Product));
        let (x, updates) =
            if is_arithmetic { (self.tame(x)?, self.tame(updates)?) } else { (x, updates) };
        let mut class = x.class.either(updates.class)?;
        if let Some(reduction) = reduction.filter(|_| is_arithmetic) {
            let count = self.most(&self.b.ty(indices[0]).count())? + 1;
            class = self.combined(reduction, Known { class, ..x }, count)?.1;
        }
        Ok(Known { value: self.b.scatter(x.value, &indices, updates.value, reduction)?, class })
    }

    /// Positions along an axis, or a size, added to integers.
    pub fn positions(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (axis, shape) = (self.axis(dice, x.value)?, self.b.shape(x.value));
        let (positions, size) =
            (self.b.iota_along(&shape, axis)?, self.b.size_value(&dice.pick(&shape), DType::I64)?);
        Ok(Known::exact(self.b.sub(positions, size)?))
    }

    /// Keeps some slices of an axis, whose count becomes a late size.
    pub fn compress(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let axis = self.axis(dice, x.value)?;
        let size = self.b.size(x.value, axis)?;
        let mask = self.of_type(dice, &TensorType::new(DType::Bool, [&size]), false)?.value;
        if !dice.one_in(3) {
            return Ok(x.with(self.b.compress(x.value, mask, axis)?));
        }
        if self.depth > 0 {
            return skip();
        }
        let ones = self.b.cast(mask, DType::I64)?;
        let count = self.b.sum(ones, &[0], false)?;
        let count = self.b.define_size(count, None)?;
        // With no bound, tensors of this size are allocated while the program runs.
        Ok(x.with(self.b.narrow(x.value, axis, 0, count)?))
    }
}
