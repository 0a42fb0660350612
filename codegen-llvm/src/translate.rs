//! Values, statements and control flow. A value `v7` is `%v7`, unless it is a constant.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Write};

use cranelift_entity::{EntitySet, SecondaryMap};
use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{
    BinaryOp, Block, Callee, Carried, Function, Inst, Lane, Statement, Type, Var,
};

use crate::memory::{self, Pointer};

/// An operand. It prints with its type, as most instructions want it.
#[derive(Clone)]
pub(crate) struct Operand {
    pub(crate) ty: String,
    pub(crate) name: String,
}

impl Operand {
    pub(crate) fn new(ty: impl Display, name: impl Display) -> Self {
        Self { ty: ty.to_string(), name: name.to_string() }
    }

    pub(crate) fn constant(ty: Type, bits: u64) -> Self {
        let lane = lane_name(ty.lane);
        let scalar = match ty.lane {
            Lane::Mask => (bits != 0).to_string(),
            Lane::I32 => (bits as i32).to_string(),
            Lane::I64 => (bits as i64).to_string(),
            Lane::F32 => format!("bitcast (i32 {} to float)", bits as i32),
            Lane::F64 => format!("0x{bits:016X}"),
        };
        Self::new(
            type_name(ty),
            if ty.lanes == 1 { scalar } else { format!("splat ({lane} {scalar})") },
        )
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.ty, self.name)
    }
}

pub(crate) fn lane_name(lane: Lane) -> &'static str {
    match lane {
        Lane::Mask => "i1",
        Lane::I32 => "i32",
        Lane::I64 => "i64",
        Lane::F32 => "float",
        Lane::F64 => "double",
    }
}

pub(crate) fn vector(lanes: usize, lane: &str) -> String {
    format!("<{lanes} x {lane}>")
}

pub(crate) fn type_name(ty: Type) -> String {
    if ty.lanes == 1 { lane_name(ty.lane).to_owned() } else { vector(ty.lanes, lane_name(ty.lane)) }
}

/// The type as the name of an overloaded intrinsic spells it.
pub(crate) fn suffix(ty: Type) -> String {
    if ty.lanes == 1 { ty.lane.to_string() } else { format!("v{}{}", ty.lanes, ty.lane) }
}

/// The constant vector of these `i32`.
pub(crate) fn numbers(numbers: impl IntoIterator<Item = usize>) -> Operand {
    let numbers: Vec<_> = numbers.into_iter().map(|number| format!("i32 {number}")).collect();
    Operand::new(vector(numbers.len(), "i32"), format!("<{}>", numbers.join(", ")))
}

pub(crate) struct Translator<'a> {
    pub(crate) isa: Isa,
    /// How each value that serves as an address is formed as a pointer.
    pub(crate) pointers: SecondaryMap<Var, Option<Pointer>>,
    /// The values that are one of their operands, lane by lane.
    pub(crate) selections: EntitySet<Var>,
    /// The values that come from an addition.
    sums: EntitySet<Var>,
    pub(crate) splatted_words: SecondaryMap<Var, Option<Var>>,
    function: &'a Function,
    text: &'a mut String,
    declarations: &'a mut BTreeSet<String>,
    constants: SecondaryMap<Var, Option<u64>>,
    /// The name of each value that is not `%v` and its number.
    names: SecondaryMap<Var, Option<String>>,
    next_name: usize,
    /// The block that is being written.
    pub(crate) label: String,
}

/// Writes the parameters and the body.
pub(crate) fn function(
    function: &Function,
    isa: Isa,
    text: &mut String,
    declarations: &mut BTreeSet<String>,
) {
    let (pointers, label) = (memory::plan_pointers(function), String::new());
    let (selections, sums, constants, names) = Default::default();
    let mut this = Translator {
        isa,
        pointers,
        selections,
        sums,
        splatted_words: crate::by_lane::splatted_words(function, isa),
        function,
        text,
        declarations,
        constants,
        names,
        next_name: 0,
        label,
    };
    let parameters = this.list(&function.parameters);
    let _ = writeln!(this.text, "({parameters}) #{} align 64 {{", isa as usize);
    this.start("start");
    for (slot, bytes) in function.slots.iter().enumerate() {
        this.line(format_args!("%slot{slot} = alloca [{bytes} x i8], align 16"));
    }
    this.define_pointers(&function.parameters);
    let result = this.block(&function.body).first().map_or("void".to_owned(), Operand::to_string);
    this.line(format_args!("ret {result}\n}}"));
}

