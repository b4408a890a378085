//! Reductions, scans, selections and sorts beside CUB's, and top-k beside PyTorch's, which runs in a child process. Words on the command
//! line pick rows.
//!
//! A turn beside CUB replays a graph that works through 2²⁸ random items, in arrays of the row's length. Both sides are given their scratch,
//! and must get the same results, but for the rounding of floats.

#[path = "support/cub.rs"]
mod cub;
#[path = "../../../benches/support/peer.rs"]
mod peer;
pub mod support;

use std::cell::LazyCell;
use std::f32::consts::TAU;
use std::ops::Range;

use tidegate::{Buffer, Error, Result, Stream};
use tidegate_ops::{Direction, Keep, Ops, Reduction, Scan, Scratch};

use crate::cub::{Cub, Work};
use crate::peer::Peer;
use crate::support::{TURNS, in_turn, is_wanted, summarise, time};

const ALL_ITEMS: usize = 1 << 28;

/// One side's.
struct Buffers {
    items: Buffer<u32>,
    values: Buffer<u32>,
    out: Buffer<u32>,
    count: Buffer<u64>,
}

fn main() -> Result<()> {
    let device = support::open()?;
    if device.id().is_simulated() {
        println!("scans and sorts are timed only on a GPU, with `--features cuda`");
        return Ok(());
    }
    let (ops, stream) = (Ops::load(&device)?, device.stream()?);
    let mut scratch = Scratch::new(&stream, stream.alloc(9 * ALL_ITEMS)?)?;
    beside_cub(&ops, &stream, &mut scratch)?;
    beside_pytorch(&ops, &stream, &mut scratch)
}

