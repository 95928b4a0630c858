//! A group's control messages, addressed by rank in the group.

use std::sync::Arc;

use hetu_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::membership::Membership;
use crate::control_plane::{ControlPlane, Topic};

/// Owns the group's context on the control plane, and closes it on drop.
pub(crate) struct Messenger {
    control_plane: Arc<ControlPlane>,
    membership: Membership,
}

impl Messenger {
    pub(super) fn new(control_plane: Arc<ControlPlane>, membership: Membership) -> Self {
        Self { control_plane, membership }
    }

    pub fn control_plane(&self) -> &Arc<ControlPlane> {
        &self.control_plane
    }

    /// False on a library thread if the control plane uses MPI without `MPI_THREAD_MULTIPLE`.
    pub fn is_current_thread_allowed(&self) -> bool {
        self.control_plane.mpi_comm.is_none_or(|comm| comm.is_current_thread_allowed())
    }

    /// Whether library threads may use the control plane, and so reply while the program computes.
    pub fn has_background_progress(&self) -> bool {
        self.control_plane.mpi_comm.is_none_or(|comm| comm.mpi.is_thread_multiple())
    }

    pub fn send(&self, peer: usize, topic: Topic, message: &impl Serialize) -> Result<()> {
        let world_rank = self.membership.world_ranks()[peer];
        self.control_plane.send(world_rank, self.membership.context_id(), topic, message)
    }

    /// Returns the oldest queued message from `sender`, or from any member, with its sender.
    pub fn receive<T: DeserializeOwned>(
        &self,
        sender: Option<usize>,
        topic: Topic,
    ) -> Result<Option<(usize, T)>> {
        let world_rank = sender.map(|rank| self.membership.world_ranks()[rank]);
        let received =
            self.control_plane.receive(world_rank, self.membership.context_id(), topic)?;
        Ok(received.and_then(|(world_rank, message)| {
            Some((self.membership.find_rank(world_rank)?, message))
        }))
    }
}

impl Drop for Messenger {
    fn drop(&mut self) {
        self.control_plane.close_context(self.membership.context_id());
    }
}
