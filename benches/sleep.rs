//! Putting a memory group to sleep and waking it, beside the plain copies and fills that it cannot do without.

pub mod support;

use std::time::{Duration, Instant};

use criterion::Criterion;
use tidegate::{Buffer, Contents, Device, MemoryGroup, Result, Stream};

const GB: usize = 1_000_000_000;
const ROUNDS: usize = 5;

/// The plain copy goes round pinned memory of this size, since pinning all of it twice would take most of the run.
const PLAIN_COPY: usize = 2 * GB;

fn time(work: impl FnOnce() -> Result<()>) -> Duration {
    let start = Instant::now();
    work().unwrap();
    start.elapsed()
}

/// The median of each of the times that a `round` gives.
fn medians<const N: usize>(round: impl FnMut() -> [Duration; N]) -> [Duration; N] {
    let mut rounds: Vec<_> = std::iter::repeat_with(round).take(ROUNDS).collect();
    std::array::from_fn(|at| {
        rounds.sort_by_key(|times| times[at]);
        rounds[ROUNDS / 2][at]
    })
}

/// The bytes of each tensor of a model of Qwen2.5-7B's shape, at two to an element. Few are whole pages.
fn model() -> Vec<usize> {
    let (width, keys, hidden, words) = (3584, 512, 18_944, 152_064);
    let attention = [width * width, width, width * keys, keys, width * keys, keys, width * width];
    let layer = [&attention[..], &[width * hidden; 3], &[width; 2]].concat();
    [vec![words * width], layer.repeat(28), vec![width, words * width]].concat().iter().map(|len| 2 * len).collect()
}

/// The simulated device's memory is the host's, so it gets far less.
fn scaled(device: &Device, bytes: usize) -> usize {
    if device.id().is_simulated() { bytes.div_ceil(256) } else { bytes }
}

/// A new group, with a buffer of ones for each of `sizes`, and their bytes.
fn load(stream: &Stream, sizes: &[usize]) -> Result<(MemoryGroup, Vec<Buffer<u8>>, usize)> {
    let group = MemoryGroup::new(stream.device(), "benchmark")?;
    let allocate = || sizes.iter().map(|&bytes| stream.alloc(scaled(stream.device(), bytes))).collect();
    let mut buffers: Vec<_> = group.run::<Result<_>>(allocate)?;
    fill(stream, &mut buffers, 1)?;
    let bytes = group.bytes();
    Ok((group, buffers, bytes))
}

fn fill(stream: &Stream, buffers: &mut [Buffer<u8>], value: u8) -> Result<()> {
    buffers.iter_mut().try_for_each(|buffer| stream.fill(buffer, value)).and_then(|()| stream.synchronize())
}

fn check(stream: &Stream, buffers: &[Buffer<u8>], value: u8) {
    for buffer in buffers {
        assert_eq!(stream.verify_fill(buffer, value).and_then(|check| check.wait()).unwrap(), None);
    }
}

fn kept(_: &mut Criterion, device: &Device) {
    let stream = device.stream().unwrap();
    let (group, buffers, bytes) = load(&stream, &model()).unwrap();
    println!("keeping {:.2} GB in {} buffers", bytes as f64 / 1e9, buffers.len());
    println!("  first sleep: {:.2?}", time(|| group.sleep(Contents::Keep)));
    group.wake().unwrap();

    let len = scaled(device, PLAIN_COPY);
    let (mut plain, mut pinned) = (stream.alloc_zeroed::<u8>(len).unwrap(), device.alloc_pinned::<u8>(len).unwrap());
    let mut copy_all = |is_to_host| {
        for len in (0..bytes).step_by(len).map(|done| len.min(bytes - done)) {
            let (mut plain, mut pinned) = (plain.view_mut(..len)?, pinned.view_mut(..len)?);
            if is_to_host { stream.copy(&plain, &mut pinned) } else { stream.copy(&pinned, &mut plain) }?;
        }
        stream.synchronize()
    };
    let [sleep, wake, to_host, to_device] = medians(|| {
        let (sleep, wake) = (time(|| group.sleep(Contents::Keep)), time(|| group.wake()));
        [sleep, wake, time(|| copy_all(true)), time(|| copy_all(false))]
    });
    let rate = |time: Duration| bytes as f64 / time.as_secs_f64() / 1e9;
    for (name, ours, plain) in [("sleep", sleep, to_host), ("wake", wake, to_device)] {
        let (ours_rate, plain_rate) = (rate(ours), rate(plain));
        let ratio = ours_rate / plain_rate;
        println!("  {name}: {ours:.1?}, {ours_rate:.1} GB/s; a pinned copy {plain_rate:.1} GB/s; ratio {ratio:.3}");
    }
    check(&stream, &buffers, 1);
}

/// A KV cache of a buffer for each layer, and then four models.
fn discarded(_: &mut Criterion, device: &Device) {
    let stream = device.stream().unwrap();
    for sizes in [vec![60 * GB / 80; 80], model().repeat(4)] {
        let (group, mut buffers, bytes) = match load(&stream, &sizes) {
            Ok(loaded) => loaded,
            Err(error) => return println!("discarding: {error}"),
        };
        let [zeros, sleep, wake] = medians(|| {
            let plain = time(|| fill(&stream, &mut buffers, 1));
            [plain, time(|| group.sleep(Contents::Discard)), time(|| group.wake())]
        });
        println!("discarding {:.2} GB in {} buffers", bytes as f64 / 1e9, buffers.len());
        let beyond = (sleep + wake).saturating_sub(zeros);
        println!("  sleep {sleep:.1?}, wake {wake:.1?}; a plain fill {zeros:.1?}; beyond that {beyond:.1?}");
        check(&stream, &buffers, 0);
    }
}

fn main() {
    support::run(&[kept, discarded]);
}
