//! The CPU reduction: one generic loop, compiled for each instruction set and selected at run time.

use half::f16;
use once_cell::sync::Lazy;

use super::element::{Averaged, Bf16, Complex, Divide, Element, Real};
use super::float8::Float8;
use super::{ReduceOp, Reduction};
use crate::memory::{DType, Span};
use crate::os::cache::{CACHE_LINE, prefetch, prefetch_for_write};

/// How many bytes ahead the sources are prefetched.
const PREFETCH_DISTANCE: usize = 16 * CACHE_LINE;

type Kernel = unsafe fn(Reduction, usize, &[Span], &[Span]);

/// The kernels that this CPU can run, fastest first.
fn list_supported_kernels() -> Vec<Kernel> {
    let mut kernels: Vec<Kernel> = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has_feature;
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,f16c")]
        unsafe fn reduce_avx512(
            reduction: Reduction,
            divisor: usize,
            sources: &[Span],
            targets: &[Span],
        ) {
            // SAFETY: AVX-512 converts 16 lanes, and the spans are host memory of one length.
            unsafe { reduce_generic::<16>(reduction, divisor, sources, targets) }
        }
        #[target_feature(enable = "avx2,f16c")]
        unsafe fn reduce_avx2(
            reduction: Reduction,
            divisor: usize,
            sources: &[Span],
            targets: &[Span],
        ) {
            // SAFETY: F16C converts 8 lanes, and the spans are host memory of one length.
            unsafe { reduce_generic::<8>(reduction, divisor, sources, targets) }
        }
        if has_feature!("avx512f")
            && has_feature!("avx512bw")
            && has_feature!("avx512dq")
            && has_feature!("avx512vl")
            && has_feature!("f16c")
        {
            kernels.push(reduce_avx512);
        }
        if has_feature!("avx2") && has_feature!("f16c") {
            kernels.push(reduce_avx2);
        }
    }
    kernels.push(reduce_generic::<1>);
    kernels
}

/// An average divides by `divisor`. The spans are host memory of one length.
#[inline(always)]
pub fn reduce(reduction: Reduction, divisor: usize, sources: &[Span], targets: &[Span]) {
    static FASTEST_KERNEL: Lazy<Kernel> = Lazy::new(|| list_supported_kernels()[0]);
    // SAFETY: the CPU has the kernel's features; the parent checked that the spans are host memory
    // of one length.
    unsafe { FASTEST_KERNEL(reduction, divisor, sources, targets) }
}

/// Without a `reduction`, copies the single source. The spans are host memory of one length.
#[inline(always)]
pub fn reduce_or_copy(reduction: Option<Reduction>, sources: &[Span], targets: &[Span]) {
    match (reduction, targets) {
        (Some(reduction), _) => reduce(reduction, sources.len(), sources, targets),
        (None, [target]) => target.copy_from(sources[0]),
        (None, _) => sources[0].copy_to_all(targets, false),
    }
}

