//! The program's host messages on one communicator: blocking and asynchronous, with tags.
//!
//! Any thread that polls the mailbox advances all of its messages. The first error is permanent,
//! and removes every message, so that no buffer is accessed afterward.

mod batch;
mod exchange;
mod matching;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hetu_control::{
    ANY_SOURCE, P2pOp, POLL_INTERVAL, RequiredRanks, StallInfo, StallMonitor, TagSpace, Wait,
    WaitPolicy,
};
use hetu_core::os::doorbell::Doorbell;
use hetu_core::os::lock;
use hetu_core::{Error, Result};

pub use self::batch::MessageBatch;
use self::batch::{AsyncBatch, BatchCallback, BatchRef};
use self::matching::{MessageQueues, PostedMessage};
use super::backlog::{format_backlog_limit, is_buffered_send};
use super::host::HostRouter;

pub struct Mailbox {
    /// Declared first: its connections borrow from `router`.
    state: Mutex<MailboxState>,
    router: Arc<HostRouter>,
    /// Set by each call of [`Self::make_progress`], and cleared by the progress loop.
    is_polled: AtomicBool,
}

struct MailboxState {
    queues: MessageQueues,
    failure: Option<Error>,
    async_batch_count: usize,
    /// Whether a call of [`Mailbox::run_progress_loop`] is due or running.
    has_progress_loop: bool,
}

// SAFETY: only the connections' mutex guards are not `Send`. On Linux they guard futexes, which any
// thread may unlock.
unsafe impl Send for MailboxState {}

impl Mailbox {
    pub fn new(router: Arc<HostRouter>) -> Self {
        let queues = MessageQueues::new(router.group().size());
        let state =
            MailboxState { queues, failure: None, async_batch_count: 0, has_progress_loop: false };
        Self { state: Mutex::new(state), router, is_polled: AtomicBool::new(false) }
    }

    /// Runs all of `ops` concurrently, so that their order cannot deadlock.
    #[inline]
    pub fn exchange_messages(&self, ops: &[P2pOp]) -> Result<()> {
        let (batch, _panic_guard) = (MessageBatch::new(ops.len()), PanicGuard(self));
        // SAFETY: the wait ends when the batch is complete or the mailbox has failed, and a panic
        // fails it too.
        let is_complete = self.update_state(|state, router| unsafe {
            state.queues.start_exchange(router, ops, &batch).map(|()| batch.is_complete())
        })?;
        if is_complete { Ok(()) } else { self.wait_for_batch(&batch) }
    }

    /// Posts `op` and polls once.
    ///
    /// # Safety
    /// `batch` and the buffer stay valid until `batch` is complete or the mailbox has failed.
    pub unsafe fn post_blocking(
        &self,
        op: &P2pOp,
        batch: &MessageBatch,
        has_receives: bool,
    ) -> Result<()> {
        self.update_state(|state, router| {
            // SAFETY: the caller keeps both valid while the queues hold the message.
            unsafe { state.queues.post_blocking(router, op, batch, has_receives) }?;
            state.queues.make_progress(router, false).map(drop)
        })
    }

