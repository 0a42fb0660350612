//! What is known at run time of a program whose code has been generated.

use std::sync::Arc;

use cranelift_entity::PrimaryMap;
use tensorkiln_ir::Program;
use tensorkiln_ir::graph::HostCall;
use tensorkiln_ir::program::{self, Action, Buffer, BufferData, Call, Signature};

/// What a caller needs to know of an [`Executable`](crate::Executable).
#[derive(Clone, Debug)]
pub struct Metadata {
    /// Inputs, outputs, sizes and states.
    pub signature: Signature,
    /// The message for status `k` is at `k - 1`.
    pub faults: Vec<String>,
    /// The `EnvFunc`s that it calls.
    pub host_calls: Vec<Arc<HostCall>>,
    /// Whether it reads the host's [key](tensorkiln_ir::abi::Host::key).
    pub is_random: bool,
    /// What its entry function does. An object file does not say.
    pub schedule: Option<Schedule>,
}

/// The steps of an entry function, for profiles and for programs that call kernels themselves.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// Every buffer that the sequence names.
    pub buffers: PrimaryMap<Buffer, BufferData>,
    /// The actions, in order.
    pub sequence: Vec<Action>,
}

impl From<Program> for Metadata {
    fn from(program: Program) -> Self {
        let Program { signature, faults, host_calls, is_random, buffers, sequence, .. } = program;
        Self {
            signature,
            faults,
            host_calls,
            is_random,
            schedule: Some(Schedule { buffers, sequence }),
        }
    }
}

impl Metadata {
    /// Every call of a kernel in the schedule, in the order of [`Program::calls`].
    pub fn calls(&self) -> Vec<&Call> {
        self.schedule.as_ref().map_or(Vec::new(), |schedule| program::calls(&schedule.sequence))
    }
}
