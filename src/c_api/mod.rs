//! The C API. Its functions return a status and never end the process.
//!
//! The doc comments of the exported items become `hetu.h` and `sparse.h`.

mod arguments;
pub mod call_groups;
pub mod collectives;
pub mod communicators;
pub mod config_types;
pub mod general;
pub mod graphs;
mod host_transport;
pub mod interop;
pub mod lifecycle;
pub mod messages;
pub mod multi;
pub mod ops;
mod rendezvous;
pub mod requests;
mod signatures;
pub mod sparse;
pub mod sparse_types;
mod status;
pub mod types;

/// Fails to compile if a function does not have the type with which the Python binding calls it.
mod signature_check {
    use std::ffi::{c_char, c_void};

    use super::{
        call_groups::*, collectives::*, communicators::*, general::*, graphs::*, lifecycle::*,
    };
    use super::{
        interop::*, messages::*, ops::*, requests::*, sparse::*, sparse_types::*, types::*,
    };

    macro_rules! check_signatures {
        ($($name:ident: $signature:ty,)*) => { $(const _: $signature = $name;)* };
    }

    super::signatures::with_binding_signatures!(check_signatures);
}
