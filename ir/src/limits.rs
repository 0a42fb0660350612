//! Limits on what a graph may ask for. Each lies well above what real models bring.

/// The most axes of one tensor.
pub const MAX_RANK: usize = 32;

/// The most bytes of one tensor or one arena. Sums of a few such sizes cannot overflow.
pub const MAX_TENSOR_BYTES: i64 = 1 << 46;

/// The greatest stride or dilation of a window, and the most padding between two elements.
pub const MAX_STRIDE: usize = 1 << 31;

/// The most bytes that a sparse constant may have once its zeros are written out.
pub const MAX_SPARSE_BYTES: usize = 1 << 30;

/// The most elements of a tensor that is folded while a graph is being built.
pub const MAX_FOLDED_ELEMENTS: usize = 128;

/// The most elements that import computes to learn one value, such as an axis, from constants.
pub const MAX_FOLDING_WORK: usize = 1 << 20;

/// The most atoms of a size that import keeps symbolic. A larger one is computed when
/// the program runs.
pub const MAX_SIZE_ATOMS: usize = 64;

/// The most terms of a tensor's number of elements that import keeps symbolic.
pub const MAX_SIZE_TERMS: usize = 256;

/// The most nodes that import converts or makes, counting each call of a function.
pub const MAX_NODES: usize = 1 << 22;

/// How deeply branches, loops and a model's own functions may nest.
pub const MAX_NESTING: usize = 32;

/// The most tensors of a list that import writes out, and the most passes of an unrolled loop.
pub const MAX_SEQUENCE: usize = 1 << 13;

/// In a batch-invariant program, so many zeros before a sum's terms do not change its bits.
pub const SUM_ALIGNMENT: usize = 128;

/// The most roots, splits, leaves and votes of one ensemble of trees, together.
pub const MAX_FOREST_NODES: usize = 1 << 28;

/// The most columns that an ensemble of trees reads, and the most targets that it gives.
pub const MAX_FOREST_WIDTH: usize = 1 << 24;
