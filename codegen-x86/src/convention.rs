//! The two C calling conventions of x86-64. Registers are named by their numbers in the encoding.

use regalloc2::RegClass;

use crate::program::{GENERAL, VECTOR};

pub const RAX: u8 = 0;
pub const RDX: u8 = 2;
pub const RSP: u8 = 4;
pub const RBP: u8 = 5;
pub const R11: u8 = 11;

/// How arguments are passed, and which registers a call keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Convention {
    /// That of Linux and macOS.
    SystemV,
    /// That of Windows.
    Windows,
}

/// Where an argument goes.
pub(crate) enum Place {
    Register(u8),
    /// This far above the caller's stack pointer.
    Stack(usize),
}

impl Convention {
    /// The place of each argument, and the bytes that the caller sets aside on the stack.
    pub(crate) fn places(self, classes: impl Iterator<Item = RegClass>) -> (Vec<Place>, usize) {
        let (mut general, mut vector) = ([7, 6, 2, 1, 8, 9].into_iter(), 0..8);
        // Windows gives the callee room to store its four registers.
        let mut stack = if self == Self::Windows { 32 } else { 0 };
        let places = classes.enumerate().map(|(position, class)| {
            let register = match (self, class == VECTOR) {
                (Self::SystemV, false) => general.next(),
                (Self::SystemV, true) => vector.next(),
                (Self::Windows, false) => [1, 2, 8, 9].get(position).copied(),
                (Self::Windows, true) => (position < 4).then_some(position as u8),
            };
            register.map(Place::Register).unwrap_or_else(|| {
                stack += 8;
                Place::Stack(stack - 8)
            })
        });
        (places.collect(), stack)
    }

    /// Whether rbp is kept from values. Windows can unwind an aligned frame only through it.
    pub(crate) fn has_frame_pointer(self) -> bool {
        self == Self::Windows
    }

    /// Whether a function must leave the register as it found it. Of a vector register, that is
    /// asked only of the low 16 bytes.
    pub(crate) fn keeps(self, class: RegClass, number: u8) -> bool {
        let windows = self == Self::Windows;
        match class {
            GENERAL => matches!(number, 3 | 5 | 12..=15) || windows && matches!(number, 6 | 7),
            VECTOR => windows && matches!(number, 6..=15),
            _ => false,
        }
    }
}
