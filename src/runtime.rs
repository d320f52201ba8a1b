//! Reads the settings and picks this process's role.

use std::num::NonZeroU32;
use std::ops::Deref;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::checkpoint::Checkpoints;
use crate::client::{Client, IdSource, Session};
use crate::config::{Builder, Config, Role};
use crate::error::{Error, Result};
use crate::id::PeerId;
use crate::local::LocalCluster;
use crate::net::join::{greet, join};
use crate::net::rendezvous::{HEAD_SOCKET, Rendezvous};
use crate::net::stream::Stream;
use crate::net::token::Token;
use crate::net::uplink::Uplink;
use crate::protocol::{self, Build, Contact, Hello, Member, Options, Welcome};
use crate::shm::{Share, Store};
use crate::transfer::Holder;
use crate::{head, registry, worker};

/// The longest that the last calls of a burst stay unsent, if the program then does something else.
const PUMP_INTERVAL: Duration = Duration::from_millis(1);

/// A driver: the process that submits work. It derefs to [`Client`].
///
/// Dropping it ends its tasks and actors, and in local mode every process and file that it made.
pub struct Runtime {
    client: Client,
    pump: Option<JoinHandle<()>>,
    cluster: Option<LocalCluster>,
}

impl Runtime {
    /// Starts with the settings in the environment. See [`Builder::start`].
    pub fn start() -> Result<Self> {
        Self::builder().start()
    }

    /// Settings that win over the environment.
    pub fn builder() -> Builder {
        Builder::default()
    }

    fn drive(config: &Config) -> Result<Self> {
        let peer = PeerId::random();
        let build = registry::build(config)?;
        let hello = Hello {
            peer,
            role: protocol::Role::Driver(Member::this_process(build.clone(), config)),
        };
        let Connection {
            stream,
            welcome,
            token,
            store,
            neighbours,
            cluster,
        } = match &config.head {
            Some(address) => Connection::to_cluster(config, address, &hello)?,
            None => Connection::to_local(config, &build, &hello)?,
        };

        let contact = Contact {
            peer,
            address: None,
        };
        let holder = Holder {
            contact,
            store,
            token,
            neighbours: Some(neighbours),
            shm: config.shm(),
        };
        let session = Session::new(Uplink::new(stream, welcome)?, holder, config, welcome);
        if cluster.is_some() {
            session.note_workers_folder();
        }
        let pump = Some(session.uplink.start(session.clone(), PUMP_INTERVAL)?);
        let mut options = Options {
            retries: config.task_retries(),
            ..Options::default()
        };
        if let Some(limit) = config.task_timeout() {
            options.set_timeout(limit);
        }
        let client = Client::new(session, IdSource::new(peer.into(), 0), options, None);
        let runtime = Self {
            client,
            pump,
            cluster,
        };
        if let Some(cluster) = &runtime.cluster {
            runtime.await_workers(cluster, config)?;
        }
        Ok(runtime)
    }

    fn await_workers(&self, cluster: &LocalCluster, config: &Config) -> Result<()> {
        let start = Instant::now();
        let wanted = config.worker_count();
        let stats = || self.stats().map_err(|symptom| cluster.explain(symptom));
        // Workers that die in their setup may never all be there at once. The calls will say why.
        while stats()?.workers.len() < wanted && !cluster.has_lost_a_process()? {
            if start.elapsed() > config.connect_timeout().max(Duration::from_secs(5)) {
                return Err(Error::io(
                    "local mode",
                    format!("its {wanted} workers did not all start"),
                ));
            }
            thread::sleep((start.elapsed() / 4).min(Duration::from_millis(10)));
        }
        Ok(())
    }
}

/// A driver that a head has let in.
struct Connection {
    stream: Stream,
    welcome: Welcome,
    token: Token,
    store: Store,
    neighbours: Rendezvous,
    cluster: Option<LocalCluster>,
}

impl Connection {
    fn to_cluster(config: &Config, address: &str, hello: &Hello) -> Result<Self> {
        let token = Token::find(config)?;
        let store = Store::open(config, Share::Whole)?;
        let neighbours = Rendezvous::open(&config.store_dir())?;
        let (stream, welcome) = join(address, &token, config.connect_timeout(), |_| hello.clone())?;
        Ok(Self {
            stream,
            welcome,
            token,
            store,
            neighbours,
            cluster: None,
        })
    }

    fn to_local(config: &Config, build: &Build, hello: &Hello) -> Result<Self> {
        let store = Store::open(config, Share::LocalDriver)?;
        // The workers would only find this out one by one.
        config
            .checkpoint_uri
            .as_deref()
            .map(Checkpoints::open)
            .transpose()?;
        let token = Token::random();
        let cluster = LocalCluster::start(config, build, &token)?;
        let neighbours = Rendezvous::Run(cluster.run);
        let explain = |symptom| cluster.explain(symptom);
        let stream = neighbours
            .connect(HEAD_SOCKET)
            .map_err(|cause| explain(Error::io("cannot reach the head", cause)))?;
        let welcome = greet(&stream, &token, "the head", hello).map_err(explain)?;
        Ok(Self {
            stream,
            welcome,
            token,
            store,
            neighbours,
            cluster: Some(cluster),
        })
    }
}

impl Builder {
    /// Takes this process's role. Call it first in `main`: on a cluster, what comes before runs in
    /// every role.
    ///
    /// With no head and no role, it starts a head and workers, which never enter `main`, and drives
    /// them. With a head, it drives that. As a head or a worker it serves and then exits the process,
    /// and returns only an error that keeps it from serving.
    pub fn start(self) -> Result<Runtime> {
        if worker::is_this_process() {
            return Err(Error::config(
                "a runtime cannot start inside a task; give the task a first parameter `&Client`",
            ));
        }
        let config = Config::new(self)?;
        match (config.role, &config.head) {
            (Some(Role::Head), _) => {
                head::serve_cluster(
                    &config,
                    Some(registry::build(&config)?),
                    head::DEFAULT_PIPELINE,
                )?;
                std::process::exit(0)
            }
            (Some(Role::Worker), Some(head)) => match worker::serve_cluster(&config, head)? {},
            (Some(Role::Worker), None) => Err(Error::config(
                "DISTA_ROLE=worker needs DISTA_HEAD=host:port",
            )),
            (None, _) => Runtime::drive(&config),
        }
    }

    /// Serves as a head for any number of programs, as `dista head` does, until it is stopped.
    ///
    /// `pipeline` is the least number of tasks kept in flight for each slot. With 1, none is sent
    /// ahead.
    pub fn serve_any_build(self, pipeline: NonZeroU32) -> Result<()> {
        head::serve_cluster(&Config::new(self)?, None, pipeline.get())
    }
}

impl Deref for Runtime {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.client.session().shut_down();
        if let Some(pump) = self.pump.take() {
            let _ = pump.join();
        }
        self.client.session().console.finish();
    }
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime")
            .field("client", &self.client)
            .finish_non_exhaustive()
    }
}
