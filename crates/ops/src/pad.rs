//! Constant, reflect and symmetric padding.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cpu;
use crate::cuda::CudaStream;
use crate::cuda::elementwise_ops::ADD_SCALED;
use crate::cuda::remap::{Mapping, remap_elements};
use crate::layout::crop_array;
use crate::tensor::shape::get_common_ndim;
use crate::tensor::{Contiguous, Dims, View, copy_elements, fill_converted};

/// Validated padding parameters.
pub struct Padding {
    /// The start of the unpadded array along each axis of the padded one.
    starts: Dims<usize>,
    /// How many elements at the edge a reflection omits; `None` for constant padding.
    reflection_offset: Option<usize>,
}

impl Padding {
    /// `widths` holds the padding before and after each of the last axes.
    pub fn new(unpadded: &View, padded: &View, widths: &[i32], mode: i32) -> Result<Self> {
        ensure!(
            (0..=2).contains(&mode),
            "`mode` is {mode}; expected 0 (constant), 1 (reflect) or 2 (symmetric)"
        );
        let reflection_offset = [None, Some(1), Some(0)][mode as usize];
        let ndim = get_common_ndim(unpadded, padded)?;
        let (shape, padded_shape) = (unpadded.shape(), padded.shape());
        let (pairs, remainder) = widths.as_chunks::<2>();
        ensure!(
            remainder.is_empty() && pairs.len() <= ndim && widths.iter().all(|&width| width >= 0),
            "`widths` is {widths:?}; expected at most {ndim} pairs of non-negative values"
        );
        let pairs = std::iter::repeat_n(&[0, 0], ndim - pairs.len()).chain(pairs);
        let mut starts = Dims::new();
        for ((pair, &len), &padded_len) in pairs.zip(shape).zip(padded_shape) {
            let [before, after] = pair.map(|width| width as usize);
            ensure!(
                before + len + after == padded_len,
                "`widths` {widths:?} do not pad shape {shape:?} to {padded_shape:?}"
            );
            let max_width =
                reflection_offset.map_or(usize::MAX, |offset| len.saturating_sub(offset));
            ensure!(
                before.max(after) <= max_width,
                "`widths` {widths:?} exceed the maximum reflection width, which is {max_width} \
                 for an axis of length {len} in mode {mode}"
            );
            starts.push(before);
        }
        Ok(Self { starts, reflection_offset })
    }

    pub fn run_forward(
        &self,
        x: &View,
        fill_value: i32,
        y: &View,
        stream: Option<Stream>,
    ) -> Result<()> {
        let fill_value = match y.dtype().is_integer() {
            true => f32::from_bits(fill_value as u32),
            false => fill_value as f32,
        };
        let mapping = Mapping::Pad { starts: &self.starts, fill_value };
        remap_elements(x, y, mapping, CudaStream::from_stream(stream)?)?;
        self.for_each_reflection(y, x.shape(), |border, source| {
            copy_elements(source, border, stream)
        })
    }

    pub fn run_forward_on_cpu(&self, x: &View, fill_value: f32, y: &View) -> Result<()> {
        y.ensure_writable()?;
        let x = Contiguous::for_input(x, None, x.overlaps(y))?;
        let x = x.to_view();
        fill_converted(y, fill_value, None)?;
        copy_elements(&x, &y.slice_axes(&self.starts, x.shape())?, None)?;
        self.for_each_reflection(y, x.shape(), |border, source| copy_elements(source, border, None))
    }

    pub fn run_backward(&self, dy: &View, dx: &View, stream: Option<Stream>) -> Result<()> {
        if self.reflection_offset.is_none() {
            return crop_array(dy, &self.starts, dx, stream);
        }
        let copy = Contiguous::for_input(dy, stream, true)?;
        let sums = copy.to_view();
        self.for_each_reflection(&sums, dx.shape(), |border, source| match stream {
            Some(_) => ADD_SCALED.apply([source], [border], [1.0], stream),
            None => cpu::elementwise::add_arrays(source, border, source),
        })?;
        crop_array(&sums, &self.starts, dx, stream)
    }

    /// Calls `visit` with each border of `padded` and the elements that it reflects. A border spans
    /// all other axes, so corners are reflected twice.
    fn for_each_reflection(
        &self,
        padded: &View,
        unpadded_shape: &[usize],
        visit: impl Fn(&View, &View) -> Result<()>,
    ) -> Result<()> {
        let Some(offset) = self.reflection_offset else { return Ok(()) };
        for (axis, (&before, &len)) in self.starts.iter().zip(unpadded_shape).enumerate() {
            let after = padded.shape()[axis] - before - len;
            for (view, width) in [(padded.clone(), before), (padded.reverse_axis(axis)?, after)] {
                if width > 0 {
                    let source =
                        view.slice_axis(axis, width + offset, width)?.reverse_axis(axis)?;
                    visit(&view.slice_axis(axis, 0, width)?, &source)?;
                }
            }
        }
        Ok(())
    }
}
