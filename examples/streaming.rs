//! A streaming model with state, on the real-time path: an echo, block by block.
//!
//! For an ONNX model, `Graph::load(path)?.tie_state(input, output, &initial)?` gives such a graph.

use tensorkiln::{
    CompiledFunction, DType, Options, OutputBuffer, Result, Tensor, TensorView, Variable, jit,
};

const BLOCK: usize = 64;
const DELAY: usize = 3 * BLOCK;

fn main() -> Result<()> {
    let history = Variable::new("history", Tensor::zeros([DELAY], DType::F32));
    let echo = jit(move |block: &Tensor| {
        let past = history.get();
        let heard = block + past.narrow(0, 0, BLOCK) * 0.5;
        history.set(Tensor::concat([&past.narrow(0, BLOCK, DELAY - BLOCK), &heard], 0));
        heard
    });
    echo.call(&Tensor::zeros([BLOCK], DType::F32))?;

    // A fading echo ends in denormal numbers, on which processors are slow.
    let options = Options::new().flush_denormals(true);
    let mut runner = CompiledFunction::from_graph_with(echo.take_graph()?, options)?.runner(&[])?;

    let (mut input, mut output) = ([0.0f32; BLOCK], [0.0f32; BLOCK]);
    for block in 0..10 {
        input[0] = if block == 0 { 1.0 } else { 0.0 };
        // This is all that the audio callback does: no allocation, lock or system call.
        runner.run(&[TensorView::new(&input, &[BLOCK])], &mut [OutputBuffer::new(&mut output)])?;
        println!("block {block}: {}", output[0]);
    }
    Ok(())
}
