//! Mixture of experts: moves tokens to and from the experts' slots, and supports the gates.
//!
//! `slots` is a matrix with `capacity` rows for each expert, and `tokens` one with a row for each
//! token. Indices are float32 values.

use hetu_core::Result;
use hetu_core::device::Stream;
use smallvec::SmallVec;

use crate::cuda::gather::{Addressing, Route, RowMap, ScatterMode};
use crate::cuda::{self, CudaStream};
use crate::layout::transpose_array;
use crate::reduce::compute_sum;
use crate::tensor::View;
use crate::tensor::shape::{ensure_shape, ensure_shapes, get_fixed_shape};

/// One choice of expert for each token. A token is dropped if its expert is negative or its
/// location is at least the capacity.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub experts: &'a View<'a>,
    /// The token's row among those of its expert.
    pub locations: &'a View<'a>,
    /// The factor for each token; `None` stands for ones.
    pub gates: Option<&'a View<'a>>,
}

impl<'a> Choice<'a> {
    pub fn new(experts: &'a View, locations: &'a View, gates: Option<&'a View>) -> Self {
        Self { experts, locations, gates }
    }
}

/// Copies each token to its slots, and zeros the other slots. Of the tokens that share a slot, the
/// last one of the last choice stays.
pub fn dispatch_tokens(
    tokens: &View,
    choices: &[Choice],
    capacity: i32,
    slots: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_row_map(tokens, choices, capacity, slots, |map| {
        map.scatter_rows(tokens, slots, ScatterMode::Replace, CudaStream::from_stream(stream)?)
    })
}

/// Sets each token to the sum of its slots, each times its gate.
pub fn combine_tokens(
    slots: &View,
    choices: &[Choice],
    capacity: i32,
    tokens: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_row_map(tokens, choices, capacity, slots, |map| {
        map.gather_rows(slots, tokens, CudaStream::from_stream(stream)?)
    })
}

/// The gradient of [`combine_tokens`] for the slots.
pub fn run_combine_backward(
    dtokens: &View,
    choices: &[Choice],
    capacity: i32,
    dslots: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_row_map(dtokens, choices, capacity, dslots, |map| {
        map.scatter_rows(dtokens, dslots, ScatterMode::Sum, CudaStream::from_stream(stream)?)
    })
}

/// The gradient of [`combine_tokens`] for the gates of one choice.
pub fn run_gate_backward(
    [dtokens, slots]: [&View; 2],
    choice: Choice,
    capacity: i32,
    dgates: &View,
    stream: Option<Stream>,
) -> Result<()> {
    with_row_map(dtokens, &[choice], capacity, slots, |map| {
        ensure_shape(dgates, &dtokens.shape()[..1])?;
        map.dot_rows(dtokens, slots, dgates, CudaStream::from_stream(stream)?)
    })
}

fn with_row_map(
    tokens: &View,
    choices: &[Choice],
    capacity: i32,
    slots: &View,
    body: impl FnOnce(RowMap) -> Result<()>,
) -> Result<()> {
    let ([token_count, width], [slot_count, _]) =
        (get_fixed_shape(tokens)?, get_fixed_shape(slots)?);
    ensure_shape(slots, &[slot_count, width])?;
    let (major_len, minor_len) = divide_evenly(slot_count, "slots", capacity, "capacity")?;
    let mut routes = SmallVec::<[_; 2]>::new();
    for &Choice { experts, locations, gates } in choices {
        ensure_shapes([experts, locations, gates.unwrap_or(experts)], &[token_count])?;
        routes.push(Route { major: experts, minor: Some(locations), weights: gates });
    }
    let addressing = Addressing::ByRow { major_len, minor_len, width, can_drop: true };
    body(RowMap { routes: &routes, addressing })
}

/// Returns the quotient and the divisor. `unit` says what `total` counts.
fn divide_evenly(total: usize, unit: &str, divisor: i32, name: &str) -> Result<(usize, usize)> {
    ensure!(
        divisor > 0 && total.is_multiple_of(divisor as usize),
        "`{name}` is {divisor}; expected a positive divisor of the {total} {unit}"
    );
    Ok((total / divisor as usize, divisor as usize))
}

/// The two reorderings of rows on the first GPU of a node in a hierarchical all-to-all.
#[derive(Clone, Copy)]
pub enum Regrouping {
    /// From (source GPU, target node, target GPU) to (target node, target GPU, source GPU).
    BeforeExchange,
    /// From (source node, target GPU, source GPU) to (target GPU, source node, source GPU).
    AfterExchange,
}

/// `gpu_count` counts the GPUs of one node.
pub fn regroup_rows(
    x: &View,
    regrouping: Regrouping,
    [node_count, gpu_count]: [i32; 2],
    y: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let shape @ [row_count, _] = get_fixed_shape(x)?;
    ensure!(y.shape() == shape, "`y` has shape {:?}; expected {shape:?}", y.shape());
    let (rows, nodes) = divide_evenly(row_count, "rows", node_count, "node_count")?;
    let (rows, gpus) = divide_evenly(rows, "rows for each node", gpu_count, "gpu_count")?;
    let (rows, _) = divide_evenly(rows, "rows for each GPU", gpu_count, "gpu_count")?;
    let (x_lengths, y_lengths, permutation) = match regrouping {
        Regrouping::BeforeExchange => {
            ([gpus, nodes, gpus, rows], [nodes, gpus, gpus, rows], [1, 2, 0, 3, 4])
        }
        Regrouping::AfterExchange => {
            ([nodes, gpus, gpus, rows], [gpus, nodes, gpus, rows], [1, 0, 2, 3, 4])
        }
    };
    let (x, y) = (x.split_axis(0, &x_lengths)?, y.split_axis(0, &y_lengths)?);
    transpose_array(&x, &permutation, &y, stream)
}

/// Sums each of `group_count` equal ranges of the columns of `gates`.
pub fn sum_groups(
    gates: &View,
    group_count: i32,
    sums: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let [_, width] = get_fixed_shape(gates)?;
    let (group_width, group_count) = divide_evenly(width, "experts", group_count, "group_count")?;
    compute_sum(&gates.split_axis(1, &[group_count, group_width])?, &[2], sums, stream)
}

/// Computes by how much each gate outside a token's group exceeds that of its expert, and 0 for the
/// other gates. With `dy`, computes the gradient of that for `gates`.
pub fn apply_alignment_hinge(
    inputs @ [gates, groups, experts]: [&View; 3],
    dy: Option<&View>,
    group_count: i32,
    output: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let shape @ [token_count, width] = get_fixed_shape(gates)?;
    ensure_shapes([output, dy.unwrap_or(gates)], &shape)?;
    ensure_shapes([groups, experts], &[token_count])?;
    let (_, group_count) = divide_evenly(width, "experts", group_count, "group_count")?;
    cuda::moe::apply_hinge(inputs, dy, group_count, output, CudaStream::from_stream(stream)?)
}
