//! What the text of a PTX module says of its kernels.

/// One kernel, from its name to the next kernel's.
#[derive(Clone, Copy)]
pub struct Entry<'a>(&'a str);

pub fn entries(ptx: &str) -> impl Iterator<Item = Entry<'_>> {
    ptx.split(".entry").skip(1).map(|text| Entry(text.trim_start()))
}

impl<'a> Entry<'a> {
    pub fn name(self) -> &'a str {
        self.0.split(|letter: char| letter == '(' || letter.is_whitespace()).next().unwrap_or_default()
    }

    /// The size of each parameter, or `None` if their list is not whole.
    pub fn parameter_sizes(self) -> Option<Vec<usize>> {
        let head = without_comments(self.0.split_once('{')?.0);
        head.split(".param").skip(1).map(|rest| declared_bytes(rest.split([',', ')']).next()?)).collect()
    }

    /// The most threads that its launch bounds allow a block.
    pub fn max_block_threads(self) -> Option<u32> {
        let head = without_comments(self.0.split_once('{')?.0);
        let extents = [".maxntid", ".reqntid"].into_iter().find_map(|bound| head.split_once(bound))?.1;
        extents.split('.').next()?.split(',').map(|extent| extent.trim().parse::<u32>().ok()).product()
    }

    /// The static shared memory that its own body declares.
    pub fn shared_bytes(self) -> usize {
        let body = without_comments(self.0.split("\n}").next().unwrap_or_default());
        body.lines().filter_map(|line| declared_bytes(line.trim_start().strip_prefix(".shared")?)).sum()
    }
}

fn without_comments(text: &str) -> String {
    text.lines().flat_map(|line| [line.split("//").next().unwrap_or_default(), "\n"]).collect()
}

/// The size of a variable such as `.align 4 .b8 pair[8]`.
fn declared_bytes(declaration: &str) -> Option<usize> {
    let bits = |word: &str| word.strip_prefix(['b', 'u', 's', 'f'])?.parse::<usize>().ok();
    let bits = declaration.split(['.', ' ', '\t']).find_map(bits)?;
    let lengths = declaration.split('[').skip(1).map(|rest| rest.split_once(']')?.0.trim().parse::<usize>().ok());
    lengths.chain([Some(bits / 8)]).try_fold(1usize, |bytes, factor| bytes.checked_mul(factor?))
}
