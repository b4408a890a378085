//! Decides who may try for a kind of memory. Requests that wait are served in the order of the [`Waitlist`], and one of them
//! can take a *turn*, which keeps newer requests from taking what it is waiting for.

use std::task::Waker;

use super::waitlist::{Line, Room, Ticket, Waitlist};
use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicUsize, Mutex, MutexGuard, Padded};

const WAITERS: usize = 1;
const TURN: usize = 2;
const STRICT: usize = 4;
const OVERDRAWN: usize = 8;

#[derive(Default)]
pub struct Turnstile {
    /// The reasons why the fast paths are shut. It is seldom written, so that they can afford to read it.
    bars: Padded<AtomicUsize>,
    /// How many attempts that began outside a turn are under way.
    passes: AtomicUsize,
    /// Held for each attempt during a turn.
    attempting: Mutex<()>,
    /// Nothing is locked or woken under it.
    waiting: Mutex<Waiting>,
}

#[derive(Default)]
struct Waiting {
    list: Waitlist,
    /// The latest request that the last turn let through.
    let_through: Ticket,
    /// The latest request that a shared turn is for. It stays while those up to it are being served, or the turns would all
    /// go to a line that never gets shorter.
    last_sharer: Ticket,
    has_sharer_left: bool,
    /// All the bytes that have been granted while any request waited. It wraps.
    granted: usize,
}

/// A request's place on the waitlist. While any lives, the fast paths are shut.
pub struct Place<'a> {
    turnstile: &'a Turnstile,
    ticket: Ticket,
}

/// Whom a turn holds back.
#[derive(Clone, Copy)]
pub struct Terms {
    /// Whether it is for the others who are waiting too. If not, it holds back all who came after its holder.
    pub is_shared: bool,
    /// Whether it also keeps out the requests that cannot wait.
    pub is_strict: bool,
}

/// While it lives, newer requests are held back.
pub struct Turn<'a>(&'a Turnstile);

struct Pass<'a>(&'a Turnstile);

impl Turnstile {
    /// A fast path must ask with its cache's lock held. The holder of a turn takes that lock too, and so sees all that
    /// was let through.
    #[inline(always)]
    pub fn is_shut(&self) -> bool {
        self.bars.0.load(SeqCst) != 0
    }

    pub fn set_overdrawn(&self, is_overdrawn: bool) {
        self.set(OVERDRAWN, is_overdrawn);
    }

    pub fn has_waiters(&self) -> bool {
        self.has(WAITERS)
    }

    /// As [`Waitlist::lets_pass`].
    pub fn lets_pass(&self, bytes: usize, line: Option<Line>, room: Room) -> bool {
        self.waiting.lock().list.lets_pass(bytes, line, room)
    }

    /// Runs `attempt` beside any others, unless there is a turn.
    pub fn pass<R>(&self, attempt: impl FnOnce() -> R) -> Option<R> {
        // Those who wait must not keep the count from reaching zero.
        let pass = (!self.has(TURN)).then(|| {
            self.passes.fetch_add(1, SeqCst);
            Pass(self)
        });
        pass.filter(|_| !self.has(TURN)).map(|_pass| attempt())
    }

    /// For a request that cannot wait for a turn to end: as `pass`, but only a strict turn keeps it out.
    pub fn pass_unless_strict<R>(&self, attempt: impl FnMut() -> R) -> Option<R> {
        self.pass_or_slip_in(|| !self.has(STRICT), attempt)
    }

    /// During a turn, `attempt` runs between those of the holder, if it `may`.
    fn pass_or_slip_in<R>(&self, may: impl FnOnce() -> bool, mut attempt: impl FnMut() -> R) -> Option<R> {
        self.pass(&mut attempt).or_else(|| may().then(|| self.attempting.lock()).map(|_attempting| attempt()))
    }

    pub fn note_granted(&self, bytes: usize) {
        if self.has_waiters() {
            let granted = &mut self.waiting.lock().granted;
            *granted = granted.wrapping_add(bytes);
        }
    }

    /// A count that rises with each `note_granted`, and wraps.
    pub fn granted(&self) -> usize {
        self.waiting.lock().granted
    }

