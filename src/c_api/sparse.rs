//! Collectives and point-to-point calls on sparse matrices.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use ::hetu_comm::call_group::current;
use ::hetu_sparse::{
    Format, IndexType, Matrix, MatrixMetadata, SparseArgs, SparseCall, SparseCallKind,
    SparseDescriptor, SparseOp, ValueType,
};
use hetu_control::Direction::{Receive, Send};
use hetu_core::Result;
use hetu_core::device::MemoryLocation;

use super::arguments::{ExecutionContext, decode_dtype, decode_kind};
use super::communicators::{get_communicator, hetu_comm};
use super::requests::{export_request, hetu_request};
use super::sparse_types::*;
use super::status::catch_status;
use super::types::*;
use crate::boundary::{decode_enum, to_usize, try_mut, try_ref, try_slice};

/// Runs a sparse collective or point-to-point call. It returns when the results are complete, also
/// on a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_sparse_run(
    comm: *const hetu_comm,
    call: *const hetu_sparse_call,
) -> hetu_status {
    // SAFETY: the preconditions are the same.
    unsafe { hetu_sparse_run_tagged(comm, call, 0) }
}

/// `hetu_sparse_run` with the `tag` of a point-to-point call, which must not be negative.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_sparse_run_tagged(
    comm: *const hetu_comm,
    call: *const hetu_sparse_call,
    tag: i32,
) -> hetu_status {
    // SAFETY: `comm` and `call` are null or live, and all that `call` refers to outlives this call.
    catch_status(|| unsafe {
        let comm = get_communicator(comm)?;
        decode_call(try_ref(call, "call")?, tag)?.run(comm)
    })
}

/// Starts `hetu_sparse_run_tagged` as a request. `call` is copied, but its input arrays and `context`
/// must stay valid until the request has completed. If the arguments are invalid, nothing starts.
///
/// Any thread may call `allocate`. On a GPU, no queued work may use the memory that it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_sparse_start(
    comm: *const hetu_comm,
    call: *const hetu_sparse_call,
    tag: i32,
    out: *mut *mut hetu_request,
) -> hetu_status {
    // SAFETY: `comm`, `call` and `out` are null or live. The input arrays and the context outlive
    // the request.
    catch_status(|| unsafe {
        let (comm, out) = (get_communicator(comm)?, try_mut(out, "out")?);
        *out = export_request(decode_call(try_ref(call, "call")?, tag)?.start(comm)?);
        Ok(())
    })
}

/// Most argument errors are stored instead of returned, so that the other ranks can learn of them.
///
/// # Safety
/// The stream of `call` is null or live. See also [`decode_args`].
unsafe fn decode_call(call: &hetu_sparse_call, tag: i32) -> Result<SparseCall> {
    // SAFETY: the stream is null or live.
    let context = unsafe { ExecutionContext::new(call.place) };
    if let Ok(ExecutionContext { stream: Some(stream), .. }) = context {
        ensure!(
            !stream.is_capturing()?,
            "a sparse call cannot be captured in a CUDA graph, as its sizes depend on the data"
        );
    }
    // SAFETY: the caller meets the preconditions.
    let args = context.clone().and_then(|context| unsafe { decode_args(call, context) });
    let peer = to_usize(call.peer, "peer");
    let directions: &[_] = match call.kind {
        HETU_SPARSE_SEND => &[Send],
        HETU_SPARSE_RECV => &[Receive],
        HETU_SPARSE_SEND_RECV => &[Send, Receive],
        _ => {
            let descriptor = decode_kind(call.kind).and_then(|op_type| {
                Ok(SparseDescriptor::new(op_type, decode_sparse_op(call.op)?, peer?))
            });
            let stream = context.ok().and_then(|context| context.stream);
            return Ok(SparseCall { kind: SparseCallKind::Collective(descriptor), stream, args });
        }
    };
    let kind =
        SparseCallKind::Messages { directions, peer: peer?, tag: to_usize(tag, "tag")? as u32 };
    Ok(SparseCall { kind, stream: context?.stream, args })
}

