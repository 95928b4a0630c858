//! Adam, and the optimizers that share its moments: AMSGrad, AdamW and LAMB.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use super::gradient::Gradient;
use crate::cpu::{optimizer as cpu, with_slices};
use crate::cuda::CudaStream;
use crate::cuda::optimizer::*;
use crate::embedding;
use crate::reduce::{ReduceOp, reduce_all};
use crate::tensor::shape::{ensure_shape, get_fixed_shape};
use crate::tensor::{Temporary, View};

/// Each beta raised to the step count.
#[derive(Clone, Copy)]
pub enum BetaPowers<'a> {
    Values([f32; 2]),
    /// Two elements beside the other arrays, read in stream order.
    Array(&'a View<'a>),
}

#[derive(Clone, Copy)]
pub struct AdamOptimizer<'a> {
    learning_rate: f32,
    betas: [f32; 2],
    beta_powers: BetaPowers<'a>,
    epsilon: f32,
    weight_decay: f32,
}

/// Multiplies the two elements of `powers` by `betas`.
pub fn advance_beta_powers(powers: &View, betas: [f32; 2], stream: Option<Stream>) -> Result<()> {
    let [first, second] = split_beta_powers(powers)?;
    if CudaStream::from_stream_or_synchronize(stream)?.is_some() {
        return ADVANCE_BETA_POWERS.apply([&first, &second], [], betas, stream);
    }
    with_slices([powers], [], |[powers], []| {
        powers.iter_mut().zip(betas).for_each(|(power, beta)| *power *= beta);
    })
}

fn split_beta_powers<'a>(powers: &View<'a>) -> Result<[View<'a>; 2]> {
    let shape = powers.shape();
    ensure!(shape == [2], "`beta_powers` has shape {shape:?}; expected [2]");
    Ok([powers.slice_axis(0, 0, 1)?, powers.slice_axis(0, 1, 1)?])
}

impl<'a> AdamOptimizer<'a> {
    pub fn new(
        learning_rate: f32,
        betas: [f32; 2],
        beta_powers: BetaPowers<'a>,
        epsilon: f32,
    ) -> Self {
        Self { learning_rate, betas, beta_powers, epsilon, weight_decay: 0.0 }
    }

    /// The decay is decoupled: it does not enter the moments.
    pub fn with_weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    /// `arrays` is the parameters and both moments. `max_v` selects AMSGrad.
    pub fn apply_gradient(
        self,
        arrays @ [parameter, m, v]: [&View; 3],
        max_v: Option<&View>,
        gradient: Gradient,
        stream: Option<Stream>,
    ) -> Result<()> {
        let amsgrad_arrays = max_v.map(|max_v| [parameter, m, v, max_v]);
        let Some(cuda) = CudaStream::from_stream_or_synchronize(stream)? else {
            let constants = self.get_constants(self.read_beta_powers()?);
            return match amsgrad_arrays {
                Some(arrays) => gradient.apply_on_cpu(cpu::apply_amsgrad, arrays, constants),
                None => gradient.apply_on_cpu(cpu::apply_adam, arrays, constants),
            };
        };
        let powers = match self.beta_powers {
            BetaPowers::Array(powers) => &split_beta_powers(powers)?,
            BetaPowers::Values(powers) => {
                ensure!(
                    max_v.is_none() && !gradient.is_slices(),
                    "AMSGrad and updates of slices need `beta_powers` in an array"
                );
                let constants = self.get_constants(powers);
                return gradient.apply_on_gpu(ADAM_BY_VALUE, arrays, &[], constants, cuda);
            }
        };
        let [_, _, constants @ ..] = self.get_constants([0.0; 2]);
        match (amsgrad_arrays, gradient.is_slices()) {
            (None, false) => gradient.apply_on_gpu(ADAM, arrays, powers, constants, cuda),
            (None, true) => gradient.apply_on_gpu(ADAM_ON_SLICES, arrays, powers, constants, cuda),
            (Some(arrays), false) => {
                gradient.apply_on_gpu(AMSGRAD, arrays, powers, constants, cuda)
            }
            (Some(arrays), true) => {
                gradient.apply_on_gpu(AMSGRAD_ON_SLICES, arrays, powers, constants, cuda)
            }
        }
    }

