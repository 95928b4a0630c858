//! The rendezvous over TCP for ranks that share only a key-value store.
//!
//! Each rank other than 0 writes a request, which identifies its network. Once rank 0 has them all,
//! it starts the relay server and writes a reply for each rank. A key's reader clears it first, so
//! `get` never waits and never returns a value of an earlier rendezvous. Rank 0 may thereby erase a
//! request, or a rank that retries its reply, so each is rewritten until that rank has connected.
//!
//! Each rank also writes a random *claim*. If that changes, another process has the same rank and
//! keys, and the ranks of two groups could be exchanged.

use std::net::IpAddr;

use hetu_core::{Error, Result, os};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::address::{Address, LOOPBACK, WILDCARD, select_listen_ip};
use super::client::RelayClient;
use super::config::{RendezvousConfig, read_port};
use super::connector::Connector;
use super::resolver::Resolver;
use crate::bootstrap::key_value::{KeyValueStore, MonitoredStore};
use crate::bootstrap::rendezvous::{Connection, Rendezvous};
use crate::control_plane::GroupNames;
use crate::group::Group;

/// Keeps a reply shorter than `MAX_VALUE_BYTES`.
const MAX_PUBLISHED_ADDRESSES: usize = 32;

pub struct StoreRendezvous<'a> {
    pub store: &'a dyn KeyValueStore,
    /// Separates the keys of groups that are created concurrently.
    pub names: GroupNames,
    /// Where rank 0 listens if the ranks span hosts; by default on all interfaces and a free port.
    pub address: Address,
    pub rank: usize,
    pub size: usize,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum Claim {
    Owner(u64),
    /// Two processes have claimed this rank.
    Conflict(usize),
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Reply {
    /// The names or IP addresses of rank 0's host, to be tried in turn.
    hosts: Vec<String>,
    port: u16,
    job_id: String,
}

impl Rendezvous for StoreRendezvous<'_> {
    fn get_rank_and_size(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn format_description(&self) -> String {
        format!("{:?} of {} ranks, through the program's store", self.names.group_name, self.size)
    }

    fn get_names(&self) -> GroupNames {
        self.names.clone()
    }

    fn connect(&self, unconnected_group: &Group) -> Result<Connection> {
        if self.size == 1 {
            return Ok(Connection { transport: None, description: self.format_description() });
        }
        let config = RendezvousConfig::new(self.rank, self.size, self.format_description());
        let mut connector = Connector::new(&config, unconnected_group);
        let store = MonitoredStore::new(self.store, unconnected_group)?;
        let claim = Claim::Owner(os::get_random_u64()?);
        store.write_value(&self.format_key(self.rank, "claim"), &claim)?;
        let attempt = Attempt { rendezvous: self, store, claim };
        let client = match self.rank {
            0 => attempt.serve_requests(&mut connector)?,
            _ => attempt.request_connection(&mut connector)?,
        };
        attempt.check_claim()?;
        Ok(Connection { transport: Some(Box::new(client)), description: self.format_description() })
    }
}

impl StoreRendezvous<'_> {
    fn format_key(&self, rank: usize, kind: &str) -> String {
        let members = self.names.global_ranks.as_ref().map_or(String::new(), |ranks| {
            format!("{:016x}/", xxh3_64(bytemuck::cast_slice(ranks)))
        });
        format!("hetu-runtime/{}/{members}{rank}/{kind}", self.names.group_name)
    }
}

/// One rank's run of the rendezvous.
struct Attempt<'a> {
    rendezvous: &'a StoreRendezvous<'a>,
    store: MonitoredStore<'a>,
    claim: Claim,
}

