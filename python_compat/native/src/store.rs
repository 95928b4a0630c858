//! Presents a `_store.StoreCaller` as a `hetu_key_value_store`.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::config_types::hetu_key_value_store;

pub struct PythonStore {
    object: Py<PyAny>,
    /// The exception that a method has raised, and its text for the library.
    failure: RefCell<Option<(PyErr, CString)>>,
}

impl PythonStore {
    pub fn new(object: &Bound<PyAny>) -> Self {
        Self { object: object.clone().unbind(), failure: RefCell::default() }
    }

    /// The result is valid on this thread, while `self` is borrowed.
    pub fn get_callbacks(&self) -> hetu_key_value_store {
        let context = std::ptr::from_ref(self).cast_mut().cast();
        hetu_key_value_store { context, set: Some(set_value), get: Some(get_value) }
    }

    /// Chains the store's exception, if any, to `error`. One such as KeyboardInterrupt replaces it.
    pub fn chain_exception(&self, py: Python, error: PyErr) -> PyErr {
        match self.failure.take() {
            Some((cause, _)) if !cause.is_instance_of::<PyException>(py) => return cause,
            Some((cause, _)) => error.set_cause(py, Some(cause)),
            None => {}
        }
        error
    }

    /// Returns the result of a callback: null, or the text of the exception that `method` raised.
    fn run_method(&self, method: impl FnOnce(&Bound<PyAny>) -> PyResult<()>) -> *const c_char {
        let message = Python::try_attach(|py| {
            let Err(exception) = method(self.object.bind(py)) else { return std::ptr::null() };
            let text = CString::new(exception.to_string().replace('\0', " ")).unwrap_or_default();
            self.failure.borrow_mut().insert((exception, text)).1.as_ptr()
        });
        message.unwrap_or(c"Python is exiting".as_ptr())
    }
}

/// # Safety
/// `context` is from [`PythonStore::get_callbacks`], and `key` and `value` are C strings.
unsafe extern "C" fn set_value(
    context: *mut c_void,
    key: *const c_char,
    value: *const c_char,
    timeout: f64,
) -> *const c_char {
    // SAFETY: the store and the strings outlive this callback.
    let (store, key, value) =
        unsafe { (&*context.cast::<PythonStore>(), CStr::from_ptr(key), CStr::from_ptr(value)) };
    store.run_method(|object| {
        let value = PyBytes::new(object.py(), value.to_bytes());
        object
            .call_method1("call_method", ("set", (key.to_string_lossy(), value), timeout))
            .map(drop)
    })
}

/// # Safety
/// `context` is from [`PythonStore::get_callbacks`], `key` is a C string, and `value` holds
/// `capacity` zero bytes.
unsafe extern "C" fn get_value(
    context: *mut c_void,
    key: *const c_char,
    value: *mut c_char,
    capacity: usize,
    timeout: f64,
) -> *const c_char {
    // SAFETY: the store and the key outlive this callback.
    let (store, key) = unsafe { (&*context.cast::<PythonStore>(), CStr::from_ptr(key)) };
    // SAFETY: only this callback accesses the `capacity` bytes of `value`.
    let buffer = unsafe { std::slice::from_raw_parts_mut(value.cast::<u8>(), capacity) };
    store.run_method(|object| {
        let result =
            object.call_method1("call_method", ("get", (key.to_string_lossy(),), timeout))?;
        let bytes = result.extract::<PyBackedBytes>().map(|bytes| bytes.to_vec()).ok();
        let bytes = bytes.or_else(|| result.extract::<String>().ok().map(String::into_bytes));
        let Some(bytes) = bytes.filter(|bytes| bytes.len() < capacity) else {
            return Err(PyValueError::new_err(format!(
                "it returned {:.100}; expected the value that was set, as bytes or str",
                result.repr()?.to_string_lossy()
            )));
        };
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(())
    })
}
