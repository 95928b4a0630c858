//! The CUDA device functions that the operators and the sparse collectives share: binary search,
//! prefix sums over a block and a grid, and the radix sort of a tile.

/// The text to prepend to the source of the kernels that call them.
pub const SOURCE: &str = concat!(include_str!("scan.cu"), include_str!("radix_sort.cu"));
