//! Accesses plain numpy arrays through Python's buffer protocol.

use std::ffi::CStr;
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use pyo3::{ffi, intern};

use crate::buffer_protocol::{
    self, BufferView, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
};
use crate::c_api::*;
use crate::memory::Memory;
use crate::operand::Operand;

/// A smaller staging buffer gains less from shared memory than the allocation costs.
const MIN_SHARED_STAGING_BYTES: usize = 32 << 10;

static ARRAY_TYPE: OnceLock<Py<PyType>> = OnceLock::new();

pub fn import_array_type(py: Python) -> PyResult<()> {
    let array_type = py.import("numpy")?.getattr("ndarray")?.cast_into()?.unbind();
    ARRAY_TYPE.get_or_init(|| array_type);
    Ok(())
}

#[inline(always)]
fn get_array_type() -> &'static Py<PyType> {
    ARRAY_TYPE.get().expect("importing the module imports numpy")
}

/// Whether the type of `object` is exactly `numpy.ndarray`.
#[inline(always)]
pub fn is_plain_array(object: &Bound<PyAny>) -> bool {
    object.get_type_ptr() == get_array_type().as_ptr().cast()
}

/// An exported buffer, which keeps its array from being resized.
pub struct NumpyBuffer<'a, 'py> {
    /// numpy's view does not point into itself, so it may move.
    view: BufferView,
    pub is_contiguous: bool,
    /// Describes the array's memory only if `is_contiguous`.
    pub operand: Operand<'a, 'py>,
}

impl<'a, 'py> NumpyBuffer<'a, 'py> {
    /// Returns `None` if `array` is not a plain numpy array, has an unsupported dtype, or is
    /// read-only although `is_output`.
    #[inline(always)]
    pub fn new(array: &'a Bound<'py, PyAny>, is_output: bool) -> Option<Self> {
        is_plain_array(array).then(|| Self::export(array, is_output)).flatten()
    }

    /// `array` is a numpy array, or an instance of a subclass.
    #[inline(always)]
    fn export(array: &'a Bound<'py, PyAny>, is_output: bool) -> Option<Self> {
        let access_flag = if is_output { buffer_protocol::WRITABLE } else { 0 };
        // Requesting a contiguous view would cost an exception for each strided array.
        let flags = buffer_protocol::STRIDES | buffer_protocol::FORMAT | access_flag;
        let mut view = BufferView::EMPTY;
        // SAFETY: the thread is attached. On success, `flags` makes `format` and `shape` valid.
        let (dtype, first_dimension, is_contiguous) = unsafe {
            if PyObject_GetBuffer(array.as_ptr(), &mut view, flags) != 0 {
                ffi::PyErr_Clear();
                return None;
            }
            let Some(dtype) = parse_format(CStr::from_ptr(view.format).to_bytes()) else {
                PyBuffer_Release(&mut view);
                return None;
            };
            let is_contiguous = PyBuffer_IsContiguous(&view, b'C' as _) != 0;
            (dtype, (view.ndim > 0).then(|| *view.shape as usize), is_contiguous)
        };
        let operand = Operand {
            address: view.buf,
            count: (view.len / view.itemsize) as usize,
            dtype,
            opaque_size: None,
            place: HOST_PLACE,
            first_dimension,
            source: array,
        };
        Some(Self { view, is_contiguous, operand })
    }

    /// As [`Self::new`], but also `None` for a strided array.
    #[inline(always)]
    pub fn new_contiguous(array: &'a Bound<'py, PyAny>, is_output: bool) -> Option<Self> {
        Self::new(array, is_output).filter(|buffer| buffer.is_contiguous)
    }

    /// Returns the array if it is contiguous, and otherwise a contiguous copy.
    pub fn to_contiguous(&self) -> PyResult<Bound<'py, PyAny>> {
        let (array, byte_count) = (self.operand.source, self.view.len as usize);
        let py = array.py();
        if self.is_contiguous {
            return Ok(array.clone());
        }
        if byte_count < MIN_SHARED_STAGING_BYTES {
            return array.call_method0(intern!(py, "copy"));
        }
        let (shape, dtype) =
            (array.getattr(intern!(py, "shape"))?, array.getattr(intern!(py, "dtype"))?);
        let (copy, _) = allocate_shared(&shape, &dtype, byte_count)?;
        copy.set_item(py.Ellipsis(), array)?;
        Ok(copy)
    }
}

impl Drop for NumpyBuffer<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `new` filled the view, and the thread is attached during `'py`.
        unsafe { PyBuffer_Release(&mut self.view) };
    }
}

/// Returns an uninitialized array in shared memory, and its address.
#[pyfunction]
pub fn allocate_shared<'py>(
    shape: &Bound<'py, PyAny>,
    dtype: &Bound<'py, PyAny>,
    byte_count: usize,
) -> PyResult<(Bound<'py, PyAny>, usize)> {
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = shape.py();
    let memory = Memory::new(py, byte_count, HETU_HOST)?;
    let address = memory.address;
    let bytes = AS_ARRAY.import(py, "numpy", "asarray")?.call1((memory,))?;
    Ok((get_array_type().bind(py).call1((shape, dtype, bytes))?, address))
}

/// A faster `ndarray.ctypes.data`. Returns `None` for a strided array or an unsupported dtype.
#[pyfunction]
pub fn get_contiguous_address(array: &Bound<PyAny>) -> Option<usize> {
    let buffer = NumpyBuffer::export(array, false)?;
    buffer.is_contiguous.then_some(buffer.operand.address as usize)
}

/// Parses a format string of the `struct` module.
#[inline(always)]
fn parse_format(format: &[u8]) -> Option<hetu_dtype> {
    Some(match format {
        b"f" => HETU_FLOAT32,
        b"d" => HETU_FLOAT64,
        b"e" => HETU_FLOAT16,
        b"b" => HETU_INT8,
        b"B" => HETU_UINT8,
        b"h" => HETU_INT16,
        b"H" => HETU_UINT16,
        b"i" => HETU_INT32,
        b"I" => HETU_UINT32,
        b"l" | b"q" => HETU_INT64,
        b"L" | b"Q" => HETU_UINT64,
        b"Zf" => HETU_COMPLEX64,
        b"Zd" => HETU_COMPLEX128,
        b"?" => HETU_BOOL,
        _ => return None,
    })
}
