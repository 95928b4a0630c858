//! The communicator's collectives: validation, and dispatch to the host or the GPU.

use std::sync::Arc;

use hetu_control::descriptor::validate_location;
use hetu_control::{
    AllToAllvArgs, CollectiveArgs, Direction, OpDescriptor, OpType, P2pOp, TagSpace,
};
use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::{DType, Scratch, Span, copy_span};
use hetu_core::reduce::ReduceOp;
use hetu_core::trace::TraceRange;

use super::Communicator;
use crate::algorithm::coalesced::{self, BucketLimits};
use crate::block_list::BlockListArgs;
use crate::host_collectives;
use crate::transport::NativeCollectives;
use crate::transport::gpu::{self, GpuTransport, OpenCall};

impl Communicator {
    /// Runs a collective on host arrays, or queues one on GPU arrays.
    #[inline]
    pub fn run_collective(self: &Arc<Self>, args: &CollectiveArgs) -> Result<()> {
        let args = args.validate(self.rank(), self.size())?;
        if args.overwrites_input(self.rank()) {
            return self.run_with_overlapping_buffers(&args);
        }
        self.with_collective(args.descriptor, args.stream, |gpu_transport| {
            self.dispatch_collective(&args, gpu_transport)
        })
    }

    #[cold]
    fn run_with_overlapping_buffers(self: &Arc<Self>, args: &CollectiveArgs) -> Result<()> {
        if args.descriptor.op_type() == OpType::AllToAll
            && args.input == args.output
            && let Some(native) = self.get_native_collectives(args.stream)
            && native.supports_in_place_all_to_all()
        {
            return self.with_collective(args.descriptor, None, |_| native.run_collective(args));
        }
        let input_copy = Scratch::from_copy(args.input, args.stream)?;
        self.run_collective(&CollectiveArgs { input: input_copy.span(), ..*args })
    }

    #[inline(always)]
    fn dispatch_collective(
        &self,
        args: &CollectiveArgs,
        gpu_transport: Option<&GpuTransport>,
    ) -> Result<()> {
        match gpu_transport.zip(args.stream) {
            _ if self.size() == 1 => copy_span(args.input, args.output, args.stream),
            Some((gpu_transport, stream)) => gpu_transport.run_collective(args, stream),
            None => host_collectives::run_collective(&self.host_router, args),
        }
    }

    /// Runs a collective on a validated list of host arrays.
    pub(crate) fn run_block_list(self: &Arc<Self>, args: BlockListArgs) -> Result<()> {
        self.with_collective(args.base.descriptor, None, |_| {
            match self.get_native_collectives(None) {
                Some(native) if !args.has_overlap(self.rank()) => native.run_block_list(args),
                _ => args.run_packed(|args| self.dispatch_collective(args, None)),
            }
        })
    }

    /// The native host collectives among all ranks, if the call is on host arrays.
    fn get_native_collectives(&self, stream: Option<Stream>) -> Option<&dyn NativeCollectives> {
        self.host_router.get_group_collectives().filter(|_| stream.is_none())
    }

    /// Returns when all ranks have called it. It does not wait for queued GPU work.
    pub fn barrier(self: &Arc<Self>) -> Result<()> {
        let descriptor = OpDescriptor::new_barrier();
        self.with_collective(descriptor, None, |_| match self.size() {
            1 => Ok(()),
            _ => host_collectives::run_barrier(&self.host_router, descriptor),
        })
    }

    /// Reduces each `[input, output]` pair. An output is its input, or overlaps no other array.
    pub(crate) fn all_reduce_coalesced(
        self: &Arc<Self>,
        pairs: &[[Span; 2]],
        dtype: DType,
        op: ReduceOp,
        stream: Option<Stream>,
    ) -> Result<()> {
        let descriptor = coalesced::create_descriptor(pairs, dtype, op, stream)?;
        self.with_collective(descriptor, stream, |gpu_transport| {
            if let Some(native) = self.get_native_collectives(stream)
                && native.try_all_reduce_coalesced(descriptor, pairs)?
            {
                return Ok(());
            }
            let limits = match stream.is_none() && self.host_router.is_single_node() {
                true => BucketLimits::LOW_LATENCY,
                false => BucketLimits::DEFAULT,
            };
            coalesced::all_reduce_in_buckets(descriptor, pairs, stream, limits, |args| {
                self.dispatch_collective(args, gpu_transport)
            })
        })
    }

    pub(crate) fn validate_all_to_allv(&self, args: &AllToAllvArgs) -> Result<()> {
        let (dtype, rank, size) = (args.descriptor.dtype(), self.rank(), self.size());
        for (buffer, counts, name) in
            [(args.input, args.send_counts, "input"), (args.output, args.recv_counts, "output")]
        {
            ensure!(
                counts.len() == size,
                "{name}_counts has {} entries, but must have one for each of {size} ranks",
                counts.len()
            );
            let element_count = buffer.len() / dtype.size();
            let total_count: u128 = counts.iter().map(|&count| count as u128).sum();
            ensure!(
                element_count as u128 == total_count,
                "{name} has {element_count} elements, but {name}_counts sums to {total_count}"
            );
            validate_location(buffer, dtype, args.stream)?;
        }
        let (send_count, recv_count) = (args.send_counts[rank], args.recv_counts[rank]);
        ensure!(
            send_count == recv_count,
            "rank {rank} sends itself input_counts[{rank}] = {send_count} elements, which must \
             equal output_counts[{rank}] = {recv_count}"
        );
        Ok(())
    }

