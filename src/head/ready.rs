//! One driver's ready tasks, in the order that they should run.

use std::collections::{BTreeMap, VecDeque};

use super::workers::NodeId;
use crate::id::Id;

/// The greatest lane runs first. Deep tasks end the waits of their ancestors, and consumers free
/// the memory of their inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    pub(super) depth: u16,
    pub(super) is_consumer: bool,
    /// Where most of the input bytes are.
    pub(super) node: Option<NodeId>,
}

/// A task that is cancelled stays in its lane until it is met, or until such tasks are many.
#[derive(Default)]
pub(super) struct Ready {
    lanes: BTreeMap<Lane, VecDeque<Id>>,
    len: usize,
}

impl Ready {
    #[inline]
    pub(super) fn push(&mut self, lane: Lane, id: Id, is_first: bool) {
        let lane = self.lanes.entry(lane).or_default();
        if is_first {
            lane.push_front(id)
        } else {
            lane.push_back(id)
        }
        self.len += 1;
    }

    /// The first task of the best lane that passes `test`.
    #[inline]
    pub(super) fn peek(&self, test: impl Fn(&Lane) -> bool) -> Option<(Lane, Id)> {
        self.lanes
            .iter()
            .rev()
            .find(|(lane, _)| test(lane))
            .map(|(&lane, ids)| (lane, ids[0]))
    }

    #[inline]
    pub(super) fn pop(&mut self, lane: Lane) {
        let ids = self
            .lanes
            .get_mut(&lane)
            .expect("a lane that was peeked at");
        ids.pop_front();
        self.len -= 1;
        if ids.is_empty() {
            self.lanes.remove(&lane);
        }
    }

    /// Drops the tasks that have ended, if they outnumber the `live` ones.
    pub(super) fn forget_some(&mut self, live: u64, is_live: impl Fn(Id) -> bool) {
        if self.len as u64 > 2 * live {
            self.lanes.retain(|_, ids| {
                ids.retain(|&id| is_live(id));
                !ids.is_empty()
            });
            self.len = self.lanes.values().map(VecDeque::len).sum();
        }
    }
}
