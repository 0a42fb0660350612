//! Gathers, as a load for each lane.
//!
//! The processors' own gathers take longer than this on AMD, and several times as long on the Intel
//! processors whose microcode guards against Downfall.

use tensorkiln_ir::kernel::{Lane, Memory, Type, Var};

use super::Selector;
use super::lanes::words_of;
use crate::opcode::Opcode::*;
use crate::program::{Address, Inst, Reg, Regs};

impl Selector<'_> {
    pub fn gather(&mut self, memory: Memory, address: Var, indices: Var, ty: Type) -> Regs {
        let (base, size) = (self.based(address), memory.bytes(ty.lane) as u8);
        let piece = ty.lane.by(4 / words_of(ty.lane));
        let pieces = (0..ty.lanes).step_by(piece.lanes).map(|first| {
            let mut vector = None;
            for at in 0..piece.lanes {
                let index = Some((self.index(indices, first + at), size));
                vector = Some(self.load_lane(piece, memory, vector, at, Address { index, ..base }));
            }
            vector
        });
        let pieces: Regs = pieces.flatten().collect();
        self.pick_lanes(&pieces, piece, ty, |lane| lane)
    }

    /// One lane of `indices` as an `i64`. Those of an `i32` vector leave it two at a time.
    fn index(&mut self, indices: Var, at: usize) -> Reg {
        let Type { lane, lanes } = self.part(self.ty(indices));
        if lane == Lane::I64 {
            return self.extract(indices, at);
        }
        let pair = self.lane(Lane::I64, self.values[indices][at / lanes], at % lanes / 2);
        match at % 2 {
            0 => self.op(Movsxd, 8, &[pair]),
            _ => self.op_with(SarImm, 8, &[pair], 32),
        }
    }

    /// The 16 bytes of `earlier`, which hold the lanes before `at`, with that lane from memory.
    fn load_lane(
        &mut self,
        piece: Type,
        memory: Memory,
        earlier: Option<Reg>,
        at: usize,
        address: Address,
    ) -> Reg {
        let (inst, at) = match (memory, earlier, piece.lanes) {
            (Memory::Whole, None, 4) => (Inst::plain(Vmovss, 16, &[]), None),
            (Memory::Whole, None, _) => (Inst::plain(Vmovsd, 16, &[]), None),
            (Memory::Whole, Some(earlier), 4) => {
                (Inst::plain(Vinsertps, 16, &[earlier]), Some(at << 4))
            }
            (Memory::Whole, Some(earlier), _) => (Inst::plain(Vpinsrd, 8, &[earlier]), Some(at)),
            _ => {
                let scalar = self.load_scalar(piece.lane, memory, address);
                return match earlier {
                    Some(earlier) => self.with_lane(piece, earlier, at, scalar),
                    None => self.op(Vmovd, 4, &[scalar]),
                };
            }
        };
        self.emit(Inst { immediate: at.map(|at| at as i32), ..inst.at(address) })
    }
}
