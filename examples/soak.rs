//! A slow job with much to lose, for `scripts/drain.sh` and `scripts/autoscale.sh`.
//!
//! Its large results stay on the workers until the end, and an actor counts every run of a task.

use std::time::Duration;

use dista::{Client, Result, Runtime};

const BLOCKS: u64 = 48;
const BLOCK_ROWS: u64 = 50_000;
const WORK: Duration = Duration::from_millis(250);

#[derive(serde::Serialize, serde::Deserialize)]
struct Runs(u64);

#[dista::actor]
impl Runs {
    fn new() -> Self {
        Self(0)
    }

    fn record(&mut self) {
        self.0 += 1;
    }

    fn count(&self) -> u64 {
        self.0
    }
}

#[dista::task]
fn make_block(client: &Client, runs: RunsHandle, block: u64) -> Result<Vec<u64>> {
    std::thread::sleep(WORK);
    client.get(&runs.record(client))?;
    Ok((block * BLOCK_ROWS..(block + 1) * BLOCK_ROWS).collect())
}

#[dista::task]
fn total(blocks: Vec<Vec<u64>>) -> u64 {
    blocks.iter().flatten().sum()
}

fn main() -> Result<()> {
    let rt = Runtime::start()?;
    let runs = RunsHandle::new(&rt);
    let blocks: Vec<_> = (0..BLOCKS)
        .map(|block| make_block::remote(&rt, runs, block))
        .collect();
    let total = rt.get(&total::remote(&rt, &blocks))?;
    println!(
        "total {total} of {BLOCKS} blocks in {} runs",
        rt.get(&runs.count(&rt))?
    );
    Ok(())
}
