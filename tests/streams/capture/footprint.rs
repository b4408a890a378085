//! What is captured fits in a small multiple of the memory that it takes eagerly.

use std::time::Duration;

use tidegate::{Buffer, CapturedGraph, Device, Error, GraphPool, Result, SimulationOptions, Stream};

use super::{edges, library_copy};
use crate::helpers::{on_simulated_streams, on_streams};
use crate::support::{KIB, MIB};

const STEPS: usize = 100;
/// In elements, so a link is of about 1 MiB.
const LINK: usize = MIB / 4;

/// Brings the first element of one link to the next.
type Step = fn(&Stream, &Buffer<u32>, &mut Buffer<u32>) -> Result<()>;

fn carry(stream: &Stream, from: &Buffer<u32>, to: &mut Buffer<u32>) -> Result<()> {
    stream.copy(&from.view(..1)?, &mut to.view_mut(..1)?)
}

const STEP_KINDS: [(&str, Step); 8] = [
    ("in part", carry),
    ("zeroed first", |stream, from, to| stream.fill(to, 0).and_then(|()| carry(stream, from, to))),
    ("behind opaque work", |stream, from, to| {
        stream.fake_attention(to, 1, Duration::ZERO).and_then(|()| carry(stream, from, to))
    }),
    ("in parts", |stream, from, to| {
        (1..4).try_for_each(|part| stream.fill(&mut to.view_mut(part * 64..part * 64 + 64)?, 0))?;
        carry(stream, from, to)
    }),
    ("read aside", |stream, from, to| stream.alloc_copy(&from.view(..1)?).and_then(|_| carry(stream, from, to))),
    ("by a library", |stream, from, to| library_copy(stream, &from.view(..1)?, to)),
    ("with its address out", |stream, from, to| {
        to.address();
        carry(stream, from, to)
    }),
    ("gathered", |stream, from, to| stream.gather(&[from.view(..1)?], &mut to.view_mut(..1)?)),
];

/// The length of each link.
type Shape = fn(usize) -> usize;

const SHAPES: [(&str, Shape); 5] = [
    ("even", |_| LINK),
    ("creeping", |step| LINK + step * KIB / 4),
    ("growing", |step| (step + 1) * LINK / STEPS + 256),
    ("shrinking", |step| (STEPS - step) * LINK / STEPS + 256),
    ("uneven", |step| LINK / 2 + step * KIB + step * 7919 % 64 * KIB / 2),
];

/// Passes `value` down a chain, and copies it to `result`.
fn chain(stream: &Stream, value: u32, len: Shape, step: Step, result: &mut Buffer<u32>) -> Result<()> {
    let mut link = stream.alloc(256)?;
    stream.fill(&mut link, value)?;
    for number in 0..STEPS {
        let mut next = stream.alloc(len(number))?;
        step(stream, &link, &mut next)?;
        link = next;
    }
    carry(stream, &link, result)
}

/// The most that `work` has live at once, beyond what was live before.
fn eager_bytes(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    device.reset_peaks();
    let before = device.memory_stats().live_bytes;
    work().map(|()| device.memory_stats().peak_live_bytes - before)
}

fn captured_bytes(stream: &Stream, work: impl FnOnce(&Stream) -> Result<()>) -> Result<(CapturedGraph, usize)> {
    let before = stream.device().memory_stats().live_bytes;
    stream.capture(work).map(|(graph, ())| (graph, stream.device().memory_stats().live_bytes - before))
}

#[test]
fn a_chain_takes_the_memory_of_a_few_links_whatever_their_sizes_and_however_they_are_written() {
    on_streams(|device, [stream]| {
        let mut result = stream.alloc(1)?;
        for ((kind, step), (shape, len)) in STEP_KINDS.into_iter().flat_map(|kind| SHAPES.map(|shape| (kind, shape))) {
            let eager = eager_bytes(&device, || chain(&stream, 1, len, step, &mut result))?;
            let (graph, bytes) = captured_bytes(&stream, |stream| chain(stream, 7, len, step, &mut result))?;
            assert!(bytes <= 4 * eager, "{shape} links, {kind}: {bytes} bytes, and {eager} eagerly");
            stream.replay(&graph)?;
            assert_eq!(stream.download(&result)?, [7], "{shape} links, {kind}");
        }
        Ok(())
    });
}

