//! One worker as the head sees it: its standing, and the attempts that take its slots.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use super::{Cost, NodeId, PoolId, WINDOW_NANOS};
use crate::error::Error;
use crate::head::demand::Rank;
use crate::head::history::Site;
use crate::id::{ActorId, CallId, IdMap, JobId, PeerId};
use crate::protocol::{Dismissal, FunctionId, Pid};

pub(in crate::head) struct Worker {
    id: PeerId,
    pool: PoolId,
    site: Rc<Site>,
    node: NodeId,
    pid: Pid,
    slots: usize,

    pub(super) setup: Setup,
    pub(super) phase: Phase,
    pub(super) guest: Option<Guest>,
    /// Actors that have moved away. A thread of theirs may linger, so they must not come back.
    pub(super) former_actors: Vec<ActorId>,
    pub(super) reservation: Option<Reservation>,
    pub(super) backlog: Backlog,
    /// Why it last failed to fetch an input, unless it has fetched one since.
    pub(super) fetch_problem: Option<Error>,

    attempts: IdMap<CallId, Attempt>,
    /// The expected cost of the active attempts.
    load: u64,
    /// The ranks of the waiting attempts.
    waiters: BTreeSet<Rank>,
    blocked: usize,
    /// The job of each attempt that waits for room to make more calls.
    throttled: Vec<JobId>,
    /// An attempt that must have the worker to itself.
    exclusive: Option<CallId>,
    /// When a slot last changed hands, or the worker stopped being idle.
    progressed_at: Duration,
}

/// How a worker's setup functions have fared.
pub(super) enum Setup {
    Running,
    Passed,
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Serving,
    /// It has a stuck thread, and serves until it can restart without losing anything.
    Tainted,
    Draining(Dismissal),
    Dismissed,
    /// Its link has closed, and the supervisor has yet to say how it ended.
    Disconnected,
}

/// The actor on a worker.
#[derive(Clone, Copy)]
pub(super) struct Guest {
    pub(super) actor: ActorId,
    pub(super) is_moving: bool,
}

/// Why a worker is being left to run empty, so that a flood of tasks cannot starve what needs that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reservation {
    Actor,
    LastAttempt,
}

/// What may be done about the tasks that a worker has not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backlog {
    Flowing,
    RecallingSome,
    /// The worker is stalled once it has answered.
    RecallingAll,
    /// Its slots are taken for long, so nothing is sent ahead until one changes hands.
    Stalled,
}

/// One sending of a task to a worker.
pub(in crate::head) struct Attempt {
    pub(in crate::head) job: JobId,
    pub(in crate::head) function: FunctionId,
    cost: Cost,
    state: AttemptState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AttemptState {
    /// It has a slot, or is queued for one.
    Active,
    Waiting {
        rank: Rank,
        is_for_room: bool,
    },
    /// Its slot is lent, because it seems blocked on something that a waiting task holds.
    Blocked,
}

impl Attempt {
    pub(in crate::head) fn is_waiting(&self) -> bool {
        matches!(self.state, AttemptState::Waiting { .. })
    }
}

impl Worker {
    pub(super) fn new(id: PeerId, site: Site, pid: Pid, slots: u32, now: Duration) -> Self {
        Self {
            id,
            pool: PoolId::of(&site.build),
            node: NodeId(FxBuildHasher.hash_one(&site.node)),
            site: site.into(),
            pid,
            slots: slots.max(1) as usize,
            setup: Setup::Running,
            phase: Phase::Serving,
            guest: None,
            former_actors: Vec::new(),
            reservation: None,
            backlog: Backlog::Flowing,
            fetch_problem: None,
            attempts: IdMap::default(),
            load: 0,
            waiters: BTreeSet::new(),
            blocked: 0,
            throttled: Vec::new(),
            exclusive: None,
            progressed_at: now,
        }
    }

    pub(in crate::head) fn id(&self) -> PeerId {
        self.id
    }

    pub(in crate::head) fn pool(&self) -> PoolId {
        self.pool
    }

    pub(in crate::head) fn site(&self) -> &Rc<Site> {
        &self.site
    }

    pub(in crate::head) fn pid(&self) -> Pid {
        self.pid
    }

    pub(super) fn node(&self) -> NodeId {
        self.node
    }

    pub(in crate::head) fn slots(&self) -> usize {
        self.slots
    }

    pub(in crate::head) fn actor(&self) -> Option<ActorId> {
        self.guest.map(|guest| guest.actor)
    }

    pub(in crate::head) fn progressed_at(&self) -> Duration {
        self.progressed_at
    }

    pub(in crate::head) fn attempts(&self) -> impl Iterator<Item = (CallId, &Attempt)> {
        self.attempts.iter()
    }

    pub(in crate::head) fn has_attempt(&self, call: CallId) -> bool {
        self.attempts.contains(call)
    }

    pub(super) fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Whether it will stay, as far as anyone knows.
    pub(in crate::head) fn is_staying(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Tainted)
    }

    pub(in crate::head) fn was_dismissed(&self) -> bool {
        self.phase == Phase::Dismissed
    }

    /// Whether it still obeys orders.
    pub(in crate::head) fn is_present(&self) -> bool {
        !matches!(self.phase, Phase::Dismissed | Phase::Disconnected)
    }

    /// Whether it can run tasks, now or once its setup has passed.
    pub(super) fn is_candidate(&self) -> bool {
        self.is_staying() && self.guest.is_none() && !matches!(self.setup, Setup::Failed(_))
    }

    /// Whether it can run tasks now.
    #[inline]
    pub(super) fn is_available(&self) -> bool {
        self.is_candidate() && matches!(self.setup, Setup::Passed)
    }

