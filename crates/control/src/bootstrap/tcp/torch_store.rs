//! A client of torchrun's key-value store (PyTorch's `TCPStore`), in which rank 0 publishes the
//! address and job id of its relay server.
//!
//! A request is an opcode byte and its arguments. A string is a `u64` length and its bytes.

use std::io::{ErrorKind, Read, Result, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use serde::{Deserialize, Serialize};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC_NUMBER: u32 = 0x3c85_f7ce;
const KEY_EXISTS: u8 = 0;
const MAX_VALUE_BYTES: u64 = 1 << 10;
const IO_TIMEOUT: Duration = Duration::from_secs(2);

/// The store outlives restarts, and the agents' restart counts can differ, so all attempts use one
/// key. A stale record is harmless: no server accepts its random `job_id`.
#[derive(Serialize, Deserialize)]
pub struct ServerRecord {
    /// `None` if the relay server is on the store's host.
    pub ip: Option<IpAddr>,
    pub port: u16,
    pub job_id: String,
}

pub struct TorchStore {
    socket: TcpStream,
    key: String,
    pub address: SocketAddr,
}

impl TorchStore {
    pub fn open(mut socket: TcpStream, run_id: &str) -> Result<Self> {
        socket.set_read_timeout(Some(IO_TIMEOUT))?;
        socket.set_write_timeout(Some(IO_TIMEOUT))?;
        socket.write_all(&[&[VALIDATE][..], &MAGIC_NUMBER.to_ne_bytes()].concat())?;
        // The key is the same in all versions, so that a version mismatch is reported.
        let (key, address) = (format!("/hetu-runtime/{run_id}/hub"), socket.peer_addr()?);
        Ok(Self { socket, key, address })
    }

    /// This host's address, unless the store runs on this host.
    pub fn get_distinct_local_ip(&self) -> Result<Option<IpAddr>> {
        let ip = self.socket.local_addr()?.ip();
        Ok((!ip.is_loopback() && ip != self.address.ip()).then_some(ip))
    }

    pub fn write_record(&mut self, record: &ServerRecord) -> Result<()> {
        let value = encode_string(&serde_json::to_vec(record)?);
        self.send_request(&[SET], &value)
    }

    pub fn read_record(&mut self) -> Result<Option<ServerRecord>> {
        if !self.has_key()? {
            return Ok(None);
        }
        self.send_request(&[GET], &[])?;
        let byte_count = u64::from_ne_bytes(self.receive_bytes()?);
        if byte_count > MAX_VALUE_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut value = vec![0; byte_count as usize];
        self.socket.read_exact(&mut value)?;
        Ok(Some(serde_json::from_slice(&value)?))
    }

    fn has_key(&mut self) -> Result<bool> {
        let key_count = 1u64;
        self.send_request(&[&[CHECK][..], &key_count.to_ne_bytes()].concat(), &[])?;
        Ok(self.receive_bytes()? == [KEY_EXISTS])
    }

    /// Sends `header`, the key and `payload`.
    fn send_request(&mut self, header: &[u8], payload: &[u8]) -> Result<()> {
        self.socket.write_all(&[header, &encode_string(self.key.as_bytes()), payload].concat())
    }

    fn receive_bytes<const COUNT: usize>(&mut self) -> Result<[u8; COUNT]> {
        let mut bytes = [0; COUNT];
        self.socket.read_exact(&mut bytes).map(|()| bytes)
    }
}

fn encode_string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
