//! Counting n-grams of integer tokens.

use tensorkiln_ir::graph::{Reduction, Window};
use tensorkiln_ir::limits::MAX_FOLDED_ELEMENTS;
use tensorkiln_ir::{Array, DType, Dim, Result, Value, bail, ensure};
use tensorkiln_ops::Builder;

use super::indexing::zeros;
use super::{Operator, one};
use crate::onnx::formula::of;
use crate::onnx::node::{Node, shape_of};

pub(super) const OPERATORS: &[Operator] =
    &[one("TfIdfVectorizer", tf_idf).note("Integer tokens only")];

/// How often each row of `grams` occurs in each row of `tokens`, with its tokens `gap` apart.
fn occurrences(b: &mut Builder, tokens: Value, grams: Value, gap: usize) -> Result<Value> {
    let window = Window { taps: b.size(grams, 1)?, stride: 1, dilation: gap };
    let (length, reach) = (b.size(tokens, 1)?, window.span() - 1);
    // The padding lets a short row have windows; those that reach into it are not counted.
    let padded = b.pad(tokens, 1, &Dim::ZERO, &reach, 0)?;
    let windows = b.windows(padded, 1, window).and_then(|windows| b.unsqueeze(windows, 2))?;
    let equal =
        b.eq(windows, grams).and_then(|equal| b.reduce(Reduction::Min, equal, &[3], false))?;
    let starts = b.iota(&length).and_then(|starts| b.unsqueeze(starts, 1))?;
    let found = (of(equal) & of(starts).lt(length - reach)).cast(DType::F32).build(b)?;
    b.sum(found, &[1], false)
}

fn tf_idf(b: &mut Builder, node: &Node) -> Result<Value> {
    let input = b.as_indices(node.input(0)?)?;
    let tokens = b.with_rank(input, 2)?;
    let ([batch, _], pool) = (shape_of(b, tokens)?, node.required_ints("pool_int64s")?);
    let (starts, places) =
        (node.required_ints("ngram_counts")?, node.required_ints("ngram_indexes")?);
    let lengths = node.count("min_gram_length", None)?..=node.count("max_gram_length", None)?;
    let (skips, limit) = (node.required_int("max_skip_count")?, MAX_FOLDED_ELEMENTS);
    ensure!(
        (0..limit as i64).contains(&skips) && starts.len() <= limit,
        "n-grams are limited to {limit} tokens and skips"
    );
    let size = Dim::from(places.iter().copied().max().unwrap_or(-1)) + 1;
    let (mut counts, mut rest) = (zeros(b, DType::F32, &[batch, size.clone()])?, places);
    for (length, &start) in (1..).zip(starts) {
        let end = starts.get(length).map_or(pool.len(), |&end| end as usize);
        let grams = pool.get(start as usize..end).filter(|grams| grams.len() % length == 0);
        let Some((grams, (own, later))) =
            grams.and_then(|g| Some((g, rest.split_at_checked(g.len() / length)?)))
        else {
            bail!("ngram_counts and ngram_indexes do not fit the pool");
        };
        rest = later;
        if lengths.contains(&length) && !own.is_empty() {
            let grams = b.constant(Array::from_vec(grams.to_vec(), &[own.len(), length])?)?;
            let own = b.constant(Array::vector(own.to_vec()))?;
            for gap in 1..=if length == 1 { 1 } else { skips as usize + 1 } {
                let found = occurrences(b, tokens, grams, gap)?;
                counts = b.put(counts, own, found, 1, Some(Reduction::Sum))?;
            }
        }
    }
    let weights = match node.floats("weights")? {
        Some(weights) => of(b.constant(Array::vector(weights.to_vec()))?),
        None => of(1.0),
    };
    let result = match node.choice("mode", &["TF", "IDF", "TFIDF"])? {
        "TF" => counts,
        "IDF" => (of(counts).min(1.0) * weights).build(b)?,
        _ => (of(counts) * weights).build(b)?,
    };
    if b.rank(input) == 1 { b.reshape(result, &[size]) } else { Ok(result) }
}
