//! The table of the types that a kernel can take: how the host passes each, and how the simulated device makes it.
//!
//! A kernel crate is compiled twice, and a `cfg` or a feature can make one name two types. So each build works out a
//! [`Layout`] for each parameter, and `tidegate` binds a kernel only if they agree.
//!
//! To add a type, give it a row here. If it is more than one value to the driver, `gpu/entry.rs` must split it too.

use core::marker::PhantomData;
use core::ptr;

use bytemuck::Pod;

use crate::atomic::{Atomic, Number, Scoped};
use crate::cell::{Cell, ReadCell};
use crate::overlap::Late;
use crate::paged::{Paged, RawPages, ReadPaged};
use crate::per_thread::{PerThread, PerThreadChunks};
use crate::tile::{Element, PagedMap, TensorMap, TensorMapMut};

/// A type that a kernel can take. `C` is its [`Class`].
///
/// # Safety
/// `Within` must differ from the type only in the lifetime of its borrow, and allow no more access than `Form` does.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot be passed `{Self}`",
    note = "`#[kernel]` has the table; an output is `PerThread<T>` or `&[Cell<T>]`, and a plain value must be `Pod`"
)]
pub unsafe trait KernelParameter<C> {
    /// The same type, borrowing for `'a`.
    type Within<'a>;

    /// How the host passes it.
    type Form: Form;

    /// What the two builds must agree on.
    const LAYOUT: Layout;

    /// Makes what the driver is given valid for the type. Returns false if it cannot be. Any raw pointer is valid.
    #[inline(always)]
    fn make_valid(raw: &mut <Self::Form as Form>::Raw) -> bool {
        matches!(Self::LAYOUT.reach, Reach::Raw) || Self::Form::make_valid(raw)
    }

    /// The argument of one simulated thread.
    ///
    /// # Safety
    /// `raw` must have been made valid, its addresses must be the host's, its memory must be the launch's for `'a`, and
    /// each thread may make this call once.
    unsafe fn from_raw<'a>(raw: <Self::Form as Form>::Raw) -> Self::Within<'a>;
}

/// Only keeps the implementation for every `Pod` apart from the others, which Rust would take to overlap it.
#[derive(Debug)]
pub enum Class<const IS_POD: bool> {}

/// What a parameter is, and the size and alignment of its value or its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is what the type's summary says")]
#[repr(C)]
pub struct Layout {
    pub kind: Kind,
    /// How much of its use the simulated device sees. That follows from the kind.
    pub reach: Reach,
    /// Whether it is inside a [`Late`].
    pub is_late: bool,
    pub bytes: usize,
    pub alignment: usize,
}

impl Layout {
    const fn of<T>(kind: Kind, reach: Reach) -> Self {
        Self { kind, reach, is_late: false, bytes: size_of::<T>(), alignment: align_of::<T>() }
    }
}

/// How code gets at a parameter's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Reach {
    /// Through cells and atomics, so that each access is seen.
    Seen,
    /// Unseen, but within bounds.
    Borrowed,
    /// By raw pointer.
    Raw,
}

/// A way in which the host passes a parameter.
pub trait Form {
    /// What a launch keeps of the argument.
    type Raw: Copy;

    /// The type of the value, or of the elements.
    type Element;

    /// Which it is.
    const NAME: FormName;

    /// Makes it valid for a type that borrows what it points at. Returns false if it cannot be.
    fn make_valid(raw: &mut Self::Raw) -> bool;
}

pub use form::FormName;

/// Each [`Form`] stands for the parameter of that name in `tidegate`, which this crate cannot name.
pub mod form {
    use super::{as_it_is, not_empty, not_null};
    use crate::tile::map::RawMap;

    macro_rules! forms {
        ($($name:ident: $raw:ty, $make_valid:expr;)*) => {
            /// Tells the forms apart at run time.
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[expect(missing_docs, reason = "each is the form of its name")]
            #[repr(u8)]
            pub enum FormName {
                Unknown,
                $($name,)*
            }

            $(
            #[derive(Debug)]
            #[expect(missing_docs, reason = "`tidegate` documents it")]
            pub struct $name<T>(core::marker::PhantomData<T>);

            impl<T: Copy> super::Form for $name<T> {
                type Raw = $raw;
                type Element = T;
                const NAME: FormName = FormName::$name;

                #[inline(always)]
                fn make_valid(raw: &mut $raw) -> bool {
                    $make_valid(raw)
                }
            }
        )*};
    }

