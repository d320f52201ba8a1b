//! Finds calls that can never end because actors wait for each other, directly or through tasks.
//!
//! A wait for some of several results is stuck only if too many of them are. So the search first
//! works out which calls can end, and then looks for a cycle among the rest.
//!
//! A wait for room is the runtime's own doing. A cycle through one is no error: the caller is given
//! an overdraft.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Demand, Graph, Waiter, Watch};
use crate::error::{Error, ErrorKind};
use crate::head::effect::{Effect, Effects, Reason};
use crate::id::CallId;
use crate::protocol::{FromHead, Ticket, Until};

/// A search is followed by a pause of this length for each edge that it has followed. A deadlock
/// lasts, so it is still found, and a large graph takes a small share of the head's time.
const PAUSE_PER_EDGE: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(super) struct Pacing {
    has_new_edges: bool,
    /// The pause that the last search has earned. It counts from the next reading of the clock.
    pause: Duration,
    resumes_at: Duration,
}

impl Pacing {
    pub(super) fn note_new_edges(&mut self) {
        self.has_new_edges = true;
    }

    fn is_due(&mut self, now: Duration, effects: &mut Effects) -> bool {
        self.resumes_at = self.resumes_at.max(now + std::mem::take(&mut self.pause));
        if self.has_new_edges && now < self.resumes_at {
            effects.wake_at(self.resumes_at);
            return false;
        }
        std::mem::take(&mut self.has_new_edges)
    }
}

/// A condition without which a call cannot end.
struct Need {
    /// The node that has this need.
    node: usize,
    /// The nodes that it is for.
    awaited: Vec<usize>,
    /// How many more of those must be found able to end.
    lacking: usize,
    cause: Cause,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    /// The call's inputs, and its place in an actor's queue.
    Predecessors,
    Wait,
    Room(Ticket),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RoomWaits {
    Ignored,
    Counted,
}

struct Node {
    call: CallId,
    /// Indexes into the needs.
    needs: std::ops::Range<usize>,
    needed_by: Vec<usize>,
    unmet_needs: usize,
}

/// The part of the graph that waiting methods reach.
struct Search<'a> {
    demand: &'a Demand,
    graph: Graph<'a>,
    nodes: Vec<Node>,
    positions: FxHashMap<CallId, usize>,
    needs: Vec<Need>,
    edges: u32,
}

impl Demand {
    /// If there is a cycle, fails the calls that its newest waiter awaits in vain.
    pub(in crate::head) fn break_deadlock(
        &mut self,
        now: Duration,
        graph: Graph<'_>,
        effects: &mut Effects,
    ) {
        if !self.pacing.is_due(now, effects) || graph.actors.is_empty() {
            return;
        }
        let has_found_one =
            self.fail_a_cycle(graph, effects) || self.grant_an_overdraft(graph, effects);
        if has_found_one {
            // There may be another.
            self.pacing.note_new_edges();
            effects.wake_at(now);
        }
    }

    fn fail_a_cycle(&mut self, graph: Graph<'_>, effects: &mut Effects) -> bool {
        let search = Search::run(self, graph, RoomWaits::Ignored);
        let cycle = search.cycle();
        if let Some(cycle) = &cycle {
            let error = search.describe(cycle);
            for call in search.victims(cycle) {
                effects.push(Effect::Abort(call, Reason::Own(error.clone())));
            }
        }
        let has_found_one = cycle.is_some();
        self.pacing.pause += PAUSE_PER_EDGE * search.edges;
        has_found_one
    }

    fn grant_an_overdraft(&mut self, graph: Graph<'_>, effects: &mut Effects) -> bool {
        if !self.waiters.values().any(Waiter::waits_for_room) {
            return false;
        }
        let search = Search::run(self, graph, RoomWaits::Counted);
        let as_room_wait = |need: &Need| match need.cause {
            Cause::Room(watch) if need.lacking > 0 => Some((search.nodes[need.node].call, watch)),
            _ => None,
        };
        // One on a cycle is best, but the cycle may be stuck only for want of room elsewhere.
        let cycle = search.cycle().unwrap_or_default();
        let found = cycle
            .into_iter()
            .chain(&search.needs)
            .find_map(as_room_wait);
        self.pacing.pause += PAUSE_PER_EDGE * search.edges;
        let Some((call, watch)) = found else {
            return false;
        };
        effects.send(self.waiters[&call].who.worker, FromHead::Overdraft(watch));
        self.unwatch(call, watch);
        true
    }
}

impl Waiter {
    fn waits_for_room(&self) -> bool {
        self.watches
            .values()
            .any(|watch| matches!(watch.until, Until::Room(_)))
    }
}

impl<'a> Search<'a> {
    fn run(demand: &'a Demand, graph: Graph<'a>, room_waits: RoomWaits) -> Self {
        let mut search = Self {
            demand,
            graph,
            nodes: Vec::new(),
            positions: FxHashMap::default(),
            needs: Vec::new(),
            edges: demand.waiters.len() as u32 / 16,
        };
        for (&call, waiter) in &demand.waiters {
            // Tasks on one worker share an account, so they alone can make a cycle through it.
            if waiter.who.actor.is_some()
                || room_waits == RoomWaits::Counted && waiter.waits_for_room()
            {
                search.position(call);
            }
        }
        search.explore(room_waits);
        search.clear_those_that_can_end();
        search
    }

    fn position(&mut self, call: CallId) -> usize {
        *self.positions.entry(call).or_insert_with(|| {
            self.nodes.push(Node {
                call,
                needs: 0..0,
                needed_by: Vec::new(),
                unmet_needs: 0,
            });
            self.nodes.len() - 1
        })
    }

