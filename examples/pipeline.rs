//! A small orchestrator: ordered steps with retries, on one runtime that each step borrows.
//!
//! dista runs a task again when its worker dies, but does not rebuild a finished result that died
//! with its worker. Whoever knows the steps can: on `Lost`, the orchestrator goes back one step.

use dista::{Client, ErrorKind, ObjectRef, Result, Runtime};

const PARTITIONS: u64 = 4;
const PARTITION_ROWS: u64 = 100_000;
/// How often one step may fail before the run does.
const RETRIES: u32 = 3;

#[dista::task]
fn load(partition: u64) -> Vec<u64> {
    (partition * PARTITION_ROWS..(partition + 1) * PARTITION_ROWS).collect()
}

#[dista::task]
fn keep_even(rows: Vec<u64>) -> Vec<u64> {
    rows.into_iter().filter(|row| row % 2 == 0).collect()
}

#[dista::task]
fn total(partitions: Vec<Vec<u64>>) -> u64 {
    partitions.iter().flatten().sum()
}

/// What steps leave for later steps. The partitions themselves stay on the workers.
#[derive(Default)]
pub struct Outputs {
    /// Of the step `load`.
    pub loaded: Vec<ObjectRef<Vec<u64>>>,
    /// Of the step `filter`.
    pub filtered: Vec<ObjectRef<Vec<u64>>>,
    /// Of the step `total`.
    pub total: u64,
}

type Step = fn(&Client, &mut Outputs) -> Result<()>;

const STEPS: [(&str, Step); 3] = [
    ("load", |client, outputs| {
        outputs.loaded = (0..PARTITIONS)
            .map(|partition| load::remote(client, partition))
            .collect();
        outputs
            .loaded
            .iter()
            .try_for_each(|rows| client.check(rows))
    }),
    ("filter", |client, outputs| {
        outputs.filtered = outputs
            .loaded
            .iter()
            .map(|it| keep_even::remote(client, it))
            .collect();
        outputs
            .filtered
            .iter()
            .try_for_each(|rows| client.check(rows))
    }),
    ("total", |client, outputs| {
        outputs.total = client.get(&total::remote(client, &outputs.filtered))?;
        Ok(())
    }),
];

/// Runs the steps in order, and tells `report` how each attempt went.
pub fn run(client: &Client, mut report: impl FnMut(&str, &Result<()>, &Outputs)) -> Result<u64> {
    let (mut outputs, mut failures, mut next) = (Outputs::default(), [0; STEPS.len()], 0);
    while let Some((name, step)) = STEPS.get(next) {
        // The scope cancels whatever a failed attempt leaves running.
        let outcome = client.scope(|client| step(client, &mut outputs));
        report(name, &outcome, &outputs);
        match outcome {
            Ok(()) => next += 1,
            Err(error) if failures[next] == RETRIES => return Err(error),
            Err(error) => {
                failures[next] += 1;
                if error.kind() == ErrorKind::Lost {
                    next = next.saturating_sub(1);
                }
            }
        }
    }
    Ok(outputs.total)
}

fn main() -> Result<()> {
    let rt = Runtime::start()?;
    let total = run(&rt, |step, outcome, _| match outcome {
        Ok(()) => eprintln!("{step}: done"),
        Err(error) => eprintln!("{step}: {error}"),
    })?;
    println!("total {total}");
    Ok(())
}
