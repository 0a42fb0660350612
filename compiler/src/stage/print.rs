//! Stages as text, for `inspect --emit fused`.

use std::fmt::{self, Display, Formatter};

use tensorkiln_ir::Index;

use super::{Expr, Stage, Storage, Subscript};

/// As in `i0 < 4, i1 < n`.
pub fn ranges<'a>(indices: impl IntoIterator<Item = &'a Index>) -> String {
    let ranges = indices.into_iter().map(|i| format!("i{} < {:#}", i.id, i.extent));
    ranges.collect::<Vec<_>>().join(", ")
}

impl Display for Storage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Local(local) => local.fmt(f),
            Self::Accumulators => f.write_str("accumulator"),
            Self::Scratch => f.write_str("scratch"),
            Self::Shared => f.write_str("shared"),
        }
    }
}

impl Display for Subscript {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.storage {
            Storage::Accumulators => self.storage.fmt(f),
            storage => write!(f, "{storage}[{:#}]", self.offset),
        }
    }
}

impl Display for Stage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  for ({})", ranges(&self.indices))?;
        for (id, (expr, dtype)) in &self.exprs {
            write!(f, "    {id}: {dtype} = ")?;
            match expr {
                Expr::Literal(scalar) => write!(f, "{scalar}"),
                Expr::Index(dim) => write!(f, "{dim:#}"),
                Expr::Load(from) => write!(f, "{from}"),
                Expr::Store(to, id) => write!(f, "{id}, stored to {to}"),
                Expr::Apply(op, ids) => {
                    write!(f, "{op}").and(ids.iter().try_for_each(|id| write!(f, " {id}")))
                }
                Expr::Term([a, b]) => write!(f, "term {a} {b}"),
                Expr::If { test, arms: [a, b] } => write!(f, "if {test:#} >= 0 then {a} else {b}"),
                Expr::Gather { index, operands: [position, body], .. } => {
                    write!(f, "{body} with i{} = {position}", index.id)
                }
                Expr::Reduce { reduction, indices, body, scan } => {
                    write!(f, "{reduction:?} of {body} over ({})", ranges(indices))?;
                    scan.iter().try_for_each(|to| write!(f, ", each step to {to}"))
                }
            }?;
            writeln!(f)?;
        }
        Ok(())
    }
}
