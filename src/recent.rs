//! A cache that keeps the most recently used entries within a limit in bytes.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(crate) struct Recent<K, V> {
    entries: FxHashMap<Arc<K>, Entry<V>>,
    by_age: BTreeMap<u64, Arc<K>>,
    clock: u64,
    bytes: usize,
    limit: usize,
}

struct Entry<V> {
    value: V,
    bytes: usize,
    used: u64,
}

impl<K: Hash + Eq, V> Recent<K, V> {
    pub(crate) fn new(limit: usize) -> Self {
        Self { entries: FxHashMap::default(), by_age: BTreeMap::new(), clock: 0, bytes: 0, limit }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn get(&mut self, key: &K) -> Option<&V> {
        let entry = self.entries.get_mut(key)?;
        if entry.used != self.clock {
            self.clock += 1;
            let key = self.by_age.remove(&std::mem::replace(&mut entry.used, self.clock));
            self.by_age.extend(key.map(|key| (self.clock, key)));
        }
        Some(&entry.value)
    }

    /// Adds an entry, which stays even if it alone is above the limit.
    pub(crate) fn insert(&mut self, key: K, value: V, bytes: usize) {
        self.remove(&key);
        while self.bytes.saturating_add(bytes) > self.limit
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.remove(&oldest);
        }
        let key = Arc::new(key);
        (self.clock, self.bytes) = (self.clock + 1, self.bytes + bytes);
        self.by_age.insert(self.clock, key.clone());
        self.entries.insert(key, Entry { value, bytes, used: self.clock });
    }

    fn remove(&mut self, key: &K) {
        if let Some(entry) = self.entries.remove(key) {
            self.by_age.remove(&entry.used);
            self.bytes -= entry.bytes;
        }
    }
}
