//! Operators that only move elements: reshape, repeat, transpose, slice, concatenate and others.
//!
//! They move bits and never convert, because Hetu's Python declares most outputs as float32
//! whatever the input holds. Reshaping takes any dtype, and the others at least those of 4 bytes.
//!
//! A `table` is an int32 array in the same memory location as the data. Its values are read only
//! if the shapes do not determine them.

mod concat;
mod reshape;
mod slice;

pub use concat::*;
pub use reshape::*;
pub use slice::*;
