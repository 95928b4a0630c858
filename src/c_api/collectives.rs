//! Collectives, with one rank in each process.

use std::ffi::c_void;
use std::sync::Arc;

use ::hetu_comm::call_group::current;
use ::hetu_comm::{Communicator, Operation};
use hetu_control::{AllToAllvArgs, CollectiveArgs, OpDescriptor, OpType};
use hetu_core::Result;
use hetu_core::device::MemoryLocation;
use hetu_core::memory::DType;
use hetu_core::reduce::Scaling;

use super::arguments::*;
use super::communicators::{get_communicator, hetu_comm};
use super::ops::{get_scale, to_unscaled};
use super::status::catch_status;
use super::types::*;
use crate::boundary::{try_mut, try_ref, try_slice};

#[inline(always)]
fn submit_collective(
    comm: &Arc<Communicator>,
    args: CollectiveArgs<'static>,
    op: hetu_op,
) -> Result<()> {
    match get_scale(op)?.filter(|_| args.descriptor.op_type().is_reduction()) {
        Some(scale) => {
            submit_scaled_sum(comm, Operation::Collective(args), args.descriptor.dtype(), scale)
        }
        None => current::submit_collective(comm, args),
    }
}

#[cold]
fn submit_scaled_sum(
    comm: &Arc<Communicator>,
    sum: Operation<'static>,
    dtype: DType,
    scale: f64,
) -> Result<()> {
    let scaling = Scaling::new(dtype, scale)?;
    current::submit_operation(comm, Operation::ScaledSum(Box::new(sum), scaling))
}

/// # Safety
/// `comm` and the stream are null or live. The input and the output in `buffers` are null, or hold
/// the elements that `descriptor` implies until the call has completed.
#[inline]
unsafe fn run_collective(
    comm: *const hetu_comm,
    buffers: [*const c_void; 2],
    place: hetu_place,
    descriptor: Result<OpDescriptor>,
    op: hetu_op,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live, and `buffers` have the implied sizes.
    catch_status(|| unsafe {
        let (comm, descriptor) = (get_communicator(comm)?, descriptor?);
        let ExecutionContext { location, stream } = ExecutionContext::new(place)?;
        let [input, output] =
            create_rank_spans(location, descriptor, comm.rank(), comm.size(), buffers)?;
        submit_collective(comm, CollectiveArgs { descriptor, input, output, stream }, op)
    })
}

/// Reduces `count` elements from each rank into every rank's `output`. As in all collectives,
/// `output` may be `input`, or overlap it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_all_reduce(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    op: hetu_op,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::AllReduce, count, dtype, to_unscaled(op), 0);
    // SAFETY: `comm` and the stream are null or live.
    // `input` and `output` hold `count` elements.
    unsafe { run_collective(comm, [input, output], place, descriptor, op) }
}

/// As `hetu_all_reduce`, but only `root` has an output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_reduce(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    op: hetu_op,
    root: i32,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::Reduce, count, dtype, to_unscaled(op), root);
    // SAFETY: `comm` and the stream are null or live.
    // `input`, and the root's `output`, hold `count` elements.
    unsafe { run_collective(comm, [input, output], place, descriptor, op) }
}

/// Copies `count` elements from `input` of `root` to every rank's `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_broadcast(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    root: i32,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::Broadcast, count, dtype, HETU_SUM, root);
    // SAFETY: `comm` and the stream are null or live.
    // `output`, and the root's `input`, hold `count` elements.
    unsafe { run_collective(comm, [input, output], place, descriptor, HETU_SUM) }
}

/// Concatenates `count` elements from each rank, in rank order, in every rank's `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_all_gather(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::AllGather, count, dtype, HETU_SUM, 0);
    // SAFETY: `comm` and the stream are null or live.
    // `input` holds `count` elements, and `output` as many for each rank.
    unsafe { run_collective(comm, [input, output], place, descriptor, HETU_SUM) }
}

