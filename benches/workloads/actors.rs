//! Calls to one actor.

use serde::{Deserialize, Serialize};

use crate::common::Result;
use crate::common::figure::Figure;
use crate::common::measure::{self, FLOOD};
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
    let rt = runtime()?;
    let counter = CounterHandle::new(&rt);
    measure::flood(FLOOD, |calls| {
        let refs: Vec<_> = calls.map(|_| counter.add(&rt, 1_i64)).collect();
        Ok(rt.get_all(&refs)?)
    })
}
