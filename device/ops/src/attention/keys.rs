//! Where each sequence's keys and values are.

use tidegate_device::tile::{Element, PagedMap, Source, TensorMap};

use super::schedule::rows_of;

/// The keys and the values of a batch.
pub trait Keys<T: Element>: Copy {
    /// How many a sequence has.
    fn len(self, sequence: u32) -> u32;

    /// The first index in the batch of a sequence's matrices, its keys, and its values.
    fn of(self, sequence: u32) -> (u32, impl Source<T>, impl Source<T>);
}

/// Keys and values that are laid out as [`Queries`](super::Queries) are.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "`Queries` explains each")]
pub struct PlainKeys<'a, T> {
    pub keys: TensorMap<'a, T>,
    pub values: TensorMap<'a, T>,
    pub starts: &'a [u32],
}

impl<T: Element> Keys<T> for PlainKeys<'_, T> {
    #[inline(always)]
    fn len(self, sequence: u32) -> u32 {
        rows_of(sequence, self.starts, self.keys.rows()).len() as u32
    }

    #[inline(always)]
    fn of(self, sequence: u32) -> (u32, impl Source<T>, impl Source<T>) {
        let rows = rows_of(sequence, self.starts, self.keys.rows());
        (
            if self.starts.is_empty() { sequence } else { 0 },
            self.keys.slice_rows(rows.clone()),
            self.values.slice_rows(rows),
        )
    }
}

/// Keys and values in a paged cache.
#[derive(Clone, Copy, Debug)]
pub struct PagedKeys<'a, T> {
    /// Each page has a matrix for each head.
    pub keys: PagedMap<'a, T>,
    /// Likewise.
    pub values: PagedMap<'a, T>,
    /// The numbers of each sequence's pages.
    pub tables: &'a [u32],
    /// How many of those each has room for.
    pub table_len: usize,
    /// How many keys each has.
    pub lengths: &'a [u32],
}

impl<T: Element> Keys<T> for PagedKeys<'_, T> {
    #[inline(always)]
    fn len(self, sequence: u32) -> u32 {
        self.lengths[sequence as usize]
    }

    #[inline(always)]
    fn of(self, sequence: u32) -> (u32, impl Source<T>, impl Source<T>) {
        let (pages, len) = (&self.tables[sequence as usize * self.table_len..][..self.table_len], self.len(sequence));
        (0, self.keys.join(pages, len), self.values.join(pages, len))
    }
}