/// `input` holds a block of `count` elements for each rank. Rank r gets the reduction of block r.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_reduce_scatter(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    op: hetu_op,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::ReduceScatter, count, dtype, to_unscaled(op), 0);
    // SAFETY: `comm` and the stream are null or live.
    // `output` holds `count` elements, and `input` as many for each rank.
    unsafe { run_collective(comm, [input, output], place, descriptor, op) }
}

/// `input` of `root` holds a block of `count` elements for each rank. Rank r gets block r.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_scatter(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    root: i32,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::Scatter, count, dtype, HETU_SUM, root);
    // SAFETY: `comm` and the stream are null or live.
    // `output` holds `count` elements, and the root's `input` as many for each rank.
    unsafe { run_collective(comm, [input, output], place, descriptor, HETU_SUM) }
}

/// Concatenates `count` elements from each rank, in rank order, in `output` of `root`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_gather(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    root: i32,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::Gather, count, dtype, HETU_SUM, root);
    // SAFETY: `comm` and the stream are null or live.
    // `input` holds `count` elements, and the root's `output` as many for each rank.
    unsafe { run_collective(comm, [input, output], place, descriptor, HETU_SUM) }
}

/// `input` holds a block of `count` elements for each rank, and `output` a block from each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_all_to_all(
    comm: *const hetu_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    place: hetu_place,
) -> hetu_status {
    let descriptor = create_descriptor(OpType::AllToAll, count, dtype, HETU_SUM, 0);
    // SAFETY: `comm` and the stream are null or live.
    // `input` and `output` hold `count` elements for each rank.
    unsafe { run_collective(comm, [input, output], place, descriptor, HETU_SUM) }
}

/// For bindings: runs any of the collectives above, and validates the sizes of the buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_collective(
    comm: *const hetu_comm,
    request: *const hetu_call,
) -> hetu_status {
    // SAFETY: `comm`, `request` and its stream are null or live, and its buffers hold their counts.
    catch_status(|| unsafe {
        let (comm, request) = (get_communicator(comm)?, try_ref(request, "request")?);
        let (op_type, context) =
            (decode_kind(request.kind)?, ExecutionContext::new(request.place)?);
        let count = op_type.infer_count(request.input_count, request.output_count, comm.size());
        let (dtype, op) = (request.dtype, request.op);
        let descriptor = create_descriptor(op_type, count, dtype, to_unscaled(op), request.root)?;
        let (dtype, stream) = (descriptor.dtype(), context.stream);
        let input = context.create_span(request.input, request.input_count, dtype)?;
        let output = context.create_span(request.output, request.output_count, dtype)?;
        submit_collective(comm, CollectiveArgs { descriptor, input, output, stream }, op)
    })
}

/// For bindings: runs an all-gather or a reduce-scatter on host arrays, or the root's call of a
/// gather or a scatter. `blocks` has a separate array for each rank, and `buffer` is the other
/// buffer; each has `count` elements. Peers may make the usual call. `op` cannot be a scaled sum.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_collective_blocks(
    comm: *const hetu_comm,
    kind: hetu_kind,
    buffer: *mut c_void,
    blocks: *const *mut c_void,
    count: usize,
    dtype: hetu_dtype,
    op: hetu_op,
    root: i32,
) -> hetu_status {
    // SAFETY: `comm` is null or live. `blocks` has an entry for every rank, and each array is null
    // or holds `count` elements.
    catch_status(|| unsafe {
        let comm = get_communicator(comm)?;
        let descriptor = create_descriptor(decode_kind(kind)?, count, dtype, op, root)?;
        let context = ExecutionContext { location: MemoryLocation::Host, stream: None };
        let create_span =
            |&data: &*mut c_void| context.create_span(data, count, descriptor.dtype());
        let blocks = try_slice(blocks, comm.size(), "blocks")?.iter().map(create_span);
        current::submit_block_list(
            comm,
            descriptor,
            create_span(&buffer)?,
            blocks.collect::<Result<_>>()?,
        )
    })
}

