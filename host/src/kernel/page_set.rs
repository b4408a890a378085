//! Pages of a cache that are tracked as one, so that a launch costs the same however many there are.
//!
//! The set's table of members is a buffer, and that buffer's tracker stands for the pages too. The operation that
//! changes the table follows the work on the pages that join, and counts as a write to those that leave.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use tidegate_device::__private::PageAccess;

use crate::buffer::{Buffer, Region, submit};
use crate::driver::{Driver, Extent, Membership, Origin};
use crate::error::{Error, Refused, Result};
use crate::graph::{ReplayCheck, current};
use crate::id::DeviceAddress;
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicU64, Mutex};
use crate::stream::Stream;
use crate::timeline::Point;

/// Pages of one cache, which the set owns. A launch takes `&set` for a kernel's `ReadPaged<T>` and `&mut set` for its
/// `Paged<T>`, and costs what one buffer does. A graph that was captured with the set sees the pages that it has at
/// each replay, and is refused a replay while a page that it gathers or scatters is not among them.
///
/// ```
/// use tidegate::PageSet;
///
/// let stream = tidegate::Device::simulated()?.stream()?;
/// let cache = stream.upload(&[0, 0, 1, 1, 2, 2])?;
/// let mut set = PageSet::new(&stream, &cache, 2)?;
/// let mut free = cache.into_chunks(2)?;
///
/// stream.update_pages(&mut set, free.split_off(1), &[])?; // pages 1 and 2 join
/// let mut both = stream.alloc(4)?;
/// stream.gather_from_set(&set, &[2, 1], &mut both)?;
/// assert_eq!(stream.download(&both)?, [2, 2, 1, 1]);
///
/// free.extend(stream.update_pages(&mut set, Vec::new(), &[2])?); // page 2 leaves
/// assert_eq!((set.len(), set.number_of(&free[1])?), (1, 2));
/// # Ok::<(), tidegate::Error>(())
/// ```
///
/// A set is read or written as a whole. So to export one layer of a model while the next is written, give each layer a set.
pub struct PageSet<T> {
    pub(crate) table: SetTable,
    /// By number.
    pages: Vec<Option<Buffer<T>>>,
    len: usize,
}

/// A set as a launch sees it. tidegate's own kernels take it as a cache of bytes.
#[derive(Debug)]
pub struct SetTable {
    pub base: DeviceAddress,
    pub page_bytes: usize,
    /// A [`PageAccess`] for each page, in whole words.
    pub on_device: Buffer<u8>,
    pub on_host: Arc<HostTable>,
}

/// The table as it will be when the work queued so far has run.
#[derive(Debug)]
pub struct HostTable {
    first_page: Extent,
    accesses: Mutex<Vec<u8>>,
    /// How many times pages have left.
    removals: AtomicU64,
}

/// The pages of one set that a graph names by number.
struct NamedPages {
    table: Arc<HostTable>,
    numbers: BTreeSet<usize>,
    /// The set's `removals` when it last had them all, so that most replays need not look.
    checked_at: AtomicU64,
}

impl NamedPages {
    fn of(set: &SetTable) -> Self {
        let checked_at = AtomicU64::new(set.on_host.removals.load(SeqCst));
        Self { table: set.on_host.clone(), numbers: BTreeSet::new(), checked_at }
    }
}

impl ReplayCheck for NamedPages {
    fn check(&self) -> Result<()> {
        let removals = self.table.removals.load(SeqCst);
        if self.checked_at.load(SeqCst) != removals {
            let accesses = self.table.accesses.lock();
            if let Some(number) = self.numbers.iter().find(|&&number| accesses[number] == PageAccess::Unlisted as u8) {
                return Err(Error::invalid(format!("the graph copies page {number}, which has left its set")));
            }
            self.checked_at.store(removals, SeqCst);
        }
        Ok(())
    }
}

