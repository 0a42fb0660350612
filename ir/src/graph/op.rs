//! The primitives, and exactly what each one means.

use std::sync::Arc;

use super::{Forest, Graph, Recurrence, TensorType};
use crate::{Array, DType, Dim, Encoding, Result, Scalar, Structural, Symbol};

/// An elementwise function of one operand. From `Sqrt` on they take floats only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    /// Logical on bool, bitwise on integers.
    Not,
    Sqrt,
    Floor,
    Ceil,
    /// To the nearest whole number, ties to even.
    Round,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Sigmoid,
    Erf,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
}

/// An elementwise function of two operands of one type. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round towards 0, and give 0 for a divisor of 0.
    Div,
    /// Has the sign of the dividend, as C's `%` and `fmod`. Integers give 0 for a divisor of 0.
    Rem,
    /// NaN if either is. Of two that compare equal, the first.
    Min,
    /// NaN if either is. Of two that compare equal, the first.
    Max,
    /// Floats only, as C's `pow`. A base of 1 or an exponent of 0 gives 1, with any kind of NaN.
    Pow,
    And,
    Or,
    Xor,
    /// The count is read as unsigned; one of the width or more shifts every bit out.
    Shl,
    /// As `Shl`; a signed value fills with its sign.
    Shr,
}

/// A comparison. Only `Ne` holds of a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
}

/// How many values combine into one. On bool, `Min` is "all" and `Max` is "any".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    Product,
    Min,
    Max,
}

impl Reduction {
    /// The result for no values.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::from_i64(dtype, 0),
            Self::Product => Scalar::from_i64(dtype, 1),
            Self::Min => Scalar::highest(dtype),
            Self::Max => Scalar::lowest(dtype),
        }
    }

    /// The function that joins two values.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Product => Binary::Mul,
            Self::Min => Binary::Min,
            Self::Max => Binary::Max,
        }
    }
}

/// A window that slides along one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The elements that it takes.
    pub taps: Dim,
    /// How far it moves from one position to the next; at least 1.
    pub stride: usize,
    /// The distance between its elements; at least 1.
    pub dilation: usize,
}

impl Window {
    /// The distance from its first element to just past its last.
    pub fn span(&self) -> Dim {
        (&self.taps - 1) * self.dilation + 1
    }

    /// How many positions fit an axis of `size`. A guard must keep this from being negative.
    pub fn positions(&self, size: &Dim) -> Dim {
        (size - self.span()).floor_div(self.stride) + 1
    }
}

/// The geometry of a convolution, with one entry for each spatial axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// The filter's window; `taps` repeats the filter's shape.
    pub windows: Vec<Window>,
    /// Zeros before and after the input; never negative.
    pub padding: Vec<(Dim, Dim)>,
    /// Input and output channels split into this many independent groups.
    pub groups: usize,
    /// As for [`Op::MatMul`].
    pub accumulator: DType,
}

impl Conv {
    /// The same convolution with `change` applied to each size in it.
    pub fn map_dims(&self, mut change: impl FnMut(&Dim) -> Dim) -> Self {
        let mut conv = self.clone();
        let taps = conv.windows.iter_mut().map(|window| &mut window.taps);
        let padding = conv.padding.iter_mut().flat_map(|(before, after)| [before, after]);
        taps.chain(padding).for_each(|dim| *dim = change(dim));
        conv
    }
}

/// A call to an `EnvFunc`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostCall {
    /// The function's registered name.
    pub name: String,
    /// Bytes that the host gets with each call and the compiler never reads.
    pub attributes: Vec<u8>,
    /// The types of its results.
    pub results: Vec<TensorType>,
    /// Whether the call may be merged with an equal one, or dropped when unused.
    pub pure: bool,
}

/// An operator that another crate defines, as the compiler does for operands that it has packed.
/// Its node says what type it yields.
pub trait Extension: Structural {
    /// How it is printed.
    fn describe(&self) -> String;

    /// Its reference meaning, for the interpreter. `resolve` gives the number that a size is.
    fn evaluate(&self, operands: &[&Array], ty: &TensorType, resolve: Resolve) -> Result<Array>;
}

/// See [`Extension::evaluate`].
pub type Resolve<'a> = &'a dyn Fn(&Dim) -> Dim;

/// As an [`Extension`], with several results.
pub trait Compound: Structural {
    /// How it is printed.
    fn describe(&self) -> String;

    /// See [`Extension::evaluate`].
    fn evaluate(
        &self,
        operands: &[&Array],
        types: &[TensorType],
        resolve: Resolve,
    ) -> Result<Vec<Array>>;
}

crate::structural_object!(Extension);
crate::structural_object!(Compound);

