//! The structs that Hetu's Python builds and reads.

use std::ffi::c_void;

use hetu_core::Result;
use hetu_core::device::{Gpu, MemoryLocation, Stream};
use hetu_core::memory::DType;
use hetu_ops::tensor::View;

use crate::boundary::{decode_enum, to_usize, try_ref, try_slice};

/// Before ABI version 6, Hetu allocates every array as float32.
/// cbindgen:ignore
pub const ELEMENT_SIZE: usize = size_of::<f32>();

/// The device of an array.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DLContext {
    pub device_id: i32,
    /// 1 for the host, 2 for a GPU.
    pub device_type: i32,
}

/// An array of 4-byte elements. A caller may create one that describes any memory.
#[repr(C)]
pub struct DLArray {
    pub data: *mut c_void,
    pub ctx: DLContext,
    pub ndim: i32,
    pub shape: *mut i64,
    /// In elements. Null means contiguous, in row-major order.
    pub stride: *mut i64,
}

/// The array of ABI version 6.
#[repr(C)]
pub struct DLTypedArray {
    pub base: DLArray,
    /// The size of an element: 8, 16 or 32.
    pub nbits: i32,
    /// 0 to 6: float32, int32, uint32, int8, uint8, int16, uint16. Its size must be `nbits`. The
    /// caller may change it between calls.
    pub dtype: u8,
}

#[repr(C)]
pub struct DLStream {
    pub device_id: i32,
    /// Points to a `cudaStream_t`.
    pub handle: *mut c_void,
}

#[repr(C)]
pub struct DLEvent {
    pub device_id: i32,
    /// Points to a `cudaEvent_t`.
    pub handle: *mut c_void,
}

impl DLTypedArray {
    /// Indexed by `dtype`.
    /// cbindgen:ignore
    pub const DTYPES: [DType; 7] =
        [DType::F32, DType::I32, DType::U32, DType::I8, DType::U8, DType::I16, DType::U16];

    #[inline]
    pub(super) fn get_dtype(&self) -> Result<DType> {
        let (dtype, nbits) =
            (decode_enum(&Self::DTYPES, 0, self.dtype.into(), "dtype")?, self.nbits);
        ensure!(nbits == 8 * dtype.size() as i32, "the dtype is {dtype}, but `nbits` is {nbits}");
        Ok(dtype)
    }
}

impl DLContext {
    #[inline(always)]
    pub fn to_location(self) -> Result<MemoryLocation> {
        match self.device_type {
            1 => Ok(MemoryLocation::Host),
            2 => Gpu::get(self.device_id).map(MemoryLocation::Gpu),
            other => Err(error!(Invalid, "unknown device type {other}; 1 is the CPU and 2 a GPU")),
        }
    }
}

/// Returns an array's shape, and its strides if it has any.
///
/// # Safety
/// Each pointer is null or valid for `ndim` elements.
#[inline(always)]
pub unsafe fn read_layout<'a>(
    shape: *const i64,
    stride: *const i64,
    ndim: i32,
) -> Result<(&'a [i64], Option<&'a [i64]>)> {
    let ndim = to_usize(ndim, "ndim")?;
    ensure!(ndim <= 64, "`ndim` is {ndim}; the maximum is 64");
    // SAFETY: `shape` and `stride` are null or valid for `ndim` elements.
    unsafe {
        Ok((
            try_slice(shape, ndim, "shape")?,
            (!stride.is_null()).then(|| try_slice(stride, ndim, "stride")).transpose()?,
        ))
    }
}

/// Which struct a `DLArray` pointer refers to. It depends on the ABI version alone.
/// cbindgen:ignore
#[derive(Clone, Copy, PartialEq)]
pub enum ArrayLayout {
    /// A [`DLArray`], which holds float32.
    Untyped,
    /// A [`DLTypedArray`].
    Typed,
}

impl ArrayLayout {
    /// # Safety
    /// `array` is null, or points to a struct of this layout. Its memory stays valid for `'a` and
    /// for all work queued on it.
    #[inline]
    pub unsafe fn to_view<'a>(self, array: *const DLArray, name: &str) -> Result<View<'a>> {
        // SAFETY: `array` is null or a live struct of this layout, which starts with a DLArray.
        let header = unsafe { try_ref(array, name) }?;
        // SAFETY: as above, and the array's memory stays valid for `'a`.
        let create_view = || unsafe {
            let dtype = match self {
                Self::Untyped => DType::F32,
                Self::Typed => (*array.cast::<DLTypedArray>()).get_dtype()?,
            };
            let (shape, strides) = read_layout(header.shape, header.stride, header.ndim)?;
            let location = header.ctx.to_location()?;
            View::from_raw_parts(location, header.data as usize, dtype, shape, strides)
        };
        create_view().map_err(|cause| cause.add_context(format_args!("`{name}`")))
    }
}

/// Converts `stream`, which may come from another array library. Null gives `None`.
///
/// # Safety
/// `stream` is null or a live stream.
#[inline(always)]
pub unsafe fn to_optional_stream(stream: *const DLStream) -> Result<Option<Stream>> {
    // SAFETY: `stream` is null or a live DLStream, whose `handle` points to a `cudaStream_t`.
    unsafe {
        let Some(stream) = stream.as_ref() else { return Ok(None) };
        let raw = *try_ref(stream.handle.cast::<usize>(), "stream.handle")?;
        Ok(Some(Stream::from_raw(Gpu::get(stream.device_id)?, raw)))
    }
}

/// Selects the stream for work on `arrays`, which must be on one device: `stream`, or the GPU's
/// default stream if that is null. For host arrays it synchronizes `stream` and returns `None`.
///
/// # Safety
/// As for [`to_optional_stream`].
pub unsafe fn select_stream(arrays: &[&View], stream: *const DLStream) -> Result<Option<Stream>> {
    let location = arrays.first().map_or(MemoryLocation::Host, |array| array.location());
    arrays.iter().try_for_each(|array| ensure_same_device(location, array.location()))?;
    // SAFETY: `stream` is null or a live DLStream.
    unsafe { select_stream_at(location, stream) }
}

#[inline]
pub fn ensure_same_device(location: MemoryLocation, other: MemoryLocation) -> Result<()> {
    ensure!(
        other.gpu().map(Gpu::cuda_device) == location.gpu().map(Gpu::cuda_device),
        "one array is on {location} and another on {other}"
    );
    Ok(())
}

/// [`select_stream`] for arrays at `location`.
///
/// # Safety
/// As for [`to_optional_stream`].
#[inline(always)]
pub unsafe fn select_stream_at(
    location: MemoryLocation,
    stream: *const DLStream,
) -> Result<Option<Stream>> {
    // SAFETY: `stream` is null or a live DLStream.
    match (location.gpu(), unsafe { to_optional_stream(stream) }?) {
        (None, stream) => stream.map_or(Ok(()), Stream::synchronize).map(|()| None),
        (Some(gpu), None) => Ok(Some(Stream::get_default(gpu))),
        (Some(gpu), Some(stream)) => {
            let other = stream.gpu();
            ensure!(gpu.is_same_device(other), "the arrays are on {gpu} but the stream on {other}");
            Ok(Some(stream))
        }
    }
}