    /// LAMB: scales Adam's step by the norm of the parameters over the norm of its direction, or by
    /// 1 if either is 0. With `ids`, `gradient` and both norms cover only those rows.
    pub fn apply_lamb(
        self,
        arrays @ [parameter, ..]: [&View; 3],
        ids: Option<&View>,
        gradient: &View,
        stream: Option<Stream>,
    ) -> Result<()> {
        let cuda = CudaStream::from_stream(stream)?;
        let Some(ids) = ids else {
            ensure_shape(gradient, parameter.shape())?;
            return self.apply_lamb_to_rows(arrays, None, gradient, cuda);
        };
        embedding::with_merged_rows(parameter, ids, gradient, cuda, |ids, gradient| {
            self.apply_lamb_to_rows(arrays, Some(ids), gradient, cuda)
        })
    }

    /// No id may repeat.
    fn apply_lamb_to_rows(
        self,
        [parameter, m, v]: [&View; 3],
        ids: Option<&View>,
        gradient: &View,
        cuda: CudaStream,
    ) -> Result<()> {
        let Self { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, .. } = self;
        let buffer = Temporary::new(DType::F32, gradient.shape(), cuda.stream)?;
        let norms = Temporary::new(DType::F32, &[2], cuda.stream)?;
        let norms = [norms.view().slice_axis(0, 0, 1)?, norms.view().slice_axis(0, 1, 1)?];
        let (stream, direction) = (Some(cuda.stream), buffer.view());
        let compute_norm = |x, norm| reduce_all(ReduceOp::Norm(2), x, norm, stream);
        if let Some(ids) = ids {
            ensure_shape(m, &get_fixed_shape::<2>(parameter)?)?;
            embedding::gather_rows(parameter, ids, buffer.view(), stream)?;
        }
        compute_norm(if ids.is_some() { buffer.view() } else { parameter }, &norms[0])?;

        let addressing = ids.map_or(Addressing::Dense, Addressing::Slices);
        let (outputs, inputs) = ([direction, m, v], &[gradient]);
        match self.beta_powers {
            BetaPowers::Array(powers) => {
                let (powers, constants) = (&split_beta_powers(powers)?, [beta1, beta2, epsilon]);
                addressing.apply_formula(LAMB_DIRECTION, outputs, inputs, powers, constants, cuda)
            }
            BetaPowers::Values([beta1_power, beta2_power]) => {
                let constants = [beta1_power, beta2_power, beta1, beta2, epsilon];
                let formula = LAMB_DIRECTION_BY_VALUE;
                addressing.apply_formula(formula, outputs, inputs, &[], constants, cuda)
            }
        }?;
        compute_norm(direction, &norms[1])?;

        let addressing = ids.map_or(Addressing::Dense, Addressing::Tables);
        let (formula, constants) = (APPLY_LAMB_DIRECTION, [learning_rate, weight_decay]);
        addressing.apply_formula(formula, [parameter], &[direction], &norms, constants, cuda)
    }

    fn get_constants(self, [beta1_power, beta2_power]: [f32; 2]) -> [f32; 7] {
        let Self { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, .. } = self;
        [beta1_power, beta2_power, beta1, beta2, epsilon, learning_rate, weight_decay]
    }

    /// For the CPU backend.
    fn read_beta_powers(self) -> Result<[f32; 2]> {
        match self.beta_powers {
            BetaPowers::Values(powers) => Ok(powers),
            BetaPowers::Array(powers) => {
                let mut values = [0.0; 2];
                split_beta_powers(powers)?;
                with_slices([], [powers], |[], [powers]| values.copy_from_slice(powers))?;
                Ok(values)
            }
        }
    }
}