/// What a node computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    /// The input at this position.
    Input(usize, TensorType),
    Constant(Array),
    /// An `i64` vector of sizes.
    Sizes(Vec<Dim>),
    /// The `i64` vector `0..n`.
    Iota(Dim),
    /// Gives the late size the value of an `i64` scalar, and yields that scalar. A value that is
    /// negative or above the size's bound is a fault. It precedes every node that uses the size.
    DefineSize(Symbol),
    /// The `u64[3]` that a random operator makes its numbers from: the two words of the call's
    /// [key](crate::abi::Host::key), and how many nodes of this stream have run before in the call.
    RandomKey {
        stream: u64,
    },

    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// Of (condition, if true, if false).
    Select,
    /// Floats round to nearest, to a 16-bit float by way of `f32`. A float becomes an integer by
    /// truncation, saturating, with 0 for NaN. Integers wrap. All but 0 is true.
    Cast(DType),
    /// An operator's `f32` result as the 16-bit float that it was asked for. It is a `Cast`, except
    /// that the compiler may leave it unrounded, as it may any arithmetic on such floats.
    Demote(DType),
    /// The same bits, as another type of the same size; neither is bool.
    Bitcast(DType),

    /// The same elements in row-major order.
    Reshape(Vec<Dim>),
    /// Axis `k` of the result is axis `order[k]` of the operand.
    Permute(Vec<usize>),
    /// Repeats along axes of size 1; the rank stays. A symbolic size that is not the same `Dim`
    /// as its target is, when the program runs, either 1 or equal to it.
    Broadcast(Vec<Dim>),
    /// Elements `start + step * i` of an axis, for `i` in `0..size`. The step may be negative.
    Slice {
        axis: usize,
        start: Dim,
        step: i64,
        size: Dim,
    },
    /// Of (tensor, scalar): adds copies of the scalar before, after and between the elements of
    /// an axis. No count is negative.
    Pad {
        axis: usize,
        before: Dim,
        after: Dim,
        between: usize,
    },
    /// Splits an axis in two, (position, tap): element `position * stride + tap * dilation`.
    /// Pooling is a reduction of this.
    Windows {
        axis: usize,
        window: Window,
    },
    /// Joins one operand or more along an axis.
    Concat(usize),
    /// Of (target, update): the target, with the update in its place from these starts on.
    UpdateSlice(Vec<Dim>),

    /// Combines along these axes, which are sorted, and removes them.
    Reduce(Reduction, Vec<usize>),
    /// Combines each element with all before it, along the last axis.
    Scan(Reduction),
    /// The `i64` positions that sort the last axis. Stable; NaN is the greatest value.
    ArgSort {
        descending: bool,
    },
    /// Of (boxes `f32[n, 4]`, groups `i64[n]`, an `f32` threshold, an `i64` count): whether greedy
    /// suppression keeps each box. A box is (low, high) along one axis and then the other, and a group
    /// is a run of equal numbers. A box is kept unless its group has already kept so many, or one
    /// whose intersection with it, over their union, is above the threshold.
    Suppress,
    /// For `[rows, columns]`, the `[rows, targets]` that an ensemble of decision trees votes for.
    Forest(Arc<Forest>),
    /// `[.., m, k]` times `[.., k, n]`, with equal leading axes. Operands are converted to the
    /// accumulator's type, which is the result's: floats to a float, integers to an integer.
    MatMul {
        accumulator: DType,
    },
    /// Of (`[n, c, spatial..]`, `[o, c / groups, taps..]`), giving `[n, o, positions..]`.
    Conv(Conv),
    /// Of (data, one `i64` tensor of indices for each of some leading axes). The indices share a
    /// shape, and `result[i.., j..] = data[a[i..], b[i..], .., j..]`. A negative index counts
    /// from the end; one out of range is a fault.
    Gather,
    /// Of (data, updates, indices as for `Gather`): the data, with each update in row-major order
    /// combined into, or else replacing, the element that `Gather` would read.
    Scatter(Option<Reduction>),
    /// The `f32` values of the `u8` blocks along the last axis. A product keeps them as blocks.
    Dequantize(Encoding),
    /// Rounds `f32` activations as [`quantize`](crate::encoding::quantize) does. A product of this
    /// and dequantized weights is computed in integers.
    Quantize,

    /// Of (bool scalar, operands..): runs the first body if true, else the second. Both take all
    /// the operands. An axis of `results` is the same `Dim` in both bodies' outputs, or else a
    /// late size that this node defines.
    If {
        bodies: [Arc<Graph>; 2],
        results: Vec<TensorType>,
    },
    /// Of (bool scalar, carried.., fixed..). While the condition holds, the body maps (carried..,
    /// fixed..) to (condition, carried..). The results are the last carried values, typed as the
    /// body's inputs. Where an axis of those differs from the operand's, it is a late size that
    /// this node defines anew for each pass, and last for the results.
    While(Arc<Graph>),
    /// Of (carried.., scanned.., fixed..). At each step the body maps (carried.., an element of
    /// each scanned.., fixed..) to (carried.., stacked..). The results are the last carried values,
    /// the stacks, and for each carried value the stack of what the steps began with. Element `i`
    /// of a stack comes from the step that read element `i`, in either direction.
    Recur(Arc<Graph>, Recurrence),
    Call(Arc<HostCall>),
    /// One result of a node that has several.
    Result(usize),

    /// No front end makes one.
    Extension(Arc<dyn Extension>, TensorType),
    /// No finished graph of a front end has one.
    Compound(Arc<dyn Compound>, Vec<TensorType>),
}

