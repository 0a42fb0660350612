//! Instruction selection: kernel IR to machine IR.
//!
//! A vector is a list of equal *parts*, each as wide as its number of lanes and the machine allow.
//! A vector of masks has the parts of as many `i32`: mask registers on AVX-512, and before that
//! lanes of all ones or all zeros. A scalar mask is an `i32` of 0 or 1. The bits of a register
//! above its value are arbitrary.
//!
//! Each instruction is selected where it stands, and a use may look back at its operand's
//! definition for a better form, such as an address or a compare and branch. What that leaves
//! unused is dropped later, as loads are folded later.

mod calls;
mod control;
mod convert;
mod counted;
mod dot;
mod gather;
mod lanes;
mod masks;
mod memory;
mod scalar;
mod shuffle;
mod vector;

use cranelift_entity::SecondaryMap;
use regalloc2::RegClass;
use rustc_hash::{FxHashMap, FxHashSet};
use tensorkiln_ir::kernel::{self, Function, Lane, Type, Var};

use crate::opcode::{Opcode, class_of};
use crate::program::{Constant, GENERAL, Inst, MASK, Program, Reg, Regs, VECTOR};
use crate::{Machine, Symbol};

pub fn select(function: &Function, machine: Machine) -> Program {
    let mut selector = Selector {
        function,
        machine,
        program: Program::default(),
        values: SecondaryMap::new(),
        other_forms: FxHashMap::default(),
        definitions: SecondaryMap::new(),
        depths: SecondaryMap::new(),
        slots: Vec::new(),
        current: 0,
        cold: false,
        scopes: vec![0],
        scope_count: 1,
        open_loops: Vec::new(),
        known: FxHashMap::default(),
        constants: FxHashMap::default(),
        joined: FxHashMap::default(),
        complements: FxHashMap::default(),
        uniform: FxHashSet::default(),
    };
    selector.enter_function();
    if let Some(result) = selector.block(&function.body) {
        selector.leave_function(&result);
    }
    selector.program
}

struct Selector<'a> {
    function: &'a Function,
    machine: Machine,
    program: Program,
    values: SecondaryMap<Var, Regs>,
    /// Narrow lanes before they were extended, or a mask as 64-bit lanes gave it.
    other_forms: FxHashMap<Var, Regs>,
    definitions: SecondaryMap<Var, Option<&'a kernel::Inst>>,
    /// How many loops enclose each definition.
    depths: SecondaryMap<Var, usize>,
    /// The offset of each stack slot.
    slots: Vec<i32>,
    /// The block that instructions are added to.
    current: usize,
    cold: bool,
    /// The numbers of the regions whose values are visible, outermost first.
    scopes: Vec<u32>,
    scope_count: u32,
    /// Each enclosing loop, with the number of scopes that are open just before it.
    open_loops: Vec<(usize, usize)>,
    /// The result of each pure instruction, with the position and number of its scope.
    known: FxHashMap<Inst, (Reg, usize, u32)>,
    constants: FxHashMap<Constant, Reg>,
    /// For a register that was joined from halves: the words of each, and the two.
    joined: FxHashMap<Reg, (usize, [Reg; 2])>,
    /// For a vector that is the complement of another, that other.
    complements: FxHashMap<Reg, Reg>,
    /// Registers whose every 16 bytes are alike.
    uniform: FxHashSet<Reg>,
}

/// The width of the instructions that work on a part of this type.
fn width_of(part: Type) -> u8 {
    let bytes = part.lanes * part.lane.bits().max(32) as usize / 8;
    if part.lane.is_float() { bytes.max(16) as u8 } else { bytes as u8 }
}

fn is_long(ty: Type) -> bool {
    ty.lane.bits() == 64
}

impl<'a> Selector<'a> {
    fn ty(&self, var: Var) -> Type {
        self.function.types[var]
    }

