//! A kernel crate as a shared library, which is how Python gets its kernels' signatures and runs them on the simulated device.
//!
//! Under `--cfg tidegate_library`, `#[kernel]` lists each instance here, and this crate exports the list. The library has its own copy
//! of the simulator, since a kernel finds its thread in thread-locals. The program that loads it may be from another compiler, so all
//! that crosses is laid out as in C. Both sides of that are in this folder.
//!
//! | Module | Job |
//! |---|---|
//! | `abi` | Slices and closures, as they cross |
//! | `launch` | A launch, and its report |

mod abi;
mod launch;

use std::any::{TypeId, type_name};
use std::ffi::{c_char, c_void};

use self::abi::{Callback, Slice, Text};
use self::launch::{PlainLaunch, PlainReport};
use crate::backend::exports::{Finding, Launch};
use crate::description::{Description, Entry, Safe, identity};
use crate::parameter::{Form, FormName, KernelParameter, Layout, Probe, Unknown};

/// A library is loaded only by a program that has the same. The last part changes with anything in this folder, in the layout of an
/// argument, or in the notes of the PTX.
pub const INTERFACE: &str = concat!(env!("CARGO_PKG_VERSION"), "/1\0");

/// The type of a library's `tidegate_interface`, which gives its [`INTERFACE`].
pub type InterfaceFunction = extern "C" fn() -> *const c_char;

/// The type of its `tidegate_kernels`.
pub type KernelsFunction = extern "C" fn() -> Slice<'static, ExportedKernel>;

/// Every instance of every kernel in a library.
#[linkme::distributed_slice]
pub static EXPORTED: [fn() -> ExportedKernel];

#[cfg(tidegate_library)]
const _: (InterfaceFunction, KernelsFunction) = {
    #[unsafe(no_mangle)]
    extern "C" fn tidegate_interface() -> *const c_char {
        INTERFACE.as_ptr().cast()
    }

    #[unsafe(no_mangle)]
    extern "C" fn tidegate_kernels() -> Slice<'static, ExportedKernel> {
        static ALL: std::sync::OnceLock<Vec<ExportedKernel>> = std::sync::OnceLock::new();
        Slice::of(ALL.get_or_init(|| EXPORTED.iter().map(|export| export()).collect()))
    }

    (tidegate_interface, tidegate_kernels)
};

/// Runs one thread, given where each argument is.
type Thread = Box<dyn Fn(&[*const c_void]) + Sync>;

/// One instance of a kernel, whose types are known only at run time.
#[derive(Debug)]
#[repr(C)]
pub struct ExportedKernel {
    /// Its name in the PTX.
    pub entry: Text<'static>,
    /// Its parameters, in order.
    pub parameters: Slice<'static, ExportedParameter>,
    /// Whether it is not an `unsafe fn`.
    pub is_safe: bool,
    // These are as in its description.
    path: Text<'static>,
    parameter_names: Text<'static>,
    max_threads: u32,
    stack_bytes: usize,
    function: Text<'static>,
    stamp: Text<'static>,
    features: Slice<'static, Text<'static>>,
    /// A `Thread` that is never dropped. Only `run` knows its layout.
    thread: *const c_void,
    run: unsafe extern "C" fn(&Self, &PlainLaunch<'_>, Slice<'_, *const c_void>, Callback<'_, PlainReport<'_>>),
}

// SAFETY: its pointer stands for a shared reference to a closure that is `Sync`.
unsafe impl Send for ExportedKernel {}
// SAFETY: likewise.
unsafe impl Sync for ExportedKernel {}

/// One parameter of an [`ExportedKernel`].
#[derive(Debug)]
#[repr(C)]
pub struct ExportedParameter {
    /// What the two builds must agree on.
    pub layout: Layout,
    /// How it is passed.
    pub form: FormName,
    /// The type of its value or its elements, as `type_name` spells it.
    pub element: Text<'static>,
    /// [`KernelParameter::make_valid`], for the raw value of its form.
    pub make_valid: unsafe extern "C" fn(*mut c_void) -> bool,
}

