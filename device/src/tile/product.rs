//! Products of tiles: by `wgmma`, which runs while its group goes on, or before Hopper by `ldmatrix` and `mma`.

use core::fmt;

use bytemuck::cast;
use half::{bf16, f16};

use super::element::Factor;
use super::registers::Tile;
use super::shared::SharedTile;
use crate::backend;
use crate::operations::{Descriptor, Format, Left, Need};

/// A product that has its operands, and has not begun. [`pipeline`](crate::pipeline) has an example.
///
/// It has 16, 32, 64, 96, 128, 192 or 256 columns. Each term is exact. Terms are summed as `f32`, in an order and with a rounding that
/// differ between devices. With fp8, a GPU keeps only about 14 bits of the sums, so add up short products in a [`Tile`] of your own.
#[derive(Debug)]
#[must_use = "a product does nothing until it is started"]
pub struct Product<O, const ROWS: u32, const COLUMNS: u32>(O);

/// A running product. It holds its sums and its operands, so nothing can touch either until it has been waited for. Dropping it waits too.
///
/// At least `LATER` products were started after it. [`pipeline`](crate::pipeline) has an example.
#[must_use]
pub struct InFlight<O, const ROWS: u32, const COLUMNS: u32, const LATER: u32 = 0> {
    sums: Tile<f32, ROWS, COLUMNS>,
    operands: InUse<O>,
}

/// Operands that the tensor cores may be reading.
struct InUse<O>(Option<O>);

impl<O> InUse<O> {
    /// For a product that has ended.
    #[inline(always)]
    fn free(mut self) {
        self.0 = None;
    }
}

impl<O> Drop for InUse<O> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.is_some() && backend::has_wgmma() {
            backend::wait_products::<0>();
        }
    }
}

/// The two tiles of a [`Product`].
pub trait Operands<const ROWS: u32, const COLUMNS: u32>: sealed::Multiplied<ROWS, COLUMNS> {}

impl<O: sealed::Multiplied<ROWS, COLUMNS>, const ROWS: u32, const COLUMNS: u32> Operands<ROWS, COLUMNS> for O {}

mod sealed {
    use super::{SharedTile, Tile};
    use crate::operations::Descriptor;

    pub trait Multiplied<const ROWS: u32, const COLUMNS: u32> {
        /// Starts the product on `sums`, or unless it `adds`, in their place.
        ///
        /// # Safety
        /// The sums and the operands must be left alone until it has been waited for.
        #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
        unsafe fn start(&self, sums: &mut Tile<f32, ROWS, COLUMNS>, adds: bool);
    }

    pub trait LeftOperand<T, const ROWS: u32, const DEPTH: u32> {
        const IS_TRANSPOSED: bool;

        /// Keeps the compiler from computing it later than here.
        fn pin(&self) {}

        /// One `wgmma`, of the `slab`th 64 rows from the column `depth` on.
        ///
        /// # Safety
        /// As for the back end's.
        #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
        unsafe fn wgmma<const COLUMNS: u32, const RIGHT_BY_ROWS: bool>(
            &self,
            place: (u32, u32),
            right: Descriptor,
            sums: *mut f32,
            adds: bool,
        );

        /// This warp's rows of the same, for `mma`.
        #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
        fn fragment(&self, slab: u32, depth: u32) -> [u32; 4];
    }

    /// Names the depth, which a tuple would leave open.
    #[derive(Debug)]
    pub struct Pair<'a, A, T, const DEPTH: u32, const COLUMNS: u32, const IS_TRANSPOSED: bool>(
        pub A,
        pub SharedTile<'a, T, DEPTH, COLUMNS, IS_TRANSPOSED>,
    );
}
use sealed::{LeftOperand, Multiplied, Pair};

impl<T: Factor, const ROWS: u32, const DEPTH: u32, const IS_TRANSPOSED: bool>
    SharedTile<'_, T, ROWS, DEPTH, IS_TRANSPOSED>
{
    /// The product of this tile and `right`. With fp8, only `right` is [transposed](SharedTile::transposed), and it must be.
    #[inline(always)]
    pub fn times<const COLUMNS: u32, const IS: bool>(
        self,
        right: SharedTile<'_, T, DEPTH, COLUMNS, IS>,
    ) -> Product<impl Operands<ROWS, COLUMNS>, ROWS, COLUMNS> {
        Product(Pair(self, right))
    }
}

impl<T: Factor, const ROWS: u32, const DEPTH: u32> Tile<T, ROWS, DEPTH> {
    /// The product of this tile and `right`, for 16-bit numbers.
    #[inline(always)]
    pub fn times<const COLUMNS: u32, const IS: bool>(
        self,
        right: SharedTile<'_, T, DEPTH, COLUMNS, IS>,
    ) -> Product<impl Operands<ROWS, COLUMNS>, ROWS, COLUMNS> {
        const { assert!(size_of::<T>() == 2, "fp8 is multiplied only from shared memory") };
        Product(Pair(self, right))
    }
}

