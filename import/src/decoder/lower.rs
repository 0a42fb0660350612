//! Lowers a node list for one mode, as the format does: it picks the nodes and places the buffers.

use serde_json::Map;
use tensorkiln_ir::{Result, ensure};

use super::list::{INFERENCE_ONLY, Lowering, MemoryPlan, Placement, Role};
use super::{Buffer, Mode, Node, NodeList, WeightType, backward};

/// The format aligns each buffer, and each padded row, to this many bytes.
pub(super) const ALIGNMENT: usize = 64;

const ARENAS: [&str; 3] = ["weights", "activations", "grads"];

impl NodeList {
    /// The mode that the list was lowered for, if it was.
    pub fn mode(&self) -> Option<Mode> {
        self.lowering.as_ref().map(|lowering| lowering.mode)
    }

    /// The list for `mode`. One that is already lowered for it stays as it is.
    pub fn lower(&self, mode: Mode) -> Result<Self> {
        if self.mode() == Some(mode) {
            return Ok(self.clone());
        }
        let mut list = self.for_mode(mode)?;
        list.nodes = match mode {
            Mode::Backward => backward::nodes(&list)?,
            _ => (list.enabled_nodes(mode)?.into_iter())
                .map(|(_, node)| Node { flags: node.flags | INFERENCE_ONLY, ..node.clone() })
                .collect(),
        };
        let context = list.config.context_window;
        let tokens = if mode == Mode::Decode { 1 } else { context };
        for dimension in list.dimensions.iter_mut().filter(|it| it.name == "tokens") {
            dimension.value = tokens;
        }
        list.lowering = Some(Lowering {
            mode,
            training: mode == Mode::Backward,
            tokens,
            base_context_window: (mode == Mode::Decode).then_some(context),
            other: Map::new(),
        });
        list.resolve_shapes()?;
        list.memory_plan = Some(list.plan_memory(mode)?);
        Ok(list)
    }

    /// Whether a node or a buffer is for one of prefill and decode alone.
    pub fn decodes_differently(&self) -> Result<bool> {
        let enabled = |mode| -> Result<(Vec<usize>, Vec<bool>)> {
            let list = self.for_mode(mode)?;
            let buffers = list.buffers.iter().map(|buffer| list.is_enabled(buffer, mode));
            let nodes = list.enabled_nodes(mode)?.into_iter().map(|(position, _)| position);
            Ok((nodes.collect(), buffers.collect::<Result<_>>()?))
        };
        Ok(enabled(Mode::Prefill)? != enabled(Mode::Decode)?)
    }

    /// The forward list from which the nodes of `mode` are picked.
    pub(super) fn for_mode(&self, mode: Mode) -> Result<Self> {
        self.check()?;
        let mut list = self.clone();
        match self.mode() {
            Some(Mode::Backward) => {
                ensure!(mode == Mode::Backward, "a backward list has no nodes for {mode}");
                list.nodes = Self::standard(&self.hyperparameters()?)?.nodes;
                list.check()?;
                let kinds = |nodes: &[Node]| -> Vec<_> {
                    let kind = |node: &Node| (node.layer, node.op.clone(), node.bindings.clone());
                    nodes.iter().map(kind).collect()
                };
                ensure!(
                    kinds(&backward::nodes(&list)?) == kinds(&self.nodes),
                    "gradients are derived from forward nodes, and this backward list is not that \
                     of a standard decoder: give its forward list"
                );
            }
            // Lowering set this flag on every node, so it no longer tells them apart.
            Some(_) => list.nodes.iter_mut().for_each(|node| node.flags &= !INFERENCE_ONLY),
            None => {}
        }
        Ok(list)
    }

    fn padded_shape(&self, buffer: &Buffer) -> Result<Vec<usize>> {
        let sizes = buffer
            .shape
            .iter()
            .map(|axis| Ok(self.dimension(&axis.dim)?.saturating_mul(axis.mult) / axis.div.max(1)));
        sizes.collect()
    }

    pub(super) fn resolve_shapes(&mut self) -> Result<()> {
        for position in 0..self.buffers.len() {
            let shape = self.padded_shape(&self.buffers[position])?;
            self.buffers[position].resolved_shape = Some(shape);
        }
        Ok(())
    }

    fn plan_memory(&self, mode: Mode) -> Result<MemoryPlan> {
        let mut totals = [0usize; ARENAS.len()];
        let mut buffers = Vec::new();
        for buffer in &self.buffers {
            let arena = match buffer.role {
                Role::Weight => 0,
                Role::Grad => 2,
                _ => 1,
            };
            let enabled = self.is_enabled(buffer, mode)?;
            let (mut offset_bytes, mut size_bytes) = (0, 0);
            if enabled && buffer.alias_of.is_none() {
                let count = self.padded_shape(buffer)?.into_iter().fold(1, usize::saturating_mul);
                size_bytes = bytes(buffer.dtype, count);
                offset_bytes = totals[arena];
                let padded = size_bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT);
                totals[arena] = offset_bytes.saturating_add(padded);
            }
            let (name, arena) = (buffer.name.clone(), ARENAS[arena].to_owned());
            let other = Map::new();
            buffers.push(Placement { name, arena, offset_bytes, size_bytes, enabled, other });
        }
        for (position, buffer) in self.buffers.iter().enumerate() {
            let target = &self.resolve(&buffer.name)?.name;
            let shared = buffers.iter().find(|placed| placed.name == *target).cloned();
            if let Some(shared) = shared.filter(|_| buffers[position].enabled) {
                buffers[position] = Placement { name: buffer.name.clone(), ..shared };
            }
        }
        let totals = ARENAS.iter().zip(totals).map(|(&arena, total)| (arena.into(), total.into()));
        let (total_bytes, other) = (totals.collect(), Map::new());
        Ok(MemoryPlan { alignment_bytes: ALIGNMENT, total_bytes, buffers, other })
    }
}

fn bytes(dtype: WeightType, count: usize) -> usize {
    let encoding = match dtype {
        WeightType::Fp32 => return count.saturating_mul(4),
        WeightType::Bf16 | WeightType::Fp16 => return count.saturating_mul(2),
        WeightType::Blocks(encoding) => encoding,
    };
    count.div_ceil(encoding.block_len()).saturating_mul(encoding.block_bytes())
}
