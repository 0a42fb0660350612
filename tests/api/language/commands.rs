use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tensorkiln::Tensor;
use tensorkiln_ir::DType;

use super::tiny::{Tiny, VOCABULARY};

/// A folder that holds a tiny checkpoint in `model`.
pub fn folder() -> TempDir {
    let folder = tempdir().unwrap();
    Tiny::new("llama", json!({})).write_folder(&folder.path().join("model"), DType::F32, 2);
    folder
}

/// The program, in `folder` and with no way to any hub.
pub fn program(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorkiln"));
    command.args(line.split(' ')).current_dir(folder).env("HF_HOME", folder.join("home"));
    command.env("HF_HUB_OFFLINE", "1");
    for name in ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"] {
        command.env_remove(name);
    }
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command
}

#[track_caller]
pub fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn run(folder: &TempDir, line: &str) -> Value {
    serde_json::from_str(&printed(program(folder.path(), line).output().unwrap())).unwrap()
}

#[track_caller]
pub fn assert_fails(output: Output, words: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains(words), "{message}");
}

#[test]
fn generate_prints_text_or_json_and_writes_the_logits() {
    let (folder, line) = (folder(), "generate model --prompt abcd --temperature 0 --max-tokens 5");
    let report = run(&folder, &format!("{line} --json --logits out.npy"));
    assert_eq!(report["prompt_ids"], json!([257, 100]));
    assert!(report["decode_tokens_per_s"].as_f64() > Some(0.0));
    let logits = Tensor::load_all(folder.path().join("out.npy")).unwrap().remove(0).1;
    assert_eq!(logits.shape().unwrap(), [6, VOCABULARY]);
    let likeliest = |row: &[f32]| (0..VOCABULARY).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let chosen: Vec<_> =
        logits.to_vec::<f32>().unwrap().chunks(VOCABULARY).skip(1).map(likeliest).collect();
    assert_eq!(report["ids"], json!(chosen));
    let text = printed(program(folder.path(), line).output().unwrap());
    assert_eq!(text.trim_end(), report["text"].as_str().unwrap().trim_end());

    let full = program(folder.path(), &format!("{line} --context 3")).output().unwrap();
    assert!(String::from_utf8_lossy(&full.stderr).contains("context of 3 tokens is full"));
}

#[test]
fn an_edited_node_list_runs_on_the_models_weights() {
    let folder = folder();
    let mut list = run(&folder, "inspect model --emit nodes --mode decode");
    assert_eq!(list["lowering"]["mode"], "decode");
    let logits = |list: Option<&Value>| {
        list.inspect(|list| fs::write(folder.path().join("list.json"), list.to_string()).unwrap());
        let flag = if list.is_some() { " --ir list.json" } else { "" };
        run(
            &folder,
            &format!(
                "generate model --chat a --seed 0 --max-tokens 1 --json --logits out.npy{flag}"
            ),
        );
        fs::read(folder.path().join("out.npy")).unwrap()
    };
    assert_eq!(logits(Some(&list)), logits(None));
    assert_eq!(run(&folder, "inspect list.json --emit nodes"), list);
    list["nodes"].as_array_mut().unwrap().remove(2);
    assert_ne!(logits(Some(&list)), logits(None));
}

#[test]
fn inspect_shows_each_mode_and_bench_times_both() {
    let folder = folder();
    let shown = |line: &str| printed(program(folder.path(), line).output().unwrap());
    assert!(shown("inspect model").contains("rmsnorm: 4"));
    assert!(shown("inspect model/config.json --mode backward --emit graph").contains("d_wq.1"));
    assert!(
        shown("inspect model --mode backward --emit sequence").contains("attention of layer 1")
    );
    assert!(shown("inspect model --dim tokens=7 --emit graph").contains("i64[7]"));
    let report = run(&folder, "bench model --prefill 9 --decode 4 --seconds 0 --profile --json");
    assert!(report["prefill_tokens_per_s"].as_f64() > Some(0.0));
    assert!(report["profile"]["decode"][0]["function"].is_string());
}

#[test]
fn text_varies_unless_there_is_a_seed() {
    let (folder, line) = (folder(), "generate model --prompt a --temperature 9 --top-k 0 --json");
    let ids = |flags: &str| [(); 4].map(|()| run(&folder, &format!("{line}{flags}"))["ids"].take());
    let (free, seeded) = (ids(""), ids(" --seed 5"));
    assert!(free.iter().any(|ids| *ids != free[0]) && seeded.iter().all(|ids| *ids == seeded[0]));
}

