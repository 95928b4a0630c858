//! Discovers which ranks can share host memory.
//!
//! A *node* is a set of ranks that can map each other's arenas: normally all ranks of one host.
//! If that fails for any rank of a host, each rank of that host is a node of its own.

use hetu_control::{Group, WaitPolicy, get_mapping_budget, open_peer_process};
use hetu_core::memory::host_arena;
use hetu_core::os::file_export::{FileExport, MemfdHandle};
use hetu_core::os::limits::{self, CpuSet};
use hetu_core::{Error, Result, config, os};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct HostTopology {
    /// The ranks of each node, in ascending order.
    pub nodes: Vec<Vec<usize>>,
    /// The first error that prevented ranks of one host from sharing memory.
    pub sharing_error: Option<String>,
    /// How the ranks of this host should wait, given the CPUs that they may use.
    pub wait_policy: WaitPolicy,
    /// The address space, in bytes, that every rank of this host can spend on its peers' arenas.
    pub mapping_budget: usize,
}

/// What each rank publishes during discovery.
#[derive(Serialize, Deserialize)]
struct PeerInfo {
    host_id: String,
    arena: Option<MemfdHandle>,
    mapping_budget: usize,
    cpu_affinity: CpuSet,
    cpu_quota: Option<usize>,
    has_link_factory: bool,
}

impl HostTopology {
    /// Collective over `group`. Also opens the arenas of the ranks on this host.
    pub fn discover(group: &Group) -> Result<Self> {
        // The export must outlive the last all-gather, after which all ranks have imported it.
        let export =
            host_arena::get_arena_file().and_then(|file| FileExport::new(&file, group.size() > 1));
        let own_info = PeerInfo {
            host_id: get_host_id(),
            arena: export.as_ref().ok().map(|export| export.handle),
            mapping_budget: get_mapping_budget(),
            cpu_affinity: limits::get_cpu_affinity(),
            cpu_quota: limits::get_cpu_quota(),
            has_link_factory: group.get_link_factory().is_some(),
        };
        let peers = group.all_gather("initialization", own_info)?;
        if peers.iter().any(|peer| peer.has_link_factory != peers[0].has_link_factory) {
            let format_call = |peer: &PeerInfo| match peer.has_link_factory {
                true => "initialization with a transport",
                false => "initialization without a transport",
            };
            return Err(group.create_mismatch_error(peers.iter().map(format_call).enumerate()));
        }
        let nodes = partition_ranks(peers.len(), |rank| &peers[rank].host_id);
        let local_ranks = find_node(&nodes, group.rank());
        let local_peers: Vec<&PeerInfo> = local_ranks.iter().map(|&rank| &peers[rank]).collect();
        let open_result = match &export {
            Ok(_) => open_local_processes(group, local_ranks, &peers),
            Err(cause) => Err(cause.clone()),
        };
        let budgets = local_peers.iter().map(|peer| peer.mapping_budget);
        let mut topology = Self {
            wait_policy: select_wait_policy(&local_peers),
            mapping_budget: budgets.fold(usize::MAX, Ord::min),
            sharing_error: None,
            nodes,
        };
        let own_name = group.format_ranks(&[group.rank()]);
        let error = open_result.err().map(|cause| cause.add_context(own_name));
        topology.split_failed_nodes(group, error.as_ref())?;
        Ok(topology)
    }

    /// Collective over `group`. Splits into single ranks each node where one gives an `error`.
    pub fn split_failed_nodes(&mut self, group: &Group, error: Option<&Error>) -> Result<()> {
        let errors = group.all_gather("initialization", error.map(ToString::to_string))?;
        let get_node_id = |rank| {
            let node = find_node(&self.nodes, rank);
            if node.iter().any(|&member| errors[member].is_some()) { rank } else { node[0] }
        };
        self.nodes = partition_ranks(errors.len(), get_node_id);
        self.sharing_error = self.sharing_error.take().or(errors.into_iter().flatten().next());
        Ok(())
    }

    #[inline]
    pub fn is_single_node(&self) -> bool {
        self.nodes.len() == 1
    }

    /// The ranks of the node that contains `rank`.
    pub fn get_node_ranks(&self, rank: usize) -> &[usize] {
        find_node(&self.nodes, rank)
    }

    /// Why the ranks are, or are not, all in one node.
    pub fn describe_placement(&self) -> String {
        match &self.sharing_error {
            _ if self.is_single_node() => "all ranks are on one host".into(),
            Some(cause) => format!("the ranks cannot share memory ({cause})"),
            None => "the ranks are on multiple hosts".into(),
        }
    }
}

/// Partitions `0..size` into sets of equal key. The sets and their ranks are in ascending order.
pub fn partition_ranks<K: PartialEq>(size: usize, get_key: impl Fn(usize) -> K) -> Vec<Vec<usize>> {
    let mut sets: Vec<(K, Vec<usize>)> = Vec::new();
    for (rank, key) in (0..size).map(get_key).enumerate() {
        match sets.iter_mut().find(|(set_key, _)| *set_key == key) {
            Some((_, ranks)) => ranks.push(rank),
            None => sets.push((key, vec![rank])),
        }
    }
    sets.into_iter().map(|(_, ranks)| ranks).collect()
}

/// The element of `nodes` that contains `rank`.
pub fn find_node(nodes: &[Vec<usize>], rank: usize) -> &[usize] {
    nodes.iter().find(|ranks| ranks.contains(&rank)).expect("every rank is in a node")
}

/// Ranks with equal host ids try to share memory.
fn get_host_id() -> String {
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    config::get_string("HETU_HOST_ID").unwrap_or_else(|| os::get_hostname() + &boot_id)
}

/// Opens the arenas of `local_ranks` and registers their processes with `group`.
fn open_local_processes(group: &Group, local_ranks: &[usize], peers: &[PeerInfo]) -> Result<()> {
    let mut processes = vec![None; peers.len()];
    // Each rank starts with itself, so that they do not all wait for the same peer.
    let (lower_ranks, higher_ranks) =
        local_ranks.split_at(local_ranks.partition_point(|&rank| rank < group.rank()));
    for &rank in higher_ranks.iter().chain(lower_ranks) {
        let open_process = |handle| open_peer_process(group, rank, handle);
        processes[rank] = peers[rank].arena.as_ref().map(open_process).transpose()?;
    }
    group.set_processes(processes);
    Ok(())
}

/// Ranks spin only if each has a CPU, and sleep if a cgroup quota is the tighter limit.
fn select_wait_policy(local_peers: &[&PeerInfo]) -> WaitPolicy {
    let count_cpus = |word_index: usize| {
        let words = local_peers.iter().map(|peer| peer.cpu_affinity[word_index]);
        words.fold(0, |union, word| union | word).count_ones() as usize
    };
    let cpu_count: usize = (0..CpuSet::default().len()).map(count_cpus).sum();
    let cpu_quota = local_peers.iter().filter_map(|peer| peer.cpu_quota).min();
    match local_peers.len() {
        size if cpu_quota.is_some_and(|quota| quota < size.min(cpu_count)) => WaitPolicy::Sleep,
        size if cpu_count < size => WaitPolicy::Yield,
        _ => WaitPolicy::Spin,
    }
}
