//! What the parser, the verifier and the interpreter of kernel IR refuse.

use tensorkiln_ir::kernel::{Interpreter, Module};

#[test]
fn invalid_text_is_refused_with_its_cause() {
    let deep = "m: mask = constant 1 ".to_owned() + &"if m { ".repeat(500);
    for (body, cause) in [
        ("y: i64 = add x, z", "line 2: `z` is not defined"),
        ("y: i65 = add x, x", "`i65` is not a type"),
        ("y: i64 = frobnicate x", "`frobnicate` is not an instruction"),
        ("x: i64 = constant 1", "`x` is defined twice"),
        ("y: i32 = constant 4294967296", "not a number that fits"),
        (&deep, "nest more than 100 deep"),
        ("y: i32 = add x, x", "`v1: i32 = add v0, v0`: v0 is i64, not i32"),
        ("y: i64x3 = splat x", "has 3 lanes"),
        ("y: i64 = sqrt x", "not defined for these operands"),
        ("y: i64x4 = splat x  z: i64x4 = div y, y", "not defined for these operands"),
        ("y: i64x4 = splat x  z: i64 = extract y, 4", "not defined for these operands"),
        ("y: i64x4 = splat x  z: i64x4 = shuffle y, y, [0, 1, 2, 8]", "not defined"),
        ("y: f32x4 = load u8 [x]", "narrow memory needs i32"),
        ("y: f32x4 = load [x] stride 2 count x", "a count needs a vector with stride 1"),
        ("for i = x to x step 1 { y: i64 = add i, i } prefetch y", "v2 is not in scope"),
        ("for i = x to x step 0 { }", "the step is not positive"),
        ("r: i64 = for i = x to x step 1 carry(c = x) { }", "yields 0 values, not 1"),
        ("m: mask = eq x, x  yield m", "cannot be passed or returned"),
        ("fail x", "nothing is returned"),
        ("call f()", "the arguments do not fit f"),
        ("call g(x)", "there is no function g"),
        ("call_external f(x)", "f is also defined in the module"),
        ("y: i64 = data_address f", "there is no data f"),
    ] {
        let error = format!("function f(x: i64) {{\n{body}\n}}").parse::<Module>().unwrap_err();
        assert!(error.to_string().contains(cause), "{body}: {error}");
    }
}

#[test]
fn no_prefix_of_a_file_panics() {
    let text = include_str!("kernels/calls.tkir").replace("$ID", "");
    let parsed: Vec<_> =
        (0..=text.len()).filter(|&end| text[..end].parse::<Module>().is_ok()).collect();
    assert_eq!(parsed.last(), Some(&text.len()));
}

#[test]
fn the_interpreter_catches_a_stray_access() {
    let module: Module =
        "function f(x: i64, n: i64) { y: f32x8 = load [x] count n }".parse().unwrap();
    let mut interpreter = Interpreter::new(&module);
    let address = interpreter.allocate(&[0; 20]);
    assert_eq!(interpreter.call("f", &[address, 5]), Ok(0));
    assert!(
        interpreter.call("f", &[address, 6]).unwrap_err().to_string().contains("out of bounds")
    );
}
