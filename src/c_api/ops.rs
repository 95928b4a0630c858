//! Reduction operators that carry a parameter.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use hetu_core::Result;

use super::status::catch_status;
use super::types::*;
use crate::boundary::{Handles, try_mut};

/// cbindgen:ignore
const FIRST_SCALED_SUM: hetu_op = 1 << 16;

static SCALES: Handles<f64> = Handles::new("op");

/// Creates an op that multiplies this rank's input by `scale`, rounds it to its dtype, and sums.
/// The input is unchanged, and each rank may use its own `scale`. The op is valid for floating-point
/// dtypes on any communicator, but not in `hetu_multi_*` or sparse calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hetu_op_create_scaled_sum(scale: f64, out: *mut hetu_op) -> hetu_status {
    static NEXT_OP: AtomicI32 = AtomicI32::new(FIRST_SCALED_SUM);
    catch_status(|| {
        // SAFETY: `out` is null or writable.
        let out = unsafe { try_mut(out, "out") }?;
        let increment = |op: hetu_op| Some(op.checked_add(1).unwrap_or(FIRST_SCALED_SUM));
        // After the counter wraps, an op may still be live.
        let mut candidates =
            std::iter::from_fn(|| NEXT_OP.fetch_update(Relaxed, Relaxed, increment).ok());
        *out = candidates.find(|&op| SCALES.ensure_live(op as usize).is_err()).expect("unbounded");
        SCALES.insert(*out as usize, scale);
        Ok(())
    })
}

/// Frees an op of `hetu_op_create_scaled_sum`. Calls that have been made with it are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn hetu_op_destroy(op: hetu_op) -> hetu_status {
    catch_status(|| SCALES.remove(op as usize).map(drop))
}

/// Returns `HETU_SUM` for a scaled sum, and otherwise `op`.
#[inline(always)]
pub(super) fn to_unscaled(op: hetu_op) -> hetu_op {
    if op < FIRST_SCALED_SUM { op } else { HETU_SUM }
}

#[inline(always)]
pub(super) fn get_scale(op: hetu_op) -> Result<Option<f64>> {
    (op >= FIRST_SCALED_SUM).then(|| SCALES.get(op as usize)).transpose()
}
