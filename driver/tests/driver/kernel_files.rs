//! Runs each file of `kernels/` in the interpreter, and as native code from each back end.
//!
//! A file defines `test$ID(out, a, b, c, bytes)`, which returns an `i32`. Its four buffers each
//! have `bytes` bytes and end at an unreadable page. Comments at its top direct the test:
//!
//! - `; each NAME WORD...` makes a copy for each word, with `$NAME` replaced. A word such as
//!   `f32/4` goes with a name such as `T/SIZE`.
//! - `; input TYPE` fills `a` and `b` with every pair of awkward values of that type, and `c` too.
//! - `; output TYPE` lets any NaN in `out` stand for any other, if the type is a float.
//! - `; status N` is what the function must return; the default is 0.
//! - `; needs fma` and `; needs rounding` leave out the instruction sets that lack them.
//!
//! Code for an instruction set that cannot run here is still compiled.

use std::fs;
use std::path::Path;
use std::process::Command;

use tensorkiln_driver::Backend;
use tensorkiln_driver::runtime::{Buffer, host_supports};
use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{Interpreter, Module};

use crate::{backends, cross_tools, fences};

/// Enough for each pair of 24 values, and a multiple of every width that the files use.
const LANES: usize = 576;

struct Case {
    label: String,
    output: String,
    inputs: [Vec<u8>; 3],
}

/// A status, and the contents of `out`.
type Outcome = (i32, Vec<u8>);

fn directive<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix("; ")?.strip_prefix(name)?.strip_prefix(' '))
}

