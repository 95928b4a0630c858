//! The communicator's entry point for device memory. It routes each operation by peer.

use std::sync::Arc;

use hetu_control::{CollectiveArgs, Direction, Group, OpDescriptor, OpType, P2pOp, TagSpace};
use hetu_core::device::{Capture, Gpu, Stream};
use hetu_core::memory::DType;
use hetu_core::{Result, os};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::exchange::PendingExchange;
use super::interface::{DeviceTransport, P2pBatch};
use super::peer_memory::PeerMemory;
use super::replay::{CapturedCalls, OpenCall, ReplayPeers};
use super::selection::create_transports;
use super::topology::DeviceTopology;
use crate::algorithm::direct;
use crate::transport::host::HostRouter;

/// The device transports of one rank of a communicator.
pub struct GpuTransport {
    group: Arc<Group>,
    gpu: Gpu,
    topology: DeviceTopology,
    /// In order of priority, which is also the order of creation. Empty in a group of one rank.
    transports: Arc<[Box<dyn DeviceTransport>]>,
    /// For each peer, the index in `transports` of the first that can reach it.
    transport_indices: Vec<Option<usize>>,
    captured_calls: Arc<CapturedCalls>,
}

impl GpuTransport {
    /// Collective over the group of `host`.
    pub fn new(host: &HostRouter, gpu: Gpu) -> Result<Self> {
        let group = host.group().clone();
        let topology = DeviceTopology::discover(&group, host.nodes(), gpu)?;
        let transports = create_transports(host, gpu, &topology)?;
        let transport_indices = (0..group.size())
            .map(|peer| transports.iter().position(|transport| transport.can_reach(peer)))
            .collect();
        let (transports, captured_calls) = (transports.into(), CapturedCalls::new(group.clone()));
        Ok(Self { group, gpu, topology, transports, transport_indices, captured_calls })
    }

    #[inline]
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Whether the ranks are on more than one device.
    pub fn spans_devices(&self) -> bool {
        self.topology.device_count() > 1
    }

    /// See [`DeviceTransport::probe_message`].
    pub fn probe_message(&self, peer: usize) -> Option<bool> {
        let index = self.transport_indices.get(peer).filter(|_| peer != self.group.rank())?;
        self.transports[(*index)?].probe_message(peer)
    }

    /// Returns the selected transports and the reason for them, for the log.
    pub fn describe_transports(&self) -> String {
        let Some(name) = self.transports.last().map(|transport| transport.name()) else {
            return "local copies, as there is one rank".into();
        };
        let size = self.group.size();
        match self.topology.device_count() {
            1 => format!("{name}, as all ranks share one GPU"),
            _ if self.topology.shares_through_nccl => format!(
                "{name}, as each rank has its own GPU or shares one under HETU_SHARED_GPU=nccl"
            ),
            device_count if device_count == size => format!("{name}, as each rank has its own GPU"),
            device_count => format!(
                "{name} between GPUs and copies within, as {size} ranks share {device_count} GPUs"
            ),
        }
    }

    /// Queues a collective on `stream`, as point-to-point operations if no transport implements it.
    #[inline]
    pub fn run_collective(&self, args: &CollectiveArgs, stream: Stream) -> Result<()> {
        for transport in self.transports.iter() {
            if transport.try_run_collective(args, stream)? {
                return Ok(());
            }
        }
        // There is no data to move, and the consistency checker compares the descriptors.
        if args.descriptor.block_size() == 0 {
            return Ok(());
        }
        let ranks: Vec<usize> = (0..self.group.size()).collect();
        direct::run_collective(args, &ranks, self.group.rank(), |ops| {
            exchange_transfers(TagSpace::Collective, &[(self, ops)])
        })
    }

    /// Begins the collective of `descriptor` on `stream`, which is in `capture`. Across devices,
    /// the first one of a graph is preceded by an all-gather of tokens.
    pub fn begin_captured_collective(
        &self,
        (capture, stream): (&Arc<Capture>, Stream),
        descriptor: OpDescriptor,
    ) -> Result<OpenCall> {
        let calls = &self.captured_calls;
        let begin_call = |peers| OpenCall::begin(calls, (capture, stream), descriptor, peers);
        if self.spans_devices()
            && let Some(number) = calls.count_collective(capture)
        {
            let mut check = begin_call(ReplayPeers::AllSynchronized)?;
            let tokens = check.expect_tokens(number, 0..self.group.size())?;
            let descriptor = OpDescriptor::new_non_reducing(OpType::AllGather, 1, DType::U32)?;
            let (input, output) = (tokens.queue_store(self.group.rank())?, tokens.span());
            let args = CollectiveArgs { descriptor, input, output, stream: Some(stream) };
            self.run_collective(&args, stream)?;
            check.finish()?;
        }
        begin_call(ReplayPeers::All)
    }

