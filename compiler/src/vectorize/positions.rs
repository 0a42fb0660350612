//! The check of a gather's positions, which count from the end if they are negative.

use tensorkiln_ir::Index;
use tensorkiln_ir::abi::Finding;
use tensorkiln_ir::kernel::{Access, BinaryOp, Builder, CompareOp, Count, Inst, Type, Var};

use crate::emit::{ControlFlow, KernelEmitter, Vector, evidence};
use crate::stage::FaultId;

/// The positions from the start, and where they are out of range.
fn wrapped(b: &mut Builder, given: Var, extent: Var) -> (Var, Var) {
    let sign = b.immediate(BinaryOp::Shr, given, 63);
    let wrap = b.and(sign, extent);
    let position = b.add(given, wrap);
    (position, b.compare(CompareOp::LeUnsigned, extent, position))
}

fn fail(e: &mut KernelEmitter, index: &Index, given: Var, fault: FaultId) {
    let (extent, host) = (e.dim(&index.extent), e.b.load(Type::I64, e.frame.host));
    evidence::leave_if_asked(&mut e.b, host, Finding::Index, [given, extent]);
    let status = e.b.constant(Type::I32, u64::from(fault.as_u32()) + 1);
    e.b.fail(status);
}

/// The value of `index` for a scalar position.
pub fn checked(e: &mut KernelEmitter, index: &Index, given: Var, fault: FaultId) -> Var {
    let (extent, zero) = (e.dim(&index.extent), e.b.int(0));
    let (position, outside) = wrapped(&mut e.b, given, extent);
    e.when(outside, |e| fail(e, index, given, fault));
    // Pinned, so that no load through it can move above the check.
    e.b.pinned(Inst::Binary(BinaryOp::Add, position, zero), Type::I64)
}

/// The values of `index` for a position in each lane. Lanes that are not in use get the first's.
pub fn checked_in_lanes(
    e: &mut KernelEmitter,
    vector: &Vector,
    index: &Index,
    given: Var,
    fault: FaultId,
) -> Var {
    let (given, extent) = (vector.without_unused(e, given), e.dim(&index.extent));
    let extent = e.b.splat(extent, vector.width);
    let inside = e.b.compare(CompareOp::LtUnsigned, given, extent);
    let inside = e.b.mask_bits(inside);
    let is_plain = e.b.compare_to(CompareOp::Eq, inside, (u64::MAX >> (64 - vector.width)) as i64);
    e.branch(is_plain, |e, is_plain| {
        if is_plain {
            return given;
        }
        // Pinned, so that the usual case does none of this.
        let zero = e.b.constant(e.b.ty(given), 0);
        let given = e.b.pinned(Inst::Binary(BinaryOp::Or, given, zero), e.b.ty(given));
        let (positions, outside) = wrapped(&mut e.b, given, extent);
        let any = e.b.any(outside);
        e.when(any, |e| {
            let (slot, lanes) = (e.b.slot(8 * vector.width), e.b.mask_bits(outside));
            e.b.store(Access::at(slot, 0), given);
            let first = e.b.count(Count::TrailingZeros, lanes);
            let from = Access::at(e.b.step(slot, first, 8), 0);
            let given = e.b.load(Type::I64, from);
            fail(e, index, given, fault);
        });
        positions
    })
}
