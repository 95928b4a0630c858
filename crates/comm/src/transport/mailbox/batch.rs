//! The completion state that the messages of one call share.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hetu_core::Result;

/// Called once, without the mailbox's lock.
pub type BatchCallback = Box<dyn Fn(Result<()>) + Send + Sync>;

/// Messages that are awaited together. The mailbox's lock orders all accesses to the counters.
pub struct MessageBatch {
    remaining_count: AtomicUsize,
    /// Changes whenever one of the messages, or one that it is queued behind, advances.
    progress_count: AtomicUsize,
}

impl MessageBatch {
    #[inline]
    pub fn new(message_count: usize) -> Self {
        Self { remaining_count: message_count.into(), progress_count: 0.into() }
    }

    #[inline]
    pub(super) fn is_complete(&self) -> bool {
        self.remaining_count.load(Relaxed) == 0
    }

    #[inline]
    pub(super) fn progress_count(&self) -> usize {
        self.progress_count.load(Relaxed)
    }

    #[inline]
    pub(super) fn record_progress(&self) {
        self.progress_count.store(self.progress_count() + 1, Relaxed);
    }

    /// Returns whether the message was the last one.
    #[inline]
    pub(super) fn remove_message(&self) -> bool {
        self.remaining_count.store(self.remaining_count.load(Relaxed) - 1, Relaxed);
        self.is_complete()
    }
}

/// A batch that no caller has to wait for.
pub(super) struct AsyncBatch {
    pub batch: MessageBatch,
    pub callback: BatchCallback,
}

#[derive(Clone)]
pub(super) enum BatchRef {
    /// Its caller keeps it until it is complete or the mailbox has failed.
    Blocking(&'static MessageBatch),
    Async(Arc<AsyncBatch>),
}

impl Deref for BatchRef {
    type Target = MessageBatch;

    #[inline]
    fn deref(&self) -> &MessageBatch {
        match self {
            Self::Blocking(batch) => batch,
            Self::Async(owner) => &owner.batch,
        }
    }
}
