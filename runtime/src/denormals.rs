//! The calling thread's treatment of denormal numbers.

use std::arch::asm;

/// Sets the thread's mode, and puts the earlier one back when dropped.
pub(crate) struct DenormalMode {
    earlier: Option<u64>,
}

impl DenormalMode {
    #[inline]
    pub(crate) fn set(flush: bool) -> Self {
        let earlier = read();
        let wanted = if flush { earlier | FLUSH } else { earlier & !FLUSH };
        if wanted != earlier {
            write(wanted);
        }
        Self { earlier: (wanted != earlier).then_some(earlier) }
    }

    pub(crate) fn flushes() -> bool {
        read() & FLUSH != 0
    }
}

impl Drop for DenormalMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(earlier) = self.earlier {
            write(earlier);
        }
    }
}

/// Flush-to-zero and denormals-are-zero in MXCSR; on aarch64, FZ in FPCR, which does both.
const FLUSH: u64 = if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 };

#[inline]
fn read() -> u64 {
    #[cfg(target_arch = "x86_64")]
    {
        let mut control = 0_u32;
        // SAFETY: this writes four bytes to a local variable.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut control, options(nostack, preserves_flags)) };
        control.into()
    }
    #[cfg(target_arch = "aarch64")]
    {
        let control;
        // SAFETY: this only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) control, options(nostack, preserves_flags)) };
        control
    }
}

#[inline]
fn write(control: u64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: only the denormal bits differ from what was read, and only while kernels run.
    unsafe {
        asm!("ldmxcsr [{}]", in(reg) &(control as u32), options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: only the denormal bit differs from what was read, and only while kernels run.
    unsafe {
        asm!("msr fpcr, {}", in(reg) control, options(nostack));
    }
}
