//! GPU indices, events and graph captures.

use std::ffi::c_void;
use std::ptr::null_mut;

use pyo3::prelude::*;

use crate::c_api::*;
use crate::error::check_status;

/// Returns this thread's current GPU, or `HETU_HOST` if it has none.
#[pyfunction]
pub fn get_current_device(py: Python) -> PyResult<i32> {
    let mut device = HETU_HOST;
    // SAFETY: the output is a local.
    check_status(py, unsafe { call_detached(py, |api| (api.hetu_current_device)(&mut device)) })?;
    Ok(device)
}

/// Returns the first GPU that `HETU_GPUS` maps to `cuda_index`.
#[pyfunction]
pub fn get_device_of_cuda(py: Python, cuda_index: i32) -> PyResult<i32> {
    let mut device = HETU_HOST;
    // SAFETY: the output is a local.
    check_status(py, unsafe {
        call_detached(py, |api| (api.hetu_device_of_cuda)(cuda_index, &mut device))
    })?;
    Ok(device)
}

/// Returns the first GPU that `HETU_GPUS` maps to the CUDA device of `address`.
#[pyfunction]
pub fn get_device_of_pointer(py: Python, address: usize) -> PyResult<i32> {
    let mut device = HETU_HOST;
    // SAFETY: the output is a local, and `address` is not accessed.
    check_status(py, unsafe {
        call_detached(py, |api| (api.hetu_device_of_pointer)(address as _, &mut device))
    })?;
    Ok(device)
}

/// Makes later work on `stream` wait for the work that is now queued on `other`.
#[pyfunction]
pub fn wait_for_stream(py: Python, device: i32, stream: usize, other: usize) -> PyResult<()> {
    let place = hetu_place { device, stream: stream as _ };
    // SAFETY: the operand that named the streams keeps them live.
    check_status(py, unsafe { call_detached(py, |api| (api.hetu_stream_wait)(place, other as _)) })
}

/// If `stream` is in a graph capture, keeps `object` as long as that graph and returns true.
#[pyfunction]
pub fn retain_in_graph(
    py: Python,
    device: i32,
    stream: usize,
    object: Py<PyAny>,
) -> PyResult<bool> {
    /// Without the GIL, pyo3 defers the release of the object to the module's next call.
    unsafe extern "C" fn release_object(context: *mut c_void) {
        // SAFETY: `context` is the box of `retain_in_graph`, which is released once.
        drop(unsafe { Box::from_raw(context.cast::<Py<PyAny>>()) });
    }
    let (place, mut is_retained) = (hetu_place { device, stream: stream as _ }, 0);
    let context = Box::into_raw(Box::new(object)).cast();
    // SAFETY: the output is a local, and the operand that named `stream` keeps it live.
    let status = unsafe {
        call_detached(py, |api| {
            (api.hetu_graph_retain)(place, Some(release_object), context, &mut is_retained)
        })
    };
    if is_retained == 0 {
        // SAFETY: the library has not taken the box.
        unsafe { release_object(context) };
    }
    check_status(py, status).map(|()| is_retained != 0)
}

/// An event that is recorded on a stream at construction.
#[pyclass(frozen)]
pub struct Event {
    handle: usize,
}

#[pymethods]
impl Event {
    #[new]
    fn new(py: Python, device: i32, stream: usize) -> PyResult<Self> {
        let (place, mut handle) = (hetu_place { device, stream: stream as _ }, null_mut());
        // SAFETY: the output is a local, and the operand that named `stream` keeps it live.
        check_status(py, unsafe {
            call_detached(py, |api| (api.hetu_event_record)(place, &mut handle))
        })?;
        Ok(Self { handle: handle as usize })
    }

    /// Also true if the query fails: the GPU has then failed, and runs no more work.
    fn is_complete(&self, py: Python) -> bool {
        let (handle, mut is_complete) = (self.handle as *mut c_void, 0);
        // SAFETY: the event is live, and the output is a local.
        let status =
            unsafe { call_detached(py, |api| (api.hetu_event_query)(handle, &mut is_complete)) };
        status != HETU_OK || is_complete != 0
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let handle = self.handle as *mut c_void;
        // SAFETY: this object is the event's only owner.
        Python::try_attach(|py| unsafe {
            call_detached(py, |api| (api.hetu_event_destroy)(handle))
        });
    }
}
