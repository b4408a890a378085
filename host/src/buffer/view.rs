//! What operations take: anything readable or writable, and views of ranges of those.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use self::sealed::{Reads, Writes};
use super::region::Region;
use super::{MatrixLayout, MatrixMut};
use crate::error::{Error, Result};

/// Memory that GPU work can read: a buffer of any kind, a part, a view or a shared slice. Generic code can call
/// `view(range)` on it, as on a [`Buffer`](crate::Buffer).
///
/// ```
/// use tidegate::{Readable, Result, Stream};
///
/// fn first(stream: &Stream, numbers: &impl Readable<u32>) -> Result<u32> {
///     Ok(stream.download(numbers)?[0])
/// }
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let numbers = stream.upload(&[4, 5, 6])?;
/// assert_eq!(first(&stream, &numbers)? + first(&stream, &numbers.view(1..)?)?, 9);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub trait Readable<T>: sealed::Reads<T> {
    /// How many elements there are.
    #[inline]
    fn len(&self) -> usize {
        self.region().extent.bytes / size_of::<T>()
    }

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Memory that GPU work can write, given `&mut` to it: a buffer of any kind, a part or a mutable view. Generic code
/// can call `view_mut(range)` on it.
pub trait Writable<T>: Readable<T> + sealed::Writes<T> {}

impl<T, R: sealed::Reads<T>> Readable<T> for R {}
impl<T, W: sealed::Writes<T>> Writable<T> for W {}

/// These name the element type, or another crate could implement the traits above for its own.
///
/// Generic code finds `view` here through its bounds. A trait that users import must not have it: on a `&mut Buffer` it would
/// win over the buffer's own method, and borrow the reference.
pub(crate) mod sealed {
    use super::{Pod, RangeBounds, Region, Result, View, ViewMut};

    pub trait Reads<T> {
        /// Whether it is all of a [`GrowableBuffer`](crate::GrowableBuffer), whatever length that comes to have.
        const IS_GROWABLE: bool = false;

        fn region(&self) -> Region<'_>;

        /// Borrows some elements for reading. They are tracked together with the rest.
        fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>>
        where
            Self: Sized,
            T: Pod,
        {
            Region::of(self).slice::<T>(range).map(View::new)
        }
    }

    pub trait Writes<T>: Reads<T> {
        /// Borrows some elements for writing. They are tracked together with the rest.
        fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>>
        where
            Self: Sized,
            T: Pod,
        {
            Region::of(self).slice::<T>(range).map(ViewMut::new)
        }
    }

    impl<T, R: Reads<T>> Reads<T> for &R {
        const IS_GROWABLE: bool = R::IS_GROWABLE;

        #[inline]
        fn region(&self) -> Region<'_> {
            R::region(self)
        }
    }

    impl<T, R: Reads<T>> Reads<T> for &mut R {
        const IS_GROWABLE: bool = R::IS_GROWABLE;

        #[inline]
        fn region(&self) -> Region<'_> {
            R::region(self)
        }
    }

    impl<T, W: Writes<T>> Writes<T> for &mut W {}
}

impl<'a> Region<'a> {
    #[inline(always)]
    pub(crate) fn of<T>(memory: &'a impl Readable<T>) -> Self {
        memory.region().up_to_date()
    }

    /// As `of`, for an argument that has a length.
    #[inline(always)]
    pub(crate) fn with_length_of<T, R: Readable<T>>(memory: &'a R) -> Self {
        Self { follows_length: R::IS_GROWABLE, ..Self::of(memory) }
    }
}

