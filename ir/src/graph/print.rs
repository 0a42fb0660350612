//! Graphs as text, one node a line, and as Graphviz DOT.

use std::fmt::{self, Write};

use super::{Condition, Conv, Graph, Op, Recurrence, Window};

/// Constants with at most this many elements are printed in full.
const SHOWN_ELEMENTS: usize = 8;

fn lower(name: impl fmt::Debug) -> String {
    format!("{name:?}").to_lowercase()
}

/// The items in their alternate form, which spells late sizes out.
pub(crate) fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    items.into_iter().map(|item| format!("{item:#}")).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "taps {:#} stride {} dilation {}", self.taps, self.stride, self.dilation)
    }
}

impl fmt::Display for Conv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let padding = self.padding.iter().map(|(before, after)| format!("({before:#}, {after:#})"));
        write!(f, "[{}] padding [{}] groups {}", list(&self.windows), list(padding), self.groups)
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (a, relation, b) = match self {
            Self::Equal(a, b) => (a, " == ", b),
            Self::AtMost(a, b) => (a, " <= ", b),
            Self::BroadcastsTo(a, b) => (a, " broadcasts to ", b),
        };
        a.fmt(f).and(f.write_str(relation)).and(b.fmt(f))
    }
}

/// The operation's name, and whatever its result's type does not already tell.
impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Op::Input(position, _) => write!(f, "input {position}"),
            Op::Constant(array) if array.len() <= SHOWN_ELEMENTS => {
                write!(f, "constant [{}]", list(array.iter()))
            }
            Op::Constant(array) => write!(f, "constant {:?}", array.bytes()),
            Op::Sizes(sizes) => write!(f, "sizes [{}]", list(sizes)),
            Op::Iota(_) => f.write_str("iota"),
            Op::DefineSize(symbol) => match symbol.bound() {
                Some(bound) => write!(f, "define_size {symbol} <= {bound:#}"),
                None => write!(f, "define_size {symbol}"),
            },
            Op::RandomKey { stream } => write!(f, "random_key stream {stream}"),
            Op::Unary(function) => f.write_str(&lower(function)),
            Op::Binary(function) => f.write_str(&lower(function)),
            Op::Compare(test) => f.write_str(&lower(test)),
            Op::Select => f.write_str("select"),
            Op::Cast(_) => f.write_str("cast"),
            Op::Demote(_) => f.write_str("demote"),
            Op::Bitcast(_) => f.write_str("bitcast"),
            Op::Reshape(_) => f.write_str("reshape"),
            Op::Permute(order) => write!(f, "permute {order:?}"),
            Op::Broadcast(_) => f.write_str("broadcast"),
            Op::Slice { axis, start, step, .. } => {
                write!(f, "slice axis {axis} start {start:#} step {step}")
            }
            Op::Pad { axis, before, after, between } => {
                write!(f, "pad axis {axis} before {before:#} after {after:#} between {between}")
            }
            Op::Windows { axis, window } => write!(f, "windows axis {axis} {window}"),
            Op::Concat(axis) => write!(f, "concat axis {axis}"),
            Op::UpdateSlice(starts) => write!(f, "update_slice [{}]", list(starts)),
            Op::Reduce(reduction, axes) => write!(f, "reduce {} {axes:?}", lower(reduction)),
            Op::Scan(reduction) => write!(f, "scan {}", lower(reduction)),
            Op::Forest(forest) => write!(f, "forest {} {forest:?}", lower(forest.reduction)),
            Op::Suppress => f.write_str("suppress"),
            Op::ArgSort { descending: false } => f.write_str("arg_sort"),
            Op::ArgSort { descending: true } => f.write_str("arg_sort descending"),
            Op::MatMul { .. } => f.write_str("matmul"),
            Op::Conv(conv) => write!(f, "conv {conv}"),
            Op::Gather => f.write_str("gather"),
            Op::Scatter(None) => f.write_str("scatter"),
            Op::Scatter(Some(reduction)) => write!(f, "scatter {}", lower(reduction)),
            Op::If { .. } => f.write_str("if"),
            Op::While(_) => f.write_str("while"),
            Op::Recur(_, Recurrence { steps, carried, scanned, reverse }) => {
                let direction = if *reverse { " reverse" } else { "" };
                write!(f, "recur steps {steps:#} carried {carried} scanned {scanned}{direction}")
            }
            Op::Call(call) => write!(f, "call {:?}", call.name),
            Op::Result(position) => write!(f, "result {position}"),
            Op::Dequantize(encoding) => write!(f, "dequantize {encoding}"),
            Op::Quantize => f.write_str("quantize"),
            Op::Extension(operator, _) => f.write_str(&operator.describe()),
            Op::Compound(operator, _) => f.write_str(&operator.describe()),
        }
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.print(f, "")
    }
}

