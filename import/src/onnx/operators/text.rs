//! Counting n-grams of integer tokens, by walking a trie of the pool from each position.

use std::collections::{BTreeMap, BTreeSet};

use tensorkiln_ir::graph::Reduction;
use tensorkiln_ir::limits::MAX_FOLDED_ELEMENTS;
use tensorkiln_ir::{Array, DType, Dim, Result, Value, bail, ensure};
use tensorkiln_ops::{Builder, of};

use crate::onnx::convert::node::{Node, shape_of};
use crate::onnx::convert::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] =
    &[one("TfIdfVectorizer", tf_idf).note("Integer tokens only")];

/// The position of each of `keys` in `sorted`, which is not empty, or else -1.
fn find(b: &mut Builder, sorted: &[i64], keys: Value) -> Result<Value> {
    let (table, keys) = (b.constant(Array::vector(sorted.to_vec()))?, b.unsqueeze(keys, 0)?);
    let row = b.unsqueeze(table, 0)?;
    let at = (of(b.search_sorted(row, keys)?) - 1).clamp(0, sorted.len() - 1).build(b)?;
    let found = of(b.gather(table, &[at])?).eq(keys).select(at, -1).build(b)?;
    b.squeeze(found, 0)
}

/// Adds to `counts` how often each of `grams` occurs in each row of `tokens`, at its place there.
fn count(
    b: &mut Builder,
    mut counts: Value,
    tokens: Value,
    grams: &[(&[i64], i64)],
    gaps: usize,
) -> Result<Value> {
    let vocabulary = BTreeSet::from_iter(grams.iter().flat_map(|(gram, _)| *gram).copied());
    let vocabulary = Vec::from_iter(vocabulary);
    let number_of = |token: i64| vocabulary.partition_point(|&other| other < token) as i64;
    let ([batch, length], words) = (shape_of(b, tokens)?, find(b, &vocabulary, tokens)?);
    let padded = b.pad(words, 1, &Dim::ZERO, &Dim::ONE, -1)?;
    // A node of the trie has a number within its level. Its key is its parent's number and its word.
    let key = |parent: i64, word: i64| parent * vocabulary.len() as i64 + word;
    let mut walks: Vec<_> =
        grams.iter().map(|&(gram, place)| (gram, place, number_of(gram[0]))).collect();
    let (mut nodes, mut width) = (b.unsqueeze(words, 1)?, vocabulary.len());
    for level in 1.. {
        let ending = walks.iter().filter(|(gram, ..)| gram.len() == level);
        let ending = BTreeMap::from_iter(ending.map(|&(_, place, node)| (node, place)));
        if !ending.is_empty() {
            // The last entry is for node -1.
            let entries = (0..=width as i64).map(|node| ending.get(&node).copied());
            let (places, ones): (Vec<_>, Vec<_>) =
                entries.map(|place| (place.unwrap_or(0), f32::from(place.is_some()))).unzip();
            let mut look_up = |table| b.constant(table).and_then(|table| b.gather(table, &[nodes]));
            let (places, ones) = (look_up(Array::vector(places))?, look_up(Array::vector(ones))?);
            let rows = b.iota_along(&b.shape(nodes), 0)?;
            counts = b.scatter(counts, &[rows, places], ones, Some(Reduction::Sum))?;
        }
        walks.retain(|(gram, ..)| gram.len() > level);
        if walks.is_empty() {
            break;
        }
        walks.iter_mut().for_each(|(gram, _, node)| *node = key(*node, number_of(gram[level])));
        let keys = Vec::from_iter(BTreeSet::from_iter(walks.iter().map(|walk| walk.2)));
        walks
            .iter_mut()
            .for_each(|(.., node)| *node = keys.partition_point(|key| key < node) as i64);
        let shape = [batch.clone(), length.minimum(gaps), length.clone()];
        let (gap, start) = (b.iota_along(&shape[1..], 0)?, b.iota_along(&shape[1..], 1)?);
        let next = ((of(gap) + 1) * level + start).clamp(0, &length).build(b)?;
        let word = of(b.take(padded, next, 1)?);
        let sought = word.lt(0).select(-1, of(nodes) * vocabulary.len() + &word).build(b)?;
        (nodes, width) = (find(b, &keys, sought)?, keys.len());
    }
    Ok(counts)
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
    let (mut counted, mut rest) = (Vec::new(), places);
    for (length, &start) in (1..).zip(starts) {
        let end = starts.get(length).map_or(pool.len(), |&end| end as usize);
        let grams = pool.get(start as usize..end).filter(|grams| grams.len() % length == 0);
        let Some((grams, (own, later))) =
            grams.and_then(|g| Some((g, rest.split_at_checked(g.len() / length)?)))
        else {
            bail!("ngram_counts and ngram_indexes do not fit the pool");
        };
        rest = later;
        if lengths.contains(&length) {
            counted.extend(grams.chunks(length).zip(own.iter().copied()));
        }
    }
    let mut counts = b.zeros(DType::F32, &[batch, size.clone()])?;
    if !counted.is_empty() {
        counts = count(b, counts, tokens, &counted, skips as usize + 1)?;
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
