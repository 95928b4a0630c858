//! `hetu_runtime._native`, the package's only binding to the C API.
//!
//! The Python code describes each framework's arrays as operands. This module validates the
//! operands of a call, makes the call without the GIL, and raises the exception for its status.
//! It describes plain numpy arrays and CPU tensors itself, which is the low-latency path.

mod buffer_protocol;
mod c_api;
mod call_group;
mod collective;
#[path = "../../../src/c_api/config_types.rs"]
mod config_types;
mod device;
mod error;
mod failure;
mod guard;
mod handle;
mod host_transport;
mod init;
mod interrupt;
mod list_collective;
mod memory;
mod numpy;
mod numpy_allocator;
mod op;
mod operand;
mod p2p;
mod request;
mod sparse;
mod store;
mod tensor;
mod tensor_calls;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::c_api::get_version;
    #[pymodule_export]
    use crate::call_group::{
        add_group_view, cancel_group, end_group, end_group_async, get_group_request, start_group,
    };
    #[pymodule_export]
    use crate::collective::{
        get_buffer_usage, run_barrier, run_collective, try_queue_cuda_collective,
        try_run_collective, try_start_collective,
    };
    #[pymodule_export]
    use crate::device::{
        Event, get_current_device, get_device_of_cuda, get_device_of_pointer, retain_in_graph,
        wait_for_stream,
    };
    #[pymodule_export]
    use crate::error::get_exception_type;
    #[pymodule_export]
    use crate::failure::{handle_unraisable, raise_in_thread, set_failure_handler};
    #[pymodule_export]
    use crate::guard::is_in_call;
    #[pymodule_export]
    use crate::handle::Handle;
    #[pymodule_export]
    use crate::host_transport::stop_link_callbacks;
    #[pymodule_export]
    use crate::init::{create_communicator, split_communicator};
    #[pymodule_export]
    use crate::interrupt::{install_interrupt_check, raise_pending_interrupt};
    #[pymodule_export]
    use crate::list_collective::{run_all_reduce_list, run_all_to_all_uneven};
    #[pymodule_export]
    use crate::memory::{Memory, copy_strided};
    #[pymodule_export]
    use crate::numpy::{allocate_shared, get_contiguous_address};
    #[pymodule_export]
    use crate::numpy_allocator::NumpyAllocatorScope;
    #[pymodule_export]
    use crate::op::ScaledSum;
    #[pymodule_export]
    use crate::p2p::{
        run_recv, run_recv_any_source, run_send, try_numpy_recv, try_numpy_send,
        try_numpy_send_recv,
    };
    #[pymodule_export]
    use crate::request::{Request, has_started_requests};
    #[pymodule_export]
    use crate::sparse::run_sparse;
    #[pymodule_export]
    use crate::tensor_calls::{
        try_copy_tensor_list, try_run_block_list, try_start_block_list, try_start_tensor_message,
        try_tensor_all_to_all_uneven,
    };

    #[pymodule_init]
    fn initialize(module: &Bound<PyModule>) -> PyResult<()> {
        use crate::c_api::*;

        load_library(module.py())?;
        crate::error::import_exception_types(module.py())?;
        crate::numpy::import_array_type(module.py())?;
        let constants = [
            ("HOST", HETU_HOST),
            ("INTERRUPTED", HETU_INTERRUPTED),
            ("ALL_REDUCE", HETU_ALL_REDUCE),
            ("REDUCE", HETU_REDUCE),
            ("BROADCAST", HETU_BROADCAST),
            ("ALL_GATHER", HETU_ALL_GATHER),
            ("REDUCE_SCATTER", HETU_REDUCE_SCATTER),
            ("SCATTER", HETU_SCATTER),
            ("GATHER", HETU_GATHER),
            ("ALL_TO_ALL", HETU_ALL_TO_ALL),
            ("SEND", HETU_SPARSE_SEND),
            ("RECV", HETU_SPARSE_RECV),
            ("SEND_RECV", HETU_SPARSE_SEND_RECV),
            ("CSR", HETU_CSR),
            ("CSC", HETU_CSC),
            ("COO", HETU_COO),
            ("ROWS", HETU_ROWS),
        ];
        constants.into_iter().try_for_each(|(name, value)| module.add(name, value))
    }
}
