//! Blocking exchanges of metadata among a group's ranks, and the subgroups that need one.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hetu_core::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control_plane::{Topic, serialize};
use crate::group::Group;
use crate::monitor::{StallInfo, Wait, WaitPolicy};
use crate::timeouts::Timeouts;

impl Group {
    /// Returns every rank's `value`, relayed by rank 0. All ranks must pass the same `step_name`,
    /// which also appears in stall reports. An error fails the group.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        step_name: &str,
        value: T,
    ) -> Result<Vec<T>> {
        let deserialize = |payload: &Vec<u8>| {
            postcard::from_bytes(payload)
                .map_err(|_| error!(Mismatch, "the ranks run different versions of this library"))
        };
        self.check_error()
            .and_then(|()| self.all_gather_bytes(step_name, serialize(&value)))
            .and_then(|payloads| payloads.iter().map(deserialize).collect())
            .map_err(|error| self.abort(error))
    }

    /// The group of the ranks that pass the same `color`, ordered by `key`. All ranks call it.
    pub fn split_by_color(
        &self,
        color: Option<u32>,
        key: i64,
        timeouts: Timeouts,
    ) -> Result<Option<Arc<Self>>> {
        let (colors, keys): (Vec<_>, Vec<_>) =
            self.all_gather("split", (color, key))?.into_iter().unzip();
        let mut ranks: Vec<usize> =
            (0..self.size()).filter(|&rank| colors[rank] == color).collect();
        ranks.sort_by_key(|&rank| keys[rank]);
        color.map(|_| self.create_subgroup(&ranks, 0, timeouts)).transpose()
    }

    /// A group of the same processes, in which this one has `rank`. All ranks call it, with `size`
    /// equal to this group's size.
    pub fn reorder_ranks(&self, rank: usize, size: usize, timeouts: Timeouts) -> Result<Arc<Self>> {
        let requests = self.all_gather("initialization", (rank, size))?;
        let size = self.size();
        let find_requester = |rank| requests.iter().position(|&request| request == (rank, size));
        let ranks = (0..size).map(find_requester).collect::<Option<Vec<_>>>().ok_or_else(|| {
            error!(
                Invalid,
                "{size} processes joined, but they claim these (rank, size): {requests:?}; \
                 expected size {size} and each rank from 0 to {} once",
                size - 1
            )
        })?;
        self.create_subgroup(&ranks, 0, timeouts)
    }

    /// An address of this host that the other ranks can reach, if the control plane uses TCP. All
    /// ranks call it.
    pub fn find_own_ip(&self) -> Result<Option<IpAddr>> {
        let addresses = self.messenger.control_plane().get_ip_addresses();
        let server_ips = self.all_gather("initialization", addresses.map(|[_, server]| server))?;
        let external_server_ip = server_ips.into_iter().flatten().find(|ip| !ip.is_loopback());
        // A rank that has reached the server through loopback is on the server's host.
        Ok(addresses
            .map(|[own, _]| external_server_ip.filter(|_| own.is_loopback()).unwrap_or(own)))
    }

    fn all_gather_bytes(&self, step_name: &str, payload: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.messenger.send(0, Topic::Initialization, &(step_name, payload))?;
        if self.rank() == 0 {
            let (step_names, payloads): (Vec<String>, Vec<Vec<u8>>) =
                self.receive_from_first_ranks(step_name, self.size())?.into_iter().unzip();
            if step_names.iter().any(|peer_step_name| peer_step_name != step_name) {
                return Err(self.create_mismatch_error(step_names.iter().enumerate()));
            }
            (0..self.size())
                .try_for_each(|rank| self.messenger.send(rank, Topic::Initialization, &payloads))?;
        }
        Ok(self.receive_from_first_ranks(step_name, 1)?.remove(0))
    }

    /// Waits for one message from each rank below `sender_count`.
    fn receive_from_first_ranks<T: DeserializeOwned>(
        &self,
        step_name: &str,
        sender_count: usize,
    ) -> Result<Vec<T>> {
        let mut messages: Vec<Option<T>> = (0..sender_count).map(|_| None).collect();
        Wait::new(self, WaitPolicy::Sleep, None).wait_until_complete(Duration::MAX, || {
            let mut missing_ranks = Vec::new();
            for (rank, slot) in messages.iter_mut().enumerate().filter(|(_, slot)| slot.is_none()) {
                match self.messenger.receive(Some(rank), Topic::Initialization)? {
                    Some((_, message)) => *slot = Some(message),
                    None => missing_ranks.push(rank),
                }
            }
            Ok((!missing_ranks.is_empty()).then(|| StallInfo {
                is_relayed: self.rank() != 0,
                ..StallInfo::new_requiring_all(step_name, missing_ranks)
            }))
        })?;
        Ok(messages.into_iter().flatten().collect())
    }
}
