//! Barriers and warp operations: where threads meet, and what is reported when some never come.

use std::panic::Location;

use super::launch::{Run, Site};
use super::position::{Shape, Thread};
use super::report::{KernelBug, KernelReport, SourceLine, ThreadAction};
use super::shared::POISON;
use super::tensor_cores::Matrices;
use crate::float::Half;
use crate::operations::Shuffle;

pub struct Meetings {
    guests: Vec<Guest>,
    /// How many threads are at the barrier, how many of them gave a true predicate, and the first to come.
    at_barrier: (usize, u32, Thread),
    /// For each warp, the operations that some lanes have begun, each with those lanes.
    begun: Vec<Vec<(Meeting, u32)>>,
    /// For each warp, up to the last that has multiplied any.
    matrices: Vec<Matrices>,
}

/// One thread.
#[derive(Clone, Copy, Default)]
struct Guest {
    waits: Option<(Wait, Site)>,
    /// What it brought to a warp operation.
    value: u64,
    /// Before a shuffle, the lane that it reads. After any wait, its result.
    result: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Barrier,
    Warp(Meeting),
    ActiveLanes,
}

/// Lanes meet if they make the same operation with the same mask, even at different lines. Only an `mma` forbids that.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Meeting {
    operation: Operation,
    mask: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Sync,
    Ballot,
    Match,
    Shuffle(Shuffle),
    Product,
}

const MASK_ADVICE: &str = "let every lane of the mask make the call, those with no work too; or name only the lanes that \
                           do, with a `ballot` before the branch or with `Lanes::present`";
const BARRIER_ADVICE: &str =
    "move the barrier out of the branch or the uneven loop, and let no thread return before it";

impl Meetings {
    pub fn new(shape: Shape) -> Self {
        let threads = shape.block_threads();
        let (guests, begun) = (vec![Guest::default(); threads], vec![Vec::new(); threads.div_ceil(32)]);
        Self { guests, at_barrier: Default::default(), begun, matrices: Vec::new() }
    }

    /// The lanes that exist in the warp of `thread`.
    fn present(&self, thread: Thread) -> u32 {
        u32::MAX >> 32usize.saturating_sub(self.guests.len() - thread.warp() * 32)
    }
}

#[inline(always)]
#[track_caller]
pub fn barrier() {
    counting_barrier(false);
}

#[inline(always)]
#[track_caller]
pub fn counting_barrier(predicate: bool) -> u32 {
    let site = Location::caller();
    wait(|run| run.arrive_at_barrier(predicate, site))
}

#[inline(always)]
#[track_caller]
pub fn sync_warp(mask: u32) {
    meet(Operation::Sync, mask, 0, 0);
}

#[inline(always)]
#[track_caller]
pub fn ballot(mask: u32, predicate: bool) -> u32 {
    meet(Operation::Ballot, mask, predicate.into(), 0)
}

#[inline(always)]
#[track_caller]
pub fn match_any(mask: u32, key: u64) -> u32 {
    meet(Operation::Match, mask, key, 0)
}

#[inline(always)]
#[track_caller]
pub fn shuffle(shuffle: Shuffle, mask: u32, value: u32, operand: u32, width: u32) -> u32 {
    let lane = super::position::lane();
    meet(Operation::Shuffle(shuffle), mask, value.into(), shuffle.source(lane, operand, width).unwrap_or(lane))
}

#[inline(always)]
#[track_caller]
pub fn mma<T: Half>(a: [T; 8], b: [T; 4], c: [f32; 4]) -> [f32; 4] {
    Run::with((), |run| {
        let (me, matrices) = (run.thread.get(), &mut run.block().meetings.borrow_mut().matrices);
        if matrices.len() <= me.warp() {
            matrices.resize_with(me.warp() + 1, Matrices::default);
        }
        matrices[me.warp()].bring(me.lane(), a, b);
    });
    // It reads every lane, so it must have the last.
    meet(Operation::Product, u32::MAX, 0, 31);
    Run::with(c, |run| {
        let me = run.thread.get();
        run.block().meetings.borrow().matrices[me.warp()].take(me.lane(), c)
    })
}

#[track_caller]
pub fn active_lanes() -> u32 {
    let site = Location::caller();
    wait(|run| {
        run.step(site);
        run.block().meetings.borrow_mut().guests[run.thread.get().index()].waits = Some((Wait::ActiveLanes, site));
    })
}

#[inline(always)]
#[track_caller]
fn meet(operation: Operation, mask: u32, value: u64, source: u32) -> u32 {
    let (meeting, site) = (Meeting { operation, mask }, Location::caller());
    wait(|run| run.arrive(meeting, value, source, site))
}

