//! Validates and runs collectives and point-to-point calls on sparse matrices.

use std::ffi::{c_char, c_void};
use std::ptr::null;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::c_api::*;
use crate::error::to_c_message;
use crate::handle::Handle;
use crate::op::find_op;
use crate::operand::{Operand, extract_place, extract_sizes, get_dtype_name};
use crate::request::{AttachPermit, Request};

/// The result of `SparseCall.describe_inputs`.
#[derive(FromPyObject)]
struct SparseInputs<'py> {
    format: hetu_sparse_format,
    /// Whether the op `prod` is the matrix product, and not the element-wise one.
    is_prod_matmul: bool,
    matrices: Vec<InputMatrix<'py>>,
}

/// A shape and three operands. `minor` is `None` for `HETU_ROWS`.
#[derive(FromPyObject)]
struct InputMatrix<'py> {
    shape: Bound<'py, PyAny>,
    major: Bound<'py, PyAny>,
    minor: Option<Bound<'py, PyAny>>,
    values: Bound<'py, PyAny>,
}

/// The context of a blocking call's callback.
struct BlockingContext {
    call: Py<PyAny>,
    format: hetu_sparse_format,
    error: Option<PyErr>,
}

/// The context of a request's callbacks.
struct RequestContext {
    call: Py<PyAny>,
    format: hetu_sparse_format,
    request: Py<Request>,
    permit: AttachPermit,
}

/// Runs or starts `call`, a `hetu_runtime._sparse.SparseCall`. If the arguments of a blocking call
/// are invalid, this rank still takes part, to report the error to the ranks that wait for it.
#[pyfunction]
pub fn run_sparse(
    handle: &Bound<Handle>,
    kind: hetu_kind,
    call: &Bound<PyAny>,
    op: &Bound<PyAny>,
    peer: i32,
    tag: i32,
    is_async: bool,
) -> PyResult<Option<Py<Request>>> {
    let py = call.py();
    // It owns the operands.
    let inputs = call.call_method0("describe_inputs");
    let place = extract_place(call)?;
    let validated = match &inputs {
        Ok(inputs) => inputs.extract().and_then(|inputs| validate_inputs(&inputs, op, place)),
        Err(error) => Err(PyErr::clone_ref(error, py)),
    };
    let ((format, op, matrices), error) = match validated {
        Ok(arguments) => (arguments, None),
        Err(error) if !is_async && error.is_instance_of::<PyException>(py) => {
            (Default::default(), Some(error))
        }
        Err(error) => return Err(error),
    };
    let refusal = error.as_ref().map(|error| to_c_message(error.value(py)));
    let mut context = BlockingContext { call: call.clone().unbind(), format, error };
    let arguments = hetu_sparse_call {
        kind,
        format,
        op,
        peer,
        inputs: matrices.as_ptr(),
        input_count: matrices.len(),
        allocate: Some(allocate_in_blocking_call),
        context: (&raw mut context).cast(),
        place,
        refusal: refusal.as_ref().map_or(null(), |refusal| refusal.as_ptr()),
    };
    if is_async {
        // SAFETY: `validate_inputs` checked the size of each array, and `inputs` owns them.
        return unsafe { start_request(handle, call, inputs?, arguments, tag) }.map(Some);
    }
    let handle = handle.get();
    // SAFETY: `validate_inputs` checked the size of each array, all that `arguments` points to
    // outlives the call, and the callback attaches before it accesses Python.
    let status = unsafe {
        handle.call_unchecked(py, |api, comm| (api.hetu_sparse_run_tagged)(comm, &arguments, tag))
    }?;
    context.error.map_or_else(|| handle.check_status(py, status), Err).map(|()| None)
}

