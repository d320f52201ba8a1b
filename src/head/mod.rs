//! The head: it decides what runs where, and knows where every result is.
//!
//! [`Head`] does no I/O, reads no clock and draws no random number, so the same events always give
//! the same output. It never decodes a user's value or carries a large one. [`server`] is the thin
//! loop that connects it to sockets.
//!
//! Its state is a set of tables with private fields. A table may read another, but changes only
//! itself, and leaves an [`Effect`](effect::Effect) for whatever must follow elsewhere.
//! [`Head::apply`] is the only way in: it hands an event to the tables that it concerns, and then
//! routes effects until none is left. An event costs what it touches.
//!
//! `Head` itself only connects the tables, in five files: [`peers`], [`submit`] and [`receive`] for
//! events, [`route`] for effects, and [`decide`] for handing out work.

mod actors;
mod backlog;
mod budget;
mod calls;
mod checkpoints;
mod decide;
mod demand;
mod effect;
mod history;
#[cfg(test)]
mod invariants;
mod jobs;
mod members;
mod moves;
mod objects;
mod peers;
mod placement;
mod probes;
mod provisioner;
mod receive;
mod route;
mod server;
mod settings;
mod start;
mod status;
mod submit;

use std::time::Duration;

use self::actors::Actors;
use self::backlog::Backlogs;
use self::budget::Budget;
use self::calls::Calls;
use self::checkpoints::Checkpoints;
use self::demand::Demand;
use self::effect::Effects;
pub(crate) use self::effect::Output;
use self::history::History;
use self::jobs::Jobs;
use self::members::Members;
use self::moves::Moves;
use self::objects::Objects;
use self::placement::Placement;
use self::probes::Probes;
use self::provisioner::Provisioner;
#[cfg(test)]
pub(crate) use self::settings::Limits;
pub(crate) use self::settings::{DEFAULT_PIPELINE, Settings};
pub(crate) use self::start::{serve_cluster, serve_local};
use crate::id::PeerId;
use crate::protocol::{Hello, ToHead};

/// Everything that can happen to a head.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// The time since the head started, for the events that follow.
    Time(Duration),
    /// A peer asks to be let in. The answer is in [`Output::admissions`].
    Hello(Box<Hello>),
    /// Some bytes have come from a peer, so it lives.
    Heard(PeerId),
    Message(PeerId, ToHead),
    /// Messages for a peer are piling up.
    Congested(PeerId),
    Uncongested(PeerId),
    Closed(PeerId),
    /// All that had arrived has been applied, so it is time to hand out work.
    Decide,
}

pub(crate) struct Head {
    settings: Settings,
    now: Duration,
    effects: Effects,

    members: Members,
    jobs: Jobs,
    calls: Calls,
    objects: Objects,
    moves: Moves,
    probes: Probes,
    demand: Demand,
    placement: Placement,
    actors: Actors,
    backlogs: Backlogs,
    budget: Budget,
    checkpoints: Checkpoints,
    /// Only local mode has one.
    provisioner: Option<Provisioner>,
    history: History,
}

impl Head {
    pub(crate) fn new(settings: Settings) -> Self {
        let limits = settings.limits;
        Self {
            now: Duration::ZERO,
            effects: Effects::default(),
            members: Members::new(settings.keepalive),
            jobs: Jobs::new(limits),
            calls: Calls::new(limits),
            objects: Objects::default(),
            moves: Moves::new(limits),
            probes: Probes::default(),
            demand: Demand::default(),
            placement: Placement::new(settings.pipeline, limits),
            actors: Actors::default(),
            backlogs: Backlogs::new(limits.backlog_bytes),
            budget: Budget::new(limits.budget_bytes),
            checkpoints: Checkpoints::default(),
            provisioner: settings.local_workers.map(Provisioner::new),
            history: History::new(limits),
            settings,
        }
    }

    #[inline]
    pub(crate) fn apply(&mut self, event: Event) {
        if self.effects.output.is_finished {
            return;
        }
        match event {
            Event::Time(now) => self.now = now,
            Event::Hello(hello) => self.admit(*hello),
            Event::Heard(peer) => self.members.heard(peer),
            // Once the head has given up on a peer, nothing more that the peer says counts.
            Event::Message(peer, _) if !self.members.contains(peer) => {}
            Event::Message(peer, message) => self.receive(peer, message),
            Event::Congested(peer) => self.set_congested(peer, true),
            Event::Uncongested(peer) => self.set_congested(peer, false),
            Event::Closed(peer) => self.link_closed(peer),
            Event::Decide => self.decide(),
        }
        self.route_effects();
    }

    /// What the events so far have asked of the world. The caller takes what it carries out.
    pub(crate) fn output(&mut self) -> &mut Output {
        &mut self.effects.output
    }
}
