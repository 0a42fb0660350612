//! A fused kernel before lowering. It names no graph node, so equal layers have equal kernels.

use tensorkiln_ir::graph::Conv;
use tensorkiln_ir::{DType, Dim, Index, Origin, Symbol, Value};

use super::expr::{Element, Memory, Stage};
use crate::microkernel::tile::Kind;

/// How a kernel uses one of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Read,
    Write,
    /// Passed from one part of a row block to the next, a few rows at a time.
    Passed,
}

/// Independent rows, each going through the stages in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Loops {
    pub rows: Vec<Index>,
    pub stages: Vec<Stage>,
    /// The type and the number of elements of each [`Memory::Local`].
    pub locals: Vec<(DType, Dim)>,
    /// Whether the rows must run in order, on one thread.
    pub ordered: bool,
}

/// `[batch.., m, k]` times `[batch.., k, n]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub kind: Kind,
    /// The columns of a panel.
    pub width: usize,
    /// Counts words, not elements.
    pub k: Index,
    /// In elements, a function of batch and `m` plus a function of `k`.
    pub a: Element,
    /// If packed, the first panel of the batch. Otherwise any function of batch, `k` and `n`.
    pub b: Element,
    pub packed: bool,
    /// Its loops are batch, `m` and `n`.
    pub epilogue: Stage,
}

impl Product {
    /// The variables of batch, `m` and `n`.
    pub fn axes(&self) -> (&[Index], &Index, &Index) {
        let (batch, last) = self.epilogue.indices.split_at(self.epilogue.indices.len() - 2);
        (batch, &last[0], &last[1])
    }
}

/// A convolution that reads its channels-last input by its own schedule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stencil {
    pub conv: Conv,
    /// For Winograd's method, the side of an output tile and the width of a panel. Else depthwise.
    pub winograd: Option<(usize, usize)>,
    pub input: Memory,
    /// The input's height, width and channels.
    pub input_shape: [Dim; 3],
    pub weights: Memory,
    /// The input channels that each output channel reads.
    pub members: usize,
    /// Its loops are image, row, column and channel.
    pub epilogue: Stage,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Body {
    Loops(Loops),
    Product(Product),
    Stencil(Stencil),
    /// The first product, the loops and the second product, on one block of rows at a time.
    RowBlock(Box<(Product, Loops, Product)>),
    /// Slot 0 gets the positions that sort each row of slot 1's `i64` keys.
    Sort {
        rows: Dim,
        length: Dim,
    },
    /// Slot 0 gets the quantized blocks of the rows of slot 1.
    Records {
        rows: Dim,
        blocks: Dim,
    },
}

impl Body {
    pub fn stages(&self) -> Vec<&Stage> {
        match self {
            Self::Loops(loops) => loops.stages.iter().collect(),
            Self::Product(Product { epilogue, .. }) | Self::Stencil(Stencil { epilogue, .. }) => {
                vec![epilogue]
            }
            Self::RowBlock(parts) => [&parts.0.epilogue]
                .into_iter()
                .chain(&parts.1.stages)
                .chain([&parts.2.epilogue])
                .collect(),
            Self::Sort { .. } | Self::Records { .. } => Vec::new(),
        }
    }

    pub fn products(&self) -> Vec<&Product> {
        match self {
            Self::Product(product) => vec![product],
            Self::RowBlock(parts) => vec![&parts.0, &parts.2],
            _ => Vec::new(),
        }
    }

    pub fn loops(&self) -> Option<&Loops> {
        match self {
            Self::Loops(loops) => Some(loops),
            Self::RowBlock(parts) => Some(&parts.1),
            _ => None,
        }
    }

    /// Every mention of a memory, in an order that depends on nothing but the body.
    pub fn memories_mut(&mut self) -> Vec<&mut Memory> {
        fn of<'a>(stages: impl IntoIterator<Item = &'a mut Stage>) -> Vec<&'a mut Memory> {
            stages
                .into_iter()
                .flat_map(Stage::elements_mut)
                .map(|element| &mut element.memory)
                .collect()
        }
        let (mut operands, stages) = match self {
            Self::Loops(loops) => (Vec::new(), of(&mut loops.stages)),
            Self::Product(Product { a, b, epilogue, .. }) => {
                (vec![&mut a.memory, &mut b.memory], of([epilogue]))
            }
            Self::Stencil(Stencil { input, weights, epilogue, .. }) => {
                (vec![input, weights], of([epilogue]))
            }
            // A row block is made of bodies that have been through this, and the others name none.
            Self::RowBlock(_) | Self::Sort { .. } | Self::Records { .. } => return Vec::new(),
        };
        operands.extend(stages);
        operands
    }

    /// The sizes and the indices that its code evaluates.
    fn dims(&self) -> Vec<&Dim> {
        let mut dims: Vec<&Dim> = Vec::new();
        for stage in self.stages() {
            let indices = stage.indices.iter().chain(stage.bound_indices());
            dims.extend(stage.dims().chain(indices.map(|index| &index.extent)));
        }
        for product in self.products() {
            dims.extend([&product.k.extent, &product.a.offset, &product.b.offset]);
        }
        if let Some(loops) = self.loops() {
            dims.extend(loops.rows.iter().map(|row| &row.extent));
            dims.extend(loops.locals.iter().map(|(_, count)| count));
        }
        match self {
            Self::Stencil(stencil) => {
                dims.extend(stencil.conv.padding.iter().map(|(before, _)| before));
                dims.extend(&stencil.input_shape);
            }
            Self::Sort { rows, length } | Self::Records { rows, blocks: length } => {
                dims.extend([rows, length])
            }
            _ => {}
        }
        dims
    }

    pub fn has_overflowed(&self) -> bool {
        self.dims().into_iter().any(Dim::has_overflowed)
    }

    /// The named sizes that its code needs.
    pub fn symbols(&self) -> Vec<Symbol> {
        let mut symbols: Vec<Symbol> = self.dims().into_iter().flat_map(Dim::symbols).collect();
        symbols.sort_unstable();
        symbols.dedup();
        symbols
    }
}

/// A body, and what ties it to its graph.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// The last node that it computes, whose place in the graph is its place in the sequence.
    pub root: Value,
    pub body: Body,
    pub slots: Vec<(Value, Role)>,
    /// The message of each fault.
    pub faults: Vec<String>,
    pub origins: Vec<Origin>,
}
