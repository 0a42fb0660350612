//! The function's own parameters, slots and result, and its calls.

use tensorkiln_ir::kernel::{Callee, Memory, Var};

use super::Selector;
use crate::Symbol;
use crate::convention::Place;
use crate::opcode::Opcode;
use crate::program::{Address, Base, Inst, Op, Reg, Regs};

impl Selector<'_> {
    pub fn enter_function(&mut self) {
        for &bytes in &self.function.slots {
            // No vector that fits the slot then straddles two cache lines.
            let alignment = bytes.next_power_of_two().clamp(16, 64);
            let offset = self.program.slot_bytes.next_multiple_of(alignment);
            self.slots.push(offset as i32);
            self.program.slot_bytes = offset + bytes;
        }
        self.begin(&[], &[]);
        self.push(Inst::new(Op::Entry, 0, &[]));
        let parameters = &self.function.parameters;
        let classes = parameters.iter().map(|&var| self.class(self.ty(var)));
        for (&var, place) in parameters.iter().zip(self.machine.convention.places(classes).0) {
            let value = match place {
                Place::Register(number) => {
                    let value = self.program.fresh(self.class(self.ty(var)));
                    self.program.parameters.push((value, number));
                    value
                }
                Place::Stack(offset) => {
                    self.program.reads_caller = true;
                    let link = Inst::plain(Opcode::Mov, 8, &[]).at(Address::at(Base::Link, 0));
                    let above = Base::Reg(self.emit(link));
                    self.load_scalar(
                        self.ty(var).lane,
                        Memory::Whole,
                        Address::at(above, offset as i32),
                    )
                }
            };
            self.define(var, Regs::from_slice(&[value]));
        }
    }

    pub fn leave_function(&mut self, result: &[Reg]) {
        self.push(Inst::new(Op::Return, 0, result));
    }

    fn symbol(&mut self, symbol: Symbol) -> u32 {
        self.program.symbols.push(symbol);
        self.program.symbols.len() as u32 - 1
    }

    pub fn symbol_address(&mut self, symbol: Symbol) -> Reg {
        let symbol = self.symbol(symbol);
        self.emit(Inst::new(Op::Symbol(symbol), 8, &[]))
    }

    pub fn call(&mut self, result: Option<Var>, callee: &Callee, arguments: &[Var]) {
        let classes = arguments.iter().map(|&var| self.class(self.ty(var)));
        let (places, stack_bytes) = self.machine.convention.places(classes);
        self.program.outgoing_bytes = self.program.outgoing_bytes.max(stack_bytes);
        let (mut sources, mut numbers) = (Regs::new(), Vec::new());
        for (&var, place) in arguments.iter().zip(places) {
            match place {
                Place::Register(number) => {
                    sources.push(self.scalar(var));
                    numbers.push(number);
                }
                Place::Stack(offset) => {
                    let address = Address::at(Base::Outgoing, offset as i32);
                    self.store_scalar(self.ty(var).lane, Memory::Whole, address, self.scalar(var));
                }
            }
        }
        let symbol = match callee {
            Callee::Local(name) => Some(self.symbol(Symbol::Function(name.clone()))),
            Callee::External(name) => Some(self.symbol(Symbol::Import(name.clone()))),
            Callee::Indirect(address) => {
                sources.push(self.scalar(*address));
                None
            }
        };
        let registers = self.program.calls.len() as u32;
        self.program.calls.push(numbers.into());
        let call = Inst::new(Op::Call { symbol, registers }, 8, &sources);
        match result {
            Some(var) => {
                let value = self.pinned(call, self.class(self.ty(var)));
                self.define(var, Regs::from_slice(&[value]));
            }
            None => self.push(call),
        }
    }
}
