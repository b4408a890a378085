//! What `#[kernel]` turns a function into on the host: a function and a type, both of its name.
//!
//! The function returns an [`Entry`], which `Module::get` binds. Rust cannot name a function's type, so the type stands in
//! for it, as a [`KernelType`]. It is an enum whose variant `Args` has a field for each parameter. Each field's type is a
//! generic parameter, since this crate does not know the host's buffers.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;

/// A kernel, for `Module::get`. `P` is the tuple of its parameters, and `F` runs one thread given such a tuple.
#[derive(Debug)]
pub struct Entry<P, F, Safety> {
    description: Description,
    thread: F,
    types: PhantomData<fn(P, Safety)>,
}

/// Marks a kernel that is a safe function.
#[derive(Debug)]
pub enum Safe {}

/// Marks a kernel that is an `unsafe fn`, which takes `Module::get_unchecked`.
#[derive(Debug)]
pub enum Unsafe {}

/// What there is to know of a kernel besides its types.
#[derive(Debug)]
pub struct Description {
    /// Its path, without generic arguments.
    pub path: &'static str,
    /// Which instance this is.
    pub instance: Identity,
    /// The instances that were listed, each with the name of its entry in the PTX.
    pub instances: Vec<(&'static str, Identity)>,
    /// The names of its parameters, as in `x, y`.
    pub parameters: &'static str,
    /// Its launch bound, or `u32::MAX`.
    pub max_threads: u32,
    /// The stack that it asks for, or zero.
    pub stack_bytes: usize,
    /// Its module, and a hash of its text.
    pub function: &'static str,
    /// The sources that it was compiled from.
    pub stamp: &'static str,
    /// The features that were on.
    pub features: Vec<&'static str>,
}

/// A function's type, and that type's name.
pub type Identity = (TypeId, &'static str);

/// Tells one instance of a generic function from another.
pub fn identity<F: 'static>(_: &F) -> Identity {
    (TypeId::of::<F>(), type_name::<F>())
}

impl<P, F, Safety> Entry<P, F, Safety> {
    /// # Safety
    /// `thread` must be the kernel that `description` names. With [`Safe`], it must be a safe function.
    pub unsafe fn new(description: Description, thread: F) -> Self {
        Self { description, thread, types: PhantomData }
    }

    /// # Safety
    /// Whoever calls the function keeps its contract, if it has one.
    pub unsafe fn into_parts(self) -> (Description, F) {
        (self.description, self.thread)
    }
}

/// The type that has a kernel's name.
#[diagnostic::on_unimplemented(message = "`{Self}` is not the name of a `#[kernel]`")]
pub trait KernelType {
    /// `fn(&'static ()) -> P`, for the tuple of its parameters. Only in a result may they leave out their lifetimes.
    type Function: Returns;
    /// The tuple of their classes, which a type alias cannot infer.
    type Classes;
}

/// Gives the result of a [`KernelType::Function`].
pub trait Returns {
    /// That result.
    type Output;
}

impl<P> Returns for fn(&'static ()) -> P {
    type Output = P;
}

/// A launch's arguments: a tuple, or a kernel's `Args`.
pub trait IntoTuple {
    /// The arguments, in the order of the parameters.
    type Tuple;

    /// The names that they were given, as in [`Description::parameters`].
    const NAMES: Option<&'static str> = None;

    /// Puts them in that order.
    fn into_tuple(self) -> Self::Tuple;
}

/// Implements [`IntoTuple`] for the tuple of these, and for each shorter one.
macro_rules! tuples {
    ($($First:ident $($Rest:ident)*)?) => {
        impl<$($First, $($Rest),*)?> IntoTuple for ($($First, $($Rest),*)?) {
            type Tuple = Self;

            #[inline(always)]
            fn into_tuple(self) -> Self {
                self
            }
        }

        $(tuples!($($Rest)*);)?
    };
}

tuples!(A B C D E F G H I J K L M N O P Q R S T U V W X);
