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

/// Joins the head at `address`, trying for `patience`, because roles start in any order.
pub(crate) fn join(
    address: &str,
    token: &Token,
    patience: Duration,
    mut hello: impl FnMut(&Stream) -> Hello,
) -> Result<(Stream, Welcome)> {
    let (deadline, mut pause) = (Instant::now() + patience, FIRST_PAUSE);
    loop {
        let joined = address::connect(address)
            .map_err(Error::from)
            .and_then(|stream| {
                let welcome = greet(
                    &stream,
                    token,
                    &format!("the head at {address}"),
                    &hello(&stream),
                )?;
                Ok((stream, welcome))
            });
        match joined {
            Err(cause) if cause.kind() == ErrorKind::Io && Instant::now() >= deadline => {
                let time = match patience {
                    Duration::ZERO => String::new(),
                    _ => format!(" within {patience:?} (DISTA_CONNECT_TIMEOUT)"),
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
