//! Running cargo for the GPU, from inside a build script.

use std::fmt::Debug;
use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use tidegate_stamp::Package;

use crate::arch::NvvmArch;
use crate::error::{Error, Result};
use crate::ptx;

const TARGET: &str = "nvptx64-nvidia-cuda";

/// A profile of our own, so that the crate needs none, and no setting of its own gets in the way.
const PROFILE: &str = "tidegate";
const PROFILE_SETTINGS: &[&str] = &[
    "inherits='release'",
    "opt-level=3",
    "lto='fat'",
    "codegen-units=1",
    "panic='abort'",
    "debug=false",
    "incremental=false",
];

/// For every crate. Like rust-cuda, it spares them `#![no_std]`, and the host's build is left to judge their lints.
const FLAGS: &[&str] = &[
    "-Zcrate-attr=no_std",
    "--cap-lints=warn",
    "-Aunused_attributes",
    "-Aunused_imports",
    "-Aexplicit_builtin_cfgs_in_flags",
    // Rust has no way to ask for unrolling, and an array stays in registers only if its loops are unrolled.
    "-Cllvm-args=-unroll-threshold=1200",
];

/// Each of these passes copies a call into two branches. Threads would then wait at two barriers where the source has
/// one. LLVM spares its own intrinsics, but rustc does not, and neither knows which functions contain one.
const NO_DUPLICATION: &[&str] = &[
    "-Zmir-enable-passes=-JumpThreading",
    "-Cllvm-args=-simplifycfg-max-small-block-size=0",
    "-Cllvm-args=-callsite-splitting-duplication-threshold=0",
    "-Cllvm-args=-enable-dfa-jump-thread=false",
    "-Cllvm-args=-disable-early-taildup",
];

/// A kernel crate, and how to compile it for any one architecture.
#[derive(Clone, Debug)]
pub struct Job {
    pub folder: PathBuf,
    pub line_info: bool,
    pub fuses: bool,
    pub has_debug_assertions: bool,
    pub cargo_arguments: Vec<String>,
    /// For the crate alone, where all the code is generated.
    pub rustc_arguments: Vec<String>,
}

impl Job {
    pub fn new(folder: &Path) -> Self {
        let (cargo_arguments, rustc_arguments) = (Vec::new(), Vec::new());
        Self {
            folder: folder.into(),
            line_info: false,
            fuses: true,
            has_debug_assertions: false,
            cargo_arguments,
            rustc_arguments,
        }
    }

