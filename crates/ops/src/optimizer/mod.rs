//! Parameter updates, from a dense gradient or from the gradient of some rows of a table.

mod adagrad;
mod adam;
mod gradient;
mod sgd;

pub use adagrad::apply_adagrad;
pub use adam::{AdamOptimizer, BetaPowers, advance_beta_powers};
pub use gradient::Gradient;
pub use sgd::{MomentumOptimizer, add_sparse_weight_decay, add_weight_decay, apply_sgd};
