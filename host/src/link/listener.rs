//! A socket at a path, for processes that are not parent and child.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, listen, socket_with};

use super::{Link, socket};
use crate::driver::Process;
use crate::error::{Error, Result};
use crate::stream::Device;
use crate::wait::{Deadline, poll_until};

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
    process: Process,
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::unavailable(format!("the socket at {}", path.display()), error.to_string())
}

impl LinkListener {
    /// Makes a socket at `path`, where nothing may be yet.
    pub fn bind(path: impl AsRef<Path>) -> Result<Self> {
        let open = |path: &Path| -> io::Result<Self> {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let (socket, absolute) =
                (socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?, std::path::absolute(path)?);
            bind(&socket, &SocketAddrUnix::new(path)?)?;
            let listener = Self { socket: socket.into(), path: absolute, process: Process::current() };
            // Nobody can connect before it listens.
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
            listen(&listener.socket, BACKLOG)?;
            Ok(listener)
        };
        open(path.as_ref()).map_err(at(path.as_ref()))
    }

    /// Blocks until a process has connected, for `timeout` at most.
    pub fn accept_timeout(&self, device: &Device, timeout: Duration) -> Result<Link> {
        let mut connected = None;
        poll_until(Deadline::after(timeout), "a process to connect", || {
            connected = match self.socket.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                outcome => Some(outcome.map_err(socket::failure)?.0),
            };
            Ok(connected.is_some())
        })?;
        Link::new(device, connected.expect("the wait ends with a socket"))
    }
}

impl Link {
    /// A link to the process whose [`LinkListener`] is at `path`.
    pub fn connect(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::new(device, UnixStream::connect(&path).map_err(at(path.as_ref()))?)
    }
}

impl Drop for LinkListener {
    fn drop(&mut self) {
        if self.process.is_current() {
            _ = fs::remove_file(&self.path);
        }
    }
}
