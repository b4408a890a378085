//! Tuples of parameters, and the tuples of arguments that suit them.
#![allow(unused_variables, unused_mut, clippy::unused_unit, reason = "the empty tuple is one of these")]

use tidegate_device::__private::{IntoTuple, KernelParameter, Layout};

use super::parameter::{Argument, Encode, OnHost, Parameter, Pointers};
use crate::buffer::{EarlyReads, Operand, Operands};
use crate::driver::{SimOperand, SimParameter};
use crate::error::Result;
use crate::stream::Stream;

/// A kernel's parameters: a tuple of up to 24 [`Parameter`]s, such as `(In<f32>, Out<f32>, f32)`.
pub trait Signature: sealed::Passed + 'static {
    /// What a simulated body gets: the tuple of what it gets for each parameter.
    type Simulated<'a>;

    /// # Safety
    /// As for each parameter.
    #[doc(hidden)]
    unsafe fn simulate<'a>(raw: Self::Raw) -> Self::Simulated<'a>;
}

/// An [`Argument`] for each parameter of `S`: in a tuple, or by name in a `#[kernel]`'s `Args`.
/// [`KernelOf`](crate::KernelOf) has an example of those.
#[diagnostic::on_unimplemented(
    label = "the kernel takes `{S}`",
    note = "pass a tuple with an argument for each parameter, such as `(&mut x,)`, or the kernel's `Args {{ .. }}`"
)]
pub trait Arguments<S: Signature>: IntoTuple<Tuple: sealed::Passes<S>> {}

impl<S: Signature, A: IntoTuple<Tuple: sealed::Passes<S>>> Arguments<S> for A {}

/// The tuple of the types that a `#[kernel]` takes. Each is a [`KernelParameter`] of its class in `Classes`.
pub trait KernelParameters<Classes> {
    type Signature: Signature;
    type Within<'a>;

    const LAYOUTS: &[Layout];

    /// Fails with the position of the first that cannot be made valid.
    fn make_valid(raw: &mut Raw<Self::Signature>) -> Result<(), usize>;

    /// # Safety
    /// As for each.
    unsafe fn from_raw<'a>(raw: &Raw<Self::Signature>) -> Self::Within<'a>;
}

type Raw<S> = <S as sealed::Passed>::Raw;

/// The traits of `parameter::sealed`, for a whole tuple.
pub(super) mod sealed {
    use super::{EarlyReads, Encode, Operands, Pointers, Result, Signature, SimOperand, SimParameter, Stream};

    pub trait Passed {
        type Raw: Copy + Send + 'static;

        fn sizes() -> Vec<usize>;

        fn sim_parameters() -> Vec<SimParameter>;

        fn point_at(raw: &Self::Raw, pointers: &mut Pointers);

        fn map_addresses(raw: Self::Raw, map: &dyn Fn(u64) -> u64) -> Self::Raw;

        fn set_bytes(raw: &mut Self::Raw, position: usize, bytes: usize);

        fn encode_maps(raw: &mut Self::Raw, encode: Encode<'_>) -> Result<()>;
    }

    pub trait Passes<S: Signature>: Operands<S> {
        fn raw(&self, stream: &Stream) -> Result<S::Raw>;

        fn describe(&self) -> Vec<SimOperand>;

