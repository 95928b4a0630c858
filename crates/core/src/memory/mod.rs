//! Allocators, spans, copies and element types.

mod buffer;
mod caching_allocator;
pub mod copy;
mod dtype;
pub mod host_arena;
mod pool;
mod span;
mod staged_copy;
pub mod virtual_memory;

pub use buffer::{Buffer, GraphBuffer, Scratch, release_cached_device_memory};
pub use copy::copy_span;
pub use dtype::DType;
pub use span::Span;
