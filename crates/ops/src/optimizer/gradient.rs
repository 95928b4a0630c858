//! The forms of a gradient, and how each backend applies a formula to them.

use hetu_core::Result;

use crate::cpu::optimizer as cpu;
use crate::cuda::CudaStream;
use crate::cuda::elementwise::ElementwiseOp;
use crate::cuda::optimizer::Addressing;
use crate::embedding::with_merged_rows;
use crate::tensor::View;

#[derive(Clone, Copy)]
pub enum Gradient<'a> {
    Dense(&'a View<'a>),
    /// `rows[r]` is the gradient of row `ids[r]`. On a GPU, AdaGrad, Adam and LAMB need float32 ids
    /// not to repeat.
    Sparse {
        ids: &'a View<'a>,
        rows: &'a View<'a>,
    },
    /// As `Sparse`, but no id may repeat, and only the state is in tables: the update reads
    /// `parameter_rows`, and its parameter array receives the result, one row for each id.
    Slices {
        ids: &'a View<'a>,
        rows: &'a View<'a>,
        parameter_rows: &'a View<'a>,
    },
}

impl Gradient<'_> {
    pub(super) fn is_slices(self) -> bool {
        matches!(self, Self::Slices { .. })
    }

    /// `arrays` is the parameters and their state.
    pub(super) fn apply_on_cpu<const N: usize, const C: usize>(
        self,
        formula: impl Fn([f32; N], f32, [f32; C]) -> [f32; N],
        arrays: [&View; N],
        constants: [f32; C],
    ) -> Result<()> {
        let formula = |values, gradient| formula(values, gradient, constants);
        match self {
            Self::Dense(gradient) => cpu::update_dense(arrays, gradient, formula),
            Self::Sparse { ids, rows } => cpu::update_table_rows(arrays, [ids, rows], formula),
            Self::Slices { ids, rows, parameter_rows } => {
                cpu::update_slices(arrays, [ids, rows, parameter_rows], formula)
            }
        }
    }

    /// The formula's inputs are `parameter_rows` for slices, the gradient, and `scalars`.
    pub(super) fn apply_on_gpu<const O: usize, const I: usize, const C: usize>(
        self,
        formula: ElementwiseOp<O, I, C>,
        arrays: [&View; O],
        scalars: &[View],
        constants: [f32; C],
        cuda: CudaStream,
    ) -> Result<()> {
        let apply = |addressing: Addressing, inputs: &[&View]| {
            addressing.apply_formula(formula, arrays, inputs, scalars, constants, cuda)
        };
        match self {
            Self::Dense(gradient) => apply(Addressing::Dense, &[gradient]),
            Self::Sparse { ids, rows } => {
                with_merged_rows(arrays[0], ids, rows, cuda, |ids, rows| {
                    apply(Addressing::Tables(ids), &[rows])
                })
            }
            Self::Slices { ids, rows, parameter_rows } => {
                apply(Addressing::Slices(ids), &[parameter_rows, rows])
            }
        }
    }
}
