//! The loads and stores of each part of a vector, of which a count may leave only some lanes.
//!
//! AVX-512 masks any access. AVX2 masks only lanes of 32 or 64 bits, so narrower ones go in pieces:
//! one for each bit of the count.

use smallvec::SmallVec;
use tensorkiln_ir::kernel::{Access, BinaryOp, Lane, Type, Var};

use super::Selector;
use crate::opcode::Condition;
use crate::opcode::Opcode::{self, *};
use crate::program::{Address, Base, Constant, Inst, Reg, Regs};

/// The memory of one part.
pub struct Span {
    address: Address,
    /// The number of its first lane in the whole vector.
    first: usize,
    lanes: usize,
    /// The bytes of one lane.
    size: usize,
    extent: Extent,
}

/// Which lanes of a part are touched.
#[derive(Clone, Copy)]
enum Extent {
    First(usize),
    /// Those of a mask register.
    Masked(Reg),
    /// Those below this count, which is of the whole vector.
    Counted(Var),
}

impl Span {
    fn width(&self) -> u8 {
        (self.lanes * self.size).max(16) as u8
    }

    /// The instructions that load and store under a mask register.
    fn masked(&self) -> [Opcode; 2] {
        match self.size {
            1 => [Vmovdqu8, Vmovdqu8Store],
            2 => [Vmovdqu16, Vmovdqu16Store],
            4 => [Vmovups, VmovupsStore],
            _ => [Vmovupd, VmovupdStore],
        }
    }
}

impl Selector<'_> {
    pub fn spans(&mut self, access: &Access, ty: Type) -> SmallVec<[Span; 4]> {
        let address = self.address(access.address, access.offset);
        let (lanes, size) = (self.part(ty).lanes, access.memory.bytes(ty.lane));
        let spans = (0..ty.lanes).step_by(lanes).map(|first| {
            let extent =
                access.count.map_or(Extent::First(lanes), |it| self.extent(it, first, lanes));
            Span { address: address.plus(first * size), first, lanes, size, extent }
        });
        spans.collect()
    }

    fn extent(&mut self, count: Var, first: usize, lanes: usize) -> Extent {
        let known = self.as_integer(self.scalar(count));
        let known =
            known.map(|count| (count.max(0) - first as i64).clamp(0, lanes as i64) as usize);
        match (known, self.machine.has_avx512()) {
            (Some(used), masks) if !masks || used == 0 || used.is_power_of_two() => {
                Extent::First(used)
            }
            (Some(used), _) => Extent::Masked(self.constant(Constant::Mask((1 << used) - 1))),
            (None, false) => Extent::Counted(count),
            (None, true) => Extent::Masked(self.invariant(count, |s| {
                let (used, ones) = (s.lanes_in_use(count, first, lanes), s.integer(-1));
                let bits = s.op(Bzhi, 4, &[ones, used]);
                s.op(KmovwIn, 16, &[bits])
            })),
        }
    }

    /// How many of the `lanes` from `first` on are below `count`.
    fn lanes_in_use(&mut self, count: Var, first: usize, lanes: usize) -> Reg {
        let [low, high] = [first, first + lanes].map(|bound| self.integer(bound as i64));
        let raised = self.integer_binary(BinaryOp::Max, 8, self.scalar(count), low);
        let clamped = self.integer_binary(BinaryOp::Min, 8, raised, high);
        self.subtract(8, clamped, low)
    }

    /// The mask that `vmaskmovps` needs.
    fn words_in_use(&mut self, count: Var, span: &Span) -> Reg {
        self.invariant(count, |s| {
            let (used, width) = (s.lanes_in_use(count, span.first, span.lanes), span.width());
            let used = s.broadcast(Lane::I32.by(usize::from(width) / 4), used);
            let numbers = s.words(width, |word| (4 * word / span.size) as u32);
            s.op(Vpcmpgtd, width, &[used, numbers])
        })
    }

    /// The address of the piece of `piece` lanes. The larger pieces that `used` has come before it.
    fn piece_address(&mut self, span: &Span, used: Reg, piece: usize) -> Address {
        if 2 * piece >= span.lanes {
            return span.address;
        }
        let (base, before) =
            (self.lea(8, span.address), self.op_with(AndImm, 4, &[used], -2 * piece as i32));
        Address { base: Base::Reg(base), index: Some((before, span.size as u8)), displacement: 0 }
    }

    pub fn load_span(&mut self, span: &Span) -> Reg {
        let zero = self.constant(Constant::Repeated { bits: 0, width: span.width() });
        match span.extent {
            Extent::First(0) => zero,
            Extent::First(used) => self.load_bytes(span.address, used * span.size),
            Extent::Masked(mask) => {
                let load = Inst::plain(span.masked()[0], span.width(), &[]).at(span.address);
                self.emit(Inst { mask: Some(mask), ..load })
            }
            Extent::Counted(count) if span.size >= 4 => {
                let mask = self.words_in_use(count, span);
                self.emit(Inst::plain(Vmaskmovps, span.width(), &[mask]).at(span.address))
            }
            Extent::Counted(count) => {
                let used = self.invariant(count, |s| s.lanes_in_use(count, span.first, span.lanes));
                // From the last piece back, each moving those after it up.
                (0..=span.lanes.ilog2()).map(|bit| 1 << bit).fold(zero, |later, piece: usize| {
                    self.when(self.any_bits(used, piece), later, |s| {
                        let (address, bytes) =
                            (s.piece_address(span, used, piece), piece * span.size);
                        let own = s.load_bytes(address, bytes);
                        if later == zero || piece == span.lanes {
                            return own;
                        }
                        let later = s.op_with(VpslldqImm, 16, &[later], bytes as i32);
                        s.op(Vpor, 16, &[later, own])
                    })
                })
            }
        }
    }

    pub fn store_span(&mut self, span: &Span, packed: Reg) {
        match span.extent {
            Extent::First(used) => self.store_bytes(span.address, used * span.size, packed),
            Extent::Masked(mask) => {
                let store = Inst::plain(span.masked()[1], span.width(), &[packed]).at(span.address);
                self.push(Inst { mask: Some(mask), ..store });
            }
            Extent::Counted(count) if span.size >= 4 => {
                // A masked store is slow, on AMD's processors above all.
                let end = self.integer((span.first + span.lanes) as i64);
                let is_short = self.compare_integers(Condition::Less, 8, self.scalar(count), end);
                self.branch(is_short, [false; 2], |s, arm| {
                    if arm == 0 {
                        let sources = [s.words_in_use(count, span), packed];
                        s.push(
                            Inst::plain(VmaskmovpsStore, span.width(), &sources).at(span.address),
                        );
                    } else {
                        s.store_bytes(span.address, span.lanes * span.size, packed);
                    }
                    Some(Regs::new())
                });
            }
            Extent::Counted(count) => {
                let used = self.invariant(count, |s| s.lanes_in_use(count, span.first, span.lanes));
                (0..=span.lanes.ilog2()).rev().map(|bit| 1 << bit).fold(
                    packed,
                    |left, piece: usize| {
                        self.when(self.any_bits(used, piece), left, |s| {
                            let (address, bytes) =
                                (s.piece_address(span, used, piece), piece * span.size);
                            s.store_bytes(address, bytes, left);
                            s.op_with(VpsrldqImm, 16, &[left], bytes as i32)
                        })
                    },
                );
            }
        }
    }
}
