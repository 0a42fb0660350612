//! The pre-tokenizers of byte-level BPE that a GGUF file can name: how each cuts a text into words.

use tensorkiln_ir::bail;

use crate::Result;

pub(super) struct PreTokenizer {
    /// The values of `tokenizer.ggml.pre` that stand for it.
    names: &'static str,
    /// Each step cuts out the matches of a pattern, which is given as its alternatives.
    pub(super) steps: &'static [&'static [&'static str]],
    /// Whether the text is first composed, as Unicode's NFC.
    pub(super) composes: bool,
    /// Whether a word that is in the vocabulary is that token, whatever the merges would give.
    pub(super) ignores_merges: bool,
    /// Whether a text gets the start token, unless the file says.
    pub(super) adds_start: bool,
}

const LINES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
const MARKS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const MARKS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";
/// Han and Hangul, and every script between them and U+0800.
const EASTERN: &str = r"[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+";

/// Words that end where a capital follows a small letter, and then have `$end`.
macro_rules! cased_words {
    ($end:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?(?:[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"|[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)",
            $end
        )
    };
}

const fn row(names: &'static str, steps: &'static [&'static [&'static str]]) -> PreTokenizer {
    PreTokenizer { names, steps, composes: false, ignores_merges: false, adds_start: false }
}

const TABLE: &[PreTokenizer] = &[
    row("default", &[&[r"[\p{P}$+<=>^~|]+"], &[GPT2], &[r"\p{N}+"], &["[0-9]{3}"]]),
    row("gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo trillion", &[&[GPT2, r"\s+"]]),
    row("smollm starcoder refact command-r minerva-7b", &[&[DIGIT], &[GPT2, r"\s+"]]),
    PreTokenizer {
        ignores_merges: true,
        adds_start: true,
        ..row("llama-bpe llama3 llama-v3 falcon3 midm-2.0", &[&[WORDS, THREE_DIGITS, MARKS, LINES]])
    },
    row("dbrx smaug-bpe", &[&[WORDS, THREE_DIGITS, MARKS, LINES]]),
    PreTokenizer {
        composes: true,
        ..row("qwen2 deepseek-r1-qwen", &[&[WORDS, DIGIT, MARKS, LINES]])
    },
    row("megrez kormo stablelm2", &[&[WORDS, DIGIT, MARKS, LINES]]),
    row("seed-coder", &[&[WORDS, DIGIT, r" ?[^\s\p{L}\p{N}]+", LINES]]),
    PreTokenizer {
        ignores_merges: true,
        adds_start: true,
        ..row("tekken pixtral", &[&[cased_words!(""), DIGIT, MARKS_AND_SLASHES, LINES]])
    },
    row(
        "gpt-4o llama4",
        &[&[cased_words!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?"), THREE_DIGITS, MARKS_AND_SLASHES, LINES]],
    ),
    row("deepseek-coder", &[&[r"[\r\n]"], &[r"\s?\p{L}+"], &[r"\s?\p{P}+"], &[EASTERN], &[DIGIT]]),
    row(
        "deepseek-llm",
        &[
            &[r"[\r\n]"],
            // Cased letters, but for Georgian's small ones and those of mathematics.
            &[r"\s?[\p{Lu}\p{Ll}\p{Lt}--[\u{10d0}-\u{10ff}\u{1d400}-\u{1d7ff}]]+"],
            &[r"\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+"],
            &[r"\s+$"],
            &[EASTERN],
            &[r"\p{N}+"],
        ],
    ),
    row("poro-chat bloom gpt3-finnish", &[&[BLOOM]]),
    row("viking", &[&[BLOOM], &[DIGIT]]),
];

impl PreTokenizer {
    /// The one that a file calls `name`.
    pub(super) fn named(name: &str) -> Result<&'static Self> {
        match TABLE.iter().find(|row| row.names.split(' ').any(|own| own == name)) {
            Some(row) => Ok(row),
            None => {
                let names = Vec::from_iter(TABLE.iter().flat_map(|row| row.names.split(' ')));
                bail!(
                    Unsupported,
                    "its pre-tokenizer {name:?} is not supported: {} are",
                    names.join(", ")
                )
            }
        }
    }
}
