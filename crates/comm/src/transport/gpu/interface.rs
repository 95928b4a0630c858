//! The interface that every device transport implements.

use std::any::Any;

use hetu_control::{CollectiveArgs, P2pOp, TagSpace};
use hetu_core::Result;
use hetu_core::device::Stream;
use smallvec::SmallVec;

use super::peer_memory::PeerMemory;
use super::replay::ReplayPeers;

/// Moves device data between one rank and some of its peers, in stream order.
///
/// Only point-to-point operations are required; the router builds any collective from them.
/// A stream may be in a capture. What its graph uses must then outlive [`Self::close`], and
/// [`Self::release_streams`] applies to later replays too.
pub trait DeviceTransport: Any + Send + Sync {
    /// The name in log messages. It must be distinct for each implementing type.
    fn name(&self) -> &'static str;

    /// Whether this transport can carry operations with `peer`.
    fn can_reach(&self, peer: usize) -> bool;

    /// Queues a collective of the whole group on `stream`. Returns false, with nothing queued, if
    /// this transport does not implement it; all ranks must then return false.
    fn try_run_collective(&self, _args: &CollectiveArgs, _stream: Stream) -> Result<bool> {
        Ok(false)
    }

    /// Starts the operations of `batches` together. They are all the batches of one exchange whose
    /// transport has this type, and `self` is the transport of the first.
    /// Returns the work that remains to be queued on the operations' streams, if any.
    fn start_p2p(
        &self,
        options: ExchangeOptions,
        batches: &[P2pBatch],
    ) -> Result<Option<Box<dyn PendingP2p>>>;

    /// Whether `peer` has started the send for this rank's next receive, if the host can see that.
    fn probe_message(&self, _peer: usize) -> Option<bool> {
        None
    }

    /// Whether `start_p2p` makes an operation's stream wait for the peer. The exchange moves such
    /// operations to auxiliary streams where they could delay each other.
    fn blocks_stream(&self) -> bool {
        true
    }

    /// Identifies the connection to `peer` in this process. Operations with equal keys progress
    /// concurrently on one stream.
    fn get_connection_key(&self, _peer: usize) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Checks the queued work for failures and stalls. Returns whether all of it has completed,
    /// not counting buffered sends.
    fn poll_work(&self) -> Result<bool>;

    /// As `poll_work`, for work that host threads execute and that needs the group to be open.
    fn poll_host_driven_work(&self) -> Result<bool> {
        Ok(true)
    }

    /// As `poll_work`, for buffered sends, which no stream waits for.
    fn poll_buffered_sends(&self) -> Result<bool> {
        Ok(true)
    }

    /// Checks for failures while captured calls with `peers` are being replayed. Returns the ranks
    /// that are known not to have reached them.
    fn poll_replays(&self, _peers: &[ReplayPeers]) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    /// Called by the watchdog when no transport of the communicator has queued work.
    fn notify_idle(&self) {}

    /// Whether any queued operation is not known to have completed with valid results.
    fn has_unfinished_work(&self) -> bool {
        false
    }

    /// Whether an operation can complete although a peer's call mismatched or was aborted.
    /// The calls are then compared over the control plane, and a failure must be acknowledged.
    fn may_complete_with_invalid_data(&self) -> bool {
        false
    }

    /// Direct access to the memory of all ranks of the group, if this transport provides it.
    fn get_peer_memory(&self) -> Option<&dyn PeerMemory> {
        None
    }

    /// After the group has failed, ends the queued work so that no stream stays blocked.
    fn release_streams(&self) {}

    /// Frees the transport's resources. No operation may be started afterward.
    fn close(&self) {}
}

/// The parameters that all operations of one exchange share.
#[derive(Clone, Copy)]
pub struct ExchangeOptions {
    pub tag_space: TagSpace,
    /// Whether the exchange has one operation, and nothing else is queued before it is finished.
    pub is_standalone: bool,
}

/// The operations of one exchange that one transport carries, in program order. Never empty.
pub struct P2pBatch<'a> {
    pub transport: &'a dyn DeviceTransport,
    pub ops: SmallVec<[P2pOp<'a>; 2]>,
}

impl<'a> P2pBatch<'a> {
    /// Downcasts `transport`, for the implementation of [`DeviceTransport::start_p2p`] on `T`.
    pub fn get_transport<T: DeviceTransport>(&self) -> &'a T {
        let transport: &dyn Any = self.transport;
        transport.downcast_ref().expect("each transport type has a distinct name")
    }
}

/// Operations that have been started, but that their streams do not wait for yet.
pub trait PendingP2p {
    /// Posts the operations whose queues were full. It may wait for their peers.
    fn post_deferred(&mut self) -> Result<()>;

    /// Launches the operations that were deferred until `step` or an earlier `launch_step`.
    fn launch_through_step(&mut self, step: u32) -> Result<()>;

    /// Makes later work on each operation's stream wait for that operation.
    fn finish(self: Box<Self>) -> Result<()>;
}
