//! Requests: calls that complete after the function that starts them has returned.
//!
//! A request runs once the earlier ones that it depends on allow it (`footprint`, `scheduler`), on a
//! worker thread (`workers`) or on the thread that waits for it.

mod footprint;
mod gpu_order;
mod gpu_work;
mod scheduler;
mod state;
mod workers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use hetu_control::{Group, POLL_INTERVAL, is_interrupt_requested};
use hetu_core::device::Stream;
use hetu_core::os::doorbell::{Doorbell, Flag};
use hetu_core::os::fork::ForkGeneration;
use hetu_core::os::{lock, run_as_library_thread};
use hetu_core::{Error, ErrorKind, Result};

use self::footprint::Dependency;
pub(crate) use self::footprint::Footprint;
use self::gpu_order::{list_gpu_predecessors, start_gpu_poller};
use self::gpu_work::GpuWork;
pub(crate) use self::scheduler::{has_pending_requests, has_started_requests};
pub(crate) use self::state::Phase;
use self::state::{Callback, RequestState};
pub(crate) use self::workers::{Job, submit_job};

/// Runs the calls. If it returns work that remains, that work completes the request.
pub(crate) type Task = Box<dyn FnOnce(&Arc<Request>) -> Result<Option<IssuedWork>> + Send>;

pub(crate) enum IssuedWork {
    /// Posted host messages, with a function that advances them.
    Messages(Box<dyn Fn() + Send + Sync>),
    /// Queued GPU work, with the result of queuing it.
    Gpu(GpuWork, Result<()>),
}

pub struct Request {
    state: RequestState<Task, Result<()>>,
    footprint: Footprint,
    issued_work: OnceLock<IssuedWork>,
    /// Set by the one thread that completes the request.
    is_finishing: AtomicBool,
    fork_generation: ForkGeneration,
}

impl Request {
    /// Starts `task`. With `is_nonblocking` it runs now, unless an earlier request blocks it.
    pub(crate) fn start(footprint: Footprint, task: Task, is_nonblocking: bool) -> Arc<Self> {
        let request = Arc::new(Self {
            state: RequestState::new(task),
            footprint,
            issued_work: OnceLock::new(),
            is_finishing: AtomicBool::new(false),
            fork_generation: ForkGeneration::current(),
        });
        scheduler::add_request(&request);
        if is_nonblocking {
            request.try_run();
        } else if request.state.has_reached(Phase::Ready) {
            submit_job(request.clone());
        }
        request
    }

    /// Returns false if `timeout` passes first, which leaves the request pending. `Duration::MAX`
    /// is no limit. Returns the error of a failed request.
    pub fn wait(self: &Arc<Self>, timeout: Duration) -> Result<bool> {
        self.check_process()?;
        self.wait_for_phase(Phase::Complete, timeout);
        ensure!(
            timeout.is_zero() || !self.is_in_open_capture(),
            "the host cannot wait for a request under CUDA graph capture; make the stream wait for it"
        );
        self.check_outcome()
    }

    /// Makes later work on `stream` wait for a request on GPU arrays. For any other, blocks.
    ///
    /// # Safety
    /// `stream` is 0 or a live stream on the request's GPU.
    pub unsafe fn queue_wait(self: &Arc<Self>, stream: usize) -> Result<()> {
        self.check_process()?;
        self.wait_for_phase(Phase::Issued, Duration::MAX);
        match self.get_gpu_work() {
            Some(work) => {
                // SAFETY: the caller guarantees that the stream is live on this GPU.
                work.join_stream(unsafe { Stream::from_raw(work.gpu, stream) })?;
                self.check_outcome()
            }
            None => self.wait(Duration::MAX),
        }
        .map(drop)
    }

    /// Runs `callback` on the thread that completes the request, or now if it has completed.
    pub fn add_callback(&self, callback: Callback<Result<()>>) -> Result<()> {
        self.check_process().map(|()| self.state.add_callback(callback))
    }

    /// Returns the error of a task that has run on this thread, as it counts as reported.
    pub(crate) fn check_start(self: &Arc<Self>) -> Result<()> {
        match self.issued_work.get() {
            Some(IssuedWork::Gpu(_, Err(_))) => self.wait(Duration::MAX),
            _ => self.check_outcome(),
        }
        .map(drop)
    }

    /// Returns whether the request is complete, or its error.
    fn check_outcome(&self) -> Result<bool> {
        let Some(outcome) = self.state.get_outcome() else { return Ok(false) };
        // Reading a group's error marks it as reported, so that closing does not return it again.
        let mark_reported = || self.footprint.iter_groups().for_each(|it| _ = it.check_error());
        outcome.map(|()| true).inspect_err(|_| mark_reported())
    }

