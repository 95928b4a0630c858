//! Messages: a one-way channel for each pair of ranks, with a ring of entries and a ring of bytes.
//!
//! A message is one entry with the payload inline, one entry with its offset in the sender's arena
//! (zero-copy), or a series of entries for slices in the byte ring. If the receiver is late, a
//! small message that does not fit goes to the `overflow` list, and a zero-copy one is copied.

use std::sync::MutexGuard;
use std::sync::atomic::{Ordering, fence};

use hetu_control::{ArenaWindow, Direction, OpDescriptor, P2pOp, TagSpace};
use hetu_core::Result;
use hetu_core::memory::{Span, host_arena};
use hetu_core::os::doorbell::Flag;
use hetu_core::os::{cache, lock};

use super::ShmTransport;
use super::overflow::{OverflowHeader, OverflowReader, OverflowWriter, Record};
use crate::transport::backlog::{MAX_BUFFERED_BYTES, is_buffered_send};
use crate::transport::segment::{CachePadded, SharedCell};
use crate::transport::{Connection, Endpoint, Progress, check_received_descriptor};

const ENTRY_COUNT: usize = 256;
const MAX_INLINE_BYTES: usize = 32;
/// Small enough that the receiver starts while the sender still copies.
const SLICE_BYTES: usize = 16 << 10;
/// A send that is grouped with a receive has to wait anyway, so only a short one is copied twice.
const MAX_STAGED_EXCHANGE_BYTES: usize = 2 << 10;
/// Values of [`Entry::arena_offset`] that are not offsets.
const OFFSET_STAGED: u64 = u64::MAX;
const OFFSET_ABORTED: u64 = u64::MAX - 1;

/// The part of a channel that precedes its byte ring.
#[repr(C)]
struct ChannelHeader {
    consumed: CachePadded<SharedPosition>,
    overflow: OverflowHeader,
    entries: [Entry; ENTRY_COUNT],
}

/// The receiver's [`RingPosition`], as the sender sees it.
#[repr(C)]
struct SharedPosition {
    entry_count: Flag,
    byte_count: Flag,
}

/// The total number of entries and of ring bytes that one side has passed.
#[derive(Clone, Copy, Default)]
struct RingPosition {
    entry_count: u64,
    byte_count: u64,
}

#[repr(C, align(64))]
struct Entry {
    /// 1-based. Setting it publishes the entry.
    sequence_number: Flag,
    descriptor: SharedCell<OpDescriptor>,
    /// The payload's offset in the sender's arena, or [`OFFSET_STAGED`]. The sender may replace an
    /// offset by that of a copy or by [`OFFSET_ABORTED`], so the receiver reads it twice.
    arena_offset: Flag,
    inline_payload: SharedCell<[u8; MAX_INLINE_BYTES]>,
}

/// A power of two, such that a rank's rings to all its peers total about 2 MiB.
#[inline]
fn get_ring_len(local_size: usize) -> usize {
    ((2 << 20) / local_size.next_power_of_two()).clamp(128 << 10, 256 << 10)
}

/// The size of one channel in bytes.
pub fn get_len(local_size: usize) -> usize {
    (size_of::<ChannelHeader>() + get_ring_len(local_size)).next_multiple_of(4096)
}

/// The private state of one side of a channel.
pub struct EndpointState {
    peer_window: ArenaWindow,
    position: RingPosition,
    /// On the sending side: the receiver's position when it was last read.
    consumed: RingPosition,
    overflow_writer: OverflowWriter,
    overflow_reader: OverflowReader,
}

impl EndpointState {
    pub fn new(peer_window: ArenaWindow) -> Self {
        let (position, consumed, overflow_writer, overflow_reader) = Default::default();
        Self { peer_window, position, consumed, overflow_writer, overflow_reader }
    }
}

/// Whether `local_peer` can still receive, and has yet to read a message from this rank's arena.
pub fn has_unreceived_sends(transport: &ShmTransport, local_peer: usize) -> bool {
    let peer = transport.ranks[local_peer];
    let endpoint = Endpoint { tag_space: TagSpace::P2p, direction: Direction::Send, peer };
    let has_backlog = lock_endpoint(transport, endpoint, local_peer).overflow_writer.has_backlog();
    has_backlog
        && !transport.group.has_closed(peer)
        && !transport.group.has_exited(peer)
        && ShmConnection::new(transport, endpoint, false).is_ok_and(|mut connection| {
            connection.free_received_copies();
            connection.state.overflow_writer.has_backlog()
        })
}

