//! Call groups.

use ::hetu_comm::call_group::current;
use ::hetu_comm::{CopyDirection, Region, StagedView, ViewCopy};
use hetu_core::device::MemoryLocation;

use super::interop::copy_strided;
use super::status::catch_status;
use super::types::*;
use crate::boundary::{try_ref, try_slice};

/// Defers this thread's calls until the matching `hetu_group_end`. Groups may nest. An invalid
/// call returns its status immediately and is discarded.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_group_start() -> hetu_status {
    current::start_group();
    HETU_OK
}

/// Runs the deferred calls. The results are those of program order, but sends and receives progress
/// concurrently with each other and with the collectives, unless one depends on another's data.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_group_end() -> hetu_status {
    catch_status(current::end_group)
}

/// Ends this thread's open groups and discards the deferred calls.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_group_cancel() -> hetu_status {
    current::cancel_group();
    HETU_OK
}

/// For bindings: orders a call of the open group by the memory of `view`. `hetu_group_end` refreshes
/// the buffer if an earlier call writes to the array, and copies it back if the call writes to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_group_add_view(view: *const hetu_view) -> hetu_status {
    catch_status(|| {
        // SAFETY: `view` is null or valid, and its `shape` and `strides` have `ndim` elements.
        let (view, shape, strides) = unsafe {
            let view = try_ref(view, "view")?;
            (
                view,
                try_slice(view.shape, view.ndim, "shape")?,
                try_slice(view.strides, view.ndim, "strides")?,
            )
        };
        let region = Region::new(view.data as usize, view.element_size, shape, strides)?;
        let buffer_bytes =
            shape.iter().fold(view.element_size, |bytes, &length| bytes.saturating_mul(length));
        let context = view.context as usize;
        let copy: ViewCopy = match view.copy {
            Some(callback) => Box::new(move |direction, _| {
                // SAFETY: the caller keeps `context` valid until the group has ended.
                match unsafe {
                    callback(context as _, (direction == CopyDirection::ToBuffer).into())
                } {
                    0 => Ok(()),
                    status => {
                        Err(error!(System, "the `copy` callback of a view returned {status}"))
                    }
                }
            }),
            None => create_view_copy(view, shape.to_vec(), strides.to_vec()),
        };
        let has_callback = view.copy.is_some();
        let staged_view = StagedView { buffer_bytes, region, copy, has_callback };
        current::add_view(view.buffer as usize, staged_view)
    })
}

fn create_view_copy(view: &hetu_view, shape: Vec<usize>, strides: Vec<isize>) -> ViewCopy {
    let (buffer, data, element_size) =
        (view.buffer as usize, view.data as usize, view.element_size);
    let mut packed_strides = vec![element_size as isize; shape.len()];
    for axis in (1..shape.len()).rev() {
        packed_strides[axis - 1] = packed_strides[axis].saturating_mul(shape[axis] as isize);
    }
    Box::new(move |direction, stream| {
        let location = stream.map_or(MemoryLocation::Host, |it| MemoryLocation::Gpu(it.gpu()));
        let mut arrays = [(location, data, &strides[..]), (location, buffer, &packed_strides[..])];
        if direction == CopyDirection::ToView {
            arrays.reverse();
        }
        // SAFETY: the caller of `hetu_group_add_view` keeps both until the call has completed.
        unsafe { copy_strided(arrays, &shape, element_size, stream) }
    })
}
