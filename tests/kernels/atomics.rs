//! Atomics of 16 bits, and the updates that wrap or may refuse.

use bytemuck::{cast, cast_slice};
use test_kernels::features::KERNELS;
use test_kernels::features::atomics::{self as kernels, UPDATES};
use tidegate::{LaunchConfig, Module, Result, Stream, bf16, f16};
use tidegate_device::atomic::Number;

use crate::halves::{BF16, F16, Format};
use crate::helpers::{map, on_module};

/// Tries each two of the 32 `edges`. `arithmetic` gives their sum, their difference, the lesser and the greater.
fn check_updates<T: Number>(
    (module, stream): (&Module, &Stream),
    edges: &[u16],
    arithmetic: impl Fn(u16, u16) -> [u16; 4],
    canonical: impl Fn(u16) -> u16,
) -> Result<()> {
    let x = Vec::from_iter(edges.iter().flat_map(|&a| edges.iter().map(move |&b| [a, b])));
    let (kernel, out) = (module.get(kernels::each_update::<T>)?, vec![T::zeroed(); x.len() * UPDATES]);
    let found = map(stream, kernel, LaunchConfig::new(16, 64), cast_slice(&x), &out)?;
    for (&[a, b], found) in x.iter().zip(cast_slice::<T, [u16; UPDATES]>(&found)) {
        let [sum, difference, min, max] = arithmetic(a, b);
        let expected = [sum, difference, min, max, b, a & b, a | b, a ^ b, sum, sum];
        assert_eq!(found.map(&canonical), expected.map(&canonical), "of {a:x} and {b:x}");
    }
    Ok(())
}

#[test]
fn atomic_halves_round_to_the_nearest_and_keep_subnormals_in_each_memory() {
    fn check<T: Number>(on: (&Module, &Stream), format: Format) -> Result<()> {
        let arithmetic = |a, b| {
            let ([min, max], a, b) = (format.extremes(a, b), format.value(a), format.value(b));
            [format.sum(a, b), format.sum(a, -b), min, max]
        };
        check_updates::<T>(on, &format.edges(), arithmetic, |bits| format.canonical(bits))
    }
    on_module(KERNELS, |module, stream| {
        check::<f16>((&module, &stream), F16).and_then(|()| check::<bf16>((&module, &stream), BF16))
    });
}

#[test]
fn atomic_integers_of_16_bits_wrap_and_compare_by_their_signs() {
    on_module(KERNELS, |module, stream| {
        let (on, edges) = ((&module, &stream), F16.edges());
        let unsigned = |a: u16, b| [a.wrapping_add(b), a.wrapping_sub(b), a.min(b), a.max(b)];
        let signed = |a: i16, b| [a.wrapping_add(b), a.wrapping_sub(b), a.min(b), a.max(b)];
        check_updates::<u16>(on, &edges, unsigned, |bits| bits)?;
        check_updates::<i16>(on, &edges, |a, b| cast(signed(cast(a), cast(b))), |bits| bits)
    });
}

#[test]
fn sums_of_16_bits_lose_no_term_and_leave_their_neighbours_alone() {
    fn check<T: Number + From<u8>>(module: &Module, stream: &Stream) -> Result<()> {
        let (kernel, x) = (module.get(kernels::neighbouring_sums::<T>)?, [1, 2, 3, 0].map(T::from).repeat(80));
        let found = map(stream, kernel, LaunchConfig::new(5, 64), &x, &[T::zeroed(); 4])?;
        assert_eq!(cast_slice::<T, u16>(&found), cast::<_, [u16; 4]>([80, 160, 240, 0].map(T::from)));
        Ok(())
    }
    on_module(KERNELS, |module, stream| {
        [check::<u16>, check::<i16>, check::<f16>, check::<bf16>].iter().try_for_each(|check| check(&module, &stream))
    });
}

#[test]
fn counters_wrap_at_their_limit_from_any_start() {
    const MAX: u32 = u32::MAX;
    on_module(KERNELS, |module, stream| {
        let kernel = module.get(kernels::count_round)?;
        // The limit, and what each counter holds in turn.
        for (limit, mut up, mut down) in [
            (2, [0, 1, 2, 0, 1], [0, 2, 1, 0, 2]),
            (2, [9, 0, 1, 2, 0], [9, 2, 1, 0, 2]),
            (0, [1, 0, 0, 0, 0], [1, 0, 0, 0, 0]),
            (MAX, [MAX - 1, MAX, 0, 1, 2], [1, 0, MAX, MAX - 1, MAX - 2]),
        ] {
            let (mut counters, mut found) = (stream.upload(&[up[0], down[0]])?, stream.alloc(4)?);
            stream.launch(&kernel, LaunchConfig::new(2, 2), (limit, &mut counters, &mut found))?;
            assert_eq!(stream.download(&counters)?, [up[4], down[4]]);
            for (side, expected) in [&mut up[..4], &mut down[..4]].into_iter().enumerate() {
                let mut found = Vec::from_iter(stream.download(&found)?.iter().map(|both| both[side]));
                found.sort_unstable();
                expected.sort_unstable();
                assert_eq!(found, expected);
            }
        }
        Ok(())
    });
}

#[test]
fn fetch_update_gives_each_value_to_one_thread_and_then_refuses() {
    on_module(KERNELS, |module, stream| {
        let (mut stock, mut found) = (stream.upload(&[302])?, stream.alloc(128)?);
        stream.launch(&module.get(kernels::take_three)?, LaunchConfig::new(2, 64), (&mut stock, &mut found))?;
        let mut found = stream.download(&found)?;
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter([[2, 0]; 28].into_iter().chain((1..=100).map(|i| [2 + 3 * i, 1]))));
        assert_eq!(stream.download(&stock)?, [2]);
        Ok(())
    });
}
