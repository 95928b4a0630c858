//! The library's threads, which never handle signals.

use crate::{Error, Result};

const DEFAULT_STACK_BYTES: usize = 2 << 20;

thread_local! {
    static IS_LIBRARY_THREAD: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Whether [`spawn_thread`] started this thread, or it is in [`run_as_library_thread`].
pub fn is_library_thread() -> bool {
    IS_LIBRARY_THREAD.get()
}

/// Runs `body`, which does a library thread's work: the program does not get its errors.
pub fn run_as_library_thread<T>(body: impl FnOnce() -> T) -> T {
    struct RestoreGuard(bool);
    impl Drop for RestoreGuard {
        fn drop(&mut self) {
            IS_LIBRARY_THREAD.set(self.0);
        }
    }
    let _guard = RestoreGuard(IS_LIBRARY_THREAD.replace(true));
    body()
}

/// Starts a detached thread with all signals blocked, so that the application's threads get them.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    spawn_thread_with_stack(name, DEFAULT_STACK_BYTES, body)
}

/// [`spawn_thread`] with a stack of `stack_size` bytes.
pub fn spawn_thread_with_stack(
    name: &str,
    stack_size: usize,
    body: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let builder = std::thread::Builder::new().name(name.into()).stack_size(stack_size);
    let thread = with_signals_blocked(|| {
        builder.spawn(|| {
            IS_LIBRARY_THREAD.set(true);
            body();
        })
    });
    thread.map(drop).map_err(|cause| Error::from_io(format_args!("starting thread {name}"), cause))
}

/// Runs `body` with all signals blocked. A thread that it starts inherits the mask.
pub fn with_signals_blocked<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: a zeroed `sigset_t` is valid, and the pointers are to these two locals.
    let previous_mask = unsafe {
        let (mut all_signals, mut previous_mask) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all_signals);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all_signals, &mut previous_mask);
        previous_mask
    };
    let result = body();
    // SAFETY: `previous_mask` is an initialized `sigset_t`, and the output pointer may be null.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous_mask, std::ptr::null_mut()) };
    result
}

pub fn get_thread_id() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}
