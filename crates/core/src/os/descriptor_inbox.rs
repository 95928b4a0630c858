//! Delivers file descriptors to another process of the same user. Neither side ever waits for the
//! other: each descriptor has a connection of its own, which stays in the listener's backlog.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use bytemuck::{Pod, bytes_of, bytes_of_mut};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::fork::CloseOnFork;
pub use super::unix_socket::Endpoint;
use super::unix_socket::{is_same_user, receive_descriptor, send_descriptor};
use crate::{Error, Result};

pub struct DescriptorInbox {
    pub endpoint: Endpoint,
    _close_on_fork: CloseOnFork,
    listener: UnixListener,
    /// The senders that have connected but not sent yet.
    clients: Vec<UnixStream>,
}

impl DescriptorInbox {
    pub fn new() -> Result<Self> {
        let endpoint = Endpoint::generate()?;
        let listener = endpoint.bind_listener();
        let listener = listener.map_err(|cause| Error::from_io("creating a Unix socket", cause))?;
        let _close_on_fork = CloseOnFork::new(&listener);
        Ok(Self { endpoint, _close_on_fork, listener, clients: Vec::new() })
    }

    /// Returns a message that has arrived, in no particular order. It lacks its descriptor if this
    /// process has too many open files.
    pub fn try_receive<Header: Pod>(&mut self) -> Option<(Header, Option<OwnedFd>)> {
        let mut index = 0;
        loop {
            while index == self.clients.len() {
                let (client, _) = self.listener.accept().ok()?;
                self.clients.extend(is_same_user(&client).then_some(client));
            }
            let (mut token, mut header) = (0u64, Header::zeroed());
            let mut payload =
                [bytes_of_mut(&mut token), bytes_of_mut(&mut header)].map(IoSliceMut::new);
            match receive_descriptor(&self.clients[index], &mut payload, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => index += 1,
                result => {
                    self.clients.swap_remove(index);
                    if token == self.endpoint.token {
                        return Some((header, result.ok().flatten()));
                    }
                }
            }
        }
    }
}

/// Fails if the inbox at `endpoint` is full, closed, or in another network namespace.
pub fn send_to_inbox(endpoint: Endpoint, header: &impl Pod, descriptor: BorrowedFd) -> Result<()> {
    let try_send = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &endpoint.get_address()?)?;
        if !is_same_user(&socket) {
            return Err(Errno::ACCESS);
        }
        let payload = [bytes_of(&endpoint.token), bytes_of(header)].map(IoSlice::new);
        send_descriptor(&socket, &payload, descriptor)
    };
    try_send().map_err(|cause| Error::from_io("sending a file descriptor", cause.into()))
}

#[test]
fn inbox_requires_the_token_and_skips_idle_clients() {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;

    let mut inbox = DescriptorInbox::new().unwrap();
    let (endpoint, (mut reader, writer)) = (inbox.endpoint, std::io::pipe().unwrap());
    let _idle_client = UnixStream::connect_addr(&inbox.listener.local_addr().unwrap()).unwrap();
    send_to_inbox(Endpoint { token: !endpoint.token, ..endpoint }, &1u32, writer.as_fd()).unwrap();
    send_to_inbox(endpoint, &2u32, writer.as_fd()).unwrap();

    let (header, descriptor) = inbox.try_receive::<u32>().unwrap();
    std::fs::File::from(descriptor.unwrap()).write_all(b"data").unwrap();
    let mut data = [0; 4];
    reader.read_exact(&mut data).unwrap();
    assert_eq!((header, &data), (2, b"data"));
    assert!(inbox.try_receive::<u32>().is_none());
}
