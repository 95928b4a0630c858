//! The operators of `reductions.cu`.

use hetu_core::memory::DType;

use super::reduce::Reduction;

/// An entry is `NAME = "operator": state dtype -> output dtype, result for no terms;`.
macro_rules! define_reductions {
    ($(
        $(#[$doc:meta])* $name:ident = $op:literal: $state:ident -> $output:ident, $empty:expr;
    )*) => {
        $($(#[$doc])* pub static $name: Reduction = Reduction {
            entries: define_reductions!(@entry_names $op),
            merge_entries: define_reductions!(@entry_names concat!("Merge<", $op, ">")),
            state_dtype: DType::$state,
            output_dtype: DType::$output,
            empty_result: $empty,
        };)*

        #[test]
        #[ignore = "needs NVRTC"]
        fn kernels_compile() {
            $($name.assert_compiles();)*
        }
    };
    (@entry_names $op:expr) => {[
        [concat!("reduce<", $op, ", 1, false>"), concat!("reduce<", $op, ", 1, true>")],
        [concat!("reduce<", $op, ", 4, false>"), concat!("reduce<", $op, ", 4, true>")],
    ]};
}

define_reductions! {
    /// Multiplied by the constant.
    SUM = "ScaledSum": F32 -> F32, 0.0;
    /// The constant is the number of terms.
    MEAN = "DividedSum": F32 -> F32, f32::NAN;
    PRODUCT = "Product": F32 -> F32, 1.0;
    MAX = "Max": F32 -> F32, f32::NEG_INFINITY;
    MIN = "Min": F32 -> F32, f32::INFINITY;
    NORM_1 = "Norm1": F32 -> F32, 0.0;
    NORM_2 = "Norm2": F32 -> F32, 0.0;
    NORM_P = "NormP": F32 -> F32, 0.0;
    COUNT_BELOW = "CountBelow": F32 -> F32, 0.0;
    NEGATIVE_LOG_LIKELIHOOD = "NegativeLogLikelihood": F32 -> F32, f32::NAN;
    ARG_MAX_F32 = "ArgMax<float>": U64 -> F32, f32::NAN;
    ARG_MAX_I32 = "ArgMax<int>": U64 -> I32, f32::NAN;
    PARTIAL_ARG_MAX = "PartialArgMax": U64 -> I32, f32::NAN;
}
