//! Queues a communicator's operations on NCCL.

use std::sync::Arc;
use std::sync::mpsc::{TryRecvError, sync_channel};

use hetu_control::{CollectiveArgs, Group, StallInfo, TagSpace, Wait, WaitPolicy};
use hetu_core::Result;
use hetu_core::device::{Gpu, Stream};
use hetu_core::reduce::load_generic_kernels;

use super::average;
use super::communicators::Communicators;
use super::library::{Nccl, enter_context, spawn_nccl_thread};
use super::monitor::{QueuedWork, WorkMonitor};
use super::multi_rank::add_multi_rank_hint;
use super::operations::is_supported;
use super::subgroups::{
    Route, Subgroup, exchange_unique_ids, join_subgroups, launch_p2p_ops, plan_subgroups,
};
use crate::transport::gpu::interface::{DeviceTransport, ExchangeOptions, P2pBatch, PendingP2p};
use crate::transport::gpu::replay::ReplayPeers;
use crate::transport::gpu::topology::DeviceTopology;

pub struct NcclTransport {
    group: Arc<Group>,
    gpu: Gpu,
    comms: Arc<Communicators<QueuedWork>>,
    /// Indexed by rank. Every rank on another device has one.
    routes: Vec<Option<Route>>,
    /// Whether one subgroup contains all ranks, which NCCL's collectives require.
    has_single_subgroup: bool,
    monitor: WorkMonitor,
}

impl NcclTransport {
    /// Collective over `group`.
    pub fn new(group: &Arc<Group>, gpu: Gpu, topology: &DeviceTopology) -> Result<Self> {
        let nccl = Nccl::get()?;
        let _context = enter_context(gpu)?;
        // NCCL's own ops need no NVRTC. A call that needs one of these kernels reports the error.
        let _ = load_generic_kernels(gpu).and_then(|()| average::load_all_kernels(gpu));
        let result = exchange_unique_ids(group, nccl, plan_subgroups(&topology.device_indices))
            .and_then(|subgroups| Self::connect(nccl, group, gpu, subgroups));
        if topology.shares_through_nccl { result.map_err(add_multi_rank_hint) } else { result }
    }

    /// Creates the NCCL communicators of those `subgroups` that contain this rank.
    pub(super) fn connect(
        nccl: &'static Nccl,
        group: &Arc<Group>,
        gpu: Gpu,
        subgroups: Vec<Subgroup>,
    ) -> Result<Self> {
        let (rank, size) = (group.rank(), group.size());
        let has_single_subgroup = subgroups.len() == 1;
        // NCCL's initialization cannot be interrupted, so its thread may outlive this call.
        let (sender, receiver) = sync_channel(0);
        spawn_nccl_thread("hetu-nccl-init", gpu, move || {
            let mut handles = Vec::new();
            let routes = join_subgroups(nccl, gpu, &subgroups, (rank, size), &mut handles);
            // SAFETY: the handles are new. This type and `WorkMonitor` lock and check before use.
            let comms = unsafe { Communicators::new(nccl, gpu, handles) };
            let has_failed = routes.is_err();
            if sender.send(routes.map(|routes| (routes, comms.clone()))).is_err() || has_failed {
                comms.abort();
            }
        })?;
        let mut wait = Wait::new(group, WaitPolicy::Sleep, None);
        let (routes, comms) = loop {
            match receiver.try_recv() {
                Ok(result) => break result.map_err(|error| group.abort_with_root_cause(error))?,
                Err(TryRecvError::Empty) => wait
                    .back_off(|| StallInfo::new_requiring_all("NCCL initialization", Vec::new()))?,
                Err(TryRecvError::Disconnected) => {
                    return Err(error!(System, "NCCL's initialization panicked"));
                }
            }
        };
        let monitor = WorkMonitor::new(group.clone(), Arc::clone(&comms));
        Ok(Self { group: group.clone(), gpu, comms, routes, has_single_subgroup, monitor })
    }

    #[inline]
    fn get_route(&self, peer: usize) -> Route {
        self.routes[peer].expect("the subgroups connect all devices")
    }

    #[inline]
    fn check_usable(&self) -> Result<()> {
        self.comms.check_usable(&self.group)
    }
}

