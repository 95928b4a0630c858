//! Presents a Python function that creates links as a `hetu_host_transport`.
//!
//! The context, each link and each transfer is a strong reference to a Python object.

use std::cell::{OnceCell, RefCell};
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::config_types::hetu_host_transport;
use crate::error::to_c_message;

/// How long the interpreter's exit waits for the callbacks of aborted links.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static ARE_CALLBACKS_STOPPED: AtomicBool = AtomicBool::new(false);
static RUNNING_CALLBACK_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static THREAD_STATE: OnceCell<RetainedThreadState> = const { OnceCell::new() };
}

/// Keeps a library thread's Python state, which each callback would otherwise create and free.
struct RetainedThreadState(pyo3::ffi::PyGILState_STATE);

impl RetainedThreadState {
    fn new(_attached: Python) -> Self {
        // SAFETY: the thread is attached, so this only increments the count of its state.
        Self(unsafe { pyo3::ffi::PyGILState_Ensure() })
    }
}

impl Drop for RetainedThreadState {
    fn drop(&mut self) {
        // SAFETY: this undoes `new` on the same thread, which stays attached.
        run_attached(|_| unsafe { pyo3::ffi::PyGILState_Release(self.0) });
    }
}

/// The library must receive the result, so that it releases `create_link`.
pub fn create_host_transport(create_link: Bound<PyAny>) -> hetu_host_transport {
    hetu_host_transport {
        context: create_link.into_ptr().cast(),
        create_link: Some(call_create_link),
        connect: Some(call_connect),
        start_transfer: Some(call_start_transfer),
        wait_transfer: Some(call_wait_transfer),
        flush: Some(call_flush),
        abort: Some(call_abort),
        destroy_link: Some(release_object),
        release: Some(release_object),
    }
}

/// Rejects later callbacks and waits for the running ones, because a thread that resumes Python
/// code during finalization aborts the process.
#[pyfunction]
pub fn stop_link_callbacks(py: Python) {
    ARE_CALLBACKS_STOPPED.store(true, SeqCst);
    let started_at = Instant::now();
    py.detach(|| {
        while RUNNING_CALLBACK_COUNT.load(SeqCst) > 0 && started_at.elapsed() < EXIT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

/// Returns `None` if the interpreter is exiting.
fn run_attached<T>(body: impl FnOnce(Python) -> T) -> Option<T> {
    RUNNING_CALLBACK_COUNT.fetch_add(1, SeqCst);
    let result = (!ARE_CALLBACKS_STOPPED.load(SeqCst)).then(|| Python::try_attach(body));
    RUNNING_CALLBACK_COUNT.fetch_sub(1, SeqCst);
    result.flatten()
}

/// Returns null, or the text of the exception that `body` raised.
///
/// # Safety
/// `object` is a live Python object.
unsafe fn run_callback(
    object: *mut c_void,
    body: impl FnOnce(Bound<PyAny>) -> PyResult<()>,
) -> *const c_char {
    let message = run_attached(|py| {
        // SAFETY: `object` is live.
        let Err(exception) = body(unsafe { Bound::from_borrowed_ptr(py, object.cast()) }) else {
            return std::ptr::null();
        };
        LAST_ERROR.set(to_c_message(exception.value(py)));
        LAST_ERROR.with_borrow(|message| message.as_ptr())
    });
    message.unwrap_or(c"Python is exiting".as_ptr())
}

unsafe extern "C" fn call_create_link(
    context: *mut c_void,
    id: u64,
    rank: i32,
    size: i32,
    host: *const c_char,
    link: *mut *mut c_void,
) -> *const c_char {
    // SAFETY: the library passes the live context, a C string, and a writable `link`.
    unsafe {
        run_callback(context, |create_link| {
            let arguments = (id, rank, size, CStr::from_ptr(host).to_string_lossy());
            create_link.call1(arguments).map(|object| *link = object.into_ptr().cast())
        })
    }
}

unsafe extern "C" fn call_connect(link: *mut c_void) -> *const c_char {
    // SAFETY: the library passes a live link.
    unsafe { run_callback(link, |link| link.call_method0("connect").map(drop)) }
}

unsafe extern "C" fn call_start_transfer(
    link: *mut c_void,
    is_send: i32,
    peer: i32,
    tag: i32,
    data: *mut c_void,
    size: usize,
    transfer: *mut *mut c_void,
) -> *const c_char {
    let method = if is_send != 0 { "start_send" } else { "start_receive" };
    // SAFETY: the library passes a live link and a writable `transfer`, on a thread of its own.
    unsafe {
        run_callback(link, |link| {
            THREAD_STATE
                .with(|state| _ = state.get_or_init(|| RetainedThreadState::new(link.py())));
            let wait = link.call_method1(method, (peer, tag, data as usize, size));
            wait.map(|object| *transfer = object.into_ptr().cast())
        })
    }
}

unsafe extern "C" fn call_wait_transfer(_: *mut c_void, transfer: *mut c_void) -> *const c_char {
    // SAFETY: the library passes each transfer once, so its reference is live and now unused.
    unsafe {
        run_callback(transfer, |wait| {
            pyo3::ffi::Py_DecRef(wait.as_ptr());
            wait.call0().map(drop)
        })
    }
}

unsafe extern "C" fn call_flush(link: *mut c_void) -> *const c_char {
    // SAFETY: the library passes a live link.
    unsafe { run_callback(link, |link| link.call_method0("flush").map(drop)) }
}

unsafe extern "C" fn call_abort(link: *mut c_void) {
    let abort_link = |link: Bound<PyAny>| {
        if let Err(exception) = link.call_method0("abort") {
            exception.write_unraisable(link.py(), Some(&link));
        }
        Ok(())
    };
    // SAFETY: the library passes a live link.
    unsafe { run_callback(link, abort_link) };
}

unsafe extern "C" fn release_object(object: *mut c_void) {
    // SAFETY: the library gives up its reference to the live `object`.
    unsafe {
        run_callback(object, |object| {
            pyo3::ffi::Py_DecRef(object.as_ptr());
            Ok(())
        })
    };
}
