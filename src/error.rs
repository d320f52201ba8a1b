//! The one error type, which travels between processes.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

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
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    /// The task that failed first.
    task: Option<String>,
    /// The task whose input that was. Only the last is kept, so a long chain stays short.
    dependant: Option<String>,
    message: String,
}

/// Errors pass through the head, which carries nothing large.
const MAX_MESSAGE_BYTES: usize = 64 << 10;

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
            message,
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

    pub(crate) fn io(doing: impl Display, cause: impl Display) -> Self {
        Self::new(ErrorKind::Io, format!("{doing}: {cause}"))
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
        Self(Arc::new(Details {
            dependant: Some(name.to_owned()),
            ..(*self.0).clone()
        }))
    }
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

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error.to_string())
    }
}

impl Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Details::deserialize(deserializer).map(|details| Self(Arc::new(details)))
    }
}
