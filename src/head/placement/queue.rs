//! One job's ready tasks, in the order that they should run.

use std::collections::{BTreeMap, VecDeque};

use super::{NodeId, Tables, Turn};
use crate::head::calls::{Call, Suspicion};
use crate::head::demand::Rank;
use crate::id::{ActorId, CallId, PeerId};

/// Tasks that any worker would treat alike. Whatever can keep a task from a free slot is part of its
/// lane, so a task that has to wait holds up no other.
///
/// The greatest lane runs first. Tasks that have been sent before have waited longest, demanded
/// tasks end waits, deep tasks keep the queue short, and consumers free the memory of their inputs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    pub(super) suspicion: Suspicion,
    /// The workers that could not reach an input.
    pub(super) refused_by: Option<Box<[PeerId]>>,
    pub(super) demand: Rank,
    pub(super) depth: u16,
    /// The actor that was behind when these feeders of it were about to start.
    pub(super) feeds: Option<ActorId>,
    pub(super) is_consumer: bool,
    /// Where most of the input bytes are.
    pub(super) node: Option<NodeId>,
}

impl Lane {
    /// Its tasks are retries after a crash or a refusal. Such lanes are few, and come first.
    fn is_retry(&self) -> bool {
        self.suspicion != Suspicion::None || self.refused_by.is_some()
    }

    pub(super) fn is_refused_by(&self, worker: PeerId) -> bool {
        self.refused_by
            .as_ref()
            .is_some_and(|workers| workers.contains(&worker))
    }

    /// The lane in which one of its tasks must wait instead, because it feeds an actor that is behind.
    #[inline]
    fn held_back(&self, id: CallId, tables: Tables<'_>) -> Option<Self> {
        let actor = tables
            .backlogs
            .overfed_by(id, tables.calls, tables.objects)?;
        let may_wait = self.demand == Rank::NONE && !self.is_retry();
        may_wait.then(|| Self {
            feeds: Some(actor),
            ..self.clone()
        })
    }

    /// The call, unless this entry for it is out of date.
    #[inline]
    fn current<'a>(&self, id: CallId, tables: Tables<'a>) -> Option<&'a Call> {
        tables
            .calls
            .get(id)
            .filter(|_| tables.demand.rank(id) == self.demand)
    }
}

/// An entry is out of date if its task has ended, or has moved to a lane of higher rank. It stays
/// until it is met, or until such entries are many.
#[derive(Default)]
pub(super) struct ReadyQueue {
    lanes: BTreeMap<Lane, VecDeque<CallId>>,
    len: usize,
}

/// What came of asking a queue for a task.
pub(super) enum Taken<'a> {
    Task(CallId, &'a Call),
    /// An entry was dropped or held back, so asking again may give more.
    Skipped,
    Nothing,
}

impl ReadyQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn push(&mut self, lane: Lane, id: CallId, turn: Turn) {
        let lane = self.lanes.entry(lane).or_default();
        match turn {
            Turn::First => lane.push_front(id),
            Turn::Last => lane.push_back(id),
        }
        self.len += 1;
    }

    /// Whether a lane of at least the rank `least` passes `suits`.
    pub(super) fn has(&self, least: Rank, suits: impl Fn(&Lane) -> bool) -> bool {
        let mut lanes = self
            .lanes
            .keys()
            .rev()
            .take_while(|lane| lane.is_retry() || lane.demand >= least);
        lanes.any(|lane| lane.demand >= least && suits(lane))
    }

    /// Takes the first task of the best such lane, if it passes `can_start`.
    #[inline]
    pub(super) fn take<'a>(
        &mut self,
        least: Rank,
        suits: impl Fn(&Lane) -> bool,
        can_start: impl Fn(&Call) -> bool,
        tables: Tables<'a>,
    ) -> Taken<'a> {
        let mut lanes = self
            .lanes
            .iter_mut()
            .rev()
            .take_while(|(lane, _)| lane.is_retry() || lane.demand >= least);
        let Some((lane, ids)) = lanes.find(|(lane, _)| lane.demand >= least && suits(lane)) else {
            return Taken::Nothing;
        };
        let id = ids[0];
        let held_back = lane.held_back(id, tables);
        let taken = match lane.current(id, tables).filter(|_| held_back.is_none()) {
            Some(call) if can_start(call) => Taken::Task(id, call),
            Some(_) => return Taken::Nothing,
            None => Taken::Skipped,
        };
        ids.pop_front();
        self.len -= 1;
        if ids.is_empty() {
            let lane = lane.clone();
            self.lanes.remove(&lane);
        }
        if let Some(lane) = held_back {
            self.push(lane, id, Turn::Last);
        }
        taken
    }

    /// The troubled lanes that have a task.
    pub(super) fn retry_lanes(&self, tables: Tables<'_>) -> impl Iterator<Item = &Lane> {
        let troubled = self
            .lanes
            .iter()
            .rev()
            .take_while(|(lane, _)| lane.is_retry());
        troubled
            .filter(move |(lane, ids)| ids.iter().any(|&id| lane.current(id, tables).is_some()))
            .map(|(lane, _)| lane)
    }

    /// Takes every task of the lanes that pass `test`.
    pub(super) fn take_all(
        &mut self,
        test: impl Fn(&Lane) -> bool,
        tables: Tables<'_>,
    ) -> Vec<CallId> {
        let mut taken = Vec::new();
        for (lane, ids) in self.lanes.extract_if(.., |lane, _| test(lane)) {
            self.len -= ids.len();
            taken.extend(
                ids.into_iter()
                    .filter(|&id| lane.current(id, tables).is_some()),
            );
        }
        taken
    }

    /// Drops the entries that are out of date, if they outnumber the `live` ones.
    pub(super) fn tidy(&mut self, live: u64, tables: Tables<'_>) {
        if self.len as u64 > 2 * live {
            self.lanes.retain(|lane, ids| {
                ids.retain(|&id| lane.current(id, tables).is_some());
                !ids.is_empty()
            });
            self.len = self.lanes.values().map(VecDeque::len).sum();
        }
    }

    #[cfg(test)]
    pub(super) fn tasks(&self, tables: Tables<'_>) -> impl Iterator<Item = CallId> {
        self.lanes.iter().flat_map(move |(lane, ids)| {
            ids.iter()
                .copied()
                .filter(move |&id| lane.current(id, tables).is_some())
        })
    }
}
