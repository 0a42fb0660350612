//! Reads the text that [`Module`] prints, and verifies the result.
//!
//! Beyond what the printer writes, a value may have any name, and `;` starts a comment.

use std::str::FromStr;

use rustc_hash::FxHashMap;

use super::print::Word;
use super::{
    Access, Block, Callee, Carried, Function, Inst, Lane, Memory, Module, Statement, Type, Var,
};
use crate::{Error, Result, bail, ensure};

/// Everything that handles blocks recurses.
const MAX_NESTING: usize = 100;
const PUNCTUATION: &str = "(){}[],:=";

impl FromStr for Module {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser { tokens: tokens(text), ..Parser::default() };
        let module = parser.module().map_err(|error| {
            let token = parser.tokens.get(parser.position.saturating_sub(1));
            error.at(format!("line {}", token.map_or(1, |&(line, _)| line)))
        })?;
        module.verify()?;
        Ok(module)
    }
}

/// Each word and each mark, with the number of its line.
fn tokens(text: &str) -> Vec<(usize, &str)> {
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        for mut word in line.split(';').next().unwrap_or_default().split_whitespace() {
            while !word.is_empty() {
                let end = word.find(|c| PUNCTUATION.contains(c)).map_or(word.len(), |at| at.max(1));
                tokens.push((number, &word[..end]));
                word = &word[end..];
            }
        }
    }
    tokens
}

fn word<T: Word>(text: &str) -> Option<T> {
    T::WORDS.iter().find(|&&(_, word)| word == text).map(|&(value, _)| value)
}

#[derive(Default)]
struct Parser<'a> {
    tokens: Vec<(usize, &'a str)>,
    position: usize,
    function: Function,
    names: FxHashMap<&'a str, Var>,
}

