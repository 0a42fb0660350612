//! Dot products of small integers, and tables of them, one register at a time.

use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::Dot;

use crate::translate::{Operand, Translator, vector};

impl Translator<'_> {
    pub(crate) fn dot(&mut self, dot: Dot, lanes: usize, operands: [Operand; 3]) -> Operand {
        self.by_registers(lanes, operands, |this, width, parts| {
            if dot == Dot::U8I8Halves {
                this.dot_halves(width, parts)
            } else if this.isa.is_arm() {
                this.arm_dot(dot, parts)
            } else {
                this.x86_dot(dot, width, parts)
            }
        })
    }

    pub(crate) fn look_up(&mut self, lanes: usize, bytes: Operand, table: [u8; 16]) -> Operand {
        self.by_registers(lanes, [bytes], |this, width, [words]| {
            let ty = vector(4 * width, "i8");
            let splat = |byte: u8| Operand::new(&ty, format!("splat (i8 {})", byte as i8));
            let bytes = this.cast("bitcast", &words, &ty);
            let places = this.apply("and", &bytes, &splat(15));
            let name = match width {
                _ if this.isa.is_arm() => Some("aarch64.neon.tbl1.v16i8"),
                _ if this.isa == Isa::Sse2 => None,
                4 => Some("x86.ssse3.pshuf.b.128"),
                8 => Some("x86.avx2.pshuf.b"),
                _ => Some("x86.avx512.pshuf.b.512"),
            };
            let entries = if let Some(name) = name {
                let entries = (0..4 * width).map(|at| format!("i8 {}", table[at % 16] as i8));
                let table = Operand::new(&ty, format!("<{}>", Vec::from_iter(entries).join(", ")));
                this.intrinsic(&ty, name, &[&table, &places])
            } else {
                (0..).zip(table).fold(splat(0), |so_far, (place, entry)| {
                    let test = format!("icmp eq {places}, {}", splat(place).name);
                    let is_there = this.emit(vector(4 * width, "i1"), format_args!("{test}"));
                    this.emit(&ty, format_args!("select {is_there}, {}, {so_far}", splat(entry)))
                })
            };
            this.cast("bitcast", &entries, &words.ty)
        })
    }

    /// Joins what `each` makes of the registers of vectors of `i32`. It is told their lanes.
    fn by_registers<const N: usize>(
        &mut self,
        lanes: usize,
        operands: [Operand; N],
        each: impl Fn(&mut Self, usize, [Operand; N]) -> Operand,
    ) -> Operand {
        let width = self.isa.lanes().min(1 << lanes.trailing_zeros());
        let mut result = operands[0].clone();
        for first in (0..lanes).step_by(width) {
            let own = first..first + width;
            let parts =
                operands.each_ref().map(|whole| self.shuffle("i32", [whole, whole], own.clone()));
            let part = each(self, width, parts);
            let spread = self.shuffle("i32", [&part, &part], (0..lanes).map(|lane| lane % width));
            let picks =
                (0..lanes).map(|lane| if own.contains(&lane) { lanes + lane } else { lane });
            result = self.shuffle("i32", [&result, &spread], picks);
        }
        result
    }

    fn dot_halves(&mut self, width: usize, [sum, a, b]: [Operand; 3]) -> Operand {
        let halves = vector(2 * width, "i16");
        let [a, b] = [a, b].map(|factor| self.cast("bitcast", &factor, &vector(4 * width, "i8")));
        let pairs = if self.isa.is_arm() || self.isa == Isa::Sse2 {
            let [even, odd] = [0, 1].map(|first| {
                let [a, b] = [(&a, "zext"), (&b, "sext")].map(|(bytes, extension)| {
                    let picked = self.shuffle("i8", [bytes, bytes], (first..4 * width).step_by(2));
                    self.cast(extension, &picked, &halves)
                });
                self.apply("mul", &a, &b)
            });
            self.intrinsic(&halves, &format!("sadd.sat.v{}i16", 2 * width), &[&even, &odd])
        } else {
            let name = match width {
                4 => "x86.ssse3.pmadd.ub.sw.128",
                8 => "x86.avx2.pmadd.ub.sw",
                _ => "x86.avx512.pmaddubs.w.512",
            };
            self.intrinsic(&halves, name, &[&a, &b])
        };
        let before = self.cast("bitcast", &sum, &halves);
        let after = self.apply("add", &before, &pairs);
        self.cast("bitcast", &after, &sum.ty)
    }

    fn x86_dot(&mut self, dot: Dot, width: usize, [sum, a, b]: [Operand; 3]) -> Operand {
        let (halves, bytes) = (vector(2 * width, "i16"), vector(4 * width, "i8"));
        if self.isa.has_vnni() {
            let (name, ty) =
                if dot == Dot::I16 { ("vpdpwssd", &halves) } else { ("vpdpbusd", &bytes) };
            let name = format!("x86.avx512.{name}.{}", 32 * width);
            let [a, b] = [a, b].map(|factor| self.cast("bitcast", &factor, ty));
            return match dot {
                Dot::I8 => self.biased_dot(&name, [sum, a, b]),
                _ => self.intrinsic(&sum.ty, &name, &[&sum, &a, &b]),
            };
        }
        let name = match width {
            4 => "x86.sse2.pmadd.wd",
            8 => "x86.avx2.pmadd.wd",
            _ => "x86.avx512.pmaddw.d.512",
        };
        // `pmaddubsw` saturates, so the even and the odd bytes are widened in place.
        let [a, b] = [(a, dot == Dot::I8), (b, true)].map(|(factor, signed)| {
            let factor = self.cast("bitcast", &factor, &halves);
            if dot == Dot::I16 {
                return vec![factor];
            }
            let eight = Operand::new(&halves, "splat (i16 8)");
            let raised = self.apply("shl", &factor, &eight);
            [raised, factor]
                .map(|pairs| self.apply(if signed { "ashr" } else { "lshr" }, &pairs, &eight))
                .to_vec()
        });
        a.iter().zip(&b).fold(sum, |sum, (a, b)| {
            let products = self.intrinsic(&sum.ty, name, &[a, b]);
            self.apply("add", &sum, &products)
        })
    }

    /// A dot product by an instruction that reads `a` with the other signedness. Flipping a byte's
    /// top bit moves it by 128, which is also how the instruction reads that bit alone.
    fn biased_dot(&mut self, name: &str, [sum, a, b]: [Operand; 3]) -> Operand {
        let top = Operand::new(&a.ty, "splat (i8 -128)");
        let flipped = self.apply("xor", &a, &top);
        let biased = self.intrinsic(&sum.ty, name, &[&sum, &flipped, &b]);
        let bias =
            self.intrinsic(&sum.ty, name, &[&Operand::new(&sum.ty, "zeroinitializer"), &top, &b]);
        self.apply("sub", &biased, &bias)
    }

    fn arm_dot(&mut self, dot: Dot, [sum, a, b]: [Operand; 3]) -> Operand {
        const SDOT: &str = "aarch64.neon.sdot.v4i32.v16i8";
        const USDOT: &str = "aarch64.neon.usdot.v4i32.v16i8";
        let (count, narrow, wide) =
            if dot == Dot::I16 { (8, "i16", "i32") } else { (16, "i8", "i16") };
        let [a, b] = [a, b].map(|factor| self.cast("bitcast", &factor, &vector(count, narrow)));
        match (dot, self.isa) {
            (Dot::I8, Isa::NeonDot | Isa::NeonI8mm) => {
                return self.intrinsic(&sum.ty, SDOT, &[&sum, &a, &b]);
            }
            (Dot::U8I8, Isa::NeonI8mm) => return self.intrinsic(&sum.ty, USDOT, &[&sum, &a, &b]),
            (Dot::U8I8, Isa::NeonDot) => return self.biased_dot(SDOT, [sum, a, b]),
            _ => {}
        }
        let a = self.cast(if dot == Dot::U8I8 { "zext" } else { "sext" }, &a, &vector(count, wide));
        let b = self.cast("sext", &b, &vector(count, wide));
        let products = self.apply("mul", &a, &b);
        let [low, high] = [0..count / 2, count / 2..count].map(|lanes| {
            let half = self.shuffle(wide, [&products, &products], lanes);
            match dot {
                Dot::I16 => half,
                _ => self.intrinsic(&sum.ty, "aarch64.neon.saddlp.v4i32.v8i16", &[&half]),
            }
        });
        let products = self.intrinsic(&sum.ty, "aarch64.neon.addp.v4i32", &[&low, &high]);
        self.apply("add", &sum, &products)
    }
}
