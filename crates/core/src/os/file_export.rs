//! Passes a [`SharedFile`] to other processes of the same user.
//!
//! The owner serves the descriptor on an abstract Unix socket, which leaves no file behind. Both
//! ends check the other's user id, and the client presents a token from the [`MemfdHandle`].
//! Abstract sockets do not cross network namespaces, so a client that cannot use the socket opens
//! the descriptor through `/proc`.

use std::fs::{File, Metadata};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::memory::SharedFile;
use super::readiness::poll_readable;
use super::unix_socket::{Endpoint, is_same_user, receive_descriptor, send_descriptor};
use crate::config::MEMFD_LABEL;
use crate::{Error, Result};

/// How long a client blocks before it calls `check_stall`.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// What another process on this host needs to open an exported file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MemfdHandle {
    /// The file's [`SharedFile::id`].
    pub file_id: u64,
    inode: u64,
    pid: u32,
    descriptor: i32,
    endpoint: Option<Endpoint>,
}

/// Keeps `handle` valid until it is dropped.
pub struct FileExport {
    pub handle: MemfdHandle,
    /// One end of a socket pair; the server thread holds the other.
    stop_socket: Option<UnixStream>,
}

impl FileExport {
    /// Starts a server thread only if `has_clients`.
    pub fn new(file: &Arc<SharedFile>, has_clients: bool) -> Result<Self> {
        let metadata =
            file.as_file().metadata().map_err(|cause| Error::from_io("shared memory", cause))?;
        let endpoint = Endpoint::generate()?;
        let start_server = || {
            spawn_server(file.clone(), endpoint)
                .inspect_err(|cause| log::info!("peers must open shared memory in /proc: {cause}"))
                .ok()
        };
        let stop_socket = has_clients.then(start_server).flatten();
        let handle = MemfdHandle {
            file_id: file.id,
            inode: metadata.ino(),
            pid: std::process::id(),
            descriptor: file.as_file().as_raw_fd(),
            endpoint: stop_socket.as_ref().map(|_| endpoint),
        };
        Ok(Self { handle, stop_socket })
    }
}

impl Drop for FileExport {
    /// Stops the server, and waits until it has closed its listener.
    fn drop(&mut self) {
        if let Some(socket) = &mut self.stop_socket {
            let _ = socket.shutdown(Shutdown::Write);
            let _ = socket.read_to_end(&mut Vec::new());
        }
    }
}

fn spawn_server(file: Arc<SharedFile>, endpoint: Endpoint) -> Result<UnixStream> {
    let create_sockets = || Ok((endpoint.bind_listener()?, UnixStream::pair()?));
    let (listener, (owner_end, server_end)) =
        create_sockets().map_err(|cause| Error::from_io("creating a Unix socket", cause))?;
    super::spawn_thread("hetu-export", move || {
        serve_file(file, endpoint.token, listener, &server_end);
        // A forked child may hold a copy of the socket, so closing it would not signal the end.
        let _ = server_end.shutdown(Shutdown::Both);
    })?;
    Ok(owner_end)
}

/// Answers requests until `stop_socket` is readable. It never blocks on a single client.
fn serve_file(file: Arc<SharedFile>, token: u64, listener: UnixListener, stop_socket: &UnixStream) {
    let mut clients: Vec<UnixStream> = Vec::new();
    loop {
        let own_sockets = [stop_socket.as_fd(), listener.as_fd()];
        let is_readable =
            poll_readable(own_sockets.into_iter().chain(clients.iter().map(AsFd::as_fd)), None);
        if is_readable[0] {
            return;
        }
        for index in (0..clients.len()).rev().filter(|index| is_readable[2 + index]) {
            // On failure the client reads the end of the stream.
            let _ = handle_request(&clients.swap_remove(index), &file, token);
        }
        match listener.accept() {
            Ok((client, _)) if is_same_user(&client) => clients.push(client),
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return,
            _ => {}
        }
    }
}

fn handle_request(client: &UnixStream, file: &SharedFile, token: u64) -> io::Result<()> {
    let mut request = [0; size_of::<u64>()];
    let (request_len, _) = net::recv(client, &mut request, RecvFlags::DONTWAIT)?;
    if request[..request_len] == token.to_le_bytes() {
        // The descriptor is not duplicated: closing a duplicate would release the liveness lock.
        send_descriptor(client, &[IoSlice::new(&[0])], file.as_file().as_fd())?;
    }
    Ok(())
}

enum ImportError {
    /// This method failed, but another may work.
    Unreachable(io::Error),
    Fatal(Error),
}

impl From<io::Error> for ImportError {
    fn from(cause: io::Error) -> Self {
        Self::Unreachable(cause)
    }
}

impl From<Errno> for ImportError {
    fn from(cause: Errno) -> Self {
        Self::Unreachable(cause.into())
    }
}

