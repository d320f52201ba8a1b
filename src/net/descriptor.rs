//! Passing an open file over a Unix socket.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::stream::Stream;
use crate::linux::socket::{NO_SIGPIPE, RECEIVE_PRIVATELY};
use crate::util::uninterrupted;

pub(crate) fn send(stream: &Stream, file: impl AsFd) -> io::Result<()> {
    let socket = stream.as_fd().as_raw_fd();
    let files = [file.as_fd().as_raw_fd()];
    let rights = [ControlMessage::ScmRights(&files)];
    let byte = [IoSlice::new(&[0])];
    uninterrupted(|| sendmsg::<()>(socket, &byte, &rights, NO_SIGPIPE, None))?;
    Ok(())
}

pub(crate) fn receive(stream: &Stream) -> io::Result<File> {
    let mut byte = [0];
    let mut space = nix::cmsg_space!(RawFd);
    let socket = stream.as_fd().as_raw_fd();
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let rights = uninterrupted(|| {
        let message = recvmsg::<()>(socket, &mut buffers, Some(&mut space), RECEIVE_PRIVATELY)?;
        // The kernel drops a descriptor for which this process has no room, and says only this.
        if message.flags.contains(MsgFlags::MSG_CTRUNC) {
            return Err(Errno::EMFILE);
        }
        Ok(message.cmsgs()?.next())
    });
    match rights? {
        Some(ControlMessageOwned::ScmRights(files)) if files.len() == 1 => {
            // SAFETY: the kernel has just opened this descriptor for us, and nothing else has it.
            Ok(unsafe { File::from_raw_fd(files[0]) })
        }
        _ => Err(io::Error::other("a shared file did not arrive")),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::os::unix::thread::JoinHandleExt;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::thread;
    use std::time::Duration;

    use nix::libc::{SIGUSR2, pthread_kill};

    use super::*;

    #[test]
    fn signals_do_not_end_the_wait_for_a_file() {
        let (near, far) = UnixStream::pair().unwrap();
        // With a time limit, the kernel restarts no read.
        near.set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        let was_handled = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGUSR2, Arc::clone(&was_handled)).unwrap();
        let reader = thread::spawn(move || receive(&Stream::Unix(near)));
        for _ in 0..20 {
            // SAFETY: the thread has not been joined, so its id is valid.
            unsafe { pthread_kill(reader.as_pthread_t() as _, SIGUSR2) };
            while !was_handled.swap(false, SeqCst) && !reader.is_finished() {
                thread::sleep(Duration::from_millis(1));
            }
        }
        send(&Stream::Unix(far), tempfile::tempfile().unwrap()).unwrap();
        reader.join().unwrap().unwrap();
    }
}
