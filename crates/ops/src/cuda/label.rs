//! Which class labels a kernel skips, and where it reports those that are out of range.

use hetu_core::Result;

use super::stream::CudaStream;

/// The labels whose rows have a loss of 0. Any other label outside the classes is a bad index.
#[derive(Clone, Copy, Default)]
pub struct IgnoredLabels {
    pub label: Option<i32>,
    pub includes_negative: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct LabelPolicy {
    bad_index_flag: usize,
    class_count: usize,
    ignored_label: f64,
    ignores_negative: bool,
}

impl LabelPolicy {
    pub fn new(class_count: usize, ignored: IgnoredLabels, cuda: CudaStream) -> Result<Self> {
        Ok(Self {
            bad_index_flag: cuda.get_bad_index_flag()?,
            class_count,
            ignored_label: ignored.label.map_or(f64::NAN, f64::from),
            ignores_negative: ignored.includes_negative,
        })
    }
}
