//! Validates and runs collectives on dense arrays.

use std::ptr::null_mut;

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::c_api::*;
use crate::call_group::{is_group_open, submit_call};
use crate::error::check_status;
use crate::handle::Handle;
use crate::numpy::{NumpyBuffer, is_plain_array};
use crate::op::parse_op;
use crate::operand::Operand;
use crate::request::{Request, has_started_requests, start_call};
use crate::tensor::{CudaPlace, PlainTensor};

/// How a collective uses this rank's arrays, as `hetu_get_buffer_usage` reports it.
#[pyclass(frozen, get_all)]
pub struct BufferUsage {
    has_input: bool,
    has_output: bool,
    /// False for the root of a broadcast, whose output is its input and may be read-only.
    writes_output: bool,
    splits_input: bool,
    joins_output: bool,
    is_reduction: bool,
}

#[pyfunction]
#[inline(always)]
pub fn get_buffer_usage(
    py: Python,
    handle: &Handle,
    kind: hetu_kind,
    root: i32,
) -> PyResult<BufferUsage> {
    let (mut usage, is_root) = (hetu_buffer_usage::default(), handle.rank == root);
    // SAFETY: the output is a local.
    check_status(py, unsafe {
        (get_functions().hetu_get_buffer_usage)(kind, is_root.into(), &mut usage)
    })?;
    Ok(BufferUsage {
        has_input: usage.has_input != 0,
        has_output: usage.has_output != 0,
        writes_output: usage.has_output != 0 && !(kind == HETU_BROADCAST && is_root),
        splits_input: usage.splits_input != 0,
        joins_output: usage.joins_output != 0,
        is_reduction: usage.is_reduction != 0,
    })
}

/// The arguments of a collective other than its arrays.
struct CollectiveArgs<'a, 'py> {
    handle: &'a Bound<'py, Handle>,
    kind: hetu_kind,
    op: &'a Bound<'py, PyAny>,
    root: i32,
    /// The elements in a block. Without it, a call that has blocks indexes them by rank.
    count: Option<isize>,
    usage: BufferUsage,
}

impl CollectiveArgs<'_, '_> {
    #[inline(always)]
    fn run(&self, input: Option<&Operand>, output: Option<&Operand>) -> PyResult<()> {
        let call = self.validate(input, output)?;
        // SAFETY: each buffer of `call` is a prefix of its operand, whose source keeps it allocated.
        unsafe { submit_call(self.handle, |api, comm| (api.hetu_collective)(comm, &call)) }
    }

    /// Checks what the C API cannot see: each array's own dtype, device, shape and size.
    #[inline(always)]
    fn validate(&self, input: Option<&Operand>, output: Option<&Operand>) -> PyResult<hetu_call> {
        let Self { kind, root, .. } = *self;
        let size = self.handle.get().size;
        match (kind, input, output) {
            _ if self.count.is_some() => {}
            (HETU_SCATTER, Some(input), _) => check_first_dimension(input, "in_array", size)?,
            (HETU_GATHER | HETU_ALL_TO_ALL, _, Some(output)) => {
                check_first_dimension(output, "out_array", size)?
            }
            _ => {}
        }
        let first = input.or(output).expect("every rank has an input or an output");
        output.map_or(Ok(()), |output| first.check_compatible(output))?;
        let mut counts = [input, output].map(|operand| operand.map_or(0, |operand| operand.count));
        if matches!(kind, HETU_ALL_GATHER | HETU_REDUCE_SCATTER) {
            let available =
                [input, output].map(|operand| operand.map_or(0, Operand::get_element_count));
            counts = self.get_used_counts(available)?.map(|count| first.scale_count(count));
        }
        let op = match self.usage.is_reduction {
            true => first.check_numeric().and_then(|()| parse_op(self.op))?,
            false => HETU_SUM,
        };
        Ok(hetu_call {
            kind,
            dtype: first.dtype,
            op,
            root,
            input: input.map_or(null_mut(), |input| input.address),
            input_count: counts[0],
            output: output.map_or(null_mut(), |output| output.address),
            output_count: counts[1],
            place: first.place,
        })
    }

    /// Returns how many leading elements of the input and of the output `count` covers.
    #[inline(always)]
    fn get_used_counts(&self, available: [usize; 2]) -> PyResult<[usize; 2]> {
        let Some(count) = self.count else {
            return Err(PyTypeError::new_err("count must be an integer, not None"));
        };
        let Ok(count) = usize::try_from(count) else {
            return Err(PyValueError::new_err(format!("count {count} needs to be at least 0")));
        };
        let total_count = count.saturating_mul(self.handle.get().size);
        let required = [self.usage.splits_input, self.usage.joins_output]
            .map(|has_all_blocks| if has_all_blocks { total_count } else { count });
        if required[0] > available[0] || required[1] > available[1] {
            return Err(PyValueError::new_err(format!(
                "count {count} needs at least {} elements in in_array and {} in out_array, but \
                 they have {} and {}",
                required[0], required[1], available[0], available[1]
            )));
        }
        Ok(required)
    }

