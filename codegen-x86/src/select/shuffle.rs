//! Shuffles, as words of four bytes gathered from any registers.
//!
//! Cheap forms are tried first: a piece of a register, two pieces joined, and a pattern that
//! repeats every 16 bytes. Anything else is permuted and blended.

use smallvec::SmallVec;
use tensorkiln_ir::kernel::{Lane, Type, Var};

use super::Selector;
use super::lanes::words_of;
use crate::opcode::Opcode::*;
use crate::program::{Reg, Regs};

/// A register, and the number of one of its words.
type Word = (Reg, usize);
type Words = SmallVec<[Word; 16]>;

/// The immediate that picks these four of four.
fn selector(picks: impl Iterator<Item = usize>) -> i32 {
    picks.take(4).enumerate().map(|(at, pick)| (pick as i32 % 4) << (2 * at)).sum()
}

/// The bytes of the narrowest register that has all of `words`, and as many as they are.
fn reach(words: &[Word]) -> u8 {
    4 * words.iter().map(|&(_, at)| at + 1).fold(words.len(), usize::max).next_power_of_two() as u8
}

/// Whether `words` are a piece of one register.
fn is_piece(words: &[Word]) -> bool {
    let (source, first) = words[0];
    first % words.len() == 0 && words.iter().zip(first..).all(|(&word, at)| word == (source, at))
}

