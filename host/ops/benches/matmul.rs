//! Products beside cuBLAS's, on the same buffers. Words on the command line pick rows, or add one such as `300x400x512`,
//! and `--plans` also times the likely plans of each.
//!
//! A turn replays a graph of many products. Each has other weights, as a model's layers do, so those come from memory and not the cache.

#[path = "support/cublas.rs"]
mod cublas;
mod support;

use std::env;
use std::time::Instant;

use cublas::Type;
use tidegate::{Buffer, Device, Error, Result, Stream, bf16, f8e4m3};
use tidegate_ops::{MatmulType, Ops, Plan, Scratch};

use crate::support::{TURN_SECONDS, TURNS, in_turn, is_wanted, random, summarise, time};

/// The outputs and the inputs of each projection.
const PROJECTIONS: [(&str, usize, usize); 8] = [
    ("1B qkv", 3072, 2048),
    ("1B output", 2048, 2048),
    ("1B gate and up", 16_384, 2048),
    ("1B down", 2048, 8192),
    ("8B qkv", 6144, 4096),
    ("8B output", 4096, 4096),
    ("8B gate and up", 28_672, 4096),
    ("8B down", 4096, 14_336),
];
const TOKENS: [usize; 6] = [16, 64, 128, 512, 2048, 8192];
const RAGGED: [[usize; 3]; 5] =
    [[1000, 1000, 1000], [777, 3000, 1032], [4100, 3000, 2008], [5000, 5000, 5000], [300, 11_008, 4096]];

/// The elements that `a` can have, and those that the weights are taken from.
const MOST_INPUTS: usize = 8192 * 14_336;
const ALL_WEIGHTS: usize = 512 << 20;

struct Bench<T> {
    ops: Ops,
    stream: Stream,
    kind: Type,
    inputs: Buffer<T>,
    weights: Buffer<T>,
    scratch: Scratch,
    workspace: Buffer<u8>,
}

fn main() -> Result<()> {
    let device = support::open()?;
    if device.id().is_simulated() {
        return time_checks(&device);
    }
    // cuBLAS finds the device by the thread's context.
    let _context = cudarc::driver::CudaContext::new(device.id().ordinal() as usize).unwrap();
    let (start, ops) = (Instant::now(), Ops::load(&device)?);
    println!("loading the kernels took {:.0?}", start.elapsed());

    let squares = |kind: &'static str, sides: &'static [usize]| {
        sides.iter().map(move |&side| (format!("{kind} square"), [side; 3]))
    };
    let projections =
        PROJECTIONS.into_iter().flat_map(|(name, n, k)| TOKENS.map(|m| (format!("bf16 {name}"), [m, n, k])));
    let ragged = RAGGED.map(|sizes| ("bf16 ragged".into(), sizes));
    let mut rows = Vec::from_iter(squares("bf16", &[1024, 2048, 3072, 4096, 8192]).chain(projections).chain(ragged));
    for word in env::args() {
        let sizes = Vec::from_iter(word.split('x').map_while(|size| size.parse().ok())).try_into().ok();
        rows.extend(
            sizes.filter(|sizes| rows.iter().all(|row| row.1 != *sizes)).map(|sizes| ("bf16 other".into(), sizes)),
        );
    }
    Bench::<bf16>::new(&device, ops, Type::CUDA_R_16BF)?.run("bf16", rows.into_iter())?;
    Bench::<f8e4m3>::new(&device, Ops::load(&device)?, Type::CUDA_R_8F_E4M3)?
        .run("fp8", squares("fp8", &[4096, 8192]))?;
    let (start, ops) = (Instant::now(), Ops::load_up_to(&device, 8, 0)?);
    println!("loading the build for 8.0 took {:.1?}", start.elapsed());
    Bench::<bf16>::new(&device, ops, Type::CUDA_R_16BF)?.run("sm_80", squares("sm_80", &[4096, 8192]))
}

/// What it costs the host to run a product with the checks on.
fn time_checks(device: &Device) -> Result<()> {
    let (ops, stream) = (Ops::load(device)?, device.stream()?);
    let (x, mut y) = (random::<bf16>(&stream, 512 * 512)?, stream.alloc::<bf16>(512 * 512)?);
    let start = Instant::now();
    ops.matmul(&stream, x.matrix(512, 512)?, x.matrix(512, 512)?.transposed(), y.matrix_mut(512, 512)?)?;
    stream.synchronize().map(|()| println!("simulated, a checked product of 512x512x512: {:.1?}", start.elapsed()))
}

