//! Abstract Unix sockets that carry file descriptors between processes of one user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::config::PRODUCT_NAME;

const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(1));

/// The name of a listening socket, and the token that its clients present.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Endpoint {
    pub socket_id: u64,
    /// Unlike the socket's name, this is not listed in `/proc/net/unix`.
    pub token: u64,
}

impl Endpoint {
    pub(super) fn generate() -> Result<Self> {
        Ok(Self { socket_id: super::get_random_u64()?, token: super::get_random_u64()? })
    }

    pub(super) fn format_name(self) -> String {
        format!("{PRODUCT_NAME}-{:016x}", self.socket_id)
    }

    pub(super) fn get_address(self) -> Result<SocketAddrUnix, Errno> {
        SocketAddrUnix::new_abstract_name(self.format_name().as_bytes())
    }

    /// The listener is non-blocking.
    pub(super) fn bind_listener(self) -> io::Result<UnixListener> {
        let address = SocketAddr::from_abstract_name(self.format_name())?;
        let listener = UnixListener::bind_addr(&address)?;
        listener.set_nonblocking(true).map(|()| listener)
    }
}

pub(super) fn is_same_user(socket: &impl AsRawFd) -> bool {
    // rustix's `UCred` cannot hold pid 0, which stands for a peer in another pid namespace.
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&credentials) as libc::socklen_t;
    let (descriptor, value) = (socket.as_raw_fd(), (&raw mut credentials).cast());
    // SAFETY: `value` points to `len` writable bytes.
    let status = unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len)
    };
    status == 0 && credentials.uid == geteuid().as_raw()
}

/// Sends `descriptor` with the short, non-empty `payload`, without blocking.
pub(super) fn send_descriptor(
    socket: impl AsFd,
    payload: &[IoSlice],
    descriptor: BorrowedFd,
) -> Result<(), Errno> {
    let descriptors = [descriptor];
    let mut storage = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut storage);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(socket, payload, &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).map(drop)
}

/// Returns `None` at the end of the stream, or if this process has too many open files.
pub(super) fn receive_descriptor(
    socket: impl AsFd,
    payload: &mut [IoSliceMut],
    flags: RecvFlags,
) -> Result<Option<OwnedFd>, Errno> {
    let mut storage = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut storage);
    net::recvmsg(socket, payload, &mut control, flags | RecvFlags::CMSG_CLOEXEC)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}
