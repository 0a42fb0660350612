//! `NAME_supported`, which must run on every processor of its architecture.

use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, Callee, Conversion, Inst, Lane, Module, Type,
};

use super::Machine;

/// Adds the function to `module`, or gives it as a stub of machine code.
pub(super) fn add(module: &mut Module, name: &str, machine: &Machine) -> Vec<(String, Vec<u8>)> {
    let isa = machine.cpu.isa;
    if !isa.is_arm() {
        return vec![(name.to_owned(), x86_stub(isa))];
    }
    let (mut b, []) = Builder::new(name, []);
    let answer = if isa == Isa::Neon {
        b.constant(Type::I32, 1)
    } else if machine.is_apple() {
        module
            .data
            .push(("dot_product_key".to_owned(), b"hw.optional.arm.FEAT_DotProd\0".to_vec()));
        let key = b.pure(Inst::DataAddress("dot_product_key".to_owned()), Type::I64);
        let (value, length, zero, four) = (b.slot(8), b.slot(8), b.int(0), b.int(4));
        b.store(Access::at(value, 0), zero);
        b.store(Access::at(length, 0), four);
        b.call_void(Callee::External("sysctlbyname".to_owned()), &[key, value, length, zero, zero]);
        b.load(Type::I32, Access::at(value, 0))
    } else {
        const AT_HWCAP: i64 = 16;
        const ASIMDDP_BIT: i64 = 20;
        let key = b.int(AT_HWCAP);
        let abilities = b.call(Callee::External("getauxval".to_owned()), &[key], Type::I64);
        let shifted = b.immediate(BinaryOp::ShrUnsigned, abilities, ASIMDDP_BIT);
        let bit = b.immediate(BinaryOp::And, shifted, 1);
        b.convert(Conversion::Signed, bit, Lane::I32)
    };
    module.functions.push(b.finish(Some(answer)));
    Vec::new()
}

// Registers, as instructions number them.
const EAX: u8 = 0;
const ECX: u8 = 1;
const EBX: u8 = 3;
/// pop rbx; xor eax, eax; ret
const RETURN_NO: [u8; 4] = [0x5b, 0x31, 0xc0, 0xc3];

struct Stub(Vec<u8>);

impl Stub {
    fn cpuid(&mut self, leaf: u32, subleaf: u32) -> &mut Self {
        // mov eax, leaf; mov ecx, subleaf; cpuid
        self.0.extend(
            [&[0xb8][..], &leaf.to_le_bytes(), &[0xb9], &subleaf.to_le_bytes(), &[0x0f, 0xa2]]
                .concat(),
        );
        self
    }

    /// Returns 0 unless `register` has all of these bits.
    fn require(&mut self, register: u8, bits: &[u32]) -> &mut Self {
        let mask: u32 = bits.iter().map(|bit| 1 << bit).sum();
        // not register; test register, mask; jz past the return
        self.0.extend([0xf7, 0xd0 + register, 0xf7, 0xc0 + register]);
        self.0.extend([&mask.to_le_bytes()[..], &[0x74, 4], &RETURN_NO].concat());
        self
    }

    /// Returns 0 unless the system saves these parts of the registers.
    fn require_saved(&mut self, bits: &[u32]) -> &mut Self {
        // xor ecx, ecx; xgetbv
        self.0.extend([0x31, 0xc9, 0x0f, 0x01, 0xd0]);
        self.require(EAX, bits)
    }
}

fn x86_stub(isa: Isa) -> Vec<u8> {
    // push rbx
    let mut stub = Stub(vec![0x53]);
    if isa != Isa::Sse2 {
        // SSE3, SSSE3, SSE4.1, SSE4.2, POPCNT
        stub.cpuid(1, 0).require(ECX, &[0, 9, 19, 20, 23]);
    }
    if isa.lanes() >= 8 {
        // FMA, MOVBE, OSXSAVE, AVX, F16C
        stub.cpuid(1, 0).require(ECX, &[12, 22, 27, 28, 29]).require_saved(&[1, 2]);
        // Leaf 7 is there, since XSAVE's leaf is higher. BMI1, AVX2, BMI2; then LZCNT.
        stub.cpuid(7, 0).require(EBX, &[3, 5, 8]).cpuid(0x8000_0001, 0).require(ECX, &[5]);
    }
    if isa.lanes() == 16 {
        // F, DQ, CD, BW, VL
        stub.cpuid(7, 0).require(EBX, &[16, 17, 28, 30, 31]).require_saved(&[5, 6, 7]);
    }
    match isa {
        Isa::Avx2Vnni => stub.cpuid(7, 1).require(EAX, &[4]),
        Isa::Avx512Vnni => stub.cpuid(7, 0).require(ECX, &[11]),
        _ => &mut stub,
    };
    // pop rbx; mov eax, 1; ret
    stub.0.extend([0x5b, 0xb8, 1, 0, 0, 0, 0xc3]);
    stub.0
}
