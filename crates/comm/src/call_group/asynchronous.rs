//! Starts a call group as a request, and orders blocking calls after the pending requests.

use std::sync::{Arc, Mutex, Weak};

use hetu_control::P2pOp;
use hetu_core::Result;
use hetu_core::device::{Event, Stream};
use hetu_core::os::{lock, run_as_library_thread};
use smallvec::SmallVec;

use super::plan::Plan;
use super::schedule::find_hazards;
use super::{CallGroup, CopyDirection};
use crate::communicator::{Communicator, validate_stream};
use crate::request::{self, Footprint, IssuedWork, Job, Request, Task};

impl CallGroup<'static> {
    /// Returns without waiting for other ranks. If the group is invalid, nothing has started.
    pub(super) fn start_request(mut self) -> Result<Arc<Request>> {
        self.validate_request()?;
        let (footprint, streams) = (self.create_footprint(), self.list_streams());
        let (task, is_nonblocking): (Task, _) = if let Some(&stream) = streams.first() {
            let events = streams.into_iter().map(Event::record_new).collect::<Result<Vec<_>>>()?;
            // A host call waits for other ranks, and so does the first GPU call.
            let only_queues_work = (self.calls.iter())
                .all(|(comm, operation)| comm.gpu().is_some() && operation.get_stream().is_some());
            let task = move |request: &Arc<Request>| {
                let queue_work = |auxiliary_stream| {
                    self.calls.iter_mut().for_each(|call| call.1.replace_stream(auxiliary_stream));
                    self.run_in_request(&|| {})
                };
                request.issue_gpu_work(stream, &events, queue_work).map(Some)
            };
            (Box::new(task), only_queues_work)
        } else if let Some(ops) = self.get_independent_messages() {
            (Box::new(move |request| self.post_messages(&ops, request).map(Some)), true)
        } else {
            let is_empty = self.calls.is_empty();
            let task = move |request: &Arc<Request>| {
                self.run_in_request(&|| request.mark_issued()).map(|()| None)
            };
            (Box::new(task), is_empty)
        };
        let request = Request::start(footprint, task, is_nonblocking);
        if is_nonblocking {
            request.check_start()?;
        }
        Ok(request)
    }

    fn validate_request(&self) -> Result<()> {
        ensure!(
            self.views.values().all(|view| !view.has_callback),
            "a view of an asynchronous group has a `copy` callback; it must be null"
        );
        let mut gpu = None;
        for (comm, operation) in &self.calls {
            validate_async_call(comm, operation.get_stream())?;
            let Some(stream) = operation.get_stream() else { continue };
            let (first_gpu, gpu) = (*gpu.get_or_insert(stream.gpu()), stream.gpu());
            ensure!(
                first_gpu.is_same_device(gpu),
                "the calls of one request must be on one GPU, but are on {first_gpu} and {gpu}"
            );
        }
        let has_self_message = (self.calls.iter())
            .any(|(comm, operation)| operation.as_p2p().is_some_and(|op| op.peer == comm.rank()));
        // The plan matches the messages that a rank sends to itself.
        if has_self_message { Plan::new(self).map(drop) } else { Ok(()) }
    }

    /// The calls, if all are host messages to peers of one communicator and need no plan.
    fn get_independent_messages(&self) -> Option<SmallVec<[P2pOp<'static>; 2]>> {
        let first_comm = &self.calls.first()?.0;
        let ops = self.calls.iter().map(|(comm, operation)| {
            let op = operation.as_p2p().copied();
            op.filter(|op| Arc::ptr_eq(comm, first_comm) && op.peer != comm.rank())
        });
        ops.collect::<Option<_>>().filter(|_| {
            find_hazards(self).iter().all(|it| !it.has_earlier_writer && !it.has_later_writer)
        })
    }

    fn post_messages(self, ops: &[P2pOp<'static>], request: &Arc<Request>) -> Result<IssuedWork> {
        let comm = self.calls[0].0.clone();
        comm.check_usable()?;
        self.copy_views(CopyDirection::ToBuffer)?;
        let (request, group, weak_comm) =
            (request.clone(), Mutex::new(self), Arc::downgrade(&comm));
        let finish_request = move |result: Result<()>| {
            let group = lock(&group);
            let result = result.and_then(|()| group.copy_views(CopyDirection::ToView));
            request.finish(result.map_err(|cause| group.calls[0].0.abort(cause)))
        };
        // Posting can fail other requests.
        if run_as_library_thread(|| comm.mailbox().post_async(ops, Box::new(finish_request))) {
            request::submit_job(Arc::new(ProgressLoop(weak_comm.clone())));
        }
        // An error reaches the request through its callback.
        let advance_messages =
            move || _ = weak_comm.upgrade().map(|it| it.mailbox().make_progress());
        Ok(IssuedWork::Messages(Box::new(advance_messages)))
    }

    fn run_in_request(&self, on_issued: &dyn Fn()) -> Result<()> {
        match &self.calls[..] {
            [(comm, operation)] if self.views.is_empty() => operation.run(comm),
            _ => self
                .copy_views(CopyDirection::ToBuffer)
                .and_then(|()| self.run_with_hook(on_issued)),
        }
    }
}

impl CallGroup<'_> {
    /// Orders the calls, which are about to block, after the requests that they depend on.
    #[cold]
    pub(super) fn wait_for_dependencies(&self) -> Result<()> {
        request::wait_for_dependencies(|| self.create_footprint(), &self.list_streams())
    }

    /// Copies all views to their buffers again, as a request may have written to them since, or
    /// copies the results to them.
    pub(super) fn copy_views(&self, direction: CopyDirection) -> Result<()> {
        let mut calls = self.calls.iter().filter(|_| !self.views.is_empty());
        calls.try_for_each(|(_, operation)| self.copy_call_views(operation, direction))
    }

    fn create_footprint(&self) -> Footprint {
        let mut footprint = Footprint::default();
        for (comm, operation) in &self.calls {
            footprint.add_call(comm.group(), operation.as_p2p(), operation.get_stream());
            for access in operation.get_accesses() {
                footprint.add_region(self.get_region(access.span), access.is_write);
            }
        }
        footprint
    }

    fn list_streams(&self) -> SmallVec<[Stream; 1]> {
        let mut streams = SmallVec::new();
        for stream in self.calls.iter().filter_map(|(_, operation)| operation.get_stream()) {
            if !streams.contains(&stream) {
                streams.push(stream);
            }
        }
        streams
    }
}

pub(super) fn validate_async_call(comm: &Communicator, stream: Option<Stream>) -> Result<()> {
    comm.check_usable()?;
    if comm.group().get_mpi_comm().is_some_and(|(comm, _)| !comm.mpi.is_thread_multiple()) {
        return Err(error!(
            Unavailable,
            "asynchronous calls need MPI_THREAD_MULTIPLE, but the program has initialized \
                     MPI with a lower thread level"
        ));
    }
    stream.map_or(Ok(()), |stream| validate_stream(stream, comm.gpu().unwrap_or(stream.gpu())))
}

/// Advances a communicator's asynchronous host messages while the program computes.
struct ProgressLoop(Weak<Communicator>);

impl Job for ProgressLoop {
    fn run_job(self: Arc<Self>) {
        self.0.upgrade().inspect(|comm| comm.mailbox().run_progress_loop());
    }
}
