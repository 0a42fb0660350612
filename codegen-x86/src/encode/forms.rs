//! Holds every row of the table, in every width and encoding, to GNU's disassembler. What it must
//! print is worked out here from the row's name and shape, and not from iced's code.

#![cfg(all(target_arch = "x86_64", target_os = "linux"))]

use std::process::Command;

use super::assembler::{Assembler, Extras, Operand};
use crate::opcode::{ALL, COPIES, FOLDS, Opcode, class_of};
use crate::program::{GENERAL, MASK};

/// It has no name among the predicates of a comparison.
const IMMEDIATE: i64 = 0x2b;

fn widths(opcode: Opcode) -> Vec<u8> {
    let (narrowest, letters) = (opcode.form().narrowest, opcode.operands().collect::<Vec<_>>());
    let widest = match letters {
        _ if letters.contains(&b'V') => {
            if opcode.encodings()[1] {
                64
            } else {
                32
            }
        }
        _ if letters.contains(&b'G') || opcode == Opcode::MovStoreImm => 8,
        _ => narrowest,
    };
    [4, 8, 16, 32, 64].into_iter().filter(|width| (narrowest..=widest).contains(width)).collect()
}

fn takes_immediate(name: &str) -> bool {
    let stems = ["Vround", "Vcmp", "Vpinsr", "Vpextr", "Vinsert", "Vextract", "Vshufps", "Kshift"];
    let names = [
        "Vcvtps2ph",
        "Vpermilps",
        "Vpermpd",
        "Vblendps",
        "MovNegative",
        "Vpcmpd",
        "Vpcmpq",
        "Vpcmpud",
        "Vpcmpuq",
    ];
    name.contains("Imm") || stems.iter().any(|stem| name.starts_with(stem)) || names.contains(&name)
}

fn mnemonic(name: &str, width: u8, evex: bool) -> String {
    let suffixes = [
        "Store8", "Store16", "StoreImm", "Store", "Imm8", "Imm", "Load", "Negative", "Out", "In",
        "K",
    ];
    let stem =
        suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name).to_lowercase();
    match (&*stem, width, evex) {
        ("mov", 8, _) if name == "MovImm" => "movabs".to_owned(),
        ("movzx8" | "movzx16" | "movsx8" | "movsx16", ..) => stem[..5].to_owned(),
        ("vmovd" | "vpinsrd" | "vpextrd", 8, _) => stem.replace('d', "q"),
        ("vpand" | "vpor" | "vpxor", _, true) => stem + "d",
        (_, _, true) => stem.replace("round", "rndscale").replace("f128", "f32x4"),
        _ => stem,
    }
}

fn register(letter: u8, width: u8, number: u8) -> String {
    let stem = ["ax", "cx", "dx", "bx", "sp", "bp", "si", "di"].get(usize::from(number));
    match (letter, width, stem) {
        (b'V', 64, _) => format!("zmm{number}"),
        (b'V', 32, _) | (b'H', 64, _) => format!("ymm{number}"),
        (b'V' | b'H' | b'X', ..) => format!("xmm{number}"),
        (b'K', ..) => format!("k{number}"),
        (b'B', _, Some(stem)) => format!("{}l", stem.trim_end_matches('x')),
        (b'W', _, Some(stem)) => stem.to_string(),
        (b'D', _, Some(stem)) | (b'G', 4, Some(stem)) => format!("e{stem}"),
        (.., Some(stem)) => format!("r{stem}"),
        (b'B' | b'W' | b'D', ..) => format!("r{number}{}", letter.to_ascii_lowercase() as char),
        (b'G', 4, _) => format!("r{number}d"),
        _ => format!("r{number}"),
    }
}

fn memory(operand: Operand, bytes: usize, broadcast: bool) -> String {
    let Operand::Memory { base, index, displacement } = operand else { unreachable!() };
    let size = ["BYTE", "WORD", "DWORD", "QWORD", "XMMWORD", "YMMWORD", "ZMMWORD"];
    let kind = if broadcast { "BCST" } else { "PTR" };
    let size =
        bytes.checked_ilog2().map_or(String::new(), |at| format!("{} {kind} ", size[at as usize]));
    let index = index
        .map_or(String::new(), |(index, scale)| format!("+{}*{scale}", register(b'Q', 8, index)));
    let sign = if displacement < 0 { '-' } else { '+' };
    format!("{size}[{}{index}{sign}{:#x}]", register(b'Q', 8, base), displacement.abs())
}

