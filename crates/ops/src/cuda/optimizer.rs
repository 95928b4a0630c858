//! The formulas of `optimizer.cu`, and how they address parameters and their state.

use hetu_core::Result;
use smallvec::SmallVec;

use super::elementwise::{ElementwiseOp, IndexedOperand, define_ops};
use super::stream::CudaStream;
use crate::tensor::View;
use crate::tensor::shape::get_fixed_shape;

// The beta powers are inputs, or the first two constants in a formula named `_BY_VALUE`.
define_ops! {
    "optimizer.cu";
    ADAM = apply_adam<3, 3, 5>;
    ADAM_BY_VALUE = apply_adam<3, 1, 7>;
    ADAM_ON_SLICES = apply_adam_to_slices<3, 4, 5>;
    AMSGRAD = apply_amsgrad<4, 3, 5>;
    AMSGRAD_ON_SLICES = apply_amsgrad_to_slices<4, 4, 5>;
    ADVANCE_BETA_POWERS = advance_beta_powers<2, 0, 2>;
    LAMB_DIRECTION = compute_lamb_direction<3, 3, 3>;
    LAMB_DIRECTION_BY_VALUE = compute_lamb_direction<3, 1, 5>;
    APPLY_LAMB_DIRECTION = apply_lamb_direction<1, 3, 2>;
    ADAGRAD = apply_adagrad<2, 1, 2>;
    ADAGRAD_ON_SLICES = apply_adagrad_to_slices<2, 2, 2>;
    MOMENTUM = apply_momentum<2, 1, 2>;
    NESTEROV = apply_nesterov<2, 1, 2>;
    APPLY_VELOCITY = apply_velocity<2, 0, 2>;
    SGD = apply_sgd<1, 1, 1>;
    SGD_ON_SLICES = apply_sgd_to_slices<1, 2, 1>;
}

/// Which elements of its outputs a formula updates.
#[derive(Clone, Copy)]
pub enum Addressing<'a> {
    Dense,
    /// The rows of each output that these ids select. The inputs have one row for each id.
    Tables(&'a View<'a>),
    /// As `Tables`, but the first output also has one row for each id.
    Slices(&'a View<'a>),
}

impl Addressing<'_> {
    /// The formula's inputs are `arrays`, and then `scalars`, which have one element each.
    pub fn apply_formula<const O: usize, const I: usize, const C: usize>(
        self,
        formula: ElementwiseOp<O, I, C>,
        outputs: [&View; O],
        arrays: &[&View],
        scalars: &[View],
        constants: [f32; C],
        cuda: CudaStream,
    ) -> Result<()> {
        assert_eq!(arrays.len() + scalars.len(), I);
        let broadcast_scalars = |shape: &[usize]| -> Result<SmallVec<[_; 2]>> {
            scalars.iter().map(|scalar| scalar.broadcast_to(shape)).collect()
        };
        let (Self::Tables(ids) | Self::Slices(ids)) = self else {
            let scalars = broadcast_scalars(outputs[0].shape())?;
            let inputs = std::array::from_fn(|index| match arrays.get(index) {
                Some(array) => array,
                None => &scalars[index - arrays.len()],
            });
            return formula.apply(outputs, inputs, constants, Some(cuda.stream));
        };
        let [row_count, _] = get_fixed_shape(outputs[O - 1])?;
        let scalars = broadcast_scalars(&[row_count])?;
        let inputs = std::array::from_fn(|index| match arrays.get(index) {
            Some(array) => IndexedOperand::rows(array),
            None => IndexedOperand::table_scalars(&scalars[index - arrays.len()]),
        });
        let mut operands = outputs.map(IndexedOperand::table);
        if let Self::Slices(_) = self {
            operands[0] = IndexedOperand::rows(outputs[0]);
        }
        formula.apply_indexed(operands, inputs, ids, constants, cuda)
    }
}