    /// Adds a call to `open_calls` for each of `ops` that is captured. Returns `ops`, with a token
    /// before each captured one whose peer is on another device.
    fn capture_messages<'a>(
        &self,
        ops: &[P2pOp<'a>],
        open_calls: &mut Vec<OpenCall>,
    ) -> Result<Vec<P2pOp<'a>>> {
        let (calls, device_indices) = (&self.captured_calls, &self.topology.device_indices);
        let mut all_ops = Vec::new();
        for &op @ P2pOp { direction, peer, descriptor, .. } in ops {
            if let Some(stream) = op.stream
                && let Some(capture) = stream.get_capture()?
            {
                let peers = ReplayPeers::One(peer);
                let mut call = OpenCall::begin(calls, (&capture, stream), descriptor, peers)?;
                if device_indices[peer] != device_indices[self.group.rank()] {
                    let hash = xxh3_64(bytemuck::bytes_of(&descriptor)) as u32;
                    let number = calls.count_message(peer, direction) ^ hash;
                    let token = match direction {
                        Direction::Send => call.create_token(number)?,
                        Direction::Receive => call.expect_tokens(number, peer..peer + 1)?.span(),
                    };
                    // SAFETY: the graph owns the token, and `call` reserves it until its end.
                    let token = unsafe { token.extend_lifetime() };
                    all_ops.push(P2pOp::new(direction, peer, token, DType::U32, op.stream)?);
                }
                open_calls.push(call);
            }
            all_ops.push(op);
        }
        Ok(all_ops)
    }

    pub fn captured_calls(&self) -> &CapturedCalls {
        &self.captured_calls
    }

    /// Splits `ops` into one batch for each transport that carries any of them.
    fn route_ops<'a>(&'a self, ops: &'a [P2pOp]) -> impl Iterator<Item = P2pBatch<'a>> {
        let batches = self.transports.iter().enumerate().map(|(index, transport)| {
            let is_routed_here = |op: &&P2pOp| self.transport_indices[op.peer] == Some(index);
            let ops = ops.iter().filter(is_routed_here).copied().collect();
            P2pBatch { transport: &**transport, ops }
        });
        batches.filter(|batch| !batch.ops.is_empty())
    }

    /// Direct access to the device memory of all ranks, if a transport provides it.
    pub fn get_peer_memory(&self) -> Option<&dyn PeerMemory> {
        self.transports.iter().find_map(|transport| transport.get_peer_memory())
    }

    /// Whether the transport to `peer` leaves it to the consistency checker to compare both ends.
    pub fn needs_consistency_check(&self, peer: usize) -> bool {
        self.transport_indices[peer]
            .is_some_and(|index| self.transports[index].may_complete_with_invalid_data())
    }

    /// Whether any operation can complete although a peer's call mismatched or was aborted.
    pub fn may_complete_with_invalid_data(&self) -> bool {
        self.transports.iter().any(|transport| transport.may_complete_with_invalid_data())
    }

    /// Checks the queued work for failures and stalls. Returns whether all of it has completed,
    /// not counting buffered sends.
    pub fn poll_work(&self) -> Result<bool> {
        let has_no_replay = self.captured_calls.poll_running_replays(|peers| {
            let ranks = self.transports.iter().map(|transport| transport.poll_replays(peers));
            Ok(ranks.collect::<Result<Vec<_>>>()?.concat())
        })?;
        let is_idle = poll_all(self.transports.iter().map(|transport| transport.poll_work()))?
            && has_no_replay;
        if is_idle && os::is_library_thread() {
            self.transports.iter().for_each(|transport| transport.notify_idle());
        }
        Ok(is_idle)
    }

    /// As [`Self::poll_work`], but also for the replays that have been launched and not started.
    pub fn poll_work_and_replays(&self) -> Result<bool> {
        Ok(self.poll_launched_replays()? && self.poll_work()?)
    }

    fn poll_launched_replays(&self) -> Result<bool> {
        if os::is_library_thread() || self.captured_calls.have_launched_replays_completed()? {
            // The watchdog may have released them.
            return self.group.check_error().map(|()| true);
        }
        self.poll_work().map(|_| false)
    }

    /// As [`Self::poll_work`], for the work that needs the group to be open: what host threads
    /// execute, and replays, which peers cannot tell from calls that were never made.
    pub fn poll_host_driven_work(&self) -> Result<bool> {
        if !self.poll_launched_replays()? {
            return Ok(false);
        }
        poll_all(self.transports.iter().map(|transport| transport.poll_host_driven_work()))
    }

    /// As [`Self::poll_work`], for buffered sends. It is a step of closing, and has the same order.
    pub fn poll_buffered_sends(&self) -> Result<bool> {
        poll_all(self.transports.iter().rev().map(|transport| transport.poll_buffered_sends()))
    }

    /// Whether any queued operation is not known to have completed with valid results.
    pub fn has_unfinished_work(&self) -> bool {
        self.transports.iter().any(|transport| transport.has_unfinished_work())
    }

    /// After the group has failed, ends the queued work so that no stream stays blocked.
    pub fn release_streams(&self) {
        self.transports.iter().for_each(|transport| transport.release_streams());
    }

    /// Closes the transports in reverse order of creation.
    pub fn close(&self) {
        let transports = self.transports.clone();
        self.captured_calls.reject_later_replays(move || {
            transports.iter().for_each(|transport| transport.release_streams());
        });
        self.transports.iter().rev().for_each(|transport| transport.close());
    }
}

