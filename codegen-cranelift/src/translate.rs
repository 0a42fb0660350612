//! Values, statements and control flow.
//!
//! A vector is a list of 128-bit parts. A vector of masks has a part of four `i32` for each four
//! lanes, whatever was compared; a scalar mask is an `i8` of 0 or 1.

use cranelift_codegen::entity::SecondaryMap;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{self, AbiParam, BlockArg, InstBuilder, Value, types};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use rustc_hash::FxHashMap;
use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{Block, Callee, Carried, Function, Inst, Lane, Statement, Type, Var};

use crate::Unit;

/// The registers of one value.
pub(crate) type Parts = Vec<Value>;

pub(crate) struct Translator<'a> {
    pub(crate) builder: FunctionBuilder<'a>,
    pub(crate) isa: Isa,
    unit: &'a Unit<'a>,
    function: &'a Function,
    /// Empty for a constant that is made anew at each use.
    values: SecondaryMap<Var, Parts>,
    constants: SecondaryMap<Var, Option<u64>>,
    slots: Vec<ir::StackSlot>,
    callees: FxHashMap<(&'a str, ir::Signature), ir::FuncRef>,
}

/// The type of each part of a `ty`.
pub(crate) fn part_type(ty: Type) -> ir::Type {
    let scalar = match ty.lane {
        Lane::Mask if ty.lanes == 1 => types::I8,
        Lane::Mask | Lane::I32 => types::I32,
        Lane::I64 => types::I64,
        Lane::F32 => types::F32,
        Lane::F64 => types::F64,
    };
    scalar.by(part_lanes(ty) as u32).unwrap_or(scalar)
}

pub(crate) fn part_lanes(ty: Type) -> usize {
    ty.lanes.min(if ty.lane.bits() == 64 { 2 } else { 4 })
}

pub(crate) fn part_count(ty: Type) -> usize {
    ty.lanes / part_lanes(ty)
}

pub(crate) fn arguments(values: &[Value]) -> Vec<BlockArg> {
    values.iter().map(|&value| value.into()).collect()
}

fn signature(
    call_conv: CallConv,
    function: &Function,
    parameters: &[Var],
    results: &[Var],
) -> ir::Signature {
    let of = |vars: &[Var]| {
        vars.iter().map(|&var| AbiParam::new(part_type(function.types[var]))).collect()
    };
    ir::Signature { params: of(parameters), returns: of(results), call_conv }
}

pub(crate) fn function(unit: &Unit, position: usize) -> ir::Function {
    let (function, machine) = (&unit.module.functions[position], unit.machine(position));
    let signature = signature(
        machine.default_call_conv(),
        function,
        &function.parameters,
        &function.body.yields,
    );
    let name = ir::UserFuncName::user(0, unit.numbers[&*function.name]);
    let mut translated = ir::Function::with_name_signature(name, signature);
    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(&mut translated, &mut context);
    let slots = function.slots.iter().map(|&bytes| {
        builder.create_sized_stack_slot(ir::StackSlotData::new(
            ir::StackSlotKind::ExplicitSlot,
            bytes as u32,
            4,
        ))
    });
    let slots = slots.collect();
    let (values, constants, callees) = Default::default();
    let mut translator = Translator {
        builder,
        isa: unit.isas[position],
        unit,
        function,
        values,
        constants,
        slots,
        callees,
    };
    let entry = translator.builder.create_block();
    translator.enter(entry, &function.parameters);
    let result = translator.block(&function.body);
    translator.builder.ins().return_(&result);
    translator.builder.seal_all_blocks();
    translator.builder.finalize(machine.frontend_config());
    translated
}

impl<'a> Translator<'a> {
    pub(crate) fn ty(&self, var: Var) -> Type {
        self.function.types[var]
    }

    /// The bits of `var`, if it is a constant.
    pub(crate) fn known(&self, var: Var) -> Option<u64> {
        self.constants[var]
    }

    pub(crate) fn parts(&mut self, var: Var) -> Parts {
        match self.constants[var] {
            Some(bits) if self.values[var].is_empty() => self.constant(self.ty(var), bits),
            _ => self.values[var].clone(),
        }
    }

    pub(crate) fn scalar(&mut self, var: Var) -> Value {
        self.parts(var)[0]
    }

    fn all_parts(&mut self, vars: impl IntoIterator<Item = Var>) -> Parts {
        vars.into_iter().flat_map(|var| self.parts(var)).collect()
    }

    pub(crate) fn constant(&mut self, ty: Type, bits: u64) -> Parts {
        let part = part_type(ty);
        let value = match (ty.lane, ty.lanes) {
            (Lane::F32, 1) => {
                self.builder.ins().f32const(ir::immediates::Ieee32::with_bits(bits as u32))
            }
            (Lane::F64, 1) => self.builder.ins().f64const(ir::immediates::Ieee64::with_bits(bits)),
            (_, 1) => self.builder.ins().iconst(part, bits as i64),
            (Lane::Mask, _) => self.vector_constant(part, [(bits as u32).wrapping_neg(); 4]),
            (Lane::I32 | Lane::F32, _) => self.vector_constant(part, [bits as u32; 4]),
            _ => self.vector_constant(part, [0, 32, 0, 32].map(|shift| (bits >> shift) as u32)),
        };
        vec![value; part_count(ty)]
    }

