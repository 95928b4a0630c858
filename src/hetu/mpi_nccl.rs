//! `lib_mpi_nccl_runtime_api.so`: the collectives, sends and receives of Hetu's executor.

use std::ffi::c_void;
use std::sync::Arc;

use hetu_comm::Communicator;
use hetu_comm::call_group::current;
use hetu_control::{CollectiveArgs, Direction, OpDescriptor, OpType, P2pOp};
use hetu_core::Result;
use hetu_core::memory::DType::{self, *};
use hetu_core::memory::Span;
use hetu_core::reduce::ReduceOp;

use super::mpi_nccl_setup::COMMUNICATORS;
use super::operands::{Operands, decode_dtype, with_operands};
use super::types::{DLArray, DLStream};
use crate::boundary::{decode_enum, run_or_exit, to_usize};

pub(super) const DTYPES: [DType; 9] = [I8, U8, I32, U32, I64, U64, F16, F32, F64];

/// The arguments that all functions of this file take.
struct CallArgs {
    function: &'static str,
    dtype: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
}

impl CallArgs {
    /// # Safety
    /// Each array and the stream is null or live, and the arrays outlive the queued work.
    unsafe fn run(
        self,
        arrays: [Option<*const DLArray>; 2],
        body: impl FnOnce(&Arc<Communicator>, Operands<'static>) -> Result<()>,
    ) {
        run_or_exit(self.function, || {
            let (dtype, comm) =
                (decode_dtype(&DTYPES, self.dtype)?, COMMUNICATORS.get(self.nccl as usize)?);
            let body = |arrays: Operands| {
                // SAFETY: only an open call group keeps the spans after `body` returns. While one is
                // open, `with_operands` retains the arrays and passes no temporary.
                let [input, output] =
                    [arrays.input, arrays.output].map(|span| unsafe { span.extend_lifetime() });
                body(&comm, Operands { input, output, dtype, stream: arrays.stream })
            };
            // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
            unsafe { with_operands(arrays, dtype, self.stream, body) }
        });
    }

    /// # Safety
    /// Each array and the stream is null or live, and the arrays outlive the queued work.
    unsafe fn run_collective(
        self,
        op_type: OpType,
        input: *const DLArray,
        output: *const DLArray,
        op: i32,
        root: i32,
    ) {
        // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
        unsafe {
            self.run([Some(input), Some(output)], |comm, arrays| {
                submit_collective(comm, op_type, &arrays, op, root)
            })
        }
    }

    /// Runs the sends and the receives that `plan` returns, each as a peer and a buffer.
    ///
    /// # Safety
    /// Each array and the stream is null or live, and the arrays outlive the queued work.
    unsafe fn run_p2p(
        self,
        arrays: [Option<*const DLArray>; 2],
        plan: impl FnOnce(&Communicator, &Operands<'static>) -> Result<[Vec<(usize, Span<'static>)>; 2]>,
    ) {
        let exchange = |comm: &Arc<Communicator>, arrays: Operands<'static>| {
            let endpoints =
                [Direction::Send, Direction::Receive].into_iter().zip(plan(comm, &arrays)?);
            let endpoints = endpoints.flat_map(|(direction, buffers)| {
                buffers.into_iter().map(move |buffer| (direction, buffer))
            });
            let ops = endpoints.map(|(direction, (peer, buffer))| {
                P2pOp::new(direction, peer, buffer, arrays.dtype, arrays.stream)
            });
            current::submit_p2p(comm, &ops.collect::<Result<Vec<_>>>()?)
        };
        // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
        unsafe { self.run(arrays, exchange) }
    }
}

fn submit_collective(
    comm: &Arc<Communicator>,
    op_type: OpType,
    arrays: &Operands<'static>,
    op: i32,
    root: i32,
) -> Result<()> {
    let count = op_type.infer_count(arrays.input_count(), arrays.output_count(), comm.size());
    let descriptor = OpDescriptor::new(
        op_type,
        count,
        arrays.dtype,
        decode_enum(&ReduceOp::ALL[..5], 0, op, "op")?,
        to_usize(root, "root")?,
    )?;
    current::submit_collective(
        comm,
        CollectiveArgs {
            descriptor,
            input: arrays.input,
            output: arrays.output,
            stream: arrays.stream,
        },
    )
}

/// Splits `array` into `count` equal blocks, for the peers `first`, `first + step` and so on.
fn split_blocks(
    array: Span,
    dtype: DType,
    count: usize,
    first: usize,
    step: usize,
) -> Result<Vec<(usize, Span)>> {
    let element_count = array.len() / dtype.size();
    ensure!(
        count > 0 && element_count.is_multiple_of(count),
        "{element_count} elements cannot be split into {count} equal blocks"
    );
    let len = array.len() / count;
    Ok((0..count).map(|index| (first + index * step, array.slice(index * len, len))).collect())
}

