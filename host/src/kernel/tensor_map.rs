//! Tensor maps as parameters, and the matrices that are passed for them.
//!
//! An argument becomes a [`Geometry`], which is all that the simulated device and a card before Hopper need. The copy engine's
//! descriptor is made from that last of all, since a capture may still move the memory.

use std::marker::PhantomData;

use bytemuck::Pod;
use tidegate_device::__private::{Geometry, KernelParameter, RawMap, form};
use tidegate_device::tile::{Element, PagedMap, TensorMap, TensorMapMut};

use super::page_set::{PageSet, SetTable};
use super::parameter::sealed::{Passed, Passes};
use super::parameter::{Encode, OnHost, Parameter};
use crate::buffer::{Matrix, MatrixLayout, MatrixMut, Operand, Region};
use crate::driver::{Members, Reach, SimParameter};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::stream::Stream;

macro_rules! map_parameters {
    ($($(#[$doc:meta])* $name:ident: $map:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<T>(PhantomData<T>);

        impl<T: Element> OnHost for form::$name<T> {
            type Parameter = $name<T>;
        }

        impl<T: Element> Passed for $name<T> {
            type Raw = RawMap;
            const SIZES: &[usize] = &[size_of::<RawMap>() - size_of::<Geometry>(), size_of::<Geometry>()];
            const SIMULATED: SimParameter = SimParameter { name: None, element_bytes: size_of::<T>(), reach: Reach::Borrowed };

            fn map_addresses(mut raw: RawMap, map: &dyn Fn(u64) -> u64) -> RawMap {
                (raw.geometry.address, raw.geometry.table) = (map(raw.geometry.address), map(raw.geometry.table));
                raw
            }

            fn encode_maps(raw: &mut RawMap, encode: Encode<'_>) -> Result<()> {
                if raw.geometry.suits_engine != 0 {
                    raw.descriptor = encode(&raw.geometry)?;
                }
                Ok(())
            }
        }

        impl<T: Element> Parameter for $name<T> {
            type Simulated<'a> = $map<'a, T>;

            unsafe fn simulate<'a>(raw: RawMap) -> Self::Simulated<'a> {
                // SAFETY: the caller lends the elements.
                unsafe { $map::<T>::from_raw(raw) }
            }
        }
    )*};
}

map_parameters! {
    /// The parameter for a kernel's `TensorMap<T>`, which is passed a [`Matrix`] that [is aligned](Matrix::is_aligned).
    InMap: TensorMap;
    /// The parameter for a kernel's `TensorMapMut<T>`, which is passed a [`MatrixMut`], or an `Option` of one. `None` has no elements.
    OutMap: TensorMapMut;
    /// The parameter for a kernel's `PagedMap<T>`, which is passed a [`PagedMatrix`].
    InPagedMap: PagedMap;
}

fn describe<T>(address: u64, layout: MatrixLayout, suits_engine: bool) -> RawMap {
    let MatrixLayout { shape, strides, box_rows } = layout;
    // The stride of a single place may be anything, and the driver must still accept it.
    let stride = |nth: usize| {
        if shape[nth] > 1 { strides[nth].wrapping_mul(size_of::<T>()) } else { [16, 16, 16, size_of::<T>()][nth] }
    };
    let geometry = Geometry {
        address,
        table: 0,
        extents: shape.map(|extent| extent as u32),
        strides: std::array::from_fn(|nth| stride(nth) as u64),
        box_rows: box_rows as u32,
        suits_engine: (suits_engine && !shape.contains(&0)).into(),
    };
    RawMap { descriptor: [0; 16], geometry }
}

#[cold]
fn misaligned<T>(address: u64, MatrixLayout { shape, strides, .. }: MatrixLayout) -> Error {
    Error::invalid(format!(
        "tiles are loaded only from rows that are dense and begin at multiples of 16 bytes. This matrix of {shape:?} begins {} bytes \
         past one, and has the strides {strides:?}, in elements of {} byte(s)",
        address % 16,
        size_of::<T>()
    ))
}

impl<T: Element> Passes<InMap<T>> for Matrix<'_, T> {
    fn raw(&self, _: &Stream) -> Result<RawMap> {
        let address = self.region().extent.start.get();
        if self.is_aligned() {
            Ok(describe::<T>(address, self.layout, true))
        } else {
            Err(misaligned::<T>(address, self.layout))
        }
    }

    fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
        std::iter::once(self.region().read())
    }
}

const NO_MATRIX: MatrixLayout = MatrixLayout { shape: [0; 4], strides: [0; 4], box_rows: 0 };

impl<T: Element> Passes<OutMap<T>> for MatrixMut<'_, T> {
    fn raw(&self, _: &Stream) -> Result<RawMap> {
        let layout = MatrixLayout { box_rows: Geometry::STORED_BOX_ROWS as usize, ..self.layout };
        // The copy engine is trusted only to stop at a multiple of 16 bytes.
        let suits_engine = self.is_aligned() && (self.columns() * size_of::<T>()).is_multiple_of(16);
        Ok(describe::<T>(self.region().extent.start.get(), layout, suits_engine))
    }

    fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
        std::iter::once(self.region().write())
    }
}

