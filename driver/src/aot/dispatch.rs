//! How an object finds out which of its variants the processor can run.
//!
//! All of this is compiled for the architecture's baseline. The answer is kept in the object's one
//! writable word, since `cpuid` takes microseconds under a hypervisor. Threads that race store the
//! same value.

use rustc_hash::FxHashMap;
use target_lexicon::BinaryFormat;
use tensorkiln_ir::kernel::CompareOp::{Eq, Ne};
use tensorkiln_ir::kernel::{Access, BinaryOp, Builder, Callee, Function, Inst, Type, Var};
use tensorkiln_ir::target::{CpuidRegister, Probe};
use tensorkiln_ir::{Isa, ObjectPlan};

use super::variants::identifier;

/// An `i32`: 0 until a call has asked the processor, and then its choice.
const CHOICE: &str = "_chosen_variant";
const CHOOSE: &str = "_choose_variant";

/// The choice where no variant can run. Any other is a variant's position, counted from 1.
pub(super) const NO_VARIANT: i64 = -1;

/// The bits of XCR0 which say that the system saves the 256-bit registers, and the 512-bit ones.
const SAVES_YMM: i64 = 0b110;
const SAVES_ZMM: i64 = 0b1110_0000;

fn is_always_first(isas: &[Isa]) -> bool {
    isas[0] == isas[0].baseline()
}

/// Emits the choice among `isas`, which are in order of preference.
pub(super) fn choice(b: &mut Builder, isas: &[Isa]) -> Var {
    if is_always_first(isas) {
        return b.constant(Type::I32, 1);
    }
    let place = b.pure(Inst::DataAddress(CHOICE.to_owned()), Type::I64);
    let known = b.load(Type::I32, Access::at(place, 0));
    let is_unknown = b.compare_to(Eq, known, 0);
    let mut branch = b.open_if(is_unknown);
    let chosen = b.call(Callee::Local(CHOOSE.to_owned()), &[], Type::I32);
    b.store(Access::at(place, 0), chosen);
    b.otherwise(&mut branch, &[chosen]);
    b.end(branch, &[known])[0]
}

/// Adds the data and the stubs that [`choice`] needs, and gives its functions.
pub(super) fn support(plan: &mut ObjectPlan, isas: &[Isa]) -> Vec<Function> {
    if is_always_first(isas) {
        return Vec::new();
    }
    plan.module.data.push((CHOICE.to_owned(), vec![0; 4]));
    plan.variables.push(CHOICE.to_owned());
    let mut functions = Vec::from_iter(isas.iter().map(|&isa| test(plan, isa)));
    let (mut b, []) = Builder::new(CHOOSE, []);
    for (test, number) in functions.iter().zip(1..) {
        let answer = b.call(Callee::Local(test.name.clone()), &[], Type::I32);
        let (can_run, number) = (b.compare_to(Ne, answer, 0), b.constant(Type::I32, number));
        b.fail_if(can_run, number);
    }
    let none = b.constant(Type::I32, NO_VARIANT as u32 as u64);
    functions.push(b.finish(Some(none)));
    functions
}

/// A function that gives 1 if the processor and the system can run `isa`, and else 0.
fn test(plan: &mut ObjectPlan, isa: Isa) -> Function {
    let (mut builder, []) = Builder::new(&format!("_can_run_{}", identifier(isa)), []);
    let (b, is_apple) = (&mut builder, plan.format() == BinaryFormat::Macho);
    let mut answers = FxHashMap::default();
    for feature in isa.features() {
        let (word, bit) = match feature.probe {
            Probe::Baseline => continue,
            Probe::Cpuid(leaf, subleaf, register, bit) => {
                let name = format!("_cpuid_{leaf:x}_{subleaf}_{}", register as u8);
                let ask = || call_stub(b, plan, &name, cpuid_stub(leaf, subleaf, register));
                (*answers.entry(name.clone()).or_insert_with(ask), bit)
            }
            Probe::Hwcap(_, _, name) if is_apple => (sysctl(b, plan, name), 0),
            Probe::Hwcap(key, bit, _) => {
                let key = b.int(key.into());
                (b.call(Callee::External("getauxval".to_owned()), &[key], Type::I64), bit)
            }
        };
        require(b, word, 1 << bit);
    }
    if isa.includes(Isa::Avx2) {
        // xor ecx, ecx; xgetbv; ret
        let saved = call_stub(b, plan, "_xgetbv", vec![0x31, 0xc9, 0x0f, 0x01, 0xd0, 0xc3]);
        require(b, saved, SAVES_YMM);
        if isa.includes(Isa::Avx512) {
            // macOS starts to save these registers only when a thread first uses them.
            let (word, bits) = if is_apple {
                (sysctl(b, plan, "hw.optional.avx512f"), 1)
            } else {
                (saved, SAVES_ZMM)
            };
            require(b, word, bits);
        }
    }
    let yes = b.constant(Type::I32, 1);
    builder.finish(Some(yes))
}

/// Returns 0 unless `word` has all of `bits`.
fn require(b: &mut Builder, word: Var, bits: i64) {
    let found = b.immediate(BinaryOp::And, word, bits);
    let (is_missing, no) = (b.compare_to(Ne, found, bits), b.constant(Type::I32, 0));
    b.fail_if(is_missing, no);
}

fn call_stub(b: &mut Builder, plan: &mut ObjectPlan, name: &str, code: Vec<u8>) -> Var {
    if plan.stub(name).is_none() {
        plan.stubs.push((name.to_owned(), code));
    }
    b.call(Callee::External(name.to_owned()), &[], Type::I64)
}

/// It has no arguments and keeps rbx in r8, so it suits both of x86-64's conventions.
fn cpuid_stub(leaf: u32, subleaf: u32, register: CpuidRegister) -> Vec<u8> {
    let instructions: [&[u8]; 9] = [
        &[0x49, 0x89, 0xd8], // mov r8, rbx
        &[0xb8],             // mov eax, leaf
        &leaf.to_le_bytes(),
        &[0xb9], // mov ecx, subleaf
        &subleaf.to_le_bytes(),
        &[0x0f, 0xa2],                         // cpuid
        &[0x89, 0xc0 | (register as u8) << 3], // mov eax, register
        &[0x4c, 0x89, 0xc3],                   // mov rbx, r8
        &[0xc3],                               // ret
    ];
    instructions.concat()
}

/// The value of one of Apple's switches, or 0 if the system does not know it.
fn sysctl(b: &mut Builder, plan: &mut ObjectPlan, name: &str) -> Var {
    let symbol = format!("_{}", name.replace('.', "_"));
    if plan.module.data.iter().all(|(own, _)| *own != symbol) {
        plan.module.data.push((symbol.clone(), [name.as_bytes(), &[0]].concat()));
    }
    let key = b.pure(Inst::DataAddress(symbol), Type::I64);
    let (value, length, zero, four) = (b.slot(8), b.slot(8), b.int(0), b.int(4));
    b.store(Access::at(value, 0), zero);
    b.store(Access::at(length, 0), four);
    b.call_void(Callee::External("sysctlbyname".to_owned()), &[key, value, length, zero, zero]);
    b.load(Type::I64, Access::at(value, 0))
}
