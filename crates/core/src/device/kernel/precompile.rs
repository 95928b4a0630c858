//! Compiles an uncached kernel and, on the other cores, the kernels that are likely to follow.
//!
//! The threads end before the call returns, so none is inside NVRTC at a `fork` or at exit.

use std::sync::Mutex;
use std::time::Instant;

use once_cell::sync::OnceCell;

use super::cache::{Binary, Cache};
use super::nvrtc::{Compiler, Target};
use crate::os::{lock, with_signals_blocked};

use crate::{Result, config};

/// That of a main thread, since NVRTC recurses deeply.
const STACK_SIZE: usize = 8 << 20;

static GET_COMMON_KERNELS: OnceCell<fn() -> Vec<Vec<KernelGroup>>> = OnceCell::new();

/// Kernels of one source that are compiled as one program. NVRTC parses one program at a time, so a
/// program for each kernel would not run in parallel.
pub struct KernelGroup {
    pub(super) file_name: &'static str,
    pub(super) source: &'static str,
    pub(super) entries: Vec<&'static str>,
}

/// Each list of `get_lists()` has the groups of one kind of program, in the order of their first
/// use. An uncached kernel of a list then compiles with its group, and with one of the next groups
/// on each further core. Only the first call has an effect.
pub fn set_common_kernels(get_lists: fn() -> Vec<Vec<KernelGroup>>) {
    let _ = GET_COMMON_KERNELS.set(get_lists);
}

/// Returns the kernel `entry` of `source`, from the cache if possible.
pub fn get_binary(
    compiler: &Compiler,
    target: Target,
    file_name: &str,
    source: &str,
    entry: &str,
) -> Result<Binary> {
    static CACHE: Mutex<Option<Cache>> = Mutex::new(None);
    config::init_logging()?;
    let mut cache = lock(&CACHE);
    let cache = cache.get_or_insert_with(|| Cache::new(config::get_kernel_cache_directory()));
    let builder = Builder { compiler, target };
    let key = builder.create_key(source, entry);
    if let Some(binary) = cache.get(&key) {
        return Ok(binary);
    }
    let lists = GET_COMMON_KERNELS.get().map_or_else(Vec::new, |get_lists| get_lists());
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    builder.compile_groups(&builder.select_groups(lists, &key, core_count, cache), cache);
    if let Some(binary) = cache.get(&key) {
        return Ok(binary);
    }
    let binary = builder.compile_entries(file_name, source, &[entry])?.remove(0);
    cache.insert(&key, binary.clone());
    Ok(binary)
}

#[derive(Clone, Copy)]
struct Builder<'a> {
    compiler: &'a Compiler,
    target: Target,
}

impl Builder<'_> {
    fn create_key(self, source: &str, entry: &str) -> String {
        format!("{} {} {entry} {source}", self.compiler.fingerprint, self.target)
    }

    /// Returns the uncached part of at most `core_count` groups, the first of which has `key`.
    fn select_groups(
        self,
        lists: Vec<Vec<KernelGroup>>,
        key: &str,
        core_count: usize,
        cache: &Cache,
    ) -> Vec<KernelGroup> {
        let has_key = |group: &KernelGroup| {
            group.entries.iter().any(|entry| self.create_key(group.source, entry) == key)
        };
        let start_at_key = |mut groups: Vec<KernelGroup>| {
            let index = groups.iter().position(has_key).filter(|_| core_count > 1)?;
            groups.rotate_left(index);
            Some(groups)
        };
        let mut groups = lists.into_iter().find_map(start_at_key).unwrap_or_default();
        groups.retain_mut(|KernelGroup { source, entries, .. }| {
            entries.retain(|entry| cache.get(&self.create_key(source, entry)).is_none());
            !entries.is_empty()
        });
        groups.truncate(core_count);
        groups
    }

    /// Skips a group whose thread or compilation fails. Its kernels are then compiled on first use,
    /// which reports the error.
    fn compile_groups(self, groups: &[KernelGroup], cache: &mut Cache) {
        std::thread::scope(|scope| {
            let spawn_compiler = |index: usize| {
                let group = &groups[index];
                let builder = std::thread::Builder::new().name("hetu-compile".into());
                let compile_group =
                    move || self.compile_entries(group.file_name, group.source, &group.entries);
                Some((
                    group,
                    builder.stack_size(STACK_SIZE).spawn_scoped(scope, compile_group).ok()?,
                ))
            };
            let threads: Vec<_> =
                with_signals_blocked(|| (0..groups.len()).filter_map(spawn_compiler).collect());
            for (group, thread) in threads {
                let binaries = thread.join().ok().and_then(Result::ok).unwrap_or_default();
                for (entry, binary) in group.entries.iter().zip(binaries) {
                    cache.insert(&self.create_key(group.source, entry), binary);
                }
            }
        });
    }

    fn compile_entries(
        self,
        file_name: &str,
        source: &str,
        entries: &[&str],
    ) -> Result<Vec<Binary>> {
        let start = Instant::now();
        let (image, symbols) = self.compiler.compile(file_name, source, entries, self.target)?;
        log::debug!("compiled {} in {:.0?}", entries.join("; "), start.elapsed());
        Ok(symbols.into_iter().map(|symbol| Binary { symbol, image: image.clone() }).collect())
    }
}

#[cfg(any(test, feature = "test-support"))]
impl KernelGroup {
    /// As `KernelSource::assert_compiles`.
    pub fn assert_compiles(&self) {
        super::nvrtc::assert_compiles(self.file_name, self.source, &self.entries);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn core_count_limits_the_compiled_groups() {
    const SOURCE: &str = "template <int N> __global__ void store(int *x) { *x = N; }";
    let compiler = &super::nvrtc::create_test_compiler();
    let builder = Builder { compiler, target: compiler.select_target(compiler.capabilities[0]) };
    let entry_lists = [
        &["undefined"][..],
        &["store<0>"],
        &["store<1>"],
        &["store<2>"],
        &["store<3>", "store<4>"],
    ];
    let mut cache = Cache::new(None);
    let mut list_cached_after = |entry, core_count| {
        let groups = entry_lists.map(|list| KernelGroup {
            file_name: "a.cu",
            source: SOURCE,
            entries: list.into(),
        });
        let key = builder.create_key(SOURCE, entry);
        let selected = builder.select_groups(vec![groups.into()], &key, core_count, &cache);
        builder.compile_groups(&selected, &mut cache);
        let has_own_symbol = |value: &u32| {
            let binary = cache.get(&builder.create_key(SOURCE, &format!("store<{value}>")));
            binary.is_some_and(|binary| binary.symbol == format!("_Z5storeILi{value}EEvPi"))
        };
        (0..6).filter(has_own_symbol).collect::<Vec<_>>()
    };
    assert_eq!(list_cached_after("store<5>", 8), [0u32; 0]);
    assert_eq!(list_cached_after("store<4>", 1), [0u32; 0]);
    assert_eq!(list_cached_after("store<4>", 3), [0, 3, 4]);
    assert_eq!(list_cached_after("store<1>", 2), [0, 1, 2, 3, 4]);
}
