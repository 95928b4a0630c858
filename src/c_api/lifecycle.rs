//! Querying, synchronizing, aborting and destroying communicators.

use std::ffi::{c_char, c_void};

use ::hetu_comm::FailureCallback;
use hetu_core::device::Gpu;

use super::communicators::{COMMUNICATORS, get_communicator, hetu_comm};
use super::rendezvous::{decode_string, decode_timeouts};
use super::status::{catch_status, to_c_string, to_status};
use super::types::*;

/// Waits for this rank's queued work and frees the communicator, even if it has failed. It returns
/// a failure that no call has returned yet. Null is ignored. No other call on it may be in
/// progress: see `hetu_comm_interrupt`.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_comm_destroy(comm: *mut hetu_comm) -> hetu_status {
    catch_status(|| {
        if comm.is_null() { Ok(()) } else { COMMUNICATORS.remove(comm as usize)?.0.destroy() }
    })
}

/// The part of `hetu_comm_destroy` that waits and returns a failure. It keeps the handle valid, so
/// that `hetu_comm_abort` in another thread can end the wait. Later communication fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_finalize(comm: *const hetu_comm) -> hetu_status {
    catch_status(|| {
        COMMUNICATORS.ensure_live(comm as usize)?;
        // SAFETY: `comm` is live.
        unsafe { get_communicator(comm) }?.clone().destroy()
    })
}

/// `hetu_comm_destroy` for destructors and finalizers, which cannot report a failure. It prints the
/// failure instead, and makes the process's exit status non-zero.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_comm_release(comm: *mut hetu_comm) -> hetu_status {
    catch_status(|| {
        if comm.is_null() {
            return Ok(());
        }
        let comm = COMMUNICATORS.remove(comm as usize)?.0;
        comm.close_and_report_error();
        comm.destroy()
    })
}

/// Makes calls that wait for other ranks, and all later ones, return `HETU_INTERRUPTED`, so that the
/// communicator can be destroyed. Any thread may call it. If `reason` is not null, ranks that wait
/// for this one fail immediately, with the message "rank <r> <reason>".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_interrupt(
    comm: *const hetu_comm,
    reason: *const c_char,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `comm` is null or live, and `reason` is null or a C string.
        let (comm, reason) = unsafe { (get_communicator(comm)?, decode_string(reason)) };
        comm.interrupt(reason.map(Into::into));
        Ok(())
    })
}

/// Fails the communicator on all its ranks, without waiting for them. Their waiting and later calls
/// return `HETU_PEER_FAILED`, with a message that names this rank and `reason`, which may be null.
/// Queued GPU work fails likewise. Any thread may call it, also during other calls, except
/// `hetu_comm_destroy`. The communicator must still be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_abort(
    comm: *const hetu_comm,
    reason: *const c_char,
) -> hetu_status {
    catch_status(|| {
        COMMUNICATORS.ensure_live(comm as usize)?;
        // SAFETY: `comm` is live, and `reason` is null or a C string.
        let (comm, reason) = unsafe { (get_communicator(comm)?, decode_string(reason)) };
        comm.group().abort_by_request(reason.as_deref())
    })
}

/// Replaces this rank's `timeout` of `hetu_comm_config`, also for the waits in progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_set_timeout(
    comm: *const hetu_comm,
    timeout: f64,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `comm` is null or live.
        let comm = unsafe { get_communicator(comm) }?;
        decode_timeouts(timeout).map(|timeouts| comm.group().set_timeouts(timeouts))
    })
}

/// Sets a callback that runs once, on any thread, if queued GPU work fails. The streams that wait
/// for that work are released only after it returns. It must not call this library.
/// Null removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_set_failure_callback(
    comm: *const hetu_comm,
    callback: Option<
        unsafe extern "C" fn(context: *mut c_void, status: hetu_status, message: *const c_char),
    >,
    context: *mut c_void,
) -> hetu_status {
    let context = context as usize;
    let callback = callback.map(|callback| -> FailureCallback {
        // SAFETY: the caller keeps `context` valid for the communicator's lifetime.
        Box::new(move |error| unsafe {
            callback(context as _, to_status(error.kind), to_c_string(error).as_ptr())
        })
    });
    catch_status(|| {
        // SAFETY: `comm` is null or live.
        unsafe { get_communicator(comm) }.map(|comm| comm.set_failure_callback(callback))
    })
}

/// Stores this rank, the number of ranks, and the GPU or `HETU_HOST`. Null outputs are skipped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_info(
    comm: *const hetu_comm,
    rank: *mut i32,
    size: *mut i32,
    device: *mut i32,
) -> hetu_status {
    catch_status(|| {
        COMMUNICATORS.ensure_live(comm as usize)?;
        // SAFETY: `comm` is live, and the other pointers are null or writable.
        let (comm, outputs) =
            unsafe { (get_communicator(comm)?, [rank.as_mut(), size.as_mut(), device.as_mut()]) };
        let values =
            [comm.rank() as i32, comm.size() as i32, comm.gpu().map_or(HETU_HOST, Gpu::index)];
        for (output, value) in outputs.into_iter().zip(values) {
            if let Some(output) = output {
                *output = value;
            }
        }
        Ok(())
    })
}

/// Waits for the GPU work that this rank has queued, and reports any failure so far. A failure
/// releases the streams, so results are valid only after this or a later call succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_comm_synchronize(comm: *const hetu_comm) -> hetu_status {
    // SAFETY: `comm` is null or live.
    catch_status(|| unsafe { get_communicator(comm) }?.synchronize())
}