impl Attempt<'_> {
    /// The rank that detects a conflict passes it to all ranks that are waiting.
    fn check_claim(&self) -> Result<()> {
        let Self { rendezvous, store, .. } = self;
        let rank = match store.read_value(&rendezvous.format_key(rendezvous.rank, "claim"))? {
            Some(claim) if claim == self.claim => return Ok(()),
            Some(Claim::Conflict(rank)) => rank,
            _ => {
                let conflict = Claim::Conflict(rendezvous.rank);
                for rank in 0..rendezvous.size {
                    store.write_value(&rendezvous.format_key(rank, "claim"), &conflict)?;
                }
                rendezvous.rank
            }
        };
        Err(error!(
            Invalid,
            "two callers are joining as rank {rank} with group_name {:?}; groups that are created \
             concurrently through one store need different names or global_ranks",
            rendezvous.names.group_name
        ))
    }

    fn serve_requests(&self, connector: &mut Connector) -> Result<RelayClient> {
        let Self { rendezvous, store, .. } = self;
        let remote_ranks = self.collect_remote_ranks(connector)?;
        let (listen_ip, hosts) = match &rendezvous.address.host {
            _ if remote_ranks.is_empty() => (LOOPBACK, Vec::new()),
            Some(host) => (select_listen_ip(host, Some(true)), vec![host.clone()]),
            None => (WILDCARD, list_interface_addresses()?),
        };
        let port = match remote_ranks.is_empty() {
            true => None,
            false => rendezvous.address.port.or(read_port("HETU_PORT")?),
        };
        let (client, port, job_id) = connector.start_server_with_random_id(listen_ip, port)?;
        let local_ip = if listen_ip.is_unspecified() { LOOPBACK } else { listen_ip };
        let local_reply = Reply { hosts: vec![local_ip.to_string()], port, job_id: job_id.clone() };
        let remote_reply = Reply { hosts, port, job_id };
        let get_key = |rank| rendezvous.format_key(rank, "reply");
        let get_reply =
            |rank| if remote_ranks.contains(&rank) { &remote_reply } else { &local_reply };
        for rank in 1..rendezvous.size {
            store.write_value(&get_key(rank), get_reply(rank))?;
        }
        let server = client.server.as_ref().expect("rank 0 runs the server");
        loop {
            let pending_ranks = server.list_pending_ranks();
            if pending_ranks.is_empty() {
                return Ok(client);
            }
            self.check_claim()?;
            for &rank in &pending_ranks {
                self.restore_value(&get_key(rank), get_reply(rank))?;
            }
            connector.last_error = Some(format!("no connection to port {port}"));
            connector.back_off_for_ranks(&pending_ranks)?;
        }
    }

    /// Writes only if necessary, because a store such as PyTorch's FileStore grows with each write.
    fn restore_value<T: PartialEq + Serialize + DeserializeOwned>(
        &self,
        key: &str,
        value: &T,
    ) -> Result<()> {
        match self.store.read_value::<T>(key)?.as_ref() == Some(value) {
            true => Ok(()),
            false => self.store.write_value(key, value),
        }
    }

    /// Waits for all requests. Returns the ranks that cannot reach rank 0 through loopback.
    fn collect_remote_ranks(&self, connector: &mut Connector) -> Result<Vec<usize>> {
        let Self { rendezvous, store, .. } = self;
        let get_key = |rank: usize| rendezvous.format_key(rank, "request");
        let mut missing_ranks: Vec<usize> = (1..rendezvous.size).collect();
        missing_ranks.iter().try_for_each(|&rank| store.clear_value(&get_key(rank)))?;
        let (network_id, mut remote_ranks) = (get_network_id(), Vec::new());
        loop {
            for rank in std::mem::take(&mut missing_ranks) {
                match store.read_value::<String>(&get_key(rank))? {
                    None => missing_ranks.push(rank),
                    Some(peer_id) if peer_id != network_id => remote_ranks.push(rank),
                    Some(_) => {}
                }
            }
            self.check_claim()?;
            let Some(&first_rank) = missing_ranks.first() else { break };
            connector.last_error = Some(format!("no request in key {:?}", get_key(first_rank)));
            connector.back_off_for_ranks(&missing_ranks)?;
        }
        connector.last_error = None;
        Ok(remote_ranks)
    }

    fn request_connection(&self, connector: &mut Connector) -> Result<RelayClient> {
        let Self { rendezvous, store, .. } = self;
        let [request_key, reply_key] =
            ["request", "reply"].map(|kind| rendezvous.format_key(rendezvous.rank, kind));
        store.clear_value(&reply_key)?;
        connector.last_error = Some(format!(
            "no reply in key {reply_key:?}, which rank 0 sets once all ranks have started"
        ));
        let (network_id, mut attempt_index) = (get_network_id(), 0usize);
        store.write_value(&request_key, &network_id)?;
        loop {
            let reply = store.read_value(&reply_key)?;
            self.check_claim()?;
            if let Some(Reply { hosts, port, job_id }) = reply {
                let find_address = || {
                    let hosts = sort_local_addresses_last(hosts);
                    let index = attempt_index;
                    attempt_index += 1;
                    let host = index.checked_rem(hosts.len()).map(|index| &hosts[index]);
                    let host = host.ok_or("rank 0's host has only loopback addresses")?;
                    Resolver::new(host).get_address(index / hosts.len(), port)
                };
                if let Some(client) = connector.poll_published_server(job_id, find_address)? {
                    return Ok(client);
                }
            }
            connector.back_off()?;
            self.restore_value(&request_key, &network_id)?;
        }
    }
}

/// Equal in the processes that share a loopback interface.
fn get_network_id() -> String {
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {} {}", os::get_hostname(), boot_id.trim(), namespace.display())
}

/// This host's addresses that other hosts may reach, with IPv4 first.
fn list_interface_addresses() -> Result<Vec<String>> {
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|error| Error::from_io("listing the network interfaces", error))?;
    let mut addresses: Vec<IpAddr> = interfaces
        .iter()
        .filter(|interface| !interface.is_loopback() && !interface.is_link_local())
        .map(|interface| interface.ip())
        .collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses.iter().take(MAX_PUBLISHED_ADDRESSES).map(ToString::to_string).collect())
}

/// Every host may have the same address on a private bridge, such as Docker's.
fn sort_local_addresses_last(mut hosts: Vec<String>) -> Vec<String> {
    let local_addresses = list_interface_addresses().unwrap_or_default();
    hosts.sort_by_key(|host| local_addresses.contains(host));
    hosts
}
