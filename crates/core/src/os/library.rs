//! Finds and opens the optional libraries: CUDA, NCCL, NVRTC, MPI.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::{Error, Result, config};

/// A symlink beside the core library to the `nvidia` directory of another Python environment.
pub const WHEELS_LINK: &str = "hetu-runtime-nvidia";

pub struct LibrarySpec<'a> {
    /// The name in messages.
    pub display_name: &'a str,
    /// Sonames, best first.
    pub sonames: &'a [&'a str],
    /// The environment variable that overrides the search with a path.
    pub path_variable: &'a str,
    /// How to install the library.
    pub install_hint: &'a str,
}

/// A path or a soname to pass to `dlopen`.
pub(crate) struct Candidate {
    pub path: PathBuf,
    /// Whether the process had loaded it before the search.
    pub is_loaded: bool,
}

impl LibrarySpec<'_> {
    /// Opens the first candidate that loads, and never closes it.
    pub fn open_from(&self, directories: &[PathBuf], visibility: i32) -> Result<&'static Library> {
        let mut failures = Vec::new();
        for Candidate { path, is_loaded } in self.list_candidates(directories) {
            match load_permanently(&path, if is_loaded { libc::RTLD_NOLOAD } else { visibility }) {
                Ok(library) => return Ok(library),
                Err(cause) => failures.push(cause),
            }
        }
        Err(self.create_load_error(&failures))
    }

    /// The override path, or else: loaded copies, files in `directories`, and the bare sonames.
    pub(crate) fn list_candidates(&self, directories: &[PathBuf]) -> Vec<Candidate> {
        if let Some(path) = self.get_override_path() {
            return vec![Candidate { path, is_loaded: false }];
        }
        let names = || self.sonames.iter().map(PathBuf::from);
        let loaded = names().filter(|name| load_library(name, libc::RTLD_NOLOAD).is_ok());
        let others = self.find_files(directories).into_iter().chain(names());
        let loaded = loaded.map(|path| Candidate { path, is_loaded: true });
        loaded.chain(others.map(|path| Candidate { path, is_loaded: false })).collect()
    }

    /// Every copy on the loader's search path, of which a lookup by soname finds only the first.
    pub(crate) fn list_shadowed_candidates(&self) -> Vec<Candidate> {
        if self.get_override_path().is_some() {
            return Vec::new();
        }
        let search_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let directories = std::env::split_paths(&search_path).filter(|path| path.is_absolute());
        let mut paths = self.find_files(&directories.collect::<Vec<_>>());
        // The loader's cache holds each path as a C string.
        let cache = std::fs::read("/etc/ld.so.cache").unwrap_or_default();
        let cached = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
        let has_soname = |path: &&Path| self.sonames.iter().any(|name| path.ends_with(name));
        paths.extend(cached.filter(|path| path.is_absolute()).filter(has_soname).map(Into::into));
        paths.into_iter().map(|path| Candidate { path, is_loaded: false }).collect()
    }

    fn find_files(&self, directories: &[PathBuf]) -> Vec<PathBuf> {
        let paths = directories
            .iter()
            .flat_map(|directory| self.sonames.iter().map(|name| directory.join(name)));
        paths.filter(|path| path.exists()).collect()
    }

    /// `failures` has a path and a cause for each candidate.
    pub fn create_load_error(&self, failures: &[String]) -> Error {
        let not_found = "cannot open shared object file: No such file or directory";
        let (name, attempts) =
            (self.display_name, failures.join("; ").replace(not_found, "not found"));
        error!(Unavailable, "cannot load {name} (tried {attempts}); {}", self.format_install_hint())
    }

    /// The value of `path_variable`.
    pub fn get_override_path(&self) -> Option<PathBuf> {
        config::get_path(self.path_variable)
    }

    pub fn find_loaded(&self) -> Option<&'static Library> {
        self.sonames.iter().find_map(|name| load_permanently(name.as_ref(), libc::RTLD_NOLOAD).ok())
    }

    pub fn format_install_hint(&self) -> String {
        format!("{}, or set {} to its path", self.install_hint, self.path_variable)
    }

    /// Looks up a function of this library.
    ///
    /// # Safety
    /// `F` is the function's pointer type, and `library` stays loaded while the result is used.
    pub unsafe fn get_function<F: Copy>(&self, library: &Library, name: &str) -> Result<F> {
        // SAFETY: `F` is the function's pointer type, and `library` outlives its uses.
        let symbol = unsafe { library.get::<F>(name) };
        let to_error = |_| {
            error!(
                Unavailable,
                "{} lacks {name}; {}",
                self.display_name,
                self.format_install_hint()
            )
        };
        symbol.map(|symbol| *symbol).map_err(to_error)
    }
}

