//! What `generate` is asked: a prompt, a message, or the turns of a chat on a terminal.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use crate::language::{ChatOptions, LanguageModel, Message};
use crate::{Error, Result};
use clap::{ArgGroup, Args};

use crate::cli::terminal::tell;

#[derive(Args)]
#[command(group(ArgGroup::new("text").args(["prompt", "prompt_file", "chat", "chat_file"])))]
#[command(group(
    ArgGroup::new("template")
        .args(["system", "tools", "variables", "answer_start"])
        .multiple(true)
        .conflicts_with_all(["prompt", "prompt_file"])
))]
pub struct PromptFlags {
    /// Text to continue; special tokens in it count, and a missing start token is added
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// As --prompt, from a file, or for - from stdin
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// A user's message, which is put in the model's chat template
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    chat: Option<String>,
    /// As --chat, from a file, or for - from stdin
    #[arg(long, value_name = "FILE")]
    chat_file: Option<PathBuf>,
    /// The system message of a chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Offer the model the tools in this JSON file
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// Give the chat template a variable, as in enable_thinking=false
    #[arg(long = "variable", value_name = "NAME=JSON", value_parser = variable)]
    variables: Vec<(String, String)>,
    /// The start of the model's answer, which it goes on with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    answer_start: Option<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=JSON")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// The text of a file, or for `-` of stdin, without what an editor adds: a byte order mark,
/// carriage returns, and the last line's end.
pub fn read(path: &Path) -> Result<String> {
    let (text, name) = match path == "-" {
        true => (io::read_to_string(io::stdin()), Path::new("stdin")),
        false => (std::fs::read_to_string(path), path),
    };
    let text = text.map_err(|it| Error::new(format!("cannot read {}: {it}", name.display())))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

pub enum Request {
    Prompt(String),
    /// With its one message, or with none if the user will type them.
    Chat(Chat, Option<String>),
}

impl PromptFlags {
    pub fn request(&self) -> Result<Request> {
        let given = |text: &Option<String>, file: &Option<PathBuf>| {
            text.clone().map(Ok).or_else(|| file.as_deref().map(read)).transpose()
        };
        if let Some(prompt) = given(&self.prompt, &self.prompt_file)? {
            return Ok(Request::Prompt(prompt));
        }
        let mut options = ChatOptions::new().continue_last_message(self.answer_start.is_some());
        options = self.tools.iter().try_fold(options, |it, path| it.tools(&read(path)?))?;
        options =
            self.variables.iter().try_fold(options, |it, (name, json)| it.variable(name, json))?;
        let mut message = given(&self.chat, &self.chat_file)?;
        if message.is_none() && !io::stdin().is_terminal() {
            let piped = read(Path::new("-"))?;
            if piped.is_empty() {
                return Err(Error::new(
                    "there is no prompt: give --prompt or --chat, or text on stdin",
                ));
            }
            if self.system.is_none() && options == ChatOptions::new() {
                return Ok(Request::Prompt(piped));
            }
            message = Some(piped);
        }
        let (system, answer_start) = (self.system.clone(), self.answer_start.clone());
        Ok(Request::Chat(Chat { options, system, answer_start, turns: Vec::new() }, message))
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.prompt_file.iter().chain(&self.chat_file).chain(&self.tools)
    }
}

pub struct Chat {
    options: ChatOptions,
    system: Option<String>,
    answer_start: Option<String>,
    /// Each earlier message, with its answer.
    turns: Vec<[Message; 2]>,
}

impl Chat {
    /// The prompt that asks `message` after the earlier turns.
    pub fn encode(&self, model: &LanguageModel, message: &str) -> Result<Vec<u32>> {
        let messages = (self.system.iter().map(Message::system))
            .chain(self.turns.concat())
            .chain([Message::user(message)])
            .chain(self.answer_start.iter().map(Message::assistant));
        model.encode_chat_with(&Vec::from_iter(messages), &self.options)
    }

    /// Has `answer` reply to each line that the user types, until the input ends.
    pub fn hold(
        &mut self,
        model: &mut LanguageModel,
        answer: &dyn Fn(&mut LanguageModel, &[u32]) -> Result<String>,
    ) -> Result<()> {
        // Now, so that a model without a template is refused before anything is typed.
        self.encode(model, "Hello")?;
        tell("Type a message and press Enter. Ctrl-D ends the chat.");
        loop {
            let (_, mut line) = (write!(io::stderr(), "> "), String::new());
            if io::stdin().read_line(&mut line)? == 0 {
                tell("");
                return Ok(());
            }
            let message = line.trim();
            if message.is_empty() {
                continue;
            }
            match self.fit(model, message).and_then(|prompt| answer(model, &prompt)) {
                Ok(text) => {
                    let whole = self.answer_start.clone().unwrap_or_default() + &text;
                    self.turns.push([Message::user(message), Message::assistant(whole)]);
                }
                Err(error) => tell(format_args!("error: {error}")),
            }
        }
    }

    /// As [`Chat::encode`], without the oldest turns if the answer would have too little room.
    fn fit(&mut self, model: &LanguageModel, message: &str) -> Result<Vec<u32>> {
        let (room, before) = (model.context() - model.context() / 4, self.turns.len());
        let mut prompt = self.encode(model, message)?;
        while prompt.len() > room && !self.turns.is_empty() {
            self.turns.remove(0);
            prompt = self.encode(model, message)?;
        }
        if self.turns.len() < before {
            tell("note: the context is nearly full, so the model forgets the oldest turns");
        }
        Ok(prompt)
    }
}
