//! The links between simulated processes and the head.

use std::collections::VecDeque;
use std::time::Duration;

use super::env::{Env, NEVER};
use crate::protocol::{Hello, ToHead};

/// One direction of a link: messages in order, each with the time that it arrives.
pub(super) struct Wire<T>(VecDeque<(Duration, T)>);

pub(super) enum Upward {
    Hello(Hello),
    Message(ToHead),
    Closed,
}

impl<T> Wire<T> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn push(&mut self, env: &mut Env<'_>, message: T) {
        let latest = self
            .0
            .back()
            .map_or(Duration::ZERO, |&(arrival, _)| arrival);
        // Messages often share a write.
        let shares = latest > env.now && env.rng.u8(..4) > 0;
        let arrival = if shares {
            latest
        } else {
            latest.max(env.now + env.delay())
        };
        self.0.push_back((arrival, message));
    }

    pub(super) fn due(&self) -> Duration {
        self.0.front().map_or(NEVER, |&(arrival, _)| arrival)
    }

    pub(super) fn pop(&mut self, now: Duration) -> Option<T> {
        self.0
            .pop_front_if(|(arrival, _)| *arrival <= now)
            .map(|(_, message)| message)
    }

    /// What has been sent so far arrives before anything else happens.
    pub(super) fn expedite(&mut self) {
        for (arrival, _) in &mut self.0 {
            *arrival = Duration::ZERO;
        }
    }

    /// Only the first `count` messages had been written.
    pub(super) fn truncate(&mut self, count: usize) {
        self.0.truncate(count);
    }
}
