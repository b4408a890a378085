//! Graphs, streams, scratch and refusals.

use std::fmt::Debug;

use tidegate::{Buffer, Result, Stream};
use tidegate_ops::Direction::{Ascending, Descending};
use tidegate_ops::{ArrayOp, Keep, Ops, Reduction, Scan, Scratch};

use super::numbers::{Array, assert_holds};
use crate::setting::{Setting, in_each_form, in_one_form};

const LEN: usize = 20_000;

/// Each operation feeds the next.
struct Chain {
    items: Buffer<u32>,
    sums: Buffer<u32>,
    kept: Buffer<u32>,
    best: Buffer<u32>,
    total: Buffer<u32>,
    indices: Buffer<u64>,
    count: Buffer<u64>,
}

impl Chain {
    fn new(stream: &Stream) -> Result<Self> {
        let [items, sums, kept, best, total] = [LEN, LEN, LEN, 5, 1].map(|len| stream.alloc_zeroed(len).unwrap());
        Ok(Self { items, sums, kept, best, total, indices: stream.alloc(5)?, count: stream.alloc(1)? })
    }

    fn queue(&mut self, ops: &Ops, mut run: impl FnMut(ArrayOp<'_>) -> Result<()>) -> Result<()> {
        run(ops.sort(Ascending, &mut self.items)?)?;
        run(ops.scan(Scan::Inclusive, Reduction::Sum, &self.items, &mut self.sums)?)?;
        run(ops.select(Keep::within(1 << 31..), &self.sums, &mut self.kept, &mut self.count)?)?;
        run(ops.top_k(Descending, &self.sums, &mut self.best, &mut self.indices)?)?;
        run(ops.reduce(Reduction::Sum, &self.best, &mut self.total)?)
    }

    /// Gives it new items, has `run` run it, and checks the results.
    fn check(&mut self, stream: &Stream, seed: u64, run: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut items = Array { len: LEN, distinct: LEN, seed }.items::<u32>();
        stream.copy(&stream.upload(&items)?, &mut self.items)?;
        run(self)?;
        items.sort_unstable();
        (1..LEN).for_each(|i| items[i] = items[i].wrapping_add(items[i - 1]));
        assert_holds(stream, &self.count, [items.iter().filter(|&&sum| sum >= 1 << 31).count() as u64])?;
        items.sort_unstable();
        assert_holds(stream, &self.total, [items[LEN - 5..].iter().copied().fold(0, u32::wrapping_add)])
    }
}

#[test]
fn a_graph_replays_them_on_new_items_with_a_scratch_or_without() {
    in_each_form(|Setting { ops, stream, .. }| {
        let (mut chain, mut bytes) = (Chain::new(stream)?, 0);
        chain.queue(ops, |op| {
            bytes = bytes.max(op.scratch_bytes());
            Ok(())
        })?;
        let mut scratch = Scratch::new(stream, stream.alloc(bytes)?)?;
        let (own, ()) = stream.capture(|stream| chain.queue(ops, |op| op.run(stream)))?;
        let (given, ()) = stream.capture(|stream| chain.queue(ops, |op| op.with_scratch(&mut scratch).run(stream)))?;
        for (seed, graph) in (0..).zip([&own, &given, &own, &given]) {
            chain.check(stream, seed, |_| stream.replay(graph))?;
        }
        Ok(())
    });
}

#[test]
fn streams_that_take_turns_are_ordered_and_can_share_a_scratch() {
    in_one_form(|Setting { ops, stream, .. }| {
        let (streams, mut scratch) =
            ([stream.device().stream()?, stream.device().stream()?], Scratch::new(stream, stream.alloc(1 << 20)?)?);
        let mut turns = streams.iter().cycle();
        Chain::new(stream)?
            .check(stream, 9, |chain| chain.queue(ops, |op| op.with_scratch(&mut scratch).run(turns.next().unwrap())))
    });
}

#[track_caller]
fn assert_refused(outcome: Result<impl Debug>, words: &str) {
    let message = outcome.expect_err("it should be refused").to_string();
    assert!(message.contains(words), "`{words}` is not in: {message}");
}

#[test]
fn bad_arguments_are_refused_by_name_and_change_nothing() {
    in_one_form(|Setting { ops, stream, .. }| {
        let (x, mut three, mut two) =
            (stream.upload(&[3.0, 1.0, 2.0])?, stream.upload(&[3.0, 1.0, 2.0])?, stream.alloc::<f32>(2)?);
        let (mut count, mut indices, flags) = (stream.alloc(1)?, stream.alloc(3)?, stream.upload(&[1u8])?);
        assert_refused(ops.reduce(Reduction::Sum, &x, &mut two), "`out` has 2 elements, and must have 1");
        assert_refused(
            ops.scan(Scan::Inclusive, Reduction::Max, &x, &mut two),
            "`out` has 2 elements, and must have 3",
        );
        assert_refused(
            ops.scan_segments(Scan::Inclusive, Reduction::Sum, &stream.upload(&[0])?, &x, &mut three),
            "`segments` has 1",
        );
        assert_refused(
            ops.select(Keep::within(..), &x, &mut two, &mut count),
            "`kept` has 2 elements, and needs room for all 3",
        );
        assert_refused(ops.partition(Keep::within(..), &x, &mut three, &mut two, &mut count), "`rest` has 2");
        assert_refused(ops.select(Keep::within(..), &x, &mut three, &mut indices), "`count` has 3");
        assert_refused(ops.select(Keep::Flagged(flags.view(..)?), &x, &mut three, &mut count), "`flags` has 1");
        for width in [0.0, -0.0, -1.0] {
            assert_refused(ops.histogram(0.0, width, &x, &mut count), "width above zero");
        }
        assert_refused(ops.histogram(f32::NAN, 1.0, &x, &mut count), "must be finite");
        assert_refused(ops.sort_pairs(Ascending, &mut three, &mut two), "`values` has 2");
        assert_refused(ops.sort_rows(Ascending, 2, &mut three), "do not make 2 equal rows");
        assert_refused(ops.sort_rows(Ascending, 0, &mut three), "do not make 0 equal rows");
        assert_refused(ops.top_k(Ascending, &x.view(1..)?, &mut three, &mut indices), "the first 3 of only 2");
        assert_refused(ops.top_k(Ascending, &x, &mut two, &mut indices), "`indices` has 3");

        let mut scratch = Scratch::new(stream, stream.alloc(16)?)?;
        assert_refused(ops.sort(Ascending, &mut three)?.with_scratch(&mut scratch).run(stream), "bytes of scratch");
        assert_holds(stream, &three, [3.0, 1.0, 2.0])
    });
}

#[test]
fn no_items_need_no_special_case() {
    in_one_form(|Setting { ops, stream, .. }| {
        let (none, mut out, mut one) = (stream.alloc::<i16>(0)?, stream.alloc(0)?, stream.alloc(1)?);
        let (mut count, mut indices) = (stream.alloc(1)?, stream.alloc(0)?);
        ops.reduce(Reduction::Max, &none, &mut one)?.run(stream)?;
        assert_holds(stream, &one, [i16::MIN])?;
        ops.select(Keep::within(..), &none, &mut out, &mut count)?.run(stream)?;
        assert_holds(stream, &count, [0])?;
        ops.scan(Scan::Exclusive, Reduction::Sum, &none, &mut out)?.run(stream)?;
        ops.histogram(0, 1, &one, &mut indices)?.run(stream)?;
        for rows in [0, 1, 7] {
            ops.sort_pairs_rows(Ascending, rows, &mut out, &mut indices)?.run(stream)?;
            ops.top_k_rows(Ascending, rows, &none, &mut out, &mut indices)?.run(stream)?;
        }
        stream.synchronize()
    });
}
