//! Detects why a wait does not end: a peer's exit or failure, an interrupt, or a timeout.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hetu_core::Result;
use hetu_core::os::{self, lock};
use hetu_core::trace::{self, TraceRange};

use crate::group::Group;
use crate::peer_process::PeerProcess;

/// The delay between detecting a peer's exit and failing. The peer's last data, or the notification
/// of its error, may still be in transit.
const GRACE_PERIOD: Duration = Duration::from_millis(250);
/// The maximum number of other ranks' waits that a stall report lists.
const MAX_REPORTED_PEER_WAITS: usize = 4;

type InterruptCheck = extern "C" fn() -> i32;
static INTERRUPT_CHECK: Mutex<Option<InterruptCheck>> = Mutex::new(None);

/// Makes stalled waits call `check`, and fail if it returns non-zero.
pub fn set_interrupt_check(check: Option<InterruptCheck>) {
    *lock(&INTERRUPT_CHECK) = check;
}

/// Calls the check of [`set_interrupt_check`].
pub fn is_interrupt_requested() -> bool {
    let check = *lock(&INTERRUPT_CHECK);
    check.is_some_and(|check| check() != 0)
}

/// What a wait is blocked on.
pub struct StallInfo {
    pub operation: String,
    /// The ranks that have not called the operation.
    pub missing_ranks: Vec<usize>,
    /// The ranks that have called it, but whose stream has not reached it.
    pub stream_pending_ranks: Vec<usize>,
    pub required_ranks: RequiredRanks,
    /// Whether the missing rank only relays. Its report, which names the rank that it waits for in
    /// turn, then takes precedence.
    pub is_relayed: bool,
}

/// The ranks whose unclean exit fails an operation even after they have called it.
pub enum RequiredRanks {
    All,
    Only(Vec<usize>),
}

impl RequiredRanks {
    fn contains(&self, rank: usize) -> bool {
        match self {
            Self::All => true,
            Self::Only(ranks) => ranks.contains(&rank),
        }
    }
}

impl StallInfo {
    /// A stall that only the exit of one of `missing_ranks` turns into a failure.
    pub fn new(operation: impl Display, mut missing_ranks: Vec<usize>) -> Self {
        missing_ranks.sort_unstable();
        missing_ranks.dedup();
        Self {
            operation: operation.to_string(),
            missing_ranks,
            stream_pending_ranks: Vec::new(),
            required_ranks: RequiredRanks::Only(Vec::new()),
            is_relayed: false,
        }
    }

    /// A stall that the unclean exit of any rank also turns into a failure.
    pub fn new_requiring_all(operation: impl Display, missing_ranks: Vec<usize>) -> Self {
        Self { required_ranks: RequiredRanks::All, ..Self::new(operation, missing_ranks) }
    }

    fn format_operation(&self, group: &Group) -> String {
        format!("{} of {}", self.operation, group.format_label())
    }
}

/// The state of one stalled wait. Call [`Self::check_stall`] periodically.
pub struct StallMonitor {
    started_at: Instant,
    exit_detected_at: Option<Instant>,
    has_warned: bool,
    /// Whether this monitor must clear the process's wait status on drop.
    owns_wait_status: bool,
    _trace_range: TraceRange,
}

impl StallMonitor {
    pub fn start() -> Self {
        Self {
            started_at: Instant::now(),
            exit_detected_at: None,
            has_warned: false,
            owns_wait_status: false,
            _trace_range: TraceRange::begin(&"wait"),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.started_at.elapsed()
    }

    /// Returns an error if the wait must end.
    pub fn check_stall(&mut self, group: &Group, stall: &StallInfo) -> Result<()> {
        // A hanging job is likely to be killed, which would lose buffered events.
        trace::flush_events();
        group.poll_async_error()?;
        self.check_interrupt(group, stall)?;
        self.check_peer_exits(group, stall)?;
        self.check_timeouts(group, stall)
    }

    fn check_interrupt(&self, group: &Group, stall: &StallInfo) -> Result<()> {
        let operation = &stall.operation;
        if group.is_interrupted() {
            return Err(error!(Interrupted, "the communicator was closed during {operation}"));
        }
        if (!os::is_library_thread() || self.elapsed() >= GRACE_PERIOD) && is_interrupt_requested()
        {
            return Err(error!(Interrupted, "interrupted in {operation}"));
        }
        Ok(())
    }

    fn check_peer_exits(&mut self, group: &Group, stall: &StallInfo) -> Result<()> {
        let format_fatal_exit = |peer| {
            let exit = group.liveness.get_peer_exit(peer)?;
            let is_fatal = stall.missing_ranks.contains(&peer)
                || (!exit.is_clean && stall.required_ranks.contains(peer));
            is_fatal.then(|| format!("{} {}", group.format_ranks(&[peer]), exit.reason))
        };
        let causes: Vec<String> = group.iter_peers().filter_map(format_fatal_exit).collect();
        if causes.is_empty() {
            self.exit_detected_at = None;
        } else if self.exit_detected_at.get_or_insert_with(Instant::now).elapsed() >= GRACE_PERIOD {
            let (causes, operation) = (causes.join(" and "), &stall.operation);
            return Err(error!(Peer, "{causes}, so {operation} cannot finish"));
        }
        Ok(())
    }

    fn check_timeouts(&mut self, group: &Group, stall: &StallInfo) -> Result<()> {
        let timeouts = group.timeouts();
        let relay_delay = if stall.is_relayed { 2 * GRACE_PERIOD } else { Duration::ZERO };
        let elapsed = self.elapsed().saturating_sub(relay_delay);
        if elapsed >= GRACE_PERIOD
            && !self.owns_wait_status
            && !stall.stream_pending_ranks.contains(&group.rank())
        {
            self.owns_wait_status = true;
            PeerProcess::publish_wait_status(&stall.format_operation(group));
        }
        if elapsed >= timeouts.timeout {
            // The status stays published for the reports of peers that time out slightly later.
            self.owns_wait_status = false;
            let report = format_stall_report(group, stall, elapsed);
            return Err(error!(Timeout, "the timeout expired: {report}"));
        }
        if elapsed >= timeouts.warn_after && !self.has_warned {
            self.has_warned = true;
            os::print_diagnostic(&format_stall_report(group, stall, elapsed));
        }
        Ok(())
    }
}

impl Drop for StallMonitor {
    fn drop(&mut self) {
        if self.owns_wait_status {
            PeerProcess::publish_wait_status("");
        }
    }
}

fn format_stall_report(group: &Group, stall: &StallInfo, elapsed: Duration) -> String {
    let (awaited, blocking_ranks) =
        match (&stall.missing_ranks[..], &stall.stream_pending_ranks[..]) {
            ([], []) => ("the GPUs".into(), group.iter_peers().collect()),
            ([], ranks) => (format!("the stream of {}", group.format_ranks(ranks)), ranks.to_vec()),
            (ranks, _) => (group.format_ranks(ranks), ranks.to_vec()),
        };
    let format_peer_wait = |rank| {
        let process = group.get_process(rank).filter(|process| !process.is_current_process())?;
        let status = process.read_wait_status()?;
        Some(format!("; {} is waiting in {status}", group.format_ranks(&[rank])))
    };
    let peer_waits = blocking_ranks.into_iter().filter_map(format_peer_wait);
    format!(
        "{} has waited {:.1} s for {awaited} in {}{}",
        group.format_ranks(&[group.rank()]),
        elapsed.as_secs_f32(),
        stall.format_operation(group),
        peer_waits.take(MAX_REPORTED_PEER_WAITS).collect::<String>()
    )
}
