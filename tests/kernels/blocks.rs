//! Reductions, scans, loads, stores and sorts within a warp or a block agree with the standard library.

use std::cmp::Ordering;
use std::fmt::Debug;

use fastrand::Rng;
use test_kernels::features::KERNELS;
use test_kernels::features::blocks::{self as kernels, IDENTITY, Map, compose};
use tidegate::{KernelBug, LaunchConfig, Module, Pod, Result, SimulationOptions, Stream};
use tidegate_device::SortKey;

use crate::helpers::{map, on_module};
use crate::support::on_simulation;

/// Their factors are odd, so that no product of them is zero.
fn maps(count: usize) -> Vec<Map> {
    let mut random = Rng::with_seed(count as u64);
    (0..count).map(|_| [random.u32(..) | 1, random.u32(..)]).collect()
}

fn composed<'a>(maps: impl IntoIterator<Item = &'a Map>) -> Map {
    maps.into_iter().copied().fold(IDENTITY, compose)
}

#[test]
fn a_warp_reduces_and_scans_any_lanes_in_their_order() {
    on_module(KERNELS, |module, stream| {
        let (kernel, maps) = (module.get(kernels::warp_scans)?, maps(64));
        for mask in [u32::MAX, 1, 1 << 31, 0x0000_ffff, 0xa5a5_5a5a, u32::MAX - 1] {
            let mut out = stream.alloc_zeroed(64)?;
            stream.launch(&kernel, LaunchConfig::new(1, 64), (mask, &stream.upload(&maps)?, &mut out))?;
            for (i, found) in stream.download(&out)?.into_iter().enumerate().filter(|(i, _)| mask >> (i % 32) & 1 == 1)
            {
                let below =
                    |end| composed((0..end).filter(|lane| mask >> lane & 1 == 1).map(|lane| &maps[i / 32 * 32 + lane]));
                assert_eq!(found, [below(32), below(i % 32 + 1), below(i % 32)], "thread {i} of the mask {mask:#x}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_block_of_any_shape_reduces_and_scans_in_order() {
    fn check<const THREADS: usize>(module: &Module, stream: &Stream, shape: [u32; 3]) -> Result<()> {
        let (kernel, maps) = (module.get(kernels::block_scans::<THREADS>)?, maps(THREADS));
        let found = map(stream, kernel, LaunchConfig::new(1, shape), &maps, &[[IDENTITY; 4]; THREADS])?;
        let expected = (0..THREADS).map(|i| [THREADS, i + 1, i, THREADS].map(|end| composed(&maps[..end])));
        assert_eq!(found, Vec::from_iter(expected));
        Ok(())
    }
    on_module(KERNELS, |module, stream| {
        check::<32>(&module, &stream, [32, 1, 1])?;
        check::<96>(&module, &stream, [4, 6, 4])?;
        check::<1024>(&module, &stream, [32, 32, 1])
    });
}

#[test]
fn a_block_of_another_size_panics() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let device = &simulation.devices()[0];
        let kernel = device.load_kernels(KERNELS)?.get(kernels::block_scans::<96>)?;
        let error =
            map(&device.stream()?, kernel, LaunchConfig::new(1, 64), &maps(96), &[[IDENTITY; 4]; 96]).unwrap_err();
        assert_eq!(error.kernel_report().unwrap().bug, KernelBug::Panic);
        assert!(
            error.to_string().contains("not of this `Block`'s size") && error.to_string().contains("blocks.rs"),
            "{error}"
        );
        Ok(())
    });
}

#[test]
fn a_tile_is_loaded_and_stored_whole_or_in_part() {
    fn check<T: Pod + Send + From<u8> + PartialEq + Debug, const N: usize>(
        module: &Module,
        stream: &Stream,
    ) -> Result<()> {
        let (kernel, fill, untouched) = (module.get(kernels::reverse_items::<T, N>)?, T::from(254), T::from(255));
        let tile = 64 * N;
        let lengths = [(tile, tile), (tile + 9, tile + 9), (0, tile), (tile - 1, tile / 2 + 1), (33, 0)];
        for (offset, (len, room)) in [0, 1].into_iter().flat_map(|offset| lengths.map(|lengths| (offset, lengths))) {
            let from = Vec::from_iter((0..offset + len).map(|i| T::from((i % 251) as u8)));
            let (mut to, mut seen) = (stream.upload(&vec![untouched; offset + room])?, stream.alloc(tile)?);
            let (uploaded, mut to) = (stream.upload(&from)?, to.view_mut(offset..)?);
            stream.launch(&kernel, LaunchConfig::new(1, 64), (fill, &uploaded.view(offset..)?, &mut to, &mut seen))?;

            let reversed = |i: usize| from.get(offset + i / N * N + N - 1 - i % N).copied().unwrap_or(fill);
            let stored = (0..room).map(|i| if i < tile { reversed(i) } else { untouched });
            assert_eq!(stream.download(&to)?, Vec::from_iter(stored));
            assert_eq!(
                stream.download(&seen)?,
                Vec::from_iter((0..tile).map(|i| if i < room { reversed(i) } else { fill }))
            );
        }
        Ok(())
    }
    on_module(KERNELS, |module, stream| {
        check::<u8, 1>(&module, &stream)?;
        check::<u8, 16>(&module, &stream)?;
        check::<u16, 32>(&module, &stream)?;
        check::<u32, 4>(&module, &stream)?;
        check::<u32, 32>(&module, &stream)?;
        check::<u64, 5>(&module, &stream)?;
        check::<u64, 8>(&module, &stream)?;
        check::<u128, 3>(&module, &stream)
    });
}

#[test]
fn a_tile_goes_through_every_exchange_in_turn() {
    on_module(KERNELS, |module, stream| {
        let mut words = stream.upload(&Vec::from_iter(0..512))?;
        stream.launch(&module.get(kernels::exchanges)?, LaunchConfig::new(1, 64), (&mut words,))?;
        assert_eq!(stream.download(&words)?, Vec::from_iter((0..512).rev()));
        Ok(())
    });
}

#[test]
fn a_block_sorts_stably() {
    fn check<K: SortKey, const THREADS: usize, const N: usize>(
        module: &Module,
        stream: &Stream,
        compare: fn(&K, &K) -> Ordering,
    ) -> Result<()> {
        let (kernel, mut random) = (module.get(kernels::block_sorts::<K, THREADS, N>)?, Rng::with_seed(1));
        for len in [THREADS * N, THREADS * N * 2 / 3] {
            let mut distinct = vec![K::zeroed(); len / 3];
            random.fill(bytemuck::cast_slice_mut(&mut distinct[1..]));
            let keys = Vec::from_iter((0..len).map(|_| *random.choice(&distinct).unwrap()));
            let (mut alone, mut indices) = (stream.alloc(len)?, stream.alloc(len)?);
            stream.launch(
                &kernel,
                LaunchConfig::new(1, THREADS as u32),
                (&stream.upload(&keys)?, &mut alone, &mut indices),
            )?;

            let mut expected = Vec::from_iter(0..len as u32);
            expected.sort_by(|&a, &b| compare(&keys[a as usize], &keys[b as usize]));
            assert_eq!(stream.download(&indices)?, expected);
            let sorted = Vec::from_iter(expected.iter().map(|&index| keys[index as usize]));
            assert_eq!(stream.download(&alone.view(..)?.cast::<u8>()?)?, bytemuck::cast_slice::<K, u8>(&sorted));
        }
        Ok(())
    }
    on_module(KERNELS, |module, stream| {
        check::<f32, 32, 1>(&module, &stream, f32::total_cmp)?;
        check::<i16, 96, 4>(&module, &stream, i16::cmp)?;
        check::<u64, 256, 3>(&module, &stream, u64::cmp)?;
        check::<i8, 1024, 2>(&module, &stream, i8::cmp)
    });
}

#[test]
fn a_sort_by_some_bits_ignores_the_others() {
    on_module(KERNELS, |module, stream| {
        let kernel = module.get(kernels::sort_by_low_bits)?;
        for bits in [1, 7, 10] {
            let mut keys = Vec::from_iter(maps(384).into_iter().map(|[_, key]| key));
            let mut sorted = stream.upload(&keys)?;
            stream.launch(&kernel, LaunchConfig::new(1, 128), (bits, &mut sorted))?;
            keys.sort_by_key(|key| key % (1 << bits));
            assert_eq!(stream.download(&sorted)?, keys);
        }
        Ok(())
    });
}

#[test]
fn a_block_sorts_by_a_digit_twice_in_a_row() {
    on_module(KERNELS, |module, stream| {
        let items = Vec::from_iter(maps(512).into_iter().map(|[_, bits]| bits as u16 & 0x0fff));
        let (mut sorted, mut places, mut digits) = (stream.alloc(1024)?, stream.alloc(1024)?, stream.alloc(512)?);
        let arguments = (&stream.upload(&items)?, &mut sorted, &mut places, &mut digits);
        stream.launch(&module.get(kernels::sorts_by_digits)?, LaunchConfig::new(1, 256), arguments)?;
        let (sorted, places, digits) =
            (stream.download(&sorted)?, stream.download(&places)?, stream.download(&digits)?);
        for byte in 0..2 {
            let key = |i: usize| (usize::from(items[i].to_le_bytes()[byte]), i);
            let below = |limit| (0..512).filter(|&other| key(other) < limit).count();
            for (i, &item) in items.iter().enumerate() {
                let place = below(key(i));
                assert_eq!((places[512 * byte + i], sorted[512 * byte + place]), (place as u32, item));
            }
            for digit in 0..256 {
                let [start, end] = [digit, digit + 1].map(|digit| below((digit, 0)) as u32);
                assert_eq!(digits[256 * byte + digit], [end - start, end - start, start]);
            }
        }
        Ok(())
    });
}
