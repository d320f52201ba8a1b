//! `#[task]` and `#[setup]`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Error, Ident, ItemFn, Result, Visibility};

use crate::signature::{Entry, Signature, private};

pub(crate) fn added_type(function: &ItemFn) -> Option<Ident> {
    function
        .sig
        .receiver()
        .is_none()
        .then(|| function.sig.ident.clone())
}

/// Adds a type of the function's name. Functions and types do not share a namespace, so one
/// `use` brings in both.
pub(crate) fn task(function: &ItemFn) -> Result<TokenStream> {
    if let Some(receiver) = function.sig.receiver() {
        let text = "a task is a free function; for methods, put `#[dista::actor]` on the `impl`";
        return Err(Error::new_spanned(receiver, text));
    }
    let signature = Signature::parse(&function.sig)?;
    let Signature { name, value, .. } = &signature;
    let visibility = &function.vis;
    let entry = signature.entry(Entry {
        table_name: &name.unraw().to_string(),
        callee: quote!(#name),
        receiver: TokenStream::new(),
        persistence: quote!(::core::option::Option::None),
        finish: signature.give(),
    });
    let (generics, parameters) = signature.remote_parameters();
    let submission = signature.submission(&quote!(Self::entry()));
    let send = signature.send(&submission, "task", TokenStream::new());
    let markers = signature.markers();
    let count = private("count");
    let (holder, definition) = holder(name, visibility);
    Ok(quote! {
        #definition

        #[allow(dead_code, unreachable_code, clippy::all, clippy::pedantic)]
        impl #holder {
            fn entry() -> &'static ::dista::__private::Function #entry

            /// Calls the task, and returns at once with a ref to its result.
            #visibility fn remote #generics(#parameters) -> ::dista::ObjectRef<#value> {
                #send
            }

            /// If the task returns a `Vec`: calls it, and returns at once with a ref for each of
            /// the `count` elements that it must return.
            #visibility fn remote_many<#(#markers,)* ThePart, HowPart>(#parameters, #count: usize)
                -> ::std::vec::Vec<::dista::ObjectRef<ThePart>>
            where
                #value: ::dista::__private::Parts<ThePart>,
                ThePart: ::dista::Data<HowPart>,
            {
                #submission.parts::<ThePart, HowPart>(#count)
            }
        }
    })
}

/// The type that holds a task's functions: its private name, and its definition.
///
/// The task's own name is only an alias, which our code never uses. If a module has that name too,
/// the compiler then reports the clash once, and not again at each use in our code.
fn holder(name: &Ident, visibility: &Visibility) -> (Ident, TokenStream) {
    let holder = format_ident!("__dista_{}", name.unraw(), span = name.span());
    let doc = format!("Remote calls of [`{}()`].", name.unraw());
    let alias = quote_spanned!(name.span()=> type #name = #holder;);
    let definition = quote! {
        #[cfg(not(doc))]
        #[doc(hidden)]
        #[allow(non_camel_case_types, dead_code)]
        #[derive(::core::fmt::Debug, ::core::clone::Clone, ::core::marker::Copy)]
        #visibility struct #holder {}

        #[cfg(not(doc))]
        #[doc = #doc]
        #[allow(non_camel_case_types, dead_code)]
        #visibility #alias

        // rustdoc does not list the functions of a hidden type, so it gets the two the other way.
        #[cfg(doc)]
        #[doc = #doc]
        #[allow(non_camel_case_types)]
        #visibility struct #name {}

        #[cfg(doc)]
        #[doc(hidden)]
        #[allow(non_camel_case_types)]
        type #holder = #name;
    };
    (holder, definition)
}

pub(crate) fn setup(function: &ItemFn) -> Result<TokenStream> {
    let signature = Signature::parse(&function.sig)?;
    if !signature.is_bare() || function.sig.receiver().is_some() {
        return Err(Error::new_spanned(
            &function.sig.inputs,
            "a setup function takes no parameters",
        ));
    }
    let name = &signature.name;
    let text = name.unraw().to_string();
    let result = signature.unwrapped(quote!(#name()));
    let run = quote_spanned!(name.span()=> || ::core::result::Result::Ok(#result));
    Ok(quote! {
        #[allow(unused_imports, clippy::all, clippy::pedantic)]
        const _: () = {
            use ::dista::__private::traits::*;
            #[::dista::__private::linkme::distributed_slice(::dista::__private::DISTA_SETUPS)]
            #[linkme(crate = ::dista::__private::linkme)]
            static __SETUP: ::dista::__private::Setup = ::dista::__private::Setup {
                name: ::core::concat!(::core::module_path!(), "::", #text),
                run: #run,
            };
        };
    })
}
