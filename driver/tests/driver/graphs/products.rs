//! Contractions, at sizes around the tile, the panel and each kind of block.

use tensorkiln_driver::{Listing, Options, listing};
use tensorkiln_ir::{Array, DType, Dim, Isa, Result, Scalar, Value};
use tensorkiln_ops::Sliding;

use super::Case;

fn check(body: impl Fn(&mut Case) -> Result<Vec<Value>>) {
    super::check(&body);
    super::check_for_other_processors(&body);
}

const SHAPES: [[usize; 3]; 12] = [
    [1, 48, 64],
    [1, 5, 131],
    [0, 4, 8],
    [3, 0, 9],
    [2, 7, 3],
    [7, 9, 17],
    [8, 1, 24],
    [13, 400, 40],
    [150, 6, 33],
    [11, 20, 290],
    [9, 12, 87],
    [211, 3, 70],
];

#[test]
fn weights_with_bias_and_activation() {
    for [m, k, n] in SHAPES {
        check(|c| {
            let (x, weights) = (c.input(DType::F32, &[m, k], 1)?, c.weights(DType::F32, &[n, k])?);
            let (weights, bias) = (c.b.transpose(weights, 0, 1)?, c.weights(DType::F32, &[n])?);
            let product = c.b.matmul(x, weights)?;
            let sum = c.b.add(product, bias)?;
            Ok(vec![c.b.gelu(sum)?])
        });
    }
}

#[test]
fn many_rows_with_a_residual() {
    check(|c| {
        let (x, weights) = (c.input(DType::F32, &[203, 5], 1)?, c.weights(DType::F32, &[5, 300])?);
        let (product, residual) = (c.b.matmul(x, weights)?, c.input(DType::F32, &[203, 300], 1)?);
        Ok(vec![c.b.add(product, residual)?])
    });
}

/// Smaller ones, as in the other tests, are packed by the interpreter.
#[test]
fn weights_that_a_compiled_recipe_scales_and_packs() {
    super::check(|c| {
        let (x, weights) =
            (c.input(DType::F32, &[2, 230], 1)?, c.weights(DType::F32, &[130, 230])?);
        let scales = c.weights(DType::F32, &[130, 1])?;
        let weights = c.b.mul(weights, scales)?;
        let weights = c.b.transpose(weights, 0, 1)?;
        Ok(vec![c.b.matmul(x, weights)?])
    });
}

#[test]
fn both_sides_given_and_transposed() {
    for [m, k, n] in SHAPES {
        check(|c| {
            let (a, b) = (c.floats(&[2, k, m])?, c.floats(&[2, n, k])?);
            let (a, b) = (c.b.transpose(a, 1, 2)?, c.b.transpose(b, 1, 2)?);
            Ok(vec![c.b.matmul(a, b)?])
        });
    }
}

#[test]
fn bytes_multiply_exactly() {
    let types = [(DType::U8, DType::I8), (DType::I8, DType::I8), (DType::U8, DType::U8)];
    for ([m, k, n], (left, right)) in SHAPES.into_iter().zip(types.into_iter().cycle()) {
        check(|c| {
            let (x, weights, given) = (
                c.input(left, &[m, k], 1)?,
                c.weights(right, &[k, n])?,
                c.input(right, &[k, n], 0)?,
            );
            Ok(vec![c.b.matmul_as(x, weights, DType::I32)?, c.b.matmul_as(x, given, DType::I32)?])
        });
    }
}

/// Weights within 64 take an instruction that saturates just beyond that.
#[test]
fn the_largest_bytes_multiply_exactly_by_small_weights() {
    for (weight, left) in [(64, DType::U8), (-64, DType::I8), (65, DType::U8), (-65, DType::U8)] {
        check(|c| {
            let x = c.given(Array::from_fn(left, vec![7, 37], |_| Scalar::highest(left)), 1)?;
            let some = |at: usize| if at % 7 == 3 { at as i64 % 11 } else { weight };
            let weights =
                Array::from_fn(DType::I8, vec![37, 70], |at| Scalar::from_i64(DType::I8, some(at)));
            let weights = c.b.constant(weights)?;
            Ok(vec![c.b.matmul_as(x, weights, DType::I32)?])
        });
    }
}

#[test]
fn attention_with_split_heads_and_a_mask() {
    for (tokens, depth) in [(1, 16), (7, 8), (53, 32)] {
        check(|c| {
            let mut heads = || {
                let x = c.input(DType::F32, &[2, tokens, 3, depth], 2)?;
                c.b.transpose(x, 1, 2)
            };
            let (queries, keys, values) = (heads()?, heads()?, heads()?);
            let keys = c.b.transpose(keys, 2, 3)?;
            let (scores, mask) =
                (c.b.matmul(queries, keys)?, c.input(DType::Bool, &[tokens, tokens], 2)?);
            let masked = c.b.select(mask, scores, -1e9)?;
            let weights = c.b.softmax(masked, 3)?;
            let mixed = c.b.matmul(weights, values)?;
            Ok(vec![c.b.transpose(mixed, 1, 2)?])
        });
    }
}

