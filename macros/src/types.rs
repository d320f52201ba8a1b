//! What can be told about a type from how it is written.

use syn::{Error, GenericArgument, Path, PathArguments, Result, Type};

pub(crate) const GENERIC: &str =
    "a remote function cannot be generic: write one for each type that it is called with";

#[derive(Clone, Copy)]
pub(crate) enum Place {
    Parameter,
    Result,
}

/// Refuses, wherever it is in `declared`, what can never cross to another process.
pub(crate) fn refuse_unsendable(declared: &Type, place: Place) -> Result<()> {
    let is_ref = named(declared, "ObjectRef").is_some();
    let text = match (ungrouped(declared), place) {
        (Type::Reference(_), Place::Parameter) => {
            "a parameter cannot be borrowed, because it crosses to another process; declare the \
             owned type (`String`, `Vec<T>`, `T`), for which callers may still pass a reference"
        }
        (Type::Reference(_), Place::Result) => {
            "a result cannot be borrowed, because it crosses to another process; return the owned \
             type (`String`, `Vec<T>`, `T`)"
        }
        (Type::ImplTrait(_), Place::Parameter) => GENERIC,
        (Type::ImplTrait(_), Place::Result) => "a result needs a type that its caller can name",
        (_, Place::Parameter) if is_ref => {
            "an `ObjectRef` cannot be part of a declared parameter; declare `T` and pass an \
             `ObjectRef<T>`, or declare `Vec<T>` and pass a `Vec`, slice or array of refs"
        }
        (_, Place::Result) if is_ref => {
            "an `ObjectRef` cannot be part of a result; return the value that `client.get` gives, \
             or let the caller chain the tasks: a parameter `T` takes an `ObjectRef<T>`, and \
             `Vec<T>` a `Vec`, slice or array of refs"
        }
        (other, _) => {
            for part in children(other) {
                refuse_unsendable(part, place)?;
            }
            return Ok(());
        }
    };
    Err(Error::new_spanned(declared, text))
}

fn children(declared: &Type) -> Vec<&Type> {
    match declared {
        Type::Array(array) => vec![&array.elem],
        Type::Slice(slice) => vec![&slice.elem],
        Type::Tuple(tuple) => tuple.elems.iter().collect(),
        Type::Path(path) => type_arguments(&path.path).collect(),
        _ => Vec::new(),
    }
}

fn type_arguments(path: &Path) -> impl Iterator<Item = &Type> {
    let arguments = path.segments.last().and_then(|last| match &last.arguments {
        PathArguments::AngleBracketed(arguments) => Some(&arguments.args),
        _ => None,
    });
    arguments
        .into_iter()
        .flatten()
        .filter_map(|argument| match argument {
            GenericArgument::Type(argument) => Some(argument),
            _ => None,
        })
}

/// A type that came through `macro_rules!` is in an invisible group.
pub(crate) fn ungrouped(declared: &Type) -> &Type {
    match declared {
        Type::Group(group) => ungrouped(&group.elem),
        Type::Paren(parenthesised) => ungrouped(&parenthesised.elem),
        other => other,
    }
}

pub(crate) fn is_client(declared: &Type) -> bool {
    matches!(ungrouped(declared), Type::Reference(to) if named(&to.elem, "Client").is_some())
}

pub(crate) fn is_never(declared: &Type) -> bool {
    matches!(ungrouped(declared), Type::Never(_)) || named(declared, "Infallible").is_some()
}

pub(crate) fn is_slice_or_str(declared: &Type) -> bool {
    matches!(ungrouped(declared), Type::Slice(_)) || named(declared, "str").is_some()
}

/// If `declared` is a path that ends in `name`: its first type argument, if it has one.
pub(crate) fn named<'a>(declared: &'a Type, name: &str) -> Option<Option<&'a Type>> {
    let Type::Path(path) = ungrouped(declared) else {
        return None;
    };
    (path.path.segments.last()?.ident == name).then(|| type_arguments(&path.path).next())
}
