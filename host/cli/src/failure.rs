//! Why the command failed, and the exit code that says so.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The arguments are wrong in a way that their parser cannot see.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Device(#[from] tidegate::Error),
    /// A subcommand failed, with an error of its own.
    #[error("{0}")]
    Run(String),
    #[error("cannot write {target}: {cause}")]
    Write { target: String, cause: io::Error },
}

impl Failure {
    pub fn run(cause: impl Display) -> Self {
        Self::Run(cause.to_string())
    }

    pub fn exit_code(&self) -> ExitCode {
        match self {
            // As clap exits on the bad usage that it finds.
            Self::Usage(_) => ExitCode::from(2),
            _ => ExitCode::FAILURE,
        }
    }
}
