//! The queues of posted and unexpected messages, and the rules that match them.
//!
//! Sends to one peer are transferred in order. An arriving message matches the oldest receive with
//! its source and tag. If there is none but a receive needs a later message of that source, it is
//! copied to the *unexpected* queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hetu_control::{ANY_SOURCE, Direction, OpDescriptor, P2pOp, TagSpace};
use hetu_core::Result;
use hetu_core::memory::Scratch;

use super::batch::{AsyncBatch, BatchRef, MessageBatch};
use crate::transport::host::HostRouter;
use crate::transport::selection::AnyConnection;
use crate::transport::{Connection, Endpoint, Progress, check_received_descriptor};

pub(super) struct PostedMessage {
    pub op: P2pOp<'static>,
    pub batch: BatchRef,
    /// The order of posting.
    pub sequence_number: u64,
    /// See [`crate::transport::HostTransport::connect`].
    has_receives: bool,
}

struct UnexpectedMessage {
    source: usize,
    descriptor: OpDescriptor,
    payload: Scratch,
}

/// The destination of the message that is arriving.
enum Transfer {
    Matched(PostedMessage),
    Unexpected(UnexpectedMessage),
}

#[derive(Default)]
struct PeerQueues {
    /// Held while `sends` is not empty.
    send_connection: Option<AnyConnection<'static>>,
    sends: VecDeque<PostedMessage>,
    /// Never released, because it may hold the start of the next message.
    receive_connection: Option<AnyConnection<'static>>,
    receives: VecDeque<PostedMessage>,
    transfer: Option<Transfer>,
}

#[derive(Default)]
pub(super) struct MessageQueues {
    /// By rank.
    peers: Vec<PeerQueues>,
    /// The ranks whose queues may be non-empty.
    active_peers: Vec<usize>,
    any_source_receives: VecDeque<PostedMessage>,
    /// In order of arrival.
    unexpected: VecDeque<UnexpectedMessage>,
    posted_count: u64,
    /// The batches whose callbacks are due.
    pub completed_batches: Vec<Arc<AsyncBatch>>,
}

impl MessageQueues {
    pub fn new(size: usize) -> Self {
        Self { peers: (0..size).map(|_| PeerQueues::default()).collect(), ..Self::default() }
    }

    /// Queues `op`, or completes it with an unexpected message. After an error it stays queued.
    #[inline]
    pub fn post_message(
        &mut self,
        router: &HostRouter,
        op: P2pOp<'static>,
        batch: BatchRef,
        has_receives: bool,
    ) -> Result<()> {
        self.posted_count += 1;
        let message = PostedMessage { op, batch, sequence_number: self.posted_count, has_receives };
        match (op.direction, op.peer) {
            (Direction::Send, peer) => self.activate_peer(peer).sends.push_back(message),
            (_, ANY_SOURCE) => {
                router.group().iter_peers().for_each(|peer| _ = self.activate_peer(peer));
                // The first peer to be polled varies, so that no source starves another.
                let shift = self.posted_count as usize % self.active_peers.len();
                self.active_peers.rotate_left(shift);
                self.any_source_receives.push_back(message);
            }
            (_, peer) => self.activate_peer(peer).receives.push_back(message),
        }
        let is_match = |arrived: &UnexpectedMessage| {
            op.direction == Direction::Receive
                && arrived.descriptor.tag() == op.descriptor.tag()
                && [arrived.source, ANY_SOURCE].contains(&op.peer)
        };
        let index = self.unexpected.iter().position(is_match);
        match index.and_then(|index| self.unexpected.remove(index)) {
            Some(arrived) => self.deliver_message(router, arrived),
            None => Ok(()),
        }
    }

    /// # Safety
    /// `batch` and the buffer stay valid until `batch` is complete or the queues are dropped.
    pub unsafe fn post_blocking(
        &mut self,
        router: &HostRouter,
        op: &P2pOp,
        batch: &MessageBatch,
        has_receives: bool,
    ) -> Result<()> {
        // SAFETY: the caller keeps both valid while the queues hold the message.
        let (buffer, batch) = unsafe { (op.buffer.extend_lifetime(), &*std::ptr::from_ref(batch)) };
        self.post_message(router, op.with_buffer(buffer), BatchRef::Blocking(batch), has_receives)
    }

