//! Calls on memory that is given by its address, which is the quickest way to PyTorch's tensors.
//!
//! Nothing here can check an address. `tensorkiln.torch` answers for each, and holds its tensor.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use pyo3::prelude::*;
use tensorkiln::{CompiledFunction, DType, Error, OutputBuffer, Port, Result, TensorView};
use twox_hash::XxHash3_64;

use crate::arrays::{bytes_at, bytes_mut_at};
use crate::errors::{detached, exception};
use crate::function::Function;
use crate::interrupt::Brevity;

struct Place {
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

fn places(ports: &[Port], shapes: Vec<Vec<usize>>) -> Vec<Place> {
    let place = |(port, shape): (&Port, Vec<usize>)| {
        let bytes = shape.iter().fold(port.dtype().size(), |all, &size| all.saturating_mul(size));
        Place { dtype: port.dtype(), shape, bytes }
    };
    ports.iter().zip(shapes).map(place).collect()
}

/// As for a tensor whose storage has been freed, or that PyTorch keeps symbolic.
fn no_memory() -> Error {
    Error::new("a tensor has no memory")
}

/// A function, with the shape of each of its inputs and outputs.
#[pyclass(frozen, module = "tensorkiln._native")]
pub struct FixedCall {
    function: Arc<CompiledFunction>,
    inputs: Vec<Place>,
    outputs: Vec<Place>,
    brevity: Brevity,
}

#[pymethods]
impl FixedCall {
    #[new]
    fn new(function: &Function, inputs: Vec<Vec<usize>>, outputs: Vec<Vec<usize>>) -> Self {
        let function = function.compiled.clone();
        let inputs = places(function.inputs(), inputs);
        let outputs = places(function.outputs(), outputs);
        Self { function, inputs, outputs, brevity: Brevity::default() }
    }

    /// Takes the addresses of the inputs, and then those of the outputs, which overlap nothing.
    fn run(&self, py: Python<'_>, addresses: Vec<usize>) -> PyResult<()> {
        if addresses.len() != self.inputs.len() + self.outputs.len() {
            return Err(exception(py, Error::new("each input and output needs an address")));
        }
        let mut places = self.inputs.iter().chain(&self.outputs).zip(&addresses);
        if places.any(|(place, &address)| address == 0 && place.bytes > 0) {
            return Err(exception(py, no_memory()));
        }
        let (read, written) = addresses.split_at(self.inputs.len());
        let inputs = Vec::from_iter(self.inputs.iter().zip(read).map(|(place, &address)| {
            // SAFETY: the caller holds a row-major tensor of this type and shape there.
            let bytes = unsafe { bytes_at(address as _, place.bytes) };
            TensorView::from_bytes(place.dtype, bytes, &place.shape)
        }));
        let mut outputs =
            Vec::from_iter(self.outputs.iter().zip(written).map(|(place, &address)| {
                // SAFETY: the caller has just allocated such a tensor there.
                OutputBuffer::from_bytes(place.dtype, unsafe {
                    bytes_mut_at(address as _, place.bytes)
                })
            }));
        let function = &*self.function;
        self.brevity.call(py, function, &inputs, || function.call_into(&inputs, &mut outputs))
    }
}

/// `bytes` at an address that Python gave.
///
/// # Safety
/// Unless it is null, they must be readable for `'a`.
pub unsafe fn readable<'a>(address: usize, bytes: usize) -> Result<&'a [u8]> {
    if address == 0 && bytes > 0 {
        return Err(Error::new("a tensor has no memory"));
    }
    // SAFETY: the caller says so.
    Ok(unsafe { bytes_at(address as _, bytes) })
}

/// The bytes that are hashed at a time, and the fewest that repay the start of a thread.
const PIECE_BYTES: usize = 1 << 20;
const THREAD_BYTES: usize = 4 << 20;

/// A hash of the bytes at each address. It depends on nothing else, such as the number of threads.
#[pyfunction]
pub fn fingerprints(
    py: Python<'_>,
    addresses: Vec<usize>,
    sizes: Vec<usize>,
    threads: usize,
) -> PyResult<Vec<u64>> {
    detached(py, || {
        let mut pieces = Vec::with_capacity(sizes.len());
        for (tensor, (&address, &bytes)) in addresses.iter().zip(&sizes).enumerate() {
            // SAFETY: the caller holds a tensor of so many bytes there.
            let bytes = unsafe { readable(address, bytes) }?;
            pieces.extend(bytes.chunks(PIECE_BYTES).zip(0..).map(|piece| (tensor, piece)));
        }
        let hashes = Vec::from_iter(sizes.iter().map(|_| AtomicU64::new(0)));
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(&(tensor, (bytes, place))) = pieces.get(next.fetch_add(1, Relaxed)) {
                let hash = XxHash3_64::oneshot(bytes).to_le_bytes();
                hashes[tensor].fetch_add(XxHash3_64::oneshot_with_seed(place, &hash), Relaxed);
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..threads.min(sizes.iter().sum::<usize>() / THREAD_BYTES) {
                // If there is no thread to be had, the others do its share.
                _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        Ok(hashes.into_iter().map(AtomicU64::into_inner).collect())
    })
}
