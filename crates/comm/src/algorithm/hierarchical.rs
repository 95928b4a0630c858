//! Two-level collectives, in which only one *leader* of each node communicates between nodes.

use hetu_control::{CollectiveArgs, OpDescriptor, OpType};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::reduce::ReduceOp;

use crate::topology::find_node;

/// The two levels of communication. Each method fails if the participants' descriptors differ.
pub trait Hierarchy {
    /// The ranks of each node, in ascending order.
    fn nodes(&self) -> &[Vec<usize>];

    fn rank(&self) -> usize;

    /// A barrier among the ranks of this node.
    fn compare_within_node(&self, descriptor: OpDescriptor) -> Result<()>;

    /// The root of `args` is a local rank: an index in this node's ranks.
    fn run_within_node(&self, args: &CollectiveArgs) -> Result<()>;

    /// The root of `args` is an index in `leaders`, and this rank is `leaders[own_index]`.
    fn run_among_leaders(
        &self,
        args: &CollectiveArgs,
        leaders: &[usize],
        own_index: usize,
    ) -> Result<()>;
}

/// Whether [`all_reduce`] gives a valid result. A node's partial result must be stored without
/// loss, which excludes averages and narrow floats.
pub fn supports_reduction(descriptor: OpDescriptor) -> bool {
    descriptor.reduction().is_some_and(|reduction| {
        reduction.op() != ReduceOp::Avg && !reduction.compute_dtype().is_narrow_float()
    })
}

/// Reduces within each node, all-reduces among the leaders, and broadcasts within each node.
pub fn all_reduce(hierarchy: &impl Hierarchy, args: &CollectiveArgs) -> Result<()> {
    let leaders: Vec<usize> = hierarchy.nodes().iter().map(|ranks| ranks[0]).collect();
    let node_ranks = find_node(hierarchy.nodes(), hierarchy.rank());
    let mut input = args.input;
    if node_ranks.len() > 1 {
        hierarchy.compare_within_node(args.descriptor)?;
        let descriptor = args.descriptor.with_op_type(OpType::Reduce).with_root(0);
        let output = if node_ranks[0] == hierarchy.rank() { args.output } else { Span::EMPTY };
        hierarchy.run_within_node(&CollectiveArgs { descriptor, output, ..*args })?;
        input = args.output;
    }
    run_and_broadcast(hierarchy, &CollectiveArgs { input, ..*args }, &leaders)
}

/// Broadcasts among the leaders and then within each node. The root is the leader of its node.
pub fn broadcast(hierarchy: &impl Hierarchy, args: &CollectiveArgs) -> Result<()> {
    if find_node(hierarchy.nodes(), hierarchy.rank()).len() > 1 {
        hierarchy.compare_within_node(args.descriptor)?;
    }
    let root = args.descriptor.root();
    let select_leader = |ranks: &Vec<usize>| if ranks.contains(&root) { root } else { ranks[0] };
    let leaders: Vec<usize> = hierarchy.nodes().iter().map(select_leader).collect();
    let root_index = leaders.iter().position(|&rank| rank == root).expect("the root is a leader");
    let descriptor = args.descriptor.with_root(root_index);
    run_and_broadcast(hierarchy, &CollectiveArgs { descriptor, ..*args }, &leaders)
}

/// Runs the collective among `leaders`, each of which then broadcasts its output within its node.
fn run_and_broadcast(
    hierarchy: &impl Hierarchy,
    args: &CollectiveArgs,
    leaders: &[usize],
) -> Result<()> {
    let own_index = leaders.iter().position(|&leader| leader == hierarchy.rank());
    if let Some(own_index) = own_index {
        hierarchy.run_among_leaders(args, leaders, own_index)?;
    }
    let node_ranks = find_node(hierarchy.nodes(), hierarchy.rank());
    if node_ranks.len() == 1 {
        return Ok(());
    }
    let local_root = node_ranks.iter().position(|rank| leaders.contains(rank));
    let local_root = local_root.expect("each node has a leader");
    let descriptor = args.descriptor.with_op_type(OpType::Broadcast).with_root(local_root);
    let input = if own_index.is_some() { args.output } else { Span::EMPTY };
    hierarchy.run_within_node(&CollectiveArgs { descriptor, input, ..*args })
}
