//! Tensor maps: the parameters that tiles are copied from and to.

use core::marker::PhantomData;
use core::ops::Range;

use super::element::Element;
use crate::backend;
use crate::cell::Cell;
use crate::overlap::Late;
use crate::paged::PageAccess;

/// Where a tile begins in a tensor map. [`pipeline`](crate::pipeline) has an example.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct At {
    /// Which matrix, in a batch of up to two dimensions. With one dimension, the first is 0.
    pub batch: [u32; 2],
    /// The row in that matrix.
    pub row: u32,
    /// The column. For a load, it is at a multiple of 16 bytes.
    pub column: u32,
}

impl At {
    /// In the first matrix, or the only one.
    #[inline(always)]
    pub const fn new(row: u32, column: u32) -> Self {
        Self { batch: [0; 2], row, column }
    }

    /// So many rows further down, and columns further across.
    #[inline(always)]
    #[must_use]
    pub const fn offset(self, rows: u32, columns: u32) -> Self {
        Self { row: self.row.saturating_add(rows), column: self.column.saturating_add(columns), ..self }
    }

    /// With the row for the column.
    #[inline(always)]
    #[must_use]
    pub const fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }
}

/// What the host passes for a tensor map.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawMap {
    /// A `CUtensorMap`, if the geometry `suits_engine` and the code is Hopper's.
    pub descriptor: [u64; 16],
    /// The same for everything else.
    pub geometry: Geometry,
}

/// Where the elements of a tensor map are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Geometry {
    /// That of the first element.
    pub address: u64,
    /// If the first dimension counts pages, the address of a [`PageAccess`] for each, or zero if all may be read.
    pub table: u64,
    /// The batch's two dimensions, the rows and the columns. Each is below 2³¹.
    pub extents: [u32; 4],
    /// In bytes, along the same.
    pub strides: [u64; 4],
    /// The rows of a *box*, which is what the copy engine moves at once. Its columns take 128 bytes.
    pub box_rows: u32,
    /// 1 if there are elements, and each row is dense and begins at a multiple of 16 bytes. A row that is written also ends at one.
    pub suits_engine: u32,
}

impl Geometry {
    /// The rows of a box that is stored: those of one warp.
    pub const STORED_BOX_ROWS: u32 = 16;

    /// The address of an element, and how many its row has from there on, unless it is outside.
    #[inline(always)]
    pub fn locate(&self, At { batch, row, column }: At) -> (u64, u32) {
        let ([outer, inner, rows, columns], strides) = (self.extents, self.strides);
        let along = |index: u32, dimension: usize| u64::from(index).wrapping_mul(strides[dimension]);
        let matrix = self.address.wrapping_add(along(batch[0], 0)).wrapping_add(along(batch[1], 1));
        let is_inside = (batch[0] < outer) & (batch[1] < inner) & (row < rows);
        let address = matrix.wrapping_add(along(column, 3)).wrapping_add(along(row, 2));
        (address, if is_inside { columns.saturating_sub(column) } else { 0 })
    }
}

/// A tensor map, and the rows of it that may be reached.
#[derive(Clone, Copy, Debug)]
pub struct Map {
    /// Its generic address, on a GPU.
    pub descriptor: u64,
    pub geometry: Geometry,
    first_row: u32,
    pub rows: u32,
    pub is_streaming: bool,
}

impl Map {
    /// Whether the copy engine stops at the last row by itself.
    #[inline(always)]
    pub fn ends_at_edge(&self) -> bool {
        self.first_row.wrapping_add(self.rows) == self.geometry.extents[2]
    }

    /// The same place, with its row counted from the edge.
    #[inline(always)]
    pub fn place(&self, at: At) -> At {
        at.offset(self.first_row, 0)
    }
}

macro_rules! maps {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name<'a, T>(pub(crate) Map, PhantomData<&'a [Cell<T>]>);

        impl<T> $name<'_, T> {
            /// # Safety
            /// Both must describe memory that the launch has for as long as the result lives.
            #[doc(hidden)]
            #[inline(always)]
            pub unsafe fn new(descriptor: u64, geometry: Geometry) -> Self {
                Self(Map { descriptor, geometry, first_row: 0, rows: geometry.extents[2], is_streaming: false }, PhantomData)
            }

            /// Fetches the copy engine's description of it ahead of the first copy.
            #[inline(always)]
            pub fn prefetch(&self) {
                if self.0.geometry.suits_engine != 0 {
                    backend::prefetch_map(&self.0);
                }
            }
        }

        impl<T: Copy> Late<$name<'_, T>> {
            /// As for the map itself. It reads no element, so it need not wait.
            #[inline(always)]
            pub fn prefetch(&self) {
                self.open_early().prefetch();
            }
        }
    )*};
}

