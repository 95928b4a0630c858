//! Host memory, in regions that peer ranks can map, that CUDA can pin, and that a fork copies.
//!
//! All shared regions of a process are in one file, its *arena*. A peer therefore needs only one
//! descriptor, and identifies an array by its offset.

mod copy_on_write;
mod detach;
mod pageable;
mod snapshot;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

pub use copy_on_write::Lease;
pub use detach::{detach_pages, ensure_attached, retire_region};
pub use pageable::PageableBuffer;

use super::Span;
use super::caching_allocator::CachingAllocator;
use super::pool::Pool;
use crate::Result;
use crate::device::cuda::{CudaDevice, PinnedRange};
use crate::device::{Fence, Gpu};
use crate::os::memory::{HUGE_PAGE, Mapping, SharedFile};
use crate::os::{fork, limits, lock};

/// The start of the arena holds no arrays; the process publishes its state to peers there.
pub const ARENA_HEADER_BYTES: usize = HUGE_PAGE;

static SHARE_BY_DEFAULT: AtomicBool = AtomicBool::new(false);

/// Allocates later arrays in the arena. Until then they are private, which makes `fork` cheap.
pub fn enable_sharing_by_default() {
    SHARE_BY_DEFAULT.store(true, Relaxed);
}

/// Each heap has its own regions, so that detaching a page affects no block of another heap.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HostHeap {
    Private,
    /// Host arrays in the arena.
    Shared,
    /// Emulated device memory, which peers access through the arena.
    EmulatedGpu,
    /// The transports' own buffers in the arena. Its regions are never retired.
    Transport,
    /// Host arrays in the arena that are never pinned.
    Pageable,
    /// Communication buffers in the arena. Each is a region, which is never pinned and in no pool.
    CopyOnWrite,
}

impl HostHeap {
    /// The heaps that have an allocator, in the order of their discriminants.
    pub const ALL: [Self; 5] =
        [Self::Private, Self::Shared, Self::EmulatedGpu, Self::Transport, Self::Pageable];

    pub fn get_default() -> Self {
        if SHARE_BY_DEFAULT.load(Relaxed) { Self::Shared } else { Self::Private }
    }
}

/// This process's arena, on which it holds the liveness lock.
pub fn get_arena_file() -> Result<Arc<SharedFile>> {
    Ok(lock_host_memory().get_or_create_arena()?.file.clone())
}

/// The offset of `span` in this process's arena, if peers may access it there without a [`Lease`].
/// 0 if it is empty.
pub fn get_arena_offset(span: Span) -> Option<usize> {
    if span.is_empty() { Some(0) } else { lock_host_memory().find_arena_offset(span, false) }
}

/// The arena offsets of an input and an output.
pub type ArenaOffsets = [usize; 2];

/// [`get_arena_offset`] of both `spans`, or `None` unless both have one.
pub fn get_arena_offsets(spans: [Span; 2]) -> Option<ArenaOffsets> {
    lock_host_memory().find_arena_offsets(spans, false)
}

fn ensure_available(len: usize) -> Result<()> {
    match limits::get_available_memory() {
        available if len <= available => Ok(()),
        available => Err(error!(OutOfMemory, "the host has only {available} bytes available")),
    }
}

struct Region {
    // Declared first: memory is unpinned before it is unmapped.
    pinned: Option<PinnedRange>,
    mapping: Mapping,
    heap: HostHeap,
    /// The offset in the arena; `None` for private memory.
    offset: Option<usize>,
    is_retired: bool,
    /// One flag for each page, or empty if no page is detached.
    is_page_detached: Vec<bool>,
}

impl Region {
    fn new(mapping: Mapping, heap: HostHeap, offset: Option<usize>) -> Self {
        Self {
            pinned: None,
            mapping,
            heap,
            offset,
            is_retired: false,
            is_page_detached: Vec::new(),
        }
    }
}

struct Arena {
    file: Arc<SharedFile>,
    len: usize,
    /// The offset and length of each retired region that has been unmapped.
    retired_ranges: Vec<(usize, usize)>,
}

impl Arena {
    /// Frees the pages of the retired ranges, which a stalled peer's accesses allocate again.
    fn release_retired_ranges(&self) {
        self.retired_ranges.iter().for_each(|&(offset, len)| self.file.release(offset, len));
    }
}

