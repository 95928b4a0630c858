//! Collectives and point-to-point operations as values, which every frontend builds and every
//! transport runs.
//!
//! A *block* is the data that one rank contributes to one other rank. A buffer holds no block, one
//! block, or one block for each rank; [`OpType`] has the only copy of those rules.

mod collective;
mod custom_op;
mod location;
mod op_descriptor;
mod op_type;
mod p2p;

pub use collective::{AllToAllvArgs, CollectiveArgs, get_chunk};
pub use custom_op::CustomOp;
#[doc(hidden)]
pub use inventory::submit as register_custom_op;
pub use location::validate_location;
pub use op_descriptor::OpDescriptor;
pub use op_type::OpType;
pub use p2p::{ANY_SOURCE, Direction, P2pOp, TagSpace};
