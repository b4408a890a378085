//! Lets one request have a kind of memory to itself for a while, so that no other takes what it is waiting for.

use crate::primitives::AtomicUsize;
use crate::primitives::Ordering::SeqCst;
use crate::primitives::Padded;

const TURN: usize = 1;
const OVERDRAWN: usize = 2;

#[derive(Default)]
pub struct Turnstile {
    /// The reasons why the fast paths are shut. It is seldom written, so that they can afford to read it.
    bars: Padded<AtomicUsize>,
    passes: AtomicUsize,
}

/// While it lives, its holder may try for memory beside others.
pub struct Pass<'a>(&'a Turnstile);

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

    pub fn pass(&self) -> Option<Pass<'_>> {
        let is_clear = || self.bars.0.load(SeqCst) & TURN == 0;
        // Those who wait must not keep the count from reaching zero.
        let pass = is_clear().then(|| {
            self.passes.fetch_add(1, SeqCst);
            Pass(self)
        });
        pass.filter(|_| is_clear())
    }

    pub fn turn(&self) -> Option<Turn<'_>> {
        (self.bars.0.fetch_or(TURN, SeqCst) & TURN == 0).then(|| Turn(self))
    }
}

impl Turn<'_> {
    /// Whether the earlier passes have all ended.
    pub fn is_alone(&self) -> bool {
        self.0.passes.load(SeqCst) == 0
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.passes.fetch_sub(1, SeqCst);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.bars.0.fetch_and(!TURN, SeqCst);
    }
}
