//! The verifier of programs. It checks that:
//!
//! - the module is valid, and has the entry function, the size functions and each kernel called;
//! - every buffer, input, output, status and host call that is named exists;
//! - a temporary is used only between its `CreateTmp` and its `DestroyTmp`;
//! - no action writes an input, unless it is a state;
//! - records are aligned, inside params, and in the order of the calls.

use rustc_hash::FxHashSet;

use super::{Action, Buffer, Call, Place, Program};
use crate::kernel::Type;
use crate::{Error, Result, abi, ensure};

impl Program {
    /// Checks the rules in this module's header.
    pub fn verify(&self) -> Result<()> {
        self.module.verify()?;
        let signatures = [
            (abi::ENTRY, 7, Type::I32),
            (abi::ARENA_BYTES, 1, Type::I64),
            (abi::WORKER_BYTES, 1, Type::I64),
        ];
        let kernels: FxHashSet<_> = self.calls().into_iter().map(|call| &*call.func_name).collect();
        let kernels = kernels.into_iter().map(|name| (name, 5, Type::I32));
        for (name, count, result) in signatures.into_iter().chain(kernels) {
            let fits = self.module.function(name).is_some_and(|function| {
                let parameters = function.parameters.iter().map(|&var| function.types[var]);
                parameters.eq([Type::I64].repeat(count)) && function.result() == Some(result)
            });
            ensure!(fits, "there is no function {name} from {count} i64 to {result}");
        }
        ensure!(self.params.len() >= abi::PARAMS_HEADER_BYTES, "params have no room for a header");
        for (buffer, data) in &self.buffers {
            let exists = match data.place {
                Place::Input(input) => input < self.signature.inputs.len(),
                Place::Output(output) | Place::Allocated(Some(output)) => {
                    output < self.signature.outputs.len()
                }
                Place::Arena(_) | Place::Allocated(None) => true,
            };
            ensure!(exists, "{buffer} is {:?}, which the signature lacks", data.place);
        }
        let mut verifier = ProgramVerifier { program: self, live: FxHashSet::default(), record: 0 };
        verifier.actions(&self.sequence)
    }
}

struct ProgramVerifier<'a> {
    program: &'a Program,
    live: FxHashSet<Buffer>,
    record: usize,
}

impl ProgramVerifier<'_> {
    fn place(&self, buffer: Buffer) -> Result<&Place> {
        let data = self.program.buffers.get(buffer);
        data.map(|data| &data.place)
            .ok_or_else(|| Error::new(format!("there is no buffer {buffer}")))
    }

    fn uses(&self, read: &[Buffer], written: &[Buffer]) -> Result<()> {
        for &buffer in read.iter().chain(written) {
            let lasting = matches!(self.place(buffer)?, Place::Input(_) | Place::Output(_));
            ensure!(lasting || self.live.contains(&buffer), "{buffer} is used outside its life");
        }
        for &buffer in written {
            if let Place::Input(input) = *self.place(buffer)? {
                let is_state =
                    self.program.signature.states.iter().any(|state| state.input == input);
                ensure!(is_state, "{buffer} is an input, and is written");
            }
        }
        Ok(())
    }

    fn status(&self, status: i32) -> Result<()> {
        ensure!(
            (1..=self.program.faults.len()).contains(&(status as usize)),
            "status {status} has no message"
        );
        Ok(())
    }

    fn call(&mut self, call: &Call) -> Result<()> {
        let offset = call.param_start_offset;
        let inside = (abi::PARAMS_HEADER_BYTES..=self.program.params.len()).contains(&offset);
        ensure!(inside && offset.is_multiple_of(abi::ALIGNMENT), "no record can start at {offset}");
        ensure!(offset >= self.record, "its record lies before that of an earlier call");
        self.record = offset;
        self.uses(&call.inputs, &call.outputs)
    }

    fn actions(&mut self, actions: &[Action]) -> Result<()> {
        actions.iter().try_for_each(|action| self.action(action))
    }

    fn action(&mut self, action: &Action) -> Result<()> {
        match action {
            Action::CreateTmp(buffer) => {
                self.place(*buffer)?;
                ensure!(self.live.insert(*buffer), "{buffer} is created during its life");
            }
            Action::DestroyTmp(buffer) => {
                ensure!(self.live.remove(buffer), "{buffer} is destroyed outside its life");
            }
            Action::TransposeTensor(call) | Action::CallFunction(call) => {
                self.call(call)
                    .map_err(|error| error.at(format!("the call of {}", call.func_name)))?;
            }
            Action::Copy { from, to, .. } => self.uses(&[*from], &[*to])?,
            &Action::Move { from, to } => {
                let allocated =
                    [self.place(from)?, self.place(to)?] == [&Place::Allocated(None); 2];
                ensure!(allocated, "{from} cannot give its memory to {to}");
                self.actions(&[Action::DestroyTmp(from), Action::CreateTmp(to)])?;
            }
            Action::Check { status, .. } => self.status(*status)?,
            Action::ReadSize { from, status, .. } => {
                self.status(*status).and(self.uses(&[*from], &[]))?
            }
            Action::MakeKey { to, .. } => self.uses(&[], &[*to])?,
            Action::SetSizes(_) => {}
            Action::If { condition, arms } => {
                self.uses(&[*condition], &[])?;
                let before = self.live.clone();
                self.actions(&arms[0])?;
                let first = std::mem::replace(&mut self.live, before);
                self.actions(&arms[1])?;
                self.live.retain(|buffer| first.contains(buffer));
            }
            Action::While { condition, body } => {
                self.uses(&[*condition], &[])?;
                let before = self.live.clone();
                self.actions(body)?;
                ensure!(
                    before.is_subset(&self.live),
                    "a loop destroys a buffer that it did not create"
                );
                self.live = before;
            }
            Action::CallHost { index, inputs, outputs, status } => {
                ensure!(*index < self.program.host_calls.len(), "there is no host call {index}");
                self.status(*status).and(self.uses(inputs, outputs))?;
            }
        }
        Ok(())
    }
}
