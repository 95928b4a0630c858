//! `install` and `uninstall`: replace the libraries of a Hetu source tree, and restore them.

mod compatibility;
mod import_check;
mod library_directory;
mod python_source;
mod signatures;
mod tokenizer;
mod walk;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use _nccl_runtime::hetu::VERSION_COMMITS;
use hetu_core::Result;

use compatibility::{Compatibility, TYPED_VERSION};
use import_check::check_import;
use library_directory::LibraryDirectory;

use crate::output::print_report;
use crate::paths::{add_path_context, get_prefix};

const CORE_LIBRARY: &str = "lib_nccl_runtime.so";
const MPI_LIBRARY: &str = "lib_mpi_runtime_api.so";
const MPI_NCCL_LIBRARY: &str = "lib_mpi_nccl_runtime_api.so";
const ARRAY_LIBRARY: &str = "libc_runtime_api.so";

#[derive(clap::Args)]
pub struct Target {
    /// The root directory of a Hetu source tree, which contains python/hetu
    hetu_dir: PathBuf,
}

impl Target {
    fn get_library_path(&self) -> PathBuf {
        self.hetu_dir.join("build/lib")
    }
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Replace only the communicator libraries, and keep Hetu's own libc_runtime_api.so
    #[arg(long)]
    comm_only: bool,
    /// The interpreter with which to check that the tree can be imported
    #[arg(long, default_value = "python3")]
    python: PathBuf,
}

pub fn install_libraries(options: &Options) -> Result<ExitCode> {
    let tree = &options.target.hetu_dir;
    let compatibility = Compatibility::from_source_tree(tree)?;
    let Compatibility { array, communicator_mismatches, .. } = &compatibility;
    let (version, array_mismatches) = (array.version, &array.mismatches);
    ensure!(
        communicator_mismatches.is_empty(),
        "nothing was installed: this Hetu's communicators match no version from 149095d to \
         a1cb1bc:\n  {}",
        communicator_mismatches.join("\n  ")
    );
    let has_array_library = !options.comm_only && array_mismatches.is_empty();
    let path = options.target.get_library_path();
    let mut lines = replace_libraries(&path, &compatibility, has_array_library)?;
    if array_mismatches.is_empty() {
        let commit = VERSION_COMMITS[version as usize - 1];
        lines.push(format!("this Hetu has ABI version {version}, which begins at commit {commit}"));
    } else {
        lines.push(format!(
            "communicators only: this Hetu differs from ABI version {version} of {ARRAY_LIBRARY}, \
             which is the closest:"
        ));
        lines.extend(array_mismatches.iter().map(|mismatch| format!("  {mismatch}")));
    }
    if has_array_library && !array.unused_functions.is_empty() {
        let names = array.unused_functions.join(", ");
        lines.push(format!("not provided, since only dead code calls them: {names}"));
    }
    if compatibility.has_modular_hash {
        lines.push("host names are hashed modulo 1000003, as this Hetu expects".into());
    }
    if !path.join("libps.so").exists() {
        lines.push(
            "Hetu's own libps.so is absent: only the parameter server needs it (comm_mode PS and \
             Hybrid, the embedding cache and partial reduce)"
                .into(),
        );
    }
    lines.push(match path.join(ARRAY_LIBRARY).exists() {
        true => check_import(&options.python, tree),
        false => format!("Hetu's own {ARRAY_LIBRARY} is missing: build it before you import hetu"),
    });
    print_report(&lines)
}

/// Returns the directory of the library `name` for a tree, relative to the prefix.
fn select_source_directory(name: &str, compatibility: &Compatibility) -> String {
    match (name, compatibility.array.version) {
        (ARRAY_LIBRARY, version @ 2..)
        | (MPI_LIBRARY | MPI_NCCL_LIBRARY, version @ TYPED_VERSION) => {
            format!("libexec/hetu-runtime/v{version}")
        }
        (MPI_NCCL_LIBRARY, _) if compatibility.has_modular_hash => "libexec/hetu-runtime".into(),
        _ => "lib".into(),
    }
}

/// Returns the report lines.
fn replace_libraries(
    path: &Path,
    compatibility: &Compatibility,
    has_array_library: bool,
) -> Result<Vec<String>> {
    let prefix = get_prefix()?;
    // The core library is installed first, since the others depend on it.
    let mut names = vec![CORE_LIBRARY, MPI_LIBRARY, MPI_NCCL_LIBRARY];
    names.extend(has_array_library.then_some(ARRAY_LIBRARY));
    std::fs::create_dir_all(path).map_err(add_path_context("creating", path))?;
    let directory = LibraryDirectory::open_locked(path)?;
    // All files are staged before any is replaced, so a full disk leaves the tree unchanged.
    for name in &names {
        let source = prefix.join(select_source_directory(name, compatibility)).join(name);
        directory.stage_library(name, &source)?;
    }
    let mut lines = Vec::new();
    if !has_array_library {
        lines.extend(directory.restore_original(ARRAY_LIBRARY)?);
    }
    for name in names {
        lines.push(directory.install_staged_library(name)?);
    }
    // Under pip the prefix is the Python package, so NVIDIA's wheels are beside it.
    let wheels = prefix.with_file_name("nvidia");
    let has_wheels = prefix.ends_with("hetu_runtime") && wheels.is_dir();
    lines.extend(match has_wheels {
        true => Some(directory.link_wheels(&wheels)?),
        false => directory.unlink_wheels()?,
    });
    Ok(lines)
}

pub fn uninstall_libraries(target: &Target) -> Result<ExitCode> {
    let path = target.get_library_path();
    let directory = LibraryDirectory::open_locked(&path)?;
    let mut lines = Vec::new();
    for name in [ARRAY_LIBRARY, MPI_NCCL_LIBRARY, MPI_LIBRARY, CORE_LIBRARY] {
        lines.extend(directory.restore_original(name)?);
    }
    lines.extend(directory.unlink_wheels()?);
    if lines.is_empty() {
        lines.push(format!("no hetu-runtime library is installed in {}", path.display()));
    }
    print_report(&lines)
}
