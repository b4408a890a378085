//! A kernel or another function, and what its text says of it.

use crate::text::{code, declared_bytes, words};

/// A function's definition.
#[derive(Clone, Debug)]
pub struct Function {
    /// All that comes before the body. Its first line has `.entry` or `.func`.
    pub head: String,
    /// What is inside the outer braces.
    pub body: String,
}

impl Function {
    /// Whether it is a kernel.
    pub fn is_entry(&self) -> bool {
        self.head.lines().next().is_some_and(|line| code(line).contains(".entry"))
    }

    /// Its name, which comes after any result and before the parameters.
    pub fn name(&self) -> &str {
        let rest =
            self.head.split_once(if self.is_entry() { ".entry" } else { ".func" }).map_or("", |(_, rest)| rest.trim());
        let rest = rest.strip_prefix('(').and_then(|rest| rest.split_once(')')).map_or(rest, |(_, rest)| rest);
        words(rest).next().unwrap_or_default()
    }

    /// The names, registers and numbers in its body.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.body.lines().flat_map(|line| words(code(line)))
    }

    /// What follows `// tidegate TOPIC` in each such comment. `#[kernel]` and `tidegate-build` leave those.
    pub fn notes(&self, topic: &str) -> impl Iterator<Item = &str> {
        let notes = self.body.split("// tidegate ").skip(1).filter_map(|rest| rest.lines().next());
        notes.filter_map(move |note| Some(note.strip_prefix(topic)?.trim()))
    }

    /// The first of [`notes`](Self::notes).
    pub fn note(&self, topic: &str) -> Option<&str> {
        self.notes(topic).next()
    }

    /// The size of each parameter, or `None` if their list is not whole.
    pub fn parameter_sizes(&self) -> Option<Vec<usize>> {
        let head = Some(self.head_without_comments()).filter(|head| head.contains(')') || !self.body.is_empty())?;
        head.split(".param").skip(1).map(|rest| declared_bytes(rest.split([',', ')']).next()?)).collect()
    }

    /// The most threads that its launch bounds allow a block.
    pub fn max_block_threads(&self) -> Option<u32> {
        let head = self.head_without_comments();
        let extents = [".maxntid", ".reqntid"].into_iter().find_map(|bound| head.split_once(bound))?.1;
        extents.split('.').next()?.split(',').map(|extent| extent.trim().parse::<u32>().ok()).product()
    }

    /// The bytes that its own body declares in an address space, such as `.shared`.
    pub fn bytes_in(&self, space: &str) -> usize {
        self.body.lines().filter_map(|line| declared_bytes(code(line).trim_start().strip_prefix(space)?)).sum()
    }

    /// Puts these lines at the start of its body.
    pub fn prepend(&mut self, lines: impl IntoIterator<Item = String>) {
        self.body.insert_str(0, &String::from_iter(lines.into_iter().map(|line| line + "\n")));
    }

    /// Replaces each line of its body with what `new` makes of it, or drops it.
    pub fn edit_lines(&mut self, new: impl FnMut(&str) -> Option<String>) {
        self.body = Vec::from_iter(self.body.lines().filter_map(new)).join("\n");
    }

    fn head_without_comments(&self) -> String {
        self.head.lines().flat_map(|line| [code(line), "\n"]).collect()
    }
}
