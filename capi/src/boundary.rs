//! Errors, and the checks on what C passes in.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorkiln::{Error, ErrorKind, Result};

/// `tk_error`.
pub struct Failure {
    pub kind: ErrorKind,
    pub message: CString,
}

/// `tk_error_kind`, from 1. A kind that is not listed is the first.
const KINDS: [ErrorKind; 12] = {
    use ErrorKind::*;
    [
        Invalid,
        Unsupported,
        NeedsValue,
        NotFound,
        Io,
        ArgumentMismatch,
        IndexOutOfRange,
        CheckFailed,
        EnvFunc,
        Cancelled,
        OutOfMemory,
        Internal,
    ]
};

/// What a function that can fail returns.
pub type Status = Option<Box<Failure>>;

/// Where a result goes. What was there is never read.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// `text` for C, with any zero byte spelled out.
pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Runs `work`, and lets no panic out.
pub fn guard(work: impl FnOnce() -> Result<()>) -> Status {
    let error = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.err()?,
        Err(cause) => {
            let text = cause.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| cause.downcast_ref::<&str>().copied());
            Error::of(
                ErrorKind::Internal,
                format!("a bug in tensorkiln: {}", text.unwrap_or("it panicked")),
            )
        }
    };
    let message = error.to_string();
    // C has no load options, so help that offers one is left out.
    let message = match message.rsplit_once("\n  help: ") {
        Some((cause, help)) if help.contains("LoadOptions::") => cause,
        _ => &message,
    };
    Some(Box::new(Failure { kind: error.kind(), message: c_text(message) }))
}

/// Gives C the handle that `make` makes, or null.
pub fn give<T>(out: Out<Option<Box<T>>>, make: impl FnOnce() -> Result<T>) -> Status {
    guard(|| {
        let out = required(out, "out")?.write(None);
        *out = Some(Box::new(make()?));
        Ok(())
    })
}

/// Gives C a plain value.
pub fn answer<T>(out: Out<T>, find: impl FnOnce() -> Result<T>) -> Status {
    guard(|| {
        required(out, "out")?.write(find()?);
        Ok(())
    })
}

/// Drops a handle. It may hold a callback of C's, or anything else that could panic.
pub fn free<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Error::new(format!("{name} is NULL")))
}

/// # Safety
/// `start` must be null, or point at text that ends with a zero byte.
pub unsafe fn c_str<'a>(start: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller says so.
    required((!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }), name)
}

/// # Safety
/// As for [`c_str`].
pub unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller says so.
    unsafe { c_str(start, name) }?.to_str().map_err(|_| Error::new(format!("{name} is not UTF-8")))
}

/// # Safety
/// `start` must be null, or point at `count` values.
pub unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required((!start.is_null()).then_some(()), name)?;
    ensure!(start.is_aligned(), "{name} is not aligned");
    ensure!(count <= isize::MAX as usize / size_of::<T>(), "{name} cannot have {count} items");
    // SAFETY: the caller says so.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// `tk_release`.
pub type Release = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Something of C's, which is released when this is dropped.
pub struct Foreign {
    pub context: *mut c_void,
    pub release: Release,
}

// SAFETY: the header says that callbacks and releases run on any thread.
unsafe impl Send for Foreign {}
// SAFETY: the header says that callbacks run on several threads at once.
unsafe impl Sync for Foreign {}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: C gave the two together.
            unsafe { release(self.context) };
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_error_new(message: *const c_char) -> Box<Failure> {
    // SAFETY: the header asks for text.
    let message = unsafe { c_str(message, "message") }.unwrap_or(c"an error without a message");
    Box::new(Failure { kind: ErrorKind::EnvFunc, message: message.into() })
}

#[unsafe(no_mangle)]
extern "C" fn tk_error_get_kind(error: Option<&Failure>) -> i32 {
    error.map_or(0, |error| {
        1 + KINDS.iter().position(|&kind| kind == error.kind).unwrap_or(0) as i32
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_error_message(error: Option<&Failure>) -> *const c_char {
    error.map_or(c"success".as_ptr(), |error| error.message.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn tk_error_free(_error: Status) {}
