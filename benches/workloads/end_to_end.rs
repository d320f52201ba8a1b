//! `examples/groupby.rs` on TPC-H's `lineitem`, and its very functions on rayon's threads.

#[allow(dead_code, reason = "its `main` and its printing are not timed")]
#[path = "../../examples/groupby.rs"]
mod example;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use rayon::prelude::*;

use self::example::{Query, REDUCERS, map, reduce, shuffle};
use crate::common::figure::Figure;
use crate::common::{Result, WORKERS, measure};
use crate::runtime;

/// `run.sh` makes it, at scale factor 1.
const LINEITEM: &str = "target/peers/tpch/lineitem.parquet";
const ROWS: i64 = 6_001_215;
const KEYS: usize = 200_000;

pub fn groupby() -> Result<Vec<Figure>> {
    let Ok(file) = std::fs::canonicalize(LINEITEM) else {
        eprintln!("groupby is left out, as there is no {LINEITEM}; run benches/run.sh --install");
        return Ok(Vec::new());
    };
    let query = Query {
        file: Some(file),
        by: "l_partkey".into(),
        sum: "l_quantity".into(),
    };
    let rt = runtime()?;
    let ours = measure::seconds(|| check(&shuffle(&rt, &query)?))?;
    drop(rt);

    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(WORKERS)
        .build()?;
    let threads = measure::seconds(|| check(&pool.install(|| on_threads(&query))?))?;
    Figure::new(threads * 1e3, "ms").print("groupby", "rayon");
    Ok(vec![
        Figure::new(ours * 1e3, "ms"),
        Figure::extra(".threads", ours / threads, "×"),
    ])
}

fn on_threads(query: &Query) -> anyhow::Result<Vec<RecordBatch>> {
    let maps = (0..query.row_groups()?)
        .into_par_iter()
        .map(|row_group| map(query.clone(), row_group));
    let maps = maps.collect::<anyhow::Result<Vec<_>>>()?;
    let column = |part: usize| maps.iter().map(|parts| parts[part].clone()).collect();
    (0..REDUCERS)
        .into_par_iter()
        .map(|part| reduce(column(part)))
        .collect()
}

fn check(totals: &[RecordBatch]) -> Result<()> {
    let counts = totals
        .iter()
        .flat_map(|batch| batch.column(1).as_primitive::<Int64Type>().values());
    assert_eq!((counts.clone().count(), counts.sum()), (KEYS, ROWS));
    Ok(())
}
