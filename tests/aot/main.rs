//! `tensorkiln build`, the examples that use its files, and loading them in Rust.

#![cfg(all(target_os = "linux", target_arch = "x86_64", feature = "cli"))]

#[path = "../../examples/build-script/build.rs"]
mod build_script;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use tensorkiln::{Any, Backend, Build, BuiltModel, EnvFunc, Options, OutputBuffer};
use tensorkiln::{Tensor, TensorType, TensorView, Variable, jit, jit_with};

const TABLE: &str = "0 xor 0 = 0\n0 xor 1 = 1\n1 xor 0 = 1\n1 xor 1 = 0\n";

/// Runs a shell command in `folder`, and gives its status, stdout and stderr.
fn try_shell(folder: &Path, line: &str) -> (i32, String, String) {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    let mut command = Command::new("sh");
    command.env("TK", env!("CARGO_BIN_EXE_tensorkiln")).env("MODEL", examples.join("c/xor.graph"));
    command.env("EXAMPLES", examples).env("THIS_TEST", env::current_exe().unwrap());
    let ran = command.args(["-ec", line]).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (ran.status.code().unwrap(), text(ran.stdout), text(ran.stderr))
}

fn shell(folder: &Path, line: &str) -> String {
    let (status, out, errors) = try_shell(folder, line);
    assert_eq!(status, 0, "{line}: {errors}");
    out
}

