//! The state of the CUDA IPC transport.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;

use hetu_control::Group;
use hetu_core::Result;
use hetu_core::device::{Gpu, OwnedStream, Stream};
use hetu_core::reduce::{MAX_KERNEL_BUFFERS, load_generic_kernels};

use super::captured_ops::CapturedOps;
use super::command_ring::{CommandRing, QueueId};
use super::ipc_cache::IpcCache;
use super::pending::PendingOps;
use crate::transport::segment::Segment;

/// Clones share all state. The lock order is `state`, `cleanup.unmap_lock`, `pending`.
#[derive(Clone)]
pub struct CudaIpcTransport {
    pub(super) group: Arc<Group>,
    pub(super) gpu: Gpu,
    /// The group rank of each local rank, in ascending order.
    pub(super) group_ranks: Arc<[usize]>,
    pub(super) local_rank: usize,
    pub(super) ring: Arc<CommandRing>,
    /// Held across CUDA calls, which can block behind a stalled stream.
    pub(super) state: Arc<Mutex<DeviceState>>,
    /// Never held across a CUDA call, so that a failure can always be detected and handled.
    pub(super) pending: Arc<Mutex<PendingOps>>,
    /// As `pending`. Neither is locked while the other is.
    pub(super) captured_ops: Arc<Mutex<CapturedOps>>,
    pub(super) cleanup: Arc<CleanupState>,
}

/// The resources whose use or release calls CUDA.
pub(super) struct DeviceState {
    pub ipc_cache: IpcCache,
    /// For work that must not block a caller's stream, by [`CommandRing::get_queue_key`].
    pub auxiliary_streams: HashMap<usize, OwnedStream>,
}

#[derive(Default)]
pub(super) struct CleanupState {
    pub thread: OnceLock<Thread>,
    /// Held while the cleanup thread closes mappings without the transport's `state` lock.
    pub unmap_lock: Mutex<()>,
    pub is_close_requested: AtomicBool,
    pub is_closed: AtomicBool,
}

impl CudaIpcTransport {
    /// Creates the command ring of `group_ranks`, which share this rank's device, or returns `None`
    /// if that is only this rank. Collective over `group`.
    pub(super) fn connect(
        group: &Arc<Group>,
        gpu: Gpu,
        group_ranks: &[usize],
    ) -> Result<Option<Self>> {
        let rank_count = group_ranks.len();
        ensure!(
            rank_count <= MAX_KERNEL_BUFFERS,
            "{rank_count} ranks are on {gpu}; at most {MAX_KERNEL_BUFFERS} ranks can share a GPU"
        );
        let (segment_len, load_result) = match rank_count {
            1 => (0, Ok(())),
            _ => (CommandRing::get_segment_len(rank_count), load_generic_kernels(gpu)),
        };
        let segment =
            Segment::create_shared(group, group_ranks, segment_len, segment_len, load_result)??;
        let Some(segment) = segment else { return Ok(None) };
        let ring = Arc::new(CommandRing::new(segment, gpu, rank_count)?);
        let processes = group_ranks.iter().map(|&rank| {
            group.get_process(rank).expect("the ranks of one device are on one node").clone()
        });
        let local_rank =
            group_ranks.binary_search(&group.rank()).expect("group_ranks contains this rank");
        let state = DeviceState {
            ipc_cache: IpcCache::new(gpu, &ring, local_rank, processes),
            auxiliary_streams: HashMap::new(),
        };
        Ok(Some(Self {
            group: group.clone(),
            gpu,
            group_ranks: group_ranks.into(),
            local_rank,
            state: Arc::new(Mutex::new(state)),
            pending: Arc::new(Mutex::new(PendingOps::new(ring.clone(), local_rank))),
            captured_ops: Arc::new(Mutex::new(CapturedOps::new(ring.clone(), local_rank))),
            ring,
            cleanup: Arc::default(),
        }))
    }

    /// Whether all ranks of the group are on this device.
    #[inline]
    pub(super) fn covers_group(&self) -> bool {
        self.group_ranks.len() == self.group.size()
    }

    pub(super) fn find_local_rank(&self, group_rank: usize) -> Option<usize> {
        self.group_ranks.binary_search(&group_rank).ok()
    }

    pub(super) fn get_group_rank(&self, queue: QueueId, participant: usize) -> usize {
        self.group_ranks[queue.get_local_rank(participant)]
    }
}

impl DeviceState {
    pub fn get_or_create_auxiliary_stream(&mut self, queue_key: usize, gpu: Gpu) -> Result<Stream> {
        if let Some(stream) = self.auxiliary_streams.get(&queue_key) {
            return Ok(**stream);
        }
        let stream = OwnedStream::create_auxiliary(gpu)?;
        Ok(**self.auxiliary_streams.entry(queue_key).insert_entry(stream).get())
    }
}
