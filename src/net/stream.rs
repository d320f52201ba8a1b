//! One type for TCP and Unix sockets, so that nothing above it cares which it has.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, rlim_t};
use nix::sys::socket::{self, MsgFlags, sockopt};

use crate::linux::socket::{NO_SIGPIPE, is_own_user};
use crate::util::uninterrupted;

/// Lets a burst of inline values leave in one write. The kernel may grant less.
const UNIX_SEND_BUFFER_BYTES: usize = 4 << 20;
/// For large values. With a small buffer the kernel reuses a few warm pages, which is faster.
const UNIX_STREAM_BUFFER_BYTES: usize = 128 << 10;

/// A connected socket.
#[derive(Debug)]
pub(crate) enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! either {
    ($kind:ident, $value:expr, $socket:ident => $body:expr) => {
        match $value {
            $kind::Tcp($socket) => $body,
            $kind::Unix($socket) => $body,
        }
    };
}

impl Stream {
    pub(crate) fn tcp(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        // Links without heartbeats must still end some day when the other host vanishes.
        socket::setsockopt(&socket, sockopt::KeepAlive, &true)?;
        Ok(Self::Tcp(socket))
    }

    pub(crate) fn unix(socket: UnixStream) -> io::Result<Self> {
        socket::setsockopt(&socket, sockopt::SndBuf, &UNIX_SEND_BUFFER_BYTES)?;
        Ok(Self::Unix(socket))
    }

    /// Prepares it to carry large values. TCP sizes its own buffers.
    pub(crate) fn expect_bulk(&self) -> io::Result<()> {
        if let Self::Unix(socket) = self {
            socket::setsockopt(socket, sockopt::SndBuf, &UNIX_STREAM_BUFFER_BYTES)?;
        }
        Ok(())
    }

    /// Whether half of the descriptors that this process may have were in use when it was opened.
    /// A new descriptor has the lowest free number.
    pub(crate) fn was_opened_in_shortage(&self) -> bool {
        let number = self.as_fd().as_raw_fd() as rlim_t;
        getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(soft, _)| number >= soft / 2)
    }

    pub(crate) fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        either!(Self, self, socket => socket.set_nonblocking(nonblocking))
    }

    pub(crate) fn set_read_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        either!(Self, self, socket => socket.set_read_timeout(limit))
    }

    pub(crate) fn set_write_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        either!(Self, self, socket => socket.set_write_timeout(limit))
    }

    fn send(&self, bytes: &[u8], flags: MsgFlags) -> io::Result<usize> {
        // The program may not ignore SIGPIPE, and a guest must not change that.
        let flags = flags | NO_SIGPIPE;
        Ok(socket::send(self.as_fd().as_raw_fd(), bytes, flags)?)
    }

    /// Ignores a failure, which only means that the connection has already ended.
    pub(crate) fn shutdown(&self, how: Shutdown) {
        let _ = either!(Self, self, socket => socket.shutdown(how));
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        either!(Self, self, socket => socket.as_fd())
    }
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(uninterrupted(|| {
            socket::recv(self.as_fd().as_raw_fd(), buffer, MsgFlags::empty())
        })?)
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(bytes, MsgFlags::empty())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes to a blocking socket without blocking.
pub(crate) struct Hurried<'a>(pub(crate) &'a Stream);

impl Write for Hurried<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(bytes, MsgFlags::MSG_DONTWAIT)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A listening socket.
#[derive(Debug)]
pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
    /// It has no file whose permissions would keep other users out.
    OwnUser(UnixListener),
}

impl Listener {
    pub(crate) fn accept(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(listener) => Stream::tcp(listener.accept()?.0),
            Self::Unix(listener) => Stream::unix(listener.accept()?.0),
            Self::OwnUser(listener) => {
                let (socket, _) = listener.accept()?;
                // Another user is hung up on, and then nobody has called.
                is_own_user(&socket).ok_or(io::ErrorKind::WouldBlock)?;
                Stream::unix(socket)
            }
        }
    }

    pub(crate) fn set_nonblocking(&self) -> io::Result<()> {
        match self {
            Self::Tcp(listener) => listener.set_nonblocking(true),
            Self::Unix(listener) | Self::OwnUser(listener) => listener.set_nonblocking(true),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(listener) => listener.as_fd(),
            Self::Unix(listener) | Self::OwnUser(listener) => listener.as_fd(),
        }
    }
}
