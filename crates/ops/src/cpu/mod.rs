//! The CPU backend, for the operators whose NumPy fallback in Hetu is missing, wrong or very slow.

pub mod batch_norm;
pub mod conv;
pub mod elementwise;
pub mod embedding;
pub mod index_add;
pub mod indexed_slices;
pub mod optimizer;
pub mod pool;
pub mod random;

use bytemuck::Pod;
use hetu_core::Result;

use crate::tensor::View;
use crate::tensor::operands::{InPlace, validate_operands, with_contiguous_typed};

/// Calls `body` with the elements of float32 arrays that the CPU can access and that no queued work
/// uses.
pub fn with_slices<const O: usize, const I: usize>(
    outputs: [&View; O],
    inputs: [&View; I],
    body: impl FnOnce([&mut [f32]; O], [&[f32]; I]),
) -> Result<()> {
    validate_operands(&outputs, &inputs)?;
    with_typed_slices(outputs, inputs, body)
}

/// [`with_slices`] for arrays of any dtype, whose bytes are read as `T`. No element may be smaller
/// than `T`.
pub fn with_typed_slices<T: Pod, const O: usize, const I: usize>(
    outputs: [&View; O],
    inputs: [&View; I],
    body: impl FnOnce([&mut [T]; O], [&[T]; I]),
) -> Result<()> {
    assert!(outputs.iter().all(|view| view.location().cuda_device().is_none()));
    assert!(inputs.iter().all(|view| view.location().cuda_device().is_none()));
    let to_raw_slice = |address: usize, view: &View| {
        let len = view.byte_count() / size_of::<T>();
        let start = if len == 0 { std::ptr::dangling_mut() } else { address as *mut T };
        assert!(start.is_aligned());
        std::ptr::slice_from_raw_parts_mut(start, len)
    };
    let run_body = |output_addresses: [usize; O], input_addresses: [usize; I]| {
        // SAFETY: each array is contiguous and aligned, no output overlaps another array, and any
        // bytes are a valid `T`.
        let (outputs, inputs) = unsafe {
            (
                std::array::from_fn(|i| &mut *to_raw_slice(output_addresses[i], outputs[i])),
                std::array::from_fn(|i| &*to_raw_slice(input_addresses[i], inputs[i])),
            )
        };
        body(outputs, inputs);
        Ok(())
    };
    let (typed_outputs, typed_inputs) =
        (outputs.map(|view| (view, view.dtype())), inputs.map(|view| (view, view.dtype())));
    with_contiguous_typed(typed_outputs, typed_inputs, InPlace::Unsupported, None, run_body)
}
