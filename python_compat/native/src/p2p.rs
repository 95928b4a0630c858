//! Point-to-point calls on dense arrays.
//!
//! The `try_numpy_*` functions are the fast path. They return false, having done nothing, unless
//! the arrays are plain, contiguous numpy arrays and no call group is open.

use std::ptr::null_mut;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::c_api::HETU_ANY_SOURCE;
use crate::call_group::{get_group_request, is_group_open, submit_call};
use crate::handle::Handle;
use crate::numpy::NumpyBuffer;
use crate::operand::Operand;

#[pyfunction]
pub fn run_send(handle: &Bound<Handle>, input: &Bound<PyAny>, peer: i32, tag: i32) -> PyResult<()> {
    send_operand(handle, &Operand::from_python(input)?, peer, tag)
}

#[pyfunction]
pub fn run_recv(
    handle: &Bound<Handle>,
    output: &Bound<PyAny>,
    peer: i32,
    tag: i32,
) -> PyResult<()> {
    receive_operand(handle, &Operand::from_python(output)?, peer, tag)
}

/// Returns the sender's rank, or `None` in an asynchronous group, whose request gets it.
#[pyfunction]
pub fn run_recv_any_source(
    handle: &Bound<Handle>,
    output: &Bound<PyAny>,
    tag: i32,
) -> PyResult<Option<i32>> {
    let Operand { address, count, dtype, place, .. } = Operand::from_python(output)?;
    // SAFETY: the operand's source keeps `count` writable elements allocated at `address`, and
    // `source` belongs to the request, or to a call that blocks.
    let receive = |source: *mut i32| unsafe {
        submit_call(handle, |api, comm| {
            (api.hetu_recv_tagged)(comm, address, count, dtype, HETU_ANY_SOURCE, tag, source, place)
        })
    };
    match get_group_request(handle.py()) {
        Some(request) => request.get().add_any_source_receive(receive).map(|()| None),
        None if is_group_open() => Err(PyValueError::new_err(
            "a receive with peer=None cannot return its source from a group() block; \
             use group(async_op=True)",
        )),
        None => {
            let mut source = 0;
            receive(&raw mut source).map(|()| Some(source))
        }
    }
}

#[pyfunction]
pub fn try_numpy_send(
    handle: &Bound<Handle>,
    array: &Bound<PyAny>,
    peer: i32,
    tag: i32,
) -> PyResult<bool> {
    let Some(input) = get_fast_path_buffer(array, false) else { return Ok(false) };
    send_operand(handle, &input.operand, peer, tag).map(|()| true)
}

#[pyfunction]
pub fn try_numpy_recv(
    handle: &Bound<Handle>,
    array: &Bound<PyAny>,
    peer: i32,
    tag: i32,
) -> PyResult<bool> {
    let Some(output) = get_fast_path_buffer(array, true) else { return Ok(false) };
    receive_operand(handle, &output.operand, peer, tag).map(|()| true)
}

/// Also returns false if the dtypes differ, since `hetu_send_recv` takes only one.
#[pyfunction]
pub fn try_numpy_send_recv(
    handle: &Bound<Handle>,
    in_array: &Bound<PyAny>,
    out_array: &Bound<PyAny>,
    peer: i32,
) -> PyResult<bool> {
    let Some(input) = get_fast_path_buffer(in_array, false) else { return Ok(false) };
    let Some(output) = get_fast_path_buffer(out_array, true) else { return Ok(false) };
    let Operand { address: input, count: input_count, dtype, place, .. } = input.operand;
    if output.operand.dtype != dtype {
        return Ok(false);
    }
    let Operand { address: output, count: output_count, .. } = output.operand;
    // SAFETY: both buffers stay exported until this function returns.
    unsafe {
        submit_call(handle, |api, comm| {
            let send_recv = api.hetu_send_recv;
            send_recv(comm, input, input_count, peer, output, output_count, peer, dtype, place)
        })
    }?;
    Ok(true)
}

#[inline(always)]
fn get_fast_path_buffer<'a, 'py>(
    array: &'a Bound<'py, PyAny>,
    is_output: bool,
) -> Option<NumpyBuffer<'a, 'py>> {
    if is_group_open() { None } else { NumpyBuffer::new_contiguous(array, is_output) }
}

#[inline(always)]
fn send_operand(handle: &Bound<Handle>, input: &Operand, peer: i32, tag: i32) -> PyResult<()> {
    let Operand { address, count, dtype, place, .. } = *input;
    // SAFETY: the operand's source keeps `count` elements allocated at `address`.
    unsafe {
        submit_call(handle, |api, comm| {
            (api.hetu_send_tagged)(comm, address, count, dtype, peer, tag, place)
        })
    }
}

#[inline(always)]
fn receive_operand(handle: &Bound<Handle>, output: &Operand, peer: i32, tag: i32) -> PyResult<()> {
    if peer == HETU_ANY_SOURCE {
        return Err(PyValueError::new_err(format!("`peer` is negative: {peer}")));
    }
    let Operand { address, count, dtype, place, .. } = *output;
    // SAFETY: the operand's source keeps `count` writable elements allocated at `address`.
    unsafe {
        submit_call(handle, |api, comm| {
            (api.hetu_recv_tagged)(comm, address, count, dtype, peer, tag, null_mut(), place)
        })
    }
}
