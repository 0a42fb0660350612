//! Both calling conventions, with rustc's code on the other side of each call.

use std::arch::asm;

use tensorkiln_codegen_x86::Convention;
use tensorkiln_ir::kernel::Module;

use crate::native::{Pages, compile, link};
use crate::{ISAS, machine, runs_here};

fn linked(text: &str, convention: Convention, import: u64) -> Vec<Pages> {
    let module: Module = text.parse().unwrap();
    let compiled = ISAS.map(|isa| (isa, compile(&module, machine(isa, convention))));
    let here = compiled.iter().filter(|(isa, _)| runs_here(*isa));
    here.map(|(_, compiled)| link(&module, compiled, import)).collect()
}

/// Enough arguments of each class that some go on the stack. They are passed on in reverse, while a
/// vector and a frame of several pages live across the call.
const RELAY: &str = "
    function relay(a: i64, b: f32, c: i32, d: f64, e: i64, f: f64, g: i64, h: f32, i: i64, j: f64,
                   k: i32, l: f64, m: i64, n: f64, o: f32, p: i64, q: f64) {
      slot 20000
      slot: i64 = slot_address 0
      store [slot +19992], q
      all: f64x8 = splat d
      inner: f64 = call_external weigh(q, p, o, n, m, l, k, j, i, h, g, f, e, d, c, b, a)
      kept: f64 = load [slot +19992]
      last: f64 = extract all, 7
      sum: f64 = add inner, kept
      result: f64 = sub sum, last
      yield result
    }";

macro_rules! relay_test {
    ($name:ident, $abi:literal, $convention:expr) => {
        #[test]
        fn $name() {
            #[rustfmt::skip]
            extern $abi fn weigh(
                q: f64, p: i64, o: f32, n: f64, m: i64, l: f64, k: i32, j: f64, i: i64, h: f32, g: i64,
                f: f64, e: i64, d: f64, c: i32, b: f32, a: i64,
            ) -> f64 {
                // rustc trusts the stack to be aligned to 16 bytes, and so does not align this.
                let local = std::hint::black_box(0_u128);
                assert!((std::hint::black_box(&raw const local) as usize).is_multiple_of(16));
                let integers = [a, c.into(), e, g, i, k.into(), m, p].map(|value| value as f64);
                let floats = [b.into(), d, f, h.into(), j, l, n, o.into(), q];
                integers.iter().chain(&floats).fold(0.0, |sum, value| 3.0 * sum + value)
            }
            #[rustfmt::skip]
            type Relay = extern $abi fn(
                i64, f32, i32, f64, i64, f64, i64, f32, i64, f64, i32, f64, i64, f64, f32, i64, f64,
            ) -> f64;
            let inner = weigh(17., 16, 15., 14., 13, 12., 11, 10., 9, 8., 7, 6., 5, 4., -3, 2., 1);
            for code in linked(RELAY, $convention, weigh as *const () as u64) {
                // SAFETY: the function has this signature, and touches only its own frame.
                let relay = unsafe { std::mem::transmute::<u64, Relay>(code.address()) };
                let got = relay(1, 2., -3, 4., 5, 6., 7, 8., 9, 10., 11, 12., 13, 14., 15., 16, 17.);
                assert_eq!(got, inner + 17.0 - 4.0);
            }
        }
    };
}

relay_test!(system_v_passes_arguments, "sysv64", Convention::SystemV);
relay_test!(windows_passes_arguments, "win64", Convention::Windows);

/// A function of one address that needs every register. All its loads precede a store.
fn crowded() -> String {
    let each = |line: fn(usize) -> String| (0..40).map(line).collect::<String>();
    let loads = each(|n| format!("x{n}: f32x16 = load [p +{n}]  y{n}: i64 = load [p +{n}]\n"));
    let stores = each(|n| format!("store [p +{n}], x{n}  store [p +{n}], y{n}\n"));
    format!("function crowded(p: i64) {{\n{loads}{stores}}}")
}

/// What rbx, rbp, r12 to r15, rsi, rdi and xmm6 to xmm15 hold after a call, given what they held
/// before. The argument is in rcx, and for System V in rdi too.
fn registers_after(code: &Pages, mut state: [u64; 28], argument: u64) -> [u64; 28] {
    // SAFETY: the block restores rbx, rbp and the stack, and declares all else that may change.
    unsafe {
        asm!(
            "push rbx", "push rbp", "push rdx", "sub rsp, 40",
            ".set at, 0",
            ".irp name, rbx, rbp, r12, r13, r14, r15, rsi, rdi",
            "mov \\name, [rdx + at]", ".set at, at + 8", ".endr",
            ".irp n, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
            "movups xmm\\n, [rdx + at]", ".set at, at + 16", ".endr",
            "call rax",
            "add rsp, 40", "pop rdx",
            ".set at, 0",
            ".irp name, rbx, rbp, r12, r13, r14, r15, rsi, rdi",
            "mov [rdx + at], \\name", ".set at, at + 8", ".endr",
            ".irp n, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
            "movups [rdx + at], xmm\\n", ".set at, at + 16", ".endr",
            "pop rbp", "pop rbx",
            in("rax") code.address(), in("rcx") argument, in("rdx") state.as_mut_ptr(),
            out("r12") _, out("r13") _, out("r14") _, out("r15") _,
            clobber_abi("sysv64"),
        );
    }
    state
}

#[test]
fn a_call_keeps_the_registers_that_it_must() {
    let mut memory = [0x55_u8; 128];
    let address = memory.as_mut_ptr() as u64;
    let before = std::array::from_fn(|at| if at == 7 { address } else { 1000 + at as u64 });
    for (convention, kept) in [(Convention::SystemV, 6), (Convention::Windows, 28)] {
        for code in linked(&crowded(), convention, 0) {
            let after = registers_after(&code, before, address);
            assert_eq!(after[..kept], before[..kept], "{convention:?}");
            // Or the function would not have needed them.
            assert!((kept..28).all(|at| at < 8 || after[at] != before[at]), "{convention:?}");
        }
    }
}
