//! rust-cuda's `CudaBuilder`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::arch::NvvmArch;
use crate::environment;
use crate::error::Error;
use crate::job::Job;

/// Compiles a kernel crate for a build script that was written for rust-cuda. It always makes PTX, for one architecture.
///
/// ```no_run
/// tidegate_build::CudaBuilder::new("kernels").copy_to("kernels.ptx").build().unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaBuilder {
    folder: PathBuf,
    /// Without it, debug assertions and overflow checks are on. The code is optimised either way.
    pub release: bool,
    /// Where to put the PTX.
    pub ptx_file_copy_path: Option<PathBuf>,
    /// It does nothing; `debug` gives line information.
    pub generate_line_info: bool,
    /// It does nothing.
    pub nvvm_opts: bool,
    /// What to build for. Anything older than 7.0 gets 7.0.
    pub arch: NvvmArch,
    /// It does nothing: subnormal numbers are kept.
    pub ftz: bool,
    /// Whether the square root of an `f32` is approximate.
    pub fast_sqrt: bool,
    /// Whether dividing `f32`s is approximate.
    pub fast_div: bool,
    /// Whether `a * b + c` may round once.
    pub fma_contraction: bool,
    /// What to leave beside the PTX.
    pub emit: Option<EmitOption>,
    /// OptiX is not supported, so with this the build fails.
    pub optix: bool,
    /// It does nothing.
    pub override_libm: bool,
    /// It does nothing: only an `#[address_space(constant)]` static goes to constant memory.
    pub use_constant_memory_space: bool,
    /// Whether the PTX has line information.
    pub debug: DebugInfo,
    /// More arguments for cargo.
    pub build_args: Vec<String>,
    /// Where to write the LLVM IR.
    pub final_module_path: Option<PathBuf>,
}

/// Why [`CudaBuilder::build`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CudaBuilderError {
    /// There is no such folder.
    #[error("there is no kernel crate in {}", .0.display())]
    CratePathDoesntExist(PathBuf),
    /// The PTX could not be written.
    #[error("the PTX could not be written: {0}")]
    FailedToCopyPtxFile(io::Error),
    /// Anything else. The cause has been printed.
    #[error("the kernels did not compile; the cause is above")]
    BuildFailed,
}

/// What the PTX tells a profiler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DebugInfo {
    /// Nothing.
    None,
    /// The line of each instruction.
    LineTables,
}

/// A form of the code besides PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmitOption {
    /// A `.ll` file.
    LlvmIr,
    /// A `.bc` file.
    Bitcode,
}

macro_rules! setters {
    ($($field:ident: $type:ty),*) => {$(
        /// Sets the field of this name.
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}

impl CudaBuilder {
    /// For the kernel crate in this folder.
    pub fn new(path_to_crate_root: impl AsRef<Path>) -> Self {
        Self {
            folder: path_to_crate_root.as_ref().into(),
            release: true,
            ptx_file_copy_path: None,
            generate_line_info: true,
            nvvm_opts: true,
            arch: NvvmArch::default(),
            ftz: false,
            fast_sqrt: false,
            fast_div: false,
            fma_contraction: true,
            emit: None,
            optix: false,
            override_libm: true,
            use_constant_memory_space: false,
            debug: DebugInfo::None,
            build_args: Vec::new(),
            final_module_path: None,
        }
    }

    setters!(release: bool, generate_line_info: bool, nvvm_opts: bool, arch: NvvmArch, ftz: bool, fast_sqrt: bool);
    setters!(fast_div: bool, fma_contraction: bool, optix: bool, override_libm: bool, debug: DebugInfo);
    setters!(use_constant_memory_space: bool);

    /// Adds arguments for cargo, such as features.
    pub fn build_args(mut self, args: &[impl AsRef<str>]) -> Self {
        self.build_args.extend(args.iter().map(|argument| argument.as_ref().into()));
        self
    }

    /// Puts the PTX in this file.
    pub fn copy_to(self, path: impl AsRef<Path>) -> Self {
        Self { ptx_file_copy_path: Some(path.as_ref().into()), ..self }
    }

    /// Writes the LLVM IR to this file.
    pub fn final_module_path(self, path: impl AsRef<Path>) -> Self {
        Self { final_module_path: Some(path.as_ref().into()), ..self }
    }

    /// Whether to leave the LLVM IR beside the PTX.
    pub fn emit_llvm_ir(self, emit: bool) -> Self {
        Self { emit: emit.then_some(EmitOption::LlvmIr), ..self }
    }

    /// Whether to leave LLVM's bitcode beside the PTX.
    pub fn emit_llvm_bitcode(self, emit: bool) -> Self {
        Self { emit: emit.then_some(EmitOption::Bitcode), ..self }
    }

    /// Compiles the crate, and returns the path of its PTX.
    pub fn build(self) -> Result<PathBuf, CudaBuilderError> {
        let (file, ptx) = self.compile().map_err(|error| match error {
            Error::NoCrate { .. } => CudaBuilderError::CratePathDoesntExist(self.folder.clone()),
            cause => {
                eprintln!("error: {cause}");
                CudaBuilderError::BuildFailed
            }
        })?;
        fs::write(&file, ptx).map(|()| file).map_err(CudaBuilderError::FailedToCopyPtxFile)
    }

    fn compile(&self) -> crate::Result<(PathBuf, String)> {
        if self.optix {
            return Err(Error::unsupported("OptiX is not supported"));
        }
        let mut job = Job::new(&self.folder);
        let default = environment::out_folder()?.join(job.package()?.library().unwrap_or_default() + ".ptx");
        let file = self.ptx_file_copy_path.clone().unwrap_or(default);

        (job.line_info, job.fuses) = (self.debug == DebugInfo::LineTables, self.fma_contraction);
        job.cargo_arguments = self.build_args.clone();
        if !self.release {
            job.settings = vec!["debug-assertions=true".into(), "overflow-checks=true".into()];
        }
        job.backend_arguments.extend(self.fast_sqrt.then(|| "-nvptx-prec-sqrtf32=0".into()));
        job.backend_arguments.extend(self.fast_div.then(|| "-nvptx-prec-divf32=1".into()));
        let bitcode = std::path::absolute(file.with_extension("bc")).map_err(Error::at(&file))?;
        job.rustc_arguments
            .extend((self.emit == Some(EmitOption::Bitcode)).then(|| format!("--emit=llvm-bc={}", bitcode.display())));
        let beside = (self.emit == Some(EmitOption::LlvmIr)).then(|| file.with_extension("ll"));
        job.ir_copies = beside.into_iter().chain(self.final_module_path.clone()).collect();
        Ok((file, job.compile(self.arch)?))
    }
}
