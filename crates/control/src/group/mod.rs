//! An ordered set of a job's ranks that succeed or fail together.
//!
//! [`Group`] composes one type for each responsibility. Nothing in this module waits for a peer;
//! the operations that do are in `metadata` and `monitor`.

mod consistency;
mod failure;
mod liveness;
mod membership;
mod messenger;
mod reporter;

use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};

use hetu_core::os::lock;
use hetu_core::{Error, ErrorKind, Result, trace};
use serde::{Deserialize, Serialize};

pub(crate) use consistency::PendingVerification;
pub use consistency::{CallCounts, ConsistencyChecker};
use failure::FailureState;
use liveness::Liveness;
use membership::Membership;
use messenger::Messenger;
use reporter::Reporter;

use crate::control_plane::{ControlPlane, GroupNames, Topic};
use crate::descriptor::{OpDescriptor, P2pOp};
use crate::link::LinkFactory;
use crate::mpi;
use crate::peer_process::PeerProcess;
use crate::timeouts::Timeouts;

/// The characters of an abort's reason that are kept, so that its notification stays small.
const MAX_REASON_LEN: usize = 2000;

pub struct Group {
    membership: Membership,
    pub(crate) messenger: Arc<Messenger>,
    pub(crate) failure_state: FailureState,
    pub(crate) liveness: Arc<Liveness>,
    reporter: Arc<Reporter>,
    consistency_checker: OnceLock<ConsistencyChecker>,
    link_factory: OnceLock<Arc<dyn LinkFactory>>,
    timeouts: Mutex<Timeouts>,
}

/// A change of one rank's state, which it sends to all others.
#[derive(Serialize, Deserialize)]
enum Notification {
    Failed(ErrorKind, String),
    /// The sender makes no more calls. Holds the reason, if it gave one.
    Closed(Option<String>),
    /// The sender's program has been notified of the failure.
    Acknowledged,
    /// The sender's program has aborted the group. Holds the error message.
    Aborted(String),
}

/// Construction and membership.
impl Group {
    fn new(
        control_plane: Arc<ControlPlane>,
        membership: Membership,
        timeouts: Timeouts,
    ) -> Arc<Self> {
        let description = control_plane.rendezvous_description.clone();
        let reporter = Reporter::new(membership.clone(), description, control_plane.names.clone());
        Arc::new(Self {
            failure_state: FailureState::new(membership.size()),
            liveness: Arc::new(Liveness::new(control_plane.clone(), membership.clone())),
            messenger: Arc::new(Messenger::new(control_plane, membership.clone())),
            reporter: Arc::new(reporter),
            link_factory: OnceLock::new(),
            consistency_checker: OnceLock::new(),
            membership,
            timeouts: Mutex::new(timeouts),
        })
    }

    /// The group of all ranks of `control_plane`.
    pub(crate) fn create_world(control_plane: Arc<ControlPlane>, timeouts: Timeouts) -> Arc<Self> {
        let membership = Membership::create_world(control_plane.rank, control_plane.size);
        Self::new(control_plane, membership, timeouts)
    }

    /// A group that cannot reach its peers. It provides the timeouts and the stall reports of waits
    /// that precede a connection. `description` identifies it in those reports.
    pub fn create_unconnected(
        rank: usize,
        size: usize,
        description: &str,
        timeouts: Timeouts,
    ) -> Arc<Self> {
        let control_plane =
            ControlPlane::new(rank, size, None, description.into(), GroupNames::default());
        Self::create_world(Arc::new(control_plane), timeouts)
    }

    /// The group of `ranks`, in that order. Each of them calls it with the same `ranks` and `tag`;
    /// it does not communicate.
    pub fn create_subgroup(
        &self,
        ranks: &[usize],
        tag: u64,
        timeouts: Timeouts,
    ) -> Result<Arc<Self>> {
        let membership = self.membership.create_subgroup(ranks, tag)?;
        let subgroup = Self::new(self.messenger.control_plane().clone(), membership, timeouts);
        self.get_link_factory().inspect(|&factory| subgroup.set_link_factory(factory.clone()));
        Ok(subgroup)
    }

    /// A new group of the same ranks.
    pub fn create_duplicate(&self, timeouts: Timeouts) -> Result<Arc<Self>> {
        self.create_subgroup(&(0..self.size()).collect::<Vec<_>>(), 0, timeouts)
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.membership.rank()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.membership.size()
    }

    /// This process's rank in the job.
    pub fn world_rank(&self) -> usize {
        self.reporter.get_global_rank(self.rank())
    }

    /// All ranks except this one.
    pub fn iter_peers(&self) -> impl Iterator<Item = usize> + use<> {
        self.membership.iter_peers()
    }

