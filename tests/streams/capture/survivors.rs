//! A buffer that outlives its capture is written only by work that names it.

use std::collections::VecDeque;
use std::thread;

use test_kernels::features::{self, parameters};
use tidegate::{Buffer, Error, GraphPool, LaunchConfig, Pages, Result, SimulationOptions, Stream};

use super::{LEN, add_one, edges, filled, library_copy};
use crate::helpers::{on_simulated_streams, on_streams};
use crate::support::{LONG, MIB, on_device};

/// `from`, through temporaries that leave it behind in their memory.
fn chain(stream: &Stream, from: &Buffer<u32>) -> Result<Buffer<u32>> {
    (0..3).try_fold(stream.alloc_copy(from)?, |link, _| stream.alloc_copy(&link))
}

/// Likewise, through another library.
fn library_chain(stream: &Stream, from: &Buffer<u32>) -> Result<Buffer<u32>> {
    let step = |from: &Buffer<u32>| {
        let mut link = stream.alloc(from.len())?;
        library_copy(stream, from, &mut link).map(|()| link)
    };
    (0..3).try_fold(step(from)?, |link, _| step(&link))
}

type Chain = fn(&Stream, &Buffer<u32>) -> Result<Buffer<u32>>;
/// Each sets the first element of the second buffer from the first, and leaves the rest.
type Use = fn(&Stream, &Buffer<u32>, &mut Buffer<u32>) -> Result<()>;

const CHAINS: [Chain; 2] = [chain, library_chain];
const USES: [Use; 5] = [
    |stream, from, to| stream.copy(&from.view(..1)?, &mut to.view_mut(..1)?),
    |stream, from, to| library_copy(stream, &from.view(..1)?, to),
    |stream, from, to| {
        to.address();
        library_copy(stream, &from.view(..1)?, to)
    },
    |stream, from, to| {
        let mut rest = to.split_off(1)?;
        library_copy(stream, &from.view(..0)?, &mut rest)?;
        stream.copy(&from.view(..1)?, to)?;
        Ok(to.join(rest)?)
    },
    |stream, from, to| stream.scatter(&from.view(..1)?, &mut to.view_mut(..1)?.into_chunks(1)?),
];

/// Captures `chain`, and then a partial write of its result to a new buffer, which is returned.
fn workspace_after(stream: &Stream, input: &Buffer<u32>, chain: Chain, partial_write: Use) -> Result<Buffer<u32>> {
    let (activation, mut workspace) = (chain(stream, input)?, stream.alloc(LEN)?);
    partial_write(stream, &activation, &mut workspace).map(|()| workspace)
}

#[test]
fn a_workspace_made_in_a_capture_keeps_what_is_put_in_it_whichever_graphs_of_its_pool_are_replayed() {
    on_streams(|device, [stream]| {
        let input = filled(&stream, 3)?;
        for shared_pool in [None, Some(GraphPool::new())] {
            let mut graphs = Vec::new();
            for (chain, write) in CHAINS.into_iter().flat_map(|chain| USES.map(|it| (chain, it))) {
                let pool = shared_pool.clone().unwrap_or_default();
                graphs.push(stream.capture_in(&pool, |stream| workspace_after(stream, &input, chain, write))?);
            }
            for first in [100, 200] {
                graphs.iter_mut().zip(first..).try_for_each(|((_, workspace), value)| stream.fill(workspace, value))?;
                graphs.iter().chain(graphs.iter().rev()).try_for_each(|(graph, _)| device.stream()?.replay(graph))?;
                for ((_, workspace), value) in graphs.iter().zip(first..) {
                    let seen = stream.download(workspace)?;
                    assert_eq!((seen[0], &seen[1..]), (3, &[value; LEN - 1][..]));
                }
            }
        }
        Ok(())
    });
}

