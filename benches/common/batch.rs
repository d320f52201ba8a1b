//! The data of the large-value workloads: batches with an `i64` and an `f64` column.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch};

pub const BIG_BYTES: usize = 256 << 20;
pub const BIG_ROWS: usize = BIG_BYTES / ROW_BYTES;

/// A shuffle has this many maps, and as many reducers.
pub const SHUFFLE_WIDTH: usize = 32;
/// The rows that one map hands to one reducer, for 1 GiB in all.
pub const PART_ROWS: usize = (1 << 30) / SHUFFLE_WIDTH.pow(2) / ROW_BYTES;

const ROW_BYTES: usize = size_of::<i64>() + size_of::<f64>();

pub fn build(rows: usize) -> RecordBatch {
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows as i64));
    let values: ArrayRef = Arc::new(Float64Array::from_iter_values(
        (0..rows).map(|row| row as f64),
    ));
    RecordBatch::try_from_iter([("id", ids), ("value", values)]).expect("columns of one length")
}

/// One map's output: a batch for each reducer.
pub fn build_parts() -> Vec<RecordBatch> {
    (0..SHUFFLE_WIDTH).map(|_| build(PART_ROWS)).collect()
}

pub fn sum_ids(batch: &RecordBatch) -> i64 {
    batch["id"]
        .as_primitive::<Int64Type>()
        .values()
        .iter()
        .sum()
}

pub fn check_big(sum: i64) {
    assert_eq!(sum, sum_below(BIG_ROWS));
}

pub fn check_shuffle(sums: &[i64]) {
    assert_eq!(
        sums,
        [SHUFFLE_WIDTH as i64 * sum_below(PART_ROWS); SHUFFLE_WIDTH]
    );
}

fn sum_below(rows: usize) -> i64 {
    (rows * (rows - 1) / 2) as i64
}
