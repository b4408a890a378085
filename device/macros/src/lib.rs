//! The attributes of `tidegate-device`, which re-exports and documents them.
//!
//! They only parse. What they expand to calls ordinary code, in that crate's `gpu/entry.rs` and `description.rs`.

mod kernel;
mod options;
mod statics;

use std::env;
use std::hash::Hasher;
use std::sync::atomic::{AtomicU64, Ordering};

use proc_macro::TokenStream;
use proc_macro_crate::{FoundCrate, crate_name};
use quote::{ToTokens, format_ident, quote};
use syn::{Error, ItemFn, parse_macro_input};

#[expect(missing_docs, reason = "rustdoc would add it to the re-export's")]
#[proc_macro_attribute]
pub fn kernel(options: TokenStream, function: TokenStream) -> TokenStream {
    let (options, function) = (parse_macro_input!(options), parse_macro_input!(function));
    kernel::expand(options, function).unwrap_or_else(Error::into_compile_error).into()
}

#[expect(missing_docs, reason = "rustdoc would add it to the re-export's")]
#[proc_macro_attribute]
pub fn address_space(space: TokenStream, item: TokenStream) -> TokenStream {
    let (space, item) = (parse_macro_input!(space), parse_macro_input!(item));
    statics::expand(&space, item).unwrap_or_else(Error::into_compile_error).into()
}

/// Gives a function its body on the GPU only. On the simulated device, calling it panics.
#[proc_macro_attribute]
pub fn gpu_only(_: TokenStream, function: TokenStream) -> TokenStream {
    let function = parse_macro_input!(function as ItemFn);
    let ItemFn { attrs, vis, sig, .. } = &function;
    let refusal = format!("`{}` is `#[gpu_only]`, so the simulated device cannot run it", sig.ident);
    quote! {
        #[cfg(target_arch = "nvptx64")]
        #function

        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(unused)]
        #(#attrs)* #vis #sig { ::core::panic!(#refusal) }
    }
    .into()
}

/// Keeps a `no_mangle` function in the PTX although no kernel calls it. All of them are kept, so this adds nothing.
#[proc_macro_attribute]
pub fn externally_visible(_: TokenStream, function: TokenStream) -> TokenStream {
    function
}

/// A `u64` that no other use of this macro gives, in this crate or another.
#[doc(hidden)]
#[proc_macro]
pub fn unique(_: TokenStream) -> TokenStream {
    unique_number().into_token_stream().into()
}

/// A place in the source would not do, since a macro that is used twice has one place.
fn unique_number() -> u64 {
    static USES: AtomicU64 = AtomicU64::new(0);
    let mut hasher = fnv::FnvHasher::default();
    for variable in ["CARGO_PKG_NAME", "CARGO_PKG_VERSION", "CARGO_CRATE_NAME"] {
        hasher.write(env::var(variable).unwrap_or_default().as_bytes());
    }
    hasher.finish().wrapping_add(USES.fetch_add(1, Ordering::SeqCst))
}

/// What the user's crate calls `tidegate-device`. Users of rust-cuda's API call it `cuda_std`.
fn device_crate() -> syn::Ident {
    match crate_name("tidegate-device") {
        Ok(FoundCrate::Name(name)) => format_ident!("{name}"),
        _ => format_ident!("tidegate_device"),
    }
}

/// The path of that crate's hidden module.
fn runtime() -> proc_macro2::TokenStream {
    let name = device_crate();
    quote!(::#name::__private)
}
