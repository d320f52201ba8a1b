//! Sockets, frames and the handshake. Nothing here knows what a task is.

pub(crate) mod address;
pub(crate) mod descriptor;
pub(crate) mod frame;
pub(crate) mod gate;
pub(crate) mod handshake;
pub(crate) mod http;
pub(crate) mod join;
pub(crate) mod rendezvous;
pub(crate) mod spin;
pub(crate) mod stream;
pub(crate) mod token;
pub(crate) mod uplink;
