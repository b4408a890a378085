//! One model's part of the Hub's cache, which other programs share.
//!
//! ```text
//! models--OWNER--NAME/refs/main                the commit that was last the newest
//!                     blobs/ETAG               a file's contents
//!                     snapshots/COMMIT/FILE    a link to its blob
//!                     .no_exist/COMMIT/FILE    says that the commit has no such file
//! .locks/models--OWNER--NAME/ETAG.lock         is held while that blob is added
//! ```
//!
//! A file gets its name only once it is whole, so reading takes no lock.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const INCOMPLETE: &str = ".incomplete";

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The files of one commit.
pub struct Snapshot<'a> {
    cache: &'a Cache,
    pub commit: String,
}

impl Cache {
    pub fn new(root: &Path, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot<'_> {
        Snapshot { cache: self, commit: commit.into() }
    }

    /// The snapshot that was last the newest.
    pub fn main(&self) -> Option<Snapshot<'_>> {
        Some(self.snapshot(fs::read_to_string(self.main_ref()).ok()?.trim()))
    }

    fn main_ref(&self) -> PathBuf {
        self.folder.join("refs/main")
    }

    /// Waits until no other process is adding this blob. `None` if the file system has no locks.
    fn lock(&self, etag: &str) -> io::Result<Option<File>> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        // Another user's lock file can be locked without being writable.
        let file =
            File::options().create(true).append(true).open(&path).or_else(|error| File::open(&path).or(Err(error)))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => {
                eprintln!("waiting for another download, which holds {}", path.display());
                file.lock().map(|()| Some(file))
            }
            Err(TryLockError::Error(_)) => Ok(None),
        }
    }

    /// Removes what killed processes have left of a blob, whose lock must be held.
    fn remove_incomplete(&self, etag: &str) {
        for entry in fs::read_dir(self.folder.join("blobs")).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name.to_str().is_some_and(|name| name.starts_with(&format!("{etag}.")) && name.ends_with(INCOMPLETE)) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        self.cache.folder.join("snapshots").join(&self.commit)
    }

    /// Whether the commit has a file, if that is known without asking the Hub.
    pub fn has(&self, name: &str) -> Option<bool> {
        let is_here = self.folder().join(name).exists();
        (is_here || self.absent_marker(name).exists()).then_some(is_here)
    }

    /// This only saves a request, so it is skipped if the cache cannot be written.
    pub fn mark_absent(&self, name: &str) {
        let marker = self.absent_marker(name);
        _ = create_parent(&marker).and_then(|_| File::create(&marker));
    }

    fn absent_marker(&self, name: &str) -> PathBuf {
        self.cache.folder.join(".no_exist").join(&self.commit).join(name)
    }

    /// Adds a file, whose contents `download` writes unless the cache has them already.
    pub fn add(&self, name: &str, etag: &str, download: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let (link, blob) = (self.folder().join(name), self.cache.folder.join("blobs").join(etag));
        let lock = self.cache.lock(etag).with_context(|| cannot_write(&self.cache.locks))?;
        if link.exists() {
            return Ok(());
        }
        if !blob.exists() {
            if lock.is_some() {
                self.cache.remove_incomplete(etag);
            }
            write_whole(&blob, download)?;
        }
        create_parent(&link).with_context(|| cannot_write(&link))?;
        // It may be a link whose blob was deleted.
        _ = fs::remove_file(&link);
        // Some file systems have no links.
        let linked = symlink(Path::new("../../blobs").join(etag), &link);
        linked.or_else(|_| if link.exists() { Ok(()) } else { fs::rename(&blob, &link) }).context(cannot_write(&link))
    }

    /// Makes it the one that is used without the network.
    pub fn make_main(&self) -> Result<()> {
        if self.cache.main().is_some_and(|main| main.commit == self.commit) {
            return Ok(());
        }
        write_whole(&self.cache.main_ref(), |file| Ok(file.write_all(self.commit.as_bytes())?))
    }
}

/// Has `write` fill a file of another name, which becomes `path` once it is all on the disk.
fn write_whole(path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let prefix = format!("{}.", path.file_name().unwrap_or_default().display());
    let mut builder = tempfile::Builder::new();
    // The umask then decides who else can read it, as for any other file.
    builder.prefix(&prefix).suffix(INCOMPLETE).permissions(Permissions::from_mode(0o666));
    let mut file = create_parent(path).and_then(|folder| builder.tempfile_in(folder)).context(cannot_write(path))?;
    write(file.as_file_mut())?;
    file.as_file().sync_all().and_then(|()| Ok(file.persist(path).map(drop)?)).context(cannot_write(path))
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("it is inside the cache");
    fs::create_dir_all(parent).map(|()| parent)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
