//! Captures operations in a CUDA graph.
//!
//! A captured operation is posted to the command ring like any other, but only to match it and to
//! exchange buffers. Its replays synchronize through a [`ReplaySlot`] of its own, so they need no
//! order relative to other operations, and a replay can never pair with another operation.
//!
//! | operation | replay |
//! |---|---|
//! | collective | Each rank sets its `ready` and waits for its `done`. The graph of the rank that posted last has the kernel between them. |
//! | message | It passes through a staging buffer of the rank that posted first. `ready` means full and `done` empty, so a send waits only for the previous replay's receive. |
//!
//! All nodes are on the caller's stream, since CUDA may serialize a graph's branches in any order.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hetu_core::Result;
use hetu_core::device::flags::ReleasableFlag;
use hetu_core::device::{Capture, Stream};
use hetu_core::memory::{GraphBuffer, Span};
use hetu_core::os::lock;
use hetu_core::reduce::copy_unless;

use super::captured_ops::{CapturedOp, Role};
use super::command_ring::{CommandRing, EntryContents, QueueId, SENDER, Slot};
use super::completion::Completion;
use super::fused;
use super::replay_slot::ReplaySlot;
use super::request::Request;
use super::transport::{CudaIpcTransport, DeviceState};
use crate::transport::gpu::peer_memory::IpcDescriptor;

impl CudaIpcTransport {
    /// Posts `request` to the free `slot`, and adds its nodes to the capture of its stream.
    pub(super) fn capture_request(
        &self,
        state: &mut DeviceState,
        request: &Request,
        slot: Slot,
    ) -> Result<Completion> {
        let _capture_mode = self.gpu.relax_capture_mode();
        let capture = request.stream.get_capture()?;
        let capture = capture.ok_or_else(|| error!(Invalid, "the capture ended during a call"))?;
        let completion = Completion::new(&self.ring, self.local_rank, request, slot, [None, None]);
        match request.queue {
            QueueId::Collectives => {
                self.capture_collective(state, request, slot, &capture).map(|()| completion)
            }
            QueueId::Messages { .. } => {
                self.capture_message(state, request, slot, &capture, completion)
            }
        }
    }

    fn capture_collective(
        &self,
        state: &mut DeviceState,
        request: &Request,
        slot: Slot,
        capture: &Arc<Capture>,
    ) -> Result<()> {
        let (ring, &Request { descriptor, output, stream, .. }) = (&*self.ring, request);
        let (buffers, [_input_staging, output_staging]) =
            self.export_request(state, request, request.input, slot)?;
        let own_index = lock(&self.captured_ops).allocate_slot(false)?;
        let own = ring.get_replay_slot(own_index);
        let entries = self.post_captured(request, slot, buffers, own_index)?;
        let mut op = CapturedOp::new(capture, request, own_index, Role::Participant);
        if let Some(entries) = entries {
            let indices: Vec<_> = entries.iter().filter_map(|entry| entry.replay_index).collect();
            let buffers = self.import_entries(state, request.queue, &entries, &mut op.mappings)?;
            for (&index, &next_index) in indices.iter().zip(indices.iter().cycle().skip(1)) {
                ring.get_replay_slot(index).next_index.store(next_index, SeqCst);
            }
            let peers = indices.iter().filter(|&&index| index != own_index);
            let peers: Vec<_> = peers.map(|&index| ring.get_replay_slot(index)).collect();
            op.role = Role::Launcher(indices);
            lock(&self.captured_ops).push(op);
            let ready_waits = peers.iter().map(|peer| ring.create_flag_wait(&peer.ready));
            let ready_store = ring.create_store(&own.ready.value, 1);
            ring.queue_flag_ops(stream, [ready_store].into_iter().chain(ready_waits))?;
            let skip_condition = ring.create_abort_condition();
            fused::queue_collective_unless(skip_condition, descriptor, &buffers, stream)?;
            let resets = peers.iter().chain([&own]).map(|it| ring.create_store(&it.ready.value, 0));
            let done_stores = peers.iter().map(|peer| ring.create_store(&peer.done.value, 1));
            ring.queue_flag_ops(stream, resets.chain(done_stores))?;
        } else {
            lock(&self.captured_ops).push(op);
            let (ready_store, done_reset) =
                (ring.create_store(&own.ready.value, 1), ring.create_store(&own.done.value, 0));
            ring.queue_flag_ops(
                stream,
                [ready_store, ring.create_flag_wait(&own.done), done_reset],
            )?;
        }
        if let Some(staging) = output_staging {
            copy_unless(ring.create_abort_condition(), staging.span(), &[output], stream)?;
        }
        // It follows every kernel, so that the stream stops here if an abort has skipped one.
        ring.queue_flag_ops(stream, [ring.create_gate_wait(self.local_rank)])
    }

