//! Register allocation, by `regalloc2`: the program as that crate sees it, and its answer.

mod spills;

use regalloc2::checker::Checker;
use regalloc2::{
    Algorithm, Block, Ctx, InstRange, MachineEnv, Operand, Output, PReg, PRegSet, RegClass,
    RegallocOptions, VReg,
};
use smallvec::SmallVec;

use crate::Machine;
use crate::convention::{RAX, RBP, RDX, RSP};
use crate::opcode::{FOLDS, TIED};
use crate::program::{GENERAL, Inst, MASK, Op, Program, VECTOR};

/// The bytes of one of the allocator's spill slots.
pub const SPILL_UNIT: usize = 8;

fn physical(number: u8, class: RegClass) -> PReg {
    PReg::new(number.into(), class)
}

/// Every register that values may be in. k0 cannot serve as a mask.
fn registers(machine: Machine) -> impl Iterator<Item = PReg> {
    let is_reserved =
        move |number| number == RSP || number == RBP && machine.convention.has_frame_pointer();
    let general =
        (0..16).filter(move |&number| !is_reserved(number)).map(|number| physical(number, GENERAL));
    let vectors = (0..machine.isa.registers() as u8).map(|number| physical(number, VECTOR));
    let masks = (1..if machine.has_avx512() { 8 } else { 1 }).map(|number| physical(number, MASK));
    general.chain(vectors).chain(masks)
}

/// The program, with its instructions numbered through all blocks.
struct View<'a> {
    program: &'a Program,
    insts: Vec<&'a Inst>,
    /// Where each block's instructions start, and each instruction's operands; and then their end.
    block_starts: Vec<usize>,
    operand_starts: Vec<usize>,
    operands: Vec<Operand>,
    successors: Vec<SmallVec<[Block; 2]>>,
    predecessors: Vec<SmallVec<[Block; 2]>>,
    /// What a call may overwrite.
    volatile: PRegSet,
    vector_width: u8,
}

impl<'a> View<'a> {
    fn new(program: &'a Program, machine: Machine) -> Self {
        let kept = |reg: &PReg| {
            reg.class() == GENERAL && machine.convention.keeps(GENERAL, reg.hw_enc() as u8)
        };
        let mut view = Self {
            program,
            insts: program.insts().collect(),
            block_starts: vec![0],
            operand_starts: vec![0],
            operands: Vec::new(),
            successors: Vec::new(),
            predecessors: vec![SmallVec::new(); program.blocks.len()],
            volatile: registers(machine).filter(|reg| !kept(reg)).collect(),
            vector_width: program.vector_width(),
        };
        for (number, block) in program.blocks.iter().enumerate() {
            view.successors.push(block.successors.iter().map(|&next| Block::new(next)).collect());
            block
                .successors
                .iter()
                .for_each(|&next| view.predecessors[next].push(Block::new(number)));
            for inst in &block.insts {
                view.add_operands(inst);
                view.operand_starts.push(view.operands.len());
            }
            view.block_starts.push(view.operand_starts.len() - 1);
        }
        view
    }

    /// The result comes first, and then the uses in the order of [`Inst::for_each_use`].
    fn add_operands(&mut self, inst: &Inst) {
        let fixed_def =
            |reg: VReg, number| Operand::reg_fixed_def(reg, physical(number, reg.class()));
        let fixed_use =
            |reg: VReg, number| Operand::reg_fixed_use(reg, physical(number, reg.class()));
        match inst.op {
            Op::Jump => return,
            Op::Entry => {
                let parameters = self.program.parameters.iter();
                return self
                    .operands
                    .extend(parameters.map(|&(reg, number)| fixed_def(reg, number)));
            }
            _ => {}
        }
        self.operands.extend(inst.result.map(|result| match inst.op {
            // A result is in register 0 of its class.
            Op::Call { .. } | Op::Divide => fixed_def(result, RAX),
            _ if inst.has(TIED) => Operand::reg_reuse_def(result, 1),
            _ => Operand::reg_def(result),
        }));
        let mut position = 0;
        inst.for_each_use(|reg| {
            let is_last = position + 1 == inst.sources.len() && inst.memory.is_none();
            let is_right = inst.op == Op::Branch && position == 1;
            self.operands.push(match (inst.op, position) {
                (Op::Call { registers, .. }, _) => {
                    let number = self.program.calls[registers as usize].get(position);
                    // An indirect callee goes where no argument does.
                    fixed_use(reg, number.copied().unwrap_or(RAX))
                }
                (Op::Return | Op::Divide, 0) => fixed_use(reg, RAX),
                // It must survive the clearing of rdx.
                (Op::Divide, _) => Operand::reg_use_at_end(reg),
                (Op::MultiplyHigh, 0) => fixed_use(reg, RDX),
                // A spilled value is then read where it lies.
                _ if is_right || is_last && inst.has(FOLDS) => Operand::any_use(reg),
                _ => Operand::reg_use(reg),
            });
            position += 1;
        });
    }
}

