//! SGD, with and without momentum, and weight decay.

use hetu_core::Result;
use hetu_core::device::Stream;

use super::gradient::Gradient;
use crate::cpu::{optimizer as cpu, with_slices};
use crate::cuda::CudaStream;
use crate::cuda::elementwise::IndexedOperand;
use crate::cuda::optimizer::{APPLY_VELOCITY, MOMENTUM, NESTEROV, SGD, SGD_ON_SLICES};
use crate::embedding;
use crate::tensor::View;
use crate::tensor::shape::{ensure_shape, ensure_shapes};

/// Sparse ids may repeat. Slices have no state to address, so all their rows are updated.
pub fn apply_sgd(
    parameter: &View,
    gradient: Gradient,
    learning_rate: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let constants = [learning_rate];
    match gradient {
        Gradient::Dense(values) => match CudaStream::from_stream_or_synchronize(stream)? {
            Some(_) => SGD.apply([parameter], [values], constants, stream),
            None => gradient.apply_on_cpu(cpu::apply_sgd, [parameter], constants),
        },
        Gradient::Sparse { ids, rows } => {
            embedding::add_to_tables(&[parameter], ids, rows, -learning_rate, stream)
        }
        Gradient::Slices { rows, parameter_rows, .. } => {
            let inputs = [parameter_rows, rows];
            if CudaStream::from_stream_or_synchronize(stream)?.is_some() {
                return SGD_ON_SLICES.apply([parameter], inputs, constants, stream);
            }
            ensure_shapes(inputs, parameter.shape())?;
            with_slices([parameter], inputs, |[output], [parameter, gradient]| {
                output.copy_from_slice(parameter);
                cpu::update_range([output], gradient, &|p, g| cpu::apply_sgd(p, g, constants));
            })
        }
    }
}

/// `gradient += weight_decay * parameter`
pub fn add_weight_decay(
    parameter: &View,
    gradient: &View,
    weight_decay: f32,
    stream: Option<Stream>,
) -> Result<()> {
    apply_sgd(gradient, Gradient::Dense(parameter), -weight_decay, stream)
}

/// `rows[r] += weight_decay * table[ids[r]]`
pub fn add_sparse_weight_decay(
    table: &View,
    [ids, rows]: [&View; 2],
    weight_decay: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let (rows, table) = (IndexedOperand::rows(rows), IndexedOperand::table(table));
    SGD.apply_indexed([rows], [table], ids, [-weight_decay], CudaStream::from_stream(stream)?)
}

/// SGD with momentum.
pub struct MomentumOptimizer {
    pub learning_rate: f32,
    pub momentum: f32,
    pub is_nesterov: bool,
}

impl MomentumOptimizer {
    /// `arrays` is the parameters and their velocity.
    pub fn apply_dense_gradient(
        self,
        arrays: [&View; 2],
        gradient: &View,
        stream: Option<Stream>,
    ) -> Result<()> {
        let constants = [self.learning_rate, self.momentum];
        if CudaStream::from_stream_or_synchronize(stream)?.is_some() {
            let formula = if self.is_nesterov { NESTEROV } else { MOMENTUM };
            return formula.apply(arrays, [gradient], constants, stream);
        }
        match self.is_nesterov {
            true => Gradient::Dense(gradient).apply_on_cpu(cpu::apply_nesterov, arrays, constants),
            false => Gradient::Dense(gradient).apply_on_cpu(cpu::apply_momentum, arrays, constants),
        }
    }

    /// Updates the parameters as [`Self::apply_dense_gradient`] would. The velocity is stored
    /// already multiplied by `momentum`, which saves a pass over the table.
    pub fn apply_sparse_gradient(
        self,
        arrays @ [parameter, velocity]: [&View; 2],
        [ids, rows]: [&View; 2],
        stream: Option<Stream>,
    ) -> Result<()> {
        let Self { learning_rate, momentum, is_nesterov } = self;
        CudaStream::from_stream(stream)?;
        ensure_shape(velocity, parameter.shape())?;
        let tables: &[&View] = if is_nesterov { &arrays } else { &[velocity] };
        embedding::add_to_tables(tables, ids, rows, -learning_rate, stream)?;
        let velocity_scale = if is_nesterov { momentum } else { 1.0 };
        APPLY_VELOCITY.apply(arrays, [], [velocity_scale, momentum], stream)
    }
}
