//! Starts the ranks, forwards signals to them, and shuts the job down.
//!
//! Unless it forwards one, the supervisor sends no fatal signal before the grace period expires:
//! any process may be writing a checkpoint or a log.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use hetu_control::bootstrap::tcp::RelayServer;
use hetu_core::{Error, Result, os};
use libc::{SIGINT, SIGKILL, SIGTERM};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::options::Options;
use super::procfs::{self, Pid};
use super::signals::{
    Deduplicator, Delivery, DeliveryQueue, Signal, SignalSet, TERMINATION_SIGNALS,
};
use super::{affinity, processes, roles};

/// How long ranks get to report a peer's failure themselves before they are notified of it.
const NOTIFICATION_DELAY: Duration = Duration::from_secs(2);
/// The longest grace period after a second SIGINT or the launcher's death.
const FORCED_GRACE_PERIOD: Duration = Duration::from_secs(1);

pub struct Supervisor {
    relay_server: RelayServer,
    signals: SignalSet,
    deduplicator: Deduplicator,
    deliveries: DeliveryQueue,
    launcher_pid: u32,
    grace_period: Duration,
    running_ranks: BTreeMap<Pid, usize>,
    /// The first failure or termination signal.
    shutdown: Option<Shutdown>,
    received_termination_signals: HashSet<i32>,
    /// Why the grace period was shortened.
    forced_reason: Option<&'static str>,
    /// Children of signaled processes. Each gets the signal if its parent exits before it.
    deferred_signals: BTreeMap<Pid, Delivery>,
    /// Kept after their writers have exited, when they can no longer be recognized.
    output_filters: HashSet<Pid>,
}

struct Shutdown {
    exit_code: u8,
    cause: String,
}

impl Supervisor {
    pub fn start_job(options: &Options, signals: SignalSet, launcher_pid: u32) -> Result<Self> {
        let size = usize::from(options.ranks);
        let token = format!("{:016x}{:016x}", os::get_random_u64()?, os::get_random_u64()?);
        let relay_server = RelayServer::start(([127, 0, 0, 1], 0).into(), size, &token)?;
        let cpu_sets = affinity::assign_cpus(options.bind_to, size);
        let start = |rank: usize| {
            let cpus = cpu_sets.get(rank).copied();
            Ok((start_rank(options, rank, cpus, &relay_server, &token, signals)?, rank))
        };
        let running_ranks = (0..size).map(start).collect::<Result<_>>()?;
        Ok(Self {
            relay_server,
            signals,
            deduplicator: Deduplicator::default(),
            deliveries: DeliveryQueue::default(),
            launcher_pid,
            grace_period: options.grace_period,
            running_ranks,
            shutdown: None,
            received_termination_signals: HashSet::new(),
            forced_reason: None,
            deferred_signals: BTreeMap::new(),
            output_filters: HashSet::new(),
        })
    }

    /// Returns the job's exit code once all descendants have exited.
    pub fn wait_for_job(mut self) -> u8 {
        while self.shutdown.is_none() && !self.running_ranks.is_empty() {
            self.handle_next_event(None);
        }
        if let Some(cause) = self.shutdown.as_ref().map(|shutdown| shutdown.cause.clone())
            && !self.wait_for_exit(|supervisor| supervisor.running_ranks.keys().copied().collect())
        {
            // Output filters reach end of file only when their writers have exited.
            self.update_output_filters();
            self.kill_descendants(&cause, |pid| self.output_filters.contains(&pid));
            self.running_ranks.clear();
            if self.forced_reason.is_some() {
                self.grace_period = FORCED_GRACE_PERIOD;
            }
        }
        if !self.wait_for_exit(|_| procfs::list_own_children()) {
            self.kill_descendants("the last rank exited", |_| false);
        }
        self.shutdown.map_or(0, |shutdown| shutdown.exit_code)
    }

