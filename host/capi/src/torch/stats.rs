//! PyTorch's `DeviceStats`.

#![forbid(unsafe_code)]

use tidegate::__private::SizeClass;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Stat {
    pub current: i64,
    peak: i64,
    /// The sums of all the increases, and of all the decreases.
    added: i64,
    removed: i64,
}

impl Stat {
    #[inline]
    pub fn change(&mut self, by: i64) {
        self.current += by;
        self.peak = self.peak.max(self.current);
        *if by > 0 { &mut self.added } else { &mut self.removed } += by.abs();
    }

    pub fn reset_peak(&mut self) {
        self.peak = self.current;
    }

    pub fn reset_sums(&mut self) {
        (self.added, self.removed) = (0, 0);
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct BySize {
    pub all: Stat,
    pub small: Stat,
    pub large: Stat,
}

impl BySize {
    #[inline]
    pub fn change(&mut self, class: SizeClass, by: i64) {
        self.all.change(by);
        match class {
            SizeClass::Small => self.small.change(by),
            SizeClass::Large => self.large.change(by),
        }
    }

    /// Changes both classes at once, so that what only moves between them does not show in the total.
    pub fn change_both(&mut self, [small, large]: [i64; 2]) {
        self.all.change(small + large);
        self.small.change(small);
        self.large.change(large);
    }

    pub fn each(&mut self) -> [&mut Stat; 3] {
        [&mut self.all, &mut self.small, &mut self.large]
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CountAndBytes {
    pub count: BySize,
    pub bytes: BySize,
}

impl CountAndBytes {
    #[inline]
    pub fn add(&mut self, class: SizeClass, bytes: usize) {
        self.count.change(class, 1);
        self.bytes.change(class, bytes as i64);
    }

    #[inline]
    pub fn remove(&mut self, class: SizeClass, bytes: usize) {
        self.count.change(class, -1);
        self.bytes.change(class, -(bytes as i64));
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counters {
    pub retries: i64,
    pub ooms: i64,
    pub rejections: i64,
    pub device_waits: i64,
    pub driver_allocations: i64,
    pub driver_frees: i64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Stats {
    /// The blocks that have not been freed.
    pub allocated: CountAndBytes,
    /// Those, and the freed blocks that wait for a recorded stream.
    pub active: CountAndBytes,
    /// The runs of memory that are held.
    pub reserved: CountAndBytes,
    /// What the active blocks asked for.
    pub requested: BySize,
    pub counters: Counters,
}

impl Stats {
    pub fn each(&mut self) -> impl Iterator<Item = &mut Stat> {
        let pairs = [&mut self.allocated, &mut self.active, &mut self.reserved].into_iter();
        let rows = pairs.flat_map(|CountAndBytes { count, bytes }| [count, bytes]).chain([&mut self.requested]);
        rows.flat_map(BySize::each)
    }
}
