//! Limits on what a graph may ask for. Each lies well above what real models bring.

/// The most axes of one tensor.
pub const MAX_RANK: usize = 32;

/// The most bytes of one tensor or one arena. Sums of a few such sizes cannot overflow.
pub const MAX_TENSOR_BYTES: i64 = 1 << 46;

/// The most bytes that a sparse constant may have once its zeros are written out.
pub const MAX_SPARSE_BYTES: usize = 1 << 30;