impl<O: Operands<ROWS, COLUMNS>, const ROWS: u32, const COLUMNS: u32> Product<O, ROWS, COLUMNS> {
    /// Starts it.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn start(self) -> InFlight<O, ROWS, COLUMNS> {
        self.begin(Tile::zeros(), false)
    }

    /// Starts adding it to `sums`.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn start_on(self, sums: Tile<f32, ROWS, COLUMNS>) -> InFlight<O, ROWS, COLUMNS> {
        self.begin(sums.pinned(), true)
    }

    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    fn begin(self, mut sums: Tile<f32, ROWS, COLUMNS>, adds: bool) -> InFlight<O, ROWS, COLUMNS> {
        // SAFETY: the result holds both until it has waited.
        unsafe { self.0.start(&mut sums, adds) };
        // An `mma` has ended by now.
        InFlight { sums, operands: InUse(backend::has_wgmma().then_some(self.0)) }
    }
}

impl<O: Operands<ROWS, COLUMNS>, const ROWS: u32, const COLUMNS: u32> InFlight<O, ROWS, COLUMNS> {
    /// Starts adding `next` to the same sums. Then it waits for this product, and frees its operands. So the tensor cores
    /// always have work, and a ring needs two stages at least.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn plus<N: Operands<ROWS, COLUMNS>>(self, next: Product<N, ROWS, COLUMNS>) -> InFlight<N, ROWS, COLUMNS> {
        let running = next.begin(self.sums, true);
        if backend::has_wgmma() {
            backend::wait_products::<1>();
        }
        self.operands.free();
        running
    }

    /// Starts adding `next` to other sums. This product can then be waited for while that one runs.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn then<N: Operands<R, C>, const R: u32, const C: u32>(
        self,
        next: Product<N, R, C>,
        sums: Tile<f32, R, C>,
    ) -> (InFlight<O, ROWS, COLUMNS, 1>, InFlight<N, R, C>) {
        (InFlight { sums: self.sums, operands: self.operands }, next.start_on(sums))
    }
}

impl<O, const ROWS: u32, const COLUMNS: u32, const LATER: u32> InFlight<O, ROWS, COLUMNS, LATER> {
    /// Waits for the sums, and frees the operands.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
    pub fn wait(self) -> Tile<f32, ROWS, COLUMNS> {
        if backend::has_wgmma() {
            backend::wait_products::<LATER>();
        }
        let sums = self.sums.pinned();
        self.operands.free();
        sums
    }
}

impl<O, const ROWS: u32, const COLUMNS: u32, const LATER: u32> fmt::Debug for InFlight<O, ROWS, COLUMNS, LATER> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").finish_non_exhaustive()
    }
}

impl<const ROWS: u32, const COLUMNS: u32> Tile<f32, ROWS, COLUMNS> {
    /// The same tile, which LLVM must compute before this, and use only after it. LLVM takes `wgmma` for synchronous, and would
    /// otherwise move arithmetic into the time when that runs. Products pin their own sums.
    #[inline(always)]
    pub fn pinned(mut self) -> Self {
        self.0[..Self::PAIRS].iter_mut().for_each(backend::pin_sums);
        self
    }
}

impl<A, T, const ROWS: u32, const DEPTH: u32, const COLUMNS: u32, const IS_TRANSPOSED: bool> Multiplied<ROWS, COLUMNS>
    for Pair<'_, A, T, DEPTH, COLUMNS, IS_TRANSPOSED>
where
    A: LeftOperand<T, ROWS, DEPTH>,
    T: Factor,
{
    #[inline(always)]
    unsafe fn start(&self, sums: &mut Tile<f32, ROWS, COLUMNS>, adds: bool) {
        const {
            assert!(matches!(COLUMNS, 16 | 32 | 64 | 96 | 128 | 192 | 256), "a product cannot have so many columns");
            assert!(DEPTH.is_multiple_of(T::FORMAT.depth()), "a product's depth is a multiple of 32 bytes");
            assert!(
                !T::FORMAT.is_fp8() || !A::IS_TRANSPOSED && IS_TRANSPOSED,
                "fp8 is multiplied only as A by B transposed"
            );
        }
        backend::require(if T::FORMAT.is_fp8() { Need::Fp8 } else { Need::Tiles });
        let Self(left, right) = self;
        if !backend::has_wgmma() {
            return multiply_by_warps(left, right, sums);
        }

        left.pin();
        backend::begin_products();
        for index in 0..DEPTH / T::FORMAT.depth() * (ROWS / 64) {
            let place @ (slab, depth) = (index % (ROWS / 64), index / (ROWS / 64) * T::FORMAT.depth());
            let (right, adds) = (right.descriptor(depth, 0), adds || depth > 0);
            // SAFETY: a thread has half of `COLUMNS` sums in each slab, the descriptors are within their tiles, and the caller
            // keeps all of those.
            unsafe {
                let sums = sums.0.as_mut_ptr().cast::<f32>().add((slab * COLUMNS / 2) as usize);
                match IS_TRANSPOSED {
                    true => left.wgmma::<COLUMNS, false>(place, right, sums, adds),
                    false => left.wgmma::<COLUMNS, true>(place, right, sums, adds),
                }
            }
        }
        backend::commit_products();
    }
}

