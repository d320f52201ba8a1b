//! The pipe that stands in for a worker's stdout or stderr, and what has been read from it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{ptr, slice};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::unistd::{dup2_stderr, dup2_stdout, pipe2, read};

use crate::output::write_lines;
use crate::protocol::StdStream;

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 4 * MAX_LINE_BYTES;

pub(super) struct Pipe {
    stream: StdStream,
    pub(super) reader: OwnedFd,
    /// Kept, so that the reader never sees an end.
    writer: OwnedFd,
    /// What the stream was when the process started.
    pub(super) own_output: OwnedFd,
}

impl Pipe {
    pub(super) fn new(stream: StdStream) -> io::Result<Self> {
        let own_output = match stream {
            StdStream::Stdout => io::stdout().as_fd().try_clone_to_owned()?,
            StdStream::Stderr => io::stderr().as_fd().try_clone_to_owned()?,
        };
        let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self {
            stream,
            reader,
            writer,
            own_output,
        })
    }

    pub(super) fn capture(&self) -> io::Result<()> {
        Ok(self.point_stream_at(self.writer.as_fd())?)
    }

    pub(super) fn release(&self) {
        let _ = self.point_stream_at(self.own_output.as_fd());
    }

    fn point_stream_at(&self, target: BorrowedFd<'_>) -> nix::Result<()> {
        match self.stream {
            StdStream::Stdout => dup2_stdout(target),
            StdStream::Stderr => dup2_stderr(target),
        }
    }
}

/// Text that has left the pipe, and is not yet safe elsewhere.
///
/// Its memory is shared with the keeper, and is zero past the text. So the text outlives a worker
/// that is killed at any point, even inside `read`.
pub(super) struct Buffer {
    bytes: &'static mut [u8],
    len: usize,
    /// How much of the text has been [taken](Self::take).
    taken: usize,
    /// How much of it is whole lines.
    whole: usize,
}

impl Buffer {
    pub(super) fn new() -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks an address that is not in use.
        let start = unsafe { libc::mmap(ptr::null_mut(), BUFFER_BYTES, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            // SAFETY: it is never unmapped, and the keeper touches it only once we have gone.
            bytes: unsafe { slice::from_raw_parts_mut(start.cast(), BUFFER_BYTES) },
            len: 0,
            taken: 0,
            whole: 0,
        })
    }

    /// One read takes all that a pipe holds.
    pub(super) fn fill(&mut self, pipe: &Pipe) {
        let start = self.len;
        self.len += read(&pipe.reader, &mut self.bytes[start..]).unwrap_or(0);
        let added = &self.bytes[start..self.len];
        if let Some(last) = added.iter().rposition(|&byte| byte == b'\n') {
            self.whole = start + last + 1;
        }
        if self.len - self.whole > MAX_LINE_BYTES {
            self.end_line();
        }
    }

    /// Counts an unfinished line as a whole one.
    pub(super) fn end_line(&mut self) {
        self.whole = self.len;
    }

    /// The whole lines that have not been taken before.
    pub(super) fn take(&mut self) -> &[u8] {
        &self.bytes[std::mem::replace(&mut self.taken, self.whole)..self.whole]
    }

    pub(super) fn taken(&self) -> usize {
        self.taken
    }

    /// Forgets the first `count` bytes, which were taken and are now safe.
    pub(super) fn discard(&mut self, count: usize) {
        if count > 0 {
            self.bytes.copy_within(count..self.len, 0);
            self.bytes[self.len - count..self.len].fill(0);
            self.len -= count;
            self.taken -= count;
            self.whole -= count;
        }
    }

    /// In the keeper: writes what the worker left here and in `pipe`. It neither allocates nor locks.
    pub(super) fn write_remains(&mut self, pipe: &Pipe) {
        let pages = self.bytes.chunks(4096);
        let used = pages.take_while(|page| page.iter().any(|&byte| byte != 0));
        let text = &self.bytes[..used.count() * 4096];
        let last = text.iter().rposition(|&byte| byte != 0);
        self.len = last.map_or(0, |last| last + 1);
        self.fill(pipe);
        write_lines(pipe.own_output.as_fd(), &self.bytes[..self.len]);
    }
}
