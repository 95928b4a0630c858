//! Divides the launcher's cores among the ranks.

use std::collections::BTreeMap;

use hetu_core::os::limits;
use rustix::thread::CpuSet;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Binding {
    /// As `core` if each rank gets at least two cores, so that its threads do not compete for one
    Auto,
    /// Each rank gets its own share of the cores, if there is one for each
    Core,
    /// Every rank may use all cores
    None,
}

/// Returns each rank's CPUs, or nothing if the ranks stay unbound.
pub fn assign_cpus(binding: Binding, rank_count: usize) -> Vec<CpuSet> {
    let create_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    divide_cores(&list_cores(), binding, rank_count).into_iter().map(create_set).collect()
}

/// The allowed CPUs of each physical core, ordered by socket.
fn list_cores() -> Vec<Vec<usize>> {
    let mut cores: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for cpu in limits::list_allowed_cpus() {
        let read_first_number = |name: &str| -> Option<usize> {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}");
            std::fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
        };
        let first_sibling = read_first_number("thread_siblings_list").unwrap_or(cpu);
        cores
            .entry((read_first_number("physical_package_id"), first_sibling))
            .or_default()
            .push(cpu);
    }
    cores.into_values().collect()
}

fn divide_cores(cores: &[Vec<usize>], binding: Binding, rank_count: usize) -> Vec<Vec<usize>> {
    let min_share = match binding {
        Binding::Auto => 2,
        Binding::Core => 1,
        Binding::None => usize::MAX,
    };
    if rank_count == 1 || cores.len() / rank_count < min_share {
        return Vec::new();
    }
    let get_start = |rank: usize| rank * cores.len() / rank_count;
    (0..rank_count).map(|rank| cores[get_start(rank)..get_start(rank + 1)].concat()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_consist_of_whole_cores_and_cover_all() {
        let cores: Vec<_> = (0..5).map(|core| vec![core, core + 5]).collect();
        assert_eq!(
            divide_cores(&cores, Binding::Auto, 2),
            [&[0, 5, 1, 6][..], &[2, 7, 3, 8, 4, 9]]
        );
        assert_eq!(divide_cores(&cores, Binding::Core, 5), cores);
        for (binding, rank_count) in [(Binding::Auto, 3), (Binding::Core, 6), (Binding::None, 2)] {
            assert!(divide_cores(&cores, binding, rank_count).is_empty());
        }
    }
}
