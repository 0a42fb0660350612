//! Each action of the sequence as kernel IR.

use std::mem::offset_of;

use tensorkiln_ir::abi::Host;
use tensorkiln_ir::kernel::{
    Access, Builder, Callee, CompareOp, ControlFlow, Inst, Lane, Memory, Type, Var,
};
use tensorkiln_ir::program::{Action, Buffer, Call, Place};
use tensorkiln_ir::{Dim, Target, TensorType};

use super::Shared;
use super::host::{field, release};
use super::threads::{SPREAD, STOPPED};
use crate::emit::SizeVars;

/// The most actions of one function. A longer sequence is cut, so that compiling stays linear.
const PART_ACTIONS: usize = 512;

/// A kernel that takes fewer cycles than this is done before other threads could help.
const PARALLEL_CYCLES: i64 = 5_000;
/// The same, where cores are in clusters.
const CLUSTERED_CYCLES: i64 = 12_000;

/// There, sharing a kernel also moves its tensors between the clusters' caches, at about two bytes
/// a cycle for each thread. What exceeds this many bytes was in no core's own cache to begin with.
const CACHED_BYTES: i64 = 512 << 10;

/// A copy of up to this many bytes is a load and a store.
const SHORT_COPY: usize = 256;

/// One function of those that run the sequence. All take the entry function's parameters.
pub struct Part<'s, 'a> {
    pub shared: &'s mut Shared<'a>,
    pub b: Builder,
    pub host: Var,
    pub sizes: SizeVars,
    /// The entry function's parameters, and the frame.
    parameters: [Var; 8],
    /// The stack slot that holds a kernel's arguments, and how many it has room for.
    arguments: Option<(Var, usize)>,
}

impl<'s, 'a> Part<'s, 'a> {
    /// Adds a function that returns 0 unless `body` fails.
    pub fn function(
        shared: &'s mut Shared<'a>,
        name: &str,
        has_frame: bool,
        body: impl FnOnce(&mut Part<'_, 'a>),
    ) {
        let (mut b, parameters) = if has_frame {
            Builder::new(name, [Type::I64; 8])
        } else {
            let (b, given) = Builder::new(name, [Type::I64; 7]);
            (b, std::array::from_fn(|position| given[position.min(6)]))
        };
        let mut sizes = super::queries::input_sizes(&mut b, shared.program, parameters[2]);
        sizes.keep_in(parameters[7], shared.frame.sizes.clone());
        let mut part = Part { shared, b, host: parameters[6], sizes, parameters, arguments: None };
        body(&mut part);
        let success = part.b.constant(Type::I32, 0);
        part.shared.module.functions.push(part.b.finish(Some(success)));
    }

    pub fn dim(&mut self, dim: &Dim) -> Var {
        self.sizes.emit(&mut self.b, dim)
    }

    pub fn fail_if(&mut self, condition: Var, status: i64) {
        let status = self.b.constant(Type::I32, status as u64);
        self.b.fail_if(condition, status);
    }

    /// The frame's word at `offset`.
    pub fn cell(&mut self, offset: usize) -> Access {
        Access::at(self.b.plus(self.parameters[7], offset as i64), 0)
    }

    pub fn address(&mut self, buffer: Buffer) -> Var {
        let [inputs, outputs, .., arena, _, _] = self.parameters;
        let place = match &self.shared.program.buffers[buffer].place {
            Place::Arena(offset) => return self.sizes.offset(&mut self.b, arena, offset),
            Place::Input(position) => Access::at(inputs, 8 * *position as i32),
            Place::Output(position) => Access::at(outputs, 8 * *position as i32),
            Place::Allocated(_) => self.cell(self.shared.frame.addresses[&buffer]),
        };
        self.b.load(Type::I64, place)
    }

