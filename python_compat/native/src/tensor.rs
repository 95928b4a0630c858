//! Describes plain tensors through their Python methods, so that no build against PyTorch is
//! needed.

use std::ffi::c_void;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};

use crate::c_api::*;
use crate::operand::{DTYPE_NAMES, Operand};

/// From a tuple of a CUDA device's index, the library's GPU for it, and a `cudaStream_t`.
#[derive(Clone, Copy)]
pub struct CudaPlace {
    index: i32,
    place: hetu_place,
}

impl From<(i32, i32, usize)> for CudaPlace {
    fn from((index, device, stream): (i32, i32, usize)) -> Self {
        Self { index, place: hetu_place { device, stream: stream as *mut c_void } }
    }
}

struct TorchObjects {
    /// `Tensor` and `Parameter`.
    plain_types: [Py<PyAny>; 2],
    strided_layout: Py<PyAny>,
    /// Each `torch.dtype` that the library knows, with its element size.
    dtypes: Vec<(Py<PyAny>, hetu_dtype, usize)>,
}

impl TorchObjects {
    /// Returns `None` until the program has imported PyTorch.
    fn get(py: Python<'_>) -> Option<&Self> {
        static OBJECTS: PyOnceLock<TorchObjects> = PyOnceLock::new();
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        OBJECTS.get(py).or_else(|| {
            let modules = MODULES.import(py, "sys", "modules").ok()?;
            let objects = Self::load(&modules.get_item(intern!(py, "torch")).ok()??).ok()?;
            Some(OBJECTS.get_or_init(py, || objects))
        })
    }

    fn load(torch: &Bound<PyAny>) -> PyResult<Self> {
        let load_dtype = |&(dtype, name): &(hetu_dtype, &str)| {
            let object = torch.getattr(name).ok()?;
            let element_size = object.getattr("itemsize").ok()?.extract().ok()?;
            Some((object.unbind(), dtype, element_size))
        };
        let types = [torch.getattr("Tensor")?, torch.getattr("nn")?.getattr("Parameter")?];
        Ok(Self {
            plain_types: types.map(Bound::unbind),
            strided_layout: torch.getattr("strided")?.unbind(),
            dtypes: DTYPE_NAMES.iter().filter_map(load_dtype).collect(),
        })
    }

    /// Whether `object` is a tensor on `cuda`, or else the CPU, whose values are those in its
    /// memory in row-major order.
    fn is_plain_tensor(&self, object: &Bound<PyAny>, cuda: Option<CudaPlace>) -> PyResult<bool> {
        let py = object.py();
        let is_on_device = || match cuda {
            None => object.getattr(intern!(py, "is_cpu"))?.is_truthy(),
            Some(cuda) => Ok(object.getattr(intern!(py, "is_cuda"))?.is_truthy()?
                && object.call_method0(intern!(py, "get_device"))?.extract::<i32>()? == cuda.index),
        };
        Ok(self.plain_types.iter().any(|plain| plain.as_ptr() == object.get_type_ptr().cast())
            && is_on_device()?
            && object.getattr(intern!(py, "layout"))?.is(&self.strided_layout)
            && !object.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && object.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && !object.call_method0(intern!(py, "is_neg"))?.is_truthy()?)
    }
}

/// A contiguous tensor of a dtype that the library knows.
pub struct PlainTensor<'a, 'py> {
    pub operand: Operand<'a, 'py>,
    pub byte_count: usize,
    /// Keeps the memory allocated, also if `tensor.data` is replaced.
    pub storage: Bound<'py, PyAny>,
}

impl<'a, 'py> PlainTensor<'a, 'py> {
    pub fn on_host(tensor: &'a Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        Self::new(tensor, None)
    }

    /// Returns `None` for any other object, for a tensor that is not on `cuda` or else the CPU, and
    /// for one whose storage is too small.
    pub fn new(tensor: &'a Bound<'py, PyAny>, cuda: Option<CudaPlace>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        let Some(torch) = TorchObjects::get(py) else { return Ok(None) };
        if !torch.is_plain_tensor(tensor, cuda)? {
            return Ok(None);
        }
        let dtype_object = tensor.getattr(intern!(py, "dtype"))?;
        let entry = torch.dtypes.iter().find(|entry| entry.0.is(&dtype_object));
        let Some(&(_, dtype, element_size)) = entry else { return Ok(None) };
        if matches!(dtype, HETU_COMPLEX64 | HETU_COMPLEX128)
            && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
        {
            return Ok(None);
        }
        let (mut count, mut first_dimension) = (1_usize, None);
        for length in tensor.getattr(intern!(py, "shape"))?.cast::<PyTuple>()?.iter_borrowed() {
            let length: usize = length.extract()?;
            count = count.saturating_mul(length);
            first_dimension.get_or_insert(length);
        }
        let get_usize = |object: &Bound<PyAny>, name| object.call_method0(name)?.extract::<usize>();
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let address = get_usize(tensor, intern!(py, "data_ptr"))?;
        let offset = get_usize(tensor, intern!(py, "storage_offset"))?.saturating_mul(element_size);
        let byte_count = count.saturating_mul(element_size);
        let is_allocated = address > offset
            && offset.saturating_add(byte_count) <= get_usize(&storage, intern!(py, "nbytes"))?;
        let operand = Operand {
            address: address as *mut c_void,
            count,
            dtype,
            opaque_size: None,
            place: cuda.map_or(HOST_PLACE, |cuda| cuda.place),
            first_dimension,
            source: tensor,
        };
        Ok((is_allocated || count == 0).then_some(Self { operand, byte_count, storage }))
    }
}
