//! GPUs with their streams, events and kernels: CUDA devices, and GPUs emulated on the host.

#[macro_use]
pub mod driver;

mod capture;
pub mod cuda;
mod emulated;
mod emulated_graph;
mod event;
pub mod flags;
mod gpu;
mod graph;
mod initialization;
pub mod kernel;
pub mod libraries;
mod loader;
mod owned_stream;
mod stream;
pub mod vendor;

pub use capture::Capture;
pub use cuda::set_sync_hook;
pub use event::{Event, TimingEvent};
pub use gpu::{Gpu, MemoryLocation};
pub use graph::Graph;
pub use owned_stream::{Fence, OwnedStream};
pub use stream::Stream;
