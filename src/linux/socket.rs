//! Unix sockets whose names are in no folder, and flags that other systems lack.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, getsockopt, socket, sockopt::PeerCredentials,
};

/// Sending to a peer that has gone is then an error, and not SIGPIPE.
pub(crate) const NO_SIGPIPE: MsgFlags = MsgFlags::MSG_NOSIGNAL;
/// A descriptor that arrives is then closed on exec.
pub(crate) const RECEIVE_PRIVATELY: MsgFlags = MsgFlags::MSG_CMSG_CLOEXEC;

/// A stream socket that is closed on exec.
pub(crate) fn new_stream(family: AddressFamily) -> nix::Result<OwnedFd> {
    socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)
}

/// Listens under a name that lasts exactly as long as the socket. Such a name has no permissions,
/// so both ends must check [`is_own_user`].
pub(crate) fn listen_abstract(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

pub(crate) fn connect_abstract(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Whether the peer is this user or root, as a socket file of mode 0600 would demand.
pub(crate) fn is_own_user(socket: impl AsFd) -> bool {
    // SAFETY: this takes nothing and cannot fail.
    let own = unsafe { libc::geteuid() };
    getsockopt(&socket, PeerCredentials).is_ok_and(|peer| [own, 0].contains(&peer.uid()))
}
