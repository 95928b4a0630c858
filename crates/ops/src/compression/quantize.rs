//! Tables of 8- or 16-bit integer codes, where `value = code * scale + offset`.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::memory::DType;

use crate::cuda::CudaStream;
use crate::cuda::compression::calibrate::{self, CalibrateArgs};
use crate::cuda::compression::formulas::*;
use crate::cuda::elementwise::{ElementwiseOp, IndexedOperand};
use crate::seed::take_global_seed;
use crate::tensor::operands::{InPlace, with_contiguous_typed};
use crate::tensor::shape::{ensure_shape, get_fixed_shape};
use crate::tensor::{Dims, View};

/// The integer type of a code.
#[derive(Clone, Copy)]
pub struct CodeType(DType);

impl CodeType {
    pub fn signed(bit_count: i32) -> Result<Self> {
        Self::select(bit_count, [DType::I8, DType::I16])
    }

    pub fn unsigned(bit_count: i32) -> Result<Self> {
        Self::select(bit_count, [DType::U8, DType::U16])
    }

    fn select(bit_count: i32, dtypes: [DType; 2]) -> Result<Self> {
        ensure!(matches!(bit_count, 8 | 16), "`bit_count` is {bit_count}; expected 8 or 16");
        Ok(Self(dtypes[usize::from(bit_count == 16)]))
    }

    /// Views an array as codes, whichever sign it declares.
    pub fn view_codes<'a>(self, codes: &View<'a>) -> Result<View<'a>> {
        let (actual, bit_count) = (codes.dtype(), 8 * self.0.size());
        ensure!(
            actual.size() == self.0.size(),
            "`codes` has dtype {actual}; expected {bit_count}-bit integers"
        );
        Ok(codes.clone().reinterpret_as(self.0))
    }

    /// [`Self::view_codes`], except that a contiguous float32 array holds the codes in its first
    /// bytes. Hetu's executor allocates such an array for the output of a quantization.
    pub fn view_packed_codes<'a>(self, codes: &View<'a>) -> Result<View<'a>> {
        if codes.dtype() != DType::F32 || !codes.is_contiguous() {
            return self.view_codes(codes);
        }
        let shape: Dims<i64> = codes.shape().iter().map(|&len| len as i64).collect();
        // SAFETY: a code is smaller than a float32, so the result is a prefix of `codes`.
        unsafe { View::from_raw_parts(codes.location(), codes.address(), self.0, &shape, None) }
    }
}

/// Stochastic rounding is unbiased, and draws from the global random state. The other kind rounds
/// half up.
pub fn quantize(
    x: &View,
    codes: &View,
    scale_and_offset: [f32; 2],
    is_stochastic: bool,
    stream: Option<Stream>,
) -> Result<()> {
    let x = view_as_float32(x);
    select_rounding(QUANTIZE, is_stochastic).apply([codes], [&x], scale_and_offset, stream)
}

pub fn dequantize(
    codes: &View,
    y: &View,
    scale_and_offset: [f32; 2],
    stream: Option<Stream>,
) -> Result<()> {
    DEQUANTIZE.apply([y], [codes], scale_and_offset, stream)
}

/// Rounds stochastically, with a scale for each row.
pub fn quantize_with_scales(
    x: &View,
    scales: &View,
    codes: &View,
    offset: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let (scales, x) = (broadcast_over_rows(scales, x)?, view_as_float32(x));
    select_rounding(QUANTIZE_WITH_SCALES, true).apply([codes], [&x, &scales], [offset], stream)
}

/// Writes to `pairs` the scale and the offset that map the range of each row to all unsigned codes,
/// and rounds stochastically.
pub fn calibrate_and_quantize(
    x: &View,
    codes: &View,
    pairs: &View,
    code_type: CodeType,
    stream: Option<Stream>,
) -> Result<()> {
    let (cuda, codes) = (CudaStream::from_stream(stream)?, code_type.view_codes(codes)?);
    let x = &view_as_float32(x);
    let shape @ [row_count, width] = get_fixed_shape(x)?;
    ensure_shape(&codes, &shape)?;
    ensure_shape(pairs, &[row_count, 2])?;
    let (outputs, inputs) = ([(&codes, code_type.0), (pairs, DType::F32)], [(x, DType::F32)]);
    with_contiguous_typed(
        outputs,
        inputs,
        InPlace::Unsupported,
        stream,
        |[codes, pairs], [values]| {
            let args =
                CalibrateArgs { codes, pairs, values, row_count, width, seed: take_global_seed() };
            // SAFETY: the arrays are contiguous and disjoint, with the validated sizes and dtypes.
            unsafe { calibrate::quantize_rows(&args, code_type.0, cuda) }
        },
    )
}

/// How the codes of a table map to values.
#[derive(Clone, Copy)]
pub enum Scaling<'a> {
    /// The scale and the offset of all rows.
    Uniform([f32; 2]),
    /// A scale and an offset for each row of the table.
    RowPairs(&'a View<'a>),
    /// Scales, and the offset of all rows.
    Scales(&'a View<'a>, f32),
}

