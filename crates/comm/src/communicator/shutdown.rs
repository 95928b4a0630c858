//! Interrupts, closes and destroys a communicator.

use std::sync::Arc;

use hetu_control::{POLL_INTERVAL, ShutdownHook, report_unhandled_failure};
use hetu_core::os::{self, lock};
use hetu_core::{Result, trace};

use super::Communicator;
use crate::request::{self, Phase};
use crate::transport::gpu::GpuTransport;

impl Communicator {
    /// Ends the waits of calls in progress, so that the communicator can be closed. With a
    /// `reason`, such as "raised ValueError", the other ranks stop waiting for this one.
    pub fn interrupt(&self, reason: Option<String>) {
        if self.fork_generation.is_current() {
            if reason.is_some() {
                self.group.announce_close(reason.clone());
            }
            if !request::list_group_requests(&self.group).is_empty() {
                // Worker threads ignore the interrupt.
                let rank = self.group.format_ranks(&[self.rank()]);
                let reason = reason.as_deref().unwrap_or("has closed its communicator");
                self.group.abort(error!(Peer, "{rank} {reason} while requests were pending"));
            }
            self.group.set_interrupted(true);
        }
    }

    /// Notifies the other ranks, waits for queued work, and releases the transports' resources.
    /// Returns a failure that no caller has received yet. Later calls fail.
    fn close(&self) -> Result<()> {
        if !self.fork_generation.is_current() {
            return Ok(());
        }
        let was_failure_reported = self.group.is_failure_reported();
        // A request that has yet to queue its GPU work needs the watchdog.
        request::wait_for_requests(&self.group, Phase::Issued);
        if std::mem::replace(&mut *lock(&self.is_closed), true) {
            return Ok(());
        }
        self.group.set_interrupted(false);
        let host_driven_result = self.wait_for_gpu_work(GpuTransport::poll_host_driven_work);
        // Announced before waiting, so that two ranks cannot each wait for a call from the other.
        self.group.announce_close(None);
        let gpu_result =
            host_driven_result.and_then(|()| self.wait_for_gpu_work(GpuTransport::poll_work));
        request::wait_for_requests(&self.group, Phase::Complete);
        self.mailbox.fail_messages(&error!(Invalid, "the communicator is closed"));
        let result = gpu_result
            .and_then(|()| self.group.check_error())
            .and_then(|()| self.verify_gpu_calls())
            .and_then(|()| self.host_router.flush())
            .and_then(|()| self.wait_for_gpu_work(GpuTransport::poll_buffered_sends))
            .map_err(|cause| self.group.abort(cause));
        if let Some(gpu_transport) = self.gpu_transport.get() {
            gpu_transport.close();
        }
        self.group.mark_closed();
        trace::flush_events();
        if was_failure_reported || self.group.is_idle_abort() { Ok(()) } else { result }
    }

    /// Calls between devices are compared off the data path, possibly after they have completed.
    fn verify_gpu_calls(&self) -> Result<()> {
        match self.gpu_transport.get().is_some_and(GpuTransport::spans_devices) {
            true => self.group.wait_until_verified(),
            false => Ok(()),
        }
    }

    /// Closes the communicator where no caller can receive an error.
    pub fn close_and_report_error(&self) {
        if let Err(cause) = self.close() {
            report_unhandled_failure(&self.describe_failure(&cause));
        }
    }

    /// Closes the communicator and drops this handle. A forked child, which has none of its
    /// mappings or threads, leaks the handle instead.
    pub fn destroy(self: Arc<Self>) -> Result<()> {
        let result = self.close();
        if !self.fork_generation.is_current() {
            std::mem::forget(self);
        } else if self.host_router.has_unreceived_messages() {
            self.drop_when_received();
        }
        result
    }

    /// Keeps the copies of buffered sends until their receivers have read them.
    fn drop_when_received(self: Arc<Self>) {
        let comm = self.clone();
        let spawn_result = os::spawn_thread("hetu-drain", move || {
            while comm.host_router.has_unreceived_messages() {
                std::thread::sleep(POLL_INTERVAL);
                // Reads the receivers' close notices. The error only says that the group is closed.
                let _ = comm.group.poll_async_error();
            }
        });
        if spawn_result.is_err() {
            std::mem::forget(self);
        }
    }
}

impl ShutdownHook for Communicator {
    fn uses_mpi(&self) -> bool {
        self.group.get_mpi_comm().is_some()
    }

    fn shut_down(&self) {
        self.close_and_report_error();
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.close_and_report_error();
    }
}
