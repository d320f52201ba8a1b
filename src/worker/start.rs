//! How a process becomes a worker.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;

use super::core::{Core, Limits};
use super::descendants::Mark;
use super::execute::PUMP_INTERVAL;
use super::keeper::Keeper;
use super::life::{DRAINED, Life};
use super::pool::{ThreadNumber, spawn_for_user_code};
use super::relay::{Relay, SignalStack};
use super::surroundings::{Surroundings, is_this_stack_enough};
use super::{Clock, State, Worker, panics};
use crate::checkpoint::Checkpoints;
use crate::client::{IdSource, Session};
use crate::config::{Config, join_address, split_address};
use crate::error::{Error, Result};
use crate::id::PeerId;
use crate::net::gate::Gate;
use crate::net::handshake::TokenGuard;
use crate::net::join::{greet, join};
use crate::net::rendezvous::{HEAD_SOCKET, Rendezvous, RunId, socket_name};
use crate::net::stream::{Listener, Stream};
use crate::net::token::Token;
use crate::net::uplink::Uplink;
use crate::net::{address, http};
use crate::process::{allow_many_descriptors, exit};
use crate::protocol::{Build, Contact, Hello, Member, Role, Welcome, WorkerReport};
use crate::registry;
use crate::shm::{Share, Store};
use crate::transfer::Holder;
use crate::util::{announce, spawn};

/// How long a SIGTERM waits for a greeting that is under way.
const GREETING_PATIENCE: Duration = Duration::from_secs(2);
/// SIGTERMs that come this close together are one request. `timeout` signals its child, and then
/// its whole group.
const SIGTERM_ECHO: Duration = Duration::from_millis(250);

static IS_WORKER: AtomicBool = AtomicBool::new(false);
static HAS_GREETED: AtomicBool = AtomicBool::new(false);
/// Set once it has joined.
static WORKER: OnceLock<Arc<Worker>> = OnceLock::new();

pub(crate) fn is_this_process() -> bool {
    IS_WORKER.load(Relaxed)
}

/// A worker that has yet to join.
struct Newcomer<'a> {
    config: &'a Config,
    peer: PeerId,
    member: Member,
    token: Token,
    store: Store,
    checkpoints: Option<Checkpoints>,
    neighbours: Rendezvous,
    listeners: Vec<Listener>,
    is_local: bool,
}

/// Serves the head at `head`. Returns only if it cannot begin.
pub(crate) fn serve_cluster(config: &Config, head: &str) -> Result<Infallible> {
    let (advertised, port) = match config.advertise.as_deref() {
        None => (None, None),
        Some(typed) => split_address(typed)
            .map(|(host, port)| (Some(host), port))
            .ok_or_else(|| {
                Error::config(format!(
                    "DISTA_ADVERTISE is {typed:?}, but must be a host or host:port"
                ))
            })?,
    };
    let build = registry::build(config)?;
    let token = Token::find(config)?;
    let mut newcomer = Newcomer::new(config, build, token, None)?;
    let port = port.unwrap_or(0);
    let listener = address::listen(config.bind.as_deref(), port).map_err(|cause| {
        let remedy = match cause.kind() {
            io::ErrorKind::AddrInUse => "give each worker its own in DISTA_ADVERTISE, or none",
            _ => "check DISTA_BIND, and the port in DISTA_ADVERTISE",
        };
        Error::io(
            format!("the worker cannot listen on port {port}"),
            format!("{cause}; {remedy}"),
        )
    })?;
    let bound = listener.local_addr()?;
    newcomer.listeners.push(Listener::Tcp(listener));
    http::offer_metrics(config.bind.as_deref(), config.metrics_port, || {
        super::metrics::page(WORKER.get().map(|worker| &**worker))
    });

    let address = |stream: &Stream| {
        let ip = Some(bound.ip())
            .filter(|ip| !IpAddr::is_unspecified(ip))
            .or(address::local_ip(stream));
        join_address(
            &advertised.map_or(ip.unwrap_or(bound.ip()).to_string(), str::to_owned),
            bound.port(),
        )
    };
    let (stream, welcome) = join(head, &newcomer.token, config.connect_timeout(), |stream| {
        newcomer.hello(address(stream))
    })?;
    let address = address(&stream);
    newcomer.neighbours.sweep();
    newcomer.serve(stream, welcome, address)
}

/// Serves the head of the local runtime `run`.
pub(crate) fn serve_local(
    config: &Config,
    build: Build,
    token: Token,
    run: RunId,
) -> Result<Infallible> {
    let newcomer = Newcomer::new(config, build, token, Some(run))?;
    let address = run.address(&socket_name(newcomer.peer));
    let stream = newcomer.neighbours.connect(HEAD_SOCKET)?;
    // The head has a worker killed once its link closes, and one that fails must first say why.
    std::mem::forget(stream.as_fd().try_clone_to_owned()?);
    let hello = newcomer.hello(address.clone());
    let welcome = greet(&stream, &newcomer.token, "the head", &hello)?;
    newcomer.serve(stream, welcome, address)
}

