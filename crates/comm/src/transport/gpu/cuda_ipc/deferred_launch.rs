//! The grouped messages that this thread has posted last, but has not launched yet.
//!
//! Streams share a few hardware queues, two under MPS, and a stream that waits blocks its queue.
//! A launch waits for the peer's stream, which can be blocked in an earlier call of the same group.
//! So messages are launched in program order, except where the peer has posted in another order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use hetu_core::Result;

use super::command_ring::{QueueId, Slot};
use super::request::Request;
use super::transport::CudaIpcTransport;

/// A peer's process, and the index of one post among all posts of that process.
type PeerPost = (usize, u64);
/// A message's launch step, and its index among the deferred messages.
type LaunchKey = (u32, u64);

struct DeferredLaunch {
    transport: CudaIpcTransport,
    request: Request,
    slot: Slot,
    peer_post: PeerPost,
}

struct LaunchQueue {
    launches: BTreeMap<LaunchKey, DeferredLaunch>,
    keys: BTreeMap<PeerPost, LaunchKey>,
    deferred_count: u64,
}

thread_local! {
    /// Empty between groups. It has no destructor, so that exit handlers can send messages.
    static QUEUE: RefCell<ManuallyDrop<LaunchQueue>> = const {
        RefCell::new(ManuallyDrop::new(LaunchQueue { launches: BTreeMap::new(), keys: BTreeMap::new(), deferred_count: 0 }))
    };
}

impl CudaIpcTransport {
    /// A participant that has not posted to `slot` will do so after all of its present posts.
    fn get_peer_post(&self, queue: QueueId, slot: Slot, participant: usize) -> PeerPost {
        let process = self.group.get_process(self.get_group_rank(queue, participant));
        let address = process.map_or(0, |process| Arc::as_ptr(process).addr());
        (address, self.ring.get_post_index(slot, participant).unwrap_or(u64::MAX))
    }

    /// This rank must have been the last to post the message `request` to `slot`.
    pub(super) fn defer_launch(&self, request: &Request, slot: Slot, step: u32) {
        let peer_post = self.get_peer_post(request.queue, slot, 1 - request.participant);
        let launch = DeferredLaunch { transport: self.clone(), request: *request, slot, peer_post };
        QUEUE.with_borrow_mut(|queue| {
            let key = (step, queue.deferred_count);
            queue.deferred_count += 1;
            queue.keys.insert(peer_post, key);
            queue.launches.insert(key, launch);
        });
    }

    /// Launches the messages that the peers of `request` have posted before it. Call it before a
    /// stream waits for `request`.
    pub(super) fn launch_earlier_posts(&self, request: &Request, slot: Slot) -> Result<()> {
        if QUEUE.with_borrow(|queue| queue.launches.is_empty()) {
            return Ok(());
        }
        let mut peers = slot.participants().filter(|&other| other != request.participant);
        peers.try_for_each(|peer| {
            launch_posts_through(self.get_peer_post(request.queue, slot, peer))
        })
    }
}

/// Launches the messages of `step` and of earlier steps.
pub fn launch_through_step(step: u32) -> Result<()> {
    let find_next = |queue: &ManuallyDrop<LaunchQueue>| {
        queue.launches.range(..=(step, u64::MAX)).next().map(|(_, launch)| launch.peer_post)
    };
    let mut result = Ok(());
    while let Some(peer_post) = QUEUE.with_borrow(find_next) {
        result = result.and(launch_posts_through(peer_post));
    }
    result
}

/// Launches the messages of one peer up to `last_post`, in its order, also after an error.
fn launch_posts_through(last_post: PeerPost) -> Result<()> {
    let take_next = |queue: &mut ManuallyDrop<LaunchQueue>| {
        let (&peer_post, &key) = queue.keys.range((last_post.0, 0)..=last_post).next()?;
        queue.keys.remove(&peer_post);
        queue.launches.remove(&key)
    };
    let mut result = Ok(());
    while let Some(DeferredLaunch { transport, request, slot, .. }) =
        QUEUE.with_borrow_mut(take_next)
    {
        let launch_result = transport.launch_posted_op(&request, slot);
        result = result.and(launch_result.map_err(|cause| transport.group.abort(cause)));
    }
    result
}
