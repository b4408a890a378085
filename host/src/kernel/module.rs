//! Compiled GPU code, loaded on a device.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::image;
use super::notes::Notes;
use crate::driver::{Function, RawModule, ptx};
use crate::error::{Error, Result};
use crate::stream::Device;
use crate::timeline::Context;

/// PTX, a cubin or a fatbin, loaded on one device. It stays loaded while it or any of its kernels lives,
/// and until their launches have finished. [`get`](Self::get) has an example.
#[derive(Clone)]
pub struct Module {
    loaded: Arc<Loaded>,
    pub(super) is_builtin: bool,
}

struct Loaded {
    context: Arc<Context>,
    raw: RawModule,
    /// `None` if there is no image, which only the simulated device allows. It is empty if the image is not from [`Kernels`](super::Kernels).
    notes: Option<HashMap<String, Notes>>,
    /// The stack that an entry's calls need, where `tidegate-build` knows that the driver cannot tell.
    call_bytes: HashMap<String, usize>,
}

impl Device {
    /// Loads PTX, a cubin or a fatbin, from any compiler. If PTX does not compile, the error has the compiler's log.
    ///
    /// Loading can wait for the device's running work, so do it up front. The simulated device
    /// compiles nothing: it runs the bodies that kernels are given.
    pub fn load_module(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        // Editors on Windows put a byte-order mark before PTX, which the driver does not expect.
        let image = image.as_ref().strip_prefix("\u{feff}".as_bytes()).unwrap_or(image.as_ref());
        image::check_whole(image)?;
        // Anyone can write the notes that say where an entry came from.
        Module::with_notes(self.context(), image, Some(HashMap::new()))
    }
}

impl Module {
    pub(super) fn load(context: &Arc<Context>, image: &[u8]) -> Result<Self> {
        Self::with_notes(context, image, (!image.is_empty()).then(|| Notes::of_entries(image)))
    }

    fn with_notes(context: &Arc<Context>, image: &[u8], notes: Option<HashMap<String, Notes>>) -> Result<Self> {
        let raw = context.with_room(|| context.driver().load_module(image))?;
        let need = |entry: ptx::Entry<'_>| Some((entry.name().into(), entry.notes("stack").next()?.parse().ok()?));
        let call_bytes = ptx::entries(str::from_utf8(image).unwrap_or_default()).filter_map(need).collect();
        Ok(Self { loaded: Arc::new(Loaded { context: context.clone(), raw, notes, call_bytes }), is_builtin: false })
    }

    /// Marks the kernels as tidegate's own, so that users' tests spend no time on checking them.
    pub(crate) fn builtin(self) -> Self {
        Self { is_builtin: true, ..self }
    }

    pub(super) fn notes(&self) -> Option<&HashMap<String, Notes>> {
        self.loaded.notes.as_ref()
    }

    pub(super) fn context(&self) -> &Context {
        &self.loaded.context
    }

    pub(super) fn function(&self, name: &str) -> Result<Function> {
        let (context, call_bytes) = (self.context(), self.loaded.call_bytes.get(name).copied());
        // SAFETY: `self` keeps the module loaded.
        let function =
            context.with_room(|| unsafe { context.driver().load_function(self.loaded.raw, name, call_bytes) })?;
        function.ok_or_else(|| Error::invalid(format!("the module has no kernel called `{name}`")))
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
            self.context.janitor().block_after(self.context.tails(), move || unsafe { driver.unload_module(raw) });
        }
    }
}
