//! What a capture allocates.

use tidegate::{Buffer, Error, GraphPool, Result, Source, Stream};

use super::{LEN, edges, filled};
use crate::helpers::on_streams;
use crate::support::{MIB, MOMENT, alloc_from, on_device};

/// Passes `value` through `steps` temporaries of `bytes`, one after another, and returns its first copy.
fn chain(stream: &Stream, value: u8, bytes: usize, steps: usize) -> Result<Buffer<u8>> {
    let mut x = stream.alloc(bytes)?;
    stream.fill(&mut x, value)?;
    for _ in 0..steps {
        x = stream.alloc_copy(&x)?;
    }
    stream.alloc_copy(&x.view(..1)?)
}

#[test]
fn a_chain_takes_the_memory_of_two_links_which_goes_with_the_graph() {
    on_streams(|device, [stream]| {
        let (graph, result) = stream.capture(|stream| chain(stream, 7, 4 * MIB, 50))?;
        assert_eq!(device.memory_stats().live_bytes, 8 * MIB + 256);
        stream.replay(&graph)?;
        drop(graph);
        assert_eq!((device.memory_stats().live_bytes, stream.download(&result)?), (256, vec![7]));
        drop(result);
        assert_eq!(device.memory_stats().live_bytes, 0);
        Ok(())
    });
}

#[test]
fn reuse_puts_no_edge_between_independent_chains() {
    on_streams(|device, [stream]| {
        let (graph, ()) =
            stream.capture(|stream| (0..4).try_for_each(|value| chain(stream, value, 256, 48).map(drop)))?;
        let within_chains = (1..200).filter(|node| node % 50 != 0).map(|node| (node - 1, node));
        assert_eq!(edges(&graph), Vec::from_iter(within_chains));
        assert_eq!(device.memory_stats().live_bytes, 4 * 2 * 256);
        Ok(())
    });
}

#[test]
fn temporaries_count_towards_the_limit_and_a_chain_that_just_fits_is_captured() {
    on_streams(|device, [stream]| {
        device.set_memory_limit(Some(18 * MIB))?;
        let refusal = stream.capture(|stream| chain(stream, 7, 10 * MIB, 1)).unwrap_err();
        assert!(matches!(refusal, Error::OutOfMemory { .. }), "{refusal}");

        let (graph, result) = stream.capture(|stream| chain(stream, 7, 8 * MIB, 20))?;
        assert!(matches!(stream.alloc::<u8>(2 * MIB), Err(Error::OutOfMemory { .. })));
        stream.replay(&graph)?;
        assert_eq!(stream.download(&result)?, [7]);
        Ok(())
    });
}

#[test]
fn graphs_in_a_pool_share_temporaries_never_overlap_and_keep_their_results() {
    on_device(|device| {
        let (pool, mut graphs) = (GraphPool::new(), Vec::new());
        for batch in [8, 4, 2, 1] {
            let stream = device.stream()?;
            let work = |stream: &Stream| {
                stream.sleep(MOMENT / 50).and_then(|()| chain(stream, batch, usize::from(batch) * MIB, 5))
            };
            graphs.push((batch, stream.capture_in(&pool, work)?, stream));
        }
        assert_eq!(device.memory_stats().live_bytes, 16 * MIB + 4 * 256);
        graphs.iter().chain(graphs.iter().rev()).try_for_each(|(_, (graph, _), stream)| stream.replay(graph))?;
        for (batch, (_, result), stream) in &graphs {
            assert_eq!(stream.download(result)?, [*batch]);
        }
        graphs.clear();
        assert_eq!(device.memory_stats().live_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_view_that_was_made_before_its_buffer_moved_follows_it() {
    on_streams(|_, [stream]| {
        let mut kept = None;
        let (graph, view) = stream.capture(|stream| {
            let x = stream.alloc_copy(&filled(stream, 3)?)?;
            let mut half = kept.insert(stream.alloc::<u32>(LEN / 2)?).view_mut(..)?;
            stream.copy(&x.view(..LEN / 2)?, &mut half).map(|()| half)
        })?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&view)?, [3; LEN / 2]);
        assert_eq!(view.address(), kept.unwrap().address());
        Ok(())
    });
}

#[test]
fn memory_from_other_sources_is_kept_as_it_is() {
    on_streams(|device, [stream]| {
        for source in [Source::Plain, Source::DriverPool] {
            let (graph, result) = stream.capture(|stream| {
                let mut x = alloc_from(stream, source, LEN)?;
                stream.fill(&mut x, 4).and_then(|()| stream.alloc_copy(&x))
            })?;
            device.synchronize()?;
            device.stream()?.replay(&graph)?;
            assert_eq!(stream.download(&result)?, [4; LEN]);
        }
        device.synchronize().map(|()| assert_eq!(device.memory_stats().live_bytes, 0))
    });
}
