//! The communicator, its collective algorithms and its transports.
//!
//! Each module imports only later ones: `call_group`, `communicator`, `request`,
//! `host_collectives`, `transport`, `algorithm`, `block_list`, `topology`, `region`.

#[macro_use]
extern crate hetu_core;

mod algorithm;
mod block_list;
pub mod call_group;
mod communicator;
mod host_collectives;
mod region;
mod request;
mod topology;
pub mod transport;

pub use call_group::{
    CopyDirection, CustomCall, CustomCallKind, Operation, StagedView, ViewCopy, exchange_p2p,
};
pub use communicator::{Communicator, FailureCallback, RmaWindow};
pub use region::Region;
pub use request::Request;
pub use transport::RmaAccess;
