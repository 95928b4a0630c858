//! The reduction of large arrays that are not all in arenas.
//!
//! The ranks form a *chain* over a ring of shared slices. Rank 0 copies a slice of its input into
//! the ring, each later rank accumulates its own after its predecessor, and all copy the result out
//! after the last. That keeps rank order, moves each byte between cores twice instead of three
//! times, and lets a rank advance without all others being scheduled. Ranks are local ranks.

use hetu_control::{CollectiveArgs, OpDescriptor, OpType, StallInfo, Wait, WaitPolicy};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::os::cache;
use hetu_core::os::doorbell::{Doorbell, Flag};
use hetu_core::reduce::{Reduction, accumulate_span};

use super::ShmTransport;
use super::barrier::{RoundBarrier, STAGING_LEN};
use crate::transport::segment::CachePadded;

/// With fewer ranks, staging moves no more data.
const MIN_RANK_COUNT: usize = 4;
/// Filling the pipeline takes one step for each rank, which a smaller array does not amortize.
const MIN_BYTES_PER_RANK: usize = 16 << 10;
/// The bytes that a rank accumulates in the time that its successor takes to see a counter change.
const HANDOFF_COST_BYTES: usize = 2 << 10;

/// A rank's progress in the current collective, in slices.
#[repr(C)]
pub struct ChainState {
    accumulated_count: CachePadded<Flag>,
    /// The slices that this rank no longer needs in the ring.
    released_count: CachePadded<Flag>,
    /// Rings when a peer's progress may have given this rank work.
    doorbell: CachePadded<Doorbell>,
}

/// The reduction of a collective that uses the chain unless all ranks are zero-copy.
#[inline]
pub fn get_chained_reduction(descriptor: OpDescriptor, local_size: usize) -> Option<Reduction> {
    let is_suitable = local_size >= MIN_RANK_COUNT
        && descriptor.block_size() >= MIN_BYTES_PER_RANK * local_size
        && matches!(descriptor.op_type(), OpType::AllReduce | OpType::Reduce);
    descriptor.reduction().filter(|reduction| is_suitable && reduction.can_accumulate())
}

/// The most bytes that the ring may hold. Ranks with their own cores keep it in the L2 cache; others
/// use all staging buffers, to do more in each time slice.
pub fn get_max_ring_len(wait_policy: WaitPolicy) -> usize {
    if wait_policy == WaitPolicy::Spin { cache::get_l2_size() } else { usize::MAX }
}

/// Call it before the first round. No peer reads the counters between collectives.
pub fn reset_counters(transport: &ShmTransport) {
    let state = &transport.segment.get_rank_state(transport.local_rank).chain;
    state.accumulated_count.0.set(0);
    state.released_count.0.set(0);
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct RingLayout {
    /// A power of two, so that it divides a staging buffer.
    slice_len: usize,
    /// The number of slices in the ring.
    capacity: usize,
}

impl RingLayout {
    fn new(block_size: usize, local_size: usize, max_ring_len: usize) -> Self {
        const MIN_SLICE_BYTES: usize = 4 << 10;
        let min_capacity = 2 * local_size;
        let ring_len =
            max_ring_len.clamp(min_capacity * MIN_SLICE_BYTES, min_capacity * STAGING_LEN);
        // This length minimizes the time to fill the pipeline plus that of all handoffs.
        let optimal_len = (block_size / local_size).saturating_mul(HANDOFF_COST_BYTES).isqrt();
        let slice_len = 1 << optimal_len.clamp(MIN_SLICE_BYTES, ring_len / min_capacity).ilog2();
        Self { slice_len, capacity: ring_len / slice_len }
    }
}

pub struct Chain<'a> {
    transport: &'a ShmTransport,
    args: &'a CollectiveArgs<'a>,
    reduction: Reduction,
    layout: RingLayout,
    slice_count: usize,
    is_non_temporal: bool,
}

impl<'a> Chain<'a> {
    /// Call it after the first round, which must have staged no more than fits in its header.
    pub fn new(
        transport: &'a ShmTransport,
        args: &'a CollectiveArgs<'a>,
        reduction: Reduction,
        is_non_temporal: bool,
    ) -> Self {
        let block_size = args.descriptor.block_size();
        let max_ring_len = transport.segment.get_header().max_ring_len.0.get() as usize;
        let layout = RingLayout::new(block_size, transport.local_size(), max_ring_len);
        let slice_count = block_size.div_ceil(layout.slice_len);
        Self { transport, args, reduction, layout, slice_count, is_non_temporal }
    }

