//! Passing an open file over a Unix socket.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::stream::Stream;

pub(crate) fn send(stream: &Stream, file: &File) -> io::Result<()> {
    let (socket, files) = (stream.as_fd().as_raw_fd(), [file.as_raw_fd()]);
    let rights = [ControlMessage::ScmRights(&files)];
    sendmsg::<()>(socket, &[IoSlice::new(&[0])], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

pub(crate) fn receive(stream: &Stream) -> io::Result<File> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let (socket, mut buffers) = (stream.as_fd().as_raw_fd(), [IoSliceMut::new(&mut byte)]);
    let message =
        recvmsg::<()>(socket, &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(files)) if files.len() == 1 => {
            // SAFETY: the kernel has just opened this descriptor for us, and nothing else has it.
            Ok(unsafe { File::from_raw_fd(files[0]) })
        }
        _ => Err(io::Error::other("a shared file did not arrive")),
    }
}
