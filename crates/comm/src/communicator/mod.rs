//! The one communicator behind Hetu's symbols, the C API and the Python package.

mod collectives;
mod rma;
mod shutdown;
mod watchdog;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use hetu_control::{
    Group, OpDescriptor, P2pOp, StallInfo, Wait, WaitPolicy, prioritize_shutdown_hooks,
    register_shutdown_hook,
};
use hetu_core::device::{Gpu, Stream};
use hetu_core::memory::host_arena;
use hetu_core::os::fork::ForkGeneration;
use hetu_core::{Error, ErrorKind, Result, os, trace};
use once_cell::sync::OnceCell;

pub use self::rma::RmaWindow;
use crate::request::{self, Footprint};
use crate::topology::HostTopology;
use crate::transport::gpu::{CAPTURED_MESSAGE, GpuTransport};
use crate::transport::host::HostRouter;
use crate::transport::mailbox::Mailbox;

/// An invalid argument leaves a communicator usable. Any other error aborts it on all its ranks.
pub struct Communicator {
    group: Arc<Group>,
    host_router: Arc<HostRouter>,
    mailbox: Mailbox,
    gpu_transport: OnceCell<GpuTransport>,
    fork_generation: ForkGeneration,
    /// Whether a failure that the watchdog detects ends the process.
    exits_on_failure: AtomicBool,
    /// Locked by the watchdog during each poll.
    is_closed: Mutex<bool>,
    /// Locked until the program has been notified of a failure and the streams are released.
    failure_notification: Mutex<FailureNotification>,
}

/// Called once if queued GPU work fails, before the streams that wait for it are released.
pub type FailureCallback = Box<dyn FnOnce(&Error) + Send>;

#[derive(Default)]
struct FailureNotification {
    callback: Option<FailureCallback>,
    is_delivered: bool,
}

impl Communicator {
    /// Collective over `group`, whose timeouts apply. If all ranks give a `gpu`, the GPU transport
    /// is initialized now. Otherwise the first call on GPU arrays does that, and needs all ranks.
    pub fn new(group: Arc<Group>, gpu: Option<Gpu>) -> Result<Arc<Self>> {
        if group.size() > 1 {
            host_arena::enable_sharing_by_default();
        }
        let host_router = HostTopology::discover(&group)
            .and_then(|topology| HostRouter::new(&group, topology).map(Arc::new))
            .map_err(|cause| group.abort(cause))?;
        let comm = Arc::new(Self {
            group,
            mailbox: Mailbox::new(host_router.clone()),
            host_router,
            gpu_transport: OnceCell::new(),
            fork_generation: ForkGeneration::current(),
            exits_on_failure: AtomicBool::new(false),
            is_closed: Mutex::new(false),
            failure_notification: Mutex::default(),
        });
        let (group, host_router) = (&comm.group, &comm.host_router);
        register_shutdown_hook(Arc::downgrade(&comm) as _);
        if host_router.needs_background_progress() {
            comm.start_watchdog()?;
        }
        let is_node_leader = host_router.nodes().iter().any(|ranks| ranks[0] == comm.rank());
        trace::start_tracing(group.world_rank(), is_node_leader)
            .map_err(|cause| group.abort(cause))?;
        let proposed_id = os::get_random_u64().map_err(|cause| group.abort(cause))? as u32;
        let peers = group.all_gather("initialization", (gpu.is_some(), proposed_id))?;
        group.set_id(peers[0].1);
        log::info!("{}: host arrays: {}", comm.format_label(), host_router.describe_transports());
        if let Some(gpu) = gpu.filter(|_| peers.iter().all(|&(has_gpu, _)| has_gpu)) {
            comm.init_gpu_transport(gpu)?;
        }
        Ok(comm)
    }

