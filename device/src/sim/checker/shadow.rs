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
    /// Where the first page begins. It is as aligned as any access.
    origin: usize,
    pages: Vec<Option<Box<Page>>>,
}

impl Shadow {
    pub fn new(start: usize, bytes: usize) -> Self {
        let origin = start - start % PAGE_BYTES;
        Self { origin, pages: vec![None; (start + bytes - origin).div_ceil(PAGE_BYTES)] }
    }

    /// For shared memory, which starts as aligned as any access to it. It keeps the room that `spare` has grown.
    pub fn reusing(spare: Option<Self>, start: usize, bytes: usize) -> Self {
        let mut pages = spare.map(|spare| spare.pages).unwrap_or_default();
        pages.resize(bytes.div_ceil(PAGE_BYTES), None);
        pages.iter_mut().flatten().flat_map(|page| &mut page.histories).for_each(History::clear);
        Self { origin: start, pages }
    }

    /// The history at `address`, and how many bytes it stands for, which is `alignment` at most.
    #[inline]
    pub fn at(&mut self, address: usize, alignment: usize) -> (&mut History, usize) {
        let (grain, offset) = (alignment.min(PAGE_BYTES), address - self.origin);
        let page = self.pages[offset / PAGE_BYTES].get_or_insert_with(|| Page::new(grain));
        if page.grain > grain {
            page.refine(grain);
        }
        (&mut page.histories[(offset % PAGE_BYTES) >> page.grain.trailing_zeros()], page.grain)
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
