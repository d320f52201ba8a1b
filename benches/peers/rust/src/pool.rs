//! procspawn: a pool of processes on one machine.

use std::collections::VecDeque;

use procspawn::{JoinHandle, Pool};

use crate::common::figure::Figure;
use crate::common::{Result, WORKERS, measure};

/// Each pending call holds file descriptors, so a whole flood cannot be queued at once.
const IN_FLIGHT: usize = 128;
/// The rate is that of a full flood, which would take seconds each time.
const SHORT_FLOOD: i64 = measure::FLOOD / 10;

pub fn task_sync() -> Result<Vec<Figure>> {
    let pool = Pool::new(WORKERS)?;
    let figures = measure::round_trips(|x| Ok(increment(&pool, x).join()?));
    pool.shutdown();
    figures
}

pub fn task_flood() -> Result<Vec<Figure>> {
    let pool = Pool::new(WORKERS)?;
    let figures = measure::flood(SHORT_FLOOD, |inputs| {
        let mut calls = inputs.map(|x| increment(&pool, x));
        let mut pending: VecDeque<_> = calls.by_ref().take(IN_FLIGHT).collect();
        let mut answers = Vec::new();
        while let Some(oldest) = pending.pop_front() {
            answers.push(oldest.join()?);
            pending.extend(calls.next());
        }
        Ok(answers)
    });
    pool.shutdown();
    figures
}

fn increment(pool: &Pool, x: i64) -> JoinHandle<i64> {
    pool.spawn(x, |x| x + 1)
}
