//! The temporaries whose sizes depend on data, and so are not in the arena.
//!
//! Fresh pages cost more than the kernels that fill them, so what a call releases serves its later
//! requests, and those of the next call.

use tensorkiln_ir::Result;

use crate::Buffer;

/// The most buffers that wait to be used again, which bounds a search.
const MAX_FREE: usize = 64;
/// A call keeps at most this many times the bytes that it has held at once.
const SLACK: usize = 3;

#[derive(Default)]
pub(crate) struct Recycler {
    /// With the bytes that were asked for.
    held: Vec<(Buffer, usize)>,
    /// Oldest first, and whether this call has used each.
    free: Vec<(Buffer, bool)>,
    /// The most that this call has held at once.
    peak: usize,
}

impl Recycler {
    /// The bytes that the program has asked for and not released.
    pub(crate) fn asked_bytes(&self) -> usize {
        self.held.iter().map(|&(_, asked)| asked).sum()
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.free.iter().map(|(buffer, _)| buffer.bytes()).sum()
    }

    /// Memory with any contents.
    pub(crate) fn allocate(&mut self, bytes: usize) -> Result<*mut u8> {
        let fitting = self.free.iter().map(|(buffer, _)| buffer.bytes()).enumerate();
        let fitting = fitting.filter(|&(_, size)| bytes <= size && size / 2 <= bytes);
        // Among equals the newest, which is the likeliest to be in cache.
        let buffer = match fitting.rev().min_by_key(|&(_, size)| size) {
            Some((position, _)) => self.free.remove(position).0,
            // With room to spare, since the next size is often a little larger.
            None => Buffer::zeroed(bytes.saturating_add(bytes / 8))?,
        };
        Ok(self.hold(buffer, bytes))
    }

    /// Keeps a buffer of `bytes` until it is released.
    pub(crate) fn hold(&mut self, buffer: Buffer, bytes: usize) -> *mut u8 {
        let address = buffer.address();
        self.held.push((buffer, bytes));
        self.peak = self.peak.max(self.asked_bytes());
        address
    }

    /// With `keep`, the memory may serve a later request.
    pub(crate) fn release(&mut self, address: *mut u8, keep: bool) {
        if let Some(at) = self.held.iter().rposition(|(buffer, _)| buffer.address() == address) {
            let (buffer, _) = self.held.swap_remove(at);
            self.free.extend(keep.then_some((buffer, true)));
        }
        if self.free.len() > MAX_FREE {
            self.free.remove(0);
        }
        // What an earlier call left does not count, or this one's small start would drop it.
        let own = self.free.iter().filter(|(_, used)| *used).map(|(buffer, _)| buffer.bytes());
        let mut excess = own.sum::<usize>().saturating_sub(self.peak.saturating_mul(SLACK));
        self.free.retain(|(buffer, used)| {
            let drops = *used && excess > 0;
            excess = excess.saturating_sub(if drops { buffer.bytes() } else { 0 });
            !drops
        });
    }

    /// Keeps only what the call has used.
    pub(crate) fn end_call(&mut self) {
        self.held.clear();
        self.free.retain_mut(|(_, used)| std::mem::take(used));
        self.peak = 0;
    }
}
