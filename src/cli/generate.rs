//! `tensorkiln generate`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::language::{End, LanguageModel, LanguageOptions, Sampling};
use crate::{Result, internal};
use clap::Args;
use serde_json::json;
use tensorkiln_driver::Staging;
use tensorkiln_import::tensors::npy;
use tensorkiln_ir::{Array, ensure};

use crate::cli::chat::{PromptFlags, Request};
use crate::cli::decoder;
use crate::cli::flags::Flags;
use crate::cli::sampling::SamplingFlags;
use crate::cli::terminal::{print, print_line, print_while_read, tell};

/// Continue a prompt, answer a message, or hold a chat, with a language model
///
/// With no prompt it reads one from stdin, or on a terminal holds a chat.
#[derive(Args)]
pub struct Generate {
    /// A Hugging Face folder, a GGUF file, or a hub name: OWNER/MODEL or OWNER/MODEL/FILE.gguf
    model: PathBuf,
    #[command(flatten)]
    prompt: PromptFlags,
    /// The most tokens of the prompt and the answer [default: the model's limit, up to 8192]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// Run this node list on the model's weights
    #[arg(long, value_name = "FILE")]
    ir: Option<PathBuf>,
    /// Write an f32 npy with a row for each token fed to the model
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    /// Print one line of JSON at the end, rather than the text as it comes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Generate {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        let (sampling, request) = (self.sampling.sampling(flags.seed)?, self.prompt.request()?);
        let is_typed = matches!(request, Request::Chat(_, None));
        ensure!(!is_typed || self.logits.is_none(), "--logits needs --prompt or --chat");
        let mut options =
            LanguageOptions::new().compile(flags.options()).all_logits(self.logits.is_some());
        options = self.context.into_iter().fold(options, LanguageOptions::context);
        options = self.ir.iter().fold(options, LanguageOptions::node_list);
        let mut model = decoder::open(&self.model, flags, &options)?;
        let own = self.prompt.files().chain(self.sampling.files());
        let sources = Vec::from_iter(internal::files_of(&model).iter().chain(own).cloned());
        let staging = Staging::protecting(&sources);
        // Now, so that a refusal does not cost a long answer.
        self.logits.iter().try_for_each(|path| staging.target(path).map(drop))?;
        let prompt = match request {
            Request::Prompt(text) => model.encode(&text)?,
            Request::Chat(chat, Some(message)) => chat.encode(&model, &message)?,
            Request::Chat(mut chat, None) => {
                return chat
                    .hold(&mut model, &|model, prompt| self.answer(model, prompt, &sampling));
            }
        };
        self.answer(&mut model, &prompt, &sampling)?;
        let Some(path) = &self.logits else { return Ok(()) };
        write_logits(&model, path, staging)
    }

    /// Prints what follows `prompt`, and gives it.
    fn answer(
        &self,
        model: &mut LanguageModel,
        prompt: &[u32],
        sampling: &Sampling,
    ) -> Result<String> {
        let start = Instant::now();
        let mut tokens = model.generate(prompt, sampling)?;
        let (prefill, start) = (start.elapsed(), Instant::now());
        let (mut ids, mut text) = (Vec::new(), String::new());
        for token in tokens.by_ref() {
            let token = token?;
            ids.push(token.id);
            text += &token.text;
            if !print_while_read(harmless(if self.json { "" } else { &token.text }))? {
                break;
            }
        }
        let (decode, end) = (start.elapsed(), tokens.end());

        if self.json {
            let rate = |count: usize, time: Duration| count as f64 / time.as_secs_f64().max(1e-9);
            // The first token comes from the prompt's logits.
            print_line(json!({
                "prompt_ids": prompt, "ids": ids, "text": text,
                "prefill_tokens_per_s": rate(prompt.len(), prefill),
                "decode_tokens_per_s": rate(ids.len().saturating_sub(1), decode),
            }))?;
        } else if !text.ends_with('\n') {
            print("\n")?;
        }
        if end == Some(End::ContextFull) {
            tell(format_args!(
                "note: the text ends because the context of {} tokens is full",
                model.context()
            ));
        }
        Ok(text)
    }
}

/// On a terminal, a model's control characters are shown rather than obeyed.
fn harmless(text: &str) -> String {
    let is_obeyed = |c: char| c.is_control() && !"\n\r\t".contains(c) && io::stdout().is_terminal();
    text.chars()
        .map(|c| if is_obeyed(c) { c.escape_debug().to_string() } else { c.to_string() })
        .collect()
}

fn write_logits(model: &LanguageModel, path: &Path, mut staging: Staging) -> Result<()> {
    let (logits, width) = (model.logits(), model.vocabulary_size());
    let logits = Array::from_vec(logits.to_vec(), &[logits.len() / width, width])?;
    staging.add(path, |out| npy::write(&logits, out))?;
    Ok(staging.commit()?)
}
