//! Linux interfaces: threads, shared memory, futexes, fork, resource limits and dynamic loading.

pub mod cache;
pub mod descriptor_inbox;
pub mod doorbell;
pub mod environ;
pub mod file_export;
pub mod fork;
pub mod fork_token;
mod futex;
pub mod library;
pub mod limits;
pub mod memory;
mod poll;
pub mod readiness;
mod thread;
mod unix_socket;

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use poll::{poll_until, poll_with_timeout};
use rustix::time::{ClockId, clock_gettime};
pub use thread::{
    get_thread_id, is_library_thread, run_as_library_thread, spawn_thread, spawn_thread_with_stack,
    with_signals_blocked,
};

use crate::Result;
use crate::config::PRODUCT_NAME;

/// Locks `mutex` and ignores poisoning: a panic is reported once, where it is caught.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Reads `CLOCK_MONOTONIC`, which is comparable between the processes of a host.
pub fn get_monotonic_microseconds() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

pub fn get_hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Decodes `bytes` up to the first NUL as lossy UTF-8.
pub fn decode_c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn get_random_u64() -> Result<u64> {
    getrandom::u64().map_err(|cause| error!(System, "reading random bytes: {cause}"))
}

/// Writes `message` to stderr with one `write`, so that the lines of ranks do not interleave.
pub fn print_diagnostic(message: &dyn Display) {
    let line = format!("{PRODUCT_NAME}: {}\n", message.to_string().replace('\n', " "));
    // Bypasses the lock of `std::io::stderr`, which may be held in a forked child.
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
}

/// Prints `cause` and exits with status 1. Skips exit handlers, which could wait for peers.
pub fn exit_with_error(cause: &dyn Display) -> ! {
    // Only the first failing thread prints; the others block until the process exits.
    static EXIT_LOCK: Mutex<()> = Mutex::new(());
    let _guard = lock(&EXIT_LOCK);
    print_diagnostic(cause);
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}
