//! Binding a module's entry to a signature. A `#[kernel]` gives its entry, its signature and the simulated device's code.

use std::sync::Arc;

use tidegate_device::__private::{Description, Entry, KernelType, Layout, Returns, Safe, Unsafe};

use super::launch::{Kernel, Simulated};
use super::module::Module;
use super::signature::sealed::Passed;
use super::signature::{KernelParameters, Signature};
use crate::driver::{Code, SimKernel, SimParameter};
use crate::error::{Error, Result};

/// The [`Kernel`] that [`Module::get`] returns for the `#[kernel]` called `K`, for storing it in a struct.
///
/// `K::Args` names a launch's arguments, in any order, so that two buffers of one type cannot be swapped unnoticed.
///
/// ```
/// use tidegate::{KernelOf, LaunchConfig};
/// use tidegate_device::prelude::*;
///
/// #[kernel(instances(<f32>, <i32>))]
/// fn subtract<T: Pod + std::ops::Sub<Output = T>>(left: &[T], right: &[T], out: PerThread<T>) {
///     out.for_each(|(i, out)| *out = left[i] - right[i]);
/// }
///
/// struct Model {
///     subtract: KernelOf<subtract<i32>>,
/// }
///
/// # let device = tidegate::Device::simulated()?;
/// # let (module, stream) = (device.load_kernels(tidegate::Kernels::SIMULATED_ONLY)?, device.stream()?);
/// let model = Model { subtract: module.get(subtract::<i32>)? };
/// let (left, right, mut out) = (stream.upload(&[5])?, stream.upload(&[3])?, stream.alloc(1)?);
/// let arguments = subtract::Args { left: &left, right: &right, out: &mut out };
/// stream.launch(&model.subtract, LaunchConfig::for_elements(1), arguments)?;
/// assert_eq!(stream.download(&out)?, [2]);
/// # Ok::<(), tidegate::Error>(())
/// ```
///
/// It is only another name for a `Kernel<..>`, so one field can hold any kernel or instance that the host passes the same
/// types. Generic arguments that are left out are those of the first instance, and `Args` never takes any.
pub type KernelOf<K> = Kernel<SignatureOf<K>>;

/// The [`Signature`](crate::Signature) of a [`KernelOf<K>`], for types that hold several such kernels. That has an example.
pub type SignatureOf<K> = <ParametersOf<K> as KernelParameters<<K as KernelType>::Classes>>::Signature;

type ParametersOf<K> = <<K as KernelType>::Function as Returns>::Output;