impl ExportedKernel {
    /// For the instance `entry` of a kernel.
    ///
    /// # Safety
    /// `parameters` must be its own, and `call` must only call its function, on arguments that are read by [`Probe::read`].
    pub unsafe fn new<P, F: Sync + 'static, Safety: 'static>(
        kernel: Entry<P, F, Safety>,
        entry: &'static str,
        parameters: Vec<ExportedParameter>,
        call: impl Fn(&F, &[*const c_void]) + Sync + 'static,
    ) -> Self {
        unsafe extern "C" fn run(
            kernel: &ExportedKernel,
            launch: &PlainLaunch<'_>,
            arguments: Slice<'_, *const c_void>,
            report: Callback<'_, PlainReport<'_>>,
        ) {
            // SAFETY: `new` made the pointer, in this library.
            let thread = unsafe { &*kernel.thread.cast::<Thread>() };
            launch.run(&|| thread(&arguments), report);
        }

        // SAFETY: only `run` calls the function, whose caller keeps its contract.
        let (Description { path, parameters: names, max_threads, stack_bytes, function, stamp, features, .. }, kernel) =
            unsafe { kernel.into_parts() };
        let thread: Thread = Box::new(move |arguments| call(&kernel, arguments));
        Self {
            entry: entry.into(),
            parameters: Slice::of(parameters.leak()),
            is_safe: TypeId::of::<Safety>() == TypeId::of::<Safe>(),
            path: path.into(),
            parameter_names: names.into(),
            max_threads,
            stack_bytes,
            function: function.into(),
            stamp: stamp.into(),
            features: Slice::of(Vec::from_iter(features.iter().map(|&feature| feature.into())).leak()),
            thread: Box::into_raw(Box::new(thread)).cast(),
            run,
        }
    }

    /// As if it were its kernel's only instance.
    pub fn describe(&self) -> Description {
        let instance = identity(&());
        Description {
            path: self.path.get(),
            instance,
            instances: vec![(self.entry.get(), instance)],
            parameters: self.parameter_names.get(),
            max_threads: self.max_threads,
            stack_bytes: self.stack_bytes,
            function: self.function.get(),
            stamp: self.stamp.get(),
            features: self.features.iter().map(Text::get).collect(),
        }
    }

    /// Runs the launch in the kernel's own library.
    ///
    /// # Safety
    /// Each of `arguments` must point at the raw value of its parameter's form, which is as [`KernelParameter::from_raw`] needs. The
    /// launch must keep the kernel's contract, if it has one.
    pub unsafe fn run(&self, launch: &Launch<'_>, arguments: &[*const c_void]) -> Finding {
        // SAFETY: the contract is the same.
        PlainLaunch::pass(launch, |launch, report| unsafe { (self.run)(self, launch, Slice::of(arguments), report) })
    }
}

type Raw<T, C> = <<T as KernelParameter<C>>::Form as Form>::Raw;

impl<T: KernelParameter<C>, C> Probe<T, C> {
    /// That of `T`.
    pub fn exported() -> ExportedParameter {
        unsafe extern "C" fn make_valid<T: KernelParameter<C>, C>(raw: *mut c_void) -> bool {
            // SAFETY: the caller gives a raw value.
            T::make_valid(unsafe { &mut *raw.cast::<Raw<T, C>>() })
        }
        let element = type_name::<<T::Form as Form>::Element>().into();
        ExportedParameter { layout: T::LAYOUT, form: T::Form::NAME, element, make_valid: make_valid::<T, C> }
    }

    /// # Safety
    /// As for [`KernelParameter::from_raw`], of the value at `raw`, which need not be aligned.
    #[inline(always)]
    pub unsafe fn read<'a>(raw: *const c_void) -> T::Within<'a> {
        // SAFETY: the contract is the same.
        unsafe { T::from_raw(raw.cast::<Raw<T, C>>().read_unaligned()) }
    }
}

/// What a [`Probe`] falls back on, for a type that only another loader can pass.
pub trait NotExported<T> {
    /// Its form is [`FormName::Unknown`].
    fn exported() -> ExportedParameter {
        extern "C" fn refuse(_: *mut c_void) -> bool {
            false
        }
        let (layout, element) = (<Probe<T, ()> as Unknown<T>>::LAYOUT, type_name::<T>().into());
        ExportedParameter { layout, form: FormName::Unknown, element, make_valid: refuse }
    }

    /// # Safety
    /// It must not be called.
    unsafe fn read(_: *const c_void) -> T {
        unreachable!("no argument is valid for it")
    }
}

impl<T> NotExported<T> for Probe<T, ()> {}
