//! Words, comments and declarations.

/// The line without its comment.
pub fn code(line: &str) -> &str {
    line.split_once("//").map_or(line, |(code, _)| code)
}

/// The version of PTX that `text` declares, if it begins with `.version`.
pub fn version(text: &str) -> Option<(u32, u32)> {
    let (major, minor) = text.trim_start().strip_prefix(".version ")?.split_whitespace().next()?.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// The size of a variable such as `.align 4 .b8 pair[8]`.
pub fn declared_bytes(declaration: &str) -> Option<usize> {
    let bits = words(declaration).find_map(|word| word.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok())?;
    let lengths = declaration.split('[').skip(1).map(|rest| rest.split_once(']')?.0.trim().parse::<usize>().ok());
    lengths.chain([Some(bits / 8)]).try_fold(1usize, |bytes, factor| bytes.checked_mul(factor?))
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
