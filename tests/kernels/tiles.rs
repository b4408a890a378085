//! The operations on tiles, and the matrices that they are copied from and to.

use bytemuck::Pod;
use test_kernels::pipelines::operations::{copy_tile, drop_products, in_registers, store_ramp};
use test_kernels::pipelines::{KERNELS, SHARED_BYTES};
use tidegate::{
    Device, Error, Kernel, LaunchConfig, Matrix, MatrixMut, Module, OutMap, Result, Stream, bf16, f8e4m3, f8e5m2, f16,
};
use tidegate_device::tile::Element;

use crate::support::on_device;

fn shape() -> LaunchConfig {
    LaunchConfig::new(1, 256).with_shared_memory(SHARED_BYTES)
}

/// With the code for Hopper, if the device runs that, and with the code for 8.0.
fn in_each_form(test: fn(&Stream, &Module) -> Result<()>) {
    on_device(move |device| {
        [9, 8].into_iter().try_for_each(|major| test(&device.stream()?, &device.load_kernels(KERNELS.up_to(major, 9))?))
    });
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(words)), "{outcome:?} lacks `{words}`");
}

#[test]
fn each_operation_in_registers_finds_its_row_and_column_and_a_tile_has_zeros_beyond_its_matrix() {
    in_each_form(|stream, module| {
        let x = |row: usize, column: usize| {
            if row < 100 && column < 56 { ((row * 31 + column * 17) % 101) as f32 - 50.0 } else { 0.0 }
        };
        let numbers = stream.upload(&Vec::from_iter((0..100 * 56).map(|i| f16::from_f32(x(i / 56, i % 56)))))?;
        let (mut y, mut rows) = (stream.alloc(128 * 256)?, stream.alloc(128)?);
        let arguments = (numbers.matrix(100, 56)?.with_box_rows(32)?, y.matrix_mut(128, 256)?, &mut rows);
        stream.launch(&module.get(in_registers)?, shape(), arguments)?;

        for (row, (found, both)) in stream.download(&y)?.chunks(256).zip(stream.download(&rows)?).enumerate() {
            let x = Vec::from_iter((0..64).map(|column| x(row, column)));
            let (sum, highest) = (x.iter().sum::<f32>(), x.iter().copied().fold(f32::MIN, f32::max));
            assert_eq!(both, [sum, highest], "row {row}");
            let expected = (0..256).map(|i| match (i / 64, i % 64) {
                (0, column) => x[column] + (100 * row + column) as f32 - sum,
                (1, column) if column < row / 2 => x[column],
                (1, _) => -1.0,
                (2, column) => x[column % 32 / 8 * 16 + column / 32 * 8 + column % 8],
                (_, column) if column % 2 == 0 => x[column + 1] + highest,
                (_, column) => x[column - 1] + (column - 1) as f32,
            });
            assert_eq!(found, Vec::from_iter(expected), "row {row}");
        }
        Ok(())
    });
}

fn check_ramp<T: Element + Pod>(stream: &Stream, kernel: &Kernel<(OutMap<T>, [u32; 2])>) -> Result<()> {
    // Whole, cut by each edge, at a column that is not aligned, with rows that are not, and outside.
    for ([rows, columns], at) in
        [([80, 160], [8, 16]), ([40, 112], [0, 0]), ([70, 160], [3, 5]), ([70, 131], [0, 16]), ([8, 16], [8, 16])]
    {
        let mut y = stream.upload(&vec![T::from_f32(32.0); rows * columns + 64])?;
        stream.launch(kernel, shape(), (MatrixMut::strided(&mut y, [rows, columns], [columns, 1])?, at))?;
        for (i, found) in stream.download(&y)?.into_iter().enumerate() {
            let (row, column) = ((i / columns) as f32 - at[0] as f32, (i % columns) as f32 - at[1] as f32);
            let is_stored = i < rows * columns && (0.0..64.0).contains(&row) && (0.0..128.0).contains(&column);
            let expected = T::from_f32(if is_stored { (column - row) / 16.0 } else { 32.0 });
            assert_eq!(
                found.to_f32(),
                expected.to_f32(),
                "{} at {i} of {rows} by {columns}",
                std::any::type_name::<T>()
            );
        }
    }
    Ok(())
}

#[test]
fn a_store_of_each_type_rounds_as_the_host_does_and_keeps_within_its_matrix() {
    in_each_form(|stream, module| {
        check_ramp(stream, &module.get(store_ramp::<f32>)?)?;
        check_ramp(stream, &module.get(store_ramp::<bf16>)?)?;
        check_ramp(stream, &module.get(store_ramp::<f16>)?)?;
        check_ramp(stream, &module.get(store_ramp::<f8e4m3>)?)?;
        check_ramp(stream, &module.get(store_ramp::<f8e5m2>)?)
    });
}

