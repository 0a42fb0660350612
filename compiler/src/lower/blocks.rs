//! Products with block-quantized weights: the kernel that quantizes their rows, the kernel around
//! the block tile, and that tile as kernel IR. `tensorkiln_lanes::blocks` describes the data.

use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::kernel::{self, Access, BinaryOp, Builder, CompareOp, Conversion};
use tensorkiln_ir::kernel::{Function, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim, Target};
use tensorkiln_lanes::blocks::{Arguments, Decoded, Format, MAX_ROWS, PREFETCH_BYTES, record};

use super::emitter::{Emitter, Range, Routine, fields, load_fields};
use super::lanes::{At, Inline};
use super::product::direct_output;
use crate::fuse::expr::{Element, Memory};
use crate::fuse::kernel::Product;

/// The columns of a task: few, so that threads can share even one short row evenly.
const GROUP_COLUMNS: usize = 32;

/// Adding 1.5 * 2^23 rounds a small float to a whole number, which is then its low bits.
const ROUNDER: f32 = 12_582_912.0;

impl Emitter<'_> {
    /// Slot 0 gets the records `[block, row]` of slot 1's rows.
    pub fn records(&mut self, rows: &Dim, blocks: &Dim) -> Dim {
        let row = self.fresh(rows);
        self.tasks(std::slice::from_ref(&row), |e, _| {
            e.repeat(blocks, |e, block| {
                let offsets = [
                    (&block * rows + &row) * record::BYTES,
                    (Dim::from(&row) * blocks + block) * ACTIVATION_BLOCK,
                ];
                let [to, from] = [0, 1].map(|slot| {
                    e.address(&Element {
                        memory: Memory::Slot(slot),
                        offset: offsets[slot].clone(),
                    })
                });
                quantize_block(&mut e.b, from, to);
            });
        })
    }

    pub fn block_product(&mut self, product: &Product, format: Format) -> Dim {
        let (width, (_, m, n)) = (product.width, product.axes());
        let units = product.k.extent.floor_div(format.blocks());
        let (block, group) =
            (self.fresh(m.extent.ceil_div(MAX_ROWS)), self.fresh(n.extent.ceil_div(GROUP_COLUMNS)));
        let (rows, columns) =
            (Range::block(m, &block, MAX_ROWS), Range::block(n, &group, GROUP_COLUMNS));
        let scratch = self.reserve(m.extent.minimum(MAX_ROWS) * (4 * GROUP_COLUMNS));
        let direct = direct_output(product);
        self.tasks(&[block, group.clone()], |e, _| {
            let (sums, stride) = match &direct {
                Some((output, stride)) => {
                    let offset = output.offset.with(m, &rows.start).with(n, &columns.start);
                    (e.address(&Element { offset, ..*output }), stride * 4)
                }
                None => (scratch, Dim::from(4 * GROUP_COLUMNS)),
            };
            let (records, panels) = (e.address(&product.a), e.address(&product.b));
            let group_bytes = &units * (GROUP_COLUMNS / width * format.unit_bytes(width));
            let arguments = fields!(Arguments {
                records: e.at(records, &rows.start * record::BYTES),
                block_stride: e.dim(&m.extent * record::BYTES),
                rows: e.dim(&rows.length),
                b: e.at(panels, Dim::from(&group) * group_bytes),
                units: e.dim(&units),
                panels: e.dim(columns.length.ceil_div(width)),
                c: sums,
                c_stride: e.dim(stride),
            });
            e.call(Routine::Blocks(format), &arguments);
            if direct.is_none() {
                let ranges = [rows.clone(), columns.clone()];
                e.epilogue(&product.epilogue, (sums, DType::F32), &ranges, &[GROUP_COLUMNS.into()]);
            }
        })
    }
}

/// Combines all lanes of an integer vector.
fn across_lanes(b: &mut Builder, op: BinaryOp, mut value: Var) -> Var {
    let mut live = b.ty(value).lanes;
    while live > 1 {
        live /= 2;
        let low = if live >= 4 { b.shuffle(value, value, 0..live) } else { value };
        let high = b.shuffle(value, value, (0..live.max(4)).map(|lane| lane ^ live));
        value = b.binary(op, low, high);
    }
    b.extract(value, 0)
}

fn quantize_block(b: &mut Builder, from: Var, to: Var) {
    const HALF: usize = ACTIVATION_BLOCK / 2;
    let (floats, float) = (Lane::F32.by(HALF), Lane::F32.by(1));
    let halves = [0, 1].map(|half| b.load(floats, Access::at(from, (4 * HALF * half) as i32)));
    // Compared as integers, where a NaN is the greatest and so reaches the scale.
    let [first, second] = halves.map(|half| {
        let bits = b.convert(Conversion::Bits, half, Lane::I32);
        b.immediate(BinaryOp::And, bits, i32::MAX.into())
    });
    let greater = b.max(first, second);
    let peak = across_lanes(b, BinaryOp::Max, greater);
    let (peak, limit) = (b.convert(Conversion::Bits, peak, Lane::F32), b.number(float, 127.0));
    let (scale, least) = (b.div(peak, limit), b.number(float, f32::MIN_POSITIVE.into()));
    let scale = b.max(scale, least);
    let (scales, rounder) = (b.splat(scale, HALF), b.number(floats, ROUNDER.into()));
    let sums = [0, 1].map(|half| {
        let steps = b.div(halves[half], scales);
        let steps = b.add(steps, rounder);
        let steps = b.convert(Conversion::Bits, steps, Lane::I32);
        let steps = b.plus(steps, -i64::from(ROUNDER.to_bits()));
        b.store(
            Access { memory: kernel::Memory::I8, ..Access::at(to, (HALF * half) as i32) },
            steps,
        );
        across_lanes(b, BinaryOp::Add, steps)
    });
    b.store(Access::at(to, record::SCALE as i32), scale);
    let whole = (record::SUM, b.add(sums[0], sums[1]));
    for (offset, sum) in record::HALF_SUMS.into_iter().zip(sums).chain([whole]) {
        let sum = b.convert(Conversion::Signed, sum, Lane::F32);
        let scaled = b.mul(sum, scale);
        b.store(Access::at(to, offset as i32), scaled);
    }
}

