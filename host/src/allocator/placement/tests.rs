use std::collections::HashMap;

use super::*;
use crate::driver::{Extent, GRANULE};
use crate::id::DeviceAddress;
use crate::timeline::{Breadth, Points, Sweep};
use crate::{Device, Stream};

fn streams<const N: usize>() -> [Stream; N] {
    let device = Device::simulated().unwrap();
    [(); N].map(|()| device.stream().unwrap())
}

fn list(stream: &Stream) -> FreeList {
    FreeList::of_stream(stream.queue().timeline())
}

/// New work, which is unfinished until its stream is synchronized.
fn work_on(stream: &Stream) -> Points {
    stream.queue().tick().into()
}

fn harvest(heap: &mut Heap) {
    Sweep::run(Breadth::ALL, |_| false, |sweep| heap.harvest(sweep));
}

fn units(start: usize, len: usize) -> Extent {
    Extent { start: DeviceAddress::new(1 << 30).byte_add(start * ALIGNMENT), bytes: len * ALIGNMENT }
}

/// A range of `reserved` units whose first `filled` have memory.
fn heap(reserved: usize, filled: usize) -> Heap {
    let mut heap = Heap::default();
    heap.add_range(units(0, reserved));
    heap.fill(units(0, filled));
    heap
}

fn take(heap: &mut Heap, len: usize, stream: &Stream) -> Option<Placed> {
    heap.take(len * ALIGNMENT, list(stream))
}

#[test]
fn placement_agrees_with_a_naive_best_fit() {
    const UNITS: usize = 6000;
    let [a] = &streams();
    for seed in 0..6 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut heap, mut taken, mut live) = (heap(UNITS, UNITS), [false; UNITS], Vec::new());
        // Tiny pieces crowd single bins; larger ones spread over many.
        let largest = [2, 40, 400][seed as usize % 3];
        for step in 0..4000 {
            if live.is_empty() || random.u32(..100) < if step < 2000 { 75 } else { 35 } {
                let len = random.usize(1..=largest);
                let mut next = 0;
                let runs = taken.chunk_by(|a, b| a == b).map(|run| (run[0], run.len(), (next, next += run.len()).0));
                let expected = runs.filter(|&(taken, room, _)| !taken && room >= len).min().map(|(.., start)| start);
                let placed = take(&mut heap, len, a);
                assert_eq!(placed.as_ref().map(|placed| placed.start), expected.map(|start| units(start, 0).start));
                if let (Some(placed), Some(start)) = (placed, expected) {
                    taken[start..start + len].fill(true);
                    live.push((placed.piece, start..start + len));
                }
            } else {
                let (piece, range) = live.swap_remove(random.usize(..live.len()));
                taken[range].fill(false);
                heap.give_back(piece, if random.bool() { work_on(a) } else { Points::default() }, list(a));
            }
        }
    }
}

#[test]
fn a_merged_piece_inherits_the_work_of_its_parts() {
    let (mut heap, [a, b]) = (heap(4, 4), &streams());
    let [low, high] = [(); 2].map(|()| take(&mut heap, 2, a).unwrap().piece);
    heap.give_back(low, work_on(a), list(a));
    heap.give_back(high, work_on(b), list(a));
    let both = Points::from_iter([a.queue().tail(), b.queue().tail()]);
    assert_eq!(take(&mut heap, 3, a).unwrap().pending, both);
    assert_eq!(take(&mut heap, 1, a).unwrap().pending, both);
}

#[test]
fn a_piece_serves_another_stream_only_once_it_is_listed_as_idle() {
    let (mut heap, [a, b]) = (heap(4, 4), &streams());
    let piece = take(&mut heap, 4, a).unwrap().piece;
    heap.give_back(piece, work_on(a), list(a));
    harvest(&mut heap);
    assert!(take(&mut heap, 1, b).is_none());

    a.synchronize().unwrap();
    assert!(take(&mut heap, 1, b).is_none());
    harvest(&mut heap);
    assert!(take(&mut heap, 4, b).is_some());
}

