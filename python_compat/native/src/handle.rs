//! The Python object that owns a `hetu_comm`.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use crate::c_api::*;
use crate::error::{check_status, is_fatal, to_c_message};
use crate::failure::deliver_failure;
use crate::guard::{CallTracker, run_guarded};
use crate::interrupt::{ThreadId, get_thread_id};

#[pyclass(frozen)]
pub struct Handle {
    /// Null once the communicator is destroyed.
    comm: AtomicPtr<hetu_comm>,
    /// The communicator while `destroy` waits for its work, so that `abort` can end that wait.
    finalizing_comm: AtomicPtr<hetu_comm>,
    pub calls: CallTracker,
    #[pyo3(get)]
    pub rank: i32,
    #[pyo3(get)]
    pub size: usize,
    /// The threads in which the communicator's failure has been raised.
    notified_threads: Mutex<Vec<ThreadId>>,
}

impl Handle {
    /// # Safety
    /// `comm` is a live communicator, and the handle becomes its only owner.
    pub unsafe fn from_raw(py: Python, comm: *mut hetu_comm) -> PyResult<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: `comm` is live, and the outputs are locals or null.
        check_status(py, unsafe {
            call_detached(py, |api| (api.hetu_comm_info)(comm, &mut rank, &mut size, null_mut()))
        })?;
        Ok(Self {
            comm: comm.into(),
            finalizing_comm: AtomicPtr::default(),
            calls: CallTracker::default(),
            rank,
            size: size as usize,
            notified_threads: Mutex::default(),
        })
    }

    /// Runs `call` without the GIL, on a communicator that stays live until it returns.
    ///
    /// # Safety
    /// As for [`call_detached`].
    #[inline(always)]
    pub unsafe fn call_unchecked(
        &self,
        py: Python,
        call: impl FnOnce(&FunctionTable, *const hetu_comm) -> hetu_status,
    ) -> PyResult<hetu_status> {
        run_guarded(py, std::iter::once(&self.calls), || {
            let comm = self.comm.load(Relaxed);
            // SAFETY: `call` accesses no Python object without attaching.
            unsafe { call_detached(py, |api| call(api, comm)) }
        })
    }

    /// [`Self::call_unchecked`], followed by [`Self::check_status`].
    ///
    /// # Safety
    /// As for [`call_detached`].
    #[inline(always)]
    pub unsafe fn call(
        &self,
        py: Python,
        call: impl FnOnce(&FunctionTable, *const hetu_comm) -> hetu_status,
    ) -> PyResult<()> {
        // SAFETY: `call` accesses no Python object without attaching.
        self.check_status(py, unsafe { self.call_unchecked(py, call) }?)
    }

    /// Raises the exception for the status of a call on this communicator.
    #[inline(always)]
    pub fn check_status(&self, py: Python, status: hetu_status) -> PyResult<()> {
        if is_fatal(status) {
            self.mark_notified();
        }
        check_status(py, status)
    }

    /// Closes the handle and gives up the communicator. Later calls return null.
    fn take_comm(&self) -> *mut hetu_comm {
        self.calls.close();
        self.comm.swap(null_mut(), Relaxed)
    }

    fn lock_notified_threads(&self) -> MutexGuard<'_, Vec<ThreadId>> {
        self.notified_threads.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Handle {
    /// The `hetu_comm *`, for tests and benchmarks that call the C API on the same communicator.
    #[getter]
    pub fn address(&self) -> usize {
        self.comm.load(Relaxed) as usize
    }

    #[getter]
    fn call_count(&self) -> usize {
        self.calls.call_count()
    }

    /// Has a failure of queued GPU work passed to the failure handler, together with `key`.
    fn enable_failure_delivery(&self, py: Python, key: usize) -> PyResult<()> {
        let (comm, context) = (self.comm.load(Relaxed), key as *mut c_void);
        // SAFETY: no other thread has the new handle yet, and the callback never dereferences
        // `context`.
        check_status(py, unsafe {
            call_detached(py, |api| {
                (api.hetu_comm_set_failure_callback)(comm, Some(deliver_failure), context)
            })
        })
    }

    /// Records that the communicator's failure has been raised in this thread.
    #[cold]
    pub fn mark_notified(&self) {
        if !self.is_notified(get_thread_id()) {
            self.lock_notified_threads().push(get_thread_id());
        }
    }

    fn is_notified(&self, thread_id: ThreadId) -> bool {
        self.lock_notified_threads().contains(&thread_id)
    }

    /// Tells the library that the program has seen the failure. The communicator must have failed.
    fn mark_failure_reported(&self) {
        // SAFETY: holding the GIL keeps the communicator live or null. Having failed, it returns
        // without waiting.
        unsafe { (get_functions().hetu_comm_synchronize)(self.comm.load(Relaxed)) };
    }

    /// Returns the communicator's GPU, or `HETU_HOST` if it has none yet.
    fn get_device(&self, py: Python) -> PyResult<i32> {
        let (mut device, null) = (HETU_HOST, null_mut());
        // SAFETY: `call` passes a live communicator, and the output is a local.
        unsafe { self.call(py, |api, comm| (api.hetu_comm_info)(comm, null, null, &mut device)) }?;
        Ok(device)
    }

    fn set_timeout(&self, py: Python, seconds: f64) -> PyResult<()> {
        // SAFETY: `call` passes a live communicator.
        unsafe { self.call(py, |api, comm| (api.hetu_comm_set_timeout)(comm, seconds)) }
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        // SAFETY: `call` passes a live communicator.
        unsafe { self.call(py, |api, comm| (api.hetu_comm_synchronize)(comm)) }
    }

    /// Rejects all later calls.
    fn close(&self) {
        self.calls.close();
    }

    /// Closes the handle and ends the calls that are waiting. With `reason`, peers fail at once.
    fn interrupt(&self, reason: Option<&Bound<PyAny>>) {
        self.calls.close();
        let reason = reason.map(to_c_message);
        let reason = reason.as_ref().map_or(null(), |reason| reason.as_ptr());
        // SAFETY: holding the GIL keeps the communicator live or null; `reason` is null or a C string.
        unsafe { (get_functions().hetu_comm_interrupt)(self.comm.load(Relaxed), reason) };
    }

    /// Fails the communicator on all its ranks. Does nothing once it is destroyed.
    fn abort(&self, py: Python, reason: Option<&Bound<PyAny>>) -> PyResult<()> {
        // Formatting runs Python code, during which another thread may destroy the communicator.
        let reason = reason.map(to_c_message);
        let reason = reason.as_ref().map_or(null(), |reason| reason.as_ptr());
        let candidates = [self.comm.load(Relaxed), self.finalizing_comm.load(Relaxed)];
        let Some(comm) = candidates.into_iter().find(|comm| !comm.is_null()) else { return Ok(()) };
        // SAFETY: holding the GIL keeps the communicator live; `reason` is null or a C string.
        check_status(py, unsafe { (get_functions().hetu_comm_abort)(comm, reason) })?;
        self.mark_notified();
        Ok(())
    }

    /// Destroys the communicator, and raises its unreported failure. No call may be in progress.
    fn destroy(&self, py: Python) -> PyResult<()> {
        let comm = self.take_comm();
        if comm.is_null() {
            return Ok(());
        }
        self.finalizing_comm.store(comm, Relaxed);
        // SAFETY: `comm` is live, and the closed handle starts no call on it except an abort.
        let status = unsafe { call_detached(py, |api| (api.hetu_comm_finalize)(comm)) };
        self.finalizing_comm.store(null_mut(), Relaxed);
        let result = self.check_status(py, status);
        // SAFETY: `comm` is live, and no other thread can reach it.
        unsafe { call_detached(py, |api| (api.hetu_comm_release)(comm)) };
        result
    }

    /// `destroy` for a finalizer, which cannot raise.
    fn release(&self, py: Python) {
        let comm = self.take_comm();
        // SAFETY: `comm` is null or live, and the closed handle starts no further call on it.
        unsafe { call_detached(py, |api| (api.hetu_comm_release)(comm)) };
    }
}
