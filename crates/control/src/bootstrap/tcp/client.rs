//! A rank's connection to the relay server, and the switch to direct connections when that ends.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr, TcpStream};

use hetu_core::os::fork::CloseOnFork;
use hetu_core::{Result, os};

use super::config::{RendezvousConfig, ServerOwner};
use super::frame::{ConnectionClosed, FLUSH_TIMEOUT, Frame, FramedStream, MAX_FRAME_BYTES};
use super::listener::Listener;
use super::peer_mesh::PeerMesh;
use super::relay_server::RelayServer;
use crate::ancestors::NameLock;
use crate::control_plane::{ControlEvent, ControlTransport, Envelope, PROTOCOL_VERSION, PeerExit};

pub struct RelayClient {
    _close_on_fork: CloseOnFork,
    stream: FramedStream<TcpStream>,
    pub server_address: SocketAddr,
    is_server_on_rank_zero: bool,
    rank: usize,
    is_relay_closed: bool,
    events: VecDeque<ControlEvent>,
    /// Present if this rank and another can outlive the server.
    mesh: Option<PeerMesh>,
    /// On rank 0, the server that it runs.
    pub server: Option<RelayServer>,
    pub rank_claim: Option<NameLock>,
}

impl RelayClient {
    /// Sends the hello frame. The next frame received is the server's response.
    pub fn start_handshake(
        socket: TcpStream,
        config: &RendezvousConfig,
        token: String,
    ) -> std::io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let mut client = Self {
            server_address: socket.peer_addr()?,
            _close_on_fork: CloseOnFork::new(&socket),
            stream: FramedStream::new(socket),
            is_server_on_rank_zero: config.server_owner != ServerOwner::Launcher,
            rank: config.rank,
            is_relay_closed: false,
            events: VecDeque::new(),
            mesh: None,
            server: None,
            rank_claim: None,
        };
        let (version, rank, size) = (PROTOCOL_VERSION.into(), config.rank, config.size);
        client.stream.write_frame(&Frame::Hello { version, token, rank, size });
        Ok(client)
    }

    pub fn poll_frame(&mut self) -> Result<Option<Frame>, ConnectionClosed> {
        self.stream.flush();
        self.stream.read_frame(MAX_FRAME_BYTES)
    }

    /// Listens where the other ranks can reach this one: on the interface that leads to the server,
    /// or if that is loopback, as the server does.
    pub fn listen_for_peers(&mut self, config: &RendezvousConfig, server_listen_ip: IpAddr) {
        if !self.is_server_on_rank_zero || config.rank == 0 || config.size < 3 {
            return;
        }
        let listen = || {
            let ip = self.stream.socket().local_addr()?.ip();
            let listen_ip = if ip.is_loopback() { server_listen_ip } else { ip };
            let listener = Listener::bind((listen_ip, 0).into())?;
            let address = SocketAddr::new(ip, listener.socket.local_addr()?.port());
            std::io::Result::Ok((PeerMesh::new(config.rank, config.size, listener), address))
        };
        let (mesh, address) = listen().ok().unzip();
        self.mesh = mesh;
        self.stream.write_frame(&Frame::Listening(address));
    }

    /// Queues the events that the server has sent, and switches to the mesh if it has ended.
    fn read_relay_frames(&mut self) {
        while !self.is_relay_closed {
            let event = match self.poll_frame() {
                Ok(None) => return,
                Ok(Some(Frame::Message { peer, payload })) => {
                    ControlEvent::Message(Envelope { sender: peer, payload })
                }
                Ok(Some(Frame::PeerExited { rank, .. })) if rank == self.rank => {
                    // The server has confirmed this rank's exit, and closes the connection.
                    (self.is_relay_closed, self.mesh) = (true, None);
                    return;
                }
                Ok(Some(Frame::PeerExited { rank, exit })) => {
                    ControlEvent::PeerExited { rank, exit }
                }
                Ok(Some(Frame::PeerAddresses { secret, addresses })) => {
                    self.set_peer_addresses(secret, addresses);
                    continue;
                }
                Ok(Some(_)) | Err(ConnectionClosed) => return self.switch_to_mesh(),
            };
            if let Some(mesh) = &mut self.mesh {
                mesh.record_relayed_event(&event);
            }
            self.events.push_back(event);
        }
    }

    fn set_peer_addresses(&mut self, secret: String, mut addresses: Vec<Option<SocketAddr>>) {
        // A rank that has reached the server through loopback is on the server's host.
        for address in addresses.iter_mut().flatten().filter(|it| it.ip().is_loopback()) {
            address.set_ip(self.server_address.ip());
        }
        if let Some(mesh) = &mut self.mesh {
            mesh.set_addresses(secret, addresses);
        }
    }

    fn switch_to_mesh(&mut self) {
        self.is_relay_closed = true;
        if self.is_server_on_rank_zero {
            // This does not replace a clean exit that the server has reported.
            let exit = PeerExit::new_unclean();
            self.events.push_back(ControlEvent::PeerExited { rank: 0, exit });
        }
        if let Some(mesh) = &mut self.mesh {
            mesh.connect_peers();
        }
    }
}

impl ControlTransport for RelayClient {
    fn send(&mut self, peer: usize, payload: Vec<u8>) -> Result<()> {
        if self.mesh.is_some() {
            self.read_relay_frames();
        }
        match &mut self.mesh {
            Some(mesh) if self.is_relay_closed => {
                mesh.send_message(peer, payload);
                return Ok(());
            }
            Some(mesh) => mesh.record_relayed_send(peer, &payload),
            None => {}
        }
        self.stream.write_frame(&Frame::Message { peer, payload });
        // The server always reads, and there may be no later call that flushes the remainder.
        os::poll_with_timeout(FLUSH_TIMEOUT, || Ok(self.stream.flush())).map(drop)
    }

    fn receive(&mut self) -> Result<Option<ControlEvent>> {
        if self.events.is_empty() {
            self.read_relay_frames();
            if let Some(mesh) = self.mesh.as_mut().filter(|_| self.is_relay_closed) {
                mesh.receive_events(&mut self.events);
            }
        }
        match self.events.pop_front() {
            None if self.is_relay_closed && !self.is_server_on_rank_zero => {
                Err(error!(Peer, "the launcher has died"))
            }
            event => Ok(event),
        }
    }

    fn get_ip_addresses(&self) -> Option<[IpAddr; 2]> {
        Some([self.stream.socket().local_addr().ok()?.ip(), self.server_address.ip()])
    }

    fn disconnect(mut self: Box<Self>) {
        self.stream.write_frame(&Frame::Disconnect);
        // Closing a socket that has unread data resets the connection, which can discard the frame.
        let _ = os::poll_with_timeout(FLUSH_TIMEOUT, || {
            self.read_relay_frames();
            Ok(self.is_relay_closed)
        });
        if let Some(mesh) = &mut self.mesh {
            mesh.connect_peers();
            mesh.send_disconnect();
        }
        // The other ranks still need it, for their subgroups and to report failures.
        if let Some(server) = self.server.take() {
            server.detach();
        }
    }
}
