//! The attribute macros of [dista](https://docs.rs/dista). Use them through that crate.

mod actor;
mod signature;
mod task;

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
    beside(options, item, task::task)
}

/// Runs a function once in each worker, before its first task.
///
/// It takes no parameters, and returns nothing or a `Result<(), E>`. If it fails, so does every
/// call on that worker.
#[proc_macro_attribute]
pub fn setup(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, task::setup)
}

/// Makes a type an actor. On `impl Name`, it adds `NameHandle`.
///
/// The handle is a `Copy` serde value with the block's constructors (functions that return `Self`
/// or a `Result` of it) and its `&self` and `&mut self` methods. Each takes a `&Client` first.
/// Helpers go in a second, plain `impl`.
#[proc_macro_attribute]
pub fn actor(options: TokenStream, item: TokenStream) -> TokenStream {
    beside(options, item, actor::actor)
}

/// Keeps `item`, even if it is refused, so that one mistake gives one error.
fn beside<T: syn::parse::Parse>(
    options: TokenStream,
    item: TokenStream,
    expand: fn(&T) -> syn::Result<Tokens>,
) -> TokenStream {
    let (options, item) = (Tokens::from(options), Tokens::from(item));
    let added = match options.is_empty() {
        true => syn::parse2(item.clone()).and_then(|parsed| expand(&parsed)),
        false => Err(syn::Error::new_spanned(
            options,
            "this attribute takes no options; set them on the client, as in `rt.with_retries(0)`",
        )),
    };
    let added = added.unwrap_or_else(syn::Error::into_compile_error);
    quote!(#item #added).into()
}
