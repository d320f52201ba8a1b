//! Serves `/metrics` to anybody, at a bounded cost.
//!
//! tiny_http sets no limit on connections, headers or time, so no client ever talks to it. A gate
//! waits for a whole request, and one thread relays the first line of one request at a time, over
//! a socket that has no name.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use crossbeam_channel::{Sender, bounded};
use tiny_http::{Header, Method, Request, Response, Server};

use super::gate::{Gate, Guard, Verdict};
use super::stream::{Listener, Stream};
use crate::id::unique_name;
use crate::linux::descriptors::{path_of, pin};
use crate::util::{announce, spawn, warn};

/// Further requests are dropped while this many wait for an answer.
const MAX_WAITING: usize = 32;
const RELAY_TIMEOUT: Duration = Duration::from_secs(2);
const RESTART_PAUSE: Duration = Duration::from_millis(100);
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Answers `/metrics` on `listener` with what `render` gives, for the rest of the process's life.
pub(crate) fn serve_metrics(
    listener: TcpListener,
    render: impl Fn() -> String + Send + 'static,
) -> io::Result<()> {
    let (hidden, socket) = SocketPath::new()?;
    let (queue, scrapes) = bounded::<Scrape>(MAX_WAITING);
    spawn("metrics", move || serve(&hidden, &render))?;
    // A relay that fails hangs up, which is all that its client could be told.
    spawn("relay", move || {
        for scrape in scrapes {
            let _ = scrape.relay(&socket);
        }
    })?;
    Gate::spawn(vec![Listener::Tcp(listener)], Requests(queue))
}

fn serve(listener: &UnixListener, render: &impl Fn() -> String) -> ! {
    // A server stops accepting for good when descriptors run out, so another takes its place.
    loop {
        if let Ok(listener) = listener.try_clone()
            && let Ok(server) = Server::from_listener(listener, None)
        {
            for request in server.incoming_requests() {
                let _ = answer(request, render);
            }
        }
        thread::sleep(RESTART_PAUSE);
    }
}

fn answer(request: Request, render: impl Fn() -> String) -> io::Result<()> {
    let header = |name: &str, value: &str| Header::from_bytes(name, value).expect("it is ASCII");
    let response = match (request.url().split('?').next(), request.method()) {
        (Some("/metrics"), Method::Get | Method::Head) => {
            Response::from_data(render()).with_header(header("Content-Type", PROMETHEUS_TEXT))
        }
        (Some("/metrics"), _) => Response::from_data([])
            .with_status_code(405)
            .with_header(header("Allow", "GET, HEAD")),
        _ => Response::from_string("try /metrics\n").with_status_code(404),
    };
    request.respond(response.with_chunked_threshold(usize::MAX))
}

/// The only way to a Unix socket whose file has been removed.
///
/// An abstract address would need no file, but every user of the host could connect to it.
struct SocketPath(File);

impl SocketPath {
    fn new() -> io::Result<(UnixListener, Self)> {
        Self::new_in(Path::new("/dev/shm")).or_else(|_| Self::new_in(&env::temp_dir()))
    }

    fn new_in(folder: &Path) -> io::Result<(UnixListener, Self)> {
        let path = folder.join(format!("dista-{}.http", unique_name()));
        let listener = UnixListener::bind(&path)?;
        let file = pin(&path);
        fs::remove_file(path)?;
        Ok((listener, Self(file?)))
    }

    fn connect(&self) -> io::Result<Stream> {
        // tiny_http panics unless there are descriptors for this end, its own and a copy of that.
        drop([
            self.0.try_clone()?,
            self.0.try_clone()?,
            self.0.try_clone()?,
        ]);
        UnixStream::connect(path_of(&self.0)).map(Stream::Unix)
    }
}

struct Scrape {
    client: Stream,
    request_line: String,
}

impl Scrape {
    fn relay(self, socket: &SocketPath) -> io::Result<()> {
        let mut server = &socket.connect()?;
        server.set_read_timeout(Some(RELAY_TIMEOUT))?;
        let request = format!("{}\r\nConnection: close\r\n\r\n", self.request_line);
        server.write_all(request.as_bytes())?;
        let mut response = Vec::new();
        server.read_to_end(&mut response)?;
        // tiny_http will not send this header, and without it clients reuse the connection.
        let status = response
            .split_inclusive(|&byte| byte == b'\n')
            .next()
            .unwrap_or_default();
        let response = [status, b"Connection: close\r\n", &response[status.len()..]].concat();
        self.client.set_write_timeout(Some(RELAY_TIMEOUT))?;
        (&self.client).write_all(&response)
    }
}

/// Admits whole HTTP/1 requests to a queue.
struct Requests(Sender<Scrape>);

impl Guard for Requests {
    type Visit = ();

    const OPENING_BYTES: usize = 8 << 10;

    fn greet(&mut self, _: &Stream) -> io::Result<()> {
        Ok(())
    }

    fn judge(&mut self, (): &(), opening: &[u8], _: &Stream) -> Verdict {
        let text = String::from_utf8_lossy(opening);
        // A later version would leave one of tiny_http's threads waiting for itself.
        let is_http_1 = |line: &str| {
            line.is_ascii() && matches!(line.split(' ').nth(2), Some("HTTP/1.0" | "HTTP/1.1"))
        };
        let request_line = text.lines().next().unwrap_or_default();
        if !text.lines().any(str::is_empty) {
            Verdict::Undecided
        } else if is_http_1(request_line.trim()) {
            Verdict::Admit
        } else {
            Verdict::Reject
        }
    }

    fn admit(&mut self, client: Stream, opening: Vec<u8>) {
        let request_line = String::from_utf8_lossy(&opening).lines().take(1).collect();
        let _ = self.0.try_send(Scrape {
            client,
            request_line,
        });
    }
}

/// Serves metrics on `port`, if there is one, and says so on stdout.
pub(crate) fn offer_metrics(
    host: Option<&str>,
    port: Option<u16>,
    render: impl Fn() -> String + Send + 'static,
) {
    if let Some(port) = port.and_then(|port| try_metrics(host, port, render)) {
        announce(format_args!("dista metrics on port {port}"));
    }
}

/// Serves metrics, and returns the port. A failure is only a warning, because workers that a shell
/// loop starts are all given the same port.
pub(crate) fn try_metrics(
    host: Option<&str>,
    port: u16,
    render: impl Fn() -> String + Send + 'static,
) -> Option<u16> {
    let served = super::address::listen(host, port).and_then(|listener| {
        let port = listener.local_addr()?.port();
        serve_metrics(listener, render).map(|()| port)
    });
    served
        .inspect_err(|cause| warn(format_args!("dista: no metrics on port {port}: {cause}")))
        .ok()
}

#[cfg(test)]
mod tests;
