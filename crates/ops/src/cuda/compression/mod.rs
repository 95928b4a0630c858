//! The kernels of compressed embedding tables.

pub mod calibrate;
pub mod formulas;
pub mod hash;
pub mod sparse_lookup;

use hetu_core::device::kernel::LaunchConfig;

use super::launch::{BLOCK_SIZE, get_lane_count};

/// `blockDim.x` threads of one warp process each row, which has `item_count` items.
fn configure_row_launch(row_count: usize, item_count: usize) -> LaunchConfig {
    let lane_count = get_lane_count(item_count, 4).min(32);
    let threads = [lane_count as u32, (BLOCK_SIZE / lane_count) as u32, 1];
    LaunchConfig { threads, ..LaunchConfig::for_items(row_count * lane_count) }
}
