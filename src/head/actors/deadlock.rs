//! Finds actors that wait for each other, directly or through tasks.

use rustc_hash::FxHashMap;

use super::{Actor, caller};
use crate::error::{Error, ErrorKind};
use crate::head::tasks::State;
use crate::head::{Head, Known};
use crate::id::{Id, Origin};

/// A wait costs no more than this to check, however large the graph behind it.
const MAX_VISITS: usize = 10_000;

impl Head {
    /// `call` on `worker` now waits for the result `on`, or for nothing in particular.
    pub(in crate::head) fn note_wait(&mut self, worker: Origin, call: Id, on: Option<Id>) {
        if let Some((actor, _)) = self.running_on(worker, call)
            && let Some(host) = &mut self.actors.at(actor).host
        {
            host.awaits = on;
        }
        let awaited = on
            .filter(|_| !self.actors.is_empty())
            .and_then(|on| self.maker_of(on));
        let Some(awaited) = awaited else { return };
        let Some(cycle) = self.cycle_through(awaited) else {
            return;
        };
        let actors = cycle
            .into_iter()
            .rev()
            .filter_map(|call| self.tasks[call].actor(call));
        let mut names: Vec<_> = actors
            .map(|actor| format!("{} {}", self.actors[&actor].type_name, actor.0))
            .collect();
        names.dedup();
        let text = match &names[..] {
            [] => return,
            [only] => format!("deadlock: the actor {only} waits for itself"),
            _ => format!(
                "deadlock: the actors {} wait for each other",
                names.join(" and ")
            ),
        };
        self.doomed.push((
            awaited,
            Error::new(ErrorKind::Deadlock, text).in_task(self.name_of(awaited)),
        ));
    }

    /// The calls by which `start` waits for itself, last first.
    fn cycle_through(&self, start: Id) -> Option<Vec<Id>> {
        let (mut reached_from, mut pending) = (FxHashMap::default(), vec![start]);
        let mut budget = 0..MAX_VISITS;
        while let Some(call) = pending.pop() {
            for result in self.blockers(call) {
                budget.next()?;
                let Some(next) = self.maker_of(result) else {
                    continue;
                };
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
        let actor = task.actor(call).map(|actor| &self.actors[&actor]);
        let awaited = match (task.state, actor) {
            (State::Sent { worker }, _) => self.workers[&worker].assigned[call]
                .wait
                .as_deref()
                .copied()
                .flatten(),
            (
                _,
                Some(Actor {
                    host: Some(host), ..
                }),
            ) => host.awaits,
            // Its constructor may still lack an input.
            (_, Some(Actor { log, .. })) => log
                .iter()
                .next()
                .map(|first| first.id)
                .filter(|&first| first != call),
            _ => None,
        };
        let inputs = if matches!(task.state, State::Waiting { .. }) {
            &task.inputs[..]
        } else {
            &[]
        };
        // Only a call that has not reached the log is held up by its caller's earlier ones.
        let lane = actor.and_then(|actor| actor.lanes.get(&caller(call, task)));
        let earlier = lane.into_iter().flat_map(move |lane| {
            let position = lane
                .iter()
                .take(MAX_VISITS)
                .position(|&other| other == call);
            lane.range(..position.unwrap_or(0))
        });
        awaited
            .into_iter()
            .chain(inputs.iter().chain(earlier).copied())
    }
}
