//! A sequence as tensors of the graph, which loops and branches can carry.
//!
//! Elements lie one after another in a flat buffer. A ring of rows says where each starts and what
//! shape it has, so adding or removing one at either end moves no other.

use tensorkiln_ir::{DType, Dim, Result, TensorType, Value, ensure};
use tensorkiln_ops::iterate::{append, reserve, write};
use tensorkiln_ops::{Builder, Formula, known, of};

/// What all the tensors of a sequence have in common.
#[derive(Clone, PartialEq)]
pub struct Element {
    pub dtype: DType,
    /// `None` for an axis in which they may differ.
    pub sizes: Vec<Option<Dim>>,
}

impl Element {
    pub fn of(ty: &TensorType) -> Self {
        Self { dtype: ty.dtype, sizes: ty.shape.iter().cloned().map(Some).collect() }
    }

    pub fn join(&self, other: &Self) -> Result<Self> {
        let [own, others] = [self, other].map(|x| format!("{} of rank {}", x.dtype, x.sizes.len()));
        let rule = "a sequence that is built while the model runs must have one type and rank";
        ensure!(own == others, "{rule}, but holds {own} and {others}");
        let sizes = self.sizes.iter().zip(&other.sizes);
        Ok(Self { sizes: sizes.map(|(a, b)| a.clone().filter(|_| a == b)).collect(), ..*self })
    }

    /// As [`Element::join`], where `None` is that of a sequence that is known to be empty.
    pub fn join_any(a: Option<&Self>, b: Option<&Self>) -> Result<Option<Self>> {
        match (a, b) {
            (Some(a), Some(b)) => a.join(b).map(Some),
            _ => Ok(a.or(b).cloned()),
        }
    }

    pub fn forgetting(mut self, forgets: impl Fn(&Dim) -> bool) -> Self {
        self.sizes.iter_mut().for_each(|size| _ = size.take_if(|size| forgets(size)));
        self
    }
}

#[derive(Clone)]
pub struct Store {
    pub element: Element,
    pub length: Dim,
    data: Value,
    /// How much of `data` is taken.
    used: Dim,
    /// `i64[slots, 1 + rank]`, with at least one slot: each element's start in `data`, and shape.
    table: Value,
    /// The slot of the first element.
    first: Value,
}

/// A copy of `x` that is made here and now. A view would be read where it is used, which may be
/// after its buffer is next written, and then that write could not be in place.
fn copied(b: &mut Builder, x: Value) -> Result<Value> {
    let empty = b.zeros(b.dtype(x), &b.shape(x))?;
    write(b, empty, x, 0, &Dim::ZERO)
}

impl Store {
    /// How many tensors it is made of.
    pub const PARTS: usize = 5;
    /// Those of them whose first axis grows.
    pub const GROWING: [usize; 2] = [0, 1];

    pub fn new(b: &mut Builder, element: Element, all: &[Value]) -> Result<Self> {
        let (mut flat, mut rows, mut used) = (Vec::new(), Vec::new(), Dim::ZERO);
        for &x in all {
            let count = b.ty(x).count();
            flat.push(b.reshape(x, std::slice::from_ref(&count))?);
            rows.extend([used.clone()].into_iter().chain(b.shape(x)));
            used = used + count;
        }
        let shape = [all.len().max(1), 1 + element.sizes.len()].map(Dim::from);
        let (data, table) = match all {
            [] => (b.zeros(element.dtype, &[Dim::ZERO])?, b.zeros(DType::I64, &shape)?),
            _ => (b.concat(&flat, 0)?, b.sizes(&rows).and_then(|rows| b.reshape(rows, &shape))?),
        };
        let first = b.scalar(DType::I64, 0.0)?;
        Ok(Self { element, length: all.len().into(), data, used, table, first })
    }

    pub fn parts(&self, b: &mut Builder) -> Result<[Value; Self::PARTS]> {
        let (length, used) = (of(&self.length).build(b)?, of(&self.used).build(b)?);
        Ok([self.data, self.table, self.first, length, used])
    }

    pub fn from_parts(b: &mut Builder, element: Element, parts: &[Value]) -> Result<Self> {
        let (length, used) = (known::size(b, parts[3], None)?, known::size(b, parts[4], None)?);
        Ok(Self { element, length, data: parts[0], used, table: parts[1], first: parts[2] })
    }

    /// The slots of the elements at `positions`, which are -1 or more.
    fn slots(&self, b: &mut Builder, positions: Formula) -> Result<Value> {
        let slots = b.size(self.table, 0)?;
        ((positions + self.first + &slots) % slots).build(b)
    }

    fn rows(&self, b: &mut Builder, positions: Formula) -> Result<Value> {
        let slots = self.slots(b, positions)?;
        b.gather(self.table, &[slots])
    }

    pub fn at(&self, b: &mut Builder, position: &Dim) -> Result<Value> {
        let row = self.rows(b, of(position))?;
        let mut entry = |at: usize| b.index_axis(row, 0, at).and_then(|x| b.define_size(x, None));
        let start = entry(0)?;
        let sizes = (1..).zip(&self.element.sizes);
        let shape = sizes.map(|(at, size)| size.clone().map_or_else(|| entry(at), Ok));
        let shape = shape.collect::<Result<Vec<_>>>()?;
        let flat = b.narrow(self.data, 0, start, Dim::product(&shape))?;
        copied(b, flat).and_then(|flat| b.reshape(flat, &shape))
    }

    /// The sum of the elements' sizes along an axis.
    pub fn total(&self, b: &mut Builder, axis: usize) -> Result<Dim> {
        let rows = b.iota(&self.length).and_then(|all| self.rows(b, of(all)))?;
        let total = b.index_axis(rows, 1, 1 + axis).and_then(|sizes| b.sum(sizes, &[0], false))?;
        b.define_size(total, None)
    }

    /// Moves the elements from `start` on by `by` places, or, if they are fewer, the first `before`
    /// elements and the ring's start the other way.
    fn shift(&mut self, b: &mut Builder, before: &Dim, start: &Dim, by: i64) -> Result<()> {
        let after = &self.length - start;
        let (count, is_front) = (before.minimum(&after), of(before).lt(after));
        if count != 0 {
            let from = of(b.iota(&count)?) + is_front.select(0, start);
            let rows = self.rows(b, from.clone()).and_then(|rows| copied(b, rows))?;
            let to = self.slots(b, from + is_front.select(-by, by))?;
            self.table = b.scatter(self.table, &[to], rows, None)?;
        }
        self.first = self.slots(b, is_front.select(-by, 0))?;
        self.length = &self.length + by;
        Ok(())
    }

    pub fn insert(mut self, b: &mut Builder, position: &Dim, x: Value) -> Result<Self> {
        self.element = self.element.join(&Element::of(b.ty(x)))?;
        self.data = append(b, self.data, &self.used, x)?;
        // Two turns of the ring have each row where the longer ring looks for it.
        let table = self.table;
        self.table = reserve(b, table, &(&self.length + 1), |b| b.concat(&[table, table], 0))?;
        self.shift(b, position, position, 1)?;
        let (row, slot) = (
            b.sizes(&[vec![self.used.clone()], b.shape(x)].concat())?,
            self.slots(b, of(position))?,
        );
        self.table = b.scatter(self.table, &[slot], row, None)?;
        self.used = &self.used + b.ty(x).count();
        Ok(self)
    }

    pub fn erase(mut self, b: &mut Builder, position: &Dim) -> Result<Self> {
        self.shift(b, position, &(position + 1), -1)?;
        Ok(self)
    }
}