/// Declares a struct of C function pointers, and a `load` function that resolves each by its
/// field's name. The declared signatures must match the library's.
#[macro_export]
macro_rules! function_table {
    ($(#[$attribute:meta])* $visibility:vis struct $table:ident { $($name:ident($($parameter:ty),*) -> $result:ty;)* }) => {
        $(#[$attribute])*
        #[allow(non_snake_case)]
        $visibility struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result),*
        }

        impl $table {
            fn load(spec: &$crate::os::library::LibrarySpec, library: &$crate::os::library::Library) -> $crate::Result<Self> {
                // SAFETY: the declaration gives each function's type.
                Ok(unsafe { Self { $($name: spec.get_function(library, stringify!($name))?),* } })
            }
        }
    };
}
pub use function_table;

/// The path of the shared object that contains the address `function`.
pub fn get_library_path(function: usize) -> Option<PathBuf> {
    // SAFETY: a zeroed `Dl_info` is valid, and on success its name is a C string.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(function as _, &mut info) != 0;
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// Loads the libraries that match `pattern` in the directory of the one that contains `function`.
pub(crate) fn load_sibling_libraries(function: usize, pattern: &str) {
    let Some(directory) = get_library_path(function)
        .and_then(|file| Some(glob::Pattern::escape(file.parent()?.to_str()?)))
    else {
        return;
    };
    glob::glob(&format!("{directory}/{pattern}"))
        .into_iter()
        .flatten()
        .flatten()
        .for_each(|path| drop(load_permanently(&path, RTLD_LOCAL)));
}

fn load_permanently(path: &Path, flags: i32) -> Result<&'static Library, String> {
    load_library(path, flags).map(|(library, _)| &*Box::leak(Box::new(library)))
}

/// Loads a library until the result drops, and also returns its resolved path.
pub(crate) fn load_library(path: &Path, flags: i32) -> Result<(Library, PathBuf), String> {
    /// The first fields of `struct link_map`.
    #[repr(C)]
    struct LinkMap {
        base_address: usize,
        name: *const c_char,
    }
    // SAFETY: runs the initializers of a library that the user installed for this purpose.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | flags) }.map_err(|error| {
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    })?;
    let (handle, mut map) = (library.into_raw(), std::ptr::null::<LinkMap>());
    // SAFETY: the handle is open, and on success `map` points to its entry, whose name is a C
    // string.
    unsafe {
        let file = match libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) {
            0 => OsStr::from_bytes(CStr::from_ptr((*map).name).to_bytes()).into(),
            _ => path.into(),
        };
        Ok((Library::from_raw(handle), file))
    }
}

/// The library directories of NVIDIA's wheels, then that of the CUDA toolkit.
pub fn list_nvidia_directories() -> Vec<PathBuf> {
    let toolkit = config::get_path("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    [list_wheel_directories(), vec![toolkit.join("lib64")]].concat()
}

/// The `lib` directories of NVIDIA's wheels: in each `site-packages` from which the process has
/// loaded a file, then in the active virtual or conda environment, then through [`WHEELS_LINK`].
fn list_wheel_directories() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let loaded: BTreeSet<&str> = maps
        .lines()
        .filter_map(|line| line.get(line.find('/')?..line.rfind("-packages/")?))
        .collect();
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(config::get_string);
    let environments =
        environments.map(|prefix| glob::Pattern::escape(&prefix) + "/lib/python*/site");
    let site_prefixes = loaded.into_iter().map(glob::Pattern::escape).chain(environments);
    let link = get_own_path()
        .and_then(|path| Some(glob::Pattern::escape(path.with_file_name(WHEELS_LINK).to_str()?)));
    let roots = site_prefixes.map(|site| site + "-packages/nvidia").chain(link);
    roots.flat_map(|root| glob::glob(&format!("{root}/*/lib"))).flatten().flatten().collect()
}

/// The path of the file that contains this code.
fn get_own_path() -> Option<PathBuf> {
    get_library_path(get_own_path as fn() -> _ as usize)
}

/// The loaded library `soname`, if it exports `marker_symbol` and is not the file of this code.
pub fn find_other_copy(soname: &str, marker_symbol: &str) -> Option<&'static Library> {
    let library = load_permanently(soname.as_ref(), libc::RTLD_NOLOAD).ok()?;
    // SAFETY: only the symbol's address is read.
    let marker = *unsafe { library.get::<usize>(marker_symbol) }.ok()?;
    (get_library_path(marker) != get_own_path()).then_some(library)
}
