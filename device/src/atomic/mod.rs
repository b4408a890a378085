//! Atomic numbers and fences, with scopes.
//!
//! Prefer these to `core`'s, which work too, but have no narrower scope than the system's, and which the simulated
//! device cannot see.

pub mod mid;
mod number;

use core::cell::UnsafeCell;
use core::fmt;
use core::marker::PhantomData;
use core::ops::Deref;
use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

use bytemuck::cast;
pub use number::Number;

use crate::backend;
pub use crate::operations::Scope;
use crate::operations::Update;

/// A number that threads update side by side. A kernel takes `&[Atomic<T>]` or `&Atomic<T>`, and a `static` can be
/// one. It has the operations of [`AtomicCell`].
///
/// Orderings mean what they do in `core`, among the threads of the scope `S`. Between threads that are not in one
/// another's scope, the operations race. Each is a relaxed operation between the [`fence`]s that its ordering needs.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// #[kernel]
/// pub fn count_bytes(bytes: &[u8], counts: &[Atomic<u32>]) {
///     if let Some(&byte) = bytes.get(thread::global_index()) {
///         counts[byte as usize].fetch_add(1, Ordering::Relaxed);
///     }
/// }
/// ```
#[repr(transparent)]
pub struct Atomic<T, S = DeviceScope>(AtomicCell<T, S>);

/// A [`Cell`](crate::Cell) that is [used atomically](crate::Cell::atomic). Every [`Atomic`] is one too, so a function
/// that takes this serves both.
///
/// Like a cell, and unlike an `Atomic`, it is not `Sync`. So no reference to one reaches a static, where it would outlive
/// its block, or a thread of the host.
///
/// ```
/// use tidegate_device::prelude::*;
///
/// fn take_ticket(next: &AtomicCell<u32>) -> u32 {
///     next.fetch_add(1, Ordering::Relaxed)
/// }
///
/// #[kernel]
/// pub fn tickets(of_grid: &Atomic<u32>, of_blocks: &[Cell<u32>], out: PerThread<[u32; 2]>) {
///     for (_, out) in out {
///         *out = [take_ticket(of_grid), take_ticket(of_blocks[thread::block_idx_x() as usize].atomic())];
///     }
/// }
/// ```
#[repr(transparent)]
pub struct AtomicCell<T, S = DeviceScope>(UnsafeCell<T>, PhantomData<S>);

// SAFETY: every access is atomic.
unsafe impl<T: Number, S: Scoped> Sync for Atomic<T, S> {}

mod sealed {
    pub trait Sealed {}
}

/// A [`Scope`] as a type.
pub trait Scoped: sealed::Sealed + Send + 'static {
    /// That scope.
    const SCOPE: Scope;
}

macro_rules! scopes {
    ($($scope:ident, $prefix:literal;)*) => {pastey::paste! {$(
        #[doc = concat!("[`Scope::", stringify!($scope), "`] as a type.")]
        #[derive(Debug)]
        pub enum [<$scope Scope>] {}

        impl sealed::Sealed for [<$scope Scope>] {}

        impl Scoped for [<$scope Scope>] {
            const SCOPE: Scope = Scope::$scope;
        }

        /// rust-cuda's name for it.
        pub type [<$prefix AtomicF32>] = Atomic<f32, [<$scope Scope>]>;
        /// rust-cuda's name for it.
        pub type [<$prefix AtomicF64>] = Atomic<f64, [<$scope Scope>]>;
    )*}};
}
scopes!(Block, "Block"; Device, ""; System, "System";);

/// Orders this thread's accesses around it, as `core`'s fence does, among the threads of `scope`. A relaxed one does
/// nothing.
#[inline(always)]
pub fn fence(order: Ordering, scope: Scope) {
    if order != Relaxed {
        backend::fence(order, scope);
    }
}

