//! Lets one request have a kind of memory to itself for a while, so that no other takes what it is waiting for.

use crate::primitives::Ordering::SeqCst;
use crate::primitives::{AtomicUsize, Mutex, Padded};

const TURN: usize = 1;
const STRICT: usize = 2;
const OVERDRAWN: usize = 4;

#[derive(Default)]
pub struct Turnstile {
    /// The reasons why the fast paths are shut. It is seldom written, so that they can afford to read it.
    bars: Padded<AtomicUsize>,
    passes: AtomicUsize,
    /// Held for each attempt during a turn.
    attempting: Mutex<()>,
}

/// While it lives, its holder may try for memory beside others.
pub struct Permit<'a>(&'a Turnstile);

/// While it lives, no new pass is given and the fast paths are shut.
pub struct Turn<'a>(&'a Turnstile);

impl Turnstile {
    /// A fast path must ask with its cache's lock held. The holder of a turn takes that lock too, and so sees all that
    /// was let through.
    #[inline(always)]
    pub fn is_shut(&self) -> bool {
        self.bars.0.load(SeqCst) != 0
    }

    pub fn set_overdrawn(&self, is_overdrawn: bool) {
        match (self.bars.0.load(SeqCst) & OVERDRAWN != 0, is_overdrawn) {
            (false, true) => _ = self.bars.0.fetch_or(OVERDRAWN, SeqCst),
            (true, false) => _ = self.bars.0.fetch_and(!OVERDRAWN, SeqCst),
            _ => {}
        }
    }

    pub fn pass(&self) -> Option<Permit<'_>> {
        let is_clear = || self.bars.0.load(SeqCst) & TURN == 0;
        // Those who wait must not keep the count from reaching zero.
        let pass = is_clear().then(|| {
            self.passes.fetch_add(1, SeqCst);
            Permit(self)
        });
        pass.filter(|_| is_clear())
    }

    /// For a request that cannot wait for a turn to end: runs `attempt` between those of its holder, unless it is strict.
    pub fn slip_in<R>(&self, attempt: impl FnOnce() -> R) -> Option<R> {
        let _attempting = self.attempting.lock();
        (self.bars.0.load(SeqCst) & STRICT == 0).then(attempt)
    }

    pub fn turn(&self, is_strict: bool) -> Option<Turn<'_>> {
        let turn = (self.bars.0.fetch_or(TURN, SeqCst) & TURN == 0).then(|| Turn(self))?;
        if is_strict {
            self.bars.0.fetch_or(STRICT, SeqCst);
        }
        Some(turn)
    }
}

impl Turn<'_> {
    /// Runs `attempt` with no other under way, if the earlier passes have all ended.
    pub fn alone<R>(&self, attempt: impl FnOnce() -> R) -> Option<R> {
        let _attempting = self.0.attempting.lock();
        (self.0.passes.load(SeqCst) == 0).then(attempt)
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.passes.fetch_sub(1, SeqCst);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.bars.0.fetch_and(!(TURN | STRICT), SeqCst);
    }
}
