//! A group's failure state: its first error, and who has been notified of it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use hetu_core::{Error, Result, os};

pub(crate) struct FailureState {
    /// With whether a rank's program requested it.
    first_error: OnceLock<(Error, bool)>,
    /// Whether `first_error` has been returned to one of the program's threads.
    is_reported: AtomicBool,
    /// Whether the failure has invalidated a request or queued GPU work of this rank.
    pub(super) has_lost_work: AtomicBool,
    /// Whether the program's threads must cancel their waits, because another closes the group.
    is_interrupted: AtomicBool,
    /// For each rank, whether its program has been notified of the failure.
    acknowledgments: Box<[AtomicBool]>,
}

impl FailureState {
    pub(super) fn new(size: usize) -> Self {
        Self {
            first_error: OnceLock::new(),
            is_reported: AtomicBool::new(false),
            has_lost_work: AtomicBool::new(false),
            is_interrupted: AtomicBool::new(false),
            acknowledgments: (0..size).map(|_| AtomicBool::new(false)).collect(),
        }
    }

    /// Stores `error` unless the group has failed already. Returns whether it was stored.
    pub(super) fn record_error(&self, error: Error) -> bool {
        self.first_error.set((error, false)).is_ok()
    }

    /// [`Self::record_error`] for an abort that a rank's program has requested.
    pub(super) fn record_requested_abort(&self, message: &str) -> bool {
        self.first_error.set((error!(Peer, "{message}"), true)).is_ok()
    }

    pub(super) fn is_requested_abort(&self) -> bool {
        self.first_error.get().is_some_and(|&(_, is_requested)| is_requested)
    }

    #[inline]
    pub(super) fn check_error(&self) -> Result<()> {
        self.first_error.get().map_or(Ok(()), |(error, _)| Err(self.report_error(error)))
    }

    #[cold]
    fn report_error(&self, error: &Error) -> Error {
        self.is_reported.fetch_or(!os::is_library_thread(), SeqCst);
        error.clone()
    }

    pub(super) fn is_reported(&self) -> bool {
        self.is_reported.load(SeqCst)
    }

    pub(super) fn set_interrupted(&self, is_interrupted: bool) {
        self.is_interrupted.store(is_interrupted, SeqCst);
    }

    /// Always false on a library thread.
    #[inline]
    pub(super) fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(SeqCst) && !os::is_library_thread()
    }

    pub(super) fn record_acknowledgment(&self, rank: usize) {
        self.acknowledgments[rank].store(true, SeqCst);
    }

    pub fn has_acknowledged(&self, rank: usize) -> bool {
        self.acknowledgments[rank].load(SeqCst)
    }
}
