//! What the verifier of fused kernels refuses. `tests/passes` has the kernels that it takes.

use std::sync::Arc;

use tensorkiln_ir::graph::Unary;
use tensorkiln_ir::{DType, Graph, Op, TensorType};

use crate::kernels::loops::Loops;
use crate::stage::{Expr, ExprId, LocalId, Storage};

#[test]
fn each_kind_of_invalid_kernel_is_named() {
    let mut graph = Graph::default();
    let x = graph.input("x", TensorType::new(DType::F32, [8])).unwrap();
    let y = graph.push(Op::Unary(Unary::Neg), &[x], &"neg".into()).unwrap();
    graph.output("y", y);
    let layout = crate::Layout::for_isa(tensorkiln_ir::Isa::Sse2);
    let valid = crate::fuse::fuse(&graph, &layout, true).unwrap().kernels.remove(0);
    let [load, neg, store] = [0, 1, 2].map(ExprId::from_u32);
    let loops: &Loops = valid.kind.downcast().unwrap();
    let input = loops.stages[0].expr(load).subscript().unwrap().clone();
    let stray = tensorkiln_ir::Index { id: 99, extent: 8.into() };
    for (id, expr, message) in [
        (neg, Expr::Apply(Op::Unary(Unary::Neg), vec![store]), "comes later"),
        (neg, Expr::Apply(Op::Cast(DType::I32), vec![load]), "wrong type"),
        (neg, Expr::Apply(Op::Reshape(Vec::new()), vec![load]), "cannot take"),
        (store, Expr::Store(input.clone(), neg), "only read"),
        (load, Expr::Load(Storage::Local(LocalId::from_u32(0)).at(0)), "there is no"),
        (load, Expr::Load(input.storage.at(&stray)), "no loop binds i99"),
    ] {
        let (mut kernel, mut loops) = (valid.clone(), loops.clone());
        loops.stages[0].exprs[id].0 = expr;
        kernel.kind = Arc::new(loops);
        let error = kernel.verify(&graph).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
