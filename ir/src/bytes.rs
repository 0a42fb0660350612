//! Shared, immutable bytes: a range of a mapped file or of any owned buffer.
//!
//! Weights travel from file to kernel as [`Bytes`], so once loaded they are not copied.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use memmap2::Mmap;

trait Owner: Any + Send + Sync {
    fn bytes(&self) -> &[u8];
}

impl<T: AsRef<[u8]> + Any + Send + Sync> Owner for T {
    fn bytes(&self) -> &[u8] {
        self.as_ref()
    }
}

struct Elements<T>(Vec<T>);

impl<T: bytemuck::NoUninit> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// A cheaply cloned range of bytes, of any alignment.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<dyn Owner>,
    range: Range<usize>,
}

impl Bytes {
    /// The bytes of `owner`, which lives as long as any clone or slice of them.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let range = 0..owner.as_ref().len();
        Self { owner: Arc::new(owner), range }
    }

    /// The bytes of `elements`, without a copy.
    pub fn from_vec<T: bytemuck::NoUninit + Send + Sync>(elements: Vec<T>) -> Self {
        Self::from_owner(Elements(elements))
    }

    /// The part at `range`, if it lies inside.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let start = self.range.start;
        Some(Self { owner: self.owner.clone(), range: start + range.start..start + range.end })
    }

    /// Whether these bytes are part of a mapped file.
    pub fn is_mapped(&self) -> bool {
        (&*self.owner as &dyn Any).is::<Mmap>()
    }

    /// Lets the system take back the resident pages of a mapped file. Reading brings them back.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        if let Some(map) = (&*self.owner as &dyn Any).downcast_ref::<Mmap>() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // One read may have mapped a whole huge page, neighbours included.
            let step = 2 << 20;
            let start = self.range.start / step * step;
            let end = self.range.end.next_multiple_of(step).min(map.len());
            // SAFETY: the map is a read-only view of a file, so no contents are lost.
            let _ = unsafe { map.unchecked_advise_range(advice, start, end - start) };
        }
    }

    /// A handle that does not keep the bytes alive.
    pub fn downgrade(&self) -> WeakBytes {
        WeakBytes { owner: Arc::downgrade(&self.owner), range: self.range.clone() }
    }

    /// Equal for two handles exactly when they are the same memory.
    pub fn identity(&self) -> (usize, usize) {
        (self.as_ptr() as usize, self.len())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &Owner::bytes(&*self.owner)[self.range.clone()]
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}

/// [`Bytes`] that may have been freed.
#[derive(Clone, Debug)]
pub struct WeakBytes {
    owner: Weak<dyn Owner>,
    range: Range<usize>,
}

impl WeakBytes {
    /// The bytes, if something else still holds them.
    pub fn upgrade(&self) -> Option<Bytes> {
        Some(Bytes { owner: self.owner.upgrade()?, range: self.range.clone() })
    }
}
