//! Tasks and an actor that several tests call.

use dista::Client;

use super::{Gate, until};

#[dista::task]
pub fn held(gate: Gate) {
    gate.pass();
}

#[dista::task]
pub fn after((): ()) {}

#[dista::task]
pub fn bytes(len: usize) -> Vec<u8> {
    vec![7; len]
}

/// Opens `ended` once it is cancelled.
#[dista::task]
pub fn until_cancelled(client: &Client, ended: Gate) {
    ended.arrivals.mark();
    until("it is cancelled", || client.is_cancelled());
    ended.open();
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Lodger;

#[dista::actor]
impl Lodger {
    pub fn new() -> Self {
        Self
    }

    pub fn knock(&self) {}
}
