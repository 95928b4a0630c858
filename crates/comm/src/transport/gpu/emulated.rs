//! The transport between emulated GPUs on different nodes. It has NCCL's stream semantics, and
//! moves the data with the host transport from the thread of an emulated stream.

use std::sync::{Arc, Mutex};

use hetu_control::{P2pOp, TagSpace};
use hetu_core::Result;
use hetu_core::device::{Event, Gpu};
use hetu_core::os::lock;

use super::interface::{DeviceTransport, ExchangeOptions, P2pBatch, PendingP2p};
use crate::transport::host::HostRouter;

pub struct EmulatedTransport {
    host: Arc<HostRouter>,
    /// Recorded after the last exchange of each [`TagSpace`]. As on an NCCL communicator, the
    /// exchanges of one tag space run in the order in which they were queued or launched.
    completion_events: [Mutex<Arc<Event>>; 2],
}

impl EmulatedTransport {
    /// Collective over the group of `host`.
    pub fn new(host: &HostRouter, gpu: Gpu) -> Result<Self> {
        Ok(Self {
            host: Arc::new(host.create_inter_node_router()?),
            completion_events: [Event::new(gpu)?, Event::new(gpu)?]
                .map(|event| Arc::new(event).into()),
        })
    }

    /// Queues all `ops` as one host task on the first stream, ordered with the other streams.
    fn queue_ops(&self, tag_space: TagSpace, ops: &[P2pOp]) -> Result<()> {
        let completion_event = lock(&self.completion_events[tag_space as usize]);
        let mut other_streams = ops.iter().filter_map(|op| op.stream);
        let Some(stream) = other_streams.next() else { return Ok(()) };
        other_streams.clone().try_for_each(|other_stream| stream.wait_stream(other_stream))?;
        completion_event.queue_external_wait(stream)?;
        // SAFETY: a span's memory stays valid until the work queued on it has completed.
        let extend_lifetime = |op: &P2pOp| op.with_buffer(unsafe { op.buffer.extend_lifetime() });
        let (host, ops): (_, Vec<_>) =
            (self.host.clone(), ops.iter().map(extend_lifetime).collect());
        stream.queue_host_task(move || {
            let group = host.group();
            let result = group.check_error().and_then(|()| host.exchange_p2p(tag_space, &ops));
            result.map_err(|cause| group.abort(cause))
        })?;
        completion_event.record_external(stream)?;
        other_streams.try_for_each(|other_stream| other_stream.wait_stream(stream))
    }
}

impl DeviceTransport for EmulatedTransport {
    fn name(&self) -> &'static str {
        "MPI"
    }

    fn can_reach(&self, _peer: usize) -> bool {
        true
    }

    fn start_p2p(
        &self,
        options: ExchangeOptions,
        batches: &[P2pBatch],
    ) -> Result<Option<Box<dyn PendingP2p>>> {
        for batch in batches {
            batch.get_transport::<Self>().queue_ops(options.tag_space, &batch.ops)?;
        }
        Ok(None)
    }

    fn poll_work(&self) -> Result<bool> {
        self.poll_host_driven_work()
    }

    fn poll_host_driven_work(&self) -> Result<bool> {
        self.host.make_background_progress();
        let [first_event, second_event] = &self.completion_events;
        Ok(lock(first_event).is_complete()? && lock(second_event).is_complete()?)
    }

    fn poll_buffered_sends(&self) -> Result<bool> {
        self.host.flush().map(|()| true)
    }
}
