//! Multiplies matrices through cudarc's cuBLAS, with the call tracked like one of tidegate's own.
//!
//! One factor is tidegate's, and is uploaded on another stream. The other is cudarc's, and is wrapped by
//! `adopt_memory`. `borrow_raw` lends cuBLAS both, and the product. The same code is then captured
//! into a graph, and replayed on new inputs. It needs a GPU and `libcublas`.

use std::error::Error;
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, result as cublas};
use cudarc::driver::{CudaContext, CudaStream, DevicePtr};
use tidegate::{Buffer, Device, DeviceAddress, GraphPool, RawStream, Stream};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The side of each matrix. They are stored column by column, as cuBLAS has them.
const N: usize = 128;

/// Small whole numbers, so that the product is exact in any order.
fn matrix(period: usize) -> Vec<f32> {
    (0..N * N).map(|index| (index % period) as f32 - 2.0).collect()
}

/// Uploads with cudarc into its own memory, and hands that over to tidegate.
fn upload_with_cudarc(device: &Device, theirs: &Arc<CudaStream>, elements: &[f32]) -> Result<Buffer<f32>> {
    let slice = theirs.clone_htod(elements)?;
    let address = DeviceAddress::new(slice.device_ptr(theirs).0);
    // SAFETY: `theirs` outlives the adopted stream. The slice keeps its memory allocated, that is ready after
    // the copy just queued there, and nothing else can use a slice that has been given away.
    unsafe {
        let adopted = device.adopt_stream(RawStream::from_ptr(theirs.cu_stream().cast()))?;
        Ok(adopted.adopt_memory(address, slice.len(), slice)?)
    }
}

fn multiply(blas: &CudaBlas, stream: &Stream, a: &Buffer<f32>, b: &Buffer<f32>) -> Result<Buffer<f32>> {
    assert!(a.len() == N * N && b.len() == N * N);
    let mut product = stream.alloc(N * N)?;
    stream.borrow_raw(|scope| -> Result<()> {
        let [a, b, c] = [scope.read(a)?, scope.read(b)?, scope.write(&mut product)?].map(|at| at.get() as *mut f32);
        let (handle, n) = (*blas.handle(), N as i32);
        // SAFETY: each matrix is `n` by `n`. The work is queued on the scope's stream, and writes only `c`.
        unsafe {
            cublas::set_stream(handle, scope.stream().as_ptr().cast())?;
            Ok(cublas::sgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &1.0, a, n, b, n, &0.0, c, n)?)
        }
    })?;
    Ok(product)
}

fn multiply_on_host(a: &[f32], b: &[f32]) -> Vec<f32> {
    (0..N * N).map(|index| (0..N).map(|k| a[k * N + index % N] * b[index / N * N + k]).sum()).collect()
}

fn main() -> Result<()> {
    let device = Device::from_env()?;
    println!("on {device}");
    if device.id().is_simulated() {
        return Err("cuBLAS needs a GPU; set TIDEGATE_DEVICE=cuda".into());
    }
    let (upload, compute) = (device.stream()?, device.stream()?);
    // Both libraries use the card's primary context.
    let theirs = CudaContext::new(device.id().ordinal() as usize)?.new_stream()?;
    let blas = CudaBlas::new(theirs.clone())?;

    let (host_a, host_b) = (matrix(5), matrix(7));
    let (a, b) = (upload.upload(&host_a)?, upload_with_cudarc(&device, &theirs, &host_b)?);
    // The multiplication waits for both uploads, and cudarc frees its memory only after it.
    let product = multiply(&blas, &compute, &a, &b)?;
    drop((a, b));

    assert!(upload.download(&product)? == multiply_on_host(&host_a, &host_b), "the product is wrong");
    println!("the product of two {N} by {N} matrices agrees with the host");

    let mut x = compute.alloc(N * N)?;
    let cube_x = |stream: &Stream| multiply(&blas, stream, &multiply(&blas, stream, &x, &x)?, &x);
    let (graph, cube) = compute.capture_with(&GraphPool::new(), cube_x)?;
    for host_x in [host_a, host_b] {
        upload.upload_into(&host_x, &mut x)?;
        compute.replay(&graph)?;
        let expected = multiply_on_host(&multiply_on_host(&host_x, &host_x), &host_x);
        assert!(upload.download(&cube)? == expected, "the cube is wrong");
    }
    println!("so do two replays of this graph, which cubes one:\n{}", graph.to_graphviz());
    Ok(device.synchronize()?)
}
