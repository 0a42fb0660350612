//! Objects with code for several instruction sets over one copy of the weights.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::fs;

use tensorkiln_compiler::{Hooks, Layout, compile};
use tensorkiln_driver::aot::{self, Machine};
use tensorkiln_driver::runtime::{Settings, host_cpu};
use tensorkiln_driver::{Backend, Options, load};
use tensorkiln_ir::graph::interpret;
use tensorkiln_ir::{Array, DType, FileAccess, Graph, Isa, Op, Scalar, Target, TensorType};

use crate::models::*;
use crate::objects::{build, here, portable, run, write};
use crate::{backends, cross_tools};

/// Bytes of 255 times weights of `-most` and `most`, which saturate a careless instruction.
fn bytes_product(most: i64) -> (Graph, [Array; 1]) {
    let weight = |at: usize| Scalar::from_i64(DType::I8, [most, most, -most][at % 40 % 3]);
    let graph = graph(|b| {
        let x = b.input("x", TensorType::new(DType::U8, [7, 64]))?;
        let weights = b.constant(Array::from_fn(DType::I8, vec![64, 40], weight))?;
        let y = b.push(Op::MatMul { accumulator: DType::I32 }, &[x, weights])?;
        b.output("y", y);
        Ok(())
    });
    (graph, [Array::from_fn(DType::U8, vec![7, 64], |_| Scalar::from_i64(DType::U8, 255))])
}

#[test]
fn an_object_has_only_the_variants_that_differ_and_one_copy_of_the_weights() {
    use Isa::*;
    let built =
        |graph: &Graph, machine: &Machine| build(graph, "net", machine, Backend::Cranelift, false);
    let (all, own) = (built(&dense(0), &portable()), built(&dense(0), &here()));
    assert_eq!(all.isas, [Avx512, Avx2, Sse2]);
    assert!(all.params.unwrap().len() < own.params.unwrap().len() + 1024);
    let integers = built(&bytes_product(64).0, &portable());
    assert_eq!(integers.isas, [Avx512Vnni, Avx512, Avx2Vnni, Avx2, Sse2]);
    for (cap, isas) in [(Avx2, &[Avx2, Sse2][..]), (Sse2, &[Sse2])] {
        let capped = Machine::named(Some("x86_64-unknown-linux-gnu"), None, Some(cap)).unwrap();
        assert_eq!(built(&dense(0), &capped).isas, isas);
    }
}

/// Kernel IR lets this processor run what was lowered for any other.
#[test]
fn every_variant_reads_the_shared_layout_exactly() {
    if !host_cpu(None).unwrap().isa.has_fma() {
        return;
    }
    let targets = Vec::from_iter(portable().cpus.into_iter().map(Target::full));
    let layout = Layout::for_all(&Vec::from_iter(targets.iter().map(|target| target.cpu.isa)));
    let cases = [64, 127].map(bytes_product).map(|(graph, inputs)| (graph, inputs.to_vec()));
    for (graph, inputs) in cases.into_iter().chain([(dense(0), dense_inputs(13).to_vec())]) {
        let programs = compile(&graph, &layout, &targets, &Default::default(), Hooks::default());
        for (program, target) in programs.unwrap().into_iter().zip(&targets) {
            // SAFETY: the compiler made it.
            let got = unsafe { load(program, &Options::default()) }.unwrap().call(&inputs).unwrap();
            assert!(
                got[0].bytes()[..] == interpret(&graph, &inputs).unwrap()[0].bytes()[..],
                "{target:?}"
            );
        }
    }
}

#[test]
fn a_portable_object_loads_in_process() {
    let (folder, inputs) = (tempfile::tempdir().unwrap(), dense_inputs(5));
    for backend in backends() {
        write(folder.path(), "net", build(&dense(0), "net", &portable(), backend, false));
        // SAFETY: the object is this test's own.
        let loaded = unsafe {
            aot::load(&folder.path().join("net.o"), FileAccess::Read, Settings::default())
        };
        assert_eq!(contents(&loaded.unwrap().call(&inputs).unwrap()), expected(&dense(0), &inputs));
    }
}

/// Only a variant with fused multiply-add keeps the last bit of this product.
#[test]
fn the_best_variant_runs() {
    if !cross_tools() {
        return;
    }
    let graph = graph(|b| {
        let x = b.input("x", TensorType::new(DType::F32, [6, 2]))?;
        let weights = [[1.0f32; 16], [1.0 + 1.0 / 4096.0; 16]].concat();
        let weights = b.constant(Array::vector(weights).reshape(vec![2, 16])?)?;
        let y = b.matmul(x, weights)?;
        b.output("y", y);
        Ok(())
    });
    let program = r#"#include <stdio.h>
        #include "net.h"
        int main(void) {
          static _Alignas(64) char arena[1 << 16];
          static float x[32] = {-1 - 1.0f / 2048, 1 + 1.0f / 4096}, y[128];
          int32_t status = net_run((const void *[]){x}, (void *[]){y}, NULL, NULL, 0, arena, NULL);
          printf("%d %d %g", net_supported(), status, y[0] * (1 << 24));
        }"#;
    for backend in backends() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), "net", build(&graph, "net", &portable(), backend, true));
        fs::write(folder.path().join("main.c"), program).unwrap();
        run(folder.path(), "cc main.c net.o");
        assert_eq!(run(folder.path(), "qemu-x86_64 -cpu Haswell ./a.out"), "1 0 1");
        assert_eq!(run(folder.path(), "qemu-x86_64 -cpu SandyBridge ./a.out"), "1 0 0");
    }
}
