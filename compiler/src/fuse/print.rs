//! Fused kernels as text, for `inspect --emit fused`.

use std::fmt::{self, Display, Formatter};

use tensorkiln_ir::Index;

use super::expr::{Element, Expr, Memory, Stage};
use super::kernel::{Body, Kernel, Loops, Product};

fn ranges(indices: &[Index]) -> String {
    let ranges: Vec<String> =
        indices.iter().map(|i| format!("i{} < {:#}", i.id, i.extent)).collect();
    ranges.join(", ")
}

impl Display for Element {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.memory {
            Memory::Slot(slot) => write!(f, "slot{slot}[{:#}]", self.offset),
            Memory::Local(local) => write!(f, "local{local}[{:#}]", self.offset),
            Memory::Staging(region) => write!(f, "staging{region}[{:#}]", self.offset),
            Memory::Block => f.write_str("sum"),
        }
    }
}

impl Display for Stage {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  for ({})", ranges(&self.indices))?;
        for (id, (expr, dtype)) in self.exprs.iter().enumerate() {
            write!(f, "    e{id}: {dtype} = ")?;
            match expr {
                Expr::Literal(scalar) => write!(f, "{scalar}"),
                Expr::Index(dim) => write!(f, "{dim:#}"),
                Expr::Load(element) => write!(f, "{element}"),
                Expr::Apply(op, ids) => write!(f, "{op}")
                    .and_then(|()| ids.iter().try_for_each(|id| write!(f, " e{id}"))),
                Expr::Term([a, b]) => write!(f, "term e{a} e{b}"),
                Expr::Choose { test, arms: [a, b] } => {
                    write!(f, "if {test:#} >= 0 then e{a} else e{b}")
                }
                Expr::Lookup { index, position, body, .. } => {
                    write!(f, "e{body} with i{} = e{position}", index.id)
                }
                Expr::Reduce { reduction, indices, body, trace } => {
                    write!(f, "{reduction:?} of e{body} over ({})", ranges(indices))?;
                    trace.iter().try_for_each(|element| write!(f, ", each step to {element}"))
                }
                Expr::Keep(element, id) => write!(f, "e{id}, stored to {element}"),
                Expr::Same(id) => write!(f, "e{id}"),
            }?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl Display for Loops {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.rows.is_empty() {
            writeln!(f, "  each row ({})", ranges(&self.rows))?;
        }
        self.stages.iter().try_for_each(|stage| stage.fmt(f))
    }
}

impl Display for Product {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { kind, width, k, a, b, epilogue, .. } = self;
        let (k, form) =
            (ranges(std::slice::from_ref(k)), if self.packed { "packed" } else { "to pack" });
        write!(f, "  sum over ({k}) of {a} x {b}, {kind:?}, {form} {width} wide\n{epilogue}")
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel {}: {}", self.root, self.origins.join(", "))?;
        for (slot, (value, role)) in self.slots.iter().enumerate() {
            writeln!(f, "  slot{slot}: {role:?} {value}")?;
        }
        match &self.body {
            Body::Loops(loops) => loops.fmt(f),
            Body::Product(product) => product.fmt(f),
            Body::Stencil(stencil) => match stencil.winograd {
                Some((tile, _)) => write!(f, "  Winograd F({tile}, 3)\n{}", stencil.epilogue),
                None => write!(f, "  depthwise\n{}", stencil.epilogue),
            },
            Body::RowBlock(parts) => write!(f, "{}{}{}", parts.0, parts.1, parts.2),
            Body::Records { rows, blocks } => {
                writeln!(f, "  quantize {rows:#} rows of {blocks:#} blocks")
            }
            Body::Sort { rows, length } => writeln!(f, "  sort {rows:#} rows of {length:#}"),
        }
    }
}
