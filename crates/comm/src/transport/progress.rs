//! Advances many host sends and receives together, over any transport. They match in order.

use hetu_control::{Direction, P2pOp, StallInfo, TagSpace};
use hetu_core::Result;
use smallvec::SmallVec;

use super::host::HostRouter;
use super::selection::AnyConnection;
use super::{Connection, Endpoint, Progress};

impl HostRouter {
    /// Runs all of `ops` concurrently, so that their order cannot deadlock. Those of one endpoint
    /// run in order. On a communicator's own router, [`TagSpace::P2p`] belongs to its mailbox.
    pub fn exchange_p2p(&self, tag_space: TagSpace, ops: &[P2pOp]) -> Result<()> {
        let mut keys: SmallVec<[_; 8]> = ops.iter().map(|op| (op.direction, op.peer)).collect();
        keys.sort_unstable();
        keys.dedup();
        let has_receives = matches!(keys.last(), Some((Direction::Receive, _)));
        let mut queues = SmallVec::<[PeerQueue; 2]>::new();
        for &(direction, peer) in &keys {
            let endpoint = Endpoint { tag_space, direction, peer };
            let connection = self.get_transport(peer)?.connect(endpoint, has_receives)?;
            let remaining_ops = skip_to_endpoint(ops, direction, peer);
            queues.push(PeerQueue { connection, remaining_ops });
        }
        let mut wait = self.create_wait(keys.iter().map(|&(_, peer)| peer));
        while queues.iter().any(|queue| !queue.remaining_ops.is_empty()) {
            let (is_stalled, mut has_advanced) = (wait.is_stalled(), false);
            for queue in &mut queues {
                has_advanced |= queue.make_progress(is_stalled)?;
            }
            match has_advanced {
                true => wait.reset(),
                false => wait.back_off(|| describe_stall(&queues))?,
            }
        }
        Ok(())
    }
}

#[cold]
fn describe_stall(queues: &[PeerQueue]) -> StallInfo {
    let ops: Vec<_> = queues.iter().filter_map(|queue| queue.remaining_ops.first()).collect();
    StallInfo::new(ops[0], ops.iter().map(|op| op.peer).collect())
}

/// The operations of an exchange that have one endpoint.
struct PeerQueue<'a> {
    connection: AnyConnection<'a>,
    /// The tail of the exchange that starts with this queue's current operation.
    remaining_ops: &'a [P2pOp<'a>],
}

impl PeerQueue<'_> {
    /// Returns whether the current operation has advanced.
    #[inline(always)]
    fn make_progress(&mut self, is_stalled: bool) -> Result<bool> {
        let Some((op, later_ops)) = self.remaining_ops.split_first() else { return Ok(false) };
        let progress = self.connection.make_progress(op, is_stalled)?;
        if progress == Progress::Complete {
            self.remaining_ops = skip_to_endpoint(later_ops, op.direction, op.peer);
        }
        Ok(progress != Progress::Blocked)
    }
}

/// The tail of `ops` that starts with the first operation in `direction` with `peer`.
#[inline]
fn skip_to_endpoint<'a>(
    ops: &'a [P2pOp<'a>],
    direction: Direction,
    peer: usize,
) -> &'a [P2pOp<'a>] {
    let index = ops.iter().position(|op| op.direction == direction && op.peer == peer);
    &ops[index.unwrap_or(ops.len())..]
}