    pub fn package(&self) -> Result<Package> {
        match Package::at(&self.folder) {
            Ok(package) if package.name().is_some() => Ok(package),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::at(&self.folder)(cause)),
            _ => Err(Error::NoCrate {
                folder: std::path::absolute(&self.folder).unwrap_or_else(|_| self.folder.clone()),
            }),
        }
    }

    /// rustc's flags for every crate, its flags for this one, and cargo's arguments.
    pub fn flags(&self, arch: NvvmArch) -> [Vec<String>; 3] {
        let mut all: Vec<_> = [FLAGS, NO_DUPLICATION].concat().into_iter().map(String::from).collect();
        all.push(format!("-Ctarget-cpu={}", arch.processor()));
        all.extend(arch.all_target_features().iter().map(|feature| format!("--cfg=target_feature=\"{feature}\"")));
        all.extend(self.line_info.then(|| "-Cdebuginfo=line-directives-only".into()));

        // LLVM would call a library, which a GPU lacks, to convert between floats and 128-bit integers.
        let mut own = vec!["-Cllvm-args=-expand-fp-convert-bits=64".into()];
        own.extend(self.fuses.then(|| "-Cllvm-args=-nvptx-fma-level=2".into()));
        own.extend(self.rustc_arguments.iter().cloned());

        let checks =
            ["debug-assertions", "overflow-checks"].map(|check| format!("{check}={}", self.has_debug_assertions));
        let settings = PROFILE_SETTINGS.iter().map(ToString::to_string).chain(checks);
        let cargo = settings.map(|setting| format!("--config=profile.{PROFILE}.{setting}"));
        [all, own, cargo.chain(self.cargo_arguments.iter().cloned()).collect()]
    }

    /// The crate's PTX. Cargo is told to run the build script again when that would change.
    pub fn compile(&self, arch: NvvmArch) -> Result<String> {
        let package = self.package()?;
        require_rust_source()?;
        let (flags, target_folder) = (self.flags(arch), target_folder()?);
        // Cargo does not write this again for a crate that is fresh, so each way of building one has its own.
        let assembly = target_folder.join(format!("{:016x}.s", hash((&flags, package.manifest()))));
        let [all, own, arguments] = flags;

        let mut cargo = Command::new(program("CARGO", "cargo"));
        cargo.args(["rustc", "--lib", "--crate-type=staticlib", "-Zbuild-std=core,alloc", "--target", TARGET]);
        cargo.args(["--profile", PROFILE, "--manifest-path"]).arg(package.manifest()).args(arguments);
        cargo.arg("--target-dir").arg(&target_folder);
        // A dependency that is also a `cdylib` is linked, to no purpose.
        cargo.arg(format!("--config=target.{TARGET}.linker='true'"));
        cargo.arg("--").args(own).arg(format!("--emit=asm={}", assembly.display()));
        let is_outer = |name: &str| {
            ["CARGO_FEATURE_", "CARGO_CFG_", "DEP_", "RUSTC_WORKSPACE_WRAPPER"].iter().any(|it| name.starts_with(it))
        };
        for (name, _) in env::vars_os().filter(|(name, _)| is_outer(&name.to_string_lossy())) {
            cargo.env_remove(name);
        }
        cargo.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", all.join("\x1f"));
        if !cargo.stdout(io::stderr()).status().map_err(Error::at(cargo.get_program()))?.success() {
            return Err(Error::Compiler { folder: self.folder.clone() });
        }

        let library = format!("lib{}.d", package.library().unwrap_or_default());
        watch_sources(&target_folder.join(TARGET).join(PROFILE).join(library), &package)?;
        ptx::finish(&fs::read_to_string(&assembly).map_err(Error::at(assembly))?)
    }
}

pub fn hash(value: impl Debug) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(format!("{value:?}").as_bytes());
    hasher.finish()
}

pub fn watch(file: &Path) {
    println!("cargo::rerun-if-changed={}", file.display());
}

/// Cargo lists the files of the crate and of its local dependencies, as a rule for make. Their manifests and the
/// crate's lock file lie above them.
fn watch_sources(list: &Path, package: &Package) -> Result<()> {
    let rule = fs::read_to_string(list).map_err(Error::at(list))?.replace("\\ ", "\0");
    let sources = rule.split_whitespace().skip(1).map(|file| PathBuf::from(file.replace('\0', " ")));
    let nearest = |file: &Path, name: &str| file.ancestors().map(|folder| folder.join(name)).find(|it| it.exists());
    let manifests: Vec<_> = sources.clone().filter_map(|file| nearest(&file, "Cargo.toml")).collect();
    let files: std::collections::BTreeSet<_> =
        sources.chain(manifests).chain(nearest(&package.manifest(), "Cargo.lock")).collect();
    files.iter().filter(|file| file.exists()).for_each(|file| watch(file));
    Ok(())
}

pub fn out_folder() -> Result<PathBuf> {
    env::var_os("OUT_DIR")
        .map(PathBuf::from)
        .ok_or_else(|| Error::unsupported("OUT_DIR is not set: this is for build scripts"))
}

/// Cargo would deadlock in the folder that it is building in. Every profile and kernel crate shares one beside that,
/// so that `core` is compiled once.
fn target_folder() -> Result<PathBuf> {
    let out = out_folder()?;
    Ok(out.ancestors().find(|folder| folder.join("CACHEDIR.TAG").exists()).unwrap_or(&out).join("tidegate-build"))
}

fn program(variable: &str, default: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| default.into()).into()
}

fn require_rust_source() -> Result<()> {
    let rustc = program("RUSTC", "rustc");
    let sysroot = Command::new(&rustc).arg("--print=sysroot").output().map_err(Error::at(rustc))?.stdout;
    let core = Path::new(String::from_utf8_lossy(&sysroot).trim()).join("lib/rustlib/src/rust/library/core");
    if core.is_dir() { Ok(()) } else { Err(Error::NoRustSource) }
}
