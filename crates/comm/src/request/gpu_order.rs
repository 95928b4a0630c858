//! Orders the requests' GPU work through events, and detects its completion.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use hetu_core::Result;
use hetu_core::device::{Event, OwnedStream, Stream};
use hetu_core::reduce::load_postponed_kernels;

use super::footprint::{Dependency, Footprint};
use super::gpu_work::GpuWork;
use super::{IssuedWork, Job, Phase, Request, scheduler, submit_job};

impl Request {
    /// Has `queue_work` queue this request's work on an auxiliary stream of the GPU of
    /// `caller_stream`, after `caller_events` and the requests that it depends on.
    pub(crate) fn issue_gpu_work(
        &self,
        caller_stream: Stream,
        caller_events: &[Event],
        queue_work: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<IssuedWork> {
        load_postponed_kernels()?;
        let predecessors = list_gpu_predecessors(&self.footprint);
        let mut earlier_work = predecessors.iter().filter_map(|request| request.get_gpu_work());
        let stream = match earlier_work.clone().find_map(|work| work.take_stream(caller_stream)) {
            Some(stream) => stream,
            None => OwnedStream::create_auxiliary(caller_stream.gpu())?,
        };
        // These come first, since they add the stream to the caller's capture.
        caller_events.iter().try_for_each(|event| event.queue_wait(*stream))?;
        earlier_work.try_for_each(|work| work.queue_wait(*stream))?;
        // After an error too, the buffers are in use until the stream has run what was queued.
        let queue_result = queue_work(*stream).map_err(|cause| self.abort_groups(cause));
        if queue_result.is_err() && stream.is_capturing()? {
            // Captured work never runs by itself, so the request can fail at once.
            queue_result.clone()?;
        }
        Ok(IssuedWork::Gpu(GpuWork::record(stream)?, queue_result))
    }
}

/// The requests whose queued GPU work a call must follow, without those that another one follows.
pub(super) fn list_gpu_predecessors(footprint: &Footprint) -> Vec<Arc<Request>> {
    let must_follow = |later: &Footprint, earlier: &Request| {
        later.find_dependency(&earlier.footprint) > Some(Dependency::QueueOrder)
    };
    let candidates = scheduler::list_requests(|request| {
        request.get_gpu_work().is_some() && must_follow(footprint, request)
    });
    let mut predecessors: Vec<Arc<Request>> = Vec::new();
    for request in candidates.into_iter().rev() {
        let is_follower = |later: &Arc<Request>| {
            must_follow(&later.footprint, &request) && later.has_same_capture(&request)
        };
        if !predecessors.iter().any(is_follower) {
            predecessors.push(request);
        }
    }
    predecessors
}

pub(super) fn start_gpu_poller() {
    if !HAS_GPU_POLLER.swap(true, SeqCst) {
        submit_job(Arc::new(GpuPoller));
    }
}

/// Completes the requests whose GPU work has ended, until none has any.
struct GpuPoller;

/// Whether a [`GpuPoller`] is queued or running.
static HAS_GPU_POLLER: AtomicBool = AtomicBool::new(false);

impl Job for GpuPoller {
    fn run_job(self: Arc<Self>) {
        const MAX_SLEEP: Duration = Duration::from_millis(5);
        let list_queued = || scheduler::list_requests(|request| request.get_gpu_work().is_some());
        let mut advanced_at = Instant::now();
        loop {
            let requests = list_queued();
            if requests.is_empty() {
                HAS_GPU_POLLER.store(false, SeqCst);
                // A request may have been issued after the list was made.
                if list_queued().is_empty() || HAS_GPU_POLLER.swap(true, SeqCst) {
                    return;
                }
            }
            for request in requests {
                request.make_progress();
                if request.state.has_reached(Phase::Complete) {
                    advanced_at = Instant::now();
                }
            }
            std::thread::sleep((advanced_at.elapsed() / 16).min(MAX_SLEEP));
        }
    }
}
