//! The shared-memory transport: collectives and messages between the ranks of one node.
//!
//! A rank's *local rank* is its index in the node. A buffer in a rank's arena is accessed
//! *zero-copy*: peers read and write it in place. Any other is *staged* through the node's segment.
//! Collectives run in rounds (`barrier`), and messages go through channels (`channel`).

mod all_to_allv;
mod barrier;
mod chain;
mod channel;
mod collectives;
mod node_segment;
mod overflow;
mod rma;
mod sliced;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use hetu_control::{AllToAllvArgs, ArenaWindow, CollectiveArgs, Group, OpDescriptor, WaitPolicy};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::os::doorbell::Doorbell;

use self::barrier::{BarrierState, BufferMode, RoundBarrier};
use self::channel::{EndpointState, ShmConnection};
use self::node_segment::{Layout, NodeSegment};
use super::segment::Segment;
use super::{Endpoint, HostTransport, NativeCollectives, RemoteMemory};
use crate::block_list::BlockListArgs;
use crate::topology::HostTopology;

pub struct ShmTransport {
    group: Arc<Group>,
    segment: NodeSegment,
    /// The rank in the group of each local rank.
    ranks: Vec<usize>,
    local_rank: usize,
    wait_policy: WaitPolicy,
    /// A rank stages a call whose buffers total more bytes, so that peers need not map them.
    max_zero_copy_len: usize,
    barrier_state: Mutex<BarrierState>,
    /// By tag space, direction and local rank of the peer.
    endpoints: Vec<Mutex<EndpointState>>,
}

impl HostTransport for ShmTransport {
    type Connection<'a> = ShmConnection<'a>;

    fn create(group: &Arc<Group>, topology: &mut HostTopology) -> Result<Option<Self>> {
        if topology.nodes.len() == group.size() {
            return Ok(None);
        }
        let ranks = topology.get_node_ranks(group.rank()).to_vec();
        let local_size = ranks.len();
        let layout = Layout::new(local_size, barrier::SLOT_LEN, channel::get_len(local_size));
        let len = if local_size > 1 { layout.get_control_len() } else { 0 };
        let segment = Segment::create_shared(group, &ranks, len, len, Ok(()))?;
        topology.split_failed_nodes(group, segment.as_ref().err())?;
        let Ok(Some(segment)) = segment else { return Ok(None) };
        let segment = NodeSegment::new(segment, layout);
        // One rank decides, since the ranks' views of the machine may differ.
        if ranks[0] == group.rank() {
            let max_ring_len = chain::get_max_ring_len(topology.wait_policy);
            segment.get_header().max_ring_len.0.set(max_ring_len as u64);
        }
        let create_window = |&rank: &usize| {
            ArenaWindow::new(group.get_process(rank).expect("discovery has opened it").clone())
        };
        let endpoint_windows = (0..4).flat_map(|_| ranks.iter().map(create_window));
        Ok(Some(Self {
            group: group.clone(),
            segment,
            local_rank: ranks.partition_point(|&rank| rank < group.rank()),
            wait_policy: topology.wait_policy,
            max_zero_copy_len: topology.mapping_budget / local_size,
            barrier_state: Mutex::new(BarrierState::new(ranks.iter().map(create_window).collect())),
            endpoints: endpoint_windows.map(EndpointState::new).map(Mutex::new).collect(),
            ranks,
        }))
    }

    fn is_intra_node() -> bool {
        true
    }

    fn name(&self) -> &'static str {
        "shared memory"
    }

    fn can_reach(&self, peer: usize) -> bool {
        self.ranks.contains(&peer)
    }

    #[inline(always)]
    fn connect(&self, endpoint: Endpoint, has_receives: bool) -> Result<ShmConnection<'_>> {
        ShmConnection::new(self, endpoint, has_receives)
    }

    fn get_wait_policy(&self) -> Option<WaitPolicy> {
        Some(self.wait_policy)
    }

    #[inline]
    fn get_doorbell(&self) -> Option<&Doorbell> {
        Some(&self.segment.get_rank_state(self.local_rank).doorbell)
    }

    #[inline(always)]
    fn get_native_collectives(&self) -> Option<&dyn NativeCollectives> {
        Some(self)
    }

    fn get_remote_memory(&self) -> Option<&dyn RemoteMemory> {
        Some(self)
    }

    fn has_unreceived_messages(&self) -> bool {
        (0..self.local_size()).any(|local_peer| channel::has_unreceived_sends(self, local_peer))
    }
}

impl NativeCollectives for ShmTransport {
    fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    #[inline(always)]
    fn run_collective(&self, args: &CollectiveArgs) -> Result<()> {
        collectives::run_collective(self, BlockListArgs { base: args, blocks: &[] })
    }

    fn run_block_list(&self, args: BlockListArgs) -> Result<()> {
        collectives::run_collective(self, args)
    }

    #[inline]
    fn compare_descriptors(&self, descriptor: OpDescriptor) -> Result<()> {
        RoundBarrier::new(self, descriptor)?.begin_collective(BufferMode::Staged)
    }

    /// Such an input is staged slice by slice.
    fn supports_in_place_all_to_all(&self) -> bool {
        true
    }

    fn try_all_reduce_coalesced(
        &self,
        descriptor: OpDescriptor,
        pairs: &[[Span; 2]],
    ) -> Result<bool> {
        rma::try_all_reduce_coalesced(self, descriptor, pairs)
    }

    fn try_all_to_allv(&self, args: &AllToAllvArgs) -> Result<bool> {
        all_to_allv::try_all_to_allv(self, args)
    }
}

impl ShmTransport {
    /// The number of ranks in the node.
    #[inline]
    fn local_size(&self) -> usize {
        self.ranks.len()
    }

    #[inline]
    fn is_aborted(&self) -> bool {
        self.segment.get_header().abort_flag.0.load(SeqCst)
    }

    #[inline]
    fn check_abort_flag(&self) -> Result<()> {
        if !self.is_aborted() {
            return Ok(());
        }
        Err(self.group.abort_with_root_cause(error!(Peer, "another rank has aborted a collective")))
    }
}