    /// Passes the buffers that this rank uses to `body`. Returns `None` if an array needs the general
    /// path.
    #[inline(always)]
    fn with_numpy_buffers<T>(
        &self,
        in_array: &Bound<PyAny>,
        out_array: &Bound<PyAny>,
        body: impl FnOnce(Option<&NumpyBuffer>, Option<&NumpyBuffer>) -> Option<T>,
    ) -> Option<T> {
        let BufferUsage { has_input, has_output, writes_output, .. } = self.usage;
        let (input_buffer, output_buffer);
        // An unused argument can still make the call sparse.
        let is_dense = |array: &Bound<PyAny>| array.is_none() || is_plain_array(array);
        let output = if has_output {
            output_buffer = NumpyBuffer::new(out_array, writes_output);
            output_buffer.as_ref()
        } else {
            None
        };
        let input = if !has_input {
            None
        } else if has_output && in_array.is(out_array) {
            output
        } else {
            input_buffer = NumpyBuffer::new(in_array, false);
            input_buffer.as_ref()
        };
        if (input.is_some(), output.is_some()) != (has_input, has_output)
            || !(is_dense(in_array) && is_dense(out_array))
        {
            return None;
        }
        body(input, output)
    }

    /// [`Self::with_numpy_buffers`] for plain tensors on `cuda`, or else the CPU.
    #[inline(never)]
    fn with_tensors<T>(
        &self,
        in_array: &Bound<PyAny>,
        out_array: &Bound<PyAny>,
        cuda: Option<CudaPlace>,
        body: impl FnOnce(Option<&PlainTensor>, Option<&PlainTensor>) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let (has_input, has_output) = (self.usage.has_input, self.usage.has_output);
        let is_in_place = in_array.is(out_array);
        let output = PlainTensor::new(out_array, cuda)?;
        let other_input = if is_in_place { None } else { PlainTensor::new(in_array, cuda)? };
        let input = if is_in_place { output.as_ref() } else { other_input.as_ref() };
        // An unused argument can still make the call sparse.
        if (input.is_none() && (has_input || !in_array.is_none()))
            || (output.is_none() && (has_output || !out_array.is_none()))
        {
            return Ok(None);
        }
        body(input.filter(|_| has_input), output.as_ref().filter(|_| has_output)).map(Some)
    }

    /// Returns false, having done nothing, if an array needs the general path.
    fn try_run(&self, in_array: &Bound<PyAny>, out_array: &Bound<PyAny>) -> PyResult<bool> {
        let result = self.with_numpy_buffers(in_array, out_array, |input, output| {
            if [input, output].into_iter().flatten().any(|buffer| !buffer.is_contiguous) {
                return (!has_started_requests()).then(|| self.run_staged(input, output));
            }
            let [input, output] = [input, output].map(|buffer| Some(&buffer?.operand));
            Some(self.run(input, output).map(|()| true))
        });
        result.unwrap_or_else(|| self.try_run_on_tensors(in_array, out_array, None))
    }

    fn try_run_on_tensors(
        &self,
        in_array: &Bound<PyAny>,
        out_array: &Bound<PyAny>,
        cuda: Option<CudaPlace>,
    ) -> PyResult<bool> {
        let result = self.with_tensors(in_array, out_array, cuda, |input, output| {
            self.run(input.map(|it| &it.operand), output.map(|it| &it.operand))
        });
        Ok(result?.is_some())
    }

    /// `buffers` are the input and the output, each with the object that keeps it allocated.
    fn start(&self, buffers: [Option<(&Operand, &Bound<PyAny>)>; 2]) -> PyResult<Request> {
        let [input, output] = buffers.map(|buffer| Some(buffer?.0));
        let call = self.validate(input, output)?;
        let arrays = buffers.into_iter().flatten().map(|(_, owner)| owner.clone().unbind());
        // SAFETY: each buffer of `call` is a prefix of an array that the request keeps alive.
        unsafe {
            start_call(self.handle, arrays.collect(), |api, comm| {
                (api.hetu_collective)(comm, &call)
            })
        }
    }

    /// Runs the collective on contiguous copies of the strided arrays.
    #[cold]
    fn run_staged(
        &self,
        input: Option<&NumpyBuffer>,
        output: Option<&NumpyBuffer>,
    ) -> PyResult<bool> {
        let py = self.handle.py();
        let unused = py.None().into_bound(py);
        let out_array = output.map_or(Ok(unused.clone()), NumpyBuffer::to_contiguous)?;
        let in_array = match (input, output) {
            (Some(input), Some(output)) if std::ptr::eq(input, output) => out_array.clone(),
            _ => input.map_or(Ok(unused), NumpyBuffer::to_contiguous)?,
        };
        let has_run = self.try_run(&in_array, &out_array)?;
        if let Some(output) = output.filter(|output| !output.is_contiguous)
            && has_run
            && self.usage.writes_output
        {
            output.operand.source.set_item(py.Ellipsis(), out_array)?;
        }
        Ok(has_run)
    }
}