impl Selector<'_> {
    pub fn shuffle(&mut self, a: Var, b: Var, picks: &[u8]) -> Regs {
        let from = self.part(self.ty(a));
        let sources = self.all_parts([a, b].into_iter());
        let sources: Regs = sources.iter().map(|&source| self.as_lanes(from, source)).collect();
        let ty = from.lane.by(picks.len());
        let parts = self.pick_lanes(&sources, from, ty, |lane| picks[lane].into());
        parts.iter().map(|&part| self.as_part(self.part(ty), part)).collect()
    }

    /// The parts of a `ty`, whose lanes `pick` numbers through `sources`, which are each a `from`.
    pub fn pick_lanes(
        &mut self,
        sources: &[Reg],
        from: Type,
        ty: Type,
        pick: impl Fn(usize) -> usize,
    ) -> Regs {
        let (each, lanes) = (words_of(ty.lane), self.part(ty).lanes);
        let word = |at: usize| {
            let lane = pick(at / each);
            (sources[lane / from.lanes], lane % from.lanes * each + at % each)
        };
        let parts = (0..ty.lanes).step_by(lanes).map(|first| {
            let words: Words = (first * each..(first + lanes) * each).map(word).collect();
            self.collect_words(&words)
        });
        parts.collect()
    }

    /// The low half of each lane of a vector of 64-bit lanes.
    pub fn low_words(&mut self, parts: &[Reg], ty: Type) -> Regs {
        let from = Lane::I32.by(2 * self.part(ty).lanes);
        self.pick_lanes(parts, from, Lane::I32.by(ty.lanes), |lane| 2 * lane)
    }

    fn collect_words(&mut self, words: &[Word]) -> Reg {
        let (count, half) = (words.len(), words.len() / 2);
        if is_piece(words) {
            return self.piece(words[0].0, words[0].1, count);
        }
        if let Some(result) = self.within_pieces(words) {
            return result;
        }
        let mut sources = Regs::new();
        for &(source, _) in words {
            if !sources.contains(&source) {
                sources.push(source);
            }
        }
        if sources.len() > 1 && count > 4 && words.chunks(half).all(is_piece) {
            let halves = [0, half].map(|first| self.collect_words(&words[first..first + half]));
            return self.join(halves, half);
        }
        match sources[..] {
            [source] => self.permute(source, words),
            _ if self.machine.has_avx512() => self.permute_pairs(&sources, words),
            _ => self.blend_and_permute(&sources, words),
        }
    }

    /// One instruction, if each 16 bytes take the same words from the same 16 of their sources.
    fn within_pieces(&mut self, words: &[Word]) -> Option<Reg> {
        let width = 4 * words.len() as u8;
        let repeats = |(at, &(source, word)): (usize, &Word)| {
            word / 4 == at / 4 && words[at % 4] == (source, word % 4)
        };
        words.iter().enumerate().all(repeats).then_some(())?;
        let ([a, b, c, d], picks) =
            ([0, 1, 2, 3].map(|at| words[at].0), [0, 1, 2, 3].map(|at| words[at].1));
        let immediate = selector(picks.into_iter());
        Some(match picks {
            _ if [b, c, d] == [a; 3] => self.op_with(Vpermilps, width, &[a], immediate),
            _ if (a, c) == (b, d) => self.op_with(Vshufps, width, &[a, c], immediate),
            [0, 0, 1, 1] if (a, b) == (c, d) => self.op(Vunpcklps, width, &[a, b]),
            [2, 2, 3, 3] if (a, b) == (c, d) => self.op(Vunpckhps, width, &[a, b]),
            _ => return None,
        })
    }

    /// The words of `source` that `words` number, whatever registers they name.
    fn permute(&mut self, source: Reg, words: &[Word]) -> Reg {
        let words: Words = words.iter().map(|&(_, at)| (source, at)).collect();
        let (width, first) = (reach(&words), words[0].1 / 4 * 4);
        if is_piece(&words) {
            return self.piece(source, words[0].1, words.len());
        }
        if let Some(result) = self.within_pieces(&words) {
            return result;
        }
        if words.len() == 4 && words.iter().all(|&(_, at)| at / 4 * 4 == first) {
            let piece = self.piece(source, first, 4);
            return self.op_with(
                Vpermilps,
                16,
                &[piece],
                selector(words.iter().map(|word| word.1)),
            );
        }
        if width == 32 && words.chunks(2).all(is_piece) {
            let pairs = words.iter().step_by(2).map(|&(_, at)| at / 2);
            return self.op_with(Vpermpd, 32, &[source], selector(pairs));
        }
        let indices = self.words(width, |at| words.get(at).map_or(0, |word| word.1 as u32));
        self.op(Vpermps, width, &[indices, source])
    }

    /// Takes in one more source at each step.
    fn permute_pairs(&mut self, sources: &[Reg], words: &[Word]) -> Reg {
        let (width, mut result) = (reach(words), sources[0]);
        for (step, &next) in sources[1..].iter().enumerate() {
            let indices = self.words(width, |at| match words.get(at) {
                Some(&(source, word)) if source == next => word + usize::from(width) / 4,
                Some(&(_, word)) if step == 0 => word,
                _ => at,
            } as u32);
            result = self.op(Vpermt2ps, width, &[result, indices, next]);
        }
        result
    }

    /// AVX2 permutes one register at a time, and slowly. So sources first share a register where
    /// the words that they give do not collide.
    fn blend_and_permute(&mut self, sources: &[Reg], words: &[Word]) -> Reg {
        if let &[a, b] = sources
            && let Some(result) = self.interleave([a, b], words)
        {
            return result;
        }
        let bits = |source: Reg, bit: &dyn Fn(usize, usize) -> usize| {
            let own = words.iter().enumerate().filter(|(_, word)| word.0 == source);
            own.fold(0, |bits, (at, word)| bits | 1 << bit(at, word.1))
        };
        // Each is a register, the words of it in use, and the words of the result that they become.
        let mut groups: SmallVec<[(Reg, i32, i32); 4]> = SmallVec::new();
        for &source in sources {
            let (taken, given) = (bits(source, &|_, word| word), bits(source, &|at, _| at));
            match groups.iter_mut().find(|group| group.1 & taken == 0) {
                Some(group) => {
                    let shared = self.op_with(Vblendps, reach(words), &[group.0, source], taken);
                    *group = (shared, group.1 | taken, group.2 | given);
                }
                None => groups.push((source, taken, given)),
            }
        }
        let mut result = None;
        for (shared, _, given) in groups {
            let own = |(at, &word): (usize, &Word)| {
                if given >> at & 1 == 1 { word } else { (shared, at) }
            };
            let moved = self.permute(shared, &words.iter().enumerate().map(own).collect::<Words>());
            let width = 4 * words.len() as u8;
            result = Some(
                result.map_or(moved, |rest| self.op_with(Vblendps, width, &[rest, moved], given)),
            );
        }
        result.unwrap_or(sources[0])
    }

    /// One `vshufps` and a permutation, if each source gives only two of every four words.
    fn interleave(&mut self, sources: [Reg; 2], words: &[Word]) -> Option<Reg> {
        let (mut picks, mut moved) = ([None; 4], Words::new());
        for &(source, word) in words {
            let first = if source == sources[0] { 0 } else { 2 };
            let place = (first..first + 2).find(|&at| picks[at].is_none_or(|it| it == word % 4))?;
            picks[place] = Some(word % 4);
            moved.push((source, word / 4 * 4 + place));
        }
        let immediate = selector(picks.into_iter().map(Option::unwrap_or_default));
        let both = self.op_with(Vshufps, reach(words), &sources, immediate);
        Some(self.permute(both, &moved))
    }
}