    /// Equal on all members, and unique among the groups of one rendezvous.
    pub fn context_id(&self) -> u64 {
        self.membership.context_id()
    }

    pub fn timeouts(&self) -> Timeouts {
        *lock(&self.timeouts)
    }

    /// Also applies to the waits in progress.
    pub fn set_timeouts(&self, timeouts: Timeouts) {
        *lock(&self.timeouts) = timeouts;
    }
}

/// Messaging.
impl Group {
    /// The MPI communicator that contains the members, and each member's rank in it.
    pub fn get_mpi_comm(&self) -> Option<(mpi::Comm, &[usize])> {
        Some((self.messenger.control_plane().mpi_comm?, self.membership.world_ranks()))
    }

    /// Sets the program's transport between nodes, which later subgroups inherit.
    pub fn set_link_factory(&self, factory: Arc<dyn LinkFactory>) {
        self.link_factory.get_or_init(|| factory);
    }

    pub fn get_link_factory(&self) -> Option<&Arc<dyn LinkFactory>> {
        self.link_factory.get()
    }

    /// False on a library thread if the control plane uses MPI without `MPI_THREAD_MULTIPLE`.
    pub fn can_use_control_plane(&self) -> bool {
        self.messenger.is_current_thread_allowed()
    }

    fn notify_peers(&self, notification: &Notification) {
        for peer in self.iter_peers().filter(|_| self.can_use_control_plane()) {
            // A peer that misses the notification detects this rank's exit instead.
            let _ = self.messenger.send(peer, Topic::Notification, notification);
        }
    }

    fn receive_notifications(&self) -> Result<()> {
        while let Some((sender, notification)) =
            self.messenger.receive(None, Topic::Notification)?
        {
            match notification {
                Notification::Closed(reason) => self.liveness.record_close(sender, reason),
                Notification::Acknowledged => self.failure_state.record_acknowledgment(sender),
                Notification::Aborted(message) => {
                    self.failure_state.record_requested_abort(&message);
                }
                Notification::Failed(kind, message) => {
                    self.failure_state.record_error(Error::new(kind, message));
                }
            }
        }
        Ok(())
    }
}

/// Failure state.
impl Group {
    /// Returns the group's first error, if this rank has recorded one.
    #[inline]
    pub fn check_error(&self) -> Result<()> {
        self.failure_state.check_error()
    }

    /// [`Self::check_error`], after processing the queued control messages.
    pub fn poll_async_error(&self) -> Result<()> {
        if !self.can_use_control_plane() {
            return self.check_error();
        }
        self.receive_notifications()
            .and_then(|()| self.check_error())
            .and_then(|()| {
                self.consistency_checker().map_or(Ok(()), |checker| checker.make_progress())
            })
            .map_err(|error| self.abort(error))
    }

    /// Fails the group permanently and notifies the peers. Returns the group's first error.
    #[cold]
    pub fn abort(&self, error: Error) -> Error {
        if error.kind == ErrorKind::Interrupted && self.is_interrupted() {
            return error;
        }
        trace::flush_events();
        if self.failure_state.record_error(error.clone()) {
            self.notify_peers(&match error.kind {
                ErrorKind::Mismatch | ErrorKind::Peer | ErrorKind::Timeout => {
                    Notification::Failed(error.kind, error.to_string())
                }
                _ => Notification::Failed(
                    ErrorKind::Peer,
                    format!("{} failed: {error}", self.format_ranks(&[self.rank()])),
                ),
            });
        }
        self.check_error().err().unwrap_or(error)
    }

    /// Fails the group on all ranks at the program's request, unless it has failed already. The
    /// failure then counts as reported on this rank.
    pub fn abort_by_request(&self, reason: Option<&str>) -> Result<()> {
        ensure!(
            self.messenger.control_plane().fork_generation.is_current(),
            "a forked process cannot abort its parent's communicator"
        );
        let rank = self.format_ranks(&[self.rank()]);
        let reason = reason.map_or(String::new(), |reason| format!(": {reason:.MAX_REASON_LEN$}"));
        let message = format!("{rank} has aborted the communicator{reason}");
        if self.failure_state.record_requested_abort(&message) {
            self.notify_peers(&Notification::Aborted(message));
        }
        let _ = self.check_error();
        Ok(())
    }

    /// Records that the failure has invalidated a request or queued GPU work of this rank.
    pub fn record_lost_work(&self) {
        self.failure_state.has_lost_work.store(true, SeqCst);
    }

    /// Whether the first error is a rank's [`Self::abort_by_request`], which cost this rank no work.
    pub fn is_idle_abort(&self) -> bool {
        self.failure_state.is_requested_abort() && !self.failure_state.has_lost_work.load(SeqCst)
    }

