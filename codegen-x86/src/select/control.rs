//! Statements, branches and loops.
//!
//! A loop is tested before it starts and at its bottom. Each edge that carries values has a block
//! of its own, which vanishes if the allocator leaves it empty.

use tensorkiln_ir::kernel::{self, Carried, Statement, Var};

use super::Selector;
use crate::opcode::{Condition, Opcode};
use crate::program::{Block, Inst, Loop, Op, Reg, Regs, Test};

/// A loop with a larger step could end although its length overflows, so it keeps its index.
const MOST_COUNTED_DOWN: i64 = 1 << 12;

impl<'a> Selector<'a> {
    /// Selects the statements, and gives the parts of all that they yield, unless they always fail.
    pub fn block(&mut self, block: &'a kernel::Block) -> Option<Regs> {
        block.statements.iter().try_for_each(|statement| self.statement(statement))?;
        Some(self.all_parts(block.yields.iter().copied()))
    }

    pub fn all_parts(&self, vars: impl Iterator<Item = Var>) -> Regs {
        vars.flat_map(|var| self.values[var].iter().copied()).collect()
    }

    /// Deals `parts` out to `vars`.
    fn define_all(&mut self, vars: impl Iterator<Item = Var>, mut parts: &[Reg]) {
        for var in vars {
            let own;
            (own, parts) = parts.split_at(self.part_count(self.ty(var)));
            self.define(var, Regs::from_slice(own));
        }
    }

    fn statement(&mut self, statement: &'a Statement) -> Option<()> {
        match statement {
            Statement::Let(var, inst) => self.bind(*var, inst),
            Statement::Store(access, value) => self.store(access, *value),
            Statement::Prefetch(address) => {
                let address = self.address(*address, 0);
                self.push(Inst::plain(Opcode::Prefetcht0, 8, &[]).at(address));
            }
            Statement::Call { result, callee, arguments } => self.call(*result, callee, arguments),
            Statement::For { index, start, end, step, carried, body } => {
                self.for_loop([*index, *start, *end], *step, carried, body)?;
            }
            Statement::While { carried, body } => self.while_loop(carried, body)?,
            Statement::If { condition, arms, results } => {
                let test = self.test(*condition);
                let cold = arms.each_ref().map(kernel::Block::fails);
                let parts = self.branch(test, cold, |s, arm| s.block(&arms[arm]))?;
                self.define_all(results.iter().copied(), &parts);
            }
            Statement::Fail(status) => {
                self.leave_function(&self.parts(*status));
                return None;
            }
        }
        Some(())
    }

    /// Continues in a new block that `predecessors` lead to, with parameters like `arguments`.
    pub fn begin(&mut self, predecessors: &[usize], arguments: &[Reg]) -> Regs {
        self.current = self.program.blocks.len();
        for &predecessor in predecessors {
            self.program.blocks[predecessor].successors.push(self.current);
        }
        let parameters: Regs = arguments.iter().map(|it| self.program.fresh(it.class())).collect();
        self.program.blocks.push(Block {
            parameters: parameters.clone(),
            within: self.open_loops.last().map(|&(number, _)| number),
            cold: self.cold,
            ..Block::default()
        });
        parameters
    }

    /// Ends the block, and gives its number. The first block begun from it runs if `test` holds.
    fn fork(&mut self, test: Test) -> usize {
        self.push(Inst { test: Some(test), ..Inst::new(Op::Branch, 0, &[]) });
        self.current
    }

    fn jump(&mut self, arguments: &[Reg]) -> usize {
        self.push(Inst::new(Op::Jump, 0, arguments));
        self.current
    }

