//! The collectives that take a list of arrays or of counts.

use std::ffi::c_void;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::c_api::*;
use crate::call_group::submit_call;
use crate::handle::Handle;
use crate::op::parse_op;
use crate::operand::{Operand, extract_sizes};

/// All-reduces each of `inputs` into the same index of `outputs`, as one operation for each dtype.
#[pyfunction]
pub fn run_all_reduce_list(
    handle: &Bound<Handle>,
    inputs: Vec<Bound<PyAny>>,
    outputs: Vec<Bound<PyAny>>,
    op: &Bound<PyAny>,
) -> PyResult<()> {
    if inputs.len() != outputs.len() {
        return Err(PyValueError::new_err(format!(
            "in_array is a list of {0} arrays, so out_array must be a list of {0}, not {1}",
            inputs.len(),
            outputs.len()
        )));
    }
    let inputs: Vec<_> = inputs.iter().map(Operand::from_python).collect::<PyResult<_>>()?;
    let outputs: Vec<_> = outputs.iter().map(Operand::from_python).collect::<PyResult<_>>()?;
    let mut lists: Vec<ArrayList> = Vec::new();
    for (index, (input, output)) in inputs.iter().zip(&outputs).enumerate() {
        input.check_numeric()?;
        input.check_compatible(output)?;
        input.check_place(inputs[0].place)?;
        if input.count != output.count {
            return Err(PyValueError::new_err(format!(
                "in_array[{index}] and out_array[{index}] must have one size, but have {} and {} \
                 elements",
                input.count, output.count
            )));
        }
        let position = lists.iter().position(|list| list.dtype == input.dtype);
        let position = position.unwrap_or_else(|| {
            lists.push(ArrayList { dtype: input.dtype, ..ArrayList::default() });
            lists.len() - 1
        });
        let list = &mut lists[position];
        list.inputs.push(input.address);
        list.outputs.push(output.address);
        list.counts.push(input.count);
    }
    if lists.is_empty() {
        lists.push(ArrayList { dtype: HETU_FLOAT32, ..ArrayList::default() });
    }
    let (op, place) = (parse_op(op)?, inputs.first().map_or(HOST_PLACE, |first| first.place));
    // SAFETY: each list describes operands that stay allocated, and `submit_call` passes a live
    // communicator.
    let submit_list = |api: &FunctionTable, comm, list: &ArrayList| unsafe {
        let (inputs, outputs, counts) = (list.inputs.as_ptr(), list.outputs.as_ptr(), &list.counts);
        let all_reduce_list = api.hetu_all_reduce_list;
        all_reduce_list(comm, inputs, outputs, counts.as_ptr(), counts.len(), list.dtype, op, place)
    };
    // SAFETY: as above.
    lists.iter().try_for_each(|list| unsafe {
        submit_call(handle, |api, comm| submit_list(api, comm, list))
    })
}

/// The arguments of `hetu_all_reduce_list` for the arrays of one dtype.
#[derive(Default)]
struct ArrayList {
    dtype: hetu_dtype,
    inputs: Vec<*const c_void>,
    outputs: Vec<*mut c_void>,
    counts: Vec<usize>,
}

#[pyfunction]
pub fn run_all_to_all_uneven(
    handle: &Bound<Handle>,
    input: &Bound<PyAny>,
    output: &Bound<PyAny>,
    in_counts: &Bound<PyAny>,
    out_counts: &Bound<PyAny>,
) -> PyResult<()> {
    let (input, output) = (Operand::from_python(input)?, Operand::from_python(output)?);
    submit_all_to_all_uneven(handle, &input, &output, in_counts, out_counts)
}

pub fn submit_all_to_all_uneven(
    handle: &Bound<Handle>,
    input: &Operand,
    output: &Operand,
    in_counts: &Bound<PyAny>,
    out_counts: &Bound<PyAny>,
) -> PyResult<()> {
    let size = handle.get().size;
    let extract_counts = |counts: &Bound<PyAny>, operand: &Operand, prefix: &str| {
        let is_partition = |counts: &Vec<usize>| {
            let total = counts.iter().fold(0, |total, count| count.saturating_add(total));
            counts.len() == size && total == operand.get_element_count()
        };
        let scale_counts =
            |counts: Vec<usize>| Vec::from_iter(counts.iter().map(|&n| operand.scale_count(n)));
        extract_sizes(counts)?.filter(is_partition).map(scale_counts).ok_or_else(|| {
            PyValueError::new_err(format!(
                "{prefix}_counts {counts} does not split the {} elements of {prefix}_array over \
                 {size} ranks",
                operand.get_element_count()
            ))
        })
    };
    let send_counts = extract_counts(in_counts, input, "in")?;
    let recv_counts = extract_counts(out_counts, output, "out")?;
    input.check_compatible(output)?;
    // SAFETY: each list has a count for every rank, and its sum is the size of its operand.
    unsafe {
        submit_call(handle, |api, comm| {
            (api.hetu_all_to_all_uneven)(
                comm,
                input.address,
                send_counts.as_ptr(),
                output.address,
                recv_counts.as_ptr(),
                input.dtype,
                input.place,
            )
        })
    }
}
