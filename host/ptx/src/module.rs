//! A module, cut into functions and the lines between them.

use std::fmt;

use crate::function::Function;
use crate::text::version;

/// A module of PTX, without its empty lines.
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
        let (code, mut items, mut done) = (blank_out_comments_and_strings(text), Vec::new(), 0);
        let mut keywords = code.match_indices('.').map(|(at, _)| at).filter(|&at| is_keyword(&code[at..])).peekable();
        while let Some(keyword) = keywords.next() {
            let next = keywords.peek().copied().unwrap_or(text.len());
            let start = code[done..keyword].rfind('\n').map_or(done, |newline| done + newline + 1);
            items.extend(lines(&text[done..start]).map(Item::Line));

            // A declaration ends with a semicolon, and a definition goes on to its body.
            let mut ends = code[keyword..next].match_indices(['{', ';']).map(|(at, symbol)| (keyword + at, symbol));
            let is_pragma = |end: usize| code[keyword..end].trim_end().ends_with(".pragma");
            let head = |end: usize| Vec::from_iter(lines(&text[start..end])).join("\n");
            let (item, end) = match ends.find(|&(end, _)| !is_pragma(end)) {
                Some((end, ";")) => (Item::Line(head(end + 1)), end + 1),
                Some((open, _)) => {
                    let close = closing_brace(&code[open..next]).map_or(next, |close| open + close);
                    let body = lines(&text[open + 1..close]).collect();
                    (Item::Function(Function { head: head(open), body }), next.min(close + 1))
                }
                None => (Item::Function(Function { head: head(next), body: Vec::new() }), next),
            };
            items.push(item);
            done = end;
        }
        items.extend(lines(&text[done..]).map(Item::Line));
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
            Item::Function(Function { head, body }) => writeln!(f, "{head}\n{{\n{}\n}}", body.join("\n")),
        })
    }
}

/// Those that say something.
fn lines(text: &str) -> impl Iterator<Item = String> {
    text.lines()
        .filter(|line| !["", "// begin inline asm", "// end inline asm"].contains(&line.trim()))
        .map(String::from)
}

/// Whether `code` begins with the keyword of a function.
fn is_keyword(code: &str) -> bool {
    let rest = code.strip_prefix(".entry").or_else(|| code.strip_prefix(".func"));
    rest.is_some_and(|rest| rest.starts_with(|symbol: char| symbol == '(' || symbol.is_whitespace()))
}

/// Where the brace that `code` begins with is closed.
fn closing_brace(code: &str) -> Option<usize> {
    let mut depth = 0;
    code.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })
}

/// `text` with a space for each byte of those, so that a place in the result is the same place in `text`.
fn blank_out_comments_and_strings(text: &str) -> String {
    let mut code = String::with_capacity(text.len());
    while let Some(start) = text[code.len()..].find(['/', '"']) {
        code += &text[code.len()..][..start];
        let rest = &text[code.len()..];
        let line = rest.lines().next().unwrap_or_default();
        let len = match rest.as_bytes() {
            [b'/', b'/', ..] => line.len(),
            [b'/', b'*', ..] => rest[2..].find("*/").map_or(rest.len(), |end| end + 4),
            [b'"', ..] => line[1..].find('"').map_or(line.len(), |end| end + 2),
            _ => 1,
        };
        code.extend(std::iter::repeat_n(' ', len));
    }
    code += &text[code.len()..];
    code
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
