//! A node's inputs or attributes, with a record of which were read.
//!
//! What an operator leaves unread might have changed its result, so the node is then refused.

use std::cell::Cell;

pub struct Tracked<T> {
    all: Vec<T>,
    is_read: Vec<Cell<bool>>,
}

impl<T> FromIterator<T> for Tracked<T> {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        let all = Vec::from_iter(all);
        Self { is_read: vec![Cell::new(false); all.len()], all }
    }
}

impl<T> Tracked<T> {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn get(&self, position: usize) -> Option<&T> {
        self.is_read.get(position)?.set(true);
        self.all.get(position)
    }

    pub fn find(&self, test: impl Fn(&T) -> bool) -> Option<&T> {
        self.get(self.all.iter().position(test)?)
    }

    pub fn read_all(&self) -> &[T] {
        self.is_read.iter().for_each(|is_read| is_read.set(true));
        &self.all
    }

    /// Those that were not read, with their positions.
    pub fn unread(&self) -> impl Iterator<Item = (usize, &T)> {
        self.all.iter().enumerate().filter(|&(position, _)| !self.is_read[position].get())
    }
}