    pub(crate) fn vector_constant(&mut self, ty: ir::Type, words: [u32; 4]) -> Value {
        let data = words.map(u32::to_le_bytes).as_flattened().into();
        let constant = self.builder.func.dfg.constants.insert(data);
        self.builder.ins().vconst(ty, constant)
    }

    /// The same bits as a `ty`.
    pub(crate) fn cast(&mut self, ty: ir::Type, value: Value) -> Value {
        if self.builder.func.dfg.value_type(value) == ty {
            return value;
        }
        let flags = ir::MemFlagsData::new().with_endianness(ir::Endianness::Little);
        self.builder.ins().bitcast(ty, flags, value)
    }

    /// Continues in `block`, whose parameters become `vars`.
    fn enter(&mut self, block: ir::Block, vars: &[Var]) {
        for &var in vars {
            let ty = self.ty(var);
            let parts =
                (0..part_count(ty)).map(|_| self.builder.append_block_param(block, part_type(ty)));
            self.values[var] = parts.collect();
        }
        self.builder.switch_to_block(block);
    }

    /// Translates the statements, and gives the parts of all that they yield.
    fn block(&mut self, block: &'a Block) -> Parts {
        block.statements.iter().for_each(|statement| self.statement(statement));
        self.all_parts(block.yields.iter().copied())
    }

    fn statement(&mut self, statement: &'a Statement) {
        match statement {
            &Statement::Let(var, Inst::Constant(bits)) => {
                self.constants[var] = Some(bits);
                // Made at each use, a scalar becomes an immediate. On x86 a vector is then one
                // load for all parts, which costs less than one of only 16 registers.
                if self.ty(var).lanes > 1 && self.isa.is_arm() {
                    self.values[var] = self.constant(self.ty(var), bits);
                }
            }
            Statement::Let(var, inst) => self.values[*var] = self.inst(inst, self.ty(*var)),
            Statement::Store(access, value) => self.store(access, *value),
            // Cranelift has no such instruction.
            Statement::Prefetch(_) => {}
            Statement::Call { result, callee, arguments } => self.call(*result, callee, arguments),
            Statement::For { index, start, end, step, carried, body } => {
                self.repeat(Some((*index, *start, *end, *step)), carried, body);
            }
            Statement::While { carried, body } => self.repeat(None, carried, body),
            Statement::If { condition, arms, results } => self.branch(*condition, arms, results),
            Statement::Fail(status) => {
                let status = self.parts(*status);
                self.builder.ins().return_(&status);
                let unreachable = self.builder.create_block();
                self.builder.switch_to_block(unreachable);
            }
        }
    }

    fn inst(&mut self, inst: &'a Inst, ty: Type) -> Parts {
        match *inst {
            Inst::Constant(bits) => self.constant(ty, bits),
            Inst::LaneNumbers => {
                let starts = (0..ty.lanes as u32).step_by(4);
                starts
                    .map(|at| self.vector_constant(types::I32X4, [at, at + 1, at + 2, at + 3]))
                    .collect()
            }
            Inst::Unary(op, a) => self.unary(op, a),
            Inst::Count(count, a) => self.count(count, a),
            Inst::MaskBits(mask) => vec![self.mask_bits(mask)],
            Inst::Binary(op, a, b) => self.binary(op, a, b),
            Inst::Fma(a, b, c) => {
                self.each([a, b, c], |this, [a, b, c]| this.builder.ins().fma(a, b, c))
            }
            Inst::Compare(op, a, b) => self.compare(op, a, b),
            Inst::Select(mask, a, b) => self.select(mask, a, b),
            Inst::Convert(conversion, a) => self.convert(conversion, a, ty),
            Inst::Splat(a) => {
                let lane = self.as_lane(a);
                vec![self.builder.ins().splat(part_type(ty), lane); part_count(ty)]
            }
            Inst::Extract(a, lane) => vec![self.extract(a, lane.into())],
            Inst::Insert(a, scalar, lane) => self.insert(a, scalar, lane.into()),
            Inst::Shuffle(a, b, ref lanes) => self.shuffle(a, b, lanes),
            Inst::LookUp(a, table) => self.each([a], |this, [a]| this.look_up(a, table)),
            Inst::Dot(dot, sum, a, b) => self.each([sum, a, b], |this, parts| this.dot(dot, parts)),
            Inst::Load(ref access) => self.load(access, ty),
            Inst::Gather(memory, address, indices) => self.gather(memory, address, indices, ty),
            Inst::LoadVolatile(address) => {
                let address = self.scalar(address);
                vec![self.builder.ins().atomic_load(
                    types::I32,
                    ir::MemFlagsData::trusted(),
                    address,
                )]
            }
            Inst::SlotAddress(slot) => {
                vec![self.builder.ins().stack_addr(types::I64, self.slots[slot], 0)]
            }
            Inst::FunctionAddress(ref name) => {
                let callee = self.callee(
                    name,
                    signature(self.builder.func.signature.call_conv, self.function, &[], &[]),
                    true,
                );
                vec![self.builder.ins().func_addr(types::I64, callee)]
            }
            Inst::DataAddress(ref name) => {
                let name = self.symbol(1, name);
                let symbol = ir::GlobalValueData::Symbol {
                    name,
                    offset: 0.into(),
                    colocated: true,
                    tls: false,
                };
                let symbol = self.builder.create_global_value(symbol);
                vec![self.builder.ins().symbol_value(types::I64, symbol)]
            }
        }
    }

