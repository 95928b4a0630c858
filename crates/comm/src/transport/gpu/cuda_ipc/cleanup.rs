//! Frees send buffers and closes imported mappings. Both can wait for all queued GPU work, so they
//! have their own thread: the watchdog and `close` must not block behind a stalled stream.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use hetu_core::Result;
use hetu_core::device::cuda;
use hetu_core::os::{self, lock};

use super::transport::{CudaIpcTransport, DeviceState};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// The interval while the import cache is over its byte limit.
const SHORT_POLL_INTERVAL: Duration = Duration::from_micros(250);
/// How long `shut_down` waits for the thread, which then finishes in the background.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

impl CudaIpcTransport {
    pub(super) fn spawn_cleanup_thread(&self) -> Result<()> {
        let transport = self.clone();
        os::spawn_thread("hetu-cleanup", move || {
            let cleanup = transport.cleanup.clone();
            cleanup.thread.get_or_init(thread::current);
            if transport.gpu.cuda_device().is_some() {
                cuda::set_relaxed_capture_mode();
            }
            transport.reclaim_until_closed();
            transport.free_all_resources();
            if transport.has_graphs() {
                cleanup.is_closed.store(true, SeqCst);
                transport.wait_for_graphs();
            }
            drop(transport);
            cleanup.is_closed.store(true, SeqCst);
        })
    }

    /// Wakes the cleanup thread. Memory that a peer has freed stays allocated until it is unmapped.
    pub(super) fn wake_cleanup_thread(&self) {
        self.cleanup.thread.get().inspect(|thread| thread.unpark());
    }

    fn reclaim_until_closed(&self) {
        let mut last_export_check = Instant::now();
        // If initialization fails, the transport is dropped without `shut_down`.
        while !self.cleanup.is_close_requested.load(SeqCst) && Arc::strong_count(&self.state) > 1 {
            self.free_unused_captured_ops();
            let mut state = lock(&self.state);
            let has_queued_work = self.has_queued_work();
            if last_export_check.elapsed() >= POLL_INTERVAL {
                last_export_check = Instant::now();
                state.ipc_cache.log_freed_exports();
                state.ipc_cache.expire_virtual_memory(has_queued_work);
            }
            self.reclaim_buffers_and_read_logs(&mut state);
            let evicted_mappings = state.ipc_cache.imports.evict(has_queued_work);
            let is_over_limit = state.ipc_cache.imports.is_over_limit();
            let unmap_guard = lock(&self.cleanup.unmap_lock);
            // Queued work may depend on later calls, which need `state`. Without any, holding
            // `state` keeps new calls from prolonging the wait.
            let state = (!has_queued_work && !self.has_graphs()).then_some(state);
            drop((evicted_mappings, unmap_guard, state));
            thread::park_timeout(if is_over_limit { SHORT_POLL_INTERVAL } else { POLL_INTERVAL });
        }
    }

    /// If true, replays may be queued without this transport's knowledge.
    fn has_graphs(&self) -> bool {
        !lock(&self.captured_ops).is_empty()
    }

    fn free_unused_captured_ops(&self) {
        // After an abort no kernel accesses a buffer.
        let is_peer_stopped = |local_rank: usize| {
            self.ring.is_aborted() || self.group.has_exited(self.group_ranks[local_rank])
        };
        // Two statements, so that the buffers are freed after `captured_ops` is unlocked.
        let unused_ops = lock(&self.captured_ops).take_unused_ops(is_peer_stopped);
        drop(unused_ops);
    }

    /// Keeps the ring and the mappings of a closed transport while graphs use them.
    fn wait_for_graphs(&self) {
        while self.has_graphs() {
            thread::sleep(POLL_INTERVAL);
            self.free_unused_captured_ops();
        }
        self.close_unused_imports(&mut lock(&self.state));
    }

    fn has_queued_work(&self) -> bool {
        if !lock(&self.captured_ops).list_missing_ranks().is_empty() {
            return true;
        }
        let mut pending = lock(&self.pending);
        pending.retire_completed();
        pending.find_oldest_op(false).is_some()
    }

    fn reclaim_buffers_and_read_logs(&self, state: &mut DeviceState) {
        // Two statements, so that the buffers are freed after `pending` is unlocked.
        let retired_buffers = lock(&self.pending).take_retired_buffers();
        drop(retired_buffers);
        state.ipc_cache.poll_peers();
    }

    /// Bounds the retained memory when the caller allocates faster than the cleanup thread runs.
    pub(super) fn reclaim_before_post(&self, state: &mut DeviceState) {
        self.reclaim_buffers_and_read_logs(state);
        if state.ipc_cache.imports.has_freed_entries()
            && !self.has_queued_work()
            && !self.has_graphs()
        {
            state.ipc_cache.imports.evict(false);
        }
    }

    pub(super) fn close_unused_imports(&self, state: &mut DeviceState) {
        let _unmap_guard = lock(&self.cleanup.unmap_lock);
        lock(&self.pending).drop_unused_mappings();
        state.ipc_cache.imports.evict_unused();
    }

    fn free_all_resources(&self) {
        let mut state = lock(&self.state);
        // A stream may not have reached its wait on a flag yet, although the flag is set.
        let _ = self.gpu.synchronize_device();
        let send_buffers = lock(&self.pending).take_all_buffers();
        drop(send_buffers);
        state.auxiliary_streams.clear();
        state.ipc_cache.close_virtual_memory();
        self.close_unused_imports(&mut state);
    }

    /// Fails the incomplete operations, releases all streams, and frees all resources.
    pub(super) fn shut_down(&self) {
        let oldest_op = {
            let mut pending = lock(&self.pending);
            pending.retire_completed();
            pending.find_oldest_op(true)
        };
        match oldest_op {
            Some(op) => {
                let rank = self.group.format_ranks(&[self.group.rank()]);
                self.group.abort(error!(
                    Peer,
                    "{rank} closed its communicator before {} completed", op.descriptor
                ));
                self.abort_pending_ops();
            }
            None => self.ring.release_gate(self.local_rank),
        }
        self.cleanup.is_close_requested.store(true, SeqCst);
        self.wake_cleanup_thread();
        let _ = os::poll_with_timeout(CLOSE_TIMEOUT, || Ok(self.cleanup.is_closed.load(SeqCst)));
    }
}
