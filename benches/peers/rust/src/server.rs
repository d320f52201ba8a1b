//! The far end of a socket, in a process of its own.
//!
//! A server is this program again, with the socket as its stdin. It ends when the socket closes.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, io};

use crate::common::Result;
use crate::{floors, rpc};

const VARIABLE: &str = "PEERS_SERVER";

/// The name that a server's process is started with, and what it does with its socket.
pub type Server = (&'static str, fn(OwnedFd) -> Result<()>);

const SERVERS: [Server; 3] = [floors::INCREMENTER, floors::STREAMER, rpc::WORKER];

/// Starts a server on `socket`.
pub fn spawn((name, _): Server, socket: impl Into<OwnedFd>) -> Result<()> {
    Command::new(env::current_exe()?)
        .env(VARIABLE, name)
        .stdin(socket.into())
        .spawn()?;
    Ok(())
}

/// Starts a server, and returns a Unix socket to it.
pub fn connect(server: Server) -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    spawn(server, theirs)?;
    Ok(ours)
}

/// In a process that [`spawn`] started, serves to the end.
pub fn serve_if_child() -> Option<Result<()>> {
    let wanted = env::var(VARIABLE).ok()?;
    let (_, serve) = SERVERS.into_iter().find(|(name, _)| *name == wanted)?;
    let socket = io::stdin().as_fd().try_clone_to_owned();
    Some(socket.map_err(Into::into).and_then(serve))
}