    forms! {
        Value: T, as_it_is;
        Bool: bool, as_it_is;
        // An address and a length.
        In: [u64; 2], not_null::<T>;
        Out: [u64; 2], not_null::<T>;
        InPtr: [u64; 2], not_empty;
        OutPtr: [u64; 2], not_empty;
        // The cache's address, and the words of a `RawPages`.
        InPages: [u64; 4], as_it_is;
        OutPages: [u64; 4], as_it_is;
        InMap: RawMap, as_it_is;
        OutMap: RawMap, as_it_is;
        InPagedMap: RawMap, as_it_is;
    }
}

// SAFETY: it is the same type, and a value.
#[diagnostic::do_not_recommend]
unsafe impl<T: Pod> KernelParameter<Class<true>> for T {
    type Within<'a> = T;
    type Form = form::Value<T>;
    const LAYOUT: Layout = Layout::of::<T>(Kind::Value, Reach::Borrowed);

    #[inline(always)]
    unsafe fn from_raw<'a>(raw: T) -> Self::Within<'a> {
        raw
    }
}

// SAFETY: it differs as `P` does, and allows what `P` does.
unsafe impl<P: KernelParameter<Class<false>>> KernelParameter<Class<false>> for Late<P> {
    type Within<'a> = Late<P::Within<'a>>;
    type Form = P::Form;
    const LAYOUT: Layout = Layout { is_late: true, ..P::LAYOUT };

    #[inline(always)]
    unsafe fn from_raw<'a>(raw: <P::Form as Form>::Raw) -> Self::Within<'a> {
        // SAFETY: the contract is the same.
        Late::new(unsafe { P::from_raw(raw) })
    }
}

macro_rules! table {
    (
        $a:lifetime, $raw:ident;
        $($kind:ident: [$($generics:tt)*] $type:ty = $within:ty, $form:ident<$element:ty>, $reach:ident, $from_raw:expr;)*
    ) => {
        /// Which row of the table a type is in.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "the table says")]
        #[repr(u8)]
        pub enum Kind {
            /// In none. rust-cuda's kernels take any type, and only another loader can launch those.
            Unknown,
            Value,
            $($kind,)*
        }

        $(
        // SAFETY: each row names one type twice, and every type that can write has a form that begins with `Out`.
        unsafe impl<$($generics)*> KernelParameter<Class<false>> for $type {
            type Within<$a> = $within;
            type Form = form::$form<$element>;
            const LAYOUT: Layout = Layout::of::<$element>(Kind::$kind, Reach::$reach);

            #[inline(always)]
            #[allow(unused_unsafe, reason = "raw pointers need none")]
            unsafe fn from_raw<$a>($raw: <Self::Form as Form>::Raw) -> Self::Within<$a> {
                // SAFETY: the caller lends the elements, with the access that the form stands for. Cells and atomics are
                // laid out as their elements.
                unsafe { $from_raw }
            }
        })*
    };
}

