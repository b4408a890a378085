//! The time for one allocation and its free, beside the allocators that Rust can reach.

pub mod support;

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use criterion::Criterion;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, sys};
use once_cell::unsync::Lazy;
use support::workloads::{self, Step, TRACES};
use support::{DriverStream, Group, enter_context, group};
use tidegate::{Buffer, Device, HostAccessibleAllocator, Stream};

const MIB: usize = 1 << 20;

/// An allocator, as one of its streams.
trait Allocator: Send {
    const NAME: &str;
    type Allocation: Send;

    fn new(device: &Device) -> Self;
    fn alloc(&self, bytes: usize) -> Self::Allocation;

    fn free(&self, block: Self::Allocation) {
        drop(block);
    }
}

impl Allocator for Stream {
    const NAME: &str = "tidegate";
    type Allocation = Buffer<u8>;

    fn new(device: &Device) -> Self {
        device.stream().unwrap()
    }

    fn alloc(&self, bytes: usize) -> Buffer<u8> {
        Stream::alloc(self, bytes).unwrap()
    }
}

impl Allocator for DriverStream {
    const NAME: &str = "cuMemAllocAsync";
    type Allocation = sys::CUdeviceptr;

    fn new(device: &Device) -> Self {
        set_release_threshold(device, u64::MAX);
        Self::create()
    }

    fn alloc(&self, bytes: usize) -> Self::Allocation {
        // SAFETY: the stream is alive, and the memory is never read.
        unsafe { cudarc::driver::result::malloc_async(self.raw(), bytes) }.unwrap()
    }

    fn free(&self, block: Self::Allocation) {
        // SAFETY: no work uses the block.
        unsafe { cudarc::driver::result::free_async(block, self.raw()) }.unwrap();
    }
}

impl Allocator for Arc<CudaStream> {
    const NAME: &str = "cudarc";
    type Allocation = CudaSlice<u8>;

    fn new(device: &Device) -> Self {
        set_release_threshold(device, u64::MAX);
        CudaContext::new(device.id().ordinal() as usize).and_then(|context| context.new_stream()).unwrap()
    }

    fn alloc(&self, bytes: usize) -> CudaSlice<u8> {
        // SAFETY: the memory is never read.
        unsafe { CudaStream::alloc(self, bytes) }.unwrap()
    }
}

/// Sets how much the driver's pool keeps, and gives the rest back.
fn set_release_threshold(device: &Device, mut bytes: u64) {
    enter_context(device);
    let mut pool = std::ptr::null_mut();
    // SAFETY: the pointers are to locals of the types that the driver expects.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, device.id().ordinal() as _).result().unwrap();
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut bytes).cast()).result().unwrap();
        sys::cuCtxSynchronize().result().unwrap();
    }
}

/// One thread's share of a workload.
struct Player<'a, A: Allocator> {
    steps: &'a [Step],
    streams: Vec<A>,
    slots: Vec<Option<A::Allocation>>,
}

impl<'a, A: Allocator> Player<'a, A> {
    fn new(device: &Device, steps: &'a [Step]) -> Self {
        let most = |field: fn(&Step) -> u32| steps.iter().map(field).max().unwrap();
        let streams = (0..=most(|step| step.stream)).map(|_| A::new(device)).collect();
        Self { steps, streams, slots: (0..=most(|step| step.slot)).map(|_| None).collect() }
    }

    fn play(&mut self) -> Duration {
        let start = Instant::now();
        for step in self.steps {
            let (stream, slot) = (&self.streams[step.stream as usize], &mut self.slots[step.slot as usize]);
            match step.bytes {
                Some(bytes) => *slot = Some(stream.alloc(bytes)),
                None => stream.free(slot.take().unwrap()),
            }
        }
        start.elapsed()
    }
}

