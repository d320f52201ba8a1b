//! Letting a worker go without losing anything.
//!
//! A draining worker gets no new work. Its results move at once, its actor moves as soon as it has
//! somewhere to go, and it is dismissed when nothing is left.

use super::worker::{Phase, Worker};
use super::{Placement, PoolId};
use crate::error::{Error, Result};
use crate::head::effect::{Effect, Effects};
use crate::head::objects::Objects;
use crate::id::{JobId, PeerId};
use crate::protocol::{Dismissal, WorkerOrder};

impl Placement {
    pub(in crate::head) fn begin_drain(&mut self, worker: PeerId, reason: Dismissal) {
        let worker = self.worker_mut(worker);
        if worker.is_present() {
            worker.phase = Phase::Draining(reason);
        }
    }

    /// `worker` has a thread that will not return.
    pub(in crate::head) fn taint(&mut self, worker: PeerId) {
        let worker = self.worker_mut(worker);
        if worker.is_serving() {
            worker.phase = Phase::Tainted;
        }
    }

    /// `worker`'s link has closed. Returns whether nobody had asked for that.
    pub(in crate::head) fn disconnect(&mut self, worker: PeerId) -> bool {
        let worker = self.worker_mut(worker);
        let is_unexpected = worker.is_present();
        if is_unexpected {
            worker.phase = Phase::Disconnected;
        }
        is_unexpected
    }

    /// Drains the worker at `address` for an operator, unless work would be left with no worker.
    pub(in crate::head) fn drain_on_request(
        &mut self,
        address: &str,
        has_work: impl Fn(JobId) -> bool,
        holds_values: impl Fn(PeerId) -> bool,
        effects: &mut Effects,
    ) -> Result<()> {
        let Some(worker) = self
            .workers()
            .find(|worker| worker.site().address == address)
        else {
            let mut known: Vec<_> = self
                .workers()
                .map(|worker| &*worker.site().address)
                .collect();
            known.sort_unstable();
            let known = if known.is_empty() {
                "none".into()
            } else {
                known.join(", ")
            };
            return Err(Error::config(format!(
                "no worker has the address {address}; the head has: {known}"
            )));
        };
        let pool = &self.pools[&worker.pool()];
        let members = || self.workers_of(worker.pool());
        let is_last = worker.is_staying() && members().filter(|it| it.is_staying()).count() == 1;
        let is_needed = pool.jobs.iter().any(|&job| has_work(job))
            || pool.unplaced.len() > 0
            || members().any(|it| !it.is_idle() || holds_values(it.id()));
        if is_last && is_needed {
            let build = &pool.build;
            return Err(Error::config(format!(
                "{address} is the last worker of {build}, and work, results or an actor remain; \
                 start another first"
            )));
        }
        let id = worker.id();
        effects.send(id, WorkerOrder::Drain);
        self.begin_drain(id, Dismissal::Drained);
        Ok(())
    }

    /// Drains the worker that local mode can best spare. Returns whether there was one.
    pub(in crate::head) fn retire_one(&mut self, objects: &Objects) -> bool {
        let spare = self
            .workers()
            .filter(|worker| worker.is_available() && worker.is_serving());
        let spare =
            spare.min_by_key(|worker| (worker.running(), objects.bytes_held_by(worker.id())));
        let Some(id) = spare.map(Worker::id) else {
            return false;
        };
        self.begin_drain(id, Dismissal::Stop);
        true
    }

    /// Moves each of a pool's drains on. Returns the workers whose values must move.
    ///
    /// In local mode a worker that leaves `is_replaced`.
    pub(in crate::head) fn advance_drains(
        &mut self,
        pool: PoolId,
        is_replaced: bool,
        holds_values: impl Fn(PeerId) -> bool,
        effects: &mut Effects,
    ) -> Vec<PeerId> {
        let concerned = self
            .workers_of(pool)
            .filter(|worker| worker.is_present() && !worker.is_serving());
        let mut draining = Vec::new();
        for id in concerned.map(Worker::id).collect::<Vec<_>>() {
            let has_relief = is_replaced
                || self
                    .workers_of(pool)
                    .any(|other| other.id() != id && other.is_candidate());
            let worker = self.worker_mut(id);
            let is_empty = worker.is_idle() && !holds_values(id);
            // Nobody asked for a restart, so it must not leave the work without a worker.
            if let Phase::Tainted | Phase::Draining(Dismissal::Restart) = worker.phase {
                let may_restart = has_relief || is_empty;
                worker.phase = if may_restart {
                    Phase::Draining(Dismissal::Restart)
                } else {
                    Phase::Tainted
                };
            }
            let must_move = has_relief && !worker.is_staying();
            if let Some(guest) = worker
                .guest
                .as_mut()
                .filter(|guest| guest.is_moving != must_move)
            {
                guest.is_moving = must_move;
                effects.push(Effect::SetMoving(guest.actor, must_move));
            }
            match worker.phase {
                Phase::Draining(reason) if is_empty => {
                    worker.phase = Phase::Dismissed;
                    effects.send(id, WorkerOrder::Dismiss(reason));
                }
                Phase::Draining(_) => draining.push(id),
                _ => {}
            }
        }
        draining
    }
}
