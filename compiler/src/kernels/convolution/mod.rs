//! What the kinds of kernel that convolve have in common.

use tensorkiln_ir::graph::{Conv, Resolve, apply};
use tensorkiln_ir::{Array, Dim, Index, Op, Result, Value};

use crate::fused::{Kind, Operands, Parts, WithEpilogue};
use crate::layout::Layout;
use crate::stage::index::count;
use crate::stage::{Stage, Storage};
use crate::vectorize::cost::Work;

/// A convolution that is yet to be given to a kind.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    pub conv: &'a Conv,
    /// Channels last.
    pub x: Value,
    /// As [`Op::Conv`] takes it.
    pub filter: Value,
    /// The result's, channels last.
    pub shape: &'a [Dim],
    pub layout: &'a Layout,
    pub strict: bool,
}

/// A convolution of images, by a kernel that reads its channels-last input in place.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stencil {
    pub conv: Conv,
    pub input: Storage,
    /// The input's height, width and channels.
    pub input_shape: [Dim; 3],
    pub weights: Storage,
    /// The input channels that each output channel reads.
    pub members: usize,
    pub epilogue: Stage,
}

impl Stencil {
    /// The `kind` of a stencil, whose weights have the members along their third axis.
    pub fn of<K: Kind>(
        conv: &Conv,
        operands: &mut dyn Operands,
        kind: impl FnOnce(Self) -> K + 'static,
    ) -> WithEpilogue {
        let (conv, [input, weights]) =
            (conv.clone(), [0, 1].map(|operand| operands.whole(operand)));
        let input_shape = [1, 2, 3].map(|axis| operands.shape(0)[axis].clone());
        let members = operands.shape(1)[2].as_usize().expect("a packed filter has a fixed shape");
        Box::new(move |epilogue| {
            std::sync::Arc::new(kind(Self { conv, input, input_shape, weights, members, epilogue }))
        })
    }

    /// The variables of the result's image, row, column and channel.
    pub fn axes(&self) -> [&Index; 4] {
        std::array::from_fn(|axis| &self.epilogue.indices[axis])
    }

    pub fn parts(&self) -> Parts<'_> {
        let padding = self.conv.padding.iter().map(|(before, _)| before);
        Parts {
            stages: vec![&self.epilogue],
            operands: vec![self.input.at(0), self.weights.at(0)],
            sizes: padding.chain(&self.input_shape).collect(),
            ..Parts::default()
        }
    }

    pub fn cost(&self) -> Work {
        let taps = Dim::product(self.conv.windows.iter().map(|window| &window.taps));
        Work::of(&self.epilogue)
            + Work::new(2, 1).times(count(&self.epilogue.indices) * taps * self.members)
    }
}

/// [`Op::Conv`] of channels-last images, for an operator's reference meaning.
pub fn reference(conv: &Conv, x: &Array, filter: &Array, resolve: Resolve) -> Result<Array> {
    let x = apply(&Op::Permute(vec![0, 3, 1, 2]), &[x])?;
    let result = apply(&Op::Conv(conv.map_dims(resolve)), &[&x, filter])?;
    apply(&Op::Permute(vec![0, 2, 3, 1]), &[&result])
}
