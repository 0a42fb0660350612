//! Random steps that multiply and sum: matrix products, attention and convolutions.

use tensorkiln_ir::{DType, Dim, Result, TensorType};
use tensorkiln_ops::Sliding;

use super::arithmetic::sliding;
use super::values::{Class, Dice, Known, Maker, skip};

/// The interpreter is slow, so no product has more multiplications.
const MAX_PRODUCTS: usize = 250_000;

impl Maker {
    /// The other operand of a product with `x`, and the type in which they are summed.
    fn factor(&mut self, dice: &mut Dice, x: Known, shape: Vec<Dim>) -> Result<(Known, DType)> {
        let own = self.b.dtype(x.value);
        let (dtype, accumulator) = match own {
            DType::U8 | DType::I8 => (dice.pick(&[DType::I8, DType::U8]), DType::I32),
            DType::F32 if dice.one_in(6) => (dice.pick(&[DType::F16, DType::BF16]), DType::F32),
            _ if own.is_half() => (own, DType::F32),
            _ => (own, own),
        };
        let other = self.of_type(dice, &TensorType::new(dtype, shape), true)?;
        Ok((self.tame(other)?, accumulator))
    }

    fn product_class(
        &self,
        [a, b]: [Known; 2],
        result: Known,
        depth: &Dim,
        whole: bool,
    ) -> Result<Class> {
        let (ty, depth) = (self.b.ty(result.value), self.most(depth)?);
        if self.most(&ty.count())?.saturating_mul(depth) > MAX_PRODUCTS {
            return skip();
        }
        let ((x, first), (y, second), depth) = (a.class.limits(), b.class.limits(), depth as f64);
        let whole = whole && a.is_whole() && b.is_whole();
        Class::computed(
            ty.dtype,
            whole,
            depth * x * y,
            depth * (x * second + y * first),
            depth.min(64.0) + 2.0,
        )
    }

    pub fn matmul(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (x, shape, other) = (self.tame(x)?, self.b.shape(x.value), self.dim(dice));
        let (on_left, transposed) = (shape.len() < 2 || !dice.one_in(4), dice.one_in(3));
        let Some(depth) = shape.iter().rev().nth(usize::from(!on_left)).cloned() else {
            return skip();
        };
        let mut sizes = if dice.one_in(2) {
            shape[..shape.len().saturating_sub(2)].to_vec()
        } else {
            Vec::new()
        };
        let last = sizes.len() + 1;
        sizes.extend(if on_left != transposed {
            [depth.clone(), other]
        } else {
            [other, depth.clone()]
        });
        let (mut y, accumulator) = self.factor(dice, x, sizes)?;
        if transposed {
            y.value = self.b.transpose(y.value, last - 1, last)?;
        }
        let [a, b] = if on_left { [x, y] } else { [y, x] };
        let result = Known::exact(self.b.matmul_as(a.value, b.value, accumulator)?);
        let class = self.product_class([a, b], result, &depth, true)?;
        self.settle_zeros(Known { class, ..result })
    }

    /// A product or a convolution of bytes that were widened, moved by zero points and scaled.
    pub fn quantized_product(&mut self, dice: &mut Dice, _: Known) -> Result<Known> {
        let (wide, convolves) = (dice.pick(&[DType::I32, DType::F32]), dice.one_in(2));
        let (rows, depth, columns) = (self.dim(dice), 1 + dice.below(9), 1 + dice.below(20));
        let shapes: [Vec<Dim>; 2] = match convolves {
            true => [
                vec![1.into(), (2 * depth).into(), rows],
                [2 * columns, depth, 3].map(Dim::from).into(),
            ],
            false => [vec![rows, depth.into()], vec![depth.into(), columns.into()]],
        };
        let mut factors = Vec::new();
        for shape in shapes {
            let dtype = dice.pick(&[DType::U8, DType::I8]);
            let (along, mut small) = (dice.below(2 * shape.len()), vec![Dim::ONE; shape.len()]);
            small.get_mut(along).into_iter().for_each(|size| *size = shape[along].clone());
            let [values, zero] = [shape, small].map(|shape| {
                let bytes = self.fresh(dice, &TensorType::new(dtype, shape), true)?;
                self.b.cast(bytes.value, wide)
            });
            let steps = if dice.one_in(4) { values? } else { self.b.sub(values?, zero?)? };
            factors.push(if dice.one_in(2) { steps } else { self.b.mul(steps, 2.0)? });
        }
        let axis = Sliding { padding: (2.into(), dice.below(2).into()), ..Sliding::default() };
        let value = match convolves {
            true => self.b.conv(factors[0], factors[1], &[axis], 2)?,
            false => self.b.matmul(factors[0], factors[1])?,
        };
        let class = Class::computed(wide, true, 27.0 * 510.0 * 510.0, 0.0, 1.0)?;
        self.settle_zeros(Known { value, class })
    }

