//! Starts the relay server on rank 0, and connects each rank to it.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use hetu_core::{Error, Result, config};

use super::address::{LOOPBACK, WILDCARD, format_address, select_listen_ip};
use super::client::RelayClient;
use super::config::{RendezvousConfig, ServerOwner, read_port};
use super::frame::{Frame, create_secret, format_token};
use super::listener::Listener;
use super::relay_server::RelayServer;
use super::resolver::Resolver;
use super::torch_store::{ServerRecord, TorchStore};
use crate::group::Group;
use crate::monitor::{StallInfo, Wait, WaitPolicy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of one rank's connection attempts.
pub struct Connector<'a> {
    config: &'a RendezvousConfig,
    wait: Wait<'a>,
    resolver: Resolver<'a>,
    /// Why the last attempt failed, for stall reports.
    pub last_error: Option<String>,
    /// Added to rank 0's description of the store if other hosts cannot reach it.
    pub loopback_warning: String,
    /// The client of a published server whose handshake is pending, and that server's job id.
    pending_handshake: Option<(RelayClient, String)>,
}

enum HandshakeStatus {
    Pending,
    Accepted,
    /// The peer is not this job's server, or not its current one.
    WrongServer(Error),
}

impl<'a> Connector<'a> {
    pub fn new(config: &'a RendezvousConfig, unconnected_group: &'a Group) -> Self {
        Self {
            config,
            wait: Wait::new(unconnected_group, WaitPolicy::Sleep, None),
            resolver: Resolver::new(&config.host),
            last_error: None,
            loopback_warning: String::new(),
            pending_handshake: None,
        }
    }

    /// Connects through the host and the ports of the configuration.
    pub fn connect(&mut self) -> Result<RelayClient> {
        let config = self.config;
        if let ServerOwner::TorchrunRankZero { store_port, run_id } = &config.server_owner
            && let Some(client) = self.connect_through_torchrun(*store_port, run_id)?
        {
            return Ok(client);
        }
        if config.rank == 0 && config.server_owner != ServerOwner::Launcher {
            let ip = match select_listen_ip(&config.host, config.is_multi_host) {
                // Without a token any process could join, so listen only on the address of `host`.
                WILDCARD
                    if config.job_id.is_empty() && config::get_string("HETU_TOKEN").is_none() =>
                {
                    self.resolve_listen_ip()?
                }
                ip => ip,
            };
            return self.start_server(ip, &config.ports, &config.job_id).map(|(client, _)| client);
        }
        self.connect_to_ports()
    }

    fn resolve_listen_ip(&mut self) -> Result<IpAddr> {
        let ip = loop {
            match self.resolver.get_address(0, 0) {
                Ok(address) => break address.ip(),
                Err(error) => self.last_error = Some(error),
            }
            self.back_off()?;
        };
        self.last_error = None;
        if ip.is_loopback() {
            self.loopback_warning = format!(
                ", which listens only on {ip}; for other machines, give an IP address or set \
                 HETU_TOKEN on all ranks"
            );
        }
        Ok(ip)
    }

    pub fn back_off(&mut self) -> Result<()> {
        self.back_off_for_ranks(&[0])
    }

    pub fn back_off_for_ranks(&mut self, missing_ranks: &[usize]) -> Result<()> {
        self.wait.back_off(|| {
            let cause =
                self.last_error.as_ref().map_or(String::new(), |error| format!(" ({error})"));
            StallInfo::new(format_args!("initialization{cause}"), missing_ranks.to_vec())
        })
    }

    /// Returns rank 0's client, which owns the server, and the server's port.
    fn start_server(
        &mut self,
        ip: IpAddr,
        ports: &[u16],
        job_id: &str,
    ) -> Result<(RelayClient, u16)> {
        let listener = Listener::bind_first_free(ip, ports, job_id).map_err(|error| {
            let address = format_address(&ip.to_string(), ports);
            let hint = match error.kind() {
                ErrorKind::AddrInUse => "; give this job a separate port, or set HETU_PORT",
                _ => "",
            };
            error!(System, "listening for ranks on {address}: {error}{hint}")
        })?;
        let server =
            RelayServer::start_on_listener(listener, self.config.size, &build_token(job_id))?;
        let mut address = server.address();
        if address.ip().is_unspecified() {
            address.set_ip(LOOPBACK);
        }
        let mut client = TcpStream::connect(address)
            .and_then(|socket| {
                RelayClient::start_handshake(socket, self.config, build_token(job_id))
            })
            .map_err(|error| Error::from_io(format_args!("connecting to {address}"), error))?;
        client.server = Some(server);
        loop {
            match self.poll_handshake(&mut client)? {
                HandshakeStatus::Accepted => return Ok((client, address.port())),
                HandshakeStatus::WrongServer(error) => return Err(error),
                HandshakeStatus::Pending => self.back_off()?,
            }
        }
    }

