//! Reaching the head and being let in.

use std::thread;
use std::time::{Duration, Instant};

use super::stream::Stream;
use super::token::Token;
use super::{address, frame, handshake};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Hello, Welcome};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Introduces this process on a new connection to the head called `name`.
pub(crate) fn greet(stream: &Stream, token: &Token, name: &str, hello: &Hello) -> Result<Welcome> {
    handshake::dial(stream, token, name)?;
    frame::send(stream, hello)
        .and_then(|()| frame::receive(stream))
        .map_err(|cause| Error::io(name, cause))?
}

/// Joins the head at `address`, trying for `timeout`, because roles start in any order.
pub(crate) fn join(
    address: &str,
    token: &Token,
    timeout: Duration,
    mut hello: impl FnMut(&Stream) -> Hello,
) -> Result<(Stream, Welcome)> {
    let deadline = Instant::now() + timeout;
    let mut pause = FIRST_PAUSE;
    let name = format!("the head at {address}");
    let mut attempt = || -> Result<_> {
        let stream = address::connect(address)?;
        let welcome = greet(&stream, token, &name, &hello(&stream))?;
        Ok((stream, welcome))
    };
    loop {
        match attempt() {
            Err(cause) if cause.kind() == ErrorKind::Io && Instant::now() >= deadline => {
                let time = match timeout {
                    Duration::ZERO => String::new(),
                    _ => format!(" within {timeout:?} (DISTA_CONNECT_TIMEOUT)"),
                };
                let text = format!(
                    "no head answered at {address}{time}: {cause}; start one with `dista head` or \
                     DISTA_ROLE=head, or correct DISTA_HEAD"
                );
                return Err(Error::new(ErrorKind::HeadLost, text));
            }
            Err(cause) if cause.kind() == ErrorKind::Io => thread::sleep(pause),
            result => return result,
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
