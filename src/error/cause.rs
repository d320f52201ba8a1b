//! Causes of which only the text is left, bounded in number and in size.

use std::error::Error as StdError;
use std::fmt::{self, Display};

pub(super) const MAX_CAUSES: usize = 16;
/// For all the causes of one error together. Its message has them in full, up to its own limit.
pub(super) const MAX_CAUSE_BYTES: usize = 8 << 10;
const ELLIPSIS: &str = "…";

/// Stands in for a source that cannot leave its thread or its process.
#[derive(Debug)]
pub(crate) struct Cause {
    text: String,
    source: Option<Box<Cause>>,
}

impl Cause {
    /// Links `causes`, the outermost first.
    pub(super) fn chain(causes: impl IntoIterator<Item: Display>) -> Option<Self> {
        let mut chain = None;
        for text in bounded_texts(causes).into_iter().rev() {
            let source = chain.map(Box::new);
            chain = Some(Self { text, source });
        }
        chain
    }
}

/// As many texts as the limits allow. One that does not fit is cut short, and is the last.
pub(super) fn bounded_texts(causes: impl IntoIterator<Item: Display>) -> Vec<String> {
    let mut texts = Vec::new();
    let mut room = MAX_CAUSE_BYTES;
    for cause in causes.into_iter().take(MAX_CAUSES) {
        let text = cause.to_string();
        if text.len() > room {
            if let Some(kept) = room.checked_sub(ELLIPSIS.len()) {
                texts.push([&text[..text.floor_char_boundary(kept)], ELLIPSIS].concat());
            }
            break;
        }
        room -= text.len();
        texts.push(text);
    }
    texts
}

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl StdError for Cause {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.source.as_deref()?)
    }
}