    pub fn actions(&mut self, actions: &[Action]) {
        if actions.len() <= PART_ACTIONS {
            return actions.iter().for_each(|action| self.action(action));
        }
        for chunk in actions.chunks(actions.len().div_ceil(PART_ACTIONS).max(PART_ACTIONS)) {
            self.shared.parts += 1;
            let name = format!("entry_part_{}", self.shared.parts);
            Part::function(self.shared, &name, true, |part| part.actions(chunk));
            let status = self.b.call(Callee::Local(name), &self.parameters, Type::I32);
            let failed = self.b.compare_to(CompareOp::Ne, status, 0);
            self.b.fail_if(failed, status);
        }
    }

    fn action(&mut self, action: &Action) {
        match action {
            Action::CreateTmp(buffer) => self.allocate_buffer(*buffer),
            Action::DestroyTmp(buffer) => {
                if let Some(&offset) = self.shared.frame.addresses.get(buffer) {
                    let cell = self.cell(offset);
                    release(&mut self.b, self.host, cell);
                }
            }
            Action::CallFunction(call) | Action::TransposeTensor(call) => self.call(call),
            Action::Copy { from, to, bytes } => self.copy(*from, *to, bytes),
            Action::Move { from, to } => {
                let (memory, null) = (self.address(*from), self.b.int(0));
                for (buffer, value) in [(from, null), (to, memory)] {
                    let cell = self.cell(self.shared.frame.addresses[buffer]);
                    self.b.store(cell, value);
                }
            }
            Action::Check { guard, status } => self.check(&guard.condition, (*status).into()),
            Action::ReadSize { size, from, status } => {
                self.read_size(size, *from, (*status).into())
            }
            Action::MakeKey { stream, to } => self.make_key(*stream, *to),
            Action::SetSizes(sizes) => {
                let values: Vec<Var> = sizes.iter().map(|(_, value)| self.dim(value)).collect();
                for ((size, _), value) in sizes.iter().zip(values) {
                    let cell = self.sizes.cell(&mut self.b, size);
                    self.b.store(cell, value);
                }
            }
            Action::If { condition, arms } => {
                let condition = self.is_true(*condition);
                let mut open = self.b.open_if(condition);
                self.actions(&arms[0]);
                self.b.otherwise(&mut open, &[]);
                self.actions(&arms[1]);
                self.b.end(open, &[]);
                self.shared.unwatched_cycles = i64::MAX;
            }
            Action::While { condition, body } => {
                let first = self.is_true(*condition);
                let (open, _) = self.b.open_while(&[first]);
                self.stop_if_cancelled(true);
                self.actions(body);
                let again = self.is_true(*condition);
                self.b.end(open, &[again]);
            }
            Action::CallHost { index, inputs, outputs, status } => {
                self.call_host(*index, inputs, outputs, *status);
                self.shared.unwatched_cycles = i64::MAX;
            }
        }
    }

    fn is_true(&mut self, condition: Buffer) -> Var {
        let address = self.address(condition);
        let byte = self.b.load(Type::I32, Access { memory: Memory::U8, ..Access::at(address, 0) });
        self.b.compare_to(CompareOp::Ne, byte, 0)
    }

    fn copy(&mut self, from: Buffer, to: Buffer, bytes: &Dim) {
        self.before_writing(&[to]);
        let (from, to) = (self.address(from), self.address(to));
        let Some(mut left) = bytes.as_usize().filter(|&bytes| bytes <= SHORT_COPY) else {
            let (bytes, differs) = (self.dim(bytes), self.b.compare(CompareOp::Ne, from, to));
            return self.b.when(differs, |b| {
                b.call(Callee::External("memcpy".to_owned()), &[to, from, bytes], Type::I64);
            });
        };
        for (size, ty, memory) in [
            (16, Lane::I32.by(4), Memory::Whole),
            (4, Type::I32, Memory::Whole),
            (1, Type::I32, Memory::U8),
        ] {
            while left >= size {
                left -= size;
                let value = self.b.load(ty, Access { memory, ..Access::at(from, left as i32) });
                self.b.store(Access { memory, ..Access::at(to, left as i32) }, value);
            }
        }
    }

