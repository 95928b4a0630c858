//! The consumer's side of Python's buffer protocol.
//!
//! It is in the stable ABI from Python 3.11, so PyO3 omits it here. Python 3.9 and 3.10 export the
//! same functions with the same struct.

use std::ffi::{c_char, c_int, c_void};

use pyo3::ffi::{Py_ssize_t, PyObject};

pub const WRITABLE: c_int = 0x1;
pub const FORMAT: c_int = 0x4;
/// Includes the shape.
pub const STRIDES: c_int = 0x18;

/// `Py_buffer`.
#[repr(C)]
pub struct BufferView {
    pub buf: *mut c_void,
    obj: *mut PyObject,
    pub len: Py_ssize_t,
    pub itemsize: Py_ssize_t,
    readonly: c_int,
    pub ndim: c_int,
    pub format: *mut c_char,
    pub shape: *mut Py_ssize_t,
    strides: *mut Py_ssize_t,
    suboffsets: *mut Py_ssize_t,
    internal: *mut c_void,
}

impl BufferView {
    // SAFETY: every field is an integer or a raw pointer.
    pub const EMPTY: Self = unsafe { std::mem::zeroed() };
}

unsafe extern "C" {
    pub fn PyObject_GetBuffer(object: *mut PyObject, view: *mut BufferView, flags: c_int) -> c_int;
    pub fn PyBuffer_IsContiguous(view: *const BufferView, order: c_char) -> c_int;
    pub fn PyBuffer_Release(view: *mut BufferView);
}
