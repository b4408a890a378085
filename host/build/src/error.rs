//! The one error type.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// What this crate's calls return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why kernels could not be compiled.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Rust's source is not installed.
    #[error("compiling kernels needs the source of Rust's core library. Run:\n\n    rustup component add rust-src\n")]
    NoRustSource,

    /// The folder has no package.
    #[error("there is no kernel crate in {}: it needs a Cargo.toml with a [package]", folder.display())]
    #[non_exhaustive]
    NoCrate {
        /// Where it was looked for.
        folder: PathBuf,
    },

    /// The compiler refused the crate. It has printed why.
    #[error("the kernels in {} did not compile for the GPU; the compiler's errors are above", folder.display())]
    #[non_exhaustive]
    Compiler {
        /// The crate's folder.
        folder: PathBuf,
    },

    /// A kernel cannot be made into PTX that loads.
    #[error("`{kernel}` cannot be built for a GPU: {reason}")]
    #[non_exhaustive]
    Kernel {
        /// Its name in the PTX.
        kernel: String,
        /// Why, and what would do.
        reason: String,
    },

    /// The crate or the options ask for something that cannot be done.
    #[error("{reason}")]
    #[non_exhaustive]
    Unsupported {
        /// What that is, and what would do.
        reason: String,
    },

    /// A file could not be read or written, or a program run.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or the program.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn unsupported(reason: impl Into<String>) -> Self {
        Self::Unsupported { reason: reason.into() }
    }

    pub(crate) fn in_kernel(kernel: &str, reason: impl Into<String>) -> Self {
        Self::Kernel { kernel: kernel.into(), reason: reason.into() }
    }

    pub(crate) fn at(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.as_ref().into(), cause }
    }
}

/// The same as `Display`, because this is what a failed `main` prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
