//! The verifier of kernel IR. A back end may assume all that it checks:
//!
//! - names are identifiers, and no two functions, data or imports share one;
//! - each value is defined once, with a legal type, and used only where it is in scope;
//! - each instruction's operands and result have the types that it documents;
//! - lanes, slots, functions and data that are named exist, and local calls fit their callee;
//! - only scalar numbers are passed and returned, and blocks yield what encloses them expects.

use cranelift_entity::EntitySet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Access, BinaryOp, Block, Callee, Carried, CompareOp, Conversion, Function};
use super::{Inst, Lane, Memory, Module, Statement, Type, Var};
use crate::{Error, Result, ensure};

const CONDITION: Type = Lane::Mask.by(1);
/// Leaves a back end room to add a lane's own offset.
const MAX_OFFSET: u32 = 1 << 30;
/// Of one function's stack slots together.
const MAX_STACK_BYTES: usize = 1 << 24;

impl Module {
    /// Checks the rules in this module's header, and names the statement that breaks one.
    pub fn verify(&self) -> Result<()> {
        let mut names = FxHashSet::default();
        let data = self.data.iter().map(|(name, _)| name);
        for name in self.functions.iter().map(|function| &function.name).chain(data) {
            identifier(name)?;
            ensure!(names.insert(name.as_str()), "{name} is defined twice");
        }
        let functions = self.functions.iter().map(|f| (f.name.as_str(), f)).collect();
        for function in &self.functions {
            let (defined, visible) = Default::default();
            let mut verifier =
                Verifier { names: &names, functions: &functions, function, defined, visible };
            verifier.function().map_err(|error| error.at(format!("function {}", function.name)))?;
        }
        Ok(())
    }
}

fn identifier(name: &str) -> Result<()> {
    let legal = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    ensure!(legal && !name.is_empty(), "{name:?} is not made of letters, digits and underscores");
    Ok(())
}

struct Verifier<'a> {
    names: &'a FxHashSet<&'a str>,
    functions: &'a FxHashMap<&'a str, &'a Function>,
    function: &'a Function,
    defined: EntitySet<Var>,
    visible: FxHashSet<Var>,
}

fn passable(ty: Type) -> Result<()> {
    ensure!(ty.lanes == 1 && ty.lane != Lane::Mask, "a {ty} cannot be passed or returned");
    Ok(())
}

