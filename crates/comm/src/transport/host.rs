//! Routes host arrays to the transport that reaches each peer.

use std::sync::Arc;

use hetu_control::{Group, Wait, WaitPolicy};
use hetu_core::os::doorbell::Doorbell;
use hetu_core::{Error, Result};

use super::selection::{
    AnyTransport, INTER_NODE_HINT, INTER_NODE_REQUIREMENT, Scope, create_transports,
};
use super::{NativeCollectives, RemoteMemory};
use crate::topology::HostTopology;

/// The host transports of one group. All indices are into `transports`.
pub struct HostRouter {
    group: Arc<Group>,
    topology: HostTopology,
    transports: Vec<AnyTransport>,
    /// By rank: the first transport that reaches it.
    routes: Vec<Option<usize>>,
    can_reach_all: bool,
    /// The first transport with native collectives among all ranks.
    group_native_index: Option<usize>,
    /// The first transport with native collectives among the ranks of this node.
    node_native_index: Option<usize>,
    wait_policy: WaitPolicy,
}

impl HostRouter {
    /// Collective over `group`.
    pub fn new(group: &Arc<Group>, topology: HostTopology) -> Result<Self> {
        Self::with_scope(group, topology, Scope::All)
    }

    /// Collective over the group. Creates a router with its own inter-node transports and no
    /// others, whose messages are independent of this router's.
    pub fn create_inter_node_router(&self) -> Result<Self> {
        let router = Self::with_scope(&self.group, self.topology.clone(), Scope::InterNode)?;
        router.check_reachable(0..self.group.size()).map(|()| router)
    }

    /// [`Self::new`] with only the transports in `scope`.
    pub fn with_scope(
        group: &Arc<Group>,
        mut topology: HostTopology,
        scope: Scope,
    ) -> Result<Self> {
        let transports = create_transports(group, &mut topology, scope)?;
        let all_ranks: Vec<usize> = (0..group.size()).collect();
        let find_route =
            |peer: usize| transports.iter().position(|transport| transport.can_reach(peer));
        let routes: Vec<_> = all_ranks.iter().copied().map(find_route).collect();
        let find_native_index = |ranks: &[usize]| {
            let mut natives = transports.iter().map(AnyTransport::get_native_collectives);
            natives.position(|native| native.is_some_and(|native| native.ranks() == ranks))
        };
        let wait_policy = transports.iter().find_map(|transport| transport.get_wait_policy());
        Ok(Self {
            group: group.clone(),
            can_reach_all: group.iter_peers().all(|peer| routes[peer].is_some()),
            group_native_index: find_native_index(&all_ranks),
            node_native_index: find_native_index(topology.get_node_ranks(group.rank())),
            wait_policy: wait_policy.unwrap_or(WaitPolicy::Spin),
            topology,
            transports,
            routes,
        })
    }

    #[inline]
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// The ranks of each node.
    pub fn nodes(&self) -> &[Vec<usize>] {
        &self.topology.nodes
    }

    #[inline]
    pub fn is_single_node(&self) -> bool {
        self.topology.is_single_node()
    }

    #[inline]
    pub(super) fn wait_policy(&self) -> WaitPolicy {
        self.wait_policy
    }

    #[inline]
    pub fn can_reach_all(&self) -> bool {
        self.can_reach_all
    }

    /// Returns an error, without aborting the group, if no transport reaches one of `ranks`.
    #[inline]
    pub fn check_reachable(&self, mut ranks: impl Iterator<Item = usize>) -> Result<()> {
        let is_reachable = |rank: usize| rank == self.group.rank() || self.routes[rank].is_some();
        match self.can_reach_all || ranks.all(is_reachable) {
            true => Ok(()),
            false => Err(self.create_unreachable_error()),
        }
    }

    #[inline(always)]
    pub(super) fn get_transport(&self, peer: usize) -> Result<&AnyTransport> {
        match self.routes[peer] {
            Some(index) => Ok(&self.transports[index]),
            None => Err(self.create_unreachable_error()),
        }
    }

    /// A wait for `peers`, with the policy and the doorbell of their transport if they have one.
    #[inline]
    pub(super) fn create_wait(&self, peers: impl Iterator<Item = usize>) -> Wait<'_> {
        let mut routes = peers.map(|peer| self.routes[peer]);
        let first_route = routes.next().flatten();
        let index = first_route.filter(|_| routes.all(|route| route == first_route));
        let transport = index.map(|index| &self.transports[index]);
        let policy = transport.and_then(|transport| transport.get_wait_policy());
        let doorbell = transport.and_then(AnyTransport::get_doorbell);
        Wait::new(&self.group, policy.unwrap_or(self.wait_policy), doorbell)
    }

    #[cold]
    fn create_unreachable_error(&self) -> Error {
        let placement = self.topology.describe_placement();
        error!(
            Unavailable,
            "{placement}, so host arrays need {INTER_NODE_REQUIREMENT}; {INTER_NODE_HINT}"
        )
    }

    /// The doorbell of all connections, if they have the same one.
    #[inline]
    pub(super) fn get_common_doorbell(&self) -> Option<&Doorbell> {
        match &self.transports[..] {
            [transport] => transport.get_doorbell(),
            _ => None,
        }
    }

    /// Native collectives among all ranks of the group.
    #[inline(always)]
    pub fn get_group_collectives(&self) -> Option<&dyn NativeCollectives> {
        self.transports[self.group_native_index?].get_native_collectives()
    }

    /// Native collectives among the ranks of this node.
    pub fn get_node_collectives(&self) -> Option<&dyn NativeCollectives> {
        self.transports[self.node_native_index?].get_native_collectives()
    }

    /// Remote memory access to all ranks of the group.
    pub fn get_remote_memory(&self) -> Option<&dyn RemoteMemory> {
        self.transports
            .iter()
            .filter(|transport| self.group.iter_peers().all(|peer| transport.can_reach(peer)))
            .find_map(|transport| transport.get_remote_memory())
    }

    pub fn needs_background_progress(&self) -> bool {
        self.transports.iter().any(|transport| transport.needs_background_progress())
    }

    /// Advances the buffered sends of all transports without blocking.
    pub fn make_background_progress(&self) {
        self.transports.iter().for_each(|transport| transport.make_background_progress());
    }

    /// Waits for the buffered sends that need this process to stay alive.
    pub fn flush(&self) -> Result<()> {
        self.transports.iter().try_for_each(|transport| transport.flush())
    }

    /// Whether a live peer has yet to read a buffered send from this rank's memory.
    pub fn has_unreceived_messages(&self) -> bool {
        self.transports.iter().any(|transport| transport.has_unreceived_messages())
    }

    /// The selected transports and the reason, for the log.
    pub fn describe_transports(&self) -> String {
        let placement = self.topology.describe_placement();
        let node_ranks = self.topology.get_node_ranks(self.group.rank());
        // A peer on another node if there is one.
        let peer = self.group.iter_peers().min_by_key(|peer| node_ranks.contains(peer));
        let Some(peer) = peer else { return "local copies, as there is one rank".into() };
        match self.get_transport(peer).map(|transport| transport.name()) {
            Err(_) => format!("none, as {placement} and there is no {INTER_NODE_REQUIREMENT}"),
            Ok(name) if self.is_single_node() => {
                format!("{name}, as {placement} (wait policy: {:?})", self.wait_policy)
            }
            Ok(name) => format!(
                "{name} between {} nodes and shared memory within, as {placement}",
                self.nodes().len()
            ),
        }
    }
}
