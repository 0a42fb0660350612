//! Builds a [`Function`], so that lowering code reads like the loop nest that it emits.
//!
//! The builder is also the optimizer of this level. Each pure instruction is folded, matched with
//! an equal one in scope, and placed in the outermost block where its operands exist; what ends
//! up unused is dropped at the end. Both back ends therefore get code that is already clean.

use cranelift_entity::{EntitySet, SecondaryMap};
use rustc_hash::FxHashMap;

use super::{
    Access, BinaryOp, Block, Callee, Carried, CompareOp, ControlFlow, Conversion, Count, Function,
};
use super::{Inst, Lane, Memory, Statement, Type, Var};

#[derive(Default)]
struct Scope {
    statements: Vec<Statement>,
    known: FxHashMap<(Inst, Type), Var>,
    is_loop: bool,
    /// Loads may not move out of this block.
    barrier: bool,
}

/// A function under construction.
pub struct Builder {
    function: Function,
    scopes: Vec<Scope>,
    depths: SecondaryMap<Var, usize>,
    pub(super) definitions: SecondaryMap<Var, Option<Inst>>,
}

/// A loop or a branch that has been opened and not yet closed.
#[must_use]
pub struct Open(Statement);

macro_rules! binary_methods {
    ($($name:ident: $op:ident),*) => {$(
        #[doc = concat!("[`BinaryOp::", stringify!($op), "`].")]
        pub fn $name(&mut self, a: Var, b: Var) -> Var {
            self.binary(BinaryOp::$op, a, b)
        }
    )*};
}

impl Builder {
    /// Starts a function, and gives its parameters.
    pub fn new<const N: usize>(name: &str, parameters: [Type; N]) -> (Self, [Var; N]) {
        let mut builder = Self {
            function: Function { name: name.to_owned(), ..Function::default() },
            scopes: vec![Scope { barrier: true, ..Scope::default() }],
            depths: SecondaryMap::new(),
            definitions: SecondaryMap::new(),
        };
        let parameters = parameters.map(|ty| builder.fresh(ty));
        builder.function.parameters = parameters.to_vec();
        (builder, parameters)
    }

    /// Ends the function.
    pub fn finish(mut self, result: Option<Var>) -> Function {
        let mut body = self.close(result.into_iter().collect());
        drop_unused(&mut body, &mut EntitySet::new());
        Function { body, ..self.function }
    }

    /// The type of `var`.
    pub fn ty(&self, var: Var) -> Type {
        self.function.types[var]
    }

    /// How many blocks enclose the next statement.
    pub fn depth(&self) -> usize {
        self.scopes.len() - 1
    }

    /// How many blocks enclose the definition of `var`.
    pub fn depth_of(&self, var: Var) -> usize {
        self.depths[var]
    }

    fn fresh(&mut self, ty: Type) -> Var {
        let var = self.function.types.push(ty);
        self.depths[var] = self.depth();
        var
    }

    fn push(&mut self, statement: Statement) {
        let depth = self.depth();
        self.scopes[depth].statements.push(statement);
    }

    /// Adds an instruction that reads no memory.
    pub fn pure(&mut self, inst: Inst, ty: Type) -> Var {
        self.fold(&inst, ty).unwrap_or_else(|| self.hoisted(inst, ty, 0))
    }

    fn hoisted(&mut self, inst: Inst, ty: Type, floor: usize) -> Var {
        let mut depth = floor;
        inst.for_each_operand(|operand| depth = depth.max(self.depths[operand]));
        let key = (inst, ty);
        if let Some(&known) = self.scopes[depth..].iter().find_map(|scope| scope.known.get(&key)) {
            return known;
        }
        // A vector leaves one loop only: kept live any longer, it would be spilled.
        if ty.lanes > 1 {
            let innermost = self.scopes.iter().rposition(|scope| scope.is_loop);
            depth = depth.max(innermost.map_or(0, |innermost| innermost - 1));
        }
        let var = self.function.types.push(ty);
        self.depths[var] = depth;
        self.definitions[var] = Some(key.0.clone());
        self.scopes[depth].statements.push(Statement::Let(var, key.0.clone()));
        self.scopes[depth].known.insert(key, var);
        var
    }

