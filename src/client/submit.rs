//! Putting a call together and sending it. The macros write the code that uses this.

use std::time::Duration;

use super::argument::Binding;
use super::object_ref::Claim;
use super::table::{Account, Size};
use super::{Argument, Client, ObjectRef};
use crate::codec::{self, Data, Fault, Scratch, Sink};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, ObjectId};
use crate::logging;
use crate::protocol::{
    Call, FunctionId, MAX_INLINE_BYTES, MAX_INPUTS, MAX_RESULTS, Options, Shape, TINY_BYTES,
    Target, ToHead,
};

/// A caller that submits faster than this shares one write among its calls.
const WRITE_INTERVAL: Duration = Duration::from_micros(200);

/// A call whose arguments are being bound.
pub struct Submission<'a> {
    client: &'a Client,
    function: FunctionId,
    arguments: Scratch,
    inputs: Vec<ObjectId>,
    /// Large arguments, which are put for the length of this call.
    stored: Vec<Claim>,
    stored_bytes: u64,
    has_relative_path: bool,
    error: Option<Error>,
}

impl<'a> Submission<'a> {
    #[inline]
    pub(crate) fn new(client: &'a Client, function: FunctionId) -> Self {
        Self {
            client,
            function,
            arguments: Scratch::new(),
            inputs: Vec::new(),
            stored: Vec::new(),
            stored_bytes: 0,
            has_relative_path: false,
            error: None,
        }
    }

    /// Binds the next parameter. `argument` must outlive the sending, lest it release a result.
    #[inline]
    pub fn with<T, How>(mut self, argument: &'a impl Argument<T, How>) -> Self {
        argument.bind(&mut self);
        self
    }

    #[inline]
    pub(super) fn bind_value<'v, T>(
        &mut self,
        write: impl FnOnce(&mut Sink<'v>) -> Result<(), Fault>,
    ) {
        let bound = codec::encode::<T>(write).and_then(|value| {
            self.client.session.check_paths(&value)?;
            self.has_relative_path |= value.dependent_path().is_some();
            match value.len() {
                len @ ..=MAX_INLINE_BYTES
                    if len <= TINY_BYTES || self.client.may_inline_argument() =>
                {
                    Binding::Bytes.write(len, &mut self.arguments);
                    value.append_to(&mut self.arguments);
                    Ok(())
                }
                _ => self.bind_stored(&value),
            }
        });
        self.note(bound);
    }

    fn bind_stored(&mut self, value: &Sink<'_>) -> Result<()> {
        let session = &self.client.session;
        let prepared = session.exchange.prepare_stored(value)?;
        let id = self.client.ids.take(1);
        self.client
            .register(id, Ok(session.exchange.publish(id, prepared)));
        self.stored.push(Claim::new(session, id));
        self.stored_bytes += value.len() as u64;
        self.inputs.push(id);
        Binding::Ref.write(1, &mut self.arguments);
        Ok(())
    }

    pub(super) fn bind_refs<'c>(
        &mut self,
        binding: Binding,
        mut claims: impl Iterator<Item = &'c Claim>,
    ) {
        let before = self.inputs.len();
        let bound = claims.try_for_each(|claim| {
            self.inputs.push(claim.id_in(&self.client.session)?);
            within(self.inputs.len(), MAX_INPUTS, "refs among its arguments")
        });
        self.note(bound);
        binding.write(self.inputs.len() - before, &mut self.arguments);
    }

    #[inline]
    fn note(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.error.get_or_insert(error);
        }
    }

    /// Calls a task.
    #[inline]
    pub fn task<T: Data<How>, How>(self) -> ObjectRef<T> {
        self.single(Target::Task(Shape::Whole))
    }

    /// Calls a task whose `Vec` is cut into `count` results.
    pub fn parts<T: Data<How>, How>(mut self, count: usize) -> Vec<ObjectRef<T>> {
        let session = &self.client.session;
        if let Err(error) = within(count, MAX_RESULTS, "results") {
            self.error = Some(error);
            // Callers index the parts, so there are as many as they can have meant to.
            return vec![self.task(); count.min(MAX_INPUTS)];
        }
        let shape = Shape::Parts(count as u32);
        let parts = self.send(Target::Task(shape)).results(shape.results());
        let mut parts: Vec<_> = parts.map(|id| ObjectRef::new(session, id)).collect();
        parts.truncate(count);
        parts
    }

    /// Calls a constructor.
    pub fn actor(self) -> ActorId {
        let client = self.client;
        let constructor = self.send(Target::Constructor {
            checkpoint_every: client.checkpoint_every,
        });
        drop(Claim::new(&client.session, constructor.first_result()));
        let actor = ActorId::made_by(constructor);
        if let Some(scope) = &client.scope {
            scope.add_actor(actor);
        }
        actor
    }

    /// Calls a method.
    #[inline]
    pub fn method<T: Data<How>, How>(self, actor: ActorId) -> ObjectRef<T> {
        self.single(Target::Method(actor))
    }

    #[inline]
    pub(super) fn single<T: Data<How>, How>(self, target: Target) -> ObjectRef<T> {
        ObjectRef::new(&self.client.session, self.send(target).first_result())
    }

    fn send(self, target: Target) -> CallId {
        let Self {
            client,
            function,
            arguments,
            mut inputs,
            stored_bytes,
            has_relative_path,
            error,
            ..
        } = self;
        let Client {
            session,
            options,
            parent,
            ..
        } = client;
        // A call that cannot be sent goes with its error as its input, and fails like any other.
        let _failed = error.map(|error| {
            let id = client.ids.take(1);
            client.register(id, Err(error));
            inputs = vec![id];
            Claim::new(session, id)
        });

        let count = target.results();
        let id = CallId::of_first_result(client.ids.take(count));
        let size = Size {
            inline: (arguments.len() + size_of_val(&inputs[..])) as u32,
            stored: stored_bytes,
        };
        let mut charge = Account::for_call(id, target, *parent).map(|account| (account, size));
        while let Err(watch) = { session.table().try_insert(id, count, charge) } {
            // A task that cannot wait goes on.
            if !client.await_room(watch, None) {
                charge = None;
            }
        }
        if let Some(scope) = &client.scope {
            scope.add_call(id.first_result(), session);
        }

        let call = Call {
            id,
            target,
            function,
            arguments: arguments[..].into(),
            inputs,
            options: Options {
                verbosity: parent.map_or_else(logging::verbosity, |_| options.verbosity),
                has_relative_path,
                ..*options
            },
            parent: *parent,
        };
        session
            .uplink
            .send_batched(&ToHead::Submit(call), |written| {
                written.elapsed() >= WRITE_INTERVAL
            });
        id
    }
}

fn within(count: usize, limit: usize, what: &str) -> Result<()> {
    if count > limit {
        let text = format!("a call may have at most {limit} {what}");
        return Err(Error::new(ErrorKind::Limit, text));
    }
    Ok(())
}
