//! Collectives that are too large for a single round.
//!
//! Each round covers one *slice* of every block; if no data has to be staged, a slice is the whole
//! block. Where several outputs need the same result, each rank computes one *chunk* of the slice
//! for all of them. Large reductions that need staging use the `chain` instead. All ranks in this
//! module are local ranks.

use hetu_control::descriptor::get_chunk;
use hetu_control::{CollectiveArgs, OpDescriptor, OpType};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::memory::host_arena::{self, ArenaOffsets};
use hetu_core::os::cache;
use hetu_core::reduce::reduce_spans;
use smallvec::SmallVec;

use super::ShmTransport;
use super::barrier::{BufferMode, RoundBarrier, STAGING_LEN};
use super::chain::{self, Chain};
use crate::block_list::BlockListArgs;
use crate::transport::RmaAccess;

pub type SpanList<'a> = SmallVec<[Span<'a>; 16]>;

/// From this output size, an all-gather writes each input to all outputs, to read it only once.
const MIN_PUSH_ALL_GATHER_BYTES: usize = 1 << 20;

/// Fills this rank's `get_output(block)` from the senders' `get_input(sender, block)`.
#[inline(always)]
pub fn compute_output<'a>(
    transport: &ShmTransport,
    descriptor: OpDescriptor,
    is_non_temporal: bool,
    get_output: impl Fn(usize) -> Span<'a>,
    get_input: impl Fn(usize, usize) -> Span<'a>,
) -> Result<()> {
    let (local_rank, local_size) = (transport.local_rank, transport.local_size());
    if descriptor.block_size() == 0 || !descriptor.has_output(local_rank) {
        return Ok(());
    }
    if let Some(reduction) = descriptor.reduction() {
        let input_block = if descriptor.op_type().has_per_rank_input() { local_rank } else { 0 };
        // A plain loop is inlined, unlike `collect`.
        let mut sources = SpanList::new();
        for sender in 0..local_size {
            sources.push(get_input(sender, input_block));
        }
        return reduce_spans(reduction, &sources, &[get_output(0)], None);
    }
    // Each rank starts with itself, so that they do not all read the same peer at once.
    for sender in (local_rank..local_size).chain(0..local_rank) {
        if let Some((input_block, output_block)) = descriptor.get_route(sender, local_rank) {
            get_input(sender, input_block).copy_to(get_output(output_block), is_non_temporal);
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum BufferRole {
    Input,
    Output,
}

pub struct SlicedCollective<'a> {
    transport: &'a ShmTransport,
    barrier: RoundBarrier<'a>,
    args: &'a CollectiveArgs<'a>,
    /// This rank's blocks. If they are a list, the rank is staged.
    own_blocks: BlockListArgs<'a>,
    /// By rank and [`BufferRole`]: the buffers of the zero-copy peers.
    buffers: SmallVec<[Option<[Span<'a>; 2]>; 16]>,
    input_block_count: usize,
    max_slice_len: usize,
    /// Whether each rank computes one chunk of each slice for all outputs.
    is_chunked: bool,
    /// Whether copies to outputs use non-temporal stores.
    is_non_temporal: bool,
}

impl<'a> SlicedCollective<'a> {
    #[inline(always)]
    pub fn new(
        transport: &'a ShmTransport,
        barrier: RoundBarrier<'a>,
        own_blocks: BlockListArgs<'a>,
    ) -> Self {
        let args = own_blocks.base;
        let (op_type, block_size) = (args.descriptor.op_type(), args.descriptor.block_size());
        let local_size = transport.local_size();
        let input_block_count = if op_type.has_per_rank_input() { local_size } else { 1 };
        let output_len = block_size * if op_type.has_per_rank_output() { local_size } else { 1 };
        // An output that is also the input has just been read, and is in the cache anyway.
        let is_output_cached = args.input == args.output && op_type != OpType::Broadcast;
        Self {
            transport,
            barrier,
            args,
            own_blocks,
            buffers: SmallVec::new(),
            input_block_count,
            max_slice_len: (STAGING_LEN / input_block_count / 64 * 64)
                .min(block_size.next_multiple_of(64)),
            is_chunked: op_type.is_reduction() && !op_type.has_per_rank_input(),
            is_non_temporal: cache::exceeds_cache(output_len) && !is_output_cached,
        }
    }

    #[inline(never)]
    pub fn run(&mut self) -> Result<()> {
        let (transport, args) = (self.transport, self.args);
        let total_len =
            args.input.len() + if args.output == args.input { 0 } else { args.output.len() };
        let lease = host_arena::Lease::new([args.input, args.output]);
        let arena_offsets = lease.offsets.filter(|_| {
            self.own_blocks.blocks.is_empty()
                && !args.overwrites_input(transport.local_rank)
                && total_len <= transport.max_zero_copy_len
        });
        let is_written_by_peers = arena_offsets.is_some() && self.can_peers_write_output();
        match self.run_rounds(arena_offsets) {
            Ok(()) if is_written_by_peers => host_arena::ensure_attached(args.output),
            Ok(()) => Ok(()),
            Err(cause) => {
                let targets: Vec<_> = (0..transport.local_size())
                    .map(|peer| is_written_by_peers.then(|| self.get_write_target(peer)))
                    .collect();
                let list_exposed = |peer: usize| targets[peer].into_iter().collect();
                Err(self.barrier.abort_collective(cause, RmaAccess::Write, list_exposed))
            }
        }
    }

    fn is_push_all_gather(&self) -> bool {
        let descriptor = self.args.descriptor;
        descriptor.op_type() == OpType::AllGather
            && descriptor.block_size() * self.transport.local_size() >= MIN_PUSH_ALL_GATHER_BYTES
    }

    /// Whether peers may write to this rank's output if it is zero-copy.
    fn can_peers_write_output(&self) -> bool {
        let (args, local_rank) = (self.args, self.transport.local_rank);
        args.descriptor.has_output(local_rank)
            && match args.descriptor.op_type() {
                OpType::Gather => true,
                OpType::AllGather => self.is_push_all_gather(),
                OpType::Broadcast => {
                    args.descriptor.root() != local_rank || args.output != args.input
                }
                _ => self.is_chunked,
            }
    }

    /// A span that contains all that `peer` writes to this rank's output.
    fn get_write_target(&self, peer: usize) -> Span<'a> {
        let (args, block_size) = (self.args, self.args.descriptor.block_size());
        if args.descriptor.op_type().has_per_rank_output() {
            args.get_output_block(peer)
        } else if self.max_slice_len == block_size {
            let (start, len) = get_chunk(block_size, peer, self.transport.local_size());
            args.output.slice(start, len)
        } else {
            args.output
        }
    }

    /// This rank is zero-copy if it has `arena_offsets`.
    #[inline(always)]
    fn run_rounds(&mut self, arena_offsets: Option<ArenaOffsets>) -> Result<()> {
        let (descriptor, is_staged) = (self.args.descriptor, arena_offsets.is_none());
        let chained_reduction =
            chain::get_chained_reduction(descriptor, self.transport.local_size());
        if chained_reduction.is_some() {
            chain::reset_counters(self.transport);
        }
        match arena_offsets {
            Some(offsets) => {
                self.barrier.get_next_staging_buffer(size_of::<ArenaOffsets>()).write(&offsets)
            }
            None if chained_reduction.is_none() => self.stage_input(0),
            None => {}
        }
        let buffer_mode = if is_staged { BufferMode::Staged } else { BufferMode::ZeroCopy };
        self.barrier.begin_collective(buffer_mode)?;
        let zero_copy_count = self.map_buffers()?;
        if zero_copy_count == self.transport.local_size() {
            self.process_whole_blocks()?;
            return self.barrier.run_last_round();
        }
        if let Some(reduction) = chained_reduction {
            let chain = Chain::new(self.transport, self.args, reduction, self.is_non_temporal);
            return chain.run(&mut self.barrier);
        }
        let is_input_mapped = |rank| {
            !descriptor.has_input(rank)
                || self.barrier.get_buffer_mode(rank) == BufferMode::ZeroCopy
        };
        if !self.is_chunked && (0..self.transport.local_size()).all(is_input_mapped) {
            self.max_slice_len = descriptor.block_size();
        }
        for offset in (0..descriptor.block_size()).step_by(self.max_slice_len) {
            self.process_slice(offset)?;
            let next_offset = offset + self.max_slice_len;
            if next_offset < descriptor.block_size() {
                if is_staged {
                    self.stage_input(next_offset);
                }
                self.barrier.run_round()?;
            } else if self.is_chunked || zero_copy_count > 0 {
                // The last slice needs a round only if ranks access each other's memory.
                self.barrier.run_last_round()?;
            }
            if self.is_chunked && is_staged && descriptor.has_output(self.transport.local_rank) {
                self.copy_peer_chunks(offset);
            }
        }
        Ok(())
    }

    /// Does this rank's part when all ranks are zero-copy.
    #[inline(always)]
    fn process_whole_blocks(&mut self) -> Result<()> {
        let (descriptor, input) = (self.args.descriptor, self.args.input);
        self.max_slice_len = descriptor.block_size();
        self.is_chunked |= descriptor.op_type() == OpType::Broadcast;
        let get_target = |rank| self.get_output_slice(rank, self.transport.local_rank, 0);
        if descriptor.op_type() == OpType::Gather {
            input.copy_to(get_target(descriptor.root()), self.is_non_temporal);
        } else if self.is_push_all_gather() {
            let targets: SpanList = (0..self.transport.local_size()).map(get_target).collect();
            input.copy_to_all(&targets, self.is_non_temporal);
        } else {
            self.process_slice(0)?;
        }
        Ok(())
    }

    /// Fills [`Self::buffers`], and returns the number of zero-copy ranks.
    fn map_buffers(&mut self) -> Result<usize> {
        let (local_size, mut zero_copy_count) = (self.transport.local_size(), 0);
        for rank in 0..local_size {
            let is_zero_copy = self.barrier.get_buffer_mode(rank) == BufferMode::ZeroCopy;
            zero_copy_count += usize::from(is_zero_copy);
            let buffers = if is_zero_copy && rank != self.transport.local_rank {
                let [input_offset, output_offset]: ArenaOffsets =
                    self.barrier.get_staged_data(rank, size_of::<ArenaOffsets>()).read(0);
                let [input_len, output_len] =
                    self.args.descriptor.get_buffer_sizes(rank, local_size);
                // SAFETY: `run_rounds` does not read `buffers` after the last round.
                Some(unsafe {
                    [
                        self.barrier.map_buffer(rank, input_offset, input_len)?,
                        self.barrier.map_buffer(rank, output_offset, output_len)?,
                    ]
                })
            } else {
                None
            };
            self.buffers.push(buffers);
        }
        Ok(zero_copy_count)
    }

    fn get_slice_len(&self, offset: usize) -> usize {
        self.max_slice_len.min(self.args.descriptor.block_size() - offset)
    }

    /// The start and length of the parts of a slice before and after this rank's chunk.
    fn get_peer_chunks(&self, offset: usize) -> [(usize, usize); 2] {
        let slice_len = self.get_slice_len(offset);
        let (start, len) =
            get_chunk(slice_len, self.transport.local_rank, self.transport.local_size());
        [(0, start), (start + len, slice_len - start - len)]
    }

    /// Stages the parts of the slice at `offset` that peers read.
    fn stage_input(&self, offset: usize) {
        let (args, block_count) = (self.args, self.input_block_count);
        let staging = self.barrier.get_next_staging_buffer(block_count * self.max_slice_len);
        if self.is_chunked {
            for (start, len) in self.get_peer_chunks(offset) {
                staging.slice(start, len).copy_from(args.input.slice(offset + start, len));
            }
        } else {
            let (len, local_rank) = (self.get_slice_len(offset), self.transport.local_rank);
            let peers = (0..self.transport.local_size()).filter(|&rank| rank != local_rank);
            let routes = peers.filter_map(|peer| args.descriptor.get_route(local_rank, peer));
            // A single block is staged once for all its readers.
            for (block, _) in routes.take(block_count) {
                let source = self.own_blocks.get_input_block(block).slice(offset, len);
                staging.slice(block * self.max_slice_len, len).copy_from(source);
            }
        }
    }

    /// Copies to the output the results that peers have written over this rank's staged input.
    fn copy_peer_chunks(&self, offset: usize) {
        let staging = self.barrier.get_next_staging_buffer(self.max_slice_len);
        for (start, len) in self.get_peer_chunks(offset) {
            let target = self.args.output.slice(offset + start, len);
            staging.slice(start, len).copy_to(target, self.is_non_temporal);
        }
    }

    /// The slice at `offset` of a block of a rank's buffer, or of its staging buffer.
    #[inline(always)]
    fn get_slice(&self, role: BufferRole, rank: usize, block: usize, offset: usize) -> Span<'a> {
        let len = self.get_slice_len(offset);
        if rank == self.transport.local_rank {
            let own_block = match role {
                BufferRole::Input => self.own_blocks.get_input_block(block),
                BufferRole::Output => self.own_blocks.get_output_block(block),
            };
            return own_block.slice(offset, len);
        }
        match self.buffers[rank] {
            Some(buffers) => buffers[role as usize]
                .slice(block * self.args.descriptor.block_size() + offset, len),
            None => {
                let staged_len = self.input_block_count * self.max_slice_len;
                self.barrier
                    .get_staged_data(rank, staged_len)
                    .slice(block * self.max_slice_len, len)
            }
        }
    }

    #[inline(always)]
    fn get_input_slice(&self, rank: usize, block: usize, offset: usize) -> Span<'a> {
        self.get_slice(BufferRole::Input, rank, block, offset)
    }

    #[inline(always)]
    fn get_output_slice(&self, rank: usize, block: usize, offset: usize) -> Span<'a> {
        self.get_slice(BufferRole::Output, rank, block, offset)
    }

    fn process_slice(&self, offset: usize) -> Result<()> {
        let (transport, descriptor) = (self.transport, self.args.descriptor);
        if !self.is_chunked {
            return compute_output(
                transport,
                descriptor,
                self.is_non_temporal,
                |block| self.get_output_slice(transport.local_rank, block, offset),
                |sender, block| self.get_input_slice(sender, block, offset),
            );
        }
        let (start, len) =
            get_chunk(self.get_slice_len(offset), transport.local_rank, transport.local_size());
        let (mut sources, mut targets) = (SpanList::new(), SpanList::new());
        for rank in 0..transport.local_size() {
            if descriptor.has_input(rank) {
                sources.push(self.get_input_slice(rank, 0, offset).slice(start, len));
            }
            if descriptor.has_output(rank) {
                targets.push(self.get_output_slice(rank, 0, offset).slice(start, len));
            }
        }
        if let Some(reduction) = descriptor.reduction() {
            return reduce_spans(reduction, &sources, &targets, None);
        }
        // A broadcast only reads the root's buffer, so a failed collective need not protect it.
        targets.retain(|target| *target != sources[0]);
        sources[0].copy_to_all(&targets, self.is_non_temporal);
        Ok(())
    }
}
