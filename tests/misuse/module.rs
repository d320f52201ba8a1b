mod resize {}

#[dista::task]
fn resize() {}

fn main() {}
