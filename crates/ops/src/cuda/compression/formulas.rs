//! The formulas of `formulas.cu` and `quantize_formulas.cu`.

use crate::cuda::elementwise::define_ops;

define_ops! {
    "formulas.cu", "quantize_formulas.cu";
    REMAINDER = id_remainder<1, 1, 0, 1>: [I32, I32];
    QUOTIENT = id_quotient<1, 1, 0, 1>: [I32, I32];
    COMPLEMENT_REMAINDER = complement_remainder<1, 1, 0, 1>: [I32, I32];
    PRUNE = prune<1, 0, 1>;
    PRUNE_WITH_MASK = prune_with_mask<2, 0, 1>: [F32, I32];
    MULTIPLY_IN_PLACE = multiply_in_place<1, 1, 0>;
    QUANTIZE<T> = quantize_uniformly<1, 1, 2, 1>: [T, F32];
    QUANTIZE_WITH_SCALES<T> = quantize<1, 2, 1, 1>: [T, F32, F32];
    QUANTIZE_WITH_PAIRS<T> = quantize<1, 3, 0, 1>: [T, F32, F32, F32];
    DEQUANTIZE<T> = dequantize<1, 1, 2>: [F32, T];
    DEQUANTIZE_WITH_SCALES<T> = dequantize<1, 2, 1>: [F32, T, F32];
    DEQUANTIZE_WITH_PAIRS<T> = dequantize<1, 3, 0>: [F32, T, F32, F32];
    ROUND_AND_RESCALE = round_and_rescale<1, 2, 2>;
    ROUND_AND_RESCALE_GRADIENT = round_and_rescale_gradient<1, 1, 1>;
}
