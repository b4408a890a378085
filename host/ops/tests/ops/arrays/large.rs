//! Lengths at which a block has several tiles, the tree has more levels, and indices pass 32 bits.

use tidegate::{Buffer, Result, SimulationOptions, Stream};
use tidegate_ops::{Direction, Keep, Ops, Reduction, Scan};

use super::numbers::assert_holds;
use crate::support::{on_gpu, on_simulation};

/// Checks the first, the middle and the last of `len` elements, and those around 2³².
fn assert_samples(stream: &Stream, buffer: &Buffer<u8>, len: usize, expected: impl Fn(usize) -> u8) -> Result<()> {
    let mut samples = [0, len / 2, (1 << 32) - 5000, len - 10_000].into_iter().map(|start| start..start + 10_000);
    samples.try_for_each(|range| {
        if range.end > len { Ok(()) } else { assert_holds(stream, &buffer.view(range.clone())?, range.map(&expected)) }
    })
}

/// The items count from 0 to 255, `rounds` times.
fn counting(stream: &Stream, rounds: usize) -> Result<Buffer<u8>> {
    let (mut items, mut done) = (stream.alloc(256 * rounds)?, 256);
    stream.copy(&stream.upload(&Vec::from_iter(0..=255))?, &mut items.view_mut(..done)?)?;
    while done < items.len() {
        let (first, mut rest) = items.view_mut(..)?.split_at(done)?;
        let len = done.min(rest.len());
        stream.copy(&first.view(..len)?, &mut rest.view_mut(..len)?)?;
        done += len;
    }
    Ok(items)
}

fn ones(stream: &Stream, rounds: usize) -> Result<Buffer<u8>> {
    let mut ones = stream.alloc(256 * rounds)?;
    stream.fill(&mut ones, 1).map(|()| ones)
}

/// It is given a number of rounds.
type Check = fn(&Ops, &Stream, usize) -> Result<()>;

/// Each has its own deadline.
const CHECKS: [Check; 5] = [
    |ops, stream, rounds| {
        let (ones, mut sums, mut sum) = (ones(stream, rounds)?, stream.alloc(256 * rounds)?, stream.alloc(1)?);
        ops.scan(Scan::Exclusive, Reduction::Sum, &ones, &mut sums)?.run(stream)?;
        assert_samples(stream, &sums, ones.len(), |i| i as u8)?;
        ops.reduce(Reduction::Sum, &ones.view(3..)?, &mut sum)?.run(stream)?;
        assert_holds(stream, &sum, [253])
    },
    |ops, stream, rounds| {
        let mut counts = stream.alloc(256)?;
        ops.histogram(0, 1, &counting(stream, rounds)?, &mut counts)?.run(stream)?;
        assert_holds(stream, &counts, [rounds as u64; 256])?;
        ops.histogram(1, 1, &ones(stream, rounds)?, &mut counts.view_mut(..1)?)?.run(stream)?;
        assert_holds(stream, &counts.view(..1)?, [256 * rounds as u64])
    },
    |ops, stream, rounds| {
        let (len, mut items, mut found, mut indices) =
            (256 * rounds, ones(stream, rounds)?, stream.alloc(3)?, stream.alloc(3)?);
        stream.fill(&mut items.view_mut(len - 2..)?, 2)?;
        ops.top_k(Direction::Descending, &items, &mut found, &mut indices)?.run(stream)?;
        assert_holds(stream, &indices, [len as u64 - 2, len as u64 - 1, 0])
    },
    |ops, stream, rounds| {
        let (items, mut kept, mut count) = (counting(stream, rounds)?, stream.alloc(256 * rounds)?, stream.alloc(1)?);
        ops.select(Keep::within(1..), &items, &mut kept, &mut count)?.run(stream)?;
        assert_holds(stream, &count, [255 * rounds as u64])?;
        assert_samples(stream, &kept, 255 * rounds, |i| 1 + (i % 255) as u8)
    },
    |ops, stream, rounds| {
        let mut items = counting(stream, rounds)?;
        ops.sort(Direction::Ascending, &mut items)?.run(stream)?;
        assert_samples(stream, &items, items.len(), |i| (i / rounds) as u8)
    },
];

#[test]
fn millions_of_items_are_handled() {
    for check in CHECKS {
        on_simulation(SimulationOptions::new().kernel_checker(false), move |simulation| {
            let device = &simulation.devices()[0];
            check(&Ops::load(device)?, &device.stream()?, 37_000)
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn more_items_than_32_bits_count_are_handled() {
    for check in CHECKS {
        on_gpu(move |device| check(&Ops::load(&device)?, &device.stream()?, 17_000_000));
    }
}
