//! `libc_runtime_api.so`: arrays, streams and events.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once};

use hetu_control::Launcher;
use hetu_core::Result;
use hetu_core::device::{self, Gpu, OwnedStream, TimingEvent};
use hetu_core::memory::{self, Buffer, DType, Span};
use hetu_core::os;
use hetu_ops::embedding;
use hetu_ops::tensor::{self, Dims, View};

use super::exports::Export;
use super::parameters::*;
use super::types::{DLArray, DLContext, DLEvent, DLStream, DLTypedArray, read_layout};
use crate::boundary::{Handles, try_mut};

/// A struct that C reads, the values that its pointers refer to, and the object that it describes.
struct Exported<Header, Pointees, Object> {
    header: Header,
    pointees: Pointees,
    object: Object,
}

// SAFETY: the header's pointers refer only to the same allocation and the object's memory.
unsafe impl<H, P: Send, O: Send> Send for Exported<H, P, O> {}
// SAFETY: as for `Send`, and the header is not written after it has been exported.
unsafe impl<H, P: Sync, O: Sync> Sync for Exported<H, P, O> {}

type Registry<Header, Pointees, Object> = Handles<Arc<Exported<Header, Pointees, Object>>>;

static ARRAYS: Registry<DLTypedArray, [Dims<i64>; 2], Buffer> = Handles::new("array");
static STREAMS: Handles<(OwnedStream, Arc<StreamHeader>)> = Handles::new("stream");
static EVENTS: Registry<DLEvent, usize, TimingEvent> = Handles::new("event");

/// A stream's struct, and the `cudaStream_t` that it points to.
type StreamHeader = Exported<DLStream, AtomicUsize, ()>;

/// Python's cycle collector can destroy a stream before an executor's finalizer waits for it, so
/// the headers of the last destroyed streams stay valid.
static DESTROYED_STREAMS: Mutex<VecDeque<Arc<StreamHeader>>> = Mutex::new(VecDeque::new());
const MAX_DESTROYED_STREAMS: usize = 4096;

/// Moves `entry` to its final address; `link` then points the header to its pointees.
fn link_header<H, P, O>(
    entry: Exported<H, P, O>,
    link: fn(&mut H, &mut P),
) -> Arc<Exported<H, P, O>> {
    let mut entry = Arc::new(entry);
    let Exported { header, pointees, .. } = Arc::get_mut(&mut entry).expect("it is not shared yet");
    link(header, pointees);
    entry
}

/// Registers an object, and returns its header.
fn export_handle<H, P, O>(
    registry: &Registry<H, P, O>,
    entry: Exported<H, P, O>,
    link: fn(&mut H, &mut P),
) -> *mut H {
    let entry = link_header(entry, link);
    let handle = std::ptr::from_ref(&entry.header).cast_mut();
    registry.insert(handle as usize, entry);
    handle
}

/// Returns the owner of an array's memory, if this library allocated it.
pub(super) fn find_owner(array: *const DLArray) -> Option<Arc<dyn std::any::Any>> {
    ARRAYS.get(array as usize).ok().map(|entry| entry as _)
}

/// Every version gets a `DLTypedArray`, of which the earlier ones access only the start.
///
/// # Safety
/// `out` is null or writable; `shape` and `stride` are null or have `ndim` elements.
unsafe fn allocate_array(
    (shape, stride, ndim): (*const i64, *const i64, i32),
    ctx: DLContext,
    nbits: i32,
    out: *mut *mut DLArray,
) -> Result<()> {
    // SAFETY: `out` is null or writable; `shape` and `stride` are null or have `ndim` elements.
    let (out, (shape, strides)) =
        unsafe { (try_mut(out, "out")?, read_layout(shape, stride, ndim)?) };
    let has_size = |(_, dtype): &(u8, DType)| 8 * dtype.size() as i32 == nbits;
    let Some((dtype_code, dtype)) = (0..).zip(DLTypedArray::DTYPES).find(has_size) else {
        return Err(error!(Invalid, "`nbits` is {nbits}; 8, 16 and 32 are valid"));
    };
    // Scripts allocate arrays before they create a communicator.
    static FIRST_ALLOCATION: Once = Once::new();
    FIRST_ALLOCATION.call_once(|| {
        hetu_ops::register_common_kernels();
        Launcher::detect()
            .iter()
            .filter(|launcher| launcher.get_rank_and_size().1 != Some(1))
            .for_each(|_| memory::host_arena::enable_sharing_by_default())
    });
    let (object, strides) = tensor::allocate_array(ctx.to_location()?, dtype, shape, strides)?;
    let pointees = [shape.into(), strides.iter().map(|&stride| stride as i64).collect()];
    let (data, null) = (object.span().address() as _, std::ptr::null_mut());
    let base = DLArray { data, ctx, ndim, shape: null, stride: null };
    let header = DLTypedArray { base, nbits, dtype: dtype_code };
    let entry = Exported { header, pointees, object };
    *out = export_handle(&ARRAYS, entry, |DLTypedArray { base, .. }, [shape, stride]| {
        (base.shape, base.stride) = (shape.as_mut_ptr(), stride.as_mut_ptr());
    })
    .cast();
    Ok(())
}

