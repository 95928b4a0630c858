//! The threads that run done callbacks. The library's threads must neither block nor need the GIL.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::callback_queue::{Callback, CallbackQueue, SAMPLE_INTERVAL};
use crate::c_api::*;
use crate::error::check_status;
use crate::handle::Handle;

/// An idle thread exits after this time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// At exit, how long a callback may still use its communicator if its request stays pending.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
/// That of Python's threads, whose recursion limits assume it.
const STACK_SIZE: usize = 8 << 20;

pub struct DoneCallback {
    pub function: Py<PyAny>,
    pub request: Py<PyAny>,
    /// The request's first communicator.
    pub handle: Option<Py<Handle>>,
    /// Set before `function` is called.
    pub is_done: Arc<AtomicBool>,
}

struct Dispatcher {
    process_id: u32,
    state: Mutex<State>,
    wakeup: Condvar,
}

struct State {
    queue: CallbackQueue<DoneCallback>,
    thread_count: usize,
    /// The threads that are running no callback.
    free_thread_count: usize,
    /// The threads that are in [`AttachPermit::try_attach`].
    permit_user_count: usize,
    is_shut_down: bool,
}

thread_local! {
    static RUNNING_CALLBACK_ID: Cell<Option<u64>> = const { Cell::new(None) };
}

/// A forked child gets a new dispatcher, as it has none of its parent's threads.
fn get_dispatcher(_attached: Python) -> &'static Dispatcher {
    // Locked only with the GIL, and so never during a fork.
    static CURRENT: Mutex<Option<&'static Dispatcher>> = Mutex::new(None);
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    let process_id = std::process::id();
    current.take_if(|dispatcher| dispatcher.process_id != process_id);
    current.get_or_insert_with(|| {
        let queue = CallbackQueue::new();
        let state = State {
            queue,
            thread_count: 0,
            free_thread_count: 0,
            permit_user_count: 0,
            is_shut_down: false,
        };
        Box::leak(Box::new(Dispatcher { process_id, state: state.into(), wakeup: Condvar::new() }))
    })
}

