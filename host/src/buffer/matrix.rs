//! Borrowed elements, seen as a matrix or a batch of them.

use std::fmt;

use bytemuck::Pod;

use super::Region;
use super::view::{Readable, View, ViewMut, Writable};
use crate::error::{Error, Result};

/// Elements that are borrowed for reading, as a matrix, or as a batch of them with up to two dimensions. It is the argument for a
/// kernel's `TensorMap`, and an input of `tidegate-ops`.
///
/// ```
/// use tidegate::Matrix;
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let numbers = stream.alloc::<f32>(6 * 4 * 64)?;
/// assert_eq!(numbers.matrix(24, 64)?.transposed().shape(), [1, 1, 64, 24]);
///
/// // Each of 6 tokens has 4 heads. This is a matrix of tokens for each head.
/// let heads = Matrix::strided(&numbers, [4, 6, 64], [64, 256, 1])?;
/// assert_eq!((heads.shape(), heads.rows()), ([1, 4, 6, 64], 6));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    elements: View<'a, T>,
    pub(crate) layout: Layout,
}

/// As [`Matrix`], borrowed for writing. It is the argument for a kernel's `TensorMapMut`.
///
/// ```
/// use tidegate::MatrixMut;
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let mut numbers = stream.alloc::<f32>(8 * 100)?;
/// assert_eq!(numbers.matrix_mut(8, 100)?.columns(), 100);
/// assert!(MatrixMut::strided(&mut numbers, [8, 100], [50, 1]).is_err()); // its rows would overlap
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct MatrixMut<'a, T> {
    elements: ViewMut<'a, T>,
    pub(crate) layout: Layout,
}

/// Each array has the batch's two dimensions, the rows and the columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub shape: [usize; 4],
    /// In elements.
    pub strides: [usize; 4],
    pub box_rows: usize,
}

impl Layout {
    /// Returns it, and how many elements it spans, which are to be among `len`.
    pub fn new<const N: usize>(shape: [usize; N], strides: [usize; N], len: usize) -> Result<(Self, usize)> {
        const { assert!(matches!(N, 2..=4), "a matrix has rows, columns, and up to two dimensions of a batch") };
        if shape.iter().any(|&extent| extent > i32::MAX as usize) {
            return Err(Error::invalid(format!("each dimension of a matrix is below 2^31, and {shape:?} is not")));
        }
        let add = |span: usize, (extent, stride): (usize, usize)| span.checked_add((extent - 1).checked_mul(stride)?);
        let span = if shape.contains(&0) { Some(0) } else { shape.into_iter().zip(strides).try_fold(1, add) };
        let span = span.filter(|&span| span <= len).ok_or_else(|| {
            Error::invalid(format!(
                "a matrix of {shape:?}, with the strides {strides:?}, reaches beyond its {len} elements"
            ))
        })?;
        let mut layout = Self { shape: [1; 4], strides: [0; 4], box_rows: 64 };
        layout.shape[4 - N..].copy_from_slice(&shape);
        layout.strides[4 - N..].copy_from_slice(&strides);
        Ok((layout, span))
    }

    pub fn dense(rows: usize, columns: usize, len: usize) -> Result<[[usize; 2]; 2]> {
        match rows.checked_mul(columns) == Some(len) {
            true => Ok([[rows, columns], [columns, 1]]),
            false => Err(Error::invalid(format!("{len} elements are not a matrix of {rows} by {columns}"))),
        }
    }

    fn permuted(self, order: [usize; 4]) -> Result<Self> {
        if !(0..4).all(|dimension| order.contains(&dimension)) {
            return Err(Error::invalid(format!("{order:?} is no order of the dimensions 0 to 3")));
        }
        Ok(Self { shape: order.map(|from| self.shape[from]), strides: order.map(|from| self.strides[from]), ..self })
    }

    pub fn with_box_rows(self, box_rows: usize) -> Result<Self> {
        match (8..=256).contains(&box_rows) && box_rows.is_multiple_of(8) {
            true => Ok(Self { box_rows, ..self }),
            false => Err(Error::invalid(format!("a box has a multiple of 8 rows up to 256, not {box_rows}"))),
        }
    }

    /// Whether each dimension steps over all of those with shorter strides.
    fn is_disjoint(self) -> bool {
        let mut dimensions: [_; 4] = std::array::from_fn(|nth| (self.strides[nth], self.shape[nth]));
        dimensions.sort_unstable();
        let step = |span, (stride, extent): (usize, usize)| {
            (extent == 1 || stride >= span).then(|| span + (extent - 1) * stride)
        };
        self.shape.contains(&0) || dimensions.into_iter().try_fold(1, step).is_some()
    }