    /// Applies `operation` to the operands' first parts, then their second parts, and so on.
    pub(crate) fn each<const N: usize>(
        &mut self,
        operands: [Var; N],
        mut operation: impl FnMut(&mut Self, [Value; N]) -> Value,
    ) -> Parts {
        let operands = operands.map(|var| self.parts(var));
        (0..operands[0].len())
            .map(|at| operation(self, operands.each_ref().map(|parts| parts[at])))
            .collect()
    }

    /// Namespace 0 holds functions and 1 data, as `cranelift-module` expects.
    fn symbol(&mut self, namespace: u32, name: &str) -> ir::ExternalName {
        let name = ir::UserExternalName::new(namespace, self.unit.numbers[name]);
        ir::ExternalName::User(self.builder.func.declare_imported_user_function(name))
    }

    fn callee(&mut self, name: &'a str, signature: ir::Signature, colocated: bool) -> ir::FuncRef {
        let key = (name, signature);
        if let Some(&known) = self.callees.get(&key) {
            return known;
        }
        let (name, signature) =
            (self.symbol(0, name), self.builder.import_signature(key.1.clone()));
        let callee = self.builder.import_function(ir::ExtFuncData {
            name,
            signature,
            colocated,
            patchable: false,
        });
        self.callees.insert(key, callee);
        callee
    }

    fn call(&mut self, result: Option<Var>, callee: &'a Callee, arguments: &[Var]) {
        let call_conv = self.builder.func.signature.call_conv;
        let signature = signature(call_conv, self.function, arguments, result.as_slice());
        let arguments = self.all_parts(arguments.iter().copied());
        let call = match callee {
            Callee::Local(name) | Callee::External(name) => {
                let is_near = matches!(callee, Callee::Local(_)) || self.unit.is_near(name);
                let callee = self.callee(name, signature, is_near);
                self.builder.ins().call(callee, &arguments)
            }
            Callee::Indirect(address) => {
                let (signature, address) =
                    (self.builder.import_signature(signature), self.scalar(*address));
                self.builder.ins().call_indirect(signature, address, &arguments)
            }
        };
        if let Some(result) = result {
            self.values[result] = self.builder.inst_results(call).to_vec();
        }
    }

    /// A loop that is tested before it starts and at its bottom. `counter` is the index, start, end
    /// and step of a `For`.
    fn repeat(
        &mut self,
        counter: Option<(Var, Var, Var, i64)>,
        carried: &[Carried],
        body: &'a Block,
    ) {
        let (top, exit) = (self.builder.create_block(), self.builder.create_block());
        let initial = self.all_parts(carried.iter().map(|carried| carried.initial));
        let mut parameters: Vec<Var> = carried.iter().map(|carried| carried.current).collect();
        parameters.extend(counter.map(|(index, ..)| index));
        let first = counter.map(|(_, start, ..)| self.scalar(start));
        let test = |this: &mut Self, index: Option<Value>, values: &[Value], can_exit: bool| {
            let again = arguments(&[values, index.as_slice()].concat());
            if !can_exit {
                return this.builder.ins().jump(top, &again);
            }
            let condition = match index.zip(counter) {
                Some((index, (_, _, end, _))) => {
                    let end = this.scalar(end);
                    this.builder.ins().icmp(IntCC::SignedLessThan, index, end)
                }
                None => values[0],
            };
            this.builder.ins().brif(condition, top, &again, exit, &arguments(values))
        };
        let bounds = counter.and_then(|(_, start, end, _)| self.known(start).zip(self.known(end)));
        test(self, first, &initial, bounds.is_none_or(|(start, end)| start as i64 >= end as i64));
        self.enter(top, &parameters);
        let yielded = self.block(body);
        let next = counter.map(|(index, _, _, step)| {
            let index = self.scalar(index);
            self.builder.ins().iadd_imm_s(index, step)
        });
        test(self, next, &yielded, true);
        self.enter(exit, &carried.iter().map(|carried| carried.result).collect::<Vec<_>>());
    }

    fn branch(&mut self, condition: Var, arms: &'a [Block; 2], results: &[Var]) {
        let [first, second, merge] = [(); 3].map(|()| self.builder.create_block());
        let condition = self.scalar(condition);
        self.builder.ins().brif(condition, first, &[], second, &[]);
        for (start, arm) in [first, second].into_iter().zip(arms) {
            if arm.fails() {
                self.builder.set_cold_block(start);
            }
            self.builder.switch_to_block(start);
            let yielded = self.block(arm);
            self.builder.ins().jump(merge, &arguments(&yielded));
        }
        self.enter(merge, results);
    }
}
