//! Starts point-to-point operations on several transports in an order that cannot deadlock.

use hetu_control::TagSpace;
use hetu_core::Result;
use hetu_core::device::{OwnedStream, Stream};
use smallvec::SmallVec;

use super::interface::{ExchangeOptions, P2pBatch, PendingP2p};
use super::replay::OpenCall;

/// Operations that have been started, but that the callers' streams do not wait for yet.
#[derive(Default)]
pub struct PendingExchange {
    pending_ops: SmallVec<[Box<dyn PendingP2p>; 1]>,
    forks: Vec<StreamFork>,
    pub(super) captured_calls: Vec<OpenCall>,
}

/// An auxiliary stream that runs the operations of `caller_stream` on one connection.
struct StreamFork {
    connection_key: usize,
    caller_stream: Stream,
    auxiliary_stream: OwnedStream,
}

impl PendingExchange {
    pub(super) fn start(
        tag_space: TagSpace,
        batches: &mut [P2pBatch],
        is_concurrent: bool,
    ) -> Result<Self> {
        let mut exchange = Self::default();
        match exchange.start_batches(tag_space, batches, is_concurrent) {
            Ok(()) => Ok(exchange),
            // The streams must still wait for the started operations, which use their buffers.
            Err(cause) => Err(cause).inspect_err(|_| _ = exchange.finish()),
        }
    }

    fn start_batches(
        &mut self,
        tag_space: TagSpace,
        batches: &mut [P2pBatch],
        is_concurrent: bool,
    ) -> Result<()> {
        let op_count: usize = batches.iter().map(|batch| batch.ops.len()).sum();
        let options = ExchangeOptions { tag_space, is_standalone: op_count == 1 && !is_concurrent };
        // Operations that do not block their stream start first. The sort is stable, and gives the
        // transport types the same order on all ranks.
        batches.sort_by_key(|batch| (batch.transport.blocks_stream(), batch.transport.name()));
        let nonblocking_count = batches.partition_point(|batch| !batch.transport.blocks_stream());
        let (nonblocking_batches, blocking_batches) = batches.split_at_mut(nonblocking_count);
        self.start_each_transport_type(options, nonblocking_batches)?;
        // Each connection runs one kernel. On one stream, a kernel that waits for a peer would delay
        // the next kernel, whose message that peer may need first.
        if is_concurrent || tag_space == TagSpace::P2p && has_several_connections(blocking_batches)
        {
            self.move_to_auxiliary_streams(blocking_batches)?;
        }
        self.start_each_transport_type(options, blocking_batches)
    }

    fn start_each_transport_type(
        &mut self,
        options: ExchangeOptions,
        sorted_batches: &[P2pBatch],
    ) -> Result<()> {
        for batches in sorted_batches.chunk_by(|a, b| a.transport.name() == b.transport.name()) {
            self.pending_ops.extend(batches[0].transport.start_p2p(options, batches)?);
        }
        Ok(())
    }

    fn move_to_auxiliary_streams(&mut self, batches: &mut [P2pBatch]) -> Result<()> {
        for P2pBatch { transport, ops } in batches {
            for op in ops {
                let key = transport.get_connection_key(op.peer);
                op.stream = op.stream.map(|stream| self.fork_stream(key, stream)).transpose()?;
            }
        }
        Ok(())
    }

    /// Returns the auxiliary stream for `connection_key` and `caller_stream`. On first use it is
    /// created, and waits for the work now queued on `caller_stream`.
    fn fork_stream(&mut self, connection_key: usize, caller_stream: Stream) -> Result<Stream> {
        let is_match = |fork: &&StreamFork| {
            fork.connection_key == connection_key && fork.caller_stream == caller_stream
        };
        if let Some(fork) = self.forks.iter().find(is_match) {
            return Ok(*fork.auxiliary_stream);
        }
        let auxiliary_stream = OwnedStream::create_auxiliary(caller_stream.gpu())?;
        auxiliary_stream.wait_stream(caller_stream)?;
        let stream = *auxiliary_stream;
        self.forks.push(StreamFork { connection_key, caller_stream, auxiliary_stream });
        Ok(stream)
    }

    /// Posts the operations whose queues were full. It may wait for their peers.
    pub fn post_deferred(&mut self) -> Result<()> {
        self.pending_ops.iter_mut().try_for_each(|pending| pending.post_deferred())
    }

    pub fn launch_through_step(&mut self, step: u32) -> Result<()> {
        self.pending_ops.iter_mut().try_for_each(|pending| pending.launch_through_step(step))
    }

    /// Makes later work on the callers' streams wait for the operations.
    pub fn finish(self) -> Result<()> {
        self.pending_ops.into_iter().try_for_each(PendingP2p::finish)?;
        self.forks
            .iter()
            .try_for_each(|fork| fork.caller_stream.wait_stream(*fork.auxiliary_stream))?;
        self.captured_calls.into_iter().try_for_each(OpenCall::finish)
    }
}

fn has_several_connections(batches: &[P2pBatch]) -> bool {
    let mut keys = batches
        .iter()
        .flat_map(|batch| batch.ops.iter().map(|op| batch.transport.get_connection_key(op.peer)));
    let first_key = keys.next();
    keys.any(|key| Some(key) != first_key)
}
