//! Compressed embedding tables. Ids are int32, and one that is out of range is padding: a lookup
//! gives zeros for it, and an assignment skips it.

pub mod hash;
pub mod prune;
pub mod quantize;
pub mod sparse_lookup;
