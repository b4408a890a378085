//! Graphs that share buffers are ordered where they conflict, and nowhere else.

use tidegate::{CapturedGraph, Result, Stream};

use super::{LEN, counter, filled, total_and_counter};
use crate::helpers::{elsewhere, is_held, on_streams};
use crate::support::LONG;

#[test]
fn a_graph_does_not_wait_for_work_on_a_buffer_that_only_another_graph_uses() {
    on_streams(|_, [slow, quick]| {
        let [mut x, mut y] = [filled(&quick, 0)?, filled(&quick, 0)?];
        let (both, ()) = quick.capture(|stream| stream.fill(&mut x, 1).and_then(|()| stream.fill(&mut y, 1)))?;
        let (one, stall) = (counter(&quick, &mut x)?, slow.stall(LONG)?);
        slow.fill(&mut y, 2)?;
        quick.replay(&one)?;
        assert_eq!((quick.download(&x)?, slow.query()?), (vec![1; LEN], false));

        quick.replay(&both)?;
        stall.release();
        assert_eq!(slow.download(&y)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn graphs_on_parts_that_are_cut_and_joined_again_and_again_wait_only_for_those_that_overlap() {
    on_streams(|device, [slow, quick]| {
        let (mut whole, mut halves) = (filled(&quick, 0)?, Vec::<[CapturedGraph; 2]>::new());
        let all = counter(&quick, &mut whole)?;
        for _ in 0..40 {
            let mut back = whole.split_off(LEN / 2)?;
            halves.push([counter(&quick, &mut whole)?, counter(&quick, &mut back)?]);
            whole.join(back)?;
        }
        let stall = slow.stall(LONG)?;
        halves.iter().try_for_each(|[front, back]| slow.replay(front).and_then(|()| quick.replay(back)))?;
        quick.synchronize()?;
        assert!(!slow.query()?);

        quick.replay(&all)?;
        stall.release();
        assert_eq!(device.stream()?.download(&whole)?, [41; LEN]);
        Ok(())
    });
}

#[test]
fn a_dropped_buffer_goes_with_its_own_graphs_and_not_with_those_that_came_later() {
    on_streams(|device, [stream]| {
        let (weights, other) = (filled(&stream, 1)?, filled(&stream, 2)?);
        let read = |stream: &Stream, buffer| stream.alloc_copy(buffer).map(drop);
        let (first, ()) = stream.capture(|stream| read(stream, &weights).and_then(|()| read(stream, &other)))?;
        drop(other);
        let second: Result<_> = stream.capture(|stream| stream.alloc_copy(&weights).map(drop));
        drop(first);
        assert_eq!(device.memory_stats().live_bytes, 4 * LEN + 4096);
        second.map(drop)
    });
}

#[test]
fn a_write_follows_the_replays_of_every_graph_that_reads_on_every_stream() {
    on_streams(|device, [writer]| {
        let streams = [device.stream()?, device.stream()?, device.stream()?];
        let mut input = filled(&writer, 0)?;
        let graphs = (0..30).map(|_| writer.capture(|it| it.alloc_copy(&input))).collect::<Result<Vec<_>>>()?;
        for round in 1..4 {
            writer.fill(&mut input, round as u32)?;
            let stalls = streams.iter().map(|stream| stream.stall(LONG)).collect::<Result<Vec<_>>>()?;
            (0..60).try_for_each(|step| streams[step * round / 7 % 3].replay(&graphs[step % 30].0))?;
            writer.fill(&mut input, 0)?;
            drop(stalls);
            assert!(graphs.iter().all(|(_, copy)| writer.download(copy).unwrap() == [round as u32; LEN]));
        }
        Ok(())
    });
}

#[test]
fn a_replay_follows_a_read_during_which_another_graph_was_captured_on_the_buffer() {
    on_streams(|_, [slow, quick]| {
        let ((total, graph), stall) = (total_and_counter(&quick)?, slow.stall(LONG)?);
        let _reader = slow.borrow_raw(|scope| {
            scope.read(&total)?;
            elsewhere(|| quick.capture(|it| it.alloc_copy(&total)))
        })?;
        quick.replay(&graph)?;
        assert!(is_held(&quick));
        stall.release();
        quick.synchronize()
    });
}
