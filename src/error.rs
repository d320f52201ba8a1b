//! The one error type, which travels between processes.

mod cause;
#[cfg(test)]
mod tests;
pub(crate) mod wire;

use std::borrow::Cow;
use std::error::Error as StdError;
use std::fmt::{self, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::cause::Cause;

/// The result of anything that dista does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The task returned an error.
    Task,
    /// The task panicked.
    Panicked,
    /// The task's worker died, and no retry was left.
    WorkerDied,
    /// The only holder of a result went away. Run the step that made it again.
    Lost,
    /// The call was cancelled.
    Cancelled,
    /// A task passed its time limit, or a wait passed its own.
    TimedOut,
    /// The result was released.
    Released,
    /// The actor was killed, failed to start or cannot be restored.
    ActorDied,
    /// Actors wait for each other.
    Deadlock,
    /// A peer is another build, or speaks another version of the protocol.
    Mismatch,
    /// A value could not be encoded or decoded.
    Codec,
    /// A stated limit was passed.
    Limit,
    /// The head cannot be reached, or went away.
    HeadLost,
    /// A peer does not have the same token.
    Unauthorized,
    /// A setting is wrong, or the API was misused.
    Config,
    /// A file or a socket failed.
    Io,
}

/// A failure, with its [kind](Error::kind) and a text that names the cause.
///
/// The text is complete. [`source`](StdError::source) gives the causes again, one at a time; a
/// cause from another process keeps only its text. Equality and serde ignore the source.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    /// The task that failed first.
    task: Option<String>,
    /// The task whose input that was. Only the last is kept, so a long chain stays short.
    dependant: Option<String>,
    message: Arc<str>,
    source: Option<Source>,
}

#[derive(Clone)]
enum Source {
    /// The error of the input that a dependant needed.
    Input(Error),
    Other(Arc<dyn StdError + Send + Sync>),
}

/// What serde and `==` see of an [`Error`]. Users' checkpoints hold this shape, so it is fixed.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename = "Details")]
struct Fields<'a> {
    kind: ErrorKind,
    task: Option<Cow<'a, str>>,
    dependant: Option<Cow<'a, str>>,
    message: Cow<'a, str>,
}

/// Errors pass through the head, which carries nothing large.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// A longer text counts against the head's budget, and is cut to this once that is spent.
const SHORT_MESSAGE_BYTES: usize = 1 << 10;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        Self(Arc::new(Details {
            kind,
            task: None,
            dependant: None,
            message: message.into(),
            source: None,
        }))
    }

    /// The error with which [`Codec::decode`](crate::Codec::decode) refuses bytes.
    pub fn codec(why: impl Display) -> Self {
        Self::new(ErrorKind::Codec, why.to_string())
    }

    pub(crate) fn config(why: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, why)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "cancelled")
    }

    pub(crate) fn released(result: impl Display) -> Self {
        Self::new(ErrorKind::Released, format!("result {result} was released"))
    }

    pub(crate) fn io(
        doing: impl Display,
        cause: impl Into<Box<dyn StdError + Send + Sync>>,
    ) -> Self {
        let cause = cause.into();
        Self::new(ErrorKind::Io, format!("{doing}: {cause}"))
            .with_source(Some(Source::Other(cause.into())))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// This error as the failure of the task called `name`.
    pub(crate) fn in_task(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.0).task = Some(name.to_owned());
        self
    }

    /// This error as the reason why the task called `name` could not run.
    pub(crate) fn as_input_of(&self, name: &str) -> Self {
        // Skipping the dependants in between keeps the chain short, however long the graph is.
        let input = match self.input().and_then(Self::input) {
            Some(first) => self.clone().with_source(Some(Source::Input(first.clone()))),
            None => self.clone(),
        };
        Self(Arc::new(Details {
            kind: self.0.kind,
            task: self.0.task.clone(),
            dependant: Some(name.to_owned()),
            message: Arc::clone(&self.0.message),
            source: Some(Source::Input(input)),
        }))
    }

    pub(crate) fn dependant(&self) -> Option<&str> {
        self.0.dependant.as_deref()
    }

    /// The text that an error shares with its dependants, if that is long.
    pub(crate) fn long_text(&self) -> Option<&str> {
        Some(&*self.0.message).filter(|text| text.len() > SHORT_MESSAGE_BYTES)
    }

    /// This error with no long text, and so with no causes.
    pub(crate) fn shortened(self) -> Self {
        let Some(text) = self.long_text() else {
            return self;
        };
        let end = text.floor_char_boundary(SHORT_MESSAGE_BYTES - '…'.len_utf8());
        let message = format!("{}…", &text[..end]).into();
        Self(Arc::new(Details {
            message,
            source: None,
            ..(*self.0).clone()
        }))
    }

    /// Whether [`repeated_for`](Self::repeated_for) makes this error of `earlier`.
    pub(crate) fn follows_from(&self, earlier: &Self) -> bool {
        Arc::ptr_eq(&self.0.message, &earlier.0.message)
            && self.0.task == earlier.0.task
            && (self.dependant().is_some() || earlier.dependant().is_none())
    }

    /// The same failure, as that of the task itself or of another of its dependants.
    pub(crate) fn repeated_for(&self, dependant: Option<&str>) -> Self {
        match dependant {
            Some(name) if self.dependant().is_none() => self.as_input_of(name),
            Some(name) => Self(Arc::new(Details {
                dependant: Some(name.to_owned()),
                ..(*self.0).clone()
            })),
            None => self.clone(),
        }
    }

    /// This error with the texts of `causes` as its sources, the outermost first.
    pub(crate) fn with_causes(self, causes: impl IntoIterator<Item: Display>) -> Self {
        let chain = Cause::chain(causes);
        self.with_source(chain.map(|chain| Source::Other(Arc::new(chain))))
    }

    fn with_source(mut self, source: Option<Source>) -> Self {
        Arc::make_mut(&mut self.0).source = source;
        self
    }

    fn input(&self) -> Option<&Self> {
        match &self.0.source {
            Some(Source::Input(input)) => Some(input),
            _ => None,
        }
    }

    fn fields(&self) -> Fields<'_> {
        Fields {
            kind: self.0.kind,
            task: self.0.task.as_deref().map(Cow::Borrowed),
            dependant: self.0.dependant.as_deref().map(Cow::Borrowed),
            message: Cow::Borrowed(&self.0.message),
        }
    }
}

/// The sources of `error`, the outermost first.
pub(crate) fn sources(error: &dyn StdError) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    std::iter::successors(error.source(), |&cause| cause.source())
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(dependant) = &self.0.dependant {
            write!(f, "{dependant}: input failed: ")?;
        }
        if let Some(task) = &self.0.task {
            write!(f, "{task}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

/// Reads as a sentence, because this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self.0.source.as_ref()? {
            Source::Input(input) => Some(input),
            Source::Other(cause) => Some(&**cause),
        }
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.fields() == other.fields()
    }
}

impl Eq for Error {}

// A source is only ever read, so a panic cannot leave one half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error.to_string())
            .with_source(Some(Source::Other(Arc::new(error))))
    }
}

impl Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.fields().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Fields::deserialize(deserializer)?;
        Ok(Self(Arc::new(Details {
            kind: fields.kind,
            task: fields.task.map(Cow::into_owned),
            dependant: fields.dependant.map(Cow::into_owned),
            message: fields.message.into(),
            source: None,
        })))
    }
}
