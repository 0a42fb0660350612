//! Tensors as text, in NumPy's layout.

use std::fmt::{self, Formatter};

use tensorkiln_ir::Array;

use super::{Kind, Tensor};

/// A tensor with more elements than this shows only the edges of each axis.
const SHOWN_ELEMENTS: usize = 200;
const EDGE: usize = 3;

/// The elements, which are computed for it. A precision, as in `{:.2}`, applies to floats.
///
/// ```
/// let x = tensorkiln::Tensor::from([[1.0f32, 2.0], [3.0, 4.5]]);
/// assert_eq!(x.to_string(), "[[1.0, 2.0],\n [3.0, 4.5]]");
/// assert_eq!(format!("{x:?}"), "Tensor(f32[2, 2], [[1.0, 2.0], [3.0, 4.5]])");
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.to_array() {
            Ok(array) => write_axis(f, &array, 0, 0, true),
            Err(error) => write!(f, "<{error}>"),
        }
    }
}

/// The type and the elements on one line. A traced tensor shows only its type, so that debugging
/// does not make a function Eager.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Kind::Traced(traced) = &*self.0 {
            return write!(f, "Tensor({}, traced)", traced.ty);
        }
        match self.to_array() {
            Ok(array) => {
                write!(f, "Tensor({}, ", array.ty())?;
                write_axis(f, &array, 0, 0, false)?;
                f.write_str(")")
            }
            Err(error) => write!(f, "Tensor(<{error}>)"),
        }
    }
}

/// Writes the block at row-major position `block` among those that start at `axis`.
fn write_axis(
    f: &mut Formatter<'_>,
    array: &Array,
    axis: usize,
    block: usize,
    lines: bool,
) -> fmt::Result {
    let Some(&size) = array.shape().get(axis) else {
        return match (array.get(block), f.precision()) {
            (element, Some(digits)) if array.dtype().is_float() => {
                write!(f, "{:.digits$}", element.to_f64())
            }
            (element, _) => write!(f, "{element}"),
        };
    };
    if array.is_empty() {
        return f.write_str("[]");
    }
    let separator = match lines && axis + 1 < array.shape().len() {
        true => format!(",\n{}", " ".repeat(axis + 1)),
        false => ", ".to_owned(),
    };
    let skipped =
        if array.len() > SHOWN_ELEMENTS && size > 2 * EDGE { EDGE..size - EDGE } else { 0..0 };
    f.write_str("[")?;
    for position in (0..skipped.start).chain(skipped.end..size) {
        if position > 0 {
            f.write_str(&separator)?;
        }
        if position > 0 && position == skipped.end {
            write!(f, "...{separator}")?;
        }
        write_axis(f, array, axis + 1, block * size + position, lines)?;
    }
    f.write_str("]")
}