/// Times warm passes, one thread to each list of steps, as the slowest thread sees them.
fn bench<A: Allocator>(group: &mut Group<'_>, device: &Device, name: &str, work: &[Vec<Step>]) {
    let mut players = Lazy::new(|| work.iter().map(|steps| Player::<A>::new(device, steps)).collect::<Vec<_>>());
    let mut is_warm = false;
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|passes| {
            let (together, warm_up) =
                (Barrier::new(work.len()), work.len() > 1 || !std::mem::replace(&mut is_warm, true));
            let play = |player: &mut Player<'_, A>| -> Duration {
                enter_context(device);
                let mut pass = || (together.wait(), player.play()).1;
                // New threads have yet to spread over the arenas.
                warm_up.then(&mut pass);
                (0..passes).map(|_| pass()).sum()
            };
            let slowest = thread::scope(|scope| {
                let threads: Vec<_> = players.iter_mut().map(|player| scope.spawn(|| play(player))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).max()
            });
            slowest.unwrap() / (work[0].len() / 2) as u32
        });
    });
}

fn beside_peers(criterion: &mut Criterion, device: &Device, name: &str, work: &[Vec<Step>]) {
    let mut group = group(criterion, device, name);
    bench::<Stream>(&mut group, device, Stream::NAME, work);
    device.trim().unwrap();
    if !device.id().is_simulated() {
        bench::<DriverStream>(&mut group, device, DriverStream::NAME, work);
        bench::<Arc<CudaStream>>(&mut group, device, <Arc<CudaStream>>::NAME, work);
        set_release_threshold(device, 0);
    }
}

fn synthetic(criterion: &mut Criterion, device: &Device) {
    beside_peers(criterion, device, "same size", &[workloads::same_size(10_000)]);
    for live in [1_000, 10_000] {
        beside_peers(criterion, device, &format!("{live} live"), &[workloads::churn(live, 50_000, 16 * MIB, 1, 1)]);
    }
    for threads in [1, 8] {
        let work: Vec<_> = (1..=threads).map(|seed| workloads::churn(100, 20_000, MIB, 1, seed)).collect();
        beside_peers(criterion, device, &format!("{threads} threads"), &work);
    }
    let long = [workloads::churn(1_000, 500_000, 16 * MIB, 1, 1)];
    bench::<Stream>(&mut group(criterion, device, "1000 live, ten times as long"), device, Stream::NAME, &long);
    for streams in [4, 40] {
        let mut group = group(criterion, device, &format!("{streams} streams"));
        bench::<Stream>(&mut group, device, Stream::NAME, &[workloads::churn(1_000, 50_000, 16 * MIB, streams, 1)]);
    }
}

fn traces(criterion: &mut Criterion, device: &Device) {
    for name in TRACES {
        let work = [workloads::trace(name)];
        beside_peers(criterion, device, name, &work);

        device.reset_peaks();
        Player::<Stream>::new(device, &work[0]).play();
        let limit = (device.memory_stats().peak_live_bytes as f64 * 1.05) as usize;
        device.trim().and_then(|_| device.set_memory_limit(Some(limit))).unwrap();
        bench::<Stream>(&mut group(criterion, device, name), device, "tidegate, limited", &work);
        device.set_memory_limit(None).and_then(|()| device.trim()).unwrap();
    }
}

/// What the other pools hand out, warm. The driver has no such cache, so there is no peer.
fn pools(criterion: &mut Criterion, device: &Device) {
    let (host_accessible, mut group) =
        (HostAccessibleAllocator::new(device).unwrap(), group(criterion, device, "pools"));
    group.bench_function("pinned buffer", |bencher| bencher.iter(|| device.alloc_pinned::<u8>(4 * MIB).unwrap()));
    group
        .bench_function("host-accessible block", |bencher| bencher.iter(|| host_accessible.alloc::<u8>(1024).unwrap()));
    group.bench_function("thread's stream", |bencher| bencher.iter(|| device.thread_stream().unwrap()));
}

fn main() {
    support::run(&[synthetic, traces, pools]);
}
