//! Exports this rank's buffers for a ring entry, and reads and imports those of all participants.

use std::sync::Arc;

use hetu_core::Result;
use hetu_core::memory::{Scratch, Span};

use super::command_ring::{EntryContents, QueueId, RECEIVER, SENDER, Slot};
use super::request::{LaunchMode, Request};
use super::transport::{CudaIpcTransport, DeviceState};
use crate::transport::gpu::peer_memory::{IpcDescriptor, PeerMapping};

impl CudaIpcTransport {
    /// Returns the entries of all participants, or an error if their operations differ.
    ///
    /// # Safety
    /// As for `CommandRing::read_entry`.
    pub(super) unsafe fn read_matching_entries(
        &self,
        queue: QueueId,
        slot: Slot,
    ) -> Result<Vec<EntryContents>> {
        // SAFETY: this function has the same requirement.
        let read_entry = |participant| unsafe { self.ring.read_entry(slot, participant) };
        let entries: Vec<_> = slot.participants().map(read_entry).collect();
        let is_captured = |entry: &EntryContents| entry.replay_index.is_some();
        let is_uniform = entries.iter().all(|entry| is_captured(entry) == is_captured(&entries[0]));
        if is_uniform && entries.iter().all(|entry| entry.descriptor == entries[0].descriptor) {
            return Ok(entries);
        }
        let get_call = |participant| {
            (self.get_group_rank(queue, participant), entries[participant].descriptor)
        };
        let format_call = |participant| {
            let (rank, descriptor) = get_call(participant);
            let suffix =
                if is_captured(&entries[participant]) { " under CUDA graph capture" } else { "" };
            (rank, format!("{descriptor}{suffix}"))
        };
        Err(match queue {
            QueueId::Messages { .. } if is_uniform => {
                self.group.create_p2p_mismatch_error(get_call(SENDER), get_call(RECEIVER))
            }
            _ => self.group.create_mismatch_error(slot.participants().map(format_call)),
        })
    }

    /// Maps the input and the output of each participant. The caller keeps `mappings` until the
    /// operation has completed for the last time.
    pub(super) fn import_entries(
        &self,
        state: &mut DeviceState,
        queue: QueueId,
        entries: &[EntryContents],
        mappings: &mut Vec<Arc<dyn PeerMapping>>,
    ) -> Result<Vec<[Span<'static>; 2]>> {
        let import_entry = |(participant, entry): (usize, &EntryContents)| {
            let (owner, [input, output]) = (queue.get_local_rank(participant), &entry.buffers);
            // SAFETY: `owner` keeps its buffers, and the caller the mappings, until `done` is set.
            let mut import_buffer =
                |exported| unsafe { self.import_with_retry(state, owner, exported, mappings) };
            Ok([import_buffer(input)?, import_buffer(output)?])
        };
        entries.iter().enumerate().map(import_entry).collect()
    }

    /// Returns the descriptors of `input` and of the output, and a staging buffer for each that
    /// peers cannot map. An operation in place has only that of the output.
    pub(super) fn export_request(
        &self,
        state: &mut DeviceState,
        request: &Request,
        input: Span,
        slot: Slot,
    ) -> Result<([IpcDescriptor; 2], [Option<Scratch>; 2])> {
        let &Request { output, stream, mode, .. } = request;
        // This rank will launch the operation, so no other process accesses its buffers.
        if self.ring.is_one_arrival_missing(slot) {
            return Ok(([input, output].map(IpcDescriptor::new_local), [None, None]));
        }
        let mut export_or_stage = |buffer, is_input| -> Result<_> {
            let exported = match state.ipc_cache.export_buffer(buffer)? {
                // A replay would not notice that other memory has been mapped at the address.
                None if mode != LaunchMode::Captured => state.ipc_cache.export_blocks(buffer)?,
                exported => exported,
            };
            let staging = match exported {
                Some(exported) => return Ok((exported, None)),
                None if is_input => Scratch::from_copy(buffer, Some(stream))?,
                None => Scratch::new(stream, buffer.len())?,
            };
            Ok((self.export_staging(state, staging.span())?, Some(staging)))
        };
        let (exported_input, input_staging) = export_or_stage(input, true)?;
        if input == output {
            return Ok(([exported_input; 2], [None, input_staging]));
        }
        let (exported_output, output_staging) = export_or_stage(output, false)?;
        Ok(([exported_input, exported_output], [input_staging, output_staging]))
    }

    /// Exports memory from this library's allocator.
    pub(super) fn export_staging(
        &self,
        state: &mut DeviceState,
        buffer: Span,
    ) -> Result<IpcDescriptor> {
        state.ipc_cache.export_buffer(buffer)?.ok_or_else(|| {
            error!(Unavailable, "this system cannot share memory of {} between processes", self.gpu)
        })
    }

    /// Maps a buffer of the local rank `owner`, and adds what keeps it mapped to `mappings`.
    ///
    /// # Safety
    /// For `'a`, `owner` keeps the buffer allocated and the caller keeps the entries of `mappings`.
    pub(super) unsafe fn import_with_retry<'a>(
        &self,
        state: &mut DeviceState,
        owner: usize,
        descriptor: &IpcDescriptor,
        mappings: &mut Vec<Arc<dyn PeerMapping>>,
    ) -> Result<Span<'a>> {
        // SAFETY: the buffer and the entries of `mappings` live for `'a`.
        let mut try_import = |state: &mut DeviceState| unsafe {
            state.ipc_cache.import_buffer(owner, descriptor, mappings)
        };
        let buffer = try_import(state).or_else(|_| {
            // CUDA rejects an allocation that reuses the address of a freed one still mapped here.
            self.close_unused_imports(state);
            try_import(state)
        })?;
        if state.ipc_cache.imports.is_over_limit() {
            self.wake_cleanup_thread();
        }
        Ok(buffer)
    }
}
