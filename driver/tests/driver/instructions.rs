//! Speed rests on each back end choosing certain instructions, which an upgrade could undo.

use tensorkiln_driver::Backend::{self, Cranelift, Llvm};
use tensorkiln_ir::Isa::{self, *};
use tensorkiln_ir::kernel::Module;

/// The code of `z = operation` in a loop over vectors `x` and `y`.
fn assembly(backend: Backend, isa: Isa, ty: &str, operation: &str) -> String {
    let text = format!(
        "function f(a: i64, b: i64, n: i64) {{
           zero: i64 = constant 0  two: i64 = constant 2  seven: i64 = constant 7
           for i = zero to n step 16 {{
             at: i64 = shl i, two  p: i64 = add a, at  q: i64 = add b, at
             x: {ty} = load [p]  y: {ty} = load [q +64]
             z: {ty} = {operation}
             store [p], z
           }}
         }}"
    );
    let module: Module = text.parse().unwrap();
    let triple = format!("{}-unknown-linux-gnu", if isa.is_arm() { "aarch64" } else { "x86_64" });
    let triple = triple.parse().unwrap();
    match backend {
        Cranelift => tensorkiln_codegen_cranelift::Unit::for_object(&module, isa, &triple)
            .and_then(|unit| unit.assembly()),
        _ => tensorkiln_codegen_llvm::Unit::for_object(&module, isa, &triple)
            .and_then(|unit| unit.assembly()),
    }
    .unwrap()
}

#[test]
fn operations_become_their_own_instructions() {
    for (backend, isa, ty, operation, wanted, times) in [
        (Cranelift, Avx2, "f32x8", "min x, y", "vminps", 2),
        (Cranelift, Sse2, "f64x4", "max x, y", "maxpd", 2),
        (Cranelift, Avx2, "f32", "max x, y", "vmaxss", 1),
        (Cranelift, Avx2, "i64", "div x, seven", "div", 0),
        (Cranelift, Avx2, "f32x4", "add x, y", ", 4)", 3),
        (Cranelift, Avx2, "i32x4", "dot_i16 x, x, y", "vpmaddwd", 1),
        (Cranelift, Avx2Vnni, "i32x4", "dot_u8_i8 x, x, y", "vpdpbusd", 1),
        (Cranelift, Avx512Vnni, "i32x4", "dot_u8_i8 x, x, y", "vpdpbusd", 1),
        (Cranelift, NeonDot, "i32x4", "dot_i8 x, x, y", "sdot", 1),
        (Cranelift, Avx2, "f32x8", "shuffle x, y, [4, 5, 6, 7, 8, 9, 10, 11]", "shuf", 0),
        (Llvm, Avx2, "f32x16", "min x, y", "vminps", 2),
        (Llvm, Avx2, "f32x8", "add x, y", ",4)", 3),
        (Llvm, Avx512, "f32x16", "fma x, x, y", "vfmadd", 1),
        (Llvm, Avx2, "i32x8", "dot_u8_i8 x, x, y", "vpmaddwd", 2),
        (Llvm, Avx2Vnni, "i32x8", "dot_u8_i8 x, x, y", "vpdpbusd", 1),
        (Llvm, Avx512Vnni, "i32x16", "dot_u8_i8 x, x, y", "vpdpbusd", 1),
        (Llvm, NeonDot, "i32x8", "dot_i8 x, x, y", "sdot", 2),
    ] {
        if backend.check_available().is_ok() {
            let code = assembly(backend, isa, ty, operation);
            assert_eq!(
                code.matches(wanted).count(),
                times,
                "{backend:?} {isa} {operation}:\n{code}"
            );
        }
    }
}
