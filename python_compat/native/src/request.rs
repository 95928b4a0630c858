//! The Python object that owns a `hetu_request`, and keeps the request's arrays alive.

mod activity;
mod callback_queue;
mod dispatcher;

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use pyo3::exceptions::{PyTimeoutError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use self::activity::PendingToken;
pub use self::activity::has_started_requests;
pub use self::dispatcher::AttachPermit;
use self::dispatcher::DoneCallback;
use crate::c_api::*;
use crate::error::{check_status, is_fatal};
use crate::guard::run_guarded;
use crate::handle::Handle;
use crate::interrupt::raise_pending_interrupt;

const NO_RECEIVE: i32 = -1;
const PENDING_RECEIVE: i32 = -2;

/// Calls that were started with `async_op=True`. Dropping it does not cancel them.
#[pyclass(frozen, module = "hetu_runtime")]
pub struct Request {
    started: OnceLock<StartedRequest>,
    /// The sender of its receive from any source. Negative until that has completed.
    source: Arc<AtomicI32>,
    /// Held until the request is known to be complete.
    resources: Mutex<Option<Resources>>,
    /// An exception of Python code that has run as part of the request.
    exception: OnceLock<PyErr>,
    has_raised_exception: AtomicBool,
    /// Created by the first done callback. Once it is true, a wait needs no other rank.
    is_done: OnceLock<Arc<AtomicBool>>,
}

struct StartedRequest {
    address: usize,
    handles: Vec<Py<Handle>>,
}

/// What a pending request uses, also after its Python object has been dropped.
struct Resources {
    _arrays: Vec<Py<PyAny>>,
    _source: Arc<AtomicI32>,
    _token: PendingToken,
}

impl Request {
    pub fn new() -> Self {
        let (started, resources, exception, has_raised_exception, is_done) = Default::default();
        let source = Arc::new(AtomicI32::new(NO_RECEIVE));
        Self { started, source, resources, exception, has_raised_exception, is_done }
    }

    /// Has `add_receive` add the receive from any source, with an output for its sender that is valid
    /// until the request has completed.
    pub fn add_any_source_receive(
        &self,
        add_receive: impl FnOnce(*mut i32) -> PyResult<()>,
    ) -> PyResult<()> {
        if self.source.load(Relaxed) != NO_RECEIVE {
            return Err(PyValueError::new_err(
                "a request has one source, so it can have only one receive with peer=None",
            ));
        }
        add_receive(self.source.as_ptr()).map(|()| self.source.store(PENDING_RECEIVE, Relaxed))
    }

    /// Runs `start`, which stores a new `hetu_request` on `handles` that uses only `arrays`.
    ///
    /// # Safety
    /// As for [`call_detached`].
    pub unsafe fn start(
        &self,
        py: Python,
        handles: Vec<Py<Handle>>,
        arrays: Vec<Py<PyAny>>,
        start: impl FnOnce(&FunctionTable, &mut *mut hetu_request) -> hetu_status,
    ) -> PyResult<()> {
        let resources = Resources {
            _arrays: arrays,
            _source: self.source.clone(),
            _token: PendingToken::new(py),
        };
        let mut request = null_mut();
        let trackers = handles.iter().map(|handle| &handle.get().calls);
        // SAFETY: `start` accesses no Python object.
        let call = || unsafe { call_detached(py, |api| start(api, &mut request)) };
        check_request_status(py, &handles, run_guarded(py, trackers, call)?)?;
        self.replace_resources(Some(resources));
        self.started.get_or_init(|| StartedRequest { address: request as usize, handles });
        Ok(())
    }

    /// Makes waits raise `exception`, unless the request has one already.
    pub fn set_exception(&self, exception: PyErr) {
        let _ = self.exception.set(exception);
    }

    /// The `hetu_request *` of a request that has started.
    pub fn get_address(&self) -> PyResult<*mut hetu_request> {
        Ok(self.get_started()?.address as _)
    }

    fn replace_resources(&self, resources: Option<Resources>) -> Option<Resources> {
        std::mem::replace(
            &mut self.resources.lock().unwrap_or_else(PoisonError::into_inner),
            resources,
        )
    }

    fn get_started(&self) -> PyResult<&StartedRequest> {
        self.started.get().ok_or_else(|| {
            PyValueError::new_err("the request has not started: its group() block has not ended")
        })
    }

    fn is_done(&self) -> bool {
        self.is_done.get().is_some_and(|is_done| is_done.load(Acquire))
    }

    /// Runs `call` without the GIL, as a call on those of the request's groups that are open.
    ///
    /// # Safety
    /// As for [`call_detached`].
    unsafe fn call(
        &self,
        py: Python,
        call: impl FnOnce(&FunctionTable, *mut hetu_request) -> hetu_status,
    ) -> PyResult<()> {
        let StartedRequest { address, handles } = self.get_started()?;
        // Closing a group fails its pending requests if a call on it is in progress.
        let trackers = handles.iter().filter(|_| !self.is_done()).map(|handle| &handle.get().calls);
        let open_trackers: Vec<_> = trackers.filter(|tracker| !tracker.is_closed()).collect();
        // SAFETY: `call` accesses no Python object.
        let call = || unsafe { call_detached(py, |api| call(api, *address as _)) };
        let status = run_guarded(py, open_trackers.iter().copied(), call)?;
        let result = check_request_status(py, handles, status);
        if let Some(exception) = self.exception.get() {
            self.has_raised_exception.store(true, Relaxed);
            return Err(exception.clone_ref(py));
        }
        result.and_then(|()| raise_pending_interrupt())
    }

    fn wait_with_timeout(&self, py: Python, timeout: f64) -> PyResult<bool> {
        // A done callback can start an instant before the library releases the request's waiters.
        let timeout = if self.is_done() && timeout >= 0.0 { f64::INFINITY } else { timeout };
        let mut is_complete = 0;
        // SAFETY: the request is live, and the output is a local.
        let result = unsafe {
            self.call(py, |api, request| {
                (api.hetu_request_test)(request, timeout, &mut is_complete)
            })
        };
        if is_complete != 0 {
            self.replace_resources(None);
        }
        result.map(|()| is_complete != 0)
    }
}

#[pymethods]
impl Request {
    /// Blocks until the calls have completed, also on a GPU, and raises if they have failed. After
    /// `timeout` seconds it raises TimeoutError, and the request stays pending.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        let timeout = timeout.unwrap_or(f64::INFINITY);
        if self.wait_with_timeout(py, timeout)? {
            return Ok(());
        }
        Err(PyTimeoutError::new_err(format!(
            "the request is still pending after timeout={timeout} s"
        )))
    }

    /// Returns at once whether the calls have completed, and raises if they have failed.
    fn is_completed(&self, py: Python) -> PyResult<bool> {
        self.wait_with_timeout(py, 0.0)
    }

    /// Makes later work on `stream` wait for calls on GPU arrays. For host arrays, blocks.
    fn wait_stream(&self, stream: &Bound<PyAny>) -> PyResult<()> {
        let py = stream.py();
        let module = py.import("hetu_runtime._operand")?;
        let stream: usize = module.call_method1("get_stream_address", (stream,))?.extract()?;
        // SAFETY: the request is live, and the argument keeps its stream live.
        unsafe {
            self.call(py, |api, request| (api.hetu_request_wait_stream)(request, stream as _))
        }
    }

    /// Has another thread call `function(request)` once the calls have completed or failed.
    ///
    /// The callbacks of one process group run one at a time, in completion order. A callback may
    /// communicate, and wait for the callbacks that it adds.
    fn add_done_callback(this: &Bound<Self>, function: Bound<PyAny>) -> PyResult<()> {
        if !function.is_callable() {
            return Err(PyTypeError::new_err(format!("function={function:?} is not callable")));
        }
        let (py, StartedRequest { address, handles }) = (this.py(), this.get().get_started()?);
        let callback = DoneCallback {
            function: function.unbind(),
            request: this.clone().into_any().unbind(),
            handle: handles.first().map(|handle| handle.clone_ref(py)),
            is_done: this.get().is_done.get_or_init(Arc::default).clone(),
        };
        // SAFETY: `this` keeps the request live.
        unsafe { dispatcher::add_callback(py, *address as _, callback) }
    }

    /// Whether a copy of an array that this thread has made since its previous check may be stale.
    #[staticmethod]
    fn _check_recent_activity(py: Python) -> bool {
        activity::check_recent_activity(py)
    }

    /// The exit handler that runs the remaining done callbacks.
    #[staticmethod]
    fn _shut_down_callbacks(py: Python) -> PyResult<()> {
        dispatcher::shut_down(py)
    }

    /// The sender of a completed receive from any source, and otherwise None.
    #[getter]
    fn source(&self) -> Option<i32> {
        Some(self.source.load(Relaxed)).filter(|&source| source >= 0)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        /// Without the GIL, pyo3 defers the release of the arrays to the module's next call.
        unsafe extern "C" fn release_orphan(orphan: *mut c_void, _: hetu_status, _: *const c_char) {
            // SAFETY: `drop` passed this box, and the callback runs once.
            drop(unsafe { Box::from_raw(orphan.cast::<Resources>()) });
        }
        let Some(started) = self.started.get() else { return };
        let (api, request) = (get_functions(), started.address as *mut hetu_request);
        if let Some(exception) =
            self.exception.take().filter(|_| !self.has_raised_exception.load(Relaxed))
        {
            Python::try_attach(|py| exception.write_unraisable(py, None));
        }
        if let Some(resources) = self.replace_resources(None) {
            let orphan = Box::into_raw(Box::new(resources));
            // SAFETY: the request is live, and the callback owns the box. Neither call blocks.
            unsafe {
                (api.hetu_request_add_callback)(request, Some(release_orphan), orphan.cast())
            };
        }
        // SAFETY: this object is the request's only owner.
        unsafe { (api.hetu_request_destroy)(request) };
    }
}

fn check_request_status(py: Python, handles: &[Py<Handle>], status: hetu_status) -> PyResult<()> {
    if is_fatal(status) {
        handles.iter().for_each(|handle| handle.get().mark_notified());
    }
    check_status(py, status)
}

/// Starts `call`, which uses only `arrays`, as a request. No call group may be open.
///
/// # Safety
/// As for [`call_detached`].
pub unsafe fn start_call(
    handle: &Bound<Handle>,
    arrays: Vec<Py<PyAny>>,
    call: impl FnOnce(&FunctionTable, *const hetu_comm) -> hetu_status,
) -> PyResult<Request> {
    let (request, comm) = (Request::new(), handle.get().address() as *const hetu_comm);
    // SAFETY: the group functions have no preconditions, and the output is a local.
    let start = |api: &FunctionTable, out: &mut *mut hetu_request| unsafe {
        (api.hetu_group_start)();
        match call(api, comm) {
            HETU_OK => (api.hetu_group_end_async)(out),
            status => {
                (api.hetu_group_cancel)();
                status
            }
        }
    };
    // SAFETY: `call` accesses no Python object.
    unsafe { request.start(handle.py(), vec![handle.clone().unbind()], arrays, start) }?;
    Ok(request)
}
