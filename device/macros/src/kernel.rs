//! `#[kernel]`: for the GPU, the function and an entry for each instance; for the host, its description.

use std::hash::Hasher;
use std::{env, io};

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::visit_mut::VisitMut;
use syn::{Error, Expr, FnArg, GenericArgument, GenericParam, Ident, ItemFn, Lifetime, Pat, Result, ReturnType, Type};
use tidegate_stamp::Package;

use crate::options::Options;

struct Kernel {
    function: ItemFn,
    options: Options,
    /// Each parameter's name, and its type with the lifetimes elided.
    parameters: Vec<(String, Type)>,
    instances: Vec<Instance>,
    origin: Origin,
    /// Tells it from a function of the same path in another of the package's crates, such as its program.
    digest: String,
    runtime: TokenStream,
}

/// A kernel that is not generic has one, with no arguments.
struct Instance {
    entry: String,
    arguments: Vec<GenericArgument>,
}

/// What the kernel is being compiled from.
struct Origin {
    stamp: String,
    features: Vec<String>,
    files: Vec<String>,
}

pub fn expand(options: Options, mut function: ItemFn) -> Result<TokenStream> {
    let signature = &function.sig;
    if let ReturnType::Type(_, output) = &signature.output {
        return Err(Error::new_spanned(output, "a kernel returns nothing; write its result to an argument"));
    }
    if let Some(word) = &signature.asyncness {
        return Err(Error::new_spanned(word, "a kernel cannot be `async`"));
    }
    let parameters = signature.inputs.iter().enumerate().map(parameter).collect::<Result<_>>()?;
    let instances = instances(&function, &options)?;
    let origin = Origin::of_this_crate().map_err(|error| Error::new(Span::call_site(), error))?;

    // These belong to the entry, which is made here.
    function.sig.abi = None;
    function
        .attrs
        .retain(|attribute| !["inline", "no_mangle", "unsafe"].iter().any(|it| attribute.path().is_ident(it)));

    let kernel = Kernel {
        digest: digest(&function),
        function,
        options,
        parameters,
        instances,
        origin,
        runtime: crate::runtime(),
    };
    let (function, description, files) = (&kernel.function, kernel.description(), &kernel.origin.files);
    let entries = kernel.instances.iter().map(|instance| kernel.entry(instance));
    Ok(quote! {
        #[cfg(target_arch = "nvptx64")]
        #[inline(always)]
        #[allow(clippy::too_many_arguments)]
        #function

        #(#[cfg(target_arch = "nvptx64")] #entries)*

        #[cfg(not(target_arch = "nvptx64"))]
        #description

        // So that cargo compiles the crate again whenever its stamp would change.
        #(const _: &[u8] = ::core::include_bytes!(#files);)*
    })
}

/// Without the spaces, which the compiler's version may change.
fn digest(ItemFn { sig, block, .. }: &ItemFn) -> String {
    let mut hasher = fnv::FnvHasher::default();
    quote!(#sig #block).to_string().split_whitespace().for_each(|word| hasher.write(word.as_bytes()));
    format!("{:016x}", hasher.finish())
}

fn parameter((position, input): (usize, &FnArg)) -> Result<(String, Type)> {
    struct Elide;
    impl VisitMut for Elide {
        fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
            if lifetime.ident != "static" {
                *lifetime = Lifetime::new("'_", lifetime.span());
            }
        }
    }

    let FnArg::Typed(input) = input else { return Err(Error::new_spanned(input, "a kernel cannot be a method")) };
    let name = match &*input.pat {
        Pat::Ident(binding) => binding.ident.unraw().to_string(),
        _ => format!("parameter {position}"),
    };
    let mut elided = (*input.ty).clone();
    Elide.visit_type_mut(&mut elided);
    Ok((name, elided))
}

/// Its type and constant parameters.
fn generics(function: &ItemFn) -> impl Iterator<Item = (&Ident, &GenericParam)> {
    function.sig.generics.params.iter().filter_map(|parameter| match parameter {
        GenericParam::Type(it) => Some((&it.ident, parameter)),
        GenericParam::Const(it) => Some((&it.ident, parameter)),
        GenericParam::Lifetime(_) => None,
    })
}

fn instances(function: &ItemFn, options: &Options) -> Result<Vec<Instance>> {
    let (name, count) = (function.sig.ident.unraw().to_string(), generics(function).count());
    if options.instances.is_empty() {
        let advice = "list the instances of a generic kernel, as in `#[kernel(instances(<f32, 4>, <f64, 2>))]`";
        let only = (count == 0).then(|| vec![Instance { entry: symbol(&name), arguments: Vec::new() }]);
        return only.ok_or_else(|| Error::new_spanned(&function.sig.generics, advice));
    }
    let instance = |listed: &syn::AngleBracketedGenericArguments| {
        if listed.args.len() != count {
            return Err(Error::new_spanned(listed, format!("`{name}` has {count} type and constant parameter(s)")));
        }
        let spelled = format!("{name} {}", listed.args.to_token_stream()).replace('-', "minus ");
        let words: Vec<_> =
            spelled.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|it| !it.is_empty()).collect();
        Ok(Instance { entry: symbol(&words.join("_")), arguments: listed.args.iter().cloned().collect() })
    };
    options.instances.iter().map(instance).collect()
}

