//! Installs the library, and builds and runs C programs against it.

#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;
use std::{env, fs};

#[cfg(feature = "language")]
#[allow(dead_code, reason = "only a folder is written here")]
#[path = "../../../import/tests/import/decoder/tiny.rs"]
mod tiny;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Whether to use pkg-config, valgrind and a C++ compiler, as `scripts/test.sh` asks.
fn all_tools() -> bool {
    env::var_os("TENSORKILN_TEST_CROSS").is_some()
}

/// Runs a shell command in `folder`, and gives what it printed.
fn shell(folder: &Path, line: &str) -> String {
    let libraries = env::current_exe().unwrap().parent().unwrap().to_owned();
    let mut command = Command::new("sh");
    command.env("ROOT", ROOT).env("TENSORKILN_LIBRARIES", libraries);
    command
        .env("PKG_CONFIG_PATH", folder.join("lib/pkgconfig"))
        .env("LD_LIBRARY_PATH", folder.join("lib"));
    let ran = command.args(["-ec", line]).current_dir(folder).output().unwrap();
    assert!(
        ran.status.success(),
        "{line}: {}\n{}",
        ran.status,
        String::from_utf8_lossy(&ran.stderr)
    );
    String::from_utf8(ran.stdout).unwrap()
}

/// Builds `source` against a new installation, and runs it with `arguments`.
fn run(folder: &Path, source: &str, arguments: &str, statically: bool) -> String {
    let llvm = if cfg!(feature = "llvm") { "--llvm" } else { "" };
    shell(folder, &format!("\"$ROOT/capi/install.sh\" . {llvm}"));
    if statically {
        fs::remove_file(folder.join("lib/libtensorkiln_c.so")).unwrap();
    }
    let flags = match (all_tools(), statically) {
        (true, true) => "$(pkg-config --static --cflags --libs tensorkiln)",
        (true, false) => "$(pkg-config --cflags --libs tensorkiln)",
        (false, _) if cfg!(feature = "llvm") => "-Iinclude -Llib -ltensorkiln_c -lLLVM-22 -lm",
        (false, _) => "-Iinclude -Llib -ltensorkiln_c -lm",
    };
    shell(
        folder,
        &format!("cc -std=c99 -pedantic -Wall -Wextra -Werror \"$ROOT/{source}\" {flags}"),
    );
    let checker = match all_tools() && !statically {
        true => "valgrind -q --error-exitcode=9 --leak-check=full --errors-for-leak-kinds=definite",
        false => "",
    };
    shell(folder, &format!("{checker} ./a.out {arguments}"))
}

/// A protobuf field that holds bytes.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let length = [contents.len() as u8 | 0x80, (contents.len() >> 7) as u8];
    [&[number << 3 | 2][..], &length, &contents].concat()
}

/// `y = test.Scale(x, factor = 3)` and `next = total + y`, on `f32[n]`.
fn onnx_model() -> Vec<u8> {
    let text = |number, text: &str| field(number, &[text.as_bytes()]);
    let vector = field(2, &[&field(1, &[&[8, 1], &field(2, &[&field(1, &[&text(2, "n")])])])]);
    let port = |number, name| field(number, &[&text(1, name), &vector]);
    // Field 3 is the integer, and field 20 says so.
    let factor = field(5, &[&text(1, "factor"), &[24, 3, 0xa0, 1, 2]]);
    let scale =
        field(1, &[&text(1, "x"), &text(2, "y"), &text(4, "Scale"), &text(7, "test"), &factor]);
    let add = field(1, &[&text(1, "total"), &text(1, "y"), &text(2, "next"), &text(4, "Add")]);
    let graph = field(
        7,
        &[&scale, &add, &port(11, "x"), &port(11, "total"), &port(12, "y"), &port(12, "next")],
    );
    let opsets = [field(8, &[&[16, 17]]), field(8, &[&text(1, "test"), &[16, 1]])].concat();
    [vec![8, 8], graph, opsets, field(14, &[&text(1, "author"), &text(2, "nobody")])].concat()
}

#[test]
fn the_whole_interface_works_from_c() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.onnx"), onnx_model()).unwrap();
    assert_eq!(run(folder.path(), "capi/tests/capi/interface.c", "", false), "passed\n");
    if all_tools() {
        shell(
            folder.path(),
            "c++ -x c++ -pedantic -Wall -Wextra -Werror -fsyntax-only include/tensorkiln.h",
        );
    }
    let header = fs::read_to_string(folder.path().join("include/tensorkiln.h")).unwrap();
    let exported = shell(folder.path(), "nm -D --defined-only -j lib/libtensorkiln_c.so");
    let test = [include_str!("expect.h"), include_str!("interface.c"), include_str!("language.c")]
        .concat();
    for name in exported.lines().filter(|name| name.starts_with("tk_")) {
        assert!(
            header.contains(&format!("{name}(")) && test.contains(&format!("{name}(")),
            "{name}"
        );
    }
}

#[test]
fn the_example_runs_with_each_library() {
    for statically in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let said =
            run(folder.path(), "examples/c/jit.c", "\"$ROOT/examples/c/xor.graph\"", statically);
        assert_eq!(said, "input: [batch, 2]\n0 xor 0 = 0\n0 xor 1 = 1\n1 xor 0 = 1\n1 xor 1 = 0\n");
    }
}

#[cfg(feature = "language")]
#[test]
fn a_language_model_generates_from_c() {
    let (folder, config) =
        (tempfile::tempdir().unwrap(), serde_json::json!({ "num_hidden_layers": 1 }));
    let dtype = tensorkiln_ir::DType::F32;
    tiny::Tiny::new("llama", config).write_folder(&folder.path().join("model"), dtype, 1);
    assert_eq!(run(folder.path(), "capi/tests/capi/language.c", "", false), "passed\n");
}
