//! Assembles the modules that use tiles, if the toolkit is at hand.
//!
//! Only ptxas knows whether `wgmma` will run asynchronously, and it says so as mere information. Such modules also take the driver
//! seconds to compile, so the machine code is kept.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::arch::NvvmArch;
use crate::environment;
use crate::error::{Error, Result};

/// The variables that name the toolkit's folder.
const TOOLKIT: [&str; 4] = ["CUDA_LIBRARY_PATH", "CUDA_PATH", "CUDA_HOME", "CUDA_ROOT"];

const ADVICE: &str = "That makes it several times slower. Keep calls, recursion and formatting out of its consumers, and give them fewer \
                      tiles in registers at once";

/// The module's machine code, or none.
pub fn assemble(ptx: &str, arch: NvvmArch) -> Result<Vec<u8>> {
    let Some(ptxas) = ptx.contains("// tidegate tiles").then(find).flatten() else { return Ok(Vec::new()) };
    let folder = environment::out_folder()?;
    let folder = tempfile::tempdir_in(&folder).map_err(Error::at(folder))?;
    let (input, output) = (folder.path().join("kernels.ptx"), folder.path().join("kernels.cubin"));
    fs::write(&input, ptx).map_err(Error::at(&input))?;

    let mut command = Command::new(&ptxas);
    command
        .arg(format!("--gpu-name={}", arch.processor()))
        .arg("--verbose")
        .arg(&input)
        .arg("--output-file")
        .arg(&output);
    let outcome = command.output().map_err(Error::at(&ptxas))?;
    let log = String::from_utf8_lossy(&outcome.stderr);
    check(&log)?;
    if !outcome.status.success() {
        // A toolkit may be older than the driver, which is the one that counts.
        let cause = log.lines().find(|line| !line.contains("info")).map_or(outcome.status.to_string(), String::from);
        println!("cargo::warning={} cannot check the kernels for {arch}: {cause}", ptxas.display());
        return Ok(Vec::new());
    }
    // The driver is told of printing by the PTX's text.
    if ptx.contains("vprintf") { Ok(Vec::new()) } else { fs::read(&output).map_err(Error::at(output)) }
}

fn find() -> Option<PathBuf> {
    TOOLKIT.iter().for_each(|variable| println!("cargo::rerun-if-env-changed={variable}"));
    let named = TOOLKIT.iter().filter_map(env::var_os).map(|toolkit| PathBuf::from(toolkit).join("bin"));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = named.chain(env::split_paths(&path)).chain(["/usr/local/cuda/bin".into()]);
    folders.map(|folder| folder.join("ptxas")).find(|program| program.is_file())
}

/// Fails if ptxas has serialised a kernel's `wgmma`, or ignored its `setmaxnreg`.
fn check(log: &str) -> Result<()> {
    let is_loss = |line: &&str| line.contains("(C75") && (line.contains("serialized") || line.contains("ignored"));
    let Some(line) = log.lines().find(is_loss) else { return Ok(()) };
    let said = line.split_once("(C75").map_or(line, |(_, rest)| rest.split_once(") ").map_or(rest, |(_, said)| said));
    let reason = format!("ptxas says: {said}. {ADVICE}");
    Err(line
        .split('\'')
        .rev()
        .nth(1)
        .map_or_else(|| Error::unsupported(&reason), |kernel| Error::in_kernel(kernel, &reason)))
}
