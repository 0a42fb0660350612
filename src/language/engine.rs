//! A compiled decoder, which any number of key-value caches share, and those caches.

use memmap2::MmapMut;
use tensorkiln_driver::Compiled;
use tensorkiln_driver::runtime::{CallOptions, Input, Timing};
use tensorkiln_import::decoder::{Checkpoint, Inference, Mode, NodeList, inference_graph};
use tensorkiln_ir::program::Call;
use tensorkiln_ir::{DType, Graph, ensure};

use super::{LanguageOptions, check_cancel};
use crate::{CancelToken, Error, Result};

/// The most tokens of one call. Each call reads all weights, which favours long blocks; its
/// attention also computes the masked half of its own block, which favours short ones.
const BLOCK: usize = 128;

/// Told each call of a kernel, and its time.
pub type Record<'a> = dyn FnMut(&Call, Timing) + 'a;

pub(super) struct Engine {
    /// It takes any number of tokens. A single one goes through it too, so that its logits are
    /// those that it would get among others.
    program: Compiled,
    /// For a node list that gives decode other nodes than prefill.
    decode: Option<Compiled>,
    /// Of each layer's keys and values: `[heads, positions, head_dim]`.
    shapes: Vec<Vec<usize>>,
    pub(super) all_logits: bool,
    pub(super) context: usize,
    pub(super) vocabulary: usize,
}

/// Each layer's keys and values. Pages take memory only once they are written.
pub(super) struct Cache(Vec<MmapMut>);

fn cache_shapes(graph: &Graph) -> Vec<Vec<usize>> {
    let caches = graph.states.iter().map(|state| &graph[graph.inputs[state.input].value]);
    caches.filter_map(|cache| cache.ty.fixed_shape()).collect()
}

impl Engine {
    pub(super) fn new(
        list: &NodeList,
        checkpoint: &Checkpoint,
        context: usize,
        options: &LanguageOptions,
    ) -> Result<Self> {
        let all_logits = options.all_logits;
        let graph =
            |mode| inference_graph(list, Some(checkpoint), Inference { mode, context, all_logits });
        let prefill = graph(Mode::Prefill)?;
        let decode = list.decodes_differently()?.then(|| graph(Mode::Decode)).transpose()?;
        let shapes = cache_shapes(&prefill);
        ensure!(
            decode.iter().all(|decode| cache_shapes(decode) == shapes),
            "prefill and decode cannot share a cache: their attention nodes differ"
        );
        let options =
            tensorkiln_driver::Options { batch_invariant: true, ..options.compile.for_driver()? };
        let compile = |graph: &Graph| {
            graph.verify().and_then(|()| tensorkiln_driver::compile(graph, &options))
        };
        Ok(Self {
            program: compile(&prefill)?,
            decode: decode.as_ref().map(compile).transpose()?,
            shapes,
            all_logits,
            context,
            vocabulary: list.config.vocab_size,
        })
    }

    pub(super) fn empty_cache(&self) -> Result<Cache> {
        let allocate = |shape: &Vec<usize>| {
            let bytes = shape.iter().product::<usize>() * size_of::<f32>();
            let memory = MmapMut::map_anon(bytes).map_err(|cause| {
                Error::new(format!("cannot allocate a cache for {} tokens: {cause}", self.context))
            })?;
            // The first token would otherwise take a huge page for each head.
            #[cfg(target_os = "linux")]
            let _ = memory.advise(memmap2::Advice::NoHugePage);
            Ok(memory)
        };
        self.shapes.iter().map(allocate).collect::<Result<_>>().map(Cache)
    }

    /// A cache with the first `tokens` positions of `cache`.
    pub(super) fn copy_cache(&self, cache: &Cache, tokens: usize) -> Result<Cache> {
        let mut copy = self.empty_cache()?;
        for ((to, from), shape) in copy.0.iter_mut().zip(&cache.0).zip(&self.shapes) {
            let [head, used] = [shape[1], tokens].map(|it| it * shape[2] * size_of::<f32>());
            for (to, from) in to.chunks_mut(head).zip(from.chunks(head)) {
                to[..used].copy_from_slice(&from[..used]);
            }
        }
        Ok(copy)
    }

    pub(super) fn check_known(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary;
        for &token in tokens {
            let known = (token as usize) < vocabulary;
            ensure!(known, "token {token} is not among the model's {vocabulary} tokens");
        }
        Ok(())
    }

    /// Whether `tokens` can follow so many others.
    pub(super) fn check_fit(&self, position: usize, tokens: &[u32]) -> Result<()> {
        let (total, context) = (position + tokens.len(), self.context);
        ensure!(total <= context, "{total} tokens do not fit the context, which holds {context}");
        self.check_known(tokens)
    }

    /// Puts `tokens` into `cache` from `position` on, and gives their logits: a row for each, or
    /// for the last. Earlier positions are left as they are, also on failure.
    pub(super) fn run(
        &self,
        cache: &mut Cache,
        position: usize,
        tokens: &[u32],
        mut record: Option<&mut Record>,
    ) -> Result<Vec<f32>> {
        self.check_fit(position, tokens)?;
        // Also with nothing to feed, as for the first token of an answer.
        check_cancel()?;
        let rows = if self.all_logits { tokens.len() } else { tokens.len().min(1) };
        let mut logits = vec![0.0; rows * self.vocabulary];
        // Equal blocks, so that none is left with too few rows for its tiles.
        let size = tokens.len().div_ceil(tokens.len().div_ceil(BLOCK).max(1)).max(1);
        for (block, done) in tokens.chunks(size).zip((0..).step_by(size)) {
            let rows = if self.all_logits { done..done + block.len() } else { 0..1 };
            let logits = &mut logits[rows.start * self.vocabulary..rows.end * self.vocabulary];
            self.run_block(cache, position + done, block, logits, record.as_deref_mut())?;
        }
        Ok(logits)
    }

    fn run_block(
        &self,
        cache: &mut Cache,
        position: usize,
        block: &[u32],
        logits: &mut [f32],
        record: Option<&mut Record>,
    ) -> Result<()> {
        let tokens: Vec<i64> = block.iter().map(|&token| token.into()).collect();
        let (position, count) = ((position as i64).to_ne_bytes(), [block.len()]);
        let mut inputs = vec![
            Input::new(DType::I64, &count, bytemuck::cast_slice(&tokens)),
            Input::new(DType::I64, &[], &position),
        ];
        let mut outputs = vec![bytemuck::cast_slice_mut(logits)];
        for (shape, memory) in self.shapes.iter().zip(&mut cache.0) {
            inputs.push(Input::in_place(DType::F32, shape));
            outputs.push(memory);
        }
        let program = self.decode.as_ref().filter(|_| block.len() == 1).unwrap_or(&self.program);
        let calls = if record.is_some() { program.metadata().calls() } else { Vec::new() };
        let mut times = vec![Timing::default(); calls.len()];
        let token = CancelToken::current();
        let options = CallOptions {
            cancel: token.as_ref().map(CancelToken::flag),
            times: record.is_some().then_some(&mut times),
            ..CallOptions::default()
        };
        program.prepare(inputs)?.run_into(outputs, options)?;
        check_cancel()?;
        if let Some(record) = record {
            calls.into_iter().zip(times).for_each(|(call, time)| record(call, time));
        }
        Ok(())
    }
}
