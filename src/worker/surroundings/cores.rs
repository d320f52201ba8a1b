//! Gives the thread pools in a worker's tasks that worker's share of the host's cores.

use std::ffi::{CStr, c_int, c_void};

use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::environment;
use crate::config::cores;

const RAYON: &str = "RAYON_NUM_THREADS";
const OPENMP: &str = "OMP_NUM_THREADS";

/// A library that starts a thread for each core.
struct Library {
    variable: &'static str,
    /// Other variables by which a user may have told it.
    fallbacks: &'static [&'static str],
    /// It may have read its variable when it was loaded, before `main`. These still reach it.
    setters: &'static [&'static CStr],
}

const LIBRARIES: [Library; 5] = [
    Library {
        variable: RAYON,
        fallbacks: &["RAYON_RS_NUM_CPUS"],
        setters: &[],
    },
    Library {
        variable: OPENMP,
        fallbacks: &[],
        setters: &[c"omp_set_num_threads"],
    },
    Library {
        variable: "OPENBLAS_NUM_THREADS",
        fallbacks: &["GOTO_NUM_THREADS", OPENMP],
        setters: &[c"openblas_set_num_threads", c"openblas_set_num_threads64_"],
    },
    Library {
        variable: "MKL_NUM_THREADS",
        fallbacks: &[OPENMP],
        setters: &[c"MKL_Set_Num_Threads"],
    },
    Library {
        variable: "BLIS_NUM_THREADS",
        fallbacks: &[OPENMP],
        setters: &[],
    },
];

/// One worker's share of its host.
#[derive(Clone, Copy)]
pub(crate) struct CoreShare {
    cores: usize,
    slots: usize,
}

impl CoreShare {
    /// For workers that are all under this process's limits.
    pub(crate) fn local(workers: usize, slots: usize) -> Self {
        Self {
            cores: cores() / workers,
            slots,
        }
    }

    /// For workers that may each have a cgroup's quota of their own.
    pub(super) fn of_host(workers: usize, slots: usize) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).map_or(cores(), |set| {
            let is_allowed = |&cpu: &usize| set.is_set(cpu) == Ok(true);
            (0..CpuSet::count()).filter(is_allowed).count()
        });
        Self {
            cores: cores().min(allowed / workers.max(1)),
            slots,
        }
    }

    /// The libraries that the user has said nothing about, and the threads for each.
    fn limits(self) -> impl Iterator<Item = (Library, usize)> {
        let is_open = |library: &Library| {
            let mut names = library.fallbacks.iter().chain([&library.variable]);
            !names.any(|name| environment::was_given(name))
        };
        LIBRARIES.into_iter().filter(is_open).map(move |library| {
            // Rayon has one pool for the process, and the others a team for each calling thread.
            let pools = match library.variable {
                RAYON => 1,
                _ => self.slots,
            };
            (library, (self.cores / pools).max(1))
        })
    }

    /// The variables for a process that is about to be started, and will fork workers.
    pub(crate) fn variables(self) -> impl Iterator<Item = (&'static str, String)> {
        self.limits()
            .map(|(library, threads)| (library.variable, threads.to_string()))
    }

    pub(super) fn apply_to_process(self) {
        let variables = self.variables();
        let changes = variables.map(|(name, value)| (name, Some(value.into())));
        environment::change(&changes.collect::<Vec<_>>());
        self.tell_loaded(|_| true);
    }

    /// OpenMP keeps its limit for each thread.
    pub(super) fn apply_to_thread(self) {
        self.tell_loaded(|library| library.variable == OPENMP);
    }

    fn tell_loaded(self, is_chosen: impl Fn(&Library) -> bool) {
        for (library, threads) in self.limits().filter(|(library, _)| is_chosen(library)) {
            for name in library.setters {
                // SAFETY: the name ends with NUL. A function of that name takes one `int`.
                let setter = unsafe {
                    let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
                    std::mem::transmute::<*mut c_void, Option<extern "C" fn(c_int)>>(symbol)
                };
                if let Some(setter) = setter {
                    setter(threads as c_int);
                }
            }
        }
    }
}
