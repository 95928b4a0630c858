//! The types and constants of `hetu.h`. The Python binding compiles this file too.
#![allow(non_camel_case_types)]

use std::ffi::c_void;

/// The result of a call. After any status but `HETU_OK`, `hetu_last_error` returns the message.
pub type hetu_status = i32;
pub const HETU_OK: hetu_status = 0;
/// An argument or setting is invalid. Nothing was written, and the communicator is still usable.
pub const HETU_INVALID: hetu_status = 1;
/// A library, device or route that the call needs is unavailable.
pub const HETU_UNAVAILABLE: hetu_status = 2;
pub const HETU_OUT_OF_MEMORY: hetu_status = 3;
/// The ranks made different calls.
pub const HETU_MISMATCH: hetu_status = 4;
/// Another rank crashed, exited or failed, or a rank aborted the communicator.
pub const HETU_PEER_FAILED: hetu_status = 5;
/// A wait exceeded the communicator's timeout.
pub const HETU_TIMED_OUT: hetu_status = 6;
/// `hetu_comm_interrupt` or the callback of `hetu_set_interrupt_check` ended a wait.
pub const HETU_INTERRUPTED: hetu_status = 7;
/// The operating system, CUDA, NCCL or MPI reported a failure.
pub const HETU_SYSTEM: hetu_status = 8;

pub type hetu_dtype = i32;
pub const HETU_INT8: hetu_dtype = 0;
pub const HETU_UINT8: hetu_dtype = 1;
pub const HETU_INT16: hetu_dtype = 2;
pub const HETU_UINT16: hetu_dtype = 3;
pub const HETU_INT32: hetu_dtype = 4;
pub const HETU_UINT32: hetu_dtype = 5;
pub const HETU_INT64: hetu_dtype = 6;
pub const HETU_UINT64: hetu_dtype = 7;
pub const HETU_FLOAT16: hetu_dtype = 8;
pub const HETU_BFLOAT16: hetu_dtype = 9;
pub const HETU_FLOAT32: hetu_dtype = 10;
pub const HETU_FLOAT64: hetu_dtype = 11;
pub const HETU_COMPLEX64: hetu_dtype = 12;
pub const HETU_COMPLEX128: hetu_dtype = 13;
/// One byte. Its sum and maximum are the logical or, and its product and minimum the logical and.
pub const HETU_BOOL: hetu_dtype = 14;
/// It has no infinity, so a result beyond 464 in magnitude is NaN.
pub const HETU_FLOAT8_E4M3: hetu_dtype = 15;
pub const HETU_FLOAT8_E5M2: hetu_dtype = 16;

/// A reduction operator.
pub type hetu_op = i32;
pub const HETU_SUM: hetu_op = 0;
pub const HETU_PROD: hetu_op = 1;
pub const HETU_MAX: hetu_op = 2;
pub const HETU_MIN: hetu_op = 3;
/// The sum divided by the number of ranks. Integers are rounded toward zero.
pub const HETU_AVG: hetu_op = 4;
/// The bitwise ops take integers, and are the logical ops for `HETU_BOOL`.
pub const HETU_BIT_AND: hetu_op = 6;
pub const HETU_BIT_OR: hetu_op = 7;
pub const HETU_BIT_XOR: hetu_op = 8;

/// The type of a collective.
pub type hetu_kind = i32;
pub const HETU_ALL_REDUCE: hetu_kind = 0;
pub const HETU_REDUCE: hetu_kind = 1;
pub const HETU_BROADCAST: hetu_kind = 2;
pub const HETU_ALL_GATHER: hetu_kind = 3;
pub const HETU_REDUCE_SCATTER: hetu_kind = 4;
pub const HETU_SCATTER: hetu_kind = 5;
pub const HETU_GATHER: hetu_kind = 6;
pub const HETU_ALL_TO_ALL: hetu_kind = 7;

/// The device index of host memory.
pub const HETU_HOST: i32 = -1;

/// The `peer` of a host receive that accepts a message from any other rank.
pub const HETU_ANY_SOURCE: i32 = -2;

/// The location of a call's buffers. On the host the call blocks; on a GPU it is queued on `stream`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct hetu_place {
    /// A GPU index, as `HETU_GPUS` defines them, or `HETU_HOST`.
    pub device: i32,
    /// A `cudaStream_t` on that GPU, or null for its default stream.
    pub stream: *mut c_void,
}

/// The arguments of `hetu_collective`. Each count is that of the whole buffer, and is validated.
#[repr(C)]
pub struct hetu_call {
    pub kind: hetu_kind,
    pub dtype: hetu_dtype,
    pub op: hetu_op,
    pub root: i32,
    pub input: *const c_void,
    pub input_count: usize,
    pub output: *mut c_void,
    pub output_count: usize,
    pub place: hetu_place,
}

/// How a collective uses one rank's buffers. Each field is 0 or 1.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct hetu_buffer_usage {
    pub has_input: i32,
    pub has_output: i32,
    /// Whether an input holds one block for each rank, and not a single block.
    pub splits_input: i32,
    /// Whether an output holds one block from each rank, and not a single block.
    pub joins_output: i32,
    /// Whether the collective applies a `hetu_op`.
    pub is_reduction: i32,
}

/// One GPU's buffers in a `hetu_multi_*` call.
#[repr(C)]
pub struct hetu_element {
    pub device: i32,
    pub source: *const c_void,
    pub destination: *mut c_void,
}

/// One array of `hetu_copy_strided`.
#[repr(C)]
pub struct hetu_strided {
    /// The first element.
    pub data: *mut c_void,
    /// In bytes, for each axis.
    pub strides: *const isize,
    /// A GPU index, or `HETU_HOST`.
    pub device: i32,
}

/// A non-empty strided array, and the contiguous staging buffer that a grouped call uses for it.
#[repr(C)]
pub struct hetu_view {
    pub buffer: *const c_void,
    /// The array's first element.
    pub data: *const c_void,
    pub element_size: usize,
    pub ndim: usize,
    pub shape: *const usize,
    /// In bytes.
    pub strides: *const isize,
    /// Copies the array to `buffer` if `to_buffer` is 1, and otherwise back, on the call's stream.
    /// It returns 0 on success, and must not make a communication call. If it is null the library
    /// copies the elements itself, as `hetu_group_end_async` requires.
    pub copy: Option<unsafe extern "C" fn(context: *mut c_void, to_buffer: i32) -> i32>,
    pub context: *mut c_void,
}
