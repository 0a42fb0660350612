//! A program's kernel calls and the tensors between them, for Graphviz.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;

use tensorkiln_ir::graph::dot_label;
use tensorkiln_ir::program::{Action, Buffer, Call, Place};
use tensorkiln_runtime::{Metadata, Schedule};

use crate::cli::profile::Row;

/// How many of a kernel's source nodes its box names.
const SHOWN_ORIGINS: usize = 4;

/// The nodes of the drawing whose results each buffer may hold.
type Writers = HashMap<Buffer, BTreeSet<String>>;

struct Drawing<'a> {
    metadata: &'a Metadata,
    schedule: &'a Schedule,
    /// One for each call, or none if it was not timed.
    rows: &'a [Row],
    slowest: f64,
    total: f64,
    boxes: String,
    /// Apart from the boxes, since an edge inside a cluster would pull both of its ends into it.
    edges: String,
    writers: Writers,
    calls: usize,
    others: usize,
}

/// Each call is a box, and with `rows` the redder the slower it is.
pub fn draw(metadata: &Metadata, rows: &[Row]) -> String {
    let Some(schedule) = &metadata.schedule else { return String::new() };
    let times = || rows.iter().map(|row| row.micros);
    let (slowest, total) =
        (times().fold(f64::MIN_POSITIVE, f64::max), times().sum::<f64>().max(f64::MIN_POSITIVE));
    let (boxes, edges, writers) = Default::default();
    let mut drawing = Drawing {
        metadata,
        schedule,
        rows,
        slowest,
        total,
        boxes,
        edges,
        writers,
        calls: 0,
        others: 0,
    };
    for (buffer, data) in &schedule.buffers {
        if let Place::Input(position) = data.place {
            drawing.node(
                format!("in{position}"),
                "shape=oval",
                &[&metadata.signature.inputs[position].0],
                &[],
                &[buffer],
            );
        }
    }
    drawing.actions(&schedule.sequence);
    for (buffer, data) in &schedule.buffers {
        if let Place::Output(position) | Place::Allocated(Some(position)) = data.place {
            drawing.node(
                format!("out{position}"),
                "shape=oval",
                &[&metadata.signature.outputs[position].0],
                &[buffer],
                &[],
            );
        }
    }
    format!("digraph {{\n  node [shape=box];\n{}{}}}\n", drawing.boxes, drawing.edges)
}

impl Drawing<'_> {
    fn node(
        &mut self,
        id: String,
        style: &str,
        lines: &[&str],
        reads: &[Buffer],
        writes: &[Buffer],
    ) {
        let _ = writeln!(self.boxes, "  {id} [label={} {style}];", dot_label(lines));
        for buffer in BTreeSet::from_iter(reads) {
            let label = dot_label(&[&self.schedule.buffers[*buffer].ty.to_string()]);
            for writer in self.writers.get(buffer).into_iter().flatten() {
                let _ = writeln!(self.edges, "  {writer} -> {id} [label={label}];");
            }
        }
        self.writers.extend(writes.iter().map(|&buffer| (buffer, [id.clone()].into())));
    }

    fn call(&mut self, call: &Call) {
        let (shown, rest) = call.origins.split_at(call.origins.len().min(SHOWN_ORIGINS));
        let (mut lines, mut style) = (vec![call.func_name.clone()], String::new());
        lines.extend(shown.iter().map(|origin| origin.to_string()));
        lines.extend((!rest.is_empty()).then(|| format!("and {} more", rest.len())));
        if let Some(Row { micros, .. }) = self.rows.get(self.calls) {
            lines.push(format!("{micros:.1} us, {:.1}%", 100.0 * micros / self.total));
            style = format!("style=filled fillcolor=\"0 {:.3} 1\"", 0.8 * micros / self.slowest);
        }
        let lines = Vec::from_iter(lines.iter().map(String::as_str));
        self.node(format!("call{}", self.calls), &style, &lines, &call.inputs, &call.outputs);
        self.calls += 1;
    }

    fn fresh(&mut self, kind: &str) -> String {
        self.others += 1;
        format!("{kind}{}", self.others)
    }

    /// Draws `body`, which may run or not, and gives the writers as they are if it does.
    fn cluster(&mut self, label: &str, body: &[Action]) -> Writers {
        let (id, before) = (self.fresh("cluster"), self.writers.clone());
        let _ = writeln!(self.boxes, "  subgraph {id} {{\n  label=\"{label}\";");
        self.actions(body);
        self.boxes += "  }\n";
        std::mem::replace(&mut self.writers, before)
    }

    fn control(&mut self, name: &str, condition: Buffer, bodies: &[(&str, &[Action])]) {
        let id = self.fresh(name);
        self.node(id, "shape=diamond", &[name], &[condition], &[]);
        let outcomes = Vec::from_iter(bodies.iter().map(|(label, body)| self.cluster(label, body)));
        for (buffer, writers) in outcomes.into_iter().flatten() {
            self.writers.entry(buffer).or_default().extend(writers);
        }
    }

    fn actions(&mut self, actions: &[Action]) {
        for action in actions {
            match action {
                Action::CallFunction(call) | Action::TransposeTensor(call) => self.call(call),
                Action::Copy { from, to, .. } | Action::Move { from, to } => {
                    self.writers.insert(*to, self.writers.get(from).cloned().unwrap_or_default());
                }
                Action::CallHost { index, inputs, outputs, .. } => {
                    let (id, name) = (self.fresh("host"), &self.metadata.host_calls[*index].name);
                    self.node(id, "style=dashed", &[name], inputs, outputs);
                }
                Action::If { condition, arms } => {
                    self.control("if", *condition, &[("then", &arms[0]), ("else", &arms[1])])
                }
                Action::While { condition, body } => {
                    self.control("while", *condition, &[("loop", body)])
                }
                Action::DestroyTmp(buffer) => _ = self.writers.remove(buffer),
                Action::CreateTmp(_)
                | Action::Check { .. }
                | Action::ReadSize { .. }
                | Action::SetSizes(_)
                | Action::MakeKey { .. } => {}
            }
        }
    }
}