maps! {
    /// A kernel's parameter: matrices that tiles are loaded from. What lies beyond their edges is loaded as zeros.
    ///
    /// The host passes a `tidegate::Matrix`. [`pipeline`](crate::pipeline) has an example.
    TensorMap;
    /// A kernel's parameter: matrices that tiles are stored to. What lies beyond their edges is not stored.
    ///
    /// The host passes a `tidegate::MatrixMut`. [`pipeline`](crate::pipeline) has an example.
    TensorMapMut;
    /// A kernel's parameter: a paged cache whose pages each hold the same matrices, such as a few tokens of each head.
    ///
    /// The host passes a `tidegate::PagedMatrix`. A load from a page that is not in its set panics.
    ///
    /// ```
    /// use tidegate_device::bf16;
    /// use tidegate_device::pipeline::{Producer, Sender};
    /// use tidegate_device::tile::{At, PagedMap};
    ///
    /// /// Sends one head's keys, for a sequence of `len` tokens that has these `pages`.
    /// fn send(producer: &Producer, to: &mut Sender<bf16, 64, 64>, cache: PagedMap<bf16>, head: u32, pages: &[u32], len: u32) {
    ///     for row in (0..len).step_by(64) {
    ///         to.load(producer, cache.join(pages, len), At { batch: [0, head], row, column: 0 });
    ///     }
    /// }
    /// ```
    PagedMap;
}

macro_rules! matrices {
    ($($name:ident)*) => {$(
        impl<T> $name<'_, T> {
            /// How many rows each matrix has.
            #[inline(always)]
            pub fn rows(&self) -> u32 {
                self.0.rows
            }

            /// How many columns.
            #[inline(always)]
            pub fn columns(&self) -> u32 {
                self.0.geometry.extents[3]
            }

            /// How many matrices there are, along each dimension of the batch.
            #[inline(always)]
            pub fn batch(&self) -> [u32; 2] {
                [self.0.geometry.extents[0], self.0.geometry.extents[1]]
            }

            /// Only these rows of each matrix, such as one sequence of a ragged batch. It panics if they are out of bounds.
            ///
            /// A tile that crosses their end is copied more slowly, by threads.
            #[inline(always)]
            #[must_use]
            #[track_caller]
            pub fn slice_rows(mut self, rows: Range<u32>) -> Self {
                assert!(rows.start <= rows.end && rows.end <= self.0.rows, "the rows are outside the matrix");
                (self.0.first_row, self.0.rows) = (self.0.first_row + rows.start, rows.end - rows.start);
                self
            }
        }
    )*};
}
matrices!(TensorMap TensorMapMut);

impl<T> TensorMap<'_, T> {
    /// If it `is_streaming`, what is loaded will not be loaded again soon, and Hopper's L2 cache is asked to evict it first. A multicast
    /// does not ask.
    #[inline(always)]
    #[must_use]
    pub fn streaming(self, is_streaming: bool) -> Self {
        Self(Map { is_streaming, ..self.0 }, PhantomData)
    }
}

impl<'a, T> PagedMap<'a, T> {
    /// How many rows a page has of each matrix.
    #[inline(always)]
    pub fn page_rows(&self) -> u32 {
        self.0.rows
    }

    /// The first `rows` rows of these pages, one after another. A tile that crosses their end is copied more slowly, by threads.
    #[inline(always)]
    pub fn join(self, pages: &'a [u32], rows: u32) -> PagedRows<'a, T> {
        PagedRows { cache: self, pages, rows }
    }
}

/// One sequence's rows in a paged cache. [`PagedMap`] has an example.
#[derive(Clone, Copy, Debug)]
pub struct PagedRows<'a, T> {
    cache: PagedMap<'a, T>,
    pages: &'a [u32],
    rows: u32,
}

/// What a tile can be loaded from: a [`TensorMap`] or [`PagedRows`].
pub trait Source<T: Element>: sealed::Rows<T> + Copy {}

impl<T: Element, S: sealed::Rows<T> + Copy> Source<T> for S {}

pub(crate) mod sealed {
    use super::{At, Map};

    pub trait Rows<T> {
        fn map(&self) -> &Map;

        /// How many rows there are, and whether the copy engine stops after them by itself.
        fn end(&self) -> (u32, bool);

        /// The same place in the map. It panics unless so many `rows` from there follow one another.
        #[track_caller]
        fn place(&self, at: At, rows: u32) -> At;
    }
}

impl<T> sealed::Rows<T> for TensorMap<'_, T> {
    #[inline(always)]
    fn map(&self) -> &Map {
        &self.0
    }

    #[inline(always)]
    fn end(&self) -> (u32, bool) {
        (self.0.rows, self.0.ends_at_edge())
    }

    #[inline(always)]
    fn place(&self, at: At, _: u32) -> At {
        self.0.place(at)
    }
}

impl<T> sealed::Rows<T> for PagedRows<'_, T> {
    #[inline(always)]
    fn map(&self) -> &Map {
        &self.cache.0
    }

    #[inline(always)]
    fn end(&self) -> (u32, bool) {
        (self.rows, false)
    }

    #[inline(always)]
    fn place(&self, at: At, rows: u32) -> At {
        let Geometry { table, extents: [pages, _, page_rows, _], .. } = self.cache.0.geometry;
        // A division would take the producer longer than all the rest.
        let nth =
            if page_rows.is_power_of_two() { at.row >> page_rows.ilog2() } else { at.row / backend::opaque(page_rows) };
        let (page, row) = (self.pages[nth as usize], at.row - nth * page_rows);
        assert!(row + rows <= page_rows, "a box of a paged cache reaches beyond its page");
        // SAFETY: the launch may read the table, which has a byte for each page.
        let access = || unsafe { *core::ptr::with_exposed_provenance::<u8>(table as usize).add(page as usize) };
        if page >= pages || table != 0 && access() == PageAccess::Unlisted as u8 {
            backend::unlisted_page(page as usize, PageAccess::Read);
        }
        At { batch: [page, at.batch[1]], row, ..at }
    }
}
