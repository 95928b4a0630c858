//! Strided array views with a dtype, and the copies and checks that all operators share.

mod contiguous;
mod copy;
pub(crate) mod operands;
pub(crate) mod shape;
pub(crate) mod strided_copy;
mod temporary;
mod transform;
mod view;

pub(crate) use contiguous::Contiguous;
pub use copy::copy_elements;
pub(crate) use copy::read_i32_values;
pub(crate) use strided_copy::fill_bytes;
pub use strided_copy::{fill_converted, fill_f32};
pub(crate) use temporary::Temporary;
pub use view::{Dims, View, allocate_array};
