//! An object's exported functions, as kernel IR around the functions of [`abi`].

use std::mem::offset_of;

use tensorkiln_ir::abi::{self, Host};
use tensorkiln_ir::kernel::CompareOp::{self, Eq, Lt, LtUnsigned, Ne};
use tensorkiln_ir::kernel::{
    Access, BinaryOp, Builder, Callee, ControlFlow, Conversion, Function, Inst, Lane, Type, Var,
};
use tensorkiln_ir::params::{self, Header};
use tensorkiln_ir::{Isa, ObjectPlan, Program};

use super::checksum;
use super::dispatch::{self, NO_VARIANT};
use super::params::Placement;
use super::request::Request;
use super::variants::Variant;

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
    Processor,
    ParamsDamaged,
}

/// The name in the header and the message of each [`Refusal`].
pub(super) const REFUSALS: [(&str, &str); 10] = [
    ("NULL", "inputs, outputs, dims, params or the arena is NULL"),
    ("PARAMS_ALIGNMENT", "params are not aligned to 64 bytes"),
    ("PARAMS_SHORT", "params are cut short"),
    ("PARAMS_MAGIC", "params are not a params file"),
    ("PARAMS_VERSION", "params have another version of the format"),
    ("PARAMS_PROGRAM", "params were made for another program"),
    ("ARENA_ALIGNMENT", "the arena is not aligned to 64 bytes"),
    ("DIMS", "a size in dims is negative or too large"),
    ("PROCESSOR", "this processor lacks the instructions that the model was built for"),
    ("PARAMS_DAMAGED", "params do not match their checksum"),
];

/// What the exported functions are made from.
struct Interface<'a> {
    name: &'a str,
    program: &'a Program,
    variants: &'a [Variant],
    isas: Vec<Isa>,
    placement: &'a Placement,
    is_embedded: bool,
}

/// The whole object: the exports, and each variant's code. `program` is what the variants share.
pub(super) fn plan(
    request: &Request,
    (program, variants): (&Program, Vec<Variant>),
    placement: &Placement,
    embedded: Option<Vec<u8>>,
) -> ObjectPlan {
    let (name, isas) = (request.name, Vec::from_iter(variants.iter().map(|variant| variant.isa)));
    let (baseline, is_embedded) = (isas[0].baseline(), embedded.is_some());
    let interface = Interface { name, program, variants: &variants, isas, placement, is_embedded };
    let functions = vec![
        interface.memory_query(abi::ARENA_BYTES),
        interface.memory_query(abi::WORKER_BYTES),
        interface.output_query::<2>(abi::OUTPUT_BYTES, program.signature.sizes.len()),
        interface.output_query::<3>(abi::OUTPUT_SHAPE, 0),
        interface.run(),
        interface.check_params(),
        interface.supported(),
        error(name, program.faults.len()),
    ];
    let module =
        tensorkiln_ir::kernel::Module { functions, data: tables(program, placement, embedded) };
    let mut plan = ObjectPlan::of(module, baseline, request.machine.triple.clone());
    for function in dispatch::support(&mut plan, &interface.isas) {
        plan.module.functions.push(function);
        plan.isas.push(baseline);
    }
    variants.into_iter().for_each(|variant| variant.add_to(&mut plan));
    plan
}

