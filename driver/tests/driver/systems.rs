//! What each system asks of an object: unwind tables, its notes, and its calling convention.
//!
//! `scripts/platform-tests.sh` sets the variables that add Wine and Apple's linker.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::{env, fs};

use object::read::elf::ElfFile64;
use object::read::macho::MachOFile64;
use object::{Endianness, Object, ObjectSection};
use tensorkiln_driver::Backend;
use tensorkiln_driver::aot::Machine;
use tensorkiln_driver::runtime::load_objects;
use tensorkiln_ir::kernel::{Access, Builder, Callee, Inst, Module, Type};
use tensorkiln_ir::{Isa, ObjectPlan};

use crate::models::*;
use crate::objects::{build, here, link_and_run, run, write};
use crate::{backends, cross_tools};

const WINDOWS: &str = "x86_64-pc-windows-gnu";
const MINGW: &str = "x86_64-w64-mingw32-gcc -static";

fn machine(target: &str, cpu: &str) -> Machine {
    Machine::named(Some(target), Some(cpu), None).unwrap()
}

fn has_wine() -> bool {
    env::var_os("TENSORKILN_TEST_WINE").is_some()
}

#[test]
fn a_backtrace_from_a_kernel_reaches_main() {
    let mut systems = vec![(here(), "cc", "")];
    let arm = machine("aarch64-unknown-linux-gnu", "neon");
    systems.extend(cross_tools().then_some((arm, "aarch64-linux-gnu-gcc -static", "qemu-aarch64")));
    systems.extend(has_wine().then(|| (machine(WINDOWS, "native"), MINGW, "wine")));
    for backend in backends() {
        for (machine, compiler, emulator) in &systems {
            let folder = tempfile::tempdir().unwrap();
            write(folder.path(), "net", build(&dense(0), "net", machine, backend, true));
            fs::write(folder.path().join("main.c"), include_str!("unwind.c")).unwrap();
            run(folder.path(), &format!("{compiler} main.c net.o -lm -o main.exe"));
            let said = run(folder.path(), &format!("{emulator} ./main.exe"));
            assert_eq!(said.trim(), "reached main through the model", "{backend:?} {machine:?}");
        }
    }
}

#[test]
fn windows_objects_link_and_run() {
    for backend in backends() {
        let built =
            build(&dense(0), "net", &machine("x86_64-pc-windows-msvc", "znver4"), backend, false);
        let file = object::File::parse(&*built.object).unwrap();
        assert_eq!(file.format(), object::BinaryFormat::Coff);
        assert!(file.section_by_name(".pdata").unwrap().size() > 0);
    }
    if has_wine() {
        link_and_run(&machine(WINDOWS, "sse2"), MINGW, "wine");
        link_and_run(&Machine::named(Some(WINDOWS), None, None).unwrap(), MINGW, "wine");
    }
}

#[test]
fn aarch64_objects_keep_branch_target_identification_on() {
    const BTI_C: [u8; 4] = 0xd503_245f_u32.to_le_bytes();
    for backend in backends() {
        let built =
            build(&dense(0), "net", &machine("aarch64-unknown-linux-gnu", "neon"), backend, false);
        let file = ElfFile64::<Endianness>::parse(&*built.object).unwrap();
        let note = file.section_by_name(".note.gnu.property").unwrap().data().unwrap();
        // GNU_PROPERTY_AARCH64_FEATURE_1_AND, its length, and its bit for BTI.
        assert_eq!(note[16..28], *[0xc000_0000_u32, 4, 1].map(u32::to_le_bytes).as_flattened());
        let entry = object::ObjectSymbol::address(&file.symbol_by_name("net_run").unwrap());
        let text = file.section_by_name(".text").unwrap().data().unwrap();
        assert_eq!(text[entry as usize..][..4], BTI_C, "{backend:?}");
    }
}

