//! An object's exported functions, as kernel IR around the functions of [`abi`].

use std::mem::offset_of;

use tensorkiln_ir::Program;
use tensorkiln_ir::abi::{self, Host};
use tensorkiln_ir::kernel::CompareOp::{self, Eq, Lt, LtUnsigned, Ne};
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, Callee, Conversion, Function, Inst, Lane, Type, Var,
};
use tensorkiln_ir::params::{self, Header};

use super::params::Layout;

/// What follows the prefix in each exported name.
pub(super) const EXPORTS: [&str; 7] = [
    abi::ARENA_BYTES,
    abi::WORKER_BYTES,
    abi::OUTPUT_BYTES,
    abi::OUTPUT_SHAPE,
    "run",
    "error",
    "supported",
];

/// Local data: the program's hash, and params if they are embedded.
pub(super) const PROGRAM_HASH: &str = "program_hash";
pub(super) const EMBEDDED_PARAMS: &str = "embedded_params";
const BLOB_OFFSETS: &str = "blob_offsets";
const MESSAGES: &str = "messages";
const MESSAGE_OFFSETS: &str = "message_offsets";

/// Why `NAME_run` does not start the program. The status is the negative of the number.
#[derive(Clone, Copy)]
enum Refusal {
    Null = 1,
    ParamsAlignment,
    ParamsShort,
    ParamsMagic,
    ParamsVersion,
    ParamsProgram,
    ArenaAlignment,
    Dims,
}

/// The name in the header and the message of each [`Refusal`].
pub(super) const REFUSALS: [(&str, &str); 8] = [
    ("NULL", "inputs, outputs, dims, params or the arena is NULL"),
    ("PARAMS_ALIGNMENT", "params are not aligned to 64 bytes"),
    ("PARAMS_SHORT", "params are cut short"),
    ("PARAMS_MAGIC", "params are not a params file"),
    ("PARAMS_VERSION", "params have another version of the format"),
    ("PARAMS_PROGRAM", "params were made for another program"),
    ("ARENA_ALIGNMENT", "the arena is not aligned to 64 bytes"),
    ("DIMS", "a size in dims is negative or too large"),
];

/// Adds all exports but `NAME_supported` to the program's module.
pub(super) fn add(program: &mut Program, name: &str, layout: &Layout, embedded: Option<Vec<u8>>) {
    let sizes = program.signature.sizes.len();
    let functions = [
        query::<1>(name, abi::ARENA_BYTES, 0, sizes),
        query::<1>(name, abi::WORKER_BYTES, 0, sizes),
        query::<2>(name, abi::OUTPUT_BYTES, 1, sizes),
        query::<3>(name, abi::OUTPUT_SHAPE, 1, 0),
        run(program, name, layout, embedded.is_some()),
        error(name, program.faults.len()),
    ];
    let refusals = REFUSALS.iter().rev().map(|&(_, message)| message);
    let faults = program.faults.iter().map(String::as_str);
    let (mut messages, mut offsets) = (Vec::new(), Vec::new());
    for message in refusals.chain(["success"]).chain(faults).chain(["unknown status"]) {
        offsets.extend((messages.len() as u64).to_le_bytes());
        messages.extend(message.replace('\0', "\\0").bytes().chain([0]));
    }
    let blob_offsets = layout.blob_offsets.iter().flat_map(|&offset| (offset as u64).to_le_bytes());
    let data = [
        (PROGRAM_HASH, layout.header.program_hash.to_le_bytes().to_vec()),
        (BLOB_OFFSETS, blob_offsets.chain([0]).collect()),
        (MESSAGES, messages),
        (MESSAGE_OFFSETS, offsets),
    ];
    let data = data.into_iter().chain(embedded.map(|params| (EMBEDDED_PARAMS, params)));
    program.module.data.extend(data.map(|(name, bytes)| (name.to_owned(), bytes)));
    program.module.functions.extend(functions);
}