    /// Whether each row is dense, and begins at a multiple of 16 bytes if the first element is at `address`.
    pub fn is_aligned<T>(self, address: u64) -> bool {
        let keeps_it_so =
            |nth: usize| self.shape[nth] == 1 || self.strides[nth].is_multiple_of(16 / size_of::<T>().clamp(1, 16));
        self.shape.contains(&0)
            || address.is_multiple_of(16) && (0..3).all(keeps_it_so) && (self.shape[3] == 1 || self.strides[3] == 1)
    }
}

/// The methods that both kinds have.
macro_rules! matrix_methods {
    () => {
        /// The batch's two dimensions, the rows and the columns. Dimensions that were not given are 1.
        pub fn shape(&self) -> [usize; 4] {
            self.layout.shape
        }

        /// How many elements lie from one place to the next, along each dimension of its [`shape`](Self::shape).
        pub fn strides(&self) -> [usize; 4] {
            self.layout.strides
        }

        /// How many rows each matrix has.
        pub fn rows(&self) -> usize {
            self.layout.shape[2]
        }

        /// How many columns.
        pub fn columns(&self) -> usize {
            self.layout.shape[3]
        }

        /// The same elements, with the dimensions of its [`shape`](Self::shape) in this order.
        pub fn permuted(self, order: [usize; 4]) -> Result<Self> {
            Ok(Self { layout: self.layout.permuted(order)?, ..self })
        }

        /// The same elements, with rows for columns.
        #[must_use]
        pub fn transposed(mut self) -> Self {
            self.layout.shape.swap(2, 3);
            self.layout.strides.swap(2, 3);
            self
        }

        /// Whether each row is dense, and begins at a multiple of 16 bytes. Tiles are loaded only from such a matrix. They are stored to
        /// any, but quickly only if its rows also end so.
        pub fn is_aligned(&self) -> bool {
            self.layout.is_aligned::<T>(self.region().extent.start.get())
        }

        pub(crate) fn region(&self) -> Region<'_> {
            Region::of(&self.elements)
        }

        fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            let Layout { shape, strides, .. } = self.layout;
            f.debug_struct(name)
                .field("elements", &self.elements)
                .field("shape", &shape)
                .field("strides", &strides)
                .finish()
        }
    };
}

impl<'a, T: Pod> Matrix<'a, T> {
    /// The matrices of this `shape`, which ends with the rows and the columns. They begin at the first of `elements`, and `strides`
    /// says how many lie from one place to the next along each dimension.
    pub fn strided<const N: usize>(
        elements: &'a impl Readable<T>,
        shape: [usize; N],
        strides: [usize; N],
    ) -> Result<Self> {
        let (layout, span) = Layout::new(shape, strides, elements.len())?;
        Ok(Self { elements: elements.view(..span)?, layout })
    }

    matrix_methods!();

    /// Has the copy engine load so many rows at once, where the default is 64. That must divide the rows of the kernel's tiles, and is
    /// quickest if it is all of them.
    pub fn with_box_rows(self, rows: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.with_box_rows(rows)?, ..self })
    }

    /// All from its first element to its last.
    pub fn elements(&self) -> View<'a, T> {
        self.elements
    }

    /// The same elements in another shape, as [`strided`](Self::strided) would give it.
    pub fn restrided<const N: usize>(self, shape: [usize; N], strides: [usize; N]) -> Result<Self> {
        Ok(Self { layout: Layout::new(shape, strides, self.elements.len())?.0, ..self })
    }
}

impl<'a, T: Pod> MatrixMut<'a, T> {
    /// As [`Matrix::strided`]. It fails unless each dimension steps over all of those with shorter strides, so no element is in two places.
    pub fn strided<const N: usize>(
        elements: &'a mut impl Writable<T>,
        shape: [usize; N],
        strides: [usize; N],
    ) -> Result<Self> {
        let (layout, span) = Layout::new(shape, strides, elements.len())?;
        Self::checked(elements.view_mut(..span)?, layout)
    }

    fn checked(elements: ViewMut<'a, T>, layout: Layout) -> Result<Self> {
        let Layout { shape, strides, .. } = layout;
        match layout.is_disjoint() {
            true => Ok(Self { elements, layout }),
            false => Err(Error::invalid(format!(
                "a matrix of {shape:?} overlaps itself with the strides {strides:?}, so it cannot be written"
            ))),
        }
    }

    matrix_methods!();

    /// The same elements in another shape, as [`strided`](Self::strided) would give it.
    pub fn restrided<const N: usize>(self, shape: [usize; N], strides: [usize; N]) -> Result<Self> {
        let (layout, _) = Layout::new(shape, strides, self.elements.len())?;
        Self::checked(self.elements, layout)
    }

    /// Lends it for one launch.
    pub fn reborrow(&mut self) -> MatrixMut<'_, T> {
        MatrixMut { elements: ViewMut::new(Region::of(&self.elements)), layout: self.layout }
    }
}

impl<T: Pod> fmt::Debug for Matrix<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("Matrix", f)
    }
}

impl<T: Pod> fmt::Debug for MatrixMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("MatrixMut", f)
    }
}
