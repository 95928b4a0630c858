//! What a call uses, which determines the earlier requests that it must follow.

use std::sync::{Arc, Weak};

use hetu_control::{ANY_SOURCE, Direction, Group, P2pOp};
use hetu_core::device::Stream;
use smallvec::SmallVec;

use crate::region::Region;

/// Why a call must follow an earlier one, from the weakest reason to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Dependency {
    /// Both queue GPU work on one communicator, but that work may run concurrently.
    QueueOrder,
    /// Both are collectives of one communicator, or messages that could overtake each other.
    CallOrder,
    /// One writes memory that the other accesses.
    Data,
}

#[derive(PartialEq)]
enum Resource {
    GpuQueue,
    Collectives,
    /// GPU messages have no `tag`, as they match in order.
    Messages {
        direction: Direction,
        peer: usize,
        tag: Option<u32>,
    },
}

#[derive(Default)]
pub struct Footprint {
    groups: SmallVec<[Weak<Group>; 1]>,
    /// Each with the address of its group.
    resources: SmallVec<[(usize, Resource); 2]>,
    /// Each with whether it is written.
    regions: SmallVec<[(Region, bool); 2]>,
}

impl Footprint {
    /// Adds a message, or a collective if `message` is `None`.
    pub fn add_call(
        &mut self,
        group: &Arc<Group>,
        message: Option<&P2pOp>,
        stream: Option<Stream>,
    ) {
        if stream.is_some() {
            self.add_resource(group, Resource::GpuQueue);
        }
        match message {
            Some(op) => {
                let tag = stream.is_none().then(|| op.descriptor.tag());
                self.add_message(group, op.direction, op.peer, tag)
            }
            None => self.add_resource(group, Resource::Collectives),
        }
    }

    /// `tag` is `None` for a message on a GPU.
    pub fn add_message(
        &mut self,
        group: &Arc<Group>,
        direction: Direction,
        peer: usize,
        tag: Option<u32>,
    ) {
        self.add_resource(group, Resource::Messages { direction, peer, tag });
    }

    fn add_resource(&mut self, group: &Arc<Group>, resource: Resource) {
        if !self.has_group(group) {
            self.groups.push(Arc::downgrade(group));
        }
        let entry = (Arc::as_ptr(group).addr(), resource);
        if !self.resources.contains(&entry) {
            self.resources.push(entry);
        }
    }

    pub fn add_region(&mut self, region: Region, is_write: bool) {
        self.regions.push((region, is_write));
    }

    pub(super) fn has_group(&self, group: &Arc<Group>) -> bool {
        self.groups.iter().any(|known| known.as_ptr() == Arc::as_ptr(group))
    }

    pub(super) fn has_same_groups(&self, other: &Self) -> bool {
        self.groups.len() == other.groups.len()
            && self.groups.iter().all(|group| other.groups.iter().any(|it| it.ptr_eq(group)))
    }

    pub(super) fn has_host_messages(&self) -> bool {
        self.resources
            .iter()
            .any(|entry| matches!(entry.1, Resource::Messages { tag: Some(_), .. }))
    }

    pub(super) fn has_only_host_receives(&self) -> bool {
        self.resources.iter().all(|(_, resource)| {
            matches!(
                resource,
                Resource::Messages { direction: Direction::Receive, tag: Some(_), .. }
            )
        })
    }

    pub(super) fn iter_groups(&self) -> impl Iterator<Item = Arc<Group>> {
        self.groups.iter().filter_map(Weak::upgrade)
    }

    /// The strongest reason for which this call must follow `earlier`.
    pub(super) fn find_dependency(&self, earlier: &Self) -> Option<Dependency> {
        let has_hazard = self.regions.iter().any(|(region, is_write)| {
            let mut others = earlier.regions.iter();
            others.any(|(other, was_write)| (*is_write || *was_write) && region.overlaps(other))
        });
        if has_hazard {
            return Some(Dependency::Data);
        }
        let dependencies = self.resources.iter().flat_map(|(group, resource)| {
            let others = earlier.resources.iter().filter(move |other| other.0 == *group);
            others.filter_map(|(_, other)| resource.find_dependency(other))
        });
        dependencies.max()
    }
}

impl Resource {
    fn find_dependency(&self, earlier: &Self) -> Option<Dependency> {
        match (self, earlier) {
            (Self::GpuQueue, Self::GpuQueue) => Some(Dependency::QueueOrder),
            (Self::Collectives, Self::Collectives) => Some(Dependency::CallOrder),
            (
                Self::Messages { direction, peer, tag },
                Self::Messages { direction: other_direction, peer: other_peer, tag: other_tag },
            ) => {
                let has_same_peer = peer == other_peer || [peer, other_peer].contains(&&ANY_SOURCE);
                (direction == other_direction && tag == other_tag && has_same_peer)
                    .then_some(Dependency::CallOrder)
            }
            _ => None,
        }
    }
}
