//! Sentence similarity with MiniLM, or any BERT encoder for lower-case text.
//!
//!     cargo run --release --example similarity -- model.onnx vocab.txt "A cat naps." "A kitten sleeps."
//!
//! The model is loaded as a graph, and called from inside `jit`, so that it is compiled as one
//! function with the pooling and the cosines.

use std::collections::HashMap;

use tensorkiln::{CompiledFunction, DType, Error, Graph, Result, Tensor, try_jit};

/// WordPiece, for unaccented text. A real program would use the `tokenizers` crate.
fn tokenize(sentence: &str, vocabulary: &HashMap<&str, i64>) -> Result<Vec<i64>> {
    let special = |name| {
        vocabulary
            .get(name)
            .copied()
            .ok_or_else(|| Error::new(format!("the vocabulary has no {name}")))
    };
    let spaced = |letter: char| {
        if letter.is_ascii_punctuation() { format!(" {letter} ") } else { letter.into() }
    };
    let mut ids = vec![special("[CLS]")?];
    for word in String::from_iter(sentence.to_lowercase().chars().map(spaced)).split_whitespace() {
        let mut start = 0;
        while start < word.len() {
            let prefix = if start == 0 { "" } else { "##" };
            let piece =
                |end| Some((end, *vocabulary.get(&*format!("{prefix}{}", word.get(start..end)?))?));
            let (end, id) = (start + 1..=word.len())
                .rev()
                .find_map(piece)
                .unwrap_or((word.len(), special("[UNK]")?));
            ids.push(id);
            start = end;
        }
    }
    ids.push(special("[SEP]")?);
    Ok(ids)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, vocabulary, sentences @ ..] = &arguments[..] else {
        return Err(Error::new("usage: similarity MODEL.onnx VOCAB.txt SENTENCE..."));
    };
    let vocabulary = std::fs::read_to_string(vocabulary)?;
    let vocabulary = vocabulary.lines().zip(0..).collect();
    let mut rows = sentences
        .iter()
        .map(|sentence| tokenize(sentence, &vocabulary))
        .collect::<Result<Vec<_>>>()?;
    let length = rows.iter().map(Vec::len).max().unwrap_or(0);
    rows.iter_mut().for_each(|row| row.resize(length, 0));

    let encoder = CompiledFunction::from_graph(Graph::load(model)?)?;
    let similarities = try_jit(move |ids: &Tensor| {
        let mask = ids.ne(0).cast(DType::I64);
        let inputs = encoder.inputs().iter().map(|port| match port.name() {
            "input_ids" => ids.clone(),
            "attention_mask" => mask.clone(),
            _ => ids.zeros_like(),
        });
        let tokens = encoder.call(&Vec::from_iter(inputs))?.remove(0);
        let sums = (tokens * mask.cast(DType::F32).unsqueeze(-1)).sum(1);
        let directions = &sums / sums.square().sum_keepdim(-1).sqrt();
        Ok(directions.matmul(&directions.t()))
    });
    println!("{:.2}", similarities.call(&Tensor::from_vec(rows.concat(), &[rows.len(), length])?)?);
    Ok(())
}
