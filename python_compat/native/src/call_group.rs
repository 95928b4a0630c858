//! Call groups. Like the library's, their state is per thread.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use pyo3::intern;
use pyo3::prelude::*;

use crate::c_api::*;
use crate::error::{check_status, is_fatal};
use crate::guard::run_guarded;
use crate::handle::Handle;
use crate::request::Request;

/// The Python objects that the open group refers to.
#[derive(Default)]
struct GroupState {
    handles: Vec<Py<Handle>>,
    /// The contexts of [`copy_view`].
    views: Vec<Py<PyAny>>,
    copy_error: Option<PyErr>,
    /// Set if the group is asynchronous.
    request: Option<Py<Request>>,
}

thread_local! {
    static IS_OPEN: Cell<bool> = const { Cell::new(false) };
    static STATE: RefCell<GroupState> = RefCell::default();
}

#[inline(always)]
pub fn is_group_open() -> bool {
    IS_OPEN.get()
}

/// [`Handle::call`] for a call that the library defers while a group is open.
///
/// # Safety
/// As for [`call_detached`].
#[inline(always)]
pub unsafe fn submit_call(
    handle: &Bound<Handle>,
    call: impl FnOnce(&FunctionTable, *const hetu_comm) -> hetu_status,
) -> PyResult<()> {
    #[cold]
    fn add_handle(handle: &Bound<Handle>) {
        STATE.with_borrow_mut(|state| {
            if !state.handles.iter().any(|known| known.is(handle)) {
                state.handles.push(handle.clone().unbind());
            }
        });
    }
    // SAFETY: `call` accesses no Python object without attaching.
    unsafe { handle.get().call(handle.py(), call) }?;
    if is_group_open() {
        add_handle(handle);
    }
    Ok(())
}

/// Opens this thread's group, and returns its request if `is_async`. `cancel_group` must follow,
/// also after `end_group` or `end_group_async`.
#[pyfunction]
pub fn start_group(py: Python, is_async: bool) -> PyResult<Option<Py<Request>>> {
    let request = is_async.then(|| Py::new(py, Request::new())).transpose()?;
    STATE.with_borrow_mut(|state| state.request = request.as_ref().map(|it| it.clone_ref(py)));
    IS_OPEN.set(true);
    // SAFETY: the function has no preconditions.
    unsafe { (get_functions().hetu_group_start)() };
    Ok(request)
}

/// The request of the open group, if that is asynchronous.
#[pyfunction]
pub fn get_group_request(py: Python) -> Option<Py<Request>> {
    STATE.with_borrow(|state| state.request.as_ref().map(|request| request.clone_ref(py)))
}

/// Registers `view`, a `hetu_runtime._operands.StridedView` staged at `buffer_address`.
#[pyfunction]
pub fn add_group_view(buffer_address: usize, view: Bound<PyAny>) -> PyResult<()> {
    let py = view.py();
    let shape: Vec<usize> = view.getattr(intern!(py, "shape"))?.extract()?;
    let strides: Vec<isize> = view.getattr(intern!(py, "strides"))?.extract()?;
    assert_eq!(shape.len(), strides.len());
    let description = hetu_view {
        buffer: buffer_address as *const c_void,
        data: view.getattr(intern!(py, "address"))?.extract::<usize>()? as *const c_void,
        element_size: view.getattr(intern!(py, "element_size"))?.extract()?,
        ndim: shape.len(),
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        // A worker thread must not need the GIL.
        copy: get_group_request(py).is_none().then_some(copy_view),
        context: view.as_ptr().cast(),
    };
    STATE.with_borrow_mut(|state| state.views.push(view.unbind()));
    // SAFETY: `shape` and `strides` have `ndim` entries, and `STATE` keeps the context alive until
    // `cancel_group`.
    check_status(py, unsafe { (get_functions().hetu_group_add_view)(&description) })
}

/// Runs the deferred calls.
#[pyfunction]
pub fn end_group(py: Python) -> PyResult<()> {
    let handles = STATE.with_borrow_mut(|state| std::mem::take(&mut state.handles));
    let trackers = handles.iter().map(|handle| &handle.get().calls);
    // SAFETY: the only access to Python is in `copy_view`, which attaches.
    let status =
        run_guarded(py, trackers, || unsafe { call_detached(py, |api| (api.hetu_group_end)()) })?;
    if is_fatal(status) {
        handles.iter().for_each(|handle| handle.get().mark_notified());
    }
    match STATE.with_borrow_mut(|state| state.copy_error.take()) {
        Some(error) => Err(error),
        None => check_status(py, status),
    }
}

/// Starts the deferred calls as the group's request, which keeps `operands` alive.
#[pyfunction]
pub fn end_group_async(py: Python, operands: Py<PyAny>) -> PyResult<()> {
    let request = get_group_request(py).expect("the open group is asynchronous");
    let handles = STATE.with_borrow_mut(|state| std::mem::take(&mut state.handles));
    // SAFETY: the call accesses no Python object.
    unsafe {
        request.get().start(py, handles, vec![operands], |api, out| (api.hetu_group_end_async)(out))
    }
}

/// Closes this thread's group, and discards any calls that have not run.
#[pyfunction]
pub fn cancel_group(py: Python) {
    // SAFETY: the function has no preconditions. It may block, as it drops communicators.
    unsafe { call_detached(py, |api| (api.hetu_group_cancel)()) };
    IS_OPEN.set(false);
    STATE.take();
}

/// The `copy` callback of a `hetu_view`. It calls the view's `load` or `store`.
///
/// # Safety
/// `context` points to a live Python object.
unsafe extern "C" fn copy_view(context: *mut c_void, to_buffer: i32) -> i32 {
    let copy = |py: Python| {
        // SAFETY: `context` is an element of `STATE.views`.
        let view = unsafe { Bound::from_borrowed_ptr(py, context.cast()) };
        let function = view.getattr(if to_buffer != 0 { "load" } else { "store" })?;
        if function.is_none() { Ok(()) } else { function.call0().map(drop) }
    };
    // SAFETY: this thread detached in `end_group`, so its thread state is valid. That holds also
    // during finalization, when `try_attach` would fail.
    let Err(error) = (unsafe { Python::attach_unchecked(copy) }) else { return 0 };
    let _previous = STATE.with_borrow_mut(|state| state.copy_error.replace(error));
    1
}
