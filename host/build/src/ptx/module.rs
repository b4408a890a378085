//! A module of PTX as LLVM prints one, cut into functions and the lines between them.

use std::fmt;

pub struct Module(pub Vec<Item>);

pub enum Item {
    Line(String),
    Function(Function),
}

#[derive(Clone)]
pub struct Function {
    /// All that comes before the body.
    pub head: String,
    /// The lines inside the outer braces.
    pub body: Vec<String>,
}

impl Module {
    pub fn parse(text: &str) -> Self {
        let is_noise = |line: &str| ["", "// begin inline asm", "// end inline asm"].contains(&line.trim());
        let (mut lines, mut items) = (text.lines().filter(|line| !is_noise(line)), Vec::new());
        while let Some(line) = lines.next() {
            let mut head = line.to_owned();
            if line.starts_with('.') && words(line).take(2).any(|word| word == "entry" || word == "func") {
                // A declaration ends with a semicolon, and a definition goes on to its body.
                while !head.ends_with([';', '{'])
                    && let Some(line) = lines.next()
                {
                    head = head + "\n" + line;
                }
            }
            let Some(head) = head.strip_suffix("\n{") else {
                items.push(Item::Line(head));
                continue;
            };
            let mut depth = 1;
            let body = lines.by_ref().take_while(|line| {
                depth = depth + code(line).matches('{').count() - code(line).matches('}').count();
                depth > 0
            });
            items.push(Item::Function(Function { head: head.into(), body: body.map(String::from).collect() }));
        }
        Self(items)
    }

    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        self.0.iter().filter_map(|item| if let Item::Function(function) = item { Some(function) } else { None })
    }

    pub fn functions_mut(&mut self) -> impl Iterator<Item = &mut Function> {
        self.0.iter_mut().filter_map(|item| if let Item::Function(function) = item { Some(function) } else { None })
    }

    /// Raises the version of PTX that it declares, if that is lower.
    pub fn require_version(&mut self, least: (u32, u32)) {
        for item in &mut self.0 {
            if let Item::Line(line) = item
                && let Some((major, minor)) = line.strip_prefix(".version ").and_then(|version| version.split_once('.'))
                && (major.parse().unwrap_or(0), minor.parse().unwrap_or(0)) < least
            {
                *line = format!(".version {}.{}", least.0, least.1);
            }
        }
    }

    /// Adds a declaration where every function can see it.
    pub fn declare(&mut self, declaration: String) {
        let last = self.0.iter().position(|item| matches!(item, Item::Line(line) if line.starts_with(".address_size")));
        self.0.insert(last.map_or(0, |last| last + 1), Item::Line(declaration));
    }
}

impl Function {
    pub fn is_entry(&self) -> bool {
        words(&self.head).take(2).any(|word| word == "entry")
    }

    /// It comes after any result, and before the parameters.
    pub fn name(&self) -> &str {
        let rest =
            self.head.split_once(if self.is_entry() { ".entry" } else { ".func" }).map_or("", |(_, rest)| rest.trim());
        let rest = rest.strip_prefix('(').and_then(|rest| rest.split_once(')')).map_or(rest, |(_, rest)| rest);
        words(rest).next().unwrap_or_default()
    }

    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.body.iter().flat_map(|line| words(code(line)))
    }

    /// What follows `// tidegate TOPIC`, if it has such a comment.
    pub fn note(&self, topic: &str) -> Option<&str> {
        self.body.iter().find_map(|line| line.trim().strip_prefix("// tidegate ")?.strip_prefix(topic)).map(str::trim)
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|item| match item {
            Item::Line(line) => writeln!(f, "{line}"),
            Item::Function(Function { head, body }) => writeln!(f, "{head}\n{{\n{}\n}}", body.join("\n")),
        })
    }
}

/// The line without its comment.
pub fn code(line: &str) -> &str {
    line.split_once("//").map_or(line, |(code, _)| code)
}

/// The size of a variable such as `.align 4 .b8 pair[8]`.
pub fn declared_bytes(declaration: &str) -> Option<usize> {
    let bits = words(declaration).find_map(|word| word.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok())?;
    let len = declaration.split_once('[').map_or(Some(1), |(_, rest)| rest.split(']').next()?.parse().ok())?;
    Some(bits / 8 * len)
}

/// The alignment that it states. After `.ptr`, that would be of what it points at.
pub fn declared_alignment(declaration: &str) -> Option<usize> {
    words(declaration.split(".ptr").next()?.split_once(".align")?.1).next()?.parse().ok()
}

fn is_in_word(symbol: char) -> bool {
    symbol.is_ascii_alphanumeric() || "_$%".contains(symbol)
}

/// The names, registers and numbers in `text`.
pub fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split(|symbol| !is_in_word(symbol)).filter(|word| !word.is_empty())
}

/// `text`, with each word replaced for which `new` has another.
pub fn rename(text: &str, new: impl Fn(&str) -> Option<String>) -> String {
    let pieces = text.split_inclusive(|symbol| !is_in_word(symbol)).map(|piece| {
        let (word, gap) = piece.split_at(piece.trim_end_matches(|symbol| !is_in_word(symbol)).len());
        new(word).unwrap_or_else(|| word.into()) + gap
    });
    pieces.collect()
}
