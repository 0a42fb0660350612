//! Loads and stores. Cranelift has no masked access, so a short vector goes part by part and then
//! lane by lane: in a straight line if its count is known, and else past a test of each.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self, InstBuilder, MemFlagsData, Value, types};
use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{Access, Lane, Memory, Type, Var};

use crate::translate::{Parts, Translator, arguments, part_count, part_lanes, part_type};

const FLAGS: MemFlagsData = MemFlagsData::new().with_notrap();

/// Where the lanes of one access are.
#[derive(Clone, Copy)]
struct Lanes {
    ty: Type,
    memory: Memory,
    address: Value,
    offset: i32,
    stride: usize,
}

impl Lanes {
    fn offset(&self, lane: usize) -> i32 {
        self.offset + (lane * self.stride * self.memory.bytes(self.ty.lane)) as i32
    }
}

/// A piece of an access, by the number of its first lane.
#[derive(Clone, Copy)]
enum Piece {
    Part(usize),
    Lane(usize),
}

impl Translator<'_> {
    fn lanes(&mut self, access: &Access, ty: Type) -> Lanes {
        let (address, stride) = (self.scalar(access.address), access.stride.into());
        Lanes { ty, memory: access.memory, address, offset: access.offset, stride }
    }

    pub(crate) fn load(&mut self, access: &Access, ty: Type) -> Parts {
        let (lanes, width) = (self.lanes(access, ty), part_lanes(ty));
        if access.count.is_none() {
            return (0..ty.lanes)
                .step_by(width)
                .map(|first| self.load_part(lanes, first))
                .collect();
        }
        let zeros = self.constant(ty, 0);
        self.pieces(ty, access.count, zeros, &mut |this, piece, parts| match piece {
            Piece::Part(first) => parts[first / width] = this.load_part(lanes, first),
            Piece::Lane(lane) => {
                let (part, scalar) = (&mut parts[lane / width], this.load_lane(lanes, lane));
                *part = this.builder.ins().insertlane(*part, scalar, (lane % width) as u8);
            }
        })
    }

    pub(crate) fn gather(&mut self, memory: Memory, address: Var, indices: Var, ty: Type) -> Parts {
        let (base, width) = (self.scalar(address), part_lanes(ty));
        let mut parts = Parts::new();
        for lane in 0..ty.lanes {
            let mut index = self.extract(indices, lane);
            if self.ty(indices).lane == Lane::I32 {
                index = self.builder.ins().sextend(types::I64, index);
            }
            let scale = i64::from(memory.bytes(ty.lane).ilog2());
            let distance = self.builder.ins().ishl_imm_u(index, scale);
            let address = self.builder.ins().iadd(base, distance);
            let scalar = self.load_lane(Lanes { ty, memory, address, offset: 0, stride: 1 }, 0);
            match parts.get_mut(lane / width) {
                Some(part) => {
                    *part = self.builder.ins().insertlane(*part, scalar, (lane % width) as u8)
                }
                None => parts.push(self.builder.ins().scalar_to_vector(part_type(ty), scalar)),
            }
        }
        parts
    }

    pub(crate) fn store(&mut self, access: &Access, value: Var) {
        let ty = self.ty(value);
        let (lanes, width, parts) = (self.lanes(access, ty), part_lanes(ty), self.parts(value));
        self.pieces(ty, access.count, Vec::new(), &mut |this, piece, _| match piece {
            Piece::Part(first) => this.store_part(lanes, first, parts[first / width]),
            Piece::Lane(lane) => {
                let scalar =
                    this.builder.ins().extractlane(parts[lane / width], (lane % width) as u8);
                this.store_lane(lanes, lane, scalar);
            }
        });
    }

    /// Calls `touch` on pieces that cover the lanes below `count`, and gives `parts` as it left them.
    fn pieces(
        &mut self,
        ty: Type,
        count: Option<Var>,
        mut parts: Parts,
        touch: &mut dyn FnMut(&mut Self, Piece, &mut Parts),
    ) -> Parts {
        let width = part_lanes(ty);
        let Some(count) = count.filter(|&count| self.known(count).is_none()) else {
            let known = count.and_then(|count| self.known(count));
            let count =
                known.map_or(ty.lanes, |count| (count as i64).clamp(0, ty.lanes as i64) as usize);
            let whole = count / width * width;
            let pieces =
                (0..whole).step_by(width).map(Piece::Part).chain((whole..count).map(Piece::Lane));
            pieces.for_each(|piece| touch(self, piece, &mut parts));
            return parts;
        };
        let (count, merge) = (self.scalar(count), self.builder.create_block());
        // Goes on in a new block if there is a lane `last`, and else jumps.
        let require = |this: &mut Self, last: usize, otherwise: ir::Block, values: &[Value]| {
            let next = this.builder.create_block();
            let enough =
                this.builder.ins().icmp_imm_s(IntCC::SignedGreaterThan, count, last as i64);
            this.builder.ins().brif(enough, next, &[], otherwise, &arguments(values));
            this.builder.switch_to_block(next);
        };
        let mut short = Vec::new();
        for first in (0..part_count(ty)).map(|part| part * width) {
            let block = self.builder.create_block();
            require(self, first + width - 1, block, &[]);
            short.push((block, first, parts.clone()));
            touch(self, Piece::Part(first), &mut parts);
        }
        self.builder.ins().jump(merge, &arguments(&parts));
        for (block, first, mut parts) in short {
            self.builder.switch_to_block(block);
            for lane in first..first + width - 1 {
                require(self, lane, merge, &parts);
                touch(self, Piece::Lane(lane), &mut parts);
            }
            self.builder.ins().jump(merge, &arguments(&parts));
        }
        let merged =
            parts.iter().map(|_| self.builder.append_block_param(merge, part_type(ty))).collect();
        self.builder.switch_to_block(merge);
        merged
    }

    fn load_lane(&mut self, lanes: Lanes, lane: usize) -> Value {
        let (ty, address, offset) =
            (part_type(lanes.ty).lane_type(), lanes.address, lanes.offset(lane));
        let emit = self.builder.ins();
        match lanes.memory {
            Memory::Whole => emit.load(ty, FLAGS, address, offset),
            Memory::I8 => emit.sload8(ty, FLAGS, address, offset),
            Memory::U8 => emit.uload8(ty, FLAGS, address, offset),
            Memory::I16 => emit.sload16(ty, FLAGS, address, offset),
            Memory::U16 => emit.uload16(ty, FLAGS, address, offset),
        }
    }

    fn load_part(&mut self, lanes: Lanes, first: usize) -> Value {
        let (ty, address, offset) = (part_type(lanes.ty), lanes.address, lanes.offset(first));
        let width = part_lanes(lanes.ty);
        match (lanes.memory, lanes.stride) {
            _ if width == 1 => self.load_lane(lanes, 0),
            (Memory::Whole, 1) => self.builder.ins().load(ty, FLAGS, address, offset),
            (Memory::I16, 1) => self.builder.ins().sload16x4(FLAGS, address, offset),
            (Memory::U16, 1) => self.builder.ins().uload16x4(FLAGS, address, offset),
            (Memory::I8 | Memory::U8, 1) => {
                let word = self.builder.ins().load(types::F32, FLAGS, address, offset);
                let vector = self.builder.ins().scalar_to_vector(types::F32X4, word);
                let bytes = self.cast(types::I8X16, vector);
                let halves = self.widen(bytes, lanes.memory.is_signed())[0];
                self.widen(halves, lanes.memory.is_signed())[0]
            }
            (Memory::I8 | Memory::U8, stride) if self.isa != Isa::Sse2 => {
                // Two loads of two lanes each, the second ending with the last lane.
                let span = 3 * stride + 1;
                let pieces = if span < 8 { types::F32X4 } else { types::F64X2 };
                let size = pieces.lane_type().bytes() as usize;
                let [low, high] = [0, span - size].map(|extra| {
                    self.builder.ins().load(
                        pieces.lane_type(),
                        FLAGS,
                        address,
                        offset + extra as i32,
                    )
                });
                let both = self.builder.ins().scalar_to_vector(pieces, low);
                let both = self.builder.ins().insertlane(both, high, 1);
                let places = [0, stride, 2 * size - 1 - stride, 2 * size - 1];
                let repeated =
                    self.pick_bytes(both, both, places.map(|at| [at as u8; 4]).as_flattened());
                let (repeated, unused) =
                    (self.cast(ty, repeated), self.builder.ins().iconst(types::I32, 24));
                match lanes.memory.is_signed() {
                    true => self.builder.ins().sshr(repeated, unused),
                    false => self.builder.ins().ushr(repeated, unused),
                }
            }
            (Memory::Whole, 2) if width == 4 => {
                // The second load overlaps the first, so that it ends with the last lane.
                let [a, b] = [0, 12]
                    .map(|extra| self.builder.ins().load(ty, FLAGS, address, offset + extra));
                let even = self.pick_words([(a, 0), (a, 2), (b, 1), (b, 3)]);
                self.cast(ty, even)
            }
            _ => {
                let scalar = self.load_lane(lanes, first);
                let start = self.builder.ins().scalar_to_vector(ty, scalar);
                (1..width).fold(start, |vector, lane| {
                    let scalar = self.load_lane(lanes, first + lane);
                    self.builder.ins().insertlane(vector, scalar, lane as u8)
                })
            }
        }
    }

    fn store_lane(&mut self, lanes: Lanes, lane: usize, value: Value) {
        let (address, offset) = (lanes.address, lanes.offset(lane));
        match lanes.memory {
            Memory::Whole => self.builder.ins().store(FLAGS, value, address, offset),
            Memory::I8 | Memory::U8 => self.builder.ins().istore8(FLAGS, value, address, offset),
            Memory::I16 | Memory::U16 => self.builder.ins().istore16(FLAGS, value, address, offset),
        };
    }

    fn store_part(&mut self, lanes: Lanes, first: usize, part: Value) {
        if lanes.memory == Memory::Whole || lanes.ty.lanes == 1 {
            return self.store_lane(lanes, first, part);
        }
        let size = lanes.memory.bytes(lanes.ty.lane);
        let packed = if self.isa == Isa::Sse2 {
            // With the low bits sign-extended, packs that saturate keep them as they are.
            let unused = self.builder.ins().iconst(types::I32, 32 - 8 * size as i64);
            let raised = self.builder.ins().ishl(part, unused);
            let extended = self.builder.ins().sshr(raised, unused);
            let halves = self.builder.ins().snarrow(extended, extended);
            if size == 1 { self.builder.ins().snarrow(halves, halves) } else { halves }
        } else {
            let bytes: Vec<u8> =
                (0..16).map(|at| ((at / size * 4 + at % size) % 16) as u8).collect();
            self.pick_bytes(part, part, &bytes)
        };
        let packed = self.cast(if size == 1 { types::F32X4 } else { types::F64X2 }, packed);
        let low = self.builder.ins().extractlane(packed, 0);
        self.builder.ins().store(FLAGS, low, lanes.address, lanes.offset(first));
    }
}
