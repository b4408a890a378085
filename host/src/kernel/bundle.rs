//! The PTX that `tidegate-build` makes: a module for each architecture, of which a card gets the best.

use std::fmt;

use crate::driver::DeviceInfo;
use crate::error::{Error, Result};

/// A kernel crate's PTX, for [`Device::load_kernels`](crate::Device::load_kernels). It comes from [`include_kernels!`](crate::include_kernels).
///
/// [`Module::get`](crate::Module::get) has an example.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Kernels {
    ptx: &'static str,
    /// For each module in turn, the length of its machine code as 8 bytes, and then that. Either may be left out.
    machine_code: &'static [u8],
    /// The latest compute capability that a device is taken to have.
    limit: (u32, u32),
}

/// The module that suits a device.
pub(super) struct Chosen {
    /// The simulated device may have none.
    pub ptx: &'static str,
    /// The same module, if it was assembled for the card's generation.
    pub machine_code: Option<&'static [u8]>,
    pub capability: (u32, u32),
    pub has_wgmma: bool,
}

const HOPPER: (u32, u32) = (9, 0);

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
        let machine_code = ::core::include_bytes!(::core::concat!(::core::env!("OUT_DIR"), "/", $name, ".cubins"));
        // SAFETY: the package's own build script wrote both.
        unsafe { $crate::Kernels::from_ptx(ptx).with_machine_code(machine_code) }
    }};
}

impl Kernels {
    /// No PTX, for a program that has no build script. The simulated device needs none.
    pub const SIMULATED_ONLY: Self = Self { ptx: "", machine_code: &[], limit: (u32::MAX, 0) };

    /// The text of a file that `tidegate-build` wrote.
    ///
    /// # Safety
    /// Its code must not have been edited, since its kernels are bound and launched with no `unsafe`.
    pub const unsafe fn from_ptx(ptx: &'static str) -> Self {
        Self { ptx, ..Self::SIMULATED_ONLY }
    }

    /// # Safety
    /// `tidegate-build` must have written it beside that very text.
    #[doc(hidden)]
    pub const unsafe fn with_machine_code(self, machine_code: &'static [u8]) -> Self {
        Self { machine_code, ..self }
    }

    /// The same kernels, loaded as on a card of this compute capability at most. So a recent card can test the code for an older one. The
    /// simulated device runs [tiles](tidegate_device::pipeline) in the form that such a card would.
    #[must_use]
    pub const fn up_to(self, major: u32, minor: u32) -> Self {
        Self { limit: (major, minor), ..self }
    }

    /// That text, which has one module after another.
    pub const fn ptx(self) -> &'static str {
        self.ptx
    }

    /// The simulated device takes the first module, only for its notes, and acts as Hopper.
    pub(super) fn module_for(self, device: &DeviceInfo) -> Result<Chosen> {
        let Some(card) = device.compute_capability else {
            let (ptx, capability) = (self.modules().next().map_or("", |(_, ptx)| ptx), HOPPER.min(self.limit));
            return Ok(Chosen { ptx, machine_code: None, capability, has_wgmma: capability == HOPPER });
        };
        let refusal = |reason| Error::unavailable(format!("the kernel crate on {}", device.name), reason);
        let (nth, Target { capability, cards, .. }, ptx) = self.best_for(card, device.newest_ptx).map_err(refusal)?;
        let machine_code = self.machine_codes().nth(nth).filter(|code| !code.is_empty() && capability.0 == card.0);
        Ok(Chosen { ptx, machine_code, capability, has_wgmma: capability == HOPPER && cards == Cards::Only })
    }

    fn machine_codes(mut self) -> impl Iterator<Item = &'static [u8]> {
        std::iter::from_fn(move || {
            let len = u64::from_le_bytes(self.machine_code.split_off(..8)?.try_into().ok()?);
            self.machine_code.split_off(..len as usize)
        })
    }

    fn modules(self) -> impl Iterator<Item = (Target, &'static str)> + Clone {
        let mut starts = self.ptx.match_indices("\n.version ").map(|(start, _)| start).peekable();
        let modules =
            std::iter::from_fn(move || Some(&self.ptx[starts.next()?..*starts.peek().unwrap_or(&self.ptx.len())]));
        modules.filter_map(|ptx| Some((Target::of(ptx)?, ptx)))
    }

    /// The newest module that a card of this compute capability runs and that its driver compiles, with its number, or else what they lack.
    fn best_for(self, card: (u32, u32), newest_ptx: (u32, u32)) -> Result<(usize, Target, &'static str), String> {
        let (major, minor) = card.min(self.limit);
        let numbered = self.modules().enumerate().map(|(nth, (target, ptx))| (nth, target, ptx));
        let suitable = numbered.filter(|(_, target, _)| target.runs_on(card) && target.capability <= self.limit);
        let best =
            suitable.clone().filter(|(_, target, _)| target.ptx <= newest_ptx).max_by_key(|&(_, target, _)| target);
        best.ok_or_else(|| {
            if let Some(((major, minor), (has_major, has_minor))) = suitable.map(|(_, target, _)| target.ptx).min().zip(Some(newest_ptx)) {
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Target {
    capability: (u32, u32),
    cards: Cards,
    /// The version of PTX.
    ptx: (u32, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
        let kernels =
            Kernels { ptx: ["90a", "80", "100f", "90", "101f"].map(module).concat().leak(), ..Kernels::SIMULATED_ONLY };
        for (card, best) in
            [((8, 6), "80"), ((9, 0), "90a"), ((10, 3), "100f"), ((10, 1), "101f"), ((11, 0), "101f"), ((12, 0), "90")]
        {
            let (.., ptx) = kernels.best_for(card, (9, 0)).unwrap();
            assert!(ptx.contains(&format!("only_{best}(")) && ptx.matches(".entry").count() == 1, "{card:?}: {ptx}");
        }
        assert!(kernels.up_to(8, 6).best_for((9, 0), (9, 0)).unwrap().2.contains("only_80("));
        let refusal = kernels.best_for((7, 5), (9, 0)).unwrap_err();
        assert!(refusal.contains("sm_90a and sm_80") && refusal.contains("Compute75"), "{refusal}");
        assert!(Kernels::SIMULATED_ONLY.best_for((9, 0), (9, 0)).unwrap_err().contains("no PTX"));
    }

    #[test]
    fn a_module_is_passed_over_if_the_driver_cannot_compile_its_ptx() {
        let kernels = Kernels {
            ptx: "\n.version 7.1\n.target sm_75\n\n.version 8.8\n.target sm_90\n",
            ..Kernels::SIMULATED_ONLY
        };
        assert!(kernels.best_for((9, 0), (8, 8)).unwrap().2.contains("sm_90"));
        assert!(kernels.best_for((9, 0), (8, 7)).unwrap().2.contains("sm_75"));
        let refusal = kernels.best_for((9, 0), (7, 0)).unwrap_err();
        assert!(refusal.contains("needs PTX 7.1, and the driver compiles up to 7.0"), "{refusal}");
    }
}