    /// Posts `ops`, which must not be empty. `callback` gets their result, also if posting fails.
    /// Returns whether the caller must have a thread call [`Self::run_progress_loop`].
    pub fn post_async(&self, ops: &[P2pOp<'static>], callback: BatchCallback) -> bool {
        let batch = Arc::new(AsyncBatch { batch: MessageBatch::new(ops.len()), callback });
        let mut is_posted = false;
        let result = self.update_state(|state, router| {
            state.async_batch_count += 1;
            is_posted = true;
            for &op in ops {
                state.queues.post_message(router, op, BatchRef::Async(batch.clone()), false)?;
            }
            // A small send leaves at once. Large copies are left to other threads.
            for op in ops.iter().filter(|op| is_buffered_send(TagSpace::P2p, op)) {
                state.queues.advance_send(router, op.peer, false)?;
            }
            Ok(!batch.batch.is_complete() && !std::mem::replace(&mut state.has_progress_loop, true))
        });
        if let (Err(failure), false) = (&result, is_posted) {
            (batch.callback)(Err(failure.clone()));
        }
        self.get_doorbell().inspect(|doorbell| doorbell.ring());
        result.unwrap_or(false)
    }

    /// Advances all messages without blocking, and returns whether any has advanced.
    pub fn make_progress(&self) -> Result<bool> {
        self.is_polled.store(true, Relaxed);
        self.update_state(|state, router| state.queues.make_progress(router, false))
    }

    pub fn wait_for_batch(&self, batch: &MessageBatch) -> Result<()> {
        let router = &self.router;
        let mut wait = Wait::new(router.group(), router.wait_policy(), self.get_doorbell());
        let mut last_progress_count = 0;
        loop {
            let is_stalled = wait.is_stalled();
            let progress_count = self.update_state(|state, router| {
                state.queues.make_progress(router, is_stalled)?;
                Ok((!batch.is_complete()).then(|| batch.progress_count()))
            })?;
            let Some(progress_count) = progress_count else { return Ok(()) };
            if std::mem::replace(&mut last_progress_count, progress_count) != progress_count {
                wait.reset();
            } else {
                let result = wait.back_off(|| self.describe_batch(batch));
                result.inspect_err(|cause| self.fail_messages(cause))?;
            }
        }
    }

    /// Advances the asynchronous messages, and detects their stalls, until none remains.
    pub fn run_progress_loop(&self) {
        const MAX_SLEEP_WITHOUT_DOORBELL: Duration = Duration::from_millis(1);
        // A peer that is copying frees a slice sooner than a futex would wake this thread.
        const SPIN_DURATION: Duration = Duration::from_micros(30);
        let can_spin = self.router.wait_policy() == WaitPolicy::Spin;
        let mut monitors = HashMap::new();
        let (mut checked_at, mut advanced_at) = (Instant::now(), Instant::now());
        loop {
            self.wait_while_polled();
            let is_spinning = can_spin && advanced_at.elapsed() < SPIN_DURATION;
            let token = self.get_doorbell().filter(|_| !is_spinning).map(Doorbell::arm);
            let result = self.update_state(|state, router| {
                let has_advanced = state.queues.make_progress(router, true)?;
                state.has_progress_loop =
                    state.async_batch_count > state.queues.completed_batches.len();
                Ok(state.has_progress_loop.then_some(has_advanced))
            });
            match (result, self.get_doorbell().zip(token)) {
                (Err(_) | Ok(None), _) => return,
                (Ok(Some(true)), _) => advanced_at = Instant::now(),
                _ if is_spinning => std::hint::spin_loop(),
                (_, Some((doorbell, token))) => doorbell.sleep(token, POLL_INTERVAL),
                (_, None) => {
                    std::thread::sleep((advanced_at.elapsed() / 16).min(MAX_SLEEP_WITHOUT_DOORBELL))
                }
            }
            if checked_at.elapsed() >= POLL_INTERVAL {
                checked_at = Instant::now();
                if let Err(cause) = self.check_async_stalls(&mut monitors) {
                    return self.fail_messages(&cause);
                }
            }
        }
    }

    /// Leaves the messages to a thread that polls them, for about 1 ms at most. Two threads would
    /// contend for the lock, and make the peers wake this one for every slice.
    fn wait_while_polled(&self) {
        const SLEEP_DURATION: Duration = Duration::from_micros(50);
        const MAX_SLEEP_COUNT: usize = 10;
        for _ in (0..MAX_SLEEP_COUNT).take_while(|_| self.is_polled.swap(false, Relaxed)) {
            std::thread::sleep(SLEEP_DURATION);
        }
    }

    /// Monitors the oldest asynchronous message of each direction and peer. The keys of `monitors`
    /// are sequence numbers and progress counts, so that progress restarts the timeouts.
    fn check_async_stalls(&self, monitors: &mut HashMap<(u64, usize), StallMonitor>) -> Result<()> {
        let mut oldest: Vec<_> = (lock(&self.state).queues.iter_messages())
            .filter(|message| matches!(message.batch, BatchRef::Async(_)))
            .map(|it| ((it.sequence_number, it.batch.progress_count()), it.op))
            .collect();
        oldest.dedup_by_key(|(_, op)| (op.direction, op.peer));
        monitors.retain(|key, _| oldest.iter().any(|entry| entry.0 == *key));
        oldest.into_iter().try_for_each(|(key, op)| {
            let monitor = monitors.entry(key).or_insert_with(StallMonitor::start);
            monitor.check_stall(self.router.group(), &self.describe_stall(&[op]))
        })
    }

    /// Fails all messages, and all later ones, unless the mailbox has failed already.
    #[cold]
    pub fn fail_messages(&self, cause: &Error) {
        let _ = self.update_state(|_, _| Err::<(), _>(cause.clone()));
    }

    /// Runs `update` with the lock held, and then the callbacks that it has made due.
    #[inline(always)]
    fn update_state<T>(
        &self,
        update: impl FnOnce(&mut MailboxState, &'static HostRouter) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: only `state` keeps references to the router, and it is dropped before `router`.
        let router = unsafe { &*Arc::as_ptr(&self.router) };
        let mut state = lock(&self.state);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let result = update(&mut state, router);
        if result.is_err() || !state.queues.completed_batches.is_empty() {
            let due_callbacks = state.take_due_callbacks(result.as_ref().err());
            drop(state);
            due_callbacks.into_iter().for_each(|(batch, result)| (batch.callback)(result));
        }
        result
    }

    #[inline]
    fn get_doorbell(&self) -> Option<&Doorbell> {
        self.router.get_common_doorbell()
    }

    #[cold]
    fn describe_batch(&self, batch: &MessageBatch) -> StallInfo {
        let is_in_batch = |message: &&PostedMessage| std::ptr::eq(&*message.batch, batch);
        let state = lock(&self.state);
        let ops: Vec<_> =
            state.queues.iter_messages().filter(is_in_batch).map(|it| it.op).collect();
        drop(state);
        self.describe_stall(&ops)
    }

    fn describe_stall(&self, ops: &[P2pOp]) -> StallInfo {
        let group = self.router.group();
        // Another thread may have completed the messages.
        let Some(first_op) = ops.first() else { return StallInfo::new("a message", Vec::new()) };
        let mut peers: Vec<_> = ops.iter().map(|op| op.peer).collect();
        let mut required_ranks = RequiredRanks::Only(Vec::new());
        if peers.contains(&ANY_SOURCE) {
            // The receive can complete while any peer remains, but must not hide a crash.
            let is_live = |&peer: &usize| !group.has_closed(peer) && !group.has_exited(peer);
            let has_live_peer = group.iter_peers().any(|peer| is_live(&peer));
            peers.retain(|&peer| peer != ANY_SOURCE);
            peers.extend(group.iter_peers().filter(|peer| !has_live_peer || is_live(peer)));
            required_ranks = RequiredRanks::All;
        }
        let operation = match is_buffered_send(TagSpace::P2p, first_op) {
            true => format!(
                "{first_op} (beyond the buffer limit of {} for each peer)",
                format_backlog_limit()
            ),
            false => first_op.to_string(),
        };
        StallInfo { required_ranks, ..StallInfo::new(operation, peers) }
    }
}

impl MailboxState {
    /// With a `failure`, also removes all messages.
    #[cold]
    fn take_due_callbacks(
        &mut self,
        failure: Option<&Error>,
    ) -> Vec<(Arc<AsyncBatch>, Result<()>)> {
        let completed = self.queues.completed_batches.drain(..);
        let mut due_callbacks: Vec<_> = completed.map(|batch| (batch, Ok(()))).collect();
        if let Some(failure) = failure {
            self.failure = Some(failure.clone());
            let queues = std::mem::take(&mut self.queues);
            let mut failed: Vec<_> = (queues.iter_messages())
                .filter_map(|message| match &message.batch {
                    BatchRef::Async(batch) => Some(batch.clone()),
                    BatchRef::Blocking(_) => None,
                })
                .collect();
            failed.sort_unstable_by_key(Arc::as_ptr);
            failed.dedup_by_key(|batch| Arc::as_ptr(batch));
            due_callbacks.extend(failed.into_iter().map(|batch| (batch, Err(failure.clone()))));
        }
        self.async_batch_count -= due_callbacks.len();
        due_callbacks
    }
}

/// Fails the mailbox if a panic unwinds a caller whose buffers it may hold.
pub struct PanicGuard<'a>(pub &'a Mailbox);

impl Drop for PanicGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail_messages(&error!(System, "a send or receive has panicked"));
        }
    }
}
