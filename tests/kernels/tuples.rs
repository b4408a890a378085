//! Tuples as shapes and in shuffles, and the lengths of outputs.

use test_kernels::features::{KERNELS, tuples as kernels};
use tidegate::LaunchConfig;

use crate::helpers::{map, on_module};

#[test]
fn a_tuple_is_the_same_shape_as_an_array() {
    assert_eq!(LaunchConfig::new((4, 2), (8, 4, 2)), LaunchConfig::new([4, 2], [8, 4, 2]));
}

#[test]
fn whole_and_partial_warps_shuffle_and_reduce_tuples() {
    on_module(KERNELS, |module, stream| {
        let x = Vec::from_iter((0..40u64).map(|i| (i * 7 % 11) * 0x1_0000_0001));
        let kernel = module.get(kernels::shuffle_tuples)?;
        let found = map(&stream, kernel, LaunchConfig::new(1, (8, 5)), &x, &[[0; 13]; 40])?;
        for (found, x) in found.chunks(32).zip(x.chunks(32)) {
            let of = |lane: u64| x[lane as usize];
            let best = (0..x.len() as u64).max_by_key(|&lane| of(lane)).unwrap();
            for (lane, found) in (0u64..).zip(found) {
                let (up, other) = (lane.checked_sub(3).unwrap_or(lane), lane ^ 1);
                let expected =
                    [of(5), 5, up, of(up), up, other, of(other), other, of(other), lane, of(lane), of(best), best];
                assert_eq!(*found, expected, "lane {lane}");
            }
        }
        Ok(())
    });
}

#[test]
fn an_output_s_length_is_that_of_all_of_it() {
    on_module(KERNELS, |module, stream| {
        let kernel = module.get(kernels::lengths)?;
        for (single, chunks) in [(0, 10), (1, 0), (70, 1)] {
            let (mut cells, mut out) = (stream.upload(&[1, 20, 300])?, stream.alloc(1)?);
            let arguments = (&mut stream.alloc(single)?, &mut stream.alloc(chunks)?, &mut cells, &mut out);
            stream.launch(&kernel, LaunchConfig::new(2, 3), arguments)?;
            assert_eq!(stream.download(&out)?, [[single, (single == 0).into(), chunks, (chunks == 0).into(), 321]]);
        }
        Ok(())
    });
}