/// Defines the operations that change the number by an operand, and return what it was.
macro_rules! fetch {
    ($($(#[$doc:meta])* $name:ident: $update:expr;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
        pub fn $name(&self, operand: T, order: Ordering) -> T {
            self.update($update, operand, order)
        }
    )*};
}

impl<T: Number, S: Scoped> Atomic<T, S> {
    /// A new one, for a `static`.
    pub const fn new(value: T) -> Self {
        Self(AtomicCell(UnsafeCell::new(value), PhantomData))
    }

    /// The number at `pointer`.
    ///
    /// # Safety
    /// It must be aligned and writable for `'a`, with no reference to it in use meanwhile.
    #[inline(always)]
    pub const unsafe fn from_ptr<'a>(pointer: *mut T) -> &'a Self {
        // SAFETY: the caller vouches for it, and the layout is the same.
        unsafe { &*pointer.cast() }
    }

    /// The number.
    pub fn into_inner(self) -> T {
        self.0.0.into_inner()
    }

    /// The same number, for operations in another scope.
    #[inline(always)]
    pub fn scoped<Other: Scoped>(&self) -> &Atomic<T, Other> {
        // SAFETY: it is borrowed for as long, and still used only atomically.
        unsafe { Atomic::from_ptr(self.0.0.get()) }
    }
}

impl<T, S> Deref for Atomic<T, S> {
    type Target = AtomicCell<T, S>;

    #[inline(always)]
    fn deref(&self) -> &AtomicCell<T, S> {
        &self.0
    }
}

impl<T: Number, S: Scoped> AtomicCell<T, S> {
    /// # Safety
    /// As for [`Atomic::from_ptr`].
    #[inline(always)]
    pub(crate) unsafe fn at<'a>(pointer: *mut T) -> &'a Self {
        // SAFETY: the caller vouches for it, and the layout is the same.
        unsafe { &*pointer.cast() }
    }

    /// The same number, for operations in another scope.
    #[inline(always)]
    pub fn scoped<Other: Scoped>(&self) -> &AtomicCell<T, Other> {
        // SAFETY: it is borrowed for as long.
        unsafe { AtomicCell::at(self.0.get()) }
    }

    /// The number. It panics if `order` is `Release` or `AcqRel`.
    #[inline(always)]
    #[track_caller]
    pub fn load(&self, order: Ordering) -> T {
        assert!(!matches!(order, Release | AcqRel), "a load cannot release");
        self.update(Update::Load, T::zeroed(), order)
    }

    /// Replaces the number. It panics if `order` is `Acquire` or `AcqRel`.
    #[inline(always)]
    #[track_caller]
    pub fn store(&self, value: T, order: Ordering) {
        assert!(!matches!(order, Acquire | AcqRel), "a store cannot acquire");
        self.update(Update::Store, value, order);
    }

    /// Replaces the number with `new` if it has the bits of `current`. Either way, the result has what it was. Both
    /// outcomes get the stronger of the two orderings.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn compare_exchange(&self, current: T, new: T, success: Ordering, failure: Ordering) -> Result<T, T> {
        let order = match (success, failure) {
            (SeqCst, _) | (_, SeqCst) => SeqCst,
            (Relaxed, other) | (other, Relaxed) => other,
            _ if success == failure => success,
            _ => AcqRel,
        };
        let found = self.update(Update::SwapIfEqualTo(cast(current)), new, order);
        if cast::<T, T::Word>(found) == cast(current) { Ok(found) } else { Err(found) }
    }

    fetch! {
        /// Replaces the number, and returns what it was.
        swap: Update::Swap;
        /// Adds to the number, and returns what it was. Integers wrap. Outside shared memory, a GPU flushes subnormal
        /// `f32`s to zero here, both operands and sums, and so does the simulated device.
        fetch_add: T::ADD;
        /// ANDs the number's bits, and returns what it was.
        fetch_and: Update::And;
        /// ORs the number's bits, and returns what it was.
        fetch_or: Update::Or;
        /// XORs the number's bits, and returns what it was.
        fetch_xor: Update::Xor;
    }

    /// Subtracts from the number, and returns what it was. Integers wrap.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn fetch_sub(&self, operand: T, order: Ordering) -> T {
        self.fetch_add(operand.negated(), order)
    }

    /// Lowers the number to `operand` at most, and returns what it was. Floats pass over a NaN.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn fetch_min(&self, operand: T, order: Ordering) -> T {
        match T::MIN_AND_MAX {
            Some([min, _]) => self.update(min, operand, order),
            None => self.fetch_update(order, Relaxed, |old| Some(old.lesser(operand))).unwrap_or_else(|old| old),
        }
    }

    /// Raises the number to `operand` at least, and returns what it was. Floats pass over a NaN.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn fetch_max(&self, operand: T, order: Ordering) -> T {
        match T::MIN_AND_MAX {
            Some([_, max]) => self.update(max, operand, order),
            None => self.fetch_update(order, Relaxed, |old| Some(old.greater(operand))).unwrap_or_else(|old| old),
        }
    }

    /// Replaces the number with what `new` makes of it, unless that is `None`, as `core`'s does. Either way, the result has
    /// what it was. `new` is called again whenever another thread has changed the number meanwhile.
    ///
    /// The orderings are those of [`compare_exchange`](Self::compare_exchange). It panics if `fetch_order` is `Release` or
    /// `AcqRel`.
    ///
    /// ```
    /// use tidegate_device::prelude::*;
    ///
    /// #[kernel]
    /// pub fn take_one_each(stock: &Atomic<u32>, got: PerThread<u32>) {
    ///     for (_, got) in got {
    ///         *got = stock.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok().into();
    ///     }
    /// }
    /// ```
    #[inline(always)]
    #[track_caller]
    pub fn fetch_update(
        &self,
        set_order: Ordering,
        fetch_order: Ordering,
        mut new: impl FnMut(T) -> Option<T>,
    ) -> Result<T, T> {
        let mut old = self.load(fetch_order);
        while let Some(new) = new(old) {
            match self.compare_exchange(old, new, set_order, fetch_order) {
                Ok(old) => return Ok(old),
                Err(found) => old = found,
            }
        }
        Err(old)
    }

    /// Every ordering is a relaxed operation between fences.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn update(&self, update: Update<T::Word>, operand: T, order: Ordering) -> T {
        match order {
            SeqCst => fence(SeqCst, S::SCOPE),
            Release | AcqRel => fence(Release, S::SCOPE),
            _ => {}
        }
        // SAFETY: the number is aligned to its size, which is the word's, and is writable.
        let old = unsafe { backend::atomic(self.0.get().cast(), update, cast(operand), S::SCOPE) };
        if matches!(order, Acquire | AcqRel | SeqCst) && update != Update::Store {
            fence(Acquire, S::SCOPE);
        }
        cast(old)
    }
}

impl<S: Scoped> AtomicCell<u32, S> {
    /// Adds one to the number, or makes it zero if it is `limit` or more, and returns what it was. It is CUDA's `atomicInc`.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn fetch_inc(&self, limit: u32, order: Ordering) -> u32 {
        self.update(Update::Increment, limit, order)
    }

    /// Takes one from the number, or makes it `limit` if it is zero or more than that, and returns what it was. It is CUDA's
    /// `atomicDec`.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn fetch_dec(&self, limit: u32, order: Ordering) -> u32 {
        self.update(Update::Decrement, limit, order)
    }
}

impl<T: Number + fmt::Debug, S: Scoped> fmt::Debug for AtomicCell<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.load(Relaxed).fmt(f)
    }
}

impl<T: Number + fmt::Debug, S: Scoped> fmt::Debug for Atomic<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
