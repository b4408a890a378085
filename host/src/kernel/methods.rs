//! The methods of `Device` that load kernels, and those of `Stream` that launch them.

use bytemuck::Pod;

use super::bundle::Kernels;
use super::launch::Kernel;
use super::module::Module;
use super::page_set::PageSet;
use super::signature::{Arguments, Signature};
use crate::buffer::Buffer;
use crate::driver::{Hold, LaunchConfig};
use crate::error::{Refused, Result};
use crate::stream::{Device, Stream};

/// # Loading kernels
impl Device {
    /// Loads a kernel crate, as built for the newest architecture that this card runs. Then see [`Module::get`].
    ///
    /// Loading can wait for the device's running work, so do it up front.
    pub fn load_kernels(&self, kernels: Kernels) -> Result<Module> {
        Module::load_kernels(self.context(), kernels)
    }

    /// Loads PTX, a cubin or a fatbin, from any compiler. If PTX does not compile, the error has the compiler's log.
    ///
    /// Loading can wait for the device's running work, so do it up front. The simulated device
    /// compiles nothing: it runs the bodies that kernels are given. It needs only the entries' names, so a test with no PTX
    /// at hand can load the text `.version 8.0 .entry name(`.
    pub fn load_module(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        Module::load_foreign(self.context(), image.as_ref())
    }
}

/// # Launching kernels
impl Stream {
    /// Queues a kernel. Among its `arguments`, `&buffer` is a read and `&mut buffer` a write. What it reads may be on another
    /// device. On one stream, this makes one driver call and no heap allocation.
    ///
    /// It fails if the shape is more than the kernel or CUDA allows, and a grid with no blocks does nothing. A
    /// [cooperative](LaunchConfig::cooperative) launch also asks the driver how many blocks fit, unless they are of the size that
    /// this kernel last asked about.
    ///
    /// The arguments are a tuple, or a `#[kernel]`'s `Args`, which [names them](crate::KernelOf). Another kernel's `Args` are
    /// refused unless its parameters have the same names in the same order. A kernel that was bound by hand has no names,
    /// and takes them in that order.
    #[track_caller]
    #[inline]
    pub fn launch<S: Signature>(
        &self,
        kernel: &Kernel<S>,
        config: LaunchConfig,
        arguments: impl Arguments<S>,
    ) -> Result<()> {
        kernel.queue(self, config, arguments, Hold::None)
    }

    /// Moves the pages in `joining` into `set`, and returns those whose numbers are in `leaving`. The change is a write
    /// to the set and to those pages, and its cost follows their number. If it fails, nothing has changed.
    ///
    /// A change costs one driver call for up to 255 pages. A page brings its unfinished work into the set, and takes the
    /// set's with it when it leaves. A page that a graph uses by itself cannot join.
    #[track_caller]
    pub fn update_pages<T: Pod>(
        &self,
        set: &mut PageSet<T>,
        joining: Vec<Buffer<T>>,
        leaving: &[usize],
    ) -> Result<Vec<Buffer<T>>, Refused<Vec<Buffer<T>>>> {
        set.update(self, joining, leaving)
    }
}
