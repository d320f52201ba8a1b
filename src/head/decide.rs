//! Hands out work, once all that had arrived has been applied.

use std::time::Duration;

use super::Head;
use super::actors::{Actor, Surroundings};
use super::budget::Usage;
use super::demand::{Graph, Rank};
use super::members::Departure;
use super::placement::{Census, PoolId, Prospect, Worker};
use super::route::tables;
use super::settings::Limits;
use crate::protocol::FromHead;

impl Head {
    pub(super) fn decide(&mut self) {
        self.effects.output.wake_at = Duration::MAX;
        for peer in self.members.beat(self.now, &mut self.effects) {
            self.kill_process_of(peer);
            self.remove_peer(peer, Departure::Silent(self.settings.keepalive));
        }
        let graph = Graph {
            calls: &self.calls,
            objects: &self.objects,
            actors: &self.actors,
        };
        self.demand
            .break_deadlock(self.now, graph, &mut self.effects);
        self.advance_actors();
        self.feed_starved_actors();
        self.review_budget();

        let pools = self.placement.pools();
        for &pool in &pools {
            self.schedule(pool);
        }
        let prospect = self.provision();
        for &pool in &pools {
            self.placement.reject_hopeless(
                pool,
                prospect,
                self.now,
                tables!(self),
                &mut self.effects,
            );
        }
        // What fails now may end a wait or a drain.
        if self.effects.has_any() {
            self.effects.wake_at(self.now);
            self.route_effects();
        }
        self.delete_stale_checkpoints();
        let starvation = |job| {
            self.placement
                .starvation(job, self.calls.progress(job).ready)
        };
        self.jobs.hint(self.now, starvation, &mut self.effects);
        self.effects.shrink();
    }

    /// An actor that is behind may have to wait for a feeder that is held back, as when later calls
    /// have got their inputs first.
    fn feed_starved_actors(&mut self) {
        if self.backlogs.behind().next().is_none() {
            return;
        }
        let behind = self
            .backlogs
            .behind()
            .filter_map(|actor| self.actors.get(actor));
        let starved = behind.flat_map(Actor::starved_calls).collect();
        let graph = Graph {
            calls: &self.calls,
            objects: &self.objects,
            actors: &self.actors,
        };
        self.demand
            .raise(starved, Rank::LOWEST, graph, &mut self.effects);
        self.route_effects();
    }

    fn review_budget(&mut self) {
        let usage = Usage {
            results: self.objects.inline_bytes(),
            arguments: self.calls.totals().queued_bytes,
        };
        if let Some(inlining) = self.budget.update(usage) {
            self.members
                .broadcast(&FromHead::Inline(inlining), &mut self.effects);
        }
    }

    /// Whether the heap is worth giving back.
    pub(super) fn take_recovery(&mut self) -> bool {
        self.budget.take_recovery()
    }

    fn schedule(&mut self, pool: PoolId) {
        self.advance_drains(pool);
        let census = self.census().filter(|census| !census.has_failed_setup);
        self.placement
            .place_actors(pool, census.is_some(), &self.objects, &mut self.effects);
        self.advance_actors();

        let can_isolate =
            self.provisioner
                .as_ref()
                .zip(census)
                .is_some_and(|(provisioner, census)| {
                    provisioner.has_room_for_spare(&census, self.actors.len())
                });
        self.placement.dispatch(
            pool,
            can_isolate,
            self.now,
            tables!(self),
            &mut self.effects,
        );
        self.route_effects();
        self.placement.recall(pool, self.now, &mut self.effects);
    }

    fn advance_actors(&mut self) {
        self.route_effects();
        while let Some((actor, job)) = self.actors.next_dirty() {
            // All the logs together stay within a budget's worth.
            let limits = self.settings.limits;
            let share = limits.budget_bytes / self.actors.len() as u64;
            let limits = Limits {
                snapshot_at_bytes: limits.snapshot_at_bytes.min(share),
                ..limits
            };
            let surroundings = Surroundings {
                objects: &self.objects,
                costs: self.placement.costs(self.jobs[job].pool()),
                is_wanted: &|call| self.calls.contains(call),
                is_congested: self.placement.is_congested(job),
                pipeline: self.settings.pipeline,
                limits: &limits,
            };
            self.actors.advance(actor, surroundings, &mut self.effects);
            self.route_effects();
        }
    }

    fn advance_drains(&mut self, pool: PoolId) {
        let holds_values =
            |worker| self.objects.count_held_by(worker) + self.moves.incoming(worker) > 0;
        let is_replaced = self.provisioner.is_some();
        let draining =
            self.placement
                .advance_drains(pool, is_replaced, holds_values, &mut self.effects);
        if !draining.is_empty() {
            let staying = self
                .placement
                .workers_of(pool)
                .filter(|worker| worker.is_staying());
            let targets: Vec<_> = staying.map(Worker::id).collect();
            for worker in draining {
                self.moves
                    .evacuate(worker, &targets, self.now, &self.objects, &mut self.effects);
            }
        }
        // An actor that can move at once leaves its worker ready to be dismissed.
        if self.effects.has_any() {
            self.effects.wake_at(self.now);
            self.advance_actors();
        }
    }

    /// `None` on a cluster.
    fn census(&self) -> Option<Census> {
        self.provisioner
            .as_ref()
            .map(|_| self.placement.census(tables!(self)))
    }

    /// In local mode, has workers forked or retired.
    fn provision(&mut self) -> Prospect {
        let census = self.census();
        let Some((provisioner, census)) = self.provisioner.as_mut().zip(census) else {
            return Prospect::Unknown;
        };
        let has_work = self.calls.totals().ready > 0 || census.unplaced_actors > 0;
        if provisioner.provide(
            &census,
            self.actors.len(),
            has_work,
            self.now,
            &mut self.effects,
        ) && self.placement.retire_one(&self.objects)
        {
            self.effects.wake_at(self.now);
        }
        if provisioner.is_forking() {
            Prospect::Forking
        } else {
            Prospect::Nobody
        }
    }

    pub(super) fn delete_stale_checkpoints(&mut self) {
        // A draining worker finishes deleting before it exits.
        let choose = |pool| {
            self.placement
                .workers_of(pool)
                .find(|it| it.is_present())
                .map(Worker::id)
        };
        self.checkpoints.delete_stale(choose, &mut self.effects);
    }
}