impl<T: Element> Passes<OutMap<T>> for Option<MatrixMut<'_, T>> {
    fn raw(&self, stream: &Stream) -> Result<RawMap> {
        self.as_ref().map_or(Ok(describe::<T>(0, NO_MATRIX, false)), |matrix| matrix.raw(stream))
    }

    fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
        self.iter().map(|matrix| matrix.region().write())
    }
}

/// The same matrices in each page of a [`PageSet`], such as some tokens' keys for each head. It is the argument for a kernel's
/// `PagedMap`, and a read of the set. A cache that is tracked as a whole needs no set; see [`of_batch`](Self::of_batch).
///
/// ```
/// use tidegate::{PageSet, PagedMatrix, bf16};
///
/// // A page has 16 tokens. It has their keys and then their values, each for 8 heads of 64.
/// const HALF: usize = 16 * 8 * 64;
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let set = PageSet::new(&stream, &stream.alloc::<bf16>(10 * 2 * HALF)?, 2 * HALF)?;
/// let [keys, values] = [0, HALF].map(|start| PagedMatrix::new(&set, start, [8, 16, 64], [64, 8 * 64, 1]));
/// assert_eq!(keys?.shape(), values?.shape());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct PagedMatrix<'a, T> {
    cache: Cache<'a, T>,
    address: u64,
    /// Its first dimension counts the pages.
    layout: MatrixLayout,
}

#[derive(Clone, Copy, Debug)]
enum Cache<'a, T> {
    Set(&'a PageSet<T>),
    Whole(Region<'a>),
}

impl<'a, T: Pod> PagedMatrix<'a, T> {
    /// `shape` is the matrices of a page, their rows and their columns. They begin at the page's element `start`, and have `strides` as a
    /// [`Matrix`] does. They must be [aligned](Matrix::is_aligned) in every page, and have a multiple of 8 rows.
    pub fn new(set: &'a PageSet<T>, start: usize, shape: [usize; 3], strides: [usize; 3]) -> Result<Self> {
        let page_len = set.table.page_bytes / size_of::<T>();
        let (mut layout, _) = MatrixLayout::new(shape, strides, page_len.saturating_sub(start))?;
        (layout.shape[0], layout.strides[0]) = (set.capacity().min(i32::MAX as usize), page_len);
        Self::checked(Cache::Set(set), set.table.base.byte_add(start * size_of::<T>()).get(), layout)
    }

    /// Takes a batch whose first dimension counts the pages. It is a read of them all, and has the same rules.
    pub fn of_batch(pages: Matrix<'a, T>) -> Result<Self> {
        let region = pages.elements().into_region().up_to_date();
        Self::checked(Cache::Whole(region), region.extent.start.get(), pages.layout)
    }

    fn checked(cache: Cache<'a, T>, address: u64, mut layout: MatrixLayout) -> Result<Self> {
        let [_, shape @ ..] = layout.shape;
        if shape.contains(&0) || !shape[1].is_multiple_of(8) {
            return Err(Error::invalid(format!(
                "a page's matrices have elements, in a multiple of 8 rows, and {shape:?} do not"
            )));
        }
        layout.box_rows = 1 << (shape[1] | 64).trailing_zeros();
        if layout.is_aligned::<T>(address) {
            Ok(Self { cache, address, layout })
        } else {
            Err(misaligned::<T>(address, layout))
        }
    }

    fn set(&self) -> Option<&'a SetTable> {
        if let Cache::Set(set) = self.cache { Some(&set.table) } else { None }
    }

    /// The matrices of a page, their rows and their columns.
    pub fn shape(&self) -> [usize; 3] {
        let [_, shape @ ..] = self.layout.shape;
        shape
    }

    /// As [`Matrix::with_box_rows`], and they must also divide a page's. The default is the greatest divisor of 64 that does.
    pub fn with_box_rows(self, rows: usize) -> Result<Self> {
        let (layout, page_rows) = (self.layout.with_box_rows(rows)?, self.layout.shape[2]);
        match page_rows.is_multiple_of(rows) {
            true => Ok(Self { layout, ..self }),
            false => Err(Error::invalid(format!("boxes of {rows} rows do not make a page's {page_rows}"))),
        }
    }
}

impl<T: Element> Passes<InPagedMap<T>> for PagedMatrix<'_, T> {
    fn raw(&self, stream: &Stream) -> Result<RawMap> {
        let mut raw = describe::<T>(self.address, self.layout, true);
        if let Some(SetTable { on_device: table, .. }) = self.set() {
            // Only the table would be opened to another device.
            stream.device().context().check_same(table.device_id())?;
            raw.geometry.table = table.address().get();
        }
        Ok(raw)
    }

    fn operands(&self) -> impl Iterator<Item = Operand<'_>> {
        std::iter::once(match self.cache {
            Cache::Set(set) => Region::of(&set.table.on_device).read(),
            Cache::Whole(region) => region.read(),
        })
    }

    fn cache(&self) -> Option<DeviceAddress> {
        self.set().map(|set| set.base)
    }

    fn members(&self) -> Option<Members> {
        self.set().map(|set| set.on_host.clone() as _)
    }
}
