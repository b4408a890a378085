//! What can stand in the brackets of `#[kernel(..)]`.

use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{AngleBracketedGenericArguments, Error, Expr, Ident, Result, Token, parenthesized};

#[derive(Default)]
pub struct Options {
    pub max_threads: Option<Expr>,
    pub min_blocks: Option<Expr>,
    pub stack: Option<Expr>,
    pub unrolls: bool,
    pub instances: Vec<AngleBracketedGenericArguments>,
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let mut options = Self::default();
        let value = || input.parse::<Token![=]>().and_then(|_| input.parse()).map(Some);
        while !input.is_empty() {
            let name: Ident = input.parse()?;
            match name.to_string().as_str() {
                "max_threads" => options.max_threads = value()?,
                "min_blocks" => options.min_blocks = value()?,
                "stack" => options.stack = value()?,
                "unroll" => options.unrolls = true,
                "instances" => {
                    let list;
                    parenthesized!(list in input);
                    options.instances.extend(Punctuated::<_, Token![,]>::parse_terminated(&list)?);
                }
                _ => {
                    return Err(Error::new(
                        name.span(),
                        "a kernel takes `max_threads`, `min_blocks`, `stack`, `unroll` and `instances`",
                    ));
                }
            }
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        match &options {
            Self { max_threads: None, min_blocks: Some(blocks), .. } => {
                Err(Error::new_spanned(blocks, "`min_blocks` needs `max_threads` too"))
            }
            _ => Ok(options),
        }
    }
}
