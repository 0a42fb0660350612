//! Random kernel IR: every instruction at every type, in loops and branches, with far more values
//! alive than there are registers.
//!
//! `test(work, out)` loads from and stores to one page at `work`, writes what it has computed to
//! `out`, and returns an `i32`. The bits of a NaN are not defined, so none is let out of a float.

use tensorkiln_ir::kernel::*;

use crate::native::{PAGE, is_emulated};

pub const OUT_BYTES: usize = 16 * PAGE;
const SLOT_BYTES: usize = 2560;
const NUMBERS: [Lane; 4] = [Lane::I32, Lane::I64, Lane::F32, Lane::F64];
const CONDITION: Type = Lane::Mask.by(1);

/// A seeded source of choices.
pub struct Dice(pub u64);

impl Dice {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.bits() as usize % end
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// The bits of a lane: mostly a small number or one at an edge.
    pub fn number(&mut self, lane: Lane) -> u64 {
        let (small, power) = (self.below(41) as i64 - 20, self.pick(&[7, 15, 24, 31, 32, 63, 64]));
        let edge = self.pick(&[1.0, -1.0, 0.999_999_9, 1.5, 0.0, -0.0, f64::INFINITY, f64::NAN]);
        let float = if self.below(4) == 0 { edge * 2_f64.powi(power) } else { small as f64 / 4.0 };
        match (lane, self.below(4)) {
            (_, 0) => self.bits(),
            (Lane::F32, _) => (float as f32).to_bits().into(),
            (Lane::F64, _) => float.to_bits(),
            (_, 1) => (1_u64 << (power % 64)).wrapping_sub(self.below(2) as u64),
            _ => (small / 3) as u64,
        }
    }
}

struct Generator<'a> {
    dice: &'a mut Dice,
    b: Builder,
    /// The numbers of lanes in use. With few, values meet each other often.
    widths: [usize; 3],
    visible: Vec<Var>,
    /// Each address that may be read and written, with the bytes there.
    memories: Vec<(Var, usize)>,
    out: Var,
    written: usize,
    callee: Option<&'a Function>,
}

pub fn module(dice: &mut Dice) -> Module {
    let mut types = [(); 13].map(|()| dice.pick(&NUMBERS).by(1));
    types[..2].fill(Type::I64);
    let result = dice.pick(&NUMBERS).by(1);
    let callee = function(dice, Builder::new("callee", types), result, None);
    let test = function(dice, Builder::new("test", [Type::I64; 2]), Type::I32, Some(&callee));
    Module { functions: vec![test, callee], data: Vec::new() }
}

fn function<const N: usize>(
    dice: &mut Dice,
    (b, parameters): (Builder, [Var; N]),
    result: Type,
    callee: Option<&Function>,
) -> Function {
    let widths = [1, dice.pick(&[4, 8, 16]), dice.pick(&[8, 12, 16, 24, 32, 32, 48, 64])];
    let (visible, memories) = (parameters[2..].to_vec(), vec![(parameters[0], PAGE)]);
    let (out, written) = (parameters[1], if callee.is_some() { 2 * PAGE } else { 0 });
    let mut g = Generator { dice, b, widths, visible, memories, out, written, callee };
    if g.dice.below(3) == 0 {
        let slot = g.b.slot(g.dice.pick(&[SLOT_BYTES, 3 * PAGE]));
        let [start, end] = [0, SLOT_BYTES as i64].map(|bound| g.b.int(bound));
        g.b.each(start, end, 32, |b, offset| {
            let [from, to] = [parameters[0], slot].map(|base| Access::at(b.add(base, offset), 0));
            let words = b.load(Lane::I32.by(8), from);
            b.store(to, words);
        });
        g.memories.push((slot, SLOT_BYTES));
    }
    let size = if callee.is_some() { 10 + g.dice.below(90) } else { 8 };
    let yields = g.block(size, &[result], result);
    g.b.finish(Some(yields[0]))
}