    fn check_process(&self) -> Result<()> {
        ensure!(
            self.fork_generation.is_current(),
            "a forked process cannot use its parent's request"
        );
        Ok(())
    }

    fn wait_for_phase(self: &Arc<Self>, phase: Phase, timeout: Duration) {
        const YIELD_DURATION: Duration = Duration::from_micros(500);
        let (mut started_at, mut next_check) = (None, POLL_INTERVAL);
        while !self.state.has_reached(phase) {
            // A task cannot be paused, so only a wait without a limit may run one.
            if timeout == Duration::MAX {
                self.run_awaited_tasks(phase);
            }
            self.make_progress();
            if self.state.has_reached(phase) || self.is_in_open_capture() {
                return;
            }
            let elapsed = started_at.get_or_insert_with(Instant::now).elapsed();
            if elapsed >= next_check {
                next_check = elapsed + POLL_INTERVAL;
                self.check_cancellation();
            }
            match timeout.checked_sub(elapsed).filter(|remaining| !remaining.is_zero()) {
                None => return,
                Some(_) if elapsed < YIELD_DURATION => std::thread::yield_now(),
                Some(remaining) => self.state.sleep_until(phase, remaining.min(POLL_INTERVAL)),
            }
        }
    }

    /// Runs the request's task, or its blocker's, on this thread if no worker has claimed it.
    fn run_awaited_tasks(self: &Arc<Self>, phase: Phase) {
        // A task with host messages can continue after it is issued, and so outlast this wait.
        // Another group's task would neither end with this request's failure nor report its own.
        let can_run_blocker = |blocker: &Arc<Self>| {
            !blocker.footprint.has_host_messages()
                && self.footprint.has_same_groups(&blocker.footprint)
        };
        let is_blocked = !self.state.has_reached(Phase::Ready);
        let blocker = is_blocked.then(|| scheduler::get_blocker(self)).flatten();
        blocker.filter(can_run_blocker).inspect(|blocker| blocker.try_run());
        if matches!(phase, Phase::Complete) || !self.footprint.has_host_messages() {
            self.try_run();
        }
    }

    /// Advances the issued work without blocking.
    fn make_progress(self: &Arc<Self>) {
        match self.issued_work.get() {
            Some(IssuedWork::Messages(advance_messages)) => run_as_library_thread(advance_messages),
            Some(IssuedWork::Gpu(work, queue_result)) => match work.is_complete() {
                // A failed group releases its streams, so the event alone does not show success.
                Ok(true) if self.complete_gpu_predecessors() => self.finish(
                    queue_result.clone().and_then(|()| self.check_groups(Group::check_error)),
                ),
                Ok(_) => {}
                Err(cause) => self.finish(Err(cause)),
            },
            None => {}
        }
    }

    /// Returns whether the GPU requests that this one follows are complete, which keeps their order.
    fn complete_gpu_predecessors(self: &Arc<Self>) -> bool {
        let predecessors = scheduler::list_earlier_requests(self, |earlier| {
            self.has_same_capture(earlier)
                && self.footprint.find_dependency(&earlier.footprint) > Some(Dependency::QueueOrder)
        });
        predecessors.iter().all(|earlier| {
            earlier.make_progress();
            earlier.state.has_reached(Phase::Complete)
        })
    }

    /// Returns the first error of `check`, which does not count as reported.
    fn check_groups(&self, check: fn(&Group) -> Result<()>) -> Result<()> {
        run_as_library_thread(|| self.footprint.iter_groups().try_for_each(|group| check(&group)))
    }

    /// Fails the groups on an interrupt, and ends the request if it is blocked in a failed group.
    #[cold]
    fn check_cancellation(self: &Arc<Self>) {
        if is_interrupt_requested() {
            self.abort_groups(error!(Interrupted, "interrupted in the wait for a request"));
        }
        if !self.state.has_reached(Phase::Ready)
            && let Err(cause) = self.check_groups(Group::poll_async_error)
            && self.state.try_claim(Phase::Blocked).is_some()
        {
            self.finish(Err(cause));
        }
    }