    fn call(&mut self, call: &Call) {
        let [_, _, _, params, blobs, arena, host, _] = self.parameters;
        let cancellable = self.before_kernel(call);
        let count = call.outputs.len() + call.inputs.len() + call.sizes.len() + 2;
        let roomy = self.arguments.filter(|&(_, room)| room >= count);
        let room = count.next_power_of_two().max(16);
        let (arguments, _) =
            *self.arguments.insert(roomy.unwrap_or_else(|| (self.b.slot(8 * room), room)));
        let mut values: Vec<Var> =
            call.outputs.iter().chain(&call.inputs).map(|&buffer| self.address(buffer)).collect();
        values.extend(call.sizes.iter().map(|size| self.dim(&size.clone().into())));
        for (position, value) in values.into_iter().chain([blobs, host]).enumerate() {
            self.b.store(Access::at(arguments, 8 * position as i32), value);
        }
        let (record, tasks) =
            (self.b.plus(params, call.param_start_offset as i64), self.dim(&call.tasks));
        let (program, planned) = (self.shared.program, call.scratch_bytes.upper_bound().is_some());
        let stride = self.dim(if planned { &program.worker_bytes } else { &call.scratch_bytes });
        let scratch = match planned {
            true => self.sizes.offset(&mut self.b, arena, &program.temporary_bytes),
            false => self.allocate_scratch(stride),
        };

        self.mark(self.shared.calls as i64, call, arguments);
        self.shared.calls += usize::from(!call.is_prologue);
        let tensors =
            call.outputs.iter().chain(&call.inputs).map(|&buffer| &program.buffers[buffer].ty);
        let moved: Dim = tensors.filter(|ty| !ty.bytes().is_late()).map(TensorType::bytes).sum();
        let Target { cpu, threads, .. } = self.shared.target;
        let repaid = match cpu.clustered {
            true => moved.minimum(CACHED_BYTES).floor_div(2 * threads.max(2)) + CLUSTERED_CYCLES,
            false => PARALLEL_CYCLES.into(),
        };
        let alone = call.tasks.is_at_most(1) || call.cycles.is_at_most(&repaid);
        let status = if alone {
            let zero = self.b.int(0);
            self.b.call(
                Callee::Local(call.func_name.clone()),
                &[arguments, record, scratch, zero, tasks],
                Type::I32,
            )
        } else {
            self.shared.uses_threads = true;
            let (cycles, repaid) = (self.dim(&call.cycles), self.dim(&repaid));
            let (small, zero) =
                (self.b.compare(CompareOp::LeUnsigned, cycles, repaid), self.b.int(0));
            let host = self.b.select(small, zero, host);
            let kernel = self.b.pure(Inst::FunctionAddress(call.func_name.clone()), Type::I64);
            let cycles = if cancellable { cycles } else { zero };
            self.b.call(
                Callee::Local(SPREAD.to_owned()),
                &[host, kernel, arguments, record, scratch, stride, tasks, cycles],
                Type::I32,
            )
        };
        self.mark(-1, call, arguments);
        if !planned {
            let cell = self.cell(self.shared.frame.scratch);
            release(&mut self.b, host, cell);
        }
        if cancellable && !alone {
            let (stopped, status) =
                (self.b.compare_to(CompareOp::Eq, status, STOPPED), self.cancelled());
            self.fail_if(stopped, status);
        }
        if call.faults > 0 {
            let (failed, status) = (
                self.b.compare_to(CompareOp::Ne, status, 0),
                self.b.plus(status, call.status_base.into()),
            );
            self.b.fail_if(failed, status);
        }
    }

    fn mark(&mut self, position: i64, call: &Call, arguments: Var) {
        if self.shared.options.profile {
            let [mark, context] = [offset_of!(Host, mark), offset_of!(Host, context)]
                .map(|at| field(&mut self.b, self.host, at));
            let (given, position) =
                (self.b.compare_to(CompareOp::Ne, mark, 0), self.b.int(position));
            let sizes = self.b.plus(arguments, 8 * (call.outputs.len() + call.inputs.len()) as i64);
            let arguments = [context, position, sizes, self.b.int(call.sizes.len() as i64)];
            self.b.when(given, |b| b.call_void(Callee::Indirect(mark), &arguments));
        }
    }
}