    fn explore(&mut self, room_waits: RoomWaits) {
        let Self { demand, graph, .. } = *self;
        let mut node = 0;
        while let Some(&Node { call, .. }) = self.nodes.get(node) {
            let first = self.needs.len();
            self.add_need(node, graph.predecessors(call), 0, Cause::Predecessors);
            let watches = demand
                .waiters
                .get(&call)
                .map_or_default(|it| it.watches.iter());
            for (&ticket, Watch { results, until }) in watches {
                let (spare, cause) = match *until {
                    Until::Pending(spare) => (spare, Cause::Wait),
                    Until::FirstError if graph.objects.first_failure(results).is_none() => {
                        (0, Cause::Wait)
                    }
                    Until::Room(spare) if room_waits == RoomWaits::Counted => {
                        (spare, Cause::Room(ticket))
                    }
                    // A caller may well repeat a timed wait until it succeeds.
                    Until::Deadline if room_waits == RoomWaits::Counted => (0, Cause::Wait),
                    Until::FirstError | Until::Room(_) | Until::Deadline => continue,
                };
                self.edges = self.edges.saturating_add(results.len() as u32);
                let makers = results.iter().filter_map(|&id| match cause {
                    Cause::Room(_) => graph.objects.maker(id),
                    _ => graph.objects.awaited_maker(id),
                });
                self.add_need(node, makers, spare as usize, cause);
            }
            if room_waits == RoomWaits::Counted
                && let Some(waiter) = demand.waiters.get(&call)
            {
                self.add_need(node, graph.makers(&waiter.wanted), 0, Cause::Wait);
            }
            self.nodes[node].needs = first..self.needs.len();
            self.nodes[node].unmet_needs = self.needs.len() - first;
            node += 1;
        }
    }

    /// `node` needs all but `spare` of `calls` to end.
    fn add_need(
        &mut self,
        node: usize,
        calls: impl Iterator<Item = CallId>,
        spare: usize,
        cause: Cause,
    ) {
        let Self { demand, graph, .. } = *self;
        // Most calls wait for nothing, and need no node.
        let may_be_stuck = |&call: &CallId| {
            demand.waiters.contains_key(&call) || graph.predecessors(call).next().is_some()
        };
        let awaited: Vec<_> = calls
            .filter(may_be_stuck)
            .map(|call| self.position(call))
            .collect();
        self.edges = self.edges.saturating_add(awaited.len() as u32);
        if awaited.len() > spare {
            for &other in &awaited {
                self.nodes[other].needed_by.push(self.needs.len());
            }
            self.needs.push(Need {
                node,
                lacking: awaited.len() - spare,
                awaited,
                cause,
            });
        }
    }

    fn clear_those_that_can_end(&mut self) {
        let mut cleared: Vec<_> = (0..self.nodes.len())
            .filter(|&node| !self.is_stuck(node))
            .collect();
        while let Some(node) = cleared.pop() {
            for need in std::mem::take(&mut self.nodes[node].needed_by) {
                let Need { node, lacking, .. } = &mut self.needs[need];
                if *lacking == 1 {
                    self.nodes[*node].unmet_needs -= 1;
                    if self.nodes[*node].unmet_needs == 0 {
                        cleared.push(*node);
                    }
                }
                *lacking = lacking.saturating_sub(1);
            }
        }
    }

    fn is_stuck(&self, node: usize) -> bool {
        self.nodes[node].unmet_needs > 0
    }

    /// Unmet needs, each of which is for the node that has the next.
    fn cycle(&self) -> Option<Vec<&Need>> {
        let mut node = (0..self.nodes.len()).find(|&node| self.is_stuck(node))?;
        let mut path = Vec::new();
        let mut visited = FxHashMap::default();
        while !visited.contains_key(&node) {
            visited.insert(node, path.len());
            let mut needs = self.needs[self.nodes[node].needs.clone()].iter();
            let need = needs
                .find(|need| need.lacking > 0)
                .expect("a stuck node has an unmet need");
            path.push(need);
            node = self
                .stuck_among(need)
                .next()
                .expect("an unmet need is for a stuck node");
        }
        Some(path.split_off(visited[&node]))
    }

    fn stuck_among(&self, need: &Need) -> impl Iterator<Item = usize> {
        need.awaited
            .iter()
            .copied()
            .filter(|&node| self.is_stuck(node))
    }

    fn victims(&self, cycle: &[&Need]) -> Vec<CallId> {
        let waits = cycle.iter().filter(|need| need.cause == Cause::Wait);
        let newest =
            waits.max_by_key(|need| self.demand.waiters[&self.nodes[need.node].call].own_rank);
        let newest = newest.expect("queues and inputs alone make no cycle");
        self.stuck_among(newest)
            .map(|node| self.nodes[node].call)
            .collect()
    }

    fn describe(&self, cycle: &[&Need]) -> Error {
        let waiters = cycle
            .iter()
            .filter_map(|need| self.demand.waiters.get(&self.nodes[need.node].call));
        let names: Vec<_> = waiters
            .filter_map(|waiter| waiter.who.actor)
            .map(|actor| format!("{} {actor:?}", self.graph.actors.type_name(actor)))
            .collect();
        let text = match &names[..] {
            [] => "deadlock: tasks wait for each other".to_owned(),
            [only] => format!("deadlock: the actor {only} waits for itself"),
            _ => format!(
                "deadlock: the actors {} wait for each other",
                names.join(" and ")
            ),
        };
        Error::new(ErrorKind::Deadlock, text)
    }
}
