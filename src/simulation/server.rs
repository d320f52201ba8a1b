//! What stands in for the head's server: read, decide, write. The oracle hears all of it.

use std::time::Duration;

use super::env::{Env, NEVER};
use super::link::Upward;
use super::tally::Event as Seen;
use super::world::{Life, Process};
use crate::head::{Event, Head, Output, Settings};
use crate::id::PeerId;
use crate::protocol::{ToHead, WorkerReport};

pub(super) struct Server {
    pub(super) head: Head,
    /// A second head, which gets the same events and must give the same output.
    twin: Option<Head>,
    pub(super) due: Duration,
    pub(super) is_finished: bool,
    /// Drivers that are slow to read, and until when.
    congestions: Vec<(PeerId, Duration)>,
}

impl Server {
    pub(super) fn new(settings: &Settings, has_twin: bool) -> Self {
        Self {
            head: Head::new(settings.clone()),
            twin: has_twin.then(|| Head::new(settings.clone())),
            due: Duration::ZERO,
            is_finished: false,
            congestions: Vec::new(),
        }
    }

    pub(super) fn congest(&mut self, driver: PeerId, until: Duration) {
        self.congestions.push((driver, until));
        self.due = Duration::ZERO;
    }

    pub(super) fn turn(&mut self, env: &mut Env<'_>, processes: &mut [Process]) {
        let now = env.now;
        self.apply(env, processes, Event::Time(now));
        for index in 0..processes.len() {
            while let Some(message) = processes[index].session.up.pop(now) {
                self.read(env, processes, index, message);
            }
        }
        for (driver, until) in self.congestions.clone() {
            let is_congested = now < until;
            env.oracle.set_congested(driver, is_congested);
            self.apply(
                env,
                processes,
                if is_congested {
                    Event::Congested(driver)
                } else {
                    Event::Uncongested(driver)
                },
            );
        }
        self.congestions.retain(|&(_, until)| now < until);

        env.oracle.find_deadlocks(&self.head);
        let wake_at = self.apply(env, processes, Event::Decide).wake_at;
        if self.is_finished {
            self.due = NEVER;
            for process in processes.iter_mut().filter(|process| !process.is_cut_off) {
                process.cut_off(env);
            }
            return;
        }
        self.head.check();
        if wake_at > now {
            env.oracle.check_free_slots(&self.head, env.tally);
        }
        let due = wake_at.max(now + Duration::from_micros(1));
        self.due = self
            .congestions
            .iter()
            .fold(due, |due, &(_, until)| due.min(until));
    }

    fn read(
        &mut self,
        env: &mut Env<'_>,
        processes: &mut [Process],
        index: usize,
        message: Upward,
    ) {
        let peer = processes[index].session.peer;
        match message {
            _ if self.is_finished => {}
            Upward::Hello(hello) => {
                let output = self.apply(env, processes, Event::Hello(hello.clone().into()));
                let process = &mut processes[index];
                process.is_cut_off = output.admissions[0].is_err();
                assert!(
                    !process.is_cut_off || process.life == Life::Ended,
                    "{peer:?} is refused"
                );
                if !process.is_cut_off {
                    env.oracle.joined(hello);
                }
            }
            Upward::Closed => {
                processes[index].is_cut_off = true;
                env.oracle.link_closed(peer);
                self.apply(env, processes, Event::Closed(peer));
            }
            Upward::Message(message) if processes[index].is_cut_off => {
                env.tally.note(Seen::LateMessageRefused);
                let output = self.apply(env, processes, Event::Message(peer, message));
                assert!(
                    output.messages.is_empty(),
                    "the head has answered a peer that it had fenced"
                );
            }
            Upward::Message(message) => {
                self.apply(env, processes, Event::Heard(peer));
                env.trace(format_args!("{} -> {message:?}", peer.number()));
                env.oracle.head_hears(peer, &message, &self.head, env.tally);
                let ended = match &message {
                    ToHead::Worker(WorkerReport::Done(done)) => Some(done.id),
                    _ => None,
                };
                self.apply(env, processes, Event::Message(peer, message));
                if let Some((call, actor)) = ended.zip(self.head.actor_hosted_by(peer)) {
                    env.oracle.accepted(peer, actor, call);
                }
            }
        }
    }

    /// Applies one event, and delivers what comes of it.
    fn apply(&mut self, env: &mut Env<'_>, processes: &mut [Process], event: Event) -> Output {
        let twins_output = self
            .twin
            .as_mut()
            .map(|twin| take_output(twin, event.clone()));
        let output = take_output(&mut self.head, event);
        if let Some(twins) = twins_output {
            assert_eq!(
                format!("{output:?}"),
                format!("{twins:?}"),
                "the same events gave another output"
            );
        }
        self.is_finished = output.is_finished;

        for &peer in &output.closings {
            let held = env.stores[peer.number() as usize].held.keys().copied();
            env.oracle.head_drops(peer, held, env.tally);
        }
        for (to, message) in &output.messages {
            env.trace(format_args!("{} <- {message:?}", to.number()));
        }
        env.oracle.head_says(&output, &self.head, env.tally);
        for (to, message) in &output.messages {
            if let Some(process) = linked(processes, *to) {
                process.session.down.push(env, Some(message.clone()));
            }
        }
        for &peer in &output.closings {
            if let Some(process) = linked(processes, peer) {
                env.tally.add(
                    Seen::FrozenPeerFenced,
                    matches!(process.life, Life::FrozenUntil(_)).into(),
                );
                process.cut_off(env);
            }
        }
        output
    }
}

fn linked(processes: &mut [Process], peer: PeerId) -> Option<&mut Process> {
    processes
        .iter_mut()
        .find(|process| process.session.peer == peer && !process.is_cut_off)
}

fn take_output(head: &mut Head, event: Event) -> Output {
    head.apply(event);
    let output = std::mem::take(head.output());
    head.output().is_finished = output.is_finished;
    output
}
