//! Arithmetic, comparisons, activations and elementwise losses.

use hetu_ops::elementwise::*;
use hetu_ops::tensor::copy_elements;

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    DLGpuOpposite = |x: Input, y: Output, stream: Stream| NEGATE.apply([y], [x], [], stream),
    DLGpuSqrt = |x: Input, y: Output, stream: Stream| SQRT.apply([y], [x], [], stream),
    DLGpuReciprocalSqrt = |x: Input, y: Output, stream: Stream| RSQRT.apply([y], [x], [], stream),
    DLGpuExp = |x: Input, y: Output, stream: Stream| EXP.apply([y], [x], [], stream),
    DLGpuSin = |x: Input, y: Output, stream: Stream| SIN.apply([y], [x], [], stream),
    DLGpuCos = |x: Input, y: Output, stream: Stream| COS.apply([y], [x], [], stream),
    DLGpuFloor = |x: Input, y: Output, stream: Stream| FLOOR.apply([y], [x], [], stream),
    DLGpuSign[6..] = |x: Input, y: Output, stream: Stream| SIGN.apply([y], [x], [], stream),
    DLGpuAbs = |x: Input, y: Output, stream: Stream| ABS.apply([y], [x], [], stream),
    /// The slope at 0 is 0.
    DLGpuAbsGradient = |dy: Input, x: Input, dx: Output, stream: Stream| {
        ABS_GRADIENT.apply([dx], [x, dy], [], stream)
    },
    DLGpuLog[..6] = |x: Input, y: Output, stream: Stream| {
        LOG.apply([y], [x], [f32::NEG_INFINITY], stream)
    },
    /// `y = log(max(x, epsilon))`
    DLGpuLog[6..] = |x: Input, y: Output, epsilon: f32, stream: Stream| {
        LOG.apply([y], [x], [epsilon], stream)
    },
    DLGpuLogGrad[..6] = |dy: Input, x: Input, dx: Output, stream: Stream| {
        LOG_GRADIENT.apply([dx], [x, dy], [f32::NEG_INFINITY], stream)
    },
    /// `dx = dy / max(x, epsilon)`
    DLGpuLogGrad[6..] = |dy: Input, x: Input, dx: Output, epsilon: f32, stream: Stream| {
        LOG_GRADIENT.apply([dx], [x, dy], [epsilon], stream)
    },
    DLGpuPow = |x: Input, y: Output, exponent: f32, stream: Stream| {
        raise_to_power(x, exponent, y, stream)
    },
    DLGpuPower[6..] = |x: Input, y: Output, exponent: f32, stream: Stream| {
        raise_to_power(x, exponent, y, stream)
    },
    DLGpuPowGradient = |x: Input, dy: Input, dx: Output, exponent: f32, stream: Stream| {
        POWER_GRADIENT.apply([dx], [x, dy], [exponent], stream)
    },
    /// `y = pow(base, x)`
    DLGpuConstPow = |x: Input, base: f32, y: Output, stream: Stream| {
        POWER_OF_CONSTANT.apply([y], [x], [base], stream)
    },
    DLGpuConstPowGradient = |y: Input, dy: Input, base: f32, dx: Output, stream: Stream| {
        POWER_OF_CONSTANT_GRADIENT.apply([dx], [y, dy], [base], stream)
    },
    DLGpuSigmoid = |x: Input, y: Output, stream: Stream| SIGMOID.apply([y], [x], [], stream),
    DLGpuTanh = |x: Input, y: Output, stream: Stream| TANH.apply([y], [x], [], stream),
    DLGpuTanhGradient = |y: Input, dy: Input, dx: Output, stream: Stream| {
        TANH_GRADIENT.apply([dx], [y, dy], [], stream)
    },
    /// The exact form, with the error function.
    DLGpuGelu = |x: Input, y: Output, stream: Stream| GELU.apply([y], [x], [], stream),
    DLGpuGeluGradient = |x: Input, dy: Input, dx: Output, stream: Stream| {
        GELU_GRADIENT.apply([dx], [x, dy], [], stream)
    },
    DLGpuIsPositive[6..] = |x: Input, y: Output, stream: Stream| {
        BINARY_STEP.apply([y], [x], [], stream)
    },
    /// `y = max(2 - 4 * abs(x), 0.4)`, or 0 where `abs(x) > 1`.
    DLGpuBinaryStepBackward[6..] = |x: Input, y: Output, stream: Stream| {
        BINARY_STEP_SLOPE.apply([y], [x], [], stream)
    },
    DLGpuRelu = |x: Input, y: Output, stream: Stream| RELU.apply([y], [x], [], stream),
    /// The slope at 0 is one half.
    DLGpuReluGradient = |x: Input, dy: Input, dx: Output, stream: Stream| {
        RELU_GRADIENT.apply([dx], [x, dy], [], stream)
    },
    DLGpuLeakyRelu = |x: Input, slope: f32, y: Output, stream: Stream| {
        LEAKY_RELU.apply([y], [x], [slope], stream)
    },
    DLGpuLeakyReluGradient = |x: Input, dy: Input, slope: f32, dx: Output, stream: Stream| {
        LEAKY_RELU_GRADIENT.apply([dx], [x, dy], [slope], stream)
    },
    /// Broadcasts either input by NumPy's rule. Integers wrap on overflow.
    DLGpuMatrixElementwiseAdd = |a: Input, b: Input, sum: Output, _lazy: i32, stream: Stream| {
        ADD.apply_broadcast(sum, [a, b], [], stream)
    },
    DLGpuMatrixElementwiseAddSimple = |a: Input, b: Input, sum: Output, stream: Stream| {
        ADD.apply_broadcast(sum, [a, b], [], stream)
    },
    /// Uses the strides of the arrays themselves.
    DLGpuMatrixElementwiseAddLazy = |
        a: Input, b: Input, sum: Output, _strides: Unused, stream: Stream
    | {
        ADD.apply_broadcast(sum, [a, b], [], stream)
    },
    DLGpuMatrixElementwiseAddByConst = |x: Input, addend: f32, y: Output, stream: Stream| {
        ADD_CONSTANT.apply([y], [x], [addend], stream)
    },
    DLGpuMinusElewise = |a: Input, b: Input, difference: Output, stream: Stream| {
        SUBTRACT.apply([difference], [a, b], [], stream)
    },
    /// `y = minuend - x`
    DLGpuMinusByConst = |x: Input, y: Output, minuend: f32, stream: Stream| {
        SUBTRACT_FROM_CONSTANT.apply([y], [x], [minuend], stream)
    },
    DLGpuMatrixElementwiseMultiply = |a: Input, b: Input, product: Output, stream: Stream| {
        MULTIPLY.apply([product], [a, b], [], stream)
    },
    DLGpuMatrixMultiplyByConst = |x: Input, factor: f32, y: Output, stream: Stream| {
        MULTIPLY_BY_CONSTANT.apply([y], [x], [factor], stream)
    },
    /// For int32 arrays.
    DLGpuMatrixMultiplyByConstInt[6..] = |x: Input, factor: i32, y: Output, stream: Stream| {
        MULTIPLY_BY_INTEGER.with_integers([factor.into()]).apply([y], [x], [], stream)
    },
    DLGpuMatrixElementwiseDivide = |a: Input, b: Input, quotient: Output, stream: Stream| {
        DIVIDE.apply([quotient], [a, b], [], stream)
    },
    /// Gives `a` where `b` is 0.
    DLGpuMatrixElementwiseDivideHandleZero[6..] = |
        a: Input, b: Input, quotient: Output, stream: Stream
    | {
        DIVIDE_UNLESS_ZERO.apply([quotient], [a, b], [], stream)
    },
    /// `y = dividend / x`
    DLGpuMatrixDivConst = |dividend: f32, x: Input, y: Output, stream: Stream| {
        DIVIDE_CONSTANT_BY.apply([y], [x], [dividend], stream)
    },
    /// `y[i] = a[i] * b[i / len(b)]`
    DLGpuDot = |a: Input, b: Input, y: Output, stream: Stream| scale_rows(a, b, y, stream),
    /// `y += x * alpha * factor`, where `alpha` has one element.
    DLGpuAdd_[6..] = |y: Output, x: Input, alpha: Input, factor: f32, stream: Stream| {
        ADD_PRODUCT.apply_broadcast(y, [x, alpha], [factor], stream)
    },
    /// `y *= factor / alpha`, where `alpha` has one element.
    DLGpuDivMul[6..] = |y: Output, alpha: Input, factor: f32, stream: Stream| {
        SCALE_BY_RATIO.apply_broadcast(y, [alpha], [factor], stream)
    },
    /// `y[i] = start + i * step` for each element of `y`.
    DLGpuArange = |start: f32, _end: f32, step: f32, y: Output, stream: Stream| {
        ARANGE.apply([y], [], [start, step], stream)
    },
    /// Only the element counts must match, not the shapes.
    DLGpuClone = |x: Input, y: Output, stream: Stream| copy_elements(x, y, stream),
    DLGpuMaxMat = |a: Input, b: Input, y: Output, stream: Stream| {
        MAXIMUM.apply([y], [a, b], [], stream)
    },
    DLGpuMinMat = |a: Input, b: Input, y: Output, stream: Stream| {
        MINIMUM.apply([y], [a, b], [], stream)
    },
    /// If `low` exceeds `high`, the result is `high`.
    DLGpuClamp = |x: Input, low: f32, high: f32, y: Output, stream: Stream| {
        CLAMP_TO_CONSTANTS.apply([y], [x], [low, high], stream)
    },
    DLGpuClampMin = |x: Input, low: f32, y: Output, stream: Stream| {
        CLAMP_TO_CONSTANTS.apply([y], [x], [low, f32::INFINITY], stream)
    },
    DLGpuClampMax = |x: Input, high: f32, y: Output, stream: Stream| {
        CLAMP_TO_CONSTANTS.apply([y], [x], [f32::NEG_INFINITY, high], stream)
    },
    /// Either bound may be null.
    DLGpuClampMat = |x: Input, low: Option<Input>, high: Option<Input>, y: Output, stream: Stream| {
        clamp_to_arrays(x, [low, high], y, stream)
    },
    DLGpuClipping[6..] = |array: Output, low: f32, high: f32, stream: Stream| {
        CLAMP_TO_CONSTANTS.apply([array], [array], [low, high], stream)
    },
    /// `y = x > 0`
    DLGpuBool = |x: Input, y: Output, stream: Stream| BINARY_STEP.apply([y], [x], [], stream),
    /// `condition` is 0 (==), 1 (<), 2 (>), 3 (<=) or 4 (>=). Values within 1e-6 are equal.
    DLGpuBoolVal = |x: Input, value: f32, y: Output, condition: i32, stream: Stream| {
        let op = COMPARE_WITH_CONSTANT.with_integers(get_orderings(condition)?);
        op.apply([y], [x], [value], stream)
    },
    /// As `DLGpuBoolVal`. Broadcasts either input by NumPy's rule.
    DLGpuBoolMatrix = |a: Input, b: Input, y: Output, condition: i32, stream: Stream| {
        COMPARE.with_integers(get_orderings(condition)?).apply_broadcast(y, [a, b], [], stream)
    },
    /// `mask = abs(x) >= threshold` as int32. Broadcasts `threshold` by NumPy's rule.
    DLGpuGetLargerThan[6..] = |x: Input, threshold: Input, mask: IntOutput, stream: Stream| {
        REACHES_THRESHOLD.apply_broadcast(mask, [x, threshold], [], stream)
    },
    /// Gives 0 where the int32 `mask` is 0, and `x` elsewhere.
    DLGpuMask[6..] = |x: Input, mask: IntInput, y: Output, stream: Stream| {
        MASKED_COPY.apply([y], [x, mask], [], stream)
    },
    /// Gives `value` where the float32 `mask` is 1, and `x` elsewhere.
    DLGpuMaskedFill = |x: Input, mask: Input, value: f32, y: Output, stream: Stream| {
        MASKED_FILL.apply([y], [x, mask], [value], stream)
    },
    DLGpuWhere = |condition: Input, a: Input, b: Input, y: Output, stream: Stream| {
        WHERE.apply([y], [condition, a, b], [], stream)
    },
    DLGpuWhereConst = |condition: Input, a: Input, b: f32, y: Output, stream: Stream| {
        WHERE_OR_CONSTANT.apply([y], [condition, a], [b], stream)
    },
    DLGpuBinaryCrossEntropy = |probabilities: Input, labels: Input, loss: Output, stream: Stream| {
        BINARY_CROSS_ENTROPY.apply([loss], [probabilities, labels], [], stream)
    },
    DLGpuBinaryCrossEntropy_Gradient = |
        probabilities: Input, labels: Input, dloss: Input, dprobabilities: Output, stream: Stream
    | {
        let inputs = [probabilities, labels, dloss];
        BINARY_CROSS_ENTROPY_GRADIENT.apply([dprobabilities], inputs, [], stream)
    },
    DLGpuBinaryCrossEntropyWithLogits[6..] = |
        logits: Input, labels: Input, loss: Output, stream: Stream
    | {
        LOGIT_CROSS_ENTROPY.apply([loss], [logits, labels], [], stream)
    },
    DLGpuBinaryCrossEntropyWithLogits_Gradient[6..] = |
        logits: Input, labels: Input, dloss: Input, dlogits: Output, stream: Stream
    | {
        LOGIT_CROSS_ENTROPY_GRADIENT.apply([dlogits], [logits, labels, dloss], [], stream)
    },
};