/// # Safety
/// The spans are host memory of one length. `F16_LANES` is as for [`Element::widen_all`].
#[inline(always)]
unsafe fn reduce_generic<const F16_LANES: usize>(
    reduction: Reduction,
    divisor: usize,
    sources: &[Span],
    targets: &[Span],
) {
    // `$lanes` elements accumulate in 64 bytes; the main loop keeps four such lines in registers.
    macro_rules! reduce_with {
        ($type:ty, $lanes:literal, $combine:expr, $finish:expr) => {{
            let reducer = Reducer { sources, targets, combine: $combine, finish: $finish };
            // SAFETY: the spans are host memory of one length, and the CPU supports `F16_LANES`.
            unsafe {
                let offset = reducer.reduce_blocks::<$type, { 4 * $lanes }, F16_LANES>(0);
                let offset = reducer.reduce_blocks::<$type, $lanes, F16_LANES>(offset);
                reducer.reduce_blocks::<$type, 1, F16_LANES>(offset);
            }
        }};
        ($type:ty, $lanes:literal, $combine:expr) => {
            reduce_with!($type, $lanes, $combine, |total| total)
        };
    }
    macro_rules! reduce_average {
        ($type:ty, $lanes:literal) => {
            reduce_with!($type, $lanes, Real::add, |total| Divide::divide(total, divisor))
        };
    }
    macro_rules! reduce_integer {
        ($type:ty, $lanes:literal) => {
            reduce_arithmetic!($type, $lanes, reduce_average!(Averaged<$type, i128>, 1))
        };
        ($type:ty, $lanes:literal, $float:ty, $float_lanes:literal) => {
            reduce_arithmetic!(
                $type,
                $lanes,
                if sources.len() <= Averaged::<$type, $float>::MAX_SOURCE_COUNT {
                    reduce_average!(Averaged<$type, $float>, $float_lanes)
                } else {
                    reduce_average!(Averaged<$type, i128>, 1)
                }
            )
        };
    }
    macro_rules! reduce_arithmetic {
        ($type:ty, $lanes:literal) => {
            reduce_arithmetic!($type, $lanes, reduce_average!($type, $lanes))
        };
        ($type:ty, $lanes:literal, $reduce_average:expr) => {
            match reduction.op() {
                ReduceOp::Sum => reduce_with!($type, $lanes, Real::add),
                ReduceOp::Prod => reduce_with!($type, $lanes, Real::multiply),
                ReduceOp::Max => reduce_with!($type, $lanes, Real::maximum),
                ReduceOp::Min => reduce_with!($type, $lanes, Real::minimum),
                _ => $reduce_average,
            }
        };
    }
    macro_rules! reduce_logical {
        ($type:ty, $lanes:literal) => {
            match reduction.op() {
                ReduceOp::LogicalAnd => {
                    reduce_with!($type, $lanes, |a, b| <$type>::from(a != 0 && b != 0))
                }
                ReduceOp::LogicalOr => {
                    reduce_with!($type, $lanes, |a, b| <$type>::from(a != 0 || b != 0))
                }
                ReduceOp::LogicalXor => {
                    reduce_with!($type, $lanes, |a, b| <$type>::from((a != 0) != (b != 0)))
                }
                ReduceOp::BitAnd => reduce_with!($type, $lanes, |a, b| a & b),
                ReduceOp::BitOr => reduce_with!($type, $lanes, |a, b| a | b),
                _ => reduce_with!($type, $lanes, |a, b| a ^ b),
            }
        };
    }
    match reduction.compute_dtype() {
        dtype if !reduction.op().is_arithmetic() => match dtype.size() {
            1 => reduce_logical!(u8, 64),
            2 => reduce_logical!(u16, 32),
            4 => reduce_logical!(u32, 16),
            _ => reduce_logical!(u64, 8),
        },
        DType::I8 => reduce_integer!(i8, 64, f32, 16),
        DType::U8 => reduce_integer!(u8, 64, f32, 16),
        DType::I16 => reduce_integer!(i16, 32, f32, 16),
        DType::U16 => reduce_integer!(u16, 32, f32, 16),
        DType::I32 => reduce_integer!(i32, 16, f64, 8),
        DType::U32 => reduce_integer!(u32, 16, f64, 8),
        DType::I64 => reduce_integer!(i64, 8),
        DType::U64 => reduce_integer!(u64, 8),
        DType::F16 => reduce_arithmetic!(f16, 16),
        DType::Bf16 => reduce_arithmetic!(Bf16, 16),
        DType::F8E4M3 => reduce_arithmetic!(Float8<3>, 16),
        DType::F8E5M2 => reduce_arithmetic!(Float8<2>, 16),
        DType::F32 => reduce_arithmetic!(f32, 16),
        DType::F64 => reduce_arithmetic!(f64, 8),
        DType::C64 => reduce_with!(Complex<f32>, 8, Complex::<f32>::multiply),
        DType::C128 => reduce_with!(Complex<f64>, 4, Complex::<f64>::multiply),
        DType::Bool => unreachable!("every reduction of bool is logical"),
    }
}

