//! Replaces and restores files in Hetu's `build/lib`.
//!
//! Files are only renamed, never overwritten, so a running job keeps those that it has open, and a
//! restored original keeps its owner, mode and timestamps. There is no manifest that could become
//! stale: a file's contents identify it as hetu-runtime's. `docs/hetu.md` specifies the layout,
//! which later releases must continue to read.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use hetu_core::Result;
use hetu_core::os::library::WHEELS_LINK;

use crate::paths::{add_path_context, get_prefix};

const BACKUP_DIRECTORY: &str = "hetu-runtime-originals";
const STAGING_DIRECTORY: &str = ".hetu-runtime-staging";
/// Each hetu-runtime library defines or imports one of these symbols, and none of Hetu's does.
const MARKER_SYMBOLS: [&[u8]; 2] = [b"c_runtime__DLArrayAlloc", b"mpi_setup__MPIInit"];

pub struct LibraryDirectory {
    path: PathBuf,
    _lock: File,
}

#[derive(PartialEq)]
enum FileState {
    Absent,
    /// A hetu-runtime library.
    Installed,
    /// Any other file, which is never deleted.
    Foreign,
}

impl LibraryDirectory {
    /// Blocks while another `install` or `uninstall` holds the lock on `path`.
    pub fn open_locked(path: &Path) -> Result<Self> {
        let path = path.canonicalize().map_err(add_path_context("opening", path))?;
        ensure!(
            !get_prefix()?.join("lib").canonicalize().is_ok_and(|source| source == path),
            "{} is hetu-runtime's own library directory; HETU_DIR must be a Hetu source tree",
            path.display()
        );
        let lock = File::open(&path).map_err(add_path_context("opening", &path))?;
        lock.lock().map_err(add_path_context("locking", &path))?;
        Ok(Self { path, _lock: lock })
    }

    /// Copies `source` to the staging directory, for [`Self::install_staged_library`].
    pub fn stage_library(&self, name: &str, source: &Path) -> Result<()> {
        let staged = self.create_subdirectory(STAGING_DIRECTORY)?.join(name);
        let result = fs::copy(source, &staged).and_then(|_| File::open(&staged)?.sync_all());
        result.map_err(add_path_context("copying", source))
    }

    /// Backs up a foreign file, and renames the staged copy into place. Returns a report line.
    pub fn install_staged_library(&self, name: &str) -> Result<String> {
        let target = self.path.join(name);
        let mut line = format!("installed {}", target.display());
        if get_file_state(&target)? == FileState::Foreign {
            let backup = self.create_subdirectory(BACKUP_DIRECTORY)?.join(name);
            // A backup exists if Hetu has been rebuilt since the last `install`.
            if has_entry(&backup) {
                let mut candidates =
                    (1..).map(|number| backup.with_extension(format!("so.{number}")));
                let unused = candidates.find(|path| !has_entry(path));
                rename_file(&backup, &unused.expect("the range is unbounded"))?;
            }
            rename_file(&target, &backup)?;
            line += &format!("; the original is in {BACKUP_DIRECTORY}");
        }
        rename_file(&self.path.join(STAGING_DIRECTORY).join(name), &target).map(|()| line)
    }

    /// Removes the installed library and restores its backup. Returns a report line, unless there
    /// is neither.
    pub fn restore_original(&self, name: &str) -> Result<Option<String>> {
        let (target, backup) = (self.path.join(name), self.path.join(BACKUP_DIRECTORY).join(name));
        let line = match (get_file_state(&target)?, has_entry(&backup)) {
            (FileState::Foreign, true) => format!(
                "kept {}, which is not a hetu-runtime library; an earlier version is in \
                 {BACKUP_DIRECTORY}",
                target.display()
            ),
            (_, true) => {
                rename_file(&backup, &target)?;
                format!("restored {}", target.display())
            }
            (FileState::Installed, false) => {
                fs::remove_file(&target).map_err(add_path_context("removing", &target))?;
                format!("removed {}", target.display())
            }
            (_, false) => return Ok(None),
        };
        Ok(Some(line))
    }

    /// Makes the installed libraries find NVIDIA's wheels in `wheels`. Returns a report line.
    pub fn link_wheels(&self, wheels: &Path) -> Result<String> {
        let link = self.path.join(WHEELS_LINK);
        self.unlink_wheels()?;
        std::os::unix::fs::symlink(wheels, &link).map_err(add_path_context("creating", &link))?;
        Ok(format!("linked {} to {}", link.display(), wheels.display()))
    }

    /// Returns a report line, unless there is no link.
    pub fn unlink_wheels(&self) -> Result<Option<String>> {
        let link = self.path.join(WHEELS_LINK);
        if !link.is_symlink() {
            return Ok(None);
        }
        fs::remove_file(&link).map_err(add_path_context("removing", &link))?;
        Ok(Some(format!("removed {}", link.display())))
    }

    fn create_subdirectory(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::create_dir_all(&path).map_err(add_path_context("creating", &path))?;
        Ok(path)
    }
}

impl Drop for LibraryDirectory {
    fn drop(&mut self) {
        // Either may be absent, and the backup directory is removed only if it is empty.
        let _ = fs::remove_dir_all(self.path.join(STAGING_DIRECTORY));
        let _ = fs::remove_dir(self.path.join(BACKUP_DIRECTORY));
    }
}

fn get_file_state(path: &Path) -> Result<FileState> {
    // `install` creates no symlinks, so one is foreign even if it resolves to an installed library.
    if path.is_symlink() || !path.is_file() {
        return Ok(if has_entry(path) { FileState::Foreign } else { FileState::Absent });
    }
    let contents = fs::read(path).map_err(add_path_context("reading", path))?;
    let has_marker = (MARKER_SYMBOLS.iter())
        .any(|marker| contents.windows(marker.len()).any(|window| window == *marker));
    Ok(if has_marker { FileState::Installed } else { FileState::Foreign })
}

/// Unlike `Path::exists`, true for a dangling symlink, such as a relative one that was backed up.
fn has_entry(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn rename_file(source: &Path, destination: &Path) -> Result<()> {
    fs::rename(source, destination).map_err(add_path_context("renaming", source))
}
