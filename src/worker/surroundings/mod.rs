//! What tasks and their children find around them: variables, input, a working folder, a stack and
//! a share of the cores.

mod cores;
mod environment;
mod folder;
mod stack;
mod terminal;

use std::cell::Cell;
use std::io;
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use nix::sched::{CloneFlags, unshare};

pub(crate) use self::cores::CoreShare;
use self::folder::{Folder, Turns};
pub(super) use self::stack::is_this_stack_enough;
pub(crate) use self::stack::stack_bytes;
use crate::client::Session;
use crate::config::Config;
use crate::id::JobId;
use crate::protocol::{Answer, Query};
use crate::util::lock;

/// With these, a child that is a dista program would take this worker's part, or its ports.
const MEMBERSHIP: [&str; 6] = [
    "DISTA_ROLE",
    "DISTA_HEAD",
    "DISTA_TOKEN",
    "DISTA_TOKEN_FILE",
    "DISTA_ADVERTISE",
    "DISTA_METRICS_PORT",
];

thread_local! {
    /// The job whose call this thread ran last.
    static LAST_JOB: Cell<Option<JobId>> = const { Cell::new(None) };
    static HAS_OWN_FOLDER: Cell<bool> = const { Cell::new(false) };
}

pub(super) struct Surroundings {
    slots: usize,
    neighbours: Neighbours,
    /// Fixed at the first call, by when workers that were started together have joined.
    share: OnceLock<CoreShare>,
    first_folder: Folder,
    /// Where the setup functions left the process, and so where each job starts.
    home: OnceLock<Folder>,
    turns: Mutex<Turns>,
}

/// The workers that share this host.
enum Neighbours {
    Local(usize),
    OnNode(String),
}

impl Surroundings {
    /// Call this once the settings have been read, and before any setup function.
    pub(super) fn prepare(config: &Config, is_local: bool) -> io::Result<Self> {
        environment::change(&MEMBERSHIP.map(|name| (name, None)));
        terminal::detach()?;
        Ok(Self {
            slots: config.slots(),
            neighbours: if is_local {
                Neighbours::Local(config.worker_count())
            } else {
                Neighbours::OnNode(config.node())
            },
            share: OnceLock::new(),
            first_folder: Folder::current(),
            home: OnceLock::new(),
            turns: Mutex::default(),
        })
    }

    /// Limits thread pools to this worker's share, by the workers that there are now.
    pub(super) fn share_cores(&self, session: &Session) -> CoreShare {
        let share = match &self.neighbours {
            Neighbours::Local(count) => CoreShare::local(*count, self.slots),
            Neighbours::OnNode(node) => {
                let stats = session.ask(Query::Status).map(Answer::into_stats);
                let workers = stats.map_or_default(|stats| stats.workers);
                let here = workers.iter().filter(|it| it.node == *node && !it.draining);
                CoreShare::of_host(here.count(), self.slots)
            }
        };
        share.apply_to_process();
        share
    }

    /// This thread is about to run a call of `job`. `follows_another` is whether the process's last
    /// call was another job's.
    #[inline]
    pub(super) fn begin(&self, job: JobId, follows_another: bool, session: &Session) {
        let last = LAST_JOB.replace(Some(job));
        if last.is_none() {
            self.prepare_thread(session);
        }
        if last != Some(job) && HAS_OWN_FOLDER.get() {
            self.home().enter();
        } else if follows_another {
            self.resume(job);
        }
    }

    /// A call of `job` goes on after another job's.
    pub(super) fn resume(&self, job: JobId) {
        if !HAS_OWN_FOLDER.get() {
            lock(&self.turns).switch_to(job, self.home());
        }
    }

    fn home(&self) -> &Folder {
        self.home.get_or_init(Folder::current)
    }

    fn prepare_thread(&self, session: &Session) {
        self.home();
        let share = self.share.get_or_init(|| self.share_cores(session));
        share.apply_to_thread();
        // Calls that run at once cannot take turns. A sandbox may refuse this, and they then must.
        HAS_OWN_FOLDER.set(self.slots > 1 && unshare(CloneFlags::CLONE_FS).is_ok());
    }

    /// Has `command` start as this process did.
    pub(super) fn restore(&self, command: &mut Command) {
        environment::restore(command);
        self.first_folder.enter();
    }
}