/// # Safety
/// `request` is live.
pub unsafe fn add_callback(
    py: Python,
    request: *mut hetu_request,
    callback: DoneCallback,
) -> PyResult<()> {
    type Context = (&'static Dispatcher, u64);
    unsafe extern "C" fn mark_due(context: *mut c_void, _: hetu_status, _: *const c_char) {
        // SAFETY: `add_callback` passed this box, and the callback runs once.
        let (dispatcher, id) = *unsafe { Box::from_raw(context.cast::<Context>()) };
        let mut state = dispatcher.lock_state();
        state.queue.mark_due(id).inspect(|callback| callback.is_done.store(true, Release));
        dispatcher.wake_thread(state);
    }
    let dispatcher = get_dispatcher(py);
    dispatcher.check_running()?;
    let communicator = callback.handle.as_ref().map_or(0, |handle| handle.as_ptr().addr());
    let parent_id = RUNNING_CALLBACK_ID.get();
    let id = dispatcher.lock_state().queue.add_pending(callback, communicator, parent_id);
    let context = Box::<Context>::into_raw(Box::new((dispatcher, id)));
    // SAFETY: the request is live, and `mark_due` owns the box if the call succeeds.
    let status = unsafe {
        (get_functions().hetu_request_add_callback)(request, Some(mark_due), context.cast())
    };
    check_status(py, status).inspect_err(|_| {
        // SAFETY: the call has failed, so the box has no other owner.
        drop(unsafe { Box::from_raw(context) });
        let _callback = dispatcher.lock_state().queue.remove_pending(id);
    })
}

/// Lets a thread of the library run Python code.
#[derive(Clone, Copy)]
pub struct AttachPermit(&'static Dispatcher);

impl AttachPermit {
    pub fn new(py: Python) -> PyResult<Self> {
        let dispatcher = get_dispatcher(py);
        dispatcher.check_running().map(|()| Self(dispatcher))
    }

    /// Returns `None` after the exit handler, since attaching during finalization never returns.
    pub fn try_attach<T>(self, body: impl FnOnce(Python) -> T) -> Option<T> {
        let mut state = Some(self.0.lock_state()).filter(|state| !state.is_shut_down)?;
        state.permit_user_count += 1;
        drop(state);
        let result = Python::try_attach(body);
        self.0.lock_state().permit_user_count -= 1;
        result
    }
}

/// Runs the remaining callbacks and ends the threads, which must not outlive the interpreter.
pub fn shut_down(py: Python) -> PyResult<()> {
    let dispatcher = get_dispatcher(py);
    let result = dispatcher.run_remaining_callbacks(py);
    dispatcher.lock_state().is_shut_down = true;
    dispatcher.wakeup.notify_all();
    result.and_then(|()| {
        dispatcher.wait_until(py, |state| state.thread_count + state.permit_user_count == 0)
    })
}

impl Dispatcher {
    /// No Python code may run, and so no Python object be dropped, while the lock is held.
    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_running(&self) -> PyResult<()> {
        match self.lock_state().is_shut_down {
            true => Err(PyRuntimeError::new_err(
                "cannot add a done callback or start a sparse request during interpreter exit",
            )),
            false => Ok(()),
        }
    }

    /// Has a free thread check the due callbacks, if there are any.
    fn wake_thread(&'static self, mut state: MutexGuard<State>) {
        if !state.queue.has_due_callbacks() || state.is_shut_down {
            return;
        }
        if state.free_thread_count > 0 {
            drop(state);
            return self.wakeup.notify_one();
        }
        let run_thread = move || {
            Python::try_attach(|py| self.run_callbacks(py));
            self.lock_state().thread_count -= 1;
        };
        let builder = std::thread::Builder::new().name("hetu-callback".into());
        match builder.stack_size(STACK_SIZE).spawn(run_thread) {
            Ok(_) => {
                state.thread_count += 1;
                state.free_thread_count += 1;
            }
            // The callback stays due for the next thread.
            Err(cause) => eprintln!("hetu-runtime: cannot start a thread for a callback: {cause}"),
        }
    }

    fn run_callbacks(&'static self, py: Python) {
        while let Some(Callback { id, payload, .. }) = py.detach(|| self.wait_for_callback()) {
            RUNNING_CALLBACK_ID.set(Some(id));
            if let Err(exception) = payload.function.call1(py, (&payload.request,)) {
                exception.write_unraisable(py, Some(payload.function.bind(py)));
            }
            if std::process::id() != self.process_id {
                // SAFETY: the callback has forked, and this is the child's only thread.
                unsafe { libc::_exit(0) };
            }
            drop(payload);
            let mut state = self.lock_state();
            state.queue.finish(id);
            state.free_thread_count += 1;
        }
    }

    /// Returns `None` if the thread must exit.
    fn wait_for_callback(&'static self) -> Option<Callback<DoneCallback>> {
        let (mut state, started_at) = (self.lock_state(), Instant::now());
        while !state.is_shut_down {
            if let Some(callback) = state.queue.start_next() {
                state.free_thread_count -= 1;
                self.wake_thread(state);
                return Some(callback);
            }
            let timeout = match state.queue.has_due_callbacks() {
                true => SAMPLE_INTERVAL,
                false if started_at.elapsed() < IDLE_TIMEOUT => IDLE_TIMEOUT,
                false => break,
            };
            let result = self.wakeup.wait_timeout(state, timeout);
            state = result.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.free_thread_count -= 1;
        None
    }

    fn run_remaining_callbacks(&'static self, py: Python) -> PyResult<()> {
        let mut busy_at = Instant::now();
        loop {
            self.wake_thread(self.lock_state());
            self.wait_until(py, |state| {
                if !state.queue.is_idle() && state.thread_count > 0 {
                    busy_at = Instant::now();
                    return false;
                }
                state.queue.iter_pending().next().is_none() || busy_at.elapsed() >= EXIT_TIMEOUT
            })?;
            // Closing, which the library would do next, ends even a receive that has no sender.
            let state = self.lock_state();
            let handles = state.queue.iter_pending().filter_map(|it| it.handle.as_ref());
            let mut unused_handles = handles.filter(|handle| {
                handle.get().address() != 0 && handle.get().calls.call_count() == 0
            });
            let handle = unused_handles.next().map(|handle| handle.clone_ref(py));
            drop(unused_handles);
            let is_idle = state.queue.is_idle() || state.thread_count == 0;
            drop(state);
            match handle {
                Some(handle) => _ = handle.call_method0(py, "release")?,
                None if is_idle => return Ok(()),
                None => {}
            }
        }
    }

    /// Polls `predicate`. A signal handler's exception ends the wait.
    fn wait_until(&self, py: Python, mut predicate: impl FnMut(&State) -> bool) -> PyResult<()> {
        while !predicate(&self.lock_state()) {
            py.detach(|| std::thread::sleep(Duration::from_millis(1)));
            py.check_signals()?;
        }
        Ok(())
    }
}
