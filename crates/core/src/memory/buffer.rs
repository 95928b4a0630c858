//! Owned memory from the caching allocators.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::Span;
use super::caching_allocator::CachingAllocator;
use super::host_arena::{HostHeap, lock_host_memory};
use super::pool::Pool;
use crate::device::cuda::CudaDevice;
use crate::device::{Capture, Event, Gpu, MemoryLocation, Stream};
use crate::os::lock;
use crate::{ErrorKind, Result};

/// Memory that is not reused until the work queued before its drop has completed, on default
/// streams and on the streams that this library created for callers.
pub struct Buffer {
    span: Span<'static>,
    heap: Heap,
}

impl Buffer {
    pub fn new(location: MemoryLocation, len: usize) -> Result<Self> {
        Self::allocate(location, Heap::for_location(location), len, Reuse::Any)
    }

    /// Host memory that peer ranks can map, even if this process has no peers yet. It is private if
    /// the arena would exceed `ulimit -f`.
    pub fn allocate_shared(len: usize) -> Result<Self> {
        Self::allocate(MemoryLocation::Host, Heap::Host(HostHeap::Shared), len, Reuse::Any)
    }

    /// Host memory for a transport's own data, which stays shared even after a call has failed.
    pub fn allocate_for_transport(len: usize) -> Result<Self> {
        Self::allocate(MemoryLocation::Host, Heap::Host(HostHeap::Transport), len, Reuse::Any)
    }

    fn allocate(
        location: MemoryLocation,
        mut heap: Heap,
        len: usize,
        reuse: Reuse,
    ) -> Result<Self> {
        let address = heap.allocate(len, reuse);
        let address = address.map_err(|cause| {
            cause.add_context(format_args!("allocating {len} bytes on {location}"))
        })?;
        // SAFETY: the buffer owns the block and ties the span to its own lifetime in `span`. The
        // allocator delays reuse until the work queued before the drop has completed.
        Ok(Self { span: unsafe { Span::new(location, address, len) }, heap })
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.span
    }

    /// The number of bytes from `address` to the end of the buffer that contains it, if any.
    pub fn get_remaining_bytes(location: MemoryLocation, address: usize) -> Option<usize> {
        match location.cuda_device() {
            Some(device) => {
                lock(&DEVICE_ALLOCATORS).get(&device)?.pool.get_remaining_bytes(address)
            }
            None => lock_host_memory().get_remaining_bytes(address),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.heap.free(|allocator| allocator.free(self.span.address()));
    }
}

/// Memory for captured work, which can be allocated during a capture. It is reused at once, so it
/// must not be dropped before the graphs that use it.
pub struct GraphBuffer(ManuallyDrop<Buffer>);

impl GraphBuffer {
    pub fn new(gpu: Gpu, len: usize) -> Result<Self> {
        let location = MemoryLocation::Gpu(gpu);
        let buffer = Buffer::allocate(location, Heap::for_location(location), len, Reuse::Free)?;
        Ok(Self(ManuallyDrop::new(buffer)))
    }

    pub fn span(&self) -> Span<'_> {
        self.0.span
    }
}

impl Drop for GraphBuffer {
    fn drop(&mut self) {
        self.0.heap.free(|allocator| allocator.pool.free_block(self.0.span.address()));
    }
}

/// Temporary memory for the work of one stream, which may be a foreign stream. If the stream is in
/// a capture, the graph owns the memory.
pub struct Scratch {
    span: Span<'static>,
    owner: ScratchOwner,
}

enum ScratchOwner {
    Allocator(ManuallyDrop<Buffer>, Option<Stream>),
    Graph(GraphBlock),
}

/// A buffer that a capture retains. Later work on the same stream of that capture can reuse it.
#[derive(Clone)]
struct GraphBlock {
    capture: Weak<Capture>,
    stream: Stream,
    span: Span<'static>,
}

static IDLE_GRAPH_BLOCKS: Mutex<Vec<GraphBlock>> = Mutex::new(Vec::new());

