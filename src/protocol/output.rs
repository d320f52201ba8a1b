//! What tasks print and log, on its way to their driver.

use log::Level;
use serde::{Deserialize, Serialize};

use super::Payload;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Printed {
    /// Whole lines, or what a call left unfinished.
    Text(StdStream, Payload),
    Record(Box<Record>),
    /// This many lines or records were left out.
    Omitted(u64, Omission),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum StdStream {
    Stdout,
    Stderr,
}

impl StdStream {
    /// Indexed by `as usize`.
    pub(crate) const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Omission {
    TextFlood,
    RecordFlood,
    /// Tasks of several jobs ran at once in one worker, and any of them may have printed it.
    SharedWorker,
    SlowDriver,
}

/// A record of `log`, or an event of `tracing`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) facade: Facade,
    pub(crate) site: Site,
    /// Empty if a thread that no one task accounts for made it.
    pub(crate) task: String,
    /// With its fields.
    pub(crate) message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Facade {
    Log,
    Tracing,
}

/// The statement that made a record.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    pub(crate) level: Level,
    pub(crate) target: String,
    pub(crate) module: Option<String>,
    pub(crate) file: Option<String>,
    pub(crate) line: Option<u32>,
}

/// The most verbose level of a driver's logger when it made a call. A `log::Level` takes a word.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Verbosity(u8);

impl Verbosity {
    /// `None` is for a driver that has no logger yet.
    #[inline]
    pub(crate) fn new(level: Option<Level>) -> Self {
        Self(level.map_or(0, |level| level as u8))
    }

    /// What a worker forwards.
    #[inline]
    pub(crate) fn level(self) -> Level {
        match self.0 {
            1 => Level::Error,
            2 => Level::Warn,
            4 => Level::Debug,
            5 => Level::Trace,
            _ => Level::Info,
        }
    }
}

impl Printed {
    /// What a limit is charged for it.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Text(_, text) => size_of::<Self>() + text.len(),
            Self::Record(record) => size_of::<Record>() + record.message.len(),
            Self::Omitted(..) => size_of::<Self>(),
        }
    }

    /// What leaving it out adds to a count.
    pub(crate) fn lines(&self) -> u64 {
        match self {
            Self::Text(_, text) => text.split_inclusive(|&byte| byte == b'\n').count() as u64,
            Self::Record(_) => 1,
            Self::Omitted(count, _) => *count,
        }
    }
}