    /// Whether the first error has been returned to one of the program's threads.
    pub fn is_failure_reported(&self) -> bool {
        self.failure_state.is_reported()
    }

    /// Notifies the peers that this rank's program has received the failure.
    pub fn acknowledge_failure(&self) {
        self.notify_peers(&Notification::Acknowledged);
    }

    /// While set, waits on the program's threads end with an error that does not fail the group.
    pub fn set_interrupted(&self, is_interrupted: bool) {
        self.failure_state.set_interrupted(is_interrupted);
    }

    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.failure_state.is_interrupted()
    }

    /// Makes later calls fail, such as those of destructors that run after the exit handlers.
    pub fn mark_closed(&self) {
        self.failure_state.record_error(error!(Invalid, "the communicator is closed"));
    }
}

/// Liveness.
impl Group {
    /// `processes` has an entry for each rank that shares memory with this one.
    pub fn set_processes(&self, processes: Vec<Option<Arc<PeerProcess>>>) {
        self.liveness.set_processes(processes);
    }

    /// The process of `rank`, if it shares memory with this one.
    pub fn get_process(&self, rank: usize) -> Option<&Arc<PeerProcess>> {
        self.liveness.get_process(rank)
    }

    /// Notifies the peers that this rank makes no more calls. `reason` is the predicate of a
    /// sentence whose subject is the rank, such as "has failed with ValueError".
    pub fn announce_close(&self, reason: Option<String>) {
        if let Some(checker) = self.consistency_checker().filter(|_| self.can_use_control_plane()) {
            // The next `poll_async_error` reports a failed control plane.
            let _ = checker.send_final_log();
        }
        self.notify_peers(&Notification::Closed(reason));
    }

    /// Whether `rank` has announced that it makes no more calls.
    pub fn has_closed(&self, rank: usize) -> bool {
        self.liveness.has_closed(rank)
    }

    /// Whether the process of `rank` has exited or disconnected.
    pub fn has_exited(&self, rank: usize) -> bool {
        self.liveness.has_exited(rank)
    }
}

/// Consistency checks.
impl Group {
    /// Starts to compare the ranks' calls. All ranks must call it before the same operation.
    pub fn start_consistency_checker(&self) {
        self.consistency_checker.get_or_init(|| {
            ConsistencyChecker::new(
                self.membership.clone(),
                self.messenger.clone(),
                self.liveness.clone(),
                self.reporter.clone(),
            )
        });
    }

    #[inline]
    pub fn consistency_checker(&self) -> Option<&ConsistencyChecker> {
        self.consistency_checker.get()
    }

    /// Logs a collective for comparison, if the consistency checker has started.
    #[inline]
    pub fn log_collective(&self, descriptor: OpDescriptor) -> Result<()> {
        let is_log_full =
            self.consistency_checker().is_some_and(|checker| checker.append_collective(descriptor));
        if is_log_full { self.poll_async_error() } else { Ok(()) }
    }

    /// Logs a send or a receive for comparison, if the consistency checker has started.
    #[inline]
    pub fn log_p2p(&self, op: &P2pOp) -> Result<()> {
        let is_log_full = self.consistency_checker().is_some_and(|checker| checker.append_p2p(op));
        if is_log_full { self.poll_async_error() } else { Ok(()) }
    }
}

/// Report text.
impl Group {
    /// Sets the id that identifies the group after initialization. All ranks pass the same `id`.
    pub fn set_id(&self, id: u32) {
        self.reporter.set_group_id(id);
    }

    /// Identifies the group by its id, or during initialization by its rendezvous.
    pub fn format_label(&self) -> String {
        self.reporter.format_label()
    }

    /// Formats `ranks` as "rank 1" or "ranks 0-2, 5", followed by their world ranks if those differ.
    pub fn format_ranks(&self, ranks: &[usize]) -> String {
        self.reporter.format_ranks(ranks)
    }

    /// The error that lists each distinct call in `calls` with the ranks that made it.
    #[cold]
    pub fn create_mismatch_error<T: PartialEq + Display>(
        &self,
        calls: impl IntoIterator<Item = (usize, T)>,
    ) -> Error {
        self.reporter.create_mismatch_error(calls)
    }

    /// The error for a `send` that differs from its `receive`. Each is a rank and its descriptor.
    #[cold]
    pub fn create_p2p_mismatch_error(
        &self,
        send: (usize, OpDescriptor),
        receive: (usize, OpDescriptor),
    ) -> Error {
        self.reporter.create_p2p_mismatch_error(send, receive)
    }
}
