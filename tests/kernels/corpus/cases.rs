//! How each kernel of the corpus is launched, what it should give, and what is wrong with its twin.

use bytemuck::Pod;
use test_kernels::corpus::blocks::{self, PREFIX};
use test_kernels::corpus::grids::{self, CUBE, SIDE};
use test_kernels::corpus::others::{self, BINS};
use test_kernels::corpus::{KERNELS, THREADS, reductions, scans};
use tidegate::KernelBug::{self, *};
use tidegate::{AllocOptions, Buffer, Device, In, Kernel, LaunchConfig, Module, Out, Pages, Result, Source, Stream};

const BLOCKS: usize = 4;
const ALL: usize = BLOCKS * THREADS;
/// It leaves the last block a warp and a part of another with no elements.
const MOST: usize = ALL - 37;
const WARPS: usize = ALL / 32;

pub struct Case {
    pub name: &'static str,
    /// With none, the twin only gives a wrong result, under some seeds.
    pub bug: Option<KernelBug>,
    pub correct: fn(&Bench) -> Result<Vec<f64>>,
    pub twin: fn(&Bench) -> Result<Vec<f64>>,
    pub expected: fn() -> Vec<f64>,
}

impl Case {
    pub fn has_floats(&self) -> bool {
        ["softmax", "tiled_product"].contains(&self.name)
    }

    pub fn needs_strict(&self) -> bool {
        ["row_sums", "padded_sums", "tail_min"].contains(&self.name)
    }

    /// Whether the twin's faulty access goes through a cell, so that its line can be known.
    pub fn is_seen(&self) -> bool {
        !["row_sums", "padded_sums", "raw_double", "recursive_sum"].contains(&self.name)
    }

    /// Whether the twin may run on a GPU: it does not spin, and misses no barrier's or warp's threads.
    pub fn twin_is_sure_to_end(&self) -> bool {
        !matches!(self.bug, Some(DivergentBarrier | DivergentWarp | WrongMask | NoProgress))
            && self.name != "locked_sum"
    }
}

/// Each is its name, its twin's bug, its launch, in which a constant picks the twin, and what that should give.
macro_rules! cases {
    ($($name:ident: $($bug:ident,)? |$bench:ident, $is_twin:ident| $launch:expr, $expected:expr;)*) => {
        pub const CASES: &[Case] = &[$({
            fn launch<const $is_twin: bool>($bench: &Bench) -> Result<Vec<f64>> {
                $launch
            }
            Case { name: stringify!($name), bug: [$(Some($bug),)? None][0], correct: launch::<false>, twin: launch::<true>, expected: || widened($expected) }
        }),*];
    };
}

