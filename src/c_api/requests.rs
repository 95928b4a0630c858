//! Requests: the non-blocking form of any call.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};
use std::sync::Arc;
use std::time::Duration;

use ::hetu_comm::Request;
use ::hetu_comm::call_group::current;
use hetu_core::Result;

use super::status::{catch_status, to_c_string, to_status};
use super::types::*;
use crate::boundary::{Handles, try_mut};

/// Calls that have started and may not have completed. Any thread may use it.
pub struct hetu_request(());

static REQUESTS: Handles<Arc<Request>> = Handles::new("request");

pub(super) fn export_request(request: Arc<Request>) -> *mut hetu_request {
    let handle = Arc::as_ptr(&request) as *mut hetu_request;
    REQUESTS.insert(handle as usize, request);
    handle
}

/// Ends the outermost group like `hetu_group_end`, but only starts its calls. They complete while
/// the caller continues, and their buffers must stay allocated and unused until they have.
///
/// Calls on a GPU follow the work now queued on their streams, but later work does not wait for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_group_end_async(out: *mut *mut hetu_request) -> hetu_status {
    catch_status(|| {
        // SAFETY: `out` is null or writable.
        let out = unsafe { try_mut(out, "out") }.inspect_err(|_| current::cancel_group())?;
        *out = export_request(current::end_group_async()?);
        Ok(())
    })
}

/// Blocks until the request has completed, also on a GPU, and returns the status of its calls.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_request_wait(request: *mut hetu_request) -> hetu_status {
    catch_status(|| REQUESTS.get(request as usize)?.wait(Duration::MAX).map(drop))
}

/// Waits for at most `timeout_seconds`, which may be 0, and stores 1 if the request has completed
/// and otherwise 0. It returns the status of a completed request, and otherwise `HETU_OK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_request_test(
    request: *mut hetu_request,
    timeout_seconds: f64,
    is_complete: *mut i32,
) -> hetu_status {
    catch_status(|| {
        // SAFETY: `is_complete` is null or writable.
        let is_complete = unsafe { try_mut(is_complete, "is_complete") }?;
        ensure!(
            timeout_seconds >= 0.0,
            "the timeout is {timeout_seconds} s; it must be at least 0"
        );
        let timeout = Duration::try_from_secs_f64(timeout_seconds).unwrap_or(Duration::MAX);
        let result = REQUESTS.get(request as usize)?.wait(timeout);
        *is_complete = (!matches!(result, Ok(false))).into();
        result.map(drop)
    })
}

/// Makes later work on `stream`, a `cudaStream_t` of the request's GPU, wait for the request. It
/// blocks only until the calls are queued, or if they are on the host, until they have completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_request_wait_stream(
    request: *mut hetu_request,
    stream: *mut c_void,
) -> hetu_status {
    // SAFETY: `stream` is null or live on the request's GPU.
    catch_status(|| unsafe { REQUESTS.get(request as usize)?.queue_wait(stream as usize) })
}

/// Adds a callback that runs once, on any thread, before a wait for the request returns; or now, if
/// the request has completed. `message` is empty on success. The callback must not block, and may
/// call only `hetu_request_destroy` and `hetu_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_request_add_callback(
    request: *mut hetu_request,
    callback: Option<
        unsafe extern "C" fn(context: *mut c_void, status: hetu_status, message: *const c_char),
    >,
    context: *mut c_void,
) -> hetu_status {
    catch_status(|| {
        let callback = callback.ok_or_else(|| error!(Invalid, "`callback` is null"))?;
        let context = context as usize;
        REQUESTS.get(request as usize)?.add_callback(Box::new(move |result: &Result<()>| {
            let error = result.as_ref().err();
            let status = error.map_or(HETU_OK, |error| to_status(error.kind));
            let message = error.map(to_c_string).unwrap_or_default();
            // SAFETY: the caller keeps `context` valid until the callback has run.
            unsafe { callback(context as _, status, message.as_ptr()) }
        }))
    })
}

/// Frees the handle; null is ignored. A pending request continues and runs its callbacks. If it then
/// fails, the communicator's next call or `hetu_comm_destroy` returns the failure.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_request_destroy(request: *mut hetu_request) -> hetu_status {
    catch_status(|| {
        if request.is_null() { Ok(()) } else { REQUESTS.remove(request as usize).map(drop) }
    })
}
