//! Small tasks: what the runtime adds to each.

use std::ops::Range;
use std::time::Duration;

use dista::{Client, ObjectRef, Runtime};
use nix::time::{ClockId, clock_gettime};

use crate::common::figure::Figure;
use crate::common::measure::{self, FLOOD};
use crate::common::{Result, WORKERS};
use crate::runtime;

#[dista::task]
pub fn increment(x: i64) -> i64 {
    x + 1
}

#[dista::task]
pub fn total(xs: Vec<i64>) -> i64 {
    xs.iter().sum()
}

/// Burns `length` of CPU time, and returns how much it really was.
///
/// The wall clock would count as work whatever the head does while it has the task's core.
#[dista::task]
fn spin(length: Duration) -> Duration {
    let cpu_time =
        || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("a CPU clock"));
    let start = cpu_time();
    loop {
        let spent = cpu_time() - start;
        if spent >= length {
            return spent;
        }
    }
}

pub fn increment_all(client: &Client, inputs: Range<i64>) -> Vec<ObjectRef<i64>> {
    inputs.map(|x| increment::remote(client, x)).collect()
}

/// Has one task add up `refs`, which must stand for 1, 2, 3..
pub fn gather(client: &Client, refs: &[ObjectRef<i64>]) -> Result<()> {
    let count = refs.len() as i64;
    assert_eq!(
        client.get(&total::remote(client, refs))?,
        count * (count + 1) / 2
    );
    Ok(())
}

pub fn task_sync() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    measure::round_trips(|x| Ok(rt.get(&increment::remote(&rt, x))?))
}

pub fn task_flood(workers: usize) -> Result<Vec<Figure>> {
    let rt = Runtime::builder().workers(workers).start()?;
    measure::flood(FLOOD, |inputs| Ok(rt.get_all(&increment_all(&rt, inputs))?))
}

/// A flood that is read with `as_completed`: its time over that with `get_all`.
pub fn as_completed() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    let in_order = measure::flood(FLOOD, |inputs| Ok(rt.get_all(&increment_all(&rt, inputs))?))?;
    let as_completed = measure::flood(FLOOD, |inputs| {
        let (refs, mut answers) = (increment_all(&rt, inputs), vec![0; FLOOD as usize]);
        for (position, answer) in rt.as_completed(&refs) {
            answers[position] = answer?;
        }
        Ok(answers)
    })?;
    Ok(vec![Figure::new(
        in_order[0].value / as_completed[0].value,
        "×",
    )])
}

pub fn chain() -> Result<Vec<Figure>> {
    const LINKS: i64 = 10_000;
    let rt = runtime()?;
    let seconds = measure::seconds(|| {
        let first = increment::remote(&rt, 0_i64);
        let last = (1..LINKS).fold(first, |previous, _| increment::remote(&rt, previous));
        assert_eq!(rt.get(&last)?, LINKS);
        Ok(())
    })?;
    Ok(vec![Figure::new(seconds / LINKS as f64 * 1e6, "µs")])
}

pub fn fan_in() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    let seconds = measure::seconds(|| gather(&rt, &increment_all(&rt, 0..FLOOD)))?;
    Ok(vec![Figure::new(FLOOD as f64 / seconds, "/s")])
}

pub fn efficiency(length: Duration) -> Result<Vec<Figure>> {
    const WORK: Duration = Duration::from_secs(1);
    let count = WORK.as_nanos() / length.as_nanos();
    let rt = runtime()?;
    let share = measure::median(|| {
        let (spent, seconds) = measure::timed(|| {
            let refs: Vec<_> = (0..count).map(|_| spin::remote(&rt, length)).collect();
            Ok(rt.get_all(&refs)?.iter().sum::<Duration>())
        })?;
        assert!(spent >= WORK);
        Ok(spent.as_secs_f64() / (WORKERS as f64 * seconds))
    })?;
    Ok(vec![Figure::new(share * 100.0, "%")])
}
