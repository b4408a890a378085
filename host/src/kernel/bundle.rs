//! The PTX that `tidegate-build` makes: a module for each architecture, of which a card gets the best.

use std::fmt;

use crate::driver::DeviceInfo;
use crate::error::{Error, Result};

/// A kernel crate's PTX, for [`Device::load_kernels`](crate::Device::load_kernels). It comes from [`include_kernels!`](crate::include_kernels).
///
/// [`Module::get`](crate::Module::get) has an example.
#[derive(Clone, Copy)]
pub struct Kernels(&'static str);

/// The [`Kernels`] that this package's build script compiled with `tidegate-build`. If that gave them a name, pass it.
#[macro_export]
macro_rules! include_kernels {
    () => {
        $crate::include_kernels!("kernels")
    };
    ($name:literal) => {{
        let ptx = ::core::include_str!(::core::concat!(
            ::core::env!("OUT_DIR", "this package needs a build script that calls `tidegate_build::compile`"),
            "/",
            $name,
            ".ptx"
        ));
        // SAFETY: the package's own build script wrote it.
        unsafe { $crate::Kernels::from_ptx(ptx) }
    }};
}

impl Kernels {
    /// No PTX, for a program that has no build script. The simulated device needs none.
    pub const SIMULATED_ONLY: Self = Self("");

    /// The text of a file that `tidegate-build` wrote.
    ///
    /// # Safety
    /// Its code must not have been edited, since its kernels are bound and launched with no `unsafe`.
    pub const unsafe fn from_ptx(ptx: &'static str) -> Self {
        Self(ptx)
    }

    /// That text, which has one module after another.
    pub const fn ptx(self) -> &'static str {
        self.0
    }

    /// The module that suits a device. The simulated device takes the first, or none.
    pub(super) fn module_for(self, device: &DeviceInfo) -> Result<&'static str> {
        let Some(card) = device.compute_capability else { return Ok(self.modules().next().map_or("", |(_, ptx)| ptx)) };
        let refusal = |reason| Error::unavailable(format!("the kernel crate on {}", device.name), reason);
        self.best_for(card, device.newest_ptx).map_err(refusal)
    }

    fn modules(self) -> impl Iterator<Item = (Target, &'static str)> + Clone {
        let mut starts = self.0.match_indices("\n.version ").map(|(start, _)| start).peekable();
        let modules =
            std::iter::from_fn(move || Some(&self.0[starts.next()?..*starts.peek().unwrap_or(&self.0.len())]));
        modules.filter_map(|ptx| Some((Target::of(ptx)?, ptx)))
    }

    /// The newest module that a card of this compute capability runs and that its driver compiles, or else what they lack.
    fn best_for(self, card @ (major, minor): (u32, u32), newest_ptx: (u32, u32)) -> Result<&'static str, String> {
        let suitable = self.modules().filter(|(target, _)| target.runs_on(card));
        let best = suitable.clone().filter(|(target, _)| target.ptx <= newest_ptx).max_by_key(|&(target, _)| target);
        best.map(|(_, ptx)| ptx).ok_or_else(|| {
            if let Some(((major, minor), (has_major, has_minor))) = suitable.map(|(target, _)| target.ptx).min().zip(Some(newest_ptx)) {
                return format!(
                    "it needs PTX {major}.{minor}, and the driver compiles up to {has_major}.{has_minor}; update the driver, or add an \
                     older architecture to the build script"
                );
            }
            let built: Vec<_> = self.modules().map(|(target, _)| target.to_string()).collect();
            if built.is_empty() {
                return "it has no PTX; compile the kernels with `tidegate-build`, in a package that depends on \
                        `tidegate` with its `cuda` feature"
                    .into();
            }
            format!(
                "it was built for {}, and the card has compute capability {major}.{minor}; add \
                 `NvvmArch::Compute{major}{minor}` to the build script's architectures",
                built.join(" and ")
            )
        })
    }
}

impl fmt::Debug for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.modules().map(|(target, _)| target.to_string())).finish()
    }
}

/// What a module was built for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    capability: (u32, u32),
    cards: Cards,
    /// The version of PTX.
    ptx: (u32, u32),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cards {
    AndAllLater,
    AndItsFamily,
    Only,
}

impl Target {
    fn of(ptx: &str) -> Option<Self> {
        let name = ptx.split_once("\n.target sm_")?.1.split(|letter: char| !letter.is_alphanumeric()).next()?;
        let (number, cards) = match name.split_at_checked(name.len().checked_sub(1)?)? {
            (number, "a") => (number, Cards::Only),
            (number, "f") => (number, Cards::AndItsFamily),
            _ => (name, Cards::AndAllLater),
        };
        let number: u32 = number.parse().ok()?;
        Some(Self { capability: (number / 10, number % 10), cards, ptx: tidegate_ptx::version(ptx)? })
    }

    fn runs_on(self, card: (u32, u32)) -> bool {
        // 10.1 is the earlier name of 11.0, and so is of that family.
        let [own, renamed] =
            [self.capability, card].map(|capability| if capability == (10, 1) { (11, 0) } else { capability });
        match self.cards {
            Cards::AndAllLater => card >= self.capability,
            Cards::AndItsFamily => renamed >= own && renamed.0 == own.0,
            Cards::Only => renamed == own,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { capability: (major, minor), cards, .. } = self;
        write!(f, "sm_{major}{minor}{}", ["", "f", "a"][*cards as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_gets_the_newest_module_that_it_runs_or_is_told_what_it_lacks() {
        let module = |target| format!("//\n.version 8.0\n.target sm_{target}, debug\n.entry only_{target}() {{}}\n");
        let kernels = Kernels(["90a", "80", "100f", "90", "101f"].map(module).concat().leak());
        for (card, best) in
            [((8, 6), "80"), ((9, 0), "90a"), ((10, 3), "100f"), ((10, 1), "101f"), ((11, 0), "101f"), ((12, 0), "90")]
        {
            let ptx = kernels.best_for(card, (9, 0)).unwrap();
            assert!(ptx.contains(&format!("only_{best}(")) && ptx.matches(".entry").count() == 1, "{card:?}: {ptx}");
        }
        let refusal = kernels.best_for((7, 5), (9, 0)).unwrap_err();
        assert!(refusal.contains("sm_90a and sm_80") && refusal.contains("Compute75"), "{refusal}");
        assert!(Kernels::SIMULATED_ONLY.best_for((9, 0), (9, 0)).unwrap_err().contains("no PTX"));
    }

    #[test]
    fn a_module_is_passed_over_if_the_driver_cannot_compile_its_ptx() {
        let kernels = Kernels("\n.version 7.1\n.target sm_75\n\n.version 8.8\n.target sm_90\n");
        assert!(kernels.best_for((9, 0), (8, 8)).unwrap().contains("sm_90"));
        assert!(kernels.best_for((9, 0), (8, 7)).unwrap().contains("sm_75"));
        let refusal = kernels.best_for((9, 0), (7, 0)).unwrap_err();
        assert!(refusal.contains("needs PTX 7.1, and the driver compiles up to 7.0"), "{refusal}");
    }
}
