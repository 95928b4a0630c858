//! Direct connections between the ranks, which replace the relay server once its process has ended.
//!
//! A rank sends on its own connection to each peer's listener, and detects the peer's exit by that
//! connection's end. The kernel accepts and buffers it, so no thread is needed.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;

use hetu_core::os::{self, fork::CloseOnFork};
use mio::net::TcpStream;

use super::frame::{
    ConnectionClosed, FLUSH_TIMEOUT, Frame, FramedStream, MAX_EXTRA_CONNECTIONS, MAX_FRAME_BYTES,
    MAX_UNAUTHENTICATED_FRAME_BYTES, is_equal_in_constant_time,
};
use super::listener::Listener;
use crate::control_plane::{ControlEvent, Envelope, PeerExit};

/// The last messages to each peer that are sent again, since the relay may have lost them.
const MAX_RETAINED_MESSAGES: usize = 32;

pub struct PeerMesh {
    rank: usize,
    listener: Listener,
    secret: String,
    /// By rank.
    peers: Vec<Peer>,
    incoming: Vec<IncomingConnection>,
    /// The exits that have yet to become events.
    exited_ranks: Vec<usize>,
}

#[derive(Default)]
struct Peer {
    /// `None` if it is unknown, or the peer has exited.
    address: Option<SocketAddr>,
    /// The messages that have gone through the relay.
    sent_count: usize,
    received_count: usize,
    retained_payloads: VecDeque<Vec<u8>>,
    outgoing: Option<OutgoingConnection>,
}

struct OutgoingConnection {
    _close_on_fork: CloseOnFork,
    stream: FramedStream<TcpStream>,
    is_established: bool,
    /// Whether a flush has timed out, after which none waits for it.
    is_unresponsive: bool,
    error_kind: Option<ErrorKind>,
}

struct IncomingConnection {
    _close_on_fork: CloseOnFork,
    stream: FramedStream<TcpStream>,
    /// Once it has authenticated, the sender and the index of its next message.
    position: Option<(usize, usize)>,
}

/// While the relay runs.
impl PeerMesh {
    pub fn new(rank: usize, size: usize, listener: Listener) -> Self {
        let peers = (0..size).map(|_| Peer::default()).collect();
        Self {
            rank,
            listener,
            secret: String::new(),
            peers,
            incoming: Vec::new(),
            exited_ranks: Vec::new(),
        }
    }

    pub fn set_addresses(&mut self, secret: String, addresses: Vec<Option<SocketAddr>>) {
        self.secret = secret;
        self.peers.iter_mut().zip(addresses).for_each(|(peer, address)| peer.address = address);
        self.peers[self.rank].address = None;
    }

    pub fn record_relayed_send(&mut self, peer: usize, payload: &[u8]) {
        // Rank 0 ends with the relay.
        let Some(peer) = self.peers.get_mut(peer).filter(|_| peer != 0) else { return };
        peer.sent_count += 1;
        if peer.retained_payloads.len() == MAX_RETAINED_MESSAGES {
            peer.retained_payloads.pop_front();
        }
        peer.retained_payloads.push_back(payload.to_vec());
    }

    pub fn record_relayed_event(&mut self, event: &ControlEvent) {
        let (ControlEvent::Message(Envelope { sender: rank, .. })
        | ControlEvent::PeerExited { rank, .. }) = event;
        match (self.peers.get_mut(*rank), event) {
            (Some(peer), ControlEvent::Message(_)) => peer.received_count += 1,
            (Some(peer), ControlEvent::PeerExited { .. }) => peer.address = None,
            (None, _) => {}
        }
    }
}

/// After the relay has ended.
impl PeerMesh {
    pub fn connect_peers(&mut self) {
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            let socket = match peer.address.take().map(TcpStream::connect) {
                Some(Ok(socket)) => socket,
                Some(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {
                    self.exited_ranks.push(rank);
                    continue;
                }
                _ => continue,
            };
            let _ = socket.set_nodelay(true);
            let _close_on_fork = CloseOnFork::new(&socket);
            let mut stream = FramedStream::new(socket);
            stream.queue_frame(&Frame::PeerHello {
                secret: self.secret.clone(),
                rank: self.rank,
                first_message_index: peer.sent_count - peer.retained_payloads.len(),
            });
            for payload in std::mem::take(&mut peer.retained_payloads) {
                stream.queue_frame(&Frame::Message { peer: rank, payload });
            }
            peer.outgoing = Some(OutgoingConnection {
                _close_on_fork,
                stream,
                is_established: false,
                is_unresponsive: false,
                error_kind: None,
            });
        }
        self.flush_connections();
    }

