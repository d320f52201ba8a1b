//! Large counts. Each case also runs at a tenth of its size, to show how the cost per item grows.

use dista::{Client, Runtime};

use crate::common::figure::Figure;
use crate::common::{Result, WORKERS, measure};
use crate::large::columns;
use crate::lifecycle::{Starts, hold};
use crate::processes::{self, MIB};
use crate::runtime;
use crate::tasks::{gather, increment_all, total};

#[dista::task]
fn count_to(count: usize) -> Vec<i64> {
    (0..count as i64).collect()
}

/// A case's cost at full size, and its cost per item there over that at a tenth of the size.
struct Scaled {
    cost: f64,
    growth: f64,
}

impl Scaled {
    fn measure(count: usize, mut cost_of: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        let tenth = cost_of(count / 10)?;
        let cost = cost_of(count)?;
        Ok(Self {
            cost,
            growth: cost / (10.0 * tenth),
        })
    }

    fn as_time(&self) -> Vec<Figure> {
        vec![
            Figure::new(self.cost * 1e3, "ms"),
            Figure::extra(".growth", self.growth, "×"),
        ]
    }

    fn as_memory(&self, divisor: f64, unit: &'static str) -> Vec<Figure> {
        vec![
            Figure::extra(".memory", self.cost / divisor, unit),
            Figure::extra(".memory_growth", self.growth, "×"),
        ]
    }
}

pub fn many_refs() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    let time = Scaled::measure(10_000, |count| {
        let refs = increment_all(&rt, 0..count as i64);
        rt.wait(&refs, count, None);
        measure::seconds(|| gather(&rt, &refs))
    })?;
    Ok(time.as_time())
}

pub fn many_results() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    let time = Scaled::measure(3_000, |count| {
        measure::seconds(|| {
            let results = rt.get_all(&count_to::remote_many(&rt, count, count))?;
            assert!(results.into_iter().eq(0..count as i64));
            Ok(())
        })
    })?;
    Ok(time.as_time())
}

pub fn many_queued() -> Result<Vec<Figure>> {
    const TASKS: usize = 1_000_000;
    let unlimited = || Runtime::builder().workers(WORKERS).max_queued(0).start();
    // Memory is taken once, on a fresh head: a used one has room to spare.
    let memory = Scaled::measure(TASKS, |count| {
        let rt = unlimited()?;
        let head = processes::head(&rt)?;
        let before = processes::pss_bytes(&head)?;
        Ok(queue_then_run(&rt, count, || processes::pss_bytes(&head))? - before)
    })?;
    let rt = unlimited()?;
    let time = Scaled::measure(TASKS, |count| {
        measure::seconds(|| queue_then_run(&rt, count, || Ok(())))
    })?;
    Ok(time
        .as_time()
        .into_iter()
        .chain(memory.as_memory(TASKS as f64, "B/task"))
        .collect())
}

pub fn many_parts() -> Result<Vec<Figure>> {
    const PARTS: usize = 1_000 * 1_000;
    let rt = runtime()?;
    // Peaks never fall, so memory is taken first, and the smaller size before the larger.
    let memory = Scaled::measure(PARTS, |count| {
        shuffle_tiny_parts(&rt, count)?;
        processes::peak_bytes(&processes::family()?)
    })?;
    let time = Scaled::measure(PARTS, |count| {
        measure::seconds(|| shuffle_tiny_parts(&rt, count))
    })?;
    Ok(time
        .as_time()
        .into_iter()
        .chain(memory.as_memory(MIB, "MiB"))
        .collect())
}

/// Keeps every worker busy until the head has `count` tasks queued, calls `inspect`, and runs them.
fn queue_then_run<T>(
    client: &Client,
    count: usize,
    inspect: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let starts = Starts::listen()?;
    let mut holds = Vec::new();
    for _ in 0..WORKERS {
        holds.push(hold::remote(client, starts.address()));
        starts.wait()?;
    }
    let refs = increment_all(client, 0..count as i64);
    while client.stats()?.tasks_ready < count as u64 {}
    let seen = inspect()?;
    client.cancel(&holds);
    assert!(client.get_all(&refs)?.into_iter().eq(1..=count as i64));
    Ok(seen)
}

fn shuffle_tiny_parts(client: &Client, count: usize) -> Result<()> {
    let width = count.isqrt();
    let maps = (0..width)
        .map(|_| count_to::remote_many(client, width, width))
        .collect();
    let sums: Vec<_> = columns(maps)
        .map(|parts| total::remote(client, parts))
        .collect();
    let expected = (0..width).map(|column| (column * width) as i64);
    assert!(client.get_all(&sums)?.into_iter().eq(expected));
    Ok(())
}
