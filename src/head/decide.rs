//! Hands out work, once all that had arrived has been applied.

use std::time::Duration;

use super::Head;
use super::actors::Surroundings;
use super::demand::Graph;
use super::members::Departure;
use super::placement::{Census, PoolId, Prospect, Worker};
use super::route::tables;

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
            let surroundings = Surroundings {
                objects: &self.objects,
                costs: self.placement.costs(self.jobs[job].pool()),
                is_wanted: &|call| self.calls.contains(call),
                is_congested: self.placement.is_congested(job),
                pipeline: self.settings.pipeline,
                limits: &self.settings.limits,
            };
            self.actors.advance(actor, surroundings, &mut self.effects);
            self.route_effects();
        }
    }

    fn advance_drains(&mut self, pool: PoolId) {
        let holds_values =
            |worker| self.objects.held_by(worker).len() + self.moves.incoming(worker) > 0;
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
        if provisioner.provide(&census, self.actors.len(), &mut self.effects)
            && self.placement.retire_one(&self.objects)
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