impl DeviceTransport for NcclTransport {
    fn name(&self) -> &'static str {
        "NCCL"
    }

    fn can_reach(&self, peer: usize) -> bool {
        self.routes[peer].is_some()
    }

    fn try_run_collective(&self, args: &CollectiveArgs, stream: Stream) -> Result<bool> {
        let descriptor = args.descriptor;
        if !self.has_single_subgroup || descriptor.block_size() == 0 || !is_supported(descriptor) {
            return Ok(false);
        }
        let (mut queued_work, nccl) = (self.comms.lock(), self.comms.nccl);
        self.check_usable()?;
        let _context = enter_context(self.gpu)?;
        let comm = self.get_route(0).comms[TagSpace::Collective as usize];
        average::load_kernel(args)?;
        // SAFETY: the lock is held, `check_usable` found `comm` open, and the communicator has
        // validated `args`.
        unsafe {
            nccl.queue_collective(comm, args)?;
            nccl.wait_until_ready(&[comm], || self.check_usable())?;
        }
        average::divide_output(args, self.group.size())?;
        queued_work.record_completion(stream, descriptor)?;
        // An abort makes a blocked call return success.
        self.check_usable().map(|()| true)
    }

    /// Queues the operations of all communicators as one NCCL group.
    fn start_p2p(
        &self,
        options: ExchangeOptions,
        batches: &[P2pBatch],
    ) -> Result<Option<Box<dyn PendingP2p>>> {
        let transports = batches.iter().map(P2pBatch::get_transport::<Self>);
        let mut guards: Vec<_> =
            transports.clone().map(|transport| transport.comms.lock()).collect();
        let check_all_usable = || transports.clone().try_for_each(Self::check_usable);
        check_all_usable()?;
        let (_context, nccl) = (enter_context(self.gpu)?, self.comms.nccl);
        let routed_ops = transports.clone().zip(batches).flat_map(|(transport, batch)| {
            batch.ops.iter().map(|op| (transport.get_route(op.peer), op))
        });
        // SAFETY: the locks are held, and `check_all_usable` found the communicators open.
        unsafe {
            let used_comms =
                launch_p2p_ops(nccl, options.tag_space, &mut routed_ops.collect::<Vec<_>>())?;
            nccl.wait_until_ready(&used_comms, check_all_usable)?;
        }
        for (batch, queued_work) in batches.iter().zip(&mut guards) {
            for ops in batch.ops.chunk_by(|a, b| a.stream == b.stream) {
                if let Some(stream) = ops[0].stream {
                    queued_work.record_completion(stream, ops[0].descriptor)?;
                }
            }
        }
        // An abort makes a blocked call return success.
        check_all_usable().map(|()| None)
    }

    fn get_connection_key(&self, peer: usize) -> usize {
        self.get_route(peer).comms[0].0
    }

    fn poll_work(&self) -> Result<bool> {
        self.monitor.poll_work()
    }

    /// NCCL does not show which ranks have arrived, but a rank replays nothing once it has closed.
    fn poll_replays(&self, peers: &[ReplayPeers]) -> Result<Vec<usize>> {
        self.monitor.check_async_errors()?;
        let is_peer = |&rank: &usize| {
            peers.iter().any(|&peers| !matches!(peers, ReplayPeers::One(peer) if peer != rank))
        };
        let (closed_ranks, open_ranks): (Vec<_>, Vec<_>) =
            self.group.iter_peers().filter(is_peer).partition(|&rank| self.group.has_closed(rank));
        // Otherwise a closed rank may have done its part, while the call waits for another rank.
        let is_conclusive = open_ranks.is_empty() || peers == [ReplayPeers::AllSynchronized];
        Ok(closed_ranks.into_iter().filter(|&rank| is_conclusive && self.can_reach(rank)).collect())
    }

    fn has_unfinished_work(&self) -> bool {
        self.monitor.has_unfinished_work()
    }

    fn may_complete_with_invalid_data(&self) -> bool {
        true
    }

    fn release_streams(&self) {
        self.monitor.close_communicators();
    }

    fn close(&self) {
        self.monitor.close_communicators();
    }
}
