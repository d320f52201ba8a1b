//! The tasks that a worker has been sent and has not started.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::id::CallId;
use crate::protocol::Run;

/// A task that has its inputs.
pub(crate) struct Task<F> {
    pub(crate) run: Run,
    /// `None` if they were at hand, and are still in `run`.
    pub(crate) fetched: Option<F>,
}

pub(super) struct Queue<F> {
    ready: VecDeque<Task<F>>,
    /// Oldest first.
    fetching: Vec<Run>,
}

impl<F> Default for Queue<F> {
    fn default() -> Self {
        Self {
            ready: VecDeque::new(),
            fetching: Vec::new(),
        }
    }
}

impl<F> Queue<F> {
    pub(super) fn len(&self) -> usize {
        self.ready.len() + self.fetching.len()
    }

    pub(super) fn is_fetching(&self, id: CallId) -> bool {
        self.fetching.iter().any(|run| run.id == id)
    }

    #[inline]
    pub(super) fn push(&mut self, task: Task<F>) {
        self.ready.push_back(task);
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Task<F>> {
        self.ready.pop_front()
    }

    pub(super) fn push_fetching(&mut self, run: Run) {
        self.fetching.push(run);
    }

    pub(super) fn take_fetching(&mut self, id: CallId) -> Option<Run> {
        self.fetching.extract_if(.., |run| run.id == id).next()
    }

    /// Takes up to `count` tasks: first those that still lack their inputs.
    pub(super) fn take_back(&mut self, count: usize) -> Vec<CallId> {
        let fetching = self
            .fetching
            .split_off(self.fetching.len().saturating_sub(count));
        let ready = self
            .ready
            .drain(..self.ready.len().min(count - fetching.len()));
        ready
            .map(|task| task.run)
            .chain(fetching)
            .map(|run| run.id)
            .collect()
    }

    pub(super) fn take_those(&mut self, ids: &FxHashSet<CallId>) -> Vec<CallId> {
        let runs = self
            .ready
            .iter()
            .map(|task| &task.run)
            .chain(&self.fetching);
        let taken = runs
            .map(|run| run.id)
            .filter(|id| ids.contains(id))
            .collect();
        self.ready.retain(|task| !ids.contains(&task.run.id));
        self.fetching.retain(|run| !ids.contains(&run.id));
        taken
    }
}
