//! How each kind of figure is taken: the warm-up, the repeats and the check of the answers.

use std::ops::Range;
use std::process::{Child, Command};
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use super::Result;
use super::batch::BIG_BYTES;
use super::figure::Figure;

/// The calls in one flood, for all but slow peers.
pub const FLOOD: i64 = 100_000;

const RUNS: usize = 7;

/// The result of `run`, and the seconds that it took.
pub fn timed<T>(run: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((run()?, start.elapsed().as_secs_f64()))
}

/// The median of several samples, after one that is thrown away.
pub fn median(mut sample: impl FnMut() -> Result<f64>) -> Result<f64> {
    sample()?;
    let mut samples = (0..RUNS).map(|_| sample()).collect::<Result<Vec<_>>>()?;
    Ok(percentile(&mut samples, 50))
}

/// The median time of `run`.
pub fn seconds(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    median(|| Ok(timed(&mut run)?.1))
}

/// The median time of `run`, as a workload's only figure.
pub fn duration(run: impl FnMut() -> Result<()>) -> Result<Vec<Figure>> {
    Ok(vec![Figure::new(seconds(run)? * 1e3, "ms")])
}

/// `sample` moves [`BIG_BYTES`], and returns the seconds that the move alone took.
pub fn bandwidth(sample: impl FnMut() -> Result<f64>) -> Result<Vec<Figure>> {
    Ok(vec![Figure::new(
        BIG_BYTES as f64 / median(sample)? / 1e9,
        "GB/s",
    )])
}

/// Calls per second. `run` makes a call for each `x` of the range, to be answered with `x + 1`.
///
/// Each range carries on from the last, so that a counting actor gives the same answers.
pub fn flood(
    count: i64,
    mut run: impl FnMut(Range<i64>) -> Result<Vec<i64>>,
) -> Result<Vec<Figure>> {
    let mut inputs = 0..0;
    let seconds = seconds(|| {
        inputs = inputs.end..inputs.end + count;
        let answers = run(inputs.clone())?;
        assert!(answers.into_iter().eq(inputs.clone().map(|x| x + 1)));
        Ok(())
    })?;
    Ok(vec![Figure::new(count as f64 / seconds, "/s")])
}

/// The median and 99th percentile of `call`, which is given 0, 1, 2.. and answers with one more.
pub fn round_trips(mut call: impl FnMut(i64) -> Result<i64>) -> Result<Vec<Figure>> {
    let mut calls = 0;
    // Bounded by time, not by count: a busy machine can be a hundred times slower.
    let mut sample_for = |span: Duration| -> Result<Vec<f64>> {
        let end = Instant::now() + span;
        let mut samples_us = Vec::new();
        while Instant::now() < end {
            let (answer, seconds) = timed(|| call(calls))?;
            calls += 1;
            assert_eq!(answer, calls);
            samples_us.push(seconds * 1e6);
        }
        Ok(samples_us)
    };
    sample_for(Duration::from_millis(200))?;
    let mut samples_us = sample_for(Duration::from_secs(1))?;
    Ok(vec![
        Figure::new(percentile(&mut samples_us, 50), "µs"),
        Figure::extra(".p99", percentile(&mut samples_us, 99), "µs"),
    ])
}

/// Runs `workload` beside one spinning process per core.
pub fn with_busy_cores<T>(workload: impl FnOnce() -> Result<T>) -> Result<T> {
    let cores = available_parallelism()?.get();
    let _spinners = (0..cores)
        .map(|_| Spinner::start())
        .collect::<Result<Vec<_>>>()?;
    workload()
}

fn percentile(samples: &mut [f64], rank: usize) -> f64 {
    *samples
        .select_nth_unstable_by(samples.len() * rank / 100, f64::total_cmp)
        .1
}

struct Spinner(Child);

impl Spinner {
    fn start() -> Result<Self> {
        // It watches its parent, so that a killed benchmark leaves nothing spinning.
        let script = "while kill -0 $PPID; do :; done";
        Ok(Self(Command::new("sh").args(["-c", script]).spawn()?))
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
