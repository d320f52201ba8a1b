//! What the simulation checks of actors, whose records are private to this folder.

use super::Actor;
use crate::head::Head;
use crate::id::Id;

impl Head {
    /// Returns the results that actors pin, each as often as they do.
    pub(in crate::head) fn check_actors(&self) -> Vec<Id> {
        let mut pinned = Vec::new();
        for (&origin, actor) in &self.actors {
            let Actor {
                log,
                host,
                snapshot,
                submissions,
                ..
            } = actor;
            log.iter()
                .for_each(|entry| pinned.extend_from_slice(&entry.inputs));
            pinned.extend(submissions.results(origin));
            pinned.extend(
                snapshot
                    .iter()
                    .filter(|it| it.state.is_some())
                    .map(|it| it.id),
            );
            let Some(host) = host else { continue };
            pinned.extend(
                host.travelling
                    .iter()
                    .map(|travelling| travelling.snapshot.id),
            );
            assert_eq!(self.workers[&host.worker].actor, Some(origin));
            assert!(
                (log.start()..=log.end()).contains(&host.next),
                "{origin} has left its log"
            );
            assert!(!self.crews[&actor.crew].homeless_actors.contains(&origin));
        }
        pinned
    }
}
