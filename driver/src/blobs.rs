//! Makes a program's blobs, or finds them where another program already has.
//!
//! Each distinct recipe is compiled once, with Cranelift for this processor. The new blobs of one
//! program are slices of one allocation, which huge pages fill several times faster than small ones.

use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use rustc_hash::FxHashMap;
use tensorkiln_ir::abi::ALIGNMENT;
use tensorkiln_ir::program::Blob;
use tensorkiln_ir::{Array, Bytes, Error, Graph, Isa, Result, Target, WeakBytes};
use tensorkiln_runtime::{Buffer, CallOptions, Executable, Input, Settings, host_cpu};

use crate::jit::{Job, generate};
use crate::{Backend, verified};

/// A source up to this size is known by its contents, since the compiler may fold it anew.
const COPIED_BYTES: usize = 64 << 10;
/// A blob up to this size is made by one thread, beside the others.
const SHARED_OUT_BYTES: usize = 8 << 20;
/// A recipe keeps an arena up to this size for the next weight of its shape.
const KEPT_ARENA_BYTES: usize = 2 << 20;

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
    recipes: Vec<OnceLock<Result<Executable>>>,
    memory: Buffer,
    max_isa: Option<Isa>,
}

impl<'a> Blobs<'a> {
    pub(crate) fn plan(blobs: &'a [Blob], max_isa: Option<Isa>) -> Result<Self> {
        let (mut table, mut missing, mut end) = (Vec::new(), Vec::new(), 0);
        let (mut recipes, mut planned) = (FxHashMap::default(), FxHashMap::default());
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
                let next = recipes.len();
                let recipe = *recipes.entry(graph).or_insert(next);
                missing.push(Missing { key, sources, recipe, offset: end, bytes });
                end += bytes.next_multiple_of(ALIGNMENT);
            }
            table.push(Found::Missing(position));
        }
        let recipes = recipes.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { table, missing, recipes, memory: Buffer::zeroed(end)?, max_isa })
    }

    /// The work that makes the missing blobs, largest first, so that their sources are resident
    /// while little else is. One that would outlast the others is made now, on all `threads`.
    pub(crate) fn jobs(&mut self, threads: usize) -> Result<Vec<Job<'_>>> {
        let outsize = (self.memory.len() / (4 * threads.max(1))).max(SHARED_OUT_BYTES);
        let (mut rest, max_isa) = (&mut *self.memory, self.max_isa);
        let jobs = self.missing.iter().map(|blob| -> (usize, Job) {
            let (output, after) =
                std::mem::take(&mut rest).split_at_mut(blob.bytes.next_multiple_of(ALIGNMENT));
            rest = after;
            let recipe = &self.recipes[blob.recipe];
            let job = Box::new(move || {
                let recipe = recipe.get_or_init(|| compile_recipe(&blob.key.0, max_isa, threads));
                let call = recipe
                    .as_ref()
                    .map_err(Error::clone)?
                    .prepare(blob.sources.iter().map(Input::from));
                call?.run_into([&mut output[..blob.bytes]], CallOptions::default())?;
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
        let later = jobs.split_off(jobs.partition_point(|&(bytes, _)| bytes > outsize));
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

fn compile_recipe(graph: &Graph, max_isa: Option<Isa>, threads: usize) -> Result<Executable> {
    let target = Target::narrow(host_cpu(max_isa)?, tensorkiln_runtime::wide::OPTIMIZED);
    let program = verified(tensorkiln_compiler::compile_recipe(graph, &target)?)?;
    let code = generate(&program.module, target.cpu.isa, Backend::Cranelift)?;
    let mut blobs = Blobs::plan(&program.blobs, max_isa)?;
    blobs.jobs(1)?.into_iter().try_for_each(|job| job())?;
    let blobs = blobs.finish();
    Executable::new(
        program,
        code,
        blobs,
        Settings { threads, keep_arena_bytes: KEPT_ARENA_BYTES, ..Settings::default() },
    )
}
