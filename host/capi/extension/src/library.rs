//! A kernel crate that has been built: its shared library, and its PTX.
//!
//! Neither is ever unloaded. Unloading a module waits for the whole device, which would spoil any capture.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::{PyImportError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tidegate::{Device, Kernels, Module};
use tidegate_build::{Builder, NvvmArch};
use tidegate_device::__private::{ExportedKernel, INTERFACE, InterfaceFunction, KernelsFunction};

use crate::error::Result;
use crate::kernel::Kernel;

pub struct Library {
    /// Given a compute capability, it returns the file of PTX, beside which is the machine code.
    find_ptx: Py<PyAny>,
    modules: PerGpu<Module>,
}

/// What is made once for each GPU, and never dropped.
pub struct PerGpu<T: 'static>(Mutex<BTreeMap<u32, &'static T>>);

impl<T> PerGpu<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// `make` may run Python, so it is called with no lock. Two threads may both call it.
    pub fn get_or_make(&self, ordinal: u32, make: impl FnOnce() -> Result<T>) -> Result<&'static T> {
        let all = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = all().get(&ordinal).copied();
        known.map_or_else(
            || make().map(|made| &*Box::leak(Box::new(made))).map(|made| *all().entry(ordinal).or_insert(made)),
            Ok,
        )
    }
}

impl Library {
    pub fn module_on(&self, device: &Device) -> Result<Module> {
        let Some(capability) = device.info().compute_capability else {
            return Ok(device.load_kernels(Kernels::SIMULATED_ONLY)?);
        };
        let load = || {
            let file: PathBuf = Python::attach(|py| self.find_ptx.call1(py, capability)?.extract(py))?;
            let read = || PyResult::Ok((fs::read_to_string(&file)?, fs::read(file.with_extension("cubins"))?));
            let (ptx, machine_code) = read()?;
            // SAFETY: `compile_ptx` wrote both.
            Ok(device.load_kernels(unsafe { Kernels::from_ptx(ptx.leak()).with_machine_code(machine_code.leak()) })?)
        };
        self.modules.get_or_make(device.id().ordinal(), load).cloned()
    }
}

/// Each kernel by its name, and each instance of a generic one by its entry's.
#[pyfunction]
pub fn open_library(file: PathBuf, find_ptx: Py<PyAny>) -> PyResult<BTreeMap<String, Kernel>> {
    let refuse = |reason: &dyn ToString| {
        PyImportError::new_err(format!("{} cannot be loaded: {}", file.display(), reason.to_string()))
    };
    // SAFETY: the file is what `tidegate.build` made of the user's crate, and the functions have these types in every version.
    let (library, interface) = unsafe {
        let library =
            &*Box::leak(Box::new(libloading::Library::new(&file).map_err(|error| refuse(&describe(&error)))?));
        let interface = library.get::<InterfaceFunction>("tidegate_interface");
        let interface = interface
            .map_err(|_| refuse(&"its crate uses no `tidegate-device`, or one from before Python could load it"))?;
        (library, CStr::from_ptr(interface()).to_string_lossy())
    };
    let ours = INTERFACE.trim_end_matches('\0');
    if interface != ours {
        return Err(refuse(&format!(
            "it was built with tidegate-device {interface}, and this package takes {ours}; use one version for both"
        )));
    }
    // SAFETY: the interface is the same.
    let exported =
        unsafe { library.get::<KernelsFunction>("tidegate_kernels") }.map_err(|error| refuse(&error))?().get();

    let library = &*Box::leak(Box::new(Library { find_ptx, modules: PerGpu::new() }));
    let mut by_path = BTreeMap::<_, Vec<&ExportedKernel>>::new();
    exported.iter().for_each(|instance| by_path.entry(instance.describe().path).or_default().push(instance));
    let mut kernels = BTreeMap::new();
    for (path, instances) in by_path {
        let kernel = Kernel::new(library, path.rsplit("::").next().unwrap_or(path).trim_start_matches("r#"), instances);
        for kernel in kernel.instances_by_entry().into_iter().chain([kernel]) {
            if let Some(twin) = kernels.insert(kernel.name.clone(), kernel) {
                return Err(refuse(&format!("it has two kernels called `{}`", twin.name)));
            }
        }
    }
    Ok(kernels)
}

/// With the loader's own words.
fn describe(error: &dyn std::error::Error) -> String {
    error.source().unwrap_or(error).to_string()
}

/// Compiles a crate into `OUT_DIR`. It loads rustc's LLVM, and prints as a build script does, so it needs a process to itself.
#[pyfunction]
pub fn compile_ptx(folder: PathBuf, architectures: Vec<String>, features: Option<Vec<String>>) -> PyResult<()> {
    let parse = |name: &String| {
        name.parse::<NvvmArch>().map_err(|advice| PyValueError::new_err(format!("{advice}, not {name}")))
    };
    let builder = Builder::new(folder).architectures(architectures.iter().map(parse).collect::<PyResult<Vec<_>>>()?);
    let builder = features.into_iter().fold(builder, Builder::features);
    builder.compile_alone().map_err(|error| PyRuntimeError::new_err(error.to_string()))
}
