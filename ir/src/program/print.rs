//! The text of a program's sequence.

use std::fmt::{self, Display, Formatter};

use super::{Action, Blob, Call, Place, Program};
use crate::graph::Condition;
use crate::graph::print::list;

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (buffer, data) in &self.buffers {
            let (kind, ports, position) = match data.place {
                Place::Input(position) => ("input", &self.signature.inputs, position),
                Place::Output(position) => ("output", &self.signature.outputs, position),
                _ => continue,
            };
            let name = ports.get(position).map_or("?", |(name, _)| name);
            writeln!(f, "{kind} {name:?} is {buffer}: {:#}", data.ty)?;
        }
        for (index, blob) in self.blobs.iter().enumerate() {
            match blob {
                Blob::Original(bytes) => {
                    writeln!(f, "blob {index}: {} bytes as they are", bytes.len())?
                }
                Blob::Recipe { graph, sources } => {
                    let made = list(graph.outputs.iter().map(|output| &graph[output.value].ty));
                    let sources = list(sources.iter().map(|source| source.ty()));
                    writeln!(f, "blob {index}: {made} from {sources}")?;
                }
            }
        }
        let (temporaries, worker) = (&self.temporary_bytes, &self.worker_bytes);
        writeln!(f, "arena: {temporaries} bytes, and {worker} for each worker\n")?;
        self.write_actions(f, &self.sequence, 0)
    }
}

impl Display for Call {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (inputs, outputs) = (list(&self.inputs), list(&self.outputs));
        write!(f, "{} inputs [{inputs}] outputs [{outputs}]", self.func_name)?;
        if !self.sizes.is_empty() {
            write!(f, " sizes [{}]", list(self.sizes.iter().map(|size| size.name())))?;
        }
        write!(f, " param_start_offset {} tasks {:#}", self.param_start_offset, self.tasks)?;
        write!(f, " origin {}", list(&self.origins))
    }
}

impl Program {
    fn write_actions(
        &self,
        f: &mut Formatter<'_>,
        actions: &[Action],
        indent: usize,
    ) -> fmt::Result {
        for action in actions {
            write!(f, "{:indent$}", "")?;
            match action {
                Action::CreateTmp(buffer) => {
                    let data = &self.buffers[*buffer];
                    write!(f, "CreateTmp {buffer}: {:#}", data.ty)?;
                    match &data.place {
                        Place::Arena(offset) => write!(f, " at {offset}"),
                        Place::Allocated(None) => write!(f, " from the host"),
                        Place::Allocated(Some(output)) => {
                            write!(f, " from the host, as output {output}")
                        }
                        Place::Input(_) | Place::Output(_) => Ok(()),
                    }
                }
                Action::DestroyTmp(buffer) => write!(f, "DestroyTmp {buffer}"),
                Action::TransposeTensor(call) => write!(f, "TransposeTensor {call}"),
                Action::CallFunction(call) => write!(f, "CallFunction {call}"),
                Action::Move { from, to } => write!(f, "Move {from} to {to}"),
                Action::Copy { from, to, bytes } => {
                    write!(f, "Copy {from} to {to}, {bytes:#} bytes")
                }
                Action::Check { guard, status } => match &guard.condition {
                    Condition::Equal(a, b) => write!(f, "Check {a:#} == {b:#}"),
                    Condition::AtMost(a, b) => write!(f, "Check {a:#} <= {b:#}"),
                    Condition::BroadcastsTo(a, b) => write!(f, "Check {a:#} is 1 or {b:#}"),
                }
                .and_then(|()| write!(f, " or fail {status}")),
                Action::ReadSize { size, from, status } => {
                    write!(f, "ReadSize {} from {from} or fail {status}", size.name())
                }
                Action::MakeKey { stream, to } => write!(f, "MakeKey {to} of stream {stream}"),
                Action::SetSizes(sizes) => {
                    let pairs =
                        sizes.iter().map(|(size, value)| format!("{} = {value:#}", size.name()));
                    write!(f, "SetSizes {}", list(pairs))
                }
                Action::If { condition, arms } => {
                    writeln!(f, "If {condition} {{")?;
                    self.write_actions(f, &arms[0], indent + 2)?;
                    writeln!(f, "{:indent$}}} else {{", "")?;
                    self.write_actions(f, &arms[1], indent + 2)?;
                    write!(f, "{:indent$}}}", "")
                }
                Action::While { condition, body } => {
                    writeln!(f, "While {condition} {{")?;
                    self.write_actions(f, body, indent + 2)?;
                    write!(f, "{:indent$}}}", "")
                }
                Action::CallHost { index, inputs, outputs, .. } => {
                    let name = self.host_calls.get(*index).map_or("?", |call| &call.name);
                    write!(
                        f,
                        "CallHost {name:?} inputs [{}] outputs [{}]",
                        list(inputs),
                        list(outputs)
                    )
                }
            }?;
            writeln!(f)?;
        }
        Ok(())
    }
}
