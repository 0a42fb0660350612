//! The two arms of a native branch, whose results may be tensors, sequences or absent.

use std::fmt;
use std::ops::Range;

use tensorkiln_ir::{Dim, Result, TensorType, Value, bail, ensure};
use tensorkiln_ops::{Body, Builder, Scope, Yield};

use super::node::Item;
use super::sequence::{Element, Sequence, Store};

/// What is still known of an item once the arm that made it is closed.
pub enum Outline {
    Absent,
    /// With its contents, if they follow from sizes that exist outside the arm.
    Tensor(TensorType, Option<Vec<Dim>>),
    Sequence {
        /// The types of its tensors, if it is a list.
        list: Option<Vec<TensorType>>,
        element: Result<Option<Element>>,
    },
}

fn alike(a: &TensorType, b: &TensorType) -> bool {
    (a.dtype, a.rank()) == (b.dtype, b.rank())
}

impl Outline {
    /// The outline of an item of the arm that began at `scope`.
    pub fn of(b: &Builder, scope: Scope, item: &Item) -> Self {
        match *item {
            // An arm that yields either of the last two is refused.
            Item::Absent | Item::Text(_) | Item::Maps(..) => Self::Absent,
            Item::Tensor(x) | Item::Nibbles(x, _) => {
                let sizes =
                    b.as_sizes(x).filter(|sizes| !sizes.iter().any(|size| scope.owns(size)));
                Self::Tensor(b.ty(x).clone(), sizes)
            }
            Item::Sequence(ref sequence) => Self::Sequence {
                list: match sequence {
                    Sequence::List(list) => Some(list.iter().map(|&x| b.ty(x).clone()).collect()),
                    _ => None,
                },
                element: (sequence.element(b))
                    .map(|element| element.map(|own| own.forgetting(|size| scope.owns(size)))),
            },
        }
    }

    fn lists_match(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Sequence { list: Some(a), .. }, Self::Sequence { list: Some(b), .. })
            if a.len() == b.len() && a.iter().zip(b).all(|(a, b)| alike(a, b)))
    }

    /// Whether one result of a branch can stand for either.
    pub fn joins(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Absent, Self::Absent) => true,
            (Self::Tensor(a, _), Self::Tensor(b, _)) => a.rank() == b.rank(),
            _ if self.lists_match(other) => true,
            (Self::Sequence { element: Ok(a), .. }, Self::Sequence { element: Ok(b), .. }) => {
                Element::join_any(a.as_ref(), b.as_ref()).is_ok()
            }
            _ => false,
        }
    }

    /// Whether the two do not join, or are shapes of two ranks.
    pub fn is_unlike(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(a, Some(_)), Self::Tensor(b, Some(_))) => a.shape != b.shape,
            _ => !self.joins(other),
        }
    }

    /// Whether the two join, and that loses no integer that may later decide a rank or an axis.
    pub fn joins_without_loss(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(a, Some(x)), Self::Tensor(b, Some(y))) => (a, x) == (b, y),
            _ => self.joins(other),
        }
    }

    pub fn rank(&self) -> Option<usize> {
        if let Self::Tensor(ty, _) = self { Some(ty.rank()) } else { None }
    }
}

impl fmt::Display for Outline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("absent"),
            Self::Tensor(ty, _) => ty.fmt(f),
            Self::Sequence { element: Ok(Some(element)), .. } => {
                write!(f, "a sequence of {} of rank {}", element.dtype, element.sizes.len())
            }
            Self::Sequence { .. } => f.write_str("a sequence"),
        }
    }
}

/// A result, with the body's outputs that hold it. Which form of a list is needed depends on the
/// other arm, so the body yields both.
struct Yielded {
    outline: Outline,
    plain: Range<usize>,
    stored: Range<usize>,
}

pub struct Arm {
    body: Body,
    results: Vec<Yielded>,
}