impl Translator<'_> {
    pub(crate) fn ty(&self, var: Var) -> Type {
        self.function.types[var]
    }

    /// The bits of `var`, if it is a constant.
    pub(crate) fn known(&self, var: Var) -> Option<u64> {
        self.constants[var]
    }

    pub(crate) fn get(&self, var: Var) -> Operand {
        match (self.constants[var], &self.names[var]) {
            (Some(bits), _) => Operand::constant(self.ty(var), bits),
            (_, Some(name)) => Operand::new(type_name(self.ty(var)), name),
            _ => Operand::new(type_name(self.ty(var)), format!("%{var}")),
        }
    }

    fn list(&self, vars: &[Var]) -> String {
        vars.iter().map(|&var| self.get(var).to_string()).collect::<Vec<_>>().join(", ")
    }

    pub(crate) fn line(&mut self, line: impl Display) {
        let _ = writeln!(self.text, "  {line}");
    }

    pub(crate) fn fresh(&mut self, stem: &str) -> String {
        self.next_name += 1;
        format!("{stem}{}", self.next_name)
    }

    pub(crate) fn start(&mut self, label: &str) {
        let _ = writeln!(self.text, "{label}:");
        self.label = label.to_owned();
    }

    /// Writes an instruction whose result is a `ty`.
    pub(crate) fn emit(&mut self, ty: impl Display, instruction: impl Display) -> Operand {
        let result = Operand::new(ty, self.fresh("%t"));
        self.line(format_args!("{} = {instruction}", result.name));
        result
    }

    /// An instruction of two operands of the result's type.
    pub(crate) fn apply(&mut self, opcode: &str, a: &Operand, b: &Operand) -> Operand {
        self.emit(&a.ty, format_args!("{opcode} {a}, {}", b.name))
    }

    /// A conversion, unless `value` already is a `ty`.
    pub(crate) fn cast(&mut self, opcode: &str, value: &Operand, ty: &str) -> Operand {
        if value.ty == ty {
            value.clone()
        } else {
            self.emit(ty, format_args!("{opcode} {value} to {ty}"))
        }
    }

    /// `var`, behind a fence that emits nothing if it may end a sum across lanes. LLVM 22 turns such
    /// a sum of bytes' products or distances into `vpdpbusd` or `psadbw`, and then adds too few lanes.
    fn hide_integer_sum(&mut self, var: Var) -> Operand {
        let (value, ty) = (self.get(var), self.ty(var));
        if !self.sums.contains(var) || ty.lane.is_float() || self.isa.is_arm() {
            return value;
        }
        let words = ty.lanes * ty.lane.bits() as usize / 32;
        let floats = self.cast("bitcast", &value, &format!("<{words} x float>"));
        let fenced =
            self.intrinsic(&floats.ty, &format!("arithmetic.fence.v{words}f32"), &[&floats]);
        self.cast("bitcast", &fenced, &value.ty)
    }

    pub(crate) fn intrinsic(&mut self, ty: &str, name: &str, arguments: &[&Operand]) -> Operand {
        let types: Vec<_> = arguments.iter().map(|argument| &*argument.ty).collect();
        self.declarations.insert(format!("declare {ty} @llvm.{name}({})", types.join(", ")));
        let arguments: Vec<_> = arguments.iter().map(|argument| argument.to_string()).collect();
        let call = format!("call {ty} @llvm.{name}({})", arguments.join(", "));
        if ty != "void" {
            return self.emit(ty, call);
        }
        self.line(call);
        Operand::new(ty, "")
    }

    /// The listed lanes of two vectors of `lane`.
    pub(crate) fn shuffle(
        &mut self,
        lane: &str,
        [a, b]: [&Operand; 2],
        picks: impl IntoIterator<Item = usize>,
    ) -> Operand {
        let picks: Vec<_> = picks.into_iter().collect();
        self.emit(
            vector(picks.len(), lane),
            format_args!("shufflevector {a}, {b}, {}", numbers(picks.clone())),
        )
    }

    pub(crate) fn splat(&mut self, scalar: &Operand, lanes: usize) -> Operand {
        if lanes == 1 {
            return scalar.clone();
        }
        let ty = vector(lanes, &scalar.ty);
        let first = self.emit(&ty, format_args!("insertelement {ty} poison, {scalar}, i32 0"));
        self.shuffle(&scalar.ty, [&first, &first], vec![0; lanes])
    }

    /// Translates the statements, and gives what they yield.
    fn block(&mut self, block: &Block) -> Vec<Operand> {
        block.statements.iter().for_each(|statement| self.statement(statement));
        block.yields.iter().map(|&var| self.get(var)).collect()
    }

    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::Let(var, inst) => {
                if let Inst::Constant(bits) = *inst {
                    self.constants[*var] = Some(bits);
                }
                if matches!(
                    inst,
                    Inst::Select(..) | Inst::Binary(BinaryOp::Min | BinaryOp::Max, ..)
                ) {
                    self.selections.insert(*var);
                }
                if let Inst::Binary(BinaryOp::Add, ..) = inst {
                    self.sums.insert(*var);
                }
                self.names[*var] = Some(self.inst(inst, self.ty(*var)).name);
                self.define_pointers(&[*var]);
            }
            Statement::Store(access, value) => self.store(access, *value),
            Statement::Prefetch(address) => {
                // To be read, into the level 2 cache, as data.
                let [read, level, data] = [0, 2, 1].map(|number| Operand::new("i32", number));
                let address = self.pointer(*address, 0);
                self.intrinsic("void", "prefetch.p0", &[&address, &read, &level, &data]);
            }
            Statement::Call { result, callee, arguments } => {
                let callee = match callee {
                    Callee::Local(name) | Callee::External(name) => format!("@\"{name}\""),
                    Callee::Indirect(address) => {
                        self.cast("inttoptr", &self.get(*address), "ptr").name
                    }
                };
                let arguments = self.list(arguments);
                match *result {
                    Some(var) => {
                        let ty = type_name(self.ty(var));
                        self.line(format_args!("%{var} = call {ty} {callee}({arguments})"));
                    }
                    None => self.line(format_args!("call void {callee}({arguments})")),
                }
                self.define_pointers(result.as_slice());
            }
            Statement::For { index, start, end, step, carried, body } => {
                self.repeat(Some((*index, *start, *end, *step)), carried, body);
            }
            Statement::While { carried, body } => self.repeat(None, carried, body),
            Statement::If { condition, arms, results } => self.branch(*condition, arms, results),
            Statement::Fail(status) => {
                self.line(format!("ret {}", self.get(*status)));
                let unreachable = self.fresh("dead");
                self.start(&unreachable);
            }
        }
    }

    fn inst(&mut self, inst: &Inst, ty: Type) -> Operand {
        if let Some(product) = self.product_by_lane(inst) {
            return product;
        }
        let name = type_name(ty);
        match *inst {
            Inst::Constant(bits) => Operand::constant(ty, bits),
            Inst::LaneNumbers => numbers(0..ty.lanes),
            Inst::Unary(op, a) => self.unary(op, a),
            Inst::Count(count, a) => self.count(count, a),
            Inst::MaskBits(mask) => {
                let bits =
                    self.cast("bitcast", &self.get(mask), &format!("i{}", self.ty(mask).lanes));
                self.cast("zext", &bits, &name)
            }
            Inst::Binary(op, a, b) => self.binary(op, a, b),
            Inst::Fma(a, b, c) => {
                let operands = [a, b, c].map(|var| self.get(var));
                self.intrinsic(&name, &format!("fma.{}", suffix(ty)), &operands.each_ref())
            }
            Inst::Compare(op, a, b) => self.compare(op, self.ty(a), &self.get(a), &self.get(b)),
            Inst::Select(mask, a, b) => self.select(&self.get(mask), &self.get(a), &self.get(b)),
            Inst::Convert(conversion, a) => self.convert(conversion, a, ty),
            Inst::Splat(a) => self.splat(&self.get(a), ty.lanes),
            Inst::Extract(a, lane) => {
                let vector = self.hide_integer_sum(a);
                self.emit(name, format!("extractelement {vector}, i32 {lane}"))
            }
            Inst::Insert(a, scalar, lane) => {
                self.emit(name, format!("insertelement {}, i32 {lane}", self.list(&[a, scalar])))
            }
            Inst::Shuffle(a, b, ref lanes) => {
                let picks = lanes.iter().map(|&lane| lane.into());
                self.shuffle(lane_name(ty.lane), [&self.get(a), &self.get(b)], picks)
            }
            Inst::Dot(dot, sum, a, b) => {
                self.dot(dot, ty.lanes, [sum, a, b].map(|var| self.get(var)))
            }
            Inst::LookUp(a, table) => self.look_up(ty.lanes, self.get(a), table),
            Inst::Load(ref access) => self.load(access, ty),
            Inst::Gather(memory, address, indices) => self.gather(memory, address, indices, ty),
            Inst::LoadVolatile(address) => {
                let address = self.cast("inttoptr", &self.get(address), "ptr");
                self.emit(
                    name,
                    format_args!("load atomic volatile i32, {address} monotonic, align 4"),
                )
            }
            Inst::SlotAddress(slot) => {
                self.emit(name, format_args!("ptrtoint ptr %slot{slot} to i64"))
            }
            Inst::FunctionAddress(ref symbol) | Inst::DataAddress(ref symbol) => {
                self.emit(name, format_args!("ptrtoint ptr @\"{symbol}\" to i64"))
            }
        }
    }

    fn phi(&mut self, var: Var, incoming: [(&Operand, &str); 2]) {
        let [(a, from_a), (b, from_b)] = incoming;
        self.line(format_args!(
            "%{var} = phi {} [{}, %{from_a}], [{}, %{from_b}]",
            a.ty, a.name, b.name
        ));
    }

    /// A loop that is tested before it starts and at its bottom. `counter` is the index, start, end
    /// and step of a `For`.
    fn repeat(&mut self, counter: Option<(Var, Var, Var, i64)>, carried: &[Carried], body: &Block) {
        let (top, exit, before) = (self.fresh("loop"), self.fresh("exit"), self.label.clone());
        let test = |this: &mut Self, values: &[Operand]| {
            let condition = match counter.zip(values.last()) {
                Some(((_, _, end, _), index)) => {
                    this.emit("i1", format!("icmp slt {index}, {}", this.get(end).name))
                }
                None => values[0].clone(),
            };
            this.line(format_args!("br {condition}, label %{top}, label %{exit}"));
        };
        let (mut current, mut initial): (Vec<_>, Vec<_>) =
            carried.iter().map(|carried| (carried.current, self.get(carried.initial))).unzip();
        if let Some((index, start, ..)) = counter {
            current.push(index);
            initial.push(self.get(start));
        }
        test(self, &initial);

        // The body is written aside, since the phis before it name what it yields.
        self.start(&top);
        let head = std::mem::take(self.text);
        self.define_pointers(&current);
        let mut next = self.block(body);
        if let Some((index, _, _, step)) = counter {
            next.push(self.apply("add nsw", &self.get(index), &Operand::new("i64", step)));
        }
        test(self, &next);
        let (inside, bottom) = (std::mem::replace(self.text, head), self.label.clone());
        let incoming = || initial.iter().zip(&next).map(|(a, b)| [(a, &*before), (b, &*bottom)]);
        current.iter().zip(incoming()).for_each(|(&var, incoming)| self.phi(var, incoming));
        self.text.push_str(&inside);

        self.start(&exit);
        let results: Vec<_> = carried.iter().map(|carried| carried.result).collect();
        results.iter().zip(incoming()).for_each(|(&var, incoming)| self.phi(var, incoming));
        self.define_pointers(&results);
    }

    fn branch(&mut self, condition: Var, arms: &[Block; 2], results: &[Var]) {
        let [first, second, merge] = ["then", "else", "merge"].map(|stem| self.fresh(stem));
        let weights = match arms.each_ref().map(Block::fails) {
            [true, false] => ", !prof !0",
            [false, true] => ", !prof !1",
            _ => "",
        };
        self.line(format!("br {}, label %{first}, label %{second}{weights}", self.get(condition)));
        let [a, b] = [(first, &arms[0]), (second, &arms[1])].map(|(label, arm)| {
            self.start(&label);
            let yielded = self.block(arm);
            self.line(format_args!("br label %{merge}"));
            (yielded, self.label.clone())
        });
        self.start(&merge);
        for (at, &var) in results.iter().enumerate() {
            self.phi(var, [(&a.0[at], &a.1), (&b.0[at], &b.1)]);
        }
        self.define_pointers(results);
    }
}