fn decode_sparse_op(op: hetu_op) -> Result<SparseOp> {
    match op {
        HETU_SUM => Ok(SparseOp::Sum),
        HETU_PROD => Ok(SparseOp::Prod),
        HETU_SPARSE_MATMUL => Ok(SparseOp::Matmul),
        _ => Err(error!(
            Invalid,
            "op {op} is not defined for sparse matrices; HETU_SUM, HETU_PROD and \
             HETU_SPARSE_MATMUL are valid"
        )),
    }
}

/// # Safety
/// `call.refusal` is null or a C string, and `call.inputs` has `input_count` entries. Their arrays,
/// which have the sizes that their fields imply, and `call.context` outlive the result. See also
/// [`allocate_result`].
unsafe fn decode_args(
    call: &hetu_sparse_call,
    context: ExecutionContext,
) -> Result<SparseArgs<'static>> {
    if !call.refusal.is_null() {
        // SAFETY: a non-null `refusal` is a C string.
        let refusal = unsafe { CStr::from_ptr(call.refusal) };
        return Err(error!(Invalid, "{}", refusal.to_string_lossy()));
    }
    ensure!(!current::is_group_open(), "a sparse call cannot be part of a call group");
    let format = decode_enum(&Format::ALL, 0, call.format, "format")?;
    let decode_matrix = |matrix: &hetu_sparse| {
        let metadata = MatrixMetadata {
            format,
            value_type: ValueType::from_dtype(decode_dtype(matrix.dtype)?)?,
            index_type: IndexType::from_dtype(decode_dtype(matrix.index_dtype)?)?,
            shape: [matrix.rows, matrix.columns],
            entry_count: matrix.count,
            is_canonical: false,
        };
        // SAFETY: the arrays have the sizes that `metadata` implies while the call uses them.
        unsafe { Matrix::new(metadata, context.location, get_addresses(matrix)) }
    };
    // SAFETY: `call.inputs` is null or has `input_count` entries.
    let matrices = unsafe { try_slice(call.inputs, call.input_count, "inputs") }?;
    let inputs = matrices.iter().map(decode_matrix).collect::<Result<_>>()?;
    let (callback, callback_context) = (call.allocate, call.context as usize);
    // SAFETY: the callback accepts its context, and allocates at the call's location.
    let allocate = Box::new(move |metadata| unsafe {
        allocate_result(callback, callback_context as _, metadata, context.location)
    });
    Ok(SparseArgs { format, inputs, allocate, stream: context.stream })
}

/// # Safety
/// `allocate` accepts `context`, and returns arrays at `location` that outlive the call.
unsafe fn allocate_result(
    allocate: hetu_sparse_allocate,
    context: *mut c_void,
    metadata: MatrixMetadata,
    location: MemoryLocation,
) -> Result<Matrix<'static>> {
    let allocate = allocate.ok_or_else(|| error!(Invalid, "`allocate` is null"))?;
    let mut result = hetu_sparse {
        rows: metadata.shape[0],
        columns: metadata.shape[1],
        count: metadata.entry_count,
        dtype: metadata.value_type.dtype() as hetu_dtype,
        index_dtype: metadata.index_type.dtype() as hetu_dtype,
        canonical: metadata.is_canonical.into(),
        major: null_mut(),
        minor: null_mut(),
        values: null_mut(),
    };
    // SAFETY: the callback gets its own context and a writable result.
    let status = unsafe { allocate(context, &mut result) };
    if status != 0 {
        let entry_count = metadata.entry_count;
        return Err(error!(
            OutOfMemory,
            "the `allocate` callback returned {status} for {metadata} with {entry_count} entries"
        ));
    }
    // SAFETY: the callback has allocated arrays of the sizes that `metadata` implies.
    unsafe { Matrix::new(metadata, location, get_addresses(&result)) }
}

fn get_addresses(matrix: &hetu_sparse) -> [usize; 3] {
    [matrix.major, matrix.minor, matrix.values].map(|pointer| pointer as usize)
}