/// The fast path. Returns false, having done nothing, unless the arrays are plain numpy arrays or
/// CPU tensors, and no call group is open.
#[pyfunction]
#[pyo3(signature = (handle, kind, in_array, out_array, op, root, count, /))]
pub fn try_run_collective<'py>(
    handle: &Bound<'py, Handle>,
    kind: hetu_kind,
    in_array: &Bound<PyAny>,
    out_array: &Bound<PyAny>,
    op: &Bound<'py, PyAny>,
    root: i32,
    count: Option<isize>,
) -> PyResult<bool> {
    if is_group_open() {
        return Ok(false);
    }
    let usage = get_buffer_usage(handle.py(), handle.get(), kind, root)?;
    CollectiveArgs { handle, kind, op, root, count, usage }.try_run(in_array, out_array)
}

/// The fast path for plain CUDA tensors, in the tuple `(in_array, out_array)`. As after any PyTorch
/// operation on the stream of `place`, the caller must not let another stream reuse their memory.
#[pyfunction]
#[pyo3(signature = (handle, kind, arrays, op, root, count, place, /))]
pub fn try_queue_cuda_collective<'py>(
    handle: &Bound<'py, Handle>,
    kind: hetu_kind,
    arrays: (Bound<PyAny>, Bound<PyAny>),
    op: &Bound<'py, PyAny>,
    root: i32,
    count: Option<isize>,
    place: (i32, i32, usize),
) -> PyResult<bool> {
    if is_group_open() {
        return Ok(false);
    }
    let usage = get_buffer_usage(handle.py(), handle.get(), kind, root)?;
    let args = CollectiveArgs { handle, kind, op, root, count, usage };
    args.try_run_on_tensors(&arrays.0, &arrays.1, Some(place.into()))
}

/// The fast path of `async_op=True`. Returns `None`, having done nothing, unless the arrays are
/// plain, contiguous numpy arrays or CPU tensors, and no call group is open.
#[pyfunction]
#[pyo3(signature = (handle, kind, in_array, out_array, op, root, count, /))]
pub fn try_start_collective<'py>(
    handle: &Bound<'py, Handle>,
    kind: hetu_kind,
    in_array: &Bound<PyAny>,
    out_array: &Bound<PyAny>,
    op: &Bound<'py, PyAny>,
    root: i32,
    count: Option<isize>,
) -> PyResult<Option<Request>> {
    if is_group_open() {
        return Ok(None);
    }
    let usage = get_buffer_usage(handle.py(), handle.get(), kind, root)?;
    let args = CollectiveArgs { handle, kind, op, root, count, usage };
    let request = args.with_numpy_buffers(in_array, out_array, |input, output| {
        let is_contiguous = [input, output].into_iter().flatten().all(|it| it.is_contiguous);
        let buffers = [input, output].map(|it| Some((&it?.operand, it?.operand.source)));
        is_contiguous.then(|| args.start(buffers))
    });
    match request {
        Some(request) => request.map(Some),
        None => args.with_tensors(in_array, out_array, None, |input, output| {
            args.start([input, output].map(|it| Some((&it?.operand, &it?.storage))))
        }),
    }
}

/// `input` and `output` are `None` where [`get_buffer_usage`] reports that this rank has none.
#[pyfunction]
#[pyo3(signature = (handle, kind, input, output, op, root, count, /))]
pub fn run_collective<'py>(
    handle: &Bound<'py, Handle>,
    kind: hetu_kind,
    input: Option<&Bound<PyAny>>,
    output: Option<&Bound<PyAny>>,
    op: &Bound<'py, PyAny>,
    root: i32,
    count: Option<isize>,
) -> PyResult<()> {
    let usage = get_buffer_usage(handle.py(), handle.get(), kind, root)?;
    let input = input.map(Operand::from_python).transpose()?;
    let output = match (input, output) {
        (Some(input), Some(output)) if input.source.is(output) => Some(input),
        _ => output.map(Operand::from_python).transpose()?,
    };
    CollectiveArgs { handle, kind, op, root, count, usage }.run(input.as_ref(), output.as_ref())
}

#[pyfunction]
pub fn run_barrier(handle: &Bound<Handle>) -> PyResult<()> {
    // SAFETY: `submit_call` passes a live communicator.
    unsafe { submit_call(handle, |api, comm| (api.hetu_barrier)(comm)) }
}

/// `cupyx.distributed` indexes some arrays by rank, and raises `RuntimeError` for another shape.
#[inline(always)]
fn check_first_dimension(operand: &Operand, name: &str, size: usize) -> PyResult<()> {
    if operand.first_dimension == Some(size) {
        return Ok(());
    }
    Err(PyRuntimeError::new_err(format!(
        "{name} has shape {:?}, but its first dimension must be the number of ranks, {size}",
        operand.get_shape()?
    )))
}
