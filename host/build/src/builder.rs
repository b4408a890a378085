//! What a build script asks for: whether to compile at all, for which cards, and where the result goes.

use std::path::{Path, PathBuf};
use std::{env, fs};

use tidegate_stamp::Package;

use crate::arch::NvvmArch;
use crate::code::Code;
use crate::environment::{hash, watch};
use crate::error::{Error, Result};
use crate::job::Job;
use crate::{features, ptxas};

/// The options of [`compile`](crate::compile).
///
/// ```no_run
/// use tidegate_build::{Builder, NvvmArch};
///
/// fn main() -> tidegate_build::Result<()> {
///     Builder::new("kernels").architectures([NvvmArch::Compute75, NvvmArch::Compute90]).line_info(true).compile()
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    job: Job,
    architectures: Vec<NvvmArch>,
    /// `None` for the default ones.
    features: Option<Vec<String>>,
    name: String,
    shipped: Option<PathBuf>,
    for_gpu: Option<bool>,
}

impl Builder {
    /// For the kernel crate in `folder`, which is relative to this package's. With `"."`, that is this package's own
    /// library. The default is PTX for compute capability 7.5, which every later card runs too.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        let (job, architectures) = (Job::new(folder.as_ref()), vec![NvvmArch::default()]);
        Self { job, architectures, features: None, name: "kernels".into(), shipped: None, for_gpu: None }
    }

    /// Builds for each of these. Loading picks the best that the card can run.
    pub fn architectures(self, architectures: impl IntoIterator<Item = NvvmArch>) -> Self {
        Self { architectures: architectures.into_iter().collect(), ..self }
    }

    /// Builds the kernel crate with these features, in place of its default ones. They must be those that the program's own
    /// dependency on it has.
    ///
    /// It is needed only to turn default features off, or for a feature that brings in a dependency. Any other that this package
    /// gives the kernel crate, or a crate that the kernels use by path, reaches the GPU's build by itself, except `std`.
    pub fn features(mut self, features: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let features = self.features.insert(features.into_iter().map(Into::into).collect());
        self.job.cargo_arguments = vec!["--no-default-features".into(), format!("--features={}", features.join(","))];
        self
    }

    /// Whether the PTX says which line each instruction came from, for `ncu` and `compute-sanitizer`.
    pub fn line_info(mut self, line_info: bool) -> Self {
        self.job.line_info = line_info;
        self
    }

    /// Whether `a * b + c` may become one instruction that rounds once, as it does by default and with nvcc. Without
    /// that, plain arithmetic has the same bits on a GPU as on the simulated device.
    pub fn fuse_multiply_add(mut self, fuse: bool) -> Self {
        self.job.fuses = fuse;
        self
    }

    /// Names the result, for a program that has several kernel crates: `include_kernels!("name")`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Uses the PTX in `file` while it matches the sources and these options, or when the kernel crate is absent, as
    /// it is from a published package. So that package's users need no `rust-src`.
    ///
    /// To write the file, build with `TIDEGATE_WRITE_PTX` set to its path. If kernels use tiles and ptxas is at hand, their machine code
    /// is written beside it, with the extension `cubins`. Ship that too, and the driver need not compile them.
    pub fn shipped(self, file: impl Into<PathBuf>) -> Self {
        Self { shipped: Some(file.into()), ..self }
    }

    /// Whether to make any PTX. By default none is made if this package depends on `tidegate` without its `cuda`
    /// feature, since the simulated device needs none.
    pub fn for_gpu(self, for_gpu: bool) -> Self {
        Self { for_gpu: Some(for_gpu), ..self }
    }

    /// Provides the PTX, and tells cargo when to run the build script again.
    pub fn compile(mut self) -> Result<()> {
        // A package that is its own kernel crate runs its build script again when it is compiled for the GPU.
        let is_nested = env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|target| target == "nvptx64");
        println!("cargo::rerun-if-env-changed=TIDEGATE_WRITE_PTX");
        // The variable reaches the build scripts of dependencies too.
        let is_own =
            |copy: &PathBuf| self.shipped.as_ref().is_some_and(|shipped| shipped.file_name() == copy.file_name());
        let copy = env::var_os("TIDEGATE_WRITE_PTX").map(PathBuf::from).filter(|copy| is_own(copy) && !is_nested);
        let is_simulated_only = env::var("DEP_TIDEGATE_CUDA").is_ok_and(|has_cuda| has_cuda == "false");
        let own = env::var("CARGO_CFG_FEATURE").unwrap_or_default();
        let own: Vec<_> = own.split(',').filter(|feature| !feature.is_empty()).collect();
        if self.features.is_none() && fs::canonicalize(&self.job.folder).ok() == fs::canonicalize(".").ok() {
            self = self.features(own.iter().copied().filter(|feature| !["default", "std"].contains(feature)));
        }
        // A published package has no kernel crate.
        if let Ok(kernels) = self.job.package() {
            self.job.settings = self.feature_settings(&kernels, &own).map_err(Error::at(&self.job.folder))?;
        }

        let code = match copy {
            Some(copy) => self.compile_anew().and_then(|code| code.ship(&copy).map(|()| code))?,
            None if is_nested || !self.for_gpu.unwrap_or(!is_simulated_only) => Code::default(),
            None => self.current_shipped()?.map_or_else(|| self.compile_anew(), Ok)?,
        };
        code.write_for_program(&self.name)
    }

    /// Compiles the crate by itself, into `OUT_DIR`. This is for the Python package, which has no build script.
    #[doc(hidden)]
    pub fn compile_alone(self) -> Result<()> {
        self.compile_anew()?.write_for_program(&self.name)
    }

    fn feature_settings(&self, kernels: &Package, own_features: &[&str]) -> std::io::Result<Vec<String>> {
        let program = Package::at(".".as_ref())?;
        let features = self.features.as_ref().map_or(vec!["default"], |all| all.iter().map(String::as_str).collect());
        let settings = features::settings((&program, own_features), (kernels, &features))?;
        program.with_local_dependencies()?.iter().for_each(|package| watch(&package.manifest()));
        Ok(settings)
    }

    fn current_shipped(&self) -> Result<Option<Code>> {
        let Some(file) = &self.shipped else { return Ok(None) };
        let code = Code::shipped(file);
        if !self.job.folder.join("Cargo.toml").exists() {
            return code.map(Some);
        }
        let heading = self.heading()?;
        Ok(code.ok().filter(|code| code.heading() == Some(&heading)))
    }

    fn compile_anew(&self) -> Result<Code> {
        if self.architectures.is_empty() {
            return Err(Error::unsupported("the list of architectures is empty"));
        }
        let mut code = Code::new(self.heading()?);
        for &arch in &self.architectures {
            let ptx = self.job.compile(arch)?;
            code.add_module(&ptx, &ptxas::assemble(&ptx, arch)?);
        }
        Ok(code)
    }

    /// The first line of the PTX, which identifies all that it depends on. Cargo is told to watch those sources.
    fn heading(&self) -> Result<String> {
        let in_folder = || Error::at(&self.job.folder);
        for package in self.job.package()?.with_local_dependencies().map_err(in_folder())? {
            package.sources().map_err(in_folder())?.iter().for_each(|file| watch(file));
            watch(&package.manifest());
        }
        let stamp = self.job.package()?.stamp().map_err(in_folder())?;
        let options = hash(Vec::from_iter(self.architectures.iter().map(|&arch| self.job.flags(arch))));
        let version = env!("CARGO_PKG_VERSION");
        Ok(format!("// Compiled by tidegate-build {version}, with the options {options:016x}, from {stamp}"))
    }
}
