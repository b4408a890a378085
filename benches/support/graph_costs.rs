//! What graphs cost as they grow in number and in size. `--bench scaling` prints these, and a test bounds their heap.
//!
//! Only the calling thread is counted, so neither the simulation's own thread nor another program adds anything.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use tidegate::{Buffer, CapturedGraph, ContextProgress, Device, GraphPool, Result, Stream};

/// The bound of the stalls, which all end sooner.
const LONG: Duration = Duration::from_secs(600);

/// Of one operation.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub time: Duration,
    /// The bytes that it allocates, whether or not it keeps them.
    pub heap: usize,
}

/// A name, the smaller size, and what gives the cost of one operation at a size.
pub type Case = (&'static str, usize, fn(&Stream, usize) -> Result<Cost>);

pub const CASES: &[Case] = &[
    ("capture_among_graphs", 100, capture_among_graphs),
    ("capture_in_a_pool", 100, capture_in_a_pool),
    ("capture_on_a_part", 100, capture_on_a_part),
    ("replay_among_graphs", 100, replay_among_graphs),
    ("use_among_graphs", 100, use_among_graphs),
    ("part_among_graphs", 100, part_among_graphs),
    ("drop_among_graphs", 100, drop_among_graphs),
    ("simulated_replay", 200, simulated_replay),
    ("simulated_node", 50, simulated_node),
    ("chain_among_chains", 100, chain_among_chains),
    ("node_in_a_growing_chain", 200, node_in_a_growing_chain),
    ("node_in_two_fans", 200, node_in_two_fans),
    ("node_among_readers", 200, node_among_readers),
    ("node_among_views", 200, node_among_views),
    ("node_among_temporaries", 200, node_among_temporaries),
    ("node_among_results", 200, node_among_results),
    ("node_among_scopes", 200, node_among_scopes),
    ("node_among_layers", 200, node_among_layers),
];

/// Runs a case on a device of its own, with the race checker on.
pub fn cost_at(size: usize, case: fn(&Stream, usize) -> Result<Cost>) -> Result<Cost> {
    let device = Device::simulated()?;
    let cost = case(&device.stream()?, size)?;
    device.synchronize().map(|()| cost)
}

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The share of `work` of each of `count` operations. What it returns is dropped afterwards.
fn share<R>(count: usize, work: impl FnOnce() -> Result<R>) -> Result<Cost> {
    let (time, heap) = (thread_time(), ALLOCATED.get());
    work().map(|_kept| Cost { time: (thread_time() - time) / count as u32, heap: (ALLOCATED.get() - heap) / count })
}

/// Weights that are read, and a cache in parts that are written.
struct Model {
    weights: Buffer<u32>,
    cache: Vec<Buffer<u32>>,
}

impl Model {
    fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { weights: stream.alloc_zeroed(1024)?, cache: stream.alloc(4)?.into_chunks(1)? })
    }

    fn graphs(&mut self, stream: &Stream, count: usize) -> Result<Vec<(CapturedGraph, Buffer<u32>)>> {
        let mut step = |stream: &Stream| {
            self.cache.iter_mut().try_for_each(|layer| stream.copy(&self.weights.view(..1)?, layer))?;
            stream.alloc_copy(&self.cache[0])
        };
        (0..count).map(|_| stream.capture(&mut step)).collect()
    }
}

fn capture_among_graphs(stream: &Stream, count: usize) -> Result<Cost> {
    let mut model = Model::new(stream)?;
    share(count, || model.graphs(stream, count))
}

/// Each graph also adds a piece to the pool, by asking for an address.
fn capture_in_a_pool(stream: &Stream, count: usize) -> Result<Cost> {
    let pool = GraphPool::new();
    let step = |stream: &Stream| {
        let mut table = stream.alloc::<u32>(1)?;
        table.address();
        stream.copy(&stream.alloc_zeroed::<u32>(1024)?.view(..1)?, &mut table)
    };
    share(count, || (0..count).map(|_| stream.capture_in(&pool, step)).collect::<Result<Vec<_>>>())
}