    /// `waker` is woken when the request comes to the front of its line, and when it is owed memory.
    pub fn join(&self, bytes: usize, line: Option<Line>, waker: Waker) -> Place<'_> {
        let mut waiting = self.waiting.lock();
        self.set(WAITERS, true);
        Place { turnstile: self, ticket: waiting.list.join(bytes, line, waker) }
    }

    fn has(&self, bar: usize) -> bool {
        self.bars.0.load(SeqCst) & bar != 0
    }

    fn set(&self, bar: usize, is_on: bool) {
        match (self.has(bar), is_on) {
            (false, true) => _ = self.bars.0.fetch_or(bar, SeqCst),
            (true, false) => _ = self.bars.0.fetch_and(!bar, SeqCst),
            _ => {}
        }
    }
}

impl<'a> Place<'a> {
    pub fn is_first_in_line(&self) -> bool {
        self.waiting().list.is_first(self.ticket)
    }

    pub fn is_oldest(&self) -> bool {
        self.waiting().list.oldest() == Some(self.ticket)
    }

    /// As [`Waitlist::is_urgent`].
    pub fn is_urgent(&self) -> bool {
        self.waiting().list.is_urgent(self.ticket)
    }

    /// As [`Waitlist::is_behind_unlucky`].
    pub fn is_behind_unlucky(&self) -> bool {
        self.waiting().list.is_behind_unlucky(self.ticket)
    }

    /// Whether `room` is owed to an older request.
    pub fn must_defer(&self, room: Room) -> bool {
        self.wake_owed(self.waiting(), room).is_some_and(|owed| owed < self.ticket)
    }

    /// Notes that it could not be served with `room`, which may then be owed to the next.
    pub fn note_failure(&self, room: Room) {
        let mut waiting = self.waiting();
        waiting.list.note_failure(self.ticket, room);
        self.wake_owed(waiting, room);
    }

    /// As [`Turnstile::pass`], but a turn keeps out only the requests that its terms say.
    pub fn pass<R>(&self, attempt: impl FnMut() -> R) -> Option<R> {
        self.turnstile.pass_or_slip_in(|| self.ticket <= self.waiting().let_through, attempt)
    }

    /// Takes a turn, unless another has one.
    pub fn turn(&self, Terms { is_shared, is_strict }: Terms) -> Option<Turn<'a>> {
        let (turnstile, mut waiting) = (self.turnstile, self.waiting());
        (!turnstile.has(TURN)).then(|| {
            if is_shared && !std::mem::take(&mut waiting.has_sharer_left) {
                waiting.last_sharer = waiting.list.latest();
            }
            waiting.let_through = if is_shared { waiting.last_sharer.max(self.ticket) } else { self.ticket };
            turnstile.bars.0.fetch_or(if is_strict { TURN | STRICT } else { TURN }, SeqCst);
            Turn(turnstile)
        })
    }

    /// Wakes the request that `room` is owed to, if that is another, and returns it.
    fn wake_owed(&self, waiting: MutexGuard<'_, Waiting>, room: Room) -> Option<Ticket> {
        let owed = waiting.list.owed(room).filter(|&owed| owed != self.ticket)?;
        let waker = waiting.list.waker(owed);
        drop(waiting);
        waker.wake();
        Some(owed)
    }

    fn waiting(&self) -> MutexGuard<'a, Waiting> {
        self.turnstile.waiting.lock()
    }
}

impl Turn<'_> {
    /// Runs `attempt` with no other under way, if the earlier passes have all ended.
    pub fn alone<R>(&self, attempt: impl FnOnce() -> R) -> Option<R> {
        let _attempting = self.0.attempting.lock();
        (self.0.passes.load(SeqCst) == 0).then(attempt)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut waiting = self.waiting();
        let wakers = waiting.list.leave(self.ticket);
        waiting.has_sharer_left |= self.ticket <= waiting.last_sharer;
        self.turnstile.set(WAITERS, !waiting.list.is_empty());
        drop(waiting);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.passes.fetch_sub(1, SeqCst);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.bars.0.fetch_and(!(TURN | STRICT), SeqCst);
    }
}