/// Adds one instruction whose registers and address depend on `seed`, and gives its text.
fn add(a: &mut Assembler, opcode: Opcode, width: u8, seed: usize) -> String {
    let (name, [has_vex, has_evex]) = (format!("{opcode:?}"), opcode.encodings());
    let letters: Vec<u8> = opcode.operands().collect();
    let may_mask = has_evex
        && (name.starts_with("Vmovu")
            || name.starts_with("Vmovdqu")
            || name.starts_with("Vblendm"));
    let mask = (may_mask && seed.is_multiple_of(3)).then_some(1 + (seed % 7) as u8);
    let folds = (opcode.has(FOLDS) || opcode == Opcode::Kmovw) && seed % 2 == 1;
    let broadcast = folds && has_evex && seed % 4 == 3 && opcode.memory_bytes(width, true) > 0;
    let displacement = [64, -128, 4, 0x1fc0, 0x2000, -0x1234_5678][seed / 2 % 6];
    let index = (seed % 5 < 3).then_some(([1, 5, 12, 13][seed / 3 % 4], 1 << (seed / 5 % 4)));
    let address = Operand::Memory { base: (seed * 7 / 2 % 16) as u8, index, displacement };
    let (mut operands, mut texts) = (Vec::new(), Vec::new());
    for (at, &letter) in letters.iter().enumerate() {
        let Some(class) = class_of(letter).filter(|_| !folds || at + 1 < letters.len()) else {
            let bytes =
                if opcode == Opcode::Lea { 0 } else { opcode.memory_bytes(width, broadcast) };
            operands.push(address);
            texts.push(memory(address, bytes, broadcast));
            continue;
        };
        let count = if class == MASK {
            8
        } else if class == GENERAL || !has_evex || seed % 8 < 4 {
            16
        } else {
            32
        };
        let number = ((seed * (2 * at + 3) / 2 + 5 * at) % count) as u8;
        operands.push(Operand::Register(number));
        texts.push(register(letter, width, number));
    }
    if let Some(mask) = mask {
        texts[0] += &format!("{{k{mask}}}{}", if opcode.has(COPIES) { "{z}" } else { "" });
    }
    if opcode == Opcode::Vblendvps {
        texts.swap(2, 3);
    }
    let is_long = name.ends_with("Imm") && !name.starts_with(['V', 'S']) && seed % 4 >= 2;
    let immediate = takes_immediate(&name).then_some(if is_long { 0x1234_5678 } else { IMMEDIATE });
    texts.extend(immediate.map(|immediate| format!("{immediate:#x}")));
    a.op_with(opcode, width, &operands, Extras { immediate, mask, broadcast });
    let is_high = operands.iter().any(|operand| matches!(operand, Operand::Register(16..)));
    let evex = !has_vex || width == 64 || is_high || broadcast;
    format!("{} {}", mnemonic(&name, width, evex), texts.join(",")).trim().to_owned()
}

#[test]
fn every_form_disassembles_as_its_row_says() {
    let (mut a, mut wanted) = (Assembler::new(true, false), Vec::new());
    for &opcode in ALL {
        for width in widths(opcode) {
            wanted.extend((0..48).map(|seed| add(&mut a, opcode, width, seed)));
        }
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, a.finish().unwrap()).unwrap();
    let flags = ["-D", "-b", "binary", "-m", "i386:x86-64", "-M", "intel", "--no-show-raw-insn"];
    let output = Command::new("objdump").args(flags).arg(file.path()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let got: Vec<&str> = text.lines().filter_map(|line| Some(line.split_once(":\t")?.1)).collect();
    let differences = wanted.iter().zip(&got).filter_map(|(wanted, got)| {
        // Versions differ in these remarks on the encoding, and in how they print a broadcast.
        let words = got.split_whitespace().filter(|word| !word.starts_with('{'));
        let mut got = words.collect::<Vec<_>>().join(" ");
        if let Some((before, after)) = got.split_once("{1to") {
            got = before.replace("PTR", "BCST") + after.split_once('}').unwrap().1;
        }
        (got != *wanted).then(|| format!("{got}, not {wanted}"))
    });
    let differences: Vec<String> = differences.take(30).collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert_eq!(got.len(), wanted.len());
}
