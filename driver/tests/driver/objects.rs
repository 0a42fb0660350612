//! Object files: linked into a C program, inspected for each target, and loaded back.

#![cfg(target_os = "linux")]

use std::fs;
use std::path::Path;
use std::process::Command;

use object::{Object, ObjectSection, ObjectSymbol, SectionKind};
use tensorkiln_driver::Backend;
use tensorkiln_driver::aot::{self, Artifacts, Machine, ParamsFile, Request};
use tensorkiln_driver::runtime::Settings;
use tensorkiln_ir::{Bytes, Graph, Isa};

use crate::models::*;
use crate::{backends, cross_tools};

pub fn build(
    graph: &Graph,
    name: &str,
    machine: &Machine,
    backend: Backend,
    embed: bool,
) -> Artifacts {
    aot::build(graph, &Request { name, machine, backend, strict: false, embed }).unwrap()
}

pub fn here() -> Machine {
    Machine::named(None, None, None).unwrap()
}

pub fn portable() -> Machine {
    Machine::named(Some("x86_64-unknown-linux-gnu"), None, None).unwrap()
}

pub fn write(folder: &Path, name: &str, built: Artifacts) {
    let files = [
        ("o", Some(built.object)),
        ("h", Some(built.header.into_bytes())),
        ("params", built.params),
    ];
    let files =
        files.into_iter().filter_map(|(kind, bytes)| Some((format!("{name}.{kind}"), bytes?)));
    aot::write_files(folder, &files.collect::<Vec<_>>(), &[]).unwrap();
}

/// Runs a command line in `folder`, and gives what it printed.
pub fn run(folder: &Path, line: &str) -> String {
    let words: Vec<_> = line.split_whitespace().collect();
    let program = words[0].strip_prefix("./").map_or(words[0].into(), |name| folder.join(name));
    let ran = Command::new(program).args(&words[1..]).current_dir(folder).output().unwrap();
    assert!(
        ran.status.success(),
        "{line}: {}\n{}",
        ran.status,
        String::from_utf8_lossy(&ran.stderr)
    );
    String::from_utf8(ran.stdout).unwrap()
}

#[test]
fn a_c_program_links_several_models_and_gives_them_a_host() {
    let mut systems = vec![(here(), "cc", "")];
    systems.extend(cfg!(target_arch = "x86_64").then(|| (portable(), "cc", "")));
    if cross_tools() {
        let machine = |target, cpu| Machine::named(target, Some(cpu), None).unwrap();
        let arm = Some("aarch64-unknown-linux-gnu");
        systems.extend([
            (machine(None, "nehalem"), "cc", "qemu-x86_64 -cpu Nehalem"),
            (machine(None, "haswell"), "cc", "qemu-x86_64 -cpu Haswell"),
            (portable(), "cc", "qemu-x86_64 -cpu qemu64"),
            (machine(arm, "neon"), "aarch64-linux-gnu-gcc -static", "qemu-aarch64 -cpu cortex-a53"),
            (machine(arm, "neon-dot"), "aarch64-linux-gnu-gcc -static", "qemu-aarch64"),
        ]);
    }
    systems
        .iter()
        .for_each(|(machine, compiler, emulator)| link_and_run(machine, compiler, emulator));
}

/// Runs `host.c` with each back end's objects.
pub fn link_and_run(machine: &Machine, compiler: &str, emulator: &str) {
    let inputs = dense_inputs(70);
    let wanted: Vec<u8> = expected(&dense(0), &inputs)
        .iter()
        .flat_map(|(_, values)| values)
        .flat_map(|x| x.to_le_bytes())
        .collect();
    for backend in backends() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        write(folder, "dense", build(&dense(0), "dense", machine, backend, false));
        write(folder, "hosted", build(&hosted(), "hosted", machine, backend, true));
        write(folder, "other", build(&scale(2.0), "other", machine, backend, false));
        fs::write(folder.join("main.c"), include_str!("host.c")).unwrap();
        for (name, bytes) in
            [("x", &inputs[0].bytes()[..]), ("ids", inputs[1].bytes()), ("wanted", &wanted)]
        {
            fs::write(folder.join(name), bytes).unwrap();
        }
        let strictly = "-pedantic -Wall -Wextra -Werror -Wl,--fatal-warnings";
        run(
            folder,
            &format!(
                "{compiler} -std=c99 {strictly} main.c dense.o hosted.o other.o -pthread -lm -o main.exe"
            ),
        );
        assert_eq!(run(folder, &format!("{emulator} ./main.exe")).trim(), "passed");
        if cross_tools() && emulator.is_empty() {
            run(folder, &format!("c++ -x c++ -fsyntax-only {strictly} -include dense.h hosted.h"));
        }
    }
}

#[test]
fn supported_tells_processors_apart() {
    if !cross_tools() {
        return;
    }
    let x86 = [
        ("qemu64,-sse3", "100000"),
        ("Nehalem", "110000"),
        ("SandyBridge", "110000"),
        ("Haswell", "111000"),
    ];
    let arm = [("cortex-a53", "100"), ("neoverse-n1", "110"), ("max", "111")];
    for backend in backends() {
        for (architecture, processors) in [("x86_64", &x86[..]), ("aarch64", &arm)] {
            let (folder, mut calls, mut objects) =
                (tempfile::tempdir().unwrap(), String::new(), String::new());
            for isa in
                Isa::ALL.into_iter().filter(|isa| isa.is_arm() == (architecture == "aarch64"))
            {
                let (name, target) =
                    (format!("m{}", isa as u8), format!("{architecture}-unknown-linux-gnu"));
                let machine = Machine::named(Some(&target), Some(isa.name()), None).unwrap();
                write(folder.path(), &name, build(&scale(2.0), &name, &machine, backend, true));
                calls +=
                    &format!("int {name}_supported(void); printf(\"%d\", {name}_supported());\n");
                objects += &format!(" {name}.o");
            }
            fs::write(
                folder.path().join("main.c"),
                format!("#include <stdio.h>\nint main(void) {{\n{calls}}}\n"),
            )
            .unwrap();
            run(folder.path(), &format!("{architecture}-linux-gnu-gcc -static main.c {objects}"));
            for (processor, wanted) in processors {
                assert_eq!(
                    run(folder.path(), &format!("qemu-{architecture} -cpu {processor} ./a.out")),
                    *wanted
                );
            }
        }
    }
}

