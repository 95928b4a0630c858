//! Owns a rank's NCCL communicators, and frees them without depending on its peers or on a caller
//! that is blocked inside NCCL.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, Weak};
use std::time::{Duration, Instant};

use hetu_control::{ExitDelay, Group, prioritize_shutdown_hooks};
use hetu_core::Result;
use hetu_core::device::{Capture, Gpu};
use hetu_core::os::{self, lock};

use super::bindings::NcclComm;
use super::library::{Nccl, spawn_nccl_thread};

/// From this version, `ncclCommAbort` in a group sets the abort flag at once, but frees the
/// communicator only in `ncclGroupEnd`.
const DEFERRED_FREE_VERSION: i32 = 22200;
/// From this version, finalizing or destroying waits for all ranks of the host.
const BARRIER_VERSION: i32 = 23100;
const BARRIER_TIMEOUT: Duration = Duration::from_millis(250);
const BARRIER_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// How long an abort lets a caller return from a blocking communicator by itself.
const CALLER_GRACE_PERIOD: Duration = Duration::from_millis(50);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);
const DESTROY_TIMEOUT: Duration = Duration::from_secs(5);
const EXIT_DELAY: Duration = Duration::from_secs(10);
/// Each queued kernel polls for a while before it reads the abort flag, and about 1,000 can be queued.
const ABORT_EXIT_DELAY: Duration = Duration::from_secs(60);

/// The communicators of one rank, and the lock that a thread holds while it uses them.
pub struct Communicators<T> {
    pub nccl: &'static Nccl,
    gpu: Gpu,
    handles: Vec<NcclComm>,
    call_lock: Mutex<T>,
    is_closed: AtomicBool,
    /// The graphs that use the handles. NCCL frees a handle only after its graphs.
    captures: OnceLock<Vec<Weak<Capture>>>,
}

