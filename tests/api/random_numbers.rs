//! Random numbers by key: their distributions, and that a key always gives the same bits.

use tensorkiln::*;

use crate::failure;
use crate::transforms::numbers;

const DRAWS: usize = 100_000;

fn key() -> Tensor {
    Tensor::scalar(2026u64)
}

/// Requires that the share of `draws` below each limit is within five standard errors of what it should be.
#[track_caller]
fn assert_shares(draws: &Tensor, shares: &[(f64, f64)]) {
    let draws = numbers(&draws.cast(DType::F64));
    for &(limit, wanted) in shares {
        let share = draws.iter().filter(|&&x| x < limit).count() as f64 / draws.len() as f64;
        let error = (wanted * (1.0 - wanted) / draws.len() as f64).sqrt();
        assert!((share - wanted).abs() <= 5.0 * error, "{share} are below {limit}, not {wanted}");
    }
}

#[test]
fn draws_have_their_distributions() {
    for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
        assert_shares(
            &Tensor::random_uniform([DRAWS], dtype, &key()),
            &[(0.0, 0.0), (0.25, 0.25), (1.0, 1.0)],
        );
        let normal = [
            (-9.0, 0.0),
            (-3.0, 0.00135),
            (-1.0, 0.158655),
            (0.0, 0.5),
            (2.0, 0.97725),
            (9.0, 1.0),
        ];
        assert_shares(&Tensor::random_normal([DRAWS], dtype, &key()), &normal);
    }
    assert_shares(
        &Tensor::random_integers([DRAWS], -2..3, &key()),
        &[(-2.0, 0.0), (0.0, 0.4), (2.0, 0.8), (3.0, 1.0)],
    );
    // With one word for each, a third of these would be multiples of 3 twice as often as they should.
    let large = Tensor::random_integers([DRAWS], 0..3i64 << 60, &key());
    assert_shares(&large, &[(0.0, 0.0), (2f64.powi(60), 1.0 / 3.0)]);
    assert_shares(&(large % 3), &[(1.0, 1.0 / 3.0)]);
    let logits = Tensor::from([1.0f32, 0.0, 3.0, 6.0]).log().broadcast_to([DRAWS, 4]);
    assert_shares(
        &Tensor::random_categorical(&logits, &key()),
        &[(1.0, 0.1), (2.0, 0.1), (3.0, 0.4), (4.0, 1.0)],
    );
}

#[test]
fn neighbouring_keys_and_positions_are_unrelated() {
    let draw = |key: &Tensor| Tensor::random_normal([2], DType::F64, key);
    for keys in [Tensor::arange(DRAWS), key().split_key(DRAWS)] {
        let pairs = vmap(&keys, draw);
        assert_shares(&pairs.prod(1), &[(0.0, 0.5)]);
        assert_shares(
            &(pairs.slice(0, 1..) - pairs.slice(0, ..-1)).at(1, 0),
            &[(2f64.sqrt(), 0.841345)],
        );
    }
    let third = key().fold_key(&Tensor::scalar(2u8));
    assert_eq!(third.item::<u64>().unwrap(), key().split_key(3).to_vec::<u64>().unwrap()[2]);
}

fn mix(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// Users rely on a key's numbers, so the method is written out again here.
#[test]
fn a_key_gives_the_documented_numbers() {
    const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;
    let word = |stream: u64, at: u64| {
        mix(mix(GAMMA.wrapping_mul(stream).wrapping_add(2026)).wrapping_add(GAMMA.wrapping_mul(at)))
    };
    let fraction = |word: u64| (word >> 12) as f64 / 2f64.powi(52);
    let (uniform, normal) = (
        Tensor::random_uniform([10, 100], DType::F64, &key()),
        Tensor::random_normal([1000], DType::F64, &key()),
    );
    let (uniform, normal, keys) =
        (numbers(&uniform), numbers(&normal), key().split_key(1000).to_vec::<u64>().unwrap());
    for at in 0..1000 {
        assert_eq!((keys[at], uniform[at]), (word(1, at as u64), fraction(word(2, at as u64))));
        let bits = word(3, at as u64);
        let radius = (-2.0 * (fraction(bits) + f64::EPSILON).ln()).sqrt();
        let wanted = radius * (std::f64::consts::PI * (fraction(bits.rotate_left(32)) - 0.5)).sin();
        assert!((normal[at] - wanted).abs() < 1e-14, "{} is not {wanted}", normal[at]);
    }
}

#[test]
fn the_bits_are_the_same_however_they_are_computed() {
    let draws = |count: usize, key: &Tensor| {
        let normal = [DType::F32, DType::F64]
            .map(|dtype| Tensor::random_normal([count], dtype, key).cast(DType::F64));
        let chosen = Tensor::random_categorical(&Tensor::zeros([count, 3], DType::F32), key)
            .cast(DType::F64);
        Tensor::stack([&normal[0], &normal[1], &chosen], 1)
    };
    let wanted = numbers(&draws(50_000, &key()));
    let mut all = vec![
        Options::new().threads(1),
        Options::new().threads(3),
        Options::new().backend(Backend::Cranelift128),
    ];
    all.extend(cfg!(feature = "llvm").then(|| Options::new().backend(Backend::Llvm)));
    all.extend(cfg!(target_arch = "x86_64").then(|| Options::new().max_isa("sse2")));
    for options in all {
        assert!(
            numbers(
                &jit_with(move |key: &Tensor| draws(50_000, key), options).call(&key()).unwrap()
            ) == wanted
        );
    }
    let folded = jit(move |(): &()| draws(20, &key())).call(&()).unwrap();
    let in_a_step = scan(&(), &key().unsqueeze(0), |(), key| ((), draws(20, key))).1;
    assert!(numbers(&folded) == wanted[..60] && numbers(&in_a_step) == wanted[..60]);
}

#[test]
fn wrong_arguments_are_named() {
    let cases = [
        (
            Tensor::random_normal([2], DType::F32, &key().split_key(2)),
            "a key is an integer tensor of no axes, not u64[2]",
        ),
        (Tensor::random_normal([2], DType::F32, &Tensor::scalar(1.0f32)), "a key is an integer"),
        (Tensor::random_uniform([2], DType::I32, &key()), "i32 is no float type"),
        (Tensor::random_integers([2], 3..3, &key()), "the range 3..3 is empty"),
        (Tensor::random_categorical(&Tensor::zeros([2, 0], DType::F32), &key()), "an empty axis"),
    ];
    for (tensor, cause) in cases {
        let message = failure(tensor.view());
        assert!(message.contains(cause), "{message}");
    }
}