/// Told a decoded block, the first row's record for it, and the carried sums; gives the new sums.
type BlockBody<'a> = dyn Fn(&mut Builder, &Decoded<Var>, Var, &[Var]) -> Vec<Var> + 'a;

pub fn generate(name: &str, target: &Target, format: Format) -> Function {
    let (mut builder, [arguments]) = Builder::new(name, [Type::I64]);
    let f = &mut builder;
    load_fields!(
        f,
        arguments,
        Arguments { records, block_stride, rows, b, units, panels, c, c_stride }
    );
    let width = target.cpu.isa.lanes();
    let (ty, vector_bytes, zero) = (Lane::F32.by(width), 4 * width as i64, f.int(0));
    let (unit_bytes, block_bytes) =
        (format.unit_bytes(width) as i64, format.block_bytes(width) as i64);
    let each_block = |f: &mut Builder, panel: Var, sums: &[Var], body: &BlockBody| {
        let block = |f: &mut Builder, index: Var, state: &[Var]| {
            let (unit, first) = (state[0], state[1]);
            let (small, words) =
                (f.step(unit, index, 2 * width as i64), f.step(unit, index, block_bytes));
            let (small, words) = (
                f.plus(small, format.small_scales(width) as i64),
                f.plus(words, format.words(width) as i64),
            );
            for line in 0..=block_bytes / 64 {
                let ahead = f.plus(words, PREFETCH_BYTES as i64 + 64 * line);
                f.prefetch(ahead);
            }
            let decoded =
                format.decode(&Inline::new(f, target, width), width, &[unit, small, words].map(At));
            let sums = body(f, &decoded, first, &state[2..]);
            [vec![unit, f.add(first, block_stride)], sums].concat()
        };
        let before = f.mul(panel, units);
        let start = f.step(b, before, unit_bytes);
        let (each_unit, _, state) = f.open_for(zero, units, 1, &[&[start, records], sums].concat());
        let mut state = if format.blocks() == 1 {
            block(f, zero, &state)
        } else {
            let count = f.int(format.blocks() as i64);
            let (open, index, state) = f.open_for(zero, count, 1, &state);
            let state = block(f, index, &state);
            f.end(open, &state)
        };
        state[0] = f.plus(state[0], unit_bytes);
        f.end(each_unit, &state).split_off(2)
    };

    let one_row = f.compare_to(CompareOp::Eq, rows, 1);
    let mut open = f.open_if(one_row);
    f.each(zero, panels, 1, |f, panel| {
        let start = f.constant(ty, 0);
        let sum = each_block(f, panel, &[start], &|f, block, record, sums| {
            vec![format.accumulate(&Inline::new(f, target, width), block, &At(record), sums[0])]
        });
        let to = f.step(c, panel, vector_bytes);
        f.store(Access::at(to, 0), sum[0]);
    });
    f.otherwise(&mut open, &[]);
    // Aligned by hand, since a sum that straddles two lines is slow to read back.
    let slot = f.slot((MAX_ROWS + 1) * 4 * width);
    let slot = f.plus(slot, vector_bytes - 1);
    let sums = f.immediate(BinaryOp::And, slot, -vector_bytes);
    let end = f.step(sums, rows, vector_bytes);
    // Gives each row's sum, and an address that moves by `stride` from row to row.
    let each_row =
        |f: &mut Builder, start: Var, stride: Var, body: &dyn Fn(&mut Builder, Access, Var)| {
            let (open, sum, other) = f.open_for(sums, end, vector_bytes, &[start]);
            body(f, Access::at(sum, 0), other[0]);
            let next = f.add(other[0], stride);
            f.end(open, &[next]);
        };
    f.each(zero, panels, 1, |f, panel| {
        let start = f.constant(ty, 0);
        each_row(f, zero, zero, &|f, sum, _| f.store(sum, start));
        each_block(f, panel, &[], &|f, block, first, _| {
            let stride = f.int(record::BYTES as i64);
            each_row(f, first, stride, &|f, sum, record| {
                let before = f.load(ty, sum);
                let after =
                    format.accumulate(&Inline::new(f, target, width), block, &At(record), before);
                f.store(sum, after);
            });
            Vec::new()
        });
        let corner = f.step(c, panel, vector_bytes);
        each_row(f, corner, c_stride, &|f, sum, to| {
            let total = f.load(ty, sum);
            f.store(Access::at(to, 0), total);
        });
    });
    f.end(open, &[]);
    builder.finish(None)
}
