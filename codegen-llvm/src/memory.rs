//! Pointers, loads and stores.
//!
//! Addresses are integers in kernel IR, but LLVM chooses induction variables and addressing modes
//! only for what it sees as a pointer and an offset. So a value that serves as an address gets a
//! pointer `%v7.p`, and the pointer of a sum steps from that of its longer-lived term.

use cranelift_entity::SecondaryMap;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Block, Function, Inst, Memory, Statement, Type, Var,
};

use crate::translate::{Operand, Translator, lane_name, numbers, type_name, vector};

/// How the pointer of an address is made.
#[derive(Clone, Copy)]
pub(crate) enum Pointer {
    Cast,
    Step { base: Var, distance: Var },
}

/// How many loops enclose a value's definition, counting from 1, and its terms if it is a sum.
/// Constants have none, so that they never become a base.
type Definitions = SecondaryMap<Var, (Option<usize>, Option<[Var; 2]>)>;

fn find_definitions(block: &Block, depth: usize, definitions: &mut Definitions) {
    for statement in &block.statements {
        let mut define = |var: Var, depth| definitions[var].0 = Some(depth);
        let mut inner = depth;
        match statement {
            Statement::Let(_, Inst::Constant(_)) => {}
            &Statement::Let(var, Inst::Binary(BinaryOp::Add, a, b)) => {
                definitions[var] = (Some(depth), Some([a, b]))
            }
            // A multiple of something is an offset, however early it is known.
            &Statement::Let(var, Inst::Binary(..)) => define(var, usize::MAX),
            &Statement::Let(var, _) | &Statement::Call { result: Some(var), .. } => {
                define(var, depth)
            }
            Statement::For { carried, .. } | Statement::While { carried, .. } => {
                inner += 1;
                for carried in carried {
                    define(carried.current, inner);
                    define(carried.result, depth);
                }
            }
            Statement::If { results, .. } => results.iter().for_each(|&var| define(var, depth)),
            _ => {}
        }
        statement.blocks().iter().for_each(|block| find_definitions(block, inner, definitions));
    }
}

pub(crate) fn plan_pointers(function: &Function) -> SecondaryMap<Var, Option<Pointer>> {
    let (mut definitions, mut pointers) = (Definitions::new(), SecondaryMap::<_, Option<_>>::new());
    function.parameters.iter().for_each(|&var| definitions[var].0 = Some(1));
    find_definitions(&function.body, 1, &mut definitions);
    function.body.walk(&mut |statement| {
        let mut next = match statement {
            Statement::Let(_, Inst::Load(access)) | Statement::Store(access, _) => {
                Some(access.address)
            }
            Statement::Prefetch(address) | Statement::Let(_, Inst::Gather(_, address, _)) => {
                Some(*address)
            }
            _ => None,
        };
        while let Some(address) = next.take().filter(|&address| pointers[address].is_none()) {
            pointers[address] = Some(Pointer::Cast);
            if let Some(mut terms) = definitions[address].1 {
                terms.sort_by_key(|&term| (definitions[term].0.is_none(), definitions[term].0));
                if definitions[terms[0]].0.is_some() {
                    pointers[address] = Some(Pointer::Step { base: terms[0], distance: terms[1] });
                    next = Some(terms[0]);
                }
            }
        }
    });
    pointers
}

/// The type of one lane in memory: its name, and its spelling in an intrinsic's.
fn element(memory: Memory, ty: Type) -> (&'static str, String) {
    match memory {
        Memory::Whole => (lane_name(ty.lane), ty.lane.to_string()),
        Memory::I8 | Memory::U8 => ("i8", "i8".to_owned()),
        Memory::I16 | Memory::U16 => ("i16", "i16".to_owned()),
    }
}

/// Which lanes an access touches.
enum Extent {
    First(usize),
    /// Those of a mask, which is full if the `i1` with it, where there is one, holds.
    Masked(Operand, Option<Operand>),
}

