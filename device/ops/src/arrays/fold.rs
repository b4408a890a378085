//! What a reduction or a scan computes.

use bytemuck::Pod;

/// A way to combine two items into one. Its value is passed to the kernel, so it can have fields. The [module](super) has an example.
///
/// `combine` must be associative, or nearly so as for floats, and need not be commutative. An item can have 64 bytes.
pub trait Operation: Pod + Send {
    /// What is combined.
    type Item: Pod + Send;

    /// The item that changes no other when it is combined with it.
    fn identity(self) -> Self::Item;

    /// The two, combined.
    fn combine(self, earlier: Self::Item, later: Self::Item) -> Self::Item;
}

/// An [`Operation`] that keeps its totals in another type than its items or its results. Every `Operation` is one too.
///
/// ```
/// use bytemuck::{Pod, Zeroable};
/// use tidegate_device::prelude::*;
/// use tidegate_ops_device::arrays::Fold;
///
/// #[derive(Clone, Copy, Pod, Zeroable)]
/// #[repr(C)]
/// pub struct Norm;
///
/// impl Fold for Norm {
///     type Item = bf16;
///     type Total = f32;
///     type Output = f32;
///
///     fn empty(self) -> f32 {
///         0.0
///     }
///
///     fn of(self, item: bf16) -> f32 {
///         item.widen() * item.widen()
///     }
///
///     fn join(self, earlier: f32, later: f32) -> f32 {
///         earlier + later
///     }
///
///     fn output(self, total: f32) -> f32 {
///         total.sqrt()
///     }
/// }
/// ```
pub trait Fold: Pod + Send {
    /// What is read.
    type Item: Pod + Send;
    /// What some items in a row come to.
    type Total: Pod + Send;
    /// What is written.
    type Output: Pod + Send;

    /// The total of no items.
    fn empty(self) -> Self::Total;

    /// The total of one.
    fn of(self, item: Self::Item) -> Self::Total;

    /// The total of two runs of items, one straight after the other.
    fn join(self, earlier: Self::Total, later: Self::Total) -> Self::Total;

    /// What is written for a total.
    fn output(self, total: Self::Total) -> Self::Output;
}

impl<O: Operation> Fold for O {
    type Item = O::Item;
    type Total = O::Item;
    type Output = O::Item;

    #[inline(always)]
    fn empty(self) -> O::Item {
        self.identity()
    }

    #[inline(always)]
    fn of(self, item: O::Item) -> O::Item {
        item
    }

    #[inline(always)]
    fn join(self, earlier: O::Item, later: O::Item) -> O::Item {
        self.combine(earlier, later)
    }

    #[inline(always)]
    fn output(self, total: O::Item) -> O::Item {
        total
    }
}