impl<T: MatmulType> Bench<T>
where
    bf16: tidegate_ops::ResultOf<T>,
{
    fn new(device: &Device, ops: Ops, kind: Type) -> Result<Self> {
        let stream = device.stream()?;
        let (inputs, weights) = (random(&stream, MOST_INPUTS)?, random(&stream, ALL_WEIGHTS)?);
        let (scratch, workspace) = (
            Scratch::new(&stream, stream.alloc(cublas::WORKSPACE_BYTES * 2)?)?,
            stream.alloc(cublas::WORKSPACE_BYTES)?,
        );
        Ok(Self { ops, stream, kind, inputs, weights, scratch, workspace })
    }

    fn run(mut self, name: &str, rows: impl Iterator<Item = (String, [usize; 3])>) -> Result<()> {
        let rows = rows
            .map(|(name, sizes @ [m, n, k])| (format!("{name}, {m}x{n}x{k}"), sizes))
            .filter(|(name, _)| is_wanted(name));
        let speeds = rows.map(|(name, sizes)| self.row(&name, sizes)).collect::<Result<Vec<_>>>()?;
        summarise(name, "cuBLAS", &speeds);
        Ok(())
    }

    fn row(&mut self, name: &str, [m, n, k]: [usize; 3]) -> Result<f64> {
        let Self { ops, stream, kind, inputs, weights, scratch, workspace } = self;
        let flop = 2.0 * (m * n * k) as f64;
        let repeats = ((TURN_SECONDS / (3e-6 + (flop / 7e14).max((n * k) as f64 / 2e12))) as usize).clamp(2, 200);
        let (a, len) = (inputs.view(..m * k)?, (n * k).next_multiple_of(1024));
        let start = |nth: usize| nth % (ALL_WEIGHTS / len) * len;
        let layers =
            (0..repeats).map(|nth| weights.view(start(nth)..start(nth) + n * k)).collect::<Result<Vec<_>>>()?;
        let (mut ours, mut theirs) = (stream.alloc::<bf16>(m * n)?, stream.alloc::<bf16>(m * n)?);

        let peer = cublas::Product::new(*kind, [m, n, k]);
        let mut queue_theirs = |stream: &Stream| {
            stream.borrow_raw(|scope| {
                let (a, c, workspace) = (scope.read(&a)?, scope.write(&mut theirs)?, scope.write(workspace)?);
                layers.iter().try_for_each(|b| {
                    // SAFETY: the scope has lent all four, and they have the product's sizes.
                    scope.read(b).map(|b| unsafe { peer.queue(scope.stream(), [a, b, c, workspace]) })
                })
            })
        };
        queue_theirs(stream)?;
        let (their_graph, ()) = stream.capture(queue_theirs)?;

        let planned = ops.plan_matmul(a.matrix(m, k)?, layers[0].matrix(n, k)?.transposed())?;
        let mut capture = |plan: Plan| {
            let graph = stream.capture(|stream| {
                for b in &layers {
                    let product = ops.plan_matmul(a.matrix(m, k)?, b.matrix(n, k)?.transposed())?.with_plan(plan)?;
                    product.with_scratch(scratch).store(stream, ours.matrix_mut(m, n)?)?;
                }
                Ok::<_, Error>(())
            });
            graph.map(|(graph, ())| graph)
        };
        if env::args().any(|word| word == "--plans") {
            let is_promising = |plan: &Plan| {
                !plan.tile().a_by_columns
                    && plan.tile().b_by_columns
                    && plan.expected_time() < planned.plan().expected_time().mul_f64(if m > 1024 { 1.1 } else { 1.3 })
            };
            let plans = Vec::from_iter(planned.plans().filter(is_promising));
            let graphs = plans.iter().map(|&plan| capture(plan)).collect::<Result<Vec<_>>>()?;
            for (plan, time) in plans.iter().zip(in_turn(plans.len(), 3, |nth| time(stream, &graphs[nth]))?) {
                println!("  {name} by {plan}: {:.2} us", time / repeats as f64 * 1e6);
            }
        }
        let graphs = [capture(planned.plan())?, their_graph];
        let times = in_turn(2, TURNS, |nth| time(stream, &graphs[nth]))?;
        let [our_time, their_time] = [0, 1].map(|nth| times[nth] / repeats as f64);

        let last = (m * n).saturating_sub(1 << 20)..;
        let pairs = stream.download(&ours.view(last.clone())?)?.into_iter().zip(stream.download(&theirs.view(last)?)?);
        let worst = pairs.map(|(ours, theirs)| (ours.to_f32() - theirs.to_f32()).abs()).max_by(f32::total_cmp).unwrap();
        assert!(worst < (k as f32).sqrt() / 16.0, "{name} differs from cuBLAS by {worst}");
        let (speed, plan) = (their_time / our_time, planned.plan());
        let [ours, theirs] =
            [our_time, their_time].map(|time| format!("{:.1} us, {:.0} TFLOP/s", time * 1e6, flop / time / 1e12));
        println!("{name}, by {plan}: {ours}; cuBLAS {theirs}; speed over cuBLAS: {speed:.2}");
        Ok(speed)
    }
}
