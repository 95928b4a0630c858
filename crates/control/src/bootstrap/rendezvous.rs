//! The interface through which ranks find each other.

use std::sync::Arc;

use hetu_core::{Result, config};

use crate::control_plane::{ControlPlane, ControlTransport, GroupNames};
use crate::group::Group;
use crate::shutdown::register_shutdown_hook;
use crate::timeouts::Timeouts;

/// A method of connecting the ranks of a job.
pub trait Rendezvous {
    fn get_rank_and_size(&self) -> (usize, usize);

    /// Identifies the rendezvous in reports, for example by its launcher and its address.
    fn format_description(&self) -> String;

    fn get_names(&self) -> GroupNames {
        GroupNames::default()
    }

    /// Connects this rank, and rejects peers whose `PROTOCOL_VERSION` differs. Every wait must use
    /// a `Wait` on `unconnected_group`, which provides the timeouts and the stall reports.
    fn connect(&self, unconnected_group: &Group) -> Result<Connection>;
}

/// The result of a rendezvous.
pub struct Connection {
    /// `None` if the job has one rank.
    pub transport: Option<Box<dyn ControlTransport>>,
    /// Replaces [`Rendezvous::format_description`] in later reports.
    pub description: String,
}

/// Runs `rendezvous`, and returns the group of all its ranks. All of them call it.
pub fn join_rendezvous(rendezvous: &dyn Rendezvous, timeouts: Timeouts) -> Result<Arc<Group>> {
    config::init_logging()?;
    let (rank, size) = rendezvous.get_rank_and_size();
    let create_control_plane = |transport, description| {
        Arc::new(ControlPlane::new(rank, size, transport, description, rendezvous.get_names()))
    };
    let unconnected = create_control_plane(None, rendezvous.format_description());
    let Connection { transport, description } =
        rendezvous.connect(&Group::create_world(unconnected, timeouts))?;
    let control_plane = create_control_plane(transport, description);
    register_shutdown_hook(Arc::downgrade(&control_plane) as _);
    Ok(Group::create_world(control_plane, timeouts))
}

/// The rendezvous of a job that consists of this process.
pub(super) struct SingleRankRendezvous;

impl Rendezvous for SingleRankRendezvous {
    fn get_rank_and_size(&self) -> (usize, usize) {
        (0, 1)
    }

    fn format_description(&self) -> String {
        "a job of one rank".into()
    }

    fn connect(&self, _: &Group) -> Result<Connection> {
        Ok(Connection { transport: None, description: self.format_description() })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::sync::Mutex;

    use hetu_core::ErrorKind;
    use hetu_core::os::lock;

    use super::*;
    use crate::control_plane::{ControlEvent, Envelope};

    const RANK_COUNT: usize = 3;

    /// Connects threads through one queue for each rank.
    #[derive(Clone)]
    struct InMemoryRendezvous {
        rank: usize,
        queues: Arc<[Mutex<VecDeque<Envelope>>; RANK_COUNT]>,
    }

    impl Rendezvous for InMemoryRendezvous {
        fn get_rank_and_size(&self) -> (usize, usize) {
            (self.rank, RANK_COUNT)
        }

        fn format_description(&self) -> String {
            "in memory".into()
        }

        fn connect(&self, _: &Group) -> Result<Connection> {
            let description = self.format_description();
            Ok(Connection { transport: Some(Box::new(self.clone())), description })
        }
    }

    impl ControlTransport for InMemoryRendezvous {
        fn send(&mut self, peer: usize, payload: Vec<u8>) -> Result<()> {
            lock(&self.queues[peer]).push_back(Envelope { sender: self.rank, payload });
            Ok(())
        }

        fn receive(&mut self) -> Result<Option<ControlEvent>> {
            Ok(lock(&self.queues[self.rank]).pop_front().map(ControlEvent::Message))
        }

        fn disconnect(self: Box<Self>) {}
    }

    fn run_ranks(body: fn(&Group)) {
        let queues: Arc<_> = Arc::default();
        std::thread::scope(|scope| {
            for rank in 0..RANK_COUNT {
                let rendezvous = InMemoryRendezvous { rank, queues: Arc::clone(&queues) };
                scope.spawn(move || {
                    body(&join_rendezvous(&rendezvous, Timeouts::default()).unwrap())
                });
            }
        });
    }

    #[test]
    fn custom_rendezvous_supports_split_and_all_gather() {
        run_ranks(|world| {
            let (color, key) = (world.rank() as u32 % 2, -(world.rank() as i64));
            let group = world.split_by_color(Some(color), key, world.timeouts()).unwrap().unwrap();
            let expected = if color == 0 { vec![2, 0] } else { vec![1] };
            assert_eq!(group.all_gather("test", group.world_rank()).unwrap(), expected);
        });
    }

    #[test]
    fn mismatched_step_names_fail_all_ranks() {
        run_ranks(|world| {
            let step_name = if world.rank() == 1 { "split" } else { "barrier" };
            let error = world.all_gather(step_name, ()).unwrap_err();
            assert_eq!(error.kind, ErrorKind::Mismatch);
            assert!(error.message.ends_with("ranks 0, 2 called barrier; rank 1 called split"));
        });
    }
}
