//! What all simulated processes share.

use std::time::Duration;

use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::actor::State;
use super::oracle::Oracle;
use super::plan::Plan;
use super::program::Body;
use super::tally::Tally;
use crate::id::{ObjectId, PeerId, SnapshotId};

pub(super) const NEVER: Duration = Duration::MAX;

pub(super) struct Env<'a> {
    pub(super) now: Duration,
    pub(super) rng: Rng,
    pub(super) plan: &'a Plan,
    pub(super) bodies: &'a [Body],
    pub(super) oracle: Oracle<'a>,
    pub(super) tally: &'a mut Tally,
    /// Indexed by peer.
    pub(super) stores: Vec<Store>,
    /// A snapshot's word is a position here.
    pub(super) saved_states: Vec<State>,
    /// The checkpoint folder.
    pub(super) checkpoints: FxHashMap<SnapshotId, u64>,
    pub(super) is_traced: bool,
}

/// The large values of one process. Others read it directly.
#[derive(Default)]
pub(super) struct Store {
    pub(super) held: FxHashMap<ObjectId, u64>,
    pub(super) copies: FxHashMap<ObjectId, u64>,
    pub(super) is_unreachable: bool,
}

impl Env<'_> {
    pub(super) fn store(&mut self, process: PeerId) -> &mut Store {
        &mut self.stores[process.number() as usize]
    }

    pub(super) fn delay(&mut self) -> Duration {
        Duration::from_micros(self.rng.u64(1..=self.plan.max_delay_micros))
    }

    pub(super) fn trace(&self, event: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>12?} {event}", self.now);
        }
    }
}