/// All that an object takes from Apple's C library.
const LIB_SYSTEM: &str = "--- !tapi-tbd
tbd-version: 4
targets: [ x86_64-macos, arm64-macos ]
install-name: /usr/lib/libSystem.B.dylib
exports:
  - targets: [ x86_64-macos, arm64-macos ]
    symbols: [ _memcpy, _memset, _sysctlbyname, dyld_stub_binder ]
...
";

#[test]
fn mach_o_objects_name_their_system_and_link() {
    for backend in backends() {
        for (target, cpu, arch) in [
            ("aarch64-apple-darwin", "apple-m1", "arm64"),
            ("x86_64-apple-darwin", "znver4", "x86_64"),
        ] {
            let built = build(&dense(0), "net", &machine(target, cpu), backend, true);
            let file = MachOFile64::<Endianness>::parse(&*built.object).unwrap();
            let version = file.build_version().unwrap().expect("LC_BUILD_VERSION");
            assert_eq!(version.platform.get(Endianness::Little), object::macho::PLATFORM_MACOS);
            let Ok(linker) = env::var("TENSORKILN_TEST_LD64") else { continue };
            let folder = tempfile::tempdir().unwrap();
            write(folder.path(), "net", built);
            fs::write(folder.path().join("libSystem.tbd"), LIB_SYSTEM).unwrap();
            let flags =
                "-dylib -Z -fatal_warnings -no_adhoc_codesign -platform_version macos 11.0 11.0";
            run(
                folder.path(),
                &format!("{linker} -arch {arch} {flags} net.o -L. -lSystem -o net.dylib"),
            );
            let library = fs::read(folder.path().join("net.dylib")).unwrap();
            let library = object::File::parse(&*library).unwrap();
            assert_eq!(library.exports().unwrap().len(), 8);
            assert!(library.section_by_name("__unwind_info").is_some(), "{backend:?} {target}");
        }
    }
}

/// What Windows loads into a process, called here by its convention: COFF objects, and LLVM's code.
#[test]
fn code_that_is_loaded_on_windows_has_its_convention() {
    extern "win64" fn digits(a: i64, b: i64, c: i64, d: i64, e: i64) -> i64 {
        [a, b, c, d, e].iter().fold(0, |number, digit| 10 * number + digit)
    }
    #[unsafe(naked)]
    extern "win64" fn probe_stack() {
        std::arch::naked_asm!("ret")
    }
    let (mut b, [p, q, r, s, t]) = Builder::new("reversed", [Type::I64; 5]);
    let (large, table) = (b.slot(10_000), b.pure(Inst::DataAddress("table".to_owned()), Type::I64));
    b.store(Access::at(large, 9_000), t);
    let number = b.call(Callee::External("digits".to_owned()), &[t, s, r, q, p], Type::I64);
    let added = b.load(Type::I64, Access::at(table, 8));
    let sum = b.add(number, added);
    let table = [0, 600_000].map(i64::to_le_bytes).concat();
    let module =
        Module { functions: vec![b.finish(Some(sum))], data: vec![("table".into(), table)] };

    let plan = ObjectPlan::of(module.clone(), Isa::Sse2, WINDOWS.parse().unwrap());
    let mut objects =
        Vec::from_iter(backends().iter().map(|backend| backend.object(&plan).unwrap()));
    if Backend::Llvm.check_available().is_ok() {
        let unit = tensorkiln_codegen_llvm::Unit::for_loader(&module, Isa::Sse2, true);
        objects.push(unit.unwrap().object().unwrap());
    }
    let resolve = |name: &str| match name {
        "digits" => Some(digits as *const u8),
        "__chkstk" | "___chkstk_ms" => Some(probe_stack as *const u8),
        _ => None,
    };
    for object in objects {
        let code = load_objects(&[&object], &resolve).unwrap();
        // SAFETY: that is the function's signature.
        let reversed: extern "win64" fn(i64, i64, i64, i64, i64) -> i64 =
            unsafe { std::mem::transmute(code.address("reversed").unwrap()) };
        assert_eq!(reversed(1, 2, 3, 4, 5), 654_321);
    }
}

