//! The formulas of the initializers and of dropout, which are in `random_ops.cu`.

use super::elementwise::define_ops;

define_ops! {
    "random_ops.cu";
    UNIFORM = uniform<1, 0, 2>;
    NORMAL = normal<1, 0, 2>;
    TRUNCATED_NORMAL = truncated_normal<1, 0, 2>;
    REVERSED_TRUNCATED_NORMAL = reversed_truncated_normal<1, 0, 2>;
    GUMBEL = gumbel<1, 0, 0>;
    UNIFORM_INTEGER = uniform_integer<1, 0, 0, 2>: [I32];
    SMALL_UNIFORM_INTEGER = small_uniform_integer<1, 0, 0, 2>: [I32];
    DROPOUT_MASK = dropout_mask<1, 0, 2>;
    DROPOUT = dropout<1, 1, 2>;
    APPLY_MASK = apply_mask<1, 2, 0>;
    DROPOUT_GRADIENT = dropout_gradient<1, 2, 1>;
}
