//! Which launches overlap. On the simulated device, one that does takes none of the 2 µs that any other does.

use std::time::Duration;

use tidegate::{Buffer, In, Kernel, LaunchConfig, Out, Result, Stream};
use tidegate_device::overlap;
use tidegate_device::prelude::*;

use crate::launching::{passes, plain, time_of};

#[kernel]
fn add(early: &[u32], late: Late<&[u32]>, out: Late<PerThread<u32>>) {
    overlap::let_next_begin();
    let (early, late, waited) = (early[0], late.slice(0..late.len()), overlap::wait_for_earlier());
    out.open(waited).for_each(|(i, out)| *out = early + late.open(waited)[i]);
}

#[kernel]
fn add_without_waiting(early: &[u32], _: Late<&[u32]>, out: PerThread<u32>) {
    out.for_each(|(_, out)| *out = early[0]);
}

type Add = Kernel<(In<u32>, In<u32>, Out<u32>)>;

/// Each step is the buffer that is read early, the one that is read late, and the one that is written.
fn queue(stream: &Stream, kernel: &Add, buffers: &mut [Buffer<u32>], steps: &[[usize; 3]]) -> Result<()> {
    steps.iter().try_for_each(|&step| {
        let [early, late, out] = buffers.get_disjoint_mut(step).unwrap();
        stream.launch(kernel, LaunchConfig::new(1, 1), (&*early, &*late, out))
    })
}

/// How many launches of `work` are ordinary.
fn ordinary(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<u128> {
    time_of(stream, work).map(|time| (time + Duration::from_nanos(500)).as_micros() / 2)
}

fn with_buffers(test: impl FnOnce(&Stream, [Add; 2], &mut [Buffer<u32>]) -> Result<()> + Send + 'static) {
    passes(plain(), |module, stream| {
        let mut buffers = (0..6).map(|_| stream.upload(&[1])).collect::<Result<Vec<_>>>()?;
        stream.synchronize()?;
        test(stream, [module.get(add)?, module.get(add_without_waiting)?], &mut buffers)
    });
}

#[test]
fn a_launch_overlaps_unless_a_kernel_since_the_last_ordinary_one_wrote_what_it_reads_early() {
    let chains: [(&[[usize; 3]], u128); 5] = [
        // Only what is read late is written.
        (&[[0, 1, 2], [0, 2, 1], [0, 1, 2], [0, 2, 1]], 0),
        // By the kernel just ahead, and by one far ahead.
        (&[[0, 1, 2], [2, 1, 3]], 1),
        (&[[0, 1, 2], [0, 2, 3], [0, 3, 4], [0, 4, 5], [2, 5, 3]], 1),
        // One ordinary launch settles all that came before it, but not what it writes itself.
        (&[[0, 1, 2], [0, 2, 3], [2, 3, 4], [3, 4, 5], [2, 5, 1]], 1),
        (&[[0, 1, 2], [2, 1, 3], [3, 1, 4]], 2),
    ];
    for (steps, expected) in chains {
        with_buffers(move |stream, [kernel, _], buffers| {
            assert_eq!(ordinary(stream, || queue(stream, &kernel, buffers, steps))?, steps.len() as u128);
            let kernel = kernel.overlapping();
            // The simulated device might otherwise be seen to finish some.
            let stall = stream.stall(Duration::from_secs(60))?;
            let on_stream = ordinary(stream, || queue(stream, &kernel, buffers, steps).map(|()| drop(stall)))?;
            assert_eq!(on_stream, expected, "{steps:?}");
            // A graph's first node has nothing to overlap.
            let graph = stream.capture(|stream| queue(stream, &kernel, buffers, steps))?.0;
            assert_eq!(ordinary(stream, || stream.replay(&graph))?, expected + 1, "{steps:?}");
            Ok(())
        });
    }
}

#[test]
fn a_launch_is_ordinary_if_it_writes_early_or_if_the_writers_of_its_inputs_are_unknown() {
    with_buffers(|stream, kernels, buffers| {
        let ([kernel, hasty], steps) = (kernels.map(Kernel::overlapping), [[0, 1, 2], [0, 2, 1], [0, 1, 2]]);
        assert_eq!(ordinary(stream, || queue(stream, &hasty, buffers, &steps))?, 3);

        let [early, late, out, ..] = buffers else { unreachable!() };
        // SAFETY: nothing writes it.
        let untracked = unsafe { early.untracked() };
        let mut launch = |stream: &Stream| {
            (0..3).try_for_each(|_| stream.launch(&kernel, LaunchConfig::new(1, 1), (&untracked, &*late, &mut *out)))
        };
        assert_eq!(ordinary(stream, || launch(stream))?, 3);
        let graph = stream.capture(launch)?.0;
        assert_eq!(ordinary(stream, || stream.replay(&graph))?, 3);

        assert_eq!(ordinary(stream, || queue(stream, &kernel, buffers, &steps))?, 0);
        _ = stream.expose_raw();
        assert_eq!(ordinary(stream, || queue(stream, &kernel, buffers, &steps))?, 3);
        Ok(())
    });
}

#[test]
fn a_write_by_a_graph_or_on_another_stream_makes_one_launch_ordinary() {
    for is_graph in [false, true] {
        with_buffers(move |stream, [kernel, _], buffers| {
            let (kernel, other, write) = (kernel.overlapping(), stream.device().stream()?, [[3, 4, 0]]);
            let graph = stream.capture(|stream| queue(stream, &kernel, buffers, &write))?.0;
            let stall = stream.stall(Duration::from_secs(60))?;
            if is_graph {
                stream.replay(&graph)?;
            } else {
                other.wait_stream(stream)?;
                queue(&other, &kernel, buffers, &write)?;
                stream.wait_stream(&other)?;
            }
            let steps = [[0, 1, 2], [0, 2, 1], [0, 1, 2]];
            ordinary(stream, || queue(stream, &kernel, buffers, &steps).map(|()| drop(stall)))
                .map(|count| assert_eq!(count, 1))
        });
    }
}
