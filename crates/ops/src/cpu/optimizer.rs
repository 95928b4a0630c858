//! Parameter updates on the CPU.
//!
//! A formula maps a parameter and its state, its gradient, and the constants to the new parameter
//! and state. Each rounds exactly as the function of the same name in `cuda/optimizer.cu`.

use hetu_core::Result;

use super::embedding::{iter_with_prefetch, read_row_indices};
use super::with_slices;
use crate::tensor::View;
use crate::tensor::shape::{ensure_shape, ensure_shapes, get_table_shape};

#[inline]
pub fn apply_sgd([parameter]: [f32; 1], gradient: f32, [learning_rate]: [f32; 1]) -> [f32; 1] {
    [parameter - learning_rate * gradient]
}

#[inline]
pub fn apply_momentum(
    [parameter, velocity]: [f32; 2],
    gradient: f32,
    [learning_rate, momentum]: [f32; 2],
) -> [f32; 2] {
    let velocity = momentum * velocity - learning_rate * gradient;
    [parameter + velocity, velocity]
}

#[inline]
pub fn apply_nesterov(
    [parameter, velocity]: [f32; 2],
    gradient: f32,
    [learning_rate, momentum]: [f32; 2],
) -> [f32; 2] {
    let step = learning_rate * gradient;
    let velocity = momentum * (velocity - step);
    [parameter + (velocity - step), velocity]
}

#[inline]
pub fn apply_adagrad(
    [parameter, square_sum]: [f32; 2],
    gradient: f32,
    [learning_rate, epsilon]: [f32; 2],
) -> [f32; 2] {
    let square_sum = square_sum + gradient * gradient;
    [parameter - learning_rate * gradient / (square_sum.sqrt() + epsilon), square_sum]
}

#[inline]
pub fn apply_adam([parameter, m, v]: [f32; 3], gradient: f32, constants: [f32; 7]) -> [f32; 3] {
    let [parameter, m, v, _] = apply_amsgrad([parameter, m, v, 0.0], gradient, constants);
    [parameter, m, v]
}

#[inline]
pub fn apply_amsgrad(
    [parameter, m, v, max_v]: [f32; 4],
    gradient: f32,
    [beta1_power, beta2_power, beta1, beta2, epsilon, learning_rate, weight_decay]: [f32; 7],
) -> [f32; 4] {
    let m = beta1 * m + (1.0 - beta1) * gradient;
    let v = beta2 * v + (1.0 - beta2) * gradient * gradient;
    let max_v = max_v.max(v * (1.0 / (1.0 - beta2_power)));
    let direction = m * (1.0 / (1.0 - beta1_power)) / (max_v.sqrt() + epsilon);
    [parameter - learning_rate * (direction + weight_decay * parameter), m, v, max_v]
}

/// `arrays` is the parameters and their state.
pub fn update_dense<const N: usize>(
    arrays: [&View; N],
    gradient: &View,
    formula: impl Fn([f32; N], f32) -> [f32; N],
) -> Result<()> {
    ensure_shapes(arrays, arrays[0].shape())?;
    ensure_shape(gradient, arrays[0].shape())?;
    with_slices(arrays, [gradient], |arrays, [gradient]| update_range(arrays, gradient, &formula))
}

/// Updates each row of `tables` that `ids` selects once, from the sum of its gradients in `rows`.
pub fn update_table_rows<const N: usize>(
    tables: [&View; N],
    [ids, rows]: [&View; 2],
    formula: impl Fn([f32; N], f32) -> [f32; N],
) -> Result<()> {
    let table_shape @ [row_count, width] = get_table_shape(tables[0], ids, rows)?;
    ensure_shapes(tables, &table_shape)?;
    let indices = read_row_indices(ids, row_count)?.into_iter().enumerate();
    let mut entries: Vec<_> = indices.filter_map(|(row, index)| Some((index?, row))).collect();
    entries.sort_unstable();
    with_slices(tables, [rows], |mut tables, [rows]| {
        let mut gradient = vec![0.0; width];
        let segments = entries.chunk_by(|a, b| a.0 == b.0);
        let indices: Vec<_> = segments.clone().map(|segment| Some(segment[0].0)).collect();
        let starts = tables.each_ref().map(|table| table.as_ptr());
        for (segment, index) in segments.zip(iter_with_prefetch(&indices, &starts, width).flatten())
        {
            gradient.fill(0.0);
            for &(_, row) in segment {
                gradient.iter_mut().zip(&rows[row * width..]).for_each(|(sum, x)| *sum += x);
            }
            let offset = index * width;
            update_range(tables.each_mut().map(|table| &mut table[offset..]), &gradient, &formula);
        }
    })
}

/// `arrays[0]` receives the updated `parameter_rows`, or zeros for padding. The other arrays, of
/// which there is at least one, are tables of state.
pub fn update_slices<const N: usize>(
    arrays: [&View; N],
    [ids, rows, parameter_rows]: [&View; 3],
    formula: impl Fn([f32; N], f32) -> [f32; N],
) -> Result<()> {
    ensure_shapes([arrays[0], parameter_rows], rows.shape())?;
    let [row_count, width] = get_table_shape(arrays[N - 1], ids, rows)?;
    arrays[1..].iter().try_for_each(|table| ensure_shape(table, &[row_count, width]))?;
    let indices = read_row_indices(ids, row_count)?;
    with_slices(arrays, [rows, parameter_rows], |mut arrays, inputs| {
        let starts = arrays.each_ref().map(|array| array.as_ptr());
        for (row, index) in iter_with_prefetch(&indices, &starts[1..], width).enumerate() {
            let Some(index) = index else {
                arrays[0][row * width..][..width].fill(0.0);
                continue;
            };
            let [gradient, parameter] = inputs.map(|values| &values[row * width..][..width]);
            let mut offsets = std::iter::once(row).chain(std::iter::repeat(index));
            let ranges = arrays
                .each_mut()
                .map(|array| &mut array[offsets.next().unwrap_or_default() * width..][..width]);
            ranges[0].copy_from_slice(parameter);
            update_range(ranges, gradient, &formula);
        }
    })
}

/// Updates the first `gradient.len()` elements of `arrays`.
#[inline]
pub fn update_range<const N: usize>(
    arrays: [&mut [f32]; N],
    gradient: &[f32],
    formula: &impl Fn([f32; N], f32) -> [f32; N],
) {
    let mut arrays = arrays.map(|array| &mut array[..gradient.len()]);
    for (index, &gradient) in gradient.iter().enumerate() {
        let values = formula(std::array::from_fn(|operand| arrays[operand][index]), gradient);
        arrays.iter_mut().zip(values).for_each(|(array, value)| array[index] = value);
    }
}
