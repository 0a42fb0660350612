//! A crate that uses all of the interface that `Build::for_cargo` writes. `../main.rs` has its models.

mod dense {
    include!(concat!(env!("OUT_DIR"), "/dense.rs"));
}
mod positives {
    include!(concat!(env!("OUT_DIR"), "/positives.rs"));
}

fn main() -> Result<(), &'static str> {
    let rows = 700;
    let token_ids = Vec::from_iter((0..rows as i64).map(|row| row % 5));
    let mask = Vec::from_iter((0..rows as i64).map(|row| row % 2));
    let (dims, inputs) = (dense::Dims { rows }, dense::Inputs { type_: &mask, token_ids: &token_ids });
    let wanted = Vec::from_iter((0..rows * 256).map(|at| (256 * token_ids[at / 256] * mask[at / 256]) as f32));
    for threads in [1, 3] {
        let mut session = dense::Session::with_threads(threads);
        for _ in 0..20 {
            let output = session.run(dims, inputs)?.output;
            assert!(output.shape() == [rows, 256] && *output == *wanted);
        }
        let mut output = vec![0.0; wanted.len()];
        session.run_into(dims, inputs, dense::OutputBuffers { output: &mut output })?;
        assert!(output == wanted && *dense::output_shape(0, dims) == [700, 256]);
        let short = session.run(dims, dense::Inputs { type_: &mask[1..], ..inputs });
        assert_eq!(short.unwrap_err(), "the input type_ has the wrong length");
        let outside = session.run(dense::Dims { rows: 1 }, dense::Inputs { token_ids: &[5], type_: &[1] });
        assert!(outside.unwrap_err().contains("out of range"));
    }
    let mut output = [0.0; 256];
    dense::run([1], &[2], &[1], &mut output, &mut dense::Arena::default())?;
    assert_eq!(output, [512.0; 256]);

    let mut session = positives::Session::new();
    for (input, wanted) in [(&[1, -2, 3][..], &[2, 6, 2, 6][..]), (&[-1], &[])] {
        let outputs = session.run(positives::Dims { length: input.len() }, positives::Inputs { input })?;
        assert_eq!((&*outputs.output_0, outputs.output_0.shape()), (wanted, &[wanted.len()][..]));
        assert_eq!(*outputs.output_1, [input.iter().sum::<i32>()]);
    }
    println!("passed");
    Ok(())
}
