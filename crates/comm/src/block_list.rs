//! Host collectives whose block for each rank is a separate array.

use hetu_control::{CollectiveArgs, OpDescriptor};
use hetu_core::Result;
use hetu_core::memory::{Scratch, Span};
use smallvec::SmallVec;

/// One rank's arguments to a collective that has one buffer with a block for each rank. Its peers
/// cannot tell whether that buffer is a list.
#[derive(Clone, Copy)]
pub struct BlockListArgs<'a> {
    pub base: &'a CollectiveArgs<'a>,
    /// By rank. Unless it is empty, it replaces that buffer of `base`, which is then empty.
    pub blocks: &'a [Span<'a>],
}

/// Returns the `base` of a list of `blocks`. `buffer` is the rank's other buffer.
pub fn create_base_args<'a>(
    descriptor: OpDescriptor,
    buffer: Span<'a>,
    blocks: &[Span],
    (rank, size): (usize, usize),
) -> Result<CollectiveArgs<'a>> {
    let op_type = descriptor.op_type();
    op_type.validate_root(descriptor.root(), size)?;
    ensure!(
        op_type.has_per_rank_input() != op_type.has_per_rank_output()
            && !descriptor.get_block_counts(rank, size).contains(&0),
        "{descriptor} takes no list of blocks on rank {rank}; all_gather, reduce_scatter, and the \
         root of a gather or a scatter do"
    );
    let has_block_size = |span: &Span| span.len() == descriptor.block_size();
    assert!(blocks.len() == size && blocks.iter().chain([&buffer]).all(has_block_size));
    let (input, output) =
        if op_type.has_per_rank_input() { (Span::EMPTY, buffer) } else { (buffer, Span::EMPTY) };
    Ok(CollectiveArgs { descriptor, input, output, stream: None })
}

impl<'a> BlockListArgs<'a> {
    #[inline(always)]
    pub fn has_input_list(self) -> bool {
        !self.blocks.is_empty() && self.base.descriptor.op_type().has_per_rank_input()
    }

    #[inline(always)]
    pub fn has_output_list(self) -> bool {
        !self.blocks.is_empty() && self.base.descriptor.op_type().has_per_rank_output()
    }

    #[inline(always)]
    pub fn get_input_block(self, index: usize) -> Span<'a> {
        if self.has_input_list() { self.blocks[index] } else { self.base.get_input_block(index) }
    }

    #[inline(always)]
    pub fn get_output_block(self, index: usize) -> Span<'a> {
        if self.has_output_list() { self.blocks[index] } else { self.base.get_output_block(index) }
    }

    /// Copies the whole input to `target`.
    #[inline(always)]
    pub fn pack_input(self, target: Span) {
        if self.has_input_list() {
            self.iter_packed_blocks(target).for_each(|(block, packed)| packed.copy_from(block));
        } else if !self.base.input.is_empty() {
            target.copy_from(self.base.input);
        }
    }

    /// Whether an output overlaps another array, except that the block of `rank` may be in place.
    pub fn has_overlap(self, rank: usize) -> bool {
        let buffer = if self.has_input_list() { self.base.output } else { self.base.input };
        let overlaps_buffer = |(index, &block): (usize, &Span)| {
            block.overlaps(buffer) && (index, block) != (rank, buffer)
        };
        let has_overlapping_blocks = || {
            let mut blocks = SmallVec::<[Span; 16]>::from_slice(self.blocks);
            blocks.sort_unstable_by_key(|block| block.address());
            blocks.windows(2).any(|pair| pair[0].overlaps(pair[1]))
        };
        self.blocks.iter().enumerate().any(overlaps_buffer)
            || (self.has_output_list() && has_overlapping_blocks())
    }

    /// Calls `run_collective` with a contiguous copy of the list. Outputs are written in rank order.
    pub fn run_packed(
        self,
        run_collective: impl FnOnce(&CollectiveArgs) -> Result<()>,
    ) -> Result<()> {
        let scratch = Scratch::new(None, self.blocks.len() * self.base.descriptor.block_size())?;
        let packed = scratch.span();
        if self.has_input_list() {
            self.pack_input(packed);
            return run_collective(&CollectiveArgs { input: packed, ..*self.base });
        }
        run_collective(&CollectiveArgs { output: packed, ..*self.base })?;
        self.iter_packed_blocks(packed).for_each(|(block, packed)| block.copy_from(packed));
        Ok(())
    }

    /// Each block with its range of `packed`.
    fn iter_packed_blocks<'b>(
        self,
        packed: Span<'b>,
    ) -> impl Iterator<Item = (Span<'a>, Span<'b>)> {
        let blocks = self.blocks.iter().enumerate();
        blocks.map(move |(index, &block)| (block, packed.slice(index * block.len(), block.len())))
    }
}
