//! Six kernels in safe Rust, each beside the same algorithm in CUDA C. Both are launched and timed by the same code,
//! on the same inputs, and must give the same results. It needs a GPU, and `nvcc` on the `PATH`.

pub mod support;

use std::cell::RefCell;
use std::process::Command;
use std::{env, fs, process};

use criterion::Criterion;
use support::{group, print_paired_ratio, time_on_device, timed};
use test_kernels::timed::{self as rust, THREADS, TILE};
use tidegate::{Buffer, Device, Kernel, LaunchConfig, Module, Pod, Result, Signature, Stream, bf16};

const SOURCE: &str = include_str!("peers/kernels.cu");

/// What nvcc makes of the source, for this very card.
fn compile(device: &Device) -> Vec<u8> {
    let (major, minor) = device.info().compute_capability.unwrap();
    let source = env::temp_dir().join(format!("tidegate-peers-{}.cu", process::id()));
    let cubin = source.with_extension("cubin");
    fs::write(&source, SOURCE).unwrap();
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["-O3", "-cubin", &format!("-arch=sm_{major}{minor}"), "-o"]).args([&cubin, &source]);
    assert!(nvcc.status().expect("nvcc is on the PATH").success());
    let image = fs::read(&cubin).unwrap();
    [source, cubin].into_iter().try_for_each(fs::remove_file).unwrap();
    image
}

struct Contest<'a> {
    criterion: &'a mut Criterion,
    stream: &'a Stream,
    peers: Module,
}

impl Contest<'_> {
    /// `launch` is given a kernel, and an output of `len` elements.
    fn run<S: Signature, T: Pod + Into<f64>>(
        &mut self,
        ours: Kernel<S>,
        len: usize,
        launch: impl Fn(&Kernel<S>, &mut Buffer<T>) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the C has the same parameters, and given the sizes here, keeps within them as the Rust does.
        let (theirs, stream) = (unsafe { self.peers.kernel::<S>(ours.name()) }?, self.stream);
        let results = |kernel| {
            let mut out = stream.alloc_zeroed(len)?;
            launch(kernel, &mut out).and_then(|()| stream.download(&out))
        };
        let is_close = |(a, b): (f64, f64)| (a - b).abs() <= 1e-4 * b.abs() && b != 0.0;
        let pairs = results(&ours)?.into_iter().zip(results(&theirs)?);
        assert!(pairs.map(|(a, b)| (a.into(), b.into())).all(is_close), "{} differs", ours.name());

        let out = RefCell::new(stream.alloc_zeroed(len)?);
        let time = |kernel| time_on_device(stream, || launch(kernel, &mut out.borrow_mut()));
        let mut group = group(self.criterion, stream.device(), ours.name());
        timed(&mut group, "Rust", 1, || time(&ours));
        timed(&mut group, "CUDA C", 1, || time(&theirs));
        print_paired_ratio(&format!("{}: Rust's speed over C's", ours.name()), || time(&theirs), || time(&ours));
        Ok(())
    }
}

fn contests(criterion: &mut Criterion, stream: &Stream) -> Result<()> {
    const LEN: usize = 1 << 26;
    const SIDE: usize = 4096;
    const WIDTH: usize = 8192;
    let (device, mut random) = (stream.device(), fastrand::Rng::with_seed(0));
    let (module, peers) = (device.load_kernels(rust::KERNELS)?, device.load_module(compile(device))?);
    let mut contest = Contest { criterion, stream, peers };

    let floats = Vec::from_iter((0..2 * LEN).map(|_| 0.5 + random.f32()));
    let (a, b) = (stream.upload(&floats[..LEN])?, stream.upload(&floats[LEN..])?);
    let halves = stream.upload(&Vec::from_iter(floats.into_iter().map(bf16::from_f32)))?;
    let bytes = stream.upload(&Vec::from_iter((0..LEN / 2).map(|_| random.u64(..))))?.cast::<u8>()?;
    let blocks = |count: usize| LaunchConfig::new(count as u32, THREADS as u32);
    let whole_card = blocks(device.info().resident_threads as usize / THREADS);

    contest.run(module.get(rust::vector_add)?, LEN, |it, c| stream.launch(it, blocks(LEN / THREADS), (&a, &b, c)))?;
    contest.run(module.get(rust::reduce)?, 1, |it, total| stream.launch(it, whole_card, (&a, total)))?;
    let tiles = LaunchConfig::new([(SIDE / TILE) as u32; 2], [TILE as u32; 2]);
    contest.run(module.get(rust::tiled_product)?, SIDE * SIDE, |it, c| stream.launch(it, tiles, (&a, &b, c, SIDE)))?;
    contest.run(module.get(rust::histogram)?, 256, |it, counts| stream.launch(it, whole_card, (&bytes, counts)))?;
    contest.run(module.get(rust::softmax)?, LEN, |it, y| stream.launch(it, blocks(LEN / WIDTH), (&a, y, WIDTH)))?;
    let (rows, x) = (halves.len() / WIDTH, halves.view(..WIDTH)?);
    contest.run(module.get(rust::matrix_vector)?, rows, |it, y| {
        stream.launch(it, blocks(rows * 32 / THREADS), (&halves, &x, y))
    })
}

fn on_a_gpu(criterion: &mut Criterion, device: &Device) {
    if !device.id().is_simulated() {
        contests(criterion, &device.stream().unwrap()).unwrap();
    }
}

fn main() {
    support::run(&[on_a_gpu]);
}