/// Returns the first rank of this rank's host and, on that rank, a block for each local rank.
fn split_among_local_ranks<'a>(
    comm: &Communicator,
    rank: i32,
    local_size: i32,
    array: Span<'a>,
    dtype: DType,
) -> Result<(usize, Vec<(usize, Span<'a>)>)> {
    let (actual_rank, size, local_size) =
        (comm.rank(), comm.size(), to_usize(local_size, "local_gpus")?);
    ensure!(rank == actual_rank as i32, "this is rank {actual_rank}, not {rank}");
    ensure!(
        local_size > 0 && size.is_multiple_of(local_size),
        "`local_gpus` is {local_size}; expected a divisor of the communicator's size {size}"
    );
    let leader = actual_rank - actual_rank % local_size;
    Ok((
        leader,
        if actual_rank == leader {
            split_blocks(array, dtype, local_size, leader, 1)?
        } else {
            Vec::new()
        },
    ))
}

/// Reduces over all ranks. As in all calls below: GPU arrays are queued on `stream`, which may be
/// null; for host arrays the call waits for `stream` and then blocks; a failure ends the process.
///
/// `dtype` 0 to 8: int8, uint8, int32, uint32, int64, uint64, float16, float32, float64.
/// `op` 0 to 4: sum, prod, max, min, avg.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayAllReduce(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    op: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayAllReduce", dtype, nccl, stream }.run_collective(
            OpType::AllReduce,
            input,
            output,
            op,
            0,
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayReduce(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    op: i32,
    root: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayReduce", dtype, nccl, stream }.run_collective(
            OpType::Reduce,
            input,
            output,
            op,
            root,
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayBroadcast(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    root: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayBroadcast", dtype, nccl, stream }.run_collective(
            OpType::Broadcast,
            input,
            output,
            0,
            root,
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayAllGather(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayAllGather", dtype, nccl, stream }.run_collective(
            OpType::AllGather,
            input,
            output,
            0,
            0,
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayReduceScatter(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    op: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayReduceScatter", dtype, nccl, stream }.run_collective(
            OpType::ReduceScatter,
            input,
            output,
            op,
            0,
        )
    }
}

/// `peer_count` is the communicator's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayAllToAll(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
    peer_count: i32,
) {
    let all_to_all = |comm: &Arc<Communicator>, arrays| {
        ensure!(
            peer_count == comm.size() as i32,
            "the communicator has {} ranks, not {peer_count}",
            comm.size()
        );
        submit_collective(comm, OpType::AllToAll, &arrays, 0, 0)
    };
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayAllToAll", dtype, nccl, stream }
            .run([Some(input), Some(output)], all_to_all)
    }
}

/// A small send completes before its receive is posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarraySend(
    array: *const DLArray,
    dtype: i32,
    peer: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    let plan = |_: &Communicator, arrays: &Operands<'static>| {
        Ok([vec![(to_usize(peer, "peer")?, arrays.input)], Vec::new()])
    };
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarraySend", dtype, nccl, stream }.run_p2p([Some(array), None], plan)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayRecv(
    array: *mut DLArray,
    dtype: i32,
    peer: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    let plan = |_: &Communicator, arrays: &Operands<'static>| {
        Ok([Vec::new(), vec![(to_usize(peer, "peer")?, arrays.output)]])
    };
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayRecv", dtype, nccl, stream }.run_p2p([None, Some(array)], plan)
    }
}

/// An all-to-all among the first ranks of `host_count` hosts with `local_gpus` ranks each.
/// Only they call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayHAllToAll(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
    host_count: i32,
    local_gpus: i32,
) {
    let plan = |comm: &Communicator, arrays: &Operands<'static>| {
        let (host_count, local_size, rank) =
            (to_usize(host_count, "host_count")?, to_usize(local_gpus, "local_gpus")?, comm.rank());
        ensure!(
            host_count * local_size == comm.size(),
            "`host_count` {host_count} times `local_gpus` {local_size} is not the communicator's size {}",
            comm.size()
        );
        ensure!(rank.is_multiple_of(local_size), "rank {rank} is not the first rank of its host");
        Ok([
            split_blocks(arrays.input, arrays.dtype, host_count, 0, local_size)?,
            split_blocks(arrays.output, arrays.dtype, host_count, 0, local_size)?,
        ])
    };
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayHAllToAll", dtype, nccl, stream }
            .run_p2p([Some(input), Some(output)], plan)
    }
}

/// Gathers the inputs of each host's `local_gpus` ranks on the first of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayHA2AGather(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    rank: i32,
    local_gpus: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    let plan = |comm: &Communicator, arrays: &Operands<'static>| {
        let (leader, received) =
            split_among_local_ranks(comm, rank, local_gpus, arrays.output, arrays.dtype)?;
        Ok([vec![(leader, arrays.input)], received])
    };
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayHA2AGather", dtype, nccl, stream }
            .run_p2p([Some(input), Some(output)], plan)
    }
}

/// Scatters the input of the first of each host's `local_gpus` ranks over them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi_nccl__dlarrayHA2AScatter(
    input: *const DLArray,
    output: *mut DLArray,
    dtype: i32,
    rank: i32,
    local_gpus: i32,
    nccl: *mut c_void,
    stream: *const DLStream,
) {
    let plan = |comm: &Communicator, arrays: &Operands<'static>| {
        let (leader, sent) =
            split_among_local_ranks(comm, rank, local_gpus, arrays.input, arrays.dtype)?;
        Ok([sent, vec![(leader, arrays.output)]])
    };
    // SAFETY: each array and `stream` is null or live, and the arrays outlive the queued work.
    unsafe {
        CallArgs { function: "dlarrayHA2AScatter", dtype, nccl, stream }
            .run_p2p([Some(input), Some(output)], plan)
    }
}

/// Collects this thread's calls until the matching `GroupEnd`.
#[unsafe(no_mangle)]
pub extern "C" fn mpi_nccl__GroupStart() {
    current::start_group();
}

/// Runs the collected calls, with the values of program order; sends and receives progress together.
#[unsafe(no_mangle)]
pub extern "C" fn mpi_nccl__GroupEnd() {
    run_or_exit("GroupEnd", current::end_group);
}