    /// These bits in every lane.
    pub fn constant(&mut self, ty: Type, bits: u64) -> Var {
        self.hoisted(Inst::Constant(bits & (u64::MAX >> (64 - ty.lane.bits()))), ty, 0)
    }

    /// A scalar `i64`.
    pub fn int(&mut self, value: i64) -> Var {
        self.constant(Type::I64, value as u64)
    }

    /// `value` in every lane of a float or integer type.
    pub fn number(&mut self, ty: Type, value: f64) -> Var {
        let bits = match ty.lane {
            Lane::F32 => (value as f32).to_bits().into(),
            Lane::F64 => value.to_bits(),
            _ => value as i64 as u64,
        };
        self.constant(ty, bits)
    }

    /// See [`BinaryOp`].
    pub fn binary(&mut self, op: BinaryOp, a: Var, b: Var) -> Var {
        self.pure(Inst::Binary(op, a, b), self.ty(a))
    }

    binary_methods!(add: Add, sub: Sub, mul: Mul, div: Div, min: Min, max: Max);
    binary_methods!(and: And, or: Or, xor: Xor);

    /// `op` of `a` and an integer, or of `a` and those bits if it is a float.
    pub fn immediate(&mut self, op: BinaryOp, a: Var, value: i64) -> Var {
        let shift = matches!(op, BinaryOp::Shl | BinaryOp::Shr | BinaryOp::ShrUnsigned);
        let ty = if shift { self.ty(a).lane.by(1) } else { self.ty(a) };
        let b = self.constant(ty, value as u64);
        self.binary(op, a, b)
    }

    /// `a + value`, on integers.
    pub fn plus(&mut self, a: Var, value: i64) -> Var {
        self.immediate(BinaryOp::Add, a, value)
    }

    /// `a * value`, on integers.
    pub fn times(&mut self, a: Var, value: i64) -> Var {
        self.immediate(BinaryOp::Mul, a, value)
    }

    /// `base + index * stride`, on integers.
    pub fn step(&mut self, base: Var, index: Var, stride: i64) -> Var {
        let distance = self.times(index, stride);
        self.add(base, distance)
    }

    /// See [`CompareOp`].
    pub fn compare(&mut self, op: CompareOp, a: Var, b: Var) -> Var {
        self.pure(Inst::Compare(op, a, b), Lane::Mask.by(self.ty(a).lanes))
    }

    /// Compares with an integer.
    pub fn compare_to(&mut self, op: CompareOp, a: Var, value: i64) -> Var {
        let b = self.constant(self.ty(a), value as u64);
        self.compare(op, a, b)
    }

    /// The opposite of a mask, or the complement of an integer.
    pub fn not(&mut self, a: Var) -> Var {
        self.immediate(BinaryOp::Xor, a, -1)
    }

    /// See [`Inst::Select`].
    pub fn select(&mut self, mask: Var, if_true: Var, if_false: Var) -> Var {
        self.pure(Inst::Select(mask, if_true, if_false), self.ty(if_true))
    }

    /// See [`Inst::MaskBits`].
    pub fn mask_bits(&mut self, mask: Var) -> Var {
        self.pure(Inst::MaskBits(mask), Type::I64)
    }

    /// Whether any lane of a mask is true; a scalar is itself.
    pub fn any(&mut self, mask: Var) -> Var {
        if self.ty(mask).lanes == 1 {
            return mask;
        }
        let bits = self.mask_bits(mask);
        self.compare_to(CompareOp::Ne, bits, 0)
    }

    /// See [`Count`].
    pub fn count(&mut self, count: Count, a: Var) -> Var {
        self.pure(Inst::Count(count, a), self.ty(a))
    }

