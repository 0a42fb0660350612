//! What a [`Program`] means, for the interpreter.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tensorkiln_ir::graph::{Binary, Compound, Resolve, apply};
use tensorkiln_ir::{Array, Atom, DType, Dim, Error, Result, Scalar, TensorType, ensure};

use super::program::{Expr, Id, Kind, Program};

/// One lane at one step.
struct Point<'a> {
    operands: &'a [&'a Array],
    resolve: Resolve<'a>,
    variables: FxHashMap<u32, i64>,
    values: SecondaryMap<Id, Scalar>,
}

impl Point<'_> {
    fn number(&self, dim: &Dim) -> Result<i64> {
        let leaf = &mut |atom: &Atom| match atom {
            Atom::Index(index) => self.variables.get(&index.id).copied(),
            _ => (self.resolve)(&atom.clone().into()).as_const(),
        };
        dim.evaluate(leaf).ok_or_else(|| Error::new(format!("the size {dim} is unknown")))
    }

    fn value(&mut self, expr: &Expr, state: &[Scalar]) -> Result<Scalar> {
        let operands: Vec<Scalar> = expr.operands.iter().map(|&id| self.values[id]).collect();
        Ok(match &expr.kind {
            Kind::Literal(scalar) => *scalar,
            Kind::Index(dim) => Scalar::from_i64(DType::I64, self.number(dim)?),
            Kind::State(at) => state[*at],
            Kind::Load(operand, index) => {
                let (array, mut flat) = (self.operands[*operand], 0);
                for (at, size) in index.iter().zip(array.shape()) {
                    flat = flat * size + self.number(at)? as usize;
                }
                array.get(flat)
            }
            Kind::Position(variable, origin) => {
                let (given, extent) =
                    (operands[0].to_i128() as i64, self.number(&variable.extent)?);
                ensure!((-extent..extent).contains(&given), "{origin}: an index is out of range");
                self.variables.insert(variable.id, given.rem_euclid(extent));
                Scalar::from_i64(DType::I64, given.rem_euclid(extent))
            }
            Kind::Apply(op) => {
                let arrays: Vec<Array> = operands.into_iter().map(Array::scalar).collect();
                apply(op, &Vec::from_iter(&arrays))?.get(0)
            }
            Kind::Term => {
                Binary::Add.apply(operands[2], Binary::Mul.apply(operands[0], operands[1]))
            }
        })
    }
}

impl Compound for Program {
    fn describe(&self) -> String {
        let (Self { lane, step, states, .. }, size) = (self, self.size());
        let (steps, lanes, states) = (&step.extent, &lane.extent, states.len());
        format!("recurrence steps {steps:#} lanes {lanes:#} states {states} operations {size}")
    }

    fn evaluate(
        &self,
        operands: &[&Array],
        types: &[TensorType],
        resolve: Resolve,
    ) -> Result<Vec<Array>> {
        let zero = Scalar::from_i64(DType::I64, 0);
        let values = SecondaryMap::with_default(zero);
        let mut point = Point { operands, resolve, variables: FxHashMap::default(), values };
        let (lanes, steps) = (point.number(&self.lane.extent)?, point.number(&self.step.extent)?);
        let mut results: Vec<_> =
            types.iter().map(|ty| vec![zero; ty.count().constant() as usize]).collect();
        let mut store = |point: &Point, is_stacked: bool| -> Result<()> {
            for (output, result) in self.outputs.iter().zip(&mut results) {
                for (at, &id) in output.elements.iter().enumerate() {
                    if output.is_stacked == is_stacked {
                        result[point.number(&self.offset(output, at))? as usize] = point.values[id];
                    }
                }
            }
            Ok(())
        };
        for lane in 0..lanes {
            point.variables.insert(self.lane.id, lane);
            let initial = self.states.iter().map(|it| point.value(&self.exprs[it.initial], &[]));
            let mut state: Vec<Scalar> = initial.collect::<Result<_>>()?;
            for pass in 0..steps {
                point
                    .variables
                    .insert(self.step.id, if self.reverse { steps - 1 - pass } else { pass });
                for (id, expr) in &self.exprs {
                    point.values[id] = point.value(expr, &state)?;
                }
                store(&point, true)?;
                state = self.states.iter().map(|it| point.values[it.next]).collect();
            }
            self.states.iter().zip(state).for_each(|(it, last)| point.values[it.current] = last);
            store(&point, false)?;
        }
        let array = |(ty, elements): (&TensorType, Vec<Scalar>)| {
            Array::from_fn(ty.dtype, ty.fixed_shape().unwrap_or_default(), |at| elements[at])
        };
        Ok(types.iter().zip(results).map(array).collect())
    }
}
