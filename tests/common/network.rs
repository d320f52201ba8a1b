//! Two hosts, as network namespaces with no way out. It needs root and `ip`.

use std::process::Command;
use std::thread;

use nix::sched::{CloneFlags, unshare};

/// The near host, as the far one reaches it.
pub const NEAR_IP: &str = "192.0.2.1";

/// Acts on the network namespace of this thread.
pub fn ip(arguments: &str) {
    assert!(
        Command::new("ip")
            .args(arguments.split(' '))
            .status()
            .unwrap()
            .success()
    );
}

/// Moves this thread, and what it starts from now on, to a host of its own.
pub fn isolate() {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    ip("link set lo up");
}

/// Runs `start` on a second host, which this thread's reaches through its link `near`.
pub fn on_far_host<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    let near = nix::unistd::gettid();
    let far_side = || {
        isolate();
        ip(&format!(
            "link add far type veth peer name near netns {near}"
        ));
        ["address add 192.0.2.2/24 dev far", "link set far up"]
            .into_iter()
            .for_each(ip);
        start()
    };
    let started = thread::scope(|scope| scope.spawn(far_side).join().unwrap());
    ip(&format!("address add {NEAR_IP}/24 dev near"));
    ip("link set near up");
    started
}
