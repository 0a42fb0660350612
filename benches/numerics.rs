//! The numeric examples beside plain Rust. `benches/peers/numerics.py` puts JAX beside them.
//!
//!     cargo bench --bench numerics

// Each example has a `main`, and the module that it prints with.
#![allow(missing_docs, dead_code, clippy::duplicate_mod)]

#[path = "../examples/kalman.rs"]
mod kalman;
#[path = "../examples/lorenz.rs"]
mod lorenz;
#[path = "../examples/option_price.rs"]
mod option_price;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use tensorkiln::Tensor;

fn numerics(criterion: &mut Criterion) {
    let (inputs, track) = (kalman::inputs().unwrap(), kalman::track());
    let (forward, gradient) = (kalman::forward(), kalman::gradient());
    let mut group = criterion.benchmark_group("kalman");
    group.bench_function("gradient", |b| b.iter(|| gradient.call(&inputs).unwrap()));
    group.bench_function("forward", |b| b.iter(|| forward.call(&inputs).unwrap()));
    group.bench_function("plain", |b| b.iter(|| kalman::plain(&track)));
    group.finish();

    let (starts, compiled) = (lorenz::starts(), lorenz::compiled());
    let input = Tensor::from_vec(starts.concat(), &[starts.len(), 3]).unwrap();
    let mut group = criterion.benchmark_group("lorenz");
    group.bench_function("compiled", |b| b.iter(|| compiled.call(&input).unwrap()));
    group.bench_function("plain", |b| b.iter(|| lorenz::plain(&starts)));
    group.finish();

    let (market, compiled) = (option_price::MARKET, option_price::compiled());
    let inputs = (Tensor::from(market), Tensor::scalar(1u64));
    let mut group = criterion.benchmark_group("option_price");
    group.bench_function("compiled", |b| b.iter(|| compiled.call(&inputs).unwrap()));
    group.bench_function("plain", |b| b.iter(|| option_price::plain(black_box(market), 1)));
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20);
    targets = numerics
}
criterion_main!(benches);
