//! Binding a `#[kernel]`: its entry in the PTX, its signature and the simulated device's code, all from the function.

use std::sync::Arc;

use tidegate_device::__private::{Description, Entry, Layout, Safe, Unsafe};

use super::formal::TakesAll;
use super::launch::{Kernel, Simulated};
use super::module::Module;
use super::signature::Signature;
use crate::driver::{Code, Formal, Outline};
use crate::error::{Error, Result};

impl Module {
    /// Binds a `#[kernel]`, given its name, and a generic one's arguments: `module.get(scale::<f32, 4>)`.
    ///
    /// It fails if the PTX was compiled from other sources or features than this program, lacks the instance, or gives
    /// a parameter another size or alignment.
    ///
    /// ```
    /// use tidegate::{Device, In, Kernel, LaunchConfig, Out};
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
    /// let saxpy: Kernel<(f32, In<f32>, Out<f32>)> = module.get(saxpy)?;     // the type can be left out
    ///
    /// let stream = device.stream()?;
    /// let (x, mut y) = (stream.upload(&[1.0, 2.0])?, stream.upload(&[0.5, 0.5])?);
    /// stream.launch(&saxpy, LaunchConfig::for_elements(2), (10.0, &x, &mut y))?;
    /// assert_eq!(stream.download(&y)?, [10.5, 20.5]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn get<P, F, S>(&self, kernel: fn(&'static ()) -> Entry<P, F, Safe>) -> Result<Kernel<S>>
    where
        S: Signature,
        P: TakesAll<S> + 'static,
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
    pub unsafe fn get_unchecked<P, F, S>(&self, kernel: fn(&'static ()) -> Entry<P, F, Unsafe>) -> Result<Kernel<S>>
    where
        S: Signature,
        P: TakesAll<S> + 'static,
        F: for<'a> Fn(P::Within<'a>) + Send + Sync + 'static,
    {
        // SAFETY: the contract is the same.
        unsafe { self.bind(kernel(&()), Code::Unsafe) }
    }

    /// # Safety
    /// As for `get_unchecked`.
    unsafe fn bind<P, F, Safety, S>(&self, entry: Entry<P, F, Safety>, code: Code) -> Result<Kernel<S>>
    where
        S: Signature,
        P: TakesAll<S> + 'static,
        F: for<'a> Fn(P::Within<'a>) + Send + Sync + 'static,
    {
        // SAFETY: the caller keeps the function's contract.
        let (description, thread) = unsafe { entry.into_parts() };
        // SAFETY: the entry was compiled from this very function, whose parameters are those of `S`.
        let mut kernel = unsafe { self.kernel::<S>(self.entry_of(&description, P::LAYOUTS)?) }?;
        let bound = &mut kernel.function.max_block_threads;
        *bound = description.max_threads.unwrap_or(u32::MAX).min(*bound);

        let formals = description.parameters.iter().zip(S::formals()).zip(P::REACHES);
        let parameters =
            formals.map(|((&name, formal), &reach)| Formal { name: Some(name), reach, ..formal }).collect();
        kernel.admit = P::admit;
        let waits =
            self.notes().is_none_or(|notes| notes[kernel.name()].can_overlap) && P::LAYOUTS.iter().any(|it| it.is_late);
        kernel.late = (waits && kernel.function.can_overlap).then_some(P::LAYOUTS);
        kernel.simulated = Some(Simulated {
            outline: Arc::new(Outline {
                code: if self.is_builtin { Code::Builtin } else { code },
                stack_bytes: description.stack_bytes,
                parameters,
            }),
            // SAFETY: a launch admits and locates its arguments, and the simulator calls this once for each thread.
            code: Arc::new(move |_, raw| thread(unsafe { P::take(raw) })),
        });
        Ok(kernel)
    }

    /// The name of the instance's entry, if that can be trusted.
    fn entry_of(&self, kernel: &Description, layouts: &[Layout]) -> Result<&'static str> {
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