cases! {
    tree_sum: Race, |b, BUG| b.run(b.module.get(reductions::tree_sum::<BUG>)?, blocks(), MOST, BLOCKS), sums(MOST, THREADS);
    serial_sum: DivergentBarrier, |b, BUG| b.run(b.module.get(reductions::serial_sum::<BUG>)?, blocks(), MOST, BLOCKS), sums(MOST, THREADS);
    shuffle_sum: WrongMask, |b, BUG| b.run(b.module.get(reductions::shuffle_sum::<BUG>)?, blocks(), MOST, WARPS), warp_sums();
    lockstep_sum: Race, |b, BUG| b.run(b.module.get(reductions::lockstep_sum::<BUG>)?, blocks(), MOST, WARPS), warp_sums();
    partial_warp_sum: WrongMask, |b, BUG| b.run(b.module.get(reductions::partial_warp_sum::<BUG>)?, LaunchConfig::new(10, 50), MOST, 1), sums(MOST, ALL);
    atomic_sum: Race, |b, BUG| b.run(b.module.get(reductions::atomic_sum::<BUG>)?, blocks(), MOST, 1), sums(MOST, ALL);
    last_block_sum: Race, |b, BUG| b.run(b.module.get(reductions::last_block_sum::<BUG>)?, blocks(), MOST, 2 + WARPS),
        [sums(MOST, ALL), vec![BLOCKS as u32], warp_sums()].concat();
    locked_sum: Race, |b, BUG| b.run(b.module.get(reductions::locked_sum::<BUG>)?, blocks(), MOST, 2), [sums(MOST, ALL)[0], 0];
    tail_min: AbsentLane, |b, BUG| b.run(b.module.get(reductions::tail_min::<BUG>)?, blocks(), MOST, MOST.div_ceil(32)),
        (0..MOST).step_by(32).filter_map(|start| (start..MOST.min(start + 32)).map(input).min());
    edge_product: DivergentWarp, |b, BUG| b.run(b.module.get(reductions::edge_product::<BUG>)?, blocks(), MOST, ALL / 4),
        (0..ALL).step_by(4).map(|start| (start..MOST.min(start + 4)).map(|i| input(i) % 8 * 4).sum::<u32>());
    recursive_sum: StackOverflow, |b, BUG| b.run(b.module.get(reductions::recursive_sum::<BUG>)?, blocks(), MOST, 1), sums(MOST, ALL);

    ticket_sum: |b, BUG| b.run(b.module.get(blocks::ticket_sum::<BUG>)?, blocks(), ALL, 3), [sums(ALL, ALL)[0], sums(ALL, ALL)[0], BLOCKS as u32];
    look_back: |b, BUG| b.run(b.module.get(blocks::look_back::<BUG>)?, LaunchConfig::new(16, THREADS as u32), 16 * THREADS, 16),
        (1..=16).map(|blocks| PREFIX | (0..blocks * THREADS).map(input).sum::<u32>());
    atomic_max: |b, BUG| b.run(b.module.get(blocks::atomic_max::<BUG>)?, blocks(), ALL, 1), (0..ALL).map(input).max();
    fenced_sum: Race, |b, BUG| b.run(b.module.get(blocks::fenced_sum::<BUG>)?, blocks(), ALL, 2 + BLOCKS), {
        let firsts = (0..ALL).step_by(THREADS).map(input);
        [firsts.clone().sum(), BLOCKS as u32].into_iter().chain(firsts)
    };
    grid_barrier: NoProgress, |b, BUG| b.run(b.module.get(blocks::grid_barrier::<BUG>)?, LaunchConfig::new(ALL as u32 / 8, 8), ALL, 3), {
        let total = (0..ALL).step_by(8).map(input).sum();
        [total, total, ALL as u32 / 8]
    };

    doubling_scan: Race, |b, BUG| b.run(b.module.get(scans::doubling_scan::<BUG>)?, blocks(), ALL, ALL), each(THREADS, scan);
    tree_scan: DivergentBarrier, |b, BUG| b.run(b.module.get(scans::tree_scan::<BUG>)?, blocks(), ALL, ALL), each(THREADS, scan);
    warp_scan: WrongMask, |b, BUG| b.run(b.module.get(scans::warp_scan::<BUG>)?, blocks(), ALL, ALL), each(32, scan);
    chained_scan: NoProgress, |b, BUG| b.run(b.module.get(scans::chained_scan::<BUG>)?, blocks(), ALL, ALL + WARPS),
        [each(ALL, scan), vec![1; WARPS]].concat();
    compact: Race, |b, BUG| b.run(b.module.get(scans::compact::<BUG>)?, blocks(), ALL, ALL), each(32, |part| {
        part.sort_by_key(|x| x % 2 == 0);
        part.iter_mut().for_each(|x| *x *= *x % 2);
    });
    bitonic_sort: Race, |b, BUG| b.run(b.module.get(scans::bitonic_sort::<BUG>)?, blocks(), ALL, ALL), each(THREADS, <[u32]>::sort);

    transpose: OutOfBounds, |b, BUG| b.run(b.module.get(grids::transpose::<BUG>)?, tiles(), SIDE * SIDE, SIDE * SIDE), transposed();
    tiled_transpose: Race, |b, BUG| b.run(b.module.get(grids::tiled_transpose::<BUG>)?, tiles(), SIDE * SIDE, SIDE * SIDE), transposed();
    line_stencil: UnwrittenRead, |b, BUG| b.run(b.module.get(grids::line_stencil::<BUG>)?, blocks(), ALL, ALL),
        (0..ALL).map(|i| (i.saturating_sub(1)..ALL.min(i + 2)).map(input).sum::<u32>());
    cube_stencil: Race, |b, BUG| b.run(b.module.get(grids::cube_stencil::<BUG>)?, LaunchConfig::new([2; 3], [4; 3]), ALL, ALL), {
        let next = |i: usize, step: usize| i - i / step % CUBE * step + (i / step + 1) % CUBE * step;
        (0..ALL).map(move |i| [i, next(i, 1), next(i, CUBE), next(i, CUBE * CUBE)].map(input).iter().sum::<u32>())
    };
    tiled_product: Race, |b, BUG| b.run(b.module.get(grids::tiled_product::<BUG>)?, tiles(), SIDE * SIDE, SIDE * SIDE), {
        let at = |row: usize, column: usize| f64::from(f32::input(row * SIDE + column));
        (0..SIDE * SIDE).map(move |i| (0..SIDE).map(|k| at(i / SIDE, k) * at(k, i % SIDE)).sum::<f64>())
    };

    shared_histogram: UnwrittenRead, |b, BUG| b.run(b.module.get(others::shared_histogram::<BUG>)?, blocks(), ALL, BINS), histogram();
    global_histogram: Race, |b, BUG| b.run(b.module.get(others::global_histogram::<BUG>)?, blocks(), ALL, BINS), histogram();
    softmax: Race, |b, BUG| b.run(b.module.get(others::softmax::<BUG>)?, blocks(), ALL, ALL), {
        let weight = |i: usize| f64::from(f32::input(i)).exp();
        (0..ALL).map(move |i| weight(i) / (0..THREADS).map(|k| weight(i / THREADS * THREADS + k)).sum::<f64>())
    };
    reverse: OutOfBounds, |b, BUG| b.run(b.module.get(others::reverse::<BUG>)?, blocks().with_shared_memory(4 * THREADS), ALL, ALL),
        each(THREADS, <[u32]>::reverse);
    sum_pages: UnlistedPage, |b, BUG| {
        let (pages, table, mut out) = (b.inputs::<u32>(ALL)?.into_chunks(THREADS)?, b.stream.upload(&[3, 1])?, b.alloc(THREADS)?);
        let (read, written) = ([&pages[1], &pages[3]], &mut [] as &mut [Buffer<u32>]);
        let arguments = (Pages::new(pages[0].address(), &read, written), &table, &mut out);
        b.stream.launch(&b.module.get(others::sum_pages::<BUG>)?, blocks(), arguments).and_then(|()| b.results(&out))
    }, (0..THREADS).map(|i| input(THREADS + i) + input(3 * THREADS + i));
    row_sums: UnwrittenRead, |b, BUG| {
        let mut out = b.alloc(THREADS)?;
        b.stream.launch(&b.module.get(others::row_sums::<BUG>)?, blocks(), (&b.inputs(ALL)?, &mut out))?;
        b.results(&out)
    }, sums(ALL, 4);
    padded_sums: UnwrittenRead, |b, BUG| {
        let (mut x, mut out) = (b.alloc(4 * WARPS)?, b.alloc(WARPS)?);
        (0..WARPS).try_for_each(|row| b.stream.upload_into(&[input(row); 3], &mut x.view_mut(4 * row..4 * row + 3)?))?;
        b.stream.launch(&b.module.get(others::padded_sums::<BUG>)?, blocks(), (&x, 3, &mut out))?;
        b.results(&out)
    }, (0..WARPS).map(|row| 3 * input(row));
    raw_double: OutOfBounds, |b, BUG| {
        // SAFETY: the output is as long as the input. The twin writes past it, where tests expect that to be caught.
        let (kernel, mut out) = (unsafe { b.module.get_unchecked(others::raw_double::<BUG>) }?, b.alloc(MOST)?);
        b.stream.launch(&kernel, blocks(), (&b.inputs(MOST)?, &mut out)).and_then(|()| b.results(&out))
    }, (0..MOST).map(|i| 2 * input(i));
}

