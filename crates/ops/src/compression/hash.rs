//! Hashes of int32 ids. Division truncates toward zero, as in C.

use hetu_core::Result;
use hetu_core::device::Stream;

use crate::cuda::CudaStream;
use crate::cuda::compression::formulas::{COMPLEMENT_REMAINDER, QUOTIENT, REMAINDER};
use crate::cuda::compression::hash::{DIGITS, HashParams, NORMAL, ROBE_INDEX, ROBE_SIGN, UNIFORM};
use crate::tensor::View;
use crate::tensor::shape::ensure_shapes;

/// The prime, four coefficients for the index, and four for the sign.
const ROBE_COEFFICIENT_COUNT: usize = 9;

fn ensure_at_least(value: i32, minimum: i32, name: &str) -> Result<()> {
    ensure!(value >= minimum, "`{name}` is {value}; expected at least {minimum}");
    Ok(())
}

pub fn compute_remainders(
    ids: &View,
    y: &View,
    divisor: i32,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_at_least(divisor, 1, "divisor")?;
    REMAINDER.with_integers([divisor.into()]).apply([y], [ids], [], stream)
}

/// The remainder of `-1 - id` for a negative id. Any other id gives `-1 - id`, which is padding.
pub fn compute_complement_remainders(
    ids: &View,
    y: &View,
    divisor: i32,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_at_least(divisor, 1, "divisor")?;
    COMPLEMENT_REMAINDER.with_integers([divisor.into()]).apply([y], [ids], [], stream)
}

pub fn compute_quotients(ids: &View, y: &View, divisor: i32, stream: Option<Stream>) -> Result<()> {
    ensure_at_least(divisor, 1, "divisor")?;
    QUOTIENT.with_integers([divisor.into()]).apply([y], [ids], [], stream)
}

/// Writes the lowest `digit_count` digits of each id, the least significant first.
pub fn extract_digits(
    ids: &View,
    y: &View,
    digit_count: usize,
    base: i32,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_at_least(base, 1, "base")?;
    let params = HashParams { constants: [base, 0], width: digit_count, ..Default::default() };
    // SAFETY: the function reads no table.
    unsafe { DIGITS.expand_ids(ids, params, y, CudaStream::from_stream(stream)?) }
}

/// Random offset block embedding (Desai et al., 2022): each element of an embedding of `width`
/// elements is an element of one shared array, with a sign.
pub struct RobeHash<'a> {
    pub coefficients: &'a View<'a>,
    pub width: usize,
    /// Whether the hash depends on an id's index along the last axis.
    pub uses_slot: bool,
}

impl RobeHash<'_> {
    pub fn compute_indices(
        &self,
        ids: &View,
        y: &View,
        array_len: i32,
        block_count: i32,
        stream: Option<Stream>,
    ) -> Result<()> {
        ensure_at_least(array_len, 1, "array_len")?;
        ensure_at_least(block_count, 1, "block_count")?;
        let width = self.width;
        ensure!(
            width.is_multiple_of(block_count as usize),
            "`block_count` is {block_count}; expected a divisor of `width`, which is {width}"
        );
        let constants = [array_len, (width / block_count as usize) as i32];
        let params = HashParams { constants, ..self.create_params()? };
        // SAFETY: the one table has all coefficients.
        unsafe { ROBE_INDEX.expand_ids(ids, params, y, CudaStream::from_stream(stream)?) }
    }

    pub fn compute_signs(&self, ids: &View, y: &View, stream: Option<Stream>) -> Result<()> {
        let params = self.create_params()?;
        // SAFETY: the one table has all coefficients.
        unsafe { ROBE_SIGN.expand_ids(ids, params, y, CudaStream::from_stream(stream)?) }
    }

    fn create_params(&self) -> Result<HashParams<'_>> {
        let (count, tables) =
            (self.coefficients.element_count(), std::slice::from_ref(&self.coefficients));
        ensure!(
            count >= ROBE_COEFFICIENT_COUNT,
            "`coefficients` has {count} elements; expected at least {ROBE_COEFFICIENT_COUNT}"
        );
        Ok(HashParams {
            tables,
            width: self.width,
            uses_slot: self.uses_slot,
            ..Default::default()
        })
    }
}

/// The encoding of deep hash embedding (Kang et al., 2021). `tables` are the slopes, the biases and
/// the primes of the hash functions. The result is uniform in [-1, 1], or normal with `epsilon`,
/// which bounds the argument of a logarithm.
pub fn encode_dense_hashes(
    ids: &View,
    tables: [&View; 3],
    y: &View,
    bucket_count: i32,
    epsilon: Option<f32>,
    stream: Option<Stream>,
) -> Result<()> {
    ensure_at_least(bucket_count, 2, "bucket_count")?;
    let width = tables[0].element_count();
    ensure_shapes(tables, &[width])?;
    ensure!(
        epsilon.is_none() || width.is_multiple_of(2),
        "`slopes` has {width} elements; the normal distribution needs an even number"
    );
    let (hash, epsilon) = epsilon.map_or((UNIFORM, 0.), |epsilon| (NORMAL, epsilon));
    let constants = [bucket_count, 0];
    let params = HashParams { tables: &tables, constants, epsilon, width, uses_slot: false };
    // SAFETY: each table has an element for each column, and for the other column of its pair.
    unsafe { hash.expand_ids(ids, params, y, CudaStream::from_stream(stream)?) }
}
