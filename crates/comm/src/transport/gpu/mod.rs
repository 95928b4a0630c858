//! Collectives and point-to-point operations on device memory.
//!
//! [`GpuTransport`] routes each operation to the `DeviceTransport` that reaches its peer:
//!
//! | peer | transport |
//! |---|---|
//! | on the same physical device | `cuda_ipc` |
//! | on another device | `nccl` |
//! | on an emulated GPU of another node | `emulated` |
//!
//! To add a transport, implement `interface::DeviceTransport` in a new module and create it in
//! `selection::create_transports`. [`Clique`] serves one process that drives several GPUs.

mod clique;
mod cuda_ipc;
mod emulated;
mod exchange;
mod interface;
mod nccl;
mod peer_memory;
mod replay;
mod router;
mod selection;
mod topology;

pub use clique::{CallerStream, Clique};
pub use exchange::PendingExchange;
pub use nccl::{NCCL_LIBRARY, check_nccl_version};
pub use peer_memory::{IpcDescriptor, PeerMapping, PeerMemory};
pub use replay::{CAPTURED_COLLECTIVE, CAPTURED_MESSAGE, OpenCall};
pub use router::{GpuTransport, exchange_transfers, start_exchange};
