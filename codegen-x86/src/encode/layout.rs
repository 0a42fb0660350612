//! Puts encoded blocks in order, with the shortest jumps between them and the constants after.
//!
//! Empty blocks vanish, cold ones go last, and each innermost loop starts on a boundary.

use std::fmt::Write;
use std::ops::Range;

use iced_x86::{Code, Formatter, Instruction, IntelFormatter, MemorySizeOptions};

use super::assembler::{Assembler, Target};
use crate::opcode::Condition;
use crate::program::Program;
use crate::{Relocation, Symbol};

const LOOP_ALIGNMENT: usize = 16;

/// The instructions that do nothing in 1 to 8 bytes, as the processors' makers recommend them.
const NOPS: [&[u8]; 8] = [
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0],
    &[0x0f, 0x1f, 0x40, 0],
    &[0x0f, 0x1f, 0x44, 0, 0],
    &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
    &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
    &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
];

/// Where control goes after a fragment.
#[derive(Clone, Copy)]
pub enum Exit {
    None,
    Jump(usize),
    /// To the first if the condition holds, and else to the second.
    Branch(Condition, usize, usize),
}

/// A block without its jumps.
pub struct Fragment {
    /// Among the assembler's.
    pub bytes: Range<usize>,
    pub exit: Exit,
    pub cold: bool,
    pub aligned: bool,
}

struct Jump {
    condition: Option<Condition>,
    target: usize,
    is_long: bool,
}

impl Jump {
    fn length(&self) -> usize {
        if self.is_long { 5 + usize::from(self.condition.is_some()) } else { 2 }
    }

    fn instruction(&self, target: usize) -> Instruction {
        let code = self.condition.map_or(Code::Jmp_rel8_64, Condition::short_jump);
        let code = if self.is_long { code.as_near_branch() } else { code };
        Instruction::with_branch(code, target as u64).unwrap_or_default()
    }
}

/// The fragments that remain, in their order, each with the jumps that follow it.
fn order(fragments: &[Fragment]) -> Vec<(usize, Vec<Jump>)> {
    // Each loop has a branch in it, so this ends.
    let resolve = |mut at: usize| loop {
        match &fragments[at] {
            Fragment { bytes, exit: Exit::Jump(next), aligned: false, .. }
                if bytes.is_empty() && at > 0 =>
            {
                at = *next
            }
            _ => return at,
        }
    };
    let mut kept: Vec<usize> = (0..fragments.len()).filter(|&at| resolve(at) == at).collect();
    kept.sort_by_key(|&at| fragments[at].cold);
    let with_jumps = kept.iter().enumerate().map(|(position, &at)| {
        let next = kept.get(position + 1).copied();
        let mut jumps = match fragments[at].exit {
            Exit::None => vec![],
            Exit::Jump(target) => vec![(None, resolve(target))],
            Exit::Branch(condition, holds, fails) => match [holds, fails].map(resolve) {
                [holds, fails] if Some(holds) == next => vec![(Some(condition.opposite()), fails)],
                [holds, fails] => vec![(Some(condition), holds), (None, fails)],
            },
        };
        jumps.retain(|&(_, target)| Some(target) != next);
        (
            at,
            jumps
                .into_iter()
                .map(|(condition, target)| Jump { condition, target, is_long: false })
                .collect(),
        )
    });
    with_jumps.collect()
}

/// Where each fragment starts. Jumps begin short, and are lengthened until all reach.
fn relax(fragments: &[Fragment], order: &mut [(usize, Vec<Jump>)]) -> Vec<usize> {
    let mut starts = vec![0; fragments.len()];
    loop {
        let mut position = 0_usize;
        for (at, jumps) in order.iter() {
            let fragment = &fragments[*at];
            starts[*at] =
                position.next_multiple_of(if fragment.aligned { LOOP_ALIGNMENT } else { 1 });
            position =
                starts[*at] + fragment.bytes.len() + jumps.iter().map(Jump::length).sum::<usize>();
        }
        let mut grew = false;
        for (at, jumps) in order.iter_mut() {
            let mut end = starts[*at] + fragments[*at].bytes.len();
            for jump in jumps {
                end += jump.length();
                if !jump.is_long
                    && i8::try_from(starts[jump.target] as isize - end as isize).is_err()
                {
                    (jump.is_long, grew) = (true, true);
                }
            }
        }
        if !grew {
            return starts;
        }
    }
}