impl Membership for HostTable {
    fn extents(&self) -> Vec<Extent> {
        let (accesses, mut start) = (self.accesses.lock(), self.first_page.start);
        let runs = accesses.chunk_by(u8::eq).map(|run| {
            let extent = Extent { start, bytes: run.len() * self.first_page.bytes };
            start = extent.end();
            (run[0] != PageAccess::Unlisted as u8).then_some(extent)
        });
        runs.flatten().collect()
    }
}

impl SetTable {
    /// Must follow work that would fault without these pages. If that was captured, no replay goes without them.
    pub fn require(&self, stream: &Stream, numbers: &[usize]) -> Result<()> {
        if numbers.is_empty() {
            return Ok(());
        }
        let added = current::add(stream, |capture| {
            capture.replay_check(self.on_device.address(), || NamedPages::of(self)).numbers.extend(numbers);
            Ok(())
        });
        added.map(drop)
    }

    /// Lists some pages and unlists others, on the host and then on the device.
    ///
    /// # Safety
    /// The stream must have been ordered for a write to the table.
    unsafe fn change(&self, driver: &dyn Driver, origin: Origin, listed: &[usize], unlisted: &[usize]) -> Result<()> {
        let (mut table, start) = (self.on_host.accesses.lock(), self.on_device.span.extent.start);
        listed.iter().for_each(|&number| table[number] = PageAccess::Write as u8);
        unlisted.iter().for_each(|&number| table[number] = PageAccess::Unlisted as u8);
        if !unlisted.is_empty() {
            self.on_host.removals.fetch_add(1, SeqCst);
        }
        let word =
            |number: &usize| (start.byte_add(number / 4 * 4), u32::from_le_bytes(table.as_chunks().0[number / 4]));
        let mut words: Vec<_> = listed.iter().chain(unlisted).map(word).collect();
        words.dedup();
        drop(table);
        // SAFETY: the words are the table's, and the caller has ordered the writes.
        unsafe { driver.write_words(origin, &words) }
    }
}

impl<T: Pod> PageSet<T> {
    /// An empty set for pages of `page_len` elements, numbered from the start of `cache`. Make it before the cache is cut
    /// [`into_chunks`](Buffer::into_chunks), which are the pages. A cache can have any number of sets.
    #[track_caller]
    pub fn new(stream: &Stream, cache: &Buffer<T>, page_len: usize) -> Result<Self> {
        stream.device().context().check_same(cache.device_id())?;
        Region::of(cache).check_settled()?;
        let count =
            cache.len().checked_div(page_len).filter(|&count| count > 0).ok_or_else(|| {
                Error::invalid(format!("a cache of {} elements has no page of {page_len}", cache.len()))
            })?;
        // Kernels trust the table, so it must be whole before any replay.
        let mut on_device = {
            let now = stream.at_once()?;
            now.finish(now.alloc_zeroed(count.next_multiple_of(4))?)?
        };
        // Its tracker stands for the pages, so it has their memory group, although its own memory never sleeps.
        cache.span.tracker.group().into_iter().for_each(|group| on_device.span.tracker.set_group(group));
        let (base, page_bytes) = (cache.address(), page_len * size_of::<T>());
        let accesses = Mutex::new(vec![PageAccess::Unlisted as u8; on_device.len()]);
        let on_host = Arc::new(HostTable {
            first_page: Extent { start: base, bytes: page_bytes },
            accesses,
            removals: AtomicU64::new(0),
        });
        let table = SetTable { base, page_bytes, on_device, on_host };
        Ok(Self { table, pages: (0..count).map(|_| None).collect(), len: 0 })
    }

    /// How many pages it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it has the page with this number.
    pub fn contains(&self, number: usize) -> bool {
        self.pages.get(number).is_some_and(Option::is_some)
    }

    /// The number by which kernels know a page of this cache.
    #[inline]
    pub fn number_of(&self, page: &Buffer<T>) -> Result<usize> {
        let (region, SetTable { base, page_bytes, .. }) = (Region::of(page), &self.table);
        region.check_settled()?;
        region.page_number(*base, *page_bytes).and_then(|number| match number < self.pages.len() {
            true => Ok(number),
            false => Err(Error::invalid(format!("page {number} is beyond a cache of {} pages", self.pages.len()))),
        })
    }

