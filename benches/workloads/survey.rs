//! Ways of using dista that no peer is timed on. They are here to show cliffs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use dista::{Client, ObjectRef, Runtime};
use serde::{Deserialize, Serialize};

use crate::common::figure::Figure;
use crate::common::measure::{self, FLOOD};
use crate::common::{Result, WORKERS};
use crate::runtime;
use crate::tasks::{increment, increment_all, total};

const SIZES: [(&str, usize); 6] = [
    (".8B", 8),
    (".1KiB", 1 << 10),
    (".60KiB", 60 << 10),
    (".70KiB", 70 << 10),
    (".1MiB", 1 << 20),
    (".256MiB", 256 << 20),
];

#[derive(PartialEq, Serialize, Deserialize)]
struct Sample {
    name: String,
    readings: Vec<f64>,
}

/// Defines a workload that sends a value of each size to a task, and gets it back.
macro_rules! echoes {
    ($($workload:ident, $task:ident: $type:ty = $make:expr;)*) => {$(
        #[dista::task]
        fn $task(value: $type) -> $type {
            value
        }

        pub fn $workload() -> Result<Vec<Figure>> {
            by_size($make, |client, value| $task::remote(client, value))
        }
    )*};
}

echoes! {
    strings, echo_string: String = |bytes| "x".repeat(bytes);
    vectors, echo_vector: Vec<u64> = |bytes| (0..bytes as u64 / 8).collect();
    structs, echo_struct: Sample = |bytes| Sample { name: "s".into(), readings: vec![0.5; bytes / 8] };
    batches, echo_batch: RecordBatch = |bytes| {
        let column: ArrayRef = Arc::new(Int64Array::from_iter_values(0..bytes as i64 / 8));
        RecordBatch::try_from_iter([("n", column)]).expect("one column")
    };
}

fn by_size<T: PartialEq>(
    make: fn(usize) -> T,
    echo: fn(&Client, &T) -> ObjectRef<T>,
) -> Result<Vec<Figure>> {
    let rt = runtime()?;
    let figure = |(suffix, bytes): (&'static str, usize)| {
        let (value, calls) = (make(bytes), ((32 << 20) / bytes).clamp(1, 500));
        assert!(rt.get(&echo(&rt, &value))? == value);
        let seconds = measure::seconds(|| {
            Ok((0..calls).try_for_each(|_| rt.get(&echo(&rt, &value)).map(drop))?)
        })?;
        Ok(Figure::extra(suffix, seconds / calls as f64 * 1e6, "µs"))
    };
    SIZES.into_iter().map(figure).collect()
}

#[dista::task]
fn larger(a: i64, b: i64) -> i64 {
    a.max(b) + 1
}

#[dista::task]
fn nap(micros: u64) -> u64 {
    thread::sleep(Duration::from_micros(micros));
    micros
}

/// Tasks per second in graphs of several shapes.
pub fn graphs() -> Result<Vec<Figure>> {
    const TASKS: usize = 1 << 15;
    let rt = runtime()?;
    // Each task after the first `sources` reads the two earlier ones that `inputs` names.
    let rate = |suffix, sources: usize, inputs: &dyn Fn(usize) -> [usize; 2]| {
        let mut depths = vec![1; sources];
        (sources..TASKS)
            .map(inputs)
            .for_each(|[a, b]| depths.push(larger(depths[a], depths[b])));
        let seconds = measure::seconds(|| {
            let mut refs: Vec<_> = (0..sources).map(|_| increment::remote(&rt, 0)).collect();
            (sources..TASKS)
                .map(inputs)
                .for_each(|[a, b]| refs.push(larger::remote(&rt, &refs[a], &refs[b])));
            assert!(rt.get_all(&refs)? == depths);
            Ok(())
        })?;
        Ok(Figure::extra(suffix, TASKS as f64 / seconds, "/s"))
    };
    let random = |task: usize| {
        let mut random = fastrand::Rng::with_seed(task as u64);
        [random.usize(..task), random.usize(..task)]
    };
    [
        rate(".tree", TASKS / 2 + 1, &|task| {
            [2 * task - TASKS - 2, 2 * task - TASKS - 1]
        }),
        rate(".diamonds", 1, &|task| {
            if task % 3 == 0 {
                [task - 1, task - 2]
            } else {
                [task - task % 3; 2]
            }
        }),
        rate(".random", 100, &random),
    ]
    .into_iter()
    .collect()
}

