//! `tensorkiln generate`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{ArgGroup, Args};
use serde_json::json;
use tensorkiln::language::{End, LanguageModel, LanguageOptions, Message, Sampling};
use tensorkiln::{Result, internal};
use tensorkiln_driver::Staging;
use tensorkiln_import::tensors::npy;
use tensorkiln_ir::Array;

use crate::decoder;
use crate::flags::Flags;
use crate::terminal::{print, print_line, print_while_read, tell};

/// Continue a prompt, or answer a message, with a language model
#[derive(Args)]
#[command(group(ArgGroup::new("text").required(true).args(["prompt", "chat"])))]
pub struct Generate {
    /// A Hugging Face folder, a GGUF file, or a hub name: OWNER/MODEL or OWNER/MODEL/FILE.gguf
    model: PathBuf,
    /// Text to continue; special tokens in it count, and a missing start token is added
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A user's message, which is put in the model's chat template
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    chat: Option<String>,
    /// The system message that goes before --chat
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt", allow_hyphen_values = true)]
    system: Option<String>,
    /// Stop after this many tokens [default: at a stop token, or the end of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value = "0.7")]
    temperature: f32,
    /// Draw from this many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "K", default_value = "40")]
    top_k: usize,
    /// Draw from the likeliest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", default_value = "0.95")]
    top_p: f32,
    /// Makes tokens that are in the context less likely [default: the model's own, or 1]
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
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
}

impl Generate {
    pub fn execute(&self, flags: &Flags) -> Result<()> {
        let mut options =
            LanguageOptions::new().compile(flags.options()).all_logits(self.logits.is_some());
        options = self.context.into_iter().fold(options, LanguageOptions::context);
        options = self.ir.iter().fold(options, LanguageOptions::node_list);
        let mut model = decoder::open(&self.model, flags, &options)?;
        let staging = Staging::sparing(internal::files_of(&model));
        // Now, so that a refusal does not cost a long answer.
        self.logits.iter().try_for_each(|path| staging.target(path).map(drop))?;
        let prompt = match &self.prompt {
            Some(text) => model.encode(text)?,
            None => {
                let turns = self
                    .system
                    .iter()
                    .map(Message::system)
                    .chain(self.chat.iter().map(Message::user));
                model.encode_chat(&turns.collect::<Vec<_>>())?
            }
        };
        let sampling = Sampling::new()
            .temperature(self.temperature)
            .top_k(self.top_k)
            .top_p(self.top_p)
            .max_tokens(self.max_tokens.unwrap_or(usize::MAX));
        let sampling = flags.seed.into_iter().fold(sampling, Sampling::seed);
        let sampling =
            self.repetition_penalty.into_iter().fold(sampling, Sampling::repetition_penalty);

        let start = Instant::now();
        let mut tokens = model.generate(&prompt, &sampling)?;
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
        let Some(path) = &self.logits else { return Ok(()) };
        write_logits(&model, path, staging)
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
