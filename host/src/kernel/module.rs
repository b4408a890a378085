//! Compiled GPU code, loaded on a device.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use tidegate_ptx as ptx;

use super::bundle::{Chosen, Kernels};
use super::image;
use super::notes::Notes;
use crate::driver::{Function, ProcessLocal, RawModule};
use crate::error::{Error, Result};
use crate::timeline::Context;

/// PTX, a cubin or a fatbin, loaded on one device. It stays loaded while it or any of its kernels lives,
/// and until their launches have finished. [`get`](Self::get) has an example.
#[derive(Clone)]
pub struct Module {
    loaded: Arc<ProcessLocal<Loaded>>,
    pub(super) is_builtin: bool,
    capability: Option<(u32, u32)>,
    has_wgmma: bool,
}

struct Loaded {
    context: Arc<Context>,
    raw: RawModule,
    /// `None` if there is no image, which only the simulated device allows. It is empty if the image is not from [`Kernels`].
    notes: Option<HashMap<String, Notes>>,
    /// The stack that an entry's calls need, where `tidegate-build` knows that the driver cannot tell.
    call_bytes: HashMap<String, usize>,
}

impl Module {
    /// Loads any compiler's code.
    pub(super) fn load_foreign(context: &Arc<Context>, image: &[u8]) -> Result<Self> {
        // Editors on Windows put a byte-order mark before PTX, which the driver does not expect.
        let image = image.strip_prefix("\u{feff}".as_bytes()).unwrap_or(image);
        image::check_whole(image)?;
        // Anyone can write the notes that say where an entry came from.
        Self::load(context, image, None, |_| Some(HashMap::new()))
    }

    pub(crate) fn load_kernels(context: &Arc<Context>, kernels: Kernels) -> Result<Self> {
        let Chosen { ptx: text, machine_code, capability, has_wgmma } = kernels.module_for(context.info())?;
        let module = Self::load(context, text.as_bytes(), machine_code, |ptx| {
            (!text.is_empty()).then(|| Notes::of_entries(ptx))
        })?;
        Ok(Self { capability: Some(capability), has_wgmma, ..module })
    }

    fn load(
        context: &Arc<Context>,
        image: &[u8],
        machine_code: Option<&[u8]>,
        notes: impl FnOnce(&ptx::Module) -> Option<HashMap<String, Notes>>,
    ) -> Result<Self> {
        let load = |image| context.with_room(|| context.driver().load_module(image));
        let raw = match machine_code.map(load) {
            // A driver that is older than the toolkit refuses its machine code.
            None | Some(Err(Error::BadModule { .. })) => load(image)?,
            Some(loaded) => loaded?,
        };
        let ptx = ptx::Module::parse(str::from_utf8(image).unwrap_or_default());
        let need = |entry: &ptx::Function| Some((entry.name().into(), entry.note("stack")?.parse().ok()?));
        let (notes, call_bytes) = (notes(&ptx), ptx.entries().filter_map(need).collect());
        let loaded = ProcessLocal::new(Loaded { context: context.clone(), raw, notes, call_bytes });
        Ok(Self { loaded: Arc::new(loaded), is_builtin: false, capability: None, has_wgmma: false })
    }

    /// The compute capability that its code was built for, if it is a kernel crate's. On the simulated device that is 9.0, unless
    /// [`Kernels::up_to`] has lowered it.
    pub fn compute_capability(&self) -> Option<(u32, u32)> {
        self.capability
    }

    /// Whether its [tiles](tidegate_device::pipeline) use Hopper's copy engine and `wgmma`.
    #[inline]
    pub fn has_wgmma(&self) -> bool {
        self.has_wgmma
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
        let (driver, raw) = (self.context.driver().clone(), self.raw);
        // SAFETY: no kernel of it is left to launch, and every launch so far is among the tails.
        self.context.reclaimer().block_after(self.context.tails(), move || unsafe { driver.unload_module(raw) });
    }
}
