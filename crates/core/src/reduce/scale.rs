//! Multiplies floating-point values by a constant, for a pre-scaled sum.

use half::f16;

use super::element::{Bf16, Element, Real};
use super::float8::Float8;
use super::gpu;
use crate::Result;
use crate::device::Stream;
use crate::memory::{DType, Span};

/// A factor, and a real floating-point dtype. The product is computed in f32, or in f64 for that
/// dtype, and rounded to the dtype.
#[derive(Clone, Copy)]
pub struct Scaling {
    pub(super) dtype: DType,
    pub(super) factor: f64,
}

impl Scaling {
    pub fn new(dtype: DType, factor: f64) -> Result<Self> {
        ensure!(
            !dtype.is_integer() && dtype != DType::Bool,
            "a scaled sum needs a floating-point dtype, not {dtype}"
        );
        Ok(Self { dtype: dtype.to_real(), factor })
    }

    /// As [`super::load_reduce_kernel`].
    pub fn load_kernel(self, stream: Option<Stream>) -> Result<()> {
        let device = stream.and_then(|stream| stream.gpu().cuda_device());
        device.map_or(Ok(()), |device| gpu::load_scale_kernel(self, device))
    }

    /// Writes the products of `source` to `target`, which is disjoint and has the same length.
    pub fn apply(self, source: Span, target: Span, stream: Option<Stream>) -> Result<()> {
        assert_eq!(source.len(), target.len());
        if let Some(stream) = stream.filter(|stream| stream.gpu().cuda_device().is_some()) {
            return gpu::scale_span(self, source, target, stream);
        }
        assert!([source, target].iter().all(|span| span.location().cuda_device().is_none()));
        // SAFETY: a span's memory stays valid until the work queued on it has completed.
        let spans = unsafe { [source.extend_lifetime(), target.extend_lifetime()] };
        let scale_on_host = move || {
            match self.dtype {
                DType::F8E4M3 => scale_elements::<Float8<3>>(spans, self.factor as f32),
                DType::F8E5M2 => scale_elements::<Float8<2>>(spans, self.factor as f32),
                DType::F16 => scale_elements::<f16>(spans, self.factor as f32),
                DType::Bf16 => scale_elements::<Bf16>(spans, self.factor as f32),
                DType::F32 => scale_elements::<f32>(spans, self.factor as f32),
                _ => scale_elements::<f64>(spans, self.factor),
            }
            Ok(())
        };
        stream.map_or_else(scale_on_host, |stream| stream.queue_host_task(scale_on_host))
    }
}

/// The spans are host memory of one length.
fn scale_elements<T: Element<Wide: Real>>([source, target]: [Span; 2], factor: T::Wide) {
    let (input, output) = (source.address() as *const T, target.address() as *mut T);
    for index in 0..source.len() / size_of::<T>() {
        // SAFETY: both spans hold element `index`, and any bits are a valid element.
        unsafe {
            let product = input.add(index).read_unaligned().widen().multiply(factor);
            output.add(index).write_unaligned(T::narrow(product));
        }
    }
}