impl Module {
    /// Binds a `#[kernel]`, given its name, and a generic one's arguments: `module.get(scale::<f32, 4>)`.
    ///
    /// It fails if the PTX was compiled from other sources or features than this program, lacks the instance, or gives
    /// a parameter another size or alignment.
    ///
    /// ```
    /// use tidegate::{Device, LaunchConfig};
    /// use tidegate_device::prelude::*;
    ///
    /// #[kernel]
    /// pub fn saxpy(a: f32, x: &[f32], y: PerThread<f32>) {
    ///     for (i, y) in y {
    ///         *y += a * x[i];
    ///     }
    /// }
    ///
    /// let device = Device::simulated()?;
    /// let module = device.load_kernels(tidegate::Kernels::SIMULATED_ONLY)?; // or `include_kernels!()`
    /// let saxpy = module.get(saxpy)?; // a `KernelOf<saxpy>`, which is `Kernel<(f32, In<f32>, Out<f32>)>`
    ///
    /// let stream = device.stream()?;
    /// let (x, mut y) = (stream.upload(&[1.0, 2.0])?, stream.upload(&[0.5, 0.5])?);
    /// stream.launch(&saxpy, LaunchConfig::for_elements(2), (10.0, &x, &mut y))?;
    /// assert_eq!(stream.download(&y)?, [10.5, 20.5]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn get<P, F, C>(&self, kernel: fn(&'static ()) -> Entry<P, F, Safe>) -> Result<Kernel<P::Signature>>
    where
        P: KernelParameters<C> + 'static,
        F: for<'a> Fn(P::Within<'a>) + Send + Sync + 'static,
    {
        // SAFETY: a safe function has no contract.
        unsafe { self.bind(kernel(&()), Code::Safe) }
    }

    /// As [`get`](Self::get), for a `#[kernel]` that is an `unsafe fn`. Launching the result is safe.
    ///
    /// # Safety
    /// Every launch of the result must keep the function's contract. It must touch only its arguments' elements, and
    /// write only those that are passed by `&mut`. If that holds only for some shapes or values, keep the kernel private
    /// behind a function that checks them.
    pub unsafe fn get_unchecked<P, F, C>(
        &self,
        kernel: fn(&'static ()) -> Entry<P, F, Unsafe>,
    ) -> Result<Kernel<P::Signature>>
    where
        P: KernelParameters<C> + 'static,
        F: for<'a> Fn(P::Within<'a>) + Send + Sync + 'static,
    {
        // SAFETY: the contract is the same.
        unsafe { self.bind(kernel(&()), Code::Unsafe) }
    }

    /// Binds the kernel called `name` to the signature `S`, a tuple of [`Parameter`](crate::Parameter)s.
    /// This is for kernels from other compilers, and [`get`](Self::get) for a `#[kernel]`. The number and sizes
    /// of the parameters are checked from CUDA 12.4 on, and in a [strict](crate::SimulationOptions::strict) simulation.
    ///
    /// # Safety
    /// The kernel's parameters must be those of `S`. In every launch of the result, it must touch only
    /// its arguments' elements, write only those of `Out` and `OutPtr` ones, and not race with itself.
    /// If it has a barrier across the grid, every launch must be [cooperative](crate::LaunchConfig::cooperative).
    /// If that holds only for some shapes or values, keep the kernel private behind a function that
    /// checks them.
    pub unsafe fn kernel<S: Signature>(&self, name: &str) -> Result<Kernel<S>> {
        let (function, declared) = (self.function(name)?, S::sizes());
        if let Some(actual) = function.parameter_sizes.as_ref().filter(|&actual| *actual != declared) {
            return Err(Error::invalid(format!(
                "kernel `{name}` has parameters of {actual:?} bytes, but the signature gives {declared:?}; \
                 `In` and `Out` are an address and a length, `InPtr` and `OutPtr` an address alone"
            )));
        }
        Ok(Kernel::new(self.clone(), function))
    }

    /// # Safety
    /// As for `get_unchecked`.
    unsafe fn bind<P, F, Safety, C>(&self, entry: Entry<P, F, Safety>, code: Code) -> Result<Kernel<P::Signature>>
    where
        P: KernelParameters<C> + 'static,
        F: for<'a> Fn(P::Within<'a>) + Send + Sync + 'static,
    {
        // SAFETY: the caller keeps the function's contract.
        let (description, thread) = unsafe { entry.into_parts() };
        // SAFETY: the entry was compiled from this very function, whose parameters are those of the signature.
        let mut kernel = unsafe { self.kernel(self.entry_of(&description, P::LAYOUTS)?) }?;
        let sim_kernel = self.complete(&mut kernel, &description, P::LAYOUTS, P::Signature::sim_parameters(), code)?;
        kernel.make_valid = P::make_valid;
        let waits =
            self.notes().is_none_or(|notes| notes[kernel.name()].can_overlap) && P::LAYOUTS.iter().any(|it| it.is_late);
        kernel.late = (waits && kernel.function.can_overlap).then_some(P::LAYOUTS);
        kernel.simulated = Some(Simulated {
            sim_kernel,
            // SAFETY: a launch makes its arguments valid and locates them, and the simulator calls this once for each thread.
            code: Arc::new(move |launch, _, raw| launch.run(&|| thread(unsafe { P::from_raw(raw) }))),
        });
        Ok(kernel)
    }

    /// Gives a `#[kernel]` all that does not depend on its types, and returns what the simulated device is told of it.
    pub(super) fn complete<S: Signature>(
        &self,
        kernel: &mut Kernel<S>,
        description: &Description,
        layouts: &[Layout],
        sim_parameters: impl IntoIterator<Item = SimParameter>,
        code: Code,
    ) -> Result<Arc<SimKernel>> {
        // The simulated device runs no PTX, so there the kernel itself finds what it lacks.
        let notes = self.notes().filter(|_| !self.context().info().id.is_simulated());
        if let Some((arch, what)) = notes.and_then(|notes| notes[kernel.name()].lacks.as_ref()?.split_once(' ')) {
            let (major, minor) = self.compute_capability().unwrap_or_default();
            let reason = format!(
                "it uses {what}, and this is its build for compute capability {major}.{minor}. It needs `NvvmArch::{arch}` among the \
                 build script's architectures, and a card that runs that"
            );
            return Err(Error::unavailable(format!("kernel `{}`", kernel.name()), reason));
        }
        let bound = &mut kernel.function.max_block_threads;
        *bound = description.max_threads.min(*bound);

        let sim_parameters = description.parameters.split(", ").zip(sim_parameters).zip(layouts);
        let parameters = sim_parameters
            .map(|((name, parameter), layout)| SimParameter { name: Some(name), reach: layout.reach, ..parameter })
            .collect();
        kernel.takes_any_length = matches!(code, Code::Safe) && !self.is_builtin;
        kernel.parameter_names = Some(description.parameters);
        kernel.must_cooperate = self.notes().is_some_and(|notes| notes[kernel.name()].must_cooperate);
        Ok(Arc::new(SimKernel {
            code: if self.is_builtin { Code::Builtin } else { code },
            stack_bytes: description.stack_bytes,
            capability: self.compute_capability().unwrap_or_default(),
            parameters,
        }))
    }

    /// The name of the instance's entry, if that can be trusted.
    pub(super) fn entry_of(&self, kernel: &Description, layouts: &[Layout]) -> Result<&'static str> {
        let Description { path, instance: (instance, spelled), instances, .. } = kernel;
        let Some(&(entry, _)) = instances.iter().find(|(_, (listed, _))| listed == instance) else {
            let arguments = spelled.find('<').map_or("", |start| &spelled[start..]);
            return Err(Error::invalid(format!(
                "`{path}` has no instance `{arguments}`; list it in `#[kernel(instances(..))]`"
            )));
        };
        let refusal = match self.notes().map(|notes| notes.get(entry)) {
            None => return Ok(entry),
            Some(None) => "is not in this module, which `load_kernels` must have loaded from its crate's PTX".into(),
            Some(Some(notes)) => match notes.difference_from(kernel, layouts) {
                Some(difference) => difference,
                None => return Ok(entry),
            },
        };
        Err(Error::BadModule { log: format!("kernel `{path}` {refusal}") })
    }
}
