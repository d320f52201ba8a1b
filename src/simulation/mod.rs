//! The real head, the real worker core and the real client table, with scripts in place of threads,
//! queues in place of sockets, and a simulated clock.
//!
//! One seed picks the cluster, its limits, the work and the faults. The head's tables are checked
//! after each of its turns, and an [`oracle`] judges all that it says. Once the faults have stopped,
//! every ref must settle, and once the drivers have left, nothing may remain.
//!
//! `DISTA_SIMULATION_SEEDS=N` or `A..B` picks the seeds. A single seed prints every message.

mod actor;
mod env;
mod faults;
mod link;
mod oracle;
mod plan;
mod program;
mod script;
mod server;
mod session;
mod tally;
mod worker;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::tally::Tally;
use self::world::simulate;

/// Enough for every kind of fault to fire, and every limit to be reached.
const USUAL_SEEDS: u64 = 3000;
const MAX_FAILURES: usize = 10;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("DISTA_SIMULATION_SEEDS") else {
        return 0..USUAL_SEEDS;
    };
    let number = |text: &str| {
        text.trim()
            .parse()
            .expect("DISTA_SIMULATION_SEEDS is N or A..B")
    };
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    number(start)..number(end)
}

#[test]
fn every_ref_settles_rightly_and_nothing_remains_whatever_the_faults() {
    let seeds = seeds();
    let mut tally = Tally::default();
    let count = seeds.end - seeds.start;
    let fails = |&seed: &u64| {
        let run = || simulate(seed, count == 1, &mut tally);
        let has_failed = catch_unwind(AssertUnwindSafe(run)).is_err();
        if has_failed {
            println!(
                "seed {seed} failed; see it with DISTA_SIMULATION_SEEDS={seed}..{}",
                seed + 1
            );
        }
        has_failed
    };
    let failures: Vec<_> = seeds.clone().filter(fails).take(MAX_FAILURES).collect();
    assert!(failures.is_empty(), "these seeds failed: {failures:?}");
    println!("seeds {seeds:?} passed, with:\n{tally}");
    if count >= USUAL_SEEDS {
        tally.assert_all_fired();
    }
}
