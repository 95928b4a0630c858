//! Convolution on the CPU, as im2col and one matrix product for each image.
//!
//! An image unfolds to a patch matrix, with a row for each weight of a filter and a column for each
//! output position.

use std::num::NonZero;

use crate::params::{ConvParams, ConvPass};

/// Below about this many multiplications, starting a thread costs more than it saves.
const MIN_MULTIPLICATIONS_PER_THREAD: usize = 1 << 22;
/// The filter gradient sums this many groups of images separately, so that its bits do not depend
/// on the number of threads.
const PARTIAL_SUM_COUNT: usize = 16;

/// The inputs are in the order of [`ConvPass::order_operands`].
pub fn run_convolution(params: &ConvParams, inputs: [&[f32]; 2], output: &mut [f32]) {
    let [batch_size, ..] = params.x_shape;
    let [_, filter_count, y_height, y_width] = params.y_shape;
    let [x_len, filter_len] = [params.x_shape, params.filter_shape].map(|[_, c, h, w]| c * h * w);
    let position_count = y_height * y_width;
    let y_len = filter_count * position_count;
    let get_y_matrix =
        |y, index| Matrix::new(get_chunk(y, index, y_len), filter_count, position_count);
    match params.pass {
        ConvPass::Forward => {
            let [x, filters] = inputs;
            let filters = Matrix::new(filters, filter_count, filter_len);
            for_each_chunk_in_parallel(params, output, y_len, |image_index, y, patches| {
                unfold_image(params, get_chunk(x, image_index, x_len), patches);
                filters.multiply_into(Matrix::new(patches, filter_len, position_count), 0.0, y);
            });
        }
        ConvPass::DataGradient => {
            let [filters, dy] = inputs;
            let filters = Matrix::new(filters, filter_count, filter_len).to_transposed();
            for_each_chunk_in_parallel(params, output, x_len, |image_index, dx, patches| {
                filters.multiply_into(get_y_matrix(dy, image_index), 0.0, patches);
                fold_patches(params, patches, dx);
            });
        }
        ConvPass::FilterGradient => {
            let [x, dy] = inputs;
            let group_size = batch_size.div_ceil(PARTIAL_SUM_COUNT);
            let mut sums = vec![0.0; batch_size.div_ceil(group_size) * output.len()];
            for_each_chunk_in_parallel(params, &mut sums, output.len(), |group, sum, patches| {
                for image_index in (group * group_size..batch_size).take(group_size) {
                    unfold_image(params, get_chunk(x, image_index, x_len), patches);
                    let patches = Matrix::new(patches, filter_len, position_count).to_transposed();
                    get_y_matrix(dy, image_index).multiply_into(patches, 1.0, sum);
                }
            });
            output.fill(0.0);
            for sum in sums.chunks(output.len()) {
                output.iter_mut().zip(sum).for_each(|(total, term)| *total += term);
            }
        }
    }
}

fn get_chunk(values: &[f32], index: usize, chunk_len: usize) -> &[f32] {
    &values[index * chunk_len..][..chunk_len]
}

/// Calls `body` with the index of each chunk of `output`, the chunk, and a patch matrix that is
/// initially zero. The threads exit before this returns, so a later `fork` finds none.
fn for_each_chunk_in_parallel(
    params: &ConvParams,
    output: &mut [f32],
    chunk_len: usize,
    body: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) {
    let ConvParams { x_shape, filter_shape, y_shape, .. } = params;
    let patches_len = filter_shape[1..].iter().product::<usize>() * y_shape[2] * y_shape[3];
    let multiplication_count = (patches_len * x_shape[0]).saturating_mul(filter_shape[0]);
    let thread_count = match multiplication_count / MIN_MULTIPLICATIONS_PER_THREAD {
        0 | 1 => 1,
        limit => limit.min(std::thread::available_parallelism().map_or(1, NonZero::get)),
    };
    let chunks_per_thread = (output.len() / chunk_len).div_ceil(thread_count);
    let process_partition = |(thread_index, partition): (usize, &mut [f32])| {
        let mut patches = vec![0.0; patches_len];
        (thread_index * chunks_per_thread..)
            .zip(partition.chunks_mut(chunk_len))
            .for_each(|(index, chunk)| body(index, chunk, &mut patches));
    };
    std::thread::scope(|scope| {
        let mut partitions = output.chunks_mut(chunks_per_thread * chunk_len).enumerate();
        let first_partition = partitions.next();
        for partition in partitions {
            scope.spawn(|| process_partition(partition));
        }
        first_partition.into_iter().for_each(process_partition);
    });
}

