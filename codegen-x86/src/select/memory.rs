//! Addresses, and loads and stores of known length.
//!
//! Narrow integers are loaded *packed*, as they lie in memory, and then extended; and packed before
//! they are stored.

use tensorkiln_ir::kernel::{self, Access, BinaryOp, Lane, Memory, Type, Var};

use super::{Selector, width_of};
use crate::opcode::Opcode::*;
use crate::program::{Address, Base, Constant, GENERAL, Inst, Op, Reg, Regs};

/// Constant terms join a displacement up to this size. With an access's own offset, a slot's and a
/// lane's, it then fits 32 bits.
const MOST_FOLDED: u64 = 1 << 28;

/// Whether the load is of a vector of neighbouring narrow integers.
pub fn is_packed(access: &Access, ty: Type) -> bool {
    access.memory != Memory::Whole && ty.lanes > 1 && access.stride == 1
}

impl Selector<'_> {
    /// `(x, c)` such that `var` is `x + c`.
    fn split_offset(&self, var: Var) -> (Var, i32) {
        if let Some(&kernel::Inst::Binary(BinaryOp::Add, x, c)) = self.nearby(var)
            && let Some(c) = self.as_integer(self.scalar(c))
            && c.unsigned_abs() <= MOST_FOLDED
        {
            return (x, c as i32);
        }
        (var, 0)
    }

    /// `var` as an index and its scale.
    fn scaled(&self, var: Var) -> (Reg, u8) {
        if let Some(&kernel::Inst::Binary(op, x, by)) = self.nearby(var) {
            match (op, self.as_integer(self.scalar(by))) {
                (BinaryOp::Shl, Some(count @ 0..=3)) => return (self.scalar(x), 1 << count),
                (BinaryOp::Mul, Some(scale @ (2 | 4 | 8))) => return (self.scalar(x), scale as u8),
                _ => {}
            }
        }
        (self.scalar(var), 1)
    }

    pub fn based(&self, var: Var) -> Address {
        match self.program.constant(self.scalar(var)) {
            Some(&Constant::Slot(offset)) => Address::at(Base::Slots, offset),
            _ => Address::at(Base::Reg(self.scalar(var)), 0),
        }
    }

    /// The address `a + b`.
    pub fn sum(&self, a: Var, b: Var) -> Address {
        let is_base = self.scaled(a).1 == 1 && self.based(b).base != Base::Slots;
        let (base, index) = if is_base { (a, b) } else { (b, a) };
        Address { index: Some(self.scaled(index)), ..self.based(base) }
    }

    pub fn address(&self, var: Var, offset: i32) -> Address {
        let (var, extra) = self.split_offset(var);
        let address = match self.nearby(var) {
            Some(&kernel::Inst::Binary(BinaryOp::Add, a, b))
                if self.as_integer(self.scalar(b)).is_none() =>
            {
                self.sum(a, b)
            }
            _ => self.based(var),
        };
        Address { displacement: address.displacement + offset + extra, ..address }
    }

    pub fn load_volatile(&mut self, address: Var) -> Reg {
        self.pinned(Inst::new(Op::Volatile, 4, &[]).at(self.address(address, 0)), GENERAL)
    }

    pub fn load_scalar(&mut self, lane: Lane, memory: Memory, address: Address) -> Reg {
        let opcode = match (memory, lane) {
            (Memory::I8, _) => Movsx8,
            (Memory::U8, _) => Movzx8,
            (Memory::I16, _) => Movsx16,
            (Memory::U16, _) => Movzx16,
            (_, Lane::F32) => Vmovss,
            (_, Lane::F64) => Vmovsd,
            _ => Mov,
        };
        self.emit(Inst::plain(opcode, width_of(lane.by(1)), &[]).at(address))
    }

    pub fn store_scalar(&mut self, lane: Lane, memory: Memory, address: Address, value: Reg) {
        let width = width_of(lane.by(1));
        let store = |opcode| Inst::plain(opcode, width, &[value]);
        let inst = match (memory.bytes(lane), lane, self.as_immediate(width, value)) {
            (1, ..) => store(MovStore8),
            (2, ..) => store(MovStore16),
            (_, Lane::F32, _) => store(VmovssStore),
            (_, Lane::F64, _) => store(VmovsdStore),
            (.., Some(immediate)) => Inst::plain(MovStoreImm, width, &[]).with(immediate),
            _ => store(MovStore),
        };
        self.push(inst.at(address));
    }

    /// Loads exactly `bytes`, and clears the rest of the register. Above 32, they must be 64.
    pub fn load_bytes(&mut self, address: Address, bytes: usize) -> Reg {
        if bytes > 16 && !bytes.is_power_of_two() {
            let halves =
                [self.load_bytes(address, 16), self.load_bytes(address.plus(16), bytes - 16)];
            return self.join(halves, 4);
        }
        let mut load = |opcode, width| self.emit(Inst::plain(opcode, width, &[]).at(address));
        let (mut vector, mut done) = match bytes {
            16.. => return load(Vmovups, bytes as u8),
            8.. => (load(Vmovsd, 16), 8),
            4.. => (load(Vmovss, 16), 4),
            _ => (self.constant(Constant::Repeated { bits: 0, width: 16 }), 0),
        };
        for (size, opcode, width) in [(4, Vpinsrd, 4), (2, Vpinsrw, 16), (1, Vpinsrb, 16)] {
            if bytes - done >= size {
                let insert = Inst::plain(opcode, width, &[vector]).at(address.plus(done));
                vector = self.emit(insert.with((done / size) as i32));
                done += size;
            }
        }
        vector
    }

    /// Stores the first `bytes` of `vector`. Above 32, they must be 64.
    pub fn store_bytes(&mut self, address: Address, bytes: usize, vector: Reg) {
        if bytes > 16 && !bytes.is_power_of_two() {
            self.store_bytes(address, 16, vector);
            let upper = self.piece(vector, 4, 4);
            return self.store_bytes(address.plus(16), bytes - 16, upper);
        }
        let mut store =
            |opcode, width| self.push(Inst::plain(opcode, width, &[vector]).at(address));
        let mut done = if bytes < 4 { 0 } else { 1 << bytes.ilog2() };
        match done {
            16.. => store(VmovupsStore, bytes as u8),
            8 => store(VmovsdStore, 16),
            4 => store(VmovssStore, 16),
            _ => {}
        }
        for (size, opcode) in [(4, VpextrdStore), (2, VpextrwStore), (1, VpextrbStore)] {
            if bytes - done >= size {
                let extract = Inst::plain(opcode, 16, &[vector]).at(address.plus(done));
                self.push(extract.with((done / size) as i32));
                done += size;
            }
        }
    }

    pub fn extend(&mut self, packed: Reg, memory: Memory, part: Type) -> Reg {
        let opcode = match memory {
            Memory::Whole => return packed,
            Memory::I8 => Vpmovsxbd,
            Memory::U8 => Vpmovzxbd,
            Memory::I16 => Vpmovsxwd,
            Memory::U16 => Vpmovzxwd,
        };
        self.op(opcode, width_of(part), &[packed])
    }

    pub fn pack(&mut self, vector: Reg, memory: Memory, part: Type) -> Reg {
        let (size, width) = (memory.bytes(part.lane), width_of(part));
        if memory == Memory::Whole {
            return vector;
        }
        if self.machine.has_avx512() {
            return self.op(if size == 1 { Vpmovdb } else { Vpmovdw }, width, &[vector]);
        }
        // Each 16 bytes are packed to their own front, and then the fronts are put together.
        let picks = if size == 1 { [0x0c08_0400; 2] } else { [0x0504_0100, 0x0d0c_0908] };
        let picks = self.constant(Constant::Repeated { bits: picks[0] | picks[1] << 32, width });
        let fronts = self.op(Vpshufb, width, &[vector, picks]);
        match (width, size) {
            (16, _) => fronts,
            (_, 1) => {
                let upper = self.piece(fronts, 4, 4);
                self.op(Vunpcklps, 16, &[fronts, upper])
            }
            _ => self.op_with(Vpermpd, 32, &[fronts], 0b10_00),
        }
    }

    /// The parts of a vector of neighbouring lanes, as they lie in memory.
    pub fn load_packed(&mut self, access: &Access, ty: Type) -> Regs {
        let spans = self.spans(access, ty);
        spans.iter().map(|span| self.load_span(span)).collect()
    }

    pub fn load(&mut self, access: &Access, ty: Type) -> Regs {
        let (address, part) = (self.address(access.address, access.offset), self.part(ty));
        if ty.lanes == 1 {
            return Regs::from_slice(&[self.load_scalar(ty.lane, access.memory, address)]);
        }
        let (stride, size) = (usize::from(access.stride), access.memory.bytes(ty.lane));
        if stride == 1 {
            return self.load_packed(access, ty);
        }
        let span = ((ty.lanes - 1) * stride + 1) * size;
        if (3 * stride + 1) * size <= 16 && span >= 16 && access.memory != Memory::Whole {
            let firsts = (0..ty.lanes).step_by(part.lanes);
            return firsts.map(|first| self.load_scattered(access, part, first, span)).collect();
        }
        // Whole registers cover the lanes. The last moves back, so that it ends with the last lane.
        let latest = (ty.lanes - 1) * stride + 1 - part.lanes;
        let start = |number: usize| (number * part.lanes).min(latest);
        let load = |number| {
            let packed = self.load_bytes(address.plus(start(number) * size), part.lanes * size);
            self.extend(packed, access.memory, part)
        };
        let sources: Regs = (0..stride * ty.lanes / part.lanes).map(load).collect();
        self.pick_lanes(&sources, part, ty, |lane| {
            let number = lane * stride / part.lanes;
            number * part.lanes + lane * stride - start(number)
        })
    }

    /// The part from lane `first` on of narrow integers with a stride, which take `span` bytes in
    /// all. Each four lanes are picked from 16 bytes of their own.
    fn load_scattered(&mut self, access: &Access, part: Type, first: usize, span: usize) -> Reg {
        let (address, size) =
            (self.address(access.address, access.offset), access.memory.bytes(part.lane));
        let place = |lane: usize| (first + lane) * usize::from(access.stride) * size;
        let window = |lane: usize| place(lane / 4 * 4).min(span - 16);
        let windows =
            (0..part.lanes).step_by(4).map(|lane| self.load_bytes(address.plus(window(lane)), 16));
        let windows: Regs = windows.collect();
        let bytes = self.pick_lanes(&windows, part.lane.by(4), part, |lane| lane)[0];
        // A signed lane goes to the top of its word, to be shifted down. A pick of 0x80 gives 0.
        let (unused, width) =
            (if access.memory.is_signed() { 4 - size } else { 0 }, width_of(part));
        let picks = self.words(width, |lane| {
            let mut picks = [0x80; 4];
            (0..size)
                .for_each(|byte| picks[unused + byte] = (place(lane) - window(lane) + byte) as u8);
            u32::from_le_bytes(picks)
        });
        let lanes = self.op(Vpshufb, width, &[bytes, picks]);
        if unused == 0 {
            lanes
        } else {
            self.op_with(VpsradImm, width, &[lanes], 8 * unused as i32)
        }
    }

    pub fn store(&mut self, access: &Access, value: Var) {
        let ty = self.ty(value);
        if ty.lanes == 1 {
            let address = self.address(access.address, access.offset);
            // One lane goes straight from its vector, so that no register need hold it.
            if let Some(&kernel::Inst::Extract(vector, lane)) = self.definitions[value]
                && (access.memory, ty.lane.bits()) == (Memory::Whole, 32)
                && lane % 4 > 0
            {
                let (lane, lanes) = (usize::from(lane), self.part(self.ty(vector)).lanes);
                let piece = self.piece(self.values[vector][lane / lanes], lane % lanes / 4 * 4, 4);
                return self.push(
                    Inst::plain(VpextrdStore, 16, &[piece]).at(address).with(lane as i32 % 4),
                );
            }
            return self.store_scalar(ty.lane, access.memory, address, self.scalar(value));
        }
        if let Some(halves) =
            self.packed_halves(value).filter(|_| access.memory.bytes(ty.lane) == 2)
        {
            let spans = self.spans(access, ty);
            return spans.iter().zip(halves).for_each(|(span, part)| self.store_span(span, part));
        }
        for (span, part) in self.spans(access, ty).iter().zip(self.parts(value)) {
            let packed = self.pack(part, access.memory, self.part(ty));
            self.store_span(span, packed);
        }
    }
}
