//! Who is connected: joining, heartbeats and leaving.

use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::ready::Ready;
use super::schedule::Cost;
use super::status::Progress;
use super::workers::{Departure, Worker};
use super::{Head, Known};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{Id, Origin};
use crate::protocol::{
    BEATS_PER_KEEPALIVE, Build, FromHead, FunctionId, Hello, HolderOrder, Pid, Role, Ticket,
    Welcome,
};

pub(super) struct Peer {
    /// `None` for a peer that owes no heartbeats.
    silent_beats: Option<u32>,
    /// Queries that wait to learn whether this peer lives: who asked, and for which values.
    pub(super) doubts: Vec<(Origin, Ticket, Vec<Id>)>,
}

/// A build's digest, as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct CrewId(u64);

/// The drivers and the workers of one build.
pub(super) struct Crew {
    pub(super) build: Rc<Build>,
    pub(super) jobs: Vec<Origin>,
    /// In the order that they joined.
    pub(super) workers: Vec<Origin>,
    /// Oldest first.
    pub(super) homeless_actors: Vec<Origin>,
    /// Some workers are being kept free for those.
    pub(super) has_reservations: bool,
    /// What a call of each function has lately cost.
    pub(super) costs: Vec<Option<Cost>>,
    /// The service that the job most recently served had had.
    pub(super) service: u64,
    /// Checkpoints that the next worker should delete: their actor and serial.
    pub(super) stale_checkpoints: Vec<(Origin, u64)>,
}

impl Crew {
    pub(super) fn name(&self, function: FunctionId) -> &str {
        self.build
            .functions
            .get(function.0 as usize)
            .map_or("", String::as_str)
    }
}

/// A driver, with all the work that descends from it.
pub(super) struct Job {
    pub(super) crew: CrewId,
    pub(super) node: String,
    pub(super) pid: Pid,
    pub(super) ready: Ready,
    pub(super) progress: Progress,
    /// The cost of what it has been sent. The least served goes first.
    pub(super) service: u64,
    /// The driver is not reading its results, so no more are made.
    pub(super) is_congested: bool,
    pub(super) starved_since: Option<Duration>,
    pub(super) was_hinted: bool,
    /// Why its actors have died, unless they were killed.
    pub(super) epitaphs: FxHashMap<Origin, Error>,
}

impl Head {
    pub(crate) fn join(&mut self, Hello { origin, role }: Hello) -> Result<Welcome> {
        if self.peers.contains_key(&origin) {
            return Err(Error::io(
                "the head",
                "it still has this process's last connection",
            ));
        }
        let owes_heartbeats = match role {
            Role::Admin => false,
            Role::Supervisor => {
                if let Some(fleet) = &mut self.fleet {
                    fleet.supervisor = Some(origin);
                }
                false
            }
            Role::Driver(member) => {
                let crew = self.enter_crew(member.build)?;
                self.crews.at(crew).jobs.push(origin);
                self.jobs
                    .insert(origin, Job::new(crew, member.node, member.pid));
                // A debugger may pause a local driver, and its death closes the link anyway.
                self.fleet.is_none()
            }
            Role::Worker {
                member,
                address,
                slots,
            } => {
                if let Some(fleet) = &mut self.fleet {
                    fleet.admit(member.pid)?;
                }
                let id = self.enter_crew(member.build)?;
                let crew = self.crews.at(id);
                crew.workers.push(origin);
                let worker = Worker::new(
                    id,
                    &crew.build,
                    member.node,
                    member.pid,
                    address,
                    slots,
                    self.now,
                );
                self.workers.insert(origin, worker);
                true
            }
        };
        self.peers.insert(
            origin,
            Peer {
                silent_beats: owes_heartbeats.then_some(0),
                doubts: Vec::new(),
            },
        );
        Ok(Welcome {
            keepalive: self.settings.keepalive,
            now: self.now,
        })
    }

    fn enter_crew(&mut self, build: Build) -> Result<CrewId> {
        if let Some(own) = self
            .settings
            .build
            .as_ref()
            .filter(|own| own.digest != build.digest)
        {
            return Err(own.mismatch(&build));
        }
        let id = CrewId(FxBuildHasher.hash_one(&build.digest));
        self.crews.entry(id).or_insert_with(|| Crew {
            costs: vec![None; build.functions.len()],
            build: build.into(),
            jobs: Vec::new(),
            workers: Vec::new(),
            homeless_actors: Vec::new(),
            has_reservations: false,
            service: 0,
            stale_checkpoints: Vec::new(),
        });
        Ok(id)
    }