    /// See [`Conversion`].
    pub fn convert(&mut self, conversion: Conversion, a: Var, lane: Lane) -> Var {
        let ty = self.ty(a);
        if ty.lane == lane { a } else { self.pure(Inst::Convert(conversion, a), lane.by(ty.lanes)) }
    }

    /// A scalar in each of `lanes`; a value that already has them is itself.
    pub fn splat(&mut self, a: Var, lanes: usize) -> Var {
        let ty = self.ty(a);
        if ty.lanes == lanes { a } else { self.pure(Inst::Splat(a), ty.lane.by(lanes)) }
    }

    /// One lane of a vector; a scalar is itself.
    pub fn extract(&mut self, a: Var, lane: usize) -> Var {
        let ty = self.ty(a);
        if ty.lanes == 1 { a } else { self.pure(Inst::Extract(a, lane as u8), ty.lane.by(1)) }
    }

    /// The vector of these scalars; one alone is itself.
    pub fn assemble(&mut self, scalars: &[Var]) -> Var {
        let mut vector = self.splat(scalars[0], scalars.len());
        for (lane, &scalar) in scalars.iter().enumerate().filter(|&(_, &s)| s != scalars[0]) {
            vector = self.pure(Inst::Insert(vector, scalar, lane as u8), self.ty(vector));
        }
        vector
    }

    /// See [`Inst::Shuffle`].
    pub fn shuffle(&mut self, a: Var, b: Var, lanes: impl IntoIterator<Item = usize>) -> Var {
        let lanes: Box<[u8]> = lanes.into_iter().map(|lane| lane as u8).collect();
        let ty = self.ty(a).lane.by(lanes.len());
        self.pure(Inst::Shuffle(a, b, lanes), ty)
    }

    /// The address of a new stack slot.
    pub fn slot(&mut self, bytes: usize) -> Var {
        self.function.slots.push(bytes.max(1));
        self.pure(Inst::SlotAddress(self.function.slots.len() - 1), Type::I64)
    }

    /// Adds an instruction here, as it is.
    pub fn pinned(&mut self, inst: Inst, ty: Type) -> Var {
        let var = self.fresh(ty);
        self.push(Statement::Let(var, inst));
        var
    }

    /// Loads here and now.
    pub fn load(&mut self, ty: Type, access: Access) -> Var {
        let access = self.fold_access(access, ty);
        self.pinned(Inst::Load(access), ty)
    }

    /// An [`Inst::Gather`] of `lane`s, here and now.
    pub fn gather(&mut self, lane: Lane, memory: Memory, address: Var, indices: Var) -> Var {
        self.pinned(Inst::Gather(memory, address, indices), lane.by(self.ty(indices).lanes))
    }

    /// Loads memory that has its final contents for the rest of the nearest barrier block, and
    /// that can be read even if the loops inside that block do not run.
    pub fn load_invariant(&mut self, ty: Type, access: Access) -> Var {
        let access = self.fold_access(access, ty);
        let floor = self.scopes.iter().rposition(|scope| scope.barrier).unwrap_or(0);
        self.hoisted(Inst::Load(access), ty, floor)
    }

    /// Makes the current block a barrier for [`Builder::load_invariant`], as each arm of a branch is.
    pub fn barrier(&mut self) {
        let depth = self.depth();
        self.scopes[depth].barrier = true;
        self.scopes[depth].known.retain(|(inst, _), _| !matches!(inst, Inst::Load(_)));
    }

    /// See [`Statement::Store`].
    pub fn store(&mut self, access: Access, value: Var) {
        let access = self.fold_access(access, self.ty(value));
        self.push(Statement::Store(access, value));
    }

    /// See [`Statement::Prefetch`].
    pub fn prefetch(&mut self, address: Var) {
        self.push(Statement::Prefetch(address));
    }

    /// Calls a function that returns a `ty`.
    pub fn call(&mut self, callee: Callee, arguments: &[Var], ty: Type) -> Var {
        let result = self.fresh(ty);
        self.push(Statement::Call { result: Some(result), callee, arguments: arguments.to_vec() });
        result
    }

