//! Who is connected, and whether they still answer.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::time::Duration;

use nix::sys::signal::Signal;
use rustc_hash::FxHashMap;

use super::effect::Effects;
use crate::id::{JobId, PeerId};
use crate::protocol::{BEATS_PER_KEEPALIVE, FromHead, Omission, Printed};

pub(super) struct Members {
    peers: FxHashMap<PeerId, Member>,
    beat: Duration,
    next_beat: Duration,
}

struct Member {
    role: Role,
    /// `None` for a peer that owes no heartbeats.
    silent_beats: Option<u32>,
    /// It is not reading what the head sends.
    is_congested: bool,
    /// The lines of its tasks' output that were dropped meanwhile.
    omitted_lines: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Driver(JobId),
    /// A debugger may pause it, and its death closes the link anyway, so it is not timed.
    LocalDriver(JobId),
    Worker,
    Admin,
    Supervisor,
}

impl Role {
    /// Whether it reads messages that it has not asked for.
    pub(super) fn listens(self) -> bool {
        !matches!(self, Self::Admin | Self::Supervisor)
    }
}

/// How a peer went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Departure {
    Died {
        signal: Option<i32>,
    },
    Silent(Duration),
    /// Its drain ran out of time, which is no fault of its tasks.
    Overrun,
}

impl Members {
    pub(super) fn new(keepalive: Duration) -> Self {
        let beat = keepalive / BEATS_PER_KEEPALIVE;
        Self {
            peers: FxHashMap::default(),
            beat,
            next_beat: beat,
        }
    }

    #[inline]
    pub(super) fn contains(&self, peer: PeerId) -> bool {
        self.peers.contains_key(&peer)
    }

    pub(super) fn add(&mut self, peer: PeerId, role: Role) {
        let owes_heartbeats = matches!(role, Role::Driver(_) | Role::Worker);
        let member = Member {
            role,
            silent_beats: owes_heartbeats.then_some(0),
            is_congested: false,
            omitted_lines: 0,
        };
        self.peers.insert(peer, member);
    }

    /// Fences `peer`: its link is closed, and is never resumed.
    pub(super) fn remove(&mut self, peer: PeerId, effects: &mut Effects) -> Option<Role> {
        let member = self.peers.remove(&peer)?;
        effects.output.closings.push(peer);
        Some(member.role)
    }

    pub(super) fn heard(&mut self, peer: PeerId) {
        if let Some(Member {
            silent_beats: Some(beats),
            ..
        }) = self.peers.get_mut(&peer)
        {
            *beats = 0;
        }
    }

    /// Returns the job that `peer` drives.
    pub(super) fn set_congested(&mut self, peer: PeerId, is_congested: bool) -> Option<JobId> {
        let member = self.peers.get_mut(&peer)?;
        member.is_congested = is_congested;
        match member.role {
            Role::Driver(job) | Role::LocalDriver(job) => Some(job),
            _ => None,
        }
    }

    /// Sends `message` to every driver and worker.
    pub(super) fn broadcast(&self, message: &FromHead, effects: &mut Effects) {
        let listening = self
            .peers
            .iter()
            .filter(|(_, member)| member.role.listens());
        for peer in listening.map(|(&peer, _)| peer).collect::<BTreeSet<_>>() {
            effects.send(peer, message.clone());
        }
    }

    /// Passes a worker's output on to `driver`, or counts it if the driver is not reading.
    pub(super) fn pass_on(
        &mut self,
        worker: PeerId,
        driver: PeerId,
        printed: Printed,
        effects: &mut Effects,
    ) {
        match self.peers.get_mut(&driver) {
            Some(member) if member.is_congested => member.omitted_lines += printed.lines(),
            _ => effects.send(driver, FromHead::Printed(Some(worker), printed)),
        }
    }

    /// Tells a driver that reads again how much output it has missed.
    pub(super) fn report_omitted(&mut self, driver: PeerId, effects: &mut Effects) {
        if let Some(member) = self.peers.get_mut(&driver)
            && !member.is_congested
            && member.omitted_lines > 0
        {
            let count = std::mem::take(&mut member.omitted_lines);
            let omitted = Printed::Omitted(count, Omission::SlowDriver);
            effects.send(driver, FromHead::Printed(None, omitted));
        }
    }

    /// Sends heartbeats if they are due. Returns the peers that have been silent for too long.
    pub(super) fn beat(&mut self, now: Duration, effects: &mut Effects) -> Vec<PeerId> {
        let mut silent = Vec::new();
        if now >= self.next_beat {
            self.next_beat = now + self.beat;
            let mut peers: Vec<_> = self.peers.iter_mut().collect();
            peers.sort_unstable_by_key(|(peer, _)| **peer);
            for (&peer, member) in peers {
                if let Some(beats) = &mut member.silent_beats {
                    *beats += 1;
                    if *beats > BEATS_PER_KEEPALIVE {
                        silent.push(peer);
                    }
                }
                if member.role.listens() && !member.is_congested {
                    effects.send(peer, FromHead::Heartbeat);
                }
            }
        }
        effects.wake_at(self.next_beat);
        silent
    }
}

impl Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Died { signal: None } => f.write_str("ended"),
            Self::Died {
                signal: Some(number),
            } => {
                let name = Signal::try_from(number).map_or("unnamed", Signal::as_str);
                let hint = if name == "SIGSEGV" {
                    ", as on a stack overflow"
                } else {
                    ""
                };
                write!(f, "was killed by signal {number} ({name}){hint}")
            }
            Self::Silent(time) => write!(f, "was silent for {time:?}"),
            Self::Overrun => f.write_str("ran out of time to drain"),
        }
    }
}
