//! `tk_graph`.

use std::ffi::{c_char, c_void};
use std::path::Path;

use tensorkiln::{Graph, LoadOptions, Port, Result, Tensor};

use crate::boundary::{Out, Status, array, free, give, guard, required, text};
use crate::types::{CType, Storage};

/// `tk_port`.
#[repr(C)]
struct CPort(*const c_char, CType);

/// `tk_metadata`.
#[repr(C)]
struct CMetadata(*const c_char, *const c_char);

/// `tk_variable`.
#[repr(C)]
struct CVariable(*const c_char, *const Tensor);

/// A graph, and its description for C.
pub struct CGraph {
    pub graph: Graph,
    inputs: Vec<CPort>,
    outputs: Vec<CPort>,
    metadata: Vec<CMetadata>,
    state: Vec<CVariable>,
    _storage: Storage,
}

impl From<Graph> for CGraph {
    fn from(graph: Graph) -> Self {
        let mut storage = Storage::default();
        let [inputs, outputs] = [graph.inputs(), graph.outputs()].map(|ports| {
            let port = |port: &Port| {
                CPort(
                    storage.text(port.name()),
                    CType::new(port.dtype(), port.shape(), &mut storage),
                )
            };
            ports.iter().map(port).collect()
        });
        let metadata = graph
            .metadata()
            .iter()
            .map(|(key, value)| CMetadata(storage.text(key), storage.text(value)));
        let metadata = metadata.collect();
        let state = graph
            .states()
            .map(|(name, value)| CVariable(storage.text(name), storage.array(vec![value.clone()])));
        Self { state: state.collect(), graph, inputs, outputs, metadata, _storage: storage }
    }
}

/// # Safety
/// As for [`text`].
pub unsafe fn path<'a>(path: *const c_char) -> Result<&'a Path> {
    #[cfg(unix)]
    {
        use std::os::unix::ffi::OsStrExt;
        // SAFETY: the caller says so.
        Ok(Path::new(std::ffi::OsStr::from_bytes(
            unsafe { crate::boundary::c_str(path, "path") }?.to_bytes(),
        )))
    }
    #[cfg(not(unix))]
    // SAFETY: the caller says so.
    unsafe {
        text(path, "path").map(Path::new)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_graph_load(file: *const c_char, out: Out<Option<Box<CGraph>>>) -> Status {
    // SAFETY: the header asks for text.
    give(out, || Ok(Graph::load(unsafe { path(file) }?)?.into()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_graph_mmap(file: *const c_char, out: Out<Option<Box<CGraph>>>) -> Status {
    give(out, || {
        // SAFETY: the header asks for text, and for files that do not change.
        let (file, options) = unsafe { (path(file)?, LoadOptions::new().mmap()) };
        Ok(Graph::load_with(file, options)?.into())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_graph_load_bytes(
    bytes: *const c_void,
    length: usize,
    out: Out<Option<Box<CGraph>>>,
) -> Status {
    give(out, || {
        // SAFETY: the header asks for this many bytes.
        Ok(Graph::from_bytes(unsafe { array(bytes.cast::<u8>(), length, "bytes") }?.to_vec())?
            .into())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_graph_save(graph: Option<&CGraph>, file: *const c_char) -> Status {
    // SAFETY: the header asks for text.
    guard(|| required(graph, "graph")?.graph.save(unsafe { path(file) }?))
}

macro_rules! lists {
    ($($function:ident $field:ident $item:ty),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(graph: Option<&CGraph>, out: Out<*const $item>, count: Out<usize>) -> Status {
            guard(|| {
                let out = required(out, "out")?.write(std::ptr::null());
                let count = required(count, "count")?.write(0);
                let items = &required(graph, "graph")?.$field;
                (*out, *count) = (items.as_ptr(), items.len());
                Ok(())
            })
        }
    )*};
}

lists! {
    tk_graph_inputs inputs CPort,
    tk_graph_outputs outputs CPort,
    tk_graph_metadata metadata CMetadata,
    tk_graph_state state CVariable
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_graph_tie_state(
    graph: Option<&CGraph>,
    input: *const c_char,
    output: *const c_char,
    initial: Option<&Tensor>,
    out: Out<Option<Box<CGraph>>>,
) -> Status {
    give(out, || {
        // SAFETY: the header asks for text.
        let (input, output) = unsafe { (text(input, "input")?, text(output, "output")?) };
        // A copy, since the graph outlives this call and the tensor may be over the caller's memory.
        let initial = Tensor::from_view(required(initial, "initial")?.view()?)?;
        Ok(required(graph, "graph")?.graph.clone().tie_state(input, output, &initial)?.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_graph_free(graph: Option<Box<CGraph>>) {
    free(graph);
}
