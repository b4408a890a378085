//! Gives tidegate's buffers to cudarc's cuBLAS and NCCL wrappers, and cudarc's slices to tidegate's kernels.
//!
//! Each input is written late, on a stream of its own, so the results are right only if each side waits for the other. It needs a GPU,
//! `libcublas` and `libnccl`.

use std::error::Error;
use std::time::Duration;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, sys};
use cudarc::nccl::{Comm, ReduceOp};
use tidegate::{Buffer, Device, GraphPool, Stream};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The side of each matrix.
const N: usize = 128;
const LATE: Duration = Duration::from_millis(50);

fn main() -> Result<()> {
    let device = Device::from_env()?;
    println!("on {device}");
    let (late, ours) = (device.stream()?, device.stream()?);
    let theirs = CudaContext::new(device.id().ordinal() as usize)?.new_stream()?;
    let blas = CudaBlas::new(theirs.clone())?;

    let square = |stream: &Stream, x: &Buffer<f32>| -> Result<Buffer<f32>> {
        let (mut product, n) = (stream.alloc(N * N)?, N as i32);
        let (transa, transb) = (CUBLAS_OP_N, CUBLAS_OP_N);
        let shape = GemmConfig { transa, transb, m: n, n, k: n, alpha: 1.0, lda: n, ldb: n, beta: 0.0, ldc: n };
        // SAFETY: each matrix is `n` by `n`. cuBLAS is given only what is lent, and its workspace outlives the graph.
        unsafe {
            stream.capture_cudarc(&theirs, |scope| -> Result<()> {
                let x = scope.lend(x)?;
                Ok(blas.gemm(shape, &x, &x, &mut scope.lend_mut(&mut product)?)?)
            })
        }?;
        Ok(product)
    };
    let mut x = ours.adopt_cudarc_slice(theirs.clone_htod(&vec![1.0f32; N * N])?)?;
    assert_eq!(late.download(&square(&ours, &x)?)?, [N as f32; N * N]);
    let (graph, product) = ours.capture_with(&GraphPool::new(), |stream| square(stream, &x))?;
    late.sleep(LATE)?;
    late.fill(&mut x, 2.0)?;
    ours.replay(&graph)?;
    assert_eq!(late.download(&product)?, [4.0 * N as f32; N * N]);
    println!("cuBLAS multiplies our buffers, in our graph too");

    let ranks = Comm::from_devices(vec![theirs.clone()]).map_err(|error| format!("NCCL: {error:?}"))?;
    let (mut part, mut sum) = (late.alloc::<f32>(N)?, ours.alloc::<f32>(N)?);
    late.sleep(LATE)?;
    late.fill(&mut part, 3.0)?;
    ours.with_cudarc(&theirs, |scope| -> Result<()> {
        let reduced = ranks[0].all_reduce(&scope.lend(&part)?, &mut scope.lend_mut(&mut sum)?, &ReduceOp::Sum);
        Ok(reduced.map(drop).map_err(|error| format!("NCCL: {error:?}"))?)
    })?;
    assert_eq!(device.stream()?.download(&sum)?, [3.0; N]);
    println!("NCCL reduces them");

    let (from, mut to) = (theirs.clone_htod(&[5u32; N])?, theirs.alloc_zeros::<u32>(N)?);
    ours.with_cudarc(&theirs, |scope| {
        late.sleep(LATE)?;
        late.copy(&scope.view(&from)?, &mut scope.view_mut(&mut to)?)
    })?;
    assert_eq!(theirs.clone_dtoh(&to)?, [5; N]);
    println!("we copy between cudarc's slices");

    // cudarc's own events cannot be captured, so its users do without them.
    let adopted = device.adopt_cudarc_stream(&theirs)?;
    device.synchronize()?;
    // SAFETY: from here on, cudarc has only the one stream.
    unsafe { theirs.context().disable_event_tracking() };
    theirs.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    adopted.with_cudarc(&theirs, |scope| adopted.write_sequence(&mut scope.view_mut(&mut to)?, 0, 1))?;
    let their_graph = theirs.end_capture(sys::CUgraphInstantiate_flags(0))?.ok_or("nothing was captured")?;
    their_graph.launch()?;
    assert!(theirs.clone_dtoh(&to)?.into_iter().eq(0..N as u32));
    println!("and cudarc's graph has our kernel");
    Ok(device.synchronize()?)
}
