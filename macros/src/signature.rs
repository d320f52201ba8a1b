//! Reads a function's signature, and writes the code that tasks, constructors and methods share.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, FnArg, Ident, Pat, PatIdent, Result, ReturnType, Type};

use crate::types::{
    GENERIC, Place, is_client, is_never, is_slice_or_str, named, refuse_unsendable,
};

const MAX_PARAMETERS: usize = 12;

pub(crate) struct Signature {
    pub(crate) name: Ident,
    takes_client: bool,
    parameters: Vec<Parameter>,
    /// The `T` of the `ObjectRef<T>` that a call returns.
    pub(crate) value: Type,
    is_fallible: bool,
}

struct Parameter {
    name: Ident,
    /// Without the `Arc`, if it is shared.
    value: Type,
    is_shared: bool,
}

/// A name that cannot collide with the user's.
pub(crate) fn private(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

impl Signature {
    pub(crate) fn parse(signature: &syn::Signature) -> Result<Self> {
        refuse_special(signature)?;
        let typed = signature.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(typed) => Some(typed),
            FnArg::Receiver(_) => None,
        });
        let mut typed = typed.peekable();
        let takes_client = typed.next_if(|first| is_client(&first.ty)).is_some();
        let parameters = typed
            .enumerate()
            .map(Parameter::parse)
            .collect::<Result<Vec<_>>>()?;
        if let Some(extra) = parameters.get(MAX_PARAMETERS) {
            let text = "a remote function takes at most 12 parameters; group some in a struct";
            return Err(Error::new_spanned(&extra.value, text));
        }

        let unit = || syn::parse_quote!(());
        let returned = match &signature.output {
            ReturnType::Default => unit(),
            ReturnType::Type(_, returned) => (**returned).clone(),
        };
        let (value, is_fallible) = match named(&returned, "Result") {
            Some(value) => (value.cloned().unwrap_or_else(unit), true),
            None => (returned, false),
        };
        // serde cannot carry `!`, and a call that gives no value needs no type for one.
        let value = if is_never(&value) { unit() } else { value };
        refuse_unsendable(&value, Place::Result)?;
        // This comes last, because the error about a borrow explains a lifetime better.
        if !signature.generics.params.is_empty() {
            return Err(Error::new_spanned(&signature.generics, GENERIC));
        }
        Ok(Self {
            name: signature.ident.clone(),
            takes_client,
            parameters,
            value,
            is_fallible,
        })
    }

    pub(crate) fn is_bare(&self) -> bool {
        !self.takes_client && self.parameters.is_empty()
    }

    /// A type parameter for each argument, which the compiler infers.
    pub(crate) fn markers(&self) -> Vec<Ident> {
        (0..self.parameters.len())
            .map(|n| format_ident!("How{n}"))
            .collect()
    }

    /// The generics and the parameters of the function that makes the remote call.
    pub(crate) fn remote_parameters(&self) -> (TokenStream, TokenStream) {
        let markers = self.markers();
        let names = self.parameters.iter().map(|parameter| &parameter.name);
        let values = self.parameters.iter().map(|parameter| &parameter.value);
        let client = private("client");
        (
            quote!(<#(#markers),*>),
            quote!(#client: &::dista::Client #(, #names: impl ::dista::Argument<#values, #markers>)*),
        )
    }

    /// Enters the function in the table, and evaluates to its entry.
    ///
    /// On the worker, `callee` is called with `receiver` and the arguments, and its value goes to
    /// `finish`.
    pub(crate) fn entry(&self, entry: Entry<'_>) -> TokenStream {
        let Entry {
            table_name,
            callee,
            receiver,
            persistence,
            finish,
        } = entry;
        let call = private("call");
        let client = private("client");
        let value = private("value");
        let locals: Vec<_> = (0..self.parameters.len())
            .map(|n| private(&format!("argument{n}")))
            .collect();
        let takes = self.parameters.iter().map(Parameter::take);
        let make_client = self
            .takes_client
            .then(|| quote!(let #client = #call.client();));
        let pass_client = self.takes_client.then(|| quote!(&#client,));
        let result = self.unwrapped(quote!(#callee(#receiver #pass_client #(#locals),*)));

        let values = self.parameters.iter().map(|parameter| &parameter.value);
        let returned = &self.value;
        let text = quote!((#(#values),*) -> #returned)
            .to_string()
            .replace(char::is_whitespace, "");
        let position = quote_spanned!(self.name.span()=> (::core::line!(), ::core::column!()));
        quote! {{
            use ::dista::__private::traits::*;
            static __FUNCTION: ::dista::__private::Function = ::dista::__private::Function::new(
                ::core::concat!(::core::module_path!(), "::", #table_name),
                #text,
                #position,
                |#call| {
                    #(let #locals = #takes?;)*
                    #make_client
                    let #value = #result;
                    #finish
                },
                || #persistence,
            );
            #[::dista::__private::linkme::distributed_slice(::dista::__private::DISTA_FUNCTIONS)]
            #[linkme(crate = ::dista::__private::linkme)]
            static __ENTRY: &::dista::__private::Function = &__FUNCTION;
            &__FUNCTION
        }}
    }

    /// A `Submission` of `function` with the remote function's parameters bound.
    pub(crate) fn submission(&self, function: &TokenStream) -> TokenStream {
        let client = private("client");
        let names = self.parameters.iter().map(|p| &p.name);
        let values = self.parameters.iter().map(|parameter| &parameter.value);
        quote!(::dista::__private::Function::call(#function, #client)#(.with::<#values, _>(&#names))*)
    }

    /// Gives the function's value as the call's result.
    pub(crate) fn give(&self) -> TokenStream {
        let call = private("call");
        let value = private("value");
        let returned = &self.value;
        self.with_result(quote_spanned! {returned.span()=> {
            let result = #value;
            ::dista::__private::Type::<#returned>::THIS.give(#call, result)
        }})
    }

    /// Sends `submission` by its method `send`, for a ref to the function's value.
    pub(crate) fn send(
        &self,
        submission: &TokenStream,
        send: &str,
        to: TokenStream,
    ) -> TokenStream {
        let send = Ident::new(send, self.value.span());
        self.with_result(quote!(#submission.#send(#to)))
    }

    /// Puts a check that the result can be sent before `code`, so that the user sees one error.
    ///
    /// The compiler reports only the first failure at a span in each body, which is this check's.
    /// The caller's and the worker's reports are then equal, and it merges them.
    fn with_result(&self, code: TokenStream) -> TokenStream {
        let returned = &self.value;
        quote_spanned! {returned.span()=>
            ::dista::__private::Type::<#returned>::THIS.require_data();
            #code
        }
    }

    /// The value of `invoke`, or an early return with its error.
    pub(crate) fn unwrapped(&self, invoke: TokenStream) -> TokenStream {
        let error = private("error");
        let returned = &self.value;
        if self.is_fallible {
            // `new` is not called in the closure, where an error of type `!` would lose its type.
            quote_spanned! {returned.span()=>
                #invoke
                    .map_err(::dista::__private::Failure::new)
                    .map_err(|#error| (&&&#error).convert())?
            }
        } else {
            quote_spanned! {returned.span()=> {
                ::dista::__private::Type::<#returned>::THIS.refuse_result();
                #invoke
            }}
        }
    }
}

pub(crate) struct Entry<'a> {
    pub(crate) table_name: &'a str,
    pub(crate) callee: TokenStream,
    pub(crate) receiver: TokenStream,
    pub(crate) persistence: TokenStream,
    pub(crate) finish: TokenStream,
}

impl Parameter {
    fn parse((position, typed): (usize, &syn::PatType)) -> Result<Self> {
        if is_client(&typed.ty) {
            return Err(Error::new_spanned(
                &typed.ty,
                "`&Client` must be the first parameter",
            ));
        }
        refuse_unsendable(&typed.ty, Place::Parameter)?;
        let name = match &*typed.pat {
            // A capital begins the name of a unit struct, which is no variable.
            Pat::Ident(PatIdent { ident, .. })
                if !ident.to_string().starts_with(char::is_uppercase) =>
            {
                ident.clone()
            }
            _ => private(&format!("argument{position}")),
        };
        let shared = named(&typed.ty, "Arc").flatten();
        if let Some(unowned) = shared.filter(|shared| is_slice_or_str(shared)) {
            let text = "a shared parameter holds an owned type: `Arc<Vec<T>>` or `Arc<String>`";
            return Err(Error::new_spanned(unowned, text));
        }
        Ok(Self {
            name,
            value: shared.unwrap_or(&typed.ty).clone(),
            is_shared: shared.is_some(),
        })
    }

    fn take(&self) -> TokenStream {
        let call = private("call");
        let value = &self.value;
        let take =
            quote_spanned!(value.span()=> ::dista::__private::Type::<#value>::THIS.take(#call));
        if self.is_shared {
            quote_spanned!(value.span()=> #call.take_shared(|#call| #take))
        } else {
            take
        }
    }
}

fn refuse_special(signature: &syn::Signature) -> Result<()> {
    let refuse = |tokens: &dyn ToTokens, text| Err(Error::new_spanned(tokens, text));
    if let Some(keyword) = &signature.asyncness {
        refuse(
            keyword,
            "a remote function cannot be async: it runs on a thread, and may block",
        )
    } else if let syn::Safety::Unsafe(keyword) = &signature.safety {
        refuse(
            keyword,
            "a remote function cannot be unsafe: no caller is there to vouch for it",
        )
    } else {
        Ok(())
    }
}
