//! Native loops whose bodies are graphs of the model, and may carry sequences.
//!
//! What a loop carries is known only once its body has been converted, so that may be done again.
//! An inner loop then starts from what it learned the last time. Otherwise the conversions would
//! double with each level of nesting.

use rustc_hash::FxHashMap;
use tensorkiln_ir::{Dim, Error, Result, Value, bail};
use tensorkiln_ops::Builder;
use tensorkiln_ops::iterate::{Loop, Pass, Varying};

use super::Converter;
use super::node::{Item, items};
use super::question::Place;
use super::sequence::{Element, Store};

/// What the conversions of one loop's body have shown.
#[derive(Default)]
pub struct Lesson {
    varying: Varying,
    /// For the position of each carried sequence that is not always empty, what it holds.
    elements: FxHashMap<usize, Element>,
    /// The body does not fit its empty tensors, unless their sizes are late.
    pub hides_empty_axes: bool,
}

/// The lesson of each loop inside the outermost open one.
#[derive(Default)]
pub struct Lessons {
    all: FxHashMap<Place, Lesson>,
    open_loops: usize,
}

/// Runs `convert` with the lesson of the open node.
pub fn learning<'m, T>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    convert: impl FnOnce(&mut Converter<'m>, &mut Builder, &mut Lesson) -> T,
) -> T {
    let key = converter.forks.place();
    let mut lesson = converter.lessons.all.remove(&key).unwrap_or_default();
    converter.lessons.open_loops += 1;
    let result = convert(converter, b, &mut lesson);
    converter.lessons.open_loops -= 1;
    // The next conversion will name its late sizes anew.
    lesson.elements.values_mut().for_each(|own| *own = own.clone().forgetting(Dim::is_late));
    converter.lessons.all.insert(key, lesson);
    if converter.lessons.open_loops == 0 {
        converter.lessons.all.clear();
    }
    result
}

pub type ItemStep<'a, 'm> =
    &'a mut dyn FnMut(&mut Converter<'m>, &mut Builder, &Dim, Vec<Item>) -> Result<Pass<Item>>;

impl Lesson {
    /// Takes in what the sequences among `carried` hold, less the sizes that it `forgets`. Says
    /// whether any of that is new.
    fn learn(
        &mut self,
        b: &Builder,
        carried: &[Item],
        forgets: &dyn Fn(&Dim) -> bool,
    ) -> Result<bool> {
        let mut is_new = false;
        for (position, item) in carried.iter().enumerate() {
            let Item::Sequence(sequence) = item else { continue };
            let own = sequence.element(b)?.map(|element| element.forgetting(forgets));
            if let Some(all) = Element::join_any(self.elements.get(&position), own.as_ref())? {
                is_new |= self.elements.insert(position, all.clone()) != Some(all);
            }
        }
        Ok(is_new)
    }

    /// The tensors that stand for `carried`, whose kinds must be those of `initial`.
    fn pack(&self, b: &mut Builder, initial: &[Item], carried: &[Item]) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        for (position, pair) in initial.iter().zip(carried).enumerate() {
            match (pair, self.elements.get(&position)) {
                ((Item::Sequence(_), Item::Sequence(own)), Some(element)) => {
                    all.extend(own.store(b, element)?.parts(b)?);
                }
                // Placeholders, so that the later values keep their positions once it holds any.
                ((Item::Sequence(_), Item::Sequence(_)), None) => {
                    all.extend([b.sizes(&[])?; Store::PARTS]);
                }
                ((Item::Absent, Item::Absent), _) => {}
                ((Item::Absent | Item::Sequence(_), _), _) => {
                    bail!("carried value {position} changes its kind from pass to pass");
                }
                ((_, own), _) => all.push(own.tensor()?),
            }
        }
        Ok(all)
    }

    /// The inverse of [`Lesson::pack`]. Any further `values` follow as they are.
    fn unpack(&self, b: &mut Builder, initial: &[Item], mut values: &[Value]) -> Result<Vec<Item>> {
        let mut all = Vec::new();
        for (position, item) in initial.iter().enumerate() {
            let own;
            (own, values) = values.split_at(width(item));
            all.push(match (item, self.elements.get(&position)) {
                (Item::Sequence(_), Some(element)) => {
                    Item::Sequence(Store::from_parts(b, element.clone(), own)?.into())
                }
                (Item::Absent | Item::Sequence(_), _) => item.clone(),
                _ => Item::Tensor(own[0]),
            });
        }
        Ok([all, items(values.iter().copied())].concat())
    }
}

/// How many tensors stand for an item.
fn width(item: &Item) -> usize {
    match item {
        Item::Absent => 0,
        Item::Sequence(_) => Store::PARTS,
        _ => 1,
    }
}

fn length(item: &Item) -> Dim {
    if let Item::Sequence(sequence) = item { sequence.length() } else { Dim::ZERO }
}

/// The last carried items of a loop, and then its stacks.
pub fn carry<'m>(
    converter: &mut Converter<'m>,
    b: &mut Builder,
    lesson: &mut Lesson,
    looping: Loop,
    initial: &[Item],
    step: ItemStep<'_, 'm>,
) -> Result<Vec<Item>> {
    lesson.learn(b, initial, &|_| false)?;
    let (mut varying, mut start) = (std::mem::take(&mut lesson.varying), 0);
    for item in initial {
        if let Item::Sequence(_) = item {
            varying.extend(Store::GROWING.map(|part| (start + part, 0)));
        }
        start += width(item);
    }
    // How much longer each sequence gets in a pass, where that is a number.
    let mut growth: Vec<Option<i64>> = Vec::new();
    let built = loop {
        let mut has_learned = false;
        let built = b.attempt(|b| {
            let (first, scope) = (lesson.pack(b, initial, initial)?, b.begin_body());
            looping.build(b, &first, &mut varying, &mut |b, at, values| {
                let before = lesson.unpack(b, initial, values)?;
                let Pass { again, carried, stacked } = step(converter, b, at, before.clone())?;
                has_learned = lesson.learn(b, &carried, &|size| scope.owns(size))?;
                if has_learned {
                    return Err(Error::new("a carried sequence holds more than was known"));
                }
                let pairs = carried.iter().zip(&before);
                growth = pairs.map(|(new, old)| (length(new) - length(old)).as_const()).collect();
                Ok(Pass { again, carried: lesson.pack(b, initial, &carried)?, stacked })
            })
        });
        if !has_learned {
            break built;
        }
    };
    lesson.varying = varying;
    let (values, passes) = built?;
    let mut results = lesson.unpack(b, initial, &values)?;
    for ((result, first), growth) in results.iter_mut().zip(initial).zip(growth) {
        if let (Item::Sequence(sequence), Some(passes), Some(growth)) = (result, &passes, growth) {
            sequence.set_length(length(first) + passes * growth);
        }
    }
    Ok(results)
}
