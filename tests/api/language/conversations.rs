//! Several conversations with one model.

use serde_json::json;
use tensorkiln::language::{Conversation, LanguageModel, LanguageOptions};
use tensorkiln::{Backend, CancelToken, Options};
use tensorkiln_import::decoder::Storage;
use tensorkiln_ir::{DType, Encoding};

use super::models::open;
use super::tiny::{Tiny, VOCABULARY};

fn fed(model: &LanguageModel, tokens: &[u32]) -> Conversation {
    let mut conversation = model.conversation().unwrap();
    conversation.feed(tokens).unwrap();
    conversation
}

#[test]
fn forks_go_their_own_ways_on_any_threads_and_outlive_the_model() {
    let (_folder, model) = open(&Tiny::new("llama", json!({})));
    let start = fed(&model, &[1, 2, 3]);
    let wanted = [4, 5, 6, 7].map(|last| fed(&model, &[1, 2, 3, last, 8]).logits().to_vec());
    drop(model);
    let threads = [4, 5, 6, 7].map(|last| {
        let mut fork = start.fork().unwrap();
        assert_eq!(fork.logits(), start.logits());
        std::thread::spawn(move || {
            fork.feed(&[last, 8]).unwrap();
            fork.logits().to_vec()
        })
    });
    assert_eq!(threads.map(|thread| thread.join().unwrap()), wanted);
    assert_eq!(start.tokens(), [1, 2, 3]);
}

#[test]
fn rewinding_brings_back_earlier_logits_and_a_failure_changes_nothing() {
    let (_folder, model) = open(&Tiny::new("llama", json!({})));
    let (mut conversation, earlier) = (fed(&model, &[1, 2, 3, 4, 5]), fed(&model, &[1, 2, 3]));
    let (before, token) = (conversation.logits().to_vec(), CancelToken::new());
    token.cancel();
    assert!(token.scope(|| conversation.feed(&[6]).is_err() && conversation.rewind(2).is_err()));
    assert!(crate::failure(conversation.rewind(6)).contains("the context has 5"));
    assert!(crate::failure(conversation.feed(&[6, 999])).contains("token 999"));
    assert_eq!((conversation.tokens().len(), conversation.logits()), (5, &before[..]));
    conversation.rewind(3).unwrap();
    assert_eq!(conversation.tokens(), earlier.tokens());
    assert_eq!(conversation.logits(), earlier.logits());
    conversation.rewind(0).unwrap();
    assert!(conversation.logits().is_empty());
}

#[test]
fn logits_have_the_same_bits_however_tokens_are_batched() {
    // Longer than a call's block and a sum's, and a window that starts inside one of those.
    let prompt = Vec::from_iter((0..420).map(|at| at * 7 % 256));
    let (float, half) = (Storage::Plain(DType::F32), Storage::Plain(DType::F16));
    for (architecture, mut changes, storage, backend) in [
        ("llama", json!({ "num_key_value_heads": 4 }), float, Backend::Cranelift),
        (
            "phi3",
            json!({ "sliding_window": 150 }),
            Storage::Blocks(Encoding::Q8_0),
            Backend::Cranelift,
        ),
        (
            "gemma3_text",
            json!({ "sliding_window": 40 }),
            Storage::Blocks(Encoding::Q5_1),
            Backend::Llvm,
        ),
        ("qwen3", json!({ "head_dim": 4, "hidden_size": 44 }), half, Backend::Cranelift128),
    ] {
        changes["max_position_embeddings"] = prompt.len().into();
        let folder = tempfile::tempdir().unwrap();
        let path = Tiny { gguf_scale: 1.001, ..Tiny::new(architecture, changes) }
            .write_gguf(&folder.path().join("a.gguf"), storage);
        let backend = if backend.is_available() { backend } else { Backend::Cranelift };
        let mut first: Option<Vec<f32>> = None;
        for all_logits in [true, false] {
            let options = LanguageOptions::new().compile(Options::new().backend(backend));
            let model = LanguageModel::open_with(&path, &options.all_logits(all_logits)).unwrap();
            let wanted = first.get_or_insert_with(|| fed(&model, &prompt).logits().to_vec());
            for size in [1, 3, 67] {
                let mut conversation = model.conversation().unwrap();
                for part in prompt.chunks(size) {
                    conversation.feed(part).unwrap();
                    let (end, got) = (conversation.tokens().len(), conversation.logits());
                    let [got, wanted] =
                        [got, &wanted[..end * VOCABULARY]].map(|it| it.last_chunk::<VOCABULARY>());
                    assert!(
                        got == wanted,
                        "{architecture}, {size} at a time, at {end}, {all_logits}"
                    );
                }
            }
        }
    }
}
