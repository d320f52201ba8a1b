//! Letting a worker go without losing anything.
//!
//! A draining worker gets no new work. Its results move at once, its actor moves as soon as it has
//! somewhere to go, and it is dismissed when nothing is left.

use std::time::Duration;

use super::objects::Object;
use super::peers::CrewId;
use super::workers::{Phase, Worker};
use super::{Head, Known};
use crate::error::{Error, Result};
use crate::id::{Id, Origin};
use crate::protocol::{Dismissal, HolderOrder, Stored, Value, WorkerOrder};

/// The most that one worker is asked to adopt at a time, so that several share a large move.
const MOVE_BYTES: u64 = 64 << 20;
const ADOPTION_RETRY: Duration = Duration::from_secs(1);

impl Worker {
    pub(super) fn is_empty(&self) -> bool {
        self.assigned.len() == 0
            && self.held.is_empty()
            && self.actor.is_none()
            && self.adopting == 0
    }
}

impl Head {
    pub(super) fn begin_drain(&mut self, origin: Origin, reason: Dismissal) {
        let worker = self.workers.at(origin);
        if worker.is_live() {
            worker.unmoved = worker.held.keys().copied().collect();
            worker.unmoved.sort_unstable();
        }
        if worker.phase != Phase::Leaving {
            worker.phase = Phase::Draining(reason);
        }
    }

    pub(super) fn drain_on_request(&mut self, address: &str) -> Result<()> {
        let found = self
            .workers
            .iter()
            .find(|(_, worker)| worker.site.address == address);
        let Some((&origin, worker)) = found else {
            let mut known: Vec<_> = self
                .workers
                .values()
                .map(|worker| &*worker.site.address)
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
        let crew = &self.crews[&worker.crew];
        let is_last = worker.is_live()
            && crew
                .workers
                .iter()
                .filter(|other| self.workers[other].is_live())
                .count()
                == 1;
        let has_work = crew
            .jobs
            .iter()
            .any(|job| self.jobs[job].progress.unfinished() > 0)
            || !crew.homeless_actors.is_empty()
            || crew
                .workers
                .iter()
                .any(|other| !self.workers[other].is_empty());
        if is_last && has_work {
            return Err(Error::config(format!(
                "{address} is the last worker of {}, and work, results or an actor remain; start another first",
                crew.build
            )));
        }
        self.outbox.send(origin, WorkerOrder::Drain);
        self.begin_drain(origin, Dismissal::Drained);
        Ok(())
    }

    pub(super) fn tend_drains(&mut self, crew: CrewId) {
        let members = self.crews[&crew].workers.iter().copied();
        let concerned = members.filter(|origin| {
            !matches!(self.workers[origin].phase, Phase::Serving | Phase::Leaving)
        });
        for origin in concerned.collect::<Vec<_>>() {
            let mut others = self.crews[&crew]
                .workers
                .iter()
                .filter(|&&other| other != origin);
            let has_relief =
                self.fleet.is_some() || others.any(|other| self.workers[other].is_available());
            let worker = self.workers.at(origin);
            match worker.phase {
                Phase::Worn if has_relief => self.begin_drain(origin, Dismissal::Renew),
                // Nobody asked for this drain, so it must not leave the tasks without a worker.
                Phase::Draining(Dismissal::Renew) if !has_relief => worker.phase = Phase::Worn,
                _ => {}
            }
            if let Some(actor) = self.workers[&origin].actor {
                self.set_moving(actor, has_relief && !self.workers[&origin].is_live());
                self.advance_actors();
            }
            let Phase::Draining(reason) = self.workers[&origin].phase else {
                continue;
            };
            self.move_results(origin, crew);
            let worker = self.workers.at(origin);
            if worker.is_empty() {
                worker.phase = Phase::Leaving;
                self.outbox.send(origin, WorkerOrder::Dismiss(reason));
            }
        }
    }

    fn move_results(&mut self, from: Origin, crew: CrewId) {
        while !self.workers[&from].unmoved.is_empty() {
            let targets = self.crews[&crew]
                .workers
                .iter()
                .map(|origin| (*origin, &self.workers[origin]));
            let targets =
                targets.filter(|(_, worker)| worker.is_live() && worker.adopts_after <= self.now);
            let best = targets.min_by_key(|(_, worker)| (worker.adopting, worker.held_bytes));
            let Some((target, _)) = best else { return };

            let (source, mut values, mut bytes) = (self.workers.at(from), Vec::new(), 0);
            while bytes < MOVE_BYTES
                && let Some(id) = source.unmoved.pop()
            {
                if source.held.contains_key(&id) && !self.adopters.contains_key(&id) {
                    let stored = self.objects[id].stored().expect("held, so stored");
                    bytes += stored.len;
                    values.push((id, stored.clone()));
                    self.adopters.insert(id, target);
                }
            }
            if !values.is_empty() {
                self.workers.at(target).adopting += values.len();
                self.outbox.send(target, HolderOrder::Adopt(values));
            }
        }
    }

    pub(super) fn adopted(&mut self, adopter: Origin, id: Id, copy: Result<Stored>) {
        self.adopters.remove(&id);
        if let Some(worker) = self.workers.get_mut(&adopter) {
            worker.adopting -= 1;
            if copy.is_err() {
                worker.adopts_after = self.now + ADOPTION_RETRY;
            }
        }
        let is_needed = self.objects.get(id).and_then(Object::stored).is_some();
        match copy.clone() {
            Ok(copy) if is_needed => {
                self.counters.results_moved += u64::from(self.workers.contains_key(&adopter));
                self.settle(id, Ok(Value::Stored(copy.into())));
            }
            Ok(_) => self.vacate(id, adopter),
            Err(_) => self.move_again(id),
        }
        let outcome = copy.map(drop);
        self.resume_entrusting(id, outcome.clone());
        self.snapshot_adopted(id, adopter, outcome);
    }

    /// `adopter` has left, with what it was copying.
    pub(super) fn restart_moves_to(&mut self, adopter: Origin) {
        let mut ids: Vec<_> = self
            .adopters
            .extract_if(|_, to| *to == adopter)
            .map(|(id, _)| id)
            .collect();
        ids.sort_unstable();
        for id in ids {
            self.move_again(id);
            self.resume_entrusting(id, Ok(()));
        }
    }

    fn move_again(&mut self, id: Id) {
        let holder = self
            .objects
            .get(id)
            .and_then(Object::stored)
            .map(|stored| stored.holder.origin);
        if let Some(holder) = holder.and_then(|holder| self.workers.get_mut(&holder)) {
            holder.unmoved.push(id);
        }
    }
}
