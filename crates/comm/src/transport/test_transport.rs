//! A minimal transport between threads, which implements none of the optional methods.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use hetu_control::{Direction, Group, OpDescriptor, P2pOp};
use hetu_core::Result;
use hetu_core::memory::Span;
use hetu_core::os::lock;

use super::{Connection, Endpoint, HostTransport, Progress, check_received_descriptor};
use crate::topology::HostTopology;

/// The unreceived messages, by tag space, sender and receiver.
pub type MessageQueues = Arc<Mutex<HashMap<[usize; 3], VecDeque<(OpDescriptor, Vec<u8>)>>>>;

thread_local! {
    /// The transport is available on the threads that set this.
    pub static MESSAGE_QUEUES: RefCell<Option<MessageQueues>> = const { RefCell::new(None) };
}

pub struct TestTransport {
    group: Arc<Group>,
    queues: MessageQueues,
}

pub struct TestConnection<'a> {
    transport: &'a TestTransport,
    endpoint: Endpoint,
}

impl HostTransport for TestTransport {
    type Connection<'a> = TestConnection<'a>;

    fn create(group: &Arc<Group>, _topology: &mut HostTopology) -> Result<Option<Self>> {
        let queues = MESSAGE_QUEUES.with_borrow(Clone::clone);
        Ok(queues.map(|queues| Self { group: group.clone(), queues }))
    }

    fn name(&self) -> &'static str {
        "test transport"
    }

    fn can_reach(&self, _peer: usize) -> bool {
        true
    }

    fn connect(&self, endpoint: Endpoint, _has_receives: bool) -> Result<TestConnection<'_>> {
        Ok(TestConnection { transport: self, endpoint })
    }
}

impl Connection for TestConnection<'_> {
    fn make_progress(&mut self, op: &P2pOp, _is_stalled: bool) -> Result<Progress> {
        let (group, tag_space) = (&self.transport.group, self.endpoint.tag_space as usize);
        let mut queues = lock(&self.transport.queues);
        if op.direction == Direction::Send {
            let mut payload = vec![0u8; op.buffer.len()];
            Span::from_mut_slice(&mut payload).copy_from(op.buffer);
            let queue = queues.entry([tag_space, group.rank(), op.peer]).or_default();
            queue.push_back((op.descriptor, payload));
            return Ok(Progress::Complete);
        }
        let queue = queues.entry([tag_space, op.peer, group.rank()]).or_default();
        let Some((descriptor, payload)) = queue.pop_front() else { return Ok(Progress::Blocked) };
        check_received_descriptor(group, descriptor, op)?;
        op.buffer.write(&payload);
        Ok(Progress::Complete)
    }

    fn peek_descriptor(&mut self) -> Result<Option<OpDescriptor>> {
        let Endpoint { tag_space, peer, .. } = self.endpoint;
        let key = [tag_space as usize, peer, self.transport.group.rank()];
        Ok(lock(&self.transport.queues).get(&key).and_then(|queue| Some(queue.front()?.0)))
    }
}
