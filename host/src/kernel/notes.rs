//! What a `#[kernel]`'s PTX says of it. Where it came from, and how it takes its parameters, must be as in the program.

use std::collections::HashMap;

use tidegate_device::__private::{Description, Layout};
use tidegate_ptx as ptx;

pub struct Notes {
    /// `package=hash`, for the kernel's package and those that it depends on by path.
    stamp: String,
    function: String,
    features: Vec<String>,
    /// The numbers of each one's [`Layout`].
    parameters: Vec<Vec<usize>>,
    /// Whether it waits for earlier work before it ends, and reaches nothing but its arguments until then.
    pub can_overlap: bool,
    /// Whether it can reach `sync_grid`.
    pub must_cooperate: bool,
    /// If this build has left it out: the architecture that it needs, and then what for.
    pub lacks: Option<String>,
}

impl Notes {
    /// Those of each entry that has any, by name.
    pub fn of_entries(module: &ptx::Module) -> HashMap<String, Self> {
        let of_entry = |entry: &ptx::Function| {
            let notes = Self {
                stamp: entry.note("sources")?.into(),
                function: entry.note("function").unwrap_or_default().into(),
                features: entry.notes("feature").map(String::from).collect(),
                parameters: entry
                    .notes("parameter")
                    .map(|note| note.split(' ').flat_map(str::parse).collect())
                    .collect(),
                can_overlap: entry.note("overlaps").is_some(),
                must_cooperate: entry.note("cooperative").is_some(),
                lacks: entry.note("lacks").map(String::from),
            };
            Some((entry.name().into(), notes))
        };
        module.entries().filter_map(of_entry).collect()
    }

    /// Says how the PTX's kernel differs from the program's, if it does.
    pub fn difference_from(&self, program: &Description, layouts: &[Layout]) -> Option<String> {
        let origin = self.other_origin(program).map(|origin| format!("was compiled to PTX from {origin}"));
        origin.or_else(|| self.other_layout(program.parameters, layouts))
    }

    fn other_origin(&self, program: &Description) -> Option<String> {
        let stamp = in_ascii(program.stamp);
        let (ours, theirs) = (hashes(&self.stamp), hashes(&stamp));
        let (package, _) = stamp.split_once('=').unwrap_or_default();
        // A published package finds its dependencies in a registry, so it has no hashes of them.
        let is_changed = |name: &&str| ours.get(name).map_or(*name == package, |hash| *hash != theirs[name]);
        if let Some(changed) = theirs.keys().copied().filter(is_changed).min() {
            return Some(format!(
                "other sources of the package `{changed}` than the program; build the PTX again, from the very crate \
                 that the program depends on"
            ));
        }
        if self.function != in_ascii(program.function) {
            return Some("another function of that name; only a package's library is compiled for the GPU".into());
        }
        program.features.iter().map(|feature| in_ascii(feature)).ne(self.features.iter().cloned()).then(|| {
            format!(
                "the features {:?}, and the program with {:?}; give the build script the same, with `Builder::features`",
                self.features, program.features
            )
        })
    }

    fn other_layout(&self, names: &str, layouts: &[Layout]) -> Option<String> {
        const CAUSE: &str = "A `cfg`, or a feature that only one of the two builds has, gives it another type there";
        if self.parameters.len() != layouts.len() {
            return Some(format!(
                "has {} parameter(s) on the GPU, and {} in the program",
                self.parameters.len(),
                layouts.len()
            ));
        }
        names.split(", ").zip(layouts).zip(&self.parameters).find_map(|((name, layout), noted)| {
            let Layout { kind, is_late, bytes, alignment, .. } = *layout;
            match noted.split_at_checked(2) {
                Some((how, &[size, aligned])) if how == [kind as usize, is_late.into()] => ([size, aligned] != [bytes, alignment]).then(|| {
                    format!(
                        "takes `{name}` with a size of {size} and an alignment of {aligned} on the GPU, and with {bytes} and \
                         {alignment} in the program. {CAUSE}"
                    )
                }),
                _ => Some(format!("takes `{name}` as another kind of parameter on the GPU than in the program. {CAUSE}")),
            }
        })
    }
}

fn hashes(stamp: &str) -> HashMap<&str, &str> {
    stamp.split(' ').filter_map(|package| package.split_once('=')).collect()
}

/// As a name stands in PTX.
fn in_ascii(name: &str) -> String {
    name.escape_default().collect()
}