    /// An all-to-all whose blocks differ in size.
    pub(crate) fn all_to_allv(self: &Arc<Self>, args: &AllToAllvArgs) -> Result<()> {
        self.validate_all_to_allv(args)?;
        let (descriptor, stream) = (args.descriptor.with_stream(args.stream), args.stream);
        let has_overlap = args.input.overlaps(args.output);
        let input_copy = has_overlap.then(|| Scratch::from_copy(args.input, stream)).transpose()?;
        let input = input_copy.as_ref().map_or(args.input, Scratch::span);
        let args = AllToAllvArgs { descriptor, input, ..*args };
        self.with_collective(descriptor, stream, |gpu_transport| {
            if let Some(native) = self.get_native_collectives(stream)
                && native.try_all_to_allv(&args)?
            {
                return Ok(());
            }
            let ops =
                args.iter_p2p_ops(Direction::Receive).chain(args.iter_p2p_ops(Direction::Send));
            let (self_ops, peer_ops): (Vec<P2pOp>, Vec<P2pOp>) =
                ops.partition(|op| op.peer == self.rank());
            let (self_receive, self_send) = (self_ops[0], self_ops[1]);
            copy_span(self_send.buffer, self_receive.buffer, stream)?;
            self.dispatch_p2p(&peer_ops, gpu_transport)?;
            if stream.is_none() && !self.host_router.is_single_node() {
                // Each rank has checked only its own counts, so it waits for the others' checks.
                host_collectives::run_barrier(&self.host_router, descriptor)?;
            }
            Ok(())
        })
    }

    /// A collective that consists of `ops` to other ranks. A rank with no `ops` calls it too.
    pub fn run_p2p_collective(
        self: &Arc<Self>,
        descriptor: OpDescriptor,
        ops: &[P2pOp],
        stream: Option<Stream>,
    ) -> Result<()> {
        self.with_collective(descriptor.with_stream(stream), stream, |gpu_transport| {
            self.dispatch_p2p(ops, gpu_transport)
        })
    }

    fn dispatch_p2p(&self, ops: &[P2pOp], gpu_transport: Option<&GpuTransport>) -> Result<()> {
        let Some(gpu_transport) = gpu_transport else {
            return self.host_router.exchange_p2p(TagSpace::Collective, ops);
        };
        ops.iter().try_for_each(|op| self.log_gpu_p2p(gpu_transport, op))?;
        gpu::exchange_transfers(TagSpace::Collective, &[(gpu_transport, ops)])
    }

    /// Checks the communicator, traces and logs the collective, and aborts the group if `body`
    /// fails. `body` gets the GPU transport if there is a `stream`.
    #[inline(always)]
    pub(super) fn with_collective<T>(
        self: &Arc<Self>,
        descriptor: OpDescriptor,
        stream: Option<Stream>,
        body: impl FnOnce(Option<&GpuTransport>) -> Result<T>,
    ) -> Result<T> {
        self.check_usable()?;
        let _trace_range = TraceRange::begin(&descriptor);
        let gpu_transport = stream
            .map(|stream| self.get_or_init_gpu_transport(stream, Some(descriptor)))
            .transpose()?;
        if gpu_transport.is_none() && descriptor.op_type() != OpType::Barrier {
            self.host_router.check_reachable(0..self.size())?;
        }
        let captured_call = match gpu_transport.zip(stream) {
            Some((transport, stream)) => self.begin_if_captured(transport, stream, descriptor)?,
            None => None,
        };
        self.group.log_collective(descriptor)?;
        let result = body(gpu_transport)
            .and_then(|output| captured_call.map_or(Ok(()), |call| call.finish()).map(|()| output));
        result.map_err(|cause| self.abort(cause))
    }

    /// If `stream` is in a capture, adds the start of the collective to its graph.
    #[inline(never)]
    fn begin_if_captured(
        &self,
        gpu_transport: &GpuTransport,
        stream: Stream,
        descriptor: OpDescriptor,
    ) -> Result<Option<Box<OpenCall>>> {
        let Some(capture) = stream.get_capture()?.filter(|_| self.size() > 1) else {
            return Ok(None);
        };
        self.group.log_collective(OpDescriptor::new_custom(gpu::CAPTURED_COLLECTIVE, 0)?)?;
        let call = gpu_transport.begin_captured_collective((&capture, stream), descriptor);
        call.map(|call| Some(Box::new(call))).map_err(|cause| self.abort(cause))
    }
}