#[test]
fn state_that_is_made_in_a_capture_lasts_from_one_replay_to_the_next() {
    on_streams(|_, [stream]| {
        let (input, add_one) = (filled(&stream, 3)?, add_one(&stream)?);
        let (graph, mut count) = stream.capture(|stream| {
            drop(chain(stream, &input)?);
            stream.sleep(std::time::Duration::ZERO)?;
            let mut count = stream.alloc::<u32>(LEN)?;
            stream.launch(&add_one, LaunchConfig::for_elements(LEN), (&mut count,)).map(|()| count)
        })?;
        stream.fill(&mut count, 100)?;
        (0..5).try_for_each(|_| stream.replay(&graph))?;
        assert_eq!(stream.download(&count)?, [105; LEN]);
        Ok(())
    });
}

#[test]
fn under_any_limit_a_survivor_keeps_its_contents_or_the_capture_is_refused() {
    on_streams(|device, [stream]| {
        let mut outcomes = Vec::new();
        let input = stream.alloc_zeroed::<u32>(MIB)?;
        for (chain, limit) in CHAINS.into_iter().flat_map(|chain| [8, 12, 14, 16, 20].map(|it| (chain, it))) {
            device.set_memory_limit(Some(limit * MIB))?;
            let capture = stream.capture(|stream| chain(stream, &input).map(drop).and_then(|()| stream.alloc(MIB)));
            outcomes.push(capture.is_ok());
            match capture {
                Err(error) => assert!(matches!(error, Error::OutOfMemory { .. }), "{error}"),
                Ok((graph, mut unused)) => {
                    stream.fill(&mut unused, 5u32)?;
                    stream.replay(&graph)?;
                    assert_eq!(stream.verify_fill(&unused, 5)?.wait()?, None);
                }
            }
        }
        assert_eq!(outcomes, [false, false, false, true, true].repeat(2));
        Ok(())
    });
}

#[test]
fn threads_that_capture_in_one_pool_and_replay_at_once_keep_their_survivors_and_leak_nothing() {
    on_device(|device| {
        let pool = GraphPool::new();
        let work = |first: u32| -> Result<()> {
            let (stream, mut graphs) = (device.stream()?, VecDeque::new());
            for (value, write) in (first..).zip(USES) {
                let input = filled(&stream, value)?;
                let both: Chain = |stream, from| library_chain(stream, &chain(stream, from)?);
                let (graph, mut workspace) = stream.capture_in(&pool, |it| workspace_after(it, &input, both, write))?;
                stream.fill(&mut workspace, !value)?;
                graphs.push_back((graph, workspace, value));
                for (graph, workspace, value) in &graphs {
                    stream.replay(graph)?;
                    assert_eq!(stream.download(workspace)?[..2], [*value, !value]);
                }
                graphs.drain(..usize::from(graphs.len() > 2));
            }
            Ok(())
        };
        thread::scope(|threads| {
            let workers = [100, 200, 300].map(|first| threads.spawn(move || work(first)));
            workers.into_iter().try_for_each(|worker| worker.join().unwrap())
        })?;
        device.synchronize().map(|()| assert_eq!(device.memory_stats().live_bytes, 0))
    });
}

#[test]
fn the_last_of_a_long_chain_keeps_its_contents_and_the_address_that_it_gave_out() {
    on_streams(|device, [stream]| {
        let input = filled(&stream, 3)?;
        let (graph, (mut last, address)) = stream.capture(|stream| {
            let mut link = stream.alloc_copy(&input)?;
            for step in (0..50).rev() {
                let mut next = stream.alloc::<u32>(LEN)?;
                let (address, written) = (next.address(), ..if step == 0 { 1 } else { LEN });
                stream.copy(&link.view(written)?, &mut next.view_mut(written)?)?;
                if step == 0 {
                    return Ok((next, address));
                }
                link = next;
            }
            unreachable!("the last step returns")
        })?;
        assert!(device.memory_stats().live_bytes < 10 * 4 * LEN);
        stream.fill(&mut last, 8)?;
        stream.replay(&graph)?;
        assert_eq!((last.address(), &stream.download(&last)?[..2]), (address, &[3, 8][..]));
        Ok(())
    });
}