impl regalloc2::Function for View<'_> {
    fn num_insts(&self) -> usize {
        self.insts.len()
    }

    fn num_blocks(&self) -> usize {
        self.program.blocks.len()
    }

    fn entry_block(&self) -> Block {
        Block::new(0)
    }

    fn block_insns(&self, block: Block) -> InstRange {
        let [first, end] = [0, 1].map(|next| self.block_starts[block.index() + next]);
        InstRange::new(regalloc2::Inst::new(first), regalloc2::Inst::new(end))
    }

    fn block_succs(&self, block: Block) -> &[Block] {
        &self.successors[block.index()]
    }

    fn block_preds(&self, block: Block) -> &[Block] {
        &self.predecessors[block.index()]
    }

    fn block_params(&self, block: Block) -> &[VReg] {
        &self.program.blocks[block.index()].parameters
    }

    fn is_block_cold(&self, block: Block) -> bool {
        self.program.blocks[block.index()].cold
    }

    fn is_ret(&self, inst: regalloc2::Inst) -> bool {
        self.insts[inst.index()].op == Op::Return
    }

    fn is_branch(&self, inst: regalloc2::Inst) -> bool {
        matches!(self.insts[inst.index()].op, Op::Jump | Op::Branch)
    }

    fn branch_blockparams(&self, _: Block, inst: regalloc2::Inst, _: usize) -> &[VReg] {
        &self.insts[inst.index()].sources
    }

    fn inst_operands(&self, inst: regalloc2::Inst) -> &[Operand] {
        &self.operands[self.operand_starts[inst.index()]..self.operand_starts[inst.index() + 1]]
    }

    fn inst_clobbers(&self, inst: regalloc2::Inst) -> PRegSet {
        let inst = self.insts[inst.index()];
        match inst.op {
            Op::Call { .. } => {
                let mut clobbers = self.volatile;
                inst.result.into_iter().for_each(|reg| clobbers.remove(physical(RAX, reg.class())));
                clobbers
            }
            Op::Divide => PRegSet::empty().with(physical(RDX, GENERAL)),
            _ => PRegSet::empty(),
        }
    }

    fn num_vregs(&self) -> usize {
        self.program.register_count()
    }

    fn spillslot_size(&self, class: RegClass) -> usize {
        if class == VECTOR { usize::from(self.vector_width) / SPILL_UNIT } else { 1 }
    }
}

/// `checked` runs the allocator's own checker, which follows every value through the result.
pub fn allocate<'a>(
    program: &Program,
    machine: Machine,
    checked: bool,
    tables: &'a mut Ctx,
) -> Result<&'a Output, String> {
    // A register that must be saved costs that, and those from 16 on need the longer encoding.
    let costs = |reg: &PReg| {
        machine.convention.keeps(reg.class(), reg.hw_enc() as u8) || reg.hw_enc() >= 16
    };
    let by_class = |costly: bool| {
        let own = |class| {
            registers(machine).filter(move |reg| reg.class() == class && costs(reg) == costly)
        };
        [RegClass::Int, RegClass::Float, RegClass::Vector].map(|class| own(class).collect())
    };
    let environment = MachineEnv {
        preferred_regs_by_class: by_class(false),
        non_preferred_regs_by_class: by_class(true),
        scratch_by_class: [None; 3],
        fixed_stack_slots: Vec::new(),
    };
    let view = View::new(program, machine);
    let options =
        RegallocOptions { verbose_log: false, validate_ssa: checked, algorithm: Algorithm::Ion };
    regalloc2::run_with_ctx(&view, &environment, &options, tables)
        .map_err(|error| error.to_string())?;
    let output = &mut tables.output;
    spills::drop_redundant(&view, output);
    if checked {
        let mut checker = Checker::new(&view, &environment);
        checker.prepare(output);
        checker.run().map_err(|errors| format!("{errors:?}"))?;
    }
    Ok(output)
}