    #[inline]
    pub(super) fn takes_tasks(&self) -> bool {
        self.is_available()
            && self.reservation != Some(Reservation::Actor)
            && self.exclusive.is_none()
    }

    pub(in crate::head) fn has_died_in_setup(&self) -> bool {
        matches!(
            (&self.setup, self.phase),
            (Setup::Running, Phase::Serving | Phase::Disconnected)
        )
    }

    /// Whether it has no task and no actor.
    pub(in crate::head) fn is_idle(&self) -> bool {
        self.attempts.is_empty() && self.guest.is_none()
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    /// The tasks that have a slot, or are queued for one.
    #[inline]
    pub(super) fn active(&self) -> usize {
        self.attempts.len() - self.waiters.len() - self.blocked
    }

    /// A blocked task's slot is lent only for as long as some task here waits.
    #[inline]
    fn usable_slots(&self) -> usize {
        if self.waiters.is_empty() {
            self.slots.saturating_sub(self.blocked)
        } else {
            self.slots
        }
    }

    #[inline]
    pub(super) fn has_free_slot(&self) -> bool {
        self.active() < self.usable_slots()
    }

    /// The tasks that were sent ahead.
    pub(in crate::head) fn queued(&self) -> usize {
        self.active().saturating_sub(self.usable_slots())
    }

    /// The tasks that have started.
    pub(in crate::head) fn running(&self) -> usize {
        self.attempts.len() - self.queued()
    }

    pub(super) fn load_per_slot(&self) -> u64 {
        self.load / self.slots as u64
    }

    #[inline]
    pub(super) fn has_room_ahead(&self, pipeline: u32) -> bool {
        let is_short = self.active() < self.slots * pipeline as usize
            || self.load < WINDOW_NANOS * self.slots as u64;
        pipeline > 1 && self.backlog == Backlog::Flowing && self.blocked == 0 && is_short
    }

    /// The least rank of a task of `job` that it takes next.
    #[inline]
    pub(super) fn least_rank(&self, job: JobId, crowded_waiters: usize) -> Rank {
        let Some(&newest) = self.waiters.last() else {
            return Rank::NONE;
        };
        // Starting another producer in the slot of one that waits for room would defeat that wait.
        let throttled = self.throttled.iter().filter(|&&other| other == job).count();
        let is_crowded = self.waiters.len() >= crowded_waiters
            || throttled > 0 && self.active() + throttled >= self.slots;
        if self.blocked > 0 && (is_crowded || self.active() + self.blocked >= self.slots) {
            // The slot is lent for the sake of a waiter, and nobody knows which.
            Rank::LOWEST
        } else if is_crowded || !self.has_free_slot() {
            newest
        } else {
            Rank::NONE
        }
    }

    #[inline]
    pub(super) fn add_attempt(
        &mut self,
        call: CallId,
        job: JobId,
        function: FunctionId,
        cost: Cost,
        now: Duration,
    ) {
        if self.has_free_slot() {
            self.progressed_at = now;
        }
        self.attempts.insert(
            call,
            Attempt {
                job,
                function,
                cost,
                state: AttemptState::Active,
            },
        );
        self.load += cost.nanos();
    }

    pub(super) fn keep_for(&mut self, call: CallId) {
        self.exclusive = Some(call);
    }

    #[inline]
    pub(super) fn remove_attempt(&mut self, call: CallId) -> Option<Attempt> {
        let attempt = self.attempts.remove(call)?;
        self.leave_state(call, attempt.job, attempt.state, attempt.cost);
        Some(attempt)
    }

    pub(super) fn set_state(&mut self, call: CallId, state: AttemptState, now: Duration) {
        let Some(attempt) = self.attempts.get_mut(call) else {
            return;
        };
        let before = std::mem::replace(&mut attempt.state, state);
        let Attempt { job, cost, .. } = *attempt;
        self.leave_state(call, job, before, cost);
        match state {
            AttemptState::Active => self.load += cost.nanos(),
            AttemptState::Waiting { rank, is_for_room } => {
                self.waiters.insert(rank);
                self.throttled.extend(is_for_room.then_some(job));
            }
            AttemptState::Blocked => self.blocked += 1,
        }
        self.note_progress(now);
    }

    #[inline]
    fn leave_state(&mut self, call: CallId, job: JobId, state: AttemptState, cost: Cost) {
        match state {
            AttemptState::Active => self.load -= cost.nanos(),
            AttemptState::Waiting { rank, is_for_room } => {
                self.waiters.remove(&rank);
                if is_for_room {
                    self.throttled.extract_if(.., |other| *other == job).next();
                }
            }
            AttemptState::Blocked => self.blocked -= 1,
        }
        // What it waits for may need this very worker.
        self.exclusive.take_if(|exclusive| *exclusive == call);
    }

    /// A slot has changed hands.
    #[inline]
    pub(super) fn note_progress(&mut self, now: Duration) {
        self.progressed_at = now;
        self.backlog = match self.backlog {
            Backlog::RecallingSome | Backlog::RecallingAll => Backlog::RecallingSome,
            Backlog::Flowing | Backlog::Stalled => Backlog::Flowing,
        };
    }

    #[cfg(test)]
    pub(super) fn check(&self) {
        let with =
            |test: fn(AttemptState) -> bool| self.attempts().filter(move |(_, it)| test(it.state));
        let load = with(|state| state == AttemptState::Active).map(|(_, it)| it.cost.nanos());
        assert_eq!(self.load, load.sum::<u64>());
        assert_eq!(
            self.blocked,
            with(|state| state == AttemptState::Blocked).count()
        );
        assert_eq!(
            self.waiters.len(),
            with(|state| matches!(state, AttemptState::Waiting { .. })).count()
        );
        assert!(self.exclusive.is_none_or(|call| self.has_attempt(call)));
    }
}
