//! The params file's checksum as kernel IR: 64-bit XXH3, with seed 0, of a long input.

use tensorkiln_ir::kernel::BinaryOp::{And, Mul, Shl, ShrUnsigned};
use tensorkiln_ir::kernel::{Access, Builder, CompareOp, Inst, Type, Var};

/// XXH3 hashes a shorter input in other ways, so a params file has at least this after its header.
pub(super) const MIN_BYTES: usize = 241;

/// The name and the contents of the data that [`emit`] reads.
pub(super) const SECRET: (&str, [u8; 192]) =
    ("_xxh3_secret", xxhash_rust::const_xxh3::const_custom_default_secret(0));

const PRIME32: [u64; 3] = [0x9e37_79b1, 0x85eb_ca77, 0xc2b2_ae3d];
const PRIME64: [u64; 5] = [
    0x9e37_79b1_85eb_ca87,
    0xc2b2_ae3d_27d4_eb4f,
    0x1656_67b1_9e37_79f9,
    0x85eb_ca77_c2b2_ae63,
    0x27d4_eb2f_1656_67c5,
];
const AVALANCHE: u64 = 0x1656_6791_9e37_79f9;

/// Where in the secret the keys of each step start.
const SCRAMBLE_KEYS: i64 = 128;
const LAST_STRIPE_KEYS: i64 = 121;
const MERGE_KEYS: i64 = 11;

/// The hash of `bytes` at `start`, which must be at least [`MIN_BYTES`].
///
/// ```text
/// for stripe in the 64-byte stripes before the last byte:
///     accumulate(stripe); after every 16th, scramble
/// accumulate(the last 64 bytes), and merge the eight accumulators
/// ```
pub(super) fn emit(b: &mut Builder, start: Var, bytes: Var) -> Var {
    let secret = b.pure(Inst::DataAddress(SECRET.0.to_owned()), Type::I64);
    let ([a0, a1, a2], [b0, b1, b2, b3, b4]) = (PRIME32, PRIME64);
    let initial = [a2, b0, b1, b2, b3, a1, b4, a0].map(|prime| b.int(prime as i64));
    let (zero, last_byte) = (b.int(0), b.plus(bytes, -1));
    let stripes = b.immediate(ShrUnsigned, last_byte, 6);
    let (each, stripe, accumulators) = b.open_for(zero, stripes, 1, &initial);
    let in_block = b.immediate(And, stripe, 15);
    let (input, keys) = (b.step(start, stripe, 64), b.step(secret, in_block, 8));
    let accumulators = accumulate(b, accumulators, input, keys);
    let ends_block = b.compare_to(CompareOp::Eq, in_block, 15);
    let mut branch = b.open_if(ends_block);
    let keys = b.plus(secret, SCRAMBLE_KEYS);
    let scrambled = Vec::from_iter(accumulators.iter().enumerate().map(|(lane, &value)| {
        let (mixed, key) = (xor_shift(b, value, 47), word(b, keys, lane));
        let keyed = b.xor(mixed, key);
        b.immediate(Mul, keyed, a0 as i64)
    }));
    b.otherwise(&mut branch, &scrambled);
    let accumulators = b.end(branch, &accumulators);
    let accumulators = b.end(each, &accumulators);

    let end = b.add(start, bytes);
    let (input, keys) = (b.plus(end, -64), b.plus(secret, LAST_STRIPE_KEYS));
    let accumulators = accumulate(b, accumulators, input, keys);
    let (mut hash, keys) = (b.immediate(Mul, bytes, b0 as i64), b.plus(secret, MERGE_KEYS));
    for pair in 0..4 {
        let factors = [2 * pair, 2 * pair + 1].map(|lane| {
            let key = word(b, keys, lane);
            b.xor(accumulators[lane], key)
        });
        let folded = folded_product(b, factors);
        hash = b.add(hash, folded);
    }
    let hash = xor_shift(b, hash, 37);
    let hash = b.immediate(Mul, hash, AVALANCHE as i64);
    xor_shift(b, hash, 32)
}

fn word(b: &mut Builder, address: Var, lane: usize) -> Var {
    b.load(Type::I64, Access::at(address, 8 * lane as i32))
}

fn xor_shift(b: &mut Builder, value: Var, bits: i64) -> Var {
    let shifted = b.immediate(ShrUnsigned, value, bits);
    b.xor(value, shifted)
}

/// The low and the high 32 bits.
fn halves(b: &mut Builder, value: Var) -> [Var; 2] {
    [b.immediate(And, value, 0xffff_ffff), b.immediate(ShrUnsigned, value, 32)]
}

fn accumulate(b: &mut Builder, mut accumulators: Vec<Var>, input: Var, keys: Var) -> Vec<Var> {
    for lane in 0..8 {
        let (value, key) = (word(b, input, lane), word(b, keys, lane));
        let keyed = b.xor(value, key);
        let [low, high] = halves(b, keyed);
        let product = b.mul(low, high);
        accumulators[lane ^ 1] = b.add(accumulators[lane ^ 1], value);
        accumulators[lane] = b.add(accumulators[lane], product);
    }
    accumulators
}

/// The two words of the 128-bit product, joined by exclusive or.
fn folded_product(b: &mut Builder, factors: [Var; 2]) -> Var {
    let [[x_low, x_high], [y_low, y_high]] = factors.map(|factor| halves(b, factor));
    let [lowest, cross, other_cross, highest] =
        [(x_low, y_low), (x_high, y_low), (x_low, y_high), (x_high, y_high)]
            .map(|(x, y)| b.mul(x, y));
    let ([bottom, carry], [cross_low, cross_high]) = (halves(b, lowest), halves(b, cross));
    let middle = [cross_low, other_cross].into_iter().fold(carry, |sum, term| b.add(sum, term));
    let (middle_high, middle_low) =
        (b.immediate(ShrUnsigned, middle, 32), b.immediate(Shl, middle, 32));
    let high = [cross_high, middle_high].into_iter().fold(highest, |sum, term| b.add(sum, term));
    let low = b.or(middle_low, bottom);
    b.xor(high, low)
}

#[test]
#[allow(unsafe_code)]
fn it_is_the_hash_of_the_format_at_every_length() {
    let (mut b, [start, bytes]) = Builder::new("hash", [Type::I64; 2]);
    let hash = emit(&mut b, start, bytes);
    let (functions, data) = (vec![b.finish(Some(hash))], vec![(SECRET.0.into(), SECRET.1.into())]);
    let baseline = tensorkiln_runtime::host_cpu(None).unwrap().isa.baseline();
    let module = tensorkiln_ir::kernel::Module { functions, data };
    let code = crate::backend::Backend::default().load(&module, baseline).unwrap();
    // SAFETY: that is the function's signature.
    let hash: extern "C" fn(*const u8, usize) -> u64 =
        unsafe { std::mem::transmute(code.address("hash").unwrap()) };
    let input = Vec::from_iter((0..3300_u32).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 24) as u8));
    for length in MIN_BYTES..input.len() {
        assert_eq!(hash(input.as_ptr(), length), xxhash_rust::xxh3::xxh3_64(&input[..length]));
    }
}
