//! Internal to tensorkiln, with no stable interface: running a compiled program.
//!
//! An [`Executable`] is a program with its machine code and its weights. A call has two steps, so
//! that a caller can size its buffers in between: [`Executable::prepare`] checks the inputs and
//! binds the sizes, and the [`Prepared`] call then runs.

#![allow(unsafe_code)]

mod buffer;
mod call;
mod cpu;
mod denormals;
mod executable;
mod externals;
mod fixed;
mod host;
mod lease;
mod loader;
pub mod pool;
mod recycler;
pub mod wide;
mod workspace;

pub use buffer::Buffer;
pub use call::{CallOptions, Input, Prepared};
pub use cpu::{host_cpu, host_supports};
pub use executable::{Code, Executable, Settings};
pub use externals::resolve_external;
pub use fixed::FixedCall;
pub use host::{HostFunction, HostOutput};
pub use loader::LoadedObjects;
pub use workspace::Workspace;
