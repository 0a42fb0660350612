//! Chooses layouts: each convolution becomes a product over channels-last data.
//!
//! The general form is a matrix product whose left side is a view of the padded input, so nothing
//! is copied for it. Depthwise and Winograd convolutions become tiled nodes of their own.

use tensorkiln_ir::graph::{Conv, Tiled, Window};
use tensorkiln_ir::{Cpu, DType, Dim, Graph, Op, Result, Value};

use super::rewriter::{Rewriter, rewrite};
use super::{narrow, pack, winograd};

/// With `strict`, Winograd's method is not used.
pub fn choose_layouts(graph: &Graph, cpu: &Cpu, strict: bool) -> Result<Graph> {
    rewrite(graph, &|body| choose_layouts(body, cpu, strict), &mut |new, old, operands| {
        new.sinks_permutations = true;
        let (Op::Conv(conv), &[x, filter]) = (&graph[old].op, operands) else { return Ok(None) };
        new.sinks_permutations = false;
        let spatial = conv.windows.len();
        let mut x = new.permute(x, [0].into_iter().chain(2..2 + spatial).chain([1]))?;
        let mut filter = filter;
        if conv.accumulator.is_float() {
            (x, filter) = (new.cast(x, conv.accumulator)?, new.cast(filter, conv.accumulator)?);
        }
        let mut shape = graph.shape(old).to_vec();
        shape[1..].rotate_left(1);
        let result = if is_depthwise(new, cpu, conv, filter) {
            depthwise(new, conv, x, filter)?
        } else if let Some(tile) =
            winograd::choose(new, cpu, conv, filter, &shape).filter(|_| !strict)
        {
            winograd::convolve(new, cpu, conv, tile, x, filter)?
        } else if let Some(taps) = narrow::choose(new, cpu, conv, filter) {
            narrow::convolve(new, cpu, conv, taps, [x, filter], &shape)?
        } else {
            as_product(new, cpu, conv, x, filter, &shape)?
        };
        let result = new.reshape(result, shape)?;
        new.convolved.insert(result);
        new.sinks_permutations = true;
        new.permute(result, [0, spatial + 1].into_iter().chain(1..=spatial)).map(Some)
    })
}

/// Whether each group has one channel, or so few that a product would leave lanes idle.
fn is_depthwise(new: &Rewriter, cpu: &Cpu, conv: &Conv, filter: Value) -> bool {
    let shape = new.graph[filter].ty.fixed_shape();
    let Some(&[outputs, members, _] | &[outputs, members, _, _]) = shape.as_deref() else {
        return false;
    };
    let small = members.is_power_of_two() && members < cpu.isa.lanes();
    conv.accumulator == DType::F32 && small && outputs == conv.groups * members && conv.groups >= 4
}

fn depthwise(new: &mut Rewriter, conv: &Conv, mut x: Value, filter: Value) -> Result<Value> {
    let mut conv = conv.clone();
    if conv.windows.len() == 1 {
        conv.windows.insert(0, Window { taps: Dim::ONE, stride: 1, dilation: 1 });
        conv.padding.insert(0, (Dim::ZERO, Dim::ZERO));
        let mut shape = new.shape(x);
        shape.insert(1, Dim::ONE);
        x = new.reshape(x, shape)?;
    }
    let [rows, columns] = [0, 1].map(|axis| conv.windows[axis].taps.clone());
    let [channels, members] = [0, 1].map(|axis| new.graph.shape(filter)[axis].clone());
    let filter = new.reshape(filter, [channels, members, rows, columns])?;
    let filter = new.permute(filter, [2, 3, 1, 0])?;
    new.emit(Op::Tiled(Tiled::Depthwise(conv)), &[x, filter])
}

/// Gives `[pixels, outputs]`, where `shape` is the channels-last shape of the result.
pub fn as_product(
    new: &mut Rewriter,
    cpu: &Cpu,
    conv: &Conv,
    mut x: Value,
    mut filter: Value,
    shape: &[Dim],
) -> Result<Value> {
    let spatial = conv.windows.len();
    let groups = Dim::from(conv.groups);
    let mut channels = new.graph.shape(filter)[1].clone();
    let outputs = new.graph.shape(filter)[0].floor_div(&groups);
    let mut grouped = new.shape(x);
    grouped.splice(spatial + 1.., [groups.clone(), channels.clone()]);
    x = new.reshape(x, grouped)?;
    for (axis, (before, after)) in conv.padding.iter().enumerate() {
        x = new.pad_with_zeros(x, axis + 1, before.clone(), after.clone())?;
    }
    // An integer tile reads whole words. Converting here spares a copy of every window.
    let words = pack::integer_words(&new.graph, cpu, [x, filter], conv.accumulator);
    if let Some(words) = words.filter(|_| pack::is_tiled(&outputs)) {
        let missing = channels.round_up(words.depth()) - &channels;
        x = new.pad_with_zeros(x, spatial + 2, Dim::ZERO, missing.clone())?;
        filter = new.pad_with_zeros(filter, 1, Dim::ZERO, missing.clone())?;
        channels = channels + missing;
        if words.depth() == 2 {
            x = new.cast(x, DType::I16)?;
        }
    }
    let source = crate::weights::before_reshapes(&new.graph, x);
    if new.graph[source].op.is_view() && !new.is_constant(x) {
        x = new.emit(Op::Contiguous, &[x])?;
    }
    for (axis, window) in conv.windows.iter().enumerate().rev() {
        x = new.emit(Op::Windows { axis: axis + 1, window: window.clone() }, &[x])?;
    }
    // From [n, (position, tap).., group, channel] to [group, n, position.., tap.., channel].
    let (positions, taps) = ((0..spatial).map(|a| 2 * a + 1), (0..spatial).map(|a| 2 * a + 2));
    let order = [2 * spatial + 1, 0].into_iter().chain(positions).chain(taps);
    x = new.permute(x, order.chain([2 * spatial + 2]))?;
    let pixels = Dim::product(&shape[..=spatial]);
    let taps = Dim::product(conv.windows.iter().map(|window| &window.taps));
    x = new.reshape(x, [groups.clone(), pixels, &taps * &channels])?;
    filter =
        new.reshape(filter, [groups.clone(), outputs.clone(), channels.clone(), taps.clone()])?;
    filter = new.permute(filter, [0, 3, 2, 1])?;
    filter = new.reshape(filter, [groups, taps * channels, outputs])?;
    let product = new.emit(Op::MatMul { accumulator: conv.accumulator }, &[x, filter])?;
    new.permute(product, [1, 0, 2])
}
