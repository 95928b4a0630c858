//! Errors, memory, devices and events.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use hetu_core::device::{Event, Gpu, MemoryLocation, cuda};
use hetu_core::memory::Buffer;
use hetu_core::memory::host_arena::PageableBuffer;

use super::arguments::{ExecutionContext, decode_device};
use super::status::{catch_status, get_last_error};
use super::types::*;
use crate::boundary::{Handles, try_mut};

static BUFFERS: Handles<Box<dyn Send>> = Handles::new("allocation");
static EVENTS: Handles<Arc<Event>> = Handles::new("event");

/// Returns the library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn hetu_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Returns the message of this thread's latest failure. It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_last_error() -> *const c_char {
    get_last_error()
}

/// Allocates host memory that ranks on this host read and write in place, with no copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_malloc(bytes: usize, out: *mut *mut c_void) -> hetu_status {
    // SAFETY: `out` is null or writable.
    unsafe { hetu_device_malloc(HETU_HOST, bytes, out) }
}

/// As `hetu_malloc`, but on `device`. Free the memory only after the work on it has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_device_malloc(
    device: i32,
    bytes: usize,
    out: *mut *mut c_void,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `out` is null or writable.
        let out = unsafe { try_mut(out, "out") }?;
        let buffer = match decode_device(device)? {
            Some(gpu) => Buffer::new(MemoryLocation::Gpu(gpu), bytes),
            None => Buffer::allocate_shared(bytes),
        }?;
        *out = buffer.span().address() as _;
        BUFFERS.insert(*out as usize, Box::new(buffer));
        Ok(())
    })
}

/// As `hetu_malloc`, for a framework's allocator: the memory is never pinned, and the call never
/// waits for a GPU. The result is aligned to 256 bytes. It fails if the memory cannot be shared,
/// or if `bytes` exceeds half of the available memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_malloc_pageable(bytes: usize, out: *mut *mut c_void) -> hetu_status {
    catch_status(|| {
        // SAFETY: `out` is null or writable.
        export_buffer(unsafe { try_mut(out, "out") }?, PageableBuffer::new(bytes)?);
        Ok(())
    })
}

/// Allocates a pageable communication buffer, which `fork` does not copy: as with `malloc`, each
/// process copies the pages that it writes. Collectives access it in place, after a fork from the
/// first one on the whole buffer. That one may omit the last `padding` of the `bytes`, which must
/// not be written meanwhile. Messages, lists and uneven all-to-alls are staged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_malloc_copy_on_write(
    bytes: usize,
    padding: usize,
    out: *mut *mut c_void,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `out` is null or writable.
        let out = unsafe { try_mut(out, "out") }?;
        export_buffer(out, PageableBuffer::new_copy_on_write(bytes, padding)?);
        Ok(())
    })
}

fn export_buffer(out: &mut *mut c_void, buffer: PageableBuffer) {
    *out = buffer.address() as _;
    BUFFERS.insert(*out as usize, Box::new(buffer));
}

/// Returns the bytes from `memory` to the end of the library's host allocation that contains it,
/// or 0 if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_allocation_size(memory: *const c_void) -> usize {
    Buffer::get_remaining_bytes(MemoryLocation::Host, memory as usize).unwrap_or(0)
}

/// Frees the result of `hetu_malloc` or one of its variants; null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_free(memory: *mut c_void) -> hetu_status {
    catch_status(
        || if memory.is_null() { Ok(()) } else { BUFFERS.remove(memory as usize).map(drop) },
    )
}

/// Stores this thread's current GPU, or `HETU_HOST` if it has none. It does not initialize CUDA.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_current_device(device: *mut i32) -> hetu_status {
    catch_status(|| {
        // SAFETY: `device` is null or writable.
        *unsafe { try_mut(device, "device") }? = Gpu::get_current()?.map_or(HETU_HOST, Gpu::index);
        Ok(())
    })
}

/// Stores the first GPU that `HETU_GPUS` maps to `cuda_index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_device_of_cuda(cuda_index: i32, device: *mut i32) -> hetu_status {
    catch_status(|| {
        // SAFETY: `device` is null or writable.
        *unsafe { try_mut(device, "device") }? = Gpu::from_cuda_ordinal(cuda_index)?.index();
        Ok(())
    })
}

/// Sets a callback that long waits call every 50 ms; a result other than 0 fails the wait. It runs
/// on the waiting thread, or on a library thread for stalled GPU work, and must not make a
/// communication call. Null removes it.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_set_interrupt_check(check: Option<extern "C" fn() -> i32>) {
    hetu_control::set_interrupt_check(check);
}

/// Records a new event after the work queued at `place`, which must be a GPU. A binding uses it
/// to detect when the buffers of a queued call may be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_event_record(
    place: hetu_place,
    out: *mut *mut c_void,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `out` is null or writable, and the stream is null or live on that GPU.
        let (out, context) = unsafe { (try_mut(out, "out")?, ExecutionContext::new(place)?) };
        let event = Arc::new(Event::record_new(context.require_stream()?)?);
        *out = Arc::as_ptr(&event) as _;
        EVENTS.insert(*out as usize, event);
        Ok(())
    })
}

/// Stores 1 if the work before `event` has completed, and otherwise 0. It does not invalidate a
/// graph capture on any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_event_query(
    event: *mut c_void,
    is_complete: *mut i32,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `is_complete` is null or writable.
        let is_complete = unsafe { try_mut(is_complete, "is_complete") }?;
        let event = EVENTS.get(event as usize)?;
        ensure!(Gpu::is_any_initialized(), "a forked process cannot query its parent's event");
        let _capture_mode = (event.raw() != 0).then(cuda::RelaxedCaptureMode::enter);
        *is_complete = event.is_complete()?.into();
        Ok(())
    })
}

/// Frees an event of `hetu_event_record`.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_event_destroy(event: *mut c_void) -> hetu_status {
    catch_status(|| EVENTS.remove(event as usize).map(drop))
}