/// The corpus on one device.
pub struct Bench {
    stream: Stream,
    module: Module,
}

impl Bench {
    pub fn on(device: &Device) -> Result<Self> {
        Ok(Self { stream: device.stream()?, module: device.load_kernels(KERNELS)? })
    }

    /// Each buffer is an allocation of the driver's own, which is where `compute-sanitizer` sees the most.
    fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.stream.alloc_with(len, AllocOptions::new().source(Source::Plain))
    }

    fn inputs<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        self.stream.upload_into(&Vec::from_iter((0..len).map(T::input)), &mut buffer).map(|()| buffer)
    }

    fn results<T: Element>(&self, out: &Buffer<T>) -> Result<Vec<f64>> {
        self.stream.download(out).map(widened)
    }

    fn run<T: Element>(
        &self,
        kernel: Kernel<(In<T>, Out<T>)>,
        config: LaunchConfig,
        inputs: usize,
        outputs: usize,
    ) -> Result<Vec<f64>> {
        let mut out = self.alloc(outputs)?;
        self.stream.fill(&mut out, T::zeroed())?;
        self.stream.launch(&kernel, config, (&self.inputs(inputs)?, &mut out))?;
        self.results(&out)
    }
}

trait Element: Pod + Into<f64> {
    fn input(index: usize) -> Self;
}

impl Element for u32 {
    fn input(index: usize) -> Self {
        input(index)
    }
}

impl Element for f32 {
    fn input(index: usize) -> Self {
        input(index) as f32 / 300.0
    }
}

fn input(index: usize) -> u32 {
    fastrand::Rng::with_seed(index as u64).u32(1..1000)
}

fn widened(numbers: impl IntoIterator<Item = impl Into<f64>>) -> Vec<f64> {
    numbers.into_iter().map(Into::into).collect()
}

fn blocks() -> LaunchConfig {
    LaunchConfig::new(BLOCKS as u32, THREADS as u32)
}

fn tiles() -> LaunchConfig {
    LaunchConfig::new([SIDE.div_ceil(grids::TILE) as u32; 2], [grids::TILE as u32; 2])
}

/// The sum of each `size` among the first `len` inputs.
fn sums(len: usize, size: usize) -> Vec<u32> {
    (0..ALL).step_by(size).map(|start| (start..len.min(start + size)).map(input).sum()).collect()
}

fn warp_sums() -> Vec<u32> {
    sums(MOST, 32)
}

/// The inputs, with `change` made to each `size` of them.
fn each(size: usize, change: fn(&mut [u32])) -> Vec<u32> {
    let mut all: Vec<_> = (0..ALL).map(input).collect();
    all.chunks_mut(size).for_each(change);
    all
}

fn scan(part: &mut [u32]) {
    (1..part.len()).for_each(|i| part[i] += part[i - 1]);
}

fn transposed() -> impl Iterator<Item = u32> {
    (0..SIDE * SIDE).map(|i| input(i % SIDE * SIDE + i / SIDE))
}

fn histogram() -> impl Iterator<Item = u32> {
    (0..BINS as u32).map(|bin| (0..ALL).filter(|&i| input(i) % BINS as u32 == bin).count() as u32)
}
