//! Turns the arrays of one of Hetu's communication calls into contiguous spans.

use hetu_comm::call_group::current;
use hetu_core::Result;
use hetu_core::device::{MemoryLocation, Stream};
use hetu_core::memory::{Buffer, DType, Scratch, Span};
use hetu_ops::tensor::{View, copy_elements};

use super::arrays;
use super::types::{
    ArrayLayout, DLArray, DLStream, DLTypedArray, ELEMENT_SIZE, read_layout, select_stream,
    select_stream_at,
};
use crate::boundary::decode_enum;

/// Hetu's enums lack the 16-bit integers, so `typed_communicators` passes an array's own dtype as
/// this plus `DLTypedArray::dtype`.
pub const TYPED_DTYPE_OFFSET: i32 = 1 << 16;

/// Decodes the `dtype` argument of a library whose enum is `dtypes`.
#[inline(always)]
pub fn decode_dtype(dtypes: &[DType], code: i32) -> Result<DType> {
    match DLTypedArray::DTYPES.get(code.wrapping_sub(TYPED_DTYPE_OFFSET) as usize) {
        Some(&dtype) => Ok(dtype),
        None => decode_enum(dtypes, 0, code, "dtype"),
    }
}

pub struct Operands<'a> {
    pub input: Span<'a>,
    pub output: Span<'a>,
    pub dtype: DType,
    /// `None` if the arrays are on the host; the caller's stream is then idle.
    pub stream: Option<Stream>,
}

impl Operands<'_> {
    pub fn input_count(&self) -> usize {
        self.input.len() / self.dtype.size()
    }

    pub fn output_count(&self) -> usize {
        self.output.len() / self.dtype.size()
    }
}

/// Calls `body` with the arrays as spans. They go through staging buffers if one is strided, or if
/// one is on the host and the other on a GPU.
///
/// # Safety
/// As for [`ArrayLayout::to_view`] and [`select_stream`].
#[inline]
pub unsafe fn with_operands(
    [input, output]: [Option<*const DLArray>; 2],
    dtype: DType,
    stream: *const DLStream,
    body: impl FnOnce(Operands) -> Result<()>,
) -> Result<()> {
    if current::is_group_open() {
        [input, output]
            .into_iter()
            .flatten()
            .filter_map(arrays::find_owner)
            .for_each(current::retain_object);
    }
    let input_span = input.map_or(Some(Ok(Span::EMPTY)), |array| {
        // SAFETY: `input` is null or a live DLArray whose memory outlives the queued work.
        unsafe { try_contiguous_span(array, dtype) }
    });
    let output_span = if input == output {
        input_span.clone()
    } else {
        // SAFETY: `output` is null or a live DLArray whose memory outlives the queued work.
        output.map_or(Some(Ok(Span::EMPTY)), |array| unsafe { try_contiguous_span(array, dtype) })
    };
    if let (Some(input_span), Some(output_span)) = (input_span, output_span) {
        let (input_span, output_span) = (input_span?, output_span?);
        let location = if input.is_some() { input_span.location() } else { output_span.location() };
        if output.is_none() || output_span.location() == location {
            return body(Operands {
                input: input_span,
                output: output_span,
                dtype,
                // SAFETY: `stream` is null or a live DLStream.
                stream: unsafe { select_stream_at(location, stream) }?,
            });
        }
    }
    // SAFETY: the arrays and `stream` are null or live, as this function requires.
    unsafe { with_staging_buffers([input, output], dtype, stream, body) }
}

