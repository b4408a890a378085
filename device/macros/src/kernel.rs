//! `#[kernel]`, which has two expansions.
//!
//! For a GPU it keeps the function, and makes an entry for each instance. Comments in the entry's PTX give a hash of its
//! sources, its features and its parameters' layouts.
//!
//! For the host it turns the function into its own description: its parameters' types, the same hash, and a closure that
//! runs one thread. `Module::get` compares the two. The host also gets a type of the kernel's name, and where the
//! crate is built as a shared library, an export for each instance.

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
    parameters: Vec<(Ident, Type)>,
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

    let (digest, runtime) = (digest(&function), crate::runtime());
    let kernel = Kernel { function, options, parameters, instances, origin, digest, runtime };
    let (function, description, files) = (&kernel.function, kernel.description(), &kernel.origin.files);
    let entries = kernel.instances.iter().map(|instance| kernel.entry(instance));
    let exports = kernel.instances.iter().map(|instance| kernel.export(instance));
    // Crates for rust-cuda often have `mod add; pub use add::add;`, which a type of that name would break.
    let kernel_type = (crate::device_crate() != "cuda_std").then(|| kernel.kernel_type());
    Ok(quote! {
        #[cfg(target_arch = "nvptx64")]
        #[inline(always)]
        #[allow(clippy::too_many_arguments)]
        #function

        #(#[cfg(target_arch = "nvptx64")] #entries)*

        #[cfg(not(target_arch = "nvptx64"))]
        #description

        #kernel_type

        #(#[cfg(not(target_arch = "nvptx64"))] #exports)*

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

fn parameter((position, input): (usize, &FnArg)) -> Result<(Ident, Type)> {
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
        Pat::Ident(binding) => binding.ident.clone(),
        _ => format_ident!("parameter_{position}"),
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
    /// Items of the generics' names, which let the parameters' types and the options stand as they were written.
    fn aliases(&self, instance: &Instance) -> TokenStream {
        let alias = |((name, parameter), argument): ((_, &_), _)| match parameter {
            GenericParam::Const(syn::ConstParam { ty, .. }) => quote!(const #name: #ty = #argument;),
            _ => quote!(type #name = #argument;),
        };
        generics(&self.function).zip(&instance.arguments).map(alias).collect()
    }

    /// The names of its generics, and their declarations, in which each type is also `'static`.
    fn static_generics(&self) -> (Vec<&Ident>, Vec<GenericParam>) {
        let declare = |(name, parameter): (_, &GenericParam)| {
            let mut parameter = parameter.clone();
            if let GenericParam::Type(parameter) = &mut parameter {
                parameter.bounds.push(syn::parse_quote!('static));
            }
            (name, parameter)
        };
        generics(&self.function).map(declare).unzip()
    }

    /// A name for each parameter, as in `Arg0, Arg1`.
    fn numbered(&self, prefix: &str) -> Vec<Ident> {
        (0..self.parameters.len()).map(|it| format_ident!("{prefix}{it}", span = Span::mixed_site())).collect()
    }

    /// As in `x, y`.
    fn parameter_names(&self) -> String {
        Vec::from_iter(self.parameters.iter().map(|(name, _)| name.unraw().to_string())).join(", ")
    }

    fn entry(&self, instance: &Instance) -> TokenStream {
        let Self { runtime, digest, origin: Origin { stamp, features, .. }, .. } = self;
        let Instance { entry, arguments } = instance;
        let name = &self.function.sig.ident;
        let aliases = self.aliases(instance);
        let (firsts, seconds) = (self.numbered("first_"), self.numbered("second_"));
        let (positions, types) = (0..self.parameters.len(), self.parameters.iter().map(|(_, ty)| ty));
        let Options { max_threads, min_blocks, stack, unrolls, .. } = &self.options;
        let numbers = [max_threads, min_blocks, stack].map(or_zero);
        // Whoever binds an `unsafe fn` vouches for what it keeps.
        let launch = if self.function.sig.unsafety.is_some() { quote!(&()) } else { quote!(&::core::mem::drop(())) };
        quote! {
            // When rustc crashes, `tidegate-build` lists the entries by this constant, and leaves some out to find the one.
            #[allow(unexpected_cfgs, dead_code)]
            const _: () = {
                const TIDEGATE_ENTRY: &str = #entry;
                #aliases
                #[cfg(not(tidegate_without = #entry))]
                #runtime::entry! {
                    #entry calls #name::<#(#arguments),*>, (#(#positions #firsts, #seconds: #types;)*), within(#launch),
                    options(#(#numbers,)* #unrolls), digest(#digest), stamp(#stamp), features(#(#features)*)
                }
            };
        }
    }

    fn description(&self) -> TokenStream {
        let Self { runtime, digest, origin: Origin { stamp, features, .. }, .. } = self;
        let ItemFn { attrs, vis, sig, block } = &self.function;
        let (name, names) = (&sig.ident, self.parameter_names());
        let types: Vec<_> = self.parameters.iter().map(|(_, ty)| ty).collect();
        let values = self.numbered("argument_");

        let (own, bounded) = self.static_generics();
        let conditions = &sig.generics.where_clause;
        let instances = self
            .instances
            .iter()
            .map(|Instance { entry, arguments }| quote!((#entry, #runtime::identity(&#name::<#(#arguments),*>))));
        let safety = if sig.unsafety.is_some() { quote!(Unsafe) } else { quote!(Safe) };
        let max_threads =
            self.options.max_threads.clone().unwrap_or_else(|| syn::parse_quote!(::core::primitive::u32::MAX));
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
                    parameters: #names,
                    max_threads: (#max_threads) as u32,
                    stack_bytes: (#stack) as usize,
                    function: ::core::concat!(::core::module_path!(), " ", #digest),
                    stamp: #stamp,
                    features: [#(#[cfg(feature = #features)] #features),*].into(),
                };
                #[allow(unused_unsafe)]
                unsafe { #runtime::Entry::new(description, |(#(#values,)*)| #name::<#(#own),*>(#(#values),*)) }
            }
        }
    }

    fn export(&self, instance: &Instance) -> TokenStream {
        let (runtime, name, aliases) = (&self.runtime, &self.function.sig.ident, self.aliases(instance));
        let (Instance { entry, arguments }, positions) = (instance, 0..self.parameters.len());
        let types: Vec<_> = self.parameters.iter().map(|(_, ty)| ty).collect();
        let kernel = quote!(#name::<#(#arguments),*>(&()));
        let [function, raw] = ["function", "raw"].map(|name| Ident::new(name, Span::mixed_site()));
        quote! {
            #[allow(unexpected_cfgs, dead_code, unused_braces, unused_imports, unused_variables)]
            const _: () = {
                #[cfg(tidegate_library)]
                #[#runtime::linkme::distributed_slice(#runtime::EXPORTED)]
                #[linkme(crate = #runtime::linkme)]
                static __TIDEGATE_EXPORT: fn() -> #runtime::ExportedKernel = || {
                    use #runtime::NotExported as _;
                    #aliases
                    let parameters = [#(#runtime::Probe::<#types, _>::exported()),*].into();
                    unsafe { #runtime::ExportedKernel::new(#kernel, #entry, parameters, |#function, #raw| {
                        #function((#(#runtime::Probe::<#types, _>::read(#raw[#positions]),)*))
                    }) }
                };
            };
        }
    }

    /// The enum of the kernel's name. Its generics are the kernel's, and then the type of each field of `Args`.
    fn kernel_type(&self) -> TokenStream {
        let (runtime, ItemFn { vis, sig, .. }, names) = (&self.runtime, &self.function, self.parameter_names());
        let (name, conditions) = (&sig.ident, &sig.generics.where_clause);
        let (own, bounded) = self.static_generics();
        let (fields, types): (Vec<_>, Vec<_>) = self.parameters.iter().cloned().unzip();
        let (arguments, values, positions) = (self.numbered("Arg"), self.numbered("argument_"), 0..fields.len());

        // `Args` is implemented for the first instance alone, so that it needs no generic arguments to launch any.
        let (first, aliases) = (&self.instances[0].arguments, self.aliases(&self.instances[0]));
        let with_defaults = generics(&self.function).zip(first).map(|((name, parameter), argument)| match parameter {
            GenericParam::Const(syn::ConstParam { ty, .. }) => quote!(const #name: #ty = #argument),
            _ => quote!(#name = #argument),
        });
        let own_types: Vec<_> = sig.generics.type_params().map(|parameter| &parameter.ident).collect();
        // A type parameter must be used somewhere.
        let unused = (!own_types.is_empty()).then(
            || quote!(#[doc(hidden)] __Never(::core::convert::Infallible, #(::core::marker::PhantomData<#own_types>),*)),
        );
        let summary =
            format!("The kernel [`{name}()`] as a type, for `KernelOf` and for a launch that names its arguments.");
        quote! {
            #[cfg(not(target_arch = "nvptx64"))]
            #[doc = #summary]
            #[allow(non_camel_case_types, non_snake_case, dead_code, private_interfaces, clippy::manual_non_exhaustive)]
            #[derive(::core::fmt::Debug)]
            #vis enum #name<#(#with_defaults,)* #(#arguments = ()),*> {
                /// What a launch passes.
                Args { #(#[doc = "What is passed for this parameter."] #fields: #arguments),* },
                #unused
            }

            #[cfg(not(target_arch = "nvptx64"))]
            #[allow(dead_code, unused_braces, unused_imports, mismatched_lifetime_syntaxes)]
            #[allow(clippy::multiple_bound_locations, clippy::unused_unit)]
            const _: () = {
                const __IS_POD: &[bool] = {
                    use #runtime::Unknown as _;
                    #aliases
                    &[#(#runtime::Probe::<#types, _>::LAYOUT.kind as u8 == #runtime::Kind::Value as u8),*]
                };

                impl<#(#bounded),*> #runtime::KernelType for #name<#(#own),*> #conditions {
                    type Function = fn(&'static ()) -> (#(#types,)*);
                    type Classes = (#(#runtime::Class<{ __IS_POD[#positions] }>,)*);
                }

                impl<#(#arguments),*> #runtime::IntoTuple for #name<#(#first,)* #(#arguments),*> {
                    type Tuple = (#(#arguments,)*);
                    const NAMES: ::core::option::Option<&'static str> = ::core::option::Option::Some(#names);

                    #[inline(always)]
                    fn into_tuple(self) -> Self::Tuple {
                        let Self::Args { #(#fields: #values),* } = self;
                        (#(#values,)*)
                    }
                }
            };
        }
    }
}
