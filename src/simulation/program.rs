//! Random work, and the values that a sequential run of it gives.
//!
//! Drivers, tasks and methods all run a [`Body`]. A value is one word: a digest of the body's
//! number, its inputs and what it got. An actor's state is the history of its calls.

use std::num::NonZeroU64;
use std::time::Duration;

use fastrand::Rng;

use super::plan::{HUGE_BYTES, MEDIUM_BYTES, SMALL_BYTES};
use crate::protocol::{Options, Shape};
use crate::worker::core::Activity;

pub(super) const FUNCTIONS: [&str; 4] = ["quick", "slow", "Actor::new", "Actor::call"];
const MAX_DEPTH: u32 = 2;
const SLOW_TASK: Callee = Callee::Task {
    shape: Shape::Whole,
    is_slow: true,
};

#[derive(Default)]
pub(super) struct Body {
    pub(super) steps: Vec<Step>,
    pub(super) fails: bool,
    /// How many of a call's first runs kill their worker.
    pub(super) crashes: u32,
    /// The size of each result, or of a constructor's actor. `None` is inline.
    pub(super) stored_bytes: Option<u64>,
    /// For a constructor: its type has neither serde nor `Codec`.
    pub(super) is_unsavable: bool,
}

/// Refs and handles are numbered in the order that a body comes by them.
pub(super) enum Step {
    Call {
        callee: Callee,
        body: usize,
        inputs: Vec<usize>,
        options: Options,
    },
    Put {
        word: u64,
        stored_bytes: Option<u64>,
    },
    /// `expected` is `None` where a sequential run fails.
    Get {
        result: usize,
        expected: Option<u64>,
    },
    Wait {
        results: Vec<usize>,
        kind: WaitKind,
    },
    Release(usize),
    Cancel(usize),
    Compute(Duration),
    /// Never returns, and looks like this meanwhile.
    Hang(Activity),
    RunUntilCancelled,
    /// Takes its process's static lock, and keeps that until it ends.
    Lock,
}

#[derive(Clone, Copy)]
pub(super) enum WaitKind {
    /// As `wait` without a time limit.
    Count(usize),
    Timed(Duration),
    /// As `get_all`.
    AllOrFailure,
    /// As `as_completed`.
    OneByOne,
}

#[derive(Clone, Copy)]
pub(super) enum Callee {
    Task {
        shape: Shape,
        is_slow: bool,
    },
    Constructor {
        checkpoint_every: Option<NonZeroU64>,
    },
    /// The method is passed the first `handles` of its caller's handles.
    Method {
        actor: usize,
        handles: usize,
    },
    Checkpoint(usize),
    Kill(usize),
}

pub(super) fn mix(digest: u64, word: u64) -> u64 {
    (digest.rotate_left(23) ^ word)
        .wrapping_add(1)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// What kinds of work a seed has.
#[derive(Clone, Copy, Default)]
pub(super) struct Mix {
    pub(super) has_actors: bool,
    /// Methods may call any actor, their own included.
    pub(super) has_cycles: bool,
    pub(super) has_crashes: bool,
    /// Some values fill an actor's log, or pass its limit.
    pub(super) has_huge_values: bool,
}

pub(super) struct Author<'a> {
    pub(super) rng: &'a mut Rng,
    pub(super) mix: Mix,
    pub(super) bodies: Vec<Body>,
}

/// A body that is being written.
#[derive(Default)]
struct Draft {
    steps: Vec<Step>,
    refs: Vec<Ref>,
    handles: usize,
    depth: u32,
    digest: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ref {
    Value(Option<u64>),
    /// The result of a call that is not made for its value.
    Opaque,
    Released,
}

impl Draft {
    fn release(&mut self, result: usize) {
        self.steps.push(Step::Release(result));
        self.refs[result] = Ref::Released;
    }

    fn get_all(&mut self) {
        for result in 0..self.refs.len() {
            self.get(result);
        }
    }

