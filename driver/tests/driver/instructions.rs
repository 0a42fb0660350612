//! Speed rests on each back end choosing certain instructions, which an upgrade could undo.

use tensorkiln_driver::Backend::{self, Cranelift, Cranelift128, Llvm};
use tensorkiln_ir::Isa::{self, *};
use tensorkiln_ir::kernel::Module;
use tensorkiln_ir::{Array, Cpu, DType, Dim, Scalar, Target, TensorType};

use crate::graphs::build;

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
    let plan = tensorkiln_ir::ObjectPlan::of(module, isa, triple.parse().unwrap());
    match backend {
        Cranelift | Cranelift128 => tensorkiln_codegen_cranelift::Unit::for_object(&plan)
            .and_then(|unit| unit.at_128_bits(backend == Cranelift128).assembly()),
        _ => tensorkiln_codegen_llvm::Unit::for_object(&plan).and_then(|unit| unit.assembly()),
    }
    .unwrap()
}

#[test]
fn operations_become_their_own_instructions() {
    for (backend, isa, ty, operation, wanted, times) in [
        (Cranelift128, Avx2, "f32x8", "min x, y", "vminps", 2),
        (Cranelift, Sse2, "f64x4", "max x, y", "maxpd", 2),
        (Cranelift, Avx2, "f32", "max x, y", "vmaxss", 1),
        (Cranelift, Avx2, "i64", "div x, seven", "div", 0),
        (Cranelift, Avx2, "f32x4", "add x, y", ", 4)", 3),
        (Cranelift, Avx2, "i32x4", "dot_i16 x, x, y", "vpmaddwd", 1),
        (Cranelift, Avx2Vnni, "i32x4", "dot_u8_i8 x, x, y", "vpdpbusd", 1),
        (Cranelift, Avx512Vnni, "i32x4", "dot_u8_i8 x, x, y", "vpdpbusd", 1),
        (Cranelift, NeonDot, "i32x4", "dot_i8 x, x, y", "sdot", 1),
        (Cranelift128, Avx2, "f32x8", "shuffle x, y, [4, 5, 6, 7, 8, 9, 10, 11]", "shuf", 0),
        (Cranelift, Avx2, "f32x16", "min x, y", "vminps ymm", 2),
        (Cranelift, Avx2, "f32x8", "add x, y", "*4", 3),
        (Cranelift, Avx2, "f32x8", "add x, y", "vmovups", 2),
        (Cranelift, Avx512, "f32x16", "fma x, x, y", "vfmadd213ps zmm", 1),
        (Cranelift, Avx2, "i32x8", "dot_u8_i8 x, x, y", "vpmaddwd ymm", 2),
        (Cranelift, Avx2Vnni, "i32x8", "dot_u8_i8 x, x, y", "vpdpbusd ymm", 1),
        (Cranelift, Avx512Vnni, "i32x16", "dot_i16 x, x, y", "vpdpwssd zmm", 1),
        (Cranelift, Avx2, "f32x8", "shuffle x, y, [0, 8, 1, 9, 4, 12, 5, 13]", "vunpcklps", 1),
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

/// The instructions of each loop that has no branch inside, in a listing of the x86 encoder.
fn inner_loops(listing: &str) -> Vec<Vec<&str>> {
    let lines: Vec<_> = listing.lines().filter_map(|line| line.trim().split_once(":  ")).collect();
    let loops = lines.iter().enumerate().filter_map(|(end, (_, text))| {
        let target = text.strip_prefix('j')?.split_once("0x")?.1;
        let start = lines[..end].iter().position(|&(offset, _)| offset == target)?;
        let body: Vec<&str> = lines[start..end].iter().map(|&(_, text)| text).collect();
        body.iter().all(|text| !text.starts_with('j') && *text != "ret").then_some(body)
    });
    loops.collect()
}

#[test]
fn the_inner_loops_of_tiles_neither_spill_nor_move() {
    use DType::{BF16, F16, F32, I8, U8};
    let (triple, mut seen) = ("x86_64-unknown-linux-gnu".parse().unwrap(), Vec::new());
    // A transposed left side has words that are no neighbours. Small weights have a tile of their own.
    let operands = [(F32, F32), (F16, F16), (BF16, BF16), (U8, I8), (I8, I8), (U8, DType::Bool)];
    let small =
        |columns| Array::from_fn(I8, vec![96, columns], |at| Scalar::from_i64(I8, at as i64 % 5));
    // With any number of rows, a routine has all of its tiles.
    let cases = operands.map(|it| (it, false)).into_iter().chain([((F32, F32), true)]);
    for (((a, b), transposed), columns) in cases.flat_map(|it| [8, 32, 48, 192].map(|n| (it, n))) {
        let (graph, _) = build(true, &|c| {
            let x = match transposed {
                true => c.b.input("x", TensorType::new(a, [96.into(), Dim::named("rows")]))?,
                false => c.input(a, &[95, 96], 1)?,
            };
            let x = if transposed { c.b.transpose(x, 0, 1)? } else { x };
            let weights = c.weights(b, &[96, columns])?;
            let weights = if b == DType::Bool { c.b.constant(small(columns))? } else { weights };
            Ok(vec![c.b.matmul_as(x, weights, if a.is_float() { F32 } else { DType::I32 })?])
        });
        for isa in [Avx2, Avx2Vnni, Avx512, Avx512Vnni] {
            let target = Target::full(Cpu::typical(isa));
            let program = crate::compile_for(&graph, &target, &Default::default());
            for tile in program.unwrap().module.functions {
                if !tile.name.starts_with("tile") || seen.contains(&(isa, tile.name.clone())) {
                    continue;
                }
                seen.push((isa, tile.name.clone()));
                let module = Module { functions: vec![tile], data: Vec::new() };
                let plan =
                    tensorkiln_ir::ObjectPlan::of(module.clone(), isa, Clone::clone(&triple));
                let unit = tensorkiln_codegen_cranelift::Unit::for_object(&plan);
                let listing = unit.unwrap().assembly().unwrap();
                let loops = inner_loops(&listing);
                assert!(loops.len() >= 6, "{listing}");
                for body in loops {
                    let moves = |text: &str| text.contains("mov") && !text.contains('[');
                    let wasted = body.iter().any(|text| text.contains("rsp") || moves(text));
                    assert!(!wasted, "{isa} {}:\n{}", module.functions[0].name, body.join("\n"));
                }
            }
        }
    }
    for kind in ["f32_16", "f32_64", "strided", "_f16", "bf16", "i16", "u8i8_", "u8i8halves"] {
        assert!(seen.iter().any(|(_, name)| name.contains(kind)), "no {kind} among {seen:?}");
    }
}

#[test]
fn arm_tiles_do_not_spill_and_multiply_by_lane() {
    let cases = [
        (DType::F32, Isa::Neon, "fmla"),
        (DType::U8, Isa::NeonDot, "sdot"),
        (DType::U8, Isa::NeonI8mm, "dot"),
    ];
    for (dtype, isa, product) in cases {
        let (graph, _) = build(false, &|c| {
            let x = c.input(dtype, &[48, 96], 1)?;
            let weights = c.weights(if dtype.is_float() { dtype } else { DType::I8 }, &[96, 64])?;
            Ok(vec![c.b.matmul_as(
                x,
                weights,
                if dtype.is_float() { dtype } else { DType::I32 },
            )?])
        });
        let program =
            crate::compile_for(&graph, &Target::full(Cpu::typical(isa)), &Default::default());
        let mut functions = program.unwrap().module.functions;
        functions.retain(|function| function.name.starts_with("tile"));
        let triple = "aarch64-unknown-linux-gnu".parse().unwrap();
        let plan =
            tensorkiln_ir::ObjectPlan::of(Module { functions, data: Vec::new() }, isa, triple);
        let cranelift = tensorkiln_codegen_cranelift::Unit::for_object(&plan).unwrap().assembly();
        let llvm =
            tensorkiln_codegen_llvm::Unit::for_object(&plan).ok().map(|unit| unit.assembly());
        // Cranelift has no dot product by a lane.
        for (listing, by_lane) in
            [(cranelift, product == "fmla")].into_iter().chain(llvm.map(|it| (it, true)))
        {
            let listing = listing.unwrap();
            let lines = Vec::from_iter(listing.lines());
            let mut blocks = lines.split(|line| {
                line.starts_with("block") || line.starts_with(".LBB") || line.contains("b.")
            });
            let is_product = |line: &&&str| line.contains(product);
            let body =
                blocks.find(|block| block.iter().filter(is_product).count() >= 24).expect(&listing);
            let lanes = body.iter().filter(is_product).all(|line| line.contains('[') || !by_lane);
            let is_mixed = |line: &&str| line.contains("usdot") || line.contains("sudot");
            assert_eq!(body.iter().any(is_mixed), isa == Isa::NeonI8mm, "{}", body.join("\n"));
            assert!(lanes && !body.iter().any(|line| line.contains("[sp")), "{}", body.join("\n"));
        }
    }
}
