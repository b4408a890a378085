//! One instruction: what it sets, from what, and which memory it touches.

use tidegate_ptx::{code, words};

/// What may come between an access's name and its address space.
const ORDERINGS: &[&str] =
    &["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "cluster", "gpu", "sys"];

#[derive(Clone, Copy)]
pub struct Instruction<'a> {
    /// Whatever comes before it on its line, such as a brace or a predicate.
    pub lead: &'a str,
    /// As in `ld.global.b32`.
    pub opcode: &'a str,
    pub operands: &'a str,
}

impl<'a> Instruction<'a> {
    /// Those on a line, of which `asm!` can have several.
    pub fn on(line: &'a str) -> impl Iterator<Item = Self> {
        code(line).split_inclusive(';').filter_map(Self::parse)
    }

    /// `statement` ends with its semicolon.
    pub fn parse(statement: &'a str) -> Option<Self> {
        let rest = statement.strip_suffix(';')?.trim_start_matches(['{', '}', ' ', '\t']);
        let rest = if rest.starts_with('@') { rest.split_once(char::is_whitespace)?.1.trim_start() } else { rest };
        let (opcode, operands) = rest.split_once(char::is_whitespace).filter(|_| !rest.starts_with('.'))?;
        Some(Self { lead: &statement[..statement.len() - 1 - rest.len()], opcode, operands: operands.trim() })
    }

    pub fn name(self) -> &'a str {
        self.opcode.split('.').next().unwrap_or_default()
    }

    /// The operand that it sets, and the rest. A store sets none.
    fn sides(self) -> (&'a str, &'a str) {
        match self.operands.as_bytes().first() {
            Some(b'[') => ("", self.operands),
            Some(b'{') => self.operands.split_once('}').unwrap_or_default(),
            _ => self.operands.split_once(',').unwrap_or_default(),
        }
    }

    pub fn outputs(self) -> impl Iterator<Item = &'a str> {
        words(self.sides().0)
    }

    /// Registers, symbols and numbers.
    pub fn inputs(self) -> impl Iterator<Item = &'a str> + Clone {
        words(self.sides().1)
    }

    /// The register or symbol in the brackets of a load, a store or an atomic.
    pub fn address(self) -> Option<&'a str> {
        let is_access = ["ld", "ldu", "st", "atom", "red"].contains(&self.name());
        words(self.operands.split_once('[').filter(|_| is_access)?.1).next()
    }

    /// Whether an access says which address space it goes to.
    pub fn has_space(self) -> bool {
        let spaces = ["global", "shared", "local", "param", "const"];
        self.opcode.split(['.', ':']).any(|part| spaces.contains(&part))
    }

    /// The opcode of this access for another address space, or with none, for a generic address.
    pub fn opcode_for(self, space: Option<&str>) -> String {
        let mut parts: Vec<_> = self.opcode.split('.').filter(|part| !["global", "nc"].contains(part)).collect();
        let place = 1 + parts[1..].iter().take_while(|part| ORDERINGS.contains(part)).count();
        parts.splice(place..place, space);
        parts.join(".")
    }
}
