//! The elementwise functions that go with reductions.

use super::elementwise::define_ops;

define_ops! {
    "power.cu", "reduce_formulas.cu";
    NORM_GRADIENT = norm_gradient<1, 3, 0, 1>;
    IS_MAGNITUDE_BELOW = is_magnitude_below<1, 2, 0>;
}