#[inline(always)]
fn lock_endpoint(
    transport: &ShmTransport,
    Endpoint { tag_space, direction, .. }: Endpoint,
    local_peer: usize,
) -> MutexGuard<'_, EndpointState> {
    let row = tag_space as usize * 2 + direction as usize;
    lock(&transport.endpoints[row * transport.local_size() + local_peer])
}

pub struct ShmConnection<'a> {
    transport: &'a ShmTransport,
    local_peer: usize,
    state: MutexGuard<'a, EndpointState>,
    channel: &'a ChannelHeader,
    byte_ring: Span<'a>,
    tag_space: TagSpace,
    /// Messages up to this size go through the rings even if they are in the arena.
    max_staged_bytes: usize,
    /// The bytes of the current message that have been copied.
    copied_bytes: usize,
    /// Whether the last entry refers to the caller's buffer, which the receiver has yet to read.
    has_zero_copy_send: bool,
}

impl Connection for ShmConnection<'_> {
    #[inline]
    fn make_progress(&mut self, op: &P2pOp, is_stalled: bool) -> Result<Progress> {
        let progress = match op.direction {
            Direction::Send => match self.advance_send(op) {
                Progress::Blocked if is_stalled || self.state.overflow_writer.has_backlog() => {
                    self.buffer_send(op, is_stalled)?
                }
                progress => progress,
            },
            Direction::Receive => self.advance_receive(op)?,
        };
        if progress == Progress::Complete {
            (self.copied_bytes, self.has_zero_copy_send) = (0, false);
        }
        Ok(progress)
    }

    #[inline]
    fn peek_descriptor(&mut self) -> Result<Option<OpDescriptor>> {
        let entry_count = self.state.position.entry_count;
        let entry = self.get_entry(entry_count);
        // Read first: an overflow record that precedes this entry was posted before it.
        let is_posted = entry.sequence_number.get() > entry_count;
        if let Some(record) = self.peek_overflow_record()? {
            return Ok(Some(record.descriptor));
        }
        // SAFETY: the sender has posted the entry, and reuses it only once it is consumed.
        Ok(is_posted.then(|| unsafe { entry.descriptor.read() }))
    }
}

impl Drop for ShmConnection<'_> {
    /// After a failure the caller may modify its buffer, so the receiver must not accept it.
    #[inline]
    fn drop(&mut self) {
        if self.has_zero_copy_send {
            self.replace_arena_offset(OFFSET_ABORTED);
        }
    }
}

impl<'a> ShmConnection<'a> {
    #[inline(always)]
    pub fn new(
        transport: &'a ShmTransport,
        endpoint: Endpoint,
        has_receives: bool,
    ) -> Result<Self> {
        let Endpoint { tag_space, direction, peer } = endpoint;
        let (local_rank, local_size) = (transport.local_rank, transport.local_size());
        let local_peer = transport.ranks.binary_search(&peer).expect("the peer is in this node");
        let (sender, receiver) = match direction {
            Direction::Send => (local_rank, local_peer),
            Direction::Receive => (local_peer, local_rank),
        };
        let channel_index = (tag_space as usize * local_size + sender) * local_size + receiver;
        let memory = transport.segment.get_channel(channel_index)?;
        let state = lock_endpoint(transport, endpoint, local_peer);
        let is_exchange = has_receives || tag_space == TagSpace::Collective;
        Ok(Self {
            transport,
            local_peer,
            state,
            // SAFETY: the page-aligned `memory` outlives `'a` and starts with the header, whose
            // fields are atomics and shared cells.
            channel: unsafe { &*(memory.address() as *const ChannelHeader) },
            byte_ring: memory.slice(size_of::<ChannelHeader>(), get_ring_len(local_size)),
            tag_space,
            max_staged_bytes: if is_exchange {
                MAX_STAGED_EXCHANGE_BYTES
            } else {
                MAX_BUFFERED_BYTES
            },
            copied_bytes: 0,
            has_zero_copy_send: false,
        })
    }

    #[inline]
    fn notify_peer(&self) {
        self.transport.segment.get_rank_state(self.local_peer).doorbell.ring();
    }