#[test]
fn objects_are_reproducible_write_one_word_and_keep_to_their_prefix() {
    for backend in backends() {
        for (target, cpu) in [
            ("x86_64-unknown-linux-gnu", "znver4"),
            ("aarch64-unknown-linux-gnu", "neoverse-n1"),
            ("x86_64-apple-darwin", "haswell"),
            ("aarch64-apple-darwin", "apple-m1"),
        ] {
            let machine = Machine::named(Some(target), Some(cpu), None).unwrap();
            let [first, second] =
                [(); 2].map(|()| build(&dense(0), "net", &machine, backend, false));
            assert!(
                first.object == second.object
                    && first.params == second.params
                    && first.header == second.header
            );
            let file = object::File::parse(&*first.object).unwrap();
            assert_eq!(file.format() == object::BinaryFormat::MachO, machine.is_apple());
            let written = |section: object::Section| {
                section.size() > 4
                    && matches!(section.kind(), SectionKind::Data | SectionKind::UninitializedData)
            };
            assert!(!file.sections().any(written));
            let (imports, exports): (Vec<_>, Vec<_>) = file
                .symbols()
                .filter(|symbol| symbol.is_global())
                .partition(|symbol| symbol.is_undefined());
            let name =
                |symbol: &object::Symbol| symbol.name().unwrap().trim_start_matches('_').to_owned();
            assert!(
                exports.len() == 8 && exports.iter().map(name).all(|name| name.starts_with("net_"))
            );
            let allowed = ["memcpy", "memset", "getauxval", "sysctlbyname"];
            assert!(imports.iter().map(name).all(|name| allowed.contains(&&*name)), "{imports:?}");
        }
    }
}

#[test]
fn a_built_model_loads_without_compiling() {
    let (folder, inputs) = (tempfile::tempdir().unwrap(), dense_inputs(5));
    let load = || {
        // SAFETY: the object is this test's own.
        unsafe {
            aot::load(
                &folder.path().join("net.o"),
                tensorkiln_ir::FileAccess::Read,
                Settings::default(),
            )
        }
    };
    for (backend, embed) in
        backends().into_iter().flat_map(|backend| [(backend, true), (backend, false)])
    {
        write(folder.path(), "net", build(&dense(0), "net", &here(), backend, embed));
        assert_eq!(contents(&load().unwrap().call(&inputs).unwrap()), expected(&dense(0), &inputs));
    }
    let path = folder.path().join("net.params");
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[1000] ^= 1;
    let foreign = build(&scale(2.0), "net", &here(), Backend::Cranelift, false).params.unwrap();
    for (bytes, cause) in [
        (&whole[..999], "cut short"),
        (&flipped, "checksum"),
        (&foreign, "another program"),
        (b"text", "not a params file"),
    ] {
        fs::write(&path, bytes).unwrap();
        let error = load().err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("net.params"), "{error}");
    }
}

#[test]
fn the_sample_of_version_1_still_opens() {
    let params = ParamsFile::new(Bytes::from_owner(include_bytes!("version1.params"))).unwrap();
    params.verify().unwrap();
    let summary = params.to_string();
    assert!(
        summary.starts_with(
            "params of net, for x86_64-unknown-linux-gnu with sse2\nformat version 1,"
        )
    );
    assert!(
        summary.contains("input \"x\": f32[\"length\"]") && summary.contains("record at 64"),
        "{summary}"
    );
}

#[test]
fn bad_requests_are_refused_and_leave_earlier_files() {
    let refusal = |target, cpu| Machine::named(target, cpu, None).unwrap_err().to_string();
    assert!(
        refusal(Some("riscv64gc-unknown-linux-gnu"), None)
            .contains("targets are x86_64 and aarch64")
    );
    assert!(refusal(Some("aarch64-pc-windows-msvc"), None).contains("x86_64 Windows"));
    assert!(refusal(Some("toaster"), None).contains("is not a target"));
    assert!(refusal(Some("x86_64-apple-darwin"), Some("pentium")).contains("haswell"));
    assert!(
        refusal(Some("aarch64-apple-darwin"), Some("Haswell"))
            .contains("not an instruction set of")
    );
    let request = Request {
        name: "../net",
        machine: &here(),
        backend: Backend::Cranelift,
        strict: false,
        embed: false,
    };
    assert!(
        aot::build(&scale(2.0), &request).unwrap_err().to_string().contains("must be a letter")
    );

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("net.o"), "earlier").unwrap();
    fs::create_dir(folder.path().join("net.h")).unwrap();
    let files = ["net.o", "net.h"].map(|name| (name.to_owned(), b"later".to_vec()));
    assert!(aot::write_files(folder.path(), &files, &[]).is_err());
    assert_eq!(fs::read(folder.path().join("net.o")).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}
