//! For bindings: staging buffers and stream ordering, for arrays whose framework offers neither.

use std::ffi::c_void;
use std::sync::Arc;

use hetu_core::Result;
use hetu_core::device::{Event, Gpu, MemoryLocation, Stream, cuda};
use hetu_core::memory::DType;
use hetu_ops::tensor::{View, copy_elements};

use super::arguments::{ExecutionContext, decode_device};
use super::status::catch_status;
use super::types::*;
use crate::boundary::{try_mut, try_ref, try_slice};

/// For bindings: stores the first GPU that `HETU_GPUS` maps to the CUDA device of `pointer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_device_of_pointer(
    pointer: *const c_void,
    device: *mut i32,
) -> hetu_status {
    catch_status(|| {
        let gpu = Gpu::from_cuda_ordinal(cuda::get_pointer_ordinal(pointer as usize)?)?;
        // SAFETY: `device` is null or writable.
        *unsafe { try_mut(device, "device") }? = gpu.index();
        Ok(())
    })
}

/// For bindings: makes later work at `place` wait for the work that is now queued on `stream`, a
/// `cudaStream_t` of the same GPU. Work outside a graph capture does not wait for captured work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_stream_wait(place: hetu_place, stream: *mut c_void) -> hetu_status {
    // SAFETY: both streams are null or live on that GPU.
    catch_status(|| unsafe {
        let waiting_stream = ExecutionContext::new(place)?.require_stream()?;
        let stream = Stream::from_raw(waiting_stream.gpu(), stream as usize);
        match (stream.is_capturing()?, waiting_stream.is_capturing()?) {
            (true, false) => Ok(()),
            (false, true) => {
                Arc::new(Event::record_new(stream)?).queue_external_wait(waiting_stream)
            }
            _ => waiting_stream.wait_stream(stream),
        }
    })
}

/// For bindings: copies between two arrays with `ndim` axes of the lengths in `shape`. It is queued
/// at `place`, or blocks if that is the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_copy_strided(
    from: *const hetu_strided,
    to: *const hetu_strided,
    shape: *const usize,
    ndim: usize,
    element_size: usize,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: the stream is null or live, `shape` has `ndim` entries, and `from` and `to` are null
    // or describe arrays of that shape which outlive the copy.
    catch_status(|| unsafe {
        let arrays = [try_ref(from, "from")?, try_ref(to, "to")?];
        let shape = try_slice(shape, ndim, "shape")?;
        let strides = arrays.map(|array| try_slice(array.strides, ndim, "strides"));
        let strides = [strides[0].clone()?, strides[1].clone()?];
        let to_layout = |index: usize| -> Result<StridedLayout> {
            let gpu = decode_device(arrays[index].device)?;
            let location = gpu.map_or(MemoryLocation::Host, MemoryLocation::Gpu);
            Ok((location, arrays[index].data as usize, strides[index]))
        };
        let stream = ExecutionContext::new(place)?.stream;
        copy_strided([to_layout(0)?, to_layout(1)?], shape, element_size, stream)
    })
}

/// An array's location, the address of its first element, and its strides in bytes.
pub(super) type StridedLayout<'a> = (MemoryLocation, usize, &'a [isize]);

/// Copies the first of `arrays` to the second.
///
/// # Safety
/// Both are arrays of `shape` which outlive the copy.
pub(super) unsafe fn copy_strided(
    arrays: [StridedLayout; 2],
    shape: &[usize],
    element_size: usize,
    stream: Option<Stream>,
) -> Result<()> {
    let offsets = arrays.iter().flat_map(|array| array.2).map(|&stride| stride as usize);
    let word = select_word(offsets.chain(arrays.map(|array| array.1)).chain([element_size]));
    // An element becomes a last axis of words.
    let shape: Vec<_> = shape.iter().map(|&len| len as i64).collect();
    let shape = [&shape[..], &[(element_size / word.size()) as i64]].concat();
    let create_view = |(location, address, strides): StridedLayout| -> Result<View> {
        let strides = strides.iter().map(|&stride| stride as i64 / word.size() as i64);
        let strides: Vec<_> = strides.chain([1]).collect();
        // SAFETY: the caller guarantees that this describes a live array.
        unsafe { View::from_raw_parts(location, address, word, &shape, Some(&strides)) }
    };
    copy_elements(&create_view(arrays[0])?, &create_view(arrays[1])?, stream)
}

/// Returns the widest dtype whose size divides all of `byte_counts`.
fn select_word(byte_counts: impl Iterator<Item = usize>) -> DType {
    let exponent = byte_counts.fold(16, |bits, count| bits | count).trailing_zeros();
    [DType::U8, DType::U16, DType::U32, DType::U64, DType::C128][exponent as usize]
}
