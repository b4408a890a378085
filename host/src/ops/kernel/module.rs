//! Compiled GPU code, loaded on a device.

use std::fmt;
use std::sync::Arc;

use super::image;
use super::launch::Kernel;
use super::signature::Signature;
use crate::context::Context;
use crate::driver::RawModule;
use crate::error::{Error, Result};
use crate::stream::Device;

/// PTX, a cubin or a fatbin, loaded on one device. It stays loaded while it or any of its kernels lives,
/// and until their launches have finished. [`Kernel`] has an example.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

struct Loaded {
    context: Arc<Context>,
    raw: RawModule,
}

impl Device {
    /// Loads PTX, a cubin or a fatbin. If PTX does not compile, the error has the compiler's log.
    ///
    /// Loading can wait for the device's running work, so do it up front. The simulated device
    /// compiles nothing: it runs the bodies that kernels are given.
    pub fn load_module(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        // Editors on Windows put a byte-order mark before PTX, which the driver does not expect.
        let image = image.as_ref().strip_prefix("\u{feff}".as_bytes()).unwrap_or(image.as_ref());
        image::check_whole(image)?;
        Module::load(self.context(), image)
    }
}

impl Module {
    pub(crate) fn load(context: &Arc<Context>, image: &[u8]) -> Result<Self> {
        Ok(Self(Arc::new(Loaded { context: context.clone(), raw: context.driver().load_module(image)? })))
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }

    /// Binds the kernel called `name` to the signature `S`, a tuple of [`Parameter`](crate::Parameter)s.
    /// From CUDA 12.4 on, the number and sizes of the parameters are checked.
    ///
    /// # Safety
    /// The kernel's parameters must be those of `S`. In every launch of the result, it must touch only
    /// its arguments' elements, write only those of `Out` and `OutPtr` ones, and not race with itself.
    /// If that holds only for some shapes or values, keep the kernel private behind a function that
    /// checks them.
    pub unsafe fn kernel<S: Signature>(&self, name: &str) -> Result<Kernel<S>> {
        // SAFETY: `self` keeps the module loaded.
        let function = unsafe { self.0.context.driver().load_function(self.0.raw, name) }?;
        let function = function.ok_or_else(|| Error::invalid(format!("the module has no kernel called `{name}`")))?;
        let declared = S::sizes();
        if let Some(actual) = function.parameter_sizes.as_ref().filter(|&actual| *actual != declared) {
            return Err(Error::invalid(format!(
                "kernel `{name}` has parameters of {actual:?} bytes, but the signature gives {declared:?}; \
                 `In` and `Out` are an address and a length, `InPtr` and `OutPtr` an address alone"
            )));
        }
        Ok(Kernel::new(self.clone(), function))
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("device", &self.context().info().id).finish_non_exhaustive()
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if self.context.process().is_current() {
            let (driver, raw) = (self.context.driver().clone(), self.raw);
            // SAFETY: no kernel of it is left to launch, and every launch so far is among the tails.
            self.context.janitor().after(self.context.tails(), move || unsafe { driver.unload_module(raw) });
        }
    }
}