    /// Some bytes have come from `peer`.
    pub(crate) fn heard(&mut self, peer: Origin) {
        if let Some(Peer {
            silent_beats: Some(beats),
            ..
        }) = self.peers.get_mut(&peer)
        {
            *beats = 0;
        }
    }

    /// Says whether messages for `peer` are piling up.
    pub(crate) fn set_congested(&mut self, peer: Origin, is_congested: bool) {
        if let Some(job) = self.jobs.get_mut(&peer) {
            job.is_congested = is_congested;
            self.stir_actors_of(peer);
        }
    }

    pub(super) fn beat(&mut self) {
        let mut silent = Vec::new();
        for (&origin, peer) in &mut self.peers {
            if let Some(beats) = &mut peer.silent_beats {
                *beats += 1;
                if *beats > BEATS_PER_KEEPALIVE {
                    silent.push(origin);
                }
            }
            let is_listening = self.jobs.get(&origin).is_some_and(|job| !job.is_congested);
            if is_listening || self.workers.contains_key(&origin) {
                self.outbox.send(origin, FromHead::Heartbeat);
            }
        }
        for origin in silent {
            self.kill_process_of(origin);
            self.remove_peer(origin, Departure::Silent(self.settings.keepalive));
        }
    }

    /// The link to `peer` has ended.
    pub(crate) fn closed(&mut self, peer: Origin) {
        if !self.outbox.is_finished && !self.await_exit_of(peer) {
            self.remove_peer(peer, Departure::Died { signal: None });
        }
    }

    pub(super) fn remove_peer(&mut self, origin: Origin, departure: Departure) {
        let Some(peer) = self.peers.remove(&origin) else {
            return;
        };
        self.outbox.closings.push(origin);
        let is_supervisor = self
            .fleet
            .as_ref()
            .is_some_and(|fleet| fleet.supervisor == Some(origin));
        let is_driver = self.jobs.contains_key(&origin);
        if let Some(crew) = self
            .remove_job(origin)
            .or_else(|| self.remove_worker(origin, departure))
        {
            self.fail_doomed();
            self.release_all_of(origin);
            self.restart_moves_to(origin);
            let Crew {
                jobs,
                workers,
                stale_checkpoints,
                ..
            } = &self.crews[&crew];
            jobs.iter()
                .chain(workers)
                .for_each(|&other| self.outbox.send(other, HolderOrder::Gone(origin)));
            if jobs.is_empty() && workers.is_empty() && stale_checkpoints.is_empty() {
                self.crews.remove(&crew);
            }
        }
        self.settle_doubts(peer.doubts);
        if is_supervisor || is_driver && self.fleet.is_some() {
            self.stop();
        }
    }

    fn remove_job(&mut self, driver: Origin) -> Option<CrewId> {
        let crew = self.jobs.get(&driver)?.crew;
        // Work that goes with its driver has not failed.
        let failed = self.counters.progress.failed;
        let why = Error::new(
            ErrorKind::Cancelled,
            "cancelled, because its driver has left",
        );
        for id in self.tasks.select(|_, task| task.driver == driver) {
            self.abort(id, why.clone(), true);
        }
        self.end_actors_of(driver);
        self.fail_doomed();
        self.counters.progress.failed = failed;

        let is_with_driver = |stored: &crate::protocol::Stored| stored.holder.origin == driver;
        self.lose(
            self.objects
                .select(|_, object| object.stored().is_some_and(is_with_driver)),
        );
        self.fail_doomed();
        self.jobs.remove(&driver);
        self.crews.at(crew).jobs.retain(|&other| other != driver);
        Some(crew)
    }
}

impl Job {
    fn new(crew: CrewId, node: String, pid: Pid) -> Self {
        Self {
            crew,
            node,
            pid,
            ready: Ready::default(),
            progress: Progress::default(),
            service: 0,
            is_congested: false,
            starved_since: None,
            was_hinted: false,
            epitaphs: FxHashMap::default(),
        }
    }
}
