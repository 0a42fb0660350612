//! Division by a constant, which is a multiplication, at the dividends where a poor multiplier errs.

use tensorkiln_codegen_x86::Convention;
use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{Builder, Lane, Module};

use crate::generator::Dice;
use crate::native::{compile, link};
use crate::{machine, runs_here};

#[test]
fn constant_divisors_give_exact_quotients() {
    let dice = &mut Dice(0);
    for lane in [Lane::I32, Lane::I64] {
        let most = u64::MAX >> (64 - lane.bits());
        let any = (0..200).map(|at| (dice.bits() & most) >> (at % lane.bits()));
        for divisor in (0..130).chain(most - 2..=most).chain(any) {
            let (mut b, [x]) = Builder::new("divide", [lane.by(1)]);
            let constant = b.constant(lane.by(1), divisor);
            let quotient = b.div(x, constant);
            let module = Module { functions: vec![b.finish(Some(quotient))], data: Vec::new() };
            let code = link(&module, &compile(&module, machine(Isa::Avx2, Convention::SystemV)), 0);
            // SAFETY: the function takes and gives one integer, and touches no memory.
            let divide = unsafe {
                std::mem::transmute::<u64, extern "sysv64" fn(u64) -> u64>(code.address())
            };
            let divisor = divisor.max(1);
            let top = most - most % divisor;
            let dividends = [0, divisor - 1, divisor, top - 1, top, most];
            for x in dividends.into_iter().filter(|_| runs_here(Isa::Avx2)) {
                assert_eq!(divide(x) & most, x / divisor, "{x} / {divisor} as {lane}");
            }
        }
    }
}
