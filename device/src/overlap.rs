//! Beginning a kernel before the one ahead of it has ended, which CUDA calls programmatic dependent launch.
//!
//! The later kernel can then load its weights while the earlier one runs. Its parameters say what it reads so early: all
//! that are not [`Late`]. The host asks for it with `Kernel::overlapping`, and grants it to each launch whose early inputs no
//! running kernel writes. The kernel must be built for compute capability 9.0 or later.
//!
//! ```
//! use tidegate_device::{overlap, prelude::*};
//!
//! #[kernel]
//! pub fn scale(weights: &[f32], x: Late<&[Cell<f32>]>) {
//!     overlap::let_next_begin();
//!     let i = thread::global_index();
//!     let weight = weights[i];
//!     let x = x.open(overlap::wait_for_earlier());
//!     x[i].update(|x| x * weight);
//! }
//! ```

use core::fmt;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::Range;

use crate::backend;
use crate::wide::AsWide;

/// The next kernel may begin once every block of this one has made this call, or has ended.
#[inline(always)]
pub fn let_next_begin() {
    backend::let_next_begin();
}

/// Waits until the work ahead of this launch has ended, and this thread can see what that wrote.
///
/// If a kernel has a [`Late`] parameter, each thread also waits as it ends. So its end proves that of all earlier work.
#[inline(always)]
pub fn wait_for_earlier() -> Waited {
    backend::wait_for_earlier();
    Waited(PhantomData)
}

/// Proof that this thread has called [`wait_for_earlier`]. The [module](self) has an example.
#[derive(Clone, Copy, Debug)]
pub struct Waited(PhantomData<*const ()>);

/// A kernel's parameter that can be reached only after [`wait_for_earlier`]. The host passes what it would for `P`.
///
/// Take every output so, and every input that the kernels just ahead may write. The [module](self) has an example.
pub struct Late<P>(
    /// It is never uninitialised. But of what is in a union, LLVM is told nothing that would let it read before the wait.
    MaybeUninit<P>,
);

impl<P> Late<P> {
    #[doc(hidden)]
    #[inline(always)]
    pub fn new(argument: P) -> Self {
        Self(MaybeUninit::new(argument))
    }

    /// The argument.
    #[inline(always)]
    pub fn open(self, _: Waited) -> P {
        // SAFETY: `new` put it there.
        unsafe { self.0.assume_init() }
    }

    /// For what reads none of its elements.
    #[inline(always)]
    pub(crate) fn open_early(self) -> P {
        self.open(Waited(PhantomData))
    }
}

/// These read no element, so a thread can find its share, and check its bounds, before it waits.
impl<'a, T> Late<&'a [T]> {
    /// How many elements there are.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.open_early().len()
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Some of the elements. It panics if they are out of bounds.
    #[inline(always)]
    #[track_caller]
    pub fn slice(self, range: Range<usize>) -> Self {
        Self::new(&self.open_early()[range])
    }

    /// The elements in arrays of `N`, without any that are left over.
    #[inline(always)]
    pub fn chunks<const N: usize>(self) -> Late<&'a [[T; N]]> {
        Late::new(self.open_early().as_chunks().0)
    }

    /// See [`AsWide::as_wide`].
    #[inline(always)]
    #[track_caller]
    pub fn as_wide(self) -> Late<&'a [<[T] as AsWide>::Wide]>
    where
        [T]: AsWide,
    {
        Late::new(self.open_early().as_wide())
    }
}

impl<P: Copy> Clone for Late<P> {
    #[inline(always)]
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Copy> Copy for Late<P> {}

impl<P> fmt::Debug for Late<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Late").finish_non_exhaustive()
    }
}