/// The methods that everything readable has, without importing a trait.
macro_rules! readable_methods {
    () => {
        /// How many elements there are.
        pub fn len(&self) -> usize {
            $crate::buffer::Readable::len(self)
        }

        /// Whether there are none.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// Where kernels find the first element. Work that uses it directly is not tracked.
        #[inline(always)]
        pub fn address(&self) -> $crate::DeviceAddress {
            $crate::buffer::Region::of(self).disclose()
        }

        /// The device that has the memory, or that pinned it.
        pub fn device_id(&self) -> $crate::DeviceId {
            $crate::buffer::Region::of(self).place.device
        }

        /// Borrows some elements for reading. They are tracked together with the rest.
        pub fn view(&self, range: impl std::ops::RangeBounds<usize>) -> $crate::Result<$crate::View<'_, T>> {
            $crate::buffer::Region::of(self).slice::<T>(range).map($crate::View::new)
        }

        /// Borrows all the elements for reading, as a matrix that is stored row by row.
        /// [`Matrix::strided`](crate::Matrix::strided) gives other layouts.
        pub fn matrix(&self, rows: usize, columns: usize) -> $crate::Result<$crate::Matrix<'_, T>> {
            let [shape, strides] = $crate::buffer::MatrixLayout::dense(rows, columns, self.len())?;
            $crate::Matrix::strided(self, shape, strides)
        }

        fn describe(&self, name: &str, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct(name)
                .field("device", &self.device_id())
                .field("address", &$crate::buffer::Region::of(self).extent.start)
                .field("len", &self.len())
                .finish()
        }
    };
}
pub(super) use readable_methods;

/// Some elements of a buffer, borrowed for reading.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let words = stream.upload(&[0u16, 0x0707])?;
/// assert_eq!(stream.download(&words.view(1..)?.cast::<u8>()?)?, [7, 7]);
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct View<'a, T>(Region<'a>, PhantomData<fn() -> T>);

/// Some elements of a buffer, borrowed for writing.
///
/// ```
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let mut numbers = stream.alloc_zeroed::<i32>(3)?;
/// stream.fill(&mut numbers.view_mut(1..)?, -1)?;
/// assert_eq!(stream.download(&numbers)?, [0, -1, -1]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct ViewMut<'a, T>(Region<'a>, PhantomData<fn() -> T>);

impl<'a, T: Pod> View<'a, T> {
    pub(crate) fn new(region: Region<'a>) -> Self {
        Self(region, PhantomData)
    }

    readable_methods!();

    pub(crate) fn into_region(self) -> Region<'a> {
        self.0
    }

    /// The same bytes as another type, if their length and address suit it.
    pub fn cast<U: Pod>(self) -> Result<View<'a, U>> {
        self.0.check_cast::<U>().map(|()| View::new(self.0))
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// The caller must have had `&mut` to something writable.
    pub(crate) fn new(region: Region<'a>) -> Self {
        Self(region, PhantomData)
    }

    readable_methods!();

    /// Borrows some of these elements for writing.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.0.slice::<T>(range).map(ViewMut::new)
    }

    /// As [`matrix`](Self::matrix), for writing.
    pub fn matrix_mut(&mut self, rows: usize, columns: usize) -> Result<MatrixMut<'_, T>> {
        let [shape, strides] = MatrixLayout::dense(rows, columns, self.len())?;
        MatrixMut::strided(self, shape, strides)
    }

    /// The elements before `at`, and the rest, which one launch can write both of. They are still tracked together.
    ///
    /// ```
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let mut numbers = stream.upload(&[1, 2, 0, 0])?;
    /// let (front, mut back) = numbers.view_mut(..)?.split_at(2)?;
    /// stream.copy(&front, &mut back)?;
    /// assert_eq!(stream.download(&numbers)?, [1, 2, 1, 2]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn split_at(self, at: usize) -> Result<(Self, Self)> {
        Ok((Self::new(self.0.part::<T>(..at)?), Self::new(self.0.part::<T>(at..)?)))
    }

    /// Cuts it as [`split_at`](Self::split_at) does, into views of `len` elements. The last may be shorter.
    pub fn into_chunks(self, len: usize) -> Result<Vec<Self>> {
        if len == 0 {
            return Err(Error::invalid("a view cannot be cut into chunks of no elements"));
        }
        let chunk = |start: usize| self.0.part::<T>(start..self.len().min(start.saturating_add(len))).map(Self::new);
        (0..self.len()).step_by(len).map(chunk).collect()
    }

    /// The same bytes as another type, if their length and address suit it.
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U>> {
        self.0.check_cast::<U>().map(|()| ViewMut::new(self.0))
    }
}

impl<T> Reads<T> for View<'_, T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        self.0
    }
}

impl<T> Reads<T> for ViewMut<'_, T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        self.0
    }
}

impl<T: Pod> Writes<T> for ViewMut<'_, T> {}

impl<T: Pod> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("View", f)
    }
}

impl<T: Pod> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("ViewMut", f)
    }
}
