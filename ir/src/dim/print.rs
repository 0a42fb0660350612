//! [`Dim`]s as text, such as `2*batch + (length + 1)/2`.
//!
//! A size that depends on data is `?`, since the names of late sizes mean nothing to a user. The
//! alternate form, `{:#}`, spells it out, for listings of the compiler's own.

use std::fmt;

use super::{Atom, Dim, Symbol};

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name().escape_debug())
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grouped = |dim: &Dim| match (dim.as_const(), dim.as_atom()) {
            (None, None) => format!("({dim:#})"),
            _ => format!("{dim:#}"),
        };
        match self {
            Atom::Index(index) => write!(f, "i{}", index.id),
            Atom::Symbol(symbol) => write!(f, "{symbol}"),
            Atom::Div(a, b) => write!(f, "({}/{})", grouped(a), grouped(b)),
            Atom::Min(a, b) => write!(f, "min({a:#}, {b:#})"),
            Atom::Max(a, b) => write!(f, "max({a:#}, {b:#})"),
            Atom::Broadcast(a, b) => write!(f, "broadcast({a:#}, {b:#})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_overflowed() {
            return f.write_str("more than 2^63");
        }
        if self.is_late() && !f.alternate() {
            return f.write_str("?");
        }
        for (position, term) in self.terms().iter().enumerate() {
            f.write_str(match (position, term.coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            if term.coefficient.unsigned_abs() != 1 {
                write!(f, "{}*", term.coefficient.unsigned_abs())?;
            }
            let factors: Vec<String> = term.factors.iter().map(Atom::to_string).collect();
            f.write_str(&factors.join("*"))?;
        }
        match self.constant {
            constant if self.terms.is_none() => write!(f, "{constant}"),
            0 => Ok(()),
            constant @ 1.. => write!(f, " + {constant}"),
            constant => write!(f, " - {}", constant.unsigned_abs()),
        }
    }
}

/// As [`fmt::Display`], so that `{shape:?}` prints `[batch, 3]`.
impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
