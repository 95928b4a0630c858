//! The layout of a node's segment.
//!
//! The *control area* holds the header, each rank's state, the channel table, and two slots for
//! each rank. The channels follow in the order of their first use, and take address space and file
//! length only from then on.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use hetu_core::Result;
use hetu_core::device::MemoryLocation;
use hetu_core::memory::Span;
use hetu_core::os::doorbell::{Doorbell, Flag};
use hetu_core::os::memory::{Mapping, get_page_size};
use once_cell::sync::OnceCell;

use super::chain::ChainState;
use crate::transport::segment::{CachePadded, Segment};

#[repr(C)]
pub struct Header {
    /// Rings when a round is complete.
    pub round_doorbell: CachePadded<Doorbell>,
    /// Set by a rank whose collective has failed, so that no peer accesses its buffers afterwards.
    pub abort_flag: CachePadded<AtomicBool>,
    /// The limit on the chain's ring, in bytes. Local rank 0 sets it before its first round.
    pub max_ring_len: CachePadded<Flag>,
}

#[repr(C)]
pub struct RankState {
    /// Rings when a peer has advanced one of the rank's channels.
    pub doorbell: Doorbell,
    /// Set once the rank has left a failed collective and no longer accesses its peers' buffers.
    pub has_stopped: AtomicBool,
    pub chain: ChainState,
}

#[derive(Clone, Copy)]
pub struct Layout {
    channel_table_offset: usize,
    slots_offset: usize,
    channels_offset: usize,
    channel_len: usize,
    channel_count: usize,
}

impl Layout {
    pub fn new(local_size: usize, slot_len: usize, channel_len: usize) -> Self {
        let channel_count = 2 * local_size * local_size;
        let channel_table_offset = get_rank_state_offset(local_size);
        let channel_table_len = (channel_count + 1) * size_of::<AtomicU32>();
        let slots_offset = (channel_table_offset + channel_table_len).next_multiple_of(4096);
        let channels_offset =
            (slots_offset + 2 * local_size * slot_len).next_multiple_of(get_page_size());
        Self { channel_table_offset, slots_offset, channels_offset, channel_len, channel_count }
    }

    pub fn get_control_len(&self) -> usize {
        self.channels_offset
    }
}

#[inline]
fn get_rank_state_offset(local_rank: usize) -> usize {
    size_of::<Header>() + local_rank * size_of::<CachePadded<RankState>>()
}

pub struct NodeSegment {
    pub control: Segment,
    layout: Layout,
    channels: Vec<OnceCell<Mapping>>,
}

impl NodeSegment {
    pub fn new(control: Segment, layout: Layout) -> Self {
        let channels = (0..layout.channel_count).map(|_| OnceCell::new()).collect();
        Self { control, layout, channels }
    }

    #[inline]
    pub fn get_header(&self) -> &Header {
        // SAFETY: the control area starts with the header, whose fields are all atomic.
        unsafe { self.control.get_ref(0) }
    }

    #[inline]
    pub fn get_rank_state(&self, local_rank: usize) -> &RankState {
        // SAFETY: the layout has a `RankState` at this offset, and its fields are all atomic.
        unsafe { self.control.get_ref(get_rank_state_offset(local_rank)) }
    }

    /// The offset of the first slot in [`Self::control`].
    #[inline]
    pub fn slots_offset(&self) -> usize {
        self.layout.slots_offset
    }

    /// The memory of a channel, which is committed and mapped on first use.
    #[inline]
    pub fn get_channel(&self, channel_index: usize) -> Result<Span<'_>> {
        let mapping =
            self.channels[channel_index].get_or_try_init(|| self.map_channel(channel_index))?;
        // SAFETY: the result borrows `self`, which never unmaps a channel.
        Ok(unsafe { Span::new(MemoryLocation::Host, mapping.address(), mapping.len()) })
    }

    #[cold]
    fn map_channel(&self, channel_index: usize) -> Result<Mapping> {
        let (file, offset) = (self.control.file(), self.assign_file_offset(channel_index));
        file.commit(offset, self.layout.channel_len)?;
        Ok(Mapping::map_shared(file, offset, self.layout.channel_len)?.exclude_from_fork())
    }

    /// The channel table holds each channel's 1-based position in the file, then their count.
    fn assign_file_offset(&self, channel_index: usize) -> usize {
        let layout = self.layout;
        let get_entry = |index: usize| {
            let offset = layout.channel_table_offset + index * size_of::<AtomicU32>();
            // SAFETY: the table holds `channel_count + 1` atomics.
            unsafe { self.control.get_ref::<AtomicU32>(offset) }
        };
        let entry = get_entry(channel_index);
        if entry.load(Relaxed) == 0 {
            let position = get_entry(layout.channel_count).fetch_add(1, Relaxed) + 1;
            // If the peer was first, `position` stays an uncommitted hole in the file.
            let _ = entry.compare_exchange(0, position, Relaxed, Relaxed);
        }
        let stride = layout.channel_len.next_multiple_of(get_page_size());
        layout.channels_offset + (entry.load(Relaxed) as usize - 1) * stride
    }
}
