//! What a seed's cluster is like, and what will happen to it.

use std::time::Duration;

use fastrand::Rng;

use super::faults::{Fault, GENTLE, HARSH};
use super::program::Mix;
use crate::head::{self, Settings};
use crate::worker::core;

pub(super) const KEEPALIVE: Duration = Duration::from_millis(200);
/// The sizes of stored values. A medium one fills an actor's log, and a huge one passes its limit.
pub(super) const SMALL_BYTES: u64 = 100 << 10;
pub(super) const MEDIUM_BYTES: u64 = 20 << 20;
pub(super) const HUGE_BYTES: u64 = 300 << 20;

pub(super) struct Plan {
    pub(super) is_local: bool,
    pub(super) builds: usize,
    pub(super) drivers: usize,
    pub(super) workers: usize,
    pub(super) max_slots: u32,
    pub(super) head: Settings,
    pub(super) worker_limits: core::Limits,
    /// The unfinished calls of one account.
    pub(super) max_queued: u64,
    pub(super) max_delay_micros: u64,
    /// Many workers fail their setup, or die in it.
    pub(super) has_bad_setups: bool,
    pub(super) mix: Mix,
    /// Latest first.
    pub(super) faults: Vec<(Duration, Fault)>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Plan {
    pub(super) fn new(rng: &mut Rng) -> Self {
        let is_local = rng.u8(..5) == 0;
        let is_harsh = rng.u8(..4) > 0;
        let drivers = if is_local || rng.u8(..4) > 0 { 1 } else { 2 };
        let workers = rng.usize(1..=3);
        let mut faults = Vec::new();
        let mut time = Duration::ZERO;
        for _ in 0..rng.usize(1..=8) {
            let max_gap_micros = pick(rng, &[1_000, 8_000, 16_000, 40_000]);
            time += Duration::from_micros(rng.u64(..max_gap_micros));
            let kinds = if is_harsh && rng.u8(..3) > 0 {
                HARSH
            } else {
                GENTLE
            };
            faults.insert(0, (time, pick(rng, kinds)));
        }
        let limits = head_limits(rng);
        Self {
            is_local,
            builds: rng.usize(1..=drivers),
            drivers,
            workers,
            max_slots: pick(rng, &[1, 2, 4]),
            head: Settings {
                build: None,
                pipeline: rng.u32(1..=3),
                keepalive: KEEPALIVE,
                has_checkpoint_uri: rng.bool(),
                local_workers: is_local.then_some(workers),
                limits,
            },
            worker_limits: core::Limits {
                waiters: pick(rng, &[limits.crowded_waiters + 1, 1024, 1024]),
                eviction_grace: Duration::from_millis(15),
                stall: Duration::from_millis(2),
                drain: Duration::from_secs(60),
            },
            max_queued: pick(rng, &[1, 3, u64::MAX, u64::MAX]),
            max_delay_micros: pick(rng, &[50, 500, 3_000]),
            has_bad_setups: is_harsh && rng.u8(..8) == 0,
            mix: Mix {
                has_actors: rng.u8(..3) > 0,
                has_cycles: rng.u8(..5) == 0,
                has_crashes: is_harsh && rng.bool(),
                has_huge_values: rng.u8(..3) == 0,
            },
            faults,
        }
    }
}

fn head_limits(rng: &mut Rng) -> head::Limits {
    head::Limits {
        budget_bytes: pick(rng, &[200, 64 << 20, 64 << 20]),
        backlog_bytes: pick(rng, &[1, 16 << 20]),
        crowded_waiters: pick(rng, &[1, 2, 3, 128]),
        excused_deaths: pick(rng, &[1, 100]),
        setup_deaths: rng.u32(1..=3),
        no_worker_patience: Duration::from_millis(pick(rng, &[5, 30])),
        local_actors: pick(rng, &[2, 256]),
        input_frame_bytes: pick(rng, &[30, 4 << 20]),
        move_bytes: pick(rng, &[SMALL_BYTES, 64 << 20]),
        history_entries: 8,
        ..head::Limits::default()
    }
}