    #[inline]
    fn get_entry(&self, entry_index: u64) -> &'a Entry {
        &self.channel.entries[entry_index as usize % ENTRY_COUNT]
    }

    /// The next slice of a message in the byte ring, and the ring's byte count after it.
    #[inline]
    fn get_next_slice(&self, message_len: usize) -> (Span<'a>, u64) {
        let (ring, byte_count) = (self.byte_ring, self.state.position.byte_count);
        let start = byte_count as usize & (ring.len() - 1);
        let len = SLICE_BYTES.min(message_len - self.copied_bytes).min(ring.len() - start);
        (ring.slice(start, len), byte_count + len.next_multiple_of(64) as u64)
    }

    /// Whether the sender can advance to `position` without overwriting unconsumed data.
    #[inline]
    fn has_capacity(&mut self, position: RingPosition) -> bool {
        let ring_len = self.byte_ring.len() as u64;
        let fits_after = |consumed: RingPosition| {
            position.entry_count - consumed.entry_count <= ENTRY_COUNT as u64
                && position.byte_count - consumed.byte_count <= ring_len
        };
        if fits_after(self.state.consumed) {
            return true;
        }
        let SharedPosition { entry_count, byte_count } = &self.channel.consumed.0;
        self.state.consumed =
            RingPosition { entry_count: entry_count.get(), byte_count: byte_count.get() };
        fits_after(self.state.consumed)
    }

    fn advance_send(&mut self, op: &P2pOp) -> Progress {
        let (payload, RingPosition { entry_count, byte_count }) = (op.buffer, self.state.position);
        if self.has_zero_copy_send {
            let is_received = self.channel.consumed.0.entry_count.get() == entry_count;
            return if is_received { Progress::Complete } else { Progress::Blocked };
        }
        if self.state.overflow_writer.has_backlog() {
            self.free_received_copies();
        }
        let is_zero_copy_len = payload.len() > self.max_staged_bytes
            && payload.len() <= self.transport.max_zero_copy_len;
        let arena_offset = (is_zero_copy_len && self.copied_bytes == 0)
            .then(|| host_arena::get_arena_offset(payload))
            .flatten();
        let entry = self.get_entry(entry_count);
        let (staging, byte_count) = match payload.len() {
            _ if arena_offset.is_some() => (None, byte_count),
            len @ ..=MAX_INLINE_BYTES => {
                (Some(entry.inline_payload.as_span().slice(0, len)), byte_count)
            }
            len => {
                let (slice, byte_count) = self.get_next_slice(len);
                (Some(slice), byte_count)
            }
        };
        let position = RingPosition { entry_count: entry_count + 1, byte_count };
        if !self.has_capacity(position) {
            return Progress::Blocked;
        }
        if let Some(staging) = staging {
            staging.copy_from(payload.slice(self.copied_bytes, staging.len()));
            self.copied_bytes += staging.len();
        }
        // SAFETY: the receiver has consumed this entry's previous use, and reads it again only
        // after its sequence number is set.
        unsafe { entry.descriptor.write(op.descriptor) };
        entry.arena_offset.set(arena_offset.map_or(OFFSET_STAGED, |offset| offset as u64));
        entry.sequence_number.set(position.entry_count);
        self.notify_peer();
        (self.state.position, self.has_zero_copy_send) = (position, arena_offset.is_some());
        Progress::from_completion(!self.has_zero_copy_send && self.copied_bytes == payload.len())
    }

    /// Completes a blocked send by copying the rest of it, if the backlog limits allow that.
    #[cold]
    fn buffer_send(&mut self, op: &P2pOp, is_stalled: bool) -> Result<Progress> {
        let (channel, entry_count) = (self.channel, self.state.position.entry_count);
        let remainder = op.buffer.slice(self.copied_bytes, op.buffer.len() - self.copied_bytes);
        let receiver_progress =
            channel.consumed.0.entry_count.get() + channel.overflow.get_consumed_count();
        self.free_received_copies();
        let writer = &mut self.state.overflow_writer;
        // A receiver that has read nothing since the last buffered send is not waited for again.
        let is_receiver_late = is_stalled || writer.receiver_progress == receiver_progress;
        if !(is_receiver_late
            && is_buffered_send(self.tag_space, op)
            && writer.has_capacity(remainder.len()))
        {
            return Ok(Progress::Blocked);
        }
        writer.receiver_progress = receiver_progress;
        if self.has_zero_copy_send {
            let copy_offset = writer.copy_entry_payload(entry_count, remainder)?;
            self.replace_arena_offset(copy_offset);
        } else {
            writer.append_record(&channel.overflow, entry_count, op.descriptor, remainder)?;
            self.notify_peer();
        }
        Ok(Progress::Complete)
    }

    #[cold]
    fn free_received_copies(&mut self) {
        let ChannelHeader { consumed, overflow, .. } = self.channel;
        self.state.overflow_writer.free_received_copies(overflow, consumed.0.entry_count.get());
    }

    /// Changes the last entry's offset before the caller can modify the buffer that it refers to.
    fn replace_arena_offset(&self, offset: u64) {
        self.get_entry(self.state.position.entry_count - 1).arena_offset.set(offset);
        fence(Ordering::SeqCst);
    }

    fn advance_receive(&mut self, op: &P2pOp) -> Result<Progress> {
        let (output, RingPosition { entry_count, mut byte_count }) =
            (op.buffer, self.state.position);
        let entry = self.get_entry(entry_count);
        // Read first: an overflow record that precedes this entry was posted before it.
        let is_posted = entry.sequence_number.get() > entry_count;
        if let Some(record) = self.peek_overflow_record()? {
            return self.receive_overflow(record, op).map(|()| Progress::Complete);
        }
        if !is_posted {
            return Ok(Progress::Blocked);
        }
        // SAFETY: the sender has posted the entry, and reuses it only once it is consumed.
        check_received_descriptor(&self.transport.group, unsafe { entry.descriptor.read() }, op)?;
        if entry.arena_offset.get() == OFFSET_STAGED {
            let staged;
            (staged, byte_count) = match output.len() {
                len @ ..=MAX_INLINE_BYTES => {
                    (entry.inline_payload.as_span().slice(0, len), byte_count)
                }
                len => self.get_next_slice(len),
            };
            let target = output.slice(self.copied_bytes, staged.len());
            staged.copy_to(target, cache::exceeds_cache(output.len()));
            self.copied_bytes += staged.len();
        } else {
            self.receive_zero_copy(entry, op)?;
            self.copied_bytes += output.len();
        }
        self.state.position = RingPosition { entry_count: entry_count + 1, byte_count };
        self.channel.consumed.0.byte_count.set(byte_count);
        self.channel.consumed.0.entry_count.set(entry_count + 1);
        self.notify_peer();
        Ok(Progress::from_completion(self.copied_bytes == output.len()))
    }

    fn receive_zero_copy(&mut self, entry: &Entry, op: &P2pOp) -> Result<()> {
        let (output, group) = (op.buffer, &self.transport.group);
        self.state.peer_window.trim_mappings();
        while let offset @ ..OFFSET_ABORTED = entry.arena_offset.get() {
            // SAFETY: the range stays in the sender's arena; the check below discards stale bytes.
            let source = unsafe { self.state.peer_window.map_span(offset as usize, output.len()) }?;
            source.copy_to(output, cache::exceeds_cache(output.len()));
            fence(Ordering::Acquire);
            if entry.arena_offset.get() == offset {
                return Ok(());
            }
        }
        let sender = group.format_ranks(&[op.peer]);
        Err(group.abort_with_root_cause(error!(Peer, "{sender} has aborted its send")))
    }

    /// The overflow record that precedes the next entry, if there is one.
    #[inline]
    fn peek_overflow_record(&mut self) -> Result<Option<Record>> {
        let header = &self.channel.overflow;
        let EndpointState { overflow_reader: reader, peer_window, position, .. } = &mut *self.state;
        match reader.has_record(header) {
            true => reader.peek_record(header, peer_window, position.entry_count),
            false => Ok(None),
        }
    }

    /// Receives the rest of the message from `record`.
    #[cold]
    fn receive_overflow(&mut self, record: Record, op: &P2pOp) -> Result<()> {
        check_received_descriptor(&self.transport.group, record.descriptor, op)?;
        let target = op.buffer.slice(self.copied_bytes, op.buffer.len() - self.copied_bytes);
        let EndpointState { overflow_reader: reader, peer_window, .. } = &mut *self.state;
        reader.consume_record(&self.channel.overflow, peer_window, record, target)?;
        peer_window.trim_mappings();
        self.notify_peer();
        Ok(())
    }
}