    /// Tries the ports in turn. A connection stays open until the server responds, so that an
    /// unrelated server on one port does not block the others.
    fn connect_to_ports(&mut self) -> Result<RelayClient> {
        let config = self.config;
        let port_count = config.ports.len();
        let mut clients: Vec<Option<RelayClient>> = config.ports.iter().map(|_| None).collect();
        let mut attempt_index = 0;
        loop {
            let port_index = attempt_index % port_count;
            let slot = &mut clients[port_index];
            if slot.is_none() {
                let socket =
                    self.connect_to_host(attempt_index / port_count, config.ports[port_index]);
                *slot = socket.and_then(|socket| self.send_hello(socket, &config.job_id));
            }
            match slot.as_mut().map(|client| self.poll_handshake(client)).transpose()? {
                Some(HandshakeStatus::Accepted) => {
                    return Ok(slot.take().expect("an accepted slot has a client"));
                }
                Some(HandshakeStatus::WrongServer(error)) if port_count == 1 => return Err(error),
                Some(HandshakeStatus::WrongServer(error)) => {
                    (*slot, self.last_error) = (None, Some(error.to_string()))
                }
                None if config.server_owner == ServerOwner::Launcher => {
                    return Err(error!(
                        Unavailable,
                        "the launcher's store accepts no more ranks ({}): rank {} has already \
                         joined and this process inherited its variables, or the job has ended",
                        self.last_error.take().unwrap_or_default(),
                        config.rank
                    ));
                }
                Some(HandshakeStatus::Pending) | None => {}
            }
            attempt_index += 1;
            self.back_off()?;
        }
    }

