//! Derives the relay server's address and the job's id from launcher variables or arguments.

use hetu_core::{Result, config};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::address::{Address, LOOPBACK, format_address, select_listen_ip};
use crate::ancestors::is_variable_overridden;
use crate::launcher::{Launcher, LauncherKind, format_variables, get_local_job_id, slurm};

/// The port of `cupyx.distributed`.
const DEFAULT_PORT: u16 = 13333;
/// Below Linux's ephemeral ports and PyTorch's default ports.
const DERIVED_PORTS: std::ops::Range<u64> = 20_000..29_000;
const DERIVED_PORT_COUNT: u64 = 4;

/// The process that runs the relay server.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum ServerOwner {
    Launcher,
    RankZero,
    /// Rank 0, which publishes the server's address in torchrun's store at `store_port`.
    TorchrunRankZero {
        store_port: u16,
        run_id: String,
    },
}

/// The relay server's address and the job's id, with this process's rank and size.
#[derive(Clone, Debug)]
pub struct RendezvousConfig {
    pub(super) rank: usize,
    pub size: usize,
    pub(super) server_owner: ServerOwner,
    pub(super) host: String,
    /// Rank 0 listens on the first free port, and the other ranks try all of them.
    pub(super) ports: Vec<u16>,
    /// `None` if the launcher does not export it.
    pub(super) is_multi_host: Option<bool>,
    /// The server rejects ranks that have a different id.
    pub(super) job_id: String,
    /// The launcher and its variables, or the arguments.
    pub(super) source: String,
}

impl RendezvousConfig {
    /// Rank 0 runs the server on loopback. The ports and the job id are unset.
    pub(super) fn new(rank: usize, size: usize, source: String) -> Self {
        Self {
            rank,
            size,
            server_owner: ServerOwner::RankZero,
            host: LOOPBACK.to_string(),
            ports: Vec::new(),
            is_multi_host: None,
            job_id: String::new(),
            source,
        }
    }

    pub fn from_arguments(
        address: Address,
        rank: usize,
        size: usize,
        launcher: Option<&Launcher>,
    ) -> Result<Self> {
        let mut config = Self::new(rank, size, format!("arguments rank={rank} size={size}"));
        config.set_host(address.host, None);
        match address.port {
            Some(port) => config.ports = vec![port],
            None => config.set_default_port(launcher)?,
        }
        Ok(config)
    }

    /// The launcher's rendezvous with `rank` as this rank, if any local process can run its server.
    pub fn from_local_launcher(launcher: &Launcher, rank: usize) -> Result<Option<Self>> {
        let config = Self::from_launcher(launcher)?;
        let is_local = config.server_owner == ServerOwner::RankZero && config.is_loopback();
        let source = format!("argument rank={rank}, {launcher}");
        Ok(is_local.then_some(Self { rank, source, ..config }))
    }

    pub fn from_launcher(launcher: &Launcher) -> Result<Self> {
        let (rank, size) = launcher.get_rank_and_size();
        let mut config = Self::new(rank, size.unwrap_or(1), launcher.to_string());
        match launcher.kind {
            _ if config.size == 1 => {}
            LauncherKind::Builtin => config.read_builtin_variables()?,
            LauncherKind::Slurm => config.read_slurm_variables()?,
            _ => config.read_torchrun_variables(launcher)?,
        }
        Ok(config)
    }

    fn read_builtin_variables(&mut self) -> Result<()> {
        let Address { host: Some(host), port: Some(port) } = read_address("HETU_STORE", None)?
        else {
            return Err(error!(
                Invalid,
                "HETU_STORE is not valid; expected a host and a port ({})", self.source
            ));
        };
        (self.server_owner, self.host, self.ports) = (ServerOwner::Launcher, host, vec![port]);
        Ok(())
    }