#[test]
fn dropping_a_running_product_waits_before_it_frees_its_stages_and_fp8_is_refused_by_name_before_hopper() {
    in_each_form(|stream, module| {
        macro_rules! run {
            ($type:ty) => {
                || -> Result<Vec<f32>> {
                    let x = stream.upload(&Vec::from_iter(
                        (0..192 * 128).map(|i| <$type>::from_f32((1 + i / (64 * 128)) as f32)),
                    ))?;
                    let mut y = stream.alloc(64 * 64)?;
                    stream.launch(
                        &module.get(drop_products::<$type>)?,
                        shape(),
                        (x.matrix(192, 128)?, y.matrix_mut(64, 64)?),
                    )?;
                    stream.download(&y)
                }()
            };
        }
        assert!(run!(bf16)? == [9.0 * 128.0; 64 * 64]);
        match module.has_wgmma() {
            true => assert!(run!(f8e4m3)? == [9.0 * 128.0; 64 * 64]),
            false => assert_refused(run!(f8e4m3), "fp8"),
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_card_before_8_0_refuses_a_kernel_with_tiles_by_name() {
    crate::support::on_gpu(|device: Device| {
        let outcome = device.load_kernels(KERNELS.up_to(7, 5))?.get(in_registers);
        assert!(matches!(outcome, Err(Error::Unavailable { .. })), "{outcome:?}");
        assert_refused(outcome, "in_registers");
        Ok(())
    });
}

#[test]
fn a_matrix_that_is_beyond_its_buffer_or_overlaps_itself_or_is_misaligned_for_loads_is_refused() {
    in_each_form(|stream, module| {
        let (x, mut y, mut rows) = (stream.alloc_zeroed::<f16>(600)?, stream.alloc::<f32>(600)?, stream.alloc(128)?);
        assert_refused(x.matrix(10, 61), "not a matrix of 10 by 61");
        assert_refused(Matrix::strided(&x, [2, 8], [593, 1]), "reaches beyond its 600 elements");
        assert_refused(Matrix::strided(&x, [2, 2], [usize::MAX, 1]), "reaches beyond");
        assert_refused(Matrix::strided(&x, [1 << 31, 1], [0, 0]), "below 2^31");
        assert_refused(MatrixMut::strided(&mut y, [4, 8], [7, 1]), "overlaps itself");
        assert_refused(x.matrix(75, 8)?.with_box_rows(12), "not 12");
        assert_refused(x.matrix(75, 8)?.permuted([0, 0, 2, 3]), "no order");
        let (kernel, shifted) = (module.get(in_registers)?, x.view(1..65)?);
        for x in [x.matrix(100, 6)?, x.matrix(75, 8)?.transposed(), shifted.matrix(8, 8)?] {
            assert_refused(stream.launch(&kernel, shape(), (x, y.matrix_mut(10, 60)?, &mut rows)), "16 bytes");
        }
        Ok(())
    });
}

#[test]
fn a_tile_at_a_place_that_would_be_negative_is_outside_its_matrix() {
    in_each_form(|stream, module| {
        let x = stream.upload(&[bf16::ONE; 64 * 128])?;
        let places = [
            ([0; 4], 1.0),
            ([0, 0, u32::MAX, 0], 0.0),
            ([0, 0, 0, u32::MAX - 7], 0.0),
            ([u32::MAX, 1 << 31, 0, 0], 2.0),
        ];
        for (at, expected) in places {
            let mut y = stream.upload(&[bf16::from_f32(2.0); 64 * 128])?;
            stream.launch(
                &module.get(copy_tile::<64>)?,
                shape(),
                (x.matrix(64, 128)?, y.matrix_mut(64, 128)?, 1, at),
            )?;
            assert!(stream.download(&y)? == [bf16::from_f32(expected); 64 * 128], "{at:?}");
        }
        Ok(())
    });
}

#[test]
fn a_ring_of_four_gibibytes_is_refused() -> Result<()> {
    let device = Device::simulated()?;
    let (stream, kernel) = (device.stream()?, device.load_kernels(KERNELS)?.get(copy_tile::<1048576>)?);
    let (x, mut y) = (stream.alloc_zeroed(64)?, stream.alloc(64)?);
    let launched = stream.launch(&kernel, shape(), (x.matrix(8, 8)?, y.matrix_mut(8, 8)?, 32, [0; 4]));
    assert_refused(launched.and_then(|()| stream.synchronize()), "more bytes");
    Ok(())
}
