//! `lib_nccl_runtime.so`: one process, several GPUs. A failure ends the process.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex};

use hetu_comm::transport::gpu::{CallerStream, Clique};
use hetu_control::{OpDescriptor, OpType};
use hetu_core::device::{Gpu, MemoryLocation, OwnedStream, Stream};
use hetu_core::memory::{Buffer, DType, Span};
use hetu_core::os::library::{Library, find_other_copy};
use hetu_core::os::lock;
use hetu_core::{Error, Result};

use crate::boundary::{Handles, run_or_exit, to_usize, try_mut, try_ref, try_slice, try_slice_mut};

/// Hetu opens this file by its path, which makes a second copy if the Python package has loaded its
/// own. That copy has no state, and forwards each call to the first copy.
macro_rules! forward_to_primary {
    ($function:ident($($argument:ident),*)) => {
        let local_function = $function as unsafe extern "C" fn($(forward_to_primary!(@any $argument)),*);
        // SAFETY: the primary copy exports the same function, with the same safety requirements.
        unsafe {
            if let Some(primary) = find_in_primary_copy(stringify!($function), local_function) {
                return primary($($argument),*);
            }
        }
    };
    (@any $argument:ident) => { _ };
}

/// Looks up the function `name` in the first copy of this library, unless this is that copy.
///
/// # Safety
/// `F` is the function's pointer type.
unsafe fn find_in_primary_copy<F: Copy>(name: &str, _signature: F) -> Option<F> {
    // Hetu's own library of this name lacks `hetu_version`.
    static PRIMARY: LazyLock<Option<&Library>> =
        LazyLock::new(|| find_other_copy("lib_nccl_runtime.so", "hetu_version"));
    // SAFETY: `F` is the function's pointer type, and the library is never closed.
    unsafe { (*PRIMARY)?.get::<F>(name) }.ok().map(|symbol| *symbol)
}

static CLIQUES: Handles<Arc<Clique>> = Handles::new("set of communicators");
static STREAMS: Handles<OwnedStream> = Handles::new("stream");
/// The slots that `update_stream` has filled. Their streams may have been destroyed, and their values reused.
static BORROWED_SLOTS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// # Safety
/// `devices` is null or has `count` elements.
unsafe fn read_gpus(devices: *const i32, count: i32) -> Result<Vec<Gpu>> {
    // SAFETY: `devices` is null or has `count` elements.
    unsafe { try_slice(devices, to_usize(count, "count")?, "devices") }?
        .iter()
        .map(|&device| Gpu::get(device))
        .collect()
}

/// # Safety
/// `slots` is null or writable for `count` pointers during `'a`.
unsafe fn to_slots<'a>(slots: *mut c_void, count: i32, name: &str) -> Result<&'a mut [usize]> {
    // SAFETY: `slots` is null or writable for `count` pointers.
    unsafe { try_slice_mut(slots.cast(), to_usize(count, "count")?, name) }
}

/// Fills `streams`, an array of `cudaStream_t`, with a new stream on each device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn create_streams(streams: *mut c_void, devices: *const i32, count: i32) {
    forward_to_primary!(create_streams(streams, devices, count));
    run_or_exit("create_streams", || {
        // SAFETY: `streams` and `devices` are null or have `count` elements.
        let (slots, gpus) =
            unsafe { (to_slots(streams, count, "streams")?, read_gpus(devices, count)?) };
        for (slot, gpu) in slots.iter_mut().zip(gpus) {
            let stream = OwnedStream::new(gpu)?;
            *slot = stream.raw();
            lock(&BORROWED_SLOTS).remove(&(std::ptr::from_mut(slot) as usize));
            STREAMS.insert(*slot, stream);
        }
        Ok(())
    });
}

/// Stores the `cudaStream_t` at `source` in slot `index` of `streams`, without taking ownership.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn update_stream(index: i32, streams: *mut c_void, source: *const c_void) {
    forward_to_primary!(update_stream(index, streams, source));
    run_or_exit("update_stream", || {
        ensure!(!streams.is_null(), "`streams` is null");
        let slot = streams.cast::<usize>().wrapping_add(to_usize(index, "index")?);
        // SAFETY: `streams` has more than `index` slots, and `source` is null or points to a stream.
        unsafe { *try_mut(slot, "streams")? = *try_ref(source.cast::<usize>(), "source")? };
        lock(&BORROWED_SLOTS).insert(slot as usize);
        Ok(())
    });
}

/// Destroys the streams that `create_streams` created, and sets every slot to the default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_streams(streams: *mut c_void, _devices: *const i32, count: i32) {
    forward_to_primary!(free_streams(streams, _devices, count));
    run_or_exit("free_streams", || {
        // SAFETY: `streams` is null or has `count` slots.
        for slot in unsafe { to_slots(streams, count, "streams") }? {
            let (is_borrowed, raw) = (
                lock(&BORROWED_SLOTS).remove(&(std::ptr::from_mut(slot) as usize)),
                std::mem::take(slot),
            );
            drop((!is_borrowed).then(|| STREAMS.remove(raw)));
        }
        Ok(())
    });
}

/// Waits for the work queued on the streams.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn Synchronize_streams(
    streams: *mut c_void,
    devices: *const i32,
    count: i32,
) {
    forward_to_primary!(Synchronize_streams(streams, devices, count));
    // SAFETY: `streams` and `devices` are null or have `count` elements, and the streams are live.
    run_or_exit("Synchronize_streams", || unsafe {
        let mut streams =
            to_slots(streams, count, "streams")?.iter().zip(read_gpus(devices, count)?);
        streams.try_for_each(|(&raw, gpu)| Stream::from_foreign(gpu, raw)?.synchronize())
    });
}

