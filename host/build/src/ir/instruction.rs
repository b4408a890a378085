//! One line of a function.

pub struct Instruction<'a> {
    /// As in `  %sum = `, or only the indentation.
    pub lead: &'a str,
    /// What lies between its commas. The first begins with the opcode.
    pub parts: Vec<&'a str>,
    /// Its place in the source, as in `, !dbg !7`, or nothing.
    pub place: String,
}

impl<'a> Instruction<'a> {
    /// `None` unless its opcode is among those given.
    pub fn parse(line: &'a str, opcodes: &[&str]) -> Option<Self> {
        let rest = line.trim_start();
        let rest = if rest.starts_with('%') { rest.split_once(" = ")?.1 } else { rest };
        opcodes.iter().any(|opcode| rest.starts_with(opcode)).then_some(())?;
        let (metadata, parts): (Vec<_>, _) = split(rest, ',').map(str::trim).partition(|part| part.starts_with('!'));
        let place = metadata.iter().filter(|it| it.starts_with("!dbg ")).map(|it| format!(", {it}")).collect();
        Some(Self { lead: &line[..line.len() - rest.len()], parts, place })
    }

    /// A call in its place.
    pub fn call(&self, result: &str, function: &str, arguments: &[&str]) -> String {
        format!("{}call {result} @{function}({}){}", self.lead, arguments.join(", "), self.place)
    }
}

/// Cuts `text` at each `separator` that is outside brackets and quotes.
pub fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut depth, mut is_quoted) = (0, false);
    text.split(move |symbol| {
        let is_cut = symbol == separator && depth == 0 && !is_quoted;
        match symbol {
            '"' => is_quoted = !is_quoted,
            '(' | '[' | '{' | '<' if !is_quoted => depth += 1,
            ')' | ']' | '}' | '>' if !is_quoted => depth -= 1,
            _ => {}
        }
        is_cut
    })
}
