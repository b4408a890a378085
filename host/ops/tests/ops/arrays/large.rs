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
fn check(ops: &Ops, stream: &Stream, rounds: usize) -> Result<()> {
    let len = 256 * rounds;
    let (mut other, mut items, mut one) = (stream.alloc::<u8>(len)?, stream.alloc::<u8>(len)?, stream.alloc::<u8>(1)?);
    stream.fill(&mut other, 1)?;
    ops.scan(Scan::Exclusive, Reduction::Sum, &other, &mut items)?.run(stream)?;
    assert_samples(stream, &items, len, |i| i as u8)?;
    ops.reduce(Reduction::Sum, &other.view(3..)?, &mut one)?.run(stream)?;
    assert_holds(stream, &one, [253])?;

    let mut counts = stream.alloc(256)?;
    ops.histogram(0, 1, &items, &mut counts)?.run(stream)?;
    assert_holds(stream, &counts, [rounds as u64; 256])?;
    ops.histogram(1, 1, &other, &mut counts.view_mut(..1)?)?.run(stream)?;
    assert_holds(stream, &counts.view(..1)?, [len as u64])?;

    let (mut found, mut indices) = (stream.alloc(3)?, stream.alloc(3)?);
    stream.fill(&mut other.view_mut(len - 2..)?, 2)?;
    ops.top_k(Direction::Descending, &other, &mut found, &mut indices)?.run(stream)?;
    assert_holds(stream, &indices, [len as u64 - 2, len as u64 - 1, 0])?;

    ops.select(Keep::within(1..), &items, &mut other, &mut counts.view_mut(..1)?)?.run(stream)?;
    assert_holds(stream, &counts.view(..1)?, [255 * rounds as u64])?;
    assert_samples(stream, &other, 255 * rounds, |i| 1 + (i % 255) as u8)?;

    ops.sort(Direction::Ascending, &mut items)?.run(stream)?;
    assert_samples(stream, &items, len, |i| (i / rounds) as u8)
}

#[test]
fn millions_of_items_are_handled() {
    on_simulation(SimulationOptions::new().kernel_checker(false), |simulation| {
        let device = &simulation.devices()[0];
        check(&Ops::load(device)?, &device.stream()?, 15_500)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn more_items_than_32_bits_count_are_handled() {
    on_gpu(|device| check(&Ops::load(&device)?, &device.stream()?, 17_000_000));
}
