//! What drivers, tasks and actors call.

mod argument;
mod background;
mod budget;
mod handle;
mod load;
mod object_ref;
mod paths;
mod quota;
mod scope;
mod session;
mod submit;
pub(crate) mod table;
mod waiting;
mod watch;

use std::fmt;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use self::argument::Argument;
pub(crate) use self::argument::Binding;
pub use self::handle::{ActorHandle, Handle};
pub use self::object_ref::{ObjectRef, Refs};
use self::scope::Scope;
pub(crate) use self::session::{Home, IdSource, Session};
pub use self::submit::Submission;
pub(crate) use self::waiting::run_as;
use crate::codec::{self, Data};
use crate::error::Result;
use crate::id::{JobId, ObjectId, Owner};
use crate::protocol::{Answer, Options, Parent, Query, Stats, ToHead, Value};
use crate::util::warn;

/// Makes calls and waits for their results.
///
/// A driver gets one from its [`Runtime`](crate::Runtime). A task or a method gets one by taking
/// `&Client` as its first parameter. Clones are cheap, and any thread may use one.
#[derive(Clone)]
pub struct Client {
    session: Arc<Session>,
    ids: Arc<IdSource>,
    options: Options,
    checkpoint_every: Option<NonZeroU64>,
    /// The running call that this client was given to.
    parent: Option<Parent>,
    scope: Option<Arc<Scope>>,
}

/// Where a large result is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The address of the worker that holds it, or `driver`.
    pub address: String,
    /// The file that holds it, as seen on that worker's host. A store's files have no names of
    /// their own, so this is a link under `/proc`.
    pub file: PathBuf,
}

impl Client {
    pub(crate) fn new(
        session: Arc<Session>,
        ids: Arc<IdSource>,
        options: Options,
        parent: Option<Parent>,
    ) -> Self {
        Self {
            session,
            ids,
            options,
            checkpoint_every: None,
            parent,
            scope: None,
        }
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    /// Stores a value once, for many tasks. A large one stays with this process, or, in a method,
    /// goes to the actor's driver.
    pub fn put<T: Data<How>, How>(&self, value: &T) -> ObjectRef<T> {
        let encoded = codec::encode::<T>(|sink| value.write(sink));
        let prepared = encoded.and_then(|sink| {
            self.session.check_paths(&sink)?;
            if self.is_actor() {
                self.session.exchange.prepare(&sink)
            } else {
                self.session.prepare(&sink)
            }
        });
        let id = self.ids.take(1);
        self.register(
            id,
            prepared.map(|value| self.session.exchange.publish(id, value)),
        );
        ObjectRef::new(&self.session, id)
    }

    /// Makes `id` known, here and at the head, as a result that needs no call.
    fn register(&self, id: ObjectId, outcome: Result<Value>) {
        let must_outlive_us = matches!(
            (id.owner(), &outcome),
            (Owner::Actor(_), Ok(Value::Stored(_)))
        );
        self.session.table().insert_settled(id, outcome.clone());
        let parent = self.parent.map(|parent| parent.call);
        self.session.uplink.send_soon(&ToHead::Put {
            id,
            outcome,
            parent,
        });
        if must_outlive_us && let Err(cause) = self.session.ask(Query::Replicate(id)) {
            warn(format_args!(
                "dista worker: an actor's value would be lost with me: {cause}"
            ));
        }
    }

    /// Frees results, each once no pending task needs it. A later `get` is `Released`.
    pub fn release(&self, refs: &(impl Refs + ?Sized)) {
        for claim in refs.claims() {
            claim.release();
        }
    }

    /// Cancels calls that have not finished, and with them their children and dependants.
    ///
    /// Work that has not started never does. Work that has sees [`is_cancelled`](Self::is_cancelled).
    pub fn cancel(&self, refs: &(impl Refs + ?Sized)) {
        for claim in refs.claims() {
            claim.cancel();
        }
        self.session.uplink.flush();
    }

    /// Inside a task: whether nobody wants its result any more. Always false elsewhere.
    ///
    /// A task that has waited, and has long wanted its slot back, may be given a turn meanwhile.
    pub fn is_cancelled(&self) -> bool {
        let running = self.session.home().zip(self.parent);
        running.is_some_and(|(home, parent)| Arc::clone(home).is_cancelled(parent.call))
    }

    /// Waits for a result, and says where it is: `None` if it came through the head, and so is here.
    pub fn location<T>(&self, result: &ObjectRef<T>) -> Result<Option<Location>> {
        let Value::Stored(stored) = self.outcome(result, None)? else {
            return Ok(None);
        };
        let (pid, descriptor) = stored.origin.file;
        Ok(Some(Location {
            address: stored
                .holder()
                .address
                .clone()
                .unwrap_or_else(|| "driver".into()),
            file: format!("/proc/{}/fd/{descriptor}", pid.0).into(),
        }))
    }

    /// The state of the cluster.
    pub fn stats(&self) -> Result<Stats> {
        self.session.ask(Query::Status).map(Answer::into_stats)
    }

    /// The bytes of stored values that this process has pulled over sockets.
    pub fn bytes_fetched(&self) -> u64 {
        self.session.exchange.bytes_fetched()
    }

    /// Writes this driver's finished calls as a Chrome trace, for Perfetto. Returns their number.
    pub fn timeline(&self, path: impl AsRef<Path>) -> Result<usize> {
        let own = JobId::started_by(self.session.exchange.peer());
        let job = self.parent.map_or(own, |parent| parent.job);
        let timeline = self
            .session
            .ask(Query::Timeline(Some(job)))?
            .into_timeline();
        crate::trace::write(&timeline, path.as_ref())
    }

    /// A client whose calls run again up to `retries` times if their worker dies.
    #[must_use]
    pub fn with_retries(&self, retries: u32) -> Self {
        Self {
            options: Options {
                retries,
                ..self.options
            },
            ..self.clone()
        }
    }

    /// A client whose calls fail with `TimedOut` once they have run for `limit`.
    #[must_use]
    pub fn with_timeout(&self, limit: Duration) -> Self {
        let mut client = self.clone();
        client.options.set_timeout(limit);
        client
    }

    /// A client whose new actors save their state after every `calls` calls. With 0 they do so
    /// only when their log is full.
    #[must_use]
    pub fn with_checkpoint_every(&self, calls: u64) -> Self {
        Self {
            checkpoint_every: NonZeroU64::new(calls),
            ..self.clone()
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
