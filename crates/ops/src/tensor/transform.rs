//! Views derived from other views, without a copy. Each addresses only elements of its source.

use std::borrow::Cow;

use hetu_core::Result;
use hetu_core::memory::DType;

use super::view::{Dims, View};

impl<'a> View<'a> {
    /// Returns the length and the stride of each axis.
    pub(crate) fn get_axes(&self) -> Dims<(usize, isize)> {
        self.shape().iter().copied().zip(self.strides().iter().copied()).collect()
    }

    /// Selects the indices `start..start + len` along `axis`.
    pub(crate) fn slice_axis(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let axis_len = self.shape()[axis];
        ensure!(
            start <= axis_len && len <= axis_len - start,
            "a slice with start {start} and length {len} exceeds axis {axis} of shape {:?}",
            self.shape()
        );
        let mut axes = self.get_axes();
        axes[axis].0 = len;
        // SAFETY: the selected indices are within the axis.
        unsafe { self.with_axes(start as isize * self.strides()[axis], &axes) }
    }

    /// [`Self::slice_axis`] along each axis.
    pub(crate) fn slice_axes(&self, starts: &[usize], shape: &[usize]) -> Result<Self> {
        (0..self.ndim())
            .try_fold(self.clone(), |view, axis| view.slice_axis(axis, starts[axis], shape[axis]))
    }

    /// Replaces `axis` with axes of the given `lengths`, in row-major order.
    pub(crate) fn split_axis(&self, axis: usize, lengths: &[usize]) -> Result<Self> {
        let mut axes = self.get_axes();
        let (len, mut stride) = axes.remove(axis);
        assert_eq!(lengths.iter().product::<usize>(), len);
        for &len in lengths.iter().rev() {
            axes.insert(axis, (len, stride));
            stride = stride.wrapping_mul(len as isize);
        }
        // SAFETY: together, the new axes step over exactly the indices of the old one.
        unsafe { self.with_axes(0, &axes) }
    }

    /// Treats the elements as `dtype`, for an operator that moves bits and never converts.
    #[inline]
    pub(crate) fn view_bits_as(&self, dtype: DType) -> Result<Cow<'_, Self>> {
        let (actual, size) = (self.dtype(), dtype.size());
        if actual == dtype {
            return Ok(Cow::Borrowed(self));
        }
        ensure!(actual.size() == size, "an array has dtype {actual}; expected one of {size} bytes");
        Ok(Cow::Owned(self.clone().reinterpret_as(dtype)))
    }

    pub(crate) fn reverse_axis(&self, axis: usize) -> Result<Self> {
        let mut axes = self.get_axes();
        let (len, stride) = axes[axis];
        axes[axis] = (len, -stride);
        // SAFETY: the axis starts at its last element and steps back over the same elements.
        unsafe { self.with_axes(len.saturating_sub(1) as isize * stride, &axes) }
    }

    /// Axis `i` of the result is axis `permutation[i]` of `self`.
    pub(crate) fn permute_axes(&self, permutation: &[usize]) -> Result<Self> {
        let (source_axes, ndim) = (self.get_axes(), self.ndim());
        ensure!(
            permutation.len() == ndim && (0..ndim).all(|axis| permutation.contains(&axis)),
            "{permutation:?} is not a permutation of {ndim} axes"
        );
        let axes: Dims<_> = permutation.iter().map(|&axis| source_axes[axis]).collect();
        // SAFETY: each axis of `self` appears exactly once.
        unsafe { self.with_axes(0, &axes) }
    }

    /// Broadcasts to `shape`, along its `new_axes` and along the axes of `self` of length 1.
    pub(crate) fn broadcast_axes(&self, shape: &[usize], new_axes: &[usize]) -> Result<Self> {
        let create_error =
            || error!(Invalid, "cannot broadcast shape {:?} to {shape:?}", self.shape());
        let mut source_axes = self.get_axes().into_iter();
        let mut axes: Dims<_> = shape.iter().map(|&len| (len, 0)).collect();
        for axis in (0..shape.len()).filter(|axis| !new_axes.contains(axis)) {
            match source_axes.next() {
                Some((1, _)) => {}
                Some((len, stride)) if len == shape[axis] => axes[axis] = (len, stride),
                _ => return Err(create_error()),
            }
        }
        if source_axes.any(|(len, _)| len != 1) {
            return Err(create_error());
        }
        // SAFETY: each axis is one of `self` or has stride 0; only axes of length 1 are dropped.
        unsafe { self.with_axes(0, &axes) }
    }

    /// Broadcasts by NumPy's rule: the new axes come first.
    pub(crate) fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let new_axes: Dims<_> = (0..shape.len().saturating_sub(self.ndim())).collect();
        self.broadcast_axes(shape, &new_axes)
    }

    /// Views the elements of a contiguous array from `offset` on as a matrix.
    pub(crate) fn slice_as_matrix(&self, offset: usize, shape: [usize; 2]) -> Result<Self> {
        let [row_count, width] = shape;
        assert!(self.is_contiguous() && offset + row_count * width <= self.element_count());
        // SAFETY: `self` is contiguous, and the matrix ends within its elements.
        unsafe { self.with_axes(offset as isize, &[(row_count, width as isize), (width, 1)]) }
    }

    /// # Safety
    /// Starting `offset` elements from `self.address()`, `axes` address only elements of `self`.
    unsafe fn with_axes(&self, offset: isize, axes: &[(usize, isize)]) -> Result<Self> {
        let shape: Dims<i64> = axes.iter().map(|&(len, _)| len as i64).collect();
        let strides: Dims<i64> = axes.iter().map(|&(_, stride)| stride as i64).collect();
        let byte_offset = offset.wrapping_mul(self.element_size() as isize);
        let address = self.address().wrapping_add_signed(byte_offset);
        // SAFETY: the result addresses only elements of `self`, which are valid for `'a`.
        unsafe {
            Self::from_raw_parts(self.location(), address, self.dtype(), &shape, Some(&strides))
        }
    }
}
