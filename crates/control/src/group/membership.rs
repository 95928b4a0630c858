//! Which ranks of the job form a group, and in which order.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use hetu_core::Result;
use hetu_core::os::lock;
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Clone)]
pub(super) struct Membership {
    /// The control plane's rank of each member.
    world_ranks: Arc<[usize]>,
    rank: usize,
    /// Distinguishes this group's control messages from those of other groups.
    context_id: u64,
    /// The index of the latest subgroup, for each hash of a rank list and a tag.
    subgroup_indices: Arc<Mutex<HashMap<u64, u64>>>,
}

impl Membership {
    pub fn create_world(rank: usize, size: usize) -> Self {
        let world_ranks = (0..size).collect();
        Self { world_ranks, rank, context_id: 0, subgroup_indices: Arc::default() }
    }

    /// The members `ranks`, in that order. Each of them derives the same context id without
    /// communication, from `ranks`, `tag` and the number of earlier calls with these values.
    pub fn create_subgroup(&self, ranks: &[usize], tag: u64) -> Result<Self> {
        let size = self.size();
        for (index, &rank) in ranks.iter().enumerate() {
            ensure!(rank < size, "member {rank} is not one of {size} ranks");
            ensure!(!ranks[..index].contains(&rank), "member {rank} is listed twice in {ranks:?}");
        }
        let rank = ranks.iter().position(|&rank| rank == self.rank).ok_or_else(|| {
            error!(Invalid, "rank {} is not one of the members {ranks:?}", self.rank)
        })?;
        let hash = xxh3_64_with_seed(bytemuck::cast_slice(ranks), tag);
        let index =
            *lock(&self.subgroup_indices).entry(hash).and_modify(|index| *index += 1).or_default();
        Ok(Self {
            world_ranks: ranks.iter().map(|&rank| self.world_ranks[rank]).collect(),
            rank,
            context_id: xxh3_64_with_seed(bytemuck::cast_slice(&[hash, index]), self.context_id),
            subgroup_indices: Arc::default(),
        })
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    pub fn context_id(&self) -> u64 {
        self.context_id
    }

    /// Whether this is the group that the rendezvous has created.
    pub fn is_world(&self) -> bool {
        self.context_id == 0
    }

    pub fn world_ranks(&self) -> &[usize] {
        &self.world_ranks
    }

    /// The rank in this group of `world_rank`, if it is a member.
    pub fn find_rank(&self, world_rank: usize) -> Option<usize> {
        self.world_ranks.iter().position(|&member| member == world_rank)
    }

    /// All ranks except this one.
    pub fn iter_peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size()).filter(move |&peer| peer != rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subgroup_context_ids_match_across_ranks_and_differ_across_calls() {
        let [first, second] = [0, 2].map(|rank| {
            let world = Membership::create_world(rank, 3);
            [0, 0, 1].map(|tag| world.create_subgroup(&[2, 0], tag).unwrap().context_id())
        });
        assert_eq!(first, second);
        assert!(first[0] != first[1] && first[0] != first[2] && first[1] != first[2]);
    }
}
