#[derive(Clone, Copy)]
struct Mine;

impl dista::Data<Mine> for Mine {}

impl dista::Argument<u8, Mine> for Mine {}

impl dista::Refs for Mine {}

impl dista::ActorHandle for Mine {}

// The missing methods cannot be written, because the types that they take have no public path.
use dista::{Claim, Fault, Sink, Source, Submission};

fn main() {}