pub(super) struct HostMemory {
    allocators: [CachingAllocator; HostHeap::ALL.len()],
    copy_on_write: copy_on_write::CopyOnWriteHeap,
    regions: BTreeMap<usize, Region>,
    arena: Option<Arena>,
    /// The regions that have not been registered with CUDA yet.
    unpinned: Vec<usize>,
    /// Above this many free bytes, idle regions are returned to the system.
    max_cached_bytes: usize,
    snapshot: snapshot::Snapshot,
}

pub(super) fn lock_host_memory() -> MutexGuard<'static, HostMemory> {
    static MEMORY: LazyLock<Mutex<HostMemory>> = LazyLock::new(|| {
        fork::register_hook(snapshot::prepare_fork);
        Mutex::new(HostMemory {
            allocators: Default::default(),
            copy_on_write: Default::default(),
            regions: BTreeMap::new(),
            arena: None,
            unpinned: Vec::new(),
            max_cached_bytes: (limits::get_available_memory() / 16).min(1 << 30),
            snapshot: Default::default(),
        })
    });
    lock(&MEMORY)
}

impl HostMemory {
    pub fn get_allocator(&mut self, heap: HostHeap) -> &mut CachingAllocator {
        &mut self.allocators[heap as usize]
    }

    pub fn get_remaining_bytes(&self, address: usize) -> Option<usize> {
        let mut pools = self.allocators.iter().map(|allocator| &allocator.pool);
        pools
            .find_map(|pool| pool.get_remaining_bytes(address))
            .or_else(|| self.copy_on_write.get_remaining_bytes(address))
    }

    #[inline]
    fn find_arena_offset(&mut self, span: Span, is_leased: bool) -> Option<usize> {
        if span.is_empty() {
            return Some(0);
        }
        let (start, region) = self.find_arena_region(span)?;
        let is_accessible =
            !region.is_retired && (is_leased || region.heap != HostHeap::CopyOnWrite);
        Some(region.offset.filter(|_| is_accessible)? + (span.address() - start))
    }

    #[inline]
    fn find_arena_offsets(&mut self, spans: [Span; 2], is_leased: bool) -> Option<ArenaOffsets> {
        let [input, output] = spans;
        let offset = self.find_arena_offset(input, is_leased)?;
        Some([
            offset,
            if output == input { offset } else { self.find_arena_offset(output, is_leased)? },
        ])
    }

    /// The region of the arena that contains the non-empty `span`, and its address.
    #[inline]
    fn find_arena_region(&mut self, span: Span) -> Option<(usize, &mut Region)> {
        let (&start, region) = self.regions.range_mut(..=span.address()).next_back()?;
        let is_inside = span.address() + span.len() <= start + region.mapping.len();
        (is_inside && region.offset.is_some() && !span.is_empty()).then_some((start, region))
    }

    /// Whether `ulimit -f` allows a new shared region for a block of `len` bytes.
    pub fn fits_in_arena(&self, len: usize) -> bool {
        let region_len = Pool::get_segment_len(len);
        self.find_free_offset(region_len) + region_len <= limits::get_file_size_limit()
    }

    /// Allocates `len` bytes in a new region, which [`Self::pin_all`] will pin.
    pub fn grow(&mut self, heap: HostHeap, len: usize) -> Result<usize> {
        self.trim_if_over_limit()?;
        self.add_region(heap, len).inspect(|&address| self.unpinned.push(address))
    }

    /// Maps a new region and allocates `len` bytes in it.
    fn add_region(&mut self, heap: HostHeap, len: usize) -> Result<usize> {
        let region_len = Pool::get_segment_len(len);
        ensure_available(region_len)?;
        let region = match heap {
            HostHeap::Private => Region::new(Mapping::map_private(region_len)?, heap, None),
            _ => self.map_shared(heap, region_len)?,
        };
        let address = region.mapping.address();
        self.regions.insert(address, region);
        self.get_allocator(heap).pool.allocate_in_new_segment(address, len);
        Ok(address)
    }

