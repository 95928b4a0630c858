//! Optimizers.

use hetu_ops::optimizer::BetaPowers::{Array, Values};
use hetu_ops::optimizer::Gradient::{Dense, Slices, Sparse};
use hetu_ops::optimizer::{self, AdamOptimizer, MomentumOptimizer};

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// `gradient += weight_decay * parameter`
    AddL2Regularization = |parameter: Input, gradient: Output, weight_decay: f32, stream: Stream| {
        optimizer::add_weight_decay(parameter, gradient, weight_decay, stream)
    },
    /// `rows[r] += weight_decay * parameter[ids[r]]`
    AddL2RegularizationSparse[2..6] = |
        parameter: Input, ids: Input, rows: Output, weight_decay: f32, stream: Stream
    | {
        optimizer::add_sparse_weight_decay(parameter, [ids, rows], weight_decay, stream)
    },
    SGDOptimizerUpdate = |parameter: Output, gradient: Input, learning_rate: f32, stream: Stream| {
        optimizer::apply_sgd(parameter, Dense(gradient), learning_rate, stream)
    },
    SGDOptimizerSparseUpdate = |
        parameter: Output, ids: Input, rows: Input, learning_rate: f32, stream: Stream
    | {
        optimizer::apply_sgd(parameter, Sparse { ids, rows }, learning_rate, stream)
    },
    /// `output = parameter_rows - learning_rate * rows`, also in rows of padding.
    DLGpuSGDUpdateIndexedSlices[6..] = |
        ids: Input, rows: Input, parameter_rows: Input, output: Output, learning_rate: f32,
        stream: Stream
    | {
        let gradient = Slices { ids, rows, parameter_rows };
        optimizer::apply_sgd(output, gradient, learning_rate, stream)
    },
    MomentumOptimizerUpdate = |
        parameter: Output, gradient: Input, velocity: Output, learning_rate: f32, momentum: f32,
        nesterov: u8, stream: Stream
    | {
        let optimizer = MomentumOptimizer { learning_rate, momentum, is_nesterov: nesterov != 0 };
        optimizer.apply_dense_gradient([parameter, velocity], gradient, stream)
    },
    MomentumOptimizerSparseUpdate = |
        parameter: Output, ids: Input, rows: Input, velocity: Output, learning_rate: f32,
        momentum: f32, nesterov: u8, stream: Stream
    | {
        let optimizer = MomentumOptimizer { learning_rate, momentum, is_nesterov: nesterov != 0 };
        optimizer.apply_sparse_gradient([parameter, velocity], [ids, rows], stream)
    },
    AdaGradOptimizerUpdate = |
        parameter: Output, gradient: Input, square_sum: Output, learning_rate: f32, epsilon: f32,
        stream: Stream
    | {
        let gradient = Dense(gradient);
        optimizer::apply_adagrad([parameter, square_sum], gradient, learning_rate, epsilon, stream)
    },
    /// A float32 id must not repeat.
    AdaGradOptimizerSparseUpdate = |
        parameter: Output, ids: Input, rows: Input, square_sum: Output, learning_rate: f32,
        epsilon: f32, stream: Stream
    | {
        let gradient = Sparse { ids, rows };
        optimizer::apply_adagrad([parameter, square_sum], gradient, learning_rate, epsilon, stream)
    },
    /// `output` receives the updated `parameter_rows`, or zeros for padding. `square_sum` is a
    /// table indexed by `ids`, of which none in range may repeat.
    DLGpuAdaGradUpdateIndexedSlices[6..] = |
        ids: Input, rows: Input, parameter_rows: Input, output: Output, learning_rate: f32,
        square_sum: Output, epsilon: f32, stream: Stream
    | {
        let gradient = Slices { ids, rows, parameter_rows };
        optimizer::apply_adagrad([output, square_sum], gradient, learning_rate, epsilon, stream)
    },
    /// Multiplies the two elements of `beta_powers` by the betas.
    BetatsUpdate[6..] = |beta_powers: Output, beta1: f32, beta2: f32, stream: Stream| {
        optimizer::advance_beta_powers(beta_powers, [beta1, beta2], stream)
    },
    /// `beta1_power` and `beta2_power` are the betas raised to the step count.
    AdamOptimizerUpdate[..6] = |
        parameter: Output, gradient: Input, m: Output, v: Output, learning_rate: f32, beta1: f32,
        beta2: f32, beta1_power: f32, beta2_power: f32, epsilon: f32, stream: Stream
    | {
        let beta_powers = Values([beta1_power, beta2_power]);
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], beta_powers, epsilon);
        adam.apply_gradient([parameter, m, v], None, Dense(gradient), stream)
    },
    /// `beta_powers` holds the two betas raised to the step count. `max_v` is null, or selects
    /// AMSGrad and holds the maximum of the bias-corrected `v`.
    AdamOptimizerUpdate[6..] = |
        parameter: Output, gradient: Input, m: Output, v: Output, max_v: Option<Output>,
        learning_rate: f32, beta1: f32, beta2: f32, beta_powers: Input, epsilon: f32, stream: Stream
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        adam.apply_gradient([parameter, m, v], max_v, Dense(gradient), stream)
    },
    /// No id may repeat.
    AdamOptimizerSparseUpdate[..6] = |
        parameter: Output, ids: Input, rows: Input, m: Output, v: Output, learning_rate: f32,
        beta1: f32, beta2: f32, beta1_power: f32, beta2_power: f32, epsilon: f32, stream: Stream
    | {
        let beta_powers = Values([beta1_power, beta2_power]);
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], beta_powers, epsilon);
        adam.apply_gradient([parameter, m, v], None, Sparse { ids, rows }, stream)
    },
    /// A float32 id must not repeat.
    AdamOptimizerSparseUpdate[6..] = |
        parameter: Output, ids: Input, rows: Input, m: Output, v: Output, max_v: Option<Output>,
        learning_rate: f32, beta1: f32, beta2: f32, beta_powers: Input, epsilon: f32, stream: Stream
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        adam.apply_gradient([parameter, m, v], max_v, Sparse { ids, rows }, stream)
    },
    /// `output` receives the updated `parameter_rows`, or zeros for padding. `m`, `v` and `max_v`
    /// are tables indexed by `ids`, of which none in range may repeat.
    DLGpuAdamUpdateIndexedSlices[6..] = |
        ids: Input, rows: Input, parameter_rows: Input, output: Output, learning_rate: f32,
        m: Output, v: Output, max_v: Option<Output>, beta1: f32, beta2: f32, beta_powers: Input,
        epsilon: f32, stream: Stream
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        adam.apply_gradient([output, m, v], max_v, Slices { ids, rows, parameter_rows }, stream)
    },
    AdamWOptimizerUpdate[3..6] = |
        parameter: Output, gradient: Input, m: Output, v: Output, learning_rate: f32, beta1: f32,
        beta2: f32, beta1_power: f32, beta2_power: f32, epsilon: f32, weight_decay: f32,
        stream: Stream
    | {
        let beta_powers = Values([beta1_power, beta2_power]);
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], beta_powers, epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_gradient([parameter, m, v], None, Dense(gradient), stream)
    },
    AdamWOptimizerUpdate[6..] = |
        parameter: Output, gradient: Input, m: Output, v: Output, learning_rate: f32, beta1: f32,
        beta2: f32, beta_powers: Input, epsilon: f32, weight_decay: f32, stream: Stream
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_gradient([parameter, m, v], None, Dense(gradient), stream)
    },
    /// No id may repeat.
    AdamWOptimizerSparseUpdate[3..6] = |
        parameter: Output, ids: Input, rows: Input, m: Output, v: Output, learning_rate: f32,
        beta1: f32, beta2: f32, beta1_power: f32, beta2_power: f32, epsilon: f32, weight_decay: f32,
        stream: Stream
    | {
        let beta_powers = Values([beta1_power, beta2_power]);
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], beta_powers, epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_gradient([parameter, m, v], None, Sparse { ids, rows }, stream)
    },
    /// A float32 id must not repeat.
    AdamWOptimizerSparseUpdate[6..] = |
        parameter: Output, ids: Input, rows: Input, m: Output, v: Output, learning_rate: f32,
        beta1: f32, beta2: f32, beta_powers: Input, epsilon: f32, weight_decay: f32, stream: Stream
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_gradient([parameter, m, v], None, Sparse { ids, rows }, stream)
    },
    /// The trust ratio is the norm of `parameter` over that of Adam's direction without the weight
    /// decay, or 1 if either is 0.
    LambOptimizerUpdate[3..6] = |
        parameter: Output, gradient: Input, m: Output, v: Output, learning_rate: f32, beta1: f32,
        beta2: f32, beta1_power: f32, beta2_power: f32, epsilon: f32, weight_decay: f32,
        stream: Stream
    | {
        let beta_powers = Values([beta1_power, beta2_power]);
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], beta_powers, epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_lamb([parameter, m, v], None, gradient, stream)
    },
    /// The trust ratio is the norm of `parameter` over that of Adam's direction without the weight
    /// decay, or 1 if either is 0.
    LambOptimizerUpdate[6..] = |
        parameter: Output, gradient: Input, m: Output, v: Output, learning_rate: f32, beta1: f32,
        beta2: f32, beta_powers: Input, epsilon: f32, weight_decay: f32, stream: Stream
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_lamb([parameter, m, v], None, gradient, stream)
    },
    /// The norms of the trust ratio cover only the rows that `ids` selects. No id may repeat.
    LambOptimizerSparseUpdate[3..6] = |
        parameter: Output, ids: Input, rows: Input, m: Output, v: Output, learning_rate: f32,
        beta1: f32, beta2: f32, beta1_power: f32, beta2_power: f32, epsilon: f32, weight_decay: f32,
        stream: Stream
    | {
        let beta_powers = Values([beta1_power, beta2_power]);
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], beta_powers, epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_lamb([parameter, m, v], Some(ids), rows, stream)
    },
    /// The norms of the trust ratio cover only the rows that `ids` selects. A float32 id must not
    /// repeat.
    LambOptimizerSparseUpdate[6..] = |
        parameter: Output, ids: Input, rows: Input, m: Output, v: Output, learning_rate: f32,
        beta1: f32, beta2: f32, beta_powers: Input, epsilon: f32, weight_decay: f32, stream: Stream
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        let adam = adam.with_weight_decay(weight_decay);
        adam.apply_lamb([parameter, m, v], Some(ids), rows, stream)
    },
    /// `gradient += weight_decay * parameter`
    cpu_AddL2Regularization = |parameter: Input, gradient: Output, weight_decay: f32| {
        optimizer::add_weight_decay(parameter, gradient, weight_decay, None)
    },
    cpu_SGDOptimizerUpdate = |parameter: Output, gradient: Input, learning_rate: f32| {
        optimizer::apply_sgd(parameter, Dense(gradient), learning_rate, None)
    },
    cpu_SGDOptimizerSparseUpdate = |
        parameter: Output, ids: Input, rows: Input, learning_rate: f32
    | {
        optimizer::apply_sgd(parameter, Sparse { ids, rows }, learning_rate, None)
    },
    /// `output = parameter_rows - learning_rate * rows`, also in rows of padding.
    cpu_SGDUpdateIndexedSlices[6..] = |
        ids: Input, rows: Input, parameter_rows: Input, output: Output, learning_rate: f32
    | {
        let gradient = Slices { ids, rows, parameter_rows };
        optimizer::apply_sgd(output, gradient, learning_rate, None)
    },
    cpu_MomentumOptimizerUpdate = |
        parameter: Output, gradient: Input, velocity: Output, learning_rate: f32, momentum: f32,
        nesterov: u8
    | {
        let optimizer = MomentumOptimizer { learning_rate, momentum, is_nesterov: nesterov != 0 };
        optimizer.apply_dense_gradient([parameter, velocity], gradient, None)
    },
    cpu_AdaGradOptimizerUpdate = |
        parameter: Output, gradient: Input, square_sum: Output, learning_rate: f32, epsilon: f32
    | {
        let gradient = Dense(gradient);
        optimizer::apply_adagrad([parameter, square_sum], gradient, learning_rate, epsilon, None)
    },
    cpu_AdaGradOptimizerSparseUpdate[6..] = |
        parameter: Output, ids: Input, rows: Input, square_sum: Output, learning_rate: f32,
        epsilon: f32
    | {
        let gradient = Sparse { ids, rows };
        optimizer::apply_adagrad([parameter, square_sum], gradient, learning_rate, epsilon, None)
    },
    /// `output` receives the updated `parameter_rows`, or zeros for padding. `square_sum` is a
    /// table indexed by `ids`, of which none in range may repeat.
    cpu_AdaGradUpdateIndexedSlices[6..] = |
        ids: Input, rows: Input, parameter_rows: Input, output: Output, learning_rate: f32,
        square_sum: Output, epsilon: f32
    | {
        let gradient = Slices { ids, rows, parameter_rows };
        optimizer::apply_adagrad([output, square_sum], gradient, learning_rate, epsilon, None)
    },
    /// Multiplies the two elements of `beta_powers` by the betas.
    cpu_BetatsUpdate[6..] = |beta_powers: Output, beta1: f32, beta2: f32| {
        optimizer::advance_beta_powers(beta_powers, [beta1, beta2], None)
    },
    /// `beta1_power` and `beta2_power` are the betas raised to the step count.
    cpu_AdamOptimizerUpdate[..6] = |
        parameter: Output, gradient: Input, m: Output, v: Output, learning_rate: f32, beta1: f32,
        beta2: f32, beta1_power: f32, beta2_power: f32, epsilon: f32
    | {
        let beta_powers = Values([beta1_power, beta2_power]);
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], beta_powers, epsilon);
        adam.apply_gradient([parameter, m, v], None, Dense(gradient), None)
    },
    /// `beta_powers` holds the two betas raised to the step count. `max_v` is null, or selects
    /// AMSGrad and holds the maximum of the bias-corrected `v`.
    cpu_AdamOptimizerUpdate[6..] = |
        parameter: Output, gradient: Input, m: Output, v: Output, max_v: Option<Output>,
        learning_rate: f32, beta1: f32, beta2: f32, beta_powers: Input, epsilon: f32
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        adam.apply_gradient([parameter, m, v], max_v, Dense(gradient), None)
    },
    cpu_AdamOptimizerSparseUpdate[6..] = |
        parameter: Output, ids: Input, rows: Input, m: Output, v: Output, max_v: Option<Output>,
        learning_rate: f32, beta1: f32, beta2: f32, beta_powers: Input, epsilon: f32
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        adam.apply_gradient([parameter, m, v], max_v, Sparse { ids, rows }, None)
    },
    /// `output` receives the updated `parameter_rows`, or zeros for padding. `m`, `v` and `max_v`
    /// are tables indexed by `ids`, of which none in range may repeat.
    cpu_AdamUpdateIndexedSlices[6..] = |
        ids: Input, rows: Input, parameter_rows: Input, output: Output, learning_rate: f32,
        m: Output, v: Output, max_v: Option<Output>, beta1: f32, beta2: f32, beta_powers: Input,
        epsilon: f32
    | {
        let adam = AdamOptimizer::new(learning_rate, [beta1, beta2], Array(beta_powers), epsilon);
        adam.apply_gradient([output, m, v], max_v, Slices { ids, rows, parameter_rows }, None)
    },
};
