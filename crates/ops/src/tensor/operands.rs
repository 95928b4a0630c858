//! Validates an operator's arrays, and gives backends the contiguous, disjoint ones that they need.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use super::contiguous::Contiguous;
use super::view::View;

/// Whether a backend's result is correct when an output is exactly one of the inputs.
#[derive(Clone, Copy, PartialEq)]
pub enum InPlace {
    Supported,
    Unsupported,
}

/// Checks what most backends require: all arrays are float32, and no two outputs overlap.
#[inline]
pub fn validate_operands(outputs: &[&View], inputs: &[&View]) -> Result<()> {
    outputs.iter().chain(inputs).try_for_each(|view| view.ensure_dtype(DType::F32))?;
    ensure_disjoint(outputs)
}

#[inline]
pub fn ensure_disjoint(outputs: &[&View]) -> Result<()> {
    for (index, output) in outputs.iter().enumerate() {
        if let Some(other) = outputs[..index].iter().position(|other| other.overlaps(output)) {
            return Err(error!(
                Invalid,
                "outputs {other} and {index} overlap; they must be disjoint"
            ));
        }
    }
    Ok(())
}

/// Calls `body` with the addresses of contiguous float32 outputs and inputs. A strided array, or an
/// input that overlaps an output other than as `in_place` allows, goes through a staging buffer.
#[inline]
pub fn with_contiguous<const O: usize, const I: usize>(
    outputs: [&View; O],
    inputs: [&View; I],
    in_place: InPlace,
    stream: Option<Stream>,
    body: impl FnOnce([usize; O], [usize; I]) -> Result<()>,
) -> Result<()> {
    with_contiguous_and_indices(outputs, inputs, [], in_place, stream, |outputs, inputs, []| {
        body(outputs, inputs)
    })
}

/// [`with_contiguous`] for an operator that also reads the int32 arrays `indices`.
#[inline]
pub fn with_contiguous_and_indices<const O: usize, const I: usize, const N: usize>(
    outputs: [&View; O],
    inputs: [&View; I],
    indices: [&View; N],
    in_place: InPlace,
    stream: Option<Stream>,
    body: impl FnOnce([usize; O], [usize; I], [usize; N]) -> Result<()>,
) -> Result<()> {
    validate_operands(&outputs, &inputs)?;
    indices.iter().try_for_each(|view| view.ensure_dtype(DType::I32))?;
    stage_operands(outputs, inputs, indices, in_place, stream, body)
}

/// [`with_contiguous`] for arrays that must each have the dtype beside it.
#[inline]
pub fn with_contiguous_typed<const O: usize, const I: usize>(
    outputs: [(&View, DType); O],
    inputs: [(&View, DType); I],
    in_place: InPlace,
    stream: Option<Stream>,
    body: impl FnOnce([usize; O], [usize; I]) -> Result<()>,
) -> Result<()> {
    outputs.iter().try_for_each(|(view, dtype)| view.ensure_dtype(*dtype))?;
    inputs.iter().try_for_each(|(view, dtype)| view.ensure_dtype(*dtype))?;
    let (outputs, inputs) = (outputs.map(|(view, _)| view), inputs.map(|(view, _)| view));
    ensure_disjoint(&outputs)?;
    stage_operands(outputs, inputs, [], in_place, stream, |outputs, inputs, []| {
        body(outputs, inputs)
    })
}

#[inline]
fn stage_operands<const O: usize, const I: usize, const N: usize>(
    outputs: [&View; O],
    inputs: [&View; I],
    indices: [&View; N],
    in_place: InPlace,
    stream: Option<Stream>,
    body: impl FnOnce([usize; O], [usize; I], [usize; N]) -> Result<()>,
) -> Result<()> {
    let has_conflict = |input: &View| {
        outputs.iter().any(|output| {
            input.overlaps(output)
                && !(in_place == InPlace::Supported && input.has_same_elements(output))
        })
    };
    let all_inputs = || inputs.iter().copied().chain(indices.iter().copied());
    if outputs.iter().all(|output| output.is_contiguous())
        && all_inputs().all(|input| input.is_contiguous() && !has_conflict(input))
    {
        let (inputs, indices) = (inputs.map(View::address), indices.map(View::address));
        return body(outputs.map(View::address), inputs, indices);
    }
    let staged_inputs = all_inputs()
        .map(|input| Contiguous::for_input(input, stream, has_conflict(input)))
        .collect::<Result<Vec<_>>>()?;
    let staged_outputs = outputs
        .iter()
        .map(|output| Contiguous::for_update(output, stream))
        .collect::<Result<Vec<_>>>()?;
    body(
        std::array::from_fn(|index| staged_outputs[index].address()),
        std::array::from_fn(|index| staged_inputs[index].address()),
        std::array::from_fn(|index| staged_inputs[I + index].address()),
    )?;
    staged_outputs.into_iter().try_for_each(Contiguous::write_back)
}

#[test]
fn validate_operands_rejects_a_dtype_other_than_f32() {
    let (location, mut values) = (hetu_core::device::MemoryLocation::Host, [0i32; 2]);
    let address = values.as_mut_ptr() as usize;
    // SAFETY: `values` holds 2 elements and outlives the view.
    let view = unsafe { View::from_raw_parts(location, address, DType::I32, &[2], None) }.unwrap();
    for result in [validate_operands(&[&view], &[]), validate_operands(&[], &[&view])] {
        assert!(result.unwrap_err().message.contains("dtype i32 where f32 is expected"));
    }
}