    /// Whether no message is posted, arriving or unexpected.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.active_peers.is_empty() && self.unexpected.is_empty()
    }

    #[inline(always)]
    pub fn get_receive_connection(
        &mut self,
        router: &'static HostRouter,
        peer: usize,
    ) -> Result<&mut AnyConnection<'static>> {
        let slot = &mut self.peers[peer].receive_connection;
        get_or_connect(slot, router, Direction::Receive, peer, true)
    }

    /// Has the next send to `peer` continue the message that `connection` has started.
    pub fn resume_send(&mut self, peer: usize, connection: AnyConnection<'static>) {
        self.peers[peer].send_connection = Some(connection);
    }

    /// Has the only receive from `peer` continue the message that is arriving.
    pub fn resume_receive(&mut self, peer: usize) {
        let queues = &mut self.peers[peer];
        queues.transfer = queues.receives.pop_front().map(Transfer::Matched);
    }

    #[inline]
    fn activate_peer(&mut self, peer: usize) -> &mut PeerQueues {
        if !self.active_peers.contains(&peer) {
            self.active_peers.push(peer);
        }
        &mut self.peers[peer]
    }

    /// Advances all queues until they are blocked. With `is_stalled`, sends that wait for their
    /// receivers are buffered where the limits allow it. Returns whether any has advanced.
    #[inline]
    pub fn make_progress(&mut self, router: &'static HostRouter, is_stalled: bool) -> Result<bool> {
        let (mut has_advanced, mut index) = (false, 0);
        while let Some(&peer) = self.active_peers.get(index) {
            // Alternating the directions keeps both ranks of an exchange busy.
            while self.advance_send(router, peer, is_stalled)?
                | self.advance_receive(router, peer)?
            {
                has_advanced = true;
            }
            match self.peers[peer].sends.is_empty() && !self.expects_message(peer) {
                true => _ = self.active_peers.remove(index),
                false => index += 1,
            }
        }
        Ok(has_advanced)
    }

    /// Returns whether the first send to `peer` has advanced.
    #[inline]
    pub fn advance_send(
        &mut self,
        router: &'static HostRouter,
        peer: usize,
        is_stalled: bool,
    ) -> Result<bool> {
        let PeerQueues { send_connection, sends, .. } = &mut self.peers[peer];
        let Some(send) = sends.front() else { return Ok(false) };
        let connection =
            get_or_connect(send_connection, router, Direction::Send, peer, send.has_receives)?;
        let progress = connection.make_progress(&send.op, is_stalled)?;
        if progress == Progress::Blocked {
            return Ok(false);
        }
        send.batch.record_progress();
        sends.back().inspect(|last| last.batch.record_progress());
        if let Some(send) = sends.pop_front_if(|_| progress == Progress::Complete) {
            if sends.is_empty() {
                *send_connection = None;
            }
            self.complete_message(send, peer);
        }
        Ok(true)
    }

    #[inline]
    fn expects_message(&self, peer: usize) -> bool {
        let PeerQueues { receives, transfer, .. } = &self.peers[peer];
        transfer.is_some() || !receives.is_empty() || !self.any_source_receives.is_empty()
    }

    /// Returns whether a message from `peer` has advanced.
    #[inline]
    fn advance_receive(&mut self, router: &'static HostRouter, peer: usize) -> Result<bool> {
        if !self.expects_message(peer) {
            return Ok(false);
        }
        if self.peers[peer].transfer.is_none() {
            let connection = self.get_receive_connection(router, peer)?;
            let Some(descriptor) = connection.peek_descriptor()? else { return Ok(false) };
            self.peers[peer].transfer = Some(match self.take_receive(peer, descriptor) {
                Some(receive) => Transfer::Matched(receive),
                None => Transfer::Unexpected(UnexpectedMessage {
                    source: peer,
                    descriptor,
                    payload: Scratch::new(None, descriptor.block_size())?,
                }),
            });
        }
        let PeerQueues { receive_connection, receives, transfer, .. } = &mut self.peers[peer];
        let connection = receive_connection.as_mut().expect("a transfer has a connection");
        let op = match transfer.as_ref().expect("the transfer has started") {
            Transfer::Matched(receive) => P2pOp { peer, ..receive.op },
            Transfer::Unexpected(UnexpectedMessage { descriptor, payload, .. }) => {
                P2pOp::with_descriptor(Direction::Receive, peer, *descriptor, payload.span(), None)
            }
        };
        let progress = connection.make_progress(&op, false)?;
        if progress == Progress::Blocked {
            return Ok(false);
        }
        match &*transfer {
            Some(Transfer::Matched(receive)) => receive.batch.record_progress(),
            _ => _ = receives.back().inspect(|last| last.batch.record_progress()),
        }
        match transfer.take_if(|_| progress == Progress::Complete) {
            Some(Transfer::Matched(receive)) => self.complete_message(receive, peer),
            Some(Transfer::Unexpected(arrived)) => self.deliver_message(router, arrived)?,
            None => {}
        }
        Ok(true)
    }

    /// Removes the oldest receive that accepts a message from `source` with the tag of `descriptor`.
    #[inline]
    fn take_receive(&mut self, source: usize, descriptor: OpDescriptor) -> Option<PostedMessage> {
        let find_match = |queue: &VecDeque<PostedMessage>| {
            let index = queue.iter().position(|it| it.op.descriptor.tag() == descriptor.tag())?;
            Some((queue[index].sequence_number, index))
        };
        let receives = &mut self.peers[source].receives;
        match (find_match(receives), find_match(&self.any_source_receives)) {
            (Some(exact), any) if any.is_none_or(|any| exact < any) => receives.remove(exact.1),
            (_, any) => self.any_source_receives.remove(any?.1),
        }
    }

    /// Copies `arrived` to its receive, or queues it if there is none.
    #[cold]
    fn deliver_message(&mut self, router: &HostRouter, arrived: UnexpectedMessage) -> Result<()> {
        let UnexpectedMessage { source, descriptor, ref payload } = arrived;
        let Some(receive) = self.take_receive(source, descriptor) else {
            self.unexpected.push_back(arrived);
            return Ok(());
        };
        let op = P2pOp { peer: source, ..receive.op };
        if let Err(mismatch) = check_received_descriptor(router.group(), descriptor, &op) {
            // The failure of the mailbox completes it.
            self.peers[source].receives.push_back(receive);
            return Err(mismatch);
        }
        op.buffer.copy_from(payload.span());
        self.complete_message(receive, source);
        Ok(())
    }

    #[inline]
    fn complete_message(&mut self, message: PostedMessage, peer: usize) {
        message.op.source_output.inspect(|output| output.store(peer as i32, Relaxed));
        if message.batch.remove_message()
            && let BatchRef::Async(batch) = message.batch
        {
            self.completed_batches.push(batch);
        }
    }

    /// The incomplete messages: all sends, then all receives, each by peer and oldest first.
    pub fn iter_messages(&self) -> impl Iterator<Item = &PostedMessage> {
        let sends = self.peers.iter().flat_map(|queues| &queues.sends);
        let receives = self.peers.iter().flat_map(|queues| {
            let arriving = match &queues.transfer {
                Some(Transfer::Matched(receive)) => Some(receive),
                _ => None,
            };
            arriving.into_iter().chain(&queues.receives)
        });
        sends.chain(receives).chain(&self.any_source_receives)
    }
}

#[inline(always)]
fn get_or_connect<'a>(
    slot: &'a mut Option<AnyConnection<'static>>,
    router: &'static HostRouter,
    direction: Direction,
    peer: usize,
    has_receives: bool,
) -> Result<&'a mut AnyConnection<'static>> {
    match slot {
        Some(connection) => Ok(connection),
        None => Ok(slot.insert(connect_peer(router, direction, peer, has_receives)?)),
    }
}

#[inline(always)]
pub(super) fn connect_peer(
    router: &'static HostRouter,
    direction: Direction,
    peer: usize,
    has_receives: bool,
) -> Result<AnyConnection<'static>> {
    let endpoint = Endpoint { tag_space: TagSpace::P2p, direction, peer };
    router.get_transport(peer)?.connect(endpoint, has_receives)
}