    /// Returns `None` if the store closes the connection, as it does before PyTorch 2.2.
    fn connect_through_torchrun(&mut self, port: u16, run_id: &str) -> Result<Option<RelayClient>> {
        let (mut address_index, mut has_responded) = (0, false);
        loop {
            if let Some(socket) = self.connect_to_host(address_index, port) {
                let mut store = TorchStore::open(socket, run_id).map_err(create_store_error)?;
                let error = loop {
                    let record = match store.read_record() {
                        Ok(record) => record,
                        Err(error) => break error,
                    };
                    has_responded = true;
                    if self.config.rank == 0 {
                        return self.publish_server(&mut store).map(Some);
                    }
                    if let Some(ServerRecord { ip, port, job_id }) = record {
                        let mut address = ip.map_or(store.address, |ip| (ip, 0).into());
                        address.set_port(port);
                        if let Some(client) = self.poll_published_server(job_id, || Ok(address))? {
                            return Ok(Some(client));
                        }
                    }
                    self.back_off()?;
                };
                match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                        self.last_error = Some("torchrun's store does not respond".into())
                    }
                    _ if has_responded => return Err(create_store_error(error)),
                    _ => return Ok(None),
                }
            }
            address_index += 1;
            self.back_off()?;
        }
    }

    /// Starts the server, and publishes its address and job id in `store`.
    fn publish_server(&mut self, store: &mut TorchStore) -> Result<RelayClient> {
        let (listen_ip, ip) = match self.config.is_loopback() {
            true => (LOOPBACK, Some(LOOPBACK)),
            false => (WILDCARD, store.get_distinct_local_ip().map_err(create_store_error)?),
        };
        let (client, port, job_id) =
            self.start_server_with_random_id(listen_ip, read_port("HETU_PORT")?)?;
        store.write_record(&ServerRecord { ip, port, job_id }).map_err(create_store_error)?;
        Ok(client)
    }

    /// Returns rank 0's client, and the port and the job id to publish. The default port is any
    /// free one.
    pub fn start_server_with_random_id(
        &mut self,
        ip: IpAddr,
        port: Option<u16>,
    ) -> Result<(RelayClient, u16, String)> {
        let job_id = create_secret()?;
        let (client, port) = self.start_server(ip, &[port.unwrap_or(0)], &job_id)?;
        Ok((client, port, job_id))
    }

    /// Returns the client once the server of `job_id` has accepted this rank. `find_address` is
    /// called for each new connection. The server of an earlier attempt is retried until rank 0
    /// publishes another.
    pub fn poll_published_server(
        &mut self,
        job_id: String,
        find_address: impl FnOnce() -> Result<SocketAddr, String>,
    ) -> Result<Option<RelayClient>> {
        let pending = self.pending_handshake.take().filter(|(_, pending_id)| *pending_id == job_id);
        let client = pending.map(|(client, _)| client).or_else(|| {
            let socket = self.open_socket(find_address())?;
            self.send_hello(socket, &job_id)
        });
        let Some(mut client) = client else { return Ok(None) };
        match self.poll_handshake(&mut client)? {
            HandshakeStatus::Accepted => return Ok(Some(client)),
            HandshakeStatus::WrongServer(error) => self.last_error = Some(error.to_string()),
            HandshakeStatus::Pending => self.pending_handshake = Some((client, job_id)),
        }
        Ok(None)
    }

    fn connect_to_host(&mut self, address_index: usize, port: u16) -> Option<TcpStream> {
        let address = self.resolver.get_address(address_index, port);
        self.open_socket(address)
    }

    /// `address` is the result of a lookup.
    fn open_socket(&mut self, address: Result<SocketAddr, String>) -> Option<TcpStream> {
        let address = address.map_err(|error| self.last_error = Some(error)).ok()?;
        let connect = || {
            let socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
            socket.set_nodelay(true)?;
            // Retrying a port that has no listener can connect a socket to itself.
            match socket.local_addr()? == socket.peer_addr()? {
                true => Err(std::io::Error::from(ErrorKind::ConnectionRefused)),
                false => Ok(socket),
            }
        };
        let result = connect();
        self.last_error = result.as_ref().err().map(|error| format!("{address}: {error}"));
        result.ok()
    }

    fn send_hello(&mut self, socket: TcpStream, job_id: &str) -> Option<RelayClient> {
        let client = RelayClient::start_handshake(socket, self.config, build_token(job_id));
        client.map_err(|error| self.last_error = Some(error.to_string())).ok()
    }

    fn poll_handshake(&self, client: &mut RelayClient) -> Result<HandshakeStatus> {
        let (address, rank) = (client.server_address, self.config.rank);
        let create_rejection_error =
            |reason| error!(Invalid, "the store at {address} rejected rank {rank}: {reason}");
        Ok(match client.poll_frame() {
            Ok(None) => HandshakeStatus::Pending,
            Ok(Some(Frame::Accepted(server_listen_ip))) => {
                client.listen_for_peers(self.config, server_listen_ip);
                HandshakeStatus::Accepted
            }
            Ok(Some(Frame::Rejected(reason))) => return Err(create_rejection_error(reason)),
            Ok(Some(Frame::DuplicateRank)) => {
                let error = create_rejection_error(format!(
                    "another process has already joined as rank {rank}"
                ));
                match self.config.server_owner {
                    ServerOwner::TorchrunRankZero { .. } => HandshakeStatus::WrongServer(error),
                    _ => return Err(error),
                }
            }
            Ok(Some(Frame::JobIdMismatch)) => HandshakeStatus::WrongServer(create_rejection_error(
                "it belongs to another job, user or terminal session; give each job its own port \
                 (HETU_PORT), or set one HETU_TOKEN on all ranks of a job"
                    .into(),
            )),
            _ => HandshakeStatus::WrongServer(error!(
                Unavailable,
                "{address} closed the connection; it is not this job's store"
            )),
        })
    }
}

fn build_token(job_id: &str) -> String {
    format_token(job_id, &config::get_string("HETU_TOKEN").unwrap_or_default())
}

fn create_store_error(error: std::io::Error) -> Error {
    Error::from_io("accessing torchrun's store", error)
}
