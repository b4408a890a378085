//! What a `#[kernel]`'s PTX says that it was compiled from, which must be what the program was.

use std::collections::HashMap;

use tidegate_device::__private::Description;

use crate::driver::ptx;

pub struct Provenance {
    /// `package=hash`, for the kernel's package and those that it depends on by path.
    stamp: String,
    function: String,
    features: Vec<String>,
}

impl Provenance {
    /// That of each entry that has one, by name.
    pub fn of_entries(image: &[u8]) -> HashMap<String, Self> {
        let of_entry = |entry: ptx::Entry<'_>| {
            let (stamp, features) = (entry.notes("sources").next()?.into(), entry.notes("feature"));
            let function = entry.notes("function").next().unwrap_or_default().into();
            Some((entry.name().into(), Self { stamp, function, features: features.map(String::from).collect() }))
        };
        ptx::entries(str::from_utf8(image).unwrap_or_default()).filter_map(of_entry).collect()
    }

    /// Says how the program's kernel differs, if it does.
    pub fn difference_from(&self, program: &Description) -> Option<String> {
        let (ours, theirs) = (hashes(&self.stamp), hashes(program.stamp));
        let (package, _) = program.stamp.split_once('=').unwrap_or_default();
        // A published package finds its dependencies in a registry, so it has no hashes of them.
        let is_changed = |name: &&str| ours.get(name).map_or(*name == package, |hash| *hash != theirs[name]);
        if let Some(changed) = theirs.keys().copied().filter(is_changed).min() {
            return Some(format!(
                "other sources of the package `{changed}` than the program; build the PTX again, from the very crate \
                 that the program depends on"
            ));
        }
        if self.function != program.function {
            return Some("another function of that name; only a package's library is compiled for the GPU".into());
        }
        (self.features != program.features).then(|| {
            format!(
                "the features {:?}, and the program with {:?}; give the build script the same, with `Builder::features`",
                self.features, program.features
            )
        })
    }
}

fn hashes(stamp: &str) -> HashMap<&str, &str> {
    stamp.split(' ').filter_map(|package| package.split_once('=')).collect()
}
