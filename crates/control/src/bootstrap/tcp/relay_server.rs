//! The relay server: one thread in the launcher or in rank 0.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{Receiver, Sender, channel};

use hetu_core::os::{self, fork::CloseOnFork};
use hetu_core::{Error, Result};
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token as ClientId, Waker};

use super::frame::{
    ConnectionClosed, FLUSH_TIMEOUT, Frame, FramedStream, MAX_EXTRA_CONNECTIONS, MAX_FRAME_BYTES,
    MAX_UNAUTHENTICATED_FRAME_BYTES, create_secret, is_equal_in_constant_time, split_token,
};
use super::listener::Listener;
use crate::control_plane::{PROTOCOL_VERSION, PeerExit};

const LISTENER_ID: ClientId = ClientId(0);
const WAKER_ID: ClientId = ClientId(1);
const FIRST_CLIENT_ID: ClientId = ClientId(2);

/// The server runs until this handle is dropped, unless it is detached.
pub struct RelayServer {
    address: SocketAddr,
    command_sender: Sender<Command>,
    waker: Waker,
    is_detached: bool,
}

enum Command {
    ReportExit(usize, PeerExit),
    ListPendingRanks(Sender<Vec<usize>>),
    /// The sender is dropped once the server has closed its sockets or, if it is detached and still
    /// has clients, its listener.
    Stop {
        stop_sender: Sender<()>,
        is_detached: bool,
    },
}

impl RelayServer {
    /// Serves `size` ranks that present `token`.
    pub fn start(address: SocketAddr, size: usize, token: &str) -> Result<Self> {
        let listener = Listener::bind(address).map_err(|error| {
            Error::from_io(format_args!("listening for ranks on {address}"), error)
        })?;
        Self::start_on_listener(listener, size, token)
    }

    pub(super) fn start_on_listener(
        mut listener: Listener,
        size: usize,
        token: &str,
    ) -> Result<Self> {
        let to_error = |error| Error::from_io("starting the store", error);
        let poll = Poll::new().map_err(to_error)?;
        poll.registry()
            .register(&mut listener.socket, LISTENER_ID, Interest::READABLE)
            .map_err(to_error)?;
        let address = listener.socket.local_addr().map_err(to_error)?;
        let waker = Waker::new(poll.registry(), WAKER_ID).map_err(to_error)?;
        let event_loop = EventLoop {
            poll,
            listener: Some(listener),
            listen_ip: address.ip(),
            token: token.into(),
            peer_secret: create_secret()?,
            peer_addresses: BTreeMap::new(),
            clients: BTreeMap::new(),
            next_client_id: FIRST_CLIENT_ID,
            rank_slots: (0..size).map(|_| RankSlot::Pending(Vec::new())).collect(),
        };
        let (command_sender, command_receiver) = channel();
        os::spawn_thread("hetu-store", move || event_loop.run(&command_receiver))?;
        Ok(Self { address, command_sender, waker, is_detached: false })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Notifies the ranks that the process of `rank` has ended. `reason` is the predicate of a
    /// sentence whose subject is the rank, such as "has exited with status 7".
    pub fn report_exit(&self, rank: usize, is_clean: bool, reason: String) {
        self.send_command(Command::ReportExit(rank, PeerExit { is_clean, reason }));
    }

    /// The ranks that have yet to connect.
    pub(super) fn list_pending_ranks(&self) -> Vec<usize> {
        let (sender, receiver) = channel();
        self.send_command(Command::ListPendingRanks(sender));
        receiver.recv().unwrap_or_default()
    }

    /// Accepts no more ranks, but serves the connected ones until they disconnect.
    pub(super) fn detach(mut self) {
        self.is_detached = true;
    }

    fn send_command(&self, command: Command) {
        if self.command_sender.send(command).is_ok() {
            let _ = self.waker.wake();
        }
    }
}

impl Drop for RelayServer {
    fn drop(&mut self) {
        let (stop_sender, stop_receiver) = channel();
        self.send_command(Command::Stop { stop_sender, is_detached: self.is_detached });
        let _ = stop_receiver.recv();
    }
}

struct EventLoop {
    poll: Poll,
    /// `None` once no rank is pending.
    listener: Option<Listener>,
    listen_ip: IpAddr,
    token: String,
    /// Authenticates the ranks' direct connections.
    peer_secret: String,
    /// By rank, from its `Listening` frame.
    peer_addresses: BTreeMap<usize, Option<SocketAddr>>,
    clients: BTreeMap<ClientId, ClientConnection>,
    next_client_id: ClientId,
    rank_slots: Vec<RankSlot>,
}

struct ClientConnection {
    _close_on_fork: CloseOnFork,
    stream: FramedStream<TcpStream>,
    /// `None` until the client has authenticated.
    rank: Option<usize>,
}

enum RankSlot {
    /// Holds the frames to send when the rank connects.
    Pending(Vec<Frame>),
    Connected(ClientId),
    Disconnected(PeerExit),
}

impl EventLoop {
    fn run(mut self, command_receiver: &Receiver<Command>) {
        let mut events = Events::with_capacity(256);
        let (stop_sender, is_detached) = 'event_loop: loop {
            if !self.handle_events(&mut events) {
                return;
            }
            for command in command_receiver.try_iter() {
                match command {
                    Command::ReportExit(rank, exit) => self.handle_process_exit(rank, exit),
                    Command::ListPendingRanks(sender) => {
                        let _ = sender.send(self.iter_pending_ranks().collect());
                    }
                    Command::Stop { stop_sender, is_detached } => {
                        break 'event_loop (stop_sender, is_detached);
                    }
                }
            }
        };
        self.close_listener();
        self.flush_clients();
        if !is_detached || self.clients.is_empty() {
            return drop((self, stop_sender));
        }
        drop(stop_sender);
        while !self.clients.is_empty() && self.handle_events(&mut events) {}
    }

