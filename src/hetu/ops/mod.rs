//! `libc_runtime_api.so`: the compute operators.

mod cnn;
mod compression;
mod cpu;
mod elementwise;
mod embedding;
mod indexed_slices;
mod indexing;
mod layout;
mod loss;
mod matmul;
mod moe;
mod normalization;
mod optimizer;
mod random;
mod reduce;
mod sort;

use hetu_core::Result;

use super::exports::Export;
use crate::boundary::{to_usize, try_slice};

pub const TABLES: &[&[Export]] = &[
    elementwise::EXPORTS,
    random::EXPORTS,
    layout::EXPORTS,
    indexing::EXPORTS,
    reduce::EXPORTS,
    sort::EXPORTS,
    matmul::EXPORTS,
    normalization::EXPORTS,
    loss::EXPORTS,
    cnn::EXPORTS,
    embedding::EXPORTS,
    indexed_slices::EXPORTS,
    optimizer::EXPORTS,
    moe::EXPORTS,
    compression::EXPORTS,
    cpu::EXPORTS,
];

/// # Safety
/// `values` is null or valid for reading `count` values during `'a`.
unsafe fn read_i32_list<'a>(values: *const i32, count: i32, name: &str) -> Result<&'a [i32]> {
    // SAFETY: `values` is null or valid for `count` values.
    unsafe { try_slice(values, to_usize(count, "count")?, name) }
}