/// As `torch.randn`. The time of a radix select depends on how many items are alike.
fn normal(stream: &Stream, len: usize) -> Result<Buffer<f32>> {
    let mut random = fastrand::Rng::with_seed(2);
    stream.upload(&Vec::from_iter(
        (0..len).map(|_| (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos()),
    ))
}

fn beside_cub(ops: &Ops, stream: &Stream, scratch: &mut Scratch) -> Result<()> {
    let (cub, mut generator) = (LazyCell::new(|| Cub::compile(stream.device())), fastrand::Rng::with_seed(1));
    let words = stream.upload(&Vec::from_iter((0..ALL_ITEMS).map(|_| generator.u32(..))))?;
    let floats = normal(stream, ALL_ITEMS)?.cast::<u32>()?;
    let mut spare = stream.alloc::<u32>(ALL_ITEMS)?;

    for (title, work) in [
        ("reduce", Work::Reduce),
        ("scan", Work::Scan),
        ("select", Work::Select),
        ("float scan", Work::FloatScan),
        ("sort of keys", Work::SortKeys),
        ("sort of pairs", Work::SortPairs),
    ] {
        let (items, mut speeds) = (if work == Work::FloatScan { &floats } else { &words }, Vec::new());
        for bits in [20, 24, 28].into_iter().filter(|bits| is_wanted(&format!("{title}, 2^{bits}"))) {
            let (len, mut sides) = (1 << bits, [Buffers::new(stream)?, Buffers::new(stream)?]);
            let (arrays, mut their_scratch) = (ALL_ITEMS / len, stream.alloc::<u8>(cub.scratch_bytes(work, len))?);
            let [ours, theirs] = &mut sides;
            let (our_graph, ()) = stream.capture(|stream| {
                (0..arrays).try_for_each(|nth| ours.queue(ops, stream, scratch, work, nth * len..(nth + 1) * len))
            })?;
            let mut queue_theirs = |stream: &Stream| {
                stream.borrow_raw(|scope| {
                    let [scratch, count] =
                        [scope.write(&mut their_scratch)?, scope.write(&mut theirs.count)?].map(|it| it.get());
                    let arrays =
                        [&mut theirs.items, &mut theirs.out, &mut theirs.values, &mut spare].map(|it| scope.write(it));
                    let starts = arrays.into_iter().collect::<Result<Vec<_>>>()?;
                    for offset in (0..4 * ALL_ITEMS as u64).step_by(4 * len) {
                        let at = |nth: usize| starts[nth].get() + offset;
                        // SAFETY: the scope has lent them all, and they have those sizes.
                        unsafe { cub.queue(scope.stream(), work, len, [scratch, at(0), at(1), at(2), at(3), count]) };
                    }
                    Ok::<_, Error>(())
                })
            };
            queue_theirs(stream)?;
            let graphs = [our_graph, stream.capture(queue_theirs)?.0];

            let times = in_turn(2, TURNS, |nth| {
                sides[nth].reset(stream, items, &floats).and_then(|()| time(stream, &graphs[nth]))
            })?;
            let [ours, theirs] = [sides[0].last_results(stream, len)?, sides[1].last_results(stream, len)?];
            // The sums wander by about the root of their length.
            let is_close = |a, b| (f32::from_bits(a) - f32::from_bits(b)).abs() < 1e-3 * (len as f32).sqrt();
            let agree = |(&a, &b): (&u32, &u32)| a == b || work == Work::FloatScan && is_close(a, b);
            assert!(ours.len() == theirs.len() && ours.iter().zip(&theirs).all(agree), "{title}: the results differ");
            let ([ours, theirs], speed) = ([0, 1].map(|nth| times[nth] / arrays as f64 * 1e6), times[1] / times[0]);
            println!("{title}, 2^{bits}: {ours:.1} µs; CUB {theirs:.1}; speed over CUB: {speed:.2}");
            speeds.push(speed);
        }
        summarise(title, "CUB", &speeds);
    }
    Ok(())
}

impl Buffers {
    fn new(stream: &Stream) -> Result<Self> {
        let array = || stream.alloc_zeroed(ALL_ITEMS);
        Ok(Self { items: array()?, values: array()?, out: array()?, count: stream.alloc_zeroed(1)? })
    }

    /// A sort has changed them.
    fn reset(&mut self, stream: &Stream, items: &Buffer<u32>, values: &Buffer<u32>) -> Result<()> {
        stream.copy(items, &mut self.items)?;
        stream.copy(values, &mut self.values)?;
        stream.fill(&mut self.out, 0)
    }

    fn queue(
        &mut self,
        ops: &Ops,
        stream: &Stream,
        scratch: &mut Scratch,
        work: Work,
        array: Range<usize>,
    ) -> Result<()> {
        let (mut items, mut values) = (self.items.view_mut(array.clone())?, self.values.view_mut(array.clone())?);
        let mut out = self.out.view_mut(array)?;
        let mut run = |op: tidegate_ops::ArrayOp<'_>| op.with_scratch(scratch).run(stream);
        match work {
            Work::Reduce => run(ops.reduce(Reduction::Sum, &items, &mut out.view_mut(..1)?)?),
            Work::Scan => run(ops.scan(Scan::Inclusive, Reduction::Sum, &items, &mut out)?),
            Work::Select => run(ops.select(Keep::within(..1 << 31), &items, &mut out, &mut self.count)?),
            Work::FloatScan => {
                run(ops.scan(Scan::Inclusive, Reduction::Sum, &items.cast::<f32>()?, &mut out.cast()?)?)
            }
            Work::SortKeys => run(ops.sort(Direction::Ascending, &mut items)?),
            Work::SortPairs => run(ops.sort_pairs(Direction::Ascending, &mut items, &mut values)?),
        }
    }

    /// Parts of the last array. CUB's sorts use `out` as their spare, so it counts only where the items are unsorted.
    fn last_results(&self, stream: &Stream, len: usize) -> Result<Vec<u32>> {
        let sample = |buffer: &Buffer<u32>| -> Result<Vec<u32>> {
            let starts = [0, len / 2 - (1 << 16), len - (1 << 17)].map(|start| ALL_ITEMS - len + start);
            Ok(starts
                .map(|start| stream.download(&buffer.view(start..start + (1 << 17))?))
                .into_iter()
                .collect::<Result<Vec<_>>>()?
                .concat())
        };
        let items = sample(&self.items)?;
        let out = if items[..1 << 17].is_sorted() { Vec::new() } else { sample(&self.out)? };
        Ok([items, sample(&self.values)?, out, stream.download(&self.count.view(..)?.cast()?)?].concat())
    }
}

fn beside_pytorch(ops: &Ops, stream: &Stream, scratch: &mut Scratch) -> Result<()> {
    const REPEATS: usize = 10;
    let (mut peer, mut speeds) = (None, Vec::new());
    for (name, rows, len, k) in
        [("top 100 of 2^26", 1, 1 << 26, 100), ("top 50 of 64 rows of 128,256", 64, 128_256, 50)]
    {
        if !is_wanted(name) {
            continue;
        }
        let peer = peer.get_or_insert_with(|| Peer::start(include_str!("../../../benches/peers/top_k.py")));
        let (items, mut found, mut indices) =
            (normal(stream, rows * len)?, stream.alloc(rows * k)?, stream.alloc(rows * k)?);
        let (graph, ()) = stream.capture(|stream| {
            (0..REPEATS).try_for_each(|_| {
                ops.top_k_rows(Direction::Descending, rows, &items, &mut found, &mut indices)?
                    .with_scratch(scratch)
                    .run(stream)
            })
        })?;
        let request = format!("{rows} {len} {k} {REPEATS}");
        let times = in_turn(2, TURNS, |nth| if nth == 0 { time(stream, &graph) } else { Ok(peer.time(&request)) })?;
        let ([ours, theirs], speed) = ([0, 1].map(|nth| times[nth] / REPEATS as f64 * 1e6), times[1] / times[0]);
        println!("{name}: {ours:.1} µs; torch.topk {theirs:.1}; speed over torch.topk: {speed:.2}");
        speeds.push(speed);
    }
    summarise("top-k", "torch.topk", &speeds);
    Ok(())
}
