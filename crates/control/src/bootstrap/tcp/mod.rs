//! The rendezvous over TCP, and its relay server, which forwards control messages and reports
//! exits. User-facing text calls that server the store.

mod address;
mod client;
mod config;
mod connector;
mod frame;
mod listener;
mod peer_mesh;
mod relay_server;
mod rendezvous;
mod resolver;
mod store_rendezvous;
mod torch_store;

pub use address::Address;
pub(super) use config::RendezvousConfig;
pub use relay_server::RelayServer;
pub(super) use rendezvous::TcpRendezvous;
pub(super) use store_rendezvous::StoreRendezvous;
