//! Detects stalled and failed operations, and releases this rank's streams. It never calls CUDA.

use std::fmt::Display;
use std::sync::MutexGuard;
use std::time::Duration;

use hetu_control::{RequiredRanks, StallInfo, StallMonitor};
use hetu_core::os::{self, lock};
use hetu_core::{Error, ErrorKind, Result};

use super::command_ring::{QueueId, RECEIVER};
use super::pending::{MAX_BUFFERED_BYTES, PendingOps, PostedOp};
use super::request::{LaunchMode, Request};
use super::transport::CudaIpcTransport;

/// How long an abort waits for kernels that may have started before it.
const RUNNING_KERNEL_TIMEOUT: Duration = Duration::from_secs(1);

impl CudaIpcTransport {
    /// Locks `pending`, or returns the group's failure. The check happens under the lock, so that
    /// `abort_pending_ops` sees every change made through the guard.
    pub(super) fn lock_pending_or_fail(&self) -> Result<MutexGuard<'_, PendingOps>> {
        let pending = lock(&self.pending);
        self.group.check_error()?;
        if self.ring.is_gate_open(self.local_rank) {
            return Ok(pending);
        }
        drop(pending);
        let symptom = error!(Peer, "another rank on {} has aborted", self.gpu);
        Err(self.group.abort_with_root_cause(symptom))
    }

    /// Checks the oldest pending operation for a stall, and returns whether all have completed.
    /// Buffered sends, which no stream waits for, count only with `include_buffered`.
    pub(super) fn poll_pending_ops(&self, include_buffered: bool) -> Result<bool> {
        let mut pending = self.lock_pending_or_fail()?;
        pending.retire_completed();
        let previous_monitor = pending.stall_monitor.take();
        let Some(oldest_op) = pending.find_oldest_op(include_buffered) else { return Ok(true) };
        let is_complete = !include_buffered && !pending.has_unbuffered_ops();
        drop(pending);
        let mut monitor = previous_monitor
            .filter(|(sequence_number, _)| *sequence_number == oldest_op.sequence_number)
            .map_or_else(StallMonitor::start, |(_, monitor)| monitor);
        let stall = self.describe_stall(oldest_op, oldest_op.descriptor);
        match monitor.check_stall(&self.group, &stall) {
            Ok(()) => {
                lock(&self.pending).stall_monitor = Some((oldest_op.sequence_number, monitor));
            }
            // The sends to other peers must still be delivered.
            Err(cause) if include_buffered && self.is_send_unreceived(oldest_op, &cause) => {
                lock(&self.pending).cancel_sends(oldest_op.queue);
            }
            Err(cause) => return Err(cause),
        }
        Ok(is_complete)
    }

    /// Returns whether no replayed send is waiting in this rank's memory for its receiver.
    pub(super) fn poll_replayed_sends(&self) -> Result<bool> {
        let mut captured_ops = lock(&self.captured_ops);
        let previous_monitor = captured_ops.stall_monitor.take();
        let send = captured_ops.find_unreceived_send(|local_rank| {
            let rank = self.group_ranks[local_rank];
            !self.group.has_closed(rank) && !self.group.has_exited(rank)
        });
        drop(captured_ops);
        let Some((descriptor, receiver)) = send else { return Ok(true) };
        let operation = format_args!("a replayed send of {descriptor}");
        let mut monitor = previous_monitor.unwrap_or_else(StallMonitor::start);
        monitor.check_stall(
            &self.group,
            &StallInfo::new(operation, vec![self.group_ranks[receiver]]),
        )?;
        lock(&self.captured_ops).stall_monitor = Some(monitor);
        Ok(false)
    }

    /// Whether `cause` says only that the receiver of a buffered send exited without receiving it.
    fn is_send_unreceived(&self, op: PostedOp, cause: &Error) -> bool {
        op.mode == LaunchMode::Buffered
            && cause.kind == ErrorKind::Peer
            && self.group.check_error().is_ok()
            && !self.ring.has_posted(op.slot, RECEIVER)
    }

    /// Cancels the operations that have not started, and unblocks this rank's streams.
    pub(super) fn abort_pending_ops(&self) {
        lock(&self.pending).retire_completed();
        self.ring.abort();
        let _ =
            os::poll_with_timeout(RUNNING_KERNEL_TIMEOUT, || Ok(!self.may_have_running_kernel()));
        lock(&self.pending).force_flags();
        lock(&self.captured_ops).release_waits();
        self.ring.release_gate(self.local_rank);
    }

    fn may_have_running_kernel(&self) -> bool {
        if lock(&self.captured_ops).may_have_running_kernel() {
            return true;
        }
        lock(&self.pending).iter_running_ops().any(|(op, launcher)| {
            let process = self.group.get_process(self.get_group_rank(op.queue, launcher));
            process.is_some_and(|process| process.is_alive())
        })
    }

    /// The stall of a `request` that waits for capacity in its queue.
    pub(super) fn describe_full_queue(&self, request: &Request) -> StallInfo {
        let (descriptor, depth) = (request.descriptor, self.ring.get_depth(request.queue));
        let operation = match request.queue {
            QueueId::Collectives => {
                format!("{descriptor} beyond the limit of {depth} queued collectives")
            }
            QueueId::Messages { .. } => format!(
                "{descriptor} beyond the per-peer limit of {depth} queued messages \
                 or {} GiB of buffered sends",
                MAX_BUFFERED_BYTES >> 30
            ),
        };
        let oldest_op = lock(&self.pending).get_oldest_op(request.queue);
        match oldest_op {
            Some(op) => self.describe_stall(op, operation),
            None => StallInfo::new(operation, Vec::new()),
        }
    }

    fn describe_stall(&self, op: PostedOp, operation: impl Display) -> StallInfo {
        let (ring, PostedOp { queue, slot, .. }) = (&self.ring, op);
        let list_ranks = |predicate: &dyn Fn(usize) -> bool| {
            let participants = slot.participants().filter(|&participant| predicate(participant));
            participants.map(|participant| self.get_group_rank(queue, participant)).collect()
        };
        StallInfo {
            stream_pending_ranks: list_ranks(&|participant| !ring.is_ready(slot, participant)),
            required_ranks: RequiredRanks::Only(list_ranks(&|_| true)),
            ..StallInfo::new(
                operation,
                list_ranks(&|participant| !ring.has_posted(slot, participant)),
            )
        }
    }
}
