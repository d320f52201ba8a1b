//! Finds actors that wait for each other, directly or through tasks.

use rustc_hash::FxHashMap;

use crate::error::{Error, ErrorKind};
use crate::head::tasks::State;
use crate::head::{Head, Known};
use crate::id::{Id, Origin};

/// A wait costs no more than this to check, however large the graph behind it.
const MAX_VISITS: usize = 10_000;

impl Head {
    /// `call` on `worker` now waits for the result `on`, or for nothing in particular.
    pub(in crate::head) fn note_wait(&mut self, worker: Origin, call: Id, on: Option<Id>) {
        if let Some((actor, _)) = self.running_on(worker, call) {
            self.actors.at(actor).host.iter_mut().for_each(|host| host.awaits = on);
        }
        let awaited = on.filter(|_| !self.actors.is_empty()).and_then(|on| self.maker_of(on));
        let Some((awaited, cycle)) =
            awaited.and_then(|awaited| Some((awaited, self.cycle_through(awaited)?)))
        else {
            return;
        };
        let actors = cycle.into_iter().rev().filter_map(|call| self.tasks[call].actor(call));
        let mut names: Vec<_> =
            actors.map(|actor| format!("{} {}", self.actors[&actor].type_name, actor.0)).collect();
        names.dedup();
        let text = match &names[..] {
            [] => return,
            [only] => format!("deadlock: the actor {only} waits for itself"),
            _ => format!("deadlock: the actors {} wait for each other", names.join(" and ")),
        };
        self.doomed
            .push((awaited, Error::new(ErrorKind::Deadlock, text).in_task(self.name_of(awaited))));
    }

    /// The calls by which `start` waits for itself, last first.
    fn cycle_through(&self, start: Id) -> Option<Vec<Id>> {
        let (mut reached_from, mut pending) = (FxHashMap::default(), vec![start]);
        while let Some(call) = pending.pop().filter(|_| reached_from.len() < MAX_VISITS) {
            for next in
                self.blockers(call).take(MAX_VISITS).filter_map(|result| self.maker_of(result))
            {
                if next == start {
                    return Some(
                        std::iter::successors(Some(call), |call| reached_from.get(call).copied())
                            .collect(),
                    );
                }
                reached_from.entry(next).or_insert_with(|| {
                    pending.push(next);
                    call
                });
            }
        }
        None
    }

    /// The results without which `call` cannot end.
    fn blockers(&self, call: Id) -> impl Iterator<Item = Id> {
        let task = &self.tasks[call];
        let awaited = match (task.state, task.actor(call)) {
            (State::Sent { worker }, _) => {
                self.workers[&worker].assigned[call].wait.as_deref().copied().flatten()
            }
            (_, Some(actor)) => self.actors[&actor].host.as_ref().and_then(|host| host.awaits),
            _ => None,
        };
        let inputs =
            if matches!(task.state, State::Waiting { .. }) { &task.inputs[..] } else { &[] };
        awaited.into_iter().chain(inputs.iter().copied())
    }
}
