//! A replay is tracked like any operation, whatever is done with the graph's buffers.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tidegate::{Error, HostAccessibleAllocator, LaunchConfig, Result};

use super::{LEN, add_one, counter, filled};
use crate::helpers::on_streams;
use crate::support::{LONG, MIB, MOMENT, on_device};

#[test]
fn threads_that_replay_write_and_read_at_once_lose_no_update_and_see_none_half_done() {
    on_streams(|device, [stream]| {
        let start = Barrier::new(4);
        let mut total = filled(&stream, 0)?;
        let (graphs, add_one) = ([counter(&stream, &mut total)?, counter(&stream, &mut total)?], add_one(&stream)?);
        thread::scope(|scope| {
            let replay = |graph| {
                let stream = device.stream()?;
                start.wait();
                (0..100).try_for_each(|_| stream.replay(graph))
            };
            let threads = [0, 0, 1].map(|graph| &graphs[graph]).map(|graph| scope.spawn(move || replay(graph)));
            start.wait();
            for _ in 0..100 {
                stream.launch(&add_one, LaunchConfig::for_elements(LEN), (&mut total,))?;
                let seen = stream.download(&total)?;
                assert_eq!(seen, [seen[0]; LEN]);
            }
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        assert_eq!(stream.download(&total)?, [400; LEN]);
        Ok(())
    });
}

#[test]
fn graphs_that_share_only_what_they_read_do_not_wait_for_each_other() {
    on_streams(|_, [slow, quick]| {
        let weights = filled(&quick, 3)?;
        let [(first, _), (second, copy)] =
            [(); 2].map(|()| slow.capture(|stream| stream.alloc_copy(&weights)).unwrap());
        let _stall = slow.stall(LONG)?;
        slow.replay(&first)?;
        quick.replay(&second)?;
        assert_eq!([quick.download(&copy)?, quick.download(&weights)?], [[3; LEN]; 2]);
        assert!(!slow.query()?);
        Ok(())
    });
}

#[test]
fn a_dropped_buffer_lives_until_its_graphs_have_gone_and_their_replays_have_run() {
    on_streams(|device, [stream, other]| {
        let (mut input, mut output) = (other.alloc::<u8>(MIB)?, stream.alloc::<u8>(1)?);
        other.fill(&mut input, 7)?;
        let mut capture =
            || stream.capture(|stream| stream.copy(&input.view(..1)?, &mut output)).map(|(graph, ())| graph);
        let (first, second) = (capture()?, capture()?);
        drop((input, first));
        assert_eq!(device.memory_stats().live_bytes, MIB + 1);

        let stall = stream.stall(LONG)?;
        stream.replay(&second)?;
        drop(second);
        assert_eq!(device.memory_stats().live_bytes, 1);
        other.fill(&mut other.alloc::<u8>(MIB)?, 9)?;
        stall.release();
        assert_eq!(other.download(&output)?, [7]);
        Ok(())
    });
}

#[test]
fn a_graph_keeps_its_module_and_its_stream_may_go() {
    on_device(|device| {
        let mut total = filled(&device.stream()?, 0)?;
        let graph = counter(&device.stream()?, &mut total)?;
        device.synchronize()?;
        let stream = device.stream()?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&total)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn parts_joins_and_shared_slices_of_a_graphs_buffer_stay_tracked() {
    on_streams(|_, [replayer, reader]| {
        let mut front = filled(&reader, 0)?;
        let mut back = front.split_off(LEN / 2)?;
        let graph = counter(&replayer, &mut back)?;
        let replay = || replayer.sleep(MOMENT / 10).and_then(|()| replayer.replay(&graph));

        let last = back.split_off(1)?;
        replay()?;
        assert_eq!(reader.download(&last)?[0], 1);
        front.join(back)?;
        replay()?;
        assert_eq!(reader.download(&front)?[LEN / 2 - 1..], [0, 2]);
        let shared = last.into_shared();
        drop(front);
        replay()?;
        assert_eq!(reader.download(&shared)?[0], 3);
        Ok(())
    });
}

#[test]
fn the_host_copies_to_and_from_a_graphs_memory_and_is_lent_no_slice_that_a_replay_could_touch() {
    on_streams(|device, [stream]| {
        let (mut input, mut output) = (device.alloc_pinned::<u32>(1)?, device.alloc_pinned::<u32>(1)?);
        let mut table = HostAccessibleAllocator::new(&device)?.alloc::<u32>(1)?;
        let (graph, ()) = stream.capture(|stream| {
            stream.sleep(MOMENT / 10)?;
            stream.copy(&stream.alloc_copy(&input)?, &mut table)?;
            stream.copy(&table, &mut output)
        })?;
        let mut seen = [0; 2];
        for value in 1..5 {
            input.write_at(0, &[value])?;
            stream.replay(&graph)?;
            input.write_at(0, &[0])?;
            output.read_at(0, &mut seen[..1]).and_then(|()| table.read_at(0, &mut seen[1..]))?;
            assert_eq!(seen, [value; 2]);
        }
        assert_eq!(input.read()?, [0]);
        assert!(matches!((input.write(), output.read()), (Err(Error::HeldByGraph), Err(Error::HeldByGraph))));

        input.write_at(0, &[9])?;
        let stall = stream.stall(LONG)?;
        stream.replay(&graph)?;
        assert!(matches!(table.try_read_at(0, &mut seen[..1]), Err(Error::NotReady)));
        assert!(matches!(output.read_at_timeout(0, &mut seen[..1], MOMENT), Err(Error::Timeout { .. })));
        drop((graph, stall));
        assert_eq!(output.read()?, [9]);
        Ok(())
    });
}

#[test]
fn an_upload_is_captured_with_the_values_that_it_had() {
    on_streams(|device, [stream]| {
        device.pinned_pool().set_total_cap(MIB);
        let mut values = vec![5u8; 9 * MIB];
        let (graph, mut x) = stream.capture(|stream| stream.upload(&values))?;
        for _ in 0..2 {
            values.fill(6);
            stream.upload_into(&values, &mut x)?;
            stream.replay(&graph)?;
            assert_eq!(stream.verify_fill(&x, 5)?.wait()?, None);
        }
        Ok(())
    });
}

#[test]
fn a_sparse_graph_made_in_a_capture_is_whole_before_any_replay() {
    on_streams(|_, [stream]| {
        let (_current, ones) = (stream.make_current(), stream.upload(&[1.0; 50])?);
        let (graph, (sparse, sums)) = stream.capture(|stream| {
            let sparse = stream.random_graph(50, 9000, 1)?;
            sparse.copy_u_sum(&ones, 1).map(|sums| (sparse, sums))
        })?;
        let eager = stream.download(&sparse.copy_u_sum(&ones, 1)?)?;
        stream.replay(&graph)?;
        assert_eq!((eager.iter().sum::<f32>(), stream.download(&sums)?), (9000.0, eager));
        Ok(())
    });
}

#[test]
fn a_part_that_is_joined_during_the_capture_brings_its_work_along() {
    on_streams(|_, [stream, other]| {
        let mut front = filled(&stream, 0)?;
        let mut back = front.split_off(1)?;
        other.sleep(MOMENT).and_then(|()| other.fill(&mut back, 7))?;
        let (graph, copy) = stream.capture(|stream| {
            stream.fill(&mut front, 7)?;
            front.join(back)?;
            stream.alloc_copy(&front)
        })?;
        stream.replay(&graph)?;
        assert_eq!(stream.download(&copy)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn no_replay_lands_inside_an_upload_or_a_download_of_several_chunks() {
    on_streams(|_, [stream, other]| {
        let len = 17 * MIB;
        let mut input = stream.alloc_zeroed::<u8>(len)?;
        let mut output = stream.alloc_zeroed::<u8>(len)?;
        let (graph, ()) = stream.capture(|stream| {
            let copy = |at| stream.copy(&input.view(at..=at)?, &mut output.view_mut(at..=at)?);
            [0, len - 1].into_iter().try_for_each(copy)
        })?;
        let has_ended = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !has_ended.load(Ordering::SeqCst) {
                    other.replay(&graph).and_then(|()| other.synchronize()).unwrap();
                }
            });
            let mut step = |value| {
                stream.upload_into(&vec![value; len], &mut input)?;
                stream.download(&output).map(|seen| seen[0] == seen[len - 1])
            };
            let are_whole = (1..20).map(&mut step).collect::<Result<Vec<_>>>();
            has_ended.store(true, Ordering::SeqCst);
            are_whole.map(|are_whole| assert_eq!(are_whole, [true; 19]))
        })
    });
}

#[test]
fn a_pinned_vector_cannot_grow_out_of_its_graph() {
    on_streams(|device, [stream]| {
        let mut vector = tidegate::PinnedVec::new(&device);
        vector.push(1u32)?;
        let _graph = stream.capture(|stream| stream.alloc_copy(&vector))?;
        assert!(matches!(vector.reserve(MIB), Err(Error::HeldByGraph)));
        Ok(())
    });
}
