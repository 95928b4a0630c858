//! Communication buffers, which a fork does not copy and yet isolates like private memory.
//!
//! Each buffer has its own region. A fork *freezes* the region's range of the arena: parent and
//! child both map it privately, so the kernel copies a page when either writes to it. The next
//! collective on the whole buffer moves it to a new shared range, at the same address. A frozen
//! range is released when no process maps it any more.
//!
//! Peers access a buffer only under a [`Lease`]. A fork cannot freeze a leased or retired buffer,
//! which peers may be writing to, and so copies it to the snapshot.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{ArenaOffsets, HostHeap, HostMemory, ensure_available, lock_host_memory};
use crate::Result;
use crate::memory::Span;
use crate::os::fork_token::ForkToken;
use crate::os::memory::{Mapping, get_page_size};

#[derive(Default)]
pub(super) struct CopyOnWriteHeap {
    /// The live buffers, by address.
    buffers: BTreeMap<usize, BufferState>,
    /// The capacity and address of each shared region that is cached for reuse.
    idle_regions: Vec<(usize, usize)>,
    freed_capacities: BTreeSet<usize>,
    frozen_ranges: Vec<FrozenRange>,
}

struct BufferState {
    len: usize,
    /// A collective on this many leading bytes has exclusive access to the padding after them too.
    unpadded_len: usize,
    /// Whether a buffer of this capacity had been freed before. Only then is the region cached, so
    /// that a program that allocates in each step reuses memory and any other returns it.
    is_recurring: bool,
    /// Each lease holds a clone.
    lease_counter: Arc<()>,
}

struct FrozenRange {
    offset: usize,
    len: usize,
    /// The address of the buffer that maps the range in this process, if any.
    buffer_address: Option<usize>,
    /// A token for each child that has inherited a mapping of the range.
    tokens: Vec<Arc<ForkToken>>,
}

impl BufferState {
    fn is_leased(&self) -> bool {
        Arc::strong_count(&self.lease_counter) > 1
    }
}

/// Lets peers access the input and the output of one collective until it drops.
pub struct Lease {
    /// The arena offsets of both spans, if peers may access both there. 0 for an empty span.
    pub offsets: Option<ArenaOffsets>,
    _counters: [Option<Arc<()>>; 2],
}

impl Lease {
    /// No other thread may write to `spans` during this call.
    #[inline]
    pub fn new(spans: [Span; 2]) -> Self {
        let mut memory = lock_host_memory();
        let counters = match memory.copy_on_write.buffers.is_empty() {
            true => [None, None],
            false => memory.lease_buffers(spans),
        };
        Self { offsets: memory.find_arena_offsets(spans, true), _counters: counters }
    }
}

fn get_capacity(len: usize) -> usize {
    len.max(1).next_multiple_of(get_page_size())
}

impl CopyOnWriteHeap {
    /// The live buffer that contains `address`, and the number of bytes from there to its end.
    fn find_buffer(&self, address: usize) -> Option<(&BufferState, usize)> {
        let (&start, buffer) = self.buffers.range(..=address).next_back()?;
        (address < start + buffer.len).then(|| (buffer, start + buffer.len - address))
    }

    pub fn get_remaining_bytes(&self, address: usize) -> Option<usize> {
        self.find_buffer(address).map(|(_, byte_count)| byte_count)
    }

    /// The offset and length of each frozen range.
    pub fn list_frozen_ranges(&self) -> impl Iterator<Item = (usize, usize)> {
        self.frozen_ranges.iter().map(|range| (range.offset, range.len))
    }

    /// Closes the parent's tokens in a forked child, which has no leases and no arena.
    pub fn reset_after_fork(&mut self) {
        self.frozen_ranges.clear();
        self.buffers.values_mut().for_each(|buffer| buffer.lease_counter = Arc::default());
    }
}

impl HostMemory {
    pub(super) fn allocate_copy_on_write(
        &mut self,
        len: usize,
        unpadded_len: usize,
    ) -> Result<usize> {
        self.release_frozen_ranges();
        let (capacity, heap) = (get_capacity(len), &mut self.copy_on_write);
        let is_recurring = heap.freed_capacities.contains(&capacity);
        let address = match heap.idle_regions.iter().rposition(|idle| idle.0 == capacity) {
            Some(index) => heap.idle_regions.remove(index).1,
            None => {
                ensure_available(capacity)?;
                let region = self.map_shared(HostHeap::CopyOnWrite, capacity)?;
                let address = region.mapping.address();
                self.regions.insert(address, region);
                address
            }
        };
        let buffer = BufferState { len, unpadded_len, is_recurring, lease_counter: Arc::default() };
        self.copy_on_write.buffers.insert(address, buffer);
        Ok(address)
    }

    pub(super) fn free_copy_on_write(&mut self, address: usize) {
        let (heap, region) = (&mut self.copy_on_write, &self.regions[&address]);
        let buffer = heap.buffers.remove(&address).expect("`address` is a live buffer");
        let capacity = get_capacity(buffer.len);
        heap.freed_capacities.insert(capacity);
        if buffer.is_recurring && region.offset.is_some() && !region.is_retired {
            heap.idle_regions.push((capacity, address));
            self.evict_idle_buffers(self.max_cached_bytes);
        } else {
            self.remove_region(address);
        }
        self.leave_frozen_range(address);
    }

