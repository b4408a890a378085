//! What `#[kernel]` turns a function into on the host.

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
    /// The name of each parameter.
    pub parameters: &'static [&'static str],
    /// Its launch bound.
    pub max_threads: Option<u32>,
    /// The stack that it asks for, or zero.
    pub stack_bytes: usize,
    /// Its module, and a hash of its text.
    pub function: &'static str,
    /// The sources that it was compiled from.
    pub stamp: &'static str,
    /// The features that were on.
    pub features: &'static [&'static str],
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
