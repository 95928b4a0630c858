//! Collectives whose blocks have one size. A small one takes a single round: every rank stages its
//! input and computes its own output. A larger one is `sliced`.

use hetu_control::OpType;
use hetu_core::Result;

use super::ShmTransport;
use super::barrier::{BufferMode, RoundBarrier};
use super::sliced::{SlicedCollective, compute_output};
use crate::block_list::BlockListArgs;

/// Up to this size, copying the data twice is faster than a second round.
pub const MAX_SINGLE_ROUND_BYTES: usize = 2 << 10;

/// The root of `args` is a local rank.
#[inline(always)]
pub fn run_collective(transport: &ShmTransport, args: BlockListArgs) -> Result<()> {
    let (descriptor, local_size) = (args.base.descriptor, transport.local_size());
    let (op_type, block_size) = (descriptor.op_type(), descriptor.block_size());
    let input_len = block_size * if op_type.has_per_rank_input() { local_size } else { 1 };
    // In one round a reduction reads every peer's whole input, and in two only a chunk of it.
    let max_input_len = match op_type.is_reduction() && local_size > 2 {
        true => MAX_SINGLE_ROUND_BYTES / local_size.min(8).div_ceil(2),
        false => MAX_SINGLE_ROUND_BYTES,
    };
    let mut barrier = RoundBarrier::new(transport, descriptor)?;
    if input_len > max_input_len {
        return SlicedCollective::new(transport, barrier, args).run();
    }
    let own_input_len = if args.has_input_list() { input_len } else { args.base.input.len() };
    args.pack_input(barrier.get_next_staging_buffer(input_len));
    if matches!(op_type, OpType::AllReduce | OpType::AllGather) {
        barrier.prefetch_len = input_len;
    }
    barrier.begin_collective(BufferMode::Staged)?;
    barrier.prefetch_next_staging_buffer(own_input_len);
    compute_output(
        transport,
        descriptor,
        false,
        #[inline(always)]
        |block| args.get_output_block(block),
        #[inline(always)]
        |sender, block| match sender == transport.local_rank {
            true => args.get_input_block(block),
            false => {
                barrier.get_staged_data(sender, input_len).slice(block * block_size, block_size)
            }
        },
    )
}
