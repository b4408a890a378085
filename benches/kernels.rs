//! The time that tidegate's kernels take on a GPU, between two timed events.

pub mod support;

use criterion::Criterion;
use cudarc::driver::result::memset_d8_async;
use support::cusparse::{ALGORITHMS, Matrix};
use support::{Group, group, time_on_device, timed};
use tidegate::{CsrGraph, Device, Error, Result, Stream};

fn bench(group: &mut Group<'_>, name: &str, stream: &Stream, mut work: impl FnMut() -> Result<()>) {
    timed(group, name, 1, || time_on_device(stream, &mut work));
}

fn sweeps(criterion: &mut Criterion, device: &Device) {
    const BYTES: usize = 1 << 30;
    let (mut group, stream) = (group(criterion, device, "1 GiB"), device.stream().unwrap());
    let mut words = stream.alloc::<u32>(BYTES / 4).unwrap();
    bench(&mut group, "driver memset", &stream, || {
        stream.borrow_raw(|scope| {
            let (address, stream) = (scope.write(&mut words)?.get(), scope.stream().as_ptr().cast());
            // SAFETY: the bytes were borrowed for writing on this stream.
            unsafe { memset_d8_async(address, 0xa5, BYTES, stream) }.unwrap();
            Ok::<_, Error>(())
        })
    });
    bench(&mut group, "fill", &stream, || stream.fill(&mut words, 0x1234_5678));
    bench(&mut group, "sequence", &stream, || stream.write_sequence(&mut words, 7, 3));
    stream.write_sequence(&mut words, 7, 3).unwrap();
    bench(&mut group, "verify", &stream, || stream.verify_sequence(&words, 7, 3).map(drop));
}

/// Beside each of cuSPARSE's algorithms, on the same graph and buffers. The skewed graph sends about 3% of its edges to one node.
fn graph_sums(criterion: &mut Criterion, device: &Device) {
    const NODES: usize = 1_000_000;
    const EDGES: usize = 20_000_000;
    let (stream, mut random) = (device.stream().unwrap(), fastrand::Rng::with_seed(0));
    for (shape, skew) in [("uniform", 1), ("skewed", 4)] {
        let edge = |_| (random.u32(..NODES as u32), (random.f64().powi(skew) * NODES as f64) as u32);
        let graph = CsrGraph::from_edges(NODES, &(0..EDGES).map(edge).collect::<Vec<_>>()).unwrap();
        let (matrix, graph) = (Matrix::upload(&stream, &graph).unwrap(), stream.upload_graph(&graph).unwrap());
        for width in [10, 32, 128] {
            let mut group = group(criterion, device, &format!("copy_u_sum, {shape}, width {width}"));
            let [mut features, mut sums] = [(); 2].map(|()| stream.alloc::<f32>(NODES * width).unwrap());
            stream.write_sequence(&mut features, -1.0, 1.7e-7).unwrap();
            bench(&mut group, "tidegate", &stream, || stream.copy_u_sum(&graph, &features, width, &mut sums));
            for algorithm in ALGORITHMS {
                let mut product = matrix.product(&stream, &features, &mut sums, algorithm).unwrap();
                product().unwrap();
                bench(&mut group, &format!("{algorithm:?}"), &stream, product);
            }
        }
    }
}

/// The simulated device's times for kernels come from a formula, so there is nothing to measure.
fn on_a_gpu(criterion: &mut Criterion, device: &Device) {
    if !device.id().is_simulated() {
        sweeps(criterion, device);
        graph_sums(criterion, device);
    }
}

fn main() {
    support::run(&[on_a_gpu]);
}