fn require_stream(stream: Option<device::Stream>) -> Result<device::Stream> {
    stream.ok_or_else(|| error!(Invalid, "`stream` is null"))
}

/// Copies the bytes of each element, so only the sizes of the dtypes must match.
fn copy_array(from: &View, to: &View, stream: Option<device::Stream>) -> Result<()> {
    let (source_size, size) = (from.element_size(), to.element_size());
    ensure!(source_size == size, "`from` has {source_size}-byte elements, but `to` {size}-byte");
    tensor::copy_elements(&from.clone().reinterpret_as(to.dtype()), to, stream)
}

/// The default stream of the CUDA device that holds both arrays, if one does. CUDA orders its work
/// with that of every stream from `DLStreamCreate`.
fn find_shared_default_stream(from: &View, to: &View) -> Option<device::Stream> {
    let gpu = from.location().gpu().filter(|gpu| gpu.cuda_device().is_some())?;
    (from.location() == to.location()).then(|| device::Stream::get_default(gpu))
}

fn select_bytes<'a>(array: &View<'a>, name: &str, offset: usize, size: usize) -> Result<Span<'a>> {
    let span = array.as_span().ok_or_else(|| error!(Invalid, "`{name}` is not contiguous"))?;
    let len = span.len();
    ensure!(
        offset <= len && size <= len - offset,
        "`{name}_offset` is {offset} and `size` is {size}, but `{name}` has {len} bytes"
    );
    Ok(span.slice(offset, size))
}