/// Each graph has its own part of a buffer that another graph has all of.
fn capture_on_a_part(stream: &Stream, count: usize) -> Result<Cost> {
    let mut all = stream.alloc::<u32>(count)?;
    let _whole = stream.capture(|stream| stream.fill(&mut all, 0))?;
    let mut parts = all.into_chunks(1)?;
    share(count, || parts.iter_mut().map(|part| stream.capture(|it| it.fill(part, 1))).collect::<Result<Vec<_>>>())
}

fn replay_among_graphs(stream: &Stream, count: usize) -> Result<Cost> {
    let (graphs, other) = (Model::new(stream)?.graphs(stream, count)?, stream.device().stream()?);
    let (mut cycle, _stall) =
        (graphs.iter().cycle().zip([stream, &other].into_iter().cycle()).take(2000), stream.stall(LONG)?);
    share(2000, || cycle.try_for_each(|((graph, _), stream)| stream.replay(graph)))
}

/// A write to what all the graphs read, or a read of what they write.
fn use_among_graphs(stream: &Stream, count: usize) -> Result<Cost> {
    let (mut model, other) = (Model::new(stream)?, stream.device().stream()?);
    let (graphs, _stall) = (model.graphs(stream, count)?, stream.stall(LONG)?);
    graphs.iter().try_for_each(|(graph, _)| stream.replay(graph))?;
    share(2000, || (0..2000).try_for_each(|_| other.copy(&model.cache[0], &mut model.weights.view_mut(..1)?)))
}

/// Cutting a part off what all the graphs read, and dropping it.
fn part_among_graphs(stream: &Stream, count: usize) -> Result<Cost> {
    let mut model = Model::new(stream)?;
    let _graphs = model.graphs(stream, count)?;
    share(1024, || Ok(model.weights.into_chunks(1).map(drop)?))
}

fn drop_among_graphs(stream: &Stream, count: usize) -> Result<Cost> {
    let mut graphs = Model::new(stream)?.graphs(stream, count)?;
    graphs.iter().try_for_each(|(graph, _)| stream.replay(graph)).and_then(|()| stream.synchronize())?;
    share(count, || Ok(graphs.drain(..).count()))
}

/// The host waits for none of them, as in a loop that reads its result only at the end.
fn simulated_replay(stream: &Stream, count: usize) -> Result<Cost> {
    let (graphs, _stall) = (Model::new(stream)?.graphs(stream, 1)?, stream.stall(LONG)?);
    share(count, || (0..count).try_for_each(|_| stream.replay(&graphs[0].0)))
}

/// One of a graph's `count` layers, each of which parts in four and meets again.
fn simulated_node(stream: &Stream, count: usize) -> Result<Cost> {
    let (mut parts, mut sum) = (stream.alloc::<u32>(4)?, stream.alloc_zeroed::<u32>(4)?);
    let mut layer = |stream: &Stream| {
        (0..4).try_for_each(|part| stream.copy(&sum.view(..1)?, &mut parts.view_mut(part..=part)?))?;
        stream.copy(&parts, &mut sum)
    };
    let (graph, ()) = stream.capture(|stream| (0..count).try_for_each(|_| layer(stream)))?;
    let _stall = stream.stall(LONG)?;
    share(count, || stream.replay(&graph))
}

/// The share of each of `count` steps in the capture of `work`.
fn capture<R>(stream: &Stream, count: usize, work: impl FnOnce(&Stream) -> Result<R>) -> Result<Cost> {
    share(count, || stream.capture(work))
}

/// The chains are captured in turn, a link at a time.
fn chain_among_chains(stream: &Stream, count: usize) -> Result<Cost> {
    capture(stream, count, |stream| {
        let mut links = (0..count).map(|_| stream.alloc_zeroed::<u8>(1)).collect::<Result<Vec<_>>>()?;
        (0..4 * count)
            .try_for_each(|step| stream.alloc_copy(&links[step % count]).map(|next| links[step % count] = next))
    })
}