    /// Waits for events and handles them. Returns false if polling has failed.
    fn handle_events(&mut self, events: &mut Events) -> bool {
        if self.poll.poll(events, None).is_err_and(|error| error.kind() != ErrorKind::Interrupted) {
            return false;
        }
        for event in events.iter() {
            match event.token() {
                LISTENER_ID => self.accept_clients(),
                client_id => self.handle_client(client_id),
            }
        }
        true
    }

    /// Delivers the remaining messages: other ranks may be waiting for rank 0's last ones.
    fn flush_clients(&mut self) {
        let client_ids: Vec<ClientId> = self.clients.keys().copied().collect();
        client_ids.into_iter().for_each(|client_id| self.handle_client(client_id));
        let _ = os::poll_with_timeout(FLUSH_TIMEOUT, || {
            Ok(self.clients.values_mut().all(|client| client.stream.flush()))
        });
    }

    fn accept_clients(&mut self) {
        while let Some(Ok((mut socket, _))) =
            self.listener.as_ref().map(|listener| listener.socket.accept())
        {
            let client_id = self.next_client_id;
            self.next_client_id.0 += 1;
            let interest = Interest::READABLE | Interest::WRITABLE;
            let registration = self.poll.registry().register(&mut socket, client_id, interest);
            if registration.and(socket.set_nodelay(true)).is_ok() {
                let _close_on_fork = CloseOnFork::new(&socket);
                let stream = FramedStream::new(socket);
                self.clients
                    .insert(client_id, ClientConnection { _close_on_fork, stream, rank: None });
                self.handle_client(client_id);
            }
            if self.clients.len() > self.rank_slots.len() + MAX_EXTRA_CONNECTIONS
                && let Some((&oldest_id, _)) =
                    self.clients.iter().find(|(_, client)| client.rank.is_none())
            {
                self.clients.remove(&oldest_id);
            }
        }
    }

    /// Flushes the client's stream, and processes all complete frames from it.
    fn handle_client(&mut self, client_id: ClientId) {
        while let Some(client) = self.clients.get_mut(&client_id) {
            client.stream.flush();
            let max_len = client.rank.map_or(MAX_UNAUTHENTICATED_FRAME_BYTES, |_| MAX_FRAME_BYTES);
            match (client.rank, client.stream.read_frame(max_len)) {
                (_, Ok(None)) => return,
                (None, Ok(Some(Frame::Hello { version, token, rank, size }))) => {
                    match self.validate_hello(&version, &token, rank, size) {
                        Ok(()) => self.accept_rank(client_id, rank),
                        Err(rejection) => self.close_client(client_id, &rejection),
                    }
                }
                (None, _) => drop(self.clients.remove(&client_id)),
                (Some(rank), Ok(Some(Frame::Message { peer, payload }))) => {
                    self.send_frame(peer, Frame::Message { peer: rank, payload });
                }
                (Some(rank), Ok(Some(Frame::Listening(address)))) => {
                    self.record_peer_address(rank, address);
                }
                (Some(rank), Ok(Some(Frame::Disconnect))) => {
                    self.disconnect_rank(rank, PeerExit::new_clean());
                }
                (Some(rank), Ok(Some(_)) | Err(ConnectionClosed)) => {
                    self.disconnect_rank(rank, PeerExit::new_unclean());
                }
            }
        }
    }

