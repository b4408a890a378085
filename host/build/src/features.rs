//! The features that the program gives the kernel crate and its local dependencies, so that the GPU's build has them too.
//!
//! Cargo unifies features over the whole program, and the GPU's build sees only the kernel crate. A feature is carried over only
//! if it leads neither to `std` nor to another crate, either of which the GPU may lack.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use tidegate_stamp::Package;

/// The features that are on, for each package that is used by path.
#[derive(Default)]
struct Enabled(BTreeMap<PathBuf, BTreeSet<String>>);

/// Settings of cargo's profile that turn on the features which the kernel crate would lack.
///
/// Each of the two is a package and its features.
pub fn settings(program: (&Package, &[&str]), kernels: (&Package, &[&str])) -> io::Result<Vec<String>> {
    let (host, gpu, mut settings) = (Enabled::of(program)?, Enabled::of(kernels)?, Vec::new());
    for (folder, own) in &gpu.0 {
        let (package, mut flags) = (Package::at(folder)?, Vec::new());
        for feature in host.0.get(folder).into_iter().flatten().filter(|it| !own.contains(*it) && *it != "default") {
            if is_portable(&package, feature, &mut BTreeSet::new())? {
                flags.push(format!("--cfg=feature=\"{feature}\""));
            }
        }
        if !flags.is_empty() {
            settings.push(format!("package.{:?}.rustflags={flags:?}", package.name().unwrap_or_default()));
        }
    }
    Ok(settings)
}

/// Whether `feature` leads neither to `std` nor to another crate.
fn is_portable(package: &Package, feature: &str, seen: &mut BTreeSet<(PathBuf, String)>) -> io::Result<bool> {
    if !seen.insert((package.folder().into(), feature.into())) {
        return Ok(true);
    }
    if let Some((name, feature)) = feature.split_once('/') {
        let dependency = package.local_dependencies().into_iter().find(|it| it.name == name && !it.is_optional);
        return dependency.map_or(Ok(false), |it| is_portable(&Package::at(&it.folder)?, feature, seen));
    }
    let Some(implied) = package.feature(feature).filter(|_| feature != "std") else { return Ok(false) };
    implied.into_iter().try_fold(true, |all, feature| Ok(all && is_portable(package, feature, seen)?))
}

impl Enabled {
    fn of((package, features): (&Package, &[&str])) -> io::Result<Self> {
        let mut enabled = Self::default();
        enabled.use_package(package.folder(), features).map(|()| enabled)
    }

    fn use_package(&mut self, folder: &Path, features: &[impl AsRef<str>]) -> io::Result<()> {
        let package = Package::at(folder)?;
        if !self.0.contains_key(package.folder()) {
            self.0.insert(package.folder().into(), BTreeSet::new());
            for dependency in package.local_dependencies().iter().filter(|it| !it.is_optional) {
                self.use_package(&dependency.folder, &dependency.features)?;
            }
        }
        features.iter().try_for_each(|feature| self.enable(&package, feature.as_ref()))
    }

    /// `feature` is anything that a manifest's list of features can have.
    fn enable(&mut self, package: &Package, feature: &str) -> io::Result<()> {
        if let Some(implied) = package.feature(feature) {
            let is_new = self.0.entry(package.folder().into()).or_default().insert(feature.into());
            return implied.into_iter().filter(|_| is_new).try_for_each(|feature| self.enable(package, feature));
        }
        let (name, theirs) =
            feature.split_once('/').map_or((feature.trim_start_matches("dep:"), None), |(a, b)| (a, Some(b)));
        let (name, is_weak) = name.strip_suffix('?').map_or((name, false), |name| (name, true));
        let Some(dependency) = package.local_dependencies().into_iter().find(|it| it.name == name) else {
            return Ok(());
        };
        if is_weak && !self.0.contains_key(Package::at(&dependency.folder)?.folder()) {
            return Ok(());
        }
        self.use_package(&dependency.folder, &dependency.features)?;
        self.use_package(&dependency.folder, theirs.as_slice())
    }
}