/// im2col. Does not write the elements of `patches` that correspond to padding.
fn unfold_image(params: &ConvParams, image: &[f32], patches: &mut [f32]) {
    for_each_run(params, |image_offset, patch_offset, len| match params.window.stride[1] {
        1 => patches[patch_offset..][..len].copy_from_slice(&image[image_offset..][..len]),
        stride => {
            (0..len).for_each(|i| patches[patch_offset + i] = image[image_offset + i * stride])
        }
    });
}

/// col2im.
fn fold_patches(params: &ConvParams, patches: &[f32], image: &mut [f32]) {
    image.fill(0.0);
    for_each_run(params, |image_offset, patch_offset, len| {
        let terms = &patches[patch_offset..][..len];
        match params.window.stride[1] {
            1 => image[image_offset..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term),
            stride => (0..len).for_each(|i| image[image_offset + i * stride] += terms[i]),
        }
    });
}

/// Calls `visit` with the image offset, the patch offset and the length of each run of consecutive
/// patch elements that come from one image row.
fn for_each_run(params: &ConvParams, mut visit: impl FnMut(usize, usize, usize)) {
    let [_, channel_count, height, width] = params.x_shape;
    let [_, _, y_height, y_width] = params.y_shape;
    let window = params.window;
    let [filter_height, filter_width] = window.size;
    let to_input_index = |axis: usize, output_index: usize, offset: usize| {
        output_index * window.stride[axis] + offset - window.padding[axis]
    };
    for weight_index in 0..channel_count * filter_height * filter_width {
        let (outer, filter_column) = (weight_index / filter_width, weight_index % filter_width);
        let (channel, filter_row) = (outer / filter_height, outer % filter_height);
        let y_columns = window.get_output_range(1, filter_column, y_width, width);
        if y_columns.is_empty() {
            continue;
        }
        for y_row in window.get_output_range(0, filter_row, y_height, height) {
            let image_offset = (channel * height + to_input_index(0, y_row, filter_row)) * width
                + to_input_index(1, y_columns.start, filter_column);
            let patch_offset = (weight_index * y_height + y_row) * y_width + y_columns.start;
            visit(image_offset, patch_offset, y_columns.len());
        }
    }
}

#[derive(Clone, Copy)]
struct Matrix<'a> {
    elements: &'a [f32],
    /// The length and stride of the rows, and of the columns.
    axes: [(usize, isize); 2],
}

impl<'a> Matrix<'a> {
    fn new(elements: &'a [f32], row_count: usize, column_count: usize) -> Self {
        assert_eq!(elements.len(), row_count * column_count);
        Self { elements, axes: [(row_count, column_count as isize), (column_count, 1)] }
    }

    fn to_transposed(self) -> Self {
        Self { axes: [self.axes[1], self.axes[0]], ..self }
    }

    /// `output = self * other + beta * output`
    fn multiply_into(self, other: Matrix, beta: f32, output: &mut [f32]) {
        let [(m, a_row_stride), (k, a_column_stride)] = self.axes;
        let [(b_row_count, b_row_stride), (n, b_column_stride)] = other.axes;
        assert_eq!((k, output.len()), (b_row_count, m * n));
        // SAFETY: each slice has exactly as many elements as its axes address.
        unsafe {
            matrixmultiply::sgemm(
                m,
                k,
                n,
                1.0,
                self.elements.as_ptr(),
                a_row_stride,
                a_column_stride,
                other.elements.as_ptr(),
                b_row_stride,
                b_column_stride,
                beta,
                output.as_mut_ptr(),
                n as isize,
                1,
            );
        }
    }
}