/// # Safety
/// `arguments` has valid inputs, whose arrays `inputs` owns.
unsafe fn start_request(
    handle: &Bound<Handle>,
    call: &Bound<PyAny>,
    inputs: Bound<PyAny>,
    mut arguments: hetu_sparse_call,
    tag: i32,
) -> PyResult<Py<Request>> {
    let (py, comm) = (call.py(), handle.get().address() as *const hetu_comm);
    let request = Py::new(py, Request::new())?;
    let context = Box::into_raw(Box::new(RequestContext {
        call: call.clone().unbind(),
        format: arguments.format,
        request: request.clone_ref(py),
        permit: AttachPermit::new(py)?,
    }));
    arguments.allocate = Some(allocate_in_request);
    arguments.context = context.cast();
    let (handles, arrays) = (vec![handle.clone().unbind()], vec![inputs.unbind()]);
    // SAFETY: the request keeps the arrays alive, and the context stays valid until `finish_request`
    // frees it, or here if nothing has started. The callbacks attach before they access Python.
    unsafe {
        let start =
            |api: &FunctionTable, out: &mut _| (api.hetu_sparse_start)(comm, &arguments, tag, out);
        request
            .get()
            .start(py, handles, arrays, start)
            .inspect_err(|_| drop(Box::from_raw(context)))?;
        let add_callback = get_functions().hetu_request_add_callback;
        add_callback(request.get().get_address()?, Some(finish_request), context.cast());
    }
    Ok(request)
}

fn validate_inputs(
    inputs: &SparseInputs,
    op_name: &Bound<PyAny>,
    place: hetu_place,
) -> PyResult<(hetu_sparse_format, hetu_op, Vec<hetu_sparse>)> {
    let op = match find_op(op_name) {
        Some(HETU_PROD) if inputs.is_prod_matmul => HETU_SPARSE_MATMUL,
        Some(op @ (HETU_SUM | HETU_PROD)) => op,
        _ => {
            let message = format!("op is {op_name}, but sparse matrices support only sum and prod");
            return Err(PyValueError::new_err(message));
        }
    };
    let matrices = inputs.matrices.iter().map(|input| validate_matrix(input, inputs.format, place));
    Ok((inputs.format, op, matrices.collect::<PyResult<_>>()?))
}

fn validate_matrix(
    matrix: &InputMatrix,
    format: hetu_sparse_format,
    place: hetu_place,
) -> PyResult<hetu_sparse> {
    let major = Operand::from_python(&matrix.major)?;
    let minor = matrix.minor.as_ref().map(Operand::from_python).transpose()?;
    let values = Operand::from_python(&matrix.values)?;
    for array in [&major, &values].into_iter().chain(&minor) {
        array.check_place(place)?;
        array.check_numeric()?;
    }
    minor.map_or(Ok(()), |minor| major.check_same_dtype(&minor, "index arrays"))?;
    let Some(&[rows, columns]) = extract_sizes(&matrix.shape)?.as_deref() else {
        return Err(PyValueError::new_err(format!(
            "a sparse matrix has shape {}, but must have two dimensions of 0 to 2**63 - 1",
            matrix.shape
        )));
    };
    let description = hetu_sparse {
        rows,
        columns,
        count: if format == HETU_ROWS { major.count } else { values.count },
        dtype: values.dtype,
        index_dtype: major.dtype,
        canonical: 0,
        major: major.address,
        minor: minor.unwrap_or(major).address,
        values: values.address,
    };
    let actual = [major.count, minor.map_or(0, |minor| minor.count), values.count];
    let expected = get_array_shapes(&description, format)
        .map(|shape| shape.into_iter().fold(1, usize::saturating_mul));
    if actual != expected {
        return Err(PyValueError::new_err(format!(
            "a sparse matrix of shape {} with {} entries needs index and value arrays of \
             {expected:?} elements, not {actual:?}",
            matrix.shape, description.count
        )));
    }
    if format == HETU_ROWS {
        check_row_shapes(&major.get_shape()?, &values.get_shape()?, columns)?;
    }
    Ok(description)
}

/// Returns the shapes of the major index, minor index and value arrays.
fn get_array_shapes(matrix: &hetu_sparse, format: hetu_sparse_format) -> [Vec<usize>; 3] {
    let hetu_sparse { rows, columns, count, .. } = *matrix;
    match format {
        HETU_CSR => [vec![rows + 1], vec![count], vec![count]],
        HETU_CSC => [vec![columns + 1], vec![count], vec![count]],
        HETU_COO => [vec![count], vec![count], vec![count]],
        _ => [vec![count], vec![0], vec![count, columns]],
    }
}

