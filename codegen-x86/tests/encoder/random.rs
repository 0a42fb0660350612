//! Random functions against the interpreter, and their bytes against GNU's disassembler.
//!
//! `TENSORKILN_TEST_KERNELS` sets how many, and `TENSORKILN_TEST_SEED` the first one's seed.

use std::process::Command;

use tensorkiln_codegen_x86::Convention;
use tensorkiln_ir::kernel::{Interpreter, Lane, Module};

use crate::generator::{Dice, OUT_BYTES, module};
use crate::native::{PAGE, Pages, compile, is_emulated, link};
use crate::{ISAS, machine, runs_here};

/// The status, the page at `work`, and `out`.
type Outcome = (i32, Vec<u8>, Vec<u8>);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn contents(dice: &mut Dice) -> Vec<u8> {
    let words = (0..PAGE / 8).map(|_| {
        match dice.pick(&[Lane::I32, Lane::I64, Lane::F32, Lane::F32, Lane::F64]) {
            lane @ (Lane::I32 | Lane::F32) => {
                dice.number(lane) << 32 | dice.number(lane) & 0xffff_ffff
            }
            lane => dice.number(lane),
        }
    });
    words.flat_map(u64::to_le_bytes).collect()
}

fn interpret(module: &Module, contents: &[u8]) -> Outcome {
    let mut interpreter = Interpreter::new(module);
    let [work, out] = [contents, &[0; OUT_BYTES]].map(|bytes| interpreter.allocate(bytes));
    let status =
        interpreter.call("test", &[work, out]).unwrap_or_else(|error| panic!("{error}\n{module}"));
    let [work, out] = [(work, PAGE), (out, OUT_BYTES)]
        .map(|(at, bytes)| interpreter.memory(at, bytes).unwrap().to_vec());
    (status as i32, work, out)
}

fn run(code: &Pages, convention: Convention, contents: &[u8]) -> Outcome {
    type SystemV = extern "sysv64" fn(u64, u64) -> i32;
    type Windows = extern "win64" fn(u64, u64) -> i32;
    let [work, out] = [contents, &[0; OUT_BYTES]]
        .map(|bytes| Pages::new(bytes, libc::PROT_READ | libc::PROT_WRITE));
    let (entry, arguments) = (code.address(), (work.address(), out.address()));
    // SAFETY: the function has this signature, and the interpreter has run it in bounds.
    let status = unsafe {
        match convention {
            Convention::SystemV => {
                std::mem::transmute::<u64, SystemV>(entry)(arguments.0, arguments.1)
            }
            Convention::Windows => {
                std::mem::transmute::<u64, Windows>(entry)(arguments.0, arguments.1)
            }
        }
    };
    (status, work.bytes().to_vec(), out.bytes().to_vec())
}

#[test]
fn random_functions_agree_with_the_interpreter() {
    let first = setting("TENSORKILN_TEST_SEED", 0);
    let here: Vec<_> = ISAS.into_iter().filter(|&isa| runs_here(isa)).collect();
    let here = &here[usize::from(is_emulated())..];
    for seed in first..first + setting("TENSORKILN_TEST_KERNELS", 100) {
        let dice = &mut Dice(seed);
        let (module, contents) = (module(dice), contents(dice));
        module.verify().unwrap();
        let convention = dice.pick(&[Convention::SystemV, Convention::Windows]);
        let (wanted, choice) = (interpret(&module, &contents), dice.bits() as usize);
        // Now and then it is code that cannot run here, which the checker can still follow.
        let isa = if here.is_empty() || !is_emulated() && seed % 8 == 7 {
            ISAS[choice % 4]
        } else {
            here[choice % here.len()]
        };
        let compiled = compile(&module, machine(isa, convention));
        if !runs_here(isa) {
            continue;
        }
        let got = run(&link(&module, &compiled, 0), convention, &contents);
        let differs = |wanted: &[u8], got: &[u8]| {
            let at = wanted.iter().zip(got).position(|(a, b)| a != b)?;
            let [wanted, got] = [wanted, got].map(|bytes| &bytes[at..bytes.len().min(at + 8)]);
            Some(format!("byte {at} starts {got:02x?}, not {wanted:02x?}"))
        };
        let differences = (got.0, differs(&wanted.1, &got.1), differs(&wanted.2, &got.2));
        assert_eq!(
            differences,
            (wanted.0, None, None),
            "seed {seed}, {isa}, {convention:?}\n{module}\n{}",
            compiled[0].1
        );
    }
}

/// A line's offset, the registers that it names, and the address that it jumps to or reads.
fn essence(line: &str) -> Option<(String, Vec<String>)> {
    let (offset, text) = line.split_once(':')?;
    let text = text.split(';').next()?.trim();
    let mut words =
        text.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mnemonic = words.by_ref().find(|word| !["vex", "evex"].contains(word))?;
    if u64::from_str_radix(offset.trim(), 16).is_err()
        || mnemonic == "nop"
        || text.contains("ax,ax") && mnemonic == "xchg"
    {
        return None;
    }
    let is_register = |word: &&str| {
        word.contains("mm") && !word.ends_with("word")
            || word.len() <= 4 && word.starts_with(['r', 'e', 'k']) && *word != "rip"
    };
    let mut found: Vec<String> = words.filter(is_register).map(str::to_owned).collect();
    // One of them prints `imul a, a, 3` as `imul a, 3`.
    found.dedup_by(|a, b| a == b && mnemonic == "imul");
    let address = text
        .split_once("# ")
        .or(text.split_once("[0x"))
        .or(text.split_once(' ').filter(|_| mnemonic.starts_with('j')));
    if let Some((_, address)) = address.filter(|_| mnemonic != "lea") {
        let digits = address.trim().trim_start_matches("0x").split(']').next()?;
        found.push(digits.to_owned());
    }
    Some((offset.trim().to_owned(), found))
}

/// The table's own test covers single instructions. This covers their places and what they refer to.
#[test]
fn listings_agree_with_the_disassembler() {
    for seed in 0..8 {
        let module = module(&mut Dice(seed));
        for (code, listing) in
            compile(&module, machine(ISAS[seed as usize % 4], Convention::SystemV))
        {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &code.bytes).unwrap();
            let flags =
                ["-D", "-b", "binary", "-m", "i386:x86-64", "-M", "intel", "--no-show-raw-insn"];
            let output = Command::new("objdump").args(flags).arg(file.path()).output().unwrap();
            let text = String::from_utf8(output.stdout).unwrap();
            let mut theirs = text.lines().filter_map(essence);
            for line in listing.lines() {
                assert_eq!(Some(essence(line).unwrap()), theirs.next(), "seed {seed}: {line}");
            }
        }
    }
}
