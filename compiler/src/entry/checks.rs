//! Where the entry function may fail: guards, late sizes, and a cancel.

use std::mem::offset_of;

use tensorkiln_ir::abi::{Finding, Host};
use tensorkiln_ir::graph::Condition;
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, CompareOp, ControlFlow, Inst, Lane, Type, Var,
};
use tensorkiln_ir::limits::MAX_TENSOR_BYTES;
use tensorkiln_ir::program::{Buffer, Call, Place};
use tensorkiln_ir::{Atom, Dim, Symbol};

use super::actions::Part;
use super::host::field;

/// The cancel flag is read again after this many cycles of kernels, which hides the cost of it.
const CYCLES_BETWEEN_LOOKS: i64 = 100_000;

/// A little under 2^63, by more than the error of an estimate in `f64`.
const WRAPS: f64 = 9.2e18;

/// Whether the cancel flag at `flag` asks kernels to stop: see
/// [`CANCEL_LOOPS`](tensorkiln_ir::abi::CANCEL_LOOPS).
pub fn stops_kernels(b: &mut Builder, flag: Var) -> Var {
    let value = b.pinned(Inst::LoadVolatile(flag), Type::I32);
    let low_bits = b.immediate(BinaryOp::Shl, value, 1);
    b.compare_to(CompareOp::Ne, low_bits, 0)
}

/// The greatest value of a size that has passed its own check.
fn greatest(symbol: &Symbol) -> f64 {
    match symbol.bound() {
        Some(bound) => bound.reach(&greatest),
        None if symbol.is_late() => i64::MAX as f64,
        None => MAX_TENSOR_BYTES as f64,
    }
}

impl Part<'_, '_> {
    fn fail_with(&mut self, condition: Var, status: i64, finding: Finding, numbers: [Var; 2]) {
        let (status, host) = (self.b.constant(Type::I32, status as u64), self.host);
        self.b.when(condition, |b| {
            crate::emit::evidence::leave(b, host, finding, numbers);
            b.fail(status);
        });
    }

    pub fn check_sizes(&mut self) {
        for size in &self.shared.program.signature.sizes {
            let value = self.dim(&size.clone().into());
            let limit = self.b.int(MAX_TENSOR_BYTES);
            let outside = self.b.compare(CompareOp::LtUnsigned, limit, value);
            let status = self.shared.status(format!("the size {size} is negative or too large"));
            self.fail_with(outside, status, Finding::Outside, [value, limit]);
        }
    }

    pub fn check(&mut self, condition: &Condition, status: i64) {
        let zero = self.b.int(0);
        // A bound this large is there to catch what would overflow.
        if let Condition::AtMost(bytes, limit) = condition
            && *limit == MAX_TENSOR_BYTES
        {
            let too_large = super::queries::is_too_large(&mut self.b, &mut self.sizes, bytes);
            return self.fail_with(too_large, status, Finding::TooLarge, [zero; 2]);
        }
        let never = self.b.constant(Lane::Mask.by(1), 0);
        let wraps =
            condition.dims().into_iter().fold(never, |wraps, dim| self.or_wraps(wraps, dim));
        self.fail_with(wraps, status, Finding::TooLarge, [zero; 2]);

        let [a, b] = condition.dims().map(|dim| self.dim(dim));
        let differs = self.b.compare(CompareOp::Ne, a, b);
        let (fails, finding) = match condition {
            Condition::Equal(..) => (differs, Finding::Unequal),
            Condition::AtMost(..) => (self.b.compare(CompareOp::Lt, b, a), Finding::Greater),
            Condition::BroadcastsTo(..) => {
                let not_one = self.b.compare_to(CompareOp::Ne, a, 1);
                (self.b.and(differs, not_one), Finding::NoBroadcast)
            }
        };
        self.fail_with(fails, status, finding, [a, b]);
    }

    /// Whether `so_far` holds, or evaluating `dim` overflows: a guard must not pass by that.
    fn or_wraps(&mut self, mut so_far: Var, dim: &Dim) -> Var {
        if dim.reach(&greatest) < WRAPS {
            return so_far;
        }
        let atoms = dim.terms().iter().flat_map(|term| &term.factors);
        for (a, b) in atoms.filter_map(Atom::operands) {
            so_far = [a, b].into_iter().fold(so_far, |so_far, dim| self.or_wraps(so_far, dim));
        }
        if dim.as_const().is_some() || dim.as_atom().is_some() {
            return so_far;
        }
        let about = self.sizes.approximate(&mut self.b, dim);
        let magnitude = self.b.immediate(BinaryOp::And, about, i64::MAX);
        let limit = self.b.number(Lane::F64.by(1), WRAPS);
        let wraps = self.b.compare(CompareOp::Lt, limit, magnitude);
        self.b.or(so_far, wraps)
    }

    pub fn read_size(&mut self, size: &Symbol, from: Buffer, status: i64) {
        let from = self.address(from);
        let value = self.b.load(Type::I64, Access::at(from, 0));
        let bound = self.dim(size.bound().unwrap_or(&i64::MAX.into()));
        let above = self.b.compare(CompareOp::Lt, bound, value);
        let below = self.b.compare_to(CompareOp::Lt, value, 0);
        let outside = self.b.or(above, below);
        self.fail_with(outside, status, Finding::Outside, [value, bound]);
        let cell = self.sizes.cell(&mut self.b, size);
        self.b.store(cell, value);
    }

    /// Looks at the cancel flag, if it is time to, before a step that writes `outputs`. Once any state
    /// has changed, the program must run to its end.
    pub fn before_writing(&mut self, outputs: &[Buffer]) {
        if !self.shared.committed && self.shared.unwatched_cycles >= CYCLES_BETWEEN_LOOKS {
            self.stop_if_cancelled(false);
        }
        let program = self.shared.program;
        let is_state = |output: usize| {
            let mut states = program.signature.states.iter();
            states.any(|state| state.output == output && !state.append_only)
        };
        self.shared.committed |= outputs.iter().any(
            |&buffer| matches!(program.buffers[buffer].place, Place::Output(at) if is_state(at)),
        );
    }

    /// As [`Part::before_writing`], for a kernel. Gives whether it may be cancelled halfway.
    pub fn before_kernel(&mut self, call: &Call) -> bool {
        self.before_writing(&call.outputs);
        // A call costs something however little it does.
        let cycles = call.cycles.as_const().unwrap_or(i64::MAX).max(100);
        self.shared.unwatched_cycles = self.shared.unwatched_cycles.saturating_add(cycles);
        !self.shared.committed
    }

    /// The status of a call that was cancelled.
    pub fn cancelled(&mut self) -> i64 {
        let known = self.shared.cancelled;
        let status =
            known.unwrap_or_else(|| self.shared.status("the call was cancelled".to_owned()));
        *self.shared.cancelled.insert(status)
    }

    pub fn stop_if_cancelled(&mut self, in_loop: bool) {
        self.shared.unwatched_cycles = 0;
        let flag = field(&mut self.b, self.host, offset_of!(Host, cancel));
        let (given, status) = (self.b.compare_to(CompareOp::Ne, flag, 0), self.cancelled());
        let status = self.b.constant(Type::I32, status as u64);
        self.b.when(given, |b| {
            let stops = if in_loop {
                let value = b.pinned(Inst::LoadVolatile(flag), Type::I32);
                b.compare_to(CompareOp::Ne, value, 0)
            } else {
                stops_kernels(b, flag)
            };
            b.fail_if(stops, status);
        });
    }
}