/// Tasks of one function whose lengths differ ten-thousandfold: the time over the ideal.
pub fn mixed_lengths() -> Result<Vec<Figure>> {
    let (rt, mut random) = (runtime()?, fastrand::Rng::with_seed(1));
    let lengths: Vec<u64> = (0..5000)
        .map(|_| if random.u32(..100) == 0 { 10_000 } else { 0 })
        .collect();
    let seconds = measure::seconds(|| {
        let refs: Vec<_> = lengths
            .iter()
            .map(|micros| nap::remote(&rt, micros))
            .collect();
        assert!(rt.get_all(&refs)? == lengths);
        Ok(())
    })?;
    Ok(vec![Figure::new(
        seconds * 1e6 * WORKERS as f64 / lengths.iter().sum::<u64>() as f64,
        "×",
    )])
}

fn flood(client: &Client, inputs: std::ops::Range<i64>) -> dista::Result<Vec<i64>> {
    client.get_all(&increment_all(client, inputs))
}

#[dista::task]
fn flood_in_task(client: &Client, inputs: std::ops::Range<i64>) -> dista::Result<Vec<i64>> {
    flood(client, inputs)
}

#[dista::task]
fn round_trips_in_task(client: &Client, count: i64) -> dista::Result<i64> {
    (0..count).try_fold(0, |x, _| client.get(&increment::remote(client, x)))
}

#[dista::task]
fn leaves(client: &Client, depth: u32) -> dista::Result<i64> {
    let Some(depth) = depth.checked_sub(1) else {
        return Ok(1);
    };
    client.get(&total::remote(
        client,
        [leaves::remote(client, depth), leaves::remote(client, depth)],
    ))
}

#[derive(Serialize, Deserialize)]
struct Flooder;

#[dista::actor]
impl Flooder {
    fn new() -> Self {
        Self
    }

    fn flood(&self, client: &Client, inputs: std::ops::Range<i64>) -> dista::Result<Vec<i64>> {
        flood(client, inputs)
    }
}

/// `task_flood`, changed in one way at a time.
pub fn floods() -> Result<Vec<Figure>> {
    let rate = |suffix, run: &dyn Fn(std::ops::Range<i64>) -> dista::Result<Vec<i64>>| {
        let figures = measure::flood(FLOOD, |inputs| Ok(run(inputs)?))?;
        Result::Ok(Figure::extra(suffix, figures[0].value, "/s"))
    };
    let on = |suffix, settings: dista::Builder| {
        let rt = settings.start()?;
        rate(suffix, &|inputs| flood(&rt, inputs))
    };
    let mut figures = vec![
        on(".1_worker", Runtime::builder().workers(1))?,
        on(".8_workers", Runtime::builder().workers(8))?,
        on(
            ".4_slots",
            Runtime::builder().workers(WORKERS).worker_slots(4),
        )?,
        on(
            ".metrics",
            Runtime::builder().workers(WORKERS).metrics_port(0),
        )?,
        on(
            ".time_limit",
            Runtime::builder()
                .workers(WORKERS)
                .task_timeout(Duration::from_secs(60)),
        )?,
    ];
    let rt = runtime()?;
    figures.push(rate(".4_threads", &|inputs| {
        let quarter =
            |index| inputs.start + index * FLOOD / 4..inputs.start + (index + 1) * FLOOD / 4;
        let parts = thread::scope(|scope| {
            let (rt, threads) = (&rt, (0..4).map(quarter));
            let threads: Vec<_> = threads
                .map(|inputs| scope.spawn(move || flood(rt, inputs)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("no panic"))
                .collect::<dista::Result<Vec<_>>>()
        });
        Ok(parts?.concat())
    })?);
    figures.push(rate(".with_status", &|inputs| {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) && rt.stats().is_ok() {
                    thread::sleep(Duration::from_millis(5));
                }
            });
            let answers = flood(&rt, inputs);
            is_done.store(true, Ordering::Relaxed);
            answers
        })
    })?);
    figures.push(rate(".from_task", &|inputs| {
        rt.get(&flood_in_task::remote(&rt, inputs))
    })?);
    let flooder = FlooderHandle::new(&rt);
    figures.push(rate(".from_actor", &|inputs| {
        rt.get(&flooder.flood(&rt, inputs))
    })?);
    Ok(figures)
}

/// Calls that are made inside tasks, which wait for them.
pub fn nested() -> Result<Vec<Figure>> {
    const CALLS: i64 = 2000;
    const DEPTH: u32 = 11;
    let rt = runtime()?;
    let expect = |result: ObjectRef<i64>, expected: i64| {
        assert_eq!(rt.get(&result)?, expected);
        Ok(())
    };
    let round_trips = measure::seconds(|| expect(round_trips_in_task::remote(&rt, CALLS), CALLS))?;
    let recursion = measure::seconds(|| expect(leaves::remote(&rt, DEPTH), 1 << DEPTH))?;
    Ok(vec![
        Figure::extra(".round_trip", round_trips / CALLS as f64 * 1e6, "µs"),
        Figure::extra(".recursion", f64::from(3 << DEPTH) / recursion, "/s"),
    ])
}