    /// Returns whether `list_remaining` became empty within the grace period.
    fn wait_for_exit(&mut self, list_remaining: impl Fn(&Self) -> Vec<Pid>) -> bool {
        let start = Instant::now();
        let mut notify_at = Some(start + NOTIFICATION_DELAY.min(self.grace_period / 2));
        loop {
            let (remaining, now) = (list_remaining(self), Instant::now());
            let deadline = start.checked_add(self.grace_period);
            if remaining.is_empty() || deadline.is_some_and(|deadline| now >= deadline) {
                return remaining.is_empty();
            }
            if notify_at.take_if(|notify_at| now >= *notify_at).is_some() {
                self.notify_ranks_of_failure();
                self.report_remaining_processes(&remaining);
            }
            self.handle_next_event(notify_at.into_iter().chain(deadline).min());
        }
    }

    fn handle_next_event(&mut self, deadline: Option<Instant>) {
        let deadline = deadline.into_iter().chain(self.deliveries.get_next_deadline()).min();
        let signal = self.signals.wait_for_signal(deadline);
        if let Some(signal) = signal
            && !self.deliveries.merge_duplicate(signal)
        {
            if !TERMINATION_SIGNALS.contains(&signal.number) {
                self.deliveries.push(signal);
            } else if !self.deduplicator.is_duplicate(signal) {
                self.handle_termination_signal(signal);
            }
        }
        let is_orphan = parent_id() != self.launcher_pid;
        if is_orphan {
            self.force_shutdown("the launcher has died", FORCED_GRACE_PERIOD);
        }
        self.reap_ranks();
        while let Some(delivery) = self.deliveries.pop_due_delivery(is_orphan) {
            self.forward_signal(delivery);
        }
        self.send_deferred_signals();
    }

    fn handle_termination_signal(&mut self, signal: Signal) {
        let number = signal.number;
        let cause = format!("the launcher received signal {number}");
        self.shutdown.get_or_insert(Shutdown { exit_code: 128 + number as u8, cause });
        if self.received_termination_signals.insert(number) {
            self.deliveries.push(signal);
        } else if number == SIGINT {
            self.force_shutdown("the launcher received a second SIGINT", Duration::ZERO);
        }
    }

    fn update_output_filters(&mut self) {
        let filters = roles::list_output_filters().into_iter();
        self.output_filters.extend(filters.filter(|pid| !self.running_ranks.contains_key(pid)));
    }

    fn forward_signal(&mut self, delivery: Delivery) {
        if !TERMINATION_SIGNALS.contains(&delivery.number) {
            return self.forward_notification_signal(delivery);
        }
        self.update_output_filters();
        for pid in procfs::list_own_children() {
            self.send_termination_signal(pid, delivery);
        }
    }

    fn force_shutdown(&mut self, reason: &'static str, grace_period: Duration) {
        self.forced_reason.get_or_insert(reason);
        self.grace_period = self.grace_period.min(grace_period);
    }

    fn send_termination_signal(&mut self, pid: Pid, delivery: Delivery) {
        if !self.output_filters.contains(&pid) {
            let children = procfs::list_children(pid);
            self.deferred_signals.extend(children.into_iter().map(|child| (child, delivery)));
            deliver_signal(pid, delivery);
        }
    }

    fn send_deferred_signals(&mut self) {
        if self.deferred_signals.is_empty() {
            return;
        }
        for pid in procfs::list_own_children() {
            if let Some(delivery) = self.deferred_signals.remove(&pid) {
                self.send_termination_signal(pid, delivery);
            }
        }
    }

    fn forward_notification_signal(&self, delivery: Delivery) {
        let filters = roles::list_output_filters();
        for &rank_pid in self.running_ranks.keys() {
            let handlers = roles::find_signal_handlers(rank_pid, delivery.number, &filters);
            let recipients = if handlers.is_empty() { vec![rank_pid] } else { handlers };
            recipients.into_iter().for_each(|pid| deliver_signal(pid, delivery));
        }
    }

