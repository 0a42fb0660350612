//! Gives a kernel to an [`Operator`](crate::fused::Operator), with its only stage as the epilogue.

use tensorkiln_ir::{Dim, Index, Op, Origin, Value};

use super::draft::Claim;
use super::{Fuser, Use};
use crate::fused::{Operands, Usage};
use crate::stage::index::{complexity, digits, flatten, may_overflow, through_view};
use crate::stage::{FaultId, Storage, Subscript};

struct KernelOperands<'f, 'g> {
    fuser: &'f mut Fuser<'g>,
    kernel: usize,
    values: &'f [Value],
}

impl KernelOperands<'_, '_> {
    fn buffer(&mut self, value: Value) -> Storage {
        let Self { fuser, kernel, .. } = self;
        fuser.need(value, fuser.drafts[*kernel].root.position());
        let storage = fuser.tensor(*kernel, fuser.graph.before_reshapes(value), Usage::Input);
        fuser.drafts[*kernel].numbered(storage)
    }
}

impl Operands for KernelOperands<'_, '_> {
    fn shape(&self, operand: usize) -> Vec<Dim> {
        self.fuser.graph.shape(self.values[operand]).to_vec()
    }

    fn fresh(&mut self, extent: &Dim) -> Index {
        self.fuser.drafts[self.kernel].fresh(extent)
    }

    fn whole(&mut self, operand: usize) -> Storage {
        self.buffer(self.values[operand])
    }

    fn in_place(
        &mut self,
        operand: usize,
        index: &[Dim],
        fits: &dyn Fn(&Dim) -> bool,
    ) -> Subscript {
        let (graph, mut value, mut index) =
            (self.fuser.graph, self.values[operand], index.to_vec());
        let mut best = (value, flatten(&index, graph.shape(value)));
        while graph[value].op.is_view() && complexity(&index) <= self.fuser.max_index_atoms {
            (value, index) = (graph[value].operands[0], through_view(graph, value, &index));
            if may_overflow(&index, graph.shape(value)) {
                break;
            }
            let offset = flatten(&index, graph.shape(value));
            if fits(&offset) {
                best = (value, offset);
            }
        }
        self.buffer(best.0).at(best.1)
    }

    fn result(&mut self, position: usize) -> Option<Storage> {
        let (graph, draft) = (self.fuser.graph, &mut self.fuser.drafts[self.kernel]);
        // Passes keep a node's results right after it.
        let later = (draft.root.as_u32() + 1..graph.nodes().len() as u32).map(Value::from_u32);
        let mut results = later.take_while(|&value| matches!(graph[value].op, Op::Result(_)));
        let value = results.find(|&value| graph[value].op == Op::Result(position))?;
        let storage = draft.tensor(value, Usage::Output);
        Some(draft.numbered(storage))
    }

    fn index_fault(&mut self, origin: &Origin) -> FaultId {
        self.fuser.drafts[self.kernel].index_fault(origin)
    }
}

impl Fuser<'_> {
    /// Lets the operator of `value` take the kernel in which `at` reads it.
    pub(super) fn claim(&mut self, value: Value, at: &Use) {
        let (graph, kernel, shape) = (self.graph, at.site.kernel, self.graph.shape(value));
        let loops: Vec<Index> = shape.iter().map(|size| self.drafts[kernel].fresh(size)).collect();
        let flat = flatten(&loops.iter().map(Dim::from).collect::<Vec<_>>(), shape);
        let (old, ..) = digits(&flatten(&at.index, shape)).unwrap_or_default();
        let outermost = old.len().saturating_sub(1);
        let variables = old.into_iter().enumerate().map(|(place, (variable, stride))| {
            let above = match place == outermost {
                true => Dim::ZERO,
                false => flat.floor_div(&stride * &variable.extent),
            };
            let digit = flat.floor_div(stride) - above * &variable.extent;
            (variable, digit)
        });
        let variables = variables.collect();
        let operator =
            self.analysis.operators[value.position()].take().expect("a node is placed once");
        let values = &graph[value].operands;
        let kind = operator.kernel(&mut KernelOperands { fuser: self, kernel, values }, &loops);
        self.drafts[kernel].claim = Some(Claim { kind, loops, variables });
    }
}