fn data(b: &mut Builder, name: &str) -> Var {
    b.pure(Inst::DataAddress(name.to_owned()), Type::I64)
}

fn word(b: &mut Builder, address: Var, offset: usize) -> Var {
    b.load(Type::I64, Access::at(address, offset as i32))
}

/// Returns `status` if one of the sizes is negative.
fn check_sizes(b: &mut Builder, dims: Var, sizes: usize, status: Var) {
    for size in 0..sizes {
        let value = word(b, dims, 8 * size);
        let negative = b.compare_to(Lt, value, 0);
        b.fail_if(negative, status);
    }
}

/// Exports `inner`, whose argument at `dims` has `sizes` values to check.
fn query<const N: usize>(name: &str, inner: &str, dims: usize, sizes: usize) -> Function {
    let (mut b, arguments) = Builder::new(&format!("{name}_{inner}"), [Type::I64; N]);
    let too_large = b.int(-1);
    check_sizes(&mut b, arguments[dims], sizes, too_large);
    let result = b.call(Callee::Local(inner.to_owned()), &arguments, Type::I64);
    b.finish(Some(result))
}

fn status(b: &mut Builder, refusal: Refusal) -> Var {
    b.constant(Type::I32, -(refusal as i64) as u64)
}

fn refuse_if(b: &mut Builder, (op, value, operand): (CompareOp, Var, i64), refusal: Refusal) {
    let (holds, status) = (b.compare_to(op, value, operand), status(b, refusal));
    b.fail_if(holds, status);
}

fn refuse_misaligned(b: &mut Builder, address: Var, refusal: Refusal) {
    let low = b.immediate(BinaryOp::And, address, abi::ALIGNMENT as i64 - 1);
    refuse_if(b, (Ne, low, 0), refusal);
}

fn run(program: &Program, name: &str, layout: &Layout, embedded: bool) -> Function {
    let (mut builder, [inputs, outputs, dims, mut params, mut bytes, arena, host]) =
        Builder::new(&format!("{name}_run"), [Type::I64; 7]);
    let (b, signature) = (&mut builder, &program.signature);
    if embedded {
        let (absent, own) = (b.compare_to(Eq, params, 0), data(b, EMBEDDED_PARAMS));
        let length = b.int(layout.header.length as i64);
        (params, bytes) = (b.select(absent, own, params), b.select(absent, length, bytes));
    }
    let arrays = [
        (inputs, signature.inputs.len()),
        (outputs, signature.outputs.len()),
        (dims, signature.sizes.len()),
        (params, 1),
    ];
    for (array, _) in arrays.into_iter().filter(|&(_, count)| count > 0) {
        refuse_if(b, (Eq, array, 0), Refusal::Null);
    }
    check_params(b, params, bytes, &layout.header);
    check_arena(b, arena, dims, signature.sizes.len());
    let (blobs, host) = (blob_table(b, params, layout.blob_offsets.len()), whole_host(b, host));
    let arguments = [inputs, outputs, dims, params, blobs, arena, host];
    let status = b.call(Callee::Local(abi::ENTRY.to_owned()), &arguments, Type::I32);
    builder.finish(Some(status))
}

fn check_params(b: &mut Builder, params: Var, bytes: Var, header: &Header) {
    refuse_misaligned(b, params, Refusal::ParamsAlignment);
    refuse_if(b, (LtUnsigned, bytes, abi::PARAMS_HEADER_BYTES as i64), Refusal::ParamsShort);
    for (offset, wanted, refusal) in [
        (0, u64::from_le_bytes(*params::MAGIC), Refusal::ParamsMagic),
        (Header::VERSION_OFFSET, params::VERSION, Refusal::ParamsVersion),
        (Header::PROGRAM_HASH_OFFSET, header.program_hash, Refusal::ParamsProgram),
    ] {
        let found = b.load(Type::I64, Access::at(params, offset));
        refuse_if(b, (Ne, found, wanted as i64), refusal);
    }
    // The file's own length catches any cut. The second test holds even if that is damaged.
    let length = b.load(Type::I64, Access::at(params, Header::LENGTH_OFFSET));
    let (short, status) = (b.compare(LtUnsigned, bytes, length), status(b, Refusal::ParamsShort));
    b.fail_if(short, status);
    refuse_if(b, (LtUnsigned, bytes, header.description_offset as i64), Refusal::ParamsShort);
}