/// An entry's name as PTX can have it: in ASCII, and not one that PTX or a kernel's runtime has taken.
fn symbol(name: &str) -> String {
    const TAKEN: &[&str] = &["A7", "WARP_SZ", "function_name", "inlined_at", "free", "malloc", "memcmp", "vprintf"];
    let spell = |letter: char| if letter.is_ascii() { letter.into() } else { format!("$u{:x}$", u32::from(letter)) };
    let is_taken = TAKEN.contains(&name) || name.starts_with("tidegate_");
    is_taken.then(|| "$".into()).into_iter().chain(name.chars().map(spell)).collect()
}

impl Origin {
    fn of_this_crate() -> io::Result<Self> {
        let folder = env::var_os("CARGO_MANIFEST_DIR").ok_or_else(|| io::Error::other("a kernel is built by cargo"))?;
        let package = Package::at(folder.as_ref())?;
        // A dependency's file counts even where this target leaves it out, and cargo would not notice it.
        let packages = Package::at(folder.as_ref())?.with_local_dependencies()?;
        let files = packages.iter().map(Package::sources).collect::<io::Result<Vec<_>>>()?.concat();
        Ok(Self {
            features: package.features().into_iter().map(String::from).collect(),
            files: files.iter().filter_map(|file| Some(file.to_str()?.into())).collect(),
            stamp: package.stamp()?,
        })
    }
}

fn or_zero(option: &Option<Expr>) -> TokenStream {
    option.as_ref().map_or_else(|| quote!(0), ToTokens::to_token_stream)
}

impl Kernel {
    fn entry(&self, instance: &Instance) -> TokenStream {
        let Self { runtime, digest, origin: Origin { stamp, features, .. }, .. } = self;
        let Instance { entry, arguments } = instance;
        let name = &self.function.sig.ident;
        // Items of the generics' names let the parameters' types and the bounds stand as they were written.
        let aliases = generics(&self.function).zip(arguments).map(|((name, parameter), argument)| match parameter {
            GenericParam::Const(syn::ConstParam { ty, .. }) => quote!(const #name: #ty = #argument;),
            _ => quote!(type #name = #argument;),
        });
        let parameters = self.parameters.iter().enumerate().map(|(position, (_, ty))| {
            let (first, second) = (format_ident!("first_{position}"), format_ident!("second_{position}"));
            quote!(#first, #second: #ty;)
        });
        let Options { max_threads, min_blocks, stack, unrolls, .. } = &self.options;
        let numbers = [max_threads, min_blocks, stack].map(or_zero);
        // Whoever binds an `unsafe fn` vouches for what it keeps.
        let launch = if self.function.sig.unsafety.is_some() { quote!(&()) } else { quote!(&::core::mem::drop(())) };
        quote! {
            // When rustc crashes, `tidegate-build` lists the entries by this constant, and leaves some out to find the one.
            #[allow(unexpected_cfgs, dead_code)]
            const _: () = {
                const TIDEGATE_ENTRY: &str = #entry;
                #(#aliases)*
                #[cfg(not(tidegate_without = #entry))]
                #runtime::entry! {
                    #entry calls #name::<#(#arguments),*>, (#(#parameters)*), within(#launch),
                    options(#(#numbers,)* #unrolls), digest(#digest), stamp(#stamp), features(#(#features)*)
                }
            };
        }
    }

    fn description(&self) -> TokenStream {
        let Self { runtime, digest, origin: Origin { stamp, features, .. }, .. } = self;
        let ItemFn { attrs, vis, sig, block } = &self.function;
        let (name, (names, types)): (_, (Vec<_>, Vec<_>)) = (&sig.ident, self.parameters.iter().cloned().unzip());
        let values: Vec<_> =
            (0..types.len()).map(|it| format_ident!("argument_{it}", span = Span::mixed_site())).collect();

        let (own, mut bounded): (Vec<_>, Vec<_>) = generics(&self.function).map(|(it, all)| (it, all.clone())).unzip();
        for parameter in &mut bounded {
            if let GenericParam::Type(parameter) = parameter {
                parameter.bounds.push(syn::parse_quote!('static));
            }
        }
        let conditions = &sig.generics.where_clause;
        let instances = self
            .instances
            .iter()
            .map(|Instance { entry, arguments }| quote!((#entry, #runtime::identity(&#name::<#(#arguments),*>))));
        let safety = if sig.unsafety.is_some() { quote!(Unsafe) } else { quote!(Safe) };
        let max_threads = match &self.options.max_threads {
            Some(threads) => quote!(::core::option::Option::Some((#threads) as u32)),
            None => quote!(::core::option::Option::None),
        };
        let stack = or_zero(&self.options.stack);
        quote! {
            #(#attrs)*
            #[allow(mismatched_lifetime_syntaxes, clippy::type_complexity, clippy::multiple_bound_locations)]
            #vis fn #name<#(#bounded),*>(_: &'static ())
                -> #runtime::Entry<(#(#types,)*), fn((#(#types,)*)), #runtime::#safety> #conditions
            {
                #[inline]
                #[allow(clippy::too_many_arguments)]
                #sig #block

                let description = #runtime::Description {
                    path: ::core::concat!(::core::module_path!(), "::", ::core::stringify!(#name)),
                    instance: #runtime::identity(&#name::<#(#own),*>),
                    instances: [#(#instances),*].into(),
                    parameters: &[#(#names),*],
                    max_threads: #max_threads,
                    stack_bytes: (#stack) as usize,
                    function: ::core::concat!(::core::module_path!(), " ", #digest),
                    stamp: #stamp,
                    features: &[#(#[cfg(feature = #features)] #features),*],
                };
                #[allow(unused_unsafe)]
                unsafe { #runtime::Entry::new(description, |(#(#values,)*)| #name::<#(#own),*>(#(#values),*)) }
            }
        }
    }
}