impl Translator<'_> {
    /// Makes the twins of those `vars` that need one.
    pub(crate) fn define_pointers(&mut self, vars: &[Var]) {
        for &var in vars {
            match self.pointers[var] {
                Some(Pointer::Cast) => {
                    self.line(format!("%{var}.p = inttoptr {} to ptr", self.get(var)))
                }
                Some(Pointer::Step { base, distance }) => {
                    self.line(format!(
                        "%{var}.p = getelementptr i8, ptr %{base}.p, {}",
                        self.get(distance)
                    ));
                }
                None => {}
            }
        }
    }

    pub(crate) fn pointer(&mut self, address: Var, offset: i32) -> Operand {
        match offset {
            0 => Operand::new("ptr", format!("%{address}.p")),
            _ => self.emit("ptr", format_args!("getelementptr i8, ptr %{address}.p, i64 {offset}")),
        }
    }

    /// `cheap` says that a masked access costs no more than a test for a whole one would.
    fn extent(&mut self, access: &Access, lanes: usize, cheap: bool) -> Extent {
        let Some(var) = access.count else { return Extent::First(lanes) };
        if let Some(count) =
            self.known(var).map(|count| (count as i64).clamp(0, lanes as i64) as usize)
            && (self.isa.lanes() < 16 || count.is_power_of_two() || count == 0)
        {
            return Extent::First(count);
        }
        let (count, [none, all]) =
            (self.get(var), [0, lanes].map(|bound| Operand::new("i64", bound)));
        let whole = (!cheap).then(|| self.emit("i1", format_args!("icmp sge {count}, {lanes}")));
        let count = self.intrinsic("i64", "smin.i64", &[&count, &all]);
        let count = self.intrinsic("i64", "smax.i64", &[&count, &none]);
        let count = self.cast("trunc", &count, "i32");
        let counts = self.splat(&count, lanes);
        let mask = self
            .emit(vector(lanes, "i1"), format!("icmp slt {}, {}", numbers(0..lanes), counts.name));
        Extent::Masked(mask, whole)
    }

    /// Writes `arm(true)` where `whole` holds, and `arm(false)` elsewhere.
    fn whole_or_masked(
        &mut self,
        whole: Option<Operand>,
        mut arm: impl FnMut(&mut Self, bool) -> Operand,
    ) -> Operand {
        let Some(whole) = whole else { return arm(self, false) };
        let [plain, masked, merge] = ["whole", "masked", "merge"].map(|stem| self.fresh(stem));
        self.line(format_args!("br {whole}, label %{plain}, label %{masked}"));
        let [a, b] = [(&plain, true), (&masked, false)].map(|(label, whole)| {
            self.start(label);
            let result = arm(self, whole);
            self.line(format_args!("br label %{merge}"));
            result
        });
        self.start(&merge);
        match &*b.ty {
            "void" => b,
            ty => self
                .emit(ty, format_args!("phi {ty} [{}, %{plain}], [{}, %{masked}]", a.name, b.name)),
        }
    }

    fn load_plain(&mut self, ty: &str, access: &Access, extra: usize) -> Operand {
        let pointer = self.pointer(access.address, access.offset + extra as i32);
        self.emit(ty, format_args!("load {ty}, {pointer}, align 1"))
    }

    pub(crate) fn load(&mut self, access: &Access, ty: Type) -> Operand {
        let ((lane, spelled), lanes) = (element(access.memory, ty), ty.lanes);
        let (stored, stride) = (vector(lanes, lane), usize::from(access.stride));
        let zeros = |ty: &str| Operand::new(ty, "zeroinitializer");
        let cheap =
            self.isa.lanes() == 16 || self.isa.lanes() == 8 && access.memory == Memory::Whole;
        let loaded = match self.extent(access, lanes, cheap) {
            _ if lanes == 1 => self.load_plain(lane, access, 0),
            Extent::First(0) => zeros(&stored),
            Extent::First(count) if count < lanes => {
                let short = self.load_plain(&vector(count, lane), access, 0);
                self.shuffle(lane, [&short, &zeros(&short.ty)], (0..lanes).map(|at| at.min(count)))
            }
            // Whole vectors cover the span. The last moves back, so that it ends with the last lane.
            Extent::First(_) => (0..stride).fold(zeros(&stored), |earlier, number| {
                let start = (number * lanes).min((lanes - 1) * (stride - 1));
                let next = self.load_plain(&stored, access, start * access.memory.bytes(ty.lane));
                let picks = (0..lanes).map(|at| match at * stride / lanes == number {
                    true => lanes + at * stride - start,
                    false => at,
                });
                if stride == 1 { next } else { self.shuffle(lane, [&earlier, &next], picks) }
            }),
            Extent::Masked(mask, whole) => self.whole_or_masked(whole, |this, whole| {
                if whole {
                    return this.load_plain(&stored, access, 0);
                }
                let pointer = this.pointer(access.address, access.offset);
                this.intrinsic(
                    &stored,
                    &format!("masked.load.v{lanes}{spelled}.p0"),
                    &[&pointer, &mask, &zeros(&stored)],
                )
            }),
        };
        self.cast(if access.memory.is_signed() { "sext" } else { "zext" }, &loaded, &type_name(ty))
    }

    /// By a load for each lane, as in the other back ends.
    pub(crate) fn gather(
        &mut self,
        memory: Memory,
        address: Var,
        indices: Var,
        ty: Type,
    ) -> Operand {
        let (lane, base) = (element(memory, ty).0, self.pointer(address, 0));
        let (index_type, indices) = (lane_name(self.ty(indices).lane), self.get(indices));
        let stored = vector(ty.lanes, lane);
        let loaded = (0..ty.lanes).fold(Operand::new(&stored, "poison"), |earlier, at| {
            let index = self.emit(index_type, format_args!("extractelement {indices}, i32 {at}"));
            let pointer = self.emit("ptr", format_args!("getelementptr {lane}, {base}, {index}"));
            let scalar = self.emit(lane, format_args!("load {lane}, {pointer}, align 1"));
            self.emit(&stored, format_args!("insertelement {earlier}, {scalar}, i32 {at}"))
        });
        self.cast(if memory.is_signed() { "sext" } else { "zext" }, &loaded, &type_name(ty))
    }

    pub(crate) fn store(&mut self, access: &Access, value: Var) {
        let ((lane, spelled), lanes) =
            (element(access.memory, self.ty(value)), self.ty(value).lanes);
        let stored = if lanes == 1 { lane.to_owned() } else { vector(lanes, lane) };
        let (ty, selected, mut value) =
            (self.ty(value), self.selections.contains(value), self.get(value));
        if selected && lanes > 1 && ty.lane.is_float() && !self.isa.is_arm() {
            // LLVM turns a selection that is stored over its own operand, such as a ReLU in place,
            // into a masked store. The fence emits nothing, and hides the pattern.
            value =
                self.intrinsic(&stored, &format!("arithmetic.fence.v{lanes}{spelled}"), &[&value]);
        }
        let value = self.cast("trunc", &value, &stored);
        let pointer = self.pointer(access.address, access.offset);
        let plain = |this: &mut Self, value: Operand| {
            this.line(format_args!("store {value}, {pointer}, align 1"));
            value
        };
        // Before AVX-512 a masked store is slow, on AMD's processors above all.
        match self.extent(access, lanes, self.isa.lanes() == 16) {
            Extent::First(0) => value,
            Extent::First(count) if count < lanes => {
                let short = self.shuffle(lane, [&value, &value], 0..count);
                plain(self, short)
            }
            Extent::First(_) => plain(self, value),
            Extent::Masked(mask, whole) => self.whole_or_masked(whole, |this, whole| match whole {
                true => plain(this, value.clone()),
                false => this.intrinsic(
                    "void",
                    &format!("masked.store.v{lanes}{spelled}.p0"),
                    &[&value, &pointer, &mask],
                ),
            }),
        };
    }
}
