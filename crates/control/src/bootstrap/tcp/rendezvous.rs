//! The rendezvous over TCP for ranks that know an address: the server's, or torchrun's.

use hetu_core::{Error, ErrorKind, Result};

use super::config::RendezvousConfig;
use super::connector::Connector;
use crate::ancestors::acquire_rank_claim;
use crate::bootstrap::rendezvous::{Connection, Rendezvous};
use crate::group::Group;

/// Connects the ranks through a relay server, which the launcher or rank 0 runs.
pub struct TcpRendezvous(pub RendezvousConfig);

impl Rendezvous for TcpRendezvous {
    fn get_rank_and_size(&self) -> (usize, usize) {
        (self.0.rank, self.0.size)
    }

    fn format_description(&self) -> String {
        self.0.to_string()
    }

    fn connect(&self, unconnected_group: &Group) -> Result<Connection> {
        let (config, description) = (&self.0, self.format_description());
        let rank_claim = acquire_rank_claim(&description)?;
        let mut connector = Connector::new(config, unconnected_group);
        let mut client = connector.connect().map_err(|error| match error.kind {
            ErrorKind::Timeout | ErrorKind::Interrupted => error,
            kind => Error::new(kind, format_args!("{error} ({description})")),
        })?;
        client.rank_claim = rank_claim;
        let description = description + &connector.loopback_warning;
        Ok(Connection { transport: Some(Box::new(client)), description })
    }
}