    /// Sends SIGTERM to the ranks that handle it. It would kill the others in mid-write.
    fn notify_ranks_of_failure(&self) {
        let Some(Shutdown { cause, .. }) = &self.shutdown else { return };
        if !self.received_termination_signals.is_empty() {
            return;
        }
        let filters = roles::list_output_filters();
        for (&rank_pid, rank) in &self.running_ranks {
            let handlers = roles::find_signal_handlers(rank_pid, SIGTERM, &filters);
            if !handlers.is_empty() {
                os::print_diagnostic(&format_args!("sending SIGTERM to rank {rank}: {cause}"));
            }
            handlers.into_iter().for_each(|pid| processes::send_signal(pid, SIGTERM));
        }
    }

    fn reap_ranks(&mut self) {
        for (pid, status) in processes::reap_children() {
            let Some(rank) = self.running_ranks.remove(&pid) else { continue };
            let exit_code = processes::get_exit_code(status);
            let description = match status.signal() {
                Some(_) => format!("has died ({status})"),
                None => format!("has exited with status {exit_code}"),
            };
            if !status.success() && self.shutdown.is_none() {
                os::print_diagnostic(&format_args!("rank {rank} {description}"));
                self.shutdown = Some(Shutdown { exit_code, cause: format!("rank {rank} failed") });
            }
            self.relay_server.report_exit(rank, status.success(), description);
        }
    }

    fn describe_process(&self, pid: Pid) -> String {
        let rank = self.running_ranks.get(&pid);
        rank.map_or_else(|| processes::describe_process(pid), |rank| format!("rank {rank}"))
    }

    fn report_remaining_processes(&self, remaining: &[Pid]) {
        if self.forced_reason.is_none() && self.grace_period > NOTIFICATION_DELAY {
            let names: Vec<_> = remaining.iter().map(|&pid| self.describe_process(pid)).collect();
            let is_interrupted = self.received_termination_signals.contains(&SIGINT);
            os::print_diagnostic(&format_args!(
                "waiting for {} to exit (--grace-period {}); press Ctrl-C {} to kill",
                names.join(", "),
                self.format_grace_period(),
                if is_interrupted { "again" } else { "twice" },
            ));
        }
    }

    fn kill_descendants(&self, cause: &str, is_exempt: impl Fn(Pid) -> bool) {
        let timeout_reason = format!(
            "still running {} after {cause} (see --grace-period)",
            self.format_grace_period()
        );
        let reason = self.forced_reason.unwrap_or(&timeout_reason);
        processes::kill_descendants(is_exempt, |pid| self.describe_process(pid), reason);
    }

    fn format_grace_period(&self) -> String {
        match self.grace_period {
            Duration::MAX => "inf".into(),
            duration => humantime::format_duration(duration).to_string(),
        }
    }
}

fn deliver_signal(pid: Pid, delivery: Delivery) {
    if !(delivery.is_group_signaled && processes::is_in_own_process_group(pid)) {
        processes::send_signal(pid, delivery.number);
    }
}

fn start_rank(
    options: &Options,
    rank: usize,
    cpus: Option<CpuSet>,
    relay_server: &RelayServer,
    token: &str,
    signals: SignalSet,
) -> Result<Pid> {
    let (mut command, supervisor_pid) = (Command::new(&options.command[0]), std::process::id());
    let stdin = if rank == 0 { Stdio::inherit() } else { Stdio::null() };
    command.args(&options.command[1..]).stdin(stdin);
    command.env("HETU_RANK", rank.to_string()).env("HETU_SIZE", options.ranks.to_string());
    command.env("HETU_STORE", relay_server.address().to_string()).env("HETU_TOKEN", token);
    // SAFETY: the closure makes only async-signal-safe system calls, and does not allocate.
    unsafe {
        command.pre_exec(move || {
            signals.update_signal_mask(libc::SIG_UNBLOCK);
            // Where a sandbox forbids binding, the rank runs unbound.
            let _ = cpus.map(|cpus| sched_setaffinity(None, &cpus));
            processes::set_parent_death_signal(SIGKILL, supervisor_pid)
        })
    };
    let add_context =
        |cause| Error::from_io(format_args!("starting {}", options.command[0].display()), cause);
    command.spawn().map(|child| child.id() as Pid).map_err(add_context)
}