#[test]
fn small_temporaries_that_last_do_not_keep_a_growing_chain_from_its_memory() {
    on_streams(|device, [stream]| {
        let work = |stream: &Stream| {
            let (mut link, mut kept) = (stream.alloc_zeroed::<u32>(256)?, Vec::new());
            for step in 0..STEPS {
                let mut next = stream.alloc(LINK + step * KIB - step % 3 * 2 * KIB)?;
                stream.fake_attention(&mut next, 1, Duration::ZERO).and_then(|()| carry(stream, &link, &mut next))?;
                kept.push(stream.alloc_copy(&next.view(..1)?)?);
                link = next;
            }
            kept.iter().try_for_each(|small| carry(stream, small, &mut link))
        };
        let (eager, (_graph, bytes)) = (eager_bytes(&device, || work(&stream))?, captured_bytes(&stream, work)?);
        assert!(bytes <= 2 * eager, "{bytes} bytes, and {eager} eagerly");
        Ok(())
    });
}

#[test]
fn independent_chains_have_no_edge_between_them_while_there_is_room_and_share_memory_when_there_is_not() {
    on_streams(|device, [stream]| {
        let chains = 6;
        let mut results = stream.alloc::<u32>(chains)?.into_chunks(1)?;
        for (kind, step) in [0, 1, 4].map(|kind| STEP_KINDS[kind]) {
            for limit in [None, Some(8 * MIB)] {
                device.set_memory_limit(limit)?;
                let run = |(result, value)| chain(&stream, value, SHAPES[1].1, step, result);
                let (graph, ()) = stream.capture(|_| results.iter_mut().zip(0..).try_for_each(run))?;
                let nodes = graph.to_graphviz().matches("label").count() / chains;
                let are_apart = edges(&graph).iter().all(|(from, to)| from / nodes == to / nodes);
                assert_eq!(are_apart, limit.is_none(), "{kind}");
                stream.replay(&graph)?;
                assert!(results.iter().zip(0..).all(|(result, value)| stream.download(result).unwrap() == [value]));
            }
        }
        Ok(())
    });
}

#[test]
fn many_large_independent_chains_leave_room_for_the_graphs_that_come_later() {
    on_streams(|device, [stream]| {
        let mut results = stream.alloc::<u32>(16)?.into_chunks(1)?;
        for (links, limit) in [(8, None), (1, Some(64 * MIB))] {
            device.trim().and_then(|_| device.set_memory_limit(limit))?;
            let mut work = |stream: &Stream| {
                results.iter_mut().zip(0..).try_for_each(|(result, value)| {
                    let (mut first, mut second) = (stream.alloc(links * LINK)?, stream.alloc(links * LINK)?);
                    stream.fill(&mut first.view_mut(..1)?, value)?;
                    carry(stream, &first, &mut second).and_then(|()| carry(stream, &second, result))
                })
            };
            let (eager, (graph, bytes)) = (eager_bytes(&device, || work(&stream))?, captured_bytes(&stream, work)?);
            assert!(bytes <= 3 * eager, "{bytes} bytes, and {eager} eagerly");
            results.iter_mut().try_for_each(|result| stream.fill(result, 99))?;
            stream.replay(&graph)?;
            assert!(results.iter().zip(0..).all(|(result, value)| stream.download(result).unwrap() == [value]));
        }
        Ok(())
    });
}

#[test]
fn branches_that_part_and_meet_again_have_no_edge_between_them() {
    on_streams(|_, [stream]| {
        let (graph, ()) = stream.capture(|stream| {
            let (source, mut joined) = (stream.alloc_zeroed::<u32>(LINK)?, stream.alloc::<u32>(8)?);
            for branch in 0..8 {
                let last = (0..2).try_fold(stream.alloc_copy(&source)?, |link, _| stream.alloc_copy(&link))?;
                stream.copy(&last.view(..1)?, &mut joined.view_mut(branch..=branch)?)?;
            }
            stream.alloc_copy(&joined).map(drop)
        })?;
        let is_true = |&(from, to): &(usize, usize)| from == 0 || to == 33 || (from - 1) / 4 == (to - 1) / 4;
        assert!(edges(&graph).iter().all(is_true), "{}", graph.to_graphviz());
        Ok(())
    });
}

#[test]
fn chains_beyond_those_that_run_side_by_side_share_their_memory() {
    on_streams(|_, [stream]| {
        let job = |stream: &Stream| stream.alloc_copy(&stream.alloc_zeroed::<u8>(KIB)?).map(drop);
        let (graph, bytes) = captured_bytes(&stream, |stream| (0..1000).try_for_each(|_| job(stream)))?;
        assert_eq!((bytes, edges(&graph).len()), (32 * 2 * KIB, 1000));
        stream.replay(&graph).and_then(|()| stream.synchronize())
    });
}

#[test]
fn phases_of_many_small_temporaries_and_of_one_large_fit_where_they_do_eagerly() {
    on_streams(|device, [stream]| {
        device.set_memory_limit(Some(16 * MIB))?;
        let phase = |count| (0..count).map(|_| stream.alloc::<u8>(16 * MIB / count)).collect::<Result<Vec<_>>>();
        let (graph, ()) = stream.capture(|stream| {
            [8, 1, 4, 2].into_iter().try_for_each(|count| {
                let mut all = phase(count)?;
                (0..2 * count).try_for_each(|step| stream.fill(&mut all[step % count].view_mut(..1)?, 1))
            })
        })?;
        stream.replay(&graph).and_then(|()| stream.synchronize())
    });
}

