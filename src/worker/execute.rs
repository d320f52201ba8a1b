//! Running one call, and reporting it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Worker, panics};
use crate::client::IdSource;
use crate::codec::Encoded;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::protocol::{Done, Ending, Parent, Run, RunKind, Shape, ToHead, Value, WorkerReport};
use crate::registry::{Context, Function, Invocation, Output};
use crate::transfer::Keep;

/// While more tasks are queued, results that come faster than this share one write. A write wakes
/// the head and the driver, which costs a saturated machine about 35 µs. A worker keeps a queue only
/// while no other idles, and writes as soon as it is empty.
const WRITE_INTERVAL: Duration = Duration::from_micros(3900);
/// After a call of this length, the link is read before the next one starts.
const LONG_CALL: Duration = Duration::from_micros(200);
/// The longest that a result or an order waits behind a call that turns out to be long.
pub(super) const NAP: Duration = Duration::from_millis(5);

pub(super) struct Runnable {
    pub(super) run: Run,
    pub(super) inputs: Inputs,
}

pub(super) enum Inputs {
    /// They are still in the `Run`.
    AtHand,
    Fetched(Result<Vec<(Id, Encoded)>>),
}

/// How a call went.
pub(super) enum Outcome {
    Ran(Result<Output>),
    NotRun(Error),
}

impl Worker {
    #[inline]
    pub(super) fn load(&self, inputs: Vec<(Id, Value)>, keep: Keep) -> Result<Vec<(Id, Encoded)>> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<_> = inputs.iter().map(|&(id, _)| id).collect();
        ids.into_iter()
            .zip(self.session.load(inputs, keep))
            .map(|(id, bytes)| Ok((id, bytes?)))
            .collect()
    }

    /// Returns whether this thread is still wanted, which it is not if the task was evicted.
    #[inline]
    pub(super) fn run_task(&self, runnable: Runnable, thread: u16) -> bool {
        // A result that cannot be made again must be out before the next task can crash.
        let write_interval = if runnable.run.options.retries == 0 {
            Duration::ZERO
        } else {
            WRITE_INTERVAL
        };
        let (id, start) = (runnable.run.id, Instant::now());
        let outcome = self.execute(runnable, &self.ids, &mut None);
        let end = Instant::now();
        let mut state = self.pool.state();
        let is_wanted = self.end_call(&mut state, id);
        if is_wanted {
            state.free_threads += 1;
            state.durations.record((end - start).as_nanos() as u64);
            drop(state);
            self.report(id, outcome, start..end, thread, write_interval);
        }
        is_wanted
    }

    #[inline]
    pub(super) fn execute(
        &self,
        Runnable { run, inputs }: Runnable,
        ids: &Arc<IdSource>,
        actor: &mut Option<Box<dyn Any>>,
    ) -> Outcome {
        let function = Function::with_id(run.function);
        if let Err(error) = self.setup.wait() {
            return Outcome::NotRun(error.clone().in_task(function.name));
        }
        let inputs = match inputs {
            Inputs::AtHand => self.load(run.inputs, Keep::Yes),
            Inputs::Fetched(inputs) => inputs,
        };
        let inputs = match inputs {
            Ok(inputs) => inputs,
            Err(error) => return Outcome::NotRun(error.as_input_of(function.name)),
        };
        let shape = match run.kind {
            RunKind::Task(shape) => Some(shape),
            RunKind::Actor => Some(Shape::Whole),
            RunKind::Replay => None,
        };
        let parent = Parent {
            call: run.id,
            driver: run.driver.unwrap_or(run.id.origin),
        };
        let (session, decoded, options) = (&self.session, &self.decoded, run.options);
        let context = Context {
            session,
            ids,
            decoded,
            parent,
            options,
            shape,
            actor,
        };
        let mut invocation = Invocation::new(context, &run.arguments, &inputs);
        let result = panics::catch(|| (function.run)(&mut invocation));
        Outcome::Ran(
            result
                .map(|()| invocation.output)
                .map_err(|error| error.in_task(function.name)),
        )
    }

    #[inline]
    pub(super) fn report(
        &self,
        id: Id,
        outcome: Outcome,
        Range { start, end }: Range<Instant>,
        thread: u16,
        write_interval: Duration,
    ) {
        let exchange = &self.session.exchange;
        let ending = match outcome {
            Outcome::Ran(Ok(Output::Whole(value))) => Ending::Whole(exchange.publish(id, value)),
            Outcome::Ran(Ok(Output::Parts(parts))) => Ending::Parts(
                id.parts(u32::MAX)
                    .zip(parts)
                    .map(|(id, part)| exchange.publish(id, part))
                    .collect(),
            ),
            Outcome::Ran(Ok(Output::Nothing)) => Ending::Whole(Value::Inline(Default::default())),
            Outcome::Ran(Err(error)) => Ending::Failed(error),
            Outcome::NotRun(error) => Ending::NotRun(error),
        };
        let done = WorkerReport::Done(Done {
            id,
            ending,
            timing: self.clock.timing(start, end, thread),
        });
        let uplink = &self.session.uplink;
        let has_written = uplink.send_batched(&ToHead::Worker(done), |written| {
            end >= written + write_interval
        });
        if has_written || end - start >= LONG_CALL {
            // The next call may have been cancelled or recalled meanwhile.
            uplink.poll(&*self.session);
        }
    }
}
