use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::*;

const SCRAPE: &str = "GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n";
const METRICS: &str = "dista_workers 2\n";

fn start() -> SocketAddr {
    let listener = crate::net::address::listen(Some("127.0.0.1"), 0).unwrap();
    let address = listener.local_addr().unwrap();
    serve_metrics(listener, || METRICS.into()).unwrap();
    address
}

/// Everything that comes back before the server hangs up.
fn exchange(mut client: TcpStream, request: &str) -> String {
    let mut response = String::new();
    let _ = client.write_all(request.as_bytes());
    let _ = client.read_to_string(&mut response);
    response
}

fn ask(address: SocketAddr, request: &str) -> String {
    exchange(TcpStream::connect(address).unwrap(), request)
}

/// Whether the calling test has a process to itself. If not, this runs it in one.
fn is_alone() -> bool {
    if env::var_os("DISTA_TEST_ALONE").is_some() {
        return true;
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    let output = test.env("DISTA_TEST_ALONE", "1").output().unwrap();
    let passed = String::from_utf8_lossy(&output.stdout).contains(" 1 passed");
    assert!(
        passed && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    false
}

fn count(what: &str) -> usize {
    fs::read_dir(Path::new("/proc/self").join(what))
        .unwrap()
        .count()
}

#[test]
fn only_metrics_are_served() {
    let address = start();
    let response = ask(address, SCRAPE);
    assert!(
        response.starts_with("HTTP/1.1 200 OK\r\nConnection: close\r\n"),
        "{response}"
    );
    assert!(
        response.contains(PROMETHEUS_TEXT) && response.ends_with(METRICS),
        "{response}"
    );
    assert!(ask(address, "GET /metrics?x=1 HTTP/1.0\n\n").ends_with(METRICS));
    assert!(ask(address, "HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("16\r\n\r\n"));
    assert!(ask(address, "GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(ask(address, "GET /metricsx HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    let huge = "POST /metrics HTTP/1.1\r\nContent-Length: 999999999999999\r\n\r\n";
    assert!(ask(address, huge).starts_with("HTTP/1.1 405"));
    for nonsense in [
        "\r\n",
        "hello\n\n",
        "GET / HTTP/2.0\r\n\r\n",
        "GET / HTTP/2.0 HTTP/1.1\n\n",
    ] {
        assert_eq!(ask(address, nonsense), "");
    }
}

#[test]
fn the_hidden_socket_works_without_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let (listener, socket) = SocketPath::new_in(folder.path()).unwrap();
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    socket.connect().unwrap();
    listener.accept().unwrap();
}

#[test]
fn a_server_that_stops_accepting_is_replaced() {
    let (listener, socket) = SocketPath::new().unwrap();
    // From now on `accept` fails whenever nobody waits, so each server ends after its first client.
    listener.set_nonblocking(true).unwrap();
    thread::spawn(move || serve(&listener, &|| METRICS.into()));
    let is_answered = || {
        let mut server = &socket.connect().unwrap();
        server
            .set_read_timeout(Some(Duration::from_secs(10)))
            .unwrap();
        server
            .write_all(b"GET /metrics HTTP/1.1\r\nConnection: close\r\n\r\n")
            .unwrap();
        // An ending server may answer 500, but without a new one nothing would answer at all.
        server.read(&mut [0]).is_ok_and(|bytes| bytes == 1)
    };
    assert!(is_answered() && is_answered());
}

#[test]
fn silent_clients_cost_little_and_block_no_scrape() {
    if !is_alone() {
        return;
    }
    let address = start();
    assert!(ask(address, SCRAPE).ends_with(METRICS));
    let threads = count("task");
    let descriptors = count("fd");
    let silent: Vec<_> = (0..500)
        .map(|_| TcpStream::connect(address).unwrap())
        .collect();
    assert!(ask(address, SCRAPE).ends_with(METRICS));
    assert!(count("task") <= threads + 2);
    assert!(count("fd") <= descriptors + silent.len() + 140);
    for client in silent {
        assert_eq!(exchange(client, ""), "", "each is dropped in the end");
    }
    assert!(ask(address, SCRAPE).ends_with(METRICS));
}

#[test]
fn an_endless_header_is_cut_off() {
    let address = start();
    let mut client = TcpStream::connect(address).unwrap();
    client
        .write_all(b"GET /metrics HTTP/1.1\r\nCookie: ")
        .unwrap();
    // Only the sockets' buffers take any of it.
    assert!(io::copy(&mut io::repeat(b'a').take(64 << 20), &mut client).is_err());
    assert!(ask(address, SCRAPE).ends_with(METRICS));
}

#[test]
fn scrapes_work_again_after_descriptors_ran_out() {
    if !is_alone() {
        return;
    }
    let address = start();
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 64, hard_limit).unwrap();
    let mut refused = 0;
    for spare in 1..8 {
        assert!(ask(address, SCRAPE).ends_with(METRICS));
        // Lets tiny_http close the last connection, or there would be more to spare.
        thread::sleep(Duration::from_millis(50));
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        hoard.truncate(hoard.len() - spare);
        let client = TcpStream::connect(address).unwrap();
        client
            .set_read_timeout(Some(Duration::from_millis(300)))
            .unwrap();
        refused += usize::from(exchange(client, SCRAPE).is_empty());
    }
    assert!(refused > 0);
    assert!(ask(address, SCRAPE).ends_with(METRICS));
}
