//! The parameters of pooling.

use hetu_core::Result;

use super::window::Window;

#[derive(Clone, Copy, PartialEq)]
pub enum PoolMode {
    /// Ignores the padding.
    Max,
    /// Counts the padding as zeros.
    Average,
}

/// A window as Hetu passes it: height, width, padding and stride.
pub type RawWindow = [i32; 4];

/// Shapes are in NCHW order.
pub struct PoolParams {
    pub mode: PoolMode,
    pub x_shape: [usize; 4],
    pub y_shape: [usize; 4],
    pub window: Window,
    /// The shape with one element for every window; `y_shape` may have fewer rows and columns.
    pub full_output_shape: [usize; 4],
}

impl PoolParams {
    /// Returns `None` if the output is empty. As in Hetu's tests, `y_shape` may omit trailing rows
    /// and columns.
    pub fn new(
        mode: PoolMode,
        x_shape: [usize; 4],
        [height, width, padding, stride]: RawWindow,
        y_shape: [usize; 4],
    ) -> Result<Option<Self>> {
        let window = Window::new([height.into(), width.into()], [padding; 2], [stride; 2])?;
        ensure!(
            padding < height.min(width),
            "padding {padding} must be less than the window's height {height} and width {width}"
        );
        let [batch_size, channel_count, x_height, x_width] = x_shape;
        ensure!(
            x_height > 0 && x_width > 0,
            "input shape {x_shape:?} must have a positive height and width"
        );
        let [y_height, y_width] = window.get_output_size([x_height, x_width])?;
        let full_output_shape = [batch_size, channel_count, y_height, y_width];
        ensure!(
            x_shape[..2] == y_shape[..2] && y_shape[2] <= y_height && y_shape[3] <= y_width,
            "images of shape {x_shape:?} pool to {full_output_shape:?}, not to {y_shape:?}"
        );
        let params = Self { mode, x_shape, y_shape, window, full_output_shape };
        Ok((!y_shape.contains(&0)).then_some(params))
    }
}
