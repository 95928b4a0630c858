//! The grouped operations whose queue was full when they were started.
//!
//! Waiting for one queue while the rest of the group is unposted could deadlock. So such operations
//! are deferred, and all queues then advance together, across communicators too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use hetu_control::{Wait, WaitPolicy};
use hetu_core::Result;

use super::completion::Completion;
use super::deferred_launch::launch_through_step;
use super::request::Request;
use super::transport::CudaIpcTransport;

/// The deferred requests of one ring queue, in order. It is removed when it becomes empty.
struct DeferredQueue {
    transport: CudaIpcTransport,
    requests: VecDeque<Request>,
}

thread_local! {
    /// Empty between groups. It has no destructor, so that exit handlers can send messages.
    static BACKLOG: RefCell<ManuallyDrop<Vec<DeferredQueue>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

fn take_queues() -> Vec<DeferredQueue> {
    BACKLOG.with_borrow_mut(|queues| std::mem::take(&mut **queues))
}

pub fn clear() {
    take_queues();
}

/// Posts `request` without waiting, or defers it and returns `None`.
pub fn post_or_defer(transport: &CudaIpcTransport, request: Request) -> Result<Option<Completion>> {
    let (mut queues, ring) = (take_queues(), &transport.ring);
    let is_same_queue = |deferred: &&mut DeferredQueue| {
        Arc::ptr_eq(&deferred.transport.ring, ring)
            && ring.get_queue_key(deferred.requests[0].queue) == ring.get_queue_key(request.queue)
    };
    let (mut completion, undeferred_request) = (None, Request { launch_step: None, ..request });
    if let Some(queue) = queues.iter_mut().find(is_same_queue) {
        queue.requests.push_back(undeferred_request);
    } else {
        completion = transport.try_post_request(&request)?;
        if completion.is_none() {
            queues.push(DeferredQueue {
                transport: transport.clone(),
                requests: [undeferred_request].into(),
            });
        }
    }
    BACKLOG.set(ManuallyDrop::new(queues));
    Ok(completion)
}

/// Posts every deferred request, waiting for peers as necessary.
pub fn post_all() -> Result<Vec<Completion>> {
    let (mut queues, mut completions) = (take_queues(), Vec::new());
    if !queues.is_empty() {
        launch_through_step(u32::MAX)?;
    }
    while let Some(group) = queues.first().map(|queue| queue.transport.group.clone()) {
        let mut wait = Wait::new(&group, WaitPolicy::Yield, None);
        while !post_available(&mut queues, &mut completions)? {
            wait.back_off(|| queues[0].transport.describe_full_queue(&queues[0].requests[0]))?;
        }
    }
    Ok(completions)
}

/// Posts the requests that have a free slot. Returns whether there were any.
fn post_available(
    queues: &mut Vec<DeferredQueue>,
    completions: &mut Vec<Completion>,
) -> Result<bool> {
    let initial_count = completions.len();
    for queue in queues.iter_mut() {
        while let Some(request) = queue.requests.front()
            && let Some(completion) = queue.transport.try_post_request(request)?
        {
            completions.push(completion);
            queue.requests.pop_front();
        }
    }
    queues.retain(|queue| !queue.requests.is_empty());
    Ok(completions.len() > initial_count)
}