impl Scratch {
    /// Allocates on the GPU of `stream`, or on the host for work that completes before the drop.
    pub fn new(stream: impl Into<Option<Stream>>, len: usize) -> Result<Self> {
        let (location, reuse, stream) = match stream.into() {
            None => (MemoryLocation::Host, Reuse::Any, None),
            Some(stream) => match stream.get_capture()? {
                Some(capture) => return Self::allocate_in_graph(&capture, stream, len),
                None => (MemoryLocation::Gpu(stream.gpu()), Reuse::OnStream(stream), Some(stream)),
            },
        };
        let buffer = Buffer::allocate(location, Heap::for_location(location), len, reuse)?;
        Ok(Self {
            span: buffer.span,
            owner: ScratchOwner::Allocator(ManuallyDrop::new(buffer), stream),
        })
    }

    #[cold]
    fn allocate_in_graph(capture: &Arc<Capture>, stream: Stream, len: usize) -> Result<Self> {
        let mut idle_blocks = lock(&IDLE_GRAPH_BLOCKS);
        idle_blocks.retain(|block| block.capture.strong_count() > 0);
        let is_reusable = |block: &GraphBlock| {
            (block.capture.as_ptr(), block.stream) == (Arc::as_ptr(capture), stream)
                && (len..=len.saturating_mul(2)).contains(&block.span.len())
        };
        let block = match idle_blocks.iter().position(is_reusable) {
            Some(index) => idle_blocks.swap_remove(index),
            None => {
                let buffer = GraphBuffer::new(stream.gpu(), len)?;
                let span = buffer.0.span;
                capture.retain(buffer);
                GraphBlock { capture: Arc::downgrade(capture), stream, span }
            }
        };
        Ok(Self { span: block.span.slice(0, len), owner: ScratchOwner::Graph(block) })
    }

    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.span
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let (buffer, stream) = match &self.owner {
            ScratchOwner::Allocator(buffer, stream) => (buffer, *stream),
            ScratchOwner::Graph(block) => return lock(&IDLE_GRAPH_BLOCKS).push(block.clone()),
        };
        let address = buffer.span.address();
        let last_use = stream.map(|stream| (stream, Event::record_new(stream)));
        buffer.heap.free(|allocator| match last_use {
            None => allocator.pool.free_block(address),
            Some((stream, Ok(event))) => allocator.free_after(address, stream, event),
            // After a GPU error, free it as a `Buffer`.
            Some((_, Err(_))) => allocator.free(address),
        });
    }
}

/// Which cached blocks an allocation may take.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    /// Only those known to be free, which needs no query of a stream or an event.
    Free,
    /// Also those whose work has completed.
    Any,
    /// Also those that only this stream has used.
    OnStream(Stream),
}

impl Reuse {
    fn try_allocate(self, allocator: &mut CachingAllocator, len: usize) -> Result<Option<usize>> {
        match self {
            Self::Free => Ok(allocator.pool.allocate_block(len)),
            Self::Any => allocator.try_allocate(len, None),
            Self::OnStream(stream) => allocator.try_allocate(len, Some(stream)),
        }
    }
}

#[derive(Clone, Copy)]
enum Heap {
    Host(HostHeap),
    Device(CudaDevice),
}

static DEVICE_ALLOCATORS: LazyLock<Mutex<HashMap<CudaDevice, CachingAllocator>>> =
    LazyLock::new(Mutex::default);

/// Waits for the work that uses freed device memory, and returns the idle segments to the driver.
pub fn release_cached_device_memory() -> Result<()> {
    let devices: Vec<_> = lock(&DEVICE_ALLOCATORS).keys().copied().collect();
    devices.into_iter().try_for_each(|device| Heap::Device(device).release_cached_memory())
}

impl Heap {
    fn for_location(location: MemoryLocation) -> Self {
        match (location, location.cuda_device()) {
            (_, Some(device)) => Self::Device(device),
            (MemoryLocation::Gpu(_), None) => Self::Host(HostHeap::EmulatedGpu),
            (MemoryLocation::Host, None) => Self::Host(HostHeap::get_default()),
        }
    }

    /// Returns the block's address. Sets `self` to the heap that it was allocated from.
    fn allocate(&mut self, len: usize, reuse: Reuse) -> Result<usize> {
        if len > isize::MAX as usize {
            return Err(error!(OutOfMemory, "size {len} exceeds isize::MAX"));
        }
        match self.allocate_or_grow(len, reuse) {
            Err(error) if error.kind == ErrorKind::OutOfMemory && reuse != Reuse::Free => {
                self.release_cached_memory()?;
                self.allocate_or_grow(len, reuse)
            }
            result => result,
        }
    }