    /// The type of each part of a `ty`.
    fn part(&self, ty: Type) -> Type {
        let most = self.machine.isa.lanes() >> u8::from(is_long(ty));
        ty.lane.by(most.min(1 << ty.lanes.trailing_zeros()))
    }

    fn part_count(&self, ty: Type) -> usize {
        ty.lanes / self.part(ty).lanes
    }

    fn class(&self, ty: Type) -> RegClass {
        match (ty.lane, ty.lanes) {
            (Lane::Mask | Lane::I32 | Lane::I64, 1) => GENERAL,
            (Lane::Mask, _) if self.machine.has_avx512() => MASK,
            _ => VECTOR,
        }
    }

    fn parts(&self, var: Var) -> Regs {
        self.values[var].clone()
    }

    fn scalar(&self, var: Var) -> Reg {
        self.values[var][0]
    }

    fn define(&mut self, var: Var, parts: Regs) {
        self.values[var] = parts;
        self.depths[var] = self.open_loops.len();
    }

    /// The definition of `var`, unless it lies outside the innermost loop, where using its operands
    /// instead would keep more values alive.
    fn nearby(&self, var: Var) -> Option<&'a kernel::Inst> {
        self.definitions[var].filter(|_| self.depths[var] == self.open_loops.len())
    }

    fn constant(&mut self, constant: Constant) -> Reg {
        *self.constants.entry(constant).or_insert_with(|| self.program.new_constant(constant))
    }

    fn integer(&mut self, value: i64) -> Reg {
        self.constant(Constant::Integer(value))
    }

    /// A part with these bits in each lane.
    fn repeated(&mut self, part: Type, bits: u64) -> Reg {
        let word = if part.lane == Lane::Mask { bits.wrapping_neg() } else { bits } as u32;
        let constant = match self.class(part) {
            GENERAL if is_long(part) || part.lane == Lane::Mask => Constant::Integer(bits as i64),
            GENERAL => Constant::Integer((word as i32).into()),
            MASK => Constant::Mask(word as u16),
            _ => {
                let bits = if is_long(part) { bits } else { u64::from(word) * 0x1_0000_0001 };
                Constant::Repeated { bits, width: width_of(part) }
            }
        };
        self.constant(constant)
    }

    /// A vector of `width` bytes, with `word` of its position in each four.
    fn words(&mut self, width: u8, word: impl Fn(usize) -> u32) -> Reg {
        let words = std::array::from_fn(|at| if 4 * at < width.into() { word(at) } else { 0 });
        self.constant(Constant::Words { words, width })
    }

    fn as_integer(&self, reg: Reg) -> Option<i64> {
        match self.program.constant(reg) {
            Some(&Constant::Integer(value)) => Some(value),
            _ => None,
        }
    }

    /// Whether `reg` is a vector constant with these bits in every eight bytes.
    fn is_repeated(&self, reg: Reg, wanted: u64) -> bool {
        matches!(self.program.constant(reg), Some(&Constant::Repeated { bits, .. }) if bits == wanted)
    }

    fn push(&mut self, inst: Inst) {
        self.program.blocks[self.current].insts.push(inst);
    }

    /// Adds `inst` here, with a new register as its result.
    fn pinned(&mut self, inst: Inst, class: RegClass) -> Reg {
        let result = self.program.fresh(class);
        self.push(Inst { result: Some(result), ..inst });
        result
    }

    /// Adds an instruction that gives a register, unless it reads no memory and its like is in scope.
    fn emit(&mut self, inst: Inst) -> Reg {
        let class = inst.opcode().and_then(|opcode| class_of(opcode.result()?)).unwrap_or(GENERAL);
        if inst.memory.is_some() && inst.opcode() != Some(Opcode::Lea) {
            return self.pinned(inst, class);
        }
        if let Some(&(result, position, scope)) = self.known.get(&inst)
            && self.scopes.get(position) == Some(&scope)
        {
            return result;
        }
        let (result, position) = (self.pinned(inst.clone(), class), self.scopes.len() - 1);
        self.known.insert(inst, (result, position, self.scopes[position]));
        result
    }

    fn op(&mut self, opcode: Opcode, width: u8, sources: &[Reg]) -> Reg {
        self.emit(Inst::plain(opcode, width, sources))
    }

    fn op_with(&mut self, opcode: Opcode, width: u8, sources: &[Reg], immediate: i32) -> Reg {
        self.emit(Inst::plain(opcode, width, sources).with(immediate))
    }

    /// Applies `operation` to the operands' first parts, then their second parts, and so on.
    fn each<const N: usize>(
        &mut self,
        operands: [Var; N],
        mut operation: impl FnMut(&mut Self, [Reg; N]) -> Reg,
    ) -> Regs {
        (0..self.values[operands[0]].len())
            .map(|at| operation(self, operands.map(|var| self.values[var][at])))
            .collect()
    }

    fn inst(&mut self, inst: &kernel::Inst, ty: Type) -> Regs {
        use kernel::Inst::*;
        let (part, count) = (self.part(ty), self.part_count(ty));
        let all = |reg: Reg| Regs::from_elem(reg, count);
        match *inst {
            Constant(bits) => all(self.repeated(part, bits)),
            LaneNumbers => (0..count)
                .map(|at| self.words(width_of(part), |lane| (at * part.lanes + lane) as u32))
                .collect(),
            Unary(op, a) => self.each([a], |s, [a]| s.unary(op, part, a)),
            Count(count, a) => all(self.count(count, a)),
            MaskBits(mask) => all(self.mask_bits(mask)),
            Binary(op, a, b) if self.class(ty) == GENERAL => all(self.scalar_binary(op, a, b)),
            Binary(op, a, b) => self.vector_binary(op, a, b),
            Fma(a, b, c) => self.multiply_add(a, b, c),
            Compare(op, a, b) => all(self.scalar_compare(op, a, b)),
            Select(mask, a, b) => self.select(mask, a, b),
            Convert(conversion, a) => self.convert(conversion, a, ty),
            Splat(a) => all(self.splat(part, a)),
            Extract(a, lane) => all(self.extract(a, lane.into())),
            Insert(a, scalar, lane) => self.insert(a, scalar, lane.into()),
            Shuffle(a, b, ref picks) => self.shuffle(a, b, picks),
            Dot(dot, sum, a, b) => self.each([sum, a, b], |s, parts| s.dot(dot, part, parts)),
            LookUp(a, table) => self.each([a], |s, [a]| s.look_up(part, a, table)),
            Load(ref access) => self.load(access, ty),
            Gather(memory, address, indices) => self.gather(memory, address, indices, ty),
            LoadVolatile(address) => all(self.load_volatile(address)),
            SlotAddress(slot) => all(self.constant(self::Constant::Slot(self.slots[slot]))),
            FunctionAddress(ref name) => all(self.symbol_address(Symbol::Function(name.clone()))),
            DataAddress(ref name) => all(self.symbol_address(Symbol::Data(name.clone()))),
        }
    }

    /// Selects `var = inst`.
    fn bind(&mut self, var: Var, inst: &'a kernel::Inst) {
        let ty = self.ty(var);
        let (parts, other_form) = match inst {
            &kernel::Inst::Compare(op, a, b) if ty.lanes > 1 => self.vector_compare(op, a, b),
            kernel::Inst::Load(access) if memory::is_packed(access, ty) => {
                let packed = self.load_packed(access, ty);
                let extend = |&packed| self.extend(packed, access.memory, self.part(ty));
                (packed.iter().map(extend).collect(), Some(packed))
            }
            &kernel::Inst::Convert(kernel::Conversion::ToHalf, a) => self.narrow_halves(a),
            _ => (self.inst(inst, ty), None),
        };
        self.other_forms.extend(other_form.map(|form| (var, form)));
        self.definitions[var] = Some(inst);
        self.define(var, parts);
    }
}
