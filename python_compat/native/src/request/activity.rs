//! Tells whether a request may have written to an array after a call has copied it.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pyo3::prelude::*;

static STARTED_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The number of live [`PendingToken`]s.
static PENDING_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// `STARTED_COUNT` at this thread's last check, if no request was pending then.
    static IDLE_STARTED_COUNT: Cell<Option<usize>> = const { Cell::new(Some(0)) };
}

/// Exists from before a request starts until it is known to be complete.
pub struct PendingToken(());

impl PendingToken {
    pub fn new(_attached: Python) -> Self {
        STARTED_COUNT.fetch_add(1, Relaxed);
        PENDING_COUNT.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for PendingToken {
    fn drop(&mut self) {
        PENDING_COUNT.fetch_sub(1, Release);
    }
}

/// Whether a request has started, and is not known to be complete.
#[pyfunction]
#[inline(always)]
pub fn has_started_requests() -> bool {
    PENDING_COUNT.load(Acquire) != 0
}

/// Whether a request may have been pending at any time since this thread's previous call.
pub fn check_recent_activity(_attached: Python) -> bool {
    let started_count = STARTED_COUNT.load(Relaxed);
    let is_idle = !has_started_requests();
    IDLE_STARTED_COUNT.replace(is_idle.then_some(started_count)) != Some(started_count)
}