impl Graph {
    fn print(&self, f: &mut fmt::Formatter<'_>, indent: &str) -> fmt::Result {
        for guard in &self.guards {
            writeln!(f, "{indent}guard {:#}  ; {}", guard.condition, one_line(&guard.message))?;
        }
        for (value, node) in self.values().zip(self.nodes()) {
            match node.op.results() {
                Some(results) => write!(f, "{indent}{value}: ({}) = {}", list(results), node.op)?,
                None => write!(f, "{indent}{value}: {:#} = {}", node.ty, node.op)?,
            }
            if !node.operands.is_empty() {
                write!(f, " ({})", list(&node.operands))?;
            }
            writeln!(f, "  ; {}", one_line(&node.origin))?;
            for body in node.op.bodies() {
                writeln!(f, "{indent}{{")?;
                body.print(f, &format!("{indent}    "))?;
                writeln!(f, "{indent}}}")?;
            }
        }
        for state in &self.states {
            writeln!(f, "{indent}state input {} output {}", state.input, state.output)?;
        }
        self.outputs
            .iter()
            .try_for_each(|port| writeln!(f, "{indent}output {:?} = {}", port.name, port.value))
    }

    /// The graph in Graphviz's DOT language, with each body as a cluster.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph {\n  node [shape=box];\n");
        // Writing to a string cannot fail.
        let _ = self.write_dot(&mut dot, "n");
        dot + "}\n"
    }

    fn write_dot(&self, dot: &mut String, prefix: &str) -> fmt::Result {
        for (at, node) in self.nodes().iter().enumerate() {
            let ty = node.op.results().map_or_else(|| format!("{:#}", node.ty), list);
            let label = dot_label(&[&node.op.to_string(), &ty, &node.origin]);
            writeln!(dot, "  {prefix}{at} [label={label}];")?;
            for operand in &node.operands {
                writeln!(dot, "  {prefix}{} -> {prefix}{at};", operand.position())?;
            }
            for (branch, body) in node.op.bodies().iter().enumerate() {
                let inner = format!("{prefix}{at}_{branch}_");
                writeln!(dot, "  subgraph cluster_{inner} {{")?;
                body.write_dot(dot, &inner)?;
                writeln!(dot, "  }}")?;
                for output in 0..body.outputs.len() {
                    writeln!(dot, "  {inner}out{output} -> {prefix}{at} [style=dashed];")?;
                }
            }
        }
        for (at, port) in self.outputs.iter().enumerate() {
            writeln!(dot, "  {prefix}out{at} [shape=oval, label={}];", dot_label(&[&port.name]))?;
            writeln!(dot, "  {prefix}{} -> {prefix}out{at};", port.value.position())?;
        }
        Ok(())
    }
}

fn one_line(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

/// A quoted label in which Graphviz finds no escape sequence and no entity.
pub fn dot_label(lines: &[&str]) -> String {
    let escape = |line: &&str| {
        one_line(line).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
    };
    format!("\"{}\"", lines.iter().map(escape).collect::<Vec<_>>().join("\\n"))
}
