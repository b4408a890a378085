//! Chapter 6: six matrix products, from the naive one to cuBLAS's speed.

use tidegate::{Buffer, Device, LaunchConfig, Result, bf16};

fn main() -> Result<()> {
    let device = Device::from_env()?;
    let (module, stream) = (device.load_kernels(tidegate::include_kernels!())?, device.stream()?);
    let [m, n, k] = if device.id().is_simulated() { [128, 256, 128] } else { [4096; 3] };
    let random = |len| Vec::from_iter((0..len).map(|_| bf16::from_f32(fastrand::f32() - 0.5)));
    let (on_host_a, on_host_b) = (random(m * k), random(n * k));
    let (a, b) = (stream.upload(&on_host_a)?, stream.upload(&on_host_b)?);

    let check_and_time = |name: &str, launch: &dyn Fn(&mut Buffer<bf16>) -> Result<()>| -> Result<()> {
        let mut c = stream.alloc_zeroed(m * n)?;
        launch(&mut c)?;
        for (i, found) in stream.download(&c)?.into_iter().enumerate().step_by(997) {
            let terms = on_host_a[i / n * k..][..k].iter().zip(&on_host_b[i % n * k..]);
            let expected: f32 = terms.map(|(a, b)| a.to_f32() * b.to_f32()).sum();
            assert!((found.to_f32() - expected).abs() < 0.01 * (1.0 + expected.abs()));
        }
        println!("{name} is right");
        if !device.id().is_simulated() {
            let start = stream.record_timed_event()?;
            (0..20).try_for_each(|_| launch(&mut c))?;
            let end = stream.record_timed_event()?;
            end.synchronize()?;
            println!("  {:.1} TFLOP/s", (20 * 2 * m * n * k) as f64 / end.elapsed_since(&start)?.as_secs_f64() / 1e12);
        }
        Ok(())
    };

    let grid = |rows: usize, columns: usize| [(n / columns) as u32, (m / rows) as u32];
    for (name, kernel) in [("naive", module.get(kernels::naive)?), ("shared_tiles", module.get(kernels::shared_tiles)?)]
    {
        check_and_time(name, &|c| {
            stream.launch(&kernel, LaunchConfig::new(grid(32, 32), [32, 32]), (&a, &b, c, n, k))
        })?;
    }
    let shape = |grid, threads: u32, kib: usize| LaunchConfig::new(grid, threads).with_shared_memory(kib << 10);
    let one_each = [device.info().multiprocessors, 1];
    for (name, kernel, [a_rows, b_rows], shape) in [
        ("tensor_cores", module.get(kernels::tensor_cores)?, [64, 64], shape(grid(64, 64), 256, 25)),
        ("large_tiles", module.get(kernels::large_tiles)?, [128, 256], shape(grid(128, 256), 384, 81)),
        ("pipelined", module.get(kernels::pipelined)?, [128, 256], shape(grid(128, 256), 384, 225)),
        ("persistent", module.get(kernels::persistent)?, [128, 256], shape(one_each, 384, 225)),
    ] {
        let (a, b) = (a.matrix(m, k)?.with_box_rows(a_rows)?, b.matrix(n, k)?.with_box_rows(b_rows)?);
        check_and_time(name, &|c| stream.launch(&kernel, shape, (a, b, c.matrix_mut(m, n)?)))?;
    }
    Ok(())
}
