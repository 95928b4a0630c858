//! The memory and CPU limits of this process, including those of its cgroups.

use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};
use rustix::thread;

const MAX_CPU_COUNT: usize = 1024;

/// Bytes that can still be committed before the kernel starts killing processes.
pub fn get_available_memory() -> usize {
    let meminfo = read_or_empty("/proc/meminfo");
    let host_bytes = match parse_field(&meminfo, "MemAvailable:") {
        Some(free) => (free + parse_field(&meminfo, "SwapFree:").unwrap_or(0)) * 1024,
        None => usize::MAX,
    };
    let v2_limits = list_cgroups("").filter_map(|cgroup| {
        read_headroom(&cgroup, ["memory.max", "memory.current"], ["active_file", "inactive_file"])
    });
    let v1_limits = list_cgroups("memory").filter_map(|cgroup| {
        let page_cache_fields = ["total_active_file", "total_inactive_file"];
        read_headroom(
            &cgroup,
            ["memory.limit_in_bytes", "memory.usage_in_bytes"],
            page_cache_fields,
        )
    });
    v2_limits.chain(v1_limits).fold(host_bytes, usize::min)
}

fn read_headroom(
    cgroup: &Path,
    [limit, used]: [&str; 2],
    page_cache_fields: [&str; 2],
) -> Option<usize> {
    let read_integer = |file| read_or_empty(cgroup.join(file)).trim().parse::<usize>().ok();
    let (limit, used) = (read_integer(limit)?, read_integer(used)?);
    let stat = read_or_empty(cgroup.join("memory.stat"));
    let reclaimable: usize =
        page_cache_fields.iter().filter_map(|name| parse_field(&stat, name)).sum();
    Some(limit.saturating_sub(used.saturating_sub(reclaimable)))
}

/// `ulimit -v` in bytes, or `usize::MAX`.
pub fn get_address_space_limit() -> usize {
    get_soft_limit(Resource::As)
}

/// `ulimit -f` in bytes, or `usize::MAX`. It applies to memfds too.
pub fn get_file_size_limit() -> usize {
    get_soft_limit(Resource::Fsize)
}

fn get_soft_limit(resource: Resource) -> usize {
    getrlimit(resource).current.map_or(usize::MAX, |limit| limit as usize)
}

/// An affinity mask with one bit for each CPU.
pub type CpuSet = [u64; MAX_CPU_COUNT / 64];

/// Returns the calling thread's affinity mask, or a full mask if it cannot be read.
pub fn get_cpu_affinity() -> CpuSet {
    let Ok(affinity) = thread::sched_getaffinity(None) else { return [u64::MAX; _] };
    let mut mask = CpuSet::default();
    for cpu in (0..MAX_CPU_COUNT).filter(|&cpu| affinity.is_set(cpu)) {
        mask[cpu / 64] |= 1 << (cpu % 64);
    }
    mask
}

/// The CPUs of [`get_cpu_affinity`].
pub fn list_allowed_cpus() -> impl Iterator<Item = usize> {
    let mask = get_cpu_affinity();
    (0..MAX_CPU_COUNT).filter(move |cpu| mask[cpu / 64] >> (cpu % 64) & 1 == 1)
}

/// Binds the calling thread to the CPU at `index` in its affinity mask, if there is one.
pub fn bind_to_cpu(index: usize) {
    if let Some(cpu) = list_allowed_cpus().nth(index) {
        let mut affinity = thread::CpuSet::new();
        affinity.set(cpu);
        let _ = thread::sched_setaffinity(None, &affinity);
    }
}

/// The cgroup's CPU quota in CPUs, rounded up.
pub fn get_cpu_quota() -> Option<usize> {
    let v2_limits = list_cgroups("").map(|cgroup| read_or_empty(cgroup.join("cpu.max")));
    let v1_limits = list_cgroups("cpu").map(|cgroup| {
        read_or_empty(cgroup.join("cpu.cfs_quota_us"))
            + &read_or_empty(cgroup.join("cpu.cfs_period_us"))
    });
    let parse_quota = |text: String| {
        let mut numbers = text.split_whitespace().map(str::parse::<usize>);
        Some(numbers.next()?.ok()?.div_ceil(numbers.next()?.ok()?))
    };
    v2_limits.chain(v1_limits).filter_map(parse_quota).min()
}

/// The directories of this process's cgroup and its ancestors. `controller` is empty for cgroup v2.
fn list_cgroups(controller: &str) -> impl Iterator<Item = PathBuf> {
    let root = Path::new("/sys/fs/cgroup").join(controller);
    let leaf = read_or_empty("/proc/self/cgroup").lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        controllers.split(',').any(|name| name == controller).then(|| root.join(path))
    });
    std::iter::successors(leaf, move |cgroup| {
        (*cgroup != root).then(|| cgroup.parent())?.map(Into::into)
    })
}

fn read_or_empty(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

fn parse_field(table: &str, name: &str) -> Option<usize> {
    table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}