    fn allocate_or_grow(&mut self, len: usize, reuse: Reuse) -> Result<usize> {
        match self {
            Self::Host(heap) => {
                let mut memory = lock_host_memory();
                let mut cached = reuse.try_allocate(memory.get_allocator(*heap), len)?;
                // The transports stage a private array, so it can replace a shared one.
                if cached.is_none() && *heap == HostHeap::Shared && !memory.fits_in_arena(len) {
                    *heap = HostHeap::Private;
                    cached = reuse.try_allocate(memory.get_allocator(*heap), len)?;
                }
                let address = cached.map_or_else(|| memory.grow(*heap, len), Ok)?;
                memory.pin_all();
                Ok(address)
            }
            Self::Device(device) => with_device_allocator(*device, |allocator| {
                match reuse.try_allocate(allocator, len)? {
                    Some(address) => Ok(address),
                    None => {
                        let segment = device.allocate(Pool::get_segment_len(len))?;
                        allocator.pool.allocate_in_new_segment(segment, len);
                        Ok(segment)
                    }
                }
            }),
        }
    }

    /// Waits for the work that uses freed blocks, and returns all idle segments to the system.
    fn release_cached_memory(self) -> Result<()> {
        let heaps = match self {
            Self::Host(_) => HostHeap::ALL.map(Self::Host).to_vec(),
            Self::Device(_) => vec![self],
        };
        for heap in heaps {
            // Wait without the lock: the work may depend on a thread that allocates.
            let fences = heap.with_allocator(|allocator| {
                allocator.reclaim_blocks().map(|()| allocator.list_fences())
            })?;
            fences.iter().try_for_each(|fence| fence.wait())?;
            heap.with_allocator(CachingAllocator::reclaim_blocks)?;
        }
        match self {
            Self::Host(_) => lock_host_memory().trim(),
            Self::Device(device) => {
                for segment in
                    with_device_allocator(device, |allocator| allocator.pool.remove_idle_segments())
                {
                    // SAFETY: the pool has removed the segment, and all work on it has completed.
                    unsafe { device.free(segment) }?;
                }
            }
        }
        Ok(())
    }

    fn with_allocator<T>(self, operation: impl FnOnce(&mut CachingAllocator) -> T) -> T {
        match self {
            Self::Host(heap) => operation(lock_host_memory().get_allocator(heap)),
            Self::Device(device) => with_device_allocator(device, operation),
        }
    }

    fn free(self, free_block: impl FnOnce(&mut CachingAllocator)) {
        match self {
            Self::Host(heap) => {
                let mut memory = lock_host_memory();
                free_block(memory.get_allocator(heap));
                // The next call that uses the GPU reports its error.
                let _ = memory.trim_if_over_limit();
            }
            // A forked child inherits the handles, but not the CUDA context.
            Self::Device(_) if !Gpu::is_any_initialized() => {}
            Self::Device(device) => with_device_allocator(device, free_block),
        }
    }
}

fn with_device_allocator<T>(
    device: CudaDevice,
    operation: impl FnOnce(&mut CachingAllocator) -> T,
) -> T {
    operation(lock(&DEVICE_ALLOCATORS).entry(device).or_default())
}

#[test]
fn captured_scratch_is_reused_within_its_graph_and_freed_after_it() {
    use crate::device::{Graph, OwnedStream};
    const LEN: usize = 5_000_001;
    let (gpu, location) = (Gpu::emulated(0), MemoryLocation::Gpu(Gpu::emulated(0)));
    let stream = OwnedStream::new(gpu).unwrap();
    let get_scratch_address = || Scratch::new(*stream, LEN).unwrap().span().address();
    Graph::begin_capture(*stream).unwrap();
    let address = get_scratch_address();
    assert_eq!(get_scratch_address(), address);
    let graph = Graph::end_capture(*stream).unwrap();
    assert_ne!(get_scratch_address(), address);
    let is_allocated = || Buffer::get_remaining_bytes(location, address) == Some(LEN);
    assert!(is_allocated());
    drop(graph);
    assert!(!is_allocated());
}