impl<'a> Parser<'a> {
    fn peek(&self, ahead: usize) -> &'a str {
        self.tokens.get(self.position + ahead).map_or("", |&(_, token)| token)
    }

    fn next(&mut self) -> Result<&'a str> {
        let token = self.peek(0);
        ensure!(!token.is_empty(), "the text ends early");
        self.position += 1;
        Ok(token)
    }

    fn accept(&mut self, token: &str) -> bool {
        let found = self.peek(0) == token;
        self.position += usize::from(found);
        found
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        let found = self.next()?;
        ensure!(found == token, "expected `{token}`, not `{found}`");
        Ok(())
    }

    fn after<T>(&mut self, token: &str, item: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.expect(token)?;
        item(self)
    }

    fn number<T: FromStr>(&mut self) -> Result<T> {
        let token = self.next()?;
        token.parse().map_err(|_| Error::new(format!("`{token}` is not a number that fits here")))
    }

    /// Items between commas, and then `end`.
    fn list<T>(
        &mut self,
        end: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn var(&mut self) -> Result<Var> {
        let name = self.next()?;
        self.names.get(name).copied().ok_or_else(|| Error::new(format!("`{name}` is not defined")))
    }

    fn vars<const N: usize>(&mut self) -> Result<[Var; N]> {
        let mut vars = [self.var()?; N];
        for var in &mut vars[1..] {
            *var = self.after(",", Self::var)?;
        }
        Ok(vars)
    }

    fn define(&mut self, name: &'a str, ty: Type) -> Result<Var> {
        let var = self.function.types.push(ty);
        ensure!(self.names.insert(name, var).is_none(), "`{name}` is defined twice");
        Ok(var)
    }

    fn typed_var(&mut self) -> Result<Var> {
        let (name, ty) = (self.next()?, self.after(":", Self::next)?);
        let (lane, lanes) = ty.split_once('x').unwrap_or((ty, "1"));
        let parsed = word::<Lane>(lane).zip(lanes.parse().ok());
        let (lane, lanes) = parsed.ok_or_else(|| Error::new(format!("`{ty}` is not a type")))?;
        self.define(name, lane.by(lanes))
    }

    fn module(&mut self) -> Result<Module> {
        let mut module = Module::default();
        while !self.peek(0).is_empty() {
            if self.accept("data") {
                module.data.push((self.next()?.to_owned(), self.after("{", Self::bytes)?));
                continue;
            }
            self.names.clear();
            self.function.name = self.after("function", Self::next)?.to_owned();
            self.function.parameters = self.after("(", |this| this.list(")", Self::typed_var))?;
            self.function.body = self.block(0)?;
            module.functions.push(std::mem::take(&mut self.function));
        }
        Ok(module)
    }

    fn bytes(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while !self.accept("}") {
            let digits = self.next()?;
            for at in (0..digits.len()).step_by(2) {
                let byte =
                    digits.get(at..at + 2).and_then(|pair| u8::from_str_radix(pair, 16).ok());
                bytes.push(
                    byte.ok_or_else(|| Error::new(format!("`{digits}` is not hexadecimal bytes")))?,
                );
            }
        }
        Ok(bytes)
    }

    fn block(&mut self, depth: usize) -> Result<Block> {
        ensure!(depth <= MAX_NESTING, "blocks nest more than {MAX_NESTING} deep");
        self.expect("{")?;
        let mut block = Block::default();
        while !self.accept("}") {
            let mut results = Vec::new();
            if self.peek(1) == ":" {
                results = self.list("=", Self::typed_var)?;
            } else if self.accept("slot") {
                let bytes = self.number()?;
                self.function.slots.push(bytes);
                continue;
            } else if self.accept("yield") {
                block.yields = self.list("}", Self::var)?;
                break;
            }
            block.statements.push(self.statement(results, depth + 1)?);
        }
        Ok(block)
    }

    fn statement(&mut self, results: Vec<Var>, depth: usize) -> Result<Statement> {
        Ok(match (self.next()?, &results[..]) {
            ("store", []) => Statement::Store(self.access()?, self.after(",", Self::var)?),
            ("prefetch", []) => Statement::Prefetch(self.var()?),
            ("fail", []) => Statement::Fail(self.var()?),
            (kind @ ("call" | "call_external" | "call_indirect"), [] | [_]) => {
                let callee = match kind {
                    "call" => Callee::Local(self.next()?.to_owned()),
                    "call_external" => Callee::External(self.next()?.to_owned()),
                    _ => Callee::Indirect(self.var()?),
                };
                let arguments = self.after("(", |this| this.list(")", Self::var))?;
                Statement::Call { result: results.first().copied(), callee, arguments }
            }
            ("for", _) => Statement::For {
                index: self.next().and_then(|name| self.define(name, Type::I64))?,
                start: self.after("=", Self::var)?,
                end: self.after("to", Self::var)?,
                step: self.after("step", Self::number)?,
                carried: self.carried(&results)?,
                body: self.block(depth)?,
            },
            ("while", _) => {
                Statement::While { carried: self.carried(&results)?, body: self.block(depth)? }
            }
            ("if", _) => {
                let (condition, first) = (self.var()?, self.block(depth)?);
                let second =
                    if self.accept("else") { self.block(depth)? } else { Block::default() };
                Statement::If { condition, arms: [first, second], results }
            }
            (name, &[var]) => Statement::Let(var, self.inst(name, self.function.types[var].lane)?),
            (name, _) => bail!("`{name}` is not a statement with {} results", results.len()),
        })
    }

    fn carried(&mut self, results: &[Var]) -> Result<Vec<Carried>> {
        let pair = |this: &mut Self| {
            let (name, initial) = (this.next()?, this.after("=", Self::var)?);
            Ok((this.define(name, this.function.types[initial])?, initial))
        };
        let pairs = match self.accept("carry") {
            true => self.after("(", |this| this.list(")", pair))?,
            false => Vec::new(),
        };
        ensure!(pairs.len() == results.len(), "a loop needs one result for each carried value");
        let carried = pairs.into_iter().zip(results);
        Ok(carried
            .map(|((current, initial), &result)| Carried { initial, current, result })
            .collect())
    }

    fn access(&mut self) -> Result<Access> {
        let memory = word::<Memory>(self.peek(0)).inspect(|_| self.position += 1);
        let address = self.after("[", Self::var)?;
        let offset = if self.peek(0) == "]" { 0 } else { self.number()? };
        self.expect("]")?;
        // The next statement may define a value with one of these names.
        let clause = |this: &mut Self, word| this.peek(1) != ":" && this.accept(word);
        let stride = if clause(self, "stride") { self.number()? } else { 1 };
        let count = if clause(self, "count") { Some(self.var()?) } else { None };
        Ok(Access { memory: memory.unwrap_or(Memory::Whole), address, offset, stride, count })
    }

    fn constant(&mut self, lane: Lane) -> Result<u64> {
        if let Some(Ok(bits)) =
            self.peek(0).strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16))
        {
            self.position += 1;
            return Ok(bits);
        }
        Ok(match lane {
            Lane::F32 => self.number::<f32>()?.to_bits().into(),
            Lane::F64 => self.number::<f64>()?.to_bits(),
            Lane::I32 => (self.number::<i32>()? as u32).into(),
            Lane::I64 | Lane::Mask => self.number::<i64>()? as u64,
        })
    }

    fn inst(&mut self, name: &str, lane: Lane) -> Result<Inst> {
        Ok(match name {
            "constant" => Inst::Constant(self.constant(lane)?),
            "lane_numbers" => Inst::LaneNumbers,
            "fma" => self.vars().map(|[a, b, c]| Inst::Fma(a, b, c))?,
            "select" => self.vars().map(|[mask, a, b]| Inst::Select(mask, a, b))?,
            "splat" => Inst::Splat(self.var()?),
            "extract" => Inst::Extract(self.var()?, self.after(",", Self::number)?),
            "insert" => {
                let [vector, scalar] = self.vars()?;
                Inst::Insert(vector, scalar, self.after(",", Self::number)?)
            }
            "shuffle" => {
                let [a, b] = self.vars()?;
                self.expect(",")?;
                Inst::Shuffle(a, b, self.after("[", |this| this.list("]", Self::number))?.into())
            }
            "look_up" => {
                let a = self.var()?;
                self.expect(",")?;
                let table = self.after("[", |this| this.list("]", Self::number))?;
                let Ok(table) = table.try_into() else { bail!("a table has 16 entries") };
                Inst::LookUp(a, table)
            }
            "load" => Inst::Load(self.access()?),
            "gather" => {
                let name = self.next()?;
                let Some(memory) = word(name) else { bail!("`{name}` is not a kind of memory") };
                self.vars().map(|[address, indices]| Inst::Gather(memory, address, indices))?
            }
            "mask_bits" => Inst::MaskBits(self.var()?),
            "load_volatile" => Inst::LoadVolatile(self.var()?),
            "slot_address" => Inst::SlotAddress(self.number()?),
            "function_address" => Inst::FunctionAddress(self.next()?.to_owned()),
            "data_address" => Inst::DataAddress(self.next()?.to_owned()),
            _ if let Some(op) = word(name) => Inst::Unary(op, self.var()?),
            _ if let Some(op) = word(name) => self.vars().map(|[a, b]| Inst::Binary(op, a, b))?,
            _ if let Some(op) = word(name) => self.vars().map(|[a, b]| Inst::Compare(op, a, b))?,
            _ if let Some(count) = word(name) => Inst::Count(count, self.var()?),
            _ if let Some(conversion) = word(name) => Inst::Convert(conversion, self.var()?),
            _ if let Some(dot) = word(name) => {
                self.vars().map(|[sum, a, b]| Inst::Dot(dot, sum, a, b))?
            }
            _ => bail!("`{name}` is not an instruction"),
        })
    }
}
