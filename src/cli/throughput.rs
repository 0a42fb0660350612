//! `tensorkiln bench` for a language model: tokens per second in prefill and in decode.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::language::{LanguageModel, LanguageOptions};
use crate::{Result, internal};
use clap::Args;
use serde_json::json;

use crate::cli::decoder;
use crate::cli::flags::Flags;
use crate::cli::profile::{Row, middle, print_rows};
use crate::cli::terminal::{print_line, with_progress};

const PREFILL: usize = 256;
const DECODE: usize = 64;

#[derive(Args)]
pub struct Throughput {
    /// For a language model, the seeded prompt tokens to time [default: 256]
    #[arg(long, value_name = "N", conflicts_with_all = ["inputs", "files"])]
    prefill: Option<NonZeroUsize>,
    /// For a language model, the tokens to generate from an empty context [default: 64]
    #[arg(long, value_name = "N", conflicts_with_all = ["inputs", "files"])]
    decode: Option<NonZeroUsize>,
}

/// Feeds some tokens to a model.
type Feed<'a> = dyn FnMut(&mut LanguageModel, &[u32]) -> Result<()> + 'a;

impl Throughput {
    pub fn is_asked(&self) -> bool {
        self.prefill.or(self.decode).is_some()
    }

    pub fn execute(
        &self,
        path: &Path,
        flags: &Flags,
        seconds: Duration,
        profile: bool,
        json: bool,
    ) -> Result<()> {
        let longest =
            self.prefill.max(self.decode).map(usize::from).filter(|&count| count > PREFILL);
        let options = longest.into_iter().fold(LanguageOptions::new(), LanguageOptions::context);
        let mut model = decoder::open(path, flags, &options.clone().compile(flags.options()))?;
        let count = |given: Option<NonZeroUsize>, usual: usize| {
            given.map_or(usual.min(model.context()), usize::from)
        };
        let (prefill, decode) = (count(self.prefill, PREFILL), count(self.decode, DECODE));
        let seeded = |at: u64| {
            (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % model.vocabulary_size() as u64
        };
        let prompt: Vec<u32> = (1..=prefill as u64).map(|at| seeded(at) as u32).collect();
        let run = |model: &mut LanguageModel, decodes: bool, feed: &mut Feed| {
            model.reset();
            feed(model, if decodes { &prompt[..1] } else { &prompt })?;
            (1..if decodes { decode } else { 0 }).try_for_each(|_| {
                let next = likeliest(model.logits());
                feed(model, &[next])
            })
        };
        let mut rate = |decodes: bool, tokens: usize| -> Result<f64> {
            run(&mut model, decodes, &mut LanguageModel::feed)?;
            let (begun, mut rates) = (Instant::now(), Vec::new());
            while rates.is_empty() || begun.elapsed() < seconds {
                let start = Instant::now();
                run(&mut model, decodes, &mut LanguageModel::feed)?;
                rates.push(tokens as f64 / start.elapsed().as_secs_f64());
            }
            Ok(middle(rates))
        };
        let rates = with_progress("timing", || {
            Result::<_>::Ok([rate(false, prefill)?, rate(true, decode)?])
        })?;

        let mut report =
            json!({ "prefill_tokens_per_s": rates[0], "decode_tokens_per_s": rates[1] });
        if profile {
            let mut model =
                decoder::open(path, flags, &options.compile(internal::profiled(flags.options())))?;
            for (decodes, name) in [(false, "prefill"), (true, "decode")] {
                let mut rows = Vec::new();
                run(&mut model, decodes, &mut LanguageModel::feed)?;
                run(&mut model, decodes, &mut |model, tokens| add_times(model, tokens, &mut rows))?;
                if json {
                    report["profile"][name] = json!(rows);
                } else {
                    print_line(format_args!("{name}, over all its tokens and layers"))?;
                    print_rows(&rows)?;
                }
            }
        }
        if json {
            return print_line(report);
        }
        print_line(format_args!(
            "prefill  {:.1} tokens/s, for {prefill} tokens\ndecode   {:.1} tokens/s, for {decode} tokens",
            rates[0], rates[1]
        ))
    }
}

fn likeliest(logits: &[f32]) -> u32 {
    // The greatest of each lane first, since that vectorizes.
    let mut peaks = [f32::NEG_INFINITY; 16];
    for chunk in logits.chunks(peaks.len()) {
        peaks.iter_mut().zip(chunk).for_each(|(peak, &logit)| *peak = peak.max(logit));
    }
    let peak = peaks.into_iter().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().position(|&logit| logit == peak).unwrap_or(0) as u32
}

/// Feeds `tokens`, and adds the time of each call to the row of its function.
fn add_times(model: &mut LanguageModel, tokens: &[u32], rows: &mut Vec<Row>) -> Result<()> {
    internal::feed_timed(model, tokens, &mut |call, timing| {
        let (micros, tasks) = (timing.time.as_secs_f64() * 1e6, timing.tasks);
        match rows.iter_mut().find(|row| row.function == call.func_name) {
            Some(row) => (row.micros, row.tasks) = (row.micros + micros, row.tasks.max(tasks)),
            None => {
                let origins = call.origins.iter().map(ToString::to_string).collect();
                rows.push(Row {
                    function: call.func_name.clone(),
                    micros,
                    tasks,

                    origins,
                    ..Row::default()
                });
            }
        }
    })
}