/// Returns whether all `polls` are true. It stops at an error, but not at a false result.
fn poll_all(mut polls: impl Iterator<Item = Result<bool>>) -> Result<bool> {
    polls.try_fold(true, |are_all_complete, is_complete| Ok(is_complete? && are_all_complete))
}

/// Queues the operations of several communicators together, so that their order cannot deadlock.
pub fn exchange_transfers(
    tag_space: TagSpace,
    ops_by_communicator: &[(&GpuTransport, &[P2pOp])],
) -> Result<()> {
    start_exchange(tag_space, ops_by_communicator, false)?.finish()
}

/// Starts the operations after the work on their streams. With `is_concurrent`, work that is
/// queued on those streams before [`PendingExchange::finish`] does not wait for the operations.
pub fn start_exchange(
    tag_space: TagSpace,
    ops_by_communicator: &[(&GpuTransport, &[P2pOp])],
    is_concurrent: bool,
) -> Result<PendingExchange> {
    // The messages of a captured collective are part of its call.
    if tag_space == TagSpace::Collective || !has_captured_ops(ops_by_communicator)? {
        return route_and_start(tag_space, ops_by_communicator, is_concurrent);
    }
    let mut open_calls = Vec::new();
    let ops: Vec<_> = (ops_by_communicator.iter())
        .map(|(router, ops)| router.capture_messages(ops, &mut open_calls))
        .collect::<Result<_>>()?;
    let routers = ops_by_communicator.iter().map(|&(router, _)| router);
    let ops_by_communicator: Vec<_> = routers.zip(ops.iter().map(Vec::as_slice)).collect();
    let mut exchange = route_and_start(tag_space, &ops_by_communicator, is_concurrent)?;
    exchange.captured_calls = open_calls;
    Ok(exchange)
}

fn has_captured_ops(ops_by_communicator: &[(&GpuTransport, &[P2pOp])]) -> Result<bool> {
    let runs =
        ops_by_communicator.iter().flat_map(|(_, ops)| ops.chunk_by(|a, b| a.stream == b.stream));
    let mut streams = runs.filter_map(|run| run[0].stream);
    streams.try_fold(false, |is_captured, stream| Ok(is_captured || stream.is_capturing()?))
}

fn route_and_start(
    tag_space: TagSpace,
    ops_by_communicator: &[(&GpuTransport, &[P2pOp])],
    is_concurrent: bool,
) -> Result<PendingExchange> {
    let mut batches: SmallVec<[P2pBatch; 2]> =
        ops_by_communicator.iter().flat_map(|(router, ops)| router.route_ops(ops)).collect();
    PendingExchange::start(tag_space, &mut batches, is_concurrent)
}
