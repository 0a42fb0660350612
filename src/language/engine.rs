//! Runs a decoder's two programs, prefill and decode, over the key-value cache that they share.

use memmap2::MmapMut;
use tensorkiln_driver::Compiled;
use tensorkiln_driver::runtime::{CallOptions, Input, Timing};
use tensorkiln_import::decoder::{Checkpoint, Inference, Mode, NodeList, inference_graph};
use tensorkiln_ir::program::Call;
use tensorkiln_ir::{DType, ensure};

use super::{LanguageOptions, check_cancel};
use crate::{CancelToken, Error, Result};

/// The most tokens of one prefill call. Each call reads all weights, which favours long blocks;
/// its attention also computes the masked half of its own block, which favours short ones.
const BLOCK: usize = 128;

/// One layer's keys or values. Its pages take memory only once they are written.
struct Cache {
    shape: Vec<usize>,
    memory: MmapMut,
}

/// Told each call of a kernel, and its time.
pub type Record<'a> = dyn FnMut(&Call, Timing) + 'a;

pub struct Engine {
    prefill: Compiled,
    decode: Compiled,
    caches: Vec<Cache>,
    all_logits: bool,
    pub(super) context: usize,
    pub(super) vocabulary: usize,
    /// The tokens whose keys and values the caches hold.
    pub(super) history: Vec<u32>,
    pub(super) logits: Vec<f32>,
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
        let graphs = [graph(Mode::Prefill)?, graph(Mode::Decode)?];
        let [shapes, decode_shapes] = graphs.each_ref().map(|graph| {
            let caches = graph.states.iter().map(|state| &graph[graph.inputs[state.input].value]);
            caches.filter_map(|cache| cache.ty.fixed_shape()).collect::<Vec<_>>()
        });
        ensure!(
            shapes == decode_shapes,
            "prefill and decode cannot share a cache: their attention nodes differ"
        );
        let cache = |shape: Vec<usize>| {
            let bytes = shape.iter().product::<usize>() * size_of::<f32>();
            let memory = MmapMut::map_anon(bytes).map_err(|cause| {
                Error::new(format!("cannot allocate a cache for {context} tokens: {cause}"))
            })?;
            Ok(Cache { shape, memory })
        };
        let options = options.compile.for_driver()?;
        let compile = |graph: &tensorkiln_ir::Graph| {
            graph.verify().and_then(|()| tensorkiln_driver::compile(graph, &options))
        };
        Ok(Self {
            caches: shapes.into_iter().map(cache).collect::<Result<_>>()?,
            prefill: compile(&graphs[0])?,
            decode: compile(&graphs[1])?,
            all_logits,
            context,
            vocabulary: list.config.vocab_size,
            history: Vec::new(),
            logits: Vec::new(),
        })
    }

    /// Forgets all but the first `count` tokens.
    pub(super) fn truncate(&mut self, count: usize) {
        self.history.truncate(count);
        self.logits.truncate(if self.all_logits { count * self.vocabulary } else { 0 });
    }

    /// The logits that follow the last token fed.
    pub(super) fn last_logits(&self) -> &[f32] {
        &self.logits[self.logits.len().saturating_sub(self.vocabulary)..]
    }

    pub(super) fn check_known(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary;
        for &token in tokens {
            let known = (token as usize) < vocabulary;
            ensure!(known, "token {token} is not among the model's {vocabulary} tokens");
        }
        Ok(())
    }

    pub(super) fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.feed_recording(tokens, None)
    }

    pub(crate) fn feed_recording(
        &mut self,
        tokens: &[u32],
        mut record: Option<&mut Record>,
    ) -> Result<()> {
        let (total, context) = (self.history.len() + tokens.len(), self.context);
        ensure!(total <= context, "{total} tokens do not fit the context, which holds {context}");
        self.check_known(tokens)?;
        // Also with nothing to feed, as for the first token of an answer.
        check_cancel()?;
        // Equal blocks, so that none is left with too few rows for its tiles.
        let size = tokens.len().div_ceil(tokens.len().div_ceil(BLOCK).max(1));
        let fed =
            tokens.chunks(size.max(1)).try_for_each(|block| self.run(block, record.as_deref_mut()));
        fed.inspect_err(|_| self.truncate(total - tokens.len()))
    }

    fn run(&mut self, block: &[u32], record: Option<&mut Record>) -> Result<()> {
        let (position, count) = (self.history.len(), [block.len()]);
        let rows = if self.all_logits { position..position + block.len() } else { 0..1 };
        self.logits.resize(rows.end * self.vocabulary, 0.0);
        let logits = bytemuck::cast_slice_mut(&mut self.logits[rows.start * self.vocabulary..]);
        let tokens: Vec<i64> = block.iter().map(|&token| token.into()).collect();
        let position = (position as i64).to_ne_bytes();
        let mut inputs = vec![
            Input::new(DType::I64, &count, bytemuck::cast_slice(&tokens)),
            Input::new(DType::I64, &[], &position),
        ];
        let mut outputs = vec![logits];
        for Cache { shape, memory } in &mut self.caches {
            inputs.push(Input::in_place(DType::F32, shape));
            outputs.push(memory);
        }
        let program = if block.len() == 1 { &self.decode } else { &self.prefill };
        let calls = if record.is_some() { program.program().calls() } else { Vec::new() };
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
        self.history.extend(block);
        Ok(())
    }
}
