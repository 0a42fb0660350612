//! Products with block-quantized weights: the kernel that quantizes their rows, the kernel around
//! the block tile, and that tile as kernel IR. `microkernel::blocks` describes the data.

use tensorkiln_ir::encoding::ACTIVATION_BLOCK;
use tensorkiln_ir::kernel::{self, Access, BinaryOp, Builder, CompareOp, Conversion};
use tensorkiln_ir::kernel::{Function, Lane, Type, Var};
use tensorkiln_ir::{DType, Dim, Target};

use super::emitter::{Emitter, Range, Routine, fields, load_fields};
use super::product::direct_output;
use super::sweep::is_multiple;
use crate::fuse::expr::{Element, Memory};
use crate::fuse::kernel::Product;
use crate::microkernel::Lanes;
use crate::microkernel::blocks::{Arguments, Format, MAX_ROWS, PANELS, record};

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
        let (units, size) = (product.k.extent.floor_div(format.blocks()), PANELS * width);
        let (block, group) =
            (self.fresh(m.extent.ceil_div(MAX_ROWS)), self.fresh(n.extent.ceil_div(size)));
        let (rows, columns) = (Range::block(m, &block, MAX_ROWS), Range::block(n, &group, size));
        let scratch = self.reserve(m.extent.minimum(MAX_ROWS) * (4 * size));
        let direct = direct_output(product).filter(|_| is_multiple(&n.extent, size));
        self.tasks(&[block, group.clone()], |e, _| {
            let (sums, stride) = match &direct {
                Some((output, stride)) => {
                    let offset = output.offset.with(m, &rows.start).with(n, &columns.start);
                    (e.address(&Element { offset, ..*output }), stride * 4)
                }
                None => (scratch, Dim::from(4 * size)),
            };
            let (records, panels) = (e.address(&product.a), e.address(&product.b));
            let panel_bytes = &units * format.unit_bytes(width);
            let arguments = fields!(Arguments {
                records: e.at(records, &rows.start * record::BYTES),
                block_stride: e.dim(&m.extent * record::BYTES),
                rows: e.dim(&rows.length),
                b: e.at(panels, Dim::from(&group) * &panel_bytes),
                units: e.dim(&units),
                panel_stride: e.dim(&group.extent * &panel_bytes),
                c: sums,
                c_stride: e.dim(stride),
            });
            e.call(Routine::Blocks(format), &arguments);
            if direct.is_none() {
                let ranges = [rows.clone(), columns.clone()];
                e.epilogue(&product.epilogue, (sums, DType::F32), &ranges, &[size.into()]);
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

pub fn generate(name: &str, target: &Target, format: Format) -> Function {
    let (mut builder, [arguments]) = Builder::new(name, [Type::I64]);
    let f = &mut builder;
    load_fields!(
        f,
        arguments,
        Arguments { records, block_stride, rows, b, units, panel_stride, c, c_stride }
    );
    let width = target.cpu.isa.lanes();
    let (ty, vector_bytes) = (Lane::F32.by(width), 4 * width as i64);
    let [zero, one, panels] = [0, 1, PANELS as i64].map(|number| f.int(number));
    // Aligned by hand, since a sum that straddles two lines is slow to read back.
    let slot = f.slot((PANELS * MAX_ROWS + 1) * 4 * width);
    let slot = f.plus(slot, vector_bytes - 1);
    let sums = f.immediate(BinaryOp::And, slot, -vector_bytes);
    let sum_of = |f: &mut Builder, rows: Var, panel: Var, row: Var| {
        let before = f.mul(panel, rows);
        let first = f.step(sums, before, vector_bytes);
        f.step(first, row, vector_bytes)
    };
    let block = |f: &mut Builder, rows: Var, block: Var, panel: Var| {
        let unit = f.immediate(BinaryOp::Shr, block, format.blocks().ilog2().into());
        let index = if format.blocks() == 1 {
            zero
        } else {
            f.immediate(BinaryOp::And, block, format.blocks() as i64 - 1)
        };
        let (unit, plane) =
            (f.step(b, unit, format.unit_bytes(width) as i64), f.mul(panel, panel_stride));
        let unit = f.add(unit, plane);
        let (small, words) = (
            f.step(unit, index, 2 * width as i64),
            f.step(unit, index, format.block_bytes(width) as i64),
        );
        let (small, words) = (
            f.plus(small, format.small_scales(width) as i64),
            f.plus(words, format.words(width) as i64),
        );
        let decoded = format.decode(&Lanes::new(f, target, width), width, [unit, small, words]);
        let add = |f: &mut Builder, sum: Var, record: Var| {
            let before = f.load(ty, Access::at(sum, 0));
            let after = format.accumulate(&Lanes::new(f, target, width), &decoded, record, before);
            f.store(Access::at(sum, 0), after);
        };
        let (start, distance) = (sum_of(f, rows, panel, zero), f.mul(block, block_stride));
        let first = f.add(records, distance);
        if rows == one {
            return add(f, start, first);
        }
        let end = sum_of(f, rows, panel, rows);
        let (open, sum, record) = f.open_for(start, end, vector_bytes, &[first]);
        add(f, sum, record[0]);
        let next = f.plus(record[0], record::BYTES as i64);
        f.end(open, &[next]);
    };
    let multiply = |f: &mut Builder, rows: Var| {
        let blocks = f.times(units, format.blocks() as i64);
        f.each(zero, blocks, 1, |f, index| {
            f.each(zero, panels, 1, |f, panel| block(f, rows, index, panel))
        });
    };

    let (end, nothing) = (sum_of(f, rows, panels, zero), f.constant(ty, 0));
    f.each(sums, end, vector_bytes, |f, sum| f.store(Access::at(sum, 0), nothing));
    // Without a loop over rows, each decoded step is used at once and none is spilled.
    let one_row = f.compare(CompareOp::Eq, rows, one);
    let mut open = f.open_if(one_row);
    multiply(f, one);
    f.otherwise(&mut open, &[]);
    multiply(f, rows);
    f.end(open, &[]);
    f.each(zero, rows, 1, |f, row| {
        let distance = f.mul(row, c_stride);
        let to = f.add(c, distance);
        for panel in 0..PANELS as i64 {
            let number = f.int(panel);
            let sum = sum_of(f, rows, number, row);
            let total = f.load(ty, Access::at(sum, 0));
            f.store(Access::at(to, (panel * vector_bytes) as i32), total);
        }
    });
    builder.finish(None)
}