    fn get(&mut self, result: usize) {
        match self.refs[result] {
            Ref::Value(expected) => {
                self.digest = self
                    .digest
                    .zip(expected)
                    .map(|(digest, word)| mix(digest, word));
                self.steps.push(Step::Get { result, expected });
            }
            Ref::Opaque => self.steps.push(Step::Wait {
                results: vec![result],
                kind: WaitKind::Count(1),
            }),
            Ref::Released => {}
        }
    }
}

impl Author<'_> {
    /// Writes a driver, which ends by getting all that it still holds. Returns its body's number.
    pub(super) fn driver(&mut self, steps: usize) -> usize {
        let mut draft = Draft::default();
        if self.mix.has_actors {
            self.constructor(&mut draft);
        }
        for _ in 0..steps {
            self.step(&mut draft);
        }
        draft.get_all();
        if self.one_in(10) {
            self.leave_a_hung_task(&mut draft);
        }
        self.bodies.push(Body {
            steps: draft.steps,
            ..Body::default()
        });
        self.bodies.len() - 1
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn step(&mut self, draft: &mut Draft) {
        let result = (!draft.refs.is_empty()).then(|| self.rng.usize(..draft.refs.len()));
        let actor = (draft.handles > 0).then(|| self.rng.usize(..draft.handles));
        match (self.rng.u32(..47), result, actor) {
            (0..=1, ..) => {
                let word = self.rng.u64(..);
                let stored_bytes = self.size();
                draft.steps.push(Step::Put { word, stored_bytes });
                draft.refs.push(Ref::Value(Some(word)));
            }
            (2..=3, Some(result), _) => draft.get(result),
            (4..=5, Some(result), _) => draft.release(result),
            (6..=7, Some(result), _) => draft.steps.push(Step::Cancel(result)),
            (8..=10, ..) => draft.steps.push(Step::Compute(self.time(8_000))),
            (11, ..) if draft.depth == 0 => self.shuffle(draft),
            (12..=13, ..) if self.mix.has_actors => self.constructor(draft),
            (14, _, Some(actor)) => self.manage(draft, Callee::Kill(actor)),
            (15..=16, _, Some(actor)) => self.manage(draft, Callee::Checkpoint(actor)),
            (17..=33, _, Some(actor)) => {
                let handles = if self.mix.has_cycles {
                    draft.handles
                } else {
                    actor
                };
                let inputs = self.inputs(draft);
                self.call(draft, Callee::Method { actor, handles }, inputs);
            }
            (40..=42, Some(_), _) => self.wait(draft),
            (43, ..) if draft.depth == 0 => self.contend_for_a_lock(draft),
            (44, _, Some(actor)) if draft.depth <= 1 => self.fan_out(draft, actor),
            (45, _, Some(actor)) if draft.depth <= 1 => self.feed(draft, actor),
            _ => {
                let inputs = self.inputs(draft);
                self.task(draft, Shape::Whole, inputs);
            }
        }
    }

    fn inputs(&mut self, draft: &Draft) -> Vec<usize> {
        let count = [0, 0, 1, 1, 2, 4][self.rng.usize(..6)].min(draft.refs.len());
        let mut inputs: Vec<_> = (0..count)
            .map(|_| self.rng.usize(..draft.refs.len()))
            .collect();
        inputs.retain(|&input| match draft.refs[input] {
            Ref::Value(_) => true,
            Ref::Opaque => false,
            Ref::Released => self.one_in(3),
        });
        inputs
    }

    fn wait(&mut self, draft: &mut Draft) {
        let results: Vec<_> = (0..self.rng.usize(1..=4))
            .map(|_| self.rng.usize(..draft.refs.len()))
            .collect();
        let kind = match self.rng.u8(..4) {
            0 => WaitKind::Count(self.rng.usize(1..=results.len())),
            1 => WaitKind::Timed(self.time(4_000)),
            2 => WaitKind::AllOrFailure,
            _ => WaitKind::OneByOne,
        };
        draft.steps.push(Step::Wait { results, kind });
    }

    /// Tasks that each wait for a child while they hold their process's lock.
    fn contend_for_a_lock(&mut self, caller: &mut Draft) {
        for _ in 0..self.rng.usize(2..=3) {
            self.call_with(caller, SLOW_TASK, Vec::new(), |author, draft| {
                draft.steps.push(Step::Lock);
                author.await_a_leaf(draft);
            });
        }
    }

    /// Tasks that each ask an actor, whose method waits for a task.
    fn fan_out(&mut self, caller: &mut Draft, actor: usize) {
        for _ in 0..self.rng.usize(2..=5) {
            self.call_with(caller, SLOW_TASK, Vec::new(), |author, draft| {
                author.call_with(
                    draft,
                    Callee::Method { actor, handles: 0 },
                    Vec::new(),
                    Self::await_a_leaf,
                );
                draft.get_all();
            });
        }
    }

    /// Tasks whose results only an actor reads.
    fn feed(&mut self, caller: &mut Draft, actor: usize) {
        for _ in 0..self.rng.usize(3..=6) {
            let result = caller.refs.len();
            self.call_with(caller, SLOW_TASK, Vec::new(), |_, _| {});
            self.call_with(
                caller,
                Callee::Method { actor, handles: 0 },
                vec![result],
                |_, _| {},
            );
            caller.release(result);
        }
    }

    fn await_a_leaf(&mut self, draft: &mut Draft) {
        self.call_with(draft, SLOW_TASK, Vec::new(), |_, _| {});
        draft.get_all();
    }

    /// Only the driver's leaving can get this task's slot back.
    fn leave_a_hung_task(&mut self, driver: &mut Draft) {
        self.call_with(driver, SLOW_TASK, Vec::new(), |_, draft| {
            draft.steps.push(Step::Hang(Activity::Working))
        });
        let pause = self.time(8_000);
        driver.steps.extend([
            Step::Compute(pause),
            Step::Cancel(driver.refs.len() - 1),
            Step::Compute(pause),
        ]);
    }

    fn shuffle(&mut self, draft: &mut Draft) {
        let first = draft.refs.len();
        let parts = self.rng.usize(2..=3);
        for _ in 0..2 {
            self.task(draft, Shape::Parts(parts as u32), Vec::new());
        }
        for part in first..first + parts {
            self.task(draft, Shape::Whole, vec![part, part + parts]);
        }
    }

    fn task(&mut self, draft: &mut Draft, shape: Shape, inputs: Vec<usize>) {
        let is_slow = self.rng.bool();
        self.call(draft, Callee::Task { shape, is_slow }, inputs);
    }

    fn constructor(&mut self, draft: &mut Draft) {
        let checkpoint_every = NonZeroU64::new(self.rng.u64(..4));
        let inputs = self.inputs(draft);
        self.call(draft, Callee::Constructor { checkpoint_every }, inputs);
        draft.handles += 1;
    }

    fn manage(&mut self, draft: &mut Draft, callee: Callee) {
        let options = Options::default();
        draft.steps.push(Step::Call {
            callee,
            body: 0,
            inputs: Vec::new(),
            options,
        });
        draft.refs.push(Ref::Opaque);
    }

    fn call(&mut self, caller: &mut Draft, callee: Callee, inputs: Vec<usize>) {
        self.call_with(caller, callee, inputs, |author, draft| {
            if draft.depth <= MAX_DEPTH && author.one_in(1 + 2 * draft.depth) {
                for _ in 0..author.rng.usize(1..=3) {
                    author.step(draft);
                }
                for result in 0..draft.refs.len() {
                    if !author.one_in(4) {
                        draft.get(result);
                    }
                }
            }
        });
    }

    /// `write` gives the callee its first steps.
    fn call_with(
        &mut self,
        caller: &mut Draft,
        callee: Callee,
        inputs: Vec<usize>,
        write: impl FnOnce(&mut Self, &mut Draft),
    ) {
        let body = self.bodies.len();
        self.bodies.push(Body::default());
        let digest =
            inputs
                .iter()
                .try_fold(body as u64, |digest, &input| match caller.refs[input] {
                    Ref::Value(word) => Some(mix(digest, word?)),
                    _ => None,
                });
        let handles = match callee {
            Callee::Method { handles, .. } => handles,
            _ => caller.handles,
        };
        let mut draft = Draft {
            handles,
            depth: caller.depth + 1,
            digest,
            ..Draft::default()
        };
        write(self, &mut draft);
        let is_quick = matches!(callee, Callee::Task { is_slow: false, .. });
        draft
            .steps
            .push(Step::Compute(self.time(if is_quick { 50 } else { 6_000 })));

        let mut options = Options {
            retries: self.rng.u32(..=3),
            ..Options::default()
        };
        if self.one_in(14) {
            options.set_timeout(self.time(8_000));
            let holds_lock = matches!(draft.steps[0], Step::Lock);
            match (callee, self.rng.u8(..8)) {
                // Its lock would never come free, and no runtime could help that.
                _ if holds_lock => {}
                (Callee::Task { .. }, 0..=1) => draft.steps.push(Step::RunUntilCancelled),
                (Callee::Task { .. }, 2) => draft.steps.push(Step::Hang(Activity::BlockedOnIo)),
                (Callee::Task { .. } | Callee::Method { .. }, 3..=4) => {
                    draft.steps.push(Step::Hang(Activity::Working))
                }
                _ => {}
            }
        }
        let fails = self.one_in(25);
        let crashes = match self.mix.has_crashes && self.one_in(10) {
            true => [1, 1, 2, u32::MAX][self.rng.usize(..4)],
            false => 0,
        };
        let stored_bytes = self.size();
        let is_unsavable = self.one_in(6);
        self.bodies[body] = Body {
            steps: draft.steps,
            fails,
            crashes,
            stored_bytes,
            is_unsavable,
        };

        let digest = draft.digest.filter(|_| !fails);
        let part = |part: u32| Ref::Value(digest.map(|digest| mix(digest, part.into())));
        match callee {
            Callee::Task { shape, .. } => caller.refs.extend((0..shape.results()).map(part)),
            Callee::Method { .. } => caller.refs.push(part(0)),
            _ => caller.refs.push(Ref::Opaque),
        }
        caller.steps.push(Step::Call {
            callee,
            body,
            inputs,
            options,
        });
    }

    fn time(&mut self, max_micros: u64) -> Duration {
        Duration::from_micros(self.rng.u64(1..=max_micros))
    }

    fn size(&mut self) -> Option<u64> {
        match self.rng.u32(..16) {
            0 if self.mix.has_huge_values => Some(HUGE_BYTES),
            1..=3 if self.mix.has_huge_values => Some(MEDIUM_BYTES),
            0..=6 => Some(SMALL_BYTES),
            _ => None,
        }
    }
}
