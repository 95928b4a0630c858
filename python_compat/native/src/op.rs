//! The `op` argument of a reduction: a name, or a `ScaledSum`.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::c_api::*;
use crate::error::check_status;

const OP_NAMES: [(hetu_op, &str); 8] = [
    (HETU_SUM, "sum"),
    (HETU_PROD, "prod"),
    (HETU_MAX, "max"),
    (HETU_MIN, "min"),
    (HETU_AVG, "avg"),
    (HETU_BIT_AND, "band"),
    (HETU_BIT_OR, "bor"),
    (HETU_BIT_XOR, "bxor"),
];

/// An op that multiplies this rank's input by `scale` before the sum. The input is unchanged.
#[pyclass(frozen, module = "hetu_runtime")]
pub struct ScaledSum {
    #[pyo3(get)]
    scale: f64,
    op: hetu_op,
}

#[pymethods]
impl ScaledSum {
    #[new]
    fn new(py: Python, scale: f64) -> PyResult<Self> {
        let mut op = HETU_SUM;
        // SAFETY: the output is a local.
        check_status(py, unsafe { (get_functions().hetu_op_create_scaled_sum)(scale, &mut op) })?;
        Ok(Self { scale, op })
    }

    fn __getnewargs__(&self) -> (f64,) {
        (self.scale,)
    }

    fn __repr__(&self) -> String {
        format!("ScaledSum({:?})", self.scale)
    }
}

impl Drop for ScaledSum {
    fn drop(&mut self) {
        // SAFETY: the function takes no pointer.
        unsafe { (get_functions().hetu_op_destroy)(self.op) };
    }
}

/// Looks up an op. A name may have any case and surrounding whitespace.
#[inline(always)]
pub fn find_op(op: &Bound<PyAny>) -> Option<hetu_op> {
    // A literal is interned. Reading a string through the stable ABI of 3.9 would copy it.
    static INTERNED: PyOnceLock<[(hetu_op, Py<PyString>); OP_NAMES.len()]> = PyOnceLock::new();
    let py = op.py();
    let intern_names = || OP_NAMES.map(|(op, name)| (op, PyString::intern(py, name).unbind()));
    let literal = INTERNED.get_or_init(py, intern_names).iter().find(|entry| entry.1.is(op));
    literal.map(|entry| entry.0).or_else(|| find_other_op(op))
}

#[cold]
fn find_other_op(op: &Bound<PyAny>) -> Option<hetu_op> {
    if let Ok(scaled_sum) = op.cast::<ScaledSum>() {
        return Some(scaled_sum.get().op);
    }
    let text = op.extract::<String>().unwrap_or_else(|_| op.to_string());
    OP_NAMES.iter().find(|entry| entry.1.eq_ignore_ascii_case(text.trim())).map(|entry| entry.0)
}

#[inline(always)]
pub fn parse_op(op: &Bound<PyAny>) -> PyResult<hetu_op> {
    find_op(op).ok_or_else(|| {
        let names = OP_NAMES.map(|entry| entry.1).join(", ");
        PyRuntimeError::new_err(format!("Unknown op {op}; the valid ops are {names} and ScaledSum"))
    })
}