/// Rejects values that have the expected size, but are not one row for each index, in order.
fn check_row_shapes(index_shape: &[usize], value_shape: &[usize], columns: usize) -> PyResult<()> {
    let [index_axes, value_axes, row_axes] = [index_shape, value_shape, &[columns]]
        .map(|shape| shape.iter().copied().filter(|&length| length != 1).collect::<Vec<_>>());
    let matches_indices = |leading_axes: &[usize]| {
        let is_flattened = leading_axes.len().min(index_axes.len()) <= 1;
        is_flattened || leading_axes == index_axes
    };
    if value_axes.contains(&0)
        || value_axes.len() <= 1
        || value_axes.strip_suffix(&row_axes[..]).is_some_and(matches_indices)
    {
        return Ok(());
    }
    Err(PyValueError::new_err(format!(
        "values has shape {value_shape:?}, but indices of shape {index_shape:?} into a table of \
         {columns} columns need {:?}",
        [index_shape, &[columns]].concat()
    )))
}

/// Calls `SparseCall.allocate_result`.
fn allocate_result(
    call: &Bound<PyAny>,
    format: hetu_sparse_format,
    result: &mut hetu_sparse,
) -> PyResult<()> {
    let [major, minor, values] =
        get_array_shapes(result, format).map(|shape| PyTuple::new(call.py(), shape));
    let arguments = (
        (result.rows, result.columns),
        (major?, minor?, values?),
        get_dtype_name(result.index_dtype),
        get_dtype_name(result.dtype),
        result.canonical != 0,
    );
    let addresses: [usize; 3] = call.call_method1("allocate_result", arguments)?.extract()?;
    [result.major, result.minor, result.values] = addresses.map(|address| address as _);
    Ok(())
}

/// # Safety
/// `context` points to a [`BlockingContext`] and `result` to a matrix, both not aliased.
unsafe extern "C" fn allocate_in_blocking_call(
    context: *mut c_void,
    result: *mut hetu_sparse,
) -> i32 {
    // SAFETY: `run_sparse` does not access its context during the call, nor the library `result`.
    let (context, result) = unsafe { (&mut *context.cast::<BlockingContext>(), &mut *result) };
    let allocate = |py: Python| allocate_result(context.call.bind(py), context.format, result);
    // SAFETY: this thread detached in `run_sparse`, so its thread state is valid. That holds also
    // during finalization, when `try_attach` would fail.
    let Err(error) = (unsafe { Python::attach_unchecked(allocate) }) else { return 0 };
    context.error = Some(error);
    1
}

/// # Safety
/// `context` points to a [`RequestContext`], and `result` to a matrix that is not aliased.
unsafe extern "C" fn allocate_in_request(context: *mut c_void, result: *mut hetu_sparse) -> i32 {
    // SAFETY: the context is freed only on completion, and the library does not access `result`.
    let (context, result) = unsafe { (&*context.cast::<RequestContext>(), &mut *result) };
    let outcome = context.permit.try_attach(|py| {
        allocate_result(context.call.bind(py), context.format, result)
            .map_err(|error| context.request.get().set_exception(error))
    });
    (outcome != Some(Ok(()))).into()
}

/// Calls `SparseCall.finish` before any wait for the request returns.
///
/// # Safety
/// `context` is the only pointer to a boxed [`RequestContext`].
unsafe extern "C" fn finish_request(context: *mut c_void, status: hetu_status, _: *const c_char) {
    // SAFETY: the callback runs once, after the last allocation.
    let context = unsafe { Box::from_raw(context.cast::<RequestContext>()) };
    context.permit.try_attach(move |py| {
        if let Err(error) = context.call.call_method1(py, "finish", (status == HETU_OK,)) {
            context.request.get().set_exception(error);
        }
    });
}