impl<T: Default + Send + 'static> Communicators<T> {
    /// # Safety
    /// `handles` are live, and are used only under the guard of [`Self::lock`] or
    /// [`Self::try_lock`], after [`Self::is_closed`] has returned false.
    pub unsafe fn new(nccl: &'static Nccl, gpu: Gpu, handles: Vec<NcclComm>) -> Arc<Self> {
        let (call_lock, is_closed, captures) = Default::default();
        Arc::new(Self { nccl, gpu, handles, call_lock, is_closed, captures })
    }

    pub fn handles(&self) -> &[NcclComm] {
        &self.handles
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        lock(&self.call_lock)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.call_lock.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Call it once, before closing.
    pub fn set_captures(&self, captures: Vec<Weak<Capture>>) {
        let _ = self.captures.set(captures);
    }

    pub fn has_live_graphs(&self) -> bool {
        self.captures.get().into_iter().flatten().any(|capture| capture.strong_count() > 0)
    }

    /// Returns the failure of `group`, or an error if the communicators are closed.
    #[inline]
    pub fn check_usable(&self, group: &Group) -> Result<()> {
        group.check_error()?;
        ensure!(!self.is_closed(), "the communicator is closed");
        Ok(())
    }

    /// Ends the queued kernels and any call that is blocked inside NCCL, and frees the handles.
    pub fn abort(self: &Arc<Self>) {
        if !self.is_closed.swap(true, SeqCst) {
            self.abort_handles(&Arc::default(), ABORT_TIMEOUT);
        }
    }

    /// For communicators that live graphs use. NCCL frees them only after those graphs, and only an
    /// abort keeps a later replay from hanging. It discards data that NCCL's proxy thread still
    /// holds, so it waits while `has_pending_peers`.
    pub fn abort_after_peers(self: &Arc<Self>, mut has_pending_peers: impl FnMut() -> bool) {
        let _ = os::poll_with_timeout(DESTROY_TIMEOUT, || Ok(!has_pending_peers()));
        std::thread::sleep(BARRIER_TIMEOUT);
        self.abort();
    }

    /// Frees the handles once the queued work has completed. NCCL's proxy thread may still hold
    /// sent data, which an abort discards; `has_pending_peers` says whether a peer may yet need it.
    pub fn destroy(self: &Arc<Self>, has_pending_peers: impl FnMut() -> bool) {
        if self.is_closed.swap(true, SeqCst) {
            return;
        }
        let is_canceled = Arc::default();
        let is_idle = self.wait_until_unlocked(BARRIER_TIMEOUT);
        let has_barrier = self.nccl.version >= BARRIER_VERSION;
        if is_idle && (!has_barrier || self.finalize_handles(&is_canceled, has_pending_peers)) {
            // SAFETY: no thread is inside NCCL, and `is_closed` prevents later calls.
            let destroy_handle = |comms: &Self, handle| unsafe {
                if let Some(_exit_delay) = ExitDelay::acquire(EXIT_DELAY) {
                    comms.nccl.destroy_comm(handle);
                }
            };
            self.run_on_threads(self.handles.clone(), DESTROY_TIMEOUT, destroy_handle);
        } else {
            self.abort_handles(&is_canceled, DESTROY_TIMEOUT);
        }
    }

    /// Returns whether the barrier was passed. Unlike `ncclCommDestroy`, `ncclCommFinalize` leaves
    /// the handle valid, so that an abort can end the wait for a peer that is busy or has exited.
    fn finalize_handles(
        self: &Arc<Self>,
        is_canceled: &Arc<AtomicBool>,
        mut has_pending_peers: impl FnMut() -> bool,
    ) -> bool {
        let (comms, is_canceled) = (self.clone(), is_canceled.clone());
        let (sender, receiver) = channel();
        let _ = spawn_nccl_thread("hetu-nccl-close", self.gpu, move || {
            let (_guard, nccl, handles) = (comms.lock(), comms.nccl, comms.handles());
            let check_canceled = || {
                ensure!(!is_canceled.load(SeqCst), "ncclCommFinalize was canceled");
                Ok(())
            };
            // SAFETY: an abort sets `is_canceled`, and then takes the lock that is held here before
            // it frees the handles.
            let result = check_canceled().and_then(|()| unsafe {
                nccl.run_group(|| handles.iter().try_for_each(|&comm| nccl.finalize_comm(comm)))?;
                nccl.wait_until_ready(handles, check_canceled)
            });
            let _ = sender.send(result.is_ok());
        });
        // `BARRIER_TIMEOUT` restarts while any peer is pending.
        let (mut last_pending_time, mut has_passed) = (Instant::now(), false);
        let _ = os::poll_with_timeout(DESTROY_TIMEOUT, || {
            match receiver.recv_timeout(BARRIER_POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) if has_pending_peers() => {
                    last_pending_time = Instant::now()
                }
                Err(RecvTimeoutError::Timeout) => {}
                result => {
                    has_passed = result == Ok(true);
                    return Ok(true);
                }
            }
            Ok(last_pending_time.elapsed() >= BARRIER_TIMEOUT)
        });
        has_passed
    }

    fn abort_handles(self: &Arc<Self>, is_canceled: &Arc<AtomicBool>, timeout: Duration) {
        is_canceled.store(true, SeqCst);
        if self.nccl.version < DEFERRED_FREE_VERSION {
            // In these versions only freeing the handle unblocks a caller, so wait for it first.
            self.wait_until_unlocked(ABORT_TIMEOUT / 2);
            // SAFETY: the handles are live, and `is_closed` prevents later calls.
            let abort_handle = |comms: &Self, handle| unsafe {
                if let Some(_exit_delay) = ExitDelay::acquire(EXIT_DELAY) {
                    comms.nccl.abort_comm(handle);
                }
            };
            return self.run_on_threads(self.handles.clone(), timeout, abort_handle);
        }
        self.run_on_threads(vec![()], timeout, |comms, ()| {
            let nccl = comms.nccl;
            // A caller of a nonblocking communicator polls for the failure, and returns by itself.
            let grace_period =
                if nccl.is_nonblocking() { Duration::MAX } else { CALLER_GRACE_PERIOD };
            comms.wait_until_unlocked(grace_period);
            let mut exit_delay = None;
            let _ = nccl.run_group(|| {
                // SAFETY: the handles stay allocated until the group ends, after the last caller.
                comms.handles.iter().for_each(|&handle| unsafe { nccl.abort_comm(handle) });
                drop(comms.lock());
                // Inside NCCL this wait could end during the exit, when CUDA destroys the graphs.
                os::poll_until(|| Ok(!comms.has_live_graphs()))?;
                exit_delay = ExitDelay::acquire(ABORT_EXIT_DELAY);
                while exit_delay.is_none() {
                    std::thread::park();
                }
                Ok(())
            });
        });
    }

    /// Returns whether `call_lock` was free at some time within `timeout`.
    fn wait_until_unlocked(&self, timeout: Duration) -> bool {
        matches!(os::poll_with_timeout(timeout, || Ok(self.try_lock().is_some())), Ok(true))
    }

    /// Runs `task` on a thread for each item, since freeing one handle can wait for the kernels of
    /// another. After `timeout` the threads continue in the background.
    fn run_on_threads<Item: Send + 'static>(
        self: &Arc<Self>,
        items: Vec<Item>,
        timeout: Duration,
        task: fn(&Self, Item),
    ) {
        let (sender, receiver) = channel::<()>();
        for item in items {
            let (comms, sender) = (self.clone(), sender.clone());
            let _ = spawn_nccl_thread("hetu-nccl-close", self.gpu, move || {
                task(&comms, item);
                drop(sender);
            });
        }
        drop(sender);
        if receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            prioritize_shutdown_hooks();
        }
    }
}
