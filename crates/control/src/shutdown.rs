//! Clean shutdown when the process exits or the program finalizes MPI.

use std::ffi::c_void;
use std::fmt::Display;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use hetu_core::os::fork::{self, ForkGeneration};
use hetu_core::os::{self, lock};
use hetu_core::trace;

/// A resource to close when the process exits with status 0.
pub trait ShutdownHook: Send + Sync {
    /// Whether the hook must also run before MPI is finalized.
    fn uses_mpi(&self) -> bool;

    /// May be called more than once.
    fn shut_down(&self);
}

static HOOKS: Mutex<Vec<(ForkGeneration, Weak<dyn ShutdownHook>)>> = Mutex::new(Vec::new());

/// The live [`ExitDelay`]s, and the process that has begun to exit.
struct ExitState {
    delays: Vec<(ForkGeneration, Weak<Duration>)>,
    exiting_process: Option<ForkGeneration>,
}

static EXIT_STATE: Mutex<ExitState> =
    Mutex::new(ExitState { delays: Vec::new(), exiting_process: None });

/// Delays the process's exit handlers while it is live, up to its timeout. A thread that is inside NCCL or CUDA
/// crashes when those libraries' exit handlers free their state.
pub struct ExitDelay {
    _timeout: Arc<Duration>,
}

impl ExitDelay {
    /// Returns `None` if those exit handlers may already be running.
    pub fn acquire(timeout: Duration) -> Option<Self> {
        let (generation, timeout) = (ForkGeneration::current(), Arc::new(timeout));
        let _fork_guard = fork::block_fork();
        let mut state = lock(&EXIT_STATE);
        if state.exiting_process.is_some_and(ForkGeneration::is_current) {
            return None;
        }
        state.delays.retain(|(_, delay)| delay.strong_count() > 0);
        state.delays.push((generation, Arc::downgrade(&timeout)));
        Some(Self { _timeout: timeout })
    }
}

/// Removes the delays, so that each timeout applies once.
fn wait_for_exit_delays() {
    let generation = ForkGeneration::current();
    let delays = {
        let _fork_guard = fork::block_fork();
        let mut state = lock(&EXIT_STATE);
        state.exiting_process = Some(generation);
        std::mem::take(&mut state.delays)
    };
    let start = Instant::now();
    for (_, delay) in delays.iter().filter(|(owner, _)| owner.is_current()) {
        let _ = os::poll_until(|| {
            Ok(delay.upgrade().is_none_or(|timeout| start.elapsed() >= *timeout))
        });
    }
}

/// The process in which a failure could not be returned to any caller.
static FAILED_PROCESS: Mutex<Option<ForkGeneration>> = Mutex::new(None);

/// Hooks run in reverse order of registration.
pub fn register_shutdown_hook(hook: Weak<dyn ShutdownHook>) {
    let _fork_guard = fork::block_fork();
    let mut hooks = lock(&HOOKS);
    hooks.retain(|(_, hook)| hook.strong_count() > 0);
    hooks.push((ForkGeneration::current(), hook));
    if hooks.len() == 1 {
        prioritize_shutdown_hooks();
    }
}

/// Makes the hooks and delays run before all exit handlers that are registered so far. Call it after
/// initializing a library that the hooks need.
pub fn prioritize_shutdown_hooks() {
    extern "C" fn handle_exit(status: i32, _: *mut c_void) {
        trace::flush_events();
        // A failing process skips the hooks, which wait for peers. They detect an unclean exit.
        if status == 0 {
            let _ = std::panic::catch_unwind(|| run_shutdown_hooks(|_| true));
        }
        wait_for_exit_delays();
        if status == 0 && has_unhandled_failure() {
            // SAFETY: glibc supports `exit` inside an exit handler. It runs the remaining
            // handlers with the new status and flushes the program's streams.
            unsafe { libc::exit(1) };
        }
    }
    register_exit_handler(handle_exit);
}

/// Prints a failure that no caller can receive, and makes the process's exit status non-zero.
pub fn report_unhandled_failure(error: &dyn Display) {
    os::print_diagnostic(error);
    let generation = ForkGeneration::current();
    let _fork_guard = fork::block_fork();
    *lock(&FAILED_PROCESS) = Some(generation);
}

pub(crate) fn has_unhandled_failure() -> bool {
    lock(&FAILED_PROCESS).is_some_and(ForkGeneration::is_current)
}

/// Runs the hooks that this process registered and that satisfy `predicate`.
pub(crate) fn run_shutdown_hooks(predicate: fn(&dyn ShutdownHook) -> bool) {
    let hooks = {
        let _fork_guard = fork::block_fork();
        lock(&HOOKS).clone()
    };
    let current_hooks = hooks.iter().rev().filter(|(generation, _)| generation.is_current());
    let live_hooks = current_hooks.filter_map(|(_, hook)| hook.upgrade());
    live_hooks.filter(|hook| predicate(&**hook)).for_each(|hook| hook.shut_down());
}

/// `handler` receives the exit status, which `atexit` does not provide.
pub(crate) fn register_exit_handler(handler: extern "C" fn(i32, *mut c_void)) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(i32, *mut c_void), argument: *mut c_void) -> i32;
    }
    // SAFETY: the library is linked with `-z nodelete`, so `handler` is still mapped at exit.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

#[test]
fn exit_waits_for_running_tasks_and_rejects_later_ones() {
    let (start, duration) = (Instant::now(), Duration::from_millis(50));
    let (timeout, _stuck_delay) = (Duration::from_secs(60), ExitDelay::acquire(duration / 2));
    let delay = ExitDelay::acquire(timeout).unwrap();
    std::thread::spawn(move || {
        std::thread::sleep(duration);
        drop(delay);
    });
    wait_for_exit_delays();
    assert!((duration..timeout).contains(&start.elapsed()));
    assert!(ExitDelay::acquire(timeout).is_none());
}