    /// Maps a free range of the arena, and commits its first `len` bytes.
    fn map_shared(&mut self, heap: HostHeap, len: usize) -> Result<Region> {
        let range_len = len.next_multiple_of(HUGE_PAGE);
        let offset = self.find_free_offset(range_len);
        let arena = self.get_or_create_arena()?;
        arena.release_retired_ranges();
        if arena.len < offset + range_len {
            arena.file.grow_to(offset + range_len)?;
            arena.len = offset + range_len;
        }
        let (file, mapping) = (&arena.file, Mapping::map_shared(&arena.file, offset, len)?);
        // The kernel collapses only ranges that contain a page, and allocates the rest itself.
        let first_pages_result =
            (0..len / HUGE_PAGE).try_for_each(|index| file.commit(offset + index * HUGE_PAGE, 1));
        mapping.collapse_to_huge_pages();
        first_pages_result
            .and_then(|()| file.commit(offset, len))
            .inspect_err(|_| file.release(offset, len))?;
        Ok(Region::new(mapping, heap, Some(offset)))
    }

    /// First fit, so that peers map no more than the arena's peak size.
    fn find_free_offset(&self, len: usize) -> usize {
        let used =
            self.regions.values().filter_map(|region| Some((region.offset?, region.mapping.len())));
        let retired = self.arena.iter().flat_map(|arena| arena.retired_ranges.iter().copied());
        let frozen = self.copy_on_write.list_frozen_ranges();
        let mut offset = ARENA_HEADER_BYTES;
        for (start, used_len) in used.chain(retired).chain(frozen).collect::<BTreeMap<_, _>>() {
            if start - offset >= len {
                break;
            }
            offset = (start + used_len).next_multiple_of(HUGE_PAGE);
        }
        offset
    }

    fn get_or_create_arena(&mut self) -> Result<&mut Arena> {
        let arena = match self.arena.take() {
            Some(arena) => arena,
            None => {
                let file = SharedFile::create()?;
                file.acquire_liveness_lock()?;
                Arena { file: Arc::new(file), len: 0, retired_ranges: Vec::new() }
            }
        };
        Ok(self.arena.insert(arena))
    }

    /// Pins every region, once CUDA is initialized. If pinning fails, copies are only slower.
    pub fn pin_all(&mut self) {
        if self.unpinned.is_empty() || !Gpu::is_any_initialized() {
            return;
        }
        let Some(device) = CudaDevice::list_open().next() else { return };
        for address in self.unpinned.drain(..) {
            let region =
                self.regions.get_mut(&address).expect("`unpinned` lists only mapped regions");
            // SAFETY: the region drops `pinned` before `mapping`.
            let pinned = unsafe { PinnedRange::new(device, address, region.mapping.len()) };
            region.pinned =
                pinned.inspect_err(|cause| log::info!("host memory stays pageable: {cause}")).ok();
        }
    }

    pub fn trim_if_over_limit(&mut self) -> Result<()> {
        self.remove_idle_retired_regions();
        let free_bytes: usize =
            self.allocators.iter().map(|allocator| allocator.pool.free_bytes()).sum();
        // Unpinning waits for the GPU, whose work may in turn wait for this rank's next call.
        if free_bytes > self.max_cached_bytes && Fence::new()?.is_complete()? {
            self.trim();
        }
        Ok(())
    }

    /// Releases every idle region, and the snapshot that is kept for later forks.
    pub fn trim(&mut self) {
        self.snapshot.copies.clear();
        self.evict_idle_buffers(0);
        self.release_frozen_ranges();
        self.remove_idle_retired_regions();
        self.arena.iter().for_each(Arena::release_retired_ranges);
        let idle =
            self.allocators.each_mut().map(|allocator| allocator.pool.remove_idle_segments());
        idle.concat().into_iter().for_each(|address| self.remove_region(address));
        self.unpinned.retain(|address| self.regions.contains_key(address));
    }

    fn remove_idle_retired_regions(&mut self) {
        for heap in [HostHeap::Shared, HostHeap::EmulatedGpu, HostHeap::Pageable] {
            while let Some(address) = self.get_allocator(heap).pool.pop_idle_retired_segment() {
                self.remove_region(address);
            }
        }
    }

    fn remove_region(&mut self, address: usize) {
        let region = self.regions.remove(&address).expect("each segment is a region");
        let (offset, len, is_retired) = (region.offset, region.mapping.len(), region.is_retired);
        drop(region);
        self.release_range(offset, len, is_retired);
    }

    /// Frees the pages of an unmapped range, if it has an `offset` in the arena.
    fn release_range(&mut self, offset: Option<usize>, len: usize, is_retired: bool) {
        if let (Some(offset), Some(arena)) = (offset, &mut self.arena) {
            arena.file.release(offset, len);
            arena.retired_ranges.extend(is_retired.then_some((offset, len)));
        }
    }
}