impl Generator<'_> {
    fn any_type(&mut self) -> Type {
        let lane = self.dice.pick(&[
            Lane::Mask,
            Lane::I32,
            Lane::I32,
            Lane::I64,
            Lane::F32,
            Lane::F32,
            Lane::F64,
        ]);
        lane.by(self.dice.pick(&self.widths))
    }

    /// Mostly a value that exists, and else a constant or a new load.
    fn value(&mut self, ty: Type) -> Var {
        let fitting: Vec<Var> =
            self.visible.iter().copied().filter(|&var| self.b.ty(var) == ty).collect();
        match self.dice.below(8) {
            0 => {
                let bits = self.dice.number(ty.lane);
                self.b.constant(ty, bits)
            }
            1..=3 if !fitting.is_empty() => fitting[fitting.len() - 1],
            4..=6 if !fitting.is_empty() => self.dice.pick(&fitting),
            _ if ty.lane == Lane::Mask => self.compare(ty),
            _ => {
                let access = self.access(ty, true);
                self.b.load(ty, access)
            }
        }
    }

    /// A value whose bits are all defined.
    fn exact(&mut self, var: Var) -> Var {
        if !self.b.ty(var).lane.is_float() {
            return var;
        }
        let (is_number, other) =
            (self.b.compare(CompareOp::Eq, var, var), self.b.number(self.b.ty(var), 1.5));
        self.b.select(is_number, var, other)
    }

    /// An `i64` from `least` on, which `bits` of some value raise.
    fn small(&mut self, least: i64, bits: i64) -> Var {
        let known = self.visible.iter().copied().rfind(|&var| self.b.ty(var) == Type::I64);
        let any = known
            .filter(|_| self.dice.below(4) > 0)
            .unwrap_or_else(|| self.b.int(self.dice.bits() as i64));
        let cut = self.b.immediate(BinaryOp::And, any, bits);
        self.b.plus(cut, least)
    }

    fn memory(&mut self, ty: Type) -> Memory {
        let narrow = [Memory::I8, Memory::U8, Memory::I16, Memory::U16];
        let is_narrow = ty.lane == Lane::I32 && self.dice.below(2) == 0;
        if is_narrow { self.dice.pick(&narrow) } else { Memory::Whole }
    }

    /// From the start or back from the end of a memory, often with its first or last element.
    fn gather(&mut self, ty: Type) -> Inst {
        let (memory, (base, bytes)) = (self.memory(ty), self.dice.pick(&self.memories));
        let count = 1 << (bytes / memory.bytes(ty.lane)).ilog2();
        let lane = self.dice.pick(&[Lane::I32, Lane::I64]);
        let any = self.value(lane.by(ty.lanes));
        match self.dice.below(2) {
            0 => Inst::Gather(memory, base, self.b.immediate(BinaryOp::And, any, count - 1)),
            _ => {
                let end = self.b.plus(base, bytes as i64);
                Inst::Gather(memory, end, self.b.immediate(BinaryOp::Or, any, -count))
            }
        }
    }

    /// It often touches the first or the last byte of its memory.
    fn access(&mut self, ty: Type, loads: bool) -> Access {
        let memory = self.memory(ty);
        let ((base, bytes), size) = (self.dice.pick(&self.memories), memory.bytes(ty.lane));
        let mut access = Access { memory, ..Access::at(base, 0) };
        match self.dice.below(if ty.lanes > 1 { 6 } else { 1 }) {
            1 if loads => access.stride = 2 + self.dice.below(3) as u8,
            2 => {
                let count = self.small(-1, ty.lanes.next_power_of_two() as i64 * 2 - 1);
                let [zero, lanes] = [0, ty.lanes as i64].map(|bound| self.b.int(bound));
                let raised = self.b.max(count, zero);
                let touched = self.b.min(raised, lanes);
                let address = self.b.step(base, touched, -(size as i64));
                return Access { address, offset: bytes as i32, count: Some(count), ..access };
            }
            _ => {}
        }
        let room = bytes - ((ty.lanes - 1) * usize::from(access.stride) + 1) * size;
        access.offset = match self.dice.below(4) {
            0 => 0,
            1 => room,
            _ => {
                let (index, scale) = (self.small(0, 7), self.dice.pick(&[1, 2, 4, 8, 12]));
                access.address = self.b.step(base, index, scale);
                4 * self.dice.below(16)
            }
        } as i32;
        access
    }

    fn compare(&mut self, ty: Type) -> Var {
        use CompareOp::*;
        let compared = self.dice.pick(&NUMBERS).by(ty.lanes);
        let op = self.dice.pick(
            &[Eq, Ne, Lt, Le, LtUnsigned, LeUnsigned]
                [..if compared.lane.is_float() { 4 } else { 6 }],
        );
        let [a, b] = [(); 2].map(|()| self.value(compared));
        self.b.pinned(Inst::Compare(op, a, b), ty)
    }

    fn binary(&mut self, ty: Type) -> Inst {
        use BinaryOp::*;
        let op = self.dice.pick(match ty.lane {
            Lane::Mask => &[And, Or, Xor],
            Lane::F32 | Lane::F64 => &[Add, Sub, Mul, Div, Min, Max, And, Or, Xor],
            _ => &[Div, Add, Add, Sub, Mul, Min, Max, And, Or, Xor, Shl, Shr, ShrUnsigned]
                [usize::from(ty.lanes > 1)..],
        });
        let second = if matches!(op, Shl | Shr | ShrUnsigned) { ty.lane.by(1) } else { ty };
        let [a, b] = [ty, second].map(|ty| {
            let operand = self.value(ty);
            if matches!(op, And | Or | Xor) { self.exact(operand) } else { operand }
        });
        Inst::Binary(op, a, b)
    }

    fn convert(&mut self, ty: Type) -> Inst {
        let from = self
            .dice
            .pick(&NUMBERS.into_iter().filter(|&lane| lane != ty.lane).collect::<Vec<_>>());
        let a = self.value(from.by(ty.lanes));
        match self.dice.below(4) {
            0 if from.bits() == ty.lane.bits() => Inst::Convert(Conversion::Bits, self.exact(a)),
            1 if (from, ty.lane) == (Lane::I32, Lane::F32) => Inst::Convert(Conversion::Half, a),
            1 if (from, ty.lane) == (Lane::F32, Lane::I32) => {
                Inst::Convert(Conversion::ToHalf, self.exact(a))
            }
            // Bochs takes the floats from 2^63 to 2^64 to be out of a `u64`'s range.
            _ if is_emulated() && from.is_float() && ty.lane == Lane::I64 => {
                Inst::Convert(Conversion::Signed, a)
            }
            _ => Inst::Convert(self.dice.pick(&[Conversion::Signed, Conversion::Unsigned]), a),
        }
    }

    /// Arbitrary, or in one of the patterns that have instructions of their own.
    fn shuffle(&mut self, ty: Type) -> Inst {
        let from = self.dice.pick(&self.widths[1..]);
        let [a, b] = [(); 2].map(|()| self.value(ty.lane.by(from)));
        let arbitrary = [(); 4].map(|()| self.dice.below(8));
        let square =
            self.dice.pick(&[[0, 4, 1, 5], [2, 6, 3, 7], [0, 1, 4, 5], [3, 3, 0, 2], arbitrary]);
        let (style, first, size) =
            (self.dice.below(7), self.dice.below(2 * from), self.dice.pick(&[1, 2, 4, 8]));
        let picks = (0..ty.lanes).map(|at| match style {
            0 => at / 4 * 4 + square[at % 4] % 4 + square[at % 4] / 4 * from,
            1 => at ^ size,
            2 => first / size * size + at,
            3 => at / size * size + first % size,
            4 => first + at * (2 + size % 3),
            5 => at % size + (at / size * first + first) * size,
            _ => self.dice.below(2 * from),
        });
        Inst::Shuffle(a, b, picks.map(|pick| (pick % (2 * from)) as u8).collect())
    }

    fn inst(&mut self, ty: Type) -> Inst {
        let (float, vector, lanes) =
            (ty.lane.is_float(), ty.lanes > 1, self.dice.pick(&self.widths[1..]));
        match self.dice.below(15) {
            14 if vector && ty.lane != Lane::Mask => self.gather(ty),
            0 | 1 if ty == Type::I64 => Inst::MaskBits(self.value(Lane::Mask.by(lanes))),
            2 if ty == Type::I32 || ty == Type::I64 => {
                let counts = [Count::Ones, Count::LeadingZeros, Count::TrailingZeros];
                Inst::Count(self.dice.pick(&counts), self.value(ty))
            }
            0 if float => {
                let ops = [UnaryOp::Sqrt, UnaryOp::Floor, UnaryOp::Ceil, UnaryOp::Nearest];
                Inst::Unary(self.dice.pick(&ops), self.value(ty))
            }
            1 | 2 if float => {
                let [a, b, c] = [(); 3].map(|()| match (self.value(ty), self.dice.below(5)) {
                    (x, 0) => self.b.immediate(BinaryOp::Xor, x, 1 << (ty.lane.bits() - 1)),
                    (x, _) => x,
                });
                Inst::Fma(a, b, c)
            }
            0 if vector && ty.lane == Lane::I32 => Inst::LaneNumbers,
            1 if vector && ty.lane == Lane::I32 => {
                Inst::LookUp(self.value(ty), [(); 16].map(|()| self.dice.below(256) as u8))
            }
            2 if vector && ty.lane == Lane::I32 => {
                let dot = self.dice.pick(&[Dot::I16, Dot::U8I8, Dot::I8, Dot::U8I8Halves]);
                Inst::Dot(dot, self.value(ty), self.value(ty), self.value(ty))
            }
            3 | 4 => {
                Inst::Select(self.value(Lane::Mask.by(ty.lanes)), self.value(ty), self.value(ty))
            }
            5 | 6 if ty.lane != Lane::Mask => self.convert(ty),
            7 if vector => Inst::Splat(self.value(ty.lane.by(1))),
            8 if vector => Inst::Insert(
                self.value(ty),
                self.value(ty.lane.by(1)),
                self.dice.below(ty.lanes) as u8,
            ),
            9 | 10 if vector => self.shuffle(ty),
            7 | 8 => Inst::Extract(self.value(ty.lane.by(lanes)), self.dice.below(lanes) as u8),
            _ => self.binary(ty),
        }
    }

    /// Writes `var` to a place of its own in `out`, while there is room.
    fn report(&mut self, var: Var) {
        let ty = self.b.ty(var);
        let bits = match ty.lane {
            Lane::Mask => {
                let [yes, no] = [7, 2].map(|bits| self.b.constant(Lane::I32.by(ty.lanes), bits));
                self.b.select(var, yes, no)
            }
            _ => self.exact(var),
        };
        let end = self.written + ty.lanes * ty.lane.bits().max(32) as usize / 8;
        if end <= OUT_BYTES {
            self.b.store(Access::at(self.out, self.written as i32), bits);
            self.written = end;
        }
    }

    fn call(&mut self, callee: &Function) {
        let mut arguments = vec![self.memories[0].0, self.out];
        arguments.extend(callee.parameters[2..].iter().map(|&var| self.value(callee.types[var])));
        let target = match self.dice.below(2) {
            0 => Callee::Local(callee.name.clone()),
            _ => {
                Callee::Indirect(self.b.pure(Inst::FunctionAddress(callee.name.clone()), Type::I64))
            }
        };
        let result = self.b.call(target, &arguments, callee.result().unwrap());
        self.visible.push(result);
    }

    /// A loop or a branch with about `size` statements.
    fn nested(&mut self, size: usize, status: Type) {
        let types: Vec<Type> = (0..self.dice.below(7)).map(|_| self.any_type()).collect();
        let (outer, initial) = (self.visible.len(), self.values(&types));
        let (open, yields) = match self.dice.below(4) {
            0 | 1 => {
                let (start, end, step) =
                    (self.small(-1, 1), self.small(0, 3), self.dice.pick(&[1, 1, 2, 5000]));
                let (open, index, current) = self.b.open_for(start, end, step, &initial);
                self.visible
                    .extend(current.into_iter().chain((self.dice.below(2) == 0).then_some(index)));
                (open, self.block(size, &types, status))
            }
            2 => {
                let first = [self.value(CONDITION), self.small(0, 3)];
                let (open, current) = self.b.open_while(&[&first, &initial[..]].concat());
                self.visible.extend(&current);
                let (yields, left) =
                    (self.block(size, &types, status), self.b.plus(current[1], -1));
                let done = self.b.compare_to(CompareOp::Lt, left, 1);
                (open, [vec![self.b.not(done), left], yields].concat())
            }
            _ => {
                let condition = self.value(CONDITION);
                let mut open = self.b.open_if(condition);
                let first = self.block(size / 2, &types, status);
                self.b.otherwise(&mut open, &first);
                self.visible.truncate(outer);
                (open, self.block(size / 2, &types, status))
            }
        };
        self.visible.truncate(outer);
        self.visible.extend(self.b.end(open, &yields));
    }

    fn values(&mut self, types: &[Type]) -> Vec<Var> {
        types.iter().map(|&ty| self.value(ty)).collect()
    }

    /// Adds about `size` statements, and gives a value of each of `yields`.
    fn block(&mut self, size: usize, yields: &[Type], status: Type) -> Vec<Var> {
        let outer = self.visible.len();
        for _ in 0..size {
            let ty = self.any_type();
            match (self.dice.below(40), self.callee) {
                (0..=1, _) if size > 4 => self.nested(size / 3, status),
                (2, Some(callee)) if self.widths[1] == 8 => self.call(callee),
                (3, _) => {
                    let rare = self.small(0, 63);
                    let (fails, status) =
                        (self.b.compare_to(CompareOp::Eq, rare, 37), self.value(status));
                    self.b.fail_if(fails, status);
                    self.b.prefetch(rare);
                }
                (4..=8, _) if ty.lane != Lane::Mask => {
                    let (value, access) = (self.value(ty), self.access(ty, false));
                    let value = self.exact(value);
                    self.b.store(access, value);
                }
                (12, _) if ty.lane != Lane::Mask => {
                    // A load must not wait for its one use past a store to the same place.
                    let ([new, other], access) =
                        ([(); 2].map(|()| self.value(ty)), self.access(ty, false));
                    let (new, old) = (self.exact(new), self.b.load(ty, access));
                    self.b.store(access, new);
                    self.visible.push(self.b.pinned(Inst::Binary(BinaryOp::Add, other, old), ty));
                }
                (9..=11, _) => {
                    let value = self.value(ty);
                    self.visible.push(value);
                }
                _ => {
                    let inst = self.inst(ty);
                    self.visible.push(self.b.pinned(inst, ty));
                }
            }
        }
        let yields = self.values(yields);
        // What is reported lives until here.
        for at in outer..self.visible.len() {
            if self.dice.below(3) > 0 {
                self.report(self.visible[at]);
            }
        }
        yields
    }
}