    pub fn send_message(&mut self, peer: usize, payload: Vec<u8>) {
        if let Some(connection) = &mut self.peers[peer].outgoing {
            connection.stream.queue_frame(&Frame::Message { peer, payload });
            self.flush_connections();
        }
    }

    pub fn send_disconnect(&mut self) {
        self.iter_outgoing().for_each(|outgoing| outgoing.stream.queue_frame(&Frame::Disconnect));
        self.flush_connections();
    }

    /// Appends the events that have arrived. A peer's messages precede its exit.
    pub fn receive_events(&mut self, events: &mut VecDeque<ControlEvent>) {
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            if peer.outgoing.take_if(OutgoingConnection::has_peer_exited).is_some() {
                self.exited_ranks.push(rank);
            }
        }
        for connection in std::mem::take(&mut self.incoming) {
            self.read_connection(connection, events);
        }
        while let Ok((socket, _)) = self.listener.socket.accept() {
            let _close_on_fork = CloseOnFork::new(&socket);
            let stream = FramedStream::new(socket);
            self.read_connection(
                IncomingConnection { _close_on_fork, stream, position: None },
                events,
            );
            if self.incoming.len() > self.peers.len() + MAX_EXTRA_CONNECTIONS
                && let Some(index) = self.incoming.iter().position(|it| it.position.is_none())
            {
                self.incoming.remove(index);
            }
        }
        let create_event = |rank| ControlEvent::PeerExited { rank, exit: PeerExit::new_unclean() };
        events.extend(self.exited_ranks.drain(..).map(create_event));
    }

    /// Keeps `connection` unless it has ended.
    fn read_connection(
        &mut self,
        mut connection: IncomingConnection,
        events: &mut VecDeque<ControlEvent>,
    ) {
        loop {
            let max_len =
                connection.position.map_or(MAX_UNAUTHENTICATED_FRAME_BYTES, |_| MAX_FRAME_BYTES);
            match (connection.position, connection.stream.read_frame(max_len)) {
                (_, Ok(None)) => return self.incoming.push(connection),
                (None, Ok(Some(Frame::PeerHello { secret, rank, first_message_index })))
                    if !secret.is_empty()
                        && is_equal_in_constant_time(&secret, &self.secret)
                        && rank < self.peers.len() =>
                {
                    connection.position = Some((rank, first_message_index));
                }
                (Some((sender, index)), Ok(Some(Frame::Message { payload, .. }))) => {
                    if index >= self.peers[sender].received_count {
                        events.push_back(ControlEvent::Message(Envelope { sender, payload }));
                    }
                    connection.position = Some((sender, index + 1));
                }
                (Some((rank, _)), Ok(Some(Frame::Disconnect))) => {
                    let exit = PeerExit::new_clean();
                    return events.push_back(ControlEvent::PeerExited { rank, exit });
                }
                _ => return,
            }
        }
    }

    fn iter_outgoing(&mut self) -> impl Iterator<Item = &mut OutgoingConnection> {
        self.peers.iter_mut().filter_map(|peer| peer.outgoing.as_mut())
    }

    /// Waits for the queued frames, because there may be no later call that sends them.
    fn flush_connections(&mut self) {
        let _ = os::poll_with_timeout(FLUSH_TIMEOUT, || {
            let is_done = |it: &mut OutgoingConnection| it.flush() || it.is_unresponsive;
            Ok(self.iter_outgoing().map(is_done).filter(|is_done| !is_done).count() == 0)
        });
        self.iter_outgoing().for_each(|outgoing| outgoing.is_unresponsive = !outgoing.flush());
    }
}

impl OutgoingConnection {
    /// Returns false if frames remain that may yet be sent.
    fn flush(&mut self) -> bool {
        if !self.is_established && self.error_kind.is_none() {
            let socket = self.stream.socket();
            self.error_kind = socket.take_error().ok().flatten().map(|error| error.kind());
            self.is_established = socket.peer_addr().is_ok();
        }
        self.error_kind.is_some() || self.is_established && self.stream.flush()
    }

    /// False for a peer that is only unreachable.
    fn has_peer_exited(&mut self) -> bool {
        self.flush();
        match self.error_kind {
            Some(kind) => matches!(kind, ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset),
            None => self.is_established && self.stream.read_frame(0) == Err(ConnectionClosed),
        }
    }
}