impl Op {
    /// Whether each element depends only on the same element of each operand.
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Unary(_) | Binary(_) | Compare(_) | Select | Cast(_) | Demote(_) | Bitcast(_)
        )
    }

    /// Whether each element is one element of the only operand, chosen by index arithmetic.
    pub fn is_view(&self) -> bool {
        use Op::*;
        matches!(self, Reshape(_) | Permute(_) | Broadcast(_) | Slice { .. } | Windows { .. })
    }

    /// The operator, if this is an [`Op::Extension`] of that type.
    pub fn extension<T: Extension>(&self) -> Option<&T> {
        if let Op::Extension(operator, _) = self { operator.downcast() } else { None }
    }

    /// The operator, if this is an [`Op::Compound`] of that type.
    pub fn compound<T: Compound>(&self) -> Option<&T> {
        if let Op::Compound(operator, _) = self { operator.downcast() } else { None }
    }

    /// Whether the node's values are read through [`Op::Result`].
    pub fn has_results(&self) -> bool {
        use Op::*;
        matches!(self, If { .. } | While(_) | Recur(..) | Call(_) | Compound(..))
    }

    /// The graphs nested in this node.
    pub fn bodies(&self) -> &[Arc<Graph>] {
        match self {
            Op::If { bodies, .. } => bodies,
            Op::While(body) | Op::Recur(body, _) => std::slice::from_ref(body),
            _ => &[],
        }
    }

    /// The types of the results, for a node that has several.
    pub fn results(&self) -> Option<Vec<TensorType>> {
        match self {
            Op::If { results, .. } | Op::Compound(_, results) => Some(results.clone()),
            Op::Recur(body, recurrence) => Some(recurrence.results(body)),
            Op::Call(call) => Some(call.results.clone()),
            Op::While(body) => {
                let carried = body.inputs.iter().take(body.outputs.len().saturating_sub(1));
                Some(carried.map(|input| body[input.value].ty.clone()).collect())
            }
            _ => None,
        }
    }

    /// Those of its `operands` that the node takes as whole buffers, not through a kernel's loads.
    pub fn buffer_operands<'a, T>(&self, operands: &'a [T]) -> &'a [T] {
        match self {
            Op::If { .. } | Op::While(_) | Op::Call(_) | Op::DefineSize(_) => operands,
            Op::UpdateSlice(_) | Op::Scatter(_) => &operands[..1],
            _ => &[],
        }
    }

    /// Whether it matters that the node runs, and how often: it is neither dropped nor merged.
    pub fn has_effect(&self) -> bool {
        matches!(self, Op::RandomKey { .. })
            || matches!(self, Op::Call(call) if !call.pure)
            || self.bodies().iter().flat_map(|body| body.nodes()).any(|node| node.op.has_effect())
    }

    /// The same operation with `change` applied to each size in it. Bodies are left alone.
    pub fn map_dims(&self, change: &mut dyn FnMut(&Dim) -> Dim) -> Op {
        let mut op = self.clone();
        let mut apply = |dim: &mut Dim| *dim = change(dim);
        match &mut op {
            Op::Input(_, TensorType { shape: dims, .. })
            | Op::Extension(_, TensorType { shape: dims, .. })
            | Op::Sizes(dims)
            | Op::Reshape(dims)
            | Op::Broadcast(dims)
            | Op::UpdateSlice(dims) => dims.iter_mut().for_each(apply),
            Op::Iota(dim)
            | Op::Windows { window: Window { taps: dim, .. }, .. }
            | Op::Recur(_, Recurrence { steps: dim, .. }) => apply(dim),
            Op::Slice { start: a, size: b, .. } | Op::Pad { before: a, after: b, .. } => {
                [a, b].into_iter().for_each(apply);
            }
            Op::DefineSize(symbol) => {
                let bound = symbol.bound().map(change);
                *symbol = Symbol::late(symbol.name(), bound);
            }
            Op::Conv(conv) => *conv = conv.map_dims(change),
            Op::If { results, .. } | Op::Compound(_, results) => {
                results.iter_mut().flat_map(|ty| &mut ty.shape).for_each(apply)
            }
            Op::Call(call) => {
                Arc::make_mut(call).results.iter_mut().flat_map(|ty| &mut ty.shape).for_each(apply);
            }
            _ => {}
        }
        op
    }
}