#[test]
fn an_allocation_that_would_be_refused_eagerly_is_refused_where_it_is_made() {
    on_streams(|device, [stream]| {
        device.set_memory_limit(Some(8 * MIB))?;
        let capture = stream.capture(|stream| {
            let _first = stream.alloc_zeroed::<u8>(6 * MIB)?;
            assert!(matches!(stream.try_alloc::<u8>(4 * MIB), Err(Error::OutOfMemory { .. })));
            stream.alloc_zeroed::<u8>(2 * MIB).map(drop)
        });
        stream.replay(&capture?.0)
    });
}

#[test]
fn a_pool_takes_a_small_multiple_of_its_largest_graph_even_if_that_comes_last() {
    on_streams(|device, [stream]| {
        let input = stream.alloc_zeroed::<u32>(1)?;
        for step in [carry, STEP_KINDS[5].1] {
            let (pool, before) = (GraphPool::new(), device.memory_stats().live_bytes);
            let capture = |batch: usize| {
                stream.capture_in(&pool, |stream| {
                    let (mut first, mut second) = (stream.alloc(batch * KIB)?, stream.alloc(batch * KIB)?);
                    step(stream, &input, &mut first).and_then(|()| step(stream, &first, &mut second))
                })
            };
            let _graphs = (1..=100).map(capture).collect::<Result<Vec<_>>>()?;
            let (bytes, largest) = (device.memory_stats().live_bytes - before, 2 * 100 * 4 * KIB);
            assert!(bytes <= 5 * largest, "{bytes} bytes, and {largest} for the largest");
        }
        Ok(())
    });
}

#[test]
fn a_capture_that_keeps_many_temporaries_never_holds_much_more_than_they_take() {
    for virtual_memory in [true, false] {
        on_simulated_streams(SimulationOptions::new().virtual_memory(virtual_memory), |_, [stream]| {
            let _graph = stream.capture(|stream| {
                let keep = |step| {
                    let mut activation = stream.alloc::<u32>(2 * LINK)?;
                    stream.fill(&mut activation.view_mut(..1)?, 0)?;
                    stream.borrow_raw(|scope| (step % 2 == 0).then(|| scope.read(&activation)).transpose())?;
                    Ok::<_, Error>(activation)
                };
                let mut kept = (0..STEPS).map(keep).collect::<Result<Vec<_>>>()?;
                kept.iter_mut().try_for_each(|it| stream.fill(&mut it.view_mut(..1)?, 1))
            })?;
            let held = stream.device().memory_stats().peak_held_bytes;
            assert!(held <= 2 * STEPS * 2 * MIB, "{} MiB", held / MIB);
            Ok(())
        });
    }
}

#[test]
fn a_librarys_temporaries_and_ours_share_memory_when_there_is_no_room_for_both() {
    on_streams(|device, [stream]| {
        let by_library = STEP_KINDS[5].1;
        let mut results = stream.alloc::<u32>(3)?.into_chunks(1)?;
        device.set_memory_limit(Some(12 * MIB))?;
        for steps in [[carry, by_library, carry], [by_library, carry, STEP_KINDS[6].1]] {
            let (graph, ()) = stream.capture(|stream| {
                let mut phases = results.iter_mut().zip(steps).zip(1..);
                phases.try_for_each(|((result, step), value)| chain(stream, value, |_| 4 * LINK, step, result))
            })?;
            results.iter_mut().try_for_each(|result| stream.fill(result, 0))?;
            stream.replay(&graph)?;
            assert!(results.iter().zip(1..).all(|(result, value)| stream.download(result).unwrap() == [value]));
        }
        Ok(())
    });
}

#[test]
fn a_pool_takes_no_more_for_later_graphs_that_lend_a_library_the_same_temporaries() {
    on_streams(|device, [stream]| {
        let pool = GraphPool::new();
        let input = stream.alloc_zeroed::<u32>(1)?;
        let work = |stream: &Stream| {
            let lend = |len| stream.alloc(len).and_then(|mut it| library_copy(stream, &input, &mut it).map(|()| it));
            [LINK / 4, LINK, 4 * LINK].into_iter().map(lend).collect::<Result<Vec<_>>>().map(drop)
        };
        let (_first, bytes) = (stream.capture_in(&pool, work)?, device.memory_stats().live_bytes);
        let _later = (0..5).map(|_| stream.capture_in(&pool, work)).collect::<Result<Vec<_>>>()?;
        assert_eq!(device.memory_stats().live_bytes, bytes);
        Ok(())
    });
}
