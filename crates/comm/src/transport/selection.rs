//! The list of host transports, and the enums that dispatch to them without allocating.

use std::ops::Deref;
use std::sync::Arc;

use hetu_control::{Group, OpDescriptor, P2pOp};
use hetu_core::Result;
use hetu_core::os::doorbell::Doorbell;

use super::inter_node::InterNodeTransport;
use super::{Connection, Endpoint, HostTransport, NativeCollectives, Progress};
use crate::topology::HostTopology;

/// What the user must provide, and how, if no transport reaches a peer.
pub const INTER_NODE_REQUIREMENT: &str = "MPI";
pub const INTER_NODE_HINT: &str = "start the job with mpirun, or give a transport";

/// Which transports to create.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    All,
    InterNode,
}

macro_rules! define_transports {
    ($($(#[$attribute:meta])* $variant:ident($transport:ty),)+) => {
        /// Any host transport. The methods on the hot path are dispatched statically.
        pub enum AnyTransport {
            $($(#[$attribute])* $variant($transport),)+
        }

        pub enum AnyConnection<'a> {
            $($(#[$attribute])* $variant(<$transport as HostTransport>::Connection<'a>),)+
        }

        /// Collective over `group`. Returns the available transports in order of preference.
        pub fn create_transports(
            group: &Arc<Group>,
            topology: &mut HostTopology,
            scope: Scope,
        ) -> Result<Vec<AnyTransport>> {
            let mut transports = Vec::new();
            $(
                $(#[$attribute])*
                if scope == Scope::All || !<$transport>::is_intra_node() {
                    let transport = <$transport>::create(group, topology)?;
                    transports.extend(transport.map(AnyTransport::$variant));
                }
            )+
            Ok(transports)
        }

        impl AnyTransport {
            #[inline(always)]
            pub fn connect(
                &self,
                endpoint: Endpoint,
                has_receives: bool,
            ) -> Result<AnyConnection<'_>> {
                match self {
                    $($(#[$attribute])* Self::$variant(transport) => {
                        transport.connect(endpoint, has_receives).map(AnyConnection::$variant)
                    })+
                }
            }

            #[inline(always)]
            pub fn get_doorbell(&self) -> Option<&Doorbell> {
                match self {
                    $($(#[$attribute])* Self::$variant(transport) => transport.get_doorbell(),)+
                }
            }

            #[inline(always)]
            pub fn get_native_collectives(&self) -> Option<&dyn NativeCollectives> {
                match self {
                    $($(#[$attribute])* Self::$variant(transport) => {
                        transport.get_native_collectives()
                    })+
                }
            }
        }

        impl Deref for AnyTransport {
            type Target = dyn HostTransport;

            fn deref(&self) -> &Self::Target {
                match self {
                    $($(#[$attribute])* Self::$variant(transport) => transport,)+
                }
            }
        }

        impl Connection for AnyConnection<'_> {
            #[inline(always)]
            fn make_progress(&mut self, op: &P2pOp, is_stalled: bool) -> Result<Progress> {
                match self {
                    $($(#[$attribute])* Self::$variant(connection) => {
                        connection.make_progress(op, is_stalled)
                    })+
                }
            }

            #[inline(always)]
            fn peek_descriptor(&mut self) -> Result<Option<OpDescriptor>> {
                match self {
                    $($(#[$attribute])* Self::$variant(connection) => connection.peek_descriptor(),)+
                }
            }
        }
    };
}

// In order of preference: messages to a peer use the first transport that reaches it.
define_transports! {
    Shm(super::shm::ShmTransport),
    Link(InterNodeTransport<super::link::LinkTransport>),
    Mpi(InterNodeTransport<super::mpi::MpiTransport>),
    #[cfg(test)] Test(super::test_transport::TestTransport),
}
