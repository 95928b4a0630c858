//! Point-to-point messages between nodes, over a [`ByteTransport`] that only moves bytes.
//!
//! A message starts with its descriptor, so that a receiver that expects another writes nothing.
//! A small payload is *inline*, in the same transfer. A large one follows in a pipeline of *slices*.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hetu_control::{Direction, Group, OpDescriptor, P2pOp, StallInfo, Wait, WaitPolicy};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::os::doorbell::Doorbell;
use hetu_core::os::lock;

use super::backlog::{Backlog, is_buffered_send};
use super::byte_transport::{ByteTransport, TransferBuffer};
use super::{Connection, Endpoint, HostTransport, Progress, check_received_descriptor};
use crate::topology::HostTopology;

const HEADER_BYTES: usize = size_of::<OpDescriptor>();
/// The number of slices in flight for one endpoint.
const PIPELINE_DEPTH: usize = 8;
const MAX_POOLED_BUFFERS: usize = 4 * PIPELINE_DEPTH;

pub struct InterNodeTransport<B: ByteTransport> {
    group: Arc<Group>,
    bytes: B,
    /// By endpoint index.
    endpoint_locks: Vec<Mutex<()>>,
    /// By tag space and peer.
    send_queues: Vec<Mutex<SendQueue<B>>>,
    /// Idle staging buffers of [`Self::POOLED_BYTES`].
    buffer_pool: Mutex<Vec<Vec<u8>>>,
}

struct SendQueue<B: ByteTransport> {
    /// The last request of a buffered send has the size that the send adds to `backlog`.
    requests: VecDeque<(B::Request, Option<usize>)>,
    backlog: Backlog,
}

impl<B: ByteTransport> HostTransport for InterNodeTransport<B> {
    type Connection<'a> = InterNodeConnection<'a, B>;

    fn create(group: &Arc<Group>, topology: &mut HostTopology) -> Result<Option<Self>> {
        if topology.is_single_node() {
            return Ok(None);
        }
        let create_queue = |_| SendQueue { requests: VecDeque::new(), backlog: Backlog::default() };
        Ok(B::create(group)?.map(|bytes| Self {
            group: group.clone(),
            bytes,
            endpoint_locks: (0..Endpoint::count(group.size())).map(|_| Mutex::new(())).collect(),
            send_queues: (0..2 * group.size()).map(create_queue).map(Mutex::new).collect(),
            buffer_pool: Mutex::default(),
        }))
    }

    fn name(&self) -> &'static str {
        B::NAME
    }

    fn can_reach(&self, _peer: usize) -> bool {
        true
    }

    fn connect(&self, endpoint: Endpoint, _has_receives: bool) -> Result<Self::Connection<'_>> {
        Ok(InterNodeConnection {
            transport: self,
            _endpoint_guard: lock(&self.endpoint_locks[endpoint.get_index(self.group.size())]),
            endpoint,
            posted_bytes: None,
            received_bytes: 0,
            receive_requests: VecDeque::new(),
            arrived_buffer: None,
        })
    }

    fn get_wait_policy(&self) -> Option<WaitPolicy> {
        B::WAIT_POLICY
    }

    fn get_doorbell(&self) -> Option<&Doorbell> {
        self.bytes.get_doorbell()
    }

    fn needs_background_progress(&self) -> bool {
        true
    }

    fn make_background_progress(&self) {
        // The next send or flush reports an error.
        let _ = self.poll_send_queues();
    }

    /// Waits until each buffered send has completed or its receiver has closed or exited.
    fn flush(&self) -> Result<()> {
        let group = &self.group;
        Wait::new(group, WaitPolicy::Sleep, None).wait_until_complete(Duration::MAX, || {
            let mut receivers = self.poll_send_queues()?;
            receivers.retain(|&rank| !group.has_closed(rank) && !group.has_exited(rank));
            Ok((!receivers.is_empty()).then(|| StallInfo::new("a buffered send", receivers)))
        })?;
        self.bytes.flush().and_then(|()| group.check_error())
    }
}

impl<B: ByteTransport> InterNodeTransport<B> {
    /// The size of the staging buffer that receives a descriptor and its inline payload.
    const FIRST_TRANSFER_BYTES: usize = HEADER_BYTES + B::MAX_INLINE_BYTES;
    const POOLED_BYTES: usize =
        if B::IS_ZERO_COPY { Self::FIRST_TRANSFER_BYTES } else { B::SLICE_BYTES };

