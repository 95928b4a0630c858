//! The ABI of Hetu's four libraries.
//!
//! They give different signatures to one name, and a user may keep Hetu's own array library beside
//! ours. So a function is exported here as `<prefix>__<name>`, and each shim library
//! (`shims/forward.c`) exports it under Hetu's name.

#[macro_use]
pub mod exports;

mod arrays;
pub mod mpi;
pub(crate) mod mpi_handles;
mod mpi_nccl;
mod mpi_nccl_setup;
pub mod mpi_setup;
mod nccl;
mod operands;
mod ops;
pub mod parameters;
mod typed_communicators;
pub mod types;

/// The first commit of each ABI version of Hetu's array library. Versions count from 1.
pub const VERSION_COMMITS: [&str; 6] =
    ["149095d", "24f7ef2", "d70ca1c", "a487721", "a90db0f", "1130029"];
/// The tables of the array library's arrays, streams and events.
pub const RUNTIME_TABLES: &[&[exports::Export]] = &[arrays::EXPORTS, arrays::FILL_EXPORTS];
pub use ops::TABLES as OPERATOR_TABLES;
