//! Calls the model that `build.rs` compiled.

mod xor {
    include!(concat!(env!("OUT_DIR"), "/xor.rs"));
}

fn main() -> Result<(), &'static str> {
    let points = [[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]];
    let mut session = xor::Session::new();
    let inputs = xor::Inputs { input: points.as_flattened() };
    let outputs = session.run(xor::Dims { batch: points.len() }, inputs)?;
    for ([a, b], answer) in points.iter().zip(outputs.output.iter()) {
        println!("{a} xor {b} = {answer}");
    }
    Ok(())
}
