//! What the tables do when a peer comes or goes. A departure costs what the peer owned.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::Head;
use super::calls::Blame;
use super::effect::{Effect, Reason};
use super::history::Entry;
use super::jobs::Driver;
use super::members::{Departure, Role};
use super::placement::{PoolId, Worker};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{JobId, PeerId};
use crate::protocol::{
    self, Abandonment, Activity, Build, Dismissal, FromHead, Hello, HolderOrder, Inlining, Pid,
    Timing, Welcome, WorkerOrder,
};

/// How many functions the report of a worker's death names.
const NAMED_FUNCTIONS: usize = 3;

impl Head {
    pub(super) fn admit(&mut self, Hello { peer, role }: Hello) {
        let welcome = Welcome {
            keepalive: self.settings.keepalive,
            now: self.now,
            budget_share: self.settings.limits.budget_bytes / 4,
        };
        let admission = self.enter(peer, role).map(|role| {
            self.members.add(peer, role);
            if role.listens() && self.budget.inlining() != Inlining::All {
                self.effects
                    .send(peer, FromHead::Inline(self.budget.inlining()));
            }
        });
        self.effects
            .output
            .admissions
            .push(admission.map(|()| welcome));
    }

    fn enter(&mut self, peer: PeerId, role: protocol::Role) -> Result<Role> {
        if self.members.contains(peer) {
            return Err(Error::io(
                "the head",
                "it still has this process's last connection",
            ));
        }
        match role {
            protocol::Role::Admin => Ok(Role::Admin),
            protocol::Role::Supervisor => {
                if let Some(provisioner) = &mut self.provisioner {
                    provisioner.set_supervisor(peer);
                }
                Ok(Role::Supervisor)
            }
            protocol::Role::Driver(member) => {
                self.check_build(&member.build)?;
                let job = JobId::started_by(peer);
                let build = self.placement.add_job(job, member.build);
                self.jobs.start(
                    job,
                    build,
                    Driver {
                        peer,
                        node: member.node,
                        pid: member.pid,
                    },
                );
                self.calls.open_job(job);
                Ok(if self.provisioner.is_some() {
                    Role::LocalDriver(job)
                } else {
                    Role::Driver(job)
                })
            }
            protocol::Role::Worker {
                member,
                address,
                slots,
            } => {
                self.check_build(&member.build)?;
                if let Some(provisioner) = &mut self.provisioner {
                    provisioner.admit(member.pid)?;
                }
                self.placement
                    .add_worker(peer, member, address, slots, self.now);
                Ok(Role::Worker)
            }
        }
    }

    fn check_build(&self, build: &Build) -> Result<()> {
        match &self.settings.build {
            Some(own) if own.digest != build.digest => Err(own.mismatch(build)),
            _ => Ok(()),
        }
    }

    pub(super) fn set_congested(&mut self, peer: PeerId, is_congested: bool) {
        if let Some(job) = self.members.set_congested(peer, is_congested) {
            self.members.report_omitted(peer, &mut self.effects);
            self.placement.set_congested(job, is_congested);
            self.actors.touch_all_of(job, &mut self.effects);
        }
    }

    pub(super) fn link_closed(&mut self, peer: PeerId) {
        // The errors of a local worker's tasks should name the signal, which only the supervisor
        // knows. So its removal waits for that.
        let is_worker = self.placement.worker(peer).is_some();
        if !(is_worker && self.placement.disconnect(peer) && self.kill_process_of(peer)) {
            self.remove_peer(peer, Departure::Died { signal: None });
        }
    }

    /// Returns whether `peer` is a local worker, which the supervisor will kill.
    pub(super) fn kill_process_of(&mut self, peer: PeerId) -> bool {
        let local_worker = self.provisioner.as_ref().zip(self.placement.worker(peer));
        local_worker
            .is_some_and(|(provisioner, worker)| provisioner.kill(worker.pid(), &mut self.effects))
    }

    pub(super) fn process_exited(
        &mut self,
        pid: Pid,
        signal: Option<i32>,
        failure: Option<String>,
    ) {
        let Some(provisioner) = &mut self.provisioner else {
            return;
        };
        let had_joined = provisioner.exited(pid);
        let worker = self.placement.worker_with_pid(pid);
        let was_in_setup = worker
            .and_then(|worker| self.placement.worker(worker))
            .is_some_and(Worker::has_died_in_setup);
        if let Some(worker) = worker {
            self.remove_peer(worker, Departure::Died { signal });
        }
        match failure {
            Some(why) if !had_joined => self.placement.start_failed(&why),
            Some(why) if was_in_setup && signal.is_none() => {
                self.placement.explain_setup_death(&why)
            }
            _ => {}
        }
    }

