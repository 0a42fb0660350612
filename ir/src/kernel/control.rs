//! Loops and branches whose bodies are closures, with the values that they carry as arrays.

use super::{Builder, Var};

fn array<const N: usize>(vars: &[Var]) -> [Var; N] {
    std::array::from_fn(|at| vars[at])
}

impl Builder {
    /// Runs `body` for each index from `start`, by `step`, below `end`.
    pub fn each(&mut self, start: Var, end: Var, step: i64, body: impl FnOnce(&mut Self, Var)) {
        self.each_with(start, end, step, [], |builder, index, []| {
            body(builder, index);
            []
        });
    }

    /// As [`Builder::each`], with values that each pass hands to the next. Gives the last ones.
    pub fn each_with<const N: usize>(
        &mut self,
        start: Var,
        end: Var,
        step: i64,
        initial: [Var; N],
        body: impl FnOnce(&mut Self, Var, [Var; N]) -> [Var; N],
    ) -> [Var; N] {
        let (open, index, current) = self.open_for(start, end, step, &initial);
        let next = body(self, index, array(&current));
        array(&self.end(open, &next))
    }

    /// A loop that data ends: replaces the values by what `body` makes of them while they pass
    /// `test`, which is emitted twice.
    pub fn repeat_while<const N: usize>(
        &mut self,
        initial: [Var; N],
        test: impl Fn(&mut Self, [Var; N]) -> Var,
        body: impl FnOnce(&mut Self, [Var; N]) -> [Var; N],
    ) -> [Var; N] {
        let enters = test(self, initial);
        let (open, current) = self.open_while(&[&[enters], &initial[..]].concat());
        let next = body(self, array(&current[1..]));
        let again = test(self, next);
        array(&self.end(open, &[&[again], &next[..]].concat())[1..])
    }

    /// Runs `body` if `condition` holds.
    pub fn when(&mut self, condition: Var, body: impl FnOnce(&mut Self)) {
        self.replace_if(condition, [], |builder| {
            body(builder);
            []
        });
    }

    /// What `body` gives if `condition` holds, and else `values`.
    pub fn replace_if<const N: usize>(
        &mut self,
        condition: Var,
        values: [Var; N],
        body: impl FnOnce(&mut Self) -> [Var; N],
    ) -> [Var; N] {
        if self.as_int(condition) == Some(0) {
            return values;
        }
        let mut open = self.open_if(condition);
        let replaced = body(self);
        self.otherwise(&mut open, &replaced);
        array(&self.end(open, &values))
    }
}
