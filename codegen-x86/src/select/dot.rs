//! Dot products of small integers, and tables of them.

use tensorkiln_ir::kernel::{Dot, Type};

use super::{Selector, width_of};
use crate::opcode::Opcode::{self, *};
use crate::program::Reg;

impl Selector<'_> {
    pub fn dot(&mut self, dot: Dot, part: Type, [sum, a, b]: [Reg; 3]) -> Reg {
        let width = width_of(part);
        let has_vnni = self.machine.isa.has_vnni();
        match (dot, has_vnni) {
            (Dot::U8I8Halves, _) => self.accumulate([Vpmaddubsw, Vpaddw], width, [sum, a, b]),
            (Dot::I16, false) => self.accumulate([Vpmaddwd, Vpaddd], width, [sum, a, b]),
            (Dot::I16, true) => self.op(Vpdpwssd, width, &[sum, a, b]),
            (Dot::U8I8, true) => self.op(Vpdpbusd, width, &[sum, a, b]),
            (Dot::I8, true) => {
                // Flipping a byte's top bit adds 128, which is also how that bit alone is read.
                let [zero, top] = [0, 0x8080_8080].map(|bits| self.repeated(part, bits));
                let raised = self.op(Vpxor, width, &[a, top]);
                let biased = self.op(Vpdpbusd, width, &[sum, raised, b]);
                let bias = self.op(Vpdpbusd, width, &[zero, top, b]);
                self.op(Vpsubd, width, &[biased, bias])
            }
            (Dot::U8I8 | Dot::I8, false) => {
                // `vpmaddubsw` saturates, so the even and the odd bytes are widened in place.
                let a = self.even_and_odd(part, a, dot == Dot::I8);
                let b = self.even_and_odd(part, b, true);
                (0..2).fold(sum, |sum, side| self.dot(Dot::I16, part, [sum, a[side], b[side]]))
            }
        }
    }

    pub fn look_up(&mut self, part: Type, bytes: Reg, table: [u8; 16]) -> Reg {
        let (width, nibbles) = (width_of(part), self.repeated(part, 0x0f0f_0f0f));
        let table = self.words(width, |word| u32::from_le_bytes(table.as_chunks().0[word % 4]));
        let places = self.op(Vpand, width, &[bytes, nibbles]);
        self.op(Vpshufb, width, &[table, places])
    }

    fn accumulate(
        &mut self,
        [multiply, add]: [Opcode; 2],
        width: u8,
        [sum, a, b]: [Reg; 3],
    ) -> Reg {
        let products = self.op(multiply, width, &[a, b]);
        if self.is_repeated(sum, 0) { products } else { self.op(add, width, &[sum, products]) }
    }

    fn even_and_odd(&mut self, part: Type, bytes: Reg, signed: bool) -> [Reg; 2] {
        let width = width_of(part);
        if signed {
            let raised = self.op_with(VpsllwImm, width, &[bytes], 8);
            return [raised, bytes].map(|pairs| self.op_with(VpsrawImm, width, &[pairs], 8));
        }
        let low = self.repeated(part, 0x00ff_00ff);
        [self.op(Vpand, width, &[bytes, low]), self.op_with(VpsrlwImm, width, &[bytes], 8)]
    }
}
