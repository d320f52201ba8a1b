//! Writing what tasks print: at their driver, and in a worker's own output.
//!
//! A worker's `relay` collects the text, the head passes it on, and the driver's [`Console`] shows it.

mod console;
mod lane;
mod std_lock;

use std::os::fd::BorrowedFd;

use nix::errno::Errno;
use nix::libc::PIPE_BUF;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::write;

pub(crate) use self::console::Console;
pub(crate) use self::std_lock::StdLock;

/// What one worker may send one driver in a second: this much text, and as much in records.
pub(crate) const BYTES_PER_SECOND: usize = 2 << 20;
/// What it may send at once after a quiet time.
pub(crate) const BURST_BYTES: usize = 8 << 20;

/// Writes `text` in pieces that end with lines, and that a pipe keeps whole if the lines allow. A
/// reader that has gone is no error. This neither allocates nor locks.
pub(crate) fn write_lines(to: BorrowedFd<'_>, mut text: &[u8]) {
    let is_end = |byte: &u8| *byte == b'\n';
    while !text.is_empty() {
        let last = text.get(..PIPE_BUF).and_then(|fitting| {
            let last = fitting.iter().rposition(is_end);
            last.or_else(|| text.iter().position(is_end))
        });
        match write(to, last.map_or(text, |last| &text[..=last])) {
            Ok(count) => text = &text[count..],
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => {
                let mut watched = [PollFd::new(to, PollFlags::POLLOUT)];
                let _ = poll(&mut watched, PollTimeout::NONE);
            }
            Err(_) => return,
        }
    }
}
