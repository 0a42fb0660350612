//! The flags of `generate` that say how tokens are chosen.

use std::path::PathBuf;

use crate::Result;
use crate::language::Sampling;
use clap::Args;

use crate::cli::chat::read;

#[derive(Args)]
#[command(next_help_heading = "Sampling (the model's own settings go before the defaults)")]
pub struct SamplingFlags {
    /// Stop after this many tokens [default: at a stop token, or the end of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Stop at this text, and leave it out
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// 0 always takes the likeliest token [default: 0.7]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw from this many of the likeliest tokens; 0 is all [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens whose probabilities add up to this [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw from the tokens that have this share of the likeliest one's probability [default: 0]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Makes tokens that are in the context less likely [default: 1]
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
    /// Is subtracted from the logit of each token that the answer has [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Is subtracted from a token's logit for each time that the answer has it [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Add to a token's logit; -inf forbids the token
    #[arg(long, value_name = "ID=X", value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Answer with JSON that fits the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parts = text.split_once('=').and_then(|(id, bias)| id.parse().ok().zip(bias.parse().ok()));
    parts.ok_or("expected a token's number and a bias, as in 42=-1.5")
}

impl SamplingFlags {
    pub fn sampling(&self, seed: Option<u64>) -> Result<Sampling> {
        let mut sampling = seed.into_iter().fold(Sampling::new(), Sampling::seed);
        macro_rules! set {
            ($($name:ident)*) => {
                $(sampling = self.$name.into_iter().fold(sampling, Sampling::$name);)*
            };
        }
        set!(max_tokens temperature top_k top_p min_p);
        set!(repetition_penalty presence_penalty frequency_penalty);
        sampling = self.stop.iter().fold(sampling, Sampling::stop_text);
        sampling = self.logit_bias.iter().fold(sampling, |it, &(id, bias)| it.logit_bias(id, bias));
        self.json_schema.iter().try_fold(sampling, |it, path| it.json_schema(&read(path)?))
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.json_schema.iter()
    }
}