/// For bindings: stores how a collective of `kind` uses the buffers of its root if `is_root` is not
/// 0, and otherwise those of any other rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_get_buffer_usage(
    kind: hetu_kind,
    is_root: i32,
    usage: *mut hetu_buffer_usage,
) -> hetu_status {
    catch_status(|| {
        let (op_type, root, rank) = (decode_kind(kind)?, 0, usize::from(is_root == 0));
        // SAFETY: `usage` is null or writable.
        *unsafe { try_mut(usage, "usage") }? = hetu_buffer_usage {
            has_input: op_type.has_input(rank, root).into(),
            has_output: op_type.has_output(rank, root).into(),
            splits_input: op_type.has_per_rank_input().into(),
            joins_output: op_type.has_per_rank_output().into(),
            is_reduction: op_type.is_reduction().into(),
        };
        Ok(())
    })
}

/// An all-to-all whose blocks differ in size and are stored consecutively. Each array of counts
/// has an entry for every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_all_to_all_uneven(
    comm: *const hetu_comm,
    input: *const c_void,
    input_counts: *const usize,
    output: *mut c_void,
    output_counts: *const usize,
    dtype: hetu_dtype,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live. Each array of counts has an entry for every
    // rank, and its buffer holds their sum.
    catch_status(|| unsafe {
        let (comm, context) = (get_communicator(comm)?, ExecutionContext::new(place)?);
        let descriptor = create_descriptor(OpType::AllToAllv, 0, dtype, HETU_SUM, 0)?;
        let send_counts = try_slice(input_counts, comm.size(), "input_counts")?;
        let recv_counts = try_slice(output_counts, comm.size(), "output_counts")?;
        let create_span = |data, counts: &[usize]| {
            let total_count = counts.iter().fold(0, |total, count| count.saturating_add(total));
            context.create_span(data, total_count, descriptor.dtype())
        };
        let (input, output) = (create_span(input, send_counts)?, create_span(output, recv_counts)?);
        let stream = context.stream;
        let args = AllToAllvArgs { descriptor, input, output, send_counts, recv_counts, stream };
        current::submit_all_to_allv(comm, &args)
    })
}

/// All-reduces `length` arrays as one operation. An output is its input, or overlaps no other array.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_all_reduce_list(
    comm: *const hetu_comm,
    input_list: *const *const c_void,
    output_list: *const *mut c_void,
    counts: *const usize,
    length: usize,
    dtype: hetu_dtype,
    op: hetu_op,
    place: hetu_place,
) -> hetu_status {
    // SAFETY: `comm` and the stream are null or live. The three lists have `length` entries, and
    // the buffers at index `i` hold `counts[i]` elements.
    catch_status(|| unsafe {
        let (comm, context) = (get_communicator(comm)?, ExecutionContext::new(place)?);
        let (dtype, scale) = (decode_dtype(dtype)?, get_scale(op)?);
        let op = decode_op(to_unscaled(op))?;
        let input_list = try_slice(input_list, length, "input_list")?;
        let output_list = try_slice(output_list, length, "output_list")?;
        let counts = try_slice(counts, length, "counts")?;
        let create_pair = |index: usize| {
            let input = context.create_span(input_list[index], counts[index], dtype)?;
            Ok([input, context.create_span(output_list[index], counts[index], dtype)?])
        };
        let pairs = (0..length).map(create_pair).collect::<Result<_>>()?;
        let operation = Operation::AllReduceList { pairs, dtype, op, stream: context.stream };
        match scale {
            Some(scale) => submit_scaled_sum(comm, operation, dtype, scale),
            None => current::submit_operation(comm, operation),
        }
    })
}

/// Returns when all ranks have called it. It does not wait for queued GPU work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_barrier(comm: *const hetu_comm) -> hetu_status {
    catch_status(|| {
        // SAFETY: `comm` is null or live.
        current::submit_operation(unsafe { get_communicator(comm) }?, Operation::Barrier)
    })
}
