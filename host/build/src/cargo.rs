//! Running cargo for the GPU, from inside a build script.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tidegate_stamp::Package;

use crate::environment::{hash, program, sysroot, target_folder, watch};
use crate::error::{Error, Result};
use crate::old_header;

const TARGET: &str = "nvptx64-nvidia-cuda";

/// A profile of our own, so that the crate needs none, and no setting of its own gets in the way.
pub const PROFILE: &str = "tidegate";

/// How rustc says that the fault is its own.
const CRASHES: &[&str] =
    &["internal compiler error", "rustc-LLVM ERROR", "compiler unexpectedly panicked", "(signal: "];

/// The arguments for cargo, for rustc and for LLVM's back end.
#[derive(Debug)]
pub struct Flags {
    pub cargo: Vec<String>,
    pub every_crate: Vec<String>,
    pub last_crate: Vec<String>,
    pub backend: Vec<String>,
}

/// Compiles a kernel crate and all that it needs, and returns the file of their optimised IR.
pub fn compile(package: &Package, flags: &Flags) -> Result<PathBuf> {
    if !sysroot()?.join("lib/rustlib/src/rust/library/core").is_dir() {
        return Err(Error::NoRustSource);
    }
    let target_folder = target_folder()?;
    // Cargo does not write this again for a crate that is fresh, so each way of building one has its own.
    let file = target_folder.join(format!("{:016x}.ll", hash((flags, package.manifest()))));
    let run = |more: &[String]| {
        let mut cargo = command(package, flags, &target_folder)?;
        let output = cargo.args(more).output().map_err(Error::at(cargo.get_program()))?;
        let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok((output.status.success(), out, log))
    };

    let (has_compiled, _, log) = run(&[format!("--emit=llvm-ir={}", file.display())])?;
    if let Some(cause) = crash(&log).filter(|_| !has_compiled) {
        // With `tidegate_without`, `#[kernel]` leaves an entry out.
        let (_, expanded, _) = run(&["-Zunpretty=expanded".into()])?;
        let kernels: Vec<_> =
            expanded.split("const TIDEGATE_ENTRY: &str =").skip(1).filter_map(|it| it.split('"').nth(1)).collect();
        let compiles = |&kept: &usize| {
            let without = kernels[kept..].iter().map(|kernel| format!("--cfg=tidegate_without={kernel:?}"));
            run(&without.collect::<Vec<_>>()).is_ok_and(|(has_compiled, ..)| has_compiled)
        };
        let reason = format!("rustc crashed, which is a fault of its own: {cause}");
        return Err(match Vec::from_iter(0..kernels.len()).partition_point(compiles).checked_sub(1) {
            Some(culprit) => Error::in_kernel(kernels[culprit], reason),
            None => {
                Error::unsupported(format!("the kernels in {} cannot be built; {reason}", package.folder().display()))
            }
        });
    }
    eprint!("{log}");
    if !has_compiled {
        return Err(Error::Compiler { folder: package.folder().into() });
    }
    let library = format!("lib{}.d", package.library().unwrap_or_default());
    watch_sources(&target_folder.join(TARGET).join(PROFILE).join(library), package).map(|()| file)
}

/// More flags for the last crate can follow.
fn command(package: &Package, flags: &Flags, target_folder: &Path) -> Result<Command> {
    let mut cargo = Command::new(program("CARGO", "cargo"));
    cargo.args(["rustc", "--lib", "--crate-type=staticlib", "--target", TARGET]);
    cargo.args(["-Zbuild-std=core,alloc", "-Zprofile-rustflags"]);
    cargo.args(["--profile", PROFILE, "--manifest-path"]).arg(package.manifest()).args(&flags.cargo);
    cargo.arg("--target-dir").arg(target_folder);
    // A dependency that is also a `cdylib` is linked, to no purpose.
    cargo.arg(format!("--config=target.{TARGET}.linker='true'"));
    cargo.arg("--").args(&flags.last_crate);

    let is_outer = |name: &str| {
        ["CARGO_FEATURE_", "CARGO_CFG_", "DEP_", "RUSTC_WORKSPACE_WRAPPER"].iter().any(|it| name.starts_with(it))
    };
    for (name, _) in env::vars_os().filter(|(name, _)| is_outer(&name.to_string_lossy())) {
        cargo.env_remove(name);
    }
    cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTC_ICE", "0");
    // An incremental build is split into more units, and so gives slower code.
    cargo.env("CARGO_INCREMENTAL", "0");
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.every_crate.join("\x1f"));
    let packages = Package::at(package.folder()).and_then(Package::with_local_dependencies);
    let wrapper = packages.and_then(|packages| old_header::wrapper(&packages, target_folder));
    cargo.envs(wrapper.map_err(Error::at(package.folder()))?.map(|wrapper| ("RUSTC_WRAPPER", wrapper)));
    Ok(cargo)
}

/// If rustc crashed, what it said and what it was doing, without its backtrace.
fn crash(log: &str) -> Option<String> {
    let sign = log.lines().find(|line| CRASHES.iter().any(|sign| line.contains(sign)))?;
    let message = log.lines().skip_while(|line| !line.contains("panicked at")).nth(1);
    let sign = sign.rfind("(signal: ").map_or(sign, |start| &sign[start..]);
    let doing = log.lines().filter(|line| line.starts_with("#0 [") || line.contains("could not compile"));
    Some([message.unwrap_or(sign)].into_iter().chain(doing).map(str::trim).collect::<Vec<_>>().join("\n  "))
}

/// Cargo lists the files of the crate and of its local dependencies, as a rule for make. Their manifests and the
/// crate's lock file lie above them.
fn watch_sources(list: &Path, package: &Package) -> Result<()> {
    let rule = fs::read_to_string(list).map_err(Error::at(list))?.replace("\\ ", "\0");
    let sources = rule.split_whitespace().skip(1).map(|file| PathBuf::from(file.replace('\0', " ")));
    let nearest = |file: &Path, name: &str| file.ancestors().map(|folder| folder.join(name)).find(|it| it.exists());
    let manifests: Vec<_> = sources.clone().filter_map(|file| nearest(&file, "Cargo.toml")).collect();
    let files: BTreeSet<_> = sources.chain(manifests).chain(nearest(&package.manifest(), "Cargo.lock")).collect();
    files.iter().filter(|file| file.exists()).for_each(|file| watch(file));
    Ok(())
}
