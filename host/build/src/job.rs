//! The steps from a kernel crate to its PTX: rustc optimises it to LLVM's IR, `ir` corrects that, LLVM's back end makes PTX of it, and
//! `ptx` finishes that.

use std::path::{self, Path, PathBuf};
use std::{fs, io};

use tidegate_stamp::Package;

use crate::arch::NvvmArch;
use crate::cargo::{self, Flags};
use crate::error::{Error, Result};
use crate::llvm::Backend;
use crate::{ir, ptx};

/// For every crate. Like rust-cuda, it spares them `#![no_std]`, and the host's build is left to judge their lints.
const RUSTC_FLAGS: &[&str] = &[
    "-Zcrate-attr=no_std",
    "--cap-lints=warn",
    "-Aunused_attributes",
    "-Aunused_imports",
    "-Aexplicit_builtin_cfgs_in_flags",
    // For the same reason as `NO_DUPLICATION`.
    "-Zmir-enable-passes=-JumpThreading",
];

/// Each of these passes copies a call into two branches. Threads would then wait at two barriers where the source has
/// one. LLVM spares its own intrinsics, but rustc does not, and neither knows which functions contain one.
const NO_DUPLICATION: &[&str] = &[
    "-simplifycfg-max-small-block-size=0",
    "-callsite-splitting-duplication-threshold=0",
    "-enable-dfa-jump-thread=false",
    "-disable-early-taildup",
];

const BACKEND_FLAGS: &[&str] = &[
    // In LLVM 22 this pass gets an index wrong if it comes of an XOR, as in `core`'s stable sort. ptxas does the same work.
    "-disable-separate-const-offset-from-gep",
    "-trap-unreachable",
    "-no-trap-after-noreturn",
    // LLVM would call a library, which a GPU lacks, to make floats of 128-bit integers.
    "-expand-fp-convert-bits=64",
    // For the kernels that ask. On every loop, this can make a build take many minutes.
    "-unroll-threshold=1200",
];

/// The rest is as in the crate's own release profile, so that decides on overflow checks and debug assertions.
const PROFILE_SETTINGS: &[&str] = &[
    "inherits='release'",
    "opt-level=3",
    "lto='fat'",
    "codegen-units=1",
    "panic='abort'",
    "debug=false",
    "incremental=false",
];

/// A kernel crate, and how to compile it for any one architecture.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub folder: PathBuf,
    pub line_info: bool,
    pub fuses: bool,
    /// Settings of cargo's profile, as `key=value`.
    pub settings: Vec<String>,
    pub cargo_arguments: Vec<String>,
    /// For the crate alone.
    pub rustc_arguments: Vec<String>,
    pub backend_arguments: Vec<String>,
    /// Where to leave the IR.
    pub ir_copies: Vec<PathBuf>,
}

impl Job {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), fuses: true, ..Self::default() }
    }

    pub fn package(&self) -> Result<Package> {
        match Package::at(&self.folder) {
            Ok(package) if package.name().is_some() => Ok(package),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::at(&self.folder)(cause)),
            _ => Err(Error::NoCrate { folder: path::absolute(&self.folder).unwrap_or_else(|_| self.folder.clone()) }),
        }
    }

    pub fn flags(&self, arch: NvvmArch) -> Flags {
        let owned = |flags: &[&str]| flags.iter().map(ToString::to_string).collect::<Vec<_>>();
        let mut every_crate = owned(RUSTC_FLAGS);
        every_crate.extend(NO_DUPLICATION.iter().map(|flag| format!("-Cllvm-args={flag}")));
        every_crate.push(format!("-Ctarget-cpu={}", arch.processor()));
        every_crate.extend(arch.all_target_features().iter().map(|it| format!("--cfg=target_feature=\"{it}\"")));
        every_crate.extend(self.line_info.then(|| "-Cdebuginfo=line-directives-only".into()));

        let mut backend = [owned(NO_DUPLICATION), owned(BACKEND_FLAGS), self.backend_arguments.clone()].concat();
        backend.extend(self.fuses.then(|| "-nvptx-fma-level=2".into()));

        let settings = owned(PROFILE_SETTINGS).into_iter().chain(self.settings.iter().cloned());
        let settings = settings.map(|setting| format!("--config=profile.{}.{setting}", cargo::PROFILE));
        let cargo = settings.chain(self.cargo_arguments.iter().cloned()).collect();
        Flags { cargo, every_crate, last_crate: self.rustc_arguments.clone(), backend }
    }

    /// The crate's PTX. Cargo is told to run the build script again when that would change.
    pub fn compile(&self, arch: NvvmArch) -> Result<String> {
        let flags = self.flags(arch);
        let file = cargo::compile(&self.package()?, &flags)?;
        let module = ir::finish(&fs::read_to_string(&file).map_err(Error::at(file))?, self.fuses)?;
        self.ir_copies.iter().try_for_each(|copy| fs::write(copy, module.to_string()).map_err(Error::at(copy)))?;
        ptx::finish(&Backend::new(arch, &flags.backend)?.compile(&module)?)
    }
}
