//! Calls to one actor.

use dista::{Client, Runtime};
use serde::{Deserialize, Serialize};

use crate::common::figure::Figure;
use crate::common::measure::{self, FLOOD};
use crate::common::{Result, WORKERS};
use crate::runtime;

#[derive(Serialize, Deserialize)]
struct Counter {
    total: i64,
}

#[dista::actor]
impl Counter {
    fn new() -> Self {
        Self { total: 0 }
    }

    fn add(&mut self, amount: i64) -> i64 {
        self.total += amount;
        self.total
    }
}

pub fn actor_sync() -> Result<Vec<Figure>> {
    let rt = runtime()?;
    let counter = CounterHandle::new(&rt);
    measure::round_trips(|_| Ok(rt.get(&counter.add(&rt, 1_i64))?))
}

pub fn actor_flood() -> Result<Vec<Figure>> {
    flood(&*runtime()?)
}

/// The same flood, with a checkpoint written and synced after every 10,000 calls.
pub fn actor_checkpoints() -> Result<Vec<Figure>> {
    let folder = tempfile::tempdir()?;
    let settings = Runtime::builder().workers(WORKERS);
    let rt = settings
        .checkpoint_uri(folder.path().to_string_lossy())
        .start()?;
    flood(&rt.with_checkpoint_every(10_000))
}

fn flood(client: &Client) -> Result<Vec<Figure>> {
    let counter = CounterHandle::new(client);
    measure::flood(FLOOD, |calls| {
        let refs: Vec<_> = calls.map(|_| counter.add(client, 1_i64)).collect();
        Ok(client.get_all(&refs)?)
    })
}
