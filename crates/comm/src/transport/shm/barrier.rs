//! The flag barrier between the steps of a collective. In each *round*, every rank posts a slot
//! with a staging buffer, and waits until all others have posted theirs.
//!
//! Each rank alternates between two slots. No rank can post round `r + 2` before all have posted
//! `r + 1`, so the slots of round `r` stay valid for a reader until it posts again.
//!
//! A rank checks the abort flag after each round, before it accesses a peer's buffer. Once the flag
//! is set, only ranks that are between the last complete round and the next can still do so.

use std::sync::MutexGuard;
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use hetu_control::{ArenaWindow, OpDescriptor, StallInfo, Wait};
use hetu_core::memory::{Span, host_arena};
use hetu_core::os::cache::{CACHE_LINE, prefetch, prefetch_for_write};
use hetu_core::os::doorbell::Flag;
use hetu_core::os::{self, lock};
use hetu_core::{Error, Result};

use super::ShmTransport;
use crate::transport::RmaAccess;
use crate::transport::segment::SharedCell;

/// The bytes that a rank can stage in one round. With its other slot and what it reads from its
/// peers, they fit in an L2 cache.
pub const STAGING_LEN: usize = 128 << 10;
/// The odd padding keeps the slot headers in different cache sets.
pub const SLOT_LEN: usize = STAGING_LEN + 3 * 128;
/// Data up to this size is staged in the header's cache line.
const MAX_INLINE_BYTES: usize = 32;
const INLINE_OFFSET: usize = size_of::<SlotHeader>() - MAX_INLINE_BYTES;
/// How long a failed collective waits for peers that may be accessing its buffers.
const PEER_STOP_TIMEOUT: Duration = Duration::from_millis(500);

/// The first cache line of a slot. The descriptor shares it with the flag, so comparing
/// descriptors costs no extra cache miss.
#[repr(C, align(64))]
struct SlotHeader {
    /// The last round that was posted in this slot.
    round: Flag,
    descriptor: SharedCell<OpDescriptor>,
    buffer_mode: SharedCell<BufferMode>,
}

/// How peers access a rank's data in one collective.
#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
pub enum BufferMode {
    Staged = 0,
    /// In its arena; the rank has staged only the offsets.
    ZeroCopy,
    /// Neither is possible, so all ranks use another algorithm.
    Fallback,
}

/// This rank's state between collectives.
pub struct BarrierState {
    /// The last round that this rank has posted.
    round: u64,
    /// By local rank.
    windows: Vec<ArenaWindow>,
    has_stopped: bool,
}

impl BarrierState {
    pub fn new(windows: Vec<ArenaWindow>) -> Self {
        Self { round: 0, windows, has_stopped: false }
    }
}

/// Exclusive use of the barrier for one collective. All ranks in its methods are local ranks.
pub struct RoundBarrier<'a> {
    transport: &'a ShmTransport,
    state: MutexGuard<'a, BarrierState>,
    descriptor: OpDescriptor,
    first_round: u64,
    /// The round after which no rank accesses a peer's buffer, once it is known.
    last_round: Option<u64>,
    /// The bytes of each peer's staging buffer to prefetch when a round is complete.
    pub prefetch_len: usize,
}

impl<'a> RoundBarrier<'a> {
    #[inline(always)]
    pub fn new(transport: &'a ShmTransport, descriptor: OpDescriptor) -> Result<Self> {
        let state = lock(&transport.barrier_state);
        // A stalled peer may still read the slots of the collective that failed.
        if state.has_stopped {
            transport.check_abort_flag()?;
        }
        let first_round = state.round + 1;
        Ok(Self { transport, state, descriptor, first_round, last_round: None, prefetch_len: 0 })
    }

    #[inline]
    fn get_slot_offset(&self, rank: usize, round: u64) -> usize {
        self.transport.segment.slots_offset() + (2 * rank + (round & 1) as usize) * SLOT_LEN
    }

