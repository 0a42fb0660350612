//! What the printer, the interpreter and both back ends ask of statements.

use super::{Block, Callee, Function, Lane, Memory, Module, Statement, Type, Var};

impl Memory {
    /// The bytes that one lane takes in memory.
    pub const fn bytes(self, lane: Lane) -> usize {
        match self {
            Self::Whole => lane.bits() as usize / 8,
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
        }
    }

    /// Whether a load extends the sign.
    pub const fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16)
    }
}

impl Statement {
    /// The blocks directly inside it.
    pub fn blocks(&self) -> &[Block] {
        match self {
            Self::For { body, .. } | Self::While { body, .. } => std::slice::from_ref(body),
            Self::If { arms, .. } => arms,
            _ => &[],
        }
    }

    /// Calls `visit` on each value that it reads itself, leaving out what its blocks do.
    pub fn for_each_operand(&self, mut visit: impl FnMut(Var)) {
        match self {
            Self::Let(_, inst) => inst.for_each_operand(visit),
            Self::Store(access, value) => {
                [access.address, *value].into_iter().chain(access.count).for_each(visit);
            }
            Self::Prefetch(var) | Self::Fail(var) | Self::If { condition: var, .. } => visit(*var),
            Self::Call { callee, arguments, .. } => {
                arguments.iter().copied().for_each(&mut visit);
                if let Callee::Indirect(address) = callee {
                    visit(*address);
                }
            }
            Self::For { start, end, carried, .. } => {
                carried.iter().map(|carried| carried.initial).chain([*start, *end]).for_each(visit);
            }
            Self::While { carried, .. } => carried.iter().map(|it| it.initial).for_each(visit),
        }
    }
}

impl Block {
    /// Calls `visit` on every statement, nested ones included, in the order of the text.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Statement)) {
        for statement in &self.statements {
            visit(statement);
            statement.blocks().iter().for_each(|block| block.walk(visit));
        }
    }

    /// Whether anything in it, at any depth, reads `var`.
    pub fn reads(&self, var: Var) -> bool {
        let reads = |statement: &Statement| {
            let mut found = false;
            statement.for_each_operand(|operand| found |= operand == var);
            found || statement.blocks().iter().any(|block| block.reads(var))
        };
        self.yields.contains(&var) || self.statements.iter().any(reads)
    }

    /// Whether running it always ends in a [`Statement::Fail`] of its own.
    pub fn fails(&self) -> bool {
        self.statements.iter().any(|statement| matches!(statement, Statement::Fail(_)))
    }
}

impl Function {
    /// The number of statements, as a measure of the time that compiling takes.
    pub fn size(&self) -> usize {
        let mut size = 0;
        self.body.walk(&mut |_| size += 1);
        size
    }
}

/// A function that a module calls and does not define.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Import<'a> {
    /// Its name.
    pub name: &'a str,
    /// The types of the arguments of its first call.
    pub parameters: Vec<Type>,
    /// The type of that call's result.
    pub result: Option<Type>,
}

impl Module {
    /// The function called `name`.
    pub fn function(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.name == name)
    }

    /// Each [`Callee::External`], once, in order of first use.
    pub fn imports(&self) -> Vec<Import<'_>> {
        let mut imports: Vec<Import> = Vec::new();
        for function in &self.functions {
            function.body.walk(&mut |statement| {
                if let Statement::Call { callee: Callee::External(name), arguments, result } =
                    statement
                    && imports.iter().all(|import| import.name != name)
                {
                    let parameters = arguments.iter().map(|&var| function.types[var]).collect();
                    imports.push(Import {
                        name,
                        parameters,
                        result: result.map(|var| function.types[var]),
                    });
                }
            });
        }
        imports
    }
}
