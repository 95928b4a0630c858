//! The geometry of the sliding window of convolution and pooling.

use std::ops::Range;

use hetu_core::Result;

/// Each field holds the value for the height axis, then for the width axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub size: [usize; 2],
    pub padding: [usize; 2],
    pub stride: [usize; 2],
}

impl Window {
    pub fn new(size: [i64; 2], padding: [i32; 2], stride: [i32; 2]) -> Result<Self> {
        ensure!(
            (0..2).all(|axis| size[axis] > 0 && padding[axis] >= 0 && stride[axis] > 0),
            "invalid window with size {size:?}, padding {padding:?} and stride {stride:?}; \
             size and stride must be positive, and padding non-negative"
        );
        Ok(Self {
            size: size.map(|len| len as usize),
            padding: padding.map(|len| len as usize),
            stride: stride.map(|len| len as usize),
        })
    }

    /// Returns the height and width of the output for an input of `input_size`.
    pub fn get_output_size(self, input_size: [usize; 2]) -> Result<[usize; 2]> {
        let padded_size = [0, 1].map(|axis| input_size[axis] + 2 * self.padding[axis]);
        ensure!(
            self.size[0] <= padded_size[0] && self.size[1] <= padded_size[1],
            "window size {:?} exceeds image size {input_size:?} with padding {:?}",
            self.size,
            self.padding
        );
        Ok([0, 1].map(|axis| (padded_size[axis] - self.size[axis]) / self.stride[axis] + 1))
    }

    /// Returns the input indices along `axis` that the window at `output_index` covers.
    pub fn get_input_range(
        self,
        axis: usize,
        output_index: usize,
        input_len: usize,
    ) -> Range<usize> {
        let to_input_index =
            |padded: usize| padded.saturating_sub(self.padding[axis]).min(input_len);
        let start = output_index * self.stride[axis];
        to_input_index(start)..to_input_index(start + self.size[axis])
    }

    /// Returns the output indices along `axis` at which the window's element `offset` is not in the
    /// padding.
    pub fn get_output_range(
        self,
        axis: usize,
        offset: usize,
        output_len: usize,
        input_len: usize,
    ) -> Range<usize> {
        let (padding, stride) = (self.padding[axis], self.stride[axis]);
        let to_output_index =
            |padded: usize| padded.saturating_sub(offset).div_ceil(stride).min(output_len);
        to_output_index(padding)..to_output_index(padding + input_len)
    }
}