    fn read_torchrun_variables(&mut self, launcher: &Launcher) -> Result<()> {
        let address = read_address("MASTER_ADDR", read_port("MASTER_PORT")?)?;
        // A worker of torchrun may start a separate job, which inherits the other variables.
        let is_overridden = |name| {
            launcher.kind == LauncherKind::Torchrun
                && is_variable_overridden(name, &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"])
        };
        let local_size = config::get_integer::<usize>("LOCAL_WORLD_SIZE")?
            .filter(|_| !is_overridden("WORLD_SIZE") || is_overridden("LOCAL_WORLD_SIZE"));
        self.set_host(address.host, local_size.map(|local_size| local_size < self.size));
        let run_id = config::get_string("TORCHELASTIC_RUN_ID").unwrap_or_default();
        let Some(store_port) = address.port else {
            return self.set_default_port(Some(launcher));
        };
        // MASTER_PORT itself stays free for torch.distributed. Ranks may spell the host differently.
        self.set_job_id(format!("{store_port} {run_id}"))?;
        let agent_store_flag = config::get_string("TORCHELASTIC_USE_AGENT_STORE");
        if agent_store_flag.and_then(|text| config::parse_boolean(&text)) == Some(true)
            && !is_overridden("MASTER_PORT")
        {
            self.server_owner = ServerOwner::TorchrunRankZero { store_port, run_id };
        }
        Ok(())
    }

    fn read_slurm_variables(&mut self) -> Result<()> {
        let node_list = config::get_string("SLURM_STEP_NODELIST");
        let first_host = node_list.as_deref().map(slurm::get_first_of_several_hosts);
        let is_multi_host = first_host.as_ref().map(Option::is_some);
        let host = read_address("MASTER_ADDR", None)?.host.or(first_host.flatten());
        self.set_host(host, is_multi_host);
        self.set_job_id(format_variables(["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT"]))
    }

    pub(super) fn is_loopback(&self) -> bool {
        select_listen_ip(&self.host, self.is_multi_host).is_loopback()
    }

    /// Without `HETU_PORT` or `HETU_TOKEN`, only the job id separates jobs on loopback.
    fn set_default_port(&mut self, launcher: Option<&Launcher>) -> Result<()> {
        let port = read_port("HETU_PORT")?;
        if port.is_none() && self.is_loopback() && config::get_string("HETU_TOKEN").is_none() {
            self.job_id = get_local_job_id(launcher);
        }
        self.ports = vec![port.unwrap_or(DEFAULT_PORT)];
        Ok(())
    }

    /// A job on one host uses loopback, regardless of `host`.
    fn set_host(&mut self, host: Option<String>, is_multi_host: Option<bool>) {
        self.is_multi_host = is_multi_host;
        if let Some(host) = host.filter(|_| is_multi_host != Some(false)) {
            self.host = host;
        }
    }

    /// Also derives the ports from `job_id`, unless `HETU_PORT` is set.
    fn set_job_id(&mut self, job_id: String) -> Result<()> {
        let derive_port = |index| {
            let hash = xxh3_64_with_seed(job_id.as_bytes(), index);
            (DERIVED_PORTS.start + hash % (DERIVED_PORTS.end - DERIVED_PORTS.start)) as u16
        };
        self.ports = match read_port("HETU_PORT")? {
            Some(port) => vec![port],
            None => (0..DERIVED_PORT_COUNT).map(derive_port).collect(),
        };
        self.job_id = job_id;
        Ok(())
    }
}

impl std::fmt::Display for RendezvousConfig {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (store, ports) = match &self.server_owner {
            ServerOwner::TorchrunRankZero { store_port, .. } => {
                ("torchrun's store", vec![*store_port])
            }
            _ => ("store", self.ports.clone()),
        };
        write!(formatter, "{}, {store} at {}", self.source, format_address(&self.host, &ports))
    }
}

fn read_address(name: &str, port: Option<u16>) -> Result<Address> {
    Address::parse(name, &config::get_string(name).unwrap_or_default(), port)
}

/// Port 0 counts as unset.
pub(super) fn read_port(name: &str) -> Result<Option<u16>> {
    let port = config::parse_variable(name, "a port from 1 to 65535", |text| text.parse().ok())?;
    Ok(port.filter(|&port| port != 0))
}
