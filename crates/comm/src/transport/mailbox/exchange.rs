//! The start of a blocking call. If the mailbox is empty, a send and a receive bypass its queues, and
//! so cost one acquisition of its lock.

use hetu_control::{ANY_SOURCE, Direction, P2pOp, WaitPolicy};
use hetu_core::Result;

use super::batch::MessageBatch;
use super::matching::{MessageQueues, connect_peer};
use crate::transport::host::HostRouter;
use crate::transport::{Connection, Progress};

/// The polls without progress after which the messages are posted and the lock is released.
const MAX_IDLE_POLL_COUNT: u32 = 400;

impl MessageQueues {
    /// Advances `ops`, and posts those that remain incomplete.
    ///
    /// # Safety
    /// `batch` and the buffers stay valid until `batch` is complete or the queues are dropped.
    #[inline(always)]
    pub unsafe fn start_exchange(
        &mut self,
        router: &'static HostRouter,
        ops: &[P2pOp],
        batch: &MessageBatch,
    ) -> Result<()> {
        let find_op = |direction| ops.iter().find(|op| op.direction == direction);
        let (send, receive) = (find_op(Direction::Send), find_op(Direction::Receive));
        let can_bypass_queues = self.is_empty()
            && ops.len() == usize::from(send.is_some()) + usize::from(receive.is_some())
            && receive.is_none_or(|op| op.peer != ANY_SOURCE);
        if can_bypass_queues {
            // SAFETY: the caller keeps `batch` and the buffers valid.
            return unsafe { self.exchange_directly(router, send, receive, batch) };
        }
        // SAFETY: the caller keeps `batch` and the buffers valid.
        ops.iter()
            .try_for_each(|op| unsafe { self.post_blocking(router, op, batch, receive.is_some()) })
    }

    /// # Safety
    /// As for [`Self::start_exchange`].
    #[inline(always)]
    unsafe fn exchange_directly(
        &mut self,
        router: &'static HostRouter,
        send: Option<&P2pOp>,
        receive: Option<&P2pOp>,
        batch: &MessageBatch,
    ) -> Result<()> {
        let has_receives = receive.is_some();
        let mut send = match send {
            Some(op) => Some((op, connect_peer(router, Direction::Send, op.peer, has_receives)?)),
            None => None,
        };
        let mut receive = match receive {
            Some(op) => Some((op, self.get_receive_connection(router, op.peer)?)),
            None => None,
        };
        let max_poll_count =
            if router.wait_policy() == WaitPolicy::Spin { MAX_IDLE_POLL_COUNT } else { 1 };
        let (mut idle_poll_count, mut is_matched) = (0, false);
        while idle_poll_count < max_poll_count && !batch.is_complete() {
            idle_poll_count += 1;
            let mut check_completion = |progress| {
                if progress != Progress::Blocked {
                    idle_poll_count = 0;
                }
                if progress == Progress::Complete {
                    batch.remove_message();
                }
                progress == Progress::Complete
            };
            if let Some((op, connection)) = &mut send
                && check_completion(connection.make_progress(op, false)?)
            {
                send = None;
            }
            let Some((op, connection)) = &mut receive else { continue };
            if !is_matched {
                match connection.peek_descriptor()? {
                    Some(arriving) if arriving.tag() == op.descriptor.tag() => is_matched = true,
                    Some(_) => break,
                    None => continue,
                }
            }
            if check_completion(connection.make_progress(op, false)?) {
                receive = None;
            }
        }
        if let Some((op, _)) = receive {
            // SAFETY: the caller keeps `batch` and the buffer valid.
            unsafe { self.post_blocking(router, op, batch, has_receives) }?;
            if is_matched {
                self.resume_receive(op.peer);
            }
        }
        let Some((op, connection)) = send else { return Ok(()) };
        self.resume_send(op.peer, connection);
        // SAFETY: the caller keeps `batch` and the buffer valid.
        unsafe { self.post_blocking(router, op, batch, has_receives) }
    }
}
