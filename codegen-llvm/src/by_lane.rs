//! On aarch64, a tile multiplies by a lane of the register that it has loaded a word into.
//!
//! Left alone, LLVM loads such a word into every lane, which takes a slot of the vector units on
//! Neoverse cores. It also loads many words ahead, and then spills accumulators. So these products
//! are inline assembly, which keeps its place among the loads.

use cranelift_entity::{EntitySet, SecondaryMap};
use tensorkiln_ir::Isa;
use tensorkiln_ir::kernel::{Dot, Function, Inst, Statement, Var};

use crate::translate::{Operand, Translator};

/// For each splat of a loaded word that fills one register, that word.
pub(crate) fn splatted_words(function: &Function, isa: Isa) -> SecondaryMap<Var, Option<Var>> {
    let (mut loads, mut words) = (EntitySet::new(), SecondaryMap::new());
    let mut visit = |statement: &Statement| match *statement {
        Statement::Let(var, Inst::Load(_)) => _ = loads.insert(var),
        Statement::Let(var, Inst::Splat(word)) if loads.contains(word) => {
            let ty = function.types[var];
            words[var] = ((ty.lanes, ty.lane.bits()) == (4, 32)).then_some(word);
        }
        _ => {}
    };
    if isa.is_arm() {
        function.body.walk(&mut visit);
    }
    words
}

impl Translator<'_> {
    /// `inst`, if it is a product by such a splat and the processor has that instruction.
    pub(crate) fn product_by_lane(&mut self, inst: &Inst) -> Option<Operand> {
        let (text, [sum, splat, vector]) = match *inst {
            Inst::Fma(a, b, sum) => ("fmla $0.4s, $2.4s, $3.s[0]", [sum, a, b]),
            Inst::Dot(Dot::I8, sum, a, b) if self.isa.includes(Isa::NeonDot) => {
                ("sdot $0.4s, $2.16b, $3.4b[0]", [sum, a, b])
            }
            Inst::Dot(Dot::U8I8, sum, a, b) if self.isa.includes(Isa::NeonI8mm) => {
                ("sudot $0.4s, $2.16b, $3.4b[0]", [sum, a, b])
            }
            _ => return None,
        };
        let [sum, vector, word] =
            [sum, vector, self.splatted_words[splat]?].map(|var| self.get(var));
        let word = self.cast("bitcast", &word, "float");
        let call = format!("asm sideeffect \"{text}\", \"=w,0,w,w\"({sum}, {vector}, {word})");
        Some(self.emit(&sum.ty, format!("call {} {call}", sum.ty)))
    }
}
