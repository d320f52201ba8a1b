//! Sends a long error once, however many results fail with it.
//!
//! Both ends of a link remember the same last few long errors, so a repeat need only say which.

use std::collections::VecDeque;

use super::Settlement;
use crate::error::Error;

const REMEMBERED: usize = 16;

#[derive(Default)]
pub(crate) struct RecentErrors(VecDeque<Error>);

impl RecentErrors {
    /// At the head: makes `settlement` refer to an earlier error, if it can.
    #[inline]
    pub(crate) fn abbreviate(&mut self, settlement: &mut Settlement) {
        let Settlement::Failed(error) = settlement else {
            return;
        };
        match self
            .0
            .iter()
            .position(|earlier| error.follows_from(earlier))
        {
            Some(position) => {
                let dependant = error.dependant().map(Box::from);
                *settlement = Settlement::FailedAgain {
                    position: position as u8,
                    dependant,
                };
            }
            None => self.remember(error),
        }
    }

    /// At the other end: undoes that.
    #[inline]
    pub(crate) fn expand(&mut self, settlement: Settlement) -> Settlement {
        match settlement {
            Settlement::FailedAgain {
                position,
                dependant,
            } => {
                Settlement::Failed(self.0[usize::from(position)].repeated_for(dependant.as_deref()))
            }
            Settlement::Failed(error) => {
                self.remember(&error);
                Settlement::Failed(error)
            }
            other => other,
        }
    }

    fn remember(&mut self, error: &Error) {
        if error.long_text().is_some() {
            self.0.truncate(REMEMBERED - 1);
            self.0.push_front(error.clone());
        }
    }
}