fn awkward_values(ty: &str) -> Vec<Vec<u8>> {
    let two = |power| 2_f64.powi(power);
    let floats = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -3.7, 0.1, 1e-40, 3e38, 16_777_217.0];
    let edges =
        [two(31), -two(31), two(31) - 128.0, two(32), two(63), -two(63), 1.5 * two(63), two(64)];
    let floats =
        floats.into_iter().chain(edges).chain([f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
    let small = [0, 1, -1, 2, 3, -7, 31, 32, 33, 63, 64, 255, -128, 0x8000, 16_777_217];
    let large = [0x7fff_ffff, -0x8000_0000, 0x8080_8080, 0x7f80_ff01, 0x8000_8000];
    let huge = [i64::MAX - 1, i64::MIN + 5, 0x1234_5678_9abc_def0, (1 << 60) + (1 << 36) + 1];
    let integers = small.into_iter().chain(large).chain(huge);
    match ty {
        "f32" => floats.map(|value| (value as f32).to_le_bytes().to_vec()).collect(),
        "f64" => floats.map(|value| value.to_le_bytes().to_vec()).collect(),
        "i32" => integers.map(|value| (value as i32).to_le_bytes().to_vec()).collect(),
        _ => integers.map(|value| value.to_le_bytes().to_vec()).collect(),
    }
}

fn inputs(ty: &str) -> [Vec<u8>; 3] {
    let values = awkward_values(ty);
    let picks: [fn(usize) -> usize; 3] = [|at| at, |at| at + at / 24, |at| 7 * at + 5 * (at / 24)];
    // As long as the widest lanes need, so that a conversion has room for its result.
    let lanes = 8 * LANES / values[0].len();
    picks.map(|pick| (0..lanes).flat_map(|at| values[pick(at) % 24].clone()).collect())
}

fn expand(template: &str) -> (Module, Vec<Case>) {
    let mut copies = vec![(String::new(), template.to_owned())];
    for line in template.lines().filter_map(|line| line.strip_prefix("; each ")) {
        let (names, words) = line.split_once(' ').unwrap();
        let fill = |(label, text): &(String, String), word: &str| {
            let pairs = names.split('/').zip(word.split('/'));
            let text = pairs
                .fold(text.clone(), |text, (name, part)| text.replace(&format!("${name}"), part));
            (format!("{label} {word}"), text)
        };
        copies =
            copies.iter().flat_map(|copy| words.split(' ').map(|word| fill(copy, word))).collect();
    }
    let (mut all, mut cases) = (String::new(), Vec::new());
    for (id, (label, text)) in copies.into_iter().enumerate() {
        all += &text.replace("$ID", &id.to_string());
        let output = directive(&text, "output").unwrap_or_default().to_owned();
        cases.push(Case {
            label,
            output,
            inputs: inputs(directive(&text, "input").unwrap_or("i32")),
        });
    }
    (all.parse().unwrap_or_else(|error| panic!("{error}")), cases)
}

fn interpret(module: &Module, id: usize, case: &Case) -> Outcome {
    let (mut interpreter, bytes) = (Interpreter::new(module), case.inputs[0].len());
    let out = interpreter.allocate(&vec![0xff; bytes]);
    let [a, b, c] = case.inputs.each_ref().map(|input| interpreter.allocate(input));
    let status = interpreter.call(&format!("test{id}"), &[out, a, b, c, bytes as u64]).unwrap();
    (status as i32, interpreter.memory(out, bytes).unwrap().to_vec())
}

fn run_here(module: &Module, cases: &[Case], isa: Isa, backend: Backend) -> Vec<Outcome> {
    type Test = unsafe extern "C" fn(*mut u8, *const u8, *const u8, *const u8, usize) -> i32;
    let allocate = if fences() { Buffer::fenced } else { Buffer::zeroed };
    let code = backend.load(module, isa).unwrap();
    let outcomes = cases.iter().enumerate().map(|(id, case)| {
        let mut out = allocate(case.inputs[0].len()).unwrap();
        out.fill(0xff);
        let [a, b, c] = case.inputs.each_ref().map(|input| {
            let mut buffer = allocate(input.len()).unwrap();
            buffer.copy_from_slice(input);
            buffer
        });
        // SAFETY: each file's function has this signature, and the interpreter has run it in bounds.
        let status = unsafe {
            let test: Test = std::mem::transmute(code.address(&format!("test{id}")).unwrap());
            test(out.as_mut_ptr(), a.as_ptr(), b.as_ptr(), c.as_ptr(), a.len())
        };
        (status, out.to_vec())
    });
    outcomes.collect()
}

fn object(module: &Module, isa: Isa, backend: Backend) -> Vec<u8> {
    let triple = format!("{}-unknown-linux-gnu", if isa.is_arm() { "aarch64" } else { "x86_64" });
    backend
        .object(&tensorkiln_ir::ObjectPlan::of(module.clone(), isa, triple.parse().unwrap()))
        .unwrap()
}

fn run_in_qemu(object: &[u8], cases: &[Case]) -> Vec<Outcome> {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    let tests: String = (0..cases.len()).map(|id| format!("RUN(test{id})\n")).collect();
    let program = format!(
        "#include <stdio.h>\n#include <string.h>\nstatic char in[3][{0}], out[{0}];\n\
         #define RUN(test) {{ int test(char *, char *, char *, char *, long); \
         if (!fread(in, sizeof in, 1, stdin)) return 1; memset(out, 255, {0}); \
         int status = test(out, in[0], in[1], in[2], {0}); \
         fwrite(&status, 4, 1, stdout); fwrite(out, {0}, 1, stdout); }}\nint main(void) {{\n{tests}}}\n",
        8 * LANES
    );
    fs::write(file("main.c"), program).unwrap();
    fs::write(file("tests.o"), object).unwrap();
    fs::write(
        file("inputs"),
        cases.iter().flat_map(|case| case.inputs.concat()).collect::<Vec<_>>(),
    )
    .unwrap();
    let mut link = Command::new("aarch64-linux-gnu-gcc");
    assert!(
        link.args(["-static", "main.c", "tests.o", "-lm"])
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    let inputs = fs::File::open(file("inputs")).unwrap();
    let run = Command::new("qemu-aarch64").arg(file("a.out")).stdin(inputs).output().unwrap();
    assert!(run.status.success(), "{run:?}");
    let outcomes = run.stdout.chunks(4 + 8 * LANES).map(|bytes| bytes.split_first_chunk().unwrap());
    outcomes.map(|(status, out)| (i32::from_le_bytes(*status), out.to_vec())).collect()
}

fn difference(case: &Case, wanted: &Outcome, got: &Outcome) -> Option<String> {
    let is_nan = |bytes: &[u8]| match &*case.output {
        "f32" => f32::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
        "f64" => f64::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
        _ => false,
    };
    let size = if case.output.ends_with("64") { 8 } else { 4 };
    let mut lanes = wanted.1.chunks(size).zip(got.1.chunks(size)).enumerate();
    match lanes.find(|(_, (wanted, got))| wanted != got && !(is_nan(wanted) && is_nan(got))) {
        Some((lane, (wanted, got))) => {
            Some(format!("lane {lane} is {got:02x?}, not {wanted:02x?}"))
        }
        None => (wanted.0 != got.0).then(|| format!("the status is {}, not {}", got.0, wanted.0)),
    }
}

fn check(name: &str) {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/driver/kernels/{name}.tkir"));
    let template = fs::read_to_string(path).unwrap();
    let (module, cases) = expand(&template);
    assert_eq!(module.to_string().parse::<Module>().unwrap(), module);
    let wanted: Vec<_> =
        cases.iter().enumerate().map(|(id, case)| interpret(&module, id, case)).collect();
    let status = directive(&template, "status").map_or(0, |status| status.parse().unwrap());
    wanted
        .iter()
        .zip(&cases)
        .for_each(|(wanted, case)| assert_eq!(wanted.0, status, "{}", case.label));
    let able = |isa: &Isa| match directive(&template, "needs") {
        Some("fma") => isa.has_fma(),
        Some(_) => *isa != Isa::Sse2,
        None => true,
    };
    // An emulated processor is slow, so it runs only the instructions that it is there for.
    let is_emulated = std::env::var_os("TENSORKILN_TEST_WIDEST").is_some();
    let able = |isa: &Isa| able(isa) && (!is_emulated || isa.lanes() == 16);
    let mut failures = Vec::new();
    for (isa, backend) in Isa::ALL
        .into_iter()
        .filter(able)
        .flat_map(|isa| backends().into_iter().map(move |b| (isa, b)))
    {
        let outcomes = match (!host_supports(isa)).then(|| object(&module, isa, backend)) {
            None => run_here(&module, &cases, isa, backend),
            Some(object) if isa.is_arm() && cross_tools() => run_in_qemu(&object, &cases),
            Some(_) => continue,
        };
        assert_eq!(outcomes.len(), cases.len());
        for ((case, wanted), got) in cases.iter().zip(&wanted).zip(&outcomes) {
            // Bochs takes the floats from 2^63 to 2^64 to be out of a `u64`'s range.
            if is_emulated && case.label.starts_with(" convert_unsigned f") && case.output == "i64"
            {
                continue;
            }
            // Its conversion to `f16`, which the interpreter runs too, rounds ties away from 0.
            let has_ties =
                [" 1065353216/", " 947773440/"].iter().any(|it| case.label.starts_with(it));
            if is_emulated && name == "narrow_f16" && has_ties {
                continue;
            }
            failures.extend(
                difference(case, wanted, got)
                    .map(|how| format!("{backend:?} {isa}{}: {how}", case.label)),
            );
        }
    }
    assert!(
        failures.is_empty(),
        "{} differ:\n{}",
        failures.len(),
        failures[..failures.len().min(20)].join("\n")
    );
}

macro_rules! files {
    ($($name:ident)*) => {
        $(#[test]
        fn $name() {
            check(stringify!($name));
        })*

        #[test]
        fn every_file_is_listed() {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/driver/kernels");
            assert_eq!(fs::read_dir(folder).unwrap().count(), [$(stringify!($name)),*].len());
        }
    };
}

files! {
    bit_counts calls compare compare_unsigned control convert count_constant count_variable divide
    dot fail float_binary float_bits fma gather integer_binary known_values lanes look_up mask_bits masks
    narrow_f16 narrow_store rounding shift shuffle sqrt stride widen_f16
}
