//! Elementwise operators. Most are just an [`ElementwiseOp`] constant; the functions here select
//! one, or broadcast an input first.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

pub use crate::cpu::elementwise as cpu;
pub use crate::cuda::elementwise::ElementwiseOp;
pub use crate::cuda::elementwise_ops::*;
use crate::tensor::shape::{ensure_shape, has_shape};
use crate::tensor::{Contiguous, View};

impl<const I: usize, const C: usize> ElementwiseOp<1, I, C> {
    /// [`Self::apply`], with each input broadcast to the shape of `output` by NumPy's rule.
    #[inline]
    pub fn apply_broadcast(
        self,
        output: &View,
        inputs: [&View; I],
        constants: [f32; C],
        stream: Option<Stream>,
    ) -> Result<()> {
        let Some(index) = inputs.iter().position(|input| !has_shape(input, output.shape())) else {
            return self.apply([output], inputs, constants, stream);
        };
        let (broadcast, mut inputs) = (inputs[index].broadcast_to(output.shape())?, inputs);
        inputs[index] = &broadcast;
        self.apply_broadcast(output, inputs, constants, stream)
    }
}

/// Returns the integer constant of [`COMPARE`] for one of Hetu's condition codes.
pub fn get_orderings(condition: i32) -> Result<[i64; 1]> {
    let [less, equal, greater] = [1, 2, 4];
    let orderings = [equal, less, greater, less | equal, greater | equal];
    let selected = usize::try_from(condition).ok().and_then(|index| orderings.get(index));
    selected.map(|&orderings| [orderings]).ok_or_else(|| {
        error!(
            Invalid,
            "`condition` is {condition}; expected 0 (==), 1 (<), 2 (>), 3 (<=) or 4 (>=)"
        )
    })
}

/// The exponents 1 and 2 avoid the cost and the rounding error of the general formula.
pub fn raise_to_power(x: &View, exponent: f32, y: &View, stream: Option<Stream>) -> Result<()> {
    x.ensure_dtype(DType::F32)?;
    match exponent {
        1.0 => IDENTITY.apply([y], [x], [], stream),
        2.0 => MULTIPLY.apply([y], [x, x], [], stream),
        _ => POWER.apply([y], [x], [exponent], stream),
    }
}

/// Limits `x` to the bounds that are given. Where `low` exceeds `high`, the result is `high`.
pub fn clamp_to_arrays(
    x: &View,
    bounds: [Option<&View>; 2],
    y: &View,
    stream: Option<Stream>,
) -> Result<()> {
    match bounds {
        [Some(low), Some(high)] => CLAMP.apply([y], [x, low, high], [], stream),
        [Some(low), None] => MAXIMUM.apply([y], [x, low], [], stream),
        [None, Some(high)] => MINIMUM.apply([y], [x, high], [], stream),
        [None, None] => IDENTITY.apply([y], [x], [], stream),
    }
}

/// `output[i] = input[i] * factors[i / len(factors)]`, with indices in row-major order.
pub fn scale_rows(
    input: &View,
    factors: &View,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_shape(output, input.shape())?;
    let (count, width) = (input.element_count(), factors.element_count());
    let max_count = width.saturating_mul(width);
    ensure!(
        count <= max_count,
        "{count} elements need more than {width} factors, which cover at most {max_count} elements"
    );
    if count == 0 {
        return Ok(());
    }
    let input = Contiguous::for_input(input, stream, output.overlaps(input))?;
    let factors = Contiguous::for_input(factors, stream, output.overlaps(factors))?;
    let output = Contiguous::for_output(output, stream)?;
    let full_row_count = count / width;
    // The full rows, then the partial last row.
    for (first_row, shape) in [(0, [full_row_count, width]), (full_row_count, [1, count % width])] {
        if shape[0] * shape[1] > 0 {
            let output = output.to_view().slice_as_matrix(first_row * width, shape)?;
            let input = input.to_view().slice_as_matrix(first_row * width, shape)?;
            let factors = factors.to_view().slice_as_matrix(first_row, [shape[0], 1])?;
            MULTIPLY.apply([&output], [&input, &factors.broadcast_to(&shape)?], [], stream)?;
        }
    }
    output.write_back()
}