pub const EXPORTS: &[Export] = exports! {
    ReturnStatus,
    /// Allocates an array. `stride` may be null for a contiguous one.
    DLArrayAlloc[..6] = |
        shape: *const i64, stride: *const i64, ndim: i32, ctx: DLContext, out: *mut *mut DLArray
    | {
        // SAFETY: `out` is null or writable; `shape` and `stride` are null or have `ndim` elements.
        unsafe { allocate_array((shape, stride, ndim), ctx, 32, out) }
    },
    /// Allocates an array of float32, int16 or int8, according to `nbits`. The caller may then set
    /// another `dtype` of that size. `stride` may be null for a contiguous array.
    DLArrayAlloc[6..] = |
        shape: *const i64, stride: *const i64, ndim: i32, ctx: DLContext, out: *mut *mut DLArray,
        nbits: i32
    | {
        // SAFETY: `out` is null or writable; `shape` and `stride` are null or have `ndim` elements.
        unsafe { allocate_array((shape, stride, ndim), ctx, nbits, out) }
    },
    /// Frees an array. Work that is already queued may still use it.
    DLArrayFree = |array: *mut DLArray| ARRAYS.remove(array as usize).map(drop),
    /// Copies between arrays of equal element count and size, and any strides. With a null stream
    /// it follows earlier work on their GPUs and blocks, except that, like `cudaMemcpy`, it only
    /// queues a copy within one GPU on the default stream.
    DLArrayCopyFromTo = |from: Source, to: Destination, stream: GivenStream| {
        copy_array(from, to, stream.or_else(|| find_shared_default_stream(from, to)))
    },
    /// Copies `size` bytes between contiguous arrays; the offsets are in bytes too. With a null
    /// stream it blocks.
    DLArrayCopyFromToOffset = |
        from: Source, from_offset: usize, to: Destination, to_offset: usize, size: usize,
        stream: GivenStream
    | {
        let source = select_bytes(from, "from", from_offset, size)?;
        memory::copy_span(source, select_bytes(to, "to", to_offset, size)?, stream)
    },
    /// Copies a strided view to a contiguous array on the same device.
    DLGpuArrayLazyCallback = |from: Input, to: Output, stream: Stream| copy_array(from, to, stream),
    /// Creates a blocking stream.
    DLStreamCreate = |device_id: i32, out: *mut *mut DLStream| {
        // SAFETY: `out` is null or writable.
        let out = unsafe { try_mut(out, "out") }?;
        let stream = OwnedStream::new(Gpu::get(device_id)?)?;
        let header = DLStream { device_id, handle: std::ptr::null_mut() };
        let entry = Exported { header, pointees: stream.raw().into(), object: () };
        let entry =
            link_header(entry, |header, raw: &mut AtomicUsize| header.handle = raw.as_ptr().cast());
        *out = std::ptr::from_ref(&entry.header).cast_mut();
        STREAMS.insert(*out as usize, (stream, entry));
        Ok(())
    },
    /// Destroys a stream. Its queued work still runs, and `stream` then names the default stream.
    DLStreamDestroy = |stream: *mut DLStream| {
        let (_stream, entry) = STREAMS.remove(stream as usize)?;
        entry.pointees.store(0, Relaxed);
        let _fork_guard = os::fork::block_fork();
        let mut destroyed = os::lock(&DESTROYED_STREAMS);
        destroyed.push_front(entry);
        destroyed.truncate(MAX_DESTROYED_STREAMS);
        Ok(())
    },
    /// Waits for a stream's queued work.
    DLStreamSync = |stream: GivenStream| require_stream(stream)?.synchronize(),
    DLEventCreate = |device_id: i32, out: *mut *mut DLEvent| {
        // SAFETY: `out` is null or writable.
        let out = unsafe { try_mut(out, "out") }?;
        let object = TimingEvent::new(Gpu::get(device_id)?)?;
        let header = DLEvent { device_id, handle: std::ptr::null_mut() };
        let entry = Exported { header, pointees: object.raw(), object };
        *out = export_handle(&EVENTS, entry, |header, raw| {
            header.handle = std::ptr::from_mut(raw).cast();
        });
        Ok(())
    },
    DLEventDestroy = |event: *mut DLEvent| EVENTS.remove(event as usize).map(drop),
    /// Records the event on the stream.
    DLEventRecord = |stream: GivenStream, event: *mut DLEvent| {
        EVENTS.get(event as usize)?.object.record(require_stream(stream)?)
    },
    /// Waits for an event; returns at once if it was never recorded.
    DLEventSync = |event: *const DLEvent| EVENTS.get(event as usize)?.object.synchronize(),
    /// Waits for two recorded events of one GPU, and writes the time from `start` to `end`.
    DLEventElapsedTime = |start: *const DLEvent, end: *const DLEvent, milliseconds: *mut f32| {
        // SAFETY: `milliseconds` is null or writable.
        let milliseconds = unsafe { try_mut(milliseconds, "milliseconds") }?;
        let (start, end) = (EVENTS.get(start as usize)?, EVENTS.get(end as usize)?);
        *milliseconds = end.object.measure_milliseconds_since(&start.object)?;
        Ok(())
    },
    /// Returns cached device memory to the driver, after the queued work that still uses it.
    clear_chunk = |_void: Void| memory::release_cached_device_memory(),
};

pub const FILL_EXPORTS: &[Export] = exports! {
    Exit,
    /// Sets every element. An array of any 4-byte dtype gets the float32 bits of `value`, and
    /// another gets `value` converted. A failure ends the process.
    DLGpuArraySet = |array: Output, value: f32, stream: Stream| {
        // Hetu initializes a table as float32 in a 32-bit integer array, and then quantizes it.
        let dtype = if array.element_size() == 4 { DType::F32 } else { array.dtype() };
        tensor::fill_converted(&array.clone().reinterpret_as(dtype), value, stream)
    },
    /// `out[inverse[i]] += values[i]` over rows; `inverse` holds float32. A failure ends the process.
    DeduplicateIndexedSlices = |values: Input, inverse: Input, out: Output, stream: Stream| {
        embedding::add_rows(values, inverse, out, stream)
    },
};
