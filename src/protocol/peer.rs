//! How a peer introduces itself.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::FunctionId;
use crate::config::Config;
use crate::error::{Error, ErrorKind};
use crate::id::PeerId;

/// A peer is dead after this many heartbeats in a row have not come. Beats are counted by the one
/// who waits, not read off a clock, so a machine that was suspended blames nobody.
pub(crate) const BEATS_PER_KEEPALIVE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Pid(pub(crate) u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) peer: PeerId,
    pub(crate) role: Role,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Role {
    Driver(Member),
    Worker {
        member: Member,
        address: String,
        slots: u32,
    },
    Admin,
    Supervisor,
}

/// A process that runs a user's program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) build: Build,
    pub(crate) node: String,
    pub(crate) pid: Pid,
}

impl Member {
    pub(crate) fn this_process(build: Build, config: &Config) -> Self {
        Self {
            build,
            node: config.node(),
            pid: Pid(std::process::id()),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub(crate) keepalive: Duration,
    /// The head's clock, by which workers time their tasks.
    pub(crate) now: Duration,
    /// The inline arguments that one caller may have queued.
    pub(crate) budget_share: u64,
}

/// A program's identity. Only peers with equal builds work together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Build {
    /// A digest of the binary's id, and of the functions' names and signatures.
    pub(crate) digest: String,
    /// The executable's name, for people.
    pub(crate) program: String,
    /// Qualified names, indexed by [`FunctionId`].
    pub(crate) functions: Vec<String>,
}

impl Build {
    /// A head for any build cannot vouch for the numbers that peers send, so any has a name.
    pub(crate) fn name(&self, function: FunctionId) -> &str {
        self.functions
            .get(function.0 as usize)
            .map_or("", String::as_str)
    }

    pub(crate) fn mismatch(&self, peer: &Self) -> Error {
        let text = format!(
            "registry mismatch: this peer was built with different tasks: it is {peer} and the \
             head is {self}; run one binary in every role"
        );
        Error::new(ErrorKind::Mismatch, text)
    }
}

impl Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (build {})", self.program, self.digest)
    }
}
