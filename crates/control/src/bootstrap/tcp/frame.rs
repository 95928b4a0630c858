//! The relay server's protocol, and a nonblocking stream of its frames.
//! A frame is a little-endian `u32` length followed by that many bytes of `postcard` data.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hetu_core::os::get_random_u64;
use serde::{Deserialize, Serialize};

use crate::control_plane::{PeerExit, serialize};

/// The maximum frame length before a client has authenticated.
pub const MAX_UNAUTHENTICATED_FRAME_BYTES: usize = 1 << 10;
pub const MAX_FRAME_BYTES: usize = 16 << 20;
/// How long either end waits for its queued frames to be sent.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// The connections that a listener allows beyond one for each rank. Above this limit, it closes the
/// oldest unauthenticated one.
pub const MAX_EXTRA_CONNECTIONS: usize = 32;
const HEADER_BYTES: usize = size_of::<u32>();

/// The encodings of `Hello` and `Rejected` must not change: they report a version mismatch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    Hello {
        version: String,
        token: String,
        rank: usize,
        size: usize,
    },
    /// Holds the address on which the server listens.
    Accepted(IpAddr),
    Rejected(String),
    /// `peer` is the receiver in a frame to the server, and the sender in a frame from it.
    Message {
        peer: usize,
        payload: Vec<u8>,
    },
    Disconnect,
    PeerExited {
        rank: usize,
        exit: PeerExit,
    },
    /// The job id in the token differs from the server's.
    JobIdMismatch,
    DuplicateRank,
    /// To the server: where this rank accepts direct connections, if it can.
    Listening(Option<SocketAddr>),
    /// From the server, once each rank other than 0 has sent `Listening`.
    PeerAddresses {
        secret: String,
        addresses: Vec<Option<SocketAddr>>,
    },
    /// Starts a direct connection. The index counts all messages from `rank` to the receiver.
    PeerHello {
        secret: String,
        rank: usize,
        first_message_index: usize,
    },
}

/// A token is the secret `HETU_TOKEN`, preceded by `job_id` and a NUL unless `job_id` is empty.
pub fn format_token(job_id: &str, secret: &str) -> String {
    if job_id.is_empty() { secret.into() } else { format!("{job_id}\0{secret}") }
}

/// Returns the job id and the secret.
pub fn split_token(token: &str) -> (&str, &str) {
    token.split_once('\0').unwrap_or(("", token))
}

pub fn is_equal_in_constant_time(first: &str, second: &str) -> bool {
    let byte_pairs = first.bytes().zip(second.bytes());
    let difference = byte_pairs.fold(0, |bits, (left, right)| bits | (left ^ right));
    difference == 0 && first.len() == second.len()
}

/// 128 random bits as text.
pub fn create_secret() -> hetu_core::Result<String> {
    Ok(format!("{:016x}{:016x}", get_random_u64()?, get_random_u64()?))
}

/// The connection has closed or failed, or the peer has violated the protocol.
#[derive(Debug, PartialEq)]
pub struct ConnectionClosed;

pub struct FramedStream<Socket> {
    socket: Socket,
    read_buffer: Vec<u8>,
    write_buffer: Vec<u8>,
}

impl<Socket: Read + Write> FramedStream<Socket> {
    pub fn new(socket: Socket) -> Self {
        Self { socket, read_buffer: Vec::new(), write_buffer: Vec::new() }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Returns the next frame if it is complete. Buffers at most one frame of `max_len` bytes.
    pub fn read_frame(&mut self, max_len: usize) -> Result<Option<Frame>, ConnectionClosed> {
        loop {
            let len =
                self.read_buffer.first_chunk().map(|&header| u32::from_le_bytes(header) as usize);
            if len.is_some_and(|len| len > max_len) {
                return Err(ConnectionClosed);
            }
            let missing_len = HEADER_BYTES + len.unwrap_or(0) - self.read_buffer.len();
            if missing_len == 0 {
                let frame = postcard::from_bytes(&self.read_buffer[HEADER_BYTES..]);
                self.read_buffer.clear();
                return frame.map(Some).map_err(|_| ConnectionClosed);
            }
            match (&mut self.socket).take(missing_len as u64).read_to_end(&mut self.read_buffer) {
                Ok(read_len) if read_len == missing_len => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                _ => return Err(ConnectionClosed),
            }
        }
    }

    /// Queues `frame`, and sends as much as the socket accepts.
    pub fn write_frame(&mut self, frame: &Frame) {
        self.queue_frame(frame);
        self.flush();
    }

    pub fn queue_frame(&mut self, frame: &Frame) {
        let body = serialize(frame);
        self.write_buffer.extend((body.len() as u32).to_le_bytes());
        self.write_buffer.extend(body);
    }

    /// Returns whether the write buffer is empty. The next `read_frame` reports a socket error.
    pub fn flush(&mut self) -> bool {
        while !self.write_buffer.is_empty() {
            match self.socket.write(&self.write_buffer) {
                Ok(written_len @ 1..) => drop(self.write_buffer.drain(..written_len)),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                _ => self.write_buffer.clear(),
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A loopback socket whose reads return a random number of bytes, or `WouldBlock`.
    struct FragmentingSocket {
        bytes: Vec<u8>,
        rng: fastrand::Rng,
    }

    impl Read for FragmentingSocket {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            if self.rng.bool() {
                return Err(ErrorKind::WouldBlock.into());
            }
            let len = self.rng.usize(1..40).min(buffer.len()).min(self.bytes.len());
            buffer[..len].copy_from_slice(self.bytes.drain(..len).as_slice());
            Ok(len)
        }
    }

    impl Write for FragmentingSocket {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.bytes.write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn corrupted_streams_yield_their_intact_frames_in_bounded_memory() {
        let frames = [
            Frame::Hello { version: "version".into(), token: "t".into(), rank: 1, size: 300 },
            Frame::Message { peer: 7, payload: vec![200; 500] },
            Frame::PeerExited { rank: 2, exit: PeerExit::new_unclean() },
            Frame::Disconnect,
        ];
        for seed in 0..30_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut stream =
                FramedStream::new(FragmentingSocket { bytes: Vec::new(), rng: rng.fork() });
            let intact_count = rng.usize(..=frames.len());
            frames[..intact_count].iter().for_each(|frame| stream.write_frame(frame));
            let intact_len = stream.socket.bytes.len();
            (0..3).for_each(|_| stream.write_frame(&frames[rng.usize(..frames.len())]));
            let corrupted = &mut stream.socket.bytes[intact_len..];
            for _ in 0..rng.usize(1..8) {
                let end = if rng.bool() { corrupted.len().min(12) } else { corrupted.len() };
                corrupted[rng.usize(..end)] = rng.u8(..);
            }
            let mut received = Vec::new();
            while let Ok(frame) = stream.read_frame(MAX_UNAUTHENTICATED_FRAME_BYTES) {
                received.extend(frame);
                assert!(stream.read_buffer.capacity() <= 4 * MAX_UNAUTHENTICATED_FRAME_BYTES);
            }
            assert_eq!(received[..intact_count], frames[..intact_count]);
        }
    }
}
