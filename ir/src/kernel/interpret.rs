//! The reference interpreter of kernel IR: the meaning that tests hold both back ends to.
//!
//! It runs in a memory of its own, where each allocation is far from every other, so an access
//! that strays by one byte is an error.

use cranelift_entity::SecondaryMap;

use super::evaluate::{binary, compare, convert, count, dot, fma, signed, unary};
use super::{Access, Block, Callee, Carried, Function, Inst, Module, Statement, Type, Var};
use crate::{Error, Result, bail, ensure};

/// The high half of an address numbers its allocation, from 1. Functions are in allocation 0.
const ALLOCATION_SHIFT: u32 = 32;
const MAX_CALL_DEPTH: usize = 32;

/// The bits of each lane, zero-extended.
type LaneBits = Vec<u64>;

/// Runs the functions of a valid module.
pub struct Interpreter<'a> {
    module: &'a Module,
    /// The module's data comes first.
    allocations: Vec<Vec<u8>>,
    depth: usize,
}

struct Frame<'a> {
    function: &'a Function,
    values: SecondaryMap<Var, LaneBits>,
    slots: Vec<u64>,
}

impl Frame<'_> {
    fn scalar(&self, var: Var) -> u64 {
        self.values[var][0]
    }

    fn all(&self, vars: impl Iterator<Item = Var>) -> Vec<LaneBits> {
        vars.map(|var| self.values[var].clone()).collect()
    }

    fn assign(&mut self, vars: impl Iterator<Item = Var>, values: Vec<LaneBits>) {
        vars.zip(values).for_each(|(var, value)| self.values[var] = value);
    }

    /// The address of each lane that `access` touches, and the bytes of one.
    fn places(&self, access: &Access, ty: Type) -> (Vec<u64>, usize) {
        let count = access.count.map_or(i64::MAX, |count| self.scalar(count) as i64);
        let size = access.memory.bytes(ty.lane);
        let first = self.scalar(access.address).wrapping_add_signed(access.offset.into());
        let lanes = 0..count.clamp(0, ty.lanes as i64) as u64;
        (
            lanes
                .map(|lane| first.wrapping_add(lane * u64::from(access.stride) * size as u64))
                .collect(),
            size,
        )
    }
}

