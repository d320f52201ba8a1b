//! Listening on and connecting to TCP addresses.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, Backlog, SockaddrStorage, sockopt};

use super::stream::Stream;
use crate::linux::socket::new_stream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Listens on `host`, or on every interface of both families.
pub(crate) fn listen(host: Option<&str>, port: u16) -> io::Result<TcpListener> {
    let Some(host) = host else {
        return match listen_on((Ipv6Addr::UNSPECIFIED, port).into()) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                listen_on((Ipv4Addr::UNSPECIFIED, port).into())
            }
            result => result,
        };
    };
    first_that_works((host, port), listen_on)
}

fn listen_on(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv6() {
        AddressFamily::Inet6
    } else {
        AddressFamily::Inet
    };
    let listener = new_stream(family)?;
    socket::setsockopt(&listener, sockopt::ReuseAddr, &true)?;
    if address.is_ipv6() {
        socket::setsockopt(&listener, sockopt::Ipv6V6Only, &false)?;
    }
    socket::bind(listener.as_raw_fd(), &SockaddrStorage::from(address))?;
    // Hundreds of workers may join at once, which the standard backlog would make wait a second.
    socket::listen(&listener, Backlog::MAXCONN)?;
    Ok(listener.into())
}

/// Connects to `host:port`.
pub(crate) fn connect(address: impl ToSocketAddrs) -> io::Result<Stream> {
    first_that_works(address, |address| {
        let socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
        // Trying a local port again and again can end with a socket connected to itself.
        if socket.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Stream::tcp(socket)
    })
}

/// Connects to a worker's `address`, from a process that reaches the head at `head`.
///
/// A worker that joined over loopback advertises a loopback address. It is on the head's host, so a
/// reader on another host must use the head's address instead.
pub(crate) fn connect_to_worker(address: &str, head: Option<IpAddr>) -> io::Result<Stream> {
    match (address.parse::<SocketAddr>(), head) {
        (Ok(worker), Some(head)) if worker.ip().is_loopback() && !head.is_loopback() => {
            // A reader on the head's host may still reach a worker that listens on loopback alone.
            connect(SocketAddr::new(head, worker.port())).or_else(|_| connect(worker))
        }
        _ => connect(address),
    }
}

fn first_that_works<T>(
    name: impl ToSocketAddrs,
    attempt: impl Fn(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut result = Err(ErrorKind::AddrNotAvailable.into());
    for address in name.to_socket_addrs()? {
        result = result.or_else(|_| attempt(address));
    }
    result
}

/// The address of this end of `stream`.
pub(crate) fn local_ip(stream: &Stream) -> Option<IpAddr> {
    match stream {
        Stream::Tcp(socket) => Some(socket.local_addr().ok()?.ip().to_canonical()),
        Stream::Unix(_) => None,
    }
}

/// The address of the other end of `stream`.
pub(crate) fn peer_ip(stream: &Stream) -> Option<IpAddr> {
    match stream {
        Stream::Tcp(socket) => Some(socket.peer_addr().ok()?.ip().to_canonical()),
        Stream::Unix(_) => None,
    }
}