    pub fn run(&self, barrier: &mut RoundBarrier) -> Result<()> {
        let (transport, rank) = (self.transport, self.transport.local_rank);
        let state = self.get_state(rank);
        let mut wait = Wait::new(&transport.group, transport.wait_policy, Some(&state.doorbell.0));
        let (mut accumulated_count, mut released_count) = (0, 0);
        // Only at these limits are the peers' counters read again, and sleeping peers woken.
        let (mut accumulate_limit, mut release_limit) = (0, 0);
        // Accumulating first fills the pipeline soonest, but stalls rank 0 if it reuses the ring.
        let is_alternating = rank == self.get_last_rank()
            || (self.slice_count > self.layout.capacity
                && transport.wait_policy == WaitPolicy::Spin);
        while released_count < self.slice_count {
            if accumulated_count == accumulate_limit {
                accumulate_limit = self.get_accumulate_limit(rank);
            }
            let can_accumulate = accumulated_count < accumulate_limit;
            if can_accumulate {
                self.accumulate_slice(barrier, accumulated_count);
                accumulated_count += 1;
                state.accumulated_count.0.set(accumulated_count as u64);
                if accumulated_count == accumulate_limit {
                    self.wake_successors();
                }
                wait.reset();
                if !is_alternating {
                    continue;
                }
            }
            if released_count == release_limit {
                release_limit = self.get_accumulated_count(self.get_last_rank());
            }
            if released_count < release_limit {
                self.copy_result(barrier, released_count);
                released_count += 1;
                state.released_count.0.set(released_count as u64);
                if released_count == release_limit {
                    self.get_state(0).doorbell.0.ring();
                }
                wait.reset();
            } else if !can_accumulate {
                wait.back_off(|| self.describe_stall()).map_err(|cause| barrier.abort(cause))?;
            }
        }
        // The next collective stages its data in the ring.
        barrier.run_last_round()
    }

    fn get_state(&self, rank: usize) -> &'a ChainState {
        &self.transport.segment.get_rank_state(rank).chain
    }

    fn get_last_rank(&self) -> usize {
        self.transport.local_size() - 1
    }

    fn get_accumulated_count(&self, rank: usize) -> usize {
        self.get_state(rank).accumulated_count.0.get() as usize
    }

    fn get_released_count(&self, rank: usize) -> usize {
        self.get_state(rank).released_count.0.get() as usize
    }

    /// The number of slices that `rank` can have accumulated without waiting.
    fn get_accumulate_limit(&self, rank: usize) -> usize {
        if rank > 0 {
            return self.get_accumulated_count(rank - 1);
        }
        let get_limit = |peer| self.get_released_count(peer) + self.layout.capacity;
        (0..self.transport.local_size()).map(get_limit).fold(self.slice_count, usize::min)
    }

    fn wake_successors(&self) {
        let rank = self.transport.local_rank;
        let successors = if rank == self.get_last_rank() { 0..rank } else { rank + 1..rank + 2 };
        successors.for_each(|peer| self.get_state(peer).doorbell.0.ring());
    }

    /// Slice `index` of this rank's input, of the ring, and of this rank's output if it has one.
    fn get_spans<'b>(
        &self,
        barrier: &RoundBarrier<'b>,
        index: usize,
    ) -> (Span<'a>, Span<'b>, Option<Span<'a>>) {
        let (args, RingLayout { slice_len, capacity }) = (self.args, self.layout);
        let (offset, ring_offset) = (index * slice_len, index % capacity * slice_len);
        let len = slice_len.min(args.input.len() - offset);
        let staging = barrier.get_shared_staging_buffer(ring_offset / STAGING_LEN);
        let output = (!args.output.is_empty()).then(|| args.output.slice(offset, len));
        (args.input.slice(offset, len), staging.slice(ring_offset % STAGING_LEN, len), output)
    }

    fn accumulate_slice(&self, barrier: &RoundBarrier, index: usize) {
        let (input, total, output) = self.get_spans(barrier, index);
        let rank = self.transport.local_rank;
        if rank == 0 {
            total.copy_from(input);
        } else if rank < self.get_last_rank() {
            accumulate_span(self.reduction, total, input, None, None);
        } else {
            accumulate_span(self.reduction, total, input, output, Some(rank + 1));
        }
    }

    /// The last rank has written its output already.
    fn copy_result(&self, barrier: &RoundBarrier, index: usize) {
        if self.transport.local_rank != self.get_last_rank()
            && let (_, total, Some(output)) = self.get_spans(barrier, index)
        {
            total.copy_to(output, self.is_non_temporal);
        }
    }

    /// Names the ranks that have work, since the others only wait for them.
    #[cold]
    fn describe_stall(&self) -> StallInfo {
        let transport = self.transport;
        let has_work = |&rank: &usize| {
            self.get_accumulated_count(rank) < self.get_accumulate_limit(rank)
                || self.get_released_count(rank) < self.get_accumulated_count(self.get_last_rank())
        };
        let peers = (0..transport.local_size()).filter(|&rank| rank != transport.local_rank);
        let missing_ranks = peers.filter(has_work).map(|rank| transport.ranks[rank]).collect();
        StallInfo::new_requiring_all(self.args.descriptor, missing_ranks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ring_fits_the_staging_buffers_and_has_two_slices_for_each_rank() {
        for local_size in [4, 5, 7, 16, 63, 500] {
            for max_ring_len in [0, 128 << 10, 640 << 10, 1 << 20, usize::MAX] {
                for block_size in [MIN_BYTES_PER_RANK * local_size, 26_000_004, usize::MAX] {
                    let layout = RingLayout::new(block_size, local_size, max_ring_len);
                    assert_eq!(STAGING_LEN % layout.slice_len, 0);
                    assert!(layout.capacity >= 2 * local_size, "{layout:?}");
                    assert!(layout.capacity * layout.slice_len <= 2 * local_size * STAGING_LEN);
                }
            }
        }
    }
}
