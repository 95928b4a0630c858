//! Posts operations to the command ring, and launches those that this rank posts last.

use hetu_control::{CollectiveArgs, Wait, WaitPolicy};
use hetu_core::Result;
use hetu_core::device::{MemoryLocation, Stream};
use hetu_core::memory::{Buffer, copy_span};
use hetu_core::os::lock;
use hetu_core::reduce::{copy_unless, load_reduce_kernel};

use super::command_ring::{EntryContents, QueueId, RECEIVER, SENDER, Slot};
use super::completion::Completion;
use super::fused;
use super::request::{LaunchMode, Request, iter_awaited_participants};
use super::transport::{CudaIpcTransport, DeviceState};

impl CudaIpcTransport {
    /// Queues a collective on `stream`. All ranks of the group must be on this device.
    pub(super) fn queue_collective(&self, args: &CollectiveArgs, stream: Stream) -> Result<()> {
        if let Some(reduction) = args.descriptor.reduction() {
            load_reduce_kernel(reduction, Some(stream))?;
        }
        // SAFETY: the request and its completion are consumed before this function returns.
        let [input, output] =
            [args.input, args.output].map(|span| unsafe { span.extend_lifetime() });
        let request = Request {
            queue: QueueId::Collectives,
            participant: self.local_rank,
            descriptor: args.descriptor,
            input,
            output,
            stream,
            mode: if stream.is_capturing()? {
                LaunchMode::Captured
            } else {
                LaunchMode::Standalone
            },
            launch_step: None,
        };
        self.post_request(&request)?.finish()
    }

    /// Posts `request`, waiting while its queue is full.
    pub(super) fn post_request(&self, request: &Request) -> Result<Completion> {
        let next_slot = lock(&self.pending).get_next_slot(request.queue);
        self.launch_earlier_posts(request, next_slot)?;
        let mut wait = Wait::new(&self.group, WaitPolicy::Yield, None);
        loop {
            if let Some(completion) = self.try_post_request(request)? {
                return Ok(completion);
            }
            wait.back_off(|| self.describe_full_queue(request))?;
        }
    }

    /// Posts `request`, or returns `None` if its queue is full.
    pub(super) fn try_post_request(&self, request: &Request) -> Result<Option<Completion>> {
        let &Request { participant, descriptor, mut input, stream, mode, .. } = request;
        let (ring, mut state) = (&self.ring, lock(&self.state));
        let Some(slot) = self.lock_pending_or_fail()?.find_free_slot(request) else {
            return Ok(None);
        };
        if mode == LaunchMode::Captured {
            return self.capture_request(&mut state, request, slot).map(Some);
        }
        self.reclaim_before_post(&mut state);
        let mut send_buffer = None;
        if mode == LaunchMode::Buffered {
            let copy = send_buffer.insert(Buffer::new(MemoryLocation::Gpu(self.gpu), input.len())?);
            copy_span(input, copy.span(), Some(stream))?;
            input = copy.span();
        }
        let (buffers, staging_buffers) = self.export_request(&mut state, request, input, slot)?;
        // A launch on this stream sets the flag too, which saves a driver call.
        if mode != LaunchMode::Standalone || !ring.is_one_arrival_missing(slot) {
            ring.queue_flag_ops(stream, [ring.create_ready_store(slot, participant)])?;
        }
        self.lock_pending_or_fail()?.push(request, slot, send_buffer);
        let mut completion = Completion::new(ring, self.local_rank, request, slot, staging_buffers);
        if ring.write_entry(
            slot,
            participant,
            EntryContents { descriptor, buffers, replay_index: None },
        ) {
            match request.launch_step {
                Some(step) => self.defer_launch(request, slot, step),
                None => self.launch_op(&mut state, request, slot)?,
            }
            if mode == LaunchMode::Standalone {
                completion.omit_waits();
            }
        }
        Ok(Some(completion))
    }

    pub(super) fn launch_posted_op(&self, request: &Request, slot: Slot) -> Result<()> {
        self.launch_op(&mut lock(&self.state), request, slot)
    }

    /// Queues the work of all participants. This rank must have been the last to post to `slot`.
    fn launch_op(&self, state: &mut DeviceState, request: &Request, slot: Slot) -> Result<()> {
        let (ring, &Request { queue, participant: launcher, descriptor, mode, .. }) =
            (&*self.ring, request);
        // SAFETY: `write_entry` returned true for `slot`, and nothing has been launched yet.
        let entries = unsafe { self.read_matching_entries(queue, slot) }?;
        let mut mappings = Vec::new();
        let buffers = self.import_entries(state, queue, &entries, &mut mappings)?;
        let stream = match mode {
            LaunchMode::Standalone => request.stream,
            // The wait for this peer must not delay the group's other operations, or the sender.
            _ => state.get_or_create_auxiliary_stream(ring.get_queue_key(queue), self.gpu)?,
        };
        self.lock_pending_or_fail()?.mark_launched(queue, slot, mappings);
        let ready_waits = iter_awaited_participants(slot, launcher, mode).map(|participant| {
            ring.create_wait(&ring.get_entry(slot, participant).ready, slot.generation)
        });
        let is_standalone = mode == LaunchMode::Standalone;
        let ready_store = is_standalone.then(|| ring.create_ready_store(slot, launcher));
        ring.queue_flag_ops(stream, ready_store.into_iter().chain(ready_waits))?;
        let skip_condition = ring.create_abort_condition();
        match queue {
            QueueId::Collectives => {
                fused::queue_collective_unless(skip_condition, descriptor, &buffers, stream)
            }
            QueueId::Messages { .. } => {
                let ([source, _], [_, target]) = (buffers[SENDER], buffers[RECEIVER]);
                copy_unless(skip_condition, source, &[target], stream)
            }
        }?;
        // The launcher's flag is set last, because its process may exit once that is set.
        let peers = slot.participants().filter(|&participant| participant != launcher);
        let done_stores = peers.chain([launcher]).map(|participant| {
            ring.create_store(&ring.get_entry(slot, participant).done, slot.generation)
        });
        let gate_wait = is_standalone.then(|| ring.create_gate_wait(self.local_rank));
        ring.queue_flag_ops(stream, done_stores.chain(gate_wait))
    }
}
