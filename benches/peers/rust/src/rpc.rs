//! tarpc: bare RPC, as bincode over Unix sockets.
//!
//! Each process runs on one thread, which spares it every wake-up across threads.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use futures::{StreamExt, TryStreamExt, stream};
use tarpc::client::{self, RpcError};
use tarpc::context::{self, Context};
use tarpc::serde_transport::Transport;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::runtime::{Builder, Runtime};
use tokio::task::unconstrained;

use crate::common::figure::Figure;
use crate::common::{Result, WORKERS, measure};
use crate::server::{self, Server};

pub const WORKER: Server = ("tarpc", serve);

const IN_FLIGHT: usize = 1000;

#[tarpc::service]
trait Worker {
    async fn increment(x: i64) -> i64;
    async fn add(amount: i64) -> i64;
}

#[derive(Clone, Default)]
struct Counter(Rc<Cell<i64>>);

impl Worker for Counter {
    async fn increment(self, _: Context, x: i64) -> i64 {
        x + 1
    }

    async fn add(self, _: Context, amount: i64) -> i64 {
        self.0.set(self.0.get() + amount);
        self.0.get()
    }
}

pub fn task_flood() -> Result<Vec<Figure>> {
    let runtime = runtime()?;
    let workers = (0..WORKERS)
        .map(|_| connect(&runtime))
        .collect::<Result<Vec<_>>>()?;
    flood(&runtime, |x| {
        workers[x as usize % WORKERS].increment(context::current(), x)
    })
}

pub fn actor_sync() -> Result<Vec<Figure>> {
    let runtime = runtime()?;
    let counter = connect(&runtime)?;
    measure::round_trips(|_| Ok(runtime.block_on(counter.add(context::current(), 1))?))
}

pub fn actor_flood() -> Result<Vec<Figure>> {
    let runtime = runtime()?;
    let counter = connect(&runtime)?;
    flood(&runtime, |_| counter.add(context::current(), 1))
}

fn flood<F>(runtime: &Runtime, call: impl Fn(i64) -> F) -> Result<Vec<Figure>>
where
    F: Future<Output = std::result::Result<i64, RpcError>>,
{
    measure::flood(measure::FLOOD, |inputs| {
        let answers = stream::iter(inputs).map(&call).buffered(IN_FLIGHT);
        // tokio's fairness budget would have most of the calls polled in vain.
        Ok(runtime.block_on(unconstrained(answers.try_collect()))?)
    })
}

fn connect(runtime: &Runtime) -> Result<WorkerClient> {
    let _context = runtime.enter();
    let socket = register(server::connect(WORKER)?)?;
    let transport = Transport::from((socket, Bincode::default()));
    let mut config = client::Config::default();
    config.pending_request_buffer = IN_FLIGHT;
    Ok(WorkerClient::new(config, transport).spawn())
}

fn serve(socket: OwnedFd) -> Result<()> {
    runtime()?.block_on(async {
        let transport = Transport::from((register(socket.into())?, Bincode::default()));
        let calls = BaseChannel::with_defaults(transport).execute(Counter::default().serve());
        calls.for_each(|call| call).await;
        Ok(())
    })
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

fn register(socket: UnixStream) -> Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    Ok(tokio::net::UnixStream::from_std(socket)?)
}
