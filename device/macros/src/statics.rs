//! `#[address_space(..)]`. Rust has none, so a static stays a plain one, with a mark by which `tidegate-build` moves it.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, Ident, ItemStatic, Result, StaticMutability};

pub fn expand(space: &Ident, item: ItemStatic) -> Result<TokenStream> {
    match space.to_string().as_str() {
        "shared" => Ok(shared(&item)),
        "constant" => {
            let is_mut = matches!(item.mutability, StaticMutability::Mut(_));
            let section = if is_mut { "tidegate_constant_mut" } else { "tidegate_constant" };
            Ok(quote!(#[cfg_attr(target_arch = "nvptx64", unsafe(link_section = #section))] #item))
        }
        "global" => Ok(item.into_token_stream()),
        _ => Err(Error::new(space.span(), "a static can be `shared`, `constant` or `global`")),
    }
}

/// Being exported, it is never folded into a constant or a local.
///
/// It has no initial value, and a reference to it must not outlive its block. So one that is not `mut` is named through
/// a declaration, which is `unsafe` to use as well.
fn shared(item: &ItemStatic) -> TokenStream {
    let (runtime, ItemStatic { attrs, vis, ident: name, ty, expr, .. }) = (crate::runtime(), item);
    let symbol = format!("tidegate_static_{:016x}", crate::unique_number());
    let definition = match item.mutability {
        StaticMutability::Mut(_) => quote!(#[cfg_attr(target_arch = "nvptx64", unsafe(export_name = #symbol))] #item),
        _ => quote! {
            #[allow(improper_ctypes)]
            unsafe extern "C" {
                #(#attrs)*
                #[link_name = #symbol]
                #vis static #name: #ty;
            }
            const _: () = {
                #[unsafe(export_name = #symbol)]
                static mut STORAGE: #ty = #expr;
            };
        },
    };
    quote! {
        #definition

        #[cfg(not(target_arch = "nvptx64"))]
        const _: () = {
            #[#runtime::linkme::distributed_slice(#runtime::PLAIN_STATICS)]
            #[linkme(crate = #runtime::linkme)]
            static LISTED: #runtime::PlainStatic = unsafe { #runtime::PlainStatic::new(&raw const #name) };
        };
    }
}