    fn capture_message(
        &self,
        state: &mut DeviceState,
        request: &Request,
        slot: Slot,
        capture: &Arc<Capture>,
        completion: Completion,
    ) -> Result<Completion> {
        let &Request { queue, participant, input, output, stream, .. } = request;
        let peer = 1 - participant;
        // Both ranks allocate, since neither knows whether it will post first.
        let buffer = GraphBuffer::new(self.gpu, input.len().max(output.len()))?;
        let exported = self.export_staging(state, buffer.span())?;
        let own_index = lock(&self.captured_ops).allocate_slot(true)?;
        let entries = self.post_captured(request, slot, [exported; 2], own_index)?;
        let mut op = CapturedOp::new(capture, request, own_index, Role::Participant);
        let staging = match entries {
            Some(entries) => {
                self.ring.get_replay_slot(own_index).reference_count.store(0, SeqCst);
                op.replay_index = entries[peer].replay_index.expect("both entries are captured");
                let (owner, descriptor) = (queue.get_local_rank(peer), &entries[peer].buffers[0]);
                // SAFETY: `owner` keeps the buffer, and `captured_ops` the mapping, until this
                // rank's graph has been destroyed.
                unsafe { self.import_with_retry(state, owner, descriptor, &mut op.mappings) }?
            }
            // SAFETY: `captured_ops` keeps the buffer until the graph has been destroyed.
            None => unsafe { op.staging.insert(buffer).span().extend_lifetime() },
        };
        let (ring, index, local_rank) = (self.ring.clone(), op.replay_index, self.local_rank);
        lock(&self.captured_ops).push(op);
        let spans = if participant == SENDER { [input, staging] } else { [staging, output] };
        let queue_nodes = move || {
            queue_transfer(&ring, ring.get_replay_slot(index), participant, spans, stream)?;
            ring.queue_flag_ops(stream, [ring.create_gate_wait(local_rank)])
        };
        match participant {
            SENDER => queue_nodes().map(|()| completion),
            // All sends of an exchange precede its receives, which may wait for them.
            _ => Ok(completion.with_captured_receive(Box::new(queue_nodes))),
        }
    }

    /// Writes this rank's entry. If it is the last, returns all entries and frees `slot`.
    fn post_captured(
        &self,
        request: &Request,
        slot: Slot,
        buffers: [IpcDescriptor; 2],
        replay_index: u32,
    ) -> Result<Option<Vec<EntryContents>>> {
        let (descriptor, replay_index) = (request.descriptor, Some(replay_index));
        self.lock_pending_or_fail()?.push(request, slot, None);
        let contents = EntryContents { descriptor, buffers, replay_index };
        if !self.ring.write_entry(slot, request.participant, contents) {
            return Ok(None);
        }
        // SAFETY: `write_entry` returned true for `slot`, and no `done` flag has been set yet.
        let entries = unsafe { self.read_matching_entries(request.queue, slot) }?;
        for participant in slot.participants() {
            self.ring.get_entry(slot, participant).done.store(slot.generation, SeqCst);
        }
        Ok(Some(entries))
    }
}

/// Queues one side of a message: the copy of `source` to `target` once the staging buffer is
/// empty for the sender or full for the receiver.
fn queue_transfer(
    ring: &CommandRing,
    slot: &ReplaySlot,
    participant: usize,
    [source, target]: [Span; 2],
    stream: Stream,
) -> Result<()> {
    let [awaited, signaled]: [&ReleasableFlag; 2] =
        [participant, 1 - participant].map(|participant| slot.get_awaited_flag(participant));
    let is_waiting = &slot.is_waiting[participant];
    let acquire_ops = [
        ring.create_store(is_waiting, 1),
        ring.create_flag_wait(awaited),
        ring.create_store(is_waiting, 0),
        ring.create_store(&awaited.value, 0),
    ];
    ring.queue_flag_ops(stream, acquire_ops)?;
    copy_unless(ring.create_abort_condition(), source, &[target], stream)?;
    ring.queue_flag_ops(stream, [ring.create_store(&signaled.value, 1)])
}
