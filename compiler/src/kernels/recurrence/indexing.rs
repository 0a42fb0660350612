//! Gathers and scatters in an unrolled body.
//!
//! A known position picks its element. Any other is checked, and then loads from an operand that is
//! in memory, or selects among values that are in registers.

use tensorkiln_ir::graph::{Binary, Compare};
use tensorkiln_ir::{DType, Dim, Graph, Index, Node, Op, Origin, Scalar};

use super::program::{Id, Kind};
use super::unroll::{Elements, Held, Layout, Unroller};

/// The variables of the lane and the step come before those of positions.
const FIRST_POSITION: u32 = 2;

impl Unroller<'_> {
    pub(super) fn indexed(
        &mut self,
        graph: &Graph,
        node: &Node,
        operands: &[Held],
        layout: Layout,
    ) -> Option<Elements> {
        let (tensors, indices) = operands.split_at(if node.op == Op::Gather { 1 } else { 2 });
        let indices: Vec<&Elements> =
            indices.iter().map(|it| it.elements.as_ref()).collect::<Option<_>>()?;
        let (extents, rest) = graph.shape(node.operands[0]).split_at(indices.len());
        let (slice, dtype) = (self.layout(rest)?, node.ty.dtype);
        let points =
            (0..indices[0].ids.len()).map(|at| Vec::from_iter(indices.iter().map(|it| it.ids[at])));
        let is_known = indices
            .iter()
            .flat_map(|it| &it.ids)
            .all(|&id| self.done.exprs.as_literal(id).is_some());
        let data = tensors[0].elements.as_ref().filter(|data| !data.is_summed);
        let mut ids = Vec::new();
        if let (Op::Gather, Some((operand, start))) = (&node.op, &tensors[0].stored)
            && !(is_known && data.is_some_and(|data| !data.varies()))
        {
            for point in points {
                let (mut index, mut checks) = (start.clone(), Vec::new());
                for (&given, extent) in point.iter().zip(extents) {
                    let (position, at) = self.position(given, extent, &node.origin)?;
                    index.push(at);
                    checks.push(position);
                }
                for at in 0..slice.count() {
                    let load =
                        Kind::Load(*operand, [index.clone(), self.index(&slice, at)].concat());
                    ids.push(self.done.exprs.push(load, &checks, dtype));
                }
            }
            return Some(Elements { layout, ids, is_summed: false });
        }
        let (data, length) = (data?, slice.count());
        if let Op::Scatter(reduction) = node.op {
            let updates = tensors[1].elements.as_ref().filter(|it| !it.is_summed)?;
            (data.varies() || !indices[0].varies()).then_some(())?;
            ids.clone_from(&data.ids);
            for (point, update) in points.zip(updates.ids.chunks(length.max(1))) {
                for (row, is_hit) in self.rows(&point, extents, &data.layout, &node.origin)? {
                    for (old, &given) in ids[row * length..].iter_mut().zip(update) {
                        let exprs = &mut self.done.exprs;
                        let new =
                            reduction.map_or(given, |how| exprs.binary(how.binary(), *old, given));
                        *old = exprs.apply(&Op::Select, &[is_hit, new, *old], dtype);
                    }
                }
            }
        } else {
            for point in points {
                let rows = self.rows(&point, extents, &data.layout, &node.origin)?;
                let exprs = &mut self.done.exprs;
                let none = exprs.literal(Scalar::from_i64(dtype, 0));
                ids.extend((0..length).map(|at| {
                    rows.iter().fold(none, |before, &(row, is_hit)| {
                        let (own, select) = (data.ids[row * length + at], Op::Select);
                        match exprs.as_literal(is_hit) {
                            Some(_) => own,
                            // Not folded even between equal numbers, so that the check stays.
                            None => exprs.push(Kind::Apply(select), &[is_hit, own, before], dtype),
                        }
                    })
                }));
            }
        }
        Some(Elements { layout, ids, is_summed: false })
    }

    /// A position from the start of an axis, as a value and as index arithmetic.
    fn position(&mut self, given: Id, extent: &Dim, origin: &Origin) -> Option<(Id, Dim)> {
        let known = match &self.done.exprs.all[given].kind {
            Kind::Literal(number) if number.to_i128() < 0 => Some(extent + number.to_i128() as i64),
            Kind::Literal(number) => Some(Dim::from(number.to_i128() as i64)),
            Kind::Index(at) => Some(at.clone()),
            _ => None,
        };
        if let Some(at) = known.filter(|at| !at.has_overflowed() && at.is_within(extent)) {
            return Some((self.number(&at), at));
        }
        (!self.speculates && *extent != 0).then_some(())?;
        let variable =
            Index { id: FIRST_POSITION + self.positions.len() as u32, extent: extent.clone() };
        let exprs = &mut self.done.exprs;
        let check = || exprs.push(Kind::Position(variable, origin.clone()), &[given], DType::I64);
        let position = *self.positions.entry((given, extent.clone())).or_insert_with(check);
        let Kind::Position(variable, _) = &exprs.all[position].kind else { return None };
        Some((position, variable.into()))
    }

    /// Each slice of this lane's data that `point` may be, and whether it is.
    fn rows(
        &mut self,
        point: &[Id],
        extents: &[Dim],
        data: &Layout,
        origin: &Origin,
    ) -> Option<Vec<(usize, Id)>> {
        let yes = self.done.exprs.literal(Scalar::from_i64(DType::Bool, 1));
        let mut rows = vec![(0, yes)];
        for (axis, (&given, extent)) in point.iter().zip(extents).enumerate() {
            let ((position, at), size) = (self.position(given, extent, origin)?, data.shape[axis]);
            let own = match data.lane_axis == Some(axis) {
                true => Some(
                    (at - Dim::from(&self.done.lane) * size).as_usize().filter(|&at| at < size)?,
                ),
                false => at.as_usize(),
            };
            let mut choices = Vec::from_iter(own.map(|at| (at, yes)));
            for at in (0..size).filter(|_| own.is_none()) {
                let number = self.number(&at.into());
                choices.push((
                    at,
                    self.done.exprs.apply(
                        &Op::Compare(Compare::Eq),
                        &[position, number],
                        DType::Bool,
                    ),
                ));
            }
            self.spend(
                rows.len() * choices.len() * data.shape[point.len()..].iter().product::<usize>(),
            )?;
            let pairs = rows.iter().flat_map(|row| choices.iter().map(move |choice| (row, choice)));
            let both = |(&(row, before), &(at, is_hit)): (&(usize, Id), &(usize, Id))| {
                (row * size + at, self.done.exprs.binary(Binary::And, before, is_hit))
            };
            rows = pairs.map(both).collect();
        }
        Some(rows)
    }
}
