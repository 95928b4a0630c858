//! The control plane of a job: how ranks find each other, exchange metadata, wait for each other
//! and detect failures. No array data passes through this crate.
//!
//! Each module imports only modules of earlier lines:
//! - `descriptor`, `timeouts`, `shutdown`, `ancestors`, `arena_mapping`
//! - `link`, `mpi`, `peer_process`
//! - `launcher`, `control_plane`, `arena_window`
//! - `group`
//! - `monitor`
//! - `bootstrap`, `metadata`, `peer_import`

#[macro_use]
extern crate hetu_core;

mod ancestors;
mod arena_mapping;
mod arena_window;
pub mod bootstrap;
mod control_plane;
pub mod descriptor;
mod group;
mod launcher;
mod link;
mod metadata;
mod monitor;
pub mod mpi;
mod peer_import;
mod peer_process;
mod shutdown;
mod timeouts;

pub use arena_mapping::get_mapping_budget;
pub use arena_window::ArenaWindow;
pub use bootstrap::{join_by_address, join_mpi_comm, join_mpi_world, join_world};
pub use control_plane::{
    ControlEvent, ControlTransport, Envelope, GroupNames, PROTOCOL_VERSION, PeerExit,
};
pub use descriptor::{
    ANY_SOURCE, AllToAllvArgs, CollectiveArgs, CustomOp, Direction, OpDescriptor, OpType, P2pOp,
    TagSpace,
};
pub use group::{CallCounts, ConsistencyChecker, Group};
pub use launcher::Launcher;
pub use link::{Link, LinkFactory, TransferHandle};
pub use monitor::{
    POLL_INTERVAL, RequiredRanks, StallInfo, StallMonitor, Wait, WaitPolicy,
    is_interrupt_requested, run_with_background_task, set_interrupt_check,
};
pub use peer_import::{import_peer_file, open_peer_process};
pub use peer_process::PeerProcess;
pub use shutdown::{
    ExitDelay, ShutdownHook, prioritize_shutdown_hooks, register_shutdown_hook,
    report_unhandled_failure,
};
pub use timeouts::Timeouts;
