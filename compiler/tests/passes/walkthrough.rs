//! The listings of `docs/architecture.md` are what the passes print.

use tensorkiln_ir::{DType, TensorType};

use crate::kernels::after;
use crate::{graph, weights};

#[test]
fn each_listed_line_is_printed() {
    let model = graph(|b| {
        let x = b.input("x", TensorType::new(DType::F32, [4, 256]))?;
        b.set_origin(r#"tensor "w""#);
        let w = weights(b, DType::F32, &[256, 32])?;
        b.set_origin(r#"MatMul "dense""#);
        let y = b.matmul(x, w)?;
        b.set_origin(r#"Relu "relu""#);
        b.relu(y)
    });
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/architecture.md");
    let page = std::fs::read_to_string(page).unwrap();
    for level in ["graph", "optimize", "fuse", "bind", "lower", "schedule"] {
        let printed = if level == "graph" { model.to_string() } else { after(level, &model) };
        let listing =
            page.split(&format!("```{level}")).nth(1).unwrap().split("```").next().unwrap();
        for line in listing.lines().filter(|line| line.trim() != "...") {
            assert!(printed.contains(line), "{line:?} is not in\n{printed}");
        }
    }
}