    /// Releases the least recently used idle regions, until at most `max_bytes` remain.
    pub(super) fn evict_idle_buffers(&mut self, max_bytes: usize) {
        while self.copy_on_write.idle_regions.iter().map(|idle| idle.0).sum::<usize>() > max_bytes {
            let (_, address) = self.copy_on_write.idle_regions.remove(0);
            self.remove_region(address);
        }
    }

    #[inline(never)]
    fn lease_buffers(&mut self, spans: [Span; 2]) -> [Option<Arc<()>>; 2] {
        for span in spans {
            let Some(buffer) = self.copy_on_write.buffers.get(&span.address()) else { continue };
            let region = &self.regions[&span.address()];
            // Another thread may be writing to a part of the buffer that `span` does not cover.
            if (region.offset.is_none() || region.is_retired)
                && span.len() >= buffer.unpadded_len
                && !buffer.is_leased()
                && let Err(cause) = self.move_to_shared_range(span.address(), buffer.len)
            {
                log::info!("a communication buffer stays in private memory: {cause}");
            }
            self.release_frozen_ranges();
        }
        spans.map(|span| {
            let (buffer, _) = self.copy_on_write.find_buffer(span.address())?;
            Some(buffer.lease_counter.clone())
        })
    }

    fn move_to_shared_range(&mut self, address: usize, len: usize) -> Result<()> {
        ensure_available(len)?;
        let target = self.map_shared(HostHeap::CopyOnWrite, get_capacity(len))?;
        let (target_offset, region_len) = (target.offset, target.mapping.len());
        // SAFETY: both regions are mapped for `len` bytes, and are distinct.
        unsafe {
            std::ptr::copy_nonoverlapping(address as *const u8, target.mapping.address() as _, len)
        };
        let region = self.regions.get_mut(&address).expect("each buffer is a region");
        if let Err(cause) = target.mapping.replace(&region.mapping) {
            self.release_range(target_offset, region_len, false);
            return Err(cause);
        }
        let previous_offset = std::mem::replace(&mut region.offset, target_offset);
        let was_retired = std::mem::take(&mut region.is_retired);
        region.is_page_detached.clear();
        self.release_range(previous_offset, region_len, was_retired);
        self.leave_frozen_range(address);
        Ok(())
    }

    /// Records that this process no longer maps the frozen range of the buffer at `address`.
    fn leave_frozen_range(&mut self, address: usize) {
        for range in &mut self.copy_on_write.frozen_ranges {
            range.buffer_address.take_if(|buffer_address| *buffer_address == address);
        }
        self.release_frozen_ranges();
    }

    /// Releases the frozen ranges that no process maps.
    pub(super) fn release_frozen_ranges(&mut self) {
        let Some(arena) = &self.arena else { return };
        self.copy_on_write.frozen_ranges.retain_mut(|range| {
            // One held token keeps the range, so the others need no system call.
            while range.buffer_address.is_none() {
                match range.tokens.last() {
                    Some(token) if token.is_held() => break,
                    Some(_) => drop(range.tokens.pop()),
                    None => {
                        arena.file.release(range.offset, range.len);
                        return false;
                    }
                }
            }
            true
        });
    }

    /// Freezes the buffers before a fork. Returns the token's mapping for the child to keep, if
    /// one is needed, and the buffers that the snapshot must copy instead, as address and length.
    pub(super) fn freeze_buffers(&mut self) -> (Option<Mapping>, BTreeMap<usize, usize>) {
        self.release_frozen_ranges();
        let heap = &mut self.copy_on_write;
        let mut copied_buffers: BTreeMap<_, _> =
            heap.buffers.iter().map(|(&address, buffer)| (address, buffer.len)).collect();
        let Some(arena) = &self.arena else { return (None, BTreeMap::new()) };
        let Some(Ok((token, token_mapping))) = (!heap.buffers.is_empty()).then(ForkToken::create)
        else {
            return (None, copied_buffers);
        };
        copied_buffers.retain(|&address, _| {
            let region = self.regions.get_mut(&address).expect("each buffer is a region");
            let (Some(offset), len) = (region.offset, region.mapping.len()) else { return false };
            let is_frozen = !region.is_retired
                && !heap.buffers[&address].is_leased()
                && Mapping::map_copy_on_write(&arena.file, offset, len)
                    .and_then(|mapping| mapping.replace(&region.mapping))
                    .is_ok();
            if is_frozen {
                region.offset = None;
                let buffer_address = Some(address);
                heap.frozen_ranges.push(FrozenRange {
                    offset,
                    len,
                    buffer_address,
                    tokens: vec![],
                });
            }
            !is_frozen
        });
        let token = Arc::new(token);
        for range in &mut heap.frozen_ranges {
            range.tokens.retain(|token| token.is_held());
            range.tokens.extend(range.buffer_address.map(|_| token.clone()));
        }
        (Some(token_mapping), copied_buffers)
    }
}