struct Reducer<'a, Combine, Finish> {
    sources: &'a [Span<'a>],
    targets: &'a [Span<'a>],
    combine: Combine,
    finish: Finish,
}

impl<Combine, Finish> Reducer<'_, Combine, Finish> {
    /// Reduces whole blocks of `N` elements from byte `offset`, and returns the end offset. A block
    /// is read from every source before it is written, so a target may be a source.
    ///
    /// # Safety
    /// The spans are host memory of one length, and the CPU supports `F16_LANES`.
    #[inline(always)]
    unsafe fn reduce_blocks<T: Element, const N: usize, const F16_LANES: usize>(
        &self,
        mut offset: usize,
    ) -> usize
    where
        Combine: Fn(T::Wide, T::Wide) -> T::Wide,
        Finish: Fn(T::Wide) -> T::Wide,
    {
        let (first, rest) = (self.sources[0], &self.sources[1..]);
        // An exclusive prefetch saves a coherence round trip, but is slower with more than one
        // peer.
        let is_exclusive_prefetch = [0, 1].map(|index| {
            size_of::<[T; N]>() > CACHE_LINE
                && first.len() > PREFETCH_DISTANCE
                && rest.len() == 1
                && self.targets.contains(&self.sources[index])
        });
        while offset + size_of::<[T; N]>() <= first.len() {
            let get_block = |span: &Span| (span.address() + offset) as *mut [T; N];
            // The lines are in other cores' caches, and the hardware prefetcher has too few in
            // flight.
            if size_of::<[T; N]>() > CACHE_LINE
                && offset + PREFETCH_DISTANCE + size_of::<[T; N]>() <= first.len()
            {
                for (index, source) in self.sources.iter().enumerate() {
                    let prefetch_start = source.address() + offset + PREFETCH_DISTANCE;
                    for line in (0..size_of::<[T; N]>() / CACHE_LINE)
                        .map(|line| prefetch_start + line * CACHE_LINE)
                    {
                        if is_exclusive_prefetch[index % 2] {
                            prefetch_for_write(line)
                        } else {
                            prefetch(line)
                        }
                    }
                }
            }
            // SAFETY: the block lies inside every span, and any bits are a valid element.
            unsafe {
                let mut total = T::widen_all::<N, F16_LANES>(get_block(&first).read_unaligned());
                for source in rest {
                    let next = T::widen_all::<N, F16_LANES>(get_block(source).read_unaligned());
                    for (total, next) in total.iter_mut().zip(&next) {
                        *total = (self.combine)(*total, *next);
                    }
                }
                for total in &mut total {
                    *total = (self.finish)(*total);
                }
                let result = T::narrow_all::<N, F16_LANES>(total);
                for target in self.targets {
                    get_block(target).write_unaligned(result);
                }
            }
            offset += size_of::<[T; N]>();
        }
        offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which NaN an operation on two of them returns depends on the order of its operands.
    fn mask_nan_payloads(dtype: DType, bytes: &[u8]) -> Vec<Option<&[u8]>> {
        let is_nan = |bytes: &[u8]| match dtype {
            DType::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
            DType::Bf16 => half::bf16::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
            DType::F8E4M3 | DType::F8E5M2 => bytes[0] & 0x7f == 0x7f,
            DType::F32 | DType::C64 => f32::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
            DType::F64 | DType::C128 => f64::from_le_bytes(bytes.try_into().unwrap()).is_nan(),
            _ => false,
        };
        let lanes = bytes.chunks(dtype.size() / if dtype.is_complex() { 2 } else { 1 });
        lanes.map(|lane| (!is_nan(lane)).then_some(lane)).collect()
    }

    #[test]
    fn simd_kernels_match_the_scalar_loop() {
        let mut random = fastrand::Rng::with_seed(7);
        let pairs = DType::ALL.into_iter().flat_map(|dtype| ReduceOp::ALL.map(|op| (dtype, op)));
        for (dtype, op) in pairs {
            let Ok(reduction) = Reduction::new(dtype, op) else { continue };
            for count in [1, 3, 15, 16, 17, 63, 64, 65, 255, 256, 257, 256 + random.usize(..600)] {
                let (size, misalignment) = (dtype.size(), random.usize(..16));
                let len = count * size;
                let mut inputs = vec![vec![0; misalignment + len]; random.usize(2..6)];
                inputs.iter_mut().for_each(|input| random.fill(input));
                let sources: Vec<_> = inputs
                    .iter_mut()
                    .map(|input| Span::from_mut_slice(&mut input[misalignment..]))
                    .collect();
                let mut expected = vec![0; len];
                for offset in (0..len).step_by(size) {
                    let element_sources: Vec<_> =
                        sources.iter().map(|source| source.slice(offset, size)).collect();
                    // SAFETY: host spans of one length.
                    unsafe {
                        reduce_generic::<1>(
                            reduction,
                            sources.len(),
                            &element_sources,
                            &[Span::from_mut_slice(&mut expected).slice(offset, size)],
                        )
                    };
                }
                for kernel in list_supported_kernels() {
                    let mut output = vec![0xa5; len + 2];
                    // SAFETY: host spans of one length.
                    unsafe {
                        kernel(
                            reduction,
                            sources.len(),
                            &sources,
                            &[Span::from_mut_slice(&mut output[1..=len])],
                        )
                    };
                    assert_eq!((output[0], output[len + 1]), (0xa5, 0xa5));
                    let (actual, expected) = (&output[1..=len], &expected);
                    assert_eq!(
                        mask_nan_payloads(dtype, actual),
                        mask_nan_payloads(dtype, expected),
                        "{reduction:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn integer_average_is_exact_at_the_accumulator_limits() {
        macro_rules! check_average {
            ($($type:ty => $dtype:ident),*) => {$(
                for source_count in [2, 3, 255, 256, 257, 65_536, 65_537] {
                    let (min, max) = (<$type>::MIN, <$type>::MAX);
                    // One source differs, so that each quotient is as near an integer as possible.
                    let mut first: Vec<$type> = [max, max - 1, min, min + 1, min, max, 0].repeat(3);
                    let mut rest: Vec<$type> = [max, max, min, min, max, min, 1].repeat(3);
                    let expected: Vec<$type> = first.iter().zip(&rest).map(|(&first, &rest)| {
                        let total = i128::from(first) + i128::from(rest) * (source_count - 1);
                        (total / source_count) as $type
                    }).collect();
                    let mut sources =
                        vec![Span::from_mut_slice(&mut rest); source_count as usize];
                    sources[0] = Span::from_mut_slice(&mut first);
                    let reduction = Reduction::new(DType::$dtype, ReduceOp::Avg).unwrap();
                    for kernel in list_supported_kernels() {
                        let mut output: Vec<$type> = vec![7; expected.len()];
                        let target = Span::from_mut_slice(&mut output);
                        // SAFETY: host spans of one length.
                        unsafe { kernel(reduction, sources.len(), &sources, &[target]) };
                        assert_eq!(output, expected, "{reduction:?} of {source_count} sources");
                    }
                }
            )*};
        }
        check_average!(i8 => I8, u8 => U8, i16 => I16, u16 => U16);
        check_average!(i32 => I32, u32 => U32, i64 => I64, u64 => U64);
    }

    #[test]
    fn bf16_rounding_matches_the_half_crate() {
        for bits in (0..=u32::MAX).step_by(0x2000).flat_map(|bits| [bits, bits | 1]) {
            let (value, actual) =
                (f32::from_bits(bits), Bf16::narrow(f32::from_bits(bits)).widen());
            assert_eq!(actual.to_bits(), half::bf16::from_f32(value).to_f32().to_bits());
        }
    }
}