#[test]
fn an_object_for_a_newer_processor_returns_a_status() {
    if !cross_tools() {
        return;
    }
    let program = r#"#include <stdio.h>
        #include "net.h"
        int main(void) {
          int64_t dims[] = {3}, shape[1];
          float x[3] = {0}, y[3];
          int32_t status = net_run((const void *[]){x}, (void *[]){y}, dims, NULL, 0, NULL, NULL);
          net_output_shape(0, dims, shape);
          printf("%d %zu %zu %d %s", status == TK_ERROR_PROCESSOR, net_arena_bytes(dims),
                 net_output_bytes(0, dims), net_check_params(NULL, 0), net_error(status));
        }"#;
    for backend in backends() {
        for (architecture, cpu, older) in
            [("x86_64", "znver4", "qemu64"), ("aarch64", "neon-dot", "cortex-a53")]
        {
            let (folder, target) =
                (tempfile::tempdir().unwrap(), format!("{architecture}-unknown-linux-gnu"));
            write(
                folder.path(),
                "net",
                build(&scale(2.0), "net", &machine(&target, cpu), backend, true),
            );
            fs::write(folder.path().join("main.c"), program).unwrap();
            run(folder.path(), &format!("{architecture}-linux-gnu-gcc -static main.c net.o"));
            let said = run(folder.path(), &format!("qemu-{architecture} -cpu {older} ./a.out"));
            assert!(said.starts_with("1 0 12 0 this processor lacks"), "{said}");
        }
    }
}

#[test]
fn aarch64_multiplies_bytes_exactly_with_each_instruction_set() {
    use tensorkiln_ir::{Array, DType, Scalar, TensorType};
    if !cross_tools() {
        return;
    }
    let bytes = |dtype, shape: [usize; 2]| {
        Array::from_fn(dtype, shape.to_vec(), |at| {
            Scalar::from_bits(dtype, (at * 37 + at / 11) as u64 % 256)
        })
    };
    let graph = graph(|b| {
        let x = b.input("x", TensorType::new(DType::U8, [7, 72]))?;
        let weights = b.constant(bytes(DType::I8, [72, 32]))?;
        let y = b.matmul_as(x, weights, DType::I32)?;
        b.output("y", y);
        Ok(())
    });
    let x = [bytes(DType::U8, [7, 72])];
    let wanted = tensorkiln_ir::graph::interpret(&graph, &x).unwrap().remove(0);
    let program = r#"#include <stdio.h>
        #include "net.h"
        int main(void) {
          static _Alignas(64) char arena[1 << 16], x[7 * 72], y[7 * 32 * 4];
          fread(x, 1, sizeof x, fopen("x", "rb"));
          int32_t status = net_run((const void *[]){x}, (void *[]){y}, NULL, NULL, 0, arena, NULL);
          return status || !fwrite(y, sizeof y, 1, fopen("y", "wb"));
        }"#;
    for backend in backends() {
        for isa in ["neon-dot", "neon-i8mm"] {
            let (folder, machine) =
                (tempfile::tempdir().unwrap(), machine("aarch64-unknown-linux-gnu", isa));
            write(folder.path(), "net", build(&graph, "net", &machine, backend, true));
            fs::write(folder.path().join("main.c"), program).unwrap();
            fs::write(folder.path().join("x"), &x[0].bytes()[..]).unwrap();
            run(folder.path(), "aarch64-linux-gnu-gcc -static main.c net.o");
            run(folder.path(), "qemu-aarch64 -cpu max ./a.out");
            assert!(
                fs::read(folder.path().join("y")).unwrap() == wanted.bytes()[..],
                "{backend:?} {isa}"
            );
        }
    }
}
