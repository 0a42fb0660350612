//! Internal to tensorkiln, with no stable interface: running a compiled program.
//!
//! An [`Executable`] is a program with its machine code and its weights. A call has two steps, so
//! that a caller can size its buffers in between: [`Executable::prepare`] checks the inputs and
//! binds the sizes, and the [`Prepared`] call then runs.

#![allow(unsafe_code)]

mod allocator;
mod buffer;
mod call;
mod code;
mod cpu;
mod denormals;
mod executable;
mod externals;
mod fault;
mod fixed;
pub mod fork;
mod host;
mod lease;
mod loader;
mod metadata;
#[cfg(target_os = "linux")]
mod perf_map;
pub mod pool;
mod recycler;
mod series;
mod workspace;

pub use allocator::ExitOnExhaustion;
pub use buffer::Buffer;
pub use call::{CallOptions, Input, Prepared, Timing};
pub use code::{Code, Symbols, WritableCode};
pub use cpu::{host_cpu, host_supports};
pub use executable::{Executable, Settings};
pub use externals::resolve_external;
pub use fixed::FixedCall;
pub use host::{HostFunction, HostOutput};
pub use loader::{Site, load_objects};
pub use metadata::{Metadata, Schedule};
pub use series::Series;
pub use workspace::Workspace;