    /// Collective. Returns a communicator of the ranks that give this `color`, ordered by `key`.
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Arc<Self>>> {
        self.check_usable()?;
        self.wait_for_collectives(None)?;
        let group = self.group.split_by_color(color, key, self.group.timeouts())?;
        group.map(|group| Self::new(group, self.gpu())).transpose()
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    #[inline]
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// The GPU, once its transport is initialized.
    #[inline]
    pub fn gpu(&self) -> Option<Gpu> {
        self.gpu_transport.get().map(GpuTransport::gpu)
    }

    /// Whether the GPU transport is initialized, and all ranks are on one device.
    pub(crate) fn is_on_one_device(&self) -> bool {
        self.gpu_transport.get().is_some_and(|transport| !transport.spans_devices())
    }

    #[inline]
    pub(crate) fn host_router(&self) -> &HostRouter {
        &self.host_router
    }

    #[inline]
    pub(crate) fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    /// Orders a collective on `stream` or the host after the asynchronous ones of this communicator.
    pub fn wait_for_collectives(&self, stream: Option<Stream>) -> Result<()> {
        if !request::has_pending_requests() {
            return Ok(());
        }
        let create_footprint = || {
            let mut footprint = Footprint::default();
            footprint.add_call(&self.group, None, stream);
            footprint
        };
        request::wait_for_dependencies(create_footprint, stream.as_slice())
    }

    /// Whether the host can wait for a GPU message from `peer`. A send to it of up to 4 MiB is
    /// then buffered.
    pub fn can_probe_gpu_messages(&self, peer: usize) -> bool {
        self.probe_gpu_message(peer).is_some()
    }

    fn probe_gpu_message(&self, peer: usize) -> Option<bool> {
        self.gpu_transport.get()?.probe_message(peer)
    }

    /// Waits on the host until the send for `receive` has started. A stream that waited instead
    /// would block its hardware queue, and the loading of kernels.
    pub fn wait_for_gpu_message(&self, receive: &P2pOp) -> Result<()> {
        let mut wait = Wait::new(&self.group, WaitPolicy::Yield, None);
        while self.probe_gpu_message(receive.peer) == Some(false) {
            let result = wait.back_off(|| StallInfo::new(receive, vec![receive.peer]));
            result.map_err(|cause| self.abort(cause))?;
        }
        Ok(())
    }

    /// Whether a host transport reaches every rank.
    pub fn supports_host_arrays(&self) -> bool {
        self.host_router.can_reach_all()
    }

    fn format_label(&self) -> String {
        let group = &self.group;
        format!(
            "{} of {} in {}",
            group.format_ranks(&[self.rank()]),
            self.size(),
            group.format_label()
        )
    }

    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        ensure!(
            self.fork_generation.is_current(),
            "a forked process cannot use its parent's communicator"
        );
        self.group.check_error()?;
        // An interrupted call may have left a message or a collective incomplete.
        match self.group.is_interrupted() {
            true => Err(error!(Interrupted, "the communicator is being closed")),
            false => Ok(()),
        }
    }

    /// Records `op` for the consistency checker if its transport does not compare descriptors.
    pub(crate) fn log_gpu_p2p(&self, gpu_transport: &GpuTransport, op: &P2pOp) -> Result<()> {
        if !gpu_transport.needs_consistency_check(op.peer) {
            return Ok(());
        }
        if op.stream.map_or(Ok(false), Stream::is_capturing)? {
            let descriptor = OpDescriptor::new_custom(CAPTURED_MESSAGE, 0)?;
            self.group.log_p2p(&P2pOp { descriptor, ..*op })?;
        }
        self.group.log_p2p(op)
    }

    /// The transport for work on `stream`. `collective` is the caller's descriptor, if it has one.
    #[inline]
    pub(crate) fn get_or_init_gpu_transport(
        self: &Arc<Self>,
        stream: Stream,
        collective: Option<OpDescriptor>,
    ) -> Result<&GpuTransport> {
        let transport = match self.gpu_transport.get() {
            Some(transport) => transport,
            None => {
                validate_first_stream(stream)?;
                // Detects ranks that pass host arrays to this collective.
                if let Some((descriptor, native)) =
                    collective.zip(self.host_router.get_group_collectives())
                {
                    native.compare_descriptors(descriptor).map_err(|cause| self.abort(cause))?;
                }
                self.init_gpu_transport(stream.gpu())?
            }
        };
        validate_stream(stream, transport.gpu()).map(|()| transport)
    }

    #[cold]
    fn init_gpu_transport(self: &Arc<Self>, gpu: Gpu) -> Result<&GpuTransport> {
        let create_transport = || {
            if self.size() > 1 && self.group.consistency_checker().is_none() {
                self.start_watchdog()?;
            }
            let transport = GpuTransport::new(&self.host_router, gpu)?;
            let label = self.format_label();
            log::info!("{label}: arrays on {gpu}: {}", transport.describe_transports());
            prioritize_shutdown_hooks();
            Ok(transport)
        };
        let transport = self.gpu_transport.get_or_try_init(create_transport);
        transport.map_err(|cause| self.group.abort(cause))
    }

    /// Aborts the group, and returns its first error.
    #[cold]
    pub(crate) fn abort(&self, cause: Error) -> Error {
        let may_have_root_cause = match cause.kind {
            // A transport error may result from a peer's exit.
            ErrorKind::System => true,
            // Between nodes, a rank sees only its own side of a mismatch.
            ErrorKind::Mismatch => !self.host_router.is_single_node(),
            _ => false,
        };
        match may_have_root_cause {
            true => self.group.abort_with_root_cause(cause),
            false => self.group.abort(cause),
        }
    }
}

/// Checks that a communicator on `gpu` can queue work on `stream`.
#[inline]
pub(crate) fn validate_stream(stream: Stream, gpu: Gpu) -> Result<()> {
    let stream_gpu = stream.gpu();
    ensure!(
        gpu.is_same_device(stream_gpu),
        "the stream is on {stream_gpu}, but it must be on the communicator's {gpu}"
    );
    Ok(())
}

/// Checks that the GPU transport can be initialized in a call on `stream`.
pub(crate) fn validate_first_stream(stream: Stream) -> Result<()> {
    ensure!(
        !stream.is_capturing()?,
        "a communicator's first call on GPU arrays cannot be captured in a CUDA graph; give the \
         device at initialization, or make one call before the capture"
    );
    Ok(())
}