/// Fills `comms`, an array of pointers, with communicators over the devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn init_NCCL(comms: *mut c_void, devices: *const i32, count: i32) {
    forward_to_primary!(init_NCCL(comms, devices, count));
    run_or_exit("init_NCCL", || {
        // SAFETY: `comms` and `devices` are null or have `count` elements.
        let (slots, gpus) =
            unsafe { (to_slots(comms, count, "comms")?, read_gpus(devices, count)?) };
        let clique = Arc::new(Clique::new(&gpus)?);
        slots.fill(Arc::as_ptr(&clique) as usize);
        CLIQUES.insert(slots[0], clique);
        Ok(())
    });
}

/// Destroys the communicators, unless they are null, and sets them to null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn finish_NCCL(comms: *mut c_void, count: i32) {
    forward_to_primary!(finish_NCCL(comms, count));
    run_or_exit("finish_NCCL", || {
        // SAFETY: `comms` is null or has `count` slots.
        let slots = unsafe { to_slots(comms, count, "comms") }?;
        slots
            .first()
            .filter(|&&handle| handle != 0)
            .map(|&handle| CLIQUES.remove(handle))
            .transpose()?;
        slots.fill(0);
        Ok(())
    });
}

/// Hetu's Python passes an element count whatever the dtype, so `len` is checked against the
/// allocation.
///
/// # Safety
/// `address` is valid for `'a`, for `len` floats unless it lies in a [`Buffer`].
unsafe fn create_float_span<'a>(gpu: Gpu, address: usize, len: usize) -> Result<Span<'a>> {
    let location = MemoryLocation::Gpu(gpu);
    if let Some(byte_count) = Buffer::get_remaining_bytes(location, address) {
        ensure!(
            len <= byte_count / size_of::<f32>(),
            "`size` is {len} floats, but a buffer on {gpu} has {byte_count} bytes"
        );
    }
    // SAFETY: foreign memory holds `len` floats; our own is checked above.
    unsafe { Span::from_elements(location, address, len, size_of::<f32>()) }
}

/// # Safety
/// Each array has `count` elements, each buffer has `len` floats, and the streams are live.
unsafe fn run_collective(
    op_type: OpType,
    buffers: [*const *mut f32; 2],
    len: i32,
    comms: *mut c_void,
    streams: *mut c_void,
    count: i32,
) -> Result<()> {
    // SAFETY: `comms` and `streams` are null or have `count` slots.
    let (comms, streams) =
        unsafe { (to_slots(comms, count, "comms")?, to_slots(streams, count, "streams")?) };
    let (clique, len) = (CLIQUES.get(comms.first().copied().unwrap_or(0))?, to_usize(len, "size")?);
    let size = clique.gpus().len();
    ensure!(comms.len() == size, "`count` is {count}, but init_NCCL was given {size} devices");
    // SAFETY: both arrays of buffers are null or have `count` elements, which equals `size`.
    let (sources, targets) =
        unsafe { (try_slice(buffers[0], size, "send")?, try_slice(buffers[1], size, "recv")?) };
    let (mut buffers, mut callers) = (Vec::new(), Vec::new());
    for (rank, &gpu) in clique.gpus().iter().enumerate() {
        // SAFETY: `data` is null or holds `len` floats on `gpu`, and outlives the queued work.
        let span = |data: *mut f32| unsafe { create_float_span(gpu, data as usize, len) };
        buffers.push([span(sources[rank])?, span(targets[rank])?]);
        // SAFETY: the slot holds a live stream, or 0 for the default stream.
        let stream = unsafe { Stream::from_foreign(gpu, streams[rank]) }?;
        // Hetu may give a stream of another GPU, which copies from this one would not wait for.
        let default_stream = (stream.gpu() != gpu).then(|| Stream::get_default(gpu));
        callers.extend(
            [stream]
                .into_iter()
                .chain(default_stream)
                .map(|stream| CallerStream { stream, rank: Some(rank) }),
        );
    }
    clique.run_collective(
        OpDescriptor::new_non_reducing(op_type, op_type.infer_count(len, len, size), DType::F32)?,
        &buffers,
        &callers,
    )
}

/// Queues the sum of `size` floats from every device's `send` to every device's `recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn NCCL_AllReduce(
    send: *const *mut f32,
    recv: *const *mut f32,
    size: i32,
    comms: *mut c_void,
    streams: *mut c_void,
    count: i32,
) {
    forward_to_primary!(NCCL_AllReduce(send, recv, size, comms, streams, count));
    // SAFETY: each array is null or has `count` elements, and each buffer has `size` floats.
    run_or_exit("NCCL_AllReduce", || unsafe {
        run_collective(OpType::AllReduce, [send, recv], size, comms, streams, count)
    });
}

/// Queues an all-to-all of `size` floats on each device, in `count` equal blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn NCCL_AllToAll(
    send: *const *mut f32,
    recv: *const *mut f32,
    size: i32,
    comms: *mut c_void,
    streams: *mut c_void,
    count: i32,
) {
    forward_to_primary!(NCCL_AllToAll(send, recv, size, comms, streams, count));
    // SAFETY: each array is null or has `count` elements, and each buffer has `size` floats.
    run_or_exit("NCCL_AllToAll", || unsafe {
        run_collective(OpType::AllToAll, [send, recv], size, comms, streams, count)
    });
}

/// Prints each value and a space, then a newline.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn for_each(values: *const i32, count: i32) {
    run_or_exit("for_each", || {
        // SAFETY: `values` is null or has `count` elements.
        let values = unsafe { try_slice(values, to_usize(count, "count")?, "values") }?;
        let line: String = values.iter().map(|value| format!("{value} ")).collect();
        writeln!(std::io::stdout(), "{line}").map_err(|cause| Error::from_io("printing", cause))
    });
}
