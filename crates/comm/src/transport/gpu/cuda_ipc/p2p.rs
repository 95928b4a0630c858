//! Point-to-point operations between ranks on one device.

use hetu_control::{Direction, P2pOp, TagSpace};
use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::Span;
use smallvec::SmallVec;

use super::backlog;
use super::command_ring::{QueueId, RECEIVER, SENDER};
use super::completion::Completion;
use super::deferred_launch::launch_through_step;
use super::request::{LaunchMode, Request};
use super::transport::CudaIpcTransport;
use crate::transport::gpu::interface::{ExchangeOptions, P2pBatch, PendingP2p};

/// A send of up to this many bytes is copied, so that its stream does not wait for the receive.
const MAX_BUFFERED_SEND_BYTES: usize = 4 << 20;

/// The started operations of one exchange. The thread that started them must finish them.
#[derive(Default)]
struct StartedOps(SmallVec<[PendingCompletion; 1]>);

/// The waits that remain to be queued for one started operation.
struct PendingCompletion {
    /// Empty for an operation in the backlog. `post_backlog` adds those of the whole backlog.
    completions: SmallVec<[Completion; 1]>,
    transport: CudaIpcTransport,
    request: Request,
}

/// Posts each operation of `batches`, or adds it to this thread's backlog.
pub fn start_batches(
    options: ExchangeOptions,
    batches: &[P2pBatch],
) -> Result<Box<dyn PendingP2p>> {
    let mut started_ops = Box::<StartedOps>::default();
    let result = batches.iter().try_for_each(|batch| {
        let transport = batch.get_transport();
        for op in &batch.ops {
            let stream = op.stream.expect("an operation on device memory has a stream");
            started_ops.0.push(start_op(transport, options, op, stream)?);
        }
        Ok(())
    });
    match result.and_then(|()| launch_through_step(0)) {
        Ok(()) => Ok(started_ops),
        // The streams must still wait for the started operations, which use their buffers.
        Err(cause) => Err(cause).inspect_err(|_| _ = started_ops.finish()),
    }
}

fn start_op(
    transport: &CudaIpcTransport,
    ExchangeOptions { tag_space, is_standalone }: ExchangeOptions,
    op: &P2pOp,
    stream: Stream,
) -> Result<PendingCompletion> {
    let local_rank = transport.local_rank;
    let peer = transport.find_local_rank(op.peer).expect("the router checked can_reach");
    // SAFETY: the backlog and the completion keep `buffer` only until the `PendingCompletion` is
    // dropped, which precedes the end of the exchange that borrows it.
    let buffer = unsafe { op.buffer.extend_lifetime() };
    let (participant, sender, receiver, input, output) = match op.direction {
        Direction::Send => (SENDER, local_rank, peer, buffer, Span::EMPTY),
        Direction::Receive => (RECEIVER, peer, local_rank, Span::EMPTY, buffer),
    };
    let is_buffered = participant == SENDER
        && tag_space == TagSpace::P2p
        && input.len() <= MAX_BUFFERED_SEND_BYTES;
    let mode = match (is_buffered, is_standalone) {
        _ if stream.is_capturing()? => LaunchMode::Captured,
        (true, _) => LaunchMode::Buffered,
        (false, true) => LaunchMode::Standalone,
        (false, false) => LaunchMode::Grouped,
    };
    let (queue, descriptor) = (QueueId::Messages { tag_space, sender, receiver }, op.descriptor);
    let launch_step = (!is_standalone).then_some(op.launch_step);
    let request =
        Request { queue, participant, descriptor, input, output, stream, mode, launch_step };
    let completion = if is_standalone {
        Some(transport.post_request(&request)?)
    } else {
        backlog::post_or_defer(transport, request)?
    };
    Ok(PendingCompletion {
        completions: completion.into_iter().collect(),
        transport: transport.clone(),
        request,
    })
}

impl PendingP2p for StartedOps {
    fn post_deferred(&mut self) -> Result<()> {
        self.0.first_mut().map_or(Ok(()), PendingCompletion::post_backlog)
    }

    fn launch_through_step(&mut self, step: u32) -> Result<()> {
        launch_through_step(step)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        // Every launch precedes every wait, which can block the launch's hardware queue.
        self.0.iter().try_for_each(PendingCompletion::launch_required_ops)?;
        self.0.into_iter().try_for_each(PendingCompletion::finish)
    }
}

impl PendingCompletion {
    fn launch_required_ops(&self) -> Result<()> {
        let Some(step) = self.request.launch_step else { return Ok(()) };
        launch_through_step(step)?;
        let slot = self.completions.first().map(Completion::slot);
        slot.map_or(Ok(()), |slot| self.transport.launch_earlier_posts(&self.request, slot))
    }

    fn post_backlog(&mut self) -> Result<()> {
        backlog::post_all().map(|completions| self.completions.extend(completions))
    }

    fn finish(mut self) -> Result<()> {
        // On a stream, every store to `ready` must precede every wait for `done`.
        self.post_backlog()?;
        self.completions.drain(..).try_for_each(Completion::finish)
    }
}

impl Drop for PendingCompletion {
    fn drop(&mut self) {
        backlog::clear();
        // Only an error leaves this operation's launch deferred.
        let _ = self.request.launch_step.map(launch_through_step);
    }
}