    pub(super) fn remove_peer(&mut self, peer: PeerId, departure: Departure) {
        match self.members.remove(peer, &mut self.effects) {
            Some(Role::Worker) => self.remove_worker(peer, departure),
            Some(Role::Driver(job)) => self.end_job(job, peer),
            // Local mode ends with its driver, and whatever that leaves goes with the processes.
            Some(Role::LocalDriver(_) | Role::Supervisor) => self.stop(),
            Some(Role::Admin) | None => {}
        }
    }

    fn end_job(&mut self, job: JobId, driver: PeerId) {
        self.jobs.driver_left(job);
        let why = Error::new(
            ErrorKind::Cancelled,
            "cancelled, because its driver has left",
        );
        for call in self.calls.begin_closing_job(job) {
            self.abort(call, Reason::Verbatim(why.clone()), Abandonment::Evict);
        }
        self.actors.end_job(job, &mut self.effects);
        self.forget_holder(driver, self.jobs[job].pool(), "its driver has left");
        self.placement.remove_job(job, &mut self.effects);
        self.calls.close_job(job);
        self.jobs.remove(job);
    }

    fn remove_worker(&mut self, id: PeerId, departure: Departure) {
        let site = Rc::clone(self.placement.worker(id).expect("a known worker").site());
        let how = format!("the worker at {} {departure}", site.address);
        let worker = self.placement.remove_worker(id, &how);
        self.checkpoints.worker_left(id, worker.pool());

        // A cancelled task that still runs is a suspect too, though nothing is left to charge.
        let has_suspect = worker.attempts().any(|(_, attempt)| !attempt.is_waiting());
        let loss = Error::new(ErrorKind::WorkerDied, &how);
        let timing = Timing {
            start_nanos: self.now.as_nanos() as u64,
            ..Timing::default()
        };
        // Each goes to the front of its lane, so the last goes first.
        for (call, attempt) in worker.attempts().collect::<Vec<_>>().into_iter().rev() {
            self.demand.attempt_ended(call);
            if self.calls.contains(call) {
                let entry = Entry {
                    job: attempt.job,
                    site: Rc::clone(&site),
                    function: attempt.function,
                    activity: Activity::Loss,
                    timing,
                };
                self.history.record(entry, Some(&loss));
            }
            let blame = match departure {
                Departure::Overrun => Blame::Nobody,
                _ if has_suspect && attempt.is_waiting() => Blame::Bystander,
                // Nobody knows which of the tasks that were sent ahead had started.
                _ => Blame::Suspect,
            };
            self.calls
                .attempt_lost(call, blame, &how, &mut self.effects);
        }
        if let Some(actor) = worker.actor() {
            self.actors
                .update(actor, &mut self.effects, |actor, effects| {
                    actor.host_died(departure, &how, effects)
                });
        }
        let how = how + &while_running(&worker);
        if !worker.was_dismissed() {
            for &job in self.placement.jobs_of(worker.pool()) {
                self.effects.push(Effect::Notice(job, how.clone()));
            }
        }
        self.forget_holder(id, worker.pool(), &how);
    }

    /// A driver or a worker has gone, with its refs and the values that it held.
    fn forget_holder(&mut self, peer: PeerId, pool: PoolId, how: &str) {
        self.objects.lose(peer, how, &mut self.effects);
        self.objects.release_all(peer.into(), &mut self.effects);
        self.route_effects();
        self.moves
            .peer_left(peer, self.now, &self.objects, &mut self.effects);
        self.probes
            .holder_left(peer, &self.objects, &mut self.effects);
        self.route_effects();
        let drivers = self
            .placement
            .jobs_of(pool)
            .iter()
            .filter_map(|&job| self.jobs.driver_of(job));
        for other in drivers.chain(self.placement.workers_of(pool).map(Worker::id)) {
            self.effects.send(other, HolderOrder::Gone(peer));
        }
    }

    pub(super) fn stop(&mut self) {
        // Actors end first, so that their checkpoints go too.
        for job in self.jobs.ids() {
            self.actors.end_job(job, &mut self.effects);
        }
        while let Some(effect) = self.effects.pop() {
            // Drivers learn that the head has gone, and not that their actors have.
            if !matches!(effect, Effect::Abort(..)) {
                self.route(effect);
            }
        }
        self.delete_stale_checkpoints();
        for worker in self.placement.workers() {
            self.effects
                .send(worker.id(), WorkerOrder::Dismiss(Dismissal::Stop));
        }
        self.effects.output.is_finished = true;
    }
}

/// Names what a worker may have been running, which may be why it went.
fn while_running(worker: &Worker) -> String {
    let running = worker
        .attempts()
        .filter(|(_, attempt)| !attempt.is_waiting());
    let names: BTreeSet<_> = running
        .map(|(_, attempt)| worker.site().build.name(attempt.function))
        .collect();
    let mut listed: Vec<_> = names.iter().copied().take(NAMED_FUNCTIONS).collect();
    if names.len() > NAMED_FUNCTIONS {
        listed.push("another task");
    }
    if listed.is_empty() {
        String::new()
    } else {
        format!(" while running {}", listed.join(" or "))
    }
}
