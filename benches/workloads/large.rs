//! Large Arrow batches: what it costs to store and move them.

use arrow_array::RecordBatch;
use dista::{ObjectRef, Runtime};

use crate::common::batch::{self, BIG_BYTES, BIG_ROWS, SHUFFLE_WIDTH};
use crate::common::figure::Figure;
use crate::common::{Result, WORKERS, measure};
use crate::runtime;

#[dista::task]
fn build_big() -> RecordBatch {
    batch::build(BIG_ROWS)
}

#[dista::task]
fn sum_ids(input: RecordBatch) -> i64 {
    batch::sum_ids(&input)
}

#[dista::task]
fn build_parts() -> Vec<RecordBatch> {
    batch::build_parts()
}

#[dista::task]
fn sum_parts(parts: Vec<RecordBatch>) -> i64 {
    parts.iter().map(batch::sum_ids).sum()
}

/// Regroups each map's parts into each reducer's inputs.
///
/// It consumes the refs, so that the driver keeps no part alive once its reducer is done.
pub fn columns<T>(maps: Vec<Vec<ObjectRef<T>>>) -> impl Iterator<Item = Vec<ObjectRef<T>>> {
    let mut rows: Vec<_> = maps.into_iter().map(Vec::into_iter).collect();
    std::iter::from_fn(move || rows.iter_mut().map(Iterator::next).collect())
}

pub fn put_big() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    let big = batch::build(BIG_ROWS);
    let put = || -> Result<f64> {
        let (stored, seconds) = measure::timed(|| Ok(rt.put(&big)))?;
        batch::check_big(rt.get(&sum_ids::remote(&rt, stored))?);
        Ok(seconds)
    };
    // With the usual warm-up, this makes the third put the first to count.
    put()?;
    measure::bandwidth(put)
}

pub fn pass_big() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    measure::duration(|| {
        batch::check_big(rt.get(&sum_ids::remote(&rt, build_big::remote(&rt)))?);
        Ok(())
    })
}

pub fn shuffle() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    measure::duration(|| {
        let maps = (0..SHUFFLE_WIDTH)
            .map(|_| build_parts::remote_many(&rt, SHUFFLE_WIDTH))
            .collect();
        let sums: Vec<_> = columns(maps)
            .map(|parts| sum_parts::remote(&rt, parts))
            .collect();
        batch::check_shuffle(&rt.get_all(&sums)?);
        Ok(())
    })
}

pub fn fetch_big() -> Result<Vec<Figure>> {
    let rt = Runtime::builder().workers(WORKERS).shm(false).start()?;
    measure::bandwidth(|| {
        let big = build_big::remote(&rt);
        rt.check(&big)?;
        let fetched_before = rt.bytes_fetched();
        let (fetched, seconds) = measure::timed(|| Ok(rt.get(&big)?))?;
        batch::check_big(batch::sum_ids(&fetched));
        assert!(
            rt.bytes_fetched() - fetched_before >= BIG_BYTES as u64,
            "it was mapped, not sent"
        );
        Ok(seconds)
    })
}
