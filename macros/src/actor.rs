//! `#[actor]`.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::{Error, Ident, ImplItem, ImplItemFn, ItemImpl, ReceiverKind, Result, Type};

use crate::signature::{Entry, Signature, private};
use crate::types::{named, ungrouped};

pub(crate) fn added_type(block: &ItemImpl) -> Option<Ident> {
    Actor::of(block).map(|actor| actor.handle())
}

pub(crate) fn actor(block: &ItemImpl) -> Result<TokenStream> {
    if !block.generics.params.is_empty() {
        let text = "an actor cannot be generic: wrap each type that you need in one of its own";
        return Err(Error::new_spanned(&block.generics, text));
    }
    let Some(actor) = Actor::of(block) else {
        return Err(Error::new_spanned(
            &block.self_ty,
            "expected `impl Name`, with no trait",
        ));
    };
    let functions = block.items.iter().filter_map(|item| match item {
        ImplItem::Fn(function) => Some(function),
        _ => None,
    });
    let remote = functions
        .clone()
        .map(|function| actor.function(function))
        .collect::<Result<Vec<_>>>()?;
    if functions
        .clone()
        .all(|function| function.sig.receiver().is_some())
    {
        let text = "an actor needs a constructor: a function here that returns `Self`";
        return Err(Error::new_spanned(actor.declared, text));
    }

    let handle = actor.handle();
    let doc = format!(
        "Calls a remote `{}`. It can be copied, and sent to tasks.",
        actor.name
    );
    Ok(quote! {
        #[doc = #doc]
        #[allow(clippy::unsafe_derive_deserialize)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(::dista::__private::serde::Serialize, ::dista::__private::serde::Deserialize)]
        #[serde(crate = "::dista::__private::serde", transparent)]
        pub struct #handle(::dista::__private::ActorId);

        impl ::dista::__private::Handle for #handle {
            fn actor_id(&self) -> ::dista::__private::ActorId {
                self.0
            }
        }

        #[allow(dead_code, unreachable_code, private_interfaces, private_bounds)]
        #[allow(clippy::all, clippy::pedantic)]
        impl #handle {
            #(#remote)*
        }
    })
}

struct Actor<'a> {
    declared: &'a Type,
    name: &'a Ident,
}

impl<'a> Actor<'a> {
    fn of(block: &'a ItemImpl) -> Option<Self> {
        let (None, Type::Path(path)) = (&block.trait_, ungrouped(&block.self_ty)) else {
            return None;
        };
        Some(Self {
            declared: &block.self_ty,
            name: &path.path.segments.last()?.ident,
        })
    }

    fn handle(&self) -> Ident {
        format_ident!("{}Handle", self.name.unraw(), span = self.name.span())
    }

    /// The handle's counterpart of `function`.
    fn function(&self, function: &ImplItemFn) -> Result<TokenStream> {
        let spelled_out = self.spell_out(function.sig.to_token_stream());
        let signature = Signature::parse(&syn::parse2(spelled_out)?)?;
        let Signature { name, value, .. } = &signature;
        let declared = self.declared;
        let call = private("call");
        let made = private("value");
        let table_name = &format!("{}::{}", self.name.unraw(), name.unraw());
        let callee = quote!(<#declared>::#name);
        let (generics, parameters) = signature.remote_parameters();

        let remote = match function.sig.receiver() {
            Some(receiver) if matches!(receiver.kind, ReceiverKind::Reference(..)) => {
                let submission = signature.submission(&signature.entry(Entry {
                    table_name,
                    callee,
                    receiver: quote!(#call.actor::<#declared>()?,),
                    persistence: quote!(::core::option::Option::None),
                    finish: signature.give(),
                }));
                let send = signature.send(&submission, "method", quote!(self.0));
                quote! {
                    fn #name #generics(&self, #parameters) -> ::dista::ObjectRef<#value> {
                        #send
                    }
                }
            }
            Some(receiver) => {
                let text = "an actor outlives its calls, so a method takes `&self` or `&mut self`";
                return Err(Error::new_spanned(receiver, text));
            }
            None if named(value, &self.name.to_string()).is_some() => {
                let submission = signature.submission(&signature.entry(Entry {
                    table_name,
                    callee,
                    receiver: TokenStream::new(),
                    persistence: quote!((&&&::dista::__private::Type::<#declared>::THIS).persistence()),
                    finish: quote!(#call.set_actor::<#declared>(#made)),
                }));
                quote!(fn #name #generics(#parameters) -> Self { Self(#submission.actor()) })
            }
            None => {
                let text =
                    "this is neither a constructor nor a method; helpers go in a plain `impl`";
                return Err(Error::new_spanned(name, text));
            }
        };
        let is_kept = |attribute: &&syn::Attribute| {
            ["doc", "cfg"]
                .iter()
                .any(|name| attribute.path().is_ident(name))
        };
        let attributes = function.attrs.iter().filter(is_kept);
        let visibility = &function.vis;
        Ok(quote!(#(#attributes)* #visibility #remote))
    }

    /// Replaces `Self`, which in the handle's functions would mean the handle.
    fn spell_out(&self, tokens: TokenStream) -> TokenStream {
        let replace = |token| match token {
            TokenTree::Ident(ident) if ident == "Self" => self.declared.to_token_stream(),
            TokenTree::Group(group) => {
                let mut replaced = Group::new(group.delimiter(), self.spell_out(group.stream()));
                replaced.set_span(group.span());
                replaced.into_token_stream()
            }
            other => other.into(),
        };
        tokens.into_iter().flat_map(replace).collect()
    }
}
