//! Calls the model that `build.rs` compiled.

mod xor {
    include!(concat!(env!("OUT_DIR"), "/xor.rs"));
}

fn main() -> Result<(), &'static str> {
    let points = [[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]];
    let (mut answers, mut arena) = ([0.0; 4], xor::Arena::default());
    xor::run([points.len() as i64], points.as_flattened(), &mut answers, &mut arena)?;
    for ([a, b], answer) in points.iter().zip(answers) {
        println!("{a} xor {b} = {answer}");
    }
    Ok(())
}
