//! Reshapes a finished kernel's loops so that its addresses are as linear and its loops as long as
//! they can be.

use tensorkiln_ir::{Dim, Index};

use crate::stage::index::divisors;
use crate::stage::{DraftExpr, Expr, Stage, StageBuilder};

/// The loops inside a stage's expressions. Variables from `next` on are unused.
pub fn normalize_stage(stage: &mut Stage, next: &mut u32) {
    resolve_gathers(stage);
    for id in stage.exprs.keys() {
        if let Expr::Reduce { indices, scan: None, .. } = stage.expr(id) {
            let mut loops = indices.clone();
            loops.retain(|index| index.extent != 1);
            reshape(&mut loops, std::slice::from_mut(stage), next);
            if let Expr::Reduce { indices, .. } = &mut stage.exprs[id].0 {
                *indices = loops;
            }
        }
    }
}

/// The loops around them.
pub fn normalize_loops(rows: &mut Vec<Index>, stages: &mut [Stage], next: &mut u32) {
    reshape(rows, stages, next);
    for stage in stages {
        let mut loops = std::mem::take(&mut stage.indices);
        reshape(&mut loops, std::slice::from_mut(stage), next);
        stage.indices = loops;
    }
}

/// A gather at a position that is index arithmetic, and surely in range, is only a view.
fn resolve_gathers(stage: &mut Stage) {
    let mut resolved = Vec::new();
    for id in stage.exprs.keys() {
        let Expr::Gather { index, operands: [position, body], .. } = stage.expr(id) else {
            continue;
        };
        let position = match stage.expr(*position) {
            Expr::Index(dim) => dim.clone(),
            Expr::Literal(scalar) => Dim::from(scalar.to_i128() as i64),
            _ => continue,
        };
        if position.is_within(&index.extent) {
            resolved.push((id, *body));
            let index = index.clone();
            stage.map_dims(|dim| dim.with(&index, &position));
        }
    }
    if !resolved.is_empty() {
        let (root, mut draft) = (stage.root(), StageBuilder::from(std::mem::take(stage)));
        resolved.into_iter().for_each(|(id, body)| draft.exprs[id].0 = DraftExpr::Alias(body));
        *stage = draft.finish(root);
    }
}

/// Splits each loop whose variable is divided, and then joins the neighbours that count as one.
fn reshape(loops: &mut Vec<Index>, stages: &mut [Stage], next: &mut u32) {
    let mut fresh = |extent: Dim| {
        *next += 1;
        Index { id: *next - 1, extent }
    };
    let mut at = 0;
    while let Some(index) = loops.get(at).cloned() {
        let found = stages
            .iter()
            .flat_map(Stage::all)
            .filter_map(Expr::dim)
            .flat_map(|dim| divisors(dim, &index));
        let split =
            found.into_iter().find_map(|inner| Some((index.extent.exact_div(&inner)?, inner)));
        let Some((outer, inner)) =
            split.filter(|(outer, inner)| *outer != 1 && inner.indices().is_empty())
        else {
            at += 1;
            continue;
        };
        let (outer, inner) = (fresh(outer), fresh(inner));
        let whole = Dim::from(&outer) * &inner.extent + &inner;
        stages.iter_mut().for_each(|stage| stage.map_dims(|dim| dim.with(&index, &whole)));
        loops.splice(at..=at, [outer, inner]);
    }
    for at in (1..loops.len()).rev() {
        let (outer, inner) = (loops[at - 1].clone(), loops[at].clone());
        let counts_as_one = |dim: &Dim| match (dim.linear_in(&outer), dim.linear_in(&inner)) {
            (Some((_, large)), Some((_, small))) => {
                !small.mentions(&outer) && large == small * &inner.extent
            }
            _ => false,
        };
        if stages.iter().flat_map(Stage::all).filter_map(Expr::dim).all(counts_as_one) {
            let joined = fresh(&outer.extent * &inner.extent);
            let join = |dim: &Dim| dim.with(&outer, &Dim::ZERO).with(&inner, &Dim::from(&joined));
            stages.iter_mut().for_each(|stage| stage.map_dims(join));
            loops.splice(at - 1..=at, [joined]);
        }
    }
}
