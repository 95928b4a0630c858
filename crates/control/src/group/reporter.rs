//! The text that identifies a group, its ranks and their mismatched calls in errors and logs.

use std::fmt::Display;
use std::sync::OnceLock;

use hetu_core::Error;

use super::membership::Membership;
use crate::control_plane::GroupNames;
use crate::descriptor::OpDescriptor;

pub(super) struct Reporter {
    membership: Membership,
    rendezvous_description: String,
    names: GroupNames,
    /// Set at the end of initialization; equal on all ranks.
    group_id: OnceLock<u32>,
}

impl Reporter {
    pub fn new(membership: Membership, rendezvous_description: String, names: GroupNames) -> Self {
        Self { membership, rendezvous_description, names, group_id: OnceLock::new() }
    }

    pub fn set_group_id(&self, group_id: u32) {
        self.group_id.get_or_init(|| group_id);
    }

    pub fn format_label(&self) -> String {
        let name = &self.names.group_name;
        match self.group_id.get() {
            None => format!("a new group ({})", self.rendezvous_description),
            Some(group_id) if name.is_empty() => format!("group {group_id:08x}"),
            Some(group_id) if self.membership.is_world() => {
                format!("group {group_id:08x} ({name:?})")
            }
            Some(group_id) => format!("group {group_id:08x} (split from {name:?})"),
        }
    }

    pub fn get_global_rank(&self, rank: usize) -> usize {
        self.names.get_global_rank(self.membership.world_ranks()[rank])
    }

    pub fn format_ranks(&self, ranks: &[usize]) -> String {
        let world_ranks: Vec<usize> =
            ranks.iter().map(|&rank| self.get_global_rank(rank)).collect();
        if world_ranks == ranks {
            return format_rank_list(ranks);
        }
        format!("{} ({} of the job)", format_rank_list(ranks), format_rank_list(&world_ranks))
    }

    pub fn create_mismatch_error<T: PartialEq + Display>(
        &self,
        calls: impl IntoIterator<Item = (usize, T)>,
    ) -> Error {
        let mut ranks_by_call: Vec<(T, Vec<usize>)> = Vec::new();
        for (rank, call) in calls {
            match ranks_by_call.iter_mut().find(|(other_call, _)| *other_call == call) {
                Some((_, ranks)) => ranks.push(rank),
                None => ranks_by_call.push((call, vec![rank])),
            }
        }
        let clauses: Vec<String> = ranks_by_call
            .iter()
            .map(|(call, ranks)| format!("{} called {call}", self.format_ranks(ranks)))
            .collect();
        error!(Mismatch, "the ranks made different calls: {}", clauses.join("; "))
    }

    pub fn create_p2p_mismatch_error(
        &self,
        (sender, sent): (usize, OpDescriptor),
        (receiver, expected): (usize, OpDescriptor),
    ) -> Error {
        let (sender, receiver) = (self.format_ranks(&[sender]), self.format_ranks(&[receiver]));
        error!(
            Mismatch,
            "the ranks made different calls: {sender} sent {sent}; {receiver} expected {expected}"
        )
    }
}

/// Formats `ranks` as "rank 1" or "ranks 0-2, 5".
fn format_rank_list(ranks: &[usize]) -> String {
    let runs: Vec<String> = ranks
        .chunk_by(|rank, next_rank| rank + 1 == *next_rank)
        .map(|run| match run {
            [first, _, .., last] => format!("{first}-{last}"),
            _ => run.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
        })
        .collect();
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, runs.join(", "))
}

#[test]
fn subgroup_ranks_are_formatted_with_their_world_ranks() {
    let world = Membership::create_world(5, 8);
    let subgroup = world.create_subgroup(&[0, 1, 2, 5], 0).unwrap();
    let reporter = Reporter::new(subgroup, String::new(), GroupNames::default());
    assert_eq!(reporter.format_ranks(&[0, 1]), "ranks 0, 1");
    assert_eq!(reporter.format_ranks(&[3]), "rank 3 (rank 5 of the job)");
    assert_eq!(reporter.format_ranks(&[0, 1, 2, 3]), "ranks 0-3 (ranks 0-2, 5 of the job)");
}
