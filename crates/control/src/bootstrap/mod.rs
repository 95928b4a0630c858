//! Selects the [`Rendezvous`] for the launcher or for the caller's arguments, and joins the job.

mod key_value;
mod mpi;
mod rendezvous;
pub mod tcp;

use std::sync::Arc;

use hetu_core::Result;
use hetu_core::os::fork::ForkGeneration;
use once_cell::sync::OnceCell;

pub use self::key_value::{KeyValueStore, MAX_VALUE_BYTES};
use self::mpi::MpiRendezvous;
use self::rendezvous::SingleRankRendezvous;
pub use self::rendezvous::{Connection, Rendezvous, join_rendezvous};
use self::tcp::{Address, RendezvousConfig, StoreRendezvous, TcpRendezvous};
use crate::control_plane::GroupNames;
use crate::group::Group;
use crate::launcher::{Launcher, LauncherKind};
use crate::mpi::{Comm, Mpi};
use crate::timeouts::Timeouts;

/// A group that is created once in a process.
struct CachedGroup(OnceCell<(ForkGeneration, Arc<Group>)>);

impl CachedGroup {
    fn get_or_join(&self, join: impl FnOnce() -> Result<Arc<Group>>) -> Result<Arc<Group>> {
        let (generation, group) =
            self.0.get_or_try_init(|| join().map(|group| (ForkGeneration::current(), group)))?;
        ensure!(generation.is_current(), "a forked process is not a rank of its parent's job");
        group.get_mpi_comm().map_or(Ok(()), |(comm, _)| comm.mpi.ensure_not_finalized())?;
        Ok(group.clone())
    }
}

/// All ranks of the job; without a launcher, those of the MPI that the program has initialized.
///
/// The group is cached, and keeps the `timeouts` of the first call. [`Group::create_duplicate`]
/// creates one with other timeouts.
pub fn join_world(timeouts: Timeouts) -> Result<Arc<Group>> {
    static WORLD: CachedGroup = CachedGroup(OnceCell::new());
    WORLD.get_or_join(|| {
        let launcher = Launcher::detect()?;
        match launcher.kind {
            LauncherKind::Absent if Mpi::find_initialized().is_some() => join_mpi_world(timeouts),
            LauncherKind::Absent => join_rendezvous(&SingleRankRendezvous, timeouts),
            kind if kind.is_mpi() => join_mpi_job(&launcher, timeouts),
            _ => join_tcp_job(&launcher, timeouts),
        }
    })
}

/// All ranks of `MPI_COMM_WORLD`, regardless of the launcher. Cached like [`join_world`].
pub fn join_mpi_world(timeouts: Timeouts) -> Result<Arc<Group>> {
    static MPI_WORLD: CachedGroup = CachedGroup(OnceCell::new());
    MPI_WORLD.get_or_join(|| join_rendezvous(&MpiRendezvous::from_world(timeouts)?, timeouts))
}

/// The ranks of `comm`. All of them call it.
pub fn join_mpi_comm(comm: Comm, timeouts: Timeouts) -> Result<Arc<Group>> {
    join_rendezvous(&MpiRendezvous::from_comm(comm)?, timeouts)
}

/// Joins `size` processes as `rank`, through a relay server that rank 0 runs on `address`.
pub fn join_by_address(
    address: Address,
    rank: usize,
    size: usize,
    timeouts: Timeouts,
) -> Result<Arc<Group>> {
    ensure!(rank < size, "rank {rank} is not one of {size} ranks");
    let launcher = Launcher::detect().ok().filter(|launcher| launcher.kind != LauncherKind::Absent);
    let has_same_size = |launcher: &&Launcher| launcher.get_rank_and_size().1 == Some(size);
    if let Some(launcher) = launcher.as_ref().filter(has_same_size).filter(|_| size > 1) {
        if address == Address::default() && !launcher.kind.is_mpi() {
            // Several processes may have inherited one launcher rank, so `rank` takes precedence.
            if let Some(config) = RendezvousConfig::from_local_launcher(launcher, rank)? {
                let _ = launcher.claim_rank();
                return join_over_tcp(config, timeouts);
            }
            if !launcher.is_inherited_by_worker() {
                let world = join_world(timeouts)?.create_duplicate(timeouts)?;
                return world.reorder_ranks(rank, size, timeouts);
            }
            launcher.claim_rank()?;
        }
        // A child may form a separate group at another address, so an ancestor's claim is valid.
        let _ = launcher.claim_rank();
    }
    let config = RendezvousConfig::from_arguments(address, rank, size, launcher.as_ref())?;
    join_over_tcp(config, timeouts)
}

/// Joins `size` processes as `rank`, through the keys of `names` in `store`. If they span hosts,
/// rank 0 listens on its `address`.
pub fn join_by_store(
    store: &dyn KeyValueStore,
    names: GroupNames,
    address: Address,
    (rank, size): (usize, usize),
    timeouts: Timeouts,
) -> Result<Arc<Group>> {
    ensure!(rank < size, "rank {rank} is not one of {size} ranks");
    join_rendezvous(&StoreRendezvous { store, names, address, rank, size }, timeouts)
}

fn join_mpi_job(launcher: &Launcher, timeouts: Timeouts) -> Result<Arc<Group>> {
    let (rank, size) = launcher.get_rank_and_size();
    let srun = Launcher::read_variables(LauncherKind::Slurm)
        .filter(|srun| size.is_some() && srun.get_rank_and_size() == (rank, size));
    let group = match srun {
        // srun sets MPI's variables even if no MPI is installed.
        Some(srun) if Mpi::open(launcher.kind.get_mpi_family()).is_err() => {
            launcher.claim_rank()?;
            join_tcp_job(&srun, timeouts)?
        }
        _ => join_mpi_world(timeouts)?,
    };
    // `RANK` determines the order if its values are a permutation of the ranks.
    let requested_ranks = group.all_gather("initialization", launcher.requested_rank)?;
    let find_requester = |rank| requested_ranks.iter().position(|&request| request == Some(rank));
    match (0..group.size()).map(find_requester).collect::<Option<Vec<_>>>() {
        Some(ranks) if !ranks.is_sorted() => group.create_subgroup(&ranks, 0, timeouts),
        _ => Ok(group),
    }
}

fn join_tcp_job(launcher: &Launcher, timeouts: Timeouts) -> Result<Arc<Group>> {
    if !launcher.is_single_rank() {
        launcher.claim_rank()?;
    }
    join_over_tcp(RendezvousConfig::from_launcher(launcher)?, timeouts)
}

/// A job of one rank opens no socket.
fn join_over_tcp(config: RendezvousConfig, timeouts: Timeouts) -> Result<Arc<Group>> {
    match config.size {
        1 => join_rendezvous(&SingleRankRendezvous, timeouts),
        _ => join_rendezvous(&TcpRendezvous(config), timeouts),
    }
}
