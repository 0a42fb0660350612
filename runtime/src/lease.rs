//! Which workspace a call uses, and what is kept of it afterwards.
//!
//! A lease is two words, so it travels in registers. Copying anything larger just after it was
//! written stalls the processor for longer than the rest of a call's checks take.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};

use crate::{Buffer, Executable, Workspace};

/// The workspaces that an executable keeps between calls.
#[derive(Default)]
pub(crate) struct WorkspacePool {
    /// For calls that do not overlap. Only the holder of `first_is_taken` uses it.
    first: UnsafeCell<Workspace>,
    first_is_taken: AtomicBool,
    /// Left by calls that found the first one taken.
    spare: Mutex<Vec<Workspace>>,
}

// SAFETY: the cell is guarded as its comment says, and a workspace is `Send`.
unsafe impl Sync for WorkspacePool {}
/// A call that is left by a panic leaves its workspace as usable as an error does.
impl std::panic::RefUnwindSafe for WorkspacePool {}

fn arena_bytes(workspaces: &[Workspace]) -> usize {
    workspaces.iter().map(Workspace::arena_bytes).sum()
}

/// The sole use of one workspace for a call of `executable`.
pub(crate) struct Lease<'a> {
    pub(crate) executable: &'a Executable,
    workspace: NonNull<Workspace>,
}

impl<'a> Lease<'a> {
    #[inline(always)]
    pub(crate) fn from_pool(executable: &'a Executable) -> Self {
        Self::first(executable)
            .unwrap_or_else(|| Self { executable, workspace: take_spare(executable) })
    }

    #[inline(always)]
    pub(crate) fn from_caller(executable: &'a Executable, workspace: &'a mut Workspace) -> Self {
        Self { executable, workspace: workspace.into() }
    }

    #[inline(always)]
    fn first(executable: &'a Executable) -> Option<Self> {
        let WorkspacePool { first, first_is_taken, .. } = &executable.workspaces;
        let workspace =
            NonNull::new(first.get()).filter(|_| !first_is_taken.swap(true, Acquire))?;
        Some(Self { executable, workspace })
    }
}

impl Deref for Lease<'_> {
    type Target = Workspace;

    #[inline(always)]
    fn deref(&self) -> &Workspace {
        // SAFETY: each way to make a lease gives it the sole use of a live workspace.
        unsafe { self.workspace.as_ref() }
    }
}

impl DerefMut for Lease<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Workspace {
        // SAFETY: as for `deref`.
        unsafe { self.workspace.as_mut() }
    }
}

impl Drop for Lease<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the lease's own workspace, and its last use.
        unsafe { give_back(self.executable, self.workspace) }
    }
}

/// # Safety
/// `workspace` must be that of a lease which is ending.
#[inline(never)]
unsafe fn give_back(executable: &Executable, mut workspace: NonNull<Workspace>) {
    let is_first = workspace.as_ptr() == executable.workspaces.first.get();
    // SAFETY: the lease still has the sole use of it.
    let own = unsafe { workspace.as_mut() };
    if is_first {
        if own.arena_bytes() > executable.settings.keep_arena_bytes {
            (own.arena, own.callback_state, own.planned) = (Buffer::default(), None, false);
        }
        executable.workspaces.first_is_taken.store(false, Release);
    } else if own.is_spare {
        // SAFETY: only `take_spare` sets that flag, on a box that it leaks.
        keep_spare(executable, *unsafe { Box::from_raw(workspace.as_ptr()) });
    }
}

#[cold]
fn take_spare(executable: &Executable) -> NonNull<Workspace> {
    let kept = executable.workspaces.spare.lock().unwrap_or_else(PoisonError::into_inner).pop();
    Box::leak(Box::new(Workspace { is_spare: true, ..kept.unwrap_or_default() })).into()
}

#[cold]
fn keep_spare(executable: &Executable, workspace: Workspace) {
    // The first workspace was in use, and is taken to be as large as this one.
    let room = executable.settings.keep_arena_bytes.checked_sub(2 * workspace.arena_bytes());
    let mut spare = executable.workspaces.spare.lock().unwrap_or_else(PoisonError::into_inner);
    if Some(arena_bytes(&spare)) <= room {
        spare.push(workspace);
    }
}

impl Executable {
    /// The bytes of the arenas that are now kept for later calls.
    pub fn kept_arena_bytes(&self) -> usize {
        let first = Lease::first(self).map_or(0, |first| first.arena_bytes());
        first + arena_bytes(&self.workspaces.spare.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
