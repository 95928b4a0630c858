//! `lib_mpi_runtime_api.so`: the all-reduce of host arrays.

use std::ffi::c_void;

use hetu_control::{CollectiveArgs, OpDescriptor, OpType};
use hetu_core::device::Stream;
use hetu_core::memory::DType::{self, *};
use hetu_core::reduce::ReduceOp::{self, *};

use super::mpi_handles::resolve_comm;
use super::operands::{Operands, decode_dtype, with_operands};
use super::types::DLArray;
use crate::boundary::{decode_enum, run_or_exit};

pub(super) const DTYPES: [DType; 7] = [I8, I32, U32, I64, U64, F32, F64];
const OPS: [ReduceOp; 10] =
    [Max, Min, Sum, Prod, LogicalAnd, BitAnd, LogicalOr, BitOr, LogicalXor, BitXor];

/// Reduces `array` in place over all ranks of `*comm`. A failure ends the process.
///
/// `dtype` 0 to 6: char, int32, uint32, int64, uint64, float32, float64.
/// `op` 1 to 10: max, min, sum, prod, land, band, lor, bor, lxor, bxor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mpi__dlarrayAllReduce(
    array: *mut DLArray,
    dtype: i32,
    op: i32,
    comm: *const c_void,
) {
    run_or_exit("dlarrayAllReduce", || {
        let (dtype, op) = (decode_dtype(&DTYPES, dtype)?, decode_enum(&OPS, 1, op, "op")?);
        // SAFETY: `comm` is null or points to an `MPI_Comm` or the result of MPIGetComm.
        let comm = unsafe { resolve_comm(comm) }?;
        let reduce = |arrays: Operands| {
            let (descriptor, Operands { input, output, stream, .. }) =
                (OpDescriptor::new(OpType::AllReduce, arrays.input_count(), dtype, op, 0)?, arrays);
            comm.with_communicator(|comm| {
                comm.run_collective(&CollectiveArgs { descriptor, input, output, stream })
            })?;
            stream.map_or(Ok(()), Stream::synchronize)
        };
        // SAFETY: `array` is null or a live DLArray, and the call blocks until it is no longer used.
        unsafe { with_operands([Some(array); 2], dtype, std::ptr::null(), reduce) }
    });
}
