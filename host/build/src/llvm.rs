//! LLVM's back end, which makes PTX of IR.
//!
//! rustc cannot be given IR, so this calls the very library that rustc is linked with. It does so in a child process, because LLVM
//! answers what it cannot compile by aborting, and has its options for the whole process.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::{io, panic, ptr};

use libloading::Library;

use crate::arch::NvvmArch;
use crate::environment;
use crate::error::{Error, Result};
use crate::ir::Module;

const TRIPLE: &CStr = c"nvptx64-nvidia-cuda";
const FIRST_PASSES: &CStr = c"always-inline,globaldce";
/// Unrolling makes indices constant, which takes arrays off the stack, which can show the length of more loops.
const UNROLLING_PASSES: &CStr =
    c"loop-unroll<O3;no-partial;no-runtime>,sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,\
    simplifycfg,sccp,gvn,loop-mssa(licm),memcpyopt,dse,adce,instcombine<no-verify-fixpoint>";
const UNROLLING_ROUNDS: usize = 3;
/// A loop over a tile's elements must be unrolled whatever it does, or the tile leaves its registers.
const FOR_TILES: &CStr = c"-unroll-threshold=100000";

pub struct Backend<'a> {
    library: PathBuf,
    arch: NvvmArch,
    arguments: &'a [String],
}

impl<'a> Backend<'a> {
    pub fn new(arch: NvvmArch, arguments: &'a [String]) -> Result<Self> {
        let rustc = environment::sysroot()?.join("bin/rustc");
        let listing = Command::new("ldd").arg(&rustc).output().map_err(Error::at("ldd"))?.stdout;
        let listing = String::from_utf8_lossy(&listing);
        let library = listing.lines().filter(|line| line.trim().starts_with("libLLVM"));
        let library = library.filter_map(|line| Some(line.split_once(" => ")?.1.rsplit_once(" (")?.0.into())).next();
        let refusal = || {
            Error::unsupported(format!("{} has no shared library of LLVM, as rustup's for Linux has", rustc.display()))
        };
        Ok(Self { library: library.ok_or_else(refusal)?, arch, arguments })
    }

    /// If LLVM fails, this finds the first kernel that causes that, by trying again with fewer.
    pub fn compile(&self, module: &Module) -> Result<String> {
        let cause = match self.attempt(module)? {
            Ok(ptx) => return Ok(ptx),
            Err(cause) => cause,
        };
        let kernels = module.kernels();
        let attempt = |kept: usize| self.attempt(&module.without(&kernels[kept..])).ok().and_then(Result::err);
        let culprit = Vec::from_iter(0..kernels.len()).partition_point(|&kept| attempt(kept).is_none());
        let reason = format!("LLVM cannot compile it: {}", attempt(culprit).unwrap_or(cause));
        Err(match culprit.checked_sub(1) {
            Some(culprit) => Error::in_kernel(kernels[culprit], reason),
            None => Error::unsupported(format!("the fault is in an exported function or static, and {reason}")),
        })
    }

    /// The PTX, or what LLVM said.
    fn attempt(&self, module: &Module) -> Result<Result<String, String>> {
        let folder = environment::out_folder()?;
        let folder = tempfile::tempdir_in(&folder).map_err(Error::at(folder))?;
        let (output, log) = (folder.path().join("ptx"), folder.path().join("log"));
        let errors = File::create(&log).map_err(Error::at(&log))?;
        // SAFETY: the library is LLVM.
        let status =
            in_child(&errors, || unsafe { self.run(module, output.as_os_str()) }).map_err(Error::at(&self.library))?;
        if status.success() {
            return fs::read_to_string(&output).map(Ok).map_err(Error::at(output));
        }
        let log = fs::read(&log).map_err(Error::at(log))?;
        let said = String::from_utf8_lossy(&log).lines().take(6).collect::<Vec<_>>().join("\n");
        Ok(Err(if said.is_empty() { format!("it ended with {status}") } else { said.replace("LLVM ERROR: ", "") }))
    }