fn node_in_a_growing_chain(stream: &Stream, count: usize) -> Result<Cost> {
    let step = |link: Buffer<u32>, number: usize| {
        let mut next = stream.alloc_zeroed(64 * (number + 1))?;
        stream.copy(&link.view(..1)?, &mut next.view_mut(..1)?).map(|()| next)
    };
    capture(stream, count, |stream| (0..count).try_fold(stream.alloc_zeroed(1)?, step))
}

/// An optimiser's step: work on each tensor, one node that reads all of that, and then work on each again.
fn node_in_two_fans(stream: &Stream, count: usize) -> Result<Cost> {
    let (mut all, mut sum) = (stream.alloc::<u32>(count)?, stream.alloc::<u32>(count)?);
    capture(stream, count, |stream| {
        (0..count).try_for_each(|i| stream.fill(&mut all.view_mut(i..=i)?, 1))?;
        stream.copy(&all, &mut sum)?;
        (0..count).try_for_each(|i| stream.copy(&sum.view(..1)?, &mut all.view_mut(i..=i)?))
    })
}

/// They read one buffer side by side, and then each view of it is written.
fn node_among_readers(stream: &Stream, count: usize) -> Result<Cost> {
    let mut all = stream.alloc::<u32>(count)?;
    capture(stream, count, |stream| {
        (0..count).try_for_each(|_| stream.alloc_copy(&all).map(drop))?;
        (0..count).try_for_each(|i| stream.fill(&mut all.view_mut(i..=i)?, 1))
    })
}

/// A cache gains an element at each step, and all that it has is read.
fn node_among_views(stream: &Stream, count: usize) -> Result<Cost> {
    let (mut cache, mut copy) = (stream.alloc::<u32>(count)?, stream.alloc::<u32>(count)?);
    let mut step = |i| {
        stream.fill(&mut cache.view_mut(i..=i)?, 1)?;
        stream.copy(&cache.view(..=i)?, &mut copy.view_mut(..=i)?)
    };
    capture(stream, count, |_| (0..count).try_for_each(&mut step))
}

/// A forward pass keeps them all, and a backward pass lets them go.
fn node_among_temporaries(stream: &Stream, count: usize) -> Result<Cost> {
    capture(stream, count, |stream| {
        let kept = (0..count).map(|i| stream.alloc_zeroed::<u8>(1 + i % 2000)).collect::<Result<Vec<_>>>()?;
        kept.into_iter().rev().try_for_each(|it| stream.alloc_copy(&it).map(drop))
    })
}

fn node_among_results(stream: &Stream, count: usize) -> Result<Cost> {
    let result = |_| stream.alloc_copy(&stream.alloc_zeroed::<u8>(1)?);
    capture(stream, count, |_| (0..count).map(result).collect::<Result<Vec<_>>>())
}

/// A library is lent each of many temporaries, which were all written before it is lent the first.
fn node_among_scopes(stream: &Stream, count: usize) -> Result<Cost> {
    capture(stream, count, |stream| {
        let kept = (0..count).map(|_| stream.alloc_zeroed::<u8>(1)).collect::<Result<Vec<_>>>()?;
        kept.into_iter()
            .try_for_each(|it| stream.borrow_raw(|scope| scope.read(&it).and_then(|_| scope.simulate(|_| ()))))
    })
}

fn node_among_layers(stream: &Stream, count: usize) -> Result<Cost> {
    let (mut cache, mut recorder) =
        (stream.alloc::<u32>(count)?.into_chunks(1)?, ContextProgress::pair(stream.device(), count).0);
    let mut layer = |(number, part)| stream.fill(part, 1).and_then(|()| recorder.record(number, stream));
    capture(stream, count, |_| cache.iter_mut().enumerate().try_for_each(&mut layer))
}
