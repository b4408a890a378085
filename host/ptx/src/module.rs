//! A module, cut into functions and the lines between them.

use std::fmt;

use crate::function::Function;
use crate::text::version;

/// A module of PTX.
#[derive(Debug)]
pub struct Module(pub Vec<Item>);

/// A part of a module.
#[derive(Debug)]
pub enum Item {
    /// A line outside any function, or a function's whole declaration.
    Line(String),
    /// A definition, or as much of one as there is.
    Function(Function),
}

impl Module {
    /// Reads `text`, which need not be valid.
    pub fn parse(text: &str) -> Self {
        let (mut tokens, mut items, mut done) = (outer_tokens(text).into_iter().peekable(), Vec::new(), 0);
        let lines = |text: &str| Vec::from_iter(text.trim_matches('\n').lines().map(|line| Item::Line(line.into())));
        while let Some((keyword, _)) = tokens.find(|&(_, token)| token == Token::Keyword) {
            let start = text[done..keyword].rfind('\n').map_or(done, |newline| done + newline + 1);
            items.extend(lines(&text[done..start]));
            let function = |head_end: usize, body: &str| {
                let (head, body) = (text[start..head_end].trim_end().into(), body.trim_matches('\n').into());
                Item::Function(Function { head, body })
            };
            let is_pragmas_end =
                |end: usize| text[start..end].lines().last().is_some_and(|line| line.contains(".pragma"));
            while tokens.next_if(|&(at, token)| token == Token::Semicolon && is_pragmas_end(at)).is_some() {}

            // A declaration ends with a semicolon, and a definition goes on to its body.
            let item;
            (item, done) = match tokens.peek().copied() {
                Some((end, Token::Semicolon)) => (Item::Line(text[start..=end].into()), end + 1),
                Some((open, Token::Open)) => match tokens.nth(1) {
                    Some((close, _)) => (function(open, &text[open + 1..close]), close + 1),
                    None => (function(open, &text[open + 1..]), text.len()),
                },
                Some((next, _)) => (function(next, ""), next),
                None => (function(text.len(), ""), text.len()),
            };
            items.push(item);
        }
        items.extend(lines(&text[done..]));
        Self(items)
    }

    /// Those that it defines.
    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        self.0.iter().filter_map(|item| if let Item::Function(function) = item { Some(function) } else { None })
    }

    /// The same, for editing.
    pub fn functions_mut(&mut self) -> impl Iterator<Item = &mut Function> {
        self.0.iter_mut().filter_map(|item| if let Item::Function(function) = item { Some(function) } else { None })
    }

    /// Its kernels.
    pub fn entries(&self) -> impl Iterator<Item = &Function> {
        self.functions().filter(|function| function.is_entry())
    }

    /// Raises the version of PTX that it declares, if that is lower.
    pub fn require_version(&mut self, least: (u32, u32)) {
        for item in &mut self.0 {
            if let Item::Line(line) = item
                && version(line).is_some_and(|version| version < least)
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

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|item| match item {
            Item::Line(line) => writeln!(f, "{line}"),
            Item::Function(Function { head, body }) => writeln!(f, "{head}\n{{\n{body}\n}}"),
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    /// `.entry` or `.func`.
    Keyword,
    Semicolon,
    Open,
    Close,
}

/// Each token that is outside all comments, strings and braces, with its place.
///
/// Every load of a module runs this on all of its text, so it is a plain loop, which is quick in a debug build too.
fn outer_tokens(text: &str) -> Vec<(usize, Token)> {
    let (bytes, len, mut tokens, mut at, mut depth) = (text.as_bytes(), text.len(), Vec::new(), 0, 0usize);
    let last_byte_of =
        |end: &str, from: usize| text[from..].find(end).map_or(len, |found| from + found + end.len() - 1);
    while at < len {
        match bytes[at] {
            b'/' if text[at..].starts_with("//") => at = last_byte_of("\n", at),
            b'/' if text[at..].starts_with("/*") => at = last_byte_of("*/", at + 2),
            b'"' => at = last_byte_of("\"", at + 1).min(last_byte_of("\n", at)),
            b'.' if depth == 0 && is_keyword(&text[at..]) => tokens.push((at, Token::Keyword)),
            b';' if depth == 0 => tokens.push((at, Token::Semicolon)),
            b'{' => {
                tokens.extend((depth == 0).then_some((at, Token::Open)));
                depth += 1;
            }
            b'}' if depth > 0 => {
                depth -= 1;
                tokens.extend((depth == 0).then_some((at, Token::Close)));
            }
            _ => {}
        }
        at += 1;
    }
    tokens
}

/// Whether `text` begins with the keyword of a function.
fn is_keyword(text: &str) -> bool {
    let rest = text.strip_prefix(".entry").or_else(|| text.strip_prefix(".func"));
    rest.is_some_and(|rest| rest.starts_with(|symbol: char| symbol == '(' || symbol.is_whitespace()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_read_as_either_compiler_writes_it() {
        let module = Module::parse(
            ".visible .entry first(\n\t.param .u64 .ptr .global .align 1 a, // a .param\n\t.param .align 4 .b8 b[12],
            .param .u8 c\n)\n.maxntid 16, 8, 1\n.minnctapersm 2\n{\n\t.shared .align 4 .f32 tile[4][8];
            // tidegate feature wide\n\tld.shared.f32 %f1, [tile];\n}\n.func helper() {\n.shared .b8 other[9];\n}
            .entry second() { ret; } .entry third( .entry fourth(",
        );
        let read = module.entries().map(|entry| {
            let features: Vec<_> = entry.notes("feature").collect();
            (entry.name(), entry.parameter_sizes(), entry.max_block_threads(), entry.bytes_in(".shared"), features)
        });
        let expected = [
            ("first", Some(vec![8, 12, 1]), Some(128), 128, vec!["wide"]),
            ("second", Some(vec![]), None, 0, vec![]),
            ("third", None, None, 0, vec![]),
            ("fourth", None, None, 0, vec![]),
        ];
        assert_eq!(read.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn comments_strings_pragmas_and_declarations_neither_begin_nor_end_a_kernel() {
        let module = Module::parse(
            "// .entry no(\r\n.file 1 \"é .entry no(\"\r\n.extern .func (.param .b32 r) f\r\n(\r\n)\r\n;
            .entry a(.param .u32 x)\r\n.pragma \"nounroll\";\r\n{ /* é }\n .entry no( */ { ret; }\n// tidegate stack 8\n}",
        );
        let read = module.functions().map(|it| (it.name(), it.parameter_sizes(), it.note("stack")));
        assert_eq!(read.collect::<Vec<_>>(), [("a", Some(vec![4]), Some("8"))]);
    }

    #[test]
    fn text_that_is_cut_short_anywhere_is_still_read() {
        let ptx = ".version 8.0 /* a */ .file \"b\" .func f(); .entry k(.param .b8 a[2]) { { ret; } } // c";
        assert!((0..=ptx.len()).all(|len| Module::parse(&ptx[..len]).entries().count() <= 1));
    }
}
