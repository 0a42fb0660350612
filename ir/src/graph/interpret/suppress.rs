//! Greedy suppression of overlapping boxes.

use crate::{Array, DType, Result, Scalar};

/// The intersection over the union. A NaN in either box reaches it through that box's area.
fn overlap(a: &[f32], b: &[f32]) -> f32 {
    let side = |at: usize| a[at + 1].min(b[at + 1]) - a[at].max(b[at]);
    let [height, width] = [0, 2].map(side).map(|side| if side < 0.0 { 0.0 } else { side });
    let [first, second] = [a, b].map(|it| (it[1] - it[0]) * (it[3] - it[2]));
    height * width / (first + second - height * width)
}

pub(super) fn suppress(
    boxes: &Array,
    groups: &Array,
    threshold: &Array,
    most: &Array,
) -> Result<Array> {
    let (boxes, groups) = (boxes.to_vec::<f32>()?, groups.to_vec::<i64>()?);
    let (threshold, most) = (threshold.to_vec::<f32>()?[0], most.to_vec::<i64>()?[0]);
    let (mut kept, mut flags) = (Vec::new(), Vec::new());
    for (at, own) in boxes.chunks(4).enumerate() {
        if at > 0 && groups[at] != groups[at - 1] {
            kept.clear();
        }
        let stands =
            (kept.len() as i64) < most && !kept.iter().any(|&it| overlap(own, it) > threshold);
        kept.extend(stands.then_some(own));
        flags.push(Scalar::from_bits(DType::Bool, stands.into()));
    }
    Ok(Array::from_fn(DType::Bool, vec![flags.len()], |at| flags[at]))
}