#[test]
fn a_c_program_picks_between_two_builds() {
    let folder = tempfile::tempdir().unwrap();
    let shell = |line: &str| shell(folder.path(), line);
    let best = if Backend::Llvm.is_available() { "llvm" } else { "cranelift" };
    shell(&format!(
        r#""$TK" build "$MODEL" --out . --name xor_wide --cpu haswell --embed --backend {best}"#
    ));
    shell(r#""$TK" build "$MODEL" --out . --name xor_plain --cpu x86-64 --embed --shared"#);
    let compile =
        r#"cc -std=c99 -pedantic -Wall -Wextra -Werror -I. "$EXAMPLES/c/pick.c" xor_wide.o"#;
    assert!(
        shell(&format!("{compile} -L. -lxor_plain -lm; LD_LIBRARY_PATH=. ./a.out"))
            .ends_with(TABLE)
    );
    if env::var_os("TENSORKILN_TEST_CROSS").is_some() {
        shell(&format!("{compile} xor_plain.o -lm"));
        assert!(shell("valgrind -q --error-exitcode=9 --leak-check=full ./a.out").ends_with(TABLE));
        assert_eq!(shell("qemu-x86_64 -cpu Haswell ./a.out"), format!("running xor_wide\n{TABLE}"));
        assert_eq!(
            shell("qemu-x86_64 -cpu Nehalem ./a.out"),
            format!("running xor_plain\n{TABLE}")
        );
        shell(
            r#""$TK" build "$MODEL" --out . --target aarch64-unknown-linux-gnu --shared; test -f libnet.so"#,
        );
    }
}

/// Plays Cargo's part, which saves building this crate a second time as a build dependency.
#[test]
fn a_build_script_links_its_model() {
    if env::var_os("TENSORKILN_TEST_AS_BUILD_SCRIPT").is_some() {
        return build_script::main().unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let said = shell(
        folder.path(),
        r#"export OUT_DIR="$PWD" TARGET=x86_64-unknown-linux-gnu CARGO_CFG_TARGET_FEATURE=fxsr,sse,sse2
           TENSORKILN_TEST_AS_BUILD_SCRIPT=1 "$THIS_TEST" a_build_script_links_its_model --nocapture > said
           rustc --edition 2024 -D warnings "$EXAMPLES/build-script/src/main.rs" \
               -L "$(sed -n 's/.*cargo::rustc-link-search=//p' said)" -l "$(sed -n 's/.*cargo::rustc-link-lib=//p' said)"
           ./main"#,
    );
    assert_eq!(said, TABLE);
    assert!(
        fs::read_to_string(folder.path().join("xor.h"))
            .unwrap()
            .contains("with avx512, avx2, sse2")
    );
}

#[test]
fn a_build_scripts_interface_has_names_threads_and_late_sizes() -> tensorkiln::Result<()> {
    #[derive(tensorkiln::Tree)]
    struct Tokens {
        token_ids: Tensor,
        r#type: Tensor,
    }
    if env::var_os("TENSORKILN_TEST_AS_BUILD_SCRIPT").is_some() {
        let table =
            Tensor::from_vec(Vec::from_iter((0..5 * 256).map(|at| (at / 256) as f32)), &[5, 256])?;
        let ones = Tensor::from_vec(vec![1.0f32; 256 * 256], &[256, 256])?;
        let dense = move |tokens: &Tokens| {
            let mask =
                tokens.r#type.cast(tensorkiln::DType::F32).reshape((tokens.r#type.dim(0), 1));
            table.take(0, &tokens.token_ids).matmul(&ones) * mask
        };
        let options = Options::new().symbolic("token_ids", 0, "rows").symbolic("type", 0, "rows");
        let dense = jit_with(dense, options);
        dense.call(&Tokens {
            token_ids: Tensor::from([0i64, 0]),
            r#type: Tensor::from([0i64, 0]),
        })?;
        Build::new("dense").for_cargo(&dense.take_graph()?)?;
        let positives = |x: &Tensor| ((x * 2).compress(0, &x.gt(0)).tile([2]), x.sum_all());
        let positives = jit_with(positives, Options::new().symbolic("input", 0, "length"));
        positives.call(&Tensor::from([1i32, 2]))?;
        return Build::new("positives").for_cargo(&positives.take_graph()?).map(drop);
    }
    let said = shell(
        tempfile::tempdir()?.path(),
        r#"export OUT_DIR="$PWD" TARGET=x86_64-unknown-linux-gnu CARGO_CFG_TARGET_FEATURE=fxsr,sse,sse2
           TENSORKILN_TEST_AS_BUILD_SCRIPT=1 "$THIS_TEST" a_build_scripts_interface >&2
           rustc --edition 2021 -D warnings "$EXAMPLES/../tests/aot/bindings/main.rs" -L . -l static=dense -l static=positives
           ./main"#,
    );
    assert_eq!(said, "passed\n");
    Ok(())
}

#[test]
fn build_says_what_it_did_and_a_failure_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| try_shell(folder.path(), line);
    assert!(run(r#""$TK" build "$MODEL" --out "a folder""#).2.contains("built for this processor"));
    let (_, files, notes) = run(r#""$TK" build "$MODEL" --out . --cpu haswell --dim batch=4"#);
    assert!(files == "./net.o\n./net.h\n./net.params\n" && !notes.contains("note"));
    let header = fs::read_to_string(folder.path().join("net.h")).unwrap();
    assert!(header.contains("f32[4, 2]") && header.contains("#define NET_DIM_COUNT 0"), "{header}");
    assert!(run(r#""$TK" inspect net.params"#).1.ends_with("the checksum holds\n"));

    let contents = || run("ls -A; cksum net.*").1;
    let before = contents();
    for (line, cause) in [
        (r#"CC=false "$TK" build "$MODEL" --out . --shared"#, "failed to make libnet.so"),
        (r#""$TK" build "$MODEL" --out . --cpu toaster"#, "unknown processor"),
        (r#""$TK" build "$MODEL" --out net.o"#, "cannot write net.o"),
        (r#""$TK" build net.h --out ."#, "net.h"),
    ] {
        let (status, _, errors) = run(line);
        assert!(status == 1 && errors.contains(cause) && contents() == before, "{line}: {errors}");
    }
    let (status, _, errors) =
        run(r#"printf x | dd of=net.params bs=1 seek=70 conv=notrunc; "$TK" inspect net.params"#);
    assert!(status == 1 && errors.contains("its checksum is"), "{errors}");
}

#[test]
#[allow(unsafe_code)]
fn a_built_model_calls_env_funcs_and_takes_its_state_as_arguments() {
    let negate = EnvFunc::define("built.negate", |args| Ok((-Tensor::try_from(&args[0])?).into()));
    let negate =
        negate.results(|args| Ok(vec![TensorType::try_from(&args[0])?])).register().unwrap();
    let total = Variable::new("total", Tensor::from([0i32, 0]));
    let function = jit(move |x: &Tensor| {
        total.set(total.get() + x);
        negate.apply(&[Any::from(x * 2)])
    });
    function.call(&Tensor::from([0i32, 0])).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let report = Build::new("net").write(&function.take_graph().unwrap(), &folder).unwrap();

    // SAFETY: the files are this test's own.
    let model = unsafe { BuiltModel::load(&report.files()[0], Options::new()) }.unwrap();
    assert_eq!(model.inputs()[1].to_string(), "total: i32[2]");
    let inputs = [TensorView::new(&[1i32, 2], &[2]), TensorView::new(&[10i32, 20], &[2])];
    let (mut result, mut next) = ([0i32; 2], [0i32; 2]);
    model
        .call_into(&inputs, &mut [OutputBuffer::new(&mut result), OutputBuffer::new(&mut next)])
        .unwrap();
    assert_eq!((result, next), ([-2, -4], [11, 22]));
    assert!(model.call(&inputs[..1]).unwrap_err().to_string().contains("total"));
}
