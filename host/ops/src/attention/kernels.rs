//! The kernels of attention, and picking one.

use std::any::Any;

use tidegate::{In, InMap, InPagedMap, Kernel, Module, Out, OutMap, Result, bf16, f16};
use tidegate_device::Half;
use tidegate_device::tile::Factor;
use tidegate_ops_device::attention::{Schedule, shared_bytes};
use tidegate_ops_kernels::attention::{paged, plain};

/// A type of queries, keys and values: [`bf16`] or [`f16`](struct@f16).
pub trait AttentionType: Half + Factor {}

impl AttentionType for bf16 {}
impl AttentionType for f16 {}

/// A `Vec` of [`Variant`]s for each type.
pub struct AttentionKernels(Vec<Box<dyn Any + Send + Sync>>);

/// Both kernels, for one set of constants.
#[expect(clippy::type_complexity, reason = "they are the kernels' parameters")]
pub struct Variant<T: AttentionType> {
    pub groups: u32,
    pub keys: u32,
    head: u32,
    pub plain: Kernel<(Schedule, InMap<T>, In<u32>, OutMap<T>, Out<f32>, InMap<T>, InMap<T>, In<u32>)>,
    pub paged: Kernel<(
        Schedule,
        InMap<T>,
        In<u32>,
        OutMap<T>,
        Out<f32>,
        InPagedMap<T>,
        InPagedMap<T>,
        In<u32>,
        usize,
        In<u32>,
    )>,
}

impl<T: AttentionType> Variant<T> {
    pub fn queries(&self) -> usize {
        64 * self.groups as usize
    }

    pub fn shared_bytes(&self) -> usize {
        shared_bytes(self.groups, self.keys, self.head) as usize
    }
}

macro_rules! load {
    ($($half:ty: [$($groups:tt, $queries:tt, $keys:tt, $head:tt;)*])*) => {
        impl AttentionKernels {
            pub fn load(module: &Module) -> Result<Self> {
                Ok(Self(vec![$({
                    let mut variants = Vec::new();
                    $(if module.has_wgmma() || $groups == 1 {
                        variants.push(Variant::<$half> {
                            groups: $groups,
                            keys: $keys,
                            head: $head,
                            plain: module.get(plain::<$half, $groups, $queries, $keys, $head>)?.overlapping(),
                            paged: module.get(paged::<$half, $groups, $queries, $keys, $head>)?.overlapping(),
                        });
                    })*
                    Box::new(variants)
                }),*]))
            }
        }
    };
}
tidegate_ops_kernels::with_attention_instances!(load);

impl AttentionKernels {
    /// Those for heads of this size.
    pub fn for_head<T: AttentionType>(&self, head: usize) -> impl Iterator<Item = &Variant<T>> {
        let variants = self.0.iter().filter_map(|variants| variants.downcast_ref::<Vec<Variant<T>>>());
        variants.flatten().filter(move |variant| variant.head as usize == head)
    }
}
