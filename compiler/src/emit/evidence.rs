//! Code that tells the host which numbers made a check fail.

use std::mem::offset_of;

use tensorkiln_ir::abi::{Evidence, Finding, Host};
use tensorkiln_ir::kernel::{Access, Builder, CompareOp, ControlFlow, Type, Var};

/// Writes the [`Evidence`] of a whole [`Host`], as the entry function has.
pub fn leave(b: &mut Builder, host: Var, finding: Finding, [first, second]: [Var; 2]) {
    let (finding, numbers) = (b.int(finding as i64), offset_of!(Evidence, numbers));
    let fields =
        [(offset_of!(Evidence, finding), finding), (numbers, first), (numbers + 8, second)];
    for (offset, value) in fields {
        b.store(Access::at(host, (offset_of!(Host, evidence) + offset) as i32), value);
    }
}

/// As [`leave`], in a kernel. A program that calls one by itself gives a shorter table, or none.
pub fn leave_if_asked(b: &mut Builder, host: Var, finding: Finding, numbers: [Var; 2]) {
    let given = b.compare_to(CompareOp::Ne, host, 0);
    b.when(given, |b| {
        let size = b.load(Type::I64, Access::at(host, offset_of!(Host, size) as i32));
        let is_whole = b.compare_to(CompareOp::Eq, size, size_of::<Host>() as i64);
        b.when(is_whole, |b| leave(b, host, finding, numbers));
    });
}
