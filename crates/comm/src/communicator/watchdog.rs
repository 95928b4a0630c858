//! Monitors the work that no caller waits in: queued GPU work and buffered sends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hetu_control::POLL_INTERVAL;
use hetu_core::os::{self, lock};
use hetu_core::{Error, ErrorKind, Result};

use super::{Communicator, FailureCallback};
use crate::request::{self, Phase};
use crate::transport::gpu::GpuTransport;

const ACKNOWLEDGMENT_TIMEOUT: Duration = Duration::from_millis(500);

/// Polls some of a GPU transport's work once, and returns whether it is complete.
type PollFunction = fn(&GpuTransport) -> Result<bool>;

impl Communicator {
    /// Makes a failure of queued work end the process, for callers that cannot receive errors.
    pub fn enable_exit_on_failure(&self) {
        self.exits_on_failure.store(true, Relaxed);
    }

    pub fn set_failure_callback(&self, callback: Option<FailureCallback>) {
        lock(&self.failure_notification).callback = callback;
    }

    /// Waits for this rank's requests, queued GPU work and replays, and returns any failure so far.
    pub fn synchronize(&self) -> Result<()> {
        self.check_usable()?;
        ensure!(
            !self.gpu_transport.get().is_some_and(|it| it.captured_calls().has_open_capture()),
            "synchronize cannot wait for calls under CUDA graph capture; end the capture first"
        );
        request::wait_for_requests(&self.group, Phase::Complete);
        self.wait_for_gpu_work(GpuTransport::poll_work_and_replays)
    }

    /// Starts the consistency checker and the watchdog thread.
    pub(super) fn start_watchdog(self: &Arc<Self>) -> Result<()> {
        self.group.start_consistency_checker();
        let weak_comm = Arc::downgrade(self);
        os::spawn_thread("hetu-watchdog", move || {
            std::thread::sleep(POLL_INTERVAL);
            while weak_comm.upgrade().is_some_and(|comm| comm.run_watchdog_step()) {
                std::thread::sleep(POLL_INTERVAL);
            }
        })
    }

    /// Returns false once the communicator has been closed, or has failed and no replay needs it.
    fn run_watchdog_step(&self) -> bool {
        let is_closed = lock(&self.is_closed);
        self.host_router.make_background_progress();
        let has_gated_calls =
            || self.gpu_transport.get().is_some_and(|it| it.captured_calls().has_gated_calls());
        !*is_closed && (self.poll_gpu_work(GpuTransport::poll_work).is_ok() || has_gated_calls())
    }

    /// The transport's poll function applies the timeouts and reports stalls.
    pub(super) fn wait_for_gpu_work(&self, poll: PollFunction) -> Result<()> {
        let result = os::poll_until(|| self.poll_gpu_work(poll));
        if result.is_err() && *lock(&self.is_closed) {
            self.fail_launched_replays();
        }
        result
    }

    /// During a close the watchdog has stopped, but a launched replay may yet reach a blocked gate.
    fn fail_launched_replays(&self) {
        let Some(calls) = self.gpu_transport.get().map(GpuTransport::captured_calls) else {
            return;
        };
        // If a query fails, the GPU runs no more replays.
        let _ = os::poll_until(|| {
            let Err(failure) = self.group.check_error() else { return Ok(true) };
            if calls.block_gates() {
                self.release_streams(&failure);
            }
            Ok(!calls.has_gated_calls() || calls.have_launched_replays_completed()?)
        });
    }

    /// Returns whether the work is complete. A failure releases the streams that wait for it.
    fn poll_gpu_work(&self, poll: PollFunction) -> Result<bool> {
        let result = self.group.poll_async_error();
        result.and_then(|()| self.gpu_transport.get().map_or(Ok(true), poll)).map_err(|cause| {
            let cause = self.group.abort(cause);
            // An interrupted wait leaves the group, and its queued work, intact.
            if let Err(failure) = self.group.check_error() {
                self.release_streams(&failure);
            }
            cause
        })
    }

    /// Notifies the program first, because a released stream lets it read an invalid result.
    fn release_streams(&self, failure: &Error) {
        if self.exits_on_failure.load(Relaxed) {
            os::exit_with_error(&self.describe_failure(failure));
        }
        let Some(gpu_transport) = self.gpu_transport.get() else { return };
        let mut notification = lock(&self.failure_notification);
        // A replay that starts after the first notification needs another one.
        let has_replay = gpu_transport.captured_calls().block_gates();
        if !std::mem::replace(&mut notification.is_delivered, true) || has_replay {
            let has_unfinished_work = has_replay || gpu_transport.has_unfinished_work();
            let may_complete_invalid = gpu_transport.may_complete_with_invalid_data();
            let has_invalid_results =
                has_unfinished_work || may_complete_invalid && failure.kind == ErrorKind::Mismatch;
            if has_invalid_results {
                self.group.record_lost_work();
            }
            if let Some(callback) = notification.callback.take_if(|_| has_invalid_results) {
                callback(failure);
            }
            if may_complete_invalid {
                self.group.acknowledge_failure();
                // An aborted kernel forwards invalid data, with which a peer's kernel can complete.
                if has_unfinished_work {
                    self.group.wait_for_acknowledgments(ACKNOWLEDGMENT_TIMEOUT);
                }
            }
        }
        gpu_transport.release_streams();
        if has_replay {
            gpu_transport.captured_calls().release_gates();
        }
    }

    pub(super) fn describe_failure(&self, cause: &Error) -> String {
        format!("queued work on {}: {cause}", self.group.format_ranks(&[self.rank()]))
    }
}
