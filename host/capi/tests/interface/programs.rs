//! Compiles the programs in `programs/` against the header, and runs them on the shared library.

use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, fs};

const C: [&str; 2] = ["cc", "-std=c99"];
const CPP: [&str; 2] = ["c++", "-std=c++11"];

/// What `TIDEGATE_LIBRARY` names, or else the library that cargo built beside this test.
fn library() -> PathBuf {
    let beside = || env::current_exe().unwrap().with_file_name("libtidegate_capi.so");
    let path = env::var_os("TIDEGATE_LIBRARY").map_or_else(beside, PathBuf::from);
    path.canonicalize().unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// Requires that the program compiles cleanly and succeeds, and returns its standard error.
fn run([compiler, standard]: [&str; 2], source: &str) -> String {
    let program = env::temp_dir().join(format!("tidegate-{}-{source}.out", process::id()));
    let mut compile = Command::new(compiler);
    compile.args([standard, "-Wall", "-Wextra", "-Werror", "-pedantic", "-pthread", "-Iinclude"]);
    // The driver is the library's to find when it runs; the linker need not.
    compile.arg("-Wl,--allow-shlib-undefined");
    succeed(compile.arg(format!("tests/interface/programs/{source}")).arg(library()).arg("-o").arg(&program));

    let errors = succeed(Command::new("timeout").arg("120").arg(&program));
    fs::remove_file(program).unwrap();
    errors
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{command:?}: {}\n{errors}", output.status);
    errors
}

#[test]
fn a_c_program_can_use_every_entry_and_is_told_of_its_double_free() {
    let errors = run(C, "every_entry.c");
    assert!(errors.lines().count() == 1 && errors.contains("is not the start of a live block"), "{errors}");
}

#[test]
fn a_cpp_program_catches_failures_as_runtime_errors_and_goes_on() {
    assert_eq!(run(CPP, "exceptions.cpp"), "");
}

#[test]
fn frees_while_a_thread_or_the_process_exits_are_silent() {
    assert_eq!(run(C, "late_frees.c"), "");
}

#[test]
fn a_forked_child_frees_silently_and_is_refused_the_rest() {
    assert_eq!(run(C, "forked.c"), "");
}