impl MemfdHandle {
    /// Opens the file, which must not be one whose liveness lock this process holds.
    /// While the owner does not answer, an error from `check_stall` ends the wait.
    pub fn import_file(&self, check_stall: impl FnMut() -> Result<()>) -> Result<SharedFile> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let file = match self.request_descriptor(check_stall) {
            Ok(file) => file,
            Err(ImportError::Fatal(cause)) => return Err(cause),
            Err(ImportError::Unreachable(socket_error)) => match self.open_in_proc(&path) {
                Ok(file) => file,
                Err(ImportError::Fatal(cause)) => return Err(cause),
                Err(ImportError::Unreachable(proc_error)) => {
                    return Err(error!(
                        Unavailable,
                        "neither its Unix socket ({socket_error}) nor {path} ({proc_error}) is \
                         accessible; ranks in different network namespaces must be of one user, \
                         in one pid namespace, and dumpable"
                    ));
                }
            },
        };
        Ok(SharedFile::from_file(file, self.file_id))
    }

    fn request_descriptor(
        &self,
        mut check_stall: impl FnMut() -> Result<()>,
    ) -> Result<File, ImportError> {
        let endpoint = self.endpoint.ok_or(Errno::CONNREFUSED)?;
        let address = endpoint.get_address()?;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        for direction in [Timeout::Send, Timeout::Recv] {
            sockopt::set_socket_timeout(&socket, direction, Some(STALL_CHECK_INTERVAL))?;
        }
        retry_on_timeout(|| net::connect(&socket, &address), &mut check_stall)?;
        if !is_same_user(&socket) {
            return Err(reject_other_user());
        }
        net::send(&socket, &endpoint.token.to_le_bytes(), SendFlags::NOSIGNAL)?;
        let receive =
            || receive_descriptor(&socket, &mut [IoSliceMut::new(&mut [0])], RecvFlags::empty());
        let descriptor = retry_on_timeout(receive, &mut check_stall)?;
        let file = File::from(descriptor.ok_or(Errno::CONNRESET)?);
        self.validate_metadata(&file.metadata()?)?;
        Ok(file)
    }

    fn open_in_proc(&self, path: &str) -> Result<File, ImportError> {
        // In another pid namespace `path` names an unrelated file, which must not be opened.
        if !std::fs::read_link(path)?.starts_with(format!("/memfd:{MEMFD_LABEL} (deleted)")) {
            return Err(Errno::NOENT.into());
        }
        self.validate_metadata(&std::fs::metadata(path)?)?;
        if std::fs::metadata(format!("/proc/{}", self.pid))?.uid() != geteuid().as_raw() {
            return Err(reject_other_user());
        }
        Ok(File::options().read(true).write(true).open(path)?)
    }

    fn validate_metadata(&self, metadata: &Metadata) -> Result<(), ImportError> {
        if metadata.ino() != self.inode {
            return Err(Errno::NOENT.into());
        }
        // Root owns the file of a process that created it before `setuid`.
        let is_trusted = [geteuid().as_raw(), 0].contains(&metadata.uid());
        if is_trusted { Ok(()) } else { Err(reject_other_user()) }
    }
}

fn reject_other_user() -> ImportError {
    ImportError::Fatal(error!(Unavailable, "it belongs to another user"))
}

fn retry_on_timeout<T>(
    mut operation: impl FnMut() -> Result<T, Errno>,
    check_stall: &mut impl FnMut() -> Result<()>,
) -> Result<T, ImportError> {
    loop {
        match operation() {
            Err(Errno::AGAIN | Errno::INTR) => check_stall().map_err(ImportError::Fatal)?,
            result => return Ok(result?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::SocketAddr;

    use super::*;

    #[test]
    fn check_stall_error_aborts_import_from_unresponsive_server() {
        let export = FileExport::new(&SharedFile::create().unwrap().into(), false).unwrap();
        let endpoint = Endpoint::generate().unwrap();
        let _stalled_server = endpoint.bind_listener().unwrap();
        let handle = MemfdHandle { endpoint: Some(endpoint), ..export.handle };
        let result = handle.import_file(|| Err(error!(Timeout, "stalled")));
        assert_eq!(result.err().unwrap().message, "stalled");
    }

    #[test]
    fn server_requires_the_token_and_ignores_idle_clients() {
        let file = Arc::new(SharedFile::create().unwrap());
        file.write_header(b"data");
        let export = FileExport::new(&file, true).unwrap();
        let (handle, endpoint) = (export.handle, export.handle.endpoint.unwrap());
        let address = SocketAddr::from_abstract_name(endpoint.format_name()).unwrap();
        let _idle_client = UnixStream::connect_addr(&address).unwrap();

        let wrong_endpoint = Some(Endpoint { token: !endpoint.token, ..endpoint });
        let wrong_handle = MemfdHandle { endpoint: wrong_endpoint, ..handle };
        assert!(wrong_handle.request_descriptor(|| Ok(())).is_err());
        let imported = handle.request_descriptor(|| Ok(())).ok().unwrap();
        assert_eq!(&SharedFile::from_file(imported, file.id).read_header(), b"data");

        drop(export);
        assert!(handle.request_descriptor(|| Ok(())).is_err());
    }
}