#[test]
fn convolutions_of_every_schedule() {
    // Channels in and out, groups, taps, stride, dilation, padding, and the image.
    let cases: [([usize; 7], &[usize]); 17] = [
        ([40, 3, 1, 5, 1, 1, 2], &[6, 7]),
        ([30, 1, 1, 3, 1, 2, 1], &[19]),
        ([3, 16, 1, 5, 2, 1, 2], &[11, 14]),
        ([20, 24, 1, 1, 2, 1, 0], &[5, 9]),
        ([203, 203, 203, 5, 1, 1, 2], &[3, 9]),
        ([32, 40, 1, 3, 1, 1, 1], &[13, 18]),
        ([33, 17, 1, 3, 1, 1, 0], &[8, 10]),
        ([150, 8, 1, 3, 1, 2, 2], &[4, 5]),
        ([12, 18, 3, 3, 1, 1, 1], &[6, 7]),
        ([43, 43, 43, 3, 1, 1, 1], &[6, 11]),
        ([8, 8, 8, 5, 2, 2, 6], &[7, 30]),
        ([10, 10, 5, 3, 1, 1, 1], &[5, 11]),
        ([52, 52, 13, 3, 2, 1, 1], &[6, 13]),
        ([152, 152, 19, 3, 1, 1, 1], &[3, 7]),
        ([32, 32, 4, 2, 1, 2, 1], &[21]),
        ([16, 16, 16, 4, 1, 1, 2], &[600]),
        ([4, 6, 2, 2, 1, 1, 1], &[3, 4, 5]),
    ];
    for ([inputs, outputs, groups, taps, stride, dilation, padding], image) in cases {
        check(|c| {
            let x = c.input(DType::F32, &[&[2, inputs], image].concat(), 0)?;
            let x = match image {
                [height, _] => {
                    let open = c.input(DType::F32, &[2, *height], 2)?;
                    let shape =
                        [c.b.size(open, 0)?, inputs.into(), c.b.size(open, 1)?, image[1].into()];
                    c.b.coerce(x, &shape)?
                }
                _ => x,
            };
            let filter = c.weights(
                DType::F32,
                &[vec![outputs, inputs / groups], vec![taps; image.len()]].concat(),
            )?;
            let sliding =
                Sliding { stride, dilation, padding: (padding.into(), Dim::from(padding / 2)) };
            let result = c.b.conv(x, filter, &vec![sliding; image.len()], groups)?;
            Ok(vec![c.b.relu(result)?])
        });
    }
}

#[test]
fn a_nan_stays_in_its_group_of_channels() {
    check(|c| {
        let value = |at: usize| if at == 5 * 36 + 14 { f32::NAN } else { at as f32 / 99.0 };
        let x = c.given(Array::from_vec((0..20 * 36).map(value).collect(), &[1, 20, 6, 6])?, 1)?;
        let filter = c.weights(DType::F32, &[20, 4, 3, 3])?;
        Ok(vec![c.b.conv(x, filter, &[Sliding::default(), Sliding::default()], 5)?])
    });
}

#[test]
fn activations_of_short_rows() {
    for [rows, columns] in [[70, 8], [41, 13], [19, 96], [5, 256]] {
        check(|c| {
            let (x, residual) =
                (c.input(DType::F32, &[rows, 6], 1)?, c.input(DType::F32, &[rows, columns], 1)?);
            let weights = c.weights(DType::F32, &[6, columns])?;
            let product = c.b.matmul(x, weights)?;
            let sum = c.b.add(product, residual)?;
            let gated = c.b.silu(sum)?;
            Ok(vec![c.b.silu(gated)?, sum])
        });
    }
}

#[test]
fn a_convolution_of_bytes_is_exact() {
    check(|c| {
        let (x, filter) =
            (c.input(DType::U8, &[1, 5, 8, 9], 1)?, c.weights(DType::I8, &[12, 5, 3, 3])?);
        let sliding = Sliding { padding: (Dim::ONE, Dim::ONE), ..Sliding::default() };
        Ok(vec![c.b.conv_as(x, filter, &[sliding.clone(), sliding], 1, DType::I32)?])
    });
}

#[test]
fn winograd_on_bytes_is_exact() {
    for (types, shape, padding) in [
        ([DType::U8, DType::I8], [1, 47, 11, 12], [(1, 1), (1, 1)]),
        ([DType::I8, DType::U8], [2, 64, 8, 8], [(0, 0), (2, 1)]),
    ] {
        let body = |c: &mut Case| {
            let x = c.input(types[0], &shape, 0)?;
            let filter = c.weights(types[1], &[52, shape[1], 3, 3])?;
            let sliding = padding.map(|(before, after): (usize, usize)| Sliding {
                padding: (before.into(), after.into()),
                ..Sliding::default()
            });
            Ok(vec![c.b.conv_as(x, filter, &sliding, 1, DType::I32)?])
        };
        super::check(body);
        // Every x86 processor can do without a dot product of bytes.
        if cfg!(target_arch = "x86_64") {
            let options = Options { max_isa: Some(Isa::Sse2), ..Options::default() };
            let graph = super::build(false, &body).0;
            let text = listing(&graph, &options, Listing::After("choose_layouts")).unwrap();
            assert!(text.contains("i16[16, "), "{text}");
        }
    }
}
