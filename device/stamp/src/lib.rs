//! Tells which sources a kernel's PTX was made from.
//!
//! `#[kernel]` puts a package's stamp in both the PTX and the host's program, so that the two can be compared,
//! and `tidegate-build` uses it to tell whether a shipped PTX file is current. It hashes sources rather than
//! output, whose symbols depend on where Rust is installed.
//!
//! This crate is a part of those two, which pin its exact version. It has no API of its own.

use std::hash::Hasher;
use std::path::{Path, PathBuf};
use std::{fs, io};

use toml_edit::{DocumentMut, Item};
use walkdir::{DirEntry, WalkDir};

/// A package on disk.
#[derive(Debug)]
pub struct Package {
    folder: PathBuf,
    manifest: DocumentMut,
}

/// A package that another uses by path.
#[derive(Debug)]
pub struct Dependency {
    /// What the other calls it.
    pub name: String,
    /// Where it is.
    pub folder: PathBuf,
    /// Those that the other asks for, among which `default` may be.
    pub features: Vec<String>,
    /// Whether it takes a feature of the other's.
    pub is_optional: bool,
}

impl Package {
    /// The package whose manifest is in `folder`.
    pub fn at(folder: &Path) -> io::Result<Self> {
        let file = folder.join("Cargo.toml");
        let blame = |kind, cause: String| io::Error::new(kind, format!("{}: {cause}", file.display()));
        let text = fs::read_to_string(&file).map_err(|error| blame(error.kind(), error.to_string()))?;
        let manifest =
            text.parse::<DocumentMut>().map_err(|error| blame(io::ErrorKind::InvalidData, error.to_string()))?;
        Ok(Self { folder: folder.canonicalize()?, manifest })
    }

    /// Its name, or `None` if the manifest is only a workspace's.
    pub fn name(&self) -> Option<&str> {
        self.item(&["package", "name"])?.as_str()
    }

    /// The name of its library, as rustc spells it.
    pub fn library(&self) -> Option<String> {
        Some(self.item(&["lib", "name"]).and_then(Item::as_str).or(self.name())?.replace('-', "_"))
    }

    /// The features that can change its kernels. `std` is left out, since it can never be on for a GPU.
    pub fn features(&self) -> Vec<&str> {
        let declared = self.entries(&["features"]).map(|(name, _)| name);
        let enabled = self.entries(&["features"]).filter_map(|(_, list)| list.as_array()).flatten();
        let explicit: Vec<_> = enabled.filter_map(|value| value.as_str()?.strip_prefix("dep:")).collect();
        let implicit = self.entries(&["dependencies"]).filter(|(name, dependency)| {
            dependency.get("optional").and_then(Item::as_bool) == Some(true) && !explicit.contains(name)
        });
        let all = declared.chain(implicit.map(|(name, _)| name));
        all.filter(|name| !["default", "std"].contains(name)).collect()
    }

    /// What a feature turns on, if it declares that.
    pub fn feature(&self, name: &str) -> Option<Vec<&str>> {
        self.item(&["features", name]).map(|list| strings(list).collect())
    }

    /// The first file of its library, if it has one.
    pub fn root(&self) -> PathBuf {
        self.folder.join(self.item(&["lib", "path"]).and_then(Item::as_str).unwrap_or("src/lib.rs"))
    }

    /// The Rust files in its library's folder, without those of programs and of other packages.
    pub fn sources(&self) -> io::Result<Vec<PathBuf>> {
        let root = self.root();
        let Some(folder) = root.parent().filter(|_| root.is_file()) else { return Ok(Vec::new()) };
        let is_foreign = |entry: &DirEntry| {
            let name = entry.file_name().to_string_lossy();
            name.starts_with('.')
                || entry.depth() == 1 && ["main.rs", "build.rs", "bin"].contains(&&*name)
                || ["Cargo.toml", "CACHEDIR.TAG"].iter().any(|sign| entry.path().join(sign).exists())
        };
        let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
        let paths = entries.filter_entry(|entry| !is_foreign(entry)).map(|entry| Ok(entry?.into_path()));
        let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "rs") && path.is_file());
        Ok(paths)
    }

    /// It, and the packages that it depends on by path, directly or not.
    pub fn with_local_dependencies(self) -> io::Result<Vec<Self>> {
        let mut packages = vec![self];
        let mut next = 0;
        while let Some(package) = packages.get(next) {
            for Dependency { folder, .. } in package.local_dependencies() {
                let dependency = Self::at(&folder)?;
                if packages.iter().all(|known| known.folder != dependency.folder) {
                    packages.push(dependency);
                }
            }
            next += 1;
        }
        Ok(packages)
    }

    /// `name=hash` for it and then for each of its local dependencies, with spaces between.
    pub fn stamp(self) -> io::Result<String> {
        let part = |package: &Self| Ok(format!("{}={:016x}", package.name().unwrap_or_default(), package.hash()?));
        Ok(self.with_local_dependencies()?.iter().map(part).collect::<io::Result<Vec<_>>>()?.join(" "))
    }

    /// Where it is, with no links on the way.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Its `Cargo.toml`.
    pub fn manifest(&self) -> PathBuf {
        self.folder.join("Cargo.toml")
    }

    fn hash(&self) -> io::Result<u64> {
        let mut hasher = fnv::FnvHasher::default();
        for file in self.sources()? {
            // Without carriage returns, so that a checkout on Windows has the same hash.
            fs::read(file)?.split(|&byte| byte == b'\r').for_each(|part| hasher.write(part));
        }
        Ok(hasher.finish())
    }

    /// Those that are for every target.
    pub fn local_dependencies(&self) -> Vec<Dependency> {
        let workspace = std::cell::LazyCell::new(|| {
            let mut above = self.folder.ancestors().filter_map(|folder| Self::at(folder).ok());
            above.find(|package| package.item(&["workspace"]).is_some())
        });
        let describe = |(name, own): (&str, &Item)| {
            let (owner, entry) = match own.get("workspace") {
                Some(_) => workspace
                    .as_ref()
                    .and_then(|root| Some((root, root.item(&["workspace", "dependencies", name])?)))?,
                None => (self, own),
            };
            let folder = owner.folder.join(entry.get("path")?.as_str()?);
            let defaults = (entry.get("default-features").and_then(Item::as_bool) != Some(false)).then_some("default");
            let features =
                [entry, own].into_iter().filter_map(|it| it.get("features")).flat_map(strings).chain(defaults);
            let is_optional = own.get("optional").and_then(Item::as_bool) == Some(true);
            Some(Dependency { name: name.into(), folder, features: features.map(String::from).collect(), is_optional })
        };
        self.entries(&["dependencies"]).filter_map(describe).collect()
    }

    fn item(&self, keys: &[&str]) -> Option<&Item> {
        keys.iter().try_fold(self.manifest.as_item(), |item, key| item.get(key))
    }

    fn entries(&self, keys: &[&str]) -> impl Iterator<Item = (&str, &Item)> {
        self.item(keys).and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter())
    }
}

fn strings(list: &Item) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(|value| value.as_str())
}
