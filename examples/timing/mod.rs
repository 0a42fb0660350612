//! The report that the numeric examples end with.

use std::time::Instant;

use tensorkiln::Result;

fn milliseconds<T>(work: impl Fn() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    std::hint::black_box(work()?);
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// Prints what `work` gives, the time to that first result, and the median of later runs.
pub fn report(name: &str, work: impl Fn() -> Result<Vec<f64>>) -> Result<()> {
    let start = Instant::now();
    let results = work()?;
    let first = start.elapsed().as_secs_f64() * 1e3;
    let mut times = (0..15).map(|_| milliseconds(&work)).collect::<Result<Vec<f64>>>()?;
    times.sort_by(f64::total_cmp);
    println!("{name}: {results:.6?} after {first:.1} ms, and then in {:.3} ms", times[7]);
    Ok(())
}