impl<'a> Newcomer<'a> {
    fn new(config: &'a Config, build: Build, token: Token, run: Option<RunId>) -> Result<Self> {
        let is_local = run.is_some();
        IS_WORKER.store(true, Relaxed);
        allow_many_descriptors();
        hear_sigterm()?;
        let workers = config.worker_count();
        let share = if is_local {
            Share::LocalWorker { workers }
        } else {
            Share::Whole
        };
        Ok(Self {
            config,
            peer: PeerId::random(),
            member: Member::this_process(build, config),
            token,
            store: Store::open(config, share)?,
            checkpoints: config
                .checkpoint_uri
                .as_deref()
                .map(Checkpoints::open)
                .transpose()?,
            neighbours: match run {
                Some(run) => Rendezvous::Run(run),
                None => Rendezvous::open(&config.store_dir())?,
            },
            listeners: Vec::new(),
            is_local,
        })
    }

    fn hello(&self, address: String) -> Hello {
        HAS_GREETED.store(true, Relaxed);
        let member = self.member.clone();
        let slots = self.config.slots() as u32;
        Hello {
            peer: self.peer,
            role: Role::Worker {
                member,
                address,
                slots,
            },
        }
    }

    fn serve(self, stream: Stream, welcome: Welcome, address: String) -> Result<Infallible> {
        let Self {
            config,
            peer,
            token,
            store,
            checkpoints,
            neighbours,
            mut listeners,
            is_local,
            ..
        } = self;
        let clock = Clock {
            joined: Instant::now(),
            head_time_then: welcome.now,
        };
        // Nobody is sent here before a task has run, and a worker that never joins leaves no file.
        if is_local || config.shm() {
            listeners.push(neighbours.listen(&socket_name(peer)).map_err(|cause| {
                Error::config(format!("cannot make a socket in DISTA_STORE_DIR: {cause}"))
            })?);
        }
        let mut relay = Relay::new(is_local)?;
        let mark = Mark::random().map_err(io::Error::from)?;
        let keeper = Keeper::start(&mut relay, mark)?;
        mark.apply();
        let surroundings = Surroundings::prepare(config, is_local)?;
        let contact = Contact {
            peer,
            address: Some(address),
        };
        let holder = Holder {
            contact,
            store,
            token: token.clone(),
            neighbours: Some(neighbours),
            shm: config.shm(),
        };
        let session = Session::new(Uplink::new(stream, welcome)?, holder, config, welcome);
        let exchange = Arc::clone(&session.exchange);
        Gate::spawn(
            listeners,
            TokenGuard {
                token,
                admit: move |stream| exchange.accept(stream),
            },
        )?;

        let relay = relay.start(&session.uplink)?;
        let worker = WORKER.get_or_init(|| {
            Arc::new(Worker {
                session,
                ids: IdSource::new(peer.into(), 0),
                clock,
                state: State::new(config.slots(), Limits::new(config.drain_timeout())).into(),
                unhosted: Condvar::new(),
                decoded: Default::default(),
                checkpoints,
                life: Life::new(is_local, config.drain_timeout(), mark, keeper),
                relay,
                surroundings,
            })
        });
        // The first slot is this thread, whose heap alone can keep very large blocks warm.
        let first_slot = worker.state().pool.add_thread();
        // Pool threads read the link at once, so the session must have its home first.
        worker.session.set_home(worker.clone());
        worker.add_threads(&mut worker.state(), 0)?;
        worker
            .session
            .uplink
            .start(worker.session.clone(), PUMP_INTERVAL)?;
        if is_this_stack_enough() {
            let _signal_stack = SignalStack::install();
            worker.set_up_and_work(first_slot);
        }
        spawn_for_user_code("slot", move || worker.set_up_and_work(first_slot))?;
        loop {
            std::thread::park();
        }
    }
}

impl Worker {
    fn set_up_and_work(self: &Arc<Self>, first_slot: ThreadNumber) -> ! {
        // A setup function may start a thread pool.
        if !registry::setups().is_empty() {
            self.surroundings.share_cores(&self.session);
        }
        let outcome = run_setups();
        self.relay.forward_records();
        self.session.note_workers_folder();
        self.session.uplink.send(WorkerReport::SetUp(outcome));
        self.work(first_slot);
        unreachable!("the first slot's thread is never spare")
    }
}

fn run_setups() -> Result<()> {
    panics::install_hook();
    let result = registry::setups().into_iter().try_for_each(|setup| {
        let failed = |error: Error| {
            Error::new(
                error.kind(),
                format!("setup {} failed: {error}", setup.name),
            )
        };
        panics::catch(setup.run).map_err(failed)
    });
    // Again, in case one of them has set a hook of its own.
    panics::install_hook();
    result
}

/// A head that has been greeted would take a worker that just left for one that died in its setup.
fn await_joining() -> Option<&'static Arc<Worker>> {
    let deadline = Instant::now() + GREETING_PATIENCE;
    while HAS_GREETED.load(Relaxed) && WORKER.get().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    WORKER.get()
}

/// The first SIGTERM drains the worker, and a later one ends it.
fn hear_sigterm() -> Result<()> {
    let mut signals = Signals::new([SIGTERM])?;
    SigSet::from(Signal::SIGTERM)
        .thread_unblock()
        .map_err(io::Error::from)?;
    Ok(spawn("signals", move || {
        let mut signals = signals.forever();
        signals.next();
        let echoes_end = Instant::now() + SIGTERM_ECHO;
        match await_joining() {
            Some(worker) => worker.update(Core::begin_drain),
            None => {
                announce(DRAINED);
                exit(0);
            }
        }
        signals.find(|_| Instant::now() >= echoes_end);
        if let Some(worker) = WORKER.get() {
            worker.remove_socket();
        }
        exit(128 + SIGTERM);
    })?)
}
