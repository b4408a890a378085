//! The borrow rules stop what the docs say that they stop. `cases.rs` is compiled as a user's crate, and
//! must give exactly the errors that its comments name, on those lines.
//!
//! The test runs the compiler, so it is left out of builds for a GPU, whose machine may have none.
#![cfg(not(feature = "cuda"))]

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

const CASES: &str = include_str!("cases.rs");

/// It compiles only against two libraries that were built together, by this compiler.
const PROBE: &str = "pub const _: tidegate::KernelBug = tidegate_device::__private::KernelBug::Panic;";

/// Where cargo has put this program, and the libraries that it links.
fn build_folder() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().into()
}

/// An `--extern` for each build of a library. The newest is first, since no build that is older than this program's may be used.
fn builds_of(library: &str) -> Vec<String> {
    let mut files = Vec::from_iter(fs::read_dir(build_folder()).unwrap().map(|entry| entry.unwrap().path()));
    let is_it = |name: &str| name.starts_with(&format!("lib{library}-")) && name.ends_with(".rlib");
    files.retain(|file| is_it(&file.file_name().unwrap().to_string_lossy()));
    files.sort_by_key(|file| Reverse(file.metadata().unwrap().modified().unwrap()));
    files.iter().map(|file| format!("--extern={library}={}", file.display())).collect()
}

fn check(source: &str, libraries: [&String; 2]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("cases.rs"), source).unwrap();
    let beside_cargo = Path::new(env!("CARGO")).with_file_name("rustc");
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or(beside_cargo.into()));
    rustc.args(["cases.rs", "--edition=2024", "--crate-type=lib", "--emit=metadata", "--error-format=short"]);
    rustc.args(libraries).arg(format!("-Ldependency={}", build_folder().display()));
    rustc.env("CARGO_MANIFEST_DIR", env!("CARGO_MANIFEST_DIR")).current_dir(&folder).output().unwrap()
}

/// What the compiler says of the cases, one line to a diagnostic. It is given the libraries that cargo has already built.
fn diagnostics() -> String {
    let (hosts, devices) = (builds_of("tidegate"), builds_of("tidegate_device"));
    let mut pairs = hosts.iter().flat_map(|host| devices.iter().map(move |device| [host, device]));
    let libraries = pairs.find(|&pair| check(PROBE, pair).status.success()).expect("cargo has built the libraries");
    String::from_utf8(check(CASES, libraries).stderr).unwrap()
}

#[test]
fn each_misuse_is_refused_with_its_own_error() {
    let diagnostics = diagnostics();
    let errors: Vec<_> = diagnostics.lines().filter(|line| line.starts_with("cases.rs:")).collect();
    let places: HashSet<_> = errors.iter().map(|error| error.split(' ').next()).collect();
    let expected: Vec<_> =
        (1..).zip(CASES.lines()).filter_map(|(number, line)| Some((number, line.split_once("//~ ")?.1))).collect();

    for (number, message) in &expected {
        let is_it = |error: &&str| error.starts_with(&format!("cases.rs:{number}:")) && error.contains(message);
        assert!(errors.iter().any(is_it), "line {number} did not give {message}:\n{diagnostics}");
    }
    assert_eq!(places.len(), expected.len(), "something else is wrong with the cases:\n{diagnostics}");
}