    /// Retires the completed sends, and returns the receivers of the incomplete ones.
    fn poll_send_queues(&self) -> Result<Vec<usize>> {
        let mut receivers = Vec::new();
        for (index, queue) in self.send_queues.iter().enumerate() {
            let mut queue = lock(queue);
            if self.group.can_use_control_plane() {
                self.retire_sends(&mut queue)?;
            }
            receivers.extend((!queue.requests.is_empty()).then_some(index % self.group.size()));
        }
        Ok(receivers)
    }

    /// Removes the completed requests from the front of `queue`.
    fn retire_sends(&self, queue: &mut SendQueue<B>) -> Result<()> {
        while let Some((request, backlog_bytes)) = queue.requests.front_mut()
            && let Some(buffer) = self.bytes.try_complete(request)?
        {
            backlog_bytes.inspect(|&byte_count| queue.backlog.remove_message(byte_count));
            self.free_buffer(buffer);
            queue.requests.pop_front();
        }
        Ok(())
    }

    fn allocate_buffer(&self, len: usize) -> Vec<u8> {
        let pooled_buffer = (len == Self::POOLED_BYTES).then(|| lock(&self.buffer_pool).pop());
        pooled_buffer.flatten().unwrap_or_else(|| vec![0; len])
    }

    fn free_buffer(&self, buffer: TransferBuffer) {
        if let TransferBuffer::Staged(buffer) = buffer
            && buffer.len() == Self::POOLED_BYTES
        {
            let mut pool = lock(&self.buffer_pool);
            pool.push(buffer);
            pool.truncate(MAX_POOLED_BUFFERS);
        }
    }
}

pub struct InterNodeConnection<'a, B: ByteTransport> {
    transport: &'a InterNodeTransport<B>,
    _endpoint_guard: MutexGuard<'a, ()>,
    endpoint: Endpoint,
    /// The payload bytes of the current message for which requests have been posted. `None` until
    /// its descriptor has been sent or received.
    posted_bytes: Option<usize>,
    received_bytes: usize,
    receive_requests: VecDeque<B::Request>,
    /// The buffer of the last completed receive request, until it is copied.
    arrived_buffer: Option<TransferBuffer>,
}

impl<B: ByteTransport> Connection for InterNodeConnection<'_, B> {
    fn make_progress(&mut self, op: &P2pOp, _is_stalled: bool) -> Result<Progress> {
        let progress = match self.endpoint.direction {
            Direction::Send => self.advance_send(op),
            Direction::Receive => self.advance_receive(op),
        }?;
        if progress == Progress::Complete {
            (self.posted_bytes, self.received_bytes) = (None, 0);
        }
        Ok(progress)
    }

    fn peek_descriptor(&mut self) -> Result<Option<OpDescriptor>> {
        self.poll_receive()?;
        Ok(self.arrived_buffer.as_mut().map(|buffer| buffer.get_span().read(0)))
    }
}

