//! Embedding compression.

use hetu_ops::compression::hash::{self, RobeHash};
use hetu_ops::compression::prune;
use hetu_ops::compression::quantize::{self, CodeType, Scaling};
use hetu_ops::compression::sparse_lookup::{SparseFormat, SparseTable};
use hetu_ops::embedding;

use crate::boundary::to_usize;
use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// `y = ids % divisor`, in int32 arithmetic as in C.
    DLGpuModHash[6..] = |ids: IntInput, y: IntOutput, divisor: i32, stream: Stream| {
        hash::compute_remainders(ids, y, divisor, stream)
    },
    /// `y = ids < 0 ? ~ids % divisor : ~ids`
    DLGpuModHashNegative[6..] = |ids: IntInput, y: IntOutput, divisor: i32, stream: Stream| {
        hash::compute_complement_remainders(ids, y, divisor, stream)
    },
    /// `y = ids / divisor`, in int32 arithmetic as in C.
    DLGpuDivHash[6..] = |ids: IntInput, y: IntOutput, divisor: i32, stream: Stream| {
        hash::compute_quotients(ids, y, divisor, stream)
    },
    /// The last axis of `y` gets the int32 digits of each id, the least significant first.
    DLGpuCompoHash[6..] = |
        ids: IntInput, y: IntOutput, digit_count: i32, base: i32, stream: Stream
    | {
        hash::extract_digits(ids, y, to_usize(digit_count, "digit_count")?, base, stream)
    },
    /// Maps the bucket `(id * slopes + biases) mod primes mod bucket_count` to [-1, 1]. With
    /// `is_normal`, adjacent buckets give the Box-Muller transform, whose logarithm has an argument
    /// of at least `epsilon`. The inputs are int32, and their product wraps.
    DLGpuLearnHash[6..] = |
        ids: IntInput, slopes: IntInput, biases: IntInput, primes: IntInput, y: Output,
        bucket_count: i32, is_normal: u8, epsilon: f32, stream: Stream
    | {
        let epsilon = (is_normal != 0).then_some(epsilon);
        hash::encode_dense_hashes(ids, [slopes, biases, primes], y, bucket_count, epsilon, stream)
    },
    /// With `c` the coefficients, element `j` of block `b` of an id's int32 row is
    /// `(c[1] + c[2] * b + c[3] * id + c[4] * slot + j) mod c[0] mod array_len`. The slot is the
    /// id's index along the last axis, or 0 without `uses_slot`.
    DLGpuRobeHash[6..] = |
        ids: IntInput, coefficients: IntInput, y: IntOutput, array_len: i32, width: i32,
        block_count: i32, uses_slot: u8, stream: Stream
    | {
        RobeHash { coefficients, width: to_usize(width, "width")?, uses_slot: uses_slot != 0 }
            .compute_indices(ids, y, array_len, block_count, stream)
    },
    /// Element `j` of an id's row is 1 if `(c[5] + c[6] * j + c[7] * id + c[8] * slot) mod c[0]` is
    /// odd, and otherwise -1.
    DLGpuRobeSign[6..] = |
        ids: IntInput, coefficients: IntInput, y: Output, width: i32, uses_slot: u8, stream: Stream
    | {
        RobeHash { coefficients, width: to_usize(width, "width")?, uses_slot: uses_slot != 0 }
            .compute_signs(ids, y, stream)
    },

    /// Rounds `(x - offset) / scale` to an unsigned code of 8 or 16 bits. If `codes` is a float32
    /// array, here and in the next three functions, its first bytes hold the codes. A table
    /// that is quantized, here or below, holds float32 values whichever 4-byte dtype it declares.
    DLGpuRoundingToInt[6..] = |
        x: Input, codes: Output, scale: f32, offset: f32, bit_count: i32, is_stochastic: u8,
        stream: Stream
    | {
        let codes = CodeType::unsigned(bit_count)?.view_packed_codes(codes)?;
        quantize::quantize(x, &codes, [scale, offset], is_stochastic != 0, stream)
    },
    DLGpuRoundingToSignedInt[6..] = |
        x: Input, codes: Output, scale: f32, offset: f32, bit_count: i32, is_stochastic: u8,
        stream: Stream
    | {
        let codes = CodeType::signed(bit_count)?.view_packed_codes(codes)?;
        quantize::quantize(x, &codes, [scale, offset], is_stochastic != 0, stream)
    },
    /// `y = codes * scale + offset`, for unsigned codes.
    DLGpuDequantize[6..] = |
        codes: Input, y: Output, bit_count: i32, scale: f32, offset: f32, stream: Stream
    | {
        let codes = CodeType::unsigned(bit_count)?.view_packed_codes(codes)?;
        quantize::dequantize(&codes, y, [scale, offset], stream)
    },
    DLGpuDequantizeSigned[6..] = |
        codes: Input, y: Output, bit_count: i32, scale: f32, offset: f32, stream: Stream
    | {
        let codes = CodeType::signed(bit_count)?.view_packed_codes(codes)?;
        quantize::dequantize(&codes, y, [scale, offset], stream)
    },
    /// Rounds stochastically to unsigned codes that span each row's range, and writes the row's
    /// scale and offset to `pairs`.
    DLGpuPrepackEmbedding[6..] = |
        x: Input, codes: Output, pairs: Output, bit_count: i32, stream: Stream
    | {
        quantize::calibrate_and_quantize(x, codes, pairs, CodeType::unsigned(bit_count)?, stream)
    },
    /// Rounds stochastically to signed codes, with a scale for each row.
    DLGpuQuantizeEmbeddingWithScale[6..] = |
        x: Input, scales: Input, codes: Output, offset: f32, bit_count: i32, stream: Stream
    | {
        let codes = CodeType::signed(bit_count)?.view_codes(codes)?;
        quantize::quantize_with_scales(x, scales, &codes, offset, stream)
    },
    /// The codes are unsigned.
    DLGpuUnifiedQuantizedEmbeddingLookup[6..] = |
        codes: Input, ids: Input, y: Output, bit_count: i32, scale: f32, offset: f32, stream: Stream
    | {
        let codes = CodeType::unsigned(bit_count)?.view_codes(codes)?;
        quantize::gather_rows(&codes, Scaling::Uniform([scale, offset]), ids, y, stream)
    },
    /// `pairs` has a scale and an offset for each row of the unsigned `codes`.
    DLGpuQuantizedEmbeddingLookup[6..] = |
        codes: Input, ids: Input, y: Output, pairs: Input, bit_count: i32, stream: Stream
    | {
        let codes = CodeType::unsigned(bit_count)?.view_codes(codes)?;
        quantize::gather_rows(&codes, Scaling::RowPairs(pairs), ids, y, stream)
    },
    /// `scales` has an element for each row of the signed `codes`.
    DLGpuQuantizedEmbeddingLookupWithScale[6..] = |
        codes: Input, ids: Input, scales: Input, y: Output, bit_count: i32, offset: f32,
        stream: Stream
    | {
        let codes = CodeType::signed(bit_count)?.view_codes(codes)?;
        quantize::gather_rows(&codes, Scaling::Scales(scales, offset), ids, y, stream)
    },
    /// Rounds `x[r]` to the unsigned `codes[ids[r]]`. No id in range may repeat.
    DLGpuAssignQuantizedEmbeddingUnified[6..] = |
        codes: Output, ids: Input, x: Input, scale: f32, offset: f32, bit_count: i32,
        is_stochastic: u8, stream: Stream
    | {
        let codes = CodeType::unsigned(bit_count)?.view_codes(codes)?;
        let scaling = Scaling::Uniform([scale, offset]);
        quantize::assign_rows(&codes, scaling, ids, x, is_stochastic != 0, stream)
    },
    /// The same, with a scale and an offset in `pairs` for each row of `codes`.
    DLGpuAssignQuantizedEmbedding[6..] = |
        codes: Output, ids: Input, x: Input, pairs: Input, bit_count: i32, is_stochastic: u8,
        stream: Stream
    | {
        let codes = CodeType::unsigned(bit_count)?.view_codes(codes)?;
        quantize::assign_rows(&codes, Scaling::RowPairs(pairs), ids, x, is_stochastic != 0, stream)
    },
    /// The same, with signed codes and a scale for each id.
    DLGPUAssignALPTEmbedding[6..] = |
        codes: Output, ids: Input, x: Input, scales: Input, offset: f32, bit_count: i32,
        is_stochastic: u8, stream: Stream
    | {
        let codes = CodeType::signed(bit_count)?.view_codes(codes)?;
        let scaling = Scaling::Scales(scales, offset);
        quantize::assign_rows(&codes, scaling, ids, x, is_stochastic != 0, stream)
    },
    /// `y = round(x) * scales + offset`, with a scale for each row, and `x` clamped to the signed
    /// codes.
    DLGpuLSQRounding[6..] = |
        x: Input, scales: Input, y: Output, bit_count: i32, offset: f32, stream: Stream
    | {
        quantize::round_and_rescale(x, scales, y, CodeType::signed(bit_count)?, offset, stream)
    },
    /// `round(x) - x` within the range of the signed codes, and the nearest code outside it.
    DLGpuLSQRoundingGradient[6..] = |x: Input, y: Output, bit_count: i32, stream: Stream| {
        quantize::compute_scale_gradient(x, y, CodeType::signed(bit_count)?, stream)
    },

    /// Zeroes the elements whose magnitude is below `threshold`.
    DLGpuSetLessThan[6..] = |x: Output, threshold: f32, stream: Stream| {
        prune::prune_small_values(x, None, threshold, stream)
    },
    /// The same; the int32 `mask` is 0 for those elements, and 1 for the others.
    DLGpuSetMaskLessThan[6..] = |x: Output, mask: IntOutput, threshold: f32, stream: Stream| {
        prune::prune_small_values(x, Some(mask), threshold, stream)
    },
    /// `x[r] *= factors[groups[r]]`
    DLGpuMultiplyGroupingAlpha[6..] = |x: Output, groups: Input, factors: Input, stream: Stream| {
        prune::scale_by_group(x, groups, factors, stream)
    },
    /// `table[ids[r]] = rows[r]`, for int32 arrays. If an id repeats, each element comes from any
    /// one of its rows.
    DLGpuSparseSet[6..] = |table: IntOutput, ids: Input, rows: IntInput, stream: Stream| {
        embedding::assign_rows(table, ids, rows, stream)
    },
    /// The last axis of `y` gives the width of the table.
    DLGpuCSREmbeddingLookUp[6..] = |
        values: Input, offsets: IntInput, columns: IntInput, ids: Input, y: Output, stream: Stream
    | {
        SparseTable { format: SparseFormat::Csr, values, rows: offsets, columns }
            .gather_rows(ids, y, stream)
    },
    /// `rows` must be in ascending order.
    DLGpuCOOEmbeddingLookUp[6..] = |
        values: Input, rows: IntInput, columns: IntInput, ids: Input, y: Output, stream: Stream
    | {
        SparseTable { format: SparseFormat::Coo, values, rows, columns }.gather_rows(ids, y, stream)
    },
};