fn check_arena(b: &mut Builder, arena: Var, dims: Var, sizes: usize) {
    let bad_size = status(b, Refusal::Dims);
    check_sizes(b, dims, sizes, bad_size);
    let needed = b.call(Callee::Local(abi::ARENA_BYTES.to_owned()), &[dims], Type::I64);
    refuse_if(b, (Lt, needed, 0), Refusal::Dims);
    let used = b.compare_to(Ne, needed, 0);
    b.when(used, |b| {
        refuse_if(b, (Eq, arena, 0), Refusal::Null);
        refuse_misaligned(b, arena, Refusal::ArenaAlignment);
    });
}

/// The addresses of the blobs, on the stack, since the object has no writable data.
fn blob_table(b: &mut Builder, params: Var, count: usize) -> Var {
    let (table, offsets) = (b.slot(8 * count), data(b, BLOB_OFFSETS));
    let (start, end) = (b.int(0), b.int(8 * count as i64));
    let (each, at, _) = b.open_for(start, end, 8, &[]);
    let (from, to) = (b.add(offsets, at), b.add(table, at));
    let offset = word(b, from, 0);
    let address = b.add(params, offset);
    b.store(Access::at(to, 0), address);
    b.end(each, &[]);
    table
}

/// A [`Host`] with the fields that the caller's `tk_host` has, and zeros for the rest.
fn whole_host(b: &mut Builder, given: Var) -> Var {
    let (host, zero, one) = (b.slot(size_of::<Host>()), b.int(0), b.int(1));
    (0..size_of::<Host>() as i32).step_by(8).for_each(|at| b.store(Access::at(host, at), zero));
    let present = b.compare_to(Ne, given, 0);
    b.when(present, |b| {
        let (size, known) =
            (word(b, given, offset_of!(Host, size)), b.int(offset_of!(Host, mark) as i64));
        let whole_words = b.immediate(BinaryOp::And, size, !7);
        let end = b.min(whole_words, known);
        let (each, at, _) = b.open_for(zero, end, 8, &[]);
        let (from, to) = (b.add(given, at), b.add(host, at));
        let field = word(b, from, 0);
        b.store(Access::at(to, 0), field);
        b.end(each, &[]);
    });
    let (workers, parallel_for) = (offset_of!(Host, workers), offset_of!(Host, parallel_for));
    let (count, function) = (word(b, host, workers), word(b, host, parallel_for));
    let (few, none) = (b.compare_to(Lt, count, 2), b.compare_to(Eq, function, 0));
    let alone = b.or(few, none);
    b.when(alone, |b| {
        b.store(Access::at(host, workers as i32), one);
        b.store(Access::at(host, parallel_for as i32), zero);
    });
    let size = b.int(size_of::<Host>() as i64);
    b.store(Access::at(host, offset_of!(Host, size) as i32), size);
    host
}

fn error(name: &str, faults: usize) -> Function {
    let (mut b, [status]) = Builder::new(&format!("{name}_error"), [Type::I32]);
    let status = b.convert(Conversion::Signed, status, Lane::I64);
    let position = b.plus(status, REFUSALS.len() as i64);
    let unknown = b.int((REFUSALS.len() + 1 + faults) as i64);
    let known = b.compare(LtUnsigned, position, unknown);
    let position = b.select(known, position, unknown);
    let (messages, offsets) = (data(&mut b, MESSAGES), data(&mut b, MESSAGE_OFFSETS));
    let place = b.step(offsets, position, 8);
    let offset = word(&mut b, place, 0);
    let message = b.add(messages, offset);
    b.finish(Some(message))
}