    /// How many pages its cache has.
    pub(super) fn capacity(&self) -> usize {
        self.pages.len()
    }

    pub(crate) fn check_members(&self, numbers: &[usize]) -> Result<()> {
        let missing = numbers.iter().find(|&&number| !self.contains(number));
        missing.map_or(Ok(()), |number| Err(Error::invalid(format!("page {number} is not in the set"))))
    }

    /// Does [`Stream::update_pages`].
    #[track_caller]
    pub(super) fn update(
        &mut self,
        stream: &Stream,
        mut joining: Vec<Buffer<T>>,
        leaving: &[usize],
    ) -> Result<Vec<Buffer<T>>, Refused<Vec<Buffer<T>>>> {
        if joining.is_empty() && leaving.is_empty() {
            return Ok(joining);
        }
        let (numbers, point) = match self.queue_change(stream, &mut joining, leaving) {
            Ok(queued) => queued,
            Err(error) => return Err(Refused::new(error, joining)),
        };
        self.len = self.len + joining.len() - leaving.len();
        let mut pages = joining;
        numbers.into_iter().zip(pages.drain(..)).for_each(|(number, page)| self.pages[number] = Some(page));
        for &number in leaving {
            pages.push_mut(self.pages[number].take().expect("it is a member")).span.tracker.restart(point);
        }
        Ok(pages)
    }

    /// Queues the change of the table, and returns the numbers of `joining` and the point of the change.
    #[track_caller]
    fn queue_change(
        &self,
        stream: &Stream,
        joining: &mut [Buffer<T>],
        leaving: &[usize],
    ) -> Result<(Vec<usize>, Point)> {
        let (queue, table) = (stream.uncaptured("update_pages")?, Region::of(&self.table.on_device));
        queue.context().check_same(table.place.device)?;
        self.check_members(leaving)?;
        check_distinct(leaving)?;
        let (mut numbers, group) = (Vec::with_capacity(joining.len()), table.tracker.group());
        for page in joining {
            queue.context().check_same(page.span.place.device)?;
            let number = self.number_of(page)?;
            // The cache may have been freed, and its addresses have gone to a memory group.
            if page.span.tracker.group() != group {
                return Err(Error::invalid(format!("page {number} is not in the memory group of the set's cache")));
            }
            let work = page.span.tracker.all_work().ok_or_else(|| {
                Error::invalid(format!("page {number} cannot join a set while a graph uses it by itself"))
            })?;
            queue.follow_all(&work)?;
            numbers.push(number);
        }
        let (origin, driver) = (queue.origin(), &**queue.context().driver());
        // SAFETY: `submit` orders the write. A failure may have queued some of it, so that is undone.
        submit(queue, &[table.write()], || unsafe {
            let changed = self.table.change(driver, origin, &numbers, leaving);
            changed.inspect_err(|_| _ = self.table.change(driver, origin, leaving, &numbers))
        })?;
        Ok((numbers, queue.tick()))
    }
}

pub fn check_distinct(numbers: &[usize]) -> Result<()> {
    let mut sorted = numbers.to_vec();
    sorted.sort_unstable();
    let twice = sorted.windows(2).find(|pair| pair[0] == pair[1]);
    twice.map_or(Ok(()), |pair| Err(Error::invalid(format!("page {} is named twice", pair[0]))))
}

/// Each page goes as a buffer would that had had all of the set's uses.
impl<T> Drop for PageSet<T> {
    fn drop(&mut self) {
        let uses = &mut self.table.on_device.span.tracker;
        self.pages.iter_mut().flatten().for_each(|page| page.span.tracker.take_over(uses));
    }
}

impl<T> fmt::Debug for PageSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PageSet").field("base", &self.table.base).field("len", &self.len).finish()
    }
}
