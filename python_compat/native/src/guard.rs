//! Tracks the calls in progress, so that a communicator is not destroyed or reentered during one.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

thread_local! {
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a call, and so is running a signal handler or a callback.
#[pyfunction]
pub fn is_in_call() -> bool {
    IS_IN_CALL.get()
}

/// The calls on one communicator. The GIL serializes all updates, so they need no atomic
/// read-modify-write.
#[derive(Default)]
pub struct CallTracker {
    call_count: AtomicUsize,
    is_closed: AtomicBool,
}

impl CallTracker {
    pub fn call_count(&self) -> usize {
        self.call_count.load(Relaxed)
    }

    /// Rejects all later calls.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    #[inline(always)]
    fn add_calls(&self, delta: isize) {
        self.call_count.store(self.call_count().wrapping_add_signed(delta), Relaxed);
    }
}

/// Counts `call` as in progress on each of `trackers` while it runs.
#[inline(always)]
pub fn run_guarded<'a, T>(
    _attached: Python,
    trackers: impl Iterator<Item = &'a CallTracker> + Clone,
    call: impl FnOnce() -> T,
) -> PyResult<T> {
    if trackers.clone().any(CallTracker::is_closed) {
        return Err(PyValueError::new_err("the process group is closed"));
    }
    if IS_IN_CALL.replace(true) {
        return Err(PyRuntimeError::new_err(
            "cannot communicate from a signal handler that interrupts a communication call; \
             set a flag in the handler, and communicate after the call has returned",
        ));
    }
    trackers.clone().for_each(|tracker| tracker.add_calls(1));
    let result = call();
    trackers.for_each(|tracker| tracker.add_calls(-1));
    IS_IN_CALL.set(false);
    Ok(result)
}