        /// The operands of the parameters that are not late.
        fn early(&self, layouts: &[super::Layout]) -> EarlyReads<'_>;
    }
}

/// Implements the traits for the tuple of the names before the semicolon, and then for each longer one.
macro_rules! tuples {
    ($($P:ident $A:ident $i:tt)*;) => {
        impl<$($P: Parameter),*> sealed::Passed for ($($P,)*) {
            type Raw = ($($P::Raw,)*);

            fn sizes() -> Vec<usize> {
                <[&[usize]]>::concat(&[$($P::SIZES),*])
            }

            fn sim_parameters() -> Vec<SimParameter> {
                vec![$($P::SIMULATED),*]
            }

            fn map_addresses(raw: Self::Raw, map: &dyn Fn(u64) -> u64) -> Self::Raw {
                ($($P::map_addresses(raw.$i, map),)*)
            }

            fn set_bytes(raw: &mut Self::Raw, position: usize, bytes: usize) {
                $(if position == $i {
                    $P::set_bytes(&mut raw.$i, bytes);
                })*
            }

            #[inline(always)]
            fn encode_maps(raw: &mut Self::Raw, encode: Encode<'_>) -> Result<()> {
                $($P::encode_maps(&mut raw.$i, encode)?;)*
                Ok(())
            }

            #[inline(always)]
            fn point_at(raw: &Self::Raw, pointers: &mut Pointers) {
                $($P::point_at(&raw.$i, pointers);)*
            }
        }

        impl<$($P: Parameter),*> Signature for ($($P,)*) {
            type Simulated<'a> = ($($P::Simulated<'a>,)*);

            unsafe fn simulate<'a>(raw: Self::Raw) -> Self::Simulated<'a> {
                // SAFETY: the contract is the same.
                ($(unsafe { $P::simulate(raw.$i) },)*)
            }
        }

        impl<$($P: Parameter, $A: Argument<$P>),*> sealed::Passes<($($P,)*)> for ($($A,)*) {
            #[inline]
            fn raw(&self, stream: &Stream) -> Result<($($P::Raw,)*)> {
                Ok(($(self.$i.raw(stream)?,)*))
            }

            fn describe(&self) -> Vec<SimOperand> {
                let mut all = Vec::new();
                $(all.extend(self.$i.operands().map(|Operand { region, access }| {
                    SimOperand { extent: region.extent, access, position: $i, cache: self.$i.cache(), members: self.$i.members() }
                }));)*
                all
            }

            fn early(&self, layouts: &[Layout]) -> EarlyReads<'_> {
                let mut early = EarlyReads::new();
                $(if !layouts[$i].is_late {
                    early.extend(self.$i.operands());
                })*
                early
            }
        }

        impl<$($P, $A: KernelParameter<$P, Form: OnHost>),*> KernelParameters<($($P,)*)> for ($($A,)*) {
            type Signature = ($(<$A::Form as OnHost>::Parameter,)*);
            type Within<'a> = ($($A::Within<'a>,)*);
            const LAYOUTS: &[Layout] = &[$($A::LAYOUT),*];

            fn make_valid(raw: &mut Raw<Self::Signature>) -> Result<(), usize> {
                $($A::make_valid(&mut raw.$i).then_some(()).ok_or::<usize>($i)?;)*
                Ok(())
            }

            #[inline(always)]
            unsafe fn from_raw<'a>(raw: &Raw<Self::Signature>) -> Self::Within<'a> {
                // SAFETY: the contract is the same.
                ($(unsafe { $A::from_raw(raw.$i) },)*)
            }
        }

        impl<$($P: Parameter, $A: Argument<$P>),*> Operands<($($P,)*)> for ($($A,)*) {
            #[inline(always)]
            fn try_each<'a, E>(&'a self, mut visit: impl FnMut(Operand<'a>) -> Result<(), E>) -> Result<(), E> {
                $(for operand in self.$i.operands() {
                    visit(operand)?;
                })*
                Ok(())
            }
        }
    };
    ($($P:ident $A:ident $i:tt)*; $NextP:ident $NextA:ident $next:tt $($rest:tt)*) => {
        tuples!($($P $A $i)*;);
        tuples!($($P $A $i)* $NextP $NextA $next; $($rest)*);
    };
}

tuples!(;
    P0 A0 0 P1 A1 1 P2 A2 2 P3 A3 3 P4 A4 4 P5 A5 5 P6 A6 6 P7 A7 7 P8 A8 8 P9 A9 9 P10 A10 10 P11 A11 11
    P12 A12 12 P13 A13 13 P14 A14 14 P15 A15 15 P16 A16 16 P17 A17 17 P18 A18 18 P19 A19 19
    P20 A20 20 P21 A21 21 P22 A22 22 P23 A23 23
);
