//! What an operator can ask of a head.

use std::io::ErrorKind::WouldBlock;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use crate::config::{Builder, Config, DEFAULT_PORT};
use crate::error::{Error, ErrorKind, Result};
use crate::id::PeerId;
use crate::net::frame;
use crate::net::join::join;
use crate::net::stream::Stream;
use crate::net::token::Token;
use crate::protocol::{Answer, FromHead, Hello, Query, Role, Stats, Ticket, ToHead};
use crate::util::lock;

/// A connection to a head, for watching and steering it. The `dista` command is a shell over this.
#[derive(Debug)]
pub struct Admin {
    address: String,
    stream: Mutex<Stream>,
}

impl Admin {
    /// Connects to the head at `host:port`, with the token that the environment gives. It tries
    /// once.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Builder::default().head(address.as_ref()).admin()
    }

    /// The head's address.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The state of the cluster.
    pub fn status(&self) -> Result<Stats> {
        self.ask(Query::Status).map(Answer::into_stats)
    }

    /// Drains the worker that [`status`](Self::status) lists at `address`, as SIGTERM would. The
    /// last worker of a build is refused while work, results or an actor remain.
    pub fn drain(&self, address: impl AsRef<str>) -> Result<()> {
        self.ask(Query::Drain(address.as_ref().trim().to_owned()))
            .map(drop)
    }

    /// Writes every driver's recent calls as a Chrome trace, for Perfetto. Returns their number.
    pub fn timeline(&self, path: impl AsRef<Path>) -> Result<usize> {
        crate::trace::write(
            &self.ask(Query::Timeline(None))?.into_timeline(),
            path.as_ref(),
        )
    }

    /// Ends the head and all its workers.
    pub fn stop(&self) -> Result<()> {
        self.ask(Query::Stop).map(drop)
    }

    fn ask(&self, query: Query) -> Result<Answer> {
        let stream = lock(&self.stream);
        let reply = frame::send(&*stream, &ToHead::Ask(Ticket(0), query))
            .and_then(|()| frame::receive(&*stream));
        let why = match reply {
            Ok(FromHead::Answer(_, answer)) => return *answer,
            Ok(_) => "it sent something else than an answer".into(),
            Err(cause) if cause.kind() == WouldBlock => "it does not answer".into(),
            Err(cause) => cause.to_string(),
        };
        // A late answer would be taken for the next one.
        stream.shutdown(std::net::Shutdown::Both);
        Err(Error::new(
            ErrorKind::HeadLost,
            format!("lost the head at {}: {why}", self.address),
        ))
    }
}

impl Builder {
    /// Connects to the head of these settings as an operator, or else to `localhost:6390`.
    pub fn admin(self) -> Result<Admin> {
        let config = Config::new(self)?;
        let address = config
            .head
            .clone()
            .unwrap_or_else(|| format!("localhost:{DEFAULT_PORT}"));
        let hello = |_: &Stream| Hello {
            peer: PeerId::random(),
            role: Role::Admin,
        };
        let (stream, welcome) = join(&address, &Token::find(&config)?, Duration::ZERO, hello)?;
        stream.set_read_timeout(Some(welcome.keepalive.max(Duration::from_secs(5))))?;
        Ok(Admin {
            address,
            stream: stream.into(),
        })
    }
}