/// Appends the constants, each aligned to its size, and gives where each starts.
fn append_pool(program: &Program, bytes: &mut Vec<u8>) -> Vec<usize> {
    let mut entries: Vec<usize> = (0..program.pool.len()).collect();
    entries.sort_by_key(|&entry| std::cmp::Reverse(program.pool[entry].len()));
    let mut starts = vec![0; entries.len()];
    for entry in entries {
        starts[entry] = bytes.len().next_multiple_of(program.pool[entry].len());
        bytes.resize(starts[entry], 0xcc);
        bytes.extend_from_slice(&program.pool[entry]);
    }
    starts
}

pub fn lay_out(
    program: &Program,
    fragments: &[Fragment],
    [prologue, epilogue]: [Vec<(usize, crate::FrameStep)>; 2],
    mut body: Assembler,
    listing: Option<&mut String>,
) -> Result<crate::Code, String> {
    let (encoded, mut order) = (body.finish()?, order(fragments));
    let starts = relax(fragments, &mut order);
    let (mut bytes, mut links) = (Vec::new(), Assembler::new(false, listing.is_some()));
    for (at, jumps) in &order {
        while let missing @ 1.. = starts[*at] - bytes.len() {
            bytes.extend_from_slice(NOPS[missing.min(NOPS.len()) - 1]);
        }
        bytes.extend_from_slice(&encoded[fragments[*at].bytes.clone()]);
        links.position = bytes.len();
        jumps.iter().for_each(|jump| links.raw(jump.instruction(starts[jump.target]), None));
        bytes.extend(links.finish()?);
    }
    // From a position among the assembler's bytes to the same in the result.
    let moved = |position: usize| {
        let at = fragments.partition_point(|fragment| fragment.bytes.end <= position);
        starts[at] + position - fragments[at].bytes.start
    };
    let (pool, mut relocations) = (append_pool(program, &mut bytes), Vec::new());
    for fixup in &body.fixups {
        let field = moved(fixup.field);
        let (distance, length) = match fixup.target {
            Target::Pool(entry) => (pool[entry as usize] - (field + fixup.end - fixup.field), 4),
            Target::Symbol(symbol, reference) => {
                let symbol = program.symbols[symbol as usize].clone();
                relocations.push(Relocation { offset: field as u32, reference, symbol });
                (0, fixup.end - fixup.field)
            }
        };
        bytes[field..][..length].copy_from_slice(&(distance as u64).to_le_bytes()[..length]);
    }

    if let Some(text) = listing {
        let mut fixups = body.fixups.iter().peekable();
        let own = body
            .listing
            .iter()
            .flatten()
            .zip(body.listing.iter().flatten().skip(1).map(|it| it.0).chain([encoded.len()]));
        let own = own.map(|(&(position, instruction), end)| {
            (
                moved(position),
                instruction,
                fixups.next_if(|fixup| fixup.end == end).map(|fixup| fixup.target),
            )
        });
        let jumps = links.listing.iter().flatten().map(|&(position, jump)| (position, jump, None));
        let mut lines: Vec<_> = own.chain(jumps).collect();
        lines.sort_by_key(|line| line.0);
        write_listing(text, program, &pool, lines);
    }
    // The prologue starts the first fragment, and the epilogue is the last one.
    let last = fragments.len() - 1;
    let epilogue = epilogue
        .into_iter()
        .map(|(at, step)| (starts[last] + at - fragments[last].bytes.start, step));
    let frame = prologue.into_iter().chain(epilogue).collect();
    Ok(crate::Code { bytes, relocations, frame })
}

fn write_listing(
    text: &mut String,
    program: &Program,
    pool: &[usize],
    lines: Vec<(usize, Instruction, Option<Target>)>,
) {
    let mut formatter = formatter();
    for (position, mut instruction, target) in lines {
        if let Some(Target::Pool(entry)) = target {
            instruction.set_memory_displacement64(pool[entry as usize] as u64);
        }
        _ = write!(text, "{position:6x}:  ");
        formatter.format(&instruction, text);
        match target {
            Some(Target::Pool(entry)) => {
                let words = program.pool[entry as usize].chunks(4);
                let mut words: Vec<String> = words
                    .map(|word| word.iter().rev().map(|byte| format!("{byte:02x}")).collect())
                    .collect();
                words.dedup();
                _ = write!(text, "  ; {}", words.join(" "));
            }
            Some(Target::Symbol(symbol, _)) => {
                let (Symbol::Function(name) | Symbol::Import(name) | Symbol::Data(name)) =
                    &program.symbols[symbol as usize];
                _ = write!(text, "  ; {name}");
            }
            None => {}
        }
        text.push('\n');
    }
}

/// Intel's syntax, as GNU's assembler reads it.
pub fn formatter() -> IntelFormatter {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_signed_immediate_operands(true);
    options.set_space_after_operand_separator(true);
    options.set_memory_size_options(MemorySizeOptions::Always);
    formatter
}