#[cfg(unix)]
#[test]
fn a_closed_pipe_ends_the_answer() {
    let folder = folder();
    for flag in ["", " --json"] {
        let line = format!("generate model --prompt a --temperature 0 --logits out.npy{flag}");
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        printed(program(folder.path(), &line).stdout(writer).output().unwrap());
        let logits = Tensor::load_all(folder.path().join("out.npy")).unwrap().remove(0).1;
        assert_eq!(logits.shape().unwrap(), [1, VOCABULARY]);
    }
}

#[test]
fn an_extension_may_be_in_capitals() {
    let folder = folder();
    let nodes = run(&folder, "inspect model --emit nodes");
    fs::write(folder.path().join("NODES.JSON"), nodes.to_string()).unwrap();
    assert_eq!(run(&folder, "inspect NODES.JSON --emit nodes"), nodes);
}

#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_earlier_logits() {
    let folder = folder();
    fs::write(folder.path().join("out.npy"), "earlier").unwrap();
    let command =
        program(folder.path(), "generate model --prompt a --max-tokens 3 --logits out.npy");
    assert_fails(crate::on_a_full_disk(&command), "cannot write out.npy");
    assert_eq!(fs::read(folder.path().join("out.npy")).unwrap(), b"earlier");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn logits_do_not_replace_a_file_of_the_model() {
    let folder = folder();
    for file in ["model-1-of-2.safetensors", "config.json", "tokenizer.json"] {
        let line = format!("generate model --prompt a --max-tokens 1 --logits model/{file}");
        assert_fails(program(folder.path(), &line).output().unwrap(), "own inputs");
    }
}

#[test]
fn a_prompt_comes_from_a_file_or_from_stdin() {
    let folder = folder();
    fs::write(folder.path().join("a.txt"), "\u{feff}x\r\ny\r\n").unwrap();
    let line = |flags: &str| format!("generate model --max-tokens 1 --json{flags}");
    let ids = |flags: &str| {
        let input = fs::File::open(folder.path().join("a.txt")).unwrap();
        let output = program(folder.path(), &line(flags)).stdin(input).output().unwrap();
        serde_json::from_str::<Value>(&printed(output)).unwrap()["prompt_ids"].take()
    };
    for flags in ["", " --prompt-file a.txt", " --prompt-file -"] {
        assert_eq!(ids(flags), json!([120, 10, 121]));
    }
    assert_eq!(ids(" --chat-file a.txt"), ids(" --chat x\ny"));
    assert_eq!(ids(" --system z"), ids(" --system z --chat x\ny"));
    assert_fails(program(folder.path(), &line("")).output().unwrap(), "there is no prompt");
    let over_the_prompt = line(" --prompt-file a.txt --logits a.txt");
    assert_fails(program(folder.path(), &over_the_prompt).output().unwrap(), "own inputs");
}

#[test]
fn sampling_flags_reach_the_answer() {
    let folder = folder();
    fs::write(folder.path().join("schema.json"), r#"{"const": [1]}"#).unwrap();
    let text =
        |flags| run(&folder, &format!("generate model --prompt a --json {flags}"))["text"].take();
    assert_eq!(text("--json-schema schema.json"), "[1]");
    let biased = "--logit-bias 120=900 --logit-bias 121=750 --frequency-penalty 100 --stop yx";
    assert_eq!(text(biased), "xx");
}

#[cfg(target_os = "linux")]
#[test]
fn a_terminal_gets_a_chat_that_remembers_its_turns() {
    use std::io::Write;
    use std::os::fd::{FromRawFd, OwnedFd};
    use std::ptr::{null, null_mut};

    let (mut keyboard, mut terminal) = (0, 0);
    // SAFETY: only the two numbers are written, and each is then a descriptor that nothing owns.
    #[allow(unsafe_code)]
    let [keyboard, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut keyboard, &mut terminal, null_mut(), null(), null()), 0);
        [keyboard, terminal].map(|number| OwnedFd::from_raw_fd(number))
    };
    let (folder, mut keyboard) = (folder(), fs::File::from(keyboard));
    keyboard.write_all(b"p\n\nq\nr\n\x04").unwrap();
    let line = "generate model --max-tokens 1 --logit-bias 120=900 --json";
    let output = program(folder.path(), line).stdin(terminal).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("forgets the oldest turns"));
    let prompts = Vec::from_iter(printed(output).lines().map(|line| {
        let report: Value = serde_json::from_str(line).unwrap();
        let ids = report["prompt_ids"].as_array().unwrap().iter();
        String::from_iter(ids.filter_map(|id| u8::try_from(id.as_u64()?).ok().map(char::from)))
    }));
    assert_eq!(prompts, ["user:p", "user:passistant:xuser:q", "user:qassistant:xuser:r"]);
}
