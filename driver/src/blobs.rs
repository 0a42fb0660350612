//! Makes a program's blobs, or finds them where another program already has.
//!
//! The new blobs of one program are slices of one allocation, which huge pages fill several times
//! faster than small ones.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::program::Blob;
use tensorkiln_ir::{Array, Bytes, Error, Graph, Isa, Result, WeakBytes};
use tensorkiln_runtime::Buffer;

use crate::recipe::Recipe;
use crate::workers::Job;

/// A source up to this size is known by its contents, since the compiler may fold it anew.
const COPIED_BYTES: usize = 64 << 10;
/// A blob up to this size is made by one thread, while other threads make others.
const SINGLE_THREAD_BYTES: usize = 8 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Source {
    Contents(Vec<u8>),
    Memory((usize, usize)),
}

/// The recipe's inputs give the sources' types.
type Key = (Arc<Graph>, Vec<Source>);

struct Shared {
    blob: WeakBytes,
    /// An address names a source only while that lives.
    sources: Vec<WeakBytes>,
}

impl Shared {
    fn get(&self) -> Option<Bytes> {
        self.sources.iter().try_for_each(|source| source.upgrade().map(drop))?;
        self.blob.upgrade()
    }
}

static SHARED: LazyLock<Mutex<FxHashMap<Key, Shared>>> = LazyLock::new(Mutex::default);

enum Found {
    Ready(Bytes),
    /// A position in [`Blobs::missing`].
    Missing(usize),
}

struct Missing<'a> {
    key: Key,
    sources: &'a [Array],
    recipe: usize,
    offset: usize,
    bytes: usize,
}

/// The blobs of one program, on their way.
pub(crate) struct Blobs<'a> {
    table: Vec<Found>,
    missing: Vec<Missing<'a>>,
    recipes: Vec<Recipe<'a>>,
    memory: Buffer,
    max_isa: Option<Isa>,
}

impl<'a> Blobs<'a> {
    pub(crate) fn plan(blobs: &'a [Blob], max_isa: Option<Isa>) -> Result<Self> {
        let (mut table, mut missing, mut end) = (Vec::new(), Vec::new(), 0);
        let (mut numbers, mut planned) = (FxHashMap::default(), FxHashMap::default());
        let mut recipes = Vec::new();
        for blob in blobs {
            let (graph, sources) = match blob {
                Blob::Original(bytes) => {
                    table.push(Found::Ready(bytes.clone()));
                    continue;
                }
                Blob::Recipe { graph, sources } => (graph, sources),
            };
            let known_by = sources.iter().map(Array::bytes).map(|bytes| match bytes.len() {
                ..=COPIED_BYTES => Source::Contents(bytes.to_vec()),
                _ => Source::Memory(bytes.identity()),
            });
            let key: Key = (graph.clone(), known_by.collect());
            let shared = SHARED
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get(&key)
                .and_then(Shared::get);
            if let Some(bytes) = shared {
                table.push(Found::Ready(bytes));
                continue;
            }
            let bytes =
                graph.outputs.first().and_then(|output| graph[output.value].ty.bytes().as_usize());
            let bytes =
                bytes.ok_or_else(|| Error::new("a recipe has no output of a fixed size"))?;
            let position = *planned.entry(key.clone()).or_insert(missing.len());
            if position == missing.len() {
                let recipe = *numbers.entry(graph).or_insert_with(|| {
                    recipes.push(Recipe::new(graph));
                    recipes.len() - 1
                });
                recipes[recipe].uses += 1;
                missing.push(Missing { key, sources, recipe, offset: end, bytes });
                end += bytes.next_multiple_of(ALIGNMENT);
            }
            table.push(Found::Missing(position));
        }
        Ok(Self { table, missing, recipes, memory: Buffer::zeroed(end)?, max_isa })
    }

    /// The work that makes the missing blobs, largest first, so that their sources are resident
    /// while little else is. One that would outlast the others is made now, on all `threads`.
    pub(crate) fn jobs(&mut self, threads: usize) -> Result<Vec<Job<'_>>> {
        let most_for_one_thread =
            (self.memory.len() / (4 * threads.max(1))).max(SINGLE_THREAD_BYTES);
        let (mut rest, max_isa) = (&mut *self.memory, self.max_isa);
        let jobs = self.missing.iter().map(|blob| -> (usize, Job) {
            let (output, after) =
                std::mem::take(&mut rest).split_at_mut(blob.bytes.next_multiple_of(ALIGNMENT));
            rest = after;
            let recipe = &self.recipes[blob.recipe];
            let job = Box::new(move || {
                let _span = tracing::debug_span!("pack_weight", bytes = blob.bytes).entered();
                recipe.run(blob.sources, &mut output[..blob.bytes], max_isa, threads)?;
                // A small source's pages are mostly those of others, which may be in use.
                let large =
                    blob.sources.iter().map(Array::bytes).filter(|it| it.len() > COPIED_BYTES);
                large.for_each(Bytes::release_pages);
                Ok(())
            });
            (blob.bytes, job)
        });
        let mut jobs: Vec<_> = jobs.collect();
        jobs.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        let later = jobs.split_off(jobs.partition_point(|&(bytes, _)| bytes > most_for_one_thread));
        jobs.into_iter().try_for_each(|(_, job)| job())?;
        Ok(later.into_iter().map(|(_, job)| job).collect())
    }

    /// The blob table's contents, once every job has succeeded.
    pub(crate) fn finish(self) -> Vec<Bytes> {
        let memory = Bytes::from_owner(self.memory);
        let made = self
            .missing
            .iter()
            .filter_map(|blob| memory.slice(blob.offset..blob.offset + blob.bytes));
        let made: Vec<_> = made.collect();
        if !made.is_empty() {
            let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
            shared.retain(|_, entry| entry.get().is_some());
            for (Missing { key, sources, .. }, blob) in self.missing.into_iter().zip(&made) {
                let by_address =
                    sources.iter().map(Array::bytes).filter(|bytes| bytes.len() > COPIED_BYTES);
                let sources = by_address.map(Bytes::downgrade).collect();
                shared.insert(key, Shared { blob: blob.downgrade(), sources });
            }
        }
        let table = self.table.into_iter().map(|found| match found {
            Found::Ready(bytes) => bytes,
            Found::Missing(position) => made[position].clone(),
        });
        table.collect()
    }
}
