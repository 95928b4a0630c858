//! Small, ordered control messages between any two ranks of a job.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::IpAddr;
use std::sync::Mutex;

use hetu_core::os::fork::ForkGeneration;
use hetu_core::os::lock;
use hetu_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::mpi;
use crate::shutdown::ShutdownHook;

/// Must be equal on all ranks. Increment the protocol number whenever a message or a shared-memory
/// layout changes.
pub const PROTOCOL_VERSION: &str =
    concat!("hetu-runtime ", env!("CARGO_PKG_VERSION"), " (protocol 7)");

/// Delivers control messages, in order for each pair of ranks. No method waits for a peer.
pub trait ControlTransport: Send {
    fn send(&mut self, peer: usize, payload: Vec<u8>) -> Result<()>;

    /// Returns the next event, if one has arrived.
    fn receive(&mut self) -> Result<Option<ControlEvent>>;

    /// Notifies all ranks of this rank's clean exit.
    fn disconnect(self: Box<Self>);

    /// The private MPI communicator that this transport uses, if any. Array data may use it too.
    fn get_mpi_comm(&self) -> Option<mpi::Comm> {
        None
    }

    /// The IP addresses of this rank and of the relay server on their connection, if there is one.
    fn get_ip_addresses(&self) -> Option<[IpAddr; 2]> {
        None
    }
}

pub enum ControlEvent {
    Message(Envelope),
    PeerExited { rank: usize, exit: PeerExit },
}

pub struct Envelope {
    pub sender: usize,
    pub payload: Vec<u8>,
}

/// How a peer ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerExit {
    /// Whether the peer disconnected before it ended.
    pub is_clean: bool,
    /// The predicate of a sentence whose subject is the rank, such as "has died".
    pub reason: String,
}

impl PeerExit {
    pub fn new_clean() -> Self {
        Self { is_clean: true, reason: "has exited".into() }
    }

    pub fn new_unclean() -> Self {
        Self { is_clean: false, reason: "has died".into() }
    }
}

/// Each topic has its own receive queue.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Topic {
    Initialization,
    Notification,
    Consistency,
}

/// What the program calls the group of a rendezvous and its ranks.
#[derive(Clone, Default)]
pub struct GroupNames {
    pub group_name: String,
    /// Each rank's number in the program's job, if the group has only some of its processes.
    pub global_ranks: Option<Vec<usize>>,
}

impl GroupNames {
    pub fn get_global_rank(&self, rank: usize) -> usize {
        self.global_ranks.as_ref().map_or(rank, |ranks| ranks[rank])
    }
}

pub(crate) struct ControlPlane {
    pub rank: usize,
    pub size: usize,
    pub mpi_comm: Option<mpi::Comm>,
    /// The launcher, its variables and the address, for reports of stalled initialization.
    pub rendezvous_description: String,
    pub names: GroupNames,
    pub fork_generation: ForkGeneration,
    state: Mutex<State>,
}

struct State {
    transport: Option<Box<dyn ControlTransport>>,
    /// Indexed by context id and topic.
    receive_queues: HashMap<(u64, Topic), VecDeque<Envelope>>,
    closed_context_ids: HashSet<u64>,
    peer_exits: Vec<Option<PeerExit>>,
    is_disconnected: bool,
}

impl ControlPlane {
    /// Without a `transport`, only messages from `rank` to itself are delivered.
    pub fn new(
        rank: usize,
        size: usize,
        transport: Option<Box<dyn ControlTransport>>,
        rendezvous_description: String,
        names: GroupNames,
    ) -> Self {
        let mpi_comm = transport.as_ref().and_then(|transport| transport.get_mpi_comm());
        let state = Mutex::new(State {
            transport,
            receive_queues: HashMap::new(),
            closed_context_ids: HashSet::new(),
            peer_exits: vec![None; size],
            is_disconnected: false,
        });
        let fork_generation = ForkGeneration::current();
        Self { rank, size, mpi_comm, rendezvous_description, names, fork_generation, state }
    }

