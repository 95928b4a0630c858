//! Selects how a collective on host arrays runs: natively, hierarchically or directly.

#[cfg(test)]
mod tests;

use std::cell::Cell;

use hetu_control::{CollectiveArgs, Direction, OpDescriptor, OpType, P2pOp, TagSpace};
use hetu_core::Result;
use hetu_core::memory::Span;

use crate::algorithm::direct;
use crate::algorithm::hierarchical::{self, Hierarchy};
use crate::topology::find_node;
use crate::transport::host::HostRouter;

#[inline(always)]
pub fn run_collective(router: &HostRouter, args: &CollectiveArgs) -> Result<()> {
    match router.get_group_collectives() {
        Some(native) => native.run_collective(args),
        None => run_over_p2p(router, args),
    }
}

/// Returns when all ranks have called it, and fails if their descriptors differ.
#[inline]
pub fn run_barrier(router: &HostRouter, descriptor: OpDescriptor) -> Result<()> {
    let group = router.group();
    match router.get_group_collectives() {
        Some(native) => native.compare_descriptors(descriptor),
        None if !router.can_reach_all() => group.all_gather("barrier", ()).map(drop),
        None => exchange_with_all(router, descriptor, &list_all_ranks(router), &[]),
    }
}

fn run_over_p2p(router: &HostRouter, args: &CollectiveArgs) -> Result<()> {
    let descriptor = args.descriptor;
    match descriptor.op_type() {
        // Otherwise a rank that wrongly gives a count of 0 would not detect the mismatch.
        _ if descriptor.block_size() == 0 => run_barrier(router, descriptor),
        OpType::AllReduce | OpType::AllReduceCoalesced
            if hierarchical::supports_reduction(descriptor) =>
        {
            hierarchical::all_reduce(router, args)
        }
        OpType::Broadcast => hierarchical::broadcast(router, args),
        _ => run_direct(router, args, &list_all_ranks(router), router.group().rank()),
    }
}

fn list_all_ranks(router: &HostRouter) -> Vec<usize> {
    (0..router.group().size()).collect()
}

/// Runs the direct algorithm. Its first step also compares the descriptors of all of `ranks`.
fn run_direct(
    router: &HostRouter,
    args: &CollectiveArgs,
    ranks: &[usize],
    own_index: usize,
) -> Result<()> {
    let is_first_step = Cell::new(true);
    direct::run_collective(args, ranks, own_index, |ops| match is_first_step.replace(false) {
        true => exchange_with_all(router, args.descriptor, ranks, ops),
        false => router.exchange_p2p(TagSpace::Collective, ops),
    })
}

/// Runs `ops`, plus empty messages so that this rank sends to and receives from each of `ranks`.
/// Every message carries `descriptor`, so the exchange succeeds only if all ranks give the same.
fn exchange_with_all(
    router: &HostRouter,
    descriptor: OpDescriptor,
    ranks: &[usize],
    ops: &[P2pOp],
) -> Result<()> {
    // By peer and direction.
    let mut has_message = vec![[false; 2]; router.group().size()];
    has_message[router.group().rank()] = [true; 2];
    ops.iter().for_each(|op| has_message[op.peer][op.direction as usize] = true);
    let empty_ops = ranks
        .iter()
        .flat_map(|&peer| [(Direction::Receive, peer), (Direction::Send, peer)])
        .filter(|&(direction, peer)| !has_message[peer][direction as usize])
        .map(|(direction, peer)| {
            P2pOp::with_descriptor(direction, peer, descriptor, Span::EMPTY, None)
        });
    let ops: Vec<P2pOp> = ops.iter().copied().chain(empty_ops).collect();
    router.exchange_p2p(TagSpace::Collective, &ops)
}

impl Hierarchy for HostRouter {
    fn nodes(&self) -> &[Vec<usize>] {
        HostRouter::nodes(self)
    }

    fn rank(&self) -> usize {
        self.group().rank()
    }

    fn compare_within_node(&self, descriptor: OpDescriptor) -> Result<()> {
        match self.get_node_collectives() {
            Some(native) => native.compare_descriptors(descriptor),
            None => exchange_with_all(self, descriptor, find_node(self.nodes(), self.rank()), &[]),
        }
    }

    fn run_within_node(&self, args: &CollectiveArgs) -> Result<()> {
        if let Some(native) = self.get_node_collectives() {
            return native.run_collective(args);
        }
        let node_ranks = find_node(self.nodes(), self.rank());
        run_direct(self, args, node_ranks, node_ranks.partition_point(|&rank| rank < self.rank()))
    }

    fn run_among_leaders(
        &self,
        args: &CollectiveArgs,
        leaders: &[usize],
        own_index: usize,
    ) -> Result<()> {
        run_direct(self, args, leaders, own_index)
    }
}
