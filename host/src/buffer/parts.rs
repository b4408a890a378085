//! Cutting a buffer into owned parts that are tracked apart, and joining them again.

use bytemuck::Pod;

use super::owned::{Buffer, Memory};
use super::region::within;
use crate::error::{Error, Refused, Result};

impl<T: Pod, M: Memory> Buffer<T, M> {
    /// Keeps the elements before `at`, and returns the rest as a buffer of its own.
    ///
    /// The two are tracked apart, so different streams and threads can use them side by side. Nothing
    /// is copied, and the memory is freed with the last part.
    ///
    /// ```
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let mut front = stream.upload(&[1, 2, 3])?;
    /// let mut back = front.split_off(1)?;
    /// stream.fill(&mut back, 0)?;
    /// front.join(back)?;
    /// assert_eq!(stream.download(&front)?, [1, 0, 0]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        within(..at, self.len())?;
        Ok(self.split_within(at))
    }

    /// Cuts the buffer into parts of `len` elements, such as a cache's layers or pages. The last may be
    /// shorter.
    pub fn into_chunks(mut self, len: usize) -> Result<Vec<Self>, Refused<Self>> {
        if len == 0 {
            return Err(Refused::new(Error::invalid("a buffer cannot be cut into chunks of no elements"), self));
        }
        let starts = (0..self.len()).step_by(len).rev();
        let mut chunks: Vec<_> = starts.map(|at| self.split_within(at)).collect();
        chunks.reverse();
        Ok(chunks)
    }

    /// Takes back `next`, which must be the part of the same allocation that begins where this one ends.
    pub fn join(&mut self, next: Self) -> Result<(), Refused<Self>> {
        if !self.span.is_followed_by(&next.span) {
            let reason = format!("{next:?} is not the part that follows {self:?}, so they cannot be joined");
            return Err(Refused::new(Error::invalid(reason), next));
        }
        self.span.join(next.span);
        Ok(())
    }

    fn split_within(&mut self, at: usize) -> Self {
        Self::new(self.span.split_off(at * size_of::<T>()), self.memory.clone())
    }
}