/// Says what the calling thread waits for, and returns its result when that has come.
///
/// It is inlined into the kernel, because the processor mispredicts every return from a call that changed stacks.
#[inline(always)]
#[track_caller]
fn wait(arrive: impl FnOnce(&Run<'_>)) -> u32 {
    Run::with(
        0,
        #[inline(always)]
        |run| {
            arrive(run);
            run.give_way();
            run.block().meetings.borrow().guests[run.thread.get().index()].result
        },
    )
}

fn is_same(one: Site, other: Site) -> bool {
    std::ptr::eq(one, other) || one == other
}

impl Run<'_> {
    fn arrive_at_barrier(&self, predicate: bool, site: Site) {
        self.step(site);
        let (me, mut meetings) = (self.thread.get(), self.block().meetings.borrow_mut());
        meetings.guests[me.index()].waits = Some((Wait::Barrier, site));
        let (arrived, count, first) = meetings.at_barrier;
        let (arrived, count, first) =
            (arrived + 1, count + u32::from(predicate), if arrived == 0 { me } else { first });
        meetings.at_barrier = (arrived, count, first);
        if meetings.guests[first.index()].waits.is_some_and(|(_, theirs)| !is_same(theirs, site)) {
            let report = self.report(KernelBug::DivergentBarrier, "one block waits at two barriers", BARRIER_ADVICE);
            self.stop(self.name(&meetings, report, [first, me]));
        }
        if arrived == meetings.guests.len() {
            meetings.at_barrier = Default::default();
            meetings.guests.fill(Guest { result: count, ..Guest::default() });
            self.checker.borrow_mut().barrier();
            self.wake(self.everyone());
        }
    }

    fn arrive(&self, meeting: Meeting, value: u64, source: u32, site: Site) {
        let guest = Guest { waits: Some((Wait::Warp(meeting), site)), value, result: source };
        self.step(site);
        let (me, mut meetings) = (self.thread.get(), self.block().meetings.borrow_mut());
        // A GPU passes over lanes that do not exist, as long as none of them is read.
        let (expected, my_bit) = (meeting.mask & meetings.present(me), 1 << me.lane());
        meetings.guests[me.index()] = guest;
        if meeting.mask & my_bit == 0 {
            self.stop_for_mask(&meetings, me, format!("leaves out lane {}, which makes the call", me.lane()));
        }
        let reads_a_lane = matches!(meeting.operation, Operation::Shuffle(_) | Operation::Product);
        if reads_a_lane && (meeting.mask & !expected) >> guest.result & 1 == 1 {
            self.stop_for_mask(
                &meetings,
                me,
                format!("names lane {}, which this warp lacks, and it is read", guest.result),
            );
        }

        let begun = &mut meetings.begun[me.warp()];
        let place = begun.iter().position(|(other, _)| *other == meeting).unwrap_or_else(|| {
            begun.push((meeting, 0));
            begun.len() - 1
        });
        let earlier = me.lanes(begun[place].1).next();
        if let Some(earlier) = earlier.filter(|_| meeting.operation == Operation::Product)
            && meetings.guests[earlier.index()].waits.is_some_and(|(_, theirs)| !is_same(theirs, site))
        {
            let advice = "make one call outside the branch, and let the branch pick only its operands";
            let report = self.report(KernelBug::DivergentWarp, "one warp makes an `mma` at two places", advice);
            self.stop(self.name(&meetings, report, [earlier, me]));
        }
        let begun = &mut meetings.begun[me.warp()];
        begun[place].1 |= my_bit;
        if begun[place].1 == expected {
            begun.swap_remove(place);
            let absent = |lane: usize, guest: Guest| self.read_absent_lane(me.beside(lane as u32), guest);
            conclude(meeting.operation, expected, &mut meetings.guests[me.warp() * 32..], absent);
            match meeting.operation {
                Operation::Sync => self.checker.borrow_mut().sync(me.lanes(expected)),
                Operation::Product => meetings.matrices[me.warp()].multiply(),
                _ => {}
            }
            self.wake(me.lanes(expected));
        }
    }

    /// The bytes that `thread` gets from a lane outside its shuffle's mask.
    #[cold]
    fn read_absent_lane(&self, thread: Thread, Guest { waits, result: source, .. }: Guest) -> u8 {
        self.launch.absent_lane.map_or(POISON, |value_for| {
            let at = waits.and_then(|(_, site)| SourceLine::of(site));
            value_for(ThreadAction { id: self.identify(thread), action: format!("reads lane {source}"), at })
        })
    }

    /// Answers the threads that have asked which lanes are with them, and returns whether there were any.
    pub fn tell_active_lanes(&self) -> bool {
        let mut meetings = self.block().meetings.borrow_mut();
        let mut has_told = false;
        for thread in self.everyone() {
            let waits @ Some((Wait::ActiveLanes, _)) = meetings.guests[thread.index()].waits else { continue };
            let together =
                thread.lanes(meetings.present(thread)).filter(|lane| meetings.guests[lane.index()].waits == waits);
            let mask = together.fold(0, |mask, lane| mask | 1 << lane.lane());
            thread
                .lanes(mask)
                .for_each(|lane| meetings.guests[lane.index()] = Guest { result: mask, ..Guest::default() });
            self.wake(thread.lanes(mask));
            has_told = true;
        }
        has_told
    }

    /// Every thread has ended or waits. A barrier may wait for a warp that is stuck, so that is looked for first.
    pub fn report_stuck_block(&self) -> Box<KernelReport> {
        let meetings = self.block().meetings.borrow();
        let waits = |thread: Thread| meetings.guests[thread.index()].waits.map(|(wait, _)| wait);
        for thread in self.everyone() {
            if let wait @ Some(Wait::Warp(Meeting { mask, .. })) = waits(thread)
                && let Some(absent) = thread.lanes(mask & meetings.present(thread)).find(|&lane| waits(lane) != wait)
            {
                let problem = format!("the mask {mask:#010x} names lane {}, which never arrives", absent.lane());
                return self.name(&meetings, self.report(KernelBug::WrongMask, problem, MASK_ADVICE), [thread, absent]);
            }
        }
        let ((arrived, _, first), all) = (meetings.at_barrier, meetings.guests.len());
        let problem = format!("only {arrived} of a block's {all} threads reach it");
        let absent = self.everyone().find(|&thread| waits(thread).is_none());
        self.name(
            &meetings,
            self.report(KernelBug::DivergentBarrier, problem, BARRIER_ADVICE),
            absent.into_iter().chain([first]),
        )
    }

    /// Adds to `report` a thread that waits for others, if there is one besides the current.
    pub fn name_a_waiter(&self, report: Box<KernelReport>) -> Box<KernelReport> {
        let meetings = self.block().meetings.borrow();
        self.name(&meetings, report, self.everyone().find(|thread| meetings.guests[thread.index()].waits.is_some()))
    }

    #[cold]
    fn stop_for_mask(&self, meetings: &Meetings, thread: Thread, fault: String) -> ! {
        self.stop(self.name(
            meetings,
            self.report(KernelBug::WrongMask, format!("the mask {fault}"), MASK_ADVICE),
            [thread],
        ))
    }

    /// Adds what each of `threads` is doing, given that it has ended unless it waits.
    fn name(
        &self,
        meetings: &Meetings,
        report: Box<KernelReport>,
        threads: impl IntoIterator<Item = Thread>,
    ) -> Box<KernelReport> {
        threads.into_iter().fold(report, |report, thread| {
            let waits = meetings.guests[thread.index()].waits;
            let action = match waits {
                None => "has returned".into(),
                Some((Wait::Warp(Meeting { operation, mask }), _)) => {
                    format!("waits in {} with the mask {mask:#010x}", operation.name())
                }
                Some(_) => "waits at a barrier".into(),
            };
            report.with(self.identify(thread), action, waits.and_then(|(_, site)| SourceLine::of(site)))
        })
    }
}

/// Gives each of `lanes` its result, and ends its wait.
fn conclude(operation: Operation, lanes: u32, warp: &mut [Guest], absent: impl Fn(usize, Guest) -> u8) {
    let members = Thread(0).lanes(lanes).map(Thread::index);
    let having = |warp: &[Guest], value| {
        members.clone().fold(0, |mask, lane| mask | u32::from(warp[lane].value == value) << lane)
    };
    let ballot = if operation == Operation::Ballot { having(warp, 1) } else { 0 };
    for lane in members.clone() {
        let guest @ Guest { value, result: source, .. } = warp[lane];
        warp[lane].waits = None;
        warp[lane].result = match operation {
            Operation::Sync | Operation::Ballot | Operation::Product => ballot,
            Operation::Match => having(warp, value),
            Operation::Shuffle(_) if lanes >> source & 1 == 1 => warp[source as usize].value as u32,
            Operation::Shuffle(_) => u32::from_ne_bytes([absent(lane, guest); 4]),
        };
    }
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Sync => "a warp's sync",
            Self::Ballot => "a vote",
            Self::Match => "a match",
            Self::Shuffle(_) => "a shuffle",
            Self::Product => "an `mma`",
        }
    }
}
