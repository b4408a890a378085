//! `#[address_space(..)]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, Ident, ItemStatic, Result, StaticMutability};

pub fn expand(space: &Ident, item: ItemStatic) -> Result<TokenStream> {
    match space.to_string().as_str() {
        "shared" => Ok(shared(&item)),
        "global" => Ok(item.into_token_stream()),
        _ => Err(Error::new(space.span(), "a static can be `shared` or `global`; any other is not supported")),
    }
}

/// Rust has no address spaces. So the static stays a plain one, under a symbol by which `tidegate-build` knows
/// to move it. Being exported, it is never folded into a constant or a local.
fn shared(item: &ItemStatic) -> TokenStream {
    let (runtime, name) = (crate::runtime(), &item.ident);
    let symbol = format!("tidegate_static_{:016x}", crate::unique_number());
    let (described, condition) = match item.mutability {
        StaticMutability::Mut(_) => (quote!(unsafe { #runtime::PlainStatic::mutable(&raw mut #name) }), quote!()),
        _ => (
            quote!(#runtime::PlainStatic::immutable()),
            quote!(const _: () = #runtime::require_atomics(&raw const #name);),
        ),
    };
    quote! {
        #[cfg_attr(target_arch = "nvptx64", unsafe(export_name = #symbol))]
        #item
        #condition

        #[cfg(not(target_arch = "nvptx64"))]
        const _: () = {
            #[#runtime::linkme::distributed_slice(#runtime::PLAIN_STATICS)]
            #[linkme(crate = #runtime::linkme)]
            static LISTED: #runtime::PlainStatic = #described;
        };
    }
}
