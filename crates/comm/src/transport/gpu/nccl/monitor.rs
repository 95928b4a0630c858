//! Detects the completion, failure or stall of work that is queued on NCCL.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use hetu_control::{CallCounts, Group, OpDescriptor, OpType, StallInfo, StallMonitor};
use hetu_core::Result;
use hetu_core::device::{Capture, Event, Stream, cuda};
use hetu_core::os::{self, lock};

use super::communicators::Communicators;

/// How often a stalled rank requests the call counts of the peers that lag behind it.
const PROGRESS_REQUEST_INTERVAL: Duration = Duration::from_millis(400);

/// The work that was queued since the monitor last took it. The communicators' lock guards it.
#[derive(Default)]
pub struct QueuedWork {
    /// An event after the last operation on each stream.
    completion_events: Vec<(Stream, Event)>,
    last_descriptor: Option<OpDescriptor>,
    /// The captures that have operations. The router monitors their replays.
    captures: Vec<Weak<Capture>>,
}

impl QueuedWork {
    /// Records the completion event of the operation that was just queued on `stream`.
    #[inline]
    pub fn record_completion(&mut self, stream: Stream, descriptor: OpDescriptor) -> Result<()> {
        if let Some(capture) = stream.get_capture()? {
            self.captures
                .retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(&capture));
            self.captures.push(Arc::downgrade(&capture));
            return Ok(());
        }
        self.last_descriptor = Some(descriptor);
        match self.completion_events.iter().find(|(event_stream, _)| *event_stream == stream) {
            Some((_, event)) => event.record(stream),
            None => {
                Event::record_new(stream).map(|event| self.completion_events.push((stream, event)))
            }
        }
    }
}

pub struct WorkMonitor {
    group: Arc<Group>,
    comms: Arc<Communicators<QueuedWork>>,
    /// Held while the communicators are polled or closed.
    state: Mutex<MonitorState>,
}

#[derive(Default)]
struct MonitorState {
    work: Option<MonitoredWork>,
    is_aborted: bool,
    /// Whether the abort ended work that was not known to have completed.
    has_aborted_work: bool,
}

struct MonitoredWork {
    target: WaitTarget,
    /// This rank's call counts when monitoring began.
    call_counts: Vec<CallCounts>,
    stall_monitor: StallMonitor,
    /// The elapsed time of `stall_monitor` at which the next progress request is due.
    next_request_time: Duration,
}

enum WaitTarget {
    /// Queued kernels. `result` is set when their completion events have passed.
    Kernels { last_descriptor: OpDescriptor, result: Arc<OnceLock<Result<()>>> },
    /// A caller that is blocked inside NCCL, and holds the communicators' lock.
    BlockedCaller,
}

impl WaitTarget {
    fn describe_stall(&self, missing_ranks: Vec<usize>) -> StallInfo {
        match *self {
            Self::BlockedCaller => StallInfo::new("a call inside NCCL", missing_ranks),
            Self::Kernels { last_descriptor, .. } => match last_descriptor.op_type() {
                OpType::P2p => StallInfo::new(last_descriptor, missing_ranks),
                _ => StallInfo::new_requiring_all(last_descriptor, missing_ranks),
            },
        }
    }
}

impl WorkMonitor {
    pub fn new(group: Arc<Group>, comms: Arc<Communicators<QueuedWork>>) -> Self {
        Self { group, comms, state: Mutex::default() }
    }

    /// Checks the queued work for failures and stalls, and returns whether all of it has completed.
    /// After an abort it returns the group's failure.
    pub fn poll_work(&self) -> Result<bool> {
        let (group, mut state) = (&*self.group, lock(&self.state));
        let checker =
            group.consistency_checker().expect("GPU initialization starts the consistency checker");
        if state.is_aborted {
            return self.comms.check_usable(group).map(|()| false);
        }
        while !self.comms.is_closed() {
            let work = match &mut state.work {
                Some(work) => work,
                None => {
                    let Some(target) = self.take_queued_work()? else { break };
                    state.work.insert(MonitoredWork {
                        target,
                        call_counts: checker.get_call_counts(),
                        stall_monitor: StallMonitor::start(),
                        next_request_time: PROGRESS_REQUEST_INTERVAL,
                    })
                }
            };
            self.poll_async_errors().map_err(|symptom| group.abort_with_root_cause(symptom))?;
            let is_complete = match &work.target {
                WaitTarget::Kernels { result, .. } => result.get().cloned().transpose()?.is_some(),
                WaitTarget::BlockedCaller => self.comms.try_lock().is_some(),
            };
            if is_complete {
                // A peer's aborted kernel can complete this rank's with invalid data.
                group.poll_async_error()?;
                state.work = None;
                continue;
            }
            let mut missing_ranks = checker.find_lagging_ranks(&work.call_counts);
            if missing_ranks.is_empty() {
                // A later call that stalls can block the query of this work's events.
                missing_ranks = checker.find_lagging_ranks(&checker.get_call_counts());
            }
            if work.stall_monitor.elapsed() >= work.next_request_time {
                work.next_request_time += PROGRESS_REQUEST_INTERVAL;
                checker.request_call_counts(&missing_ranks)?;
            }
            let stall = work.target.describe_stall(missing_ranks);
            return work.stall_monitor.check_stall(group, &stall).map(|()| false);
        }
        Ok(true)
    }

