//! The all-to-all whose blocks differ in size. All ranks of the group are in the node.
//!
//! A rank stages a table with one [`BlockSizes`] for each peer, followed by its input or by the
//! input's arena offset.

use hetu_control::AllToAllvArgs;
use hetu_core::Result;
use hetu_core::memory::host_arena;
use hetu_core::os::cache;

use super::ShmTransport;
use super::barrier::{BufferMode, RoundBarrier, STAGING_LEN};
use super::collectives::MAX_SINGLE_ROUND_BYTES;

/// The bytes sent to one peer, and the bytes expected from it.
type BlockSizes = [usize; 2];
const ROW_BYTES: usize = size_of::<BlockSizes>();

/// Returns false, with nothing written, if any input is too large to stage and not in an arena.
pub fn try_all_to_allv(transport: &ShmTransport, args: &AllToAllvArgs) -> Result<bool> {
    let (local_rank, local_size) = (transport.local_rank, transport.local_size());
    let (element_size, table_len) = (args.descriptor.dtype().size(), local_size * ROW_BYTES);
    let mut barrier = RoundBarrier::new(transport, args.descriptor)?;
    let buffer_mode = stage_input(transport, &barrier, args, table_len);
    barrier.begin_collective(buffer_mode)?;
    barrier
        .prefetch_next_staging_buffer((table_len + args.input.len()).min(MAX_SINGLE_ROUND_BYTES));
    check_block_sizes(transport, &barrier, args)?;
    if (0..local_size).any(|rank| barrier.get_buffer_mode(rank) == BufferMode::Fallback) {
        return Ok(false);
    }
    let is_non_temporal = cache::exceeds_cache(args.output.len());
    let mut output_offset = args.recv_counts[..local_rank].iter().sum::<usize>() * element_size;
    let mut has_zero_copy_rank = false;
    // Each rank starts with itself, so that they do not all read the same peer at once.
    for sender in (local_rank..local_size).chain(0..local_rank) {
        if sender == 0 {
            output_offset = 0;
        }
        let table = barrier.get_table(sender);
        let input_offset: usize =
            (0..local_rank).map(|peer| table.read::<BlockSizes>(peer)[0]).sum();
        let len = args.recv_counts[sender] * element_size;
        let payload = table.slice(table_len, STAGING_LEN - table_len);
        let source = if barrier.get_buffer_mode(sender) == BufferMode::ZeroCopy {
            has_zero_copy_rank = true;
            // SAFETY: `source` is last used in this iteration, before the last round.
            unsafe { barrier.map_buffer(sender, payload.read::<usize>(0) + input_offset, len) }?
        } else {
            payload.slice(input_offset, len)
        };
        source.copy_to(args.output.slice(output_offset, len), is_non_temporal);
        output_offset += len;
    }
    if has_zero_copy_rank {
        barrier.run_last_round()?;
    }
    Ok(true)
}

#[inline]
fn stage_input(
    transport: &ShmTransport,
    barrier: &RoundBarrier,
    args: &AllToAllvArgs,
    table_len: usize,
) -> BufferMode {
    let (table, input) = (barrier.get_next_table(), args.input);
    let element_size = args.descriptor.dtype().size();
    for (peer, (send_count, recv_count)) in
        args.send_counts.iter().zip(args.recv_counts).enumerate()
    {
        let sizes: BlockSizes = [send_count * element_size, recv_count * element_size];
        table.slice(peer * ROW_BYTES, ROW_BYTES).write(&sizes);
    }
    if input.len() > MAX_SINGLE_ROUND_BYTES
        && input.len() <= transport.max_zero_copy_len
        && let Some(offset) = host_arena::get_arena_offset(input)
    {
        table.slice(table_len, size_of::<usize>()).write(&[offset]);
        BufferMode::ZeroCopy
    } else if table_len + input.len() <= STAGING_LEN {
        table.slice(table_len, input.len()).copy_from(input);
        BufferMode::Staged
    } else {
        BufferMode::Fallback
    }
}

/// Checks all pairs of ranks, so that every rank reports the same mismatch.
#[inline]
fn check_block_sizes(
    transport: &ShmTransport,
    barrier: &RoundBarrier,
    args: &AllToAllvArgs,
) -> Result<()> {
    for sender in 0..transport.local_size() {
        for receiver in 0..transport.local_size() {
            let [send_len, _]: BlockSizes = barrier.get_table(sender).read(receiver);
            let [_, recv_len]: BlockSizes = barrier.get_table(receiver).read(sender);
            if send_len != recv_len {
                return Err(transport.group.create_p2p_mismatch_error(
                    (sender, args.get_block_descriptor(send_len)),
                    (receiver, args.get_block_descriptor(recv_len)),
                ));
            }
        }
    }
    Ok(())
}
