//! The description of an array argument, and the checks that all arrays of a call must pass.

use std::ffi::c_void;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::c_api::*;

pub const DTYPE_NAMES: [(hetu_dtype, &str); 17] = [
    (HETU_INT8, "int8"),
    (HETU_UINT8, "uint8"),
    (HETU_INT16, "int16"),
    (HETU_UINT16, "uint16"),
    (HETU_INT32, "int32"),
    (HETU_UINT32, "uint32"),
    (HETU_INT64, "int64"),
    (HETU_UINT64, "uint64"),
    (HETU_FLOAT16, "float16"),
    (HETU_BFLOAT16, "bfloat16"),
    (HETU_FLOAT32, "float32"),
    (HETU_FLOAT64, "float64"),
    (HETU_COMPLEX64, "complex64"),
    (HETU_COMPLEX128, "complex128"),
    (HETU_BOOL, "bool"),
    (HETU_FLOAT8_E4M3, "float8_e4m3fn"),
    (HETU_FLOAT8_E5M2, "float8_e5m2"),
];

/// Contiguous memory of `count` elements at `address`, which `source` keeps allocated.
#[derive(Clone, Copy)]
pub struct Operand<'a, 'py> {
    pub address: *mut c_void,
    pub count: usize,
    pub dtype: hetu_dtype,
    /// The element size of a dtype that the library does not know. `count` is then in bytes.
    pub opaque_size: Option<usize>,
    pub place: hetu_place,
    /// `shape[0]`, or `None` for a scalar.
    pub first_dimension: Option<usize>,
    /// A numpy array, a tensor or a `hetu_runtime._operand.Operand`.
    pub source: &'a Bound<'py, PyAny>,
}

impl<'a, 'py> Operand<'a, 'py> {
    /// Reads a `hetu_runtime._operand.Operand`.
    pub fn from_python(source: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        let py = source.py();
        let get_usize = |name| source.getattr(name)?.extract::<usize>();
        let shape = source.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
        let dtype_name = source.getattr(intern!(py, "dtype"))?;
        let (dtype, opaque_size) = match find_dtype(&dtype_name.extract::<PyBackedStr>()?) {
            Some(dtype) => (dtype, None),
            None => (HETU_UINT8, Some(dtype_name.getattr("itemsize")?.extract()?)),
        };
        Ok(Self {
            address: get_usize(intern!(py, "address"))? as *mut c_void,
            count: get_usize(intern!(py, "count"))? * opaque_size.unwrap_or(1),
            dtype,
            opaque_size,
            place: extract_place(source)?,
            first_dimension: shape.iter().next().map(|length| length.extract()).transpose()?,
            source,
        })
    }

    pub fn get_shape(&self) -> PyResult<Vec<usize>> {
        self.source.getattr("shape")?.extract()
    }

    /// Checks that `other` has this operand's dtype, device and stream.
    #[inline(always)]
    pub fn check_compatible(&self, other: &Operand) -> PyResult<()> {
        if self.dtype != other.dtype || self.opaque_size.or(other.opaque_size).is_some() {
            self.check_same_dtype(other, "arrays")?;
        }
        other.check_place(self.place)
    }

    #[cold]
    pub fn check_same_dtype(&self, other: &Operand, subject: &str) -> PyResult<()> {
        let (first, second) = (self.format_dtype()?, other.format_dtype()?);
        if first == second {
            return Ok(());
        }
        Err(PyTypeError::new_err(format!(
            "the {subject} of a call must have one dtype, but one is {first} and another {second}"
        )))
    }

    /// Checks that the library can compute with this operand's dtype.
    #[inline(always)]
    pub fn check_numeric(&self) -> PyResult<()> {
        if self.opaque_size.is_none() {
            return Ok(());
        }
        let (name, valid_names) = (self.format_dtype()?, DTYPE_NAMES.map(|entry| entry.1));
        Err(PyTypeError::new_err(format!(
            "dtype {name} can be transferred but not reduced; the valid dtypes are {}, in native \
             byte order",
            valid_names.join(", ")
        )))
    }

    /// Converts a number of the array's elements to the unit of `count`.
    #[inline(always)]
    pub fn scale_count(&self, element_count: usize) -> usize {
        element_count.saturating_mul(self.opaque_size.unwrap_or(1))
    }

    /// The inverse of [`Self::scale_count`].
    pub fn get_element_count(&self) -> usize {
        self.opaque_size.map_or(self.count, |size| self.count / size.max(1))
    }

    fn format_dtype(&self) -> PyResult<String> {
        match self.opaque_size {
            Some(_) => Ok(self.source.getattr("dtype")?.to_string()),
            None => Ok(get_dtype_name(self.dtype).into()),
        }
    }

    #[inline(always)]
    pub fn check_place(&self, expected: hetu_place) -> PyResult<()> {
        if self.place == expected { Ok(()) } else { Err(create_place_error(expected, self.place)) }
    }
}

/// Reads the attributes `device` and `stream`.
pub fn extract_place(object: &Bound<PyAny>) -> PyResult<hetu_place> {
    let py = object.py();
    Ok(hetu_place {
        device: object.getattr(intern!(py, "device"))?.extract()?,
        stream: object.getattr(intern!(py, "stream"))?.extract::<usize>()? as *mut c_void,
    })
}

/// Reads a sequence of sizes. Returns `None` if one is negative or exceeds `isize::MAX`.
pub fn extract_sizes(sequence: &Bound<PyAny>) -> PyResult<Option<Vec<usize>>> {
    let extract_size = |item: PyResult<Bound<PyAny>>| match item?.extract::<isize>() {
        Ok(size) => Ok(usize::try_from(size).ok()),
        Err(error) if error.is_instance_of::<PyOverflowError>(sequence.py()) => Ok(None),
        Err(error) => Err(error),
    };
    sequence.try_iter()?.map(extract_size).collect()
}

fn find_dtype(name: &str) -> Option<hetu_dtype> {
    DTYPE_NAMES.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
}

pub fn get_dtype_name(dtype: hetu_dtype) -> &'static str {
    DTYPE_NAMES.iter().find(|entry| entry.0 == dtype).map_or("unknown", |entry| entry.1)
}

#[cold]
fn create_place_error(first: hetu_place, second: hetu_place) -> PyErr {
    let [first, second] = [first, second].map(|place| match place.device {
        HETU_HOST => "the host".into(),
        device => format!("GPU {device} with stream {:p}", place.stream),
    });
    PyValueError::new_err(format!(
        "the arrays of a call must have one device and one current stream, but one is on {first} \
         and another on {second}"
    ))
}
