//! One run of a function: its arguments in, its results out. The macros write the code that uses
//! this.

use std::any::{Any, TypeId};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use crate::client::{Binding, Client, IdSource, Session};
use crate::codec::{self, Data, Encoded, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::id::ObjectId;
use crate::protocol::{HolderReport, MAX_INLINE_BYTES, Options, Parent, Shape, ToHead};
use crate::transfer::Prepared;
use crate::util::lock;

/// Beyond this many inline bytes, a task's further parts are stored however small they are.
const MAX_INLINE_TOTAL_BYTES: usize = 16 << 20;

type DecodedValue = Arc<Mutex<Option<Arc<dyn Any + Send + Sync>>>>;

/// The values that a worker has decoded for `Arc` parameters.
#[derive(Default)]
pub(crate) struct Decoded(Mutex<FxHashMap<ObjectId, DecodedValue>>);

impl Decoded {
    /// Dropping what this returns may run user code.
    pub(crate) fn remove(&self, id: ObjectId) -> Option<impl Send + use<>> {
        lock(&self.0).remove(&id)
    }
}

/// What a worker lends to a run.
pub(crate) struct Context<'a> {
    pub(crate) session: &'a Arc<Session>,
    pub(crate) ids: &'a Arc<IdSource>,
    pub(crate) decoded: &'a Decoded,
    pub(crate) parent: Parent,
    /// For the calls that it makes.
    pub(crate) options: Options,
    /// `None` if nobody wants the result.
    pub(crate) shape: Option<Shape>,
    pub(crate) actor: &'a mut Option<Box<dyn Any>>,
}

pub(crate) enum Output {
    Nothing,
    Whole(Prepared),
    Parts(Vec<Prepared>),
}

/// The arguments and the results of a running function.
pub struct Invocation<'a> {
    context: Context<'a>,
    arguments: &'a [u8],
    inputs: &'a [(ObjectId, Encoded)],
    pub(crate) output: Output,
}

fn malformed() -> Error {
    Error::codec("the arguments do not fit this function's parameters")
}

impl<'a> Invocation<'a> {
    pub(crate) fn new(
        context: Context<'a>,
        arguments: &'a [u8],
        inputs: &'a [(ObjectId, Encoded)],
    ) -> Self {
        Self {
            context,
            arguments,
            inputs,
            output: Output::Nothing,
        }
    }

    /// The value of a `&Client` parameter.
    pub fn client(&self) -> Client {
        let Context {
            session,
            ids,
            options,
            parent,
            ..
        } = self.context;
        Client::new(Arc::clone(session), Arc::clone(ids), options, Some(parent))
    }

    fn next_binding(&self) -> Option<(Binding, usize)> {
        Binding::read(&mut { self.arguments })
    }

    fn take_inputs(&mut self, count: usize) -> Result<&'a [(ObjectId, Encoded)]> {
        self.inputs.split_off(..count).ok_or_else(malformed)
    }

    /// The next argument.
    #[inline]
    pub(super) fn take<T: Data<How>, How>(&mut self) -> Result<T> {
        codec::decode(match Binding::read(&mut self.arguments) {
            Some((Binding::Bytes, len)) => {
                Source::new(self.arguments.split_off(..len).ok_or_else(malformed)?)
            }
            Some((Binding::Ref, _)) => self.take_inputs(1)?[0].1.source(),
            _ => return Err(malformed()),
        })
    }

    /// The next argument, if it is a list of refs.
    pub(super) fn take_gathered<T: Data<How>, How>(&mut self) -> Result<Option<Vec<T>>> {
        let Some((Binding::Gather, count)) = self.next_binding() else {
            return Ok(None);
        };
        Binding::read(&mut self.arguments);
        let inputs = self.take_inputs(count)?.iter();
        inputs
            .map(|(_, value)| codec::decode(value.source()))
            .collect::<Result<_>>()
            .map(Some)
    }

    /// The next argument for an `Arc` parameter. `take` runs once for each ref in this worker.
    pub fn take_shared<T: Any + Send + Sync>(
        &mut self,
        take: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Arc<T>> {
        let (Some((Binding::Ref, _)), Some(&(id, _))) = (self.next_binding(), self.inputs.first())
        else {
            return take(self).map(Arc::new);
        };
        let entry = Arc::clone(lock(&self.context.decoded.0).entry(id).or_insert_with(|| {
            self.context
                .session
                .uplink
                .send_soon(&ToHead::Holder(HolderReport::Cached(id)));
            DecodedValue::default()
        }));
        // Other slots wait here while the first one decodes.
        let mut entry = lock(&entry);
        if let Some(shared) = entry
            .clone()
            .filter(|value| (**value).type_id() == TypeId::of::<T>())
        {
            Binding::read(&mut self.arguments);
            self.take_inputs(1)?;
            return Ok(shared.downcast().expect("its type was checked"));
        }
        let shared = Arc::new(take(self)?);
        *entry = Some(shared.clone());
        Ok(shared)
    }

    /// The hosted actor.
    pub fn actor<A: Any>(&mut self) -> Result<&mut A> {
        let actor = self
            .context
            .actor
            .as_mut()
            .and_then(|actor| actor.downcast_mut());
        actor.ok_or_else(|| Error::config("this handle belongs to an actor of another type"))
    }

    /// Takes what a constructor returned.
    pub fn set_actor<A: Any>(&mut self, actor: A) -> Result<()> {
        *self.context.actor = Some(Box::new(actor));
        Ok(())
    }

    /// Takes what a function returned.
    #[inline]
    pub(super) fn give<T: Data<How>, How>(&mut self, value: T) -> Result<()> {
        if self.context.shape.is_some() {
            self.output = Output::Whole(self.prepare(value, &mut 0)?);
        }
        Ok(())
    }

    /// How many parts the caller has asked for, if it has.
    pub(super) fn parts(&self) -> Option<u32> {
        let Some(Shape::Parts(count)) = self.context.shape else {
            return None;
        };
        Some(count)
    }

    pub(super) fn give_parts<T: Data<How>, How>(
        &mut self,
        parts: Vec<T>,
        count: u32,
    ) -> Result<()> {
        if parts.len() != count as usize {
            let text = format!("returned {} results, not {count}", parts.len());
            return Err(Error::new(ErrorKind::Task, text));
        }
        let mut inline_bytes = 0;
        let parts = parts
            .into_iter()
            .map(|part| self.prepare(part, &mut inline_bytes));
        // Even after a failure, because only `prepare` knows which parts are safe to drop.
        let parts: Vec<_> = parts.collect();
        self.output = Output::Parts(parts.into_iter().collect::<Result<_>>()?);
        Ok(())
    }

    #[inline]
    fn prepare<T: Data<How>, How>(&self, value: T, inline_bytes: &mut usize) -> Result<Prepared> {
        let session = self.context.session;
        let mut is_too_deep = false;
        let encoded = codec::encode::<T>(|sink| {
            value
                .write(sink)
                .inspect_err(|fault| is_too_deep = fault.is_too_deep())
        });
        let prepared = encoded.and_then(|sink| match sink.len() {
            len @ ..=MAX_INLINE_BYTES if *inline_bytes + len <= MAX_INLINE_TOTAL_BYTES => {
                *inline_bytes += len;
                session.prepare(&sink)
            }
            _ => session.exchange.prepare_stored(&sink),
        });
        if is_too_deep {
            // Dropping it would recurse just as deeply, and nothing would stop that.
            std::mem::forget(value);
        }
        prepared
    }
}