    fn scoped<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        self.scopes.push(self.scope_count);
        self.scope_count += 1;
        let result = body(self);
        self.scopes.pop();
        result
    }

    /// Runs `body`, which has no branches and needs only `var`, before the loops that keep it fixed.
    pub fn invariant<T>(&mut self, var: Var, body: impl FnOnce(&mut Self) -> T) -> T {
        let Some(&(number, scopes)) = self.open_loops.get(self.depths[var]) else {
            return body(self);
        };
        let (inner, here) = (self.scopes.split_off(scopes), self.current);
        self.current = self.program.loops[number].header - 1;
        let jump = self.program.blocks[self.current].insts.pop();
        let result = body(self);
        self.program.blocks[self.current].insts.extend(jump);
        self.current = here;
        self.scopes.extend(inner);
        result
    }

    /// Runs arm 0 if `test` holds and else arm 1, and gives what they yield, unless both fail.
    pub fn branch(
        &mut self,
        test: Test,
        cold: [bool; 2],
        mut arm: impl FnMut(&mut Self, usize) -> Option<Regs>,
    ) -> Option<Regs> {
        let (fork, was_cold) = (self.fork(test), self.cold);
        let (mut ends, mut yielded) = (Vec::new(), None);
        for (number, cold) in cold.into_iter().enumerate() {
            self.cold = was_cold || cold;
            self.begin(&[fork], &[]);
            if let Some(parts) = self.scoped(|s| arm(s, number)) {
                ends.push(self.jump(&parts));
                yielded = Some(parts);
            }
        }
        self.cold = was_cold;
        Some(self.begin(&ends, &yielded?))
    }

    /// `changed` if `test` holds, and else `value`.
    pub fn when(&mut self, test: Test, value: Reg, changed: impl Fn(&mut Self) -> Reg) -> Reg {
        let arm = |s: &mut Self, arm| {
            Some(Regs::from_slice(&[if arm == 0 { changed(s) } else { value }]))
        };
        self.branch(test, [false; 2], arm).map_or(value, |parts| parts[0])
    }

    /// A loop that is entered if `enters` holds or there is none. It carries `initial`, and after
    /// them `counter`. The body gives their next values, and the test for another pass.
    fn repeat(
        &mut self,
        enters: Option<Test>,
        (initial, counter): (&[Reg], Option<Reg>),
        body: impl FnOnce(&mut Self, &[Reg]) -> Option<(Regs, Test)>,
    ) -> Option<Regs> {
        let mut ends = Vec::new();
        let before = match enters {
            Some(test) => {
                let fork = self.fork(test.opposite());
                self.begin(&[fork], &[]);
                self.program.blocks[self.current].cold = true;
                ends.push(self.jump(initial));
                fork
            }
            None => self.jump(&[]),
        };
        self.begin(&[before], &[]);
        let first: Regs = initial.iter().copied().chain(counter).collect();
        let (preheader, number) = (self.jump(&first), self.program.loops.len());
        let (header, parent) = (preheader + 1, self.open_loops.last().map(|&(outer, _)| outer));
        parent.into_iter().for_each(|parent| self.program.loops[parent].innermost = false);
        self.program.loops.push(Loop { header, last: header, parent, innermost: true });
        // The outer scope is the preheader's.
        let latch = self.scoped(|s| {
            s.open_loops.push((number, s.scopes.len()));
            let current = s.begin(&[preheader], &first);
            let latch = s.scoped(|s| body(s, &current)).map(|(next, again)| {
                let fork = s.fork(again);
                s.begin(&[fork], &[]);
                let back = s.jump(&next);
                s.program.blocks[back].successors.push(header);
                (fork, next)
            });
            s.program.loops[number].last = s.program.blocks.len() - 1;
            s.open_loops.pop();
            latch
        });
        if let Some((fork, next)) = latch {
            self.begin(&[fork], &[]);
            ends.push(self.jump(&next[..initial.len()]));
        }
        (!ends.is_empty()).then(|| self.begin(&ends, initial))
    }

    fn for_loop(
        &mut self,
        [index, start, end]: [Var; 3],
        step: i64,
        carried: &[Carried],
        body: &'a kernel::Block,
    ) -> Option<()> {
        let initial = self.all_parts(carried.iter().map(|carried| carried.initial));
        let (start, end) = (self.scalar(start), self.scalar(end));
        let bounds = self.as_integer(start).zip(self.as_integer(end));
        let enters = bounds.is_none_or(|(start, end)| start >= end);
        let enters = enters.then(|| self.compare_integers(Condition::Less, 8, start, end));
        // An index that nothing reads counts down to 0, which frees the register of its end.
        let (first, step, goes_on, end) = if step > MOST_COUNTED_DOWN || body.reads(index) {
            (start, step, Condition::Less, end)
        } else {
            // With a step of 1 it lands on 0, and the step's own flags say so.
            let goes_on = if step == 1 { Condition::NotEqual } else { Condition::Greater };
            (self.subtract(8, end, start), -step, goes_on, self.integer(0))
        };
        let results = self.repeat(enters, (&initial, Some(first)), |s, current| {
            s.define_all(carried.iter().map(|carried| carried.current).chain([index]), current);
            let (mut next, step) = (s.block(body)?, s.integer(step));
            let following = s.add(8, s.scalar(index), step);
            next.push(following);
            Some((next, s.compare_integers(goes_on, 8, following, end)))
        })?;
        self.define_all(carried.iter().map(|carried| carried.result), &results);
        Some(())
    }

    /// The condition is true throughout the body and false after it, so no register carries it.
    fn while_loop(&mut self, carried: &[Carried], body: &'a kernel::Block) -> Option<()> {
        let (condition, others) = (carried[0], &carried[1..]);
        let initial = self.all_parts(others.iter().map(|carried| carried.initial));
        let [no, yes] = [0, 1].map(|value| self.integer(value));
        let enters = (self.scalar(condition.initial) != yes).then(|| self.test(condition.initial));
        let results = self.repeat(enters, (&initial, None), |s, current| {
            s.define_all([condition.current].into_iter(), &[yes]);
            s.define_all(others.iter().map(|carried| carried.current), current);
            let next = s.block(body)?;
            Some((Regs::from_slice(&next[1..]), s.test(body.yields[0])))
        })?;
        self.define_all([condition.result].into_iter(), &[no]);
        self.define_all(others.iter().map(|carried| carried.result), &results);
        Some(())
    }
}
