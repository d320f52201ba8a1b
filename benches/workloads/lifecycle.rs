//! A local cluster's own processes: starting them, leaving them idle and losing one.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use dista::{Client, Runtime};
use nix::sys::signal::{Signal, kill};

use crate::common::figure::Figure;
use crate::common::{Result, WORKERS, measure};
use crate::processes::{self, MIB};
use crate::runtime;
use crate::tasks::{gather, increment, increment_all};

/// Sends a datagram to `listener`, and then keeps its slot until it is cancelled.
#[dista::task]
pub fn hold(client: &Client, listener: SocketAddr) -> std::io::Result<()> {
    UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?.send_to(&[0], listener)?;
    while !client.is_cancelled() {
        sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Hears [`hold`] tasks start, without asking the head.
pub struct Starts(UdpSocket);

impl Starts {
    pub fn listen() -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_read_timeout(Some(Duration::from_secs(10)))?;
        Ok(Self(socket))
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a bound socket")
    }

    pub fn wait(&self) -> Result<()> {
        self.0
            .recv(&mut [0])
            .map_err(|error| format!("no task started: {error}"))?;
        Ok(())
    }
}

pub fn start() -> Result<Vec<Figure>> {
    measure::duration(|| {
        let rt = runtime()?;
        assert_eq!(rt.get(&increment::remote(&rt, 0_i64))?, 1);
        Ok(())
    })
}

pub fn idle_memory() -> Result<Vec<Figure>> {
    const WATCH: Duration = Duration::from_secs(2);
    let rt = runtime()?;
    gather(&rt, &increment_all(&rt, 0..WORKERS as i64))?;
    sleep(Duration::from_secs(1));

    let family = processes::family()?;
    let cpu_before = processes::cpu_time(&family)?;
    sleep(WATCH);
    let cpu_share = (processes::cpu_time(&family)? - cpu_before).div_duration_f64(WATCH);
    Ok(vec![
        Figure::new(processes::pss_bytes(&family)? / MIB, "MiB"),
        Figure::extra(".cpu", cpu_share * 100.0, "%"),
    ])
}

pub fn recovery() -> Result<Vec<Figure>> {
    let seconds = measure::median(|| {
        // With no other worker to take the task, the time includes replacing the dead one.
        let rt = Runtime::builder().workers(1).start()?;
        let starts = Starts::listen()?;
        let task = hold::remote(&rt, starts.address());
        starts.wait()?;
        let worker = processes::workers(&rt)?[0];
        let ((), seconds) = measure::timed(|| {
            kill(worker, Signal::SIGKILL)?;
            starts.wait()
        })?;
        rt.cancel(&task);
        Ok(seconds)
    })?;
    Ok(vec![Figure::new(seconds * 1e3, "ms")])
}
