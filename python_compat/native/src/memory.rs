//! The library's memory: behind the package's arrays, and for staging buffers.

use std::ffi::c_void;
use std::ptr::null_mut;

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::c_api::*;
use crate::error::check_status;

/// An allocation of the library. Host memory is exported as bytes, and is freed with the last
/// array over it.
#[pyclass(frozen)]
pub struct Memory {
    #[pyo3(get)]
    pub address: usize,
    byte_count: usize,
    device: i32,
}

#[pymethods]
impl Memory {
    #[new]
    pub fn new(py: Python, byte_count: usize, device: i32) -> PyResult<Self> {
        let mut address = null_mut();
        // SAFETY: the output is a local.
        check_status(py, unsafe {
            call_detached(py, |api| (api.hetu_device_malloc)(device, byte_count, &mut address))
        })?;
        Ok(Self { address: address as usize, byte_count, device })
    }

    /// Allocates a communication buffer on the host, which a fork does not copy.
    #[staticmethod]
    #[pyo3(signature = (byte_count, padding = 0))]
    fn allocate_copy_on_write(py: Python, byte_count: usize, padding: usize) -> PyResult<Self> {
        let mut address = null_mut();
        // SAFETY: the output is a local.
        check_status(py, unsafe {
            call_detached(py, |api| {
                (api.hetu_malloc_copy_on_write)(byte_count, padding, &mut address)
            })
        })?;
        Ok(Self { address: address as usize, byte_count, device: HETU_HOST })
    }

    /// Before Python 3.11, the stable ABI has no way to export a buffer.
    #[getter(__array_interface__)]
    fn get_array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.device != HETU_HOST {
            return Err(PyBufferError::new_err(format!("the memory is on GPU {}", self.device)));
        }
        let interface = PyDict::new(py);
        interface.set_item(intern!(py, "version"), 3)?;
        interface.set_item(intern!(py, "typestr"), intern!(py, "|u1"))?;
        interface.set_item(intern!(py, "shape"), (self.byte_count,))?;
        interface.set_item(intern!(py, "data"), (self.address, false))?;
        Ok(interface)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let address = self.address as *mut c_void;
        // Detached, since the allocator may wait for a GPU that waits for a rank in another thread.
        // SAFETY: this object owns the allocation, and no array over it remains.
        Python::try_attach(|py| unsafe { call_detached(py, |api| (api.hetu_free)(address)) });
    }
}

/// The address of an array, its strides in bytes, and its device.
type StridedArray = (usize, Vec<isize>, i32);

/// Queues a copy on `stream`, or blocks if `device` is the host. The caller keeps both arrays
/// allocated until it has run.
#[pyfunction]
pub fn copy_strided(
    py: Python,
    shape: Vec<usize>,
    element_size: usize,
    device: i32,
    stream: usize,
    source: StridedArray,
    target: StridedArray,
) -> PyResult<()> {
    let (ndim, place) = (shape.len(), hetu_place { device, stream: stream as _ });
    if source.1.len() != ndim || target.1.len() != ndim {
        return Err(PyValueError::new_err(format!("shape {shape:?} needs {ndim} strides")));
    }
    let [from, to] = [&source, &target].map(|(address, strides, device)| hetu_strided {
        data: *address as _,
        strides: strides.as_ptr(),
        device: *device,
    });
    // SAFETY: the lists have `ndim` entries, and the arrays' owners keep them allocated.
    check_status(py, unsafe {
        call_detached(py, |api| {
            (api.hetu_copy_strided)(&from, &to, shape.as_ptr(), ndim, element_size, place)
        })
    })
}
