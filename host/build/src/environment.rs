//! A build script's surroundings: its folders, its toolchain, and when it is run again.

use std::env;
use std::fmt::Debug;
use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Error, Result};

/// For telling one way of building from another.
pub fn hash(value: impl Debug) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(format!("{value:?}").as_bytes());
    hasher.finish()
}

/// Has cargo run the build script again when `file` changes.
pub fn watch(file: &Path) {
    println!("cargo::rerun-if-changed={}", file.display());
}

pub fn out_folder() -> Result<PathBuf> {
    env::var_os("OUT_DIR")
        .map(PathBuf::from)
        .ok_or_else(|| Error::unsupported("OUT_DIR is not set: this is for build scripts"))
}

/// Cargo would deadlock in the folder that it is building in. Every profile and kernel crate shares one beside that,
/// so that `core` is compiled once.
pub fn target_folder() -> Result<PathBuf> {
    let out = out_folder()?;
    Ok(out.ancestors().find(|folder| folder.join("CACHEDIR.TAG").exists()).unwrap_or(&out).join("tidegate-build"))
}

pub fn program(variable: &str, default: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| default.into()).into()
}

pub fn sysroot() -> Result<PathBuf> {
    let rustc = program("RUSTC", "rustc");
    let sysroot = Command::new(&rustc).arg("--print=sysroot").output().map_err(Error::at(rustc))?.stdout;
    Ok(String::from_utf8_lossy(&sysroot).trim().into())
}
