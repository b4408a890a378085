//! The architectures that PTX can be made for.

use std::fmt;
use std::str::FromStr;

macro_rules! architectures {
    ($($(#[$attribute:meta])* $variant:ident $name:literal)*) => {
        /// A compute capability, under rust-cuda's name for the type. `Compute80` is 8.0.
        ///
        /// PTX runs on its capability and every later one. With an `f` it runs only within that family, and
        /// with an `a` only on that very capability.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[expect(missing_docs, reason = "each is the capability that it names")]
        #[non_exhaustive]
        pub enum NvvmArch {
            $($(#[$attribute])* $variant,)*
        }

        impl NvvmArch {
            const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name by which a kernel can test for it, as in `#[cfg(target_feature = "compute_80")]`.
            pub fn target_feature(&self) -> &'static str {
                match self {
                    $(Self::$variant => concat!("compute_", $name),)*
                }
            }
        }
    };
}

architectures! {
    Compute50 "50" Compute52 "52" Compute53 "53" Compute60 "60" Compute61 "61" Compute62 "62"
    Compute70 "70" Compute72 "72" Compute73 "73" #[default] Compute75 "75"
    Compute80 "80" Compute86 "86" Compute87 "87" Compute88 "88" Compute89 "89" Compute90 "90" Compute90a "90a"
    Compute100 "100" Compute100f "100f" Compute100a "100a" Compute101 "101" Compute101f "101f" Compute101a "101a"
    Compute103 "103" Compute103f "103f" Compute103a "103a" Compute110 "110" Compute110f "110f" Compute110a "110a"
    Compute120 "120" Compute120f "120f" Compute120a "120a" Compute121 "121" Compute121f "121f" Compute121a "121a"
}

impl NvvmArch {
    /// The capability as one number: 86 for 8.6.
    pub fn capability_value(&self) -> u32 {
        self.target_feature().trim_matches(|symbol: char| !symbol.is_ascii_digit()).parse().expect("it has a number")
    }

    /// The 8 of 8.6.
    pub fn major_version(&self) -> u32 {
        self.capability_value() / 10
    }

    /// The 6 of 8.6.
    pub fn minor_version(&self) -> u32 {
        self.capability_value() % 10
    }

    /// Whether its name has no letter at the end.
    pub fn is_base_variant(&self) -> bool {
        !self.is_family_variant() && !self.is_architecture_variant()
    }

    /// Whether its name ends in `f`.
    pub fn is_family_variant(&self) -> bool {
        self.target_feature().ends_with('f')
    }

    /// Whether its name ends in `a`.
    pub fn is_architecture_variant(&self) -> bool {
        self.target_feature().ends_with('a')
    }

    /// The same capability with no letter.
    pub fn base_architecture(&self) -> Self {
        self.get_variants()[0]
    }

    /// Every architecture of the same capability.
    pub fn get_variants(&self) -> Vec<Self> {
        Self::variants_for_capability(self.capability_value())
    }

    /// Every architecture of a capability, such as 90.
    pub fn variants_for_capability(capability: u32) -> Vec<Self> {
        Self::ALL.iter().copied().filter(|other| other.capability_value() == capability).collect()
    }

    /// It, and every architecture whose instructions it has too.
    pub fn all_target_features(&self) -> Vec<Self> {
        // 10.1 is the earlier name of 11.0.
        let family = |arch: &Self| if arch.capability_value() == 101 { 11 } else { arch.major_version() };
        let is_of_family = |other: &Self| other.is_family_variant() && family(other) == family(self);
        let has =
            |other: &Self| other == self || other.is_base_variant() || is_of_family(other) && !self.is_base_variant();
        Self::ALL.iter().copied().filter(|other| other <= self && has(other)).collect()
    }

    /// The name that LLVM knows. Scoped atomics need 7.0, so nothing older is built for, and LLVM lacks 7.3.
    pub(crate) fn processor(self) -> String {
        let nearest = if self == Self::Compute73 { Self::Compute72 } else { self.max(Self::Compute70) };
        nearest.target_feature().replace("compute", "sm")
    }

    /// LLVM declares the oldest version of PTX that the card allows. Statics with packed pointers need 7.1.
    pub(crate) fn backend_features(self) -> &'static str {
        if self < Self::Compute86 { "+ptx71" } else { "" }
    }
}

impl fmt::Display for NvvmArch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.target_feature())
    }
}

impl FromStr for NvvmArch {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.iter().find(|arch| arch.target_feature() == name);
        found.copied().ok_or("an architecture is named like compute_80")
    }
}

#[cfg(test)]
mod tests {
    use super::NvvmArch::*;

    #[test]
    fn only_a_lettered_architecture_has_its_family_s_features() {
        let from_100 = |arch: super::NvvmArch| arch.all_target_features().split_off(16);
        assert_eq!(from_100(Compute103), [Compute100, Compute101, Compute103]);
        assert_eq!(from_100(Compute101a), [Compute100, Compute101, Compute101f, Compute101a]);
        assert_eq!(from_100(Compute103f), [Compute100, Compute100f, Compute101, Compute103, Compute103f]);
        assert_eq!(("compute_90a".parse(), Compute90a.base_architecture()), (Ok(Compute90a), Compute90));
    }
}