#[test]
fn a_paged_cache_that_is_made_in_a_capture_keeps_the_pages_that_no_kernel_writes() {
    on_streams(|device, [stream]| {
        let bump = device.load_kernels(features::KERNELS)?.get(parameters::bump_each)?;
        let (input, number) = (filled(&stream, 3)?, stream.upload(&[1])?);
        let (graph, mut pages) = stream.capture(|stream| {
            let (activation, mut cache) = (chain(stream, &input)?, stream.alloc::<u32>(LEN)?);
            stream.borrow_raw(|scope| scope.read(&activation).and(scope.write(&mut cache)))?;
            let (base, mut pages) = (cache.address(), cache.into_chunks(LEN / 2)?);
            let (read, written) = pages.split_at_mut(1);
            stream.launch(&bump, LaunchConfig::new(1, 1), (Pages::new(base, read, written), &number)).map(|()| pages)
        })?;
        pages.iter_mut().try_for_each(|page| stream.fill(page, 10))?;
        (0..2).try_for_each(|_| stream.replay(&graph))?;
        assert_eq!([&stream.download(&pages[0])?[..2], &stream.download(&pages[1])?[..2]], [[10, 10], [12, 10]]);
        Ok(())
    });
}

#[test]
fn a_temporary_that_is_reached_only_by_its_address_is_kept_for_the_graph() {
    on_streams(|_, [stream]| {
        let (_graph, address) = stream.capture(|stream| stream.alloc::<u32>(LEN).map(|it| it.address()))?;
        assert_ne!(stream.alloc::<u32>(LEN)?.address(), address);
        Ok(())
    });
}

#[test]
fn a_result_needs_no_copy_and_one_that_no_node_uses_waits_for_no_replay() {
    on_streams(|device, [stream, other]| {
        let input = filled(&stream, 3)?;
        let (graph, (_result, mut unused)) = stream.capture(|stream| {
            let last = chain(stream, &input)?;
            Ok((stream.alloc_copy(&last.view(..1)?)?, stream.alloc::<u32>(LEN)?))
        })?;
        assert_eq!(edges(&graph), [(0, 1), (1, 2), (2, 3), (3, 4)]);
        device.synchronize()?;
        let _stall = stream.stall(LONG)?;
        stream.replay(&graph)?;
        other.fill(&mut unused, 1)?;
        assert_eq!((other.download(&unused)?, stream.query()?), (vec![1; LEN], false));
        Ok(())
    });
}

#[test]
fn a_survivor_follows_the_work_that_its_memory_came_with() {
    on_streams(|_, [stream, other]| {
        let (mut earlier_owner, stall) = (stream.alloc::<u32>(1024)?, stream.stall(LONG)?);
        stream.fill(&mut earlier_owner, 1)?;
        drop(earlier_owner);
        let (_graph, mut survivor) = stream.capture(|stream| stream.alloc::<u32>(1024))?;
        other.fill(&mut survivor, 2)?;
        stall.release();
        stream.synchronize()?;
        assert_eq!(other.download(&survivor)?, [2; 1024]);
        Ok(())
    });
}

#[test]
fn a_strict_simulation_takes_it_that_a_library_has_written_a_survivor() {
    on_simulated_streams(SimulationOptions::new().strict(true), |_, [stream]| {
        let input = filled(&stream, 3)?;
        let (graph, result) = stream.capture(|stream| {
            let (activation, mut result) = (library_chain(stream, &input)?, stream.alloc::<u32>(LEN)?);
            stream.borrow_raw(|scope| scope.read(&activation).and(scope.write(&mut result))).map(|_| result)
        })?;
        stream.replay(&graph).and_then(|()| stream.download(&result)).map(drop)
    });
}

#[test]
fn an_address_for_which_there_is_no_memory_fails_the_capture() {
    on_streams(|device, [stream]| {
        device.set_memory_limit(Some(8 * MIB))?;
        let outcome = stream.capture(|stream| {
            let small = stream.alloc::<u8>(4 * MIB)?.address();
            stream.alloc::<u8>(6 * MIB).map(|large| (small, large.address()))
        });
        assert!(matches!(outcome, Err(Error::OutOfMemory { .. })), "{outcome:?}");
        assert_eq!(device.memory_stats().live_bytes, 0);
        Ok(())
    });
}
