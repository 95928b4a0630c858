//! The communicator functions of ABI version 6, whose arrays have a dtype.
//!
//! Hetu's executor passes float32 as `dtype` for every array, so that value selects the arrays' own
//! dtype. Any other must have their element size. The shims of version 6 export these functions
//! in place of those that they call.

use std::ffi::c_void;

use hetu_core::Result;
use hetu_core::memory::DType;

use super::operands::TYPED_DTYPE_OFFSET;
use super::types::{DLArray, DLStream, DLTypedArray};
use super::{mpi, mpi_nccl};
use crate::boundary::{decode_enum, run_or_exit, try_ref};

/// Whether a function computes with the elements, or only copies them.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Reduce,
    Copy,
}

/// Returns the `dtype` argument that describes `arrays`. `dtypes` is the table that `code` indexes.
///
/// # Safety
/// Each array is null or a live `DLTypedArray`.
#[inline]
unsafe fn select_dtype(
    arrays: &[(&str, *const DLArray)],
    dtypes: &[DType],
    code: i32,
    access: Access,
) -> Result<i32> {
    // SAFETY: `array` is null or a live DLTypedArray.
    let read_header = |(name, array): (&str, *const DLArray)| unsafe {
        try_ref(array.cast::<DLTypedArray>(), name)
    };
    let (given, first) = (decode_enum(dtypes, 0, code, "dtype")?, read_header(arrays[0])?);
    let own = first.get_dtype()?;
    // A copy of 4-byte elements stays float32, since a peer may receive int32 in a float32 array.
    let uses_own = given == DType::F32 && (access == Access::Reduce || own.size() != given.size());
    let selected = if uses_own { own } else { given };
    for &(name, array) in arrays {
        let dtype = read_header((name, array))?.get_dtype()?;
        let is_converted = uses_own && access == Access::Reduce && dtype != own;
        ensure!(
            dtype.size() == selected.size() && !is_converted,
            "`{name}` has dtype {dtype}, but the call is for {selected}"
        );
    }
    Ok(if uses_own && own != given { TYPED_DTYPE_OFFSET + i32::from(first.dtype) } else { code })
}

/// An entry is the library's module, the function's Hetu name and its own, and its parameters:
/// those in brackets are arrays, and `dtype` follows them.
macro_rules! define_typed_functions {
    ($(
        $module:ident::$function:ident as $name:literal:
            $access:ident [$($array:ident),+] ($($parameter:ident: $type:ty),+);
    )+) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("typed_", stringify!($function)))]
            unsafe extern "C" fn call_untyped($($array: *mut DLArray,)+ dtype: i32, $($parameter: $type),+) {
                let arrays = [$((stringify!($array), $array.cast_const())),+];
                // SAFETY: each array is null or a live DLTypedArray, which starts with a DLArray.
                // The other arguments are valid as the header describes.
                unsafe {
                    let dtype = run_or_exit($name, || {
                        select_dtype(&arrays, &$module::DTYPES, dtype, Access::$access)
                    });
                    $module::$function($($array,)+ dtype, $($parameter),+);
                }
            }
        };
    )+};
}

type Comm = *mut c_void;
type Stream = *const DLStream;

define_typed_functions! {
    mpi::mpi__dlarrayAllReduce as "dlarrayAllReduce": Reduce [array] (op: i32, comm: Comm);
    mpi_nccl::mpi_nccl__dlarrayAllReduce as "dlarrayAllReduce":
        Reduce [input, output] (op: i32, nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayReduce as "dlarrayReduce":
        Reduce [input, output] (op: i32, root: i32, nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayReduceScatter as "dlarrayReduceScatter":
        Reduce [input, output] (op: i32, nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayBroadcast as "dlarrayBroadcast":
        Copy [input, output] (root: i32, nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayAllGather as "dlarrayAllGather":
        Copy [input, output] (nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayAllToAll as "dlarrayAllToAll":
        Copy [input, output] (nccl: Comm, stream: Stream, peer_count: i32);
    mpi_nccl::mpi_nccl__dlarraySend as "dlarraySend":
        Copy [array] (peer: i32, nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayRecv as "dlarrayRecv":
        Copy [array] (peer: i32, nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayHAllToAll as "dlarrayHAllToAll":
        Copy [input, output] (nccl: Comm, stream: Stream, host_count: i32, local_gpus: i32);
    mpi_nccl::mpi_nccl__dlarrayHA2AGather as "dlarrayHA2AGather":
        Copy [input, output] (rank: i32, local_gpus: i32, nccl: Comm, stream: Stream);
    mpi_nccl::mpi_nccl__dlarrayHA2AScatter as "dlarrayHA2AScatter":
        Copy [input, output] (rank: i32, local_gpus: i32, nccl: Comm, stream: Stream);
}
