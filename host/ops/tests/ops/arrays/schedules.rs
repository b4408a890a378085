//! Blocks that overlap, in many orders, with every check on.

use test_kernels::arrays::{self as kernels, Compose, KERNELS};
use tidegate::{Result, Simulation, SimulationOptions, Stream};
use tidegate_ops::{Direction, Keep, Ops, Scan};
use tidegate_ops_device::arrays::Operation;

use super::numbers::{Array, assert_holds, scans, sorted_indices};
use crate::support::with_deadline;

/// `test` is given an array of `len` items that differs by the seed.
fn explore(len: usize, test: fn(&Ops, &Stream, Array) -> Result<()>) {
    with_deadline(move || {
        for seed in 0..6 {
            let options = SimulationOptions::new().multiprocessors(1 + seed as u32 % 2).strict(true);
            let outcome = Simulation::explore(options, [seed], |simulation| {
                let device = &simulation.devices()[0];
                Ok(test(&Ops::load(device)?, &device.stream()?, Array { len, distinct: 5000, seed })?)
            });
            outcome.unwrap();
        }
        Ok(())
    });
}

#[test]
fn a_reduction_and_a_scan_are_right_in_any_schedule() {
    // The tree has two levels.
    explore(4608 * 34 + 5, |ops, stream, array| {
        let (module, maps) = (stream.device().load_kernels(KERNELS)?, array.items::<[u32; 2]>());
        let maps = Vec::from_iter(maps.into_iter().map(|[a, b]| [a | 1, b]));
        let (uploaded, mut out, mut total) = (stream.upload(&maps)?, stream.alloc(array.len)?, stream.alloc(1)?);
        ops.reduce_with(&module.get(kernels::reduce::<Compose>)?, Compose, &uploaded, &mut total)?.run(stream)?;
        ops.scan_with(Scan::Inclusive, &module.get(kernels::scan::<Compose>)?, Compose, &uploaded, &mut out)?
            .run(stream)?;
        let [expected, _] = scans(&maps, None, Compose.identity(), |earlier, later| Compose.combine(earlier, later));
        assert_holds(stream, &total, [expected[array.len - 1]])?;
        assert_holds(stream, &out, expected)
    });
}

#[test]
fn a_selection_and_a_histogram_are_right_in_any_schedule() {
    explore(9216 * 6 + 5, |ops, stream, array| {
        let items = array.items::<u8>();
        let (uploaded, mut kept) = (stream.upload(&items)?, stream.alloc(array.len)?);
        let (mut count, mut counts) = (stream.alloc(1)?, stream.alloc(64)?);
        ops.select(Keep::within(100..), &uploaded, &mut kept, &mut count)?.run(stream)?;
        let count = stream.download(&count)?[0] as usize;
        assert_holds(stream, &kept.view(..count)?, items.iter().copied().filter(|&item| item >= 100))?;
        ops.histogram(0, 4, &uploaded, &mut counts)?.run(stream)?;
        assert_holds(stream, &counts, (0..64).map(|bin| items.iter().filter(|&item| item / 4 == bin).count() as u64))
    });
}

#[test]
fn a_sort_is_right_in_any_schedule() {
    explore(9216 * 6 + 5, |ops, stream, array| {
        let keys = array.items::<i16>();
        let (mut sorted, mut indices) = (stream.upload(&keys)?, stream.upload(&Vec::from_iter(0..array.len as u32))?);
        let mut alone = stream.upload(&keys)?;
        ops.sort(Direction::Descending, &mut alone)?.run(stream)?;
        assert_holds(
            stream,
            &alone,
            sorted_indices(&keys, Direction::Descending).into_iter().map(|index| keys[index]),
        )?;
        ops.sort_pairs(Direction::Ascending, &mut sorted, &mut indices)?.run(stream)?;
        assert_holds(
            stream,
            &indices,
            sorted_indices(&keys, Direction::Ascending).into_iter().map(|index| index as u32),
        )
    });
}

#[test]
fn top_k_is_right_in_any_schedule() {
    explore(9216 * 6 + 5, |ops, stream, array| {
        let (items, mut found, mut indices) = (array.items::<f32>(), stream.alloc(100)?, stream.alloc(100)?);
        ops.top_k(Direction::Descending, &stream.upload(&items)?, &mut found, &mut indices)?.run(stream)?;
        assert_holds(
            stream,
            &indices,
            sorted_indices(&items, Direction::Descending)[..100].iter().map(|&index| index as u64),
        )
    });
}