/// # Safety
/// As for [`with_operands`].
#[cold]
unsafe fn with_staging_buffers(
    [input, output]: [Option<*const DLArray>; 2],
    dtype: DType,
    stream: *const DLStream,
    body: impl FnOnce(Operands) -> Result<()>,
) -> Result<()> {
    let to_optional_view = |array: Option<_>, name| {
        // SAFETY: each array is null or a live DLArray whose memory outlives the queued work.
        array.map(|array| unsafe { ArrayLayout::Untyped.to_view(array, name) }).transpose()
    };
    let (input, output) = (to_optional_view(input, "input")?, to_optional_view(output, "output")?);
    let (input, output) = (input.as_ref(), output.as_ref());
    let gpu_views: Vec<&View> = [input, output]
        .into_iter()
        .flatten()
        .filter(|array| array.location() != MemoryLocation::Host)
        .collect();
    // SAFETY: `stream` is null or a live DLStream.
    let stream = unsafe { select_stream(&gpu_views, stream) }?;
    let subject = "an array that is strided, or on another device than the other array,";
    let is_empty = [input, output].into_iter().flatten().all(|array| array.element_count() == 0);
    ensure!(
        dtype.size() == ELEMENT_SIZE || is_empty,
        "{subject} must have a 4-byte dtype, not {dtype}"
    );
    ensure!(!current::is_group_open(), "{subject} cannot be used between GroupStart and GroupEnd");
    output.map_or(Ok(()), View::ensure_writable)?;
    let stage = |array: Option<&View>| -> Result<_> {
        let Some(array) = array else { return Ok(None) };
        let scratch = Scratch::new(stream, array.byte_count())?;
        copy_elements(array, &array.to_contiguous_in(scratch.span()), stream)?;
        Ok(Some(scratch))
    };
    let (source, target) = (stage(input)?, stage(output)?);
    let [source, target] =
        [&source, &target].map(|scratch| scratch.as_ref().map_or(Span::EMPTY, Scratch::span));
    body(Operands { input: source, output: target, dtype, stream })?;
    output.map_or(Ok(()), |output| copy_elements(&output.to_contiguous_in(target), output, stream))
}

/// The fast path for a contiguous array, which builds no [`View`]. Returns `None` for a strided or
/// invalid array, which [`ArrayLayout::to_view`] then handles.
///
/// # Safety
/// As for [`ArrayLayout::to_view`].
#[inline(always)]
unsafe fn try_contiguous_span<'a>(array: *const DLArray, dtype: DType) -> Option<Result<Span<'a>>> {
    // SAFETY: `array` is null or a live DLArray, whose `shape` and `stride` have `ndim` elements.
    let (array, (shape, strides)) = unsafe {
        array.as_ref().and_then(|array| {
            Some((array, read_layout(array.shape, array.stride, array.ndim).ok()?))
        })
    }?;
    let mut count: i64 = 1;
    for (axis, &len) in shape.iter().enumerate().rev() {
        let is_contiguous =
            len <= 1 || count == 0 || strides.is_none_or(|strides| strides[axis] == count);
        count = count.checked_mul(len).filter(|_| is_contiguous && len >= 0)?;
    }
    Some(
        array
            .ctx
            .to_location()
            // SAFETY: the array's `count` elements are contiguous and valid for `'a`.
            .and_then(|location| unsafe {
                create_typed_span(location, array.data as usize, count as usize, dtype)
            }),
    )
}

/// A span of `count` elements of `dtype`. Hetu allocates 4 bytes for each element, so a wider
/// `dtype` is checked against the allocation.
///
/// # Safety
/// `address` is valid for `'a`, for `count` elements of `dtype` unless it lies in a [`Buffer`].
#[inline(always)]
unsafe fn create_typed_span<'a>(
    location: MemoryLocation,
    address: usize,
    count: usize,
    dtype: DType,
) -> Result<Span<'a>> {
    // SAFETY: foreign memory holds `count` elements of `dtype`; our own is checked below.
    let span = unsafe { Span::from_elements(location, address, count, dtype.size()) }?;
    if let Some(remaining_bytes) = (dtype.size() > ELEMENT_SIZE)
        .then(|| Buffer::get_remaining_bytes(location, address))
        .flatten()
    {
        let len = span.len();
        ensure!(
            len <= remaining_bytes,
            "{count} elements of {dtype} need {len} bytes, but the array has {remaining_bytes}: its elements are 4 bytes"
        );
    }
    Ok(span)
}