impl Arm {
    pub fn new(
        b: &mut Builder,
        build: impl FnOnce(&mut Builder) -> Result<Vec<Item>>,
    ) -> Result<Self> {
        let (scope, mut results) = (b.begin_body(), Vec::new());
        let outputs = build(b).and_then(|items| {
            let mut outputs = Vec::new();
            for item in &items {
                let (outline, start) = (Outline::of(b, scope, item), outputs.len());
                match item {
                    Item::Sequence(Sequence::List(list)) => outputs.extend(list.iter()),
                    Item::Sequence(_) | Item::Absent => {}
                    tensor => outputs.push(tensor.tensor()?),
                }
                let middle = outputs.len();
                if let Item::Sequence(sequence) = item
                    && let Ok(Some(element)) = sequence.element(b)
                {
                    outputs.extend(sequence.store(b, &element)?.parts(b)?);
                }
                results.push(Yielded {
                    outline,
                    plain: start..middle,
                    stored: middle..outputs.len(),
                });
            }
            Ok(outputs)
        });
        Ok(Self { body: b.end_body(scope, outputs)?, results })
    }

    pub fn outlines(&self) -> impl Iterator<Item = &Outline> {
        self.results.iter().map(|result| &result.outline)
    }
}

/// How an item is made of a branch's results.
enum Form {
    Known(Item),
    Tensor,
    List(usize),
    Stored(Element),
}

/// The form that holds the result of either arm, and what each must yield for it.
fn common_form(b: &mut Builder, pair: [&Yielded; 2]) -> Result<(Form, [Vec<Yield>; 2])> {
    let plain = pair.map(|result| result.plain.clone().map(Yield::Own).collect());
    Ok(match pair.map(|result| &result.outline) {
        [Outline::Absent, Outline::Absent] => (Form::Known(Item::Absent), Default::default()),
        [Outline::Tensor(ty, Some(sizes)), Outline::Tensor(other, Some(same))]
            if (ty, sizes) == (other, same) =>
        {
            let sizes = b.sizes(sizes).and_then(|sizes| b.reshape(sizes, &ty.shape))?;
            (Form::Known(Item::Tensor(b.cast(sizes, ty.dtype)?)), Default::default())
        }
        [Outline::Tensor(..), Outline::Tensor(..)] => (Form::Tensor, plain),
        [x, y] if x.lists_match(y) => (Form::List(pair[0].plain.len()), plain),
        [Outline::Sequence { element: x, .. }, Outline::Sequence { element: y, .. }] => {
            let element = Element::join_any(x.clone()?.as_ref(), y.clone()?.as_ref())?;
            let Some(element) = element else { bail!("an empty sequence is no list") };
            let empty = Store::new(b, element.clone(), &[])?.parts(b)?.map(Yield::Outer);
            let stored = pair.map(|result| match result.stored.is_empty() {
                true => empty.to_vec(),
                false => result.stored.clone().map(Yield::Own).collect(),
            });
            (Form::Stored(element), stored)
        }
        [x, y] => bail!("one branch yields {x}, and the other {y}"),
    })
}

/// The results of the first arm if `condition` holds, else those of the second. An arm that is an
/// error is a fault if it is taken.
pub fn join(b: &mut Builder, condition: Value, arms: [Result<Arm>; 2]) -> Result<Vec<Item>> {
    let [first, second] = match &arms {
        [Ok(first), Ok(second)] => [first, second],
        [Ok(only), _] | [_, Ok(only)] => [only, only],
        [Err(error), _] => return Err(error.clone()),
    };
    let (x, y) = (first.results.len(), second.results.len());
    ensure!(x == y, "one branch yields {x} tensors, and the other {y}");
    let (mut forms, mut yields) = (Vec::new(), [Vec::new(), Vec::new()]);
    for pair in first.results.iter().zip(&second.results) {
        let (form, own) = common_form(b, pair.into())?;
        yields.iter_mut().zip(own).for_each(|(all, own)| all.extend(own));
        forms.push(form);
    }
    let mut bodies = arms.map(|arm| arm.map(|arm| arm.body));
    for (body, yields) in bodies.iter_mut().zip(&yields) {
        body.iter_mut().for_each(|body| b.set_outputs(body, yields));
    }
    let mut values = b.branch(condition, bodies)?.into_iter();
    let mut take = |count| values.by_ref().take(count).collect::<Vec<_>>();
    let item = |form| {
        Ok(match form {
            Form::Known(item) => item,
            Form::Tensor => Item::Tensor(take(1)[0]),
            Form::List(length) => Item::Sequence(take(length).into()),
            Form::Stored(element) => {
                Item::Sequence(Store::from_parts(b, element, &take(Store::PARTS))?.into())
            }
        })
    };
    forms.into_iter().map(item).collect()
}
