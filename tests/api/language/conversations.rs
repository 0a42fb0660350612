//! Several conversations with one model.

use serde_json::json;
use tensorkiln::CancelToken;
use tensorkiln::language::{Conversation, LanguageModel};

use super::models::open;
use super::tiny::Tiny;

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
    super::models::assert_close(conversation.logits(), earlier.logits(), 1e-5);
    conversation.rewind(0).unwrap();
    assert!(conversation.logits().is_empty());
}
