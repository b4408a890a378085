//! The types that a kernel can take, as both of its builds see them.
//!
//! A kernel crate is compiled twice, and a `cfg` or a feature can make one name two types. So each build works out a
//! [`Layout`] for each parameter, and `tidegate` binds a kernel only if they agree.

use core::marker::PhantomData;

use bytemuck::Pod;

use crate::atomic::{Atomic, Number, Scoped};
use crate::cell::{Cell, ReadCell};
use crate::overlap::Late;
use crate::paged::{Paged, ReadPaged};
use crate::per_thread::{PerThread, PerThreadChunks};

/// A type that a kernel can take. `Class` only keeps the implementation for every `Pod` apart from the others.
///
/// # Safety
/// `Within` must differ from the type only in the lifetime of its borrow.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot be passed `{Self}`",
    note = "`#[kernel]` has the table; an output is `PerThread<T>` or `&[Cell<T>]`, and a plain value must be `Pod`"
)]
pub unsafe trait Formal<Class> {
    /// The same type, borrowing for `'a`.
    type Within<'a>;

    /// What the two builds must agree on.
    const LAYOUT: Layout;
}

/// The class of plain values.
#[derive(Debug)]
pub enum PodClass {}

/// The class of all else.
#[derive(Debug)]
pub enum OtherClass {}

/// What a parameter is, and the size and alignment of its value or its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is what the type's summary says")]
pub struct Layout {
    pub kind: Kind,
    /// Whether it is inside a [`Late`].
    pub is_late: bool,
    pub bytes: usize,
    pub alignment: usize,
}

impl Layout {
    const fn of<T>(kind: Kind) -> Self {
        Self { kind, is_late: false, bytes: size_of::<T>(), alignment: align_of::<T>() }
    }
}

// SAFETY: it is the same type.
#[diagnostic::do_not_recommend]
unsafe impl<T: Pod> Formal<PodClass> for T {
    type Within<'a> = T;
    const LAYOUT: Layout = Layout::of::<T>(Kind::Value);
}

// SAFETY: it differs as `P` does.
unsafe impl<P: Formal<OtherClass>> Formal<OtherClass> for Late<P> {
    type Within<'a> = Late<P::Within<'a>>;
    const LAYOUT: Layout = Layout { is_late: true, ..P::LAYOUT };
}

macro_rules! kinds {
    ($a:lifetime; $($kind:ident of $element:ty: [$($generics:tt)*] $type:ty = $within:ty;)*) => {
        /// Which row of the table of parameters a type is in.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "the table below says")]
        pub enum Kind {
            /// In none. rust-cuda's kernels take any type, and only another loader can launch those.
            Unknown,
            Value,
            $($kind,)*
        }

        $(
        // SAFETY: each row of the table names one type twice.
        unsafe impl<$($generics)*> Formal<OtherClass> for $type {
            type Within<$a> = $within;
            const LAYOUT: Layout = Layout::of::<$element>(Kind::$kind);
        })*
    };
}

kinds! {
    'a;
    Bool of bool: [] bool = bool;

    Slice of T: [T: Pod] &[T] = &'a [T];
    ReadCells of T: [T: Pod] &[ReadCell<T>] = &'a [ReadCell<T>];
    Cells of T: [T: Pod] &[Cell<T>] = &'a [Cell<T>];
    Atomics of T: [T: Number, S: Scoped] &[Atomic<T, S>] = &'a [Atomic<T, S>];

    Reference of T: [T: Pod] &T = &'a T;
    ReadCell of T: [T: Pod] &ReadCell<T> = &'a ReadCell<T>;
    Cell of T: [T: Pod] &Cell<T> = &'a Cell<T>;
    Atomic of T: [T: Number, S: Scoped] &Atomic<T, S> = &'a Atomic<T, S>;

    PerThread of T: [T: Pod] PerThread<'_, T> = PerThread<'a, T>;
    PerThreadChunks of T: [T: Pod, const N: usize] PerThreadChunks<'_, T, N> = PerThreadChunks<'a, T, N>;
    Paged of T: [T: Pod] Paged<'_, T> = Paged<'a, T>;
    ReadPaged of T: [T: Pod] ReadPaged<'_, T> = ReadPaged<'a, T>;

    ConstPointer of T: [T: Pod] *const T = *const T;
    MutPointer of T: [T: Pod] *mut T = *mut T;
    ConstSlice of T: [T: Pod] *const [T] = *const [T];
    MutSlice of T: [T: Pod] *mut [T] = *mut [T];
}

/// Answers for any concrete `T`: with its own items if `T` is [`Formal`], and otherwise with those of [`Unknown`].
#[derive(Debug)]
pub struct Probe<T, Class>(PhantomData<(T, Class)>);

impl<T: Formal<Class>, Class> Probe<T, Class> {
    /// That of `T`.
    pub const LAYOUT: Layout = T::LAYOUT;

    /// Shortens an argument's borrow to that of `_launch`, so that a kernel which would keep it does not compile.
    #[inline(always)]
    pub fn lend<'a>(argument: T, _launch: &'a ()) -> T::Within<'a>
    where
        T: 'a,
    {
        // SAFETY: the types differ only in a lifetime, which `T` outlives.
        unsafe { core::mem::transmute_copy(&core::mem::ManuallyDrop::new(argument)) }
    }
}

/// What a [`Probe`] falls back on.
pub trait Unknown<T> {
    /// It agrees with no layout of the host's.
    const LAYOUT: Layout = Layout::of::<()>(Kind::Unknown);

    /// The argument as it is.
    #[inline(always)]
    fn lend(argument: T, _launch: &()) -> T {
        argument
    }
}

impl<T> Unknown<T> for Probe<T, ()> {}