    /// Calls a function that returns nothing.
    pub fn call_void(&mut self, callee: Callee, arguments: &[Var]) {
        self.push(Statement::Call { result: None, callee, arguments: arguments.to_vec() });
    }

    /// Returns `status` from the function. Back ends take the block for one that rarely runs.
    pub fn fail(&mut self, status: Var) {
        self.push(Statement::Fail(status));
    }

    /// Returns `status` from the function if `condition` holds.
    pub fn fail_if(&mut self, condition: Var, status: Var) {
        self.when(condition, |builder| builder.fail(status));
    }

    fn close(&mut self, yields: Vec<Var>) -> Block {
        Block { statements: self.scopes.pop().unwrap_or_default().statements, yields }
    }

    fn open_loop(&mut self, initial: &[Var]) -> (Vec<Carried>, Vec<Var>) {
        let results: Vec<Var> = initial.iter().map(|&var| self.fresh(self.ty(var))).collect();
        self.scopes.push(Scope { is_loop: true, ..Scope::default() });
        let carry = |(&initial, result)| {
            let current = self.fresh(self.ty(initial));
            (Carried { initial, current, result }, current)
        };
        initial.iter().zip(results).map(carry).unzip()
    }

    /// Opens a [`Statement::For`], and gives its index and its carried values.
    pub fn open_for(
        &mut self,
        start: Var,
        end: Var,
        step: i64,
        initial: &[Var],
    ) -> (Open, Var, Vec<Var>) {
        let (carried, current) = self.open_loop(initial);
        let (index, body) = (self.fresh(Type::I64), Block::default());
        (Open(Statement::For { index, start, end, step, carried, body }), index, current)
    }

    /// Opens a [`Statement::While`], and gives its carried values.
    pub fn open_while(&mut self, initial: &[Var]) -> (Open, Vec<Var>) {
        let (carried, current) = self.open_loop(initial);
        self.barrier();
        (Open(Statement::While { carried, body: Block::default() }), current)
    }

    /// Opens the first arm of a [`Statement::If`].
    pub fn open_if(&mut self, condition: Var) -> Open {
        self.scopes.push(Scope { barrier: true, ..Scope::default() });
        Open(Statement::If { condition, arms: Default::default(), results: Vec::new() })
    }

    /// Ends the first arm of a branch and opens the second.
    pub fn otherwise(&mut self, open: &mut Open, yields: &[Var]) {
        if let Statement::If { arms, .. } = &mut open.0 {
            arms[0] = self.close(yields.to_vec());
            self.scopes.push(Scope { barrier: true, ..Scope::default() });
        }
    }

    /// Ends a loop, or the second arm of a branch, and gives the results.
    pub fn end(&mut self, Open(mut statement): Open, yields: &[Var]) -> Vec<Var> {
        let block = self.close(yields.to_vec());
        let outcome = match &mut statement {
            Statement::For { carried, body, .. } | Statement::While { carried, body } => {
                *body = block;
                carried.iter().map(|carried| carried.result).collect()
            }
            Statement::If { arms, results, .. } => {
                arms[1] = block;
                *results = yields.iter().map(|&var| self.fresh(self.ty(var))).collect();
                results.clone()
            }
            _ => Vec::new(),
        };
        self.push(statement);
        outcome
    }
}

fn drop_unused(block: &mut Block, used: &mut EntitySet<Var>) {
    block.yields.iter().for_each(|&var| _ = used.insert(var));
    block.statements.reverse();
    block.statements.retain_mut(|statement| {
        match statement {
            Statement::Let(var, _) if !used.contains(*var) => return false,
            Statement::For { body, .. } | Statement::While { body, .. } => drop_unused(body, used),
            Statement::If { arms, .. } => arms.iter_mut().for_each(|arm| drop_unused(arm, used)),
            _ => {}
        }
        statement.for_each_operand(|operand| _ = used.insert(operand));
        true
    });
    block.statements.reverse();
}
