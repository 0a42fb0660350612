//! The attention node, and the key-value cache that it extends.

use tensorkiln_ir::limits::SUM_ALIGNMENT;
use tensorkiln_ir::{DType, Dim, Result, TensorType, Value, ensure};

use super::Node;
use super::forward::{Cache, Forward};

impl Forward<'_> {
    /// Keys or values as `[heads, positions, head_dim]`, from position `first` to the call's last.
    fn with_history(&mut self, x: Value, what: &str, first: &Dim) -> Result<Value> {
        let (tokens, head_dim) = (self.b.size(x, 0)?, self.model.head_dim);
        let heads = self.width(x) / head_dim;
        let x = self.b.reshape(x, &[tokens.clone(), heads.into(), head_dim.into()])?;
        let new = self.b.transpose(x, 0, 1)?;
        let Some(Cache { position, capacity }) = &self.cache else { return Ok(new) };
        let (input, name) =
            (self.b.graph().inputs.len(), format!("{what}.{}", self.caches.len() / 2));
        let old = self.b.input(&name, TensorType::new(self.dtype, [heads, *capacity, head_dim]))?;
        let all = self.b.update_slice(old, new, &[Dim::ZERO, position.clone(), Dim::ZERO])?;
        self.caches.push((input, all));
        self.b.narrow(all, 1, first, position + tokens - first)
    }

    /// The query heads that share a key head are rows of one product, so keys are read once.
    pub(super) fn attention(&mut self, node: &Node) -> Result<()> {
        let (q, k, v) = (self.heads(node, "q")?, self.heads(node, "k")?, self.heads(node, "v")?);
        let [q_width, k_width, v_width] = [q, k, v].map(|x| self.width(x));
        ensure!(
            k_width == v_width && q_width.is_multiple_of(k_width),
            "queries of {q_width} values do not go with keys of {k_width} and values of {v_width}"
        );
        let window = node.window.filter(|&window| {
            window < self.cache.as_ref().map_or(self.model.context, |cache| cache.capacity)
        });
        // Aligned, so that sums over keys have the same bits wherever a call starts.
        let first = window.zip(self.cache.as_ref()).map_or(Dim::ZERO, |(window, cache)| {
            (&cache.position + 1 - window).maximum(0).floor_div(SUM_ALIGNMENT) * SUM_ALIGNMENT
        });
        let keys = self.with_history(k, "keys", &first)?;
        let values = self.with_history(v, "values", &first)?;
        let (tokens, head_dim) = (self.b.size(q, 0)?, self.model.head_dim);
        let scale = self.model.additions.attention_scale;
        let skipped = self.cache.as_ref().map_or(Dim::ZERO, |cache| &cache.position - &first);
        let b = &mut self.b;
        let (heads, seen) = (b.size(keys, 0)?, b.size(keys, 1)?);
        let (group, head) = (Dim::from(q_width / k_width), Dim::from(head_dim));

        let q = b.mul(q, scale.unwrap_or((head_dim as f64).sqrt().recip()))?;
        let q = b.reshape(q, &[tokens.clone(), heads.clone(), group.clone(), head.clone()])?;
        let q = b.transpose(q, 0, 1)?;
        let q = b.reshape(q, &[heads.clone(), &tokens * &group, head.clone()])?;
        let keys = b.transpose(keys, 1, 2)?;
        let mut scores = b.matmul(q, keys)?;
        if tokens != 1 || window.is_some() {
            let (own, skipped) = (b.iota(&tokens)?, b.size_value(&skipped, DType::I64)?);
            let own = b.add(own, skipped)?;
            // Positions fit 32 bits, which doubles the lanes of the comparison.
            let (own, other) = (b.unsqueeze(own, 1)?, b.iota(&seen)?);
            let (own, other) = (b.cast(own, DType::I32)?, b.cast(other, DType::I32)?);
            let own = b.broadcast_to(own, &[tokens.clone(), group.clone()])?;
            let own = b.reshape(own, &[&tokens * &group, Dim::ONE])?;
            let mut visible = b.le(other, own)?;
            if let Some(window) = window {
                let last_hidden = b.sub(own, window as i64)?;
                let near = b.lt(last_hidden, other)?;
                visible = b.and(visible, near)?;
            }
            scores = b.select(visible, scores, f64::NEG_INFINITY)?;
        }
        let shares = b.softmax(scores, 2)?;
        let mixed = b.matmul(shares, values)?;
        let mixed = b.reshape(mixed, &[heads, tokens.clone(), group, head])?;
        let mixed = b.transpose(mixed, 0, 1)?;
        let mixed = b.reshape(mixed, &[tokens, q_width.into()])?;
        self.write(node.required("attn_out")?, mixed)
    }
}
