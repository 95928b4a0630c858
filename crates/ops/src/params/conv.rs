//! The parameters of a convolution.

use hetu_core::Result;

use super::window::Window;

/// Selects which of `x`, `filters` and `y` is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    Forward,
    DataGradient,
    FilterGradient,
}

impl ConvPass {
    /// Returns the two inputs of the pass, then its output.
    pub(crate) fn order_operands<T>(self, [x, filters, y]: [T; 3]) -> [T; 3] {
        match self {
            Self::Forward => [x, filters, y],
            Self::DataGradient => [filters, y, x],
            Self::FilterGradient => [x, y, filters],
        }
    }
}

/// Shapes are in NCHW order; N of the filters is the number of output channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvParams {
    pub pass: ConvPass,
    pub x_shape: [usize; 4],
    pub filter_shape: [usize; 4],
    pub y_shape: [usize; 4],
    pub window: Window,
}

impl ConvParams {
    pub fn new(
        pass: ConvPass,
        shapes: [[usize; 4]; 3],
        padding: [i32; 2],
        stride: [i32; 2],
    ) -> Result<Self> {
        let [x_shape, filter_shape, y_shape] = shapes;
        let window =
            Window::new([filter_shape[2] as i64, filter_shape[3] as i64], padding, stride)?;
        let [height, width] = window.get_output_size([x_shape[2], x_shape[3]])?;
        ensure!(
            x_shape[1] == filter_shape[1],
            "input shape {x_shape:?} and filter shape {filter_shape:?} must be equal in axis 1"
        );
        let expected = [x_shape[0], filter_shape[0], height, width];
        ensure!(
            y_shape == expected,
            "input shape {x_shape:?} and filter shape {filter_shape:?} with padding {padding:?} \
             and stride {stride:?} require output shape {expected:?}, not {y_shape:?}"
        );
        Ok(Self { pass, x_shape, filter_shape, y_shape, window })
    }
}
