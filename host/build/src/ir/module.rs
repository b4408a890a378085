//! A module of IR as LLVM prints one, cut into its functions, its statics and the lines between them.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;

#[derive(Clone)]
pub struct Module(pub Vec<Item>);

#[derive(Clone)]
pub struct Item {
    /// Only a function or a static has one.
    pub name: Option<String>,
    pub text: String,
}

impl Module {
    pub fn parse(text: &str) -> Self {
        let mut lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with(';'));
        let mut items = Vec::new();
        while let Some(line) = lines.next() {
            let mut text = line.to_owned();
            if line.starts_with("define ") {
                lines.by_ref().take_while(|line| *line != "}").chain(["}"]).for_each(|line| text.extend(["\n", line]));
            }
            let is_named = ["define ", "declare ", "@"].iter().any(|start| line.starts_with(start));
            items.push(Item { name: symbols(line).next().filter(|_| is_named).map(|(_, name)| name.into()), text });
        }
        Self(items)
    }

    pub fn get(&self, name: &str) -> Option<&Item> {
        self.0.iter().find(|item| item.name.as_deref() == Some(name))
    }

    /// Adds a function or a declaration, unless there is one of its name.
    pub fn add(&mut self, text: &str) {
        for item in Self::parse(text).0 {
            if item.name.as_ref().is_none_or(|name| self.get(name).is_none()) {
                self.0.push(item);
            }
        }
    }

    pub fn kernels(&self) -> Vec<&str> {
        let kernels = self.0.iter().filter(|item| item.is_exported() && item.words().any(|word| word == "ptx_kernel"));
        kernels.filter_map(|item| item.name.as_deref()).collect()
    }

    /// The item of that name, and all that it leads to.
    pub fn reach(&self, name: &str) -> Vec<&Item> {
        let mut unseen: HashMap<_, _> = self.0.iter().filter_map(|item| Some((item.name.as_deref()?, item))).collect();
        let (mut found, mut next) = (Vec::from_iter(unseen.remove(name)), 0);
        while let Some(&item) = found.get(next) {
            found.extend(symbols(&item.text).filter_map(|(_, name)| unseen.remove(name)));
            next += 1;
        }
        found
    }

    /// The functions of the kernels that have the option `unroll`.
    pub fn unrolled(&self) -> BTreeSet<&str> {
        let asking = self.0.iter().filter(|item| item.is_exported() && item.text.contains("// tidegate unroll"));
        let reached = asking.flat_map(|item| self.reach(item.name.as_deref().unwrap_or_default()));
        reached.filter_map(Item::function_name).collect()
    }

    pub fn kernels_with_tiles(&self) -> BTreeSet<&str> {
        let has_tiles = |item: &Item| item.text.contains("// tidegate tiles");
        let kernels = if self.0.iter().any(has_tiles) { self.kernels() } else { Vec::new() };
        kernels.into_iter().filter(|kernel| self.reach(kernel).into_iter().any(has_tiles)).collect()
    }

    /// The functions of those.
    pub fn with_tiles(&self) -> BTreeSet<&str> {
        self.kernels_with_tiles()
            .into_iter()
            .flat_map(|kernel| self.reach(kernel))
            .filter_map(Item::function_name)
            .collect()
    }

    /// Each name such as `#3`, with its attributes.
    pub fn attribute_groups(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|item| item.text.strip_prefix("attributes ")?.split_once(" = "))
    }

    /// A copy from which LLVM will drop these kernels.
    pub fn without(&self, kernels: &[&str]) -> Self {
        let mut copy = self.clone();
        copy.0.iter_mut().filter(|item| item.is_named(|name| kernels.contains(&name))).for_each(Item::make_internal);
        copy
    }

    /// Replaces each instruction for which `new` has another.
    pub fn rewrite(&mut self, mut new: impl FnMut(&str) -> Option<String>) {
        for item in self.0.iter_mut().filter(|item| item.function_name().is_some()) {
            let lines: Vec<_> = item.text.lines().map(|line| new(line).unwrap_or_else(|| line.into())).collect();
            item.text = lines.join("\n");
        }
    }
}

impl Item {
    /// Its name, if it is a function's definition.
    pub fn function_name(&self) -> Option<&str> {
        self.name.as_deref().filter(|_| self.text.starts_with("define "))
    }

    pub fn is_named(&self, is_it: impl Fn(&str) -> bool) -> bool {
        self.name.as_deref().is_some_and(is_it)
    }

    pub fn is_declaration(&self) -> bool {
        self.words().any(|word| ["declare", "external", "extern_weak"].contains(&word))
    }

    pub fn is_exported(&self) -> bool {
        self.name.is_some()
            && !self.is_declaration()
            && !self.words().any(|word| word == "internal" || word == "private")
    }

    pub fn is_mutable_static(&self) -> bool {
        self.text.starts_with('@') && self.words().last() == Some("global")
    }

    /// For a function. LLVM drops it if nothing uses it.
    pub fn make_internal(&mut self) {
        if self.is_exported() {
            self.text = self.text.replacen("define ", "define internal ", 1);
        }
    }

    /// What comes before a function's name, or a static's type.
    fn words(&self) -> impl Iterator<Item = &str> {
        let head = match self.text.strip_prefix('@') {
            Some(rest) => {
                let ends = [" global ", " constant ", " alias "].map(|word| Some(rest.find(word)? + word.len()));
                &rest[..ends.into_iter().flatten().min().unwrap_or(0)]
            }
            None => self.text.split('@').next().filter(|_| self.name.is_some()).unwrap_or_default(),
        };
        head.split_whitespace()
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|item| writeln!(f, "{}", item.text))
    }
}

/// Each `@name` or `@"name"` outside a string, with its place. A quote within a string is always escaped as `\22`.
pub fn symbols(text: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        loop {
            let start = next + text[next..].find(['@', '"'])?;
            let is_symbol = text[start..].starts_with('@');
            let rest = &text[start + usize::from(is_symbol)..];
            let (name, quotes) = match rest.strip_prefix('"') {
                Some(quoted) => (quoted.split('"').next()?, 2),
                None => (rest.split(|it: char| !it.is_ascii_alphanumeric() && !"$._-".contains(it)).next()?, 0),
            };
            next = (start + usize::from(is_symbol) + name.len() + quotes).min(text.len());
            if is_symbol {
                return Some((start..next, name));
            }
        }
    })
}

/// `text`, with each symbol replaced for whose name `new` has something.
pub fn rename(text: &str, new: impl Fn(&str) -> Option<String>) -> String {
    let (mut renamed, mut done) = (String::new(), 0);
    for (place, new) in symbols(text).filter_map(|(place, name)| Some((place, new(name)?))) {
        renamed.extend([&text[done..place.start], &new]);
        done = place.end;
    }
    renamed + &text[done..]
}
