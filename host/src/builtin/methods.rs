//! The methods of `Stream` and `Device` that launch tidegate's own kernels.

use std::time::Duration;

use bytemuck::{Pod, Zeroable, cast};
use tidegate_kernels::fill::Pattern;
use tidegate_kernels::graph::{self, Level, floats_per_access, sum_nodes, sum_tiles};

use super::clock::calibrate;
use super::csr::{CsrGraph, DeviceGraph, checked_size};
use super::scalar::Scalar;
use super::selection::Selection;
use super::stall::Stall;
use super::table::{Builtins, share_out, vectors, whole_card};
use super::verification::Verification;
use crate::buffer::{Buffer, Readable, Region, View, ViewMut, Writable, as_one_operation};
use crate::driver::{Hold, LaunchConfig};
use crate::error::Result;
use crate::kernel::{Argument, InPages, OutPages, PageSet, Pages, ReadPages, check_distinct};
use crate::stream::{Device, Stream};

/// # Built-in kernels
impl Stream {
    /// As [`alloc`](Self::alloc), and queues a kernel that sets every byte to zero.
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.alloc_scratch(len)?;
        self.fill_bytes(Region::of(&buffer), Pattern::default())?;
        Ok(buffer)
    }

    /// Queues a kernel that sets every element to `value`.
    #[track_caller]
    pub fn fill<T: Pod>(&self, memory: &mut impl Writable<T>, value: T) -> Result<()> {
        let (region, value) = (Region::of(memory), bytemuck::bytes_of(&value));
        if PATTERN_BYTES.is_multiple_of(value.len()) || memory.is_empty() {
            return self.fill_bytes(region, repeated(value));
        }
        // No pattern repeats an element of this size, so set the first, and double what is set.
        let _whole = as_one_operation(self, &[region.write()])?;
        for (number, piece) in value.chunks(PATTERN_BYTES).enumerate() {
            let start = number * PATTERN_BYTES;
            self.fill_bytes(region.slice::<u8>(start..start + piece.len())?, repeated(piece))?;
        }
        let mut set = 1;
        while set < memory.len() {
            let more = set.min(memory.len() - set);
            let (from, to) = (region.slice::<T>(..more)?, region.slice::<T>(set..set + more)?);
            self.copy(&View::<T>::new(from), &mut ViewMut::new(to))?;
            set += more;
        }
        Ok(())
    }

    /// Queues a stand-in for one layer of a model: a kernel that keeps the GPU busy for `duration`, and
    /// then sets every element of `layer` to `value`.
    #[track_caller]
    pub fn fake_attention<T: Scalar>(&self, layer: &mut impl Writable<T>, value: T, duration: Duration) -> Result<()> {
        let (region, info, (nanos, delay)) = (Region::of(layer), self.device().info(), nanos(duration));
        // Every block takes the time for itself, so they must all run at once, with room for other work.
        let config = share_out(info, vectors(region), info.resident_threads / 2);
        let arguments = (&mut ViewMut::<u8>::new(region), repeated(bytemuck::bytes_of(&value)), nanos);
        self.builtins().fake_attention.queue(self, config, arguments, Hold::Delay(delay))
    }

    /// Queues a kernel that sets element `i` to `start + i * step`. Integers wrap, and halves are rounded from `f32`.
    #[track_caller]
    pub fn write_sequence<T: Scalar>(&self, memory: &mut impl Writable<T>, start: T, step: T) -> Result<()> {
        let region = Region::of(memory);
        let config = whole_card(self.device().info(), vectors(region));
        let [start, step] = [start, step].map(cast::<T, T::KernelTerm>);
        let arguments = (&mut ViewMut::<T::KernelTerm>::new(region), start, step);
        self.launch(&self.builtins().sequences::<T::KernelTerm>().write, config, arguments)
    }

    /// Queues a check that `memory` is, bit for bit, what [`write_sequence`](Self::write_sequence) writes.
    #[track_caller]
    pub fn verify_sequence<T: Scalar>(&self, memory: &impl Readable<T>, start: T, step: T) -> Result<Verification> {
        self.uncaptured("verify_sequence")?;
        self.verify(Region::of(memory), start, step)
    }

    /// Queues a check that every element has the bits of `value`.
    #[track_caller]
    pub fn verify_fill<T: Scalar>(&self, memory: &impl Readable<T>, value: T) -> Result<Verification> {
        self.uncaptured("verify_fill")?;
        self.verify(Region::of(memory), cast(value), T::KernelBits::zeroed())
    }

    /// Queues one kernel that copies `pages` to `to`, one after another. They are parts of one cache, of one length, in
    /// any order. `to` may be pinned.
    ///
    /// ```
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let pages = stream.upload(&[0, 0, 1, 1, 2, 2])?.into_chunks(2)?;
    /// let mut exported = stream.device().alloc_pinned(4)?;
    /// stream.gather(&[&pages[2], &pages[0]], &mut exported)?;
    /// assert_eq!(exported.read()?, [2, 2, 0, 0]);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    #[track_caller]
    pub fn gather<T: Pod>(&self, pages: &[impl Readable<T>], to: &mut impl Writable<T>) -> Result<()> {
        let regions: Vec<_> = pages.iter().map(Region::of).collect();
        let (base, selection) = Selection::of(&regions)?;
        let pages: Vec<_> = regions.into_iter().map(View::<u8>::new).collect();
        self.gather_bytes(ReadPages::new(base, &pages), &selection, to)
    }

    /// The reverse of [`gather`](Self::gather).
    #[track_caller]
    pub fn scatter<T: Pod>(&self, from: &impl Readable<T>, pages: &mut [impl Writable<T>]) -> Result<()> {
        let regions: Vec<_> = pages.iter().map(Region::of).collect();
        let (base, selection) = Selection::of(&regions)?;
        let mut pages: Vec<_> = regions.into_iter().map(ViewMut::<u8>::new).collect();
        self.scatter_bytes(from, &selection, Pages::<View<'_, u8>, _>::new(base, &[], &mut pages))
    }

    /// As [`gather`](Self::gather), for the pages of `set` that have these numbers. It is a read of the whole set.
    /// A graph that has it is refused a replay while any of them is out of the set.
    #[track_caller]
    pub fn gather_from_set<T: Pod>(
        &self,
        set: &PageSet<T>,
        numbers: &[usize],
        to: &mut impl Writable<T>,
    ) -> Result<()> {
        self.gather_bytes(&set.table, &Selection::in_set(set, numbers)?, to)?;
        set.table.require(self, numbers)
    }

    /// The reverse of [`gather_from_set`](Self::gather_from_set).
    #[track_caller]
    pub fn scatter_to_set<T: Pod>(
        &self,
        from: &impl Readable<T>,
        set: &mut PageSet<T>,
        numbers: &[usize],
    ) -> Result<()> {
        check_distinct(numbers)?;
        self.scatter_bytes(from, &Selection::in_set(set, numbers)?, &set.table)?;
        set.table.require(self, numbers)
    }

    /// Queues a kernel that runs for `duration`. Mind the card's [watchdog](crate::DeviceInfo::watchdog).
    #[track_caller]
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let (nanos, delay) = nanos(duration);
        self.builtins().sleep_nanos.queue(self, LaunchConfig::new(1, 1), (nanos,), Hold::Delay(delay))
    }

    /// Queues a kernel that runs for `cycles` of the GPU's clock; see [`Device::cycles_per_millisecond`].
    #[track_caller]
    pub fn sleep_cycles(&self, cycles: u64) -> Result<()> {
        let hold = Hold::Delay(Duration::from_nanos(cycles));
        self.builtins().sleep_cycles.queue(self, LaunchConfig::new(1, 1), (cycles,), hold)
    }

    /// Queues a kernel that runs until the result is released, or for `bound` at most. With it a test
    /// can keep work unfinished for exactly as long as it needs. A card with a [watchdog](crate::DeviceInfo::watchdog)
    /// kills a kernel after a few seconds, this one too, and that is a fault.
    #[track_caller]
    pub fn stall(&self, bound: Duration) -> Result<Stall> {
        self.queue().refuse_driver_capture()?;
        let mut released = self.device().alloc_pinned(1)?;
        released.write()?[0] = 0;
        let (nanos, bound) = nanos(bound);
        let hold = Hold::Gate { released: released.address(), bound };
        self.builtins().stall.queue(self, LaunchConfig::new(1, 1), (&mut released, nanos), hold)?;
        Ok(Stall::new(self.device().clone(), released))
    }

    /// Allocates a graph, and queues a copy of `graph` into it. As with [`upload`](Self::upload), this does not
    /// wait for the GPU, and `graph` can be dropped at once.
    #[track_caller]
    pub fn upload_graph(&self, graph: &CsrGraph) -> Result<DeviceGraph> {
        let now = self.at_once()?;
        now.finish(DeviceGraph::new(self, graph.size, now.upload(&graph.words)?))
    }

    /// Allocates a graph, and queues a kernel that builds in it what [`CsrGraph::random`] builds on the host.
    #[track_caller]
    pub fn random_graph(&self, nodes: usize, edges: usize, seed: u64) -> Result<DeviceGraph> {
        let size = checked_size(nodes, edges)?;
        // Kernels trust it, so it must be whole before any replay.
        let now = self.at_once()?;
        let mut words = now.alloc(graph::words(size))?;
        let config = whole_card(self.device().info(), words.len());
        now.launch(&self.builtins().random_graph, config, (&mut words, size, seed))?;
        now.finish(DeviceGraph::new(self, size, words))
    }

    /// Queues kernels that set each node's row of `sums` to the sum of its in-neighbours' rows of `features`,
    /// or to zeros if it has none. Both have a row of `width` for each node, one after another.
    ///
    /// The result has the same bits on every run and, but for those of a NaN, on every device. The call allocates
    /// a temporary of about one row for every 127 edges. [`DeviceGraph`] has an example.
    ///
    /// It uses no atomics. Runs of 128 edges into one node are summed in parallel, then runs of 128 of those, and so on, so a
    /// node with millions of edges does not hold it up. Any width and alignment works: loads are 16 bytes wide when the width
    /// is a multiple of 4 and both tables are aligned to 16, and otherwise 8 or 4.
    #[track_caller]
    pub fn copy_u_sum(
        &self,
        graph: &DeviceGraph,
        features: &impl Readable<f32>,
        width: usize,
        sums: &mut impl Writable<f32>,
    ) -> Result<()> {
        graph.check_rows(features.len(), width)?;
        graph.check_rows(sums.len(), width)?;
        let untracked = graph.untracked_words();
        let words = View::<u32>::new(untracked.as_ref().map_or(Region::of(&graph.words), Region::of));
        let size @ [nodes, edges] = graph.size;
        let (offsets, sources) = (&words.view(..=nodes as usize)?, &words.view(nodes as usize + 1..)?);

        let floats = floats_per_access(width, [Region::of(features), Region::of(sums)].map(|r| r.extent.start.get()));
        let kernels = &self.builtins().sums[floats.ilog2() as usize];
        let over = |rows: u32| whole_card(self.device().info(), rows as usize * (width / floats as usize));
        let tile_count: usize = Level::all(edges).map(|level| level.tiles as usize).sum();
        let mut tiles = self.alloc_scratch::<f32>(tile_count.saturating_mul(width))?;
        let _whole = as_one_operation(self, &[Region::of(features).read()])?;
        for level in Level::all(edges) {
            let (tiles, depth) = (&mut tiles, level.depth);
            let arguments = sum_tiles::Args { offsets, sources, size, features, width, tiles, depth };
            self.launch(&kernels.tiles, over(level.tiles), arguments)?;
        }
        let arguments = sum_nodes::Args { offsets, sources, size, features, width, tiles: &tiles, sums };
        self.launch(&kernels.nodes, over(nodes), arguments)
    }

    /// The caller has `&mut` to the region.
    #[track_caller]
    fn fill_bytes(&self, region: Region<'_>, pattern: Pattern) -> Result<()> {
        let config = whole_card(self.device().info(), vectors(region));
        self.launch(&self.builtins().fill, config, (&mut ViewMut::<u8>::new(region), pattern))
    }

    /// The kernel reports straight into pinned memory, so a check takes no device memory and no copy.
    #[track_caller]
    fn verify<T: Scalar>(&self, region: Region<'_>, start: T, step: T) -> Result<Verification> {
        let mut tally = self.device().alloc_pinned(2)?;
        tally.write()?.fill(0);
        let config = whole_card(self.device().info(), vectors(region));
        let [start, step] = [start, step].map(cast::<T, T::KernelTerm>);
        let arguments = (&View::<T::KernelTerm>::new(region), start, step, &mut tally);
        self.launch(&self.builtins().sequences::<T::KernelTerm>().verify, config, arguments)?;
        Ok(Verification::new(tally))
    }

    #[track_caller]
    fn gather_bytes<T>(
        &self,
        cache: impl Argument<InPages<u8>>,
        pages: &Selection,
        to: &mut impl Writable<T>,
    ) -> Result<()> {
        let to = Region::of(to);
        let (config, numbers) = pages.prepare::<T>(self, to)?;
        self.launch(&self.builtins().gather, config, (cache, &numbers, &mut ViewMut::<u8>::new(to)))
    }

    #[track_caller]
    fn scatter_bytes<T>(
        &self,
        from: &impl Readable<T>,
        pages: &Selection,
        cache: impl Argument<OutPages<u8>>,
    ) -> Result<()> {
        let from = Region::of(from);
        let (config, numbers) = pages.prepare::<T>(self, from)?;
        self.launch(&self.builtins().scatter, config, (&View::<u8>::new(from), &numbers, cache))
    }

    #[inline]
    fn builtins(&self) -> &Builtins {
        Builtins::of(self.device())
    }
}

/// # The GPU's clock
impl Device {
    /// How many cycles [`Stream::sleep_cycles`] takes to run for a millisecond.
    ///
    /// The first call blocks for some 20 ms (and gives up after a minute) to make ten timings, and takes
    /// their mean without the two highest and the two lowest. A GPU's clock varies with its load.
    pub fn cycles_per_millisecond(&self) -> Result<u64> {
        Builtins::of(self).cycles_per_millisecond.get_or_try_init(|| calibrate(&self.stream()?)).copied()
    }
}

const PATTERN_BYTES: usize = size_of::<Pattern>();

/// `bytes`, repeated to the length of a pattern.
#[inline]
fn repeated(bytes: &[u8]) -> Pattern {
    let mut pattern = Pattern::default();
    for part in bytemuck::bytes_of_mut(&mut pattern).chunks_mut(bytes.len()) {
        part.copy_from_slice(&bytes[..part.len()]);
    }
    pattern
}

/// A duration as a kernel takes it, and as the simulated device then holds it.
fn nanos(duration: Duration) -> (u64, Duration) {
    let nanos = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
    (nanos, Duration::from_nanos(nanos))
}