    #[inline]
    fn get_header(&self, rank: usize, round: u64) -> &'a SlotHeader {
        // SAFETY: a slot starts with a header, whose fields are atomics and shared cells.
        unsafe { self.transport.segment.control.get_ref(self.get_slot_offset(rank, round)) }
    }

    #[inline(always)]
    fn get_slot_data(&self, rank: usize, round: u64, len: usize) -> Span<'a> {
        debug_assert!(len <= STAGING_LEN);
        let start = if len <= MAX_INLINE_BYTES { INLINE_OFFSET } else { size_of::<SlotHeader>() };
        self.transport.segment.control.get_span(self.get_slot_offset(rank, round) + start, len)
    }

    /// This rank's staging buffer of `len` bytes for the next round. It is also the buffer of the
    /// round before the last, which peers no longer access.
    #[inline]
    pub fn get_next_staging_buffer(&self, len: usize) -> Span<'a> {
        self.get_slot_data(self.transport.local_rank, self.state.round + 1, len)
    }

    /// The `len` bytes that `rank` staged for the last round.
    #[inline]
    pub fn get_staged_data(&self, rank: usize, len: usize) -> Span<'a> {
        self.get_slot_data(rank, self.state.round, len)
    }

    /// One of the `2 * local_size` staging buffers. All are free from the end of a first round that
    /// has staged only inline data until the end of the next round.
    #[inline]
    pub fn get_shared_staging_buffer(&self, index: usize) -> Span<'a> {
        self.get_slot_data(index / 2, index as u64, STAGING_LEN)
    }

    /// [`Self::get_next_staging_buffer`] for a table, whose length its readers need not know.
    #[inline]
    pub fn get_next_table(&self) -> Span<'a> {
        self.get_slot_table(self.transport.local_rank, self.state.round + 1)
    }

    /// The table that `rank` staged for the last round.
    #[inline]
    pub fn get_table(&self, rank: usize) -> Span<'a> {
        self.get_slot_table(rank, self.state.round)
    }

    #[inline]
    fn get_slot_table(&self, rank: usize, round: u64) -> Span<'a> {
        let offset = self.get_slot_offset(rank, round) + INLINE_OFFSET;
        self.transport.segment.control.get_span(offset, STAGING_LEN)
    }

    /// Takes ownership of the next staging buffer's cache lines, off the next call's critical path.
    #[inline(always)]
    pub fn prefetch_next_staging_buffer(&self, len: usize) {
        if len > MAX_INLINE_BYTES {
            let address = self.get_next_staging_buffer(len).address();
            for line in 0..len.div_ceil(CACHE_LINE) {
                prefetch_for_write(address + line * CACHE_LINE);
            }
        }
    }

    /// The mode that `rank` gave in the first round. Valid until this rank posts again.
    #[inline]
    pub fn get_buffer_mode(&self, rank: usize) -> BufferMode {
        debug_assert_eq!(self.state.round, self.first_round);
        // SAFETY: `rank` has posted the first round, and cannot reuse the slot before this rank
        // posts the second.
        unsafe { self.get_header(rank, self.first_round).buffer_mode.read() }
    }

    /// Maps the zero-copy buffer at `offset` in the arena of `rank`.
    ///
    /// # Safety
    /// The span is not used after [`Self::run_last_round`] or the drop of `self`.
    #[inline]
    pub unsafe fn map_buffer(
        &mut self,
        rank: usize,
        offset: usize,
        len: usize,
    ) -> Result<Span<'a>> {
        // SAFETY: `rank` keeps its buffers, and the window its mappings, until the last round.
        unsafe { self.state.windows[rank].map_span(offset, len) }
    }

    /// Runs the first round. It fails on every rank if their descriptors differ.
    #[inline(always)]
    pub fn begin_collective(&mut self, buffer_mode: BufferMode) -> Result<()> {
        let transport = self.transport;
        let header = self.get_header(transport.local_rank, self.first_round);
        // SAFETY: all ranks have posted the round after this slot's last use, so none reads it.
        unsafe {
            header.descriptor.write(self.descriptor);
            header.buffer_mode.write(buffer_mode);
        }
        self.run_round()?;
        // A plain loop is inlined, unlike `any`.
        for descriptor in self.read_descriptors() {
            if descriptor != self.descriptor {
                let calls = transport.ranks.iter().copied().zip(self.read_descriptors());
                return Err(transport.group.create_mismatch_error(calls));
            }
        }
        Ok(())
    }

    /// Each rank's descriptor. Valid from the end of the first round until this rank posts again.
    #[inline(always)]
    fn read_descriptors(&self) -> impl Iterator<Item = OpDescriptor> {
        (0..self.transport.local_size()).map(|rank| {
            // SAFETY: `rank` has posted the first round, and cannot reuse the slot before this
            // rank posts the second.
            unsafe { self.get_header(rank, self.first_round).descriptor.read() }
        })
    }

    /// Runs the round that ends all access to peers' buffers.
    #[inline]
    pub fn run_last_round(&mut self) -> Result<()> {
        self.last_round = Some(self.state.round + 1);
        self.state.windows.iter_mut().for_each(ArenaWindow::trim_mappings);
        self.run_round()
    }

    /// Posts the next round and waits until all ranks have posted it.
    #[inline(always)]
    pub fn run_round(&mut self) -> Result<()> {
        let (transport, round) = (self.transport, self.state.round + 1);
        self.state.round = round;
        self.get_header(transport.local_rank, round).round.set(round);
        let doorbell = &transport.segment.get_header().round_doorbell.0;
        let mut wait = Wait::new(&transport.group, transport.wait_policy, Some(doorbell));
        while !self.is_round_complete(round) {
            if let Err(cause) = wait.back_off(|| self.describe_stall()) {
                return Err(self.abort(cause));
            }
        }
        self.prefetch_staged_data();
        // Any rank that sees the round complete wakes those that sleep on it.
        doorbell.ring();
        if transport.is_aborted() {
            self.mark_stopped();
            return transport.check_abort_flag();
        }
        Ok(())
    }

    /// Overlaps the transfer of the peers' data with the comparison of descriptors.
    #[inline(always)]
    fn prefetch_staged_data(&self) {
        if self.prefetch_len > MAX_INLINE_BYTES {
            for peer in self.iter_peers() {
                let address = self.get_staged_data(peer, self.prefetch_len).address();
                for line in 0..self.prefetch_len.div_ceil(CACHE_LINE) {
                    prefetch(address + line * CACHE_LINE);
                }
            }
        }
    }

    #[inline(always)]
    fn iter_peers(&self) -> impl Iterator<Item = usize> + use<> {
        let local_rank = self.transport.local_rank;
        (0..self.transport.local_size()).filter(move |&rank| rank != local_rank)
    }

    #[inline]
    fn has_posted(&self, rank: usize, round: u64) -> bool {
        self.get_header(rank, round).round.get() >= round
    }

    /// Reads every flag without short-circuiting, so that their cache misses overlap.
    #[inline(always)]
    fn is_round_complete(&self, round: u64) -> bool {
        let mut is_complete = true;
        for rank in 0..self.transport.local_size() {
            is_complete &= self.has_posted(rank, round);
        }
        is_complete
    }

    #[cold]
    fn describe_stall(&self) -> StallInfo {
        let missing_peers =
            self.iter_peers().filter(|&peer| !self.has_posted(peer, self.state.round));
        let missing_ranks = missing_peers.map(|peer| self.transport.ranks[peer]).collect();
        StallInfo::new_requiring_all(self.descriptor, missing_ranks)
    }

    /// Fails the group and this rank's collective, and returns the group's error.
    #[cold]
    pub fn abort(&mut self, cause: Error) -> Error {
        let cause = self.transport.group.abort(cause);
        self.mark_stopped();
        cause
    }

    /// Sets the abort flag, and tells peers that this rank no longer accesses their buffers.
    #[cold]
    fn mark_stopped(&mut self) {
        let segment = &self.transport.segment;
        self.state.has_stopped = true;
        segment.get_header().abort_flag.0.store(true, SeqCst);
        segment.get_rank_state(self.transport.local_rank).has_stopped.store(true, SeqCst);
        // Pairs with the fence in `Doorbell::ring`: if this rank now sees a round incomplete,
        // every peer sees the abort flag at the end of that round.
        fence(SeqCst);
    }

    /// Whether any rank can have passed the first round and begun to access buffers.
    fn has_work_started(&self) -> bool {
        let mut ranks = 0..self.transport.local_size();
        self.state.round > self.first_round
            || (self.is_round_complete(self.first_round)
                && self.read_descriptors().all(|descriptor| descriptor == self.descriptor)
                && ranks.all(|rank| self.get_buffer_mode(rank) != BufferMode::Fallback))
    }

    /// Ends a collective that failed after it had exposed buffers. `list_exposed(peer)` gives the
    /// spans of this rank to which `peer` has `access`. After the return no peer writes to them,
    /// and the allocator does not reuse host memory that a peer may still access.
    #[cold]
    pub fn abort_collective<'s>(
        &mut self,
        cause: Error,
        access: RmaAccess,
        list_exposed: impl Fn(usize) -> Vec<Span<'s>>,
    ) -> Error {
        if !self.has_work_started() {
            return cause;
        }
        let ShmTransport { group, segment, ranks, .. } = self.transport;
        let cause = self.abort(cause);
        let complete_round =
            self.state.round - u64::from(!self.is_round_complete(self.state.round));
        if self.last_round == Some(complete_round) {
            return cause;
        }
        let has_stopped = |peer: usize| {
            self.has_posted(peer, complete_round + 1)
                || segment.get_rank_state(peer).has_stopped.load(SeqCst)
                || !group.get_process(ranks[peer]).is_some_and(|process| process.is_alive())
        };
        let wait_for_stop = |peer: usize, timeout: Duration| {
            os::poll_with_timeout(timeout, || Ok(has_stopped(peer))).unwrap_or(false)
        };
        let start_time = Instant::now();
        for peer in self.iter_peers() {
            let mut exposed = list_exposed(peer);
            exposed.retain(|span| !span.is_empty());
            let Some(first_span) = exposed.first() else { continue };
            if wait_for_stop(peer, PEER_STOP_TIMEOUT.saturating_sub(start_time.elapsed())) {
                continue;
            }
            match (first_span.location().cuda_device(), access) {
                (None, RmaAccess::Write) => exposed.into_iter().for_each(host_arena::detach_pages),
                (None, RmaAccess::Read) => exposed.into_iter().for_each(host_arena::retire_region),
                // CUDA cannot revoke an IPC mapping, and the caller's allocator owns the memory.
                (Some(_), RmaAccess::Write) => {
                    let peer_name = group.format_ranks(&[ranks[peer]]);
                    os::print_diagnostic(&format_args!(
                        "{cause}; waiting for {peer_name}, which may still write to this rank's \
                         GPU memory, to resume or exit"
                    ));
                    wait_for_stop(peer, Duration::MAX);
                }
                (Some(_), RmaAccess::Read) => {}
            }
        }
        cause
    }
}

impl Drop for RoundBarrier<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.mark_stopped();
        }
    }
}