/// Each warp loads all of `right`, so a tall product is quicker than a wide one.
#[inline(always)]
#[cfg_attr(not(target_arch = "nvptx64"), track_caller)]
fn multiply_by_warps<T: Factor, const ROWS: u32, const DEPTH: u32, const COLUMNS: u32, const IS_TRANSPOSED: bool>(
    left: &impl LeftOperand<T, ROWS, DEPTH>,
    right: &SharedTile<'_, T, DEPTH, COLUMNS, IS_TRANSPOSED>,
    sums: &mut Tile<f32, ROWS, COLUMNS>,
) {
    for depth in (0..DEPTH / 16).map(|step| 16 * step) {
        let mut slabs = [[0; 4]; 4];
        for slab in 0..ROWS / 64 {
            slabs[slab as usize] = left.fragment(slab, depth);
        }
        for column in (0..COLUMNS / 16).map(|step| 16 * step) {
            let halves: [[u32; 2]; 2] = cast(right.fragment(depth, column, true));
            for (slab, half) in (0..ROWS as usize / 32).map(|index| (index / 2, index % 2)) {
                let index = Tile::<f32, ROWS, COLUMNS>::index(2 * slab, column + 8 * half as u32);
                let (a, b, [[c0, c1], [c2, c3]]) = (slabs[slab], halves[half], [sums.0[index], sums.0[index + 1]]);
                let [d0, d1, d2, d3] = match T::FORMAT {
                    Format::F16 => backend::mma::<f16>(cast(a), cast(b), [c0, c1, c2, c3]),
                    _ => backend::mma::<bf16>(cast(a), cast(b), [c0, c1, c2, c3]),
                };
                (sums.0[index], sums.0[index + 1]) = ([d0, d1], [d2, d3]);
            }
        }
    }
}

impl<T: Factor, const ROWS: u32, const DEPTH: u32, const IS_TRANSPOSED: bool> LeftOperand<T, ROWS, DEPTH>
    for SharedTile<'_, T, ROWS, DEPTH, IS_TRANSPOSED>
{
    const IS_TRANSPOSED: bool = IS_TRANSPOSED;

    #[inline(always)]
    unsafe fn wgmma<const COLUMNS: u32, const RIGHT_BY_ROWS: bool>(
        &self,
        (slab, depth): (u32, u32),
        right: Descriptor,
        sums: *mut f32,
        adds: bool,
    ) {
        let left = Left::Shared(self.descriptor(64 * slab, depth));
        // SAFETY: the contract is the same.
        unsafe { backend::wgmma::<COLUMNS, IS_TRANSPOSED, RIGHT_BY_ROWS>(T::FORMAT, left, right, sums, adds) }
    }

    #[inline(always)]
    fn fragment(&self, slab: u32, depth: u32) -> [u32; 4] {
        self.own_fragment(slab, depth)
    }
}

impl<T: Factor, const ROWS: u32, const DEPTH: u32> LeftOperand<T, ROWS, DEPTH> for Tile<T, ROWS, DEPTH> {
    const IS_TRANSPOSED: bool = false;

    #[inline(always)]
    fn pin(&self) {
        self.0[..Self::PAIRS].iter().for_each(|&pair| backend::pin_operand(cast(pair)));
    }

    #[inline(always)]
    unsafe fn wgmma<const COLUMNS: u32, const RIGHT_BY_ROWS: bool>(
        &self,
        (slab, depth): (u32, u32),
        right: Descriptor,
        sums: *mut f32,
        adds: bool,
    ) {
        let left = Left::Registers(self.fragment(slab, depth));
        // SAFETY: the contract is the same.
        unsafe { backend::wgmma::<COLUMNS, false, RIGHT_BY_ROWS>(T::FORMAT, left, right, sums, adds) }
    }

    #[inline(always)]
    fn fragment(&self, slab: u32, depth: u32) -> [u32; 4] {
        let first = Self::index(2 * slab as usize, depth);
        [cast(self.0[first]), cast(self.0[first + 1]), cast(self.0[first + 2]), cast(self.0[first + 3])]
    }
}
