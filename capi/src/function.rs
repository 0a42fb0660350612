//! `tk_compiled_function`.

use std::ops::Range;

use tensorkiln::{CompiledFunction, Options, OutputBuffer, Result, State, Tensor, TensorView};

use crate::boundary::{Out, Status, array, free, give, guard, required};
use crate::graph::CGraph;
use crate::tensor::TensorList;
use crate::types::read_dtype;

/// `tk_buffer`.
#[repr(C)]
struct CBuffer {
    dtype: i32,
    data: *mut u8,
    bytes: usize,
}

#[unsafe(no_mangle)]
extern "C" fn tk_compiled_function_from_graph(
    graph: Option<Box<CGraph>>,
    out: Out<Option<Box<CompiledFunction>>>,
) -> Status {
    tk_compiled_function_from_graph_with(graph, None, out)
}

#[unsafe(no_mangle)]
extern "C" fn tk_compiled_function_from_graph_with(
    graph: Option<Box<CGraph>>,
    options: Option<&Options>,
    out: Out<Option<Box<CompiledFunction>>>,
) -> Status {
    give(out, || {
        CompiledFunction::from_graph_with(
            required(graph, "graph")?.graph,
            options.cloned().unwrap_or_default(),
        )
    })
}

/// # Safety
/// `inputs` must be null, or point at `count` handles.
unsafe fn views<'a>(
    inputs: *const Option<&'a Tensor>,
    count: usize,
) -> Result<Vec<TensorView<'a>>> {
    // SAFETY: the caller says so.
    unsafe { array(inputs, count, "inputs") }?
        .iter()
        .map(|&input| required(input, "an input")?.view())
        .collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_compiled_function_call(
    function: Option<&CompiledFunction>,
    inputs: *const Option<&Tensor>,
    input_count: usize,
    out: Out<Option<Box<TensorList>>>,
) -> Status {
    give(out, || {
        required(function, "function")?
            // SAFETY: the header asks for this many handles.
            .call_views(&unsafe { views(inputs, input_count) }?)
            .map(TensorList)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_compiled_function_call_into(
    function: Option<&CompiledFunction>,
    inputs: *const Option<&Tensor>,
    input_count: usize,
    outputs: *const CBuffer,
    output_count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the header asks for this many of each.
        let (inputs, outputs) =
            unsafe { (views(inputs, input_count)?, array(outputs, output_count, "outputs")?) };
        let span =
            |buffer: &CBuffer| buffer.data.cast_const()..buffer.data.wrapping_add(buffer.bytes);
        let buffers = outputs.iter().enumerate().map(|(position, output)| {
            let own = span(output);
            let overlaps =
                |other: Range<*const u8>| other.start.max(own.start) < other.end.min(own.end);
            let read = inputs.iter().map(|input| input.bytes().as_ptr_range());
            let clash = read.chain(outputs[..position].iter().map(span)).any(overlaps);
            ensure!(!clash, "the buffer of output {position} overlaps an input or another output");
            // SAFETY: the header asks for this many bytes, and nothing else in the call is among them.
            let bytes = unsafe {
                match array(output.data, output.bytes, "a buffer's data")?.len() {
                    0 => &mut [],
                    length => std::slice::from_raw_parts_mut(output.data, length),
                }
            };
            Ok(OutputBuffer::from_bytes(read_dtype(output.dtype)?, bytes))
        });
        required(function, "function")?
            .call_into(&inputs, &mut buffers.collect::<Result<Vec<_>>>()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tk_compiled_function_take_graph(
    function: Option<&CompiledFunction>,
    out: Out<Option<Box<CGraph>>>,
) -> Status {
    give(out, || Ok(required(function, "function")?.take_graph()?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn tk_compiled_function_state(function: Option<&CompiledFunction>) -> i32 {
    let states = [State::Pending, State::Compiled, State::Eager, State::Taken];
    let position =
        states.iter().position(|&state| function.map(CompiledFunction::state) == Some(state));
    position.map_or(-1, |position| position as i32)
}

#[unsafe(no_mangle)]
extern "C" fn tk_compiled_function_recapture_count(function: Option<&CompiledFunction>) -> i64 {
    function.map_or(-1, |function| function.recapture_count() as i64)
}

#[unsafe(no_mangle)]
extern "C" fn tk_compiled_function_free(function: Option<Box<CompiledFunction>>) {
    free(function);
}
