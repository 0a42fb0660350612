//! A depthwise convolution and the pointwise one after it, a few rows of pixels at a time. The large
//! tensor between them then stays in cache.
//!
//! ```text
//! parallel for (image, some rows):
//!     for row in those: the depthwise convolution and its epilogue, into scratch
//!     the product of those pixels with the pointwise weights, and its epilogue
//! ```

use std::sync::Arc;

use tensorkiln_ir::{Dim, Graph};

use crate::emit::{KernelEmitter, Range};
use crate::fused::{FusedKernel, Kind, Parts, sole_producers};
use crate::kernels::convolution::Stencil;
use crate::kernels::depthwise::{Depthwise, DepthwiseRows};
use crate::kernels::product::{Factors, GROUP_COLUMNS, MAX_ROWS, Product, Workspace};
use crate::stage::index::{count, estimate, flatten};
use crate::stage::{Expr, Storage};
use crate::vectorize::cost::Work;

/// An image of fewer values stays in level 2 cache anyway.
const FEWEST_VALUES: f64 = 49152.0;
/// Each task reads all of the pointwise weights, so they must stay in that cache.
const MOST_WEIGHTS: usize = 32768;
/// The fewest pixels of a task, and the fewest rows of an image, for the tiles and the threads.
const FEWEST_PIXELS: f64 = (4 * MAX_ROWS) as f64;
const FEWEST_ROWS: usize = 24;

/// `kernels` with each such pair as one.
pub fn join_separable(graph: &Graph, kernels: Vec<FusedKernel>) -> Vec<FusedKernel> {
    if !kernels.iter().any(|kernel| kernel.kind.downcast::<Depthwise>().is_some()) {
        return kernels;
    }
    let producers = sole_producers(graph, &kernels);
    let mut kernels: Vec<Option<FusedKernel>> = kernels.into_iter().map(Some).collect();
    for last in 0..kernels.len() {
        let found = kernels[last].as_ref().and_then(|kernel| {
            let product: &Product = kernel.kind.downcast()?;
            let Storage::Tensor(passed) = product.a.storage else { return None };
            let first = *producers.get(&kernel.tensors[passed].0)?;
            Some((first, join(kernels[first].as_ref()?, kernel, product)?))
        });
        if let Some((first, joined)) = found {
            (kernels[first], kernels[last]) = (None, Some(joined));
        }
    }
    kernels.into_iter().flatten().collect()
}

fn join(first: &FusedKernel, last: &FusedKernel, pointwise: &Product) -> Option<FusedKernel> {
    let Depthwise(stencil) = first.kind.downcast()?;
    let ((batch, m, n), loops, k) = (pointwise.axes(), &stencil.epilogue.indices, &pointwise.k);
    let (at, sizes): (Vec<Dim>, Vec<Dim>) =
        loops.iter().map(|it| (it.into(), it.extent.clone())).unzip();
    let mut stores = stencil.epilogue.all().filter_map(Expr::stored);
    let in_order = stores.all(|to| to.offset == flatten(&at, &sizes))
        && pointwise.a.offset == &k.extent * m + k
        && [count(batch), m.extent.clone(), k.extent.clone()]
            == [Dim::ONE, count(&loops[..3]), sizes[3].clone()];
    let pays = estimate(&count(&loops[1..])) >= FEWEST_VALUES
        && !sizes[1].is_at_most(FEWEST_ROWS - 1)
        && n.extent.is_at_most(GROUP_COLUMNS[1])
        && (&n.extent * &k.extent).is_at_most(MOST_WEIGHTS);
    let is_only_read = pointwise.epilogue.subscripts().all(|at| at.storage != pointwise.a.storage);
    if !(in_order
        && pays
        && is_only_read
        && pointwise.packed
        && pointwise.tile.factors == Factors::F32)
    {
        return None;
    }
    let (mut joined, mut depthwise) = (last.clone(), stencil.clone());
    let mut operands = [depthwise.input.at(0), depthwise.weights.at(0)];
    joined.absorb(first, depthwise.epilogue.subscripts_mut().chain(&mut operands));
    [depthwise.input, depthwise.weights] = operands.map(|it| it.storage);
    joined.kind = Arc::new(Separable { depthwise, pointwise: pointwise.clone() });
    joined.origins = [&first.origins[..], &last.origins].concat();
    Some(joined)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Separable {
    depthwise: Stencil,
    pointwise: Product,
}

impl Kind for Separable {
    fn name(&self) -> &'static str {
        "separable"
    }

    fn describe(&self) -> String {
        format!("  depthwise\n{}{}", self.depthwise.epilogue, self.pointwise.describe())
    }

    fn parts(&self) -> Parts<'_> {
        self.depthwise.parts().then(self.pointwise.parts())
    }

    fn cost(&self) -> Work {
        self.depthwise.cost() + self.pointwise.cost()
    }

    fn lower(&self, e: &mut KernelEmitter) -> Dim {
        let ([image, y, x, c], (batch, m, n)) = (self.depthwise.axes(), self.pointwise.axes());
        let height = (FEWEST_PIXELS / estimate(&x.extent).max(1.0)).ceil() as usize;
        let (most, pixel_bytes) = (&x.extent * height, &c.extent * 4);
        let (depthwise, between) =
            (DepthwiseRows::new(e, &self.depthwise), e.reserve(&most * &pixel_bytes));
        let space = Workspace::new(
            e,
            &self.pointwise,
            &most,
            GROUP_COLUMNS[1].next_multiple_of(self.pointwise.tile.width),
        );
        let (block, accumulators) =
            (e.fresh(y.extent.ceil_div(height)), e.reserve(most * space.row_bytes()));
        let rows = Range::block(y, &block, height);
        // The product may number one of its variables as the convolution does the image.
        let own = e.fresh(&image.extent);
        let start = (&y.extent * &own + &rows.start) * &x.extent;
        let pixels = Range { index: m.clone(), start, length: &rows.length * &x.extent };
        e.tasks(&[own.clone(), block], |e, _| {
            e.bind_digits(std::slice::from_ref(image), &Dim::from(&own));
            e.place_part(self.pointwise.a.storage, between, &pixels.start * pixel_bytes);
            e.each(&rows, |e| e.each(&Range::whole(&depthwise.block), |e| depthwise.convolve(e)));
            e.bind_digits(batch, &Dim::ZERO);
            space.find_rows(e, &pixels);
            let panels = e.address(&self.pointwise.b);
            space.multiply(e, [&pixels, &Range::whole(n)], panels, accumulators);
        })
    }
}
