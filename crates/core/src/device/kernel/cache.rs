//! The disk cache of compiled kernels. An entry holds a checksum, the symbol, a newline and the
//! image. A corrupt entry only causes a recompilation, and one that cannot be written stays in
//! memory.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// One compiled kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Binary {
    pub symbol: String,
    pub image: Vec<u8>,
}

pub struct Cache {
    directory: Option<PathBuf>,
    /// Keyed by file name.
    unwritten: BTreeMap<String, Binary>,
}

impl Cache {
    pub fn new(directory: Option<PathBuf>) -> Self {
        Self { directory, unwritten: BTreeMap::new() }
    }

    pub fn get(&self, key: &str) -> Option<Binary> {
        let name = get_file_name(key);
        let unwritten = self.unwritten.get(&name).cloned();
        unwritten.or_else(|| read_entry(&self.directory.as_ref()?.join(name)))
    }

    pub fn insert(&mut self, key: &str, binary: Binary) {
        let name = get_file_name(key);
        if let Some(directory) = &self.directory {
            match write_entry(directory, &name, &binary) {
                Ok(()) => return,
                Err(cause) => {
                    log::info!("not caching a kernel in {}: {cause}", directory.display());
                }
            }
        }
        self.unwritten.insert(name, binary);
    }
}

fn get_file_name(key: &str) -> String {
    format!("{:032x}.kernel", xxh3_128(key.as_bytes()))
}

fn read_entry(path: &Path) -> Option<Binary> {
    let bytes = std::fs::read(path).ok()?;
    let (hash, body) = bytes.split_first_chunk()?;
    let newline = body.iter().position(|&byte| byte == b'\n')?;
    (u64::from_le_bytes(*hash) == xxh3_64(body)).then(|| Binary {
        symbol: String::from_utf8_lossy(&body[..newline]).into_owned(),
        image: body[newline + 1..].to_vec(),
    })
}

fn write_entry(directory: &Path, name: &str, binary: &Binary) -> std::io::Result<()> {
    let body = [binary.symbol.as_bytes(), b"\n", &binary.image].concat();
    std::fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(&[&xxh3_64(&body).to_le_bytes()[..], &body].concat())?;
    file.persist(directory.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_binary() -> Binary {
        Binary { symbol: "_Z6reduce".into(), image: vec![b'\n', 1, 0] }
    }

    #[test]
    fn valid_entry_is_reused_and_corrupt_entry_is_ignored() {
        let directory = tempfile::tempdir().unwrap();
        let open_cache = || Cache::new(Some(directory.path().into()));
        open_cache().insert("key", create_binary());
        assert_eq!(open_cache().get("key"), Some(create_binary()));
        assert_eq!(open_cache().get("other key"), None);
        let path = directory.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let valid = std::fs::read(&path).unwrap();
        let flipped = [&valid[..valid.len() - 1], &[9]].concat();
        for corrupt in [&valid[..0], &valid[..valid.len() - 1], &flipped] {
            std::fs::write(&path, corrupt).unwrap();
            assert_eq!(open_cache().get("key"), None);
        }
    }

    #[test]
    fn entry_stays_in_memory_without_a_writable_directory() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for directory in [Some(file.path().join("cache")), None] {
            let mut cache = Cache::new(directory);
            cache.insert("key", create_binary());
            assert_eq!(cache.get("key"), Some(create_binary()));
        }
    }
}