    /// The error is the frame that rejects the client.
    fn validate_hello(
        &self,
        version: &str,
        token: &str,
        rank: usize,
        size: usize,
    ) -> Result<(), Frame> {
        let (job_id, secret) = split_token(token);
        let (expected_job_id, expected_secret) = split_token(&self.token);
        let expected_size = self.rank_slots.len();
        Err(match self.rank_slots.get(rank) {
            _ if version != PROTOCOL_VERSION => Frame::Rejected(format!(
                "the versions differ: the store runs {PROTOCOL_VERSION}, and this rank {version}"
            )),
            _ if !is_equal_in_constant_time(job_id, expected_job_id) => Frame::JobIdMismatch,
            _ if !is_equal_in_constant_time(secret, expected_secret) => {
                Frame::Rejected("HETU_TOKEN is not the job's".into())
            }
            _ if size != expected_size => {
                Frame::Rejected(format!("the job has {expected_size} ranks, not {size}"))
            }
            Some(RankSlot::Pending(_)) => return Ok(()),
            _ => Frame::DuplicateRank,
        })
    }

    fn close_client(&mut self, client_id: ClientId, last_frame: &Frame) {
        if let Some(mut client) = self.clients.remove(&client_id) {
            client.stream.write_frame(last_frame);
        }
    }

    fn accept_rank(&mut self, client_id: ClientId, rank: usize) {
        let Some(client) = self.clients.get_mut(&client_id) else { return };
        client.rank = Some(rank);
        let slot = std::mem::replace(&mut self.rank_slots[rank], RankSlot::Connected(client_id));
        // Precedes the response, so that the rank's next rendezvous cannot connect to this server.
        self.close_listener_if_complete();
        self.send_frame(rank, Frame::Accepted(self.listen_ip));
        if let RankSlot::Pending(queued_frames) = slot {
            queued_frames.into_iter().for_each(|frame| self.send_frame(rank, frame));
        }
    }

    fn record_peer_address(&mut self, rank: usize, address: Option<SocketAddr>) {
        let size = self.rank_slots.len();
        self.peer_addresses.insert(rank, address);
        if self.peer_addresses.len() + 1 < size {
            return;
        }
        let mut addresses_by_rank = std::mem::take(&mut self.peer_addresses);
        let addresses = (0..size).map(|rank| addresses_by_rank.remove(&rank).flatten()).collect();
        let frame = Frame::PeerAddresses { secret: self.peer_secret.clone(), addresses };
        (1..size).for_each(|rank| self.send_frame(rank, frame.clone()));
    }

    fn iter_pending_ranks(&self) -> impl Iterator<Item = usize> {
        let is_pending = |&rank: &usize| matches!(self.rank_slots[rank], RankSlot::Pending(_));
        (0..self.rank_slots.len()).filter(is_pending)
    }

    fn close_listener_if_complete(&mut self) {
        if self.iter_pending_ranks().next().is_none() {
            self.close_listener();
        }
    }

    fn close_listener(&mut self) {
        self.listener = None;
        self.clients.retain(|_, client| client.rank.is_some());
    }

    fn send_frame(&mut self, rank: usize, frame: Frame) {
        match self.rank_slots.get_mut(rank) {
            Some(RankSlot::Pending(queued_frames)) => queued_frames.push(frame),
            Some(RankSlot::Connected(client_id)) => {
                if let Some(client) = self.clients.get_mut(client_id) {
                    client.stream.write_frame(&frame);
                }
            }
            Some(RankSlot::Disconnected(_)) | None => {}
        }
    }

    fn handle_process_exit(&mut self, rank: usize, exit: PeerExit) {
        if let RankSlot::Connected(client_id) = self.rank_slots[rank] {
            self.handle_client(client_id);
        }
        if !matches!(&self.rank_slots[rank], RankSlot::Disconnected(recorded) if recorded.is_clean)
        {
            self.disconnect_rank(rank, exit);
        }
    }

    fn disconnect_rank(&mut self, rank: usize, exit: PeerExit) {
        let slot =
            std::mem::replace(&mut self.rank_slots[rank], RankSlot::Disconnected(exit.clone()));
        let frame = Frame::PeerExited { rank, exit };
        (0..self.rank_slots.len()).for_each(|peer| self.send_frame(peer, frame.clone()));
        // The rank's own copy confirms that the server has forwarded all its messages.
        if let RankSlot::Connected(client_id) = slot {
            self.close_client(client_id, &frame);
        }
        self.close_listener_if_complete();
    }
}
