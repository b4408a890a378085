//! A [`History`] for each element of some memory. It takes room only where that is touched.

use super::history::History;

const PAGE_BYTES: usize = 1024;

/// The histories of `PAGE_BYTES`, one for each `grain` of them: the least alignment of any access so far.
#[derive(Clone)]
struct Page {
    grain: usize,
    histories: Vec<History>,
}

pub struct Shadow {
    /// The number of the page of addresses in which the memory starts.
    first: usize,
    pages: Vec<Option<Box<Page>>>,
}

impl Shadow {
    pub fn new(start: usize, bytes: usize) -> Self {
        let first = start / PAGE_BYTES;
        Self { first, pages: vec![None; (start + bytes).div_ceil(PAGE_BYTES) - first] }
    }

    /// The history at `address`, and how many bytes it stands for, which is `alignment` at most.
    #[inline]
    pub fn at(&mut self, address: usize, alignment: usize) -> (&mut History, usize) {
        let grain = alignment.min(PAGE_BYTES);
        let page = self.pages[address / PAGE_BYTES - self.first].get_or_insert_with(|| Page::new(grain));
        if page.grain > grain {
            page.refine(grain);
        }
        (&mut page.histories[(address % PAGE_BYTES) >> page.grain.trailing_zeros()], page.grain)
    }
}

impl Page {
    #[cold]
    fn new(grain: usize) -> Box<Self> {
        Box::new(Self { grain, histories: vec![History::default(); PAGE_BYTES / grain] })
    }

    #[cold]
    fn refine(&mut self, grain: usize) {
        let parts = std::mem::replace(&mut self.grain, grain) / grain;
        self.histories = self.histories.drain(..).flat_map(|history| std::iter::repeat_n(history, parts)).collect();
    }
}