/// The data that the exports read.
fn tables(
    program: &Program,
    placement: &Placement,
    embedded: Option<Vec<u8>>,
) -> Vec<(String, Vec<u8>)> {
    let refusals = REFUSALS.iter().rev().map(|&(_, message)| message);
    let faults = program.faults.iter().map(String::as_str);
    let (mut messages, mut offsets) = (Vec::new(), Vec::new());
    for message in refusals.chain(["success"]).chain(faults).chain(["unknown status"]) {
        offsets.extend((messages.len() as u64).to_le_bytes());
        messages.extend(message.replace('\0', "\\0").bytes().chain([0]));
    }
    let blob_offsets =
        placement.blob_offsets.iter().flat_map(|&offset| (offset as u64).to_le_bytes());
    let data = [
        (PROGRAM_HASH, placement.header.program_hash.to_le_bytes().to_vec()),
        (BLOB_OFFSETS, blob_offsets.chain([0]).collect()),
        (MESSAGES, messages),
        (MESSAGE_OFFSETS, offsets),
        (checksum::SECRET.0, checksum::SECRET.1.to_vec()),
    ];
    let data = data.into_iter().chain(embedded.map(|params| (EMBEDDED_PARAMS, params)));
    data.map(|(name, bytes)| (name.to_owned(), bytes)).collect()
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

impl Interface<'_> {
    fn export<const N: usize>(&self, suffix: &str) -> (Builder, [Var; N]) {
        Builder::new(&format!("{}_{suffix}", self.name), [Type::I64; N])
    }

    /// The most that any variant asks for, so that the answer holds on every processor.
    fn memory_query(&self, query: &str) -> Function {
        let (mut b, [dims]) = self.export(query);
        let (too_large, mut most) = (b.int(-1), b.int(0));
        check_sizes(&mut b, dims, self.program.signature.sizes.len(), too_large);
        for variant in self.variants {
            let bytes = b.call(Callee::Local(variant.symbol(query)), &[dims], Type::I64);
            let is_too_large = b.compare_to(Lt, bytes, 0);
            b.fail_if(is_too_large, too_large);
            most = b.max(most, bytes);
        }
        b.finish(Some(most))
    }

    /// A query of (output, dims, ..), which first checks so many `sizes`.
    fn output_query<const N: usize>(&self, query: &str, sizes: usize) -> Function {
        let (mut b, arguments) = self.export::<N>(query);
        let too_large = b.int(-1);
        check_sizes(&mut b, arguments[1], sizes, too_large);
        let result = b.call(Callee::Local(self.variants[0].symbol(query)), &arguments, Type::I64);
        b.finish(Some(result))
    }

    fn supported(&self) -> Function {
        let (mut b, []) = self.export("supported");
        let choice = dispatch::choice(&mut b, &self.isas);
        let can_run = b.compare_to(Ne, choice, NO_VARIANT);
        let [no, yes] = [0, 1].map(|answer| b.constant(Type::I32, answer));
        let answer = b.select(can_run, yes, no);
        b.finish(Some(answer))
    }

    /// The chosen variant's function called `name`.
    fn chosen(&self, b: &mut Builder, choice: Var, name: &str) -> Callee {
        if let [only] = self.variants {
            return Callee::Local(only.symbol(name));
        }
        let mut address = b.int(0);
        for (variant, number) in self.variants.iter().zip(1..) {
            let own = b.pure(Inst::FunctionAddress(variant.symbol(name)), Type::I64);
            let is_chosen = b.compare_to(Eq, choice, number);
            address = b.select(is_chosen, own, address);
        }
        Callee::Indirect(address)
    }

    /// The caller's params or else the embedded ones, once their header is found to fit.
    fn params(&self, b: &mut Builder, mut params: Var, mut bytes: Var) -> Var {
        if self.is_embedded {
            let (absent, own) = (b.compare_to(Eq, params, 0), data(b, EMBEDDED_PARAMS));
            let length = b.int(self.placement.header.length as i64);
            (params, bytes) = (b.select(absent, own, params), b.select(absent, length, bytes));
        }
        refuse_if(b, (Eq, params, 0), Refusal::Null);
        check_header(b, params, bytes, &self.placement.header);
        params
    }

    fn check_params(&self) -> Function {
        let (mut builder, [params, bytes]) = self.export("check_params");
        let (b, header_bytes) = (&mut builder, abi::PARAMS_HEADER_BYTES as i64);
        let params = self.params(b, params, bytes);
        let [length, wanted] = [Header::LENGTH_OFFSET, Header::CHECKSUM_OFFSET]
            .map(|offset| b.load(Type::I64, Access::at(params, offset)));
        let least = header_bytes + checksum::MIN_BYTES as i64;
        refuse_if(b, (LtUnsigned, length, least), Refusal::ParamsDamaged);
        let (start, bytes) = (b.plus(params, header_bytes), b.plus(length, -header_bytes));
        let found = checksum::emit(b, start, bytes);
        let (differs, damaged) = (b.compare(Ne, found, wanted), status(b, Refusal::ParamsDamaged));
        let success = b.constant(Type::I32, 0);
        let status = b.select(differs, damaged, success);
        builder.finish(Some(status))
    }

    fn run(&self) -> Function {
        let (mut builder, [inputs, outputs, dims, params, bytes, arena, host]) = self.export("run");
        let (b, signature) = (&mut builder, &self.program.signature);
        let choice = dispatch::choice(b, &self.isas);
        refuse_if(b, (Eq, choice, NO_VARIANT), Refusal::Processor);
        let arrays = [
            (inputs, signature.inputs.len()),
            (outputs, signature.outputs.len()),
            (dims, signature.sizes.len()),
        ];
        for (array, _) in arrays.into_iter().filter(|&(_, count)| count > 0) {
            refuse_if(b, (Eq, array, 0), Refusal::Null);
        }
        let (params, bad_size) = (self.params(b, params, bytes), status(b, Refusal::Dims));
        check_sizes(b, dims, signature.sizes.len(), bad_size);
        let arena_bytes = self.chosen(b, choice, abi::ARENA_BYTES);
        let needed = b.call(arena_bytes, &[dims], Type::I64);
        check_arena(b, arena, needed);
        let blobs = blob_table(b, params, self.placement.blob_offsets.len());
        let (host, entry) = (whole_host(b, host), self.chosen(b, choice, abi::ENTRY));
        let status = b.call(entry, &[inputs, outputs, dims, params, blobs, arena, host], Type::I32);
        builder.finish(Some(status))
    }
}

fn check_header(b: &mut Builder, params: Var, bytes: Var, header: &Header) {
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

fn check_arena(b: &mut Builder, arena: Var, needed: Var) {
    refuse_if(b, (Lt, needed, 0), Refusal::Dims);
    let used = b.compare_to(Ne, needed, 0);
    b.when(used, |b| {
        refuse_if(b, (Eq, arena, 0), Refusal::Null);
        refuse_misaligned(b, arena, Refusal::ArenaAlignment);
    });
}

/// The addresses of the blobs, on the stack, since each call may bring other params.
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
