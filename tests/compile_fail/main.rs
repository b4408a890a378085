//! The borrow rules stop what the docs say that they stop. `cases.rs` is compiled as a user's crate, and
//! must give exactly the errors that its comments name, on those lines.
//!
//! The test runs the compiler, so it is left out of builds for a GPU, whose machine may have none.
#![cfg(not(feature = "cuda"))]

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::process::Command;

const CASES: &str = include_str!("cases.rs");

/// What the compiler says of the cases, one line to a diagnostic.
fn diagnostics() -> String {
    let (root, package) = (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")).join("cases"));
    let manifest = format!(
        "workspace = {{}}
         package = {{ name = 'cases', edition = '2024' }}
         lib.path = 'cases.rs'
         dependencies.tidegate.path = {root:?}
         dependencies.tidegate-device.path = {:?}",
        root.join("device")
    );
    fs::create_dir_all(&package).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join("cases.rs"), CASES).unwrap();
    // With the workspace's versions, everything that it needs has been downloaded.
    fs::write(package.join("Cargo.lock"), fs::read(root.join("Cargo.lock")).unwrap()).unwrap();

    let mut check = Command::new(env!("CARGO"));
    check.args(["check", "--offline", "--color=never", "--message-format=short", "--target-dir=target"]);
    String::from_utf8(check.current_dir(package).output().unwrap().stderr).unwrap()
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