// Kind: [generics] the type = the same borrowing for 'a, its form, its reach, the argument that is made from `raw`;
table! {
    'a, raw;
    Bool: [] bool = bool, Bool<bool>, Borrowed, raw;

    Slice: [T: Pod] &[T] = &'a [T], In<T>, Borrowed, &*elements(raw);
    ReadCells: [T: Pod] &[ReadCell<T>] = &'a [ReadCell<T>], In<T>, Seen, &*elements(raw);
    Cells: [T: Pod] &[Cell<T>] = &'a [Cell<T>], Out<T>, Seen, &*elements(raw);
    Atomics: [T: Number, S: Scoped] &[Atomic<T, S>] = &'a [Atomic<T, S>], Out<T>, Seen, &*elements(raw);

    Reference: [T: Pod] &T = &'a T, InPtr<T>, Borrowed, &*first(raw);
    ReadCell: [T: Pod] &ReadCell<T> = &'a ReadCell<T>, InPtr<T>, Seen, &*first(raw);
    Cell: [T: Pod] &Cell<T> = &'a Cell<T>, OutPtr<T>, Seen, &*first(raw);
    Atomic: [T: Number, S: Scoped] &Atomic<T, S> = &'a Atomic<T, S>, OutPtr<T>, Seen, &*first(raw);

    PerThread: [T: Pod] PerThread<'_, T> = PerThread<'a, T>, Out<T>, Borrowed,
        PerThread::new(first(raw), raw[1] as usize);
    PerThreadChunks: [T: Pod, const N: usize] PerThreadChunks<'_, T, N> = PerThreadChunks<'a, T, N>, Out<T>, Borrowed,
        PerThreadChunks::new(first(raw), raw[1] as usize);
    Paged: [T: Pod] Paged<'_, T> = Paged<'a, T>, OutPages<T>, Seen, Paged::new(first::<T>([raw[0], 0]), pages(raw));
    ReadPaged: [T: Pod] ReadPaged<'_, T> = ReadPaged<'a, T>, InPages<T>, Borrowed,
        ReadPaged::new(first::<T>([raw[0], 0]), pages(raw));

    ConstPointer: [T: Pod] *const T = *const T, InPtr<T>, Raw, first::<T>(raw).cast_const();
    MutPointer: [T: Pod] *mut T = *mut T, OutPtr<T>, Raw, first(raw);
    ConstSlice: [T: Pod] *const [T] = *const [T], In<T>, Raw, elements::<T>(raw).cast_const();
    MutSlice: [T: Pod] *mut [T] = *mut [T], Out<T>, Raw, elements(raw);

    TensorMap: [T: Element] TensorMap<'_, T> = TensorMap<'a, T>, InMap<T>, Borrowed, TensorMap::new(0, raw.geometry);
    TensorMapMut: [T: Element] TensorMapMut<'_, T> = TensorMapMut<'a, T>, OutMap<T>, Seen, TensorMapMut::new(0, raw.geometry);
    PagedMap: [T: Element] PagedMap<'_, T> = PagedMap<'a, T>, InPagedMap<T>, Borrowed, PagedMap::new(0, raw.geometry);
}

#[inline(always)]
fn as_it_is<Raw>(_: &mut Raw) -> bool {
    true
}

/// An empty buffer's address is null, which a slice's may not be. It starts aligned like any other.
#[inline(always)]
fn not_null<T>([address, _]: &mut [u64; 2]) -> bool {
    if *address == 0 {
        *address = align_of::<T>().max(16) as u64;
    }
    true
}

#[inline(always)]
fn not_empty([_, len]: &mut [u64; 2]) -> bool {
    *len > 0
}

/// The elements at an address of the host's. They never start at null, since a slice's may not.
#[inline(always)]
pub fn elements<T>([address, len]: [u64; 2]) -> *mut [T] {
    let first = if address == 0 { ptr::dangling_mut() } else { ptr::with_exposed_provenance_mut(address as usize) };
    ptr::slice_from_raw_parts_mut(first, len as usize)
}

#[inline(always)]
fn first<T>(raw: [u64; 2]) -> *mut T {
    elements::<T>(raw).cast()
}

#[inline(always)]
fn pages([_, page_len, table, pages]: [u64; 4]) -> RawPages {
    RawPages { page_len: page_len as usize, table: first::<u8>([table, pages]), pages: pages as usize }
}

/// Answers for any concrete `T`: with its own items if `T` is in the table, and otherwise with those of [`Unknown`].
#[derive(Debug)]
pub struct Probe<T, C>(PhantomData<(T, C)>);

impl<T: KernelParameter<C>, C> Probe<T, C> {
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
    const LAYOUT: Layout = Layout::of::<()>(Kind::Unknown, Reach::Raw);

    /// The argument as it is.
    #[inline(always)]
    fn lend(argument: T, _launch: &()) -> T {
        argument
    }
}

impl<T> Unknown<T> for Probe<T, ()> {}