    fn try_run(self: &Arc<Self>) {
        let Some(task) = self.state.try_claim(Phase::Ready) else { return };
        let result = catch_unwind(AssertUnwindSafe(|| task(self))).unwrap_or_else(|_| {
            Err(error!(System, "internal error in a request, please report it"))
        });
        let Ok(Some(work)) = result else { return self.finish(result.map(drop)) };
        self.issued_work.get_or_init(|| work);
        self.mark_issued();
        if self.get_gpu_work().is_some() {
            start_gpu_poller();
        }
    }

    /// Records that only the requests that depend on this one's data still have to wait for it.
    pub(crate) fn mark_issued(self: &Arc<Self>) {
        self.state.advance_to(Phase::Issued);
        scheduler::update_request(self);
    }

    /// Completes the request, unless another thread does.
    pub(crate) fn finish(self: &Arc<Self>, result: Result<()>) {
        if self.is_finishing.swap(true, SeqCst) {
            return;
        }
        let result =
            result.map_err(|cause| run_as_library_thread(|| self.propagate_failure(cause)));
        self.get_gpu_work().inspect(|work| work.release_resources());
        self.state.complete(result);
        scheduler::update_request(self);
    }

    /// Fails the request's groups, and those of the later requests that depend on its data.
    #[cold]
    fn propagate_failure(self: &Arc<Self>, cause: Error) -> Error {
        let cause = self.abort_groups(cause);
        let mut is_later = false;
        let dependents = scheduler::list_requests(|other| {
            let dependency = is_later.then(|| other.footprint.find_dependency(&self.footprint));
            is_later |= Arc::ptr_eq(other, self);
            dependency.flatten() == Some(Dependency::Data)
        });
        dependents.iter().for_each(|dependent| _ = dependent.abort_groups(cause.clone()));
        cause
    }

    /// Returns the groups' first error.
    #[cold]
    fn abort_groups(&self, cause: Error) -> Error {
        // The call has been accepted, so its failure cannot leave the communicator usable.
        let cause = match cause.kind {
            ErrorKind::Invalid => Error::new(ErrorKind::System, cause),
            _ => cause,
        };
        self.footprint.iter_groups().for_each(|group| group.record_lost_work());
        self.footprint.iter_groups().fold(cause, |cause, group| group.abort(cause))
    }

    /// Whether both have GPU work, which is in the same capture or in none.
    fn has_same_capture(&self, other: &Self) -> bool {
        let work = self.get_gpu_work().zip(other.get_gpu_work());
        work.is_some_and(|(work, other_work)| work.has_same_capture(other_work))
    }

    fn is_in_open_capture(&self) -> bool {
        self.get_gpu_work().is_some_and(GpuWork::is_in_open_capture)
    }

    fn get_gpu_work(&self) -> Option<&GpuWork> {
        match self.issued_work.get()? {
            IssuedWork::Gpu(work, _) => Some(work),
            IssuedWork::Messages(_) => None,
        }
    }
}

impl Job for Request {
    fn is_obsolete(&self) -> bool {
        self.state.has_reached(Phase::Running)
    }

    fn run_job(self: Arc<Self>) {
        self.try_run();
    }
}

/// Orders a blocking call after the requests that it depends on. It waits for those on the host,
/// and makes `streams` wait for those on a GPU.
pub(crate) fn wait_for_dependencies(
    create_footprint: impl Fn() -> Footprint,
    streams: &[Stream],
) -> Result<()> {
    let footprint = create_footprint();
    if scheduler::has_blocker(&footprint) {
        // A placeholder request gives the wait the handling of failures and interrupts.
        Request::start(create_footprint(), Box::new(|_| Ok(None)), true).wait(Duration::MAX)?;
    }
    streams.iter().try_for_each(|&stream| {
        let predecessors = list_gpu_predecessors(&footprint);
        let mut earlier_work = predecessors.iter().filter_map(|request| request.get_gpu_work());
        earlier_work.try_for_each(|work| work.queue_wait(stream))
    })
}

/// Waits until the current requests of `group` have reached `phase`.
pub(crate) fn wait_for_requests(group: &Arc<Group>, phase: Phase) {
    // A sparse receive is never issued, but needs no more from this rank once it may run.
    let counts_as_issued = |request: &Request| {
        request.footprint.has_only_host_receives() && request.state.has_reached(Phase::Ready)
    };
    for request in list_group_requests(group) {
        if !(matches!(phase, Phase::Issued) && counts_as_issued(&request)) {
            request.wait_for_phase(phase, Duration::MAX);
        }
    }
}

pub(crate) fn list_group_requests(group: &Arc<Group>) -> Vec<Arc<Request>> {
    scheduler::list_requests(|request| request.footprint.has_group(group))
}
