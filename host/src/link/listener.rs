//! A socket at a path, for processes that are not parent and child.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::{SocketAddrUnix, bind, listen};

use super::endpoint::Link;
use super::transport::connection::has_listener_exited;
use super::transport::shared_memory::SharedMemory;
use super::transport::socket::{self, SHORT_WAIT};
use crate::driver::Process;
use crate::error::{Error, Result};
use crate::stream::Device;
use crate::wait::{Deadline, poll_for};

/// Each connection that waits has its first message's two descriptors in flight, and the user may have only so many.
const BACKLOG: i32 = 128;

/// A Unix socket that only its owner can connect to. Its file is removed when it is dropped.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Device, Link, LinkListener};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("socket");
/// let listener = LinkListener::bind(&path)?;
/// let far = Link::connect(&Device::simulated()?, &path)?; // in another process
/// let near = listener.accept_timeout(&Device::simulated()?, Duration::from_secs(60))?;
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Debug)]
pub struct LinkListener {
    socket: UnixListener,
    path: PathBuf,
    /// Tells its file from one that has taken that file's place.
    file: FileId,
    process: Process,
}

/// A device and an inode. The socket keeps its inode from being used again.
type FileId = (u64, u64);

fn file_at(path: &Path) -> io::Result<FileId> {
    path.symlink_metadata().map(|file| (file.dev(), file.ino()))
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::unavailable(format!("the socket at {}", path.display()), error.to_string())
}

impl LinkListener {
    /// Makes a socket at `path`, where nothing may be yet.
    pub fn bind(path: impl AsRef<Path>) -> Result<Self> {
        let open = |path: &Path| -> io::Result<Self> {
            let (socket, absolute) = (socket::create()?, std::path::absolute(path)?);
            bind(&socket, &SocketAddrUnix::new(path)?)?;
            let listener =
                Self { socket: socket.into(), path: absolute, file: file_at(path)?, process: Process::current() };
            // Nobody can connect before it listens.
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
            listen(&listener.socket, BACKLOG)?;
            Ok(listener)
        };
        open(path.as_ref()).map_err(at(path.as_ref()))
    }

    /// Blocks until a process has connected, for `timeout` at most. After an error, that process is still next.
    pub fn accept_timeout(&self, device: &Device, timeout: Duration) -> Result<Link> {
        // These come first, since a failure after accepting would lose what the other process has sent.
        device.enter()?;
        let memory = SharedMemory::create()?;
        let connected = poll_for(Deadline::after(timeout), "a process to connect", || {
            // Clients watch the process that called `listen`. A child that outlives it takes its place by calling that again.
            if !self.process.is_current() && has_listener_exited(&self.socket) {
                listen(&self.socket, BACKLOG).map_err(socket::failure)?;
            }
            match self.socket.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
                outcome => Ok(Some(outcome.map_err(socket::failure)?.0)),
            }
        })?;
        Link::start(device, connected, memory, false)
    }
}

impl Link {
    /// A link to the process whose [`LinkListener`] is at `path`. It does not wait to be accepted. If over a hundred others
    /// are waiting for that, it fails after a second with [`Timeout`](Error::Timeout).
    ///
    /// Where `SO_PEERCRED` does not name the other process, as in gVisor, a forked child hides the death of a listener that
    /// has not accepted yet.
    pub fn connect(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        let refusal = at(path.as_ref());
        let address = SocketAddrUnix::new(path.as_ref()).map_err(|error| refusal(error.into()))?;
        let (memory, socket) = (SharedMemory::create()?, socket::connect(&address, &refusal)?);
        // A child of that process has the socket. It may be about to accept, or know nothing of it.
        if has_listener_exited(&socket) && !socket::poll_one(socket.as_fd(), PollFlags::IN, SHORT_WAIT) {
            return Err(refusal(io::Error::other("the process that listened there has ended")));
        }
        Self::start(device, socket, memory, true)
    }
}

impl Drop for LinkListener {
    fn drop(&mut self) {
        if self.process.is_current() {
            if file_at(&self.path).is_ok_and(|file| file == self.file) {
                _ = fs::remove_file(&self.path);
            }
            // A forked child would keep these waiting.
            while self.socket.accept().is_ok() {}
        }
    }
}
