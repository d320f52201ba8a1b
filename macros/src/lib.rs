//! The attribute macros of [dista](https://docs.rs/dista). Use them through that crate.

mod actor;
mod signature;
mod task;
mod types;

use proc_macro::TokenStream;
use proc_macro2::TokenStream as Tokens;
use quote::quote;

/// Lets a free function be called remotely, as `name::remote(client, arguments..)`.
///
/// The function stays as it is. It takes up to 12 owned parameters, after an optional `&Client`
/// that the worker supplies. If it returns a `Result`, its error comes out of `get`. If it returns
/// a `Vec`, `name::remote_many(client, arguments.., count)` gives a ref for each element.
#[proc_macro_attribute]
pub fn task(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, task::task, task::added_type)
}

/// Runs a function once in each worker, before its first task.
///
/// It takes no parameters, and returns nothing or a `Result<(), E>`. If it fails, so does every
/// call on that worker.
#[proc_macro_attribute]
pub fn setup(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, task::setup, |_| None)
}

/// Makes a type an actor. On `impl Name`, it adds `NameHandle`.
///
/// The handle is a `Copy` serde value with the block's constructors (functions that return `Self`
/// or a `Result` of it) and its `&self` and `&mut self` methods. Each takes a `&Client` first.
/// Helpers go in a second, plain `impl`.
#[proc_macro_attribute]
pub fn actor(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, actor::actor, actor::added_type)
}

/// Keeps `item`, even if it is refused, so that one mistake gives one error.
///
/// For the same reason the type that `expand` would have added is defined in terms of the error:
/// the compiler says nothing more about the uses of such a type.
fn beside<T: syn::parse::Parse>(
    options: TokenStream,
    item: TokenStream,
    expand: fn(&T) -> syn::Result<Tokens>,
    added_type: fn(&T) -> Option<syn::Ident>,
) -> TokenStream {
    let options = Tokens::from(options);
    let item = Tokens::from(item);
    let parsed = syn::parse2(item.clone()).map_err(|error| syn::Error::new(error.span(), PLACES));
    let name = parsed.as_ref().ok().and_then(added_type);
    let added = if options.is_empty() {
        parsed.and_then(|parsed| expand(&parsed))
    } else {
        Err(syn::Error::new_spanned(options, NO_OPTIONS))
    };
    let added = match (added.map_err(syn::Error::into_compile_error), name) {
        (Err(error), Some(name)) => quote!(#[allow(warnings)] pub type #name = [(); #error];),
        (Ok(added) | Err(added), _) => added,
    };
    quote!(#item #added).into()
}

const PLACES: &str =
    "`#[dista::task]` and `#[dista::setup]` go on a function, and `#[dista::actor]` on an `impl`";
const NO_OPTIONS: &str =
    "this attribute takes no options; set them on the client, as in `rt.with_retries(0)`";
