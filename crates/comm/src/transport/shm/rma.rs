//! Remote memory access through the ranks' arenas, and the coalesced all-reduce that builds on it.

use hetu_control::OpDescriptor;
use hetu_control::descriptor::get_chunk;
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::memory::host_arena::{self, ArenaOffsets};
use hetu_core::reduce::reduce_spans;

use super::ShmTransport;
use super::barrier::{BufferMode, RoundBarrier, STAGING_LEN};
use super::sliced::SpanList;
use crate::transport::{BufferHandle, RemoteMemory, RmaAccess, RmaEpoch};

/// A barrier between its first and its last round. Ranks are local ranks.
struct ShmEpoch<'a>(RoundBarrier<'a>);

impl<'a> RmaEpoch<'a> for ShmEpoch<'a> {
    #[inline]
    fn get_table(&self, rank: usize) -> Span<'a> {
        self.0.get_table(rank)
    }

    #[inline]
    fn map_buffer(&mut self, rank: usize, [offset, len]: BufferHandle) -> Result<Span<'a>> {
        // SAFETY: `with_epoch` runs the last round after its closure, which `'a` cannot escape.
        unsafe { self.0.map_buffer(rank, offset, len) }
    }
}

impl RemoteMemory for ShmTransport {
    fn export_buffer(&self, buffer: Span) -> Option<BufferHandle> {
        host_arena::get_arena_offset(buffer).map(|offset| [offset, buffer.len()])
    }

    fn run_epoch(
        &self,
        descriptor: OpDescriptor,
        table: Option<&[u8]>,
        exposed_buffers: &[Span],
        access: RmaAccess,
        body: &mut dyn FnMut(&mut dyn RmaEpoch) -> Result<()>,
    ) -> Result<bool> {
        let exposed_buffers = exposed_buffers.iter().copied();
        with_epoch(self, descriptor, table, exposed_buffers, access, |epoch| body(epoch))
    }
}

/// [`RemoteMemory::run_epoch`] without dynamic dispatch.
fn with_epoch<'s>(
    transport: &ShmTransport,
    descriptor: OpDescriptor,
    table: Option<&[u8]>,
    exposed_buffers: impl Iterator<Item = Span<'s>> + Clone,
    access: RmaAccess,
    body: impl FnOnce(&mut ShmEpoch) -> Result<()>,
) -> Result<bool> {
    let barrier = RoundBarrier::new(transport, descriptor)?;
    let buffer_mode = match table {
        Some(table) if table.len() <= STAGING_LEN => {
            barrier.get_next_table().slice(0, table.len()).write(table);
            BufferMode::ZeroCopy
        }
        _ => BufferMode::Fallback,
    };
    let mut epoch = ShmEpoch(barrier);
    let run_rounds = || {
        epoch.0.begin_collective(buffer_mode)?;
        let mut ranks = 0..transport.local_size();
        if ranks.any(|rank| epoch.0.get_buffer_mode(rank) != BufferMode::ZeroCopy) {
            return Ok(false);
        }
        body(&mut epoch)?;
        epoch.0.run_last_round().map(|()| true)
    };
    let has_run = run_rounds().map_err(|cause| {
        epoch.0.abort_collective(cause, access, |_| exposed_buffers.clone().collect())
    })?;
    if has_run && access == RmaAccess::Write {
        exposed_buffers
            .filter(|buffer| buffer.location().cuda_device().is_none())
            .try_for_each(host_arena::ensure_attached)?;
    }
    Ok(has_run)
}

/// Reduces `[input, output]` pairs as if they were one array, if all of them are in arenas.
pub fn try_all_reduce_coalesced(
    transport: &ShmTransport,
    descriptor: OpDescriptor,
    pairs: &[[Span; 2]],
) -> Result<bool> {
    let (total_len, local_size) = (descriptor.block_size(), transport.local_size());
    let (chunk_start, chunk_len) = get_chunk(total_len, transport.local_rank, local_size);
    let reduction = descriptor.reduction().expect("an all-reduce has a reduction");
    let reduce_chunk = |epoch: &mut ShmEpoch| {
        let mut array_start = 0;
        for (index, [input, _]) in pairs.iter().enumerate() {
            let start = chunk_start.max(array_start);
            let end = (chunk_start + chunk_len).min(array_start + input.len());
            if start < end {
                let (offset, len) = (start - array_start, end - start);
                let (mut sources, mut targets) = (SpanList::new(), SpanList::new());
                for rank in 0..local_size {
                    let [input_offset, output_offset]: ArenaOffsets =
                        epoch.get_table(rank).read(index);
                    sources.push(epoch.map_buffer(rank, [input_offset + offset, len])?);
                    targets.push(epoch.map_buffer(rank, [output_offset + offset, len])?);
                }
                reduce_spans(reduction, &sources, &targets, None)?;
            }
            array_start += input.len();
        }
        Ok(())
    };
    let table: Option<Vec<ArenaOffsets>> =
        pairs.iter().copied().map(host_arena::get_arena_offsets).collect();
    let table = table.as_deref().filter(|_| 2 * total_len <= transport.max_zero_copy_len);
    let outputs = pairs.iter().map(|&[_, output]| output);
    let table_bytes = table.map(bytemuck::cast_slice);
    with_epoch(transport, descriptor, table_bytes, outputs, RmaAccess::Write, reduce_chunk)
}