/// Why a block was left early.
enum Exit {
    Fail(u64),
    Error(Error),
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl<'a> Interpreter<'a> {
    /// An interpreter whose memory holds only the module's data.
    pub fn new(module: &'a Module) -> Self {
        Self {
            module,
            allocations: module.data.iter().map(|(_, bytes)| bytes.clone()).collect(),
            depth: 0,
        }
    }

    /// The address of a new copy of `contents`.
    pub fn allocate(&mut self, contents: &[u8]) -> u64 {
        self.allocations.push(contents.to_vec());
        (self.allocations.len() as u64) << ALLOCATION_SHIFT
    }

    /// The `length` bytes at `address`.
    pub fn memory(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        let allocation =
            self.allocations.get_mut(((address >> ALLOCATION_SHIFT) as usize).wrapping_sub(1));
        let bytes = allocation
            .and_then(|bytes| bytes.get_mut(address as u32 as usize..)?.get_mut(..length));
        bytes.ok_or_else(|| Error::new(format!("{length} bytes at {address:#x} are out of bounds")))
    }

    /// Calls a function with the bits of its arguments, and gives those of its result, or 0.
    pub fn call(&mut self, name: &str, arguments: &[u64]) -> Result<u64> {
        let Some(function) = self.module.function(name) else {
            bail!("there is no function {name}")
        };
        let wanted = function.parameters.len();
        ensure!(
            arguments.len() == wanted,
            "{name} takes {wanted} arguments, not {}",
            arguments.len()
        );
        ensure!(self.depth < MAX_CALL_DEPTH, "calls nest more than {MAX_CALL_DEPTH} deep");
        let allocations = self.allocations.len();
        let slots = function.slots.iter().map(|&bytes| self.allocate(&vec![0xff; bytes])).collect();
        let mut frame = Frame { function, values: SecondaryMap::new(), slots };
        for (&var, bits) in function.parameters.iter().zip(arguments) {
            frame.values[var] = vec![bits & u64::MAX >> (64 - function.types[var].lane.bits())];
        }
        self.depth += 1;
        let outcome = self.block(&mut frame, &function.body);
        self.depth -= 1;
        self.allocations.truncate(allocations);
        match outcome {
            Ok(yields) => Ok(yields.first().map_or(0, |result| result[0])),
            Err(Exit::Fail(status)) => Ok(status),
            Err(Exit::Error(error)) => Err(error.at(name)),
        }
    }

    fn block(&mut self, frame: &mut Frame, block: &Block) -> Result<Vec<LaneBits>, Exit> {
        block.statements.iter().try_for_each(|statement| self.statement(frame, statement))?;
        Ok(frame.all(block.yields.iter().copied()))
    }

    fn statement(&mut self, frame: &mut Frame, statement: &Statement) -> Result<(), Exit> {
        match statement {
            Statement::Let(var, inst) => {
                frame.values[*var] = self.inst(frame, inst, frame.function.types[*var])?
            }
            Statement::Store(access, value) => {
                let (places, size) = frame.places(access, frame.function.types[*value]);
                for (address, bits) in places.into_iter().zip(&frame.values[*value]) {
                    self.memory(address, size)?.copy_from_slice(&bits.to_le_bytes()[..size]);
                }
            }
            Statement::Prefetch(_) => {}
            Statement::Call { result, callee, arguments } => {
                let arguments: Vec<u64> = arguments.iter().map(|&var| frame.scalar(var)).collect();
                let returned = match callee {
                    Callee::Local(name) => self.call(name, &arguments)?,
                    Callee::External(name) => self.external(name, &arguments)?,
                    Callee::Indirect(address) => {
                        let function = self
                            .module
                            .functions
                            .get((frame.scalar(*address) as usize).wrapping_sub(1));
                        self.call(
                            &function.ok_or_else(|| Error::new("no function is there"))?.name,
                            &arguments,
                        )?
                    }
                };
                frame.assign(result.iter().copied(), vec![vec![returned]]);
            }
            Statement::For { index, start, end, step, carried, body } => {
                let mut indices = (frame.scalar(*start) as i64..frame.scalar(*end) as i64)
                    .step_by(*step as usize);
                self.repeat(frame, carried, body, &mut |frame, _| {
                    indices.next().map(|next| frame.values[*index] = vec![next as u64]).is_some()
                })?;
            }
            Statement::While { carried, body } => {
                self.repeat(frame, carried, body, &mut |_, values| values[0][0] != 0)?
            }
            Statement::If { condition, arms, results } => {
                let yields =
                    self.block(frame, &arms[usize::from(frame.scalar(*condition) == 0)])?;
                frame.assign(results.iter().copied(), yields);
            }
            Statement::Fail(status) => return Err(Exit::Fail(frame.scalar(*status))),
        }
        Ok(())
    }

    fn repeat(
        &mut self,
        frame: &mut Frame,
        carried: &[Carried],
        body: &Block,
        goes_on: &mut dyn FnMut(&mut Frame, &[LaneBits]) -> bool,
    ) -> Result<(), Exit> {
        let mut values = frame.all(carried.iter().map(|carried| carried.initial));
        while goes_on(frame, &values) {
            frame.assign(carried.iter().map(|carried| carried.current), values);
            values = self.block(frame, body)?;
        }
        frame.assign(carried.iter().map(|carried| carried.result), values);
        Ok(())
    }

    fn read(&mut self, address: u64, size: usize) -> Result<u64> {
        let mut bits = [0; 8];
        bits[..size].copy_from_slice(self.memory(address, size)?);
        Ok(u64::from_le_bytes(bits))
    }

    fn inst(&mut self, frame: &Frame, inst: &Inst, ty: Type) -> Result<LaneBits> {
        let lane_of = |var: Var| frame.function.types[var].lane;
        let mut places = match inst {
            Inst::Load(access) => frame.places(access, ty).0,
            &Inst::Gather(memory, address, indices) => {
                let size = memory.bytes(ty.lane) as i64;
                let distance = |&index| signed(lane_of(indices), index).wrapping_mul(size);
                let distances = frame.values[indices].iter().map(distance);
                distances
                    .map(|distance| frame.scalar(address).wrapping_add_signed(distance))
                    .collect()
            }
            _ => Vec::new(),
        }
        .into_iter();
        let lanes = (0..ty.lanes).map(|at| {
            // A shift's count and a splat's operand are scalars, which serve every lane.
            let get = |var: Var| frame.values[var].get(at).copied().unwrap_or(frame.scalar(var));
            let bits = match *inst {
                Inst::Constant(bits) => bits,
                Inst::LaneNumbers => at as u64,
                Inst::Unary(op, a) => unary(op, ty.lane, get(a)),
                Inst::Count(kind, a) => count(kind, ty.lane, get(a)),
                Inst::MaskBits(a) => frame.values[a].iter().rfold(0, |bits, lane| bits << 1 | lane),
                Inst::Binary(op, a, b) => binary(op, ty.lane, get(a), get(b)),
                Inst::Fma(a, b, c) => fma(ty.lane, [a, b, c].map(get)),
                Inst::Compare(op, a, b) => compare(op, lane_of(a), get(a), get(b)).into(),
                Inst::Select(mask, a, b) => get(if get(mask) != 0 { a } else { b }),
                Inst::Convert(conversion, a) => convert(conversion, lane_of(a), ty.lane, get(a)),
                Inst::Splat(a) => get(a),
                Inst::Extract(a, lane) => frame.values[a][usize::from(lane)],
                Inst::Insert(a, scalar, lane) => {
                    get(if at == usize::from(lane) { scalar } else { a })
                }
                Inst::Shuffle(a, b, ref picks) => {
                    let (a, b, pick) = (&frame.values[a], &frame.values[b], usize::from(picks[at]));
                    a.get(pick).copied().unwrap_or_else(|| b[pick - a.len()])
                }
                Inst::LookUp(a, table) => {
                    let bytes = (get(a) as u32).to_le_bytes();
                    u32::from_le_bytes(bytes.map(|byte| table[usize::from(byte & 15)])).into()
                }
                Inst::Dot(kind, sum, a, b) => dot(kind, [sum, a, b].map(get)),
                Inst::Load(Access { memory, .. }) | Inst::Gather(memory, ..) => {
                    let size = memory.bytes(ty.lane);
                    let bits = places.next().map_or(Ok(0), |address| self.read(address, size))?;
                    let unused = if memory.is_signed() { 64 - 8 * size } else { 0 };
                    ((bits << unused) as i64 >> unused) as u64
                }
                Inst::LoadVolatile(address) => self.read(get(address), 4)?,
                Inst::SlotAddress(slot) => frame.slots[slot],
                Inst::FunctionAddress(ref name) => {
                    self.module.functions.iter().take_while(|f| f.name != *name).count() as u64 + 1
                }
                Inst::DataAddress(ref name) => {
                    let position =
                        self.module.data.iter().take_while(|data| data.0 != *name).count();
                    (position as u64 + 1) << ALLOCATION_SHIFT
                }
            };
            Ok(bits & u64::MAX >> (64 - ty.lane.bits()))
        });
        lanes.collect()
    }

    fn external(&mut self, name: &str, arguments: &[u64]) -> Result<u64> {
        match (name, arguments) {
            ("memcpy" | "memmove" | "memset", &[to, _, 0]) => return Ok(to),
            ("memcpy" | "memmove", &[to, from, length]) => {
                let bytes = self.memory(from, length as usize)?.to_vec();
                return self
                    .memory(to, bytes.len())
                    .map(|place| place.copy_from_slice(&bytes))
                    .map(|()| to);
            }
            ("memset", &[to, byte, length]) => {
                return self
                    .memory(to, length as usize)
                    .map(|place| place.fill(byte as u8))
                    .map(|()| to);
            }
            _ => {}
        }
        let (single, double) = (|bits: u64| f32::from_bits(bits as u32), f64::from_bits);
        macro_rules! libm {
            ($($c:literal $rust:ident($($x:ident),*)),*) => {
                match (name, arguments) {
                    $(($c, &[$($x),*]) => Ok(f64::$rust($(double($x)),*).to_bits()),
                    (concat!($c, "f"), &[$($x),*]) => Ok(f32::$rust($(single($x)),*).to_bits().into()),)*
                    _ => bail!("the interpreter has no function {name} of {} arguments", arguments.len()),
                }
            };
        }
        libm!(
            "exp" exp(x), "expm1" exp_m1(x), "log" ln(x), "log1p" ln_1p(x), "pow" powf(x, y),
            "sin" sin(x), "cos" cos(x), "tan" tan(x), "asin" asin(x), "acos" acos(x), "atan" atan(x),
            "sinh" sinh(x), "cosh" cosh(x), "tanh" tanh(x), "floor" floor(x), "ceil" ceil(x)
        )
    }
}
