//! Element-wise reduction of several arrays, in the order given.
//!
//! The CPU and the GPU follow the same rules, bit for bit: integers wrap, narrower floats accumulate
//! in f32, min and max propagate NaN, and an average is the sum divided once. The sum of an
//! integer average does not wrap, and its quotient is rounded toward zero.

mod cpu;
mod element;
mod float8;
mod gpu;
mod kernel_selection;
mod scale;

use std::fmt;

use smallvec::SmallVec;

use crate::Result;
use crate::device::Stream;
use crate::device::flags::SkipCondition;
use crate::memory::{DType, Span};

pub use gpu::{MAX_KERNEL_BUFFERS, load_generic_kernels, load_reduce_kernel};
pub use kernel_selection::{LoadBlocker, load_postponed_kernels};
pub use scale::Scaling;

/// The first five discriminants are those of NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ReduceOp {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    LogicalAnd,
    BitAnd,
    LogicalOr,
    BitOr,
    LogicalXor,
    BitXor,
}

impl ReduceOp {
    pub const ALL: [Self; 11] = {
        use ReduceOp::*;
        [Sum, Prod, Max, Min, Avg, LogicalAnd, BitAnd, LogicalOr, BitOr, LogicalXor, BitXor]
    };

    #[inline]
    pub fn is_arithmetic(self) -> bool {
        self as u8 <= Self::Avg as u8
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// An op and a dtype for which it is defined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduction {
    dtype: DType,
    op: ReduceOp,
}

impl Reduction {
    #[inline(always)]
    pub fn new(dtype: DType, op: ReduceOp) -> Result<Self> {
        let is_defined = match op {
            _ if dtype == DType::Bool => return Self::for_bool(op),
            ReduceOp::Sum | ReduceOp::Prod | ReduceOp::Avg => true,
            ReduceOp::Max | ReduceOp::Min => !dtype.is_complex(),
            _ => dtype.is_integer(),
        };
        ensure!(is_defined, "{op} is not defined for {dtype}");
        Ok(Self { dtype, op })
    }

    /// As in numpy, a sum and a maximum are a logical or, and a product and a minimum an and.
    fn for_bool(op: ReduceOp) -> Result<Self> {
        use ReduceOp::*;
        let op = match op {
            Sum | Max | LogicalOr | BitOr => LogicalOr,
            Prod | Min | LogicalAnd | BitAnd => LogicalAnd,
            LogicalXor | BitXor => LogicalXor,
            Avg => return Err(error!(Invalid, "avg is not defined for bool")),
        };
        Ok(Self { dtype: DType::Bool, op })
    }

    #[inline]
    pub fn op(self) -> ReduceOp {
        self.op
    }

    /// Whether partial results fit in the dtype, as [`accumulate_span`] requires.
    #[inline]
    pub fn can_accumulate(self) -> bool {
        use DType::*;
        let is_narrow_float = matches!(self.dtype, F16 | Bf16 | F8E4M3 | F8E5M2);
        !(is_narrow_float || (self.op == ReduceOp::Avg && self.dtype.is_integer()))
    }

    /// The type to compute in: a complex sum is two real ones.
    #[inline]
    pub fn compute_dtype(self) -> DType {
        match (self.dtype, self.op) {
            (dtype, ReduceOp::Sum | ReduceOp::Avg) => dtype.to_real(),
            (DType::Bool, _) => DType::U8,
            (dtype, _) => dtype,
        }
    }
}

/// Writes the reduction of `sources` to every target: queued on `stream`, or else now on the CPU.
///
/// All spans have one length. A target may be a source, but must not otherwise overlap one.
#[inline(always)]
pub fn reduce_spans(
    reduction: Reduction,
    sources: &[Span],
    targets: &[Span],
    stream: Option<Stream>,
) -> Result<()> {
    let (len, device) = (sources[0].len(), stream.and_then(|stream| stream.gpu().cuda_device()));
    // Plain loops are inlined, unlike `chain` and `all`.
    for spans in [sources, targets] {
        for span in spans {
            assert!(
                span.len() == len && (device.is_some() || span.location().cuda_device().is_none())
            );
        }
    }
    let reduction = (sources.len() > 1).then_some(reduction);
    match stream {
        _ if len == 0 => {}
        None => cpu::reduce_or_copy(reduction, sources, targets),
        Some(stream) => queue_reduce_or_copy(reduction, sources, targets, stream, None)?,
    }
    Ok(())
}

/// One step of a [`reduce_spans`] on the CPU, with the same bits: combines `total` with `source`,
/// and writes the result to `total` and `output`. The last step gives the `source_count` of all.
pub fn accumulate_span(
    reduction: Reduction,
    total: Span,
    source: Span,
    output: Option<Span>,
    source_count: Option<usize>,
) {
    let targets = [total, output.unwrap_or(total)];
    let is_valid =
        |span: &Span| span.len() == total.len() && span.location().cuda_device().is_none();
    assert!(reduction.can_accumulate() && is_valid(&source) && targets.iter().all(is_valid));
    let is_partial_average = reduction.op == ReduceOp::Avg && source_count.is_none();
    let op = if is_partial_average { ReduceOp::Sum } else { reduction.op };
    let (targets, divisor) =
        (&targets[..=usize::from(output.is_some())], source_count.unwrap_or(1));
    cpu::reduce(Reduction { op, ..reduction }, divisor, &[total, source], targets);
}

/// Queues a [`reduce_spans`] that accesses no span if `skip` is met when the stream reaches it.
pub fn reduce_spans_unless(
    skip: SkipCondition,
    reduction: Reduction,
    sources: &[Span],
    targets: &[Span],
    stream: Stream,
) -> Result<()> {
    queue_reduce_or_copy(Some(reduction), sources, targets, stream, Some(skip))
}

/// As [`reduce_spans_unless`], for a copy of `source` to every target.
pub fn copy_unless(
    skip: SkipCondition,
    source: Span,
    targets: &[Span],
    stream: Stream,
) -> Result<()> {
    let is_distinct = |target: &Span| target.address() != source.address();
    let targets: SmallVec<[Span; 8]> = targets.iter().copied().filter(is_distinct).collect();
    queue_reduce_or_copy(None, &[source], &targets, stream, Some(skip))
}

/// Without a `reduction`, copies the single source.
#[inline(never)]
fn queue_reduce_or_copy(
    reduction: Option<Reduction>,
    sources: &[Span],
    targets: &[Span],
    stream: Stream,
    skip: Option<SkipCondition>,
) -> Result<()> {
    let len = sources[0].len();
    assert!(sources.iter().chain(targets).all(|span| span.len() == len));
    if len == 0 || targets.is_empty() {
        return Ok(());
    }
    if stream.gpu().cuda_device().is_some() {
        return gpu::reduce_or_copy(reduction, sources, targets, stream, skip);
    }
    assert!(sources.iter().chain(targets).all(|span| span.location().cuda_device().is_none()));
    // SAFETY: a span's memory stays valid until the work queued on it has completed.
    let extend = |span: &Span| unsafe { span.extend_lifetime() };
    let sources: Vec<_> = sources.iter().map(extend).collect();
    let targets: Vec<_> = targets.iter().map(extend).collect();
    let reduction = reduction.filter(|_| sources.len() > 1);
    stream.queue_host_task(move || {
        if !skip.is_some_and(SkipCondition::is_met_on_host) {
            cpu::reduce_or_copy(reduction, &sources, &targets);
        }
        Ok(())
    })
}
