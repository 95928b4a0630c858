//! Reductions over axes: of values, and to the index of the best one.

mod axes;
mod index;
mod value;

pub use index::*;
pub use value::*;