    /// Returns `None` if nothing has been queued since the last call.
    fn take_queued_work(&self) -> Result<Option<WaitTarget>> {
        let Some(mut queued_work) = self.comms.try_lock() else {
            return Ok(Some(WaitTarget::BlockedCaller));
        };
        let Some(last_descriptor) = queued_work.last_descriptor.take() else { return Ok(None) };
        let result = spawn_event_poller(std::mem::take(&mut queued_work.completion_events))?;
        Ok(Some(WaitTarget::Kernels { last_descriptor, result }))
    }

    /// Returns an error that NCCL has detected in the background.
    pub fn check_async_errors(&self) -> Result<()> {
        let _state = lock(&self.state);
        let result = if self.comms.is_closed() { Ok(()) } else { self.poll_async_errors() };
        result.map_err(|symptom| self.group.abort_with_root_cause(symptom))
    }

    /// The caller holds `state`, and has found the communicators open.
    fn poll_async_errors(&self) -> Result<()> {
        let nccl = self.comms.nccl;
        // A thread that holds the lock of a nonblocking communicator polls it itself.
        let guard = nccl.is_nonblocking().then(|| self.comms.try_lock());
        if matches!(guard, Some(None)) {
            return Ok(());
        }
        // SAFETY: `close_communicators` locks `state` before it frees the handles, and `guard`
        // excludes other users of a nonblocking communicator.
        let poll_status = |&comm| unsafe { nccl.poll_status(comm) }.map(drop);
        self.comms.handles().iter().try_for_each(poll_status)
    }

    /// Whether any queued operation is not known to have completed with valid results.
    pub fn has_unfinished_work(&self) -> bool {
        self.has_unfinished_work_locked(&lock(&self.state))
    }

    fn has_unfinished_work_locked(&self, state: &MonitorState) -> bool {
        if self.comms.is_closed() {
            return state.has_aborted_work;
        }
        let is_unfinished = |work: &MonitoredWork| match &work.target {
            WaitTarget::Kernels { result, .. } => !matches!(result.get(), Some(Ok(()))),
            WaitTarget::BlockedCaller => true,
        };
        state.work.as_ref().is_some_and(is_unfinished)
            || self.comms.try_lock().is_none_or(|queued_work| queued_work.last_descriptor.is_some())
    }

    /// Frees the communicators. If the group has failed, that also aborts their kernels.
    pub fn close_communicators(&self) {
        let (group, mut state) = (&*self.group, lock(&self.state));
        if self.comms.is_closed() {
            return;
        }
        if let Some(mut queued_work) = self.comms.try_lock() {
            self.comms.set_captures(std::mem::take(&mut queued_work.captures));
        }
        if group.check_error().is_err() {
            let has_aborted_work = self.has_unfinished_work_locked(&state);
            *state = MonitorState { work: None, is_aborted: true, has_aborted_work };
            return self.comms.abort();
        }
        state.work = None;
        if self.comms.has_live_graphs() {
            return self.comms.abort_after_peers(|| {
                let _ = group.poll_async_error();
                group.iter_peers().any(|rank| !group.has_closed(rank) && !group.has_exited(rank))
            });
        }
        let mut stall_monitor = StallMonitor::start();
        let Some(checker) = group.consistency_checker().filter(|_| group.can_use_control_plane())
        else {
            return self.comms.destroy(|| false);
        };
        // A peer is pending until it has made the calls that match this rank's, or has exited.
        self.comms.destroy(|| {
            let ranks = checker.find_lagging_ranks(&checker.get_call_counts());
            !ranks.is_empty()
                && checker.request_call_counts(&ranks).is_ok()
                && stall_monitor
                    .check_stall(group, &StallInfo::new("a buffered send", ranks))
                    .is_ok()
        });
    }
}

/// Waits for `events` on a new thread, which sets the returned cell. Querying an event blocks while
/// the program is in a copy behind stalled work, and the watchdog must stay free to abort that work.
fn spawn_event_poller(events: Vec<(Stream, Event)>) -> Result<Arc<OnceLock<Result<()>>>> {
    let result_cell = Arc::new(OnceLock::new());
    let poller_cell = result_cell.clone();
    os::spawn_thread("hetu-nccl-poll", move || {
        cuda::set_relaxed_capture_mode();
        let result =
            events.into_iter().try_for_each(|(_, event)| os::poll_until(|| event.is_complete()));
        poller_cell.get_or_init(|| result);
    })?;
    Ok(result_cell)
}
