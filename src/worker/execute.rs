//! Running one call, and reporting it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::pool::ThreadNumber;
use super::{Worker, panics, relay};
use crate::client::{IdSource, run_as};
use crate::codec::Encoded;
use crate::error::Result;
use crate::id::{CallId, ObjectId};
use crate::protocol::{Done, Ending, NotRun, Run, RunKind, Shape, ToHead, Value, WorkerReport};
use crate::registry::{Context, Function, Invocation, Output};
use crate::transfer::Keep;

/// While more tasks are queued, results that come faster than this share one write. A write wakes
/// the head and the driver, which costs a saturated machine about 35 µs. A worker keeps a queue only
/// while no other idles, and writes as soon as it is empty.
const TASK_WRITE_INTERVAL: Duration = Duration::from_micros(3900);
/// Shorter, because an actor's queue cannot be shared, so others may be idle and waiting.
const METHOD_WRITE_INTERVAL: Duration = Duration::from_micros(500);
/// After a call of this length, the link is read before the next one starts.
const LONG_CALL: Duration = Duration::from_micros(200);
/// The longest that a result or an order waits behind a call that turns out to be long.
pub(super) const PUMP_INTERVAL: Duration = Duration::from_millis(5);

pub(super) type Inputs = Vec<(ObjectId, Encoded)>;
pub(super) type Task = super::core::Task<Inputs>;

/// How a call went.
enum Outcome {
    Ran(Result<Output>),
    NotRun(NotRun),
}

/// Where a call runs.
pub(super) enum Place<'a> {
    Pool(ThreadNumber),
    /// The state is `None` until the constructor has run.
    Actor(&'a Arc<IdSource>, &'a mut Option<Box<dyn Any>>),
}

impl Worker {
    #[inline]
    fn load(&self, inputs: Vec<(ObjectId, Value)>) -> Result<Inputs> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<_> = inputs.iter().map(|&(id, _)| id).collect();
        let loaded = ids.into_iter().zip(self.session.load(inputs, Keep::Yes));
        loaded.map(|(id, bytes)| Ok((id, bytes?))).collect()
    }

    /// Gets a task's inputs on a thread of its own, while other tasks run.
    pub(super) fn fetch(self: &Arc<Self>, task: CallId, inputs: Vec<(ObjectId, Value)>) {
        static FETCHERS: AtomicU16 = AtomicU16::new(0);
        thread_local!(static NUMBER: u16 = FETCHERS.fetch_add(1, Relaxed));

        let worker = Arc::clone(self);
        self.session.background.run(move || {
            if !worker.state().core.is_fetching(task) {
                return;
            }
            let start = worker.clock.now();
            let inputs = worker.load(inputs);
            if inputs.is_ok() {
                let timing =
                    worker
                        .clock
                        .timing(start, worker.clock.now(), NUMBER.with(|number| *number));
                worker
                    .session
                    .uplink
                    .send_soon(&WorkerReport::Fetched(task, timing).into());
            }
            worker.update(|core, _| core.fetched(task, inputs));
        });
    }

    /// Returns whether the function was entered.
    #[inline]
    pub(super) fn run(self: &Arc<Self>, task: Task, place: Place<'_>, start: Duration) -> bool {
        let id = task.run.id;
        let (thread, write_interval) = match place {
            // A result that cannot be made again must be out before the next task can crash.
            Place::Pool(thread) if task.run.options.retries == 0 => (Some(thread), Duration::ZERO),
            Place::Pool(thread) => (Some(thread), TASK_WRITE_INTERVAL),
            Place::Actor(..) => (None, METHOD_WRITE_INTERVAL),
        };
        if task.run.options.timeout().is_some() {
            self.session.uplink.nudge();
        }
        self.begin(&task.run);
        let outcome = self.execute(task, place);
        let has_run = matches!(outcome, Outcome::Ran(_));
        let ended_at = Instant::now();
        let end = self.clock.at(ended_at);
        self.relay.end(id, end);

        let mut state = self.state();
        if let Some(thread) = thread {
            state.pool.task_returned(thread);
        }
        if !state.core.finish(id, end) {
            return has_run;
        }
        let timing = self
            .clock
            .timing(start, end, thread.map_or(0, |thread| thread.0));
        state.durations.record(timing.nanos);
        let done = ToHead::Worker(WorkerReport::Done(Done {
            id,
            ending: self.publish(id, outcome),
            timing,
        }));
        let has_written = self
            .session
            .uplink
            .send_batched(&done, |written| ended_at >= written + write_interval);
        self.carry_out(&mut state);
        drop(state);
        if has_written || end - start >= LONG_CALL {
            // The next call may have been cancelled or recalled meanwhile.
            self.session.uplink.poll(&*self.session);
        }
        has_run
    }

    /// Makes the process's output and surroundings those of this call's job.
    #[inline]
    fn begin(&self, run: &Run) {
        let job = run.as_parent().job;
        let follows_another = self.relay.begin(relay::Call {
            id: run.id,
            job,
            name: Function::with_id(run.function).name,
            log_level: run.options.verbosity.level(),
        });
        self.surroundings.begin(job, follows_another, &self.session);
    }

    #[inline]
    fn execute(&self, Task { mut run, fetched }: Task, place: Place<'_>) -> Outcome {
        let inputs = match fetched.map_or_else(|| self.load(std::mem::take(&mut run.inputs)), Ok) {
            Ok(inputs) => inputs,
            Err(cause) => return Outcome::NotRun(NotRun::for_want_of_input(cause)),
        };
        if run.options.has_relative_path
            && matches!(place, Place::Pool(_))
            && let Err(error) = self.session.check_folder()
        {
            return Outcome::Ran(Err(error.in_task(Function::with_id(run.function).name)));
        }
        let (ids, actor) = match place {
            Place::Pool(_) => (&self.ids, &mut None),
            Place::Actor(ids, state) => (ids, state),
        };
        let context = Context {
            session: &self.session,
            ids,
            decoded: &self.decoded,
            parent: run.as_parent(),
            options: run.options,
            shape: match run.kind {
                RunKind::Task(shape) => Some(shape),
                RunKind::Actor => Some(Shape::Whole),
                RunKind::Replay => None,
            },
            actor,
        };
        let function = Function::with_id(run.function);
        let mut invocation = Invocation::new(context, &run.arguments, &inputs);
        let result = run_as(run.id, || panics::catch(|| (function.run)(&mut invocation)));
        Outcome::Ran(
            result
                .map(|()| invocation.output)
                .map_err(|error| error.in_task(function.name)),
        )
    }

    /// Makes a call's results available to other processes.
    #[inline]
    fn publish(&self, id: CallId, outcome: Outcome) -> Ending {
        let exchange = &self.session.exchange;
        match outcome {
            Outcome::Ran(Ok(Output::Whole(value))) => {
                Ending::Whole(exchange.publish(id.first_result(), value))
            }
            Outcome::Ran(Ok(Output::Parts(parts))) => {
                let parts = id.results(u32::MAX).zip(parts);
                Ending::Parts(parts.map(|(id, part)| exchange.publish(id, part)).collect())
            }
            Outcome::Ran(Ok(Output::Nothing)) => Ending::nothing(),
            Outcome::Ran(Err(error)) => Ending::Failed(error),
            Outcome::NotRun(why) => Ending::NotRun(why),
        }
    }
}