/// `y[r]` is the value of `codes[ids[r]]`. [`Scaling::Scales`] has a scale for each row of `codes`.
pub fn gather_rows(
    codes: &View,
    scaling: Scaling,
    ids: &View,
    y: &View,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let (outputs, codes) = ([IndexedOperand::rows(y)], IndexedOperand::table(codes));
    match scaling {
        Scaling::Uniform(pair) => DEQUANTIZE.apply_indexed(outputs, [codes], ids, pair, cuda),
        Scaling::RowPairs(pairs) => {
            let columns = split_pairs(pairs)?;
            let [scales, offsets] = columns.each_ref().map(IndexedOperand::table_scalars);
            DEQUANTIZE_WITH_PAIRS.apply_indexed(outputs, [codes, scales, offsets], ids, [], cuda)
        }
        Scaling::Scales(scales, offset) => {
            let inputs = [codes, IndexedOperand::table_scalars(scales)];
            DEQUANTIZE_WITH_SCALES.apply_indexed(outputs, inputs, ids, [offset], cuda)
        }
    }
}

/// `codes[ids[r]]` is the code of `x[r]`. [`Scaling::Scales`] has a scale for each id. No id in
/// range may repeat.
pub fn assign_rows(
    codes: &View,
    scaling: Scaling,
    ids: &View,
    x: &View,
    is_stochastic: bool,
    stream: Option<Stream>,
) -> Result<()> {
    let cuda = CudaStream::from_stream(stream)?;
    let (outputs, rows) = ([IndexedOperand::table(codes)], IndexedOperand::rows(x));
    match scaling {
        Scaling::Uniform(pair) => {
            select_rounding(QUANTIZE, is_stochastic).apply_indexed(outputs, [rows], ids, pair, cuda)
        }
        Scaling::RowPairs(pairs) => {
            let columns = split_pairs(pairs)?;
            let [scales, offsets] = columns.each_ref().map(IndexedOperand::table_scalars);
            let op = select_rounding(QUANTIZE_WITH_PAIRS, is_stochastic);
            op.apply_indexed(outputs, [rows, scales, offsets], ids, [], cuda)
        }
        Scaling::Scales(scales, offset) => {
            let inputs = [rows, IndexedOperand::row_scalars(scales)];
            let op = select_rounding(QUANTIZE_WITH_SCALES, is_stochastic);
            op.apply_indexed(outputs, inputs, ids, [offset], cuda)
        }
    }
}

fn select_rounding<const I: usize, const C: usize>(
    op: ElementwiseOp<1, I, C, 1>,
    is_stochastic: bool,
) -> ElementwiseOp<1, I, C> {
    op.with_integers([is_stochastic.into()]).with_seed(take_global_seed())
}

/// Hetu declares a table's initial float32 values with the dtype of its codes, widened to 32 bits.
fn view_as_float32<'a>(x: &View<'a>) -> View<'a> {
    let dtype = if x.element_size() == size_of::<f32>() { DType::F32 } else { x.dtype() };
    x.clone().reinterpret_as(dtype)
}

/// Returns the scales and the offsets.
fn split_pairs<'a>(pairs: &View<'a>) -> Result<[View<'a>; 2]> {
    let shape = pairs.shape();
    ensure!(matches!(shape, [_, 2]), "`pairs` has shape {shape:?}; expected rows of 2 elements");
    Ok([pairs.slice_axis(1, 0, 1)?, pairs.slice_axis(1, 1, 1)?])
}

/// `scales` has the leading axes of `x`, and may have a last axis of length 1.
fn broadcast_over_rows<'a>(scales: &View<'a>, x: &View) -> Result<View<'a>> {
    scales.broadcast_axes(x.shape(), &[x.ndim().saturating_sub(1)])
}

/// `y = round(x) * scale + offset`, with a scale for each row, and `x` clamped to the signed codes.
pub fn round_and_rescale(
    x: &View,
    scales: &View,
    y: &View,
    code_type: CodeType,
    offset: f32,
    stream: Option<Stream>,
) -> Result<()> {
    let scales = broadcast_over_rows(scales, x)?;
    ROUND_AND_RESCALE.apply([y], [x, &scales], [get_code_bound(code_type), offset], stream)
}

/// The derivative of [`round_and_rescale`] by the scale, where `x` is a value divided by the scale
/// and rounding has slope 1.
pub fn compute_scale_gradient(
    x: &View,
    y: &View,
    code_type: CodeType,
    stream: Option<Stream>,
) -> Result<()> {
    ROUND_AND_RESCALE_GRADIENT.apply([y], [x], [get_code_bound(code_type)], stream)
}

/// Signed codes are in `-bound..bound`.
fn get_code_bound(code_type: CodeType) -> f32 {
    (1 << (8 * code_type.0.size() - 1)) as f32
}