    /// Discards `message` if `peer` has exited.
    pub fn send(
        &self,
        peer: usize,
        context_id: u64,
        topic: Topic,
        message: &impl Serialize,
    ) -> Result<()> {
        let payload = serialize(&(context_id, topic, message));
        let mut state = lock(&self.state);
        if peer == self.rank {
            return state.enqueue(Envelope { sender: peer, payload });
        }
        let is_reachable = state.peer_exits[peer].is_none();
        let transport = state.transport.as_mut().filter(|_| is_reachable);
        transport.map_or(Ok(()), |transport| transport.send(peer, payload))
    }

    /// Returns the oldest queued message from `sender`, or from any rank, with its sender.
    pub fn receive<T: DeserializeOwned>(
        &self,
        sender: Option<usize>,
        context_id: u64,
        topic: Topic,
    ) -> Result<Option<(usize, T)>> {
        let mut state = lock(&self.state);
        state.drain_transport()?;
        let is_match = |envelope: &Envelope| sender.is_none_or(|rank| rank == envelope.sender);
        let queue = state.receive_queues.get_mut(&(context_id, topic));
        if let Some(Envelope { sender, payload }) =
            queue.and_then(|queue| queue.remove(queue.iter().position(is_match)?))
        {
            let message =
                postcard::from_bytes(&payload).map_err(|_| create_decode_error(sender))?;
            return Ok(Some((sender, message)));
        }
        match self.mpi_comm {
            _ if topic != Topic::Initialization || !state.is_disconnected => Ok(None),
            Some(_) => Err(mpi::create_finalized_error()),
            None => {
                Err(error!(Unavailable, "the process is exiting and has disconnected from its job"))
            }
        }
    }

    pub fn get_ip_addresses(&self) -> Option<[IpAddr; 2]> {
        lock(&self.state).transport.as_ref()?.get_ip_addresses()
    }

    /// The exit of `rank`, as of the last [`Self::receive`].
    pub fn get_peer_exit(&self, rank: usize) -> Option<PeerExit> {
        lock(&self.state).peer_exits[rank].clone()
    }

    /// Discards the queued and future messages of `context_id`.
    pub fn close_context(&self, context_id: u64) {
        let mut state = lock(&self.state);
        state.receive_queues.retain(|&(queue_context_id, _), _| queue_context_id != context_id);
        state.closed_context_ids.insert(context_id);
    }

    fn disconnect(&self) {
        let mut state = lock(&self.state);
        state.is_disconnected = true;
        let transport = state.transport.take();
        drop(state);
        if let Some(transport) = transport {
            transport.disconnect();
        }
    }
}

impl ShutdownHook for ControlPlane {
    fn uses_mpi(&self) -> bool {
        self.mpi_comm.is_some()
    }

    fn shut_down(&self) {
        self.disconnect();
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.disconnect();
    }
}

impl State {
    fn drain_transport(&mut self) -> Result<()> {
        while let Some(event) =
            self.transport.as_mut().map_or(Ok(None), |transport| transport.receive())?
        {
            match event {
                ControlEvent::Message(envelope) => self.enqueue(envelope)?,
                ControlEvent::PeerExited { rank, exit } => {
                    // The launcher's exit status replaces the reason inferred from a closed socket.
                    if let Some(recorded) = self.peer_exits.get_mut(rank)
                        && recorded.as_ref().is_none_or(|recorded| !recorded.is_clean)
                    {
                        *recorded = Some(exit);
                    }
                }
            }
        }
        Ok(())
    }

    /// Strips the context id and the topic from the payload, and queues the remainder.
    fn enqueue(&mut self, Envelope { sender, payload }: Envelope) -> Result<()> {
        let ((context_id, topic), body) =
            postcard::take_from_bytes(&payload).map_err(|_| create_decode_error(sender))?;
        if !self.closed_context_ids.contains(&context_id) {
            let queue = self.receive_queues.entry((context_id, topic)).or_default();
            queue.push_back(Envelope { sender, payload: body.to_vec() });
        }
        Ok(())
    }
}

pub(crate) fn serialize(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("serializing a control message is infallible")
}

fn create_decode_error(sender: usize) -> Error {
    error!(
        Mismatch,
        "cannot decode a control message from rank {sender}: it is at another initialization \
         step, or runs another version"
    )
}
