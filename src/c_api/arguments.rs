//! Validates the C API's enums, devices and buffers, and converts them to Rust types.

use std::ffi::c_void;

use hetu_control::{OpDescriptor, OpType};
use hetu_core::Result;
use hetu_core::device::{Gpu, MemoryLocation, Stream};
use hetu_core::memory::{DType, Span};
use hetu_core::reduce::ReduceOp;

use super::types::*;
use crate::boundary::{decode_enum, to_usize};

#[inline(always)]
pub fn decode_dtype(dtype: hetu_dtype) -> Result<DType> {
    decode_enum(&DType::ALL, 0, dtype, "dtype")
}

#[inline(always)]
pub fn decode_op(op: hetu_op) -> Result<ReduceOp> {
    match op {
        HETU_SUM..=HETU_AVG => Ok(ReduceOp::ALL[op as usize]),
        HETU_BIT_AND => Ok(ReduceOp::BitAnd),
        HETU_BIT_OR => Ok(ReduceOp::BitOr),
        HETU_BIT_XOR => Ok(ReduceOp::BitXor),
        _ => Err(error!(Invalid, "unknown op {op}; 0 to 4 and 6 to 8 are valid")),
    }
}

#[inline(always)]
pub fn decode_kind(kind: hetu_kind) -> Result<OpType> {
    use OpType::*;
    decode_enum(
        &[AllReduce, Reduce, Broadcast, AllGather, ReduceScatter, Scatter, Gather, AllToAll],
        0,
        kind,
        "kind",
    )
}

/// Returns `None` for `HETU_HOST`.
#[inline]
pub fn decode_device(device: i32) -> Result<Option<Gpu>> {
    (device != HETU_HOST).then(|| Gpu::get(device)).transpose()
}

#[inline(always)]
pub fn create_descriptor(
    op_type: OpType,
    count: usize,
    dtype: hetu_dtype,
    op: hetu_op,
    root: i32,
) -> Result<OpDescriptor> {
    OpDescriptor::new(op_type, count, decode_dtype(dtype)?, decode_op(op)?, to_usize(root, "root")?)
}

/// A validated [`hetu_place`].
#[derive(Clone, Copy)]
pub struct ExecutionContext {
    pub location: MemoryLocation,
    pub stream: Option<Stream>,
}

impl ExecutionContext {
    /// # Safety
    /// `place.stream` is null, or a live stream on `place.device`.
    #[inline(always)]
    pub unsafe fn new(place: hetu_place) -> Result<Self> {
        let gpu = decode_device(place.device)?;
        // SAFETY: the stream is null or live on `gpu`.
        let stream = gpu.map(|gpu| unsafe { Stream::from_raw(gpu, place.stream as usize) });
        Ok(Self { location: gpu.map_or(MemoryLocation::Host, MemoryLocation::Gpu), stream })
    }

    pub fn require_stream(self) -> Result<Stream> {
        self.stream.ok_or_else(|| error!(Invalid, "`place` must be a GPU, not HETU_HOST"))
    }

    /// # Safety
    /// `data` is null, or holds `count` elements at this location during `'a`.
    #[inline(always)]
    pub unsafe fn create_span<'a>(
        self,
        data: *const c_void,
        count: usize,
        dtype: DType,
    ) -> Result<Span<'a>> {
        // SAFETY: `data` is null, which is rejected, or holds `count` elements during `'a`.
        unsafe { Span::from_elements(self.location, data as usize, count, dtype.size()) }
    }
}

/// Returns the input and the output of `rank`, with the sizes that `descriptor` implies.
///
/// # Safety
/// Each of `buffers` is null, or holds that size at `location` during `'a`.
#[inline(always)]
pub unsafe fn create_rank_spans<'a>(
    location: MemoryLocation,
    descriptor: OpDescriptor,
    rank: usize,
    size: usize,
    buffers: [*const c_void; 2],
) -> Result<[Span<'a>; 2]> {
    let [input_blocks, output_blocks] = descriptor.get_block_counts(rank, size);
    // SAFETY: `data` is null, which is rejected, or holds `block_count` blocks during `'a`.
    let create_span = |data: *const c_void, block_count| unsafe {
        Span::from_elements(location, data as usize, block_count, descriptor.block_size())
    };
    Ok([create_span(buffers[0], input_blocks)?, create_span(buffers[1], output_blocks)?])
}