impl Verifier<'_> {
    fn function(&mut self) -> Result<()> {
        let function = self.function;
        let stack = function.slots.iter().fold(0, |sum: usize, &bytes| sum.saturating_add(bytes));
        ensure!(stack <= MAX_STACK_BYTES, "its slots take more than {MAX_STACK_BYTES} bytes");
        ensure!(function.body.yields.len() <= 1, "it yields more than one value");
        function.parameters.iter().try_for_each(|&var| passable(self.define(var)?))?;
        let result = function.body.yields.iter().map(|&var| self.declared(var));
        let result = result.collect::<Result<Vec<_>>>()?;
        result.iter().copied().try_for_each(passable)?;
        self.block(&function.body, &[], &result)
    }

    fn declared(&self, var: Var) -> Result<Type> {
        let ty = *self
            .function
            .types
            .get(var)
            .ok_or_else(|| Error::new(format!("{var} has no type")))?;
        let vector = ty.lanes.is_multiple_of(4) && (4..=Type::MAX_LANES).contains(&ty.lanes);
        ensure!(ty.lanes == 1 || vector, "{var} has {} lanes", ty.lanes);
        Ok(ty)
    }

    fn define(&mut self, var: Var) -> Result<Type> {
        let ty = self.declared(var)?;
        ensure!(self.defined.insert(var), "{var} is defined twice");
        self.visible.insert(var);
        Ok(ty)
    }

    fn ty(&self, var: Var) -> Result<Type> {
        ensure!(self.visible.contains(&var), "{var} is not in scope");
        Ok(self.function.types[var])
    }

    fn expect(&self, vars: &[Var], wanted: Type) -> Result<()> {
        for &var in vars {
            let ty = self.ty(var)?;
            ensure!(ty == wanted, "{var} is {ty}, not {wanted}");
        }
        Ok(())
    }

    fn block(&mut self, block: &Block, parameters: &[Var], yields: &[Type]) -> Result<()> {
        let mut own = parameters.to_vec();
        parameters.iter().try_for_each(|&var| self.define(var).map(drop))?;
        for statement in &block.statements {
            let function = self.function;
            let place = |error: Error| error.at(format!("`{}`", function.heading(statement)));
            for var in self.statement(statement).map_err(place)? {
                self.define(var).map_err(place)?;
                own.push(var);
            }
        }
        let count = block.yields.len();
        ensure!(count == yields.len(), "a block yields {count} values, not {}", yields.len());
        block.yields.iter().zip(yields).try_for_each(|(&var, &ty)| self.expect(&[var], ty))?;
        for var in &own {
            self.visible.remove(var);
        }
        Ok(())
    }

    /// Checks a statement, and gives the values that it defines.
    fn statement(&mut self, statement: &Statement) -> Result<Vec<Var>> {
        match statement {
            Statement::Let(var, inst) => {
                self.inst(inst, self.declared(*var)?)?;
                return Ok(vec![*var]);
            }
            Statement::Store(access, value) => {
                ensure!(access.stride == 1, "a store cannot have a stride");
                self.access(access, self.ty(*value)?)?;
            }
            Statement::Prefetch(address) => self.expect(&[*address], Type::I64)?,
            Statement::Call { result, callee, arguments } => {
                self.call(callee, arguments, result.map(|var| self.declared(var)).transpose()?)?;
                return Ok(result.as_slice().to_vec());
            }
            Statement::For { index, start, end, step, carried, body } => {
                self.expect(&[*start, *end], Type::I64)?;
                ensure!(*step > 0, "the step is not positive");
                ensure!(self.declared(*index)? == Type::I64, "the index is not i64");
                return self.repeat(Some(*index), carried, body);
            }
            Statement::While { carried, body } => {
                ensure!(!carried.is_empty(), "it carries no condition");
                self.expect(&[carried[0].initial], CONDITION)?;
                return self.repeat(None, carried, body);
            }
            Statement::If { condition, arms, results } => {
                self.expect(&[*condition], CONDITION)?;
                let types =
                    results.iter().map(|&var| self.declared(var)).collect::<Result<Vec<_>>>()?;
                arms.iter().try_for_each(|arm| self.block(arm, &[], &types))?;
                return Ok(results.clone());
            }
            Statement::Fail(status) => {
                let result = self.function.result();
                self.expect(&[*status], result.ok_or_else(|| Error::new("nothing is returned"))?)?;
            }
        }
        Ok(Vec::new())
    }

    fn repeat(
        &mut self,
        index: Option<Var>,
        carried: &[Carried],
        body: &Block,
    ) -> Result<Vec<Var>> {
        let mut types = Vec::new();
        for carried in carried {
            self.expect(&[carried.initial], self.declared(carried.current)?)?;
            self.expect(&[carried.initial], self.declared(carried.result)?)?;
            types.push(self.ty(carried.initial)?);
        }
        let parameters: Vec<Var> = carried.iter().map(|c| c.current).chain(index).collect();
        self.block(body, &parameters, &types)?;
        Ok(carried.iter().map(|carried| carried.result).collect())
    }

    fn callee(&self, name: &str) -> Result<&Function> {
        self.functions
            .get(name)
            .copied()
            .ok_or_else(|| Error::new(format!("there is no function {name}")))
    }

    fn call(&self, callee: &Callee, arguments: &[Var], result: Option<Type>) -> Result<()> {
        let types = arguments.iter().map(|&var| self.ty(var)).collect::<Result<Vec<_>>>()?;
        types.iter().copied().chain(result).try_for_each(passable)?;
        match callee {
            Callee::Local(name) => {
                let callee = self.callee(name)?;
                let parameters = callee.parameters.iter().map(|&var| callee.types.get(var));
                ensure!(parameters.eq(types.iter().map(Some)), "the arguments do not fit {name}");
                let returned = callee.body.yields.first().and_then(|&var| callee.types.get(var));
                ensure!(
                    result.is_none_or(|ty| returned == Some(&ty)),
                    "the result does not fit {name}"
                );
            }
            Callee::External(name) => {
                identifier(name)?;
                ensure!(
                    !self.names.contains(name.as_str()),
                    "{name} is also defined in the module"
                );
            }
            Callee::Indirect(address) => self.expect(&[*address], Type::I64)?,
        }
        Ok(())
    }

    fn access(&self, access: &Access, ty: Type) -> Result<()> {
        self.expect(&[access.address], Type::I64)?;
        self.expect(access.count.as_slice(), Type::I64)?;
        ensure!(ty.lane != Lane::Mask, "a mask cannot be in memory");
        ensure!(access.memory == Memory::Whole || ty.lane == Lane::I32, "narrow memory needs i32");
        ensure!((1..=4).contains(&access.stride), "the stride is not 1 to 4");
        ensure!(access.offset.unsigned_abs() <= MAX_OFFSET, "the offset is too large");
        let counted = ty.lanes > 1 && access.stride == 1;
        ensure!(access.count.is_none() || counted, "a count needs a vector with stride 1");
        Ok(())
    }

    fn inst(&self, inst: &Inst, ty: Type) -> Result<()> {
        let (lane, vector) = (ty.lane, ty.lanes > 1);
        let (float, number) = (lane.is_float(), lane != Lane::Mask);
        let legal = match *inst {
            Inst::Constant(bits) => bits <= u64::MAX >> (64 - lane.bits()),
            Inst::LaneNumbers => vector && lane == Lane::I32,
            Inst::Unary(_, a) => self.expect(&[a], ty).map(|()| float)?,
            Inst::Count(_, a) => self.expect(&[a], ty).map(|()| number && !float && !vector)?,
            Inst::MaskBits(a) => {
                let from = self.ty(a)?;
                from.lane == Lane::Mask && from.lanes > 1 && ty == Type::I64
            }
            Inst::Binary(BinaryOp::Shl | BinaryOp::Shr | BinaryOp::ShrUnsigned, a, count) => {
                self.expect(&[a], ty)?;
                self.expect(&[count], lane.by(1)).map(|()| number && !float)?
            }
            Inst::Binary(op, a, b) => self.expect(&[a, b], ty).map(|()| match op {
                BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => true,
                BinaryOp::Div => float || number && !vector,
                _ => number,
            })?,
            Inst::Fma(a, b, c) => self.expect(&[a, b, c], ty).map(|()| float)?,
            Inst::Compare(op, a, b) => {
                let compared = self.ty(a)?.lane;
                self.expect(&[a, b], compared.by(ty.lanes))?;
                let unsigned = matches!(op, CompareOp::LtUnsigned | CompareOp::LeUnsigned);
                !(number || compared == Lane::Mask || unsigned && compared.is_float())
            }
            Inst::Select(mask, a, b) => {
                self.expect(&[mask], Lane::Mask.by(ty.lanes))?;
                self.expect(&[a, b], ty).map(|()| true)?
            }
            Inst::Convert(conversion, a) => {
                let from = self.ty(a)?.lane;
                self.expect(&[a], from.by(ty.lanes))?;
                let sizes_fit = match conversion {
                    Conversion::Bits => from.bits() == lane.bits(),
                    Conversion::Half => (from, lane) == (Lane::I32, Lane::F32),
                    Conversion::ToHalf => (from, lane) == (Lane::F32, Lane::I32),
                    Conversion::Signed | Conversion::Unsigned => true,
                };
                number && from != Lane::Mask && from != lane && sizes_fit
            }
            Inst::Splat(a) => self.expect(&[a], lane.by(1)).map(|()| vector)?,
            Inst::Extract(a, at) => {
                let from = self.ty(a)?;
                from.lanes > usize::from(at).max(1) && ty == from.lane.by(1)
            }
            Inst::Insert(a, scalar, at) => {
                self.expect(&[a], ty)?;
                self.expect(&[scalar], lane.by(1)).map(|()| ty.lanes > usize::from(at).max(1))?
            }
            Inst::Shuffle(a, b, ref picks) => {
                let from = self.ty(a)?.lanes;
                self.expect(&[a, b], lane.by(from))?;
                let inside = picks.iter().all(|&pick| usize::from(pick) < 2 * from);
                vector && from > 1 && picks.len() == ty.lanes && inside
            }
            Inst::Dot(_, sum, a, b) => {
                self.expect(&[sum, a, b], ty).map(|()| vector && lane == Lane::I32)?
            }
            Inst::LookUp(a, _) => self.expect(&[a], ty).map(|()| vector && lane == Lane::I32)?,
            Inst::Load(ref access) => self.access(access, ty).map(|()| true)?,
            Inst::Gather(memory, address, indices) => {
                self.access(&Access { memory, ..Access::at(address, 0) }, ty)?;
                let indices = self.ty(indices)?;
                vector && indices.lanes == ty.lanes && matches!(indices.lane, Lane::I32 | Lane::I64)
            }
            Inst::LoadVolatile(address) => {
                self.expect(&[address], Type::I64).map(|()| ty == Type::I32)?
            }
            Inst::SlotAddress(slot) => slot < self.function.slots.len() && ty == Type::I64,
            Inst::FunctionAddress(ref name) => self.callee(name).map(|_| ty == Type::I64)?,
            Inst::DataAddress(ref name) => {
                let is_data = self.names.contains(name.as_str()) && self.callee(name).is_err();
                ensure!(is_data, "there is no data {name}");
                ty == Type::I64
            }
        };
        ensure!(legal, "the instruction is not defined for these operands and {ty}");
        Ok(())
    }
}