    /// Equal products of one left side, as a query and a key are, joined along their last axis.
    pub fn siblings(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let (x, columns) = (self.tame(x)?, Dim::from(dice.size()));
        let Some(depth) = self.b.shape(x.value).last().cloned() else { return skip() };
        let (mut products, mut class) = (Vec::new(), None);
        for _ in 0..2 + dice.below(2) {
            let (w, accumulator) = self.factor(dice, x, vec![depth.clone(), columns.clone()])?;
            let result = Known::exact(self.b.matmul_as(x.value, w.value, accumulator)?);
            let own = self.product_class([x, w], result, &depth, true)?;
            class = Some(class.map_or(Ok(own), |known: Class| known.either(own))?);
            products.push(result.value);
        }
        let (Some(class), last) = (class, self.b.rank(products[0]) - 1) else { return skip() };
        let value = self.b.concat(&products, last)?;
        self.settle_zeros(Known { value, class })
    }

    /// Product, softmax, product.
    pub fn attention(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let mut scores = self.matmul(dice, x)?;
        if dice.one_in(2) {
            scores = self.binary(dice, scores)?;
        }
        if let Class::Rounded(_) = scores.class {
            return skip();
        }
        let weights = self.softmax(dice, scores)?;
        self.matmul(dice, weights)
    }

    pub fn conv(&mut self, dice: &mut Dice, x: Known) -> Result<Known> {
        let spatial = dice.pick(&[1, 2, 2, 2, 3]);
        let x = match self.b.rank(x.value) == spatial + 2 {
            true => self.tame(x)?,
            false => {
                let mut shape = vec![
                    dice.pick(&[1, 1, 2]).into(),
                    dice.pick(&[1, 2, 3, 4, 8, 16, 17, 32]).into(),
                ];
                shape.extend((0..spatial).map(|_| {
                    if dice.one_in(3) { self.dim(dice) } else { Dim::from(1 + dice.below(10)) }
                }));
                let dtype = dice.pick(&[
                    DType::F32,
                    DType::F32,
                    DType::F32,
                    DType::U8,
                    self.b.dtype(x.value),
                ]);
                self.fresh(dice, &TensorType::new(dtype, shape), true)?
            }
        };
        let Some(channels) = self.b.size(x.value, 1)?.as_usize() else { return skip() };
        let members = dice.pick(&[2, 4, 8]);
        let few = if channels % members == 0 { channels / members } else { 1 };
        let groups = dice.pick(&[1, 1, 1, channels, channels, 2 - channels % 2, few, few]).max(1);
        let each = if groups > 2 {
            channels / groups * dice.pick(&[1, 1, 2])
        } else {
            dice.size().min(48)
        };
        let is_plain = dice.one_in(3);
        let mut filter = vec![Dim::from(groups * each), (channels / groups).into()];
        filter.extend(
            (0..spatial)
                .map(|_| Dim::from(if is_plain { 3 } else { dice.pick(&[1, 1, 2, 3, 3, 5]) })),
        );
        let mut axes: Vec<Sliding> = (0..spatial).map(|_| sliding(dice)).collect();
        if is_plain {
            axes.iter_mut().for_each(|axis| (axis.stride, axis.dilation) = (1, 1));
        }
        let depth = Dim::product(&filter[1..]);
        let (filter, accumulator) = self.factor(dice, x, filter)?;
        let result =
            Known::exact(self.b.conv_as(x.value, filter.value, &axes, groups, accumulator)?);
        // Winograd's method has fractions in it.
        let class = self.product_class([x, filter], result, &depth, self.strict)?;
        self.settle_zeros(Known { class, ..result })
    }
}