impl<'a, B: ByteTransport> InterNodeConnection<'a, B> {
    fn lock_send_queue(&self) -> MutexGuard<'a, SendQueue<B>> {
        let Endpoint { tag_space, peer, .. } = self.endpoint;
        lock(&self.transport.send_queues[tag_space as usize * self.transport.group.size() + peer])
    }

    fn advance_send(&mut self, op: &P2pOp) -> Result<Progress> {
        let (transport, payload) = (self.transport, op.buffer);
        let mut queue = self.lock_send_queue();
        transport.retire_sends(&mut queue)?;
        let is_inline = payload.len() <= B::MAX_INLINE_BYTES;
        let is_buffered =
            is_inline && B::HAS_EAGER_SENDS || is_buffered_send(self.endpoint.tag_space, op);
        let (header, offset, len) = match self.posted_bytes {
            None if is_buffered && !queue.backlog.has_capacity(payload.len()) => {
                return Ok(Progress::Blocked);
            }
            None => {
                (bytemuck::bytes_of(&op.descriptor), 0, if is_inline { payload.len() } else { 0 })
            }
            Some(offset) if offset == payload.len() => {
                let is_complete = queue.requests.is_empty();
                return Ok(if is_complete { Progress::Complete } else { Progress::Blocked });
            }
            Some(_) if !is_buffered && queue.requests.len() >= PIPELINE_DEPTH => {
                return Ok(Progress::Blocked);
            }
            Some(offset) => (&[][..], offset, B::SLICE_BYTES.min(payload.len() - offset)),
        };
        let slice = payload.slice(offset, len);
        let buffer = if B::IS_ZERO_COPY && header.is_empty() && !is_buffered {
            // SAFETY: the request completes before `op` does, or is dropped with this connection.
            TransferBuffer::Borrowed(unsafe { slice.extend_lifetime() })
        } else {
            let mut buffer = transport.allocate_buffer(header.len() + len);
            buffer[..header.len()].copy_from_slice(header);
            Span::from_mut_slice(&mut buffer[header.len()..]).copy_from(slice);
            TransferBuffer::Staged(buffer)
        };
        let is_complete = is_buffered && offset + len == payload.len();
        let backlog_bytes = is_complete.then_some(payload.len());
        queue
            .requests
            .push_back((transport.bytes.start_transfer(self.endpoint, buffer)?, backlog_bytes));
        backlog_bytes.inspect(|&byte_count| queue.backlog.add_message(byte_count));
        self.posted_bytes = Some(offset + len);
        Ok(Progress::from_completion(is_complete))
    }

    /// Fills `arrived_buffer` if possible. Between messages, it first posts a receive for a header.
    fn poll_receive(&mut self) -> Result<()> {
        if self.arrived_buffer.is_some() {
            return Ok(());
        }
        if self.receive_requests.is_empty() {
            let len = InterNodeTransport::<B>::FIRST_TRANSFER_BYTES;
            self.post_receive(TransferBuffer::Staged(self.transport.allocate_buffer(len)))?;
        }
        self.arrived_buffer = self.transport.bytes.try_complete(&mut self.receive_requests[0])?;
        self.receive_requests.pop_front_if(|_| self.arrived_buffer.is_some());
        Ok(())
    }

    fn advance_receive(&mut self, op: &P2pOp) -> Result<Progress> {
        let (transport, output) = (self.transport, op.buffer);
        self.poll_receive()?;
        let Some(mut buffer) = self.arrived_buffer.take() else { return Ok(Progress::Blocked) };
        let is_staged = matches!(buffer, TransferBuffer::Staged(_));
        let mut payload = buffer.get_span();
        if self.posted_bytes.is_none() {
            check_received_descriptor(&transport.group, payload.read(0), op)?;
            let inline_bytes = if output.len() <= B::MAX_INLINE_BYTES { output.len() } else { 0 };
            payload = payload.slice(HEADER_BYTES, inline_bytes);
            self.posted_bytes = Some(inline_bytes);
        }
        if is_staged {
            output.slice(self.received_bytes, payload.len()).copy_from(payload);
        }
        self.received_bytes += payload.len();
        transport.free_buffer(buffer);
        while let Some(offset) = self.posted_bytes.filter(|&offset| offset < output.len())
            && self.receive_requests.len() < PIPELINE_DEPTH
        {
            let len = B::SLICE_BYTES.min(output.len() - offset);
            self.post_receive(if B::IS_ZERO_COPY {
                // SAFETY: the request completes before `op` does, or is dropped with this connection.
                TransferBuffer::Borrowed(unsafe { output.slice(offset, len).extend_lifetime() })
            } else {
                TransferBuffer::Staged(transport.allocate_buffer(len))
            })?;
            self.posted_bytes = Some(offset + len);
        }
        Ok(Progress::from_completion(self.received_bytes == output.len()))
    }

    fn post_receive(&mut self, buffer: TransferBuffer) -> Result<()> {
        let request = self.transport.bytes.start_transfer(self.endpoint, buffer)?;
        self.receive_requests.push_back(request);
        Ok(())
    }
}

impl<B: ByteTransport> Drop for InterNodeConnection<'_, B> {
    fn drop(&mut self) {
        if self.endpoint.direction == Direction::Send && self.posted_bytes.is_some() {
            // `flush` must not wait for the slices of an aborted message.
            let mut queue = self.lock_send_queue();
            while queue.requests.pop_back_if(|(_, backlog_bytes)| backlog_bytes.is_none()).is_some()
            {
            }
        }
        self.receive_requests.clear();
    }
}