    /// Nothing is freed, since the process then ends.
    ///
    /// # Safety
    /// The library must have LLVM's C interface.
    unsafe fn run(&self, module: &Module, output: &OsStr) -> Result<(), Box<dyn std::error::Error>> {
        type Handle = *mut c_void;
        type Text = *const c_char;
        const NONE: Handle = ptr::null_mut();
        // SAFETY: each call has the types of its declaration in `llvm-c`, and live handles and strings.
        unsafe {
            let library = Box::leak(Box::new(Library::new(&self.library)?));
            macro_rules! llvm {
                ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {
                    library.get::<unsafe extern "C" fn($($type),*) $(-> $result)?>(stringify!($name))?($($argument),*)
                };
            }
            let text = |text: &[u8]| CString::new(text).map(|text| text.into_raw().cast_const());
            let mut message: Text = ptr::null();
            let check = |has_failed: bool, message: Text| match has_failed {
                true => Err(CStr::from_ptr(message).to_string_lossy().into_owned()),
                false => Ok(()),
            };

            llvm!(LLVMInitializeNVPTXTargetInfo());
            llvm!(LLVMInitializeNVPTXTarget());
            llvm!(LLVMInitializeNVPTXTargetMC());
            llvm!(LLVMInitializeNVPTXAsmPrinter());
            let arguments = ["llvm"].into_iter().chain(self.arguments.iter().map(String::as_str));
            let arguments = arguments.map(|argument| text(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
            llvm!(LLVMParseCommandLineOptions(arguments.len() as _ => c_int, arguments.as_ptr() => *const Text, ptr::null() => Text));

            let (mut target, mut parsed, source) = (NONE, NONE, module.to_string());
            let status = llvm!(LLVMGetTargetFromTriple(TRIPLE.as_ptr() => Text, &mut target => *mut Handle, &mut message => *mut Text) -> c_int);
            check(status != 0, message)?;
            let (processor, features) =
                (text(self.arch.processor().as_bytes())?, text(self.arch.backend_features().as_bytes())?);
            let [most_optimisation, default] = [3, 0];
            let machine = llvm!(LLVMCreateTargetMachine(
                target => Handle, TRIPLE.as_ptr() => Text, processor => Text, features => Text,
                most_optimisation => c_int, default => c_int, default => c_int
            ) -> Handle);

            let context = llvm!(LLVMContextCreate() -> Handle);
            let buffer = llvm!(LLVMCreateMemoryBufferWithMemoryRangeCopy(
                source.as_ptr().cast() => Text, source.len() => usize, c"kernels".as_ptr() => Text
            ) -> Handle);
            let status = llvm!(LLVMParseIRInContext(context => Handle, buffer => Handle, &mut parsed => *mut Handle, &mut message => *mut Text) -> c_int);
            check(status != 0, message)?;

            let options = llvm!(LLVMCreatePassBuilderOptions() -> Handle);
            let mut errors = vec![
                llvm!(LLVMRunPasses(parsed => Handle, FIRST_PASSES.as_ptr() => Text, machine => Handle, options => Handle) -> Handle),
            ];
            for (functions, option) in [(module.unrolled(), None), (module.kernels_with_tiles(), Some(FOR_TILES))] {
                if let Some(arguments) = option.map(|option| [arguments[0], option.as_ptr()]) {
                    llvm!(LLVMParseCommandLineOptions(2 => c_int, arguments.as_ptr() => *const Text, ptr::null() => Text));
                }
                for name in functions.into_iter().flat_map(|name| [name; UNROLLING_ROUNDS]) {
                    let function =
                        llvm!(LLVMGetNamedFunction(parsed => Handle, text(name.as_bytes())? => Text) -> Handle);
                    if !function.is_null() {
                        errors.push(llvm!(LLVMRunPassesOnFunction(
                            function => Handle, UNROLLING_PASSES.as_ptr() => Text, machine => Handle, options => Handle
                        ) -> Handle));
                    }
                }
            }
            for error in errors.into_iter().filter(|error| !error.is_null()) {
                check(true, llvm!(LLVMGetErrorMessage(error => Handle) -> Text))?;
            }

            let (assembly, output) = (0, text(output.as_encoded_bytes())?);
            let status = llvm!(LLVMTargetMachineEmitToFile(
                machine => Handle, parsed => Handle, output => Text, assembly => c_int, &mut message => *mut Text
            ) -> c_int);
            Ok(check(status != 0, message)?)
        }
    }
}

/// Runs `work` in a copy of this process, whose errors go to `errors`.
fn in_child(errors: &File, work: impl FnOnce() -> Result<(), Box<dyn std::error::Error>>) -> io::Result<ExitStatus> {
    // SAFETY: the child never returns. Of the locks that another thread may have held, it takes only the C library's, which that
    // frees in a child.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::dup2(errors.as_raw_fd(), libc::STDERR_FILENO);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            let work =
                || work().inspect_err(|error| _ = io::Write::write_fmt(&mut &*errors, format_args!("{error}"))).is_ok();
            libc::_exit(if panic::catch_unwind(panic::AssertUnwindSafe(work)).unwrap_or(false) { 0 } else { 1 });
        }
        let mut status = 0;
        if child < 0 || libc::waitpid(child, &mut status, 0) < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(ExitStatus::from_raw(status))
    }
}