#[test]
fn work_at_the_ends_of_a_large_hole_does_not_hold_up_its_middle() {
    const HOLE: usize = 4 * GRANULE / ALIGNMENT;
    let (mut heap, [a, b]) = (heap(HOLE + 2, HOLE + 2), &streams());
    let [low, middle, high] = [1, HOLE, 1].map(|len| take(&mut heap, len, a).unwrap().piece);
    heap.give_back(middle, work_on(a), list(a));
    a.synchronize().unwrap();
    heap.give_back(low, work_on(a), list(a));
    heap.give_back(high, work_on(a), list(a));
    assert!(take(&mut heap, 1, b).is_none());

    harvest(&mut heap);
    assert_eq!(heap.busy().map(|(extent, _)| extent).collect::<Vec<_>>(), [units(0, 1), units(HOLE + 1, 1)]);
    assert!(take(&mut heap, HOLE, b).unwrap().pending.is_empty());
}

#[test]
fn a_piece_with_no_work_serves_any_stream_at_once() {
    let (mut heap, [a, b]) = (heap(4, 4), &streams());
    let piece = take(&mut heap, 4, a).unwrap().piece;
    heap.give_back(piece, Points::default(), list(a));
    assert!(take(&mut heap, 4, b).is_some());
}

#[test]
fn new_memory_is_not_lost_to_a_neighbouring_stream() {
    let (mut heap, [a, b]) = (heap(8, 4), &streams());
    let piece = take(&mut heap, 4, a).unwrap().piece;
    heap.give_back(piece, work_on(a), list(a));
    heap.fill(units(4, 4));
    assert!(take(&mut heap, 4, b).unwrap().pending.is_empty());
}

#[test]
fn a_window_grows_from_the_free_end_and_spans_streams() {
    let (mut heap, [a, b]) = (heap(100, 6), &streams());
    let [_, first, second] = [(); 3].map(|()| take(&mut heap, 2, a).unwrap().piece);
    heap.give_back(first, work_on(a), FreeList::UNASSIGNED);
    heap.give_back(second, work_on(b), list(b));

    let cautious = heap.find_window(5 * ALIGNMENT, Among::All, |work| !work.covers(a.queue().tail())).unwrap();
    assert_eq!((cautious.extent, cautious.gaps[0]), (units(4, 5), units(6, 3)));

    heap.fill(units(6, 1));
    let window = heap.find_window(5 * ALIGNMENT, Among::Nearest(&Points::default()), |_| true).unwrap();
    assert!(window.gaps.is_empty());
    let placed = heap.take_window(&window);
    let both = Points::from_iter([a.queue().tail(), b.queue().tail()]);
    assert_eq!((placed.start, placed.pending), (units(2, 0).start, both));
}

#[test]
fn a_window_takes_in_free_memory_above_a_gap() {
    let mut heap = heap(10, 10);
    let (piece, _) = heap.idle_from(0).next().unwrap();
    heap.vacate(piece, units(0, 7));
    let window = heap.find_window(4 * ALIGNMENT, Among::Nearest(&Points::default()), |_| true).unwrap();
    assert_eq!((window.extent, window.gaps[0]), (units(6, 4), units(6, 1)));
}

#[test]
fn a_recent_free_is_reused_once_and_only_for_its_size_and_free_list() {
    let (mut random, mut recent, mut kept) = (fastrand::Rng::with_seed(1), RecentFrees::default(), HashMap::new());
    let (streams, mut reused, mut cleared) = (streams::<3>(), 0, 0);
    for piece in 0..20_000 {
        let (bytes, free_list) = (random.usize(1..40) * ALIGNMENT, list(&streams[random.usize(..3)]));
        if recent.is_full() {
            assert!(kept.values().all(|&(bytes, free_list)| recent.reuse(bytes, free_list).is_none()));
            while let Some((piece, free_list)) = recent.evict() {
                assert_eq!(kept.remove(&piece).unwrap().1, free_list);
            }
            assert!(kept.is_empty() && recent.is_empty());
            cleared += 1;
        } else if random.bool() {
            kept.insert(piece, (bytes, free_list));
            recent.keep(piece, bytes, free_list);
        } else if let Some(piece) = recent.reuse(bytes, free_list) {
            assert_eq!(kept.remove(&piece), Some((bytes, free_list)));
            reused += 1;
        }
    }
    assert!(reused > 500 && cleared > 100);
}
