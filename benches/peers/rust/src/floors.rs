//! What the machine allows: the same work with no runtime around it.

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::common::batch::{self, BIG_BYTES, BIG_ROWS, SHUFFLE_WIDTH};
use crate::common::figure::Figure;
use crate::common::{Result, WORKERS, measure};
use crate::server::{self, Server};

pub const INCREMENTER: Server = ("incrementer", serve_increments);
pub const STREAMER: Server = ("streamer", serve_stream);

/// Not zero: untouched pages all map to one page, which would be read from the cache.
const FILL: u8 = 1;

/// One hop there and back, over a blocking Unix socket.
pub fn round_trip() -> Result<Vec<Figure>> {
    let mut socket = server::connect(INCREMENTER)?;
    measure::round_trips(|x| {
        let mut word = x.to_ne_bytes();
        socket.write_all(&word)?;
        socket.read_exact(&mut word)?;
        Ok(i64::from_ne_bytes(word))
    })
}

pub fn memcpy() -> Result<Vec<Figure>> {
    let source = vec![FILL; BIG_BYTES];
    fill_rate(|buffer| {
        buffer.copy_from_slice(black_box(&source));
        Ok(())
    })
}

pub fn tcp_stream() -> Result<Vec<Figure>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut socket = TcpStream::connect(listener.local_addr()?)?;
    server::spawn(STREAMER, listener.accept()?.0)?;
    fill_rate(|buffer| {
        socket.write_all(&[0])?;
        Ok(socket.read_exact(buffer)?)
    })
}

pub fn pass_big() -> Result<Vec<Figure>> {
    measure::duration(|| {
        batch::check_big(batch::sum_ids(&batch::build(BIG_ROWS)));
        Ok(())
    })
}

pub fn shuffle() -> Result<Vec<Figure>> {
    let pool = ThreadPoolBuilder::new().num_threads(WORKERS).build()?;
    measure::duration(|| {
        pool.install(|| {
            let each = || (0..SHUFFLE_WIDTH).into_par_iter();
            let maps: Vec<_> = each().map(|_| batch::build_parts()).collect();
            let reduce = |column: usize| {
                maps.iter()
                    .map(|parts| batch::sum_ids(&parts[column]))
                    .sum()
            };
            batch::check_shuffle(&each().map(reduce).collect::<Vec<_>>());
        });
        Ok(())
    })
}

/// How fast `fill` writes one buffer, which is reused so that page faults do not count.
fn fill_rate(mut fill: impl FnMut(&mut [u8]) -> Result<()>) -> Result<Vec<Figure>> {
    let mut buffer = vec![0; BIG_BYTES];
    measure::bandwidth(|| {
        buffer.fill(0);
        let ((), seconds) = measure::timed(|| fill(black_box(&mut buffer)))?;
        assert!(buffer.iter().all(|&byte| byte == FILL));
        Ok(seconds)
    })
}

fn serve_increments(socket: OwnedFd) -> Result<()> {
    let mut socket = UnixStream::from(socket);
    let mut word = [0; size_of::<i64>()];
    while socket.read_exact(&mut word).is_ok() {
        socket.write_all(&(i64::from_ne_bytes(word) + 1).to_ne_bytes())?;
    }
    Ok(())
}

fn serve_stream(socket: OwnedFd) -> Result<()> {
    let mut socket = TcpStream::from(socket);
    socket.set_nodelay(true)?;
    let source = vec![FILL; BIG_BYTES];
    while socket.read_exact(&mut [0]).is_ok() {
        socket.write_all(&source)?;
    }
    Ok(())
}
