//! Giving each actor a worker of its own.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::worker::{Guest, Reservation, Worker};
use super::{Placement, PoolId};
use crate::head::effect::{Effect, Effects};
use crate::head::objects::Objects;
use crate::id::{ActorId, JobId, PeerId};
use crate::protocol::{FromHead, WorkerOrder};

/// The actors that need a worker, oldest first.
#[derive(Default)]
pub(super) struct Unplaced {
    order: BTreeMap<u64, (ActorId, JobId)>,
    positions: FxHashMap<ActorId, u64>,
}

impl Unplaced {
    pub(super) fn len(&self) -> usize {
        self.order.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (ActorId, JobId)> {
        self.order.values().copied()
    }

    fn push(&mut self, actor: ActorId, job: JobId) {
        let position = self.order.last_key_value().map_or(0, |(last, _)| last + 1);
        self.order.insert(position, (actor, job));
        self.positions.insert(actor, position);
    }

    fn remove(&mut self, actor: ActorId) {
        if let Some(position) = self.positions.remove(&actor) {
            self.order.remove(&position);
        }
    }
}

impl Worker {
    pub(super) fn may_host(&self, actor: ActorId) -> bool {
        !self.former_actors.contains(&actor)
    }
}

impl Placement {
    pub(in crate::head) fn needs_host(&mut self, actor: ActorId, job: JobId) {
        self.pool_mut(self.queues[&job].pool)
            .unplaced
            .push(actor, job);
    }

    pub(in crate::head) fn actor_ended(&mut self, actor: ActorId, job: JobId) {
        self.pool_mut(self.queues[&job].pool).unplaced.remove(actor);
    }

    pub(in crate::head) fn unhost(&mut self, id: PeerId, now: Duration, effects: &mut Effects) {
        let Some(worker) = self.workers.get_mut(&id) else {
            return;
        };
        let guest = worker.guest.take().expect("a host");
        // An actor leaves a serving worker only by ending.
        if !worker.is_serving() {
            worker.former_actors.push(guest.actor);
        }
        worker.note_progress(now);
        effects.send(id, WorkerOrder::Unhost);
        effects.send(id, FromHead::ActorLeft(guest.actor));
    }

    /// Gives free workers to actors. An actor that finds none reserves one, unless one `is_coming`.
    pub(in crate::head) fn place_actors(
        &mut self,
        pool: PoolId,
        is_coming: bool,
        objects: &Objects,
        effects: &mut Effects,
    ) {
        for id in &self.pools[&pool].workers {
            self.workers
                .get_mut(id)
                .expect("a known worker")
                .reservation = None;
        }
        if self.pools[&pool].unplaced.len() == 0 {
            return;
        }
        let mut candidates: Vec<_> = self
            .workers_of(pool)
            .filter(|worker| worker.is_available())
            .collect();
        candidates.sort_by_key(|worker| {
            (
                worker.active(),
                worker.waiting(),
                objects.bytes_held_by(worker.id()),
            )
        });
        let mut pairs = Vec::new();
        for (actor, _) in self.pools[&pool].unplaced.iter() {
            if candidates.is_empty() {
                break;
            }
            if let Some(position) = candidates.iter().position(|worker| worker.may_host(actor)) {
                pairs.push((actor, candidates.remove(position).id()));
            }
        }
        for (actor, id) in pairs {
            let worker = self.worker_mut(id);
            // If no other worker is coming, tasks that only wait may stay. They may be waiting for
            // this very actor.
            if worker.is_idle() || worker.active() == 0 && !is_coming {
                worker.guest = Some(Guest {
                    actor,
                    is_moving: false,
                });
                self.pool_mut(pool).unplaced.remove(actor);
                effects.push(Effect::Host(actor, id));
            } else if !is_coming {
                worker.reservation = Some(Reservation::Actor);
            }
        }
    }
}
